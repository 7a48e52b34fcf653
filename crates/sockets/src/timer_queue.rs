//! Work that waits until no frame is being read, or until its time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::mem;

use shunt_device::ReceivedFrame;
use shunt_handover::Stream;
use shunt_stats::Reason;

use crate::{MILLISECOND, NEVER, SocketId};

const MAINTENANCE_INTERVAL: u64 = 5 * MILLISECOND;
/// The program's own calls leave routine maintenance for this long, so that few of them pay for it.
const LONGEST_MAINTENANCE_INTERVAL: u64 = 20 * MILLISECOND;
const TIMERS_PER_SOCKET: usize = 4;
const SPARE_TIMERS: usize = 256;
/// Adopting a UDP socket, steering a flow and attaching a filter each take up to 0.1 ms. The sockets
/// of a feed are all ready for them at once, so these steps are rationed: a few, then one in a while.
const STEP_INTERVAL: u64 = 400;
const STEPS_AT_ONCE: u64 = 2;
/// Frames are early only until the thread that made their rule has the lock again.
const MOST_EARLY_FRAMES: usize = 1 << 16;
const SOCKETS_PER_PRUNING_STEP: usize = 2048;

type Timers = BinaryHeap<Reverse<(u64, SocketId)>>;

/// A heap without replaced timers, which so far has those of the first `sockets`.
#[derive(Default)]
struct Pruned {
    timers: Timers,
    sockets: usize,
}

/// An IP packet that a ring took, but that is the kernel's.
pub(crate) struct Stray {
    pub(crate) packet: Vec<u8>,
    pub(crate) segment_size: u16,
    pub(crate) interface: u32,
}

/// A frame that came before its socket had claimed its flow.
pub(crate) struct Early {
    pub(crate) id: SocketId,
    pub(crate) slot: usize,
    pub(crate) frame: ReceivedFrame<Vec<u8>>,
}

#[derive(Default)]
pub(crate) struct TimerQueue {
    /// The earliest deadline of any work, not counting maintenance.
    due: u64,
    /// Connections with something to send.
    output: Vec<SocketId>,
    hand_backs: BTreeMap<SocketId, Reason>,
    /// UDP sockets that have staged datagrams, of which the kernel may have copies.
    staged: Vec<SocketId>,
    strays: Vec<Stray>,
    early: Vec<Early>,
    /// The streams of connections that are back in the kernel. The watcher releases them together.
    returned: Vec<Stream>,
    /// A timer that is put off stays here until its old time, when its socket sets it anew.
    timers: Timers,
    pruned: Option<Pruned>,
    maintenance: u64,
    /// When maintenance can wait no longer for a poll that has other work.
    last_call: u64,
    /// The earlier of that and `due`, or 0 while datagrams are staged, so that an idle poll makes one test.
    overdue: u64,
    /// When the steps so far would have been over, had each waited for its interval.
    steps_until: u64,
}

impl TimerQueue {
    #[inline(always)]
    pub(crate) fn is_due(&self, now: u64) -> bool {
        self.is_pressing(now) || now >= self.maintenance
    }

    /// Whether a poll that finds nothing has work to do all the same.
    #[inline(always)]
    pub(crate) fn is_overdue(&self, now: u64) -> bool {
        now >= self.overdue
    }

    #[inline(always)]
    fn set_due(&mut self, due: u64) {
        self.due = due;
        self.update_overdue();
    }

    #[inline(always)]
    fn update_overdue(&mut self) {
        self.overdue = if self.has_staged() { 0 } else { self.due.min(self.last_call) };
    }

    /// Whether more than the devices' maintenance is due.
    #[inline(always)]
    pub(crate) fn is_pressing(&self, now: u64) -> bool {
        now >= self.due
    }

