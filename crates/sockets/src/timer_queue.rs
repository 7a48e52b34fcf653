//! Work that waits until no frame is being read, or until its time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;

use shunt_handover::Stream;
use shunt_stats::Reason;

use crate::{MILLISECOND, NEVER, SocketId};

const MAINTENANCE_INTERVAL: u64 = 5 * MILLISECOND;
const TIMERS_PER_SOCKET: usize = 4;
const SPARE_TIMERS: usize = 256;

/// An IP packet that a ring took, but that is the kernel's.
pub(crate) struct Stray {
    pub(crate) packet: Vec<u8>,
    pub(crate) segment_size: u16,
    pub(crate) interface: u32,
}

#[derive(Default)]
pub(crate) struct TimerQueue {
    /// The earliest deadline of any work, not counting maintenance.
    due: u64,
    /// Connections with something to send.
    output: Vec<SocketId>,
    hand_backs: Vec<(SocketId, Reason)>,
    /// UDP sockets that have staged datagrams, of which the kernel may have copies.
    staged: Vec<SocketId>,
    strays: Vec<Stray>,
    /// The streams of connections that are back in the kernel. The watcher releases them together.
    returned: Vec<Stream>,
    /// A timer that is put off stays here until its old time, when its socket sets it anew.
    timers: BinaryHeap<Reverse<(u64, SocketId)>>,
    maintenance: u64,
}

impl TimerQueue {
    #[inline(always)]
    pub(crate) fn is_due(&self, now: u64) -> bool {
        self.is_pressing(now) || now >= self.maintenance
    }

    /// Whether more than the devices' maintenance is due.
    #[inline(always)]
    pub(crate) fn is_pressing(&self, now: u64) -> bool {
        now >= self.due
    }

    #[inline]
    pub(crate) fn add_output(&mut self, id: SocketId) {
        self.output.push(id);
        self.due = 0;
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(crate) fn add_hand_back(&mut self, id: SocketId, reason: Reason) {
        self.hand_backs.push((id, reason));
        self.due = 0;
    }

    pub(crate) fn add_staged(&mut self, id: SocketId) {
        self.staged.push(id);
    }

    #[inline(always)]
    pub(crate) fn take_staged(&mut self) -> Option<Vec<SocketId>> {
        (!self.staged.is_empty()).then(|| mem::take(&mut self.staged))
    }

    pub(crate) fn add_stray(&mut self, stray: Stray) {
        self.strays.push(stray);
        self.due = 0;
    }

    pub(crate) fn add_returned(&mut self, stream: Stream) {
        self.returned.push(stream);
        self.due = 0;
    }

    pub(crate) fn add_timer(&mut self, id: SocketId, at: u64) {
        self.timers.push(Reverse((at, id)));
        self.due = self.due.min(at);
    }

    pub(crate) fn next_timer(&self) -> u64 {
        self.timers.peek().map_or(NEVER, |Reverse((at, _))| *at)
    }

    pub(crate) fn timer_count(&self) -> usize {
        self.timers.len()
    }

    pub(crate) fn take_expired(&mut self, now: u64) -> Option<(u64, SocketId)> {
        (self.next_timer() <= now).then(|| self.timers.pop())?.map(|Reverse(timer)| timer)
    }

    /// Whether the devices' maintenance is due, which it then no longer is.
    pub(crate) fn take_maintenance(&mut self, now: u64) -> bool {
        (now >= self.maintenance).then(|| self.maintenance = now + MAINTENANCE_INTERVAL).is_some()
    }

    /// Brings the devices' next maintenance forward to `at`.
    pub(crate) fn hasten_maintenance(&mut self, at: u64) {
        self.maintenance = self.maintenance.min(at);
    }

    /// Exchanges the list of connections that have output for `empty`, so neither is reallocated.
    pub(crate) fn take_output(&mut self, empty: Vec<SocketId>) -> Vec<SocketId> {
        mem::replace(&mut self.output, empty)
    }

    pub(crate) fn take_hand_back(&mut self) -> Option<(SocketId, Reason)> {
        self.hand_backs.pop()
    }

    pub(crate) fn take_returned(&mut self) -> Option<Vec<Stream>> {
        (!self.returned.is_empty()).then(|| mem::take(&mut self.returned))
    }

    pub(crate) fn take_strays(&mut self) -> Option<Vec<Stray>> {
        (!self.strays.is_empty()).then(|| mem::take(&mut self.strays))
    }

    /// All that was due has been taken. Output that is left met a full device.
    pub(crate) fn reschedule(&mut self) {
        self.due = if self.has_output() { 0 } else { self.next_timer() };
    }

    /// Keeps only the `current` timers of so many `sockets`, once replaced ones far outnumber them.
    /// A keepalive timer is set anew after each exchange, and each old one would stay for hours.
    pub(crate) fn prune(&mut self, sockets: usize, current: impl Iterator<Item = (u64, SocketId)>) {
        if self.timers.len() > TIMERS_PER_SOCKET * sockets + SPARE_TIMERS {
            self.timers = current.map(Reverse).collect();
        }
    }
}
