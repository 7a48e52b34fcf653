//! What the command does when it is invoked as `vma_stats` or `xlio_stats`.

use std::fs::File;
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shunt_settings::{LogLevel, Settings};
use shunt_stats::{Counter, Socket};

use super::cells::{share, unix_time};
use super::listing::Listing;
use super::source::{Rates, Selection, Since, period};
use super::{csv, netstat, text};
use crate::exit::Exit;
use crate::table::Table;

/// Shunt's counters, through libvma's vma_stats flags. `shunt stats` shows more
#[derive(clap::Parser)]
#[command(name = "vma_stats", version)]
pub(crate) struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// Find the processes; this is the default
    #[arg(short = 'f', long = "find_pid")]
    _find_pid: bool,
    /// Accepted and ignored: a dead process's counters are never shown
    #[arg(short = 'F', long = "forbid_clean")]
    _forbid_clean: bool,
    /// The time between reports
    #[arg(short, long, value_name = "SECONDS", value_parser = period, default_value = "1")]
    interval: Duration,
    /// The number of reports; 0 has no end
    #[arg(short, long, default_value_t = 0)]
    cycles: u64,
    /// 1 basic, 2 with queues, 3 everything, 4 multicast groups, 5 like netstat
    #[arg(short, long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=5))]
    view: u8,
    /// 1 totals, 2 rates
    #[arg(short, long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    details: u8,
    /// Only these descriptors, such as 3,10-14
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', value_parser = descriptors)]
    sockets: Vec<RangeInclusive<u64>>,
    /// Count from now on
    #[arg(short, long)]
    zero: bool,
    /// Print every counter of one descriptor, or with 0 of all, and exit
    #[arg(short = 'S', long = "fd_dump", num_args = 1..=2, value_names = ["FD", "LEVEL"])]
    fd_dump: Vec<String>,
    /// Also write each report to a file, as `shunt stats --csv` would
    #[arg(short = 'C', long = "csv_file", value_name = "FILE")]
    csv_file: Option<PathBuf>,
    /// Change how much the running process logs; takes VMA_TRACELEVEL's words
    #[arg(short, long = "log_level", value_name = "LEVEL", value_parser = log_level)]
    log_level: Option<LogLevel>,
    /// Change how its log lines start: 0 plainly, 1 with the thread, 2 also the pid, 3 also the time
    #[arg(short = 'D', long = "details_level", value_name = "LEVEL",
          value_parser = clap::value_parser!(u8).range(0..=3))]
    details_level: Option<u8>,
}

impl Arguments {
    pub(crate) fn run(mut self) -> Result<()> {
        self.change_logging()?;
        if let Some(fd) = self.fd_dump.first() {
            let fd = fd.parse().map_err(|_| Exit::usage(format!("{fd:?} is no descriptor")))?;
            self.sockets = if fd == 0 { Vec::new() } else { vec![fd..=fd] };
            (self.view, self.cycles) = (3, 1);
        }
        if self.zero {
            self.selection.zero()?;
        }
        let create = |path: &PathBuf| {
            let file = File::create(path).and_then(|file| csv::write_heading(&file).map(|()| file));
            file.with_context(|| format!("cannot write {}", path.display()))
        };
        let mut csv_file = self.csv_file.as_ref().map(create).transpose()?;
        let mut rates = (self.details == 2).then(|| Rates::start(&self.selection)).transpose()?;
        // The two views that are lists are printed once, as libvma prints them.
        let default_cycles = if self.view >= 4 { 1 } else { u64::MAX };
        for round in 0..if self.cycles == 0 { default_cycles } else { self.cycles } {
            if round > 0 || rates.is_some() {
                std::thread::sleep(self.interval);
            }
            let mut listings = match &mut rates {
                Some(rates) => rates.next(&self.selection)?,
                None => self.selection.listings(Since::Zero)?,
            };
            ensure!(!listings.is_empty(), self.selection.nobody());
            for listing in &mut listings {
                listing.sockets.retain(|socket| self.shows(socket));
                writeln!(std::io::stdout(), "{}", self.view(listing))?;
            }
            if let Some(file) = &mut csv_file {
                csv::write_rows(file, &listings, unix_time())?;
            }
        }
        Ok(())
    }

