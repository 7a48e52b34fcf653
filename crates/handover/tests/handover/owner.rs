//! A program that adopts and hands back a connection as fast as it can, until it is killed.
//!
//! Its stdin is a connection. On stdout it reports how many bytes it has written and read.

use std::io::Write;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::net::{RecvFlags, SendFlags};
use shunt_device::Device;
use shunt_netns::TIMEOUT;

use crate::adopter::Adopter;
use crate::traffic::{Dice, pattern};
use crate::watcher::spawn;

/// The most that it writes or reads between two reports.
pub(crate) const LARGEST_STEP: usize = 20_000;

pub(crate) fn run() -> ! {
    let socket = TcpStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let mut adopter = Adopter::new();
    let marker = std::env::var("SHUNT_TEST_MARKER").unwrap();
    let mut watcher = spawn_unseen(|| spawn(&adopter.shared_arena, Some(&marker)));
    watcher.hold_keep_alives(1, &adopter.device.keep_alive_fds()).unwrap();
    adopter.watcher = Some(watcher);

    let (mut dice, start) = (Dice(std::process::id().into()), Instant::now());
    let (mut written, mut read) = (0, 0);
    let mut report = |wrote: usize, took: usize| {
        (written, read) = (written + wrote, read + took);
        std::io::stdout().write_all(format!("{written} {read}\n").as_bytes()).unwrap();
        written
    };
    while start.elapsed() < TIMEOUT {
        let mut position = report(0, 0);
        let Ok(mut adoption) = adopter.try_adopt(&socket) else { continue };
        for _ in 0..dice.below(4) {
            let wrote = adoption.write(&pattern(position..position + dice.below(LARGEST_STEP)));
            position = report(wrote, adoption.read(dice.below(1000)).len());
            adopter.turn(&mut adoption);
        }
        adopter.hand_back(adoption);
        let wrote =
            rustix::net::send(&socket, &pattern(position..position + 10), SendFlags::DONTWAIT);
        let took = rustix::net::recv(&socket, &mut [0; 10], RecvFlags::DONTWAIT);
        report(wrote.unwrap_or(0), took.map_or(0, |(len, _)| len));
    }
    std::process::exit(1)
}

/// Checks that `spawn` raises no SIGCHLD and leaves no child, even for a subreaper.
fn spawn_unseen<T>(spawn: impl FnOnce() -> T) -> T {
    extern "C" fn fail(_signal: i32) {
        std::process::abort();
    }
    // SAFETY: the handler only aborts.
    unsafe { libc::signal(libc::SIGCHLD, fail as *const () as usize) };
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
    let spawned = spawn();
    // SAFETY: no status is asked for.
    let child = unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) };
    assert_eq!(child, -1);
    assert!(rustix::process::child_subreaper().unwrap().is_some());
    spawned
}
