//! The `shunt` command: launches programs under the library, checks hosts, and watches counters.
//!
//! It runs outside the accelerated program, and treats what such a program publishes as untrusted.

mod config;
mod doctor;
mod dump;
mod exit;
mod interrupt;
mod library;
mod manual;
mod pcapng;
mod procfs;
mod rdma;
mod run;
mod stats;
mod table;

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Parser;

use exit::Exit;

/// Kernel-bypass TCP and UDP for unmodified Linux programs
#[derive(Parser)]
#[command(name = "shunt", version)]
enum Command {
    /// Run a program with its traffic accelerated
    Run(run::Arguments),
    /// Show which sockets are accelerated, why the others are not, and their counters
    Stats(stats::Arguments),
    /// Watch traffic live
    Top(stats::top::Arguments),
    /// Check this host, or one process, and print the fix for each finding
    Doctor(doctor::Arguments),
    /// Show the effective settings and where each came from, or check a file
    Config(config::Arguments),
    /// Capture a process's accelerated packets, which tcpdump cannot see, as pcapng
    Dump(dump::Arguments),
    /// Check an RDMA card and its fabric, without the socket layer
    #[command(subcommand)]
    Rdma(rdma::Tool),
    /// Print a shell's completions
    Completions {
        /// The shell to print them for
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Man { directory: PathBuf },
}

/// Runs the command line and returns the exit status.
pub fn main() -> i32 {
    let invoked = std::env::args_os().next().unwrap_or_default();
    let result = match Path::new(&invoked).file_name().and_then(|name| name.to_str()) {
        Some("vma_stats" | "xlio_stats") => stats::vma::Arguments::parse().run(),
        _ => match Command::parse() {
            Command::Run(arguments) => arguments.run(),
            Command::Stats(arguments) => arguments.run(),
            Command::Top(arguments) => arguments.run(),
            Command::Doctor(arguments) => arguments.run(),
            Command::Config(arguments) => arguments.run(),
            Command::Dump(arguments) => arguments.run(),
            Command::Rdma(tool) => tool.run(),
            Command::Completions { shell } => manual::completions(shell),
            Command::Man { directory } => manual::write_pages(&directory),
        },
    };
    let Err(error) = result else { return 0 };
    // SIGPIPE usually ends the command first, but it may be inherited as ignored.
    if error.downcast_ref().map(std::io::Error::kind) != Some(std::io::ErrorKind::BrokenPipe) {
        // `eprintln!` would panic if the terminal has hung up.
        for line in format!("{error:#}").lines() {
            let _ = writeln!(std::io::stderr(), "shunt: {line}");
        }
    }
    error.downcast_ref().map_or(1, |Exit(status, _)| *status)
}
