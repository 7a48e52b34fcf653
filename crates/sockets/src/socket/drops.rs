//! The count of dropped datagrams that `SO_RXQ_OVFL` reports.
//!
//! The kernel's own count lacks what Shunt has dropped. It also includes the copies of multicast
//! that Shunt's filter discards, which the program has not lost.

use std::os::fd::BorrowedFd;

use libc::{SO_RXQ_OVFL, SOL_SOCKET};
use shunt_sys::option;

use super::options::int;
use crate::RecvRequest;
use crate::request::control_messages;

#[derive(Debug, Default)]
pub(crate) struct Drops {
    /// The socket has `SO_RXQ_OVFL`.
    pub(crate) is_reported: bool,
    /// The kernel's count when it was last read, and whether a ring then had a group of the socket's.
    kernel: u32,
    had_groups: bool,
    /// The part of that count that is no loss.
    hidden: u32,
    /// The highest count that the program has been told.
    latest: u32,
}

/// What Shunt has dropped for want of room.
pub(crate) fn own_drops(counters: &shunt_stats::Socket) -> u32 {
    counters.drops_buffer_full.get().wrapping_add(counters.drops_ring_full.get()) as u32
}

/// How many packets the kernel's socket has dropped: `SK_MEMINFO_DROPS` of `SO_MEMINFO`.
pub(crate) fn kernel_drops(fd: BorrowedFd<'_>) -> u32 {
    let mut words = [0; (libc::SK_MEMINFO_DROPS as usize + 1) * size_of::<u32>()];
    let read = option::get_bytes(fd, SOL_SOCKET, libc::SO_MEMINFO, &mut words);
    read.ok().and(words.last_chunk().copied()).map_or(0, u32::from_ne_bytes)
}

impl Drops {
    /// Reads the kernel's count. What it drops while a ring has groups is taken for copies.
    pub(crate) fn sample(&mut self, fd: BorrowedFd<'_>, has_groups: bool) {
        let is_copies = std::mem::replace(&mut self.had_groups, has_groups) | has_groups;
        if is_copies || self.is_reported {
            let before = std::mem::replace(&mut self.kernel, kernel_drops(fd));
            let copies = if is_copies { self.kernel.wrapping_sub(before) } else { 0 };
            self.hidden = self.hidden.wrapping_add(copies);
        }
    }

    /// Whether the kernel's own reports would be wrong.
    pub(crate) fn needs_correction(&self, counters: &shunt_stats::Socket) -> bool {
        self.is_reported && own_drops(counters) | self.hidden != 0
    }

    /// The count for a datagram from a ring, before which Shunt had dropped `own`.
    pub(crate) fn before_own(&mut self, own: u32) -> u32 {
        self.report(self.kernel, own)
    }

    fn report(&mut self, kernel: u32, own: u32) -> u32 {
        let count = kernel.wrapping_sub(self.hidden).wrapping_add(own);
        // The count wraps, but never goes back.
        if count.wrapping_sub(self.latest) as i32 > 0 {
            self.latest = count;
        }
        self.latest
    }

    /// Corrects the count that the kernel has just given with a datagram. `counters` is `None` if
    /// Shunt's latest drops came after that datagram.
    pub(crate) fn correct(
        &mut self,
        request: &mut RecvRequest<'_>,
        counters: Option<&shunt_stats::Socket>,
    ) {
        if !self.is_reported {
            return;
        }
        request.rewrite_controls(|old, controls| {
            let messages = || control_messages(old).flatten();
            let is_count =
                |&(level, kind, _): &(_, _, &[u8])| (level, kind) == (SOL_SOCKET, SO_RXQ_OVFL);
            let kernel = messages().find(is_count).and_then(|(.., value)| int(value)).unwrap_or(0);
            let count = self.report(kernel as u32, counters.map_or(0, own_drops)).to_ne_bytes();
            // The count follows the timestamps, and is left out while it is 0.
            let stamps = messages().filter(|it| it.0 == SOL_SOCKET && !is_count(it));
            let count = (count != [0; 4]).then_some((SOL_SOCKET, SO_RXQ_OVFL, &count[..]));
            let all = stamps.chain(count).chain(messages().filter(|it| it.0 != SOL_SOCKET));
            all.for_each(|(level, kind, value)| controls.add(level, kind, value));
        });
    }
}
