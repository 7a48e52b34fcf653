//! Noticing that the program has changed its ways since a socket was adopted.
//!
//! It may have closed the socket or shut it down, set `O_NONBLOCK` or begun to wait for it, all without libc. The
//! service thread looks for each. A waiter is only suspected here; `/proc` then says for sure.

use std::mem;

use shunt_device::Protocol;
use shunt_stats::Reason;
use shunt_sys::{Errno, option};

use crate::device_probe::Sightings;
use crate::interest::{FAILED, READABLE};
use crate::socket::{Path, Socket};
use crate::{Occasion, Progress, SocketId, Stack, Transfer};

/// What the audits have seen of one socket since its adoption.
#[derive(Debug, Default)]
pub(super) struct Audit {
    /// It was adopted as it was named, and no call has waited on it yet.
    provisional: bool,
    /// `O_NONBLOCK` was set out of sight, so a call that waits in Shunt should never have waited.
    unblocked_unseen: bool,
    last: Reads,
    /// The audits in a row that have found the same data unread.
    stalled: u32,
    /// The audits that have found it read in vain, outside any epoll set that Shunt serves.
    fruitless: u32,
}

/// A socket's receive calls so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Reads {
    successes: u64,
    failures: u64,
}

impl Audit {
    pub(super) fn begin(socket: &Socket, occasion: Occasion) -> Self {
        Self { provisional: occasion == Occasion::Named, last: socket.reads(), ..Self::default() }
    }

    pub(super) fn is_provisional(&self) -> bool {
        self.provisional
    }

    /// Whether to look for a waiter. One that sleeps for good leaves data unread, and one with a
    /// timer reads in vain at each tick. Both are asked about less often the longer they last.
    fn suspects_waiter(&mut self, reads: Reads, has_unread: bool, is_in_doubt: bool) -> bool {
        let before = mem::replace(&mut self.last, reads);
        let was_stalled = if reads == before { self.stalled } else { 0 };
        self.stalled = if has_unread { was_stalled.saturating_add(1) } else { 0 };
        let is_fruitless = is_in_doubt && reads.failures != before.failures;
        self.fruitless = self.fruitless.saturating_add(is_fruitless.into());
        // Data that is unread once may have only just come, unless nothing has ever been read.
        let least = if self.provisional && reads == Reads::default() { 1 } else { 2 };
        self.stalled >= least && self.stalled.is_power_of_two()
            || is_fruitless && self.fruitless.is_power_of_two()
    }
}

impl Socket {
    fn reads(&self) -> Reads {
        let counters = &self.counters;
        let successes = counters.rx_packets.get() + counters.kernel_rx_packets.get();
        Reads { successes, failures: counters.rx_eagains.get() }
    }
}

impl Stack {
    /// The number of slots for [`audit`](Self::audit) to go through.
    pub fn slot_count(&self) -> u32 {
        self.sockets.ids().len() as u32
    }

    /// Looks at one socket. Returns whether a thread may be waiting for it in the kernel.
    pub fn audit(&mut self, id: SocketId) -> bool {
        let concerned = |socket: &Socket| socket.is_adopted() || socket.has_lost_descriptor;
        if !self.sockets.get(id).is_some_and(concerned) || !self.catch_up_with_closes(id) {
            return false;
        }
        if let Some(Path::Stream(connection)) = self.sockets.get(id).map(|socket| &socket.path)
            && connection.stream.is_shut_down()
        {
            self.try_hand_back(id, Reason::Closing);
            self.run_pending();
            return false;
        }
        self.audit_blocking(id);
        let Some(socket) = self.sockets.get_mut(id) else { return false };
        let Some(events) = socket.readiness() else { return false };
        let (reads, is_in_doubt) = (socket.reads(), socket.nonblocking && !socket.is_in_seen_set());
        let has_failed = reads.failures != socket.candidacy.audit.last.failures;
        if has_failed && socket.is_only_spun_on() && socket.misleads_raw_waiters() {
            self.hand_back_to_unseen_waiter(id);
            return false;
        }
        socket.candidacy.audit.suspects_waiter(reads, events & READABLE != 0, is_in_doubt)
            && socket.candidacy.in_kernel == 0
    }