    fn change_logging(&self) -> Result<()> {
        if self.log_level.is_none() && self.details_level.is_none() {
            return Ok(());
        }
        for reader in self.selection.readers()? {
            self.details_level.map(|details| reader.request_log_details(details)).transpose()?;
            self.log_level.map(|level| reader.request_log_level(level as u8)).transpose()?;
            if reader.since_start()?.rings.is_empty() {
                eprintln!("process {} changes its logging once it opens a ring", reader.pid());
            }
        }
        Ok(())
    }

    fn shows(&self, socket: &Socket) -> bool {
        self.sockets.is_empty() || self.sockets.iter().any(|fds| fds.contains(&socket.fd.get()))
    }

    fn view(&self, listing: &Listing) -> String {
        let per = if self.details == 2 { "/s" } else { "" };
        let body = match self.view {
            1 | 2 => traffic(listing, per, self.view == 2),
            3 => text::details(listing, per),
            4 => text::groups(listing),
            _ => return netstat::report(listing),
        };
        let waits = if self.view < 4 { text::multiplexers(listing, per) } else { String::new() };
        format!("{} (pid {})\n{body}{waits}", listing.process.program.get(), listing.pid)
    }
}

fn log_level(word: &str) -> Result<LogLevel, String> {
    let parsed = Settings::parse([("VMA_TRACELEVEL", word)]);
    parsed.warnings.first().map_or(Ok(parsed.settings.log_level), |wrong| Err(wrong.to_string()))
}

fn descriptors(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a descriptor, or a rising range such as 10-14"),
    }
}

fn traffic(listing: &Listing, per: &str, queues: bool) -> String {
    let counted = ["pkt", "Kbyte", "eagain", "error"];
    let counted = |prefix| counted.map(|it| format!(">{prefix}{it}{per}"));
    let mut headings = vec![">fd".into(), String::new()];
    headings.extend(counted("").into_iter().chain([">poll%".into()]));
    headings.extend([">cur", ">max", ">drop"].map(String::from).into_iter().filter(|_| queues));
    headings.extend(counted("os-"));
    let mut table = Table::new(&headings.iter().map(|it| &**it).collect::<Vec<_>>());
    // In `fast`, packets and bytes are the accelerated path's alone. Its failures include the
    // kernel's, so those are subtracted.
    let mut row = |labels: [String; 3], fast: [&Counter; 4], os: [&Counter; 4], queue: [u64; 3]| {
        let [fd, way, polls] = labels;
        let ([packets, bytes, eagains, errors], mut os) =
            (fast.map(Counter::get), os.map(Counter::get));
        let fast =
            [packets, bytes / 1024, eagains.saturating_sub(os[2]), errors.saturating_sub(os[3])];
        os[1] /= 1024;
        let mut cells = vec![fd, way];
        cells.extend(fast.iter().map(u64::to_string).chain([polls]));
        cells.extend(queue.iter().filter(|_| queues).chain(&os).map(u64::to_string));
        table.row(cells);
    };
    for it in &listing.sockets {
        let polls = share(it.poll_hits.get(), it.poll_misses.get());
        row(
            [it.fd.get().to_string(), "Rx:".into(), polls],
            [&it.rx_packets, &it.rx_bytes, &it.rx_eagains, &it.rx_errors],
            [
                &it.kernel_rx_packets,
                &it.kernel_rx_bytes,
                &it.kernel_rx_eagains,
                &it.kernel_rx_errors,
            ],
            [&it.rx_queue_packets, &it.rx_queue_max_packets, &it.drops_buffer_full]
                .map(Counter::get),
        );
        row(
            [String::new(), "Tx:".into(), "-".into()],
            [&it.tx_packets, &it.tx_bytes, &it.tx_eagains, &it.tx_errors],
            [
                &it.kernel_tx_packets,
                &it.kernel_tx_bytes,
                &it.kernel_tx_eagains,
                &it.kernel_tx_errors,
            ],
            [0, 0, it.drops_send_full.get()],
        );
    }
    let process = &listing.process;
    let hits = share(process.spin_hits.get(), process.sleeps.get());
    format!("{table}poll hits: {hits}, interrupts{per}: {}\n", process.interrupts.get())
}
