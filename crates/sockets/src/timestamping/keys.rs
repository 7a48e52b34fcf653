//! The numbers that `SOF_TIMESTAMPING_OPT_ID` gives to sends.
//!
//! The kernel numbers only what it sends itself, so its numbers are corrected as they are read.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use libc::{SOL_SOCKET, SOL_TCP};
use shunt_sys::{Errno, Result, option, raw};
use shunt_tcp::Seq;

use super::flags::{Flags, NUMBERED, NUMBERED_FROM_WRITE};
use crate::socket::options::number;

/// The kernel's stamps are read long before it has sent this many more runs of datagrams.
const MOST_SHIFTS: usize = 64;

/// The byte of a connection that has the number 0.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FirstByte {
    /// It follows this many acknowledged bytes. Only an adoption reveals its sequence number.
    After(u64),
    At(Seq),
}

#[derive(Debug, Default)]
pub(crate) struct Keys {
    /// The next datagram's number, and the one that the kernel would give it.
    next: u32,
    kernel_next: u32,
    /// From which of the kernel's numbers on to add how much.
    shifts: VecDeque<(u32, u32)>,
    /// The send that is about to go to the kernel, and the one that has gone, use up a number.
    is_intended: bool,
    is_in_kernel: bool,
    pub(crate) first_byte: Option<FirstByte>,
}

impl Keys {
    /// For a connection in the kernel, on which the program has just set `flags`.
    pub(super) fn of_kernel_connection(fd: BorrowedFd<'_>, flags: Flags) -> Self {
        const TRIES: usize = 8;
        let set = |flags: u32| option::set(fd, SOL_SOCKET, libc::SO_TIMESTAMPING, flags as i32);
        let (mut acknowledged, mut unacknowledged) = kernel_position(fd);
        // An acknowledgement may have come since the kernel chose the first byte. Then it has to
        // choose again, between two readings that agree.
        for _ in 0..TRIES {
            let _ = set(flags.0 & !(NUMBERED | NUMBERED_FROM_WRITE)).and_then(|()| set(flags.0));
            let before = acknowledged;
            (acknowledged, unacknowledged) = kernel_position(fd);
            if acknowledged == before {
                break;
            }
        }
        let skipped = if flags.has(NUMBERED_FROM_WRITE) { unacknowledged } else { 0 };
        Self { first_byte: Some(FirstByte::After(acknowledged + skipped)), ..Self::default() }
    }

    /// For an adopted connection, whose `first` byte follows `count` others. Its frozen socket has
    /// chosen the byte at which it was frozen.
    pub(crate) fn of_adopted_connection(fd: BorrowedFd<'_>, first: Seq, count: u64) -> Self {
        let shift = kernel_position(fd).0.wrapping_sub(count) as u32;
        let (shifts, first_byte) = ([(0, shift)].into(), Some(FirstByte::At(first)));
        Self { shifts, first_byte, ..Self::default() }
    }

    /// The number of the next datagram.
    pub(crate) fn next(&self) -> u32 {
        self.next
    }

    /// A ring has taken a stamped datagram.
    pub(crate) fn advance(&mut self) {
        (self.next, self.is_intended) = (self.next.wrapping_add(1), false);
    }

    /// Says whether the send that is being attempted would use up a number in the kernel.
    pub(crate) fn intend(&mut self, is_numbered: bool) {
        self.is_intended = is_numbered;
    }

    /// A call is going to the kernel. Its stamp may be read before it returns.
    pub(crate) fn enter_kernel(&mut self) {
        if std::mem::take(&mut self.is_intended) {
            self.is_in_kernel = true;
            self.count_kernel(1);
        }
    }

    pub(crate) fn finish_kernel_send(&mut self, result: Result<usize>) {
        // The firewall and the qdisc refuse a datagram only after it has got its number.
        let is_unused = !matches!(result, Ok(_) | Err(Errno::PERM | Errno::NOBUFS));
        if std::mem::take(&mut self.is_in_kernel) && is_unused {
            self.count_kernel(u32::MAX);
        }
    }

    fn count_kernel(&mut self, count: u32) {
        let shift = self.next.wrapping_sub(self.kernel_next);
        if self.shifts.back().is_none_or(|&(_, last)| last != shift) {
            if self.shifts.len() == MOST_SHIFTS {
                self.shifts.pop_front();
            }
            self.shifts.push_back((self.kernel_next, shift));
        }
        self.next = self.next.wrapping_add(count);
        self.kernel_next = self.kernel_next.wrapping_add(count);
    }

    /// The number that the program expects in place of the kernel's `key`.
    pub(super) fn correct(&mut self, key: u32) -> u32 {
        let is_from = |first: u32| key.wrapping_sub(first) as i32 >= 0;
        // Another process has sent on the socket, or a call that Shunt did not count.
        if self.first_byte.is_none() && is_from(self.kernel_next) {
            self.count_kernel(key.wrapping_sub(self.kernel_next) + 1);
        }
        let found = self.shifts.iter().rfind(|&&(first, _)| is_from(first));
        key.wrapping_add(found.or(self.shifts.front()).map_or(0, |&(_, shift)| shift))
    }
}

/// How many of a kernel connection's bytes are acknowledged, and how many more are written.
fn kernel_position(fd: BorrowedFd<'_>) -> (u64, u64) {
    const TCP_SYN_SENT: u8 = 2;
    /// Where `struct tcp_info` has `tcpi_bytes_acked`.
    const BYTES_ACKED: usize = 120;
    let queued = raw::ioctl_int(fd, raw::Query::SendQueue).unwrap_or(0) as u64;
    let mut info = [0; BYTES_ACKED + size_of::<u64>()];
    let _ = option::get_bytes(fd, SOL_TCP, libc::TCP_INFO, &mut info);
    (number(&info[BYTES_ACKED..]), queued + u64::from(info[0] == TCP_SYN_SENT))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send_by_kernel(keys: &mut Keys, result: Result<usize>) {
        keys.intend(true);
        keys.enter_kernel();
        keys.finish_kernel_send(result);
    }

    #[test]
    fn datagrams_are_numbered_in_order_whichever_path_each_takes() {
        let mut keys = Keys::default();
        send_by_kernel(&mut keys, Ok(1));
        (0..3).for_each(|_| keys.advance());
        send_by_kernel(&mut keys, Err(Errno::CONNREFUSED));
        keys.advance();
        send_by_kernel(&mut keys, Ok(1));
        keys.advance();
        send_by_kernel(&mut keys, Ok(1));

        assert_eq!(([0, 1, 2].map(|key| keys.correct(key)), keys.next()), ([0, 5, 7], 8));
    }

    #[test]
    fn sends_that_were_not_seen_are_counted_from_their_stamps() {
        let mut keys = Keys::default();
        keys.advance();

        assert_eq!((keys.correct(2), keys.next()), (3, 4));
    }
}