    #[inline]
    pub(crate) fn add_output(&mut self, id: SocketId) {
        self.output.push(id);
        self.set_due(0);
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(crate) fn add_hand_back(&mut self, id: SocketId, reason: Reason) {
        self.hand_backs.insert(id, reason);
        self.set_due(0);
    }

    pub(crate) fn add_staged(&mut self, id: SocketId) {
        self.staged.push(id);
        self.update_overdue();
    }

    #[inline(always)]
    pub(crate) fn has_staged(&self) -> bool {
        !self.staged.is_empty()
    }

    #[inline(always)]
    pub(crate) fn take_staged(&mut self) -> Option<Vec<SocketId>> {
        self.has_staged().then(|| mem::take(&mut self.staged)).inspect(|_| self.update_overdue())
    }

    pub(crate) fn add_stray(&mut self, stray: Stray) {
        self.strays.push(stray);
        self.set_due(0);
    }

    pub(crate) fn add_early(&mut self, early: Early) {
        if self.early.len() < MOST_EARLY_FRAMES {
            self.early.push(early);
        }
        self.hasten_maintenance(0);
    }

    pub(crate) fn has_early(&self, id: SocketId) -> bool {
        self.early.iter().any(|early| early.id == id)
    }

    pub(crate) fn take_early(&mut self, id: SocketId) -> Vec<Early> {
        self.early.extract_if(.., |early| early.id == id).collect()
    }

    pub(crate) fn add_returned(&mut self, stream: Stream) {
        self.returned.push(stream);
        self.set_due(0);
    }

    pub(crate) fn add_timer(&mut self, id: SocketId, at: u64) {
        self.timers.push(Reverse((at, id)));
        if let Some(pruned) = self.pruned.as_mut().filter(|it| (id.0 as usize) < it.sockets) {
            pruned.timers.push(Reverse((at, id)));
        }
        self.set_due(self.due.min(at));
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
        let is_due = now >= self.maintenance;
        if is_due {
            self.maintenance = now + MAINTENANCE_INTERVAL;
            self.last_call = now + LONGEST_MAINTENANCE_INTERVAL;
            self.update_overdue();
        }
        is_due
    }

    /// Whether it is time for another of the steps that move UDP flows to the rings.
    #[inline]
    pub(crate) fn may_take_step(&self, now: u64) -> bool {
        self.next_step() <= now
    }

    #[inline]
    pub(crate) fn next_step(&self) -> u64 {
        self.steps_until.saturating_sub((STEPS_AT_ONCE - 1) * STEP_INTERVAL)
    }

    pub(crate) fn note_step(&mut self, now: u64) {
        self.steps_until = self.steps_until.max(now) + STEP_INTERVAL;
    }

    /// Brings the devices' next maintenance forward to `at`.
    pub(crate) fn hasten_maintenance(&mut self, at: u64) {
        self.maintenance = self.maintenance.min(at);
        self.last_call = self.last_call.min(at);
        self.update_overdue();
    }

    /// Exchanges the list of connections that have output for `empty`, so neither is reallocated.
    pub(crate) fn take_output(&mut self, empty: Vec<SocketId>) -> Vec<SocketId> {
        mem::replace(&mut self.output, empty)
    }

    pub(crate) fn take_hand_back(&mut self) -> Option<(SocketId, Reason)> {
        self.hand_backs.pop_first()
    }

    /// Takes the socket's hand-back out of the queue, if it is there.
    pub(crate) fn take_hand_back_of(&mut self, id: SocketId) -> Option<Reason> {
        self.hand_backs.remove(&id)
    }

    /// Whether hand-backs or expired timers are waiting.
    pub(crate) fn has_backlog(&self, now: u64) -> bool {
        !self.hand_backs.is_empty() || self.next_timer() <= now
    }

    pub(crate) fn take_returned(&mut self) -> Option<Vec<Stream>> {
        (!self.returned.is_empty()).then(|| mem::take(&mut self.returned))
    }

    pub(crate) fn take_strays(&mut self) -> Option<Vec<Stray>> {
        (!self.strays.is_empty()).then(|| mem::take(&mut self.strays))
    }

    /// A run of pending work is over. Output that is left met a full device.
    pub(crate) fn reschedule(&mut self) {
        let is_done = !self.has_output() && self.hand_backs.is_empty();
        self.set_due(if is_done { self.next_timer() } else { 0 });
    }

    /// One step of dropping replaced timers, once they far outnumber those of so many `sockets`.
    /// A keepalive timer is set anew after each exchange, and each old one would stay for hours.
    ///
    /// The old heap goes on serving while each socket's `current` timers are copied to a new one.
    /// That may keep some that have expired, which their sockets ignore as they do replaced ones.
    pub(crate) fn prune<T: Iterator<Item = u64>>(
        &mut self,
        sockets: usize,
        current: impl Fn(SocketId) -> T,
    ) {
        if self.pruned.is_none() && self.timers.len() > TIMERS_PER_SOCKET * sockets + SPARE_TIMERS {
            self.pruned = Some(Pruned::default());
        }
        let Some(pruned) = &mut self.pruned else { return };
        let end = sockets.min(pruned.sockets + SOCKETS_PER_PRUNING_STEP);
        for id in (pruned.sockets..end).map(|id| SocketId(id as u32)) {
            pruned.timers.extend(current(id).map(|at| Reverse((at, id))));
        }
        pruned.sockets = end;
        if let Some(pruned) = self.pruned.take_if(|_| end == sockets) {
            self.timers = pruned.timers;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_in_steps_keeps_the_timers_that_are_set_meanwhile() {
        let (mut queue, sockets) = (TimerQueue::default(), SOCKETS_PER_PRUNING_STEP + 1);
        (0..10 * sockets).for_each(|_| queue.add_timer(SocketId(0), 5));
        let current = |id: SocketId| [100 + u64::from(id.0)].into_iter();

        queue.prune(sockets, current);
        assert_eq!(queue.next_timer(), 5);
        queue.add_timer(SocketId(1), 7);
        queue.prune(sockets, current);

        assert_eq!(queue.timer_count(), sockets + 1);
        assert_eq!(
            [queue.take_expired(100), queue.take_expired(100)],
            [Some((7, SocketId(1))), Some((100, SocketId(0)))]
        );
    }
}
