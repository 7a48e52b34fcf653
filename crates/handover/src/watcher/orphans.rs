//! Connections that the kernel has refused to take back, and that no program looks after any more.
//!
//! Their sockets stay frozen, so the peer gets no answer and no reset, just as if the host were off
//! the network.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::sockopt;
use shunt_sys::Transient;

use super::channel::Deadline;
use crate::record::Phase;
use crate::{Failure, Handover, Outlook, Stream, kernel, resume};

/// How long Linux retransmits for a closed socket, with the default `tcp_orphan_retries`.
pub(super) const LIFETIME: Duration = Duration::from_secs(102);
pub(super) const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
/// Linux's minimum retransmission timeout, so that retries are at least as frequent as the kernel's
/// would be.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// A socket, and the watcher's own copy of its stream.
pub(super) struct Orphan {
    socket: Transient,
    stream: Stream,
    outlook: Outlook,
    expires: Deadline,
    withholds_resets: bool,
}

impl Orphan {
    pub(super) fn new(socket: Transient, stream: Stream, outlook: Outlook) -> Self {
        Self {
            socket,
            stream,
            outlook,
            expires: Deadline::after(LIFETIME),
            withholds_resets: false,
        }
    }

    pub(super) fn replay_route(&self) -> u8 {
        self.stream.saved().can_replay
    }

    /// Does every step of hand-back except resuming.
    pub(super) fn restore(&mut self, handover: &mut Handover) -> Result<(), Failure> {
        let fd = self.socket.as_fd();
        match self.stream.phase() {
            Phase::Idle | Phase::Restored => Ok(()),
            Phase::Freezing => resume::thaw(fd, &self.stream).map_err(Failure::at("thaw")),
            Phase::Frozen | Phase::Rebuilding | Phase::Parked => {
                handover.restore_for(fd, &mut self.stream, self.outlook)
            }
        }
    }

    pub(super) fn flow(&self) -> shunt_device::FlowKey {
        self.stream.flow()
    }

    pub(super) fn hand_back(&mut self, handover: &mut Handover) -> Result<(), Failure> {
        self.restore(handover)?;
        self.allow_resets(handover);
        handover.resume(self.socket.as_fd(), &self.stream)
    }

    /// A socket that could not even be connected again is closed, so the kernel would answer the
    /// peer with a reset as soon as its address was back.
    fn withhold_resets(&mut self, handover: &mut Handover) {
        let saved = self.stream.saved();
        if self.stream.phase() == Phase::Rebuilding && !self.withholds_resets {
            self.withholds_resets = handover.withhold_resets(saved.cookie, saved);
        }
    }

    fn allow_resets(&mut self, handover: &mut Handover) {
        if std::mem::take(&mut self.withholds_resets) {
            handover.allow_resets(self.stream.saved().cookie, self.stream.saved());
        }
    }

    /// Closes the socket now if closing it resets the peer. Otherwise returns it.
    pub(super) fn close_if_aborting(self, handover: &Handover) -> Option<Transient> {
        if !closes_with_reset(self.socket.as_fd()) {
            return Some(self.socket);
        }
        drop(self.socket);
        handover.solicit_reset(&self.stream);
        None
    }
}

/// The orphans that wait for another try.
pub(super) struct Orphans {
    waiting: Vec<Orphan>,
    next_try: Deadline,
    pause: Duration,
    resets: usize,
}

impl Orphans {
    pub(super) fn new() -> Self {
        Self { waiting: Vec::new(), next_try: Deadline::NEVER, pause: SHORTEST_PAUSE, resets: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// When [`retry`](Self::retry) next has something to do.
    pub(super) fn next_try(&self) -> Deadline {
        self.next_try
    }

    /// How many connections have had to be reset.
    pub(super) fn resets(&self) -> usize {
        self.resets
    }

    /// Queues an orphan for another try, or resets its connection if the failure is final or its
    /// time is up.
    pub(super) fn add(&mut self, mut orphan: Orphan, failure: Failure, handover: &mut Handover) {
        if failure.is_final() || orphan.expires.has_passed() {
            orphan.allow_resets(handover);
            handover.reset(orphan.socket.as_fd(), &orphan.stream);
            self.resets += 1;
            return;
        }
        orphan.withhold_resets(handover);
        if self.next_try == Deadline::NEVER {
            self.next_try = Deadline::after(self.pause);
        }
        self.waiting.push(orphan);
    }

    /// If a retry is due, tries every orphan again and closes those that the kernel accepts.
    pub(super) fn retry(&mut self, handover: &mut Handover) {
        if !self.next_try.has_passed() {
            return;
        }
        for mut orphan in std::mem::take(&mut self.waiting) {
            match orphan.hand_back(handover) {
                Ok(()) => {
                    orphan.close_if_aborting(handover).into_iter().for_each(close_without_linger)
                }
                Err(failure) => self.add(orphan, failure, handover),
            }
        }
        if self.is_empty() {
            (self.next_try, self.pause) = (Deadline::NEVER, SHORTEST_PAUSE);
        } else {
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
            self.next_try = Deadline::after(self.pause);
        }
    }
}

/// Closes a socket without lingering, which would hold up the watcher's other work.
pub(super) fn close_without_linger(socket: Transient) {
    if sockopt::socket_linger(&socket).is_ok_and(|linger| linger > Some(Duration::ZERO)) {
        let _ = sockopt::set_socket_linger(&socket, None);
    }
}

/// Whether closing the socket resets the peer. Such a close never lingers.
fn closes_with_reset(fd: BorrowedFd<'_>) -> bool {
    kernel::unread(fd).is_ok_and(|unread| unread != 0)
        || sockopt::socket_linger(fd) == Ok(Some(Duration::ZERO))
}
