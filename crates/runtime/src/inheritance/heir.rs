//! The side of a program that has inherited connections on loan, which are still frozen.
//!
//! It has nobody to ask and needs nobody: while it holds them their owner hands them back, or after
//! the owner's death its watcher does. So it only waits, at its first use of each.

use std::os::fd::RawFd;
use std::time::Duration;

use shunt_handover::is_frozen;
use shunt_sockets::EpollSet;
use shunt_sys::Pause;
use shunt_sys::raw::program_fd;

use super::{MOST_HANDED_BACK_FIRST, hand_back_timeout};
use crate::descriptors::{DESCRIPTOR_LIMIT, Descriptors};
use crate::open_files::{self, SMALLEST_TABLE};

/// The program has just started. Marks the descriptors that may have to be waited for, or else
/// returns all that are open.
pub(crate) fn find_loans(descriptors: &Descriptors) -> Vec<RawFd> {
    let size = open_files::table_size(SMALLEST_TABLE..DESCRIPTOR_LIMIT);
    let open: Vec<_> = open_files::among(0..size).collect();
    // Most programs use none of many, so asking about each is left to its first use.
    if open.len() > MOST_HANDED_BACK_FIRST || open.iter().any(|&fd| is_frozen(program_fd(fd))) {
        let untracked = open.into_iter().filter(|&fd| !descriptors.is_tracked(fd));
        untracked.for_each(|fd| descriptors.put_loan(fd));
        // libc reads and writes these without passing through Shunt.
        (0..=libc::STDERR_FILENO).for_each(|fd| settle(descriptors, fd));
        return Vec::new();
    }
    open
}

/// Makes `fd` a plain descriptor if it may be on loan, once the kernel has its connection.
#[inline]
pub(crate) fn settle(descriptors: &Descriptors, fd: RawFd) {
    if descriptors.is_loan(fd) {
        await_loan(descriptors, fd);
        descriptors.clear_loan(fd);
    }
}

/// Only waits, as a `vfork` child must, because the table describes its parent's descriptors.
#[cold]
pub(crate) fn await_loan(descriptors: &Descriptors, fd: RawFd) {
    if !descriptors.is_loan(fd) {
        return;
    }
    let _pause = Pause::begin();
    // An epoll set lacks the members that are still frozen.
    let (first, last) =
        if EpollSet::is_marked(fd) { (0, u32::MAX) } else { (fd as u32, fd as u32) };
    let awaited = descriptors.tracked(first, last).filter(|&fd| descriptors.is_loan(fd));
    let is_back = |&fd: &_| !is_frozen(program_fd(fd));
    let mut awaited = awaited.skip_while(is_back).peekable();
    if awaited.peek().is_some() && !crate::sleep::until_each(timeout(descriptors), awaited, is_back)
    {
        tracing::error!("descriptor {fd} is inherited from a process that has not handed it back");
        // Whatever has gone wrong with the owner, waiting again for each of the rest cannot help.
        descriptors.all().for_each(|fd| descriptors.clear_loan(fd));
    }
}

/// The owner may have many more sockets than were inherited, but none beyond the end of the table.
fn timeout(descriptors: &Descriptors) -> Duration {
    let least = (descriptors.end() as usize).next_power_of_two().max(SMALLEST_TABLE);
    hand_back_timeout(open_files::table_size(least..DESCRIPTOR_LIMIT))
}