    /// Leaves the socket to the kernel if `sightings` show a waiter for it, and says whether they do.
    pub fn yield_to_waiter(&mut self, id: SocketId, sightings: &Sightings) -> bool {
        // A thread that Shunt has let into the kernel with it holds a ticket.
        let is_suspect = |it: &&mut Socket| it.is_adopted() && it.candidacy.in_kernel == 0;
        let Some(socket) = self.sockets.get_mut(id).filter(is_suspect) else { return false };
        let is_stalled =
            socket.candidacy.audit.stalled != 0 && socket.reads() == socket.candidacy.audit.last;
        let is_named =
            |fd| sightings.polled.contains(fd) || is_stalled && sightings.read.contains(fd);
        let mut sets = socket.interests.iter().flat_map(|interest| interest.set.descriptors());
        let is_awaited = sightings.members.contains(&socket.file)
            || socket.descriptors.iter().any(is_named)
            || sets.any(|fd| sightings.sets.contains(&fd));
        if is_awaited {
            self.hand_back_to_unseen_waiter(id);
            self.disable(id, Reason::UnseenWaiter);
        }
        is_awaited
    }

    /// A call is about to wait. If it is the socket's first, checks that the socket still blocks.
    #[inline]
    pub(crate) fn before_first_wait(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(id).filter(|it| it.candidacy.audit.provisional) {
            socket.candidacy.audit.provisional = false;
            self.audit_blocking(id);
        }
    }

    /// What becomes of a waiting call whose socket no longer blocks. It waits on, as in the kernel,
    /// unless the socket had stopped blocking before the call began.
    #[cold]
    pub(crate) fn after_unblocking(
        &self,
        id: SocketId,
        transfer: &impl Transfer,
        progress: Progress,
    ) -> Progress {
        let unseen = self.sockets.get(id).is_some_and(|it| it.candidacy.audit.unblocked_unseen);
        match (progress, transfer.transferred()) {
            (Progress::Blocked | Progress::Kernel, 0) if unseen => {
                Progress::Done(Err(Errno::AGAIN))
            }
            (Progress::Blocked | Progress::Kernel, moved) if unseen => Progress::Done(Ok(moved)),
            _ => progress,
        }
    }

    /// Notices an `O_NONBLOCK` that was set without libc, as async-io sets it.
    #[cold]
    fn audit_blocking(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id).filter(|socket| socket.is_adopted()) else {
            return;
        };
        if !socket.nonblocking && socket.is_nonblocking_in_kernel() {
            socket.read_blocking();
            socket.candidacy.audit.unblocked_unseen = true;
            socket.notify_sleepers(FAILED);
            self.hand_back_to_unseen_waiter(id);
        }
    }

    /// The socket is adopted again only on new evidence.
    fn hand_back_to_unseen_waiter(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.candidacy.waiters = Default::default();
        }
        self.hand_back(id, Reason::UnseenWaiter);
        self.sockets.get(id).inspect(|socket| socket.wake_kernel_waiters());
    }
}

impl Socket {
    /// The bytes that a hand-back queues wake nobody. Setting `SO_RCVLOWAT`, even to the value that
    /// it has, makes the kernel announce them.
    fn wake_kernel_waiters(&self) {
        let (fd, level, name) = (self.fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT);
        let _ = option::get(fd, level, name).and_then(|least| option::set(fd, level, name, least));
    }

    /// A frozen socket keeps the bytes that were unread at its adoption. A raw waiter would find it
    /// readable for ever, and so would spin rather than be seen asleep.
    pub(super) fn misleads_raw_waiters(&self) -> bool {
        self.transport.protocol == Protocol::Tcp
            && rustix::io::ioctl_fionread(self.fd()).is_ok_and(|unread| unread != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The audits, from 1, at which a socket is suspected. `reads` gives its counts at each.
    fn suspected(has_unread: bool, is_in_doubt: bool, reads: fn(u64) -> (u64, u64)) -> Vec<u64> {
        let mut audit = Audit::default();
        let suspects = |&serial: &u64| {
            let (successes, failures) = reads(serial);
            audit.suspects_waiter(Reads { successes, failures }, has_unread, is_in_doubt)
        };
        (1..20).filter(suspects).collect()
    }

    #[test]
    fn suspicion_is_checked_ever_less_often() {
        assert_eq!(suspected(true, false, |_| (5, 5)), [2, 4, 8, 16]);
        assert_eq!(suspected(false, true, |serial| (5, serial)), [1, 2, 4, 8, 16]);
    }

    #[test]
    fn an_idle_socket_a_slow_reader_and_an_event_loop_are_not_suspected() {
        assert_eq!(suspected(false, true, |_| (5, 0)), []);
        assert_eq!(suspected(true, true, |serial| (serial, 0)), []);
        assert_eq!(suspected(false, false, |serial| (serial, serial)), []);
    }
}
