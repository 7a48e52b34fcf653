//! The poll loop: frames from the rings to their sockets, the kernel's events, and pending work.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shunt_device::Occupancy;
use shunt_ring::{Fate, Packet, Polled, Receiver, Ring};
use shunt_sys::{Pause, keeping_errno, realtime_nanos};

use super::Stack;
use super::local::{LocalHandle, LocalPoller};
use super::table::{Entry, Table};
use crate::carrier::{Carrier, Context, Input, Protocol, Sink};
use crate::network::KernelEvent;
use crate::readiness::ReadyLists;
use crate::request::Name;
use crate::rings::PROVISIONAL;
use crate::timer_queue::{Early, Stray};
use crate::{MILLISECOND, RecvRequest, SleepList, SocketId};

/// Frames taken from one ring before their answers are sent.
const BATCH: usize = 32;
/// Enough batches to empty a ring, and few enough that a flood cannot hold the caller.
const BATCHES: usize = 64;
/// A segment this long is likely to be one of a burst. It is about the least MSS that hosts use.
const LONG_SEGMENT: usize = 512;
/// What one run of pending work does at most, so that it takes about a millisecond. Thousands of
/// connections may end or time out together, and the rest then wait for the next run.
const EXPIRIES: usize = 128;
pub(super) const HAND_BACKS: usize = 5;
/// A sleeper runs timers that are this near itself; the service thread's tick would be too coarse.
const NEAR_TIMER: u64 = 20 * MILLISECOND;
/// How soon pending work goes on that met a full device, or was too much for one run.
const BACKLOG_NAP: Duration = Duration::from_micros(50);

/// A receive call that is polling, so its socket's data may go straight into its buffer.
pub(super) struct Waiting<'a, 'call> {
    pub(super) id: SocketId,
    pub(super) request: &'a mut RecvRequest<'call>,
    pub(super) is_stream: bool,
    /// It has its datagram, or its buffer is full.
    pub(super) is_served: bool,
}

impl Sink for Option<&mut Waiting<'_, '_>> {
    const MAY_QUEUE: bool = true;

    #[inline(always)]
    fn room(&mut self) -> Option<usize> {
        self.as_mut().filter(|it| !it.is_served)?.request.room()
    }

    #[inline(always)]
    fn take(&mut self, payload: &[u8], source: impl FnOnce() -> Option<Name>) -> Fate {
        if let Some(Waiting { request, is_stream, is_served, .. }) = self {
            request.take(payload, source);
            *is_served = !*is_stream || request.pieces.remaining == 0;
        }
        Fate::Consume
    }
}

/// When a stack was last polled.
pub(super) struct PollTimes {
    /// The program's last poll, and a copy that the service thread reads without the lock.
    latest: u64,
    published: &'static AtomicU64,
    /// The service thread has polled, and no reader has caught up since.
    pub(super) by_service: bool,
}

impl PollTimes {
    pub(super) fn new(published: &'static AtomicU64) -> Self {
        Self { latest: 0, published, by_service: false }
    }

    /// The program has polled.
    #[inline(always)]
    pub(super) fn note(&mut self, now: u64) {
        self.latest = now;
        self.published.store(now, Relaxed);
    }

    /// Microseconds since it last did.
    #[inline(always)]
    pub(super) fn age(&self, now: u64) -> u64 {
        now - self.latest
    }
}

/// Gives each packet of a ring to its socket.
struct Dispatch<'a, 'waiting, 'call> {
    sockets: &'a mut Table,
    input: Input<'a>,
    waiting: Option<&'a mut Waiting<'waiting, 'call>>,
    /// The connection whose data the next frames are likely to continue.
    bursting: Option<SocketId>,
}

impl Dispatch<'_, '_, '_> {
    /// Returns how many it took. If it were inlined, a poll that finds nothing would pay for its set-up.
    #[inline(never)]
    fn take_frames(&mut self, ring: &mut Ring) -> usize {
        let mut taken = 0;
        loop {
            if let Some(id) = self.bursting.take() {
                taken += self.take_run(id, ring, BATCH - taken);
            }
            if taken == BATCH || self.is_served() || ring.receive(self) != Polled::Taken {
                return taken;
            }
            self.input.ready.forget_announcement();
            taken += 1;
        }
    }

    #[inline(always)]
    fn is_served(&self) -> bool {
        self.waiting.as_ref().is_some_and(|waiting| waiting.is_served)
    }

    /// Takes up to `most` frames that continue a connection's data, and returns how many.
    #[inline(always)]
    fn take_run(&mut self, id: SocketId, ring: &mut Ring, most: usize) -> usize {
        if self.is_served() || self.input.ready.has_announcement() || ring.device().is_empty() {
            return 0;
        }
        let Some(Entry { carrier: Carrier::Stream(connection), socket, .. }) =
            self.sockets.get_mut(id)
        else {
            return 0;
        };
        let mut waiting = self.waiting.as_deref_mut().filter(|it| it.id == id);
        let request = waiting.as_mut().map(|it| &mut *it.request);
        let taken = connection.take_run(socket, request, (ring, most), &mut self.input);
        if let Some(waiting) = waiting.filter(|_| taken != 0) {
            waiting.is_served = waiting.request.pieces.remaining == 0;
        }
        taken
    }
}

impl Receiver for Dispatch<'_, '_, '_> {
    #[inline(always)]
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) -> Fate {
        let Some(Entry { carrier, socket, .. }) = self.sockets.get_mut(SocketId(owner)) else {
            keep_early(owner, &{ *packet }, &mut self.input);
            return Fate::Consume;
        };
        let sink = &mut self.waiting.as_deref_mut().filter(|it| it.id.0 == owner);
        match carrier {
            Carrier::Stream(it) => {
                self.bursting = (packet.transport.len() >= LONG_SEGMENT).then(|| socket.id());
                it.input(socket, packet, sink, &mut self.input)
            }
            Carrier::Datagram(it) => it.input(socket, packet, sink, &mut self.input),
            Carrier::Kernel | Carrier::Local(_) => Fate::Consume,
        }
    }

    #[cold]
    fn stray(&mut self, ip: &[u8], segment_size: u16) {
        let (packet, interface) = (ip.to_vec(), self.input.interface);
        self.input.timers.add_stray(Stray { packet, segment_size, interface });
    }
}

#[cold]
#[inline(never)]
fn keep_early(owner: u32, packet: &Packet<'_>, input: &mut Input<'_>) {
    if owner & PROVISIONAL != 0 {
        let frame = packet.frame.with_bytes(packet.frame.bytes.to_vec());
        input.timers.add_early(Early {
            id: SocketId(owner ^ PROVISIONAL),
            slot: input.slot,
            frame,
        });
    }
}

/// Announces a frame to its socket, if it can wait on the ring for the socket's reader.
struct Announcer<'a> {
    sockets: &'a mut Table,
    ready: &'a mut ReadyLists,
    interface: u32,
}

impl Receiver for Announcer<'_> {
    const TAKES_ALL: bool = false;

    #[inline(always)]
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) -> Fate {
        if let Some(Entry { carrier, socket, .. }) = self.sockets.get_mut(SocketId(owner))
            && match carrier {
                Carrier::Stream(it) => it.may_leave_for_reader(packet, self.interface),
                Carrier::Datagram(it) => it.may_leave_for_reader(packet, self.interface),
                Carrier::Kernel | Carrier::Local(_) => false,
            }
        {
            socket.subscribers.announce(SocketId(owner), self.ready);
        }
        Fate::Leave
    }
}

/// Gives a frame to one socket only, since its flow's other owners have had it.
struct DispatchTo<'a>(SocketId, Dispatch<'a, 'a, 'a>);

impl Receiver for DispatchTo<'_> {
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) -> Fate {
        if owner & !PROVISIONAL == self.0.0 { self.1.deliver(owner, packet) } else { Fate::Consume }
    }

    fn stray(&mut self, ip: &[u8], segment_size: u16) {
        self.1.stray(ip, segment_size);
    }
}

impl Stack {
    /// Takes what has arrived, and does all that is due.
    #[inline]
    pub fn poll(&mut self) {
        self.poll_for(None);
    }

    #[inline(always)]
    pub(super) fn poll_for(&mut self, waiting: Option<&mut Waiting<'_, '_>>) {
        let now = self.cx.clock.now();
        self.polls.note(now);
        if self.cx.has_work(now) || self.cx.rings.iter().any(|(_, it)| !it.device().is_empty()) {
            self.take_all(now, waiting);
        } else {
            self.cx.ready.forget_announcement();
        }
    }

    /// Polls for a call that only reports what is ready. It leaves `errno` alone.
    ///
    /// A lone frame with data is announced and left on the ring, so that the receive which follows
    /// makes the only copy, and runs the timers. If another poll comes first, it takes the frame.
    #[inline(always)]
    pub fn poll_for_readiness(&mut self) {
        if !self.announce_lone_frame() {
            self.poll_out_of_line();
        }
    }

    /// Returns whether there is nothing more to do for now.
    #[inline(always)]
    fn announce_lone_frame(&mut self) -> bool {
        let Context { rings, timers, ready, network, clock, local, .. } = &mut self.cx;
        if network.has_events()
            || ready.has_announcement()
            || rings.len() != 1
            || !local.polled.is_empty()
        {
            return false;
        }
        let Some(ring) = rings.ring(0) else { return false };
        match ring.device().occupancy() {
            Occupancy::Empty => {
                let now = clock.now();
                self.polls.note(now);
                !timers.is_overdue(now)
            }
            // Taking a burst to the sockets' queues would copy what the readers want to borrow.
            Occupancy::One | Occupancy::Lendable if !timers.has_staged() => {
                let interface = ring.link().index;
                ring.receive_predicted(Announcer { sockets: &mut self.sockets, ready, interface });
                ready.has_announcement()
            }
            Occupancy::One | Occupancy::Lendable | Occupancy::Unknown => false,
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_out_of_line(&mut self) {
        keeping_errno(|| self.poll());
        LocalPoller(self).poll();
    }

    /// The program has read all that a socket held. If the service thread fetched that, it must
    /// leave the next frame alone, or it would stay in the program's way for good.
    #[inline(always)]
    pub(super) fn note_caught_up(&mut self) {
        if std::mem::take(&mut self.polls.by_service) {
            self.polls.published.store(self.cx.clock.now(), Relaxed);
        }
    }

    /// Returns whether any frame had arrived.
    #[inline(always)]
    pub(super) fn take_all(
        &mut self,
        mut now: u64,
        mut waiting: Option<&mut Waiting<'_, '_>>,
    ) -> bool {
        if self.cx.network.has_events() {
            self.take_kernel_events();
        }
        let mut any = false;
        for _ in 0..BATCHES {
            let most = self.take_batch(now, waiting.as_deref_mut());
            any |= most != 0;
            if self.cx.timers.is_due(now) && !self.catch_up(now, waiting.as_ref().map(|it| it.id)) {
                break;
            }
            if most < BATCH
                || waiting.as_ref().is_some_and(|it| it.is_served || self.has_queued(it.id))
            {
                break;
            }
            now = self.cx.clock.now();
        }
        any
    }

    /// Runs pending work, and returns whether it has kept up. The `caller`'s own hand-back never waits,
    /// or its call would miss the end of the connection.
    #[inline(never)]
    fn catch_up(&mut self, now: u64, caller: Option<SocketId>) -> bool {
        self.run_pending();
        if let Some((id, reason)) =
            caller.and_then(|id| Some((id, self.cx.timers.take_hand_back_of(id)?)))
        {
            self.socket(id).try_hand_back(reason);
        }
        !self.cx.timers.has_backlog(now)
    }

    fn has_queued(&mut self, id: SocketId) -> bool {
        self.sockets
            .get_mut(id)
            .and_then(|it| it.carrier.datagram())
            .is_some_and(|it| it.has_queued())
    }

    /// Takes frames until a UDP socket's queue has a datagram, or the rings are empty.
    pub(super) fn poll_until_queued(&mut self, id: SocketId) -> bool {
        let now = self.cx.clock.now();
        self.polls.note(now);
        self.drain_until(now, |stack| stack.has_queued(id));
        if self.cx.timers.is_due(now) {
            self.run_pending();
        }
        self.has_queued(id)
    }

    /// Takes every frame that is waiting, leaving what follows from them on the timer queue.
    pub(super) fn drain_rings(&mut self) {
        let now = self.cx.clock.now();
        self.drain_until(now, |_| false);
    }

    /// Some rules have been made or removed. Passes on the frames that they took.
    pub fn take_leftovers(&mut self) {
        let _raised = self.cx.host.raise();
        self.cx.rings.iter().for_each(|(_, ring)| ring.device().catch_up());
        self.follow_commands();
        self.drain_rings();
        self.run_pending();
    }

    /// It takes no more frames than a ring can have held at the start, so a flood cannot prolong it.
    fn drain_until(&mut self, now: u64, mut is_done: impl FnMut(&mut Self) -> bool) {
        let mut is_over = |stack: &mut Self| stack.take_batch(now, None) < BATCH || is_done(stack);
        if !is_over(self) {
            let most = self.cx.rings.iter().map(|(_, ring)| ring.device().most_waiting()).max();
            let _ = (0..most.unwrap_or(0) / BATCH).find(|_| is_over(self));
        }
    }

    /// Returns the most frames that any ring had.
    #[inline(never)]
    fn take_batch(&mut self, now: u64, mut waiting: Option<&mut Waiting<'_, '_>>) -> usize {
        let Context { rings, timers, ready, network, .. } = &mut self.cx;
        let mut most = 0;
        for (slot, ring) in rings.iter() {
            if !ring.device().is_empty() {
                let input =
                    Input { timers, ready, network, now, slot, interface: ring.link().index };
                let (sockets, waiting) = (&mut self.sockets, waiting.as_deref_mut());
                // A call that has bytes already may have got them by the fast path just now.
                let bursting =
                    waiting.as_ref().filter(|it| it.request.pieces.done != 0).map(|it| it.id);
                most = most.max(Dispatch { sockets, input, waiting, bursting }.take_frames(ring));
            }
        }
        ready.forget_announcement();
        self.sort_staged(None);
        most
    }

    /// Delivers the frames that came before a socket had claimed their flows, or had given them up.
    /// No other frame may be taken in between.
    pub(super) fn take_early_frames(&mut self, id: SocketId) {
        let Context { rings, timers, ready, network, clock, .. } = &mut self.cx;
        for Early { slot, frame, .. } in timers.take_early(id) {
            let Some(ring) = rings.ring(slot) else { continue };
            let (now, interface) = (clock.now(), ring.link().index);
            let input = Input { timers, ready, network, now, slot, interface };
            let dispatch =
                Dispatch { sockets: &mut self.sockets, input, waiting: None, bursting: None };
            ring.receive_again(&frame.with_bytes(&frame.bytes), &mut DispatchTo(id, dispatch));
        }
        self.sort_staged(None);
    }

    /// Lets the sockets that wait for a device's commands go on, as far as those have been run.
    pub(super) fn follow_commands(&mut self) {
        self.cx.rings.take_awaiting().into_iter().for_each(|id| self.socket(id).follow_commands());
    }

    /// Moves staged datagrams to their sockets' queues. Some may wait on for the kernel's copy,
    /// unless their socket is `hurried`.
    #[inline(always)]
    pub(super) fn sort_staged(&mut self, hurried: Option<SocketId>) {
        if let Some(staged) = self.cx.timers.take_staged() {
            self.sort_staged_of(staged, hurried);
        }
    }

    #[cold]
    fn sort_staged_of(&mut self, ids: Vec<SocketId>, hurried: Option<SocketId>) {
        let now = realtime_nanos();
        for id in ids {
            let may_wait = (hurried != Some(id)).then_some(now);
            self.socket(id).with_datagram(|it, socket, cx| it.sort_staged(socket, may_wait, cx));
        }
    }

    #[cold]
    pub(super) fn take_kernel_events(&mut self) {
        let _pause = Pause::begin();
        for event in self.cx.network.take_events() {
            match event {
                KernelEvent::Announcements => self.follow_announcements(false),
                KernelEvent::Doorbell => LocalPoller(self).answer_doorbell(),
                KernelEvent::Socket(id, _) if (LocalHandle { stack: self, id }).exists() => {
                    LocalHandle { stack: self, id }.follow_kernel()
                }
                KernelEvent::Socket(id, events) => self
                    .socket(id)
                    .release(|it, socket, cx| it.note_kernel_events(socket, events, cx)),
            }
        }
        self.cx.network.rearm();
    }

    /// Does what is due, or a bounded part of it.
    #[inline(never)]
    pub(super) fn run_pending(&mut self) {
        if self.cx.host.has_taken_streams() {
            self.release_taken();
        }
        let now = self.cx.clock.now();
        // Output alone is part of the data path, which does not pay for timing.
        let mut pause = None;
        // Bounded, since a timer that cannot be served yet comes back already expired.
        for _ in 0..self.cx.timers.timer_count().min(EXPIRIES) {
            let Some((at, id)) = self.cx.timers.take_expired(now) else { break };
            pause.get_or_insert_with(Pause::begin);
            self.socket(id).with_stream(|it, socket, cx| it.expire(socket, at, now, cx));
        }
        if self.cx.timers.take_maintenance(now) {
            pause.get_or_insert_with(Pause::begin);
            self.cx.rings.maintain(false);
            self.review_fences(now);
            self.follow_commands();
            self.resume_postponed();
        }
        self.send_output(now);
        // A hand-back drains the rings, which can lead to more of everything.
        for _ in 0..HAND_BACKS {
            let Some((id, reason)) = self.cx.timers.take_hand_back() else { break };
            pause.get_or_insert_with(Pause::begin);
            self.socket(id).try_hand_back(reason);
            self.send_output(now);
        }
        if let Some(streams) = self.cx.timers.take_returned() {
            self.cx.kernel().release(&streams);
        }
        if let Some(strays) = self.cx.timers.take_strays() {
            strays.into_iter().for_each(|stray| self.cx.network.replay(stray));
        }
        self.cx.timers.reschedule();
    }

    /// Tells the sockets whose frames have left, and has the other fences looked at again soon.
    fn review_fences(&mut self, now: u64) {
        self.cx.rings.review_fences(now);
        while let Some(id) = self.cx.rings.take_unfenced() {
            self.socket(id).note_unfenced();
        }
        self.cx.rings.fence_pause(now).inspect(|it| self.cx.timers.hasten_maintenance(now + it));
    }

    /// Sends for every connection that has output, under one doorbell for each ring.
    fn send_output(&mut self, now: u64) {
        if self.cx.timers.has_output() {
            let mut waiting = self.cx.timers.take_output(std::mem::take(&mut self.spare_output));
            for id in waiting.drain(..) {
                self.socket(id).with_stream(|it, socket, cx| it.send_pending(socket, now, cx));
            }
            self.spare_output = waiting;
            self.cx.rings.flush();
        }
    }

    /// Has `sleep` end when a poll would have something to do.
    pub(super) fn watch_during(&mut self, sleep: &mut SleepList) {
        self.cx.rings.watch_during(sleep);
        self.cx.network.watch_during(sleep);
        let now = self.cx.clock.now();
        if self.cx.timers.has_output() || self.cx.timers.has_backlog(now) {
            sleep.limit(BACKLOG_NAP);
        }
        self.cx.rings.fence_pause(now).inspect(|&it| sleep.limit(Duration::from_micros(it)));
        let until_timer = self.cx.timers.next_timer().saturating_sub(now);
        if until_timer < NEAR_TIMER.max(self.cx.host.least_service_pause()) {
            sleep.limit(Duration::from_micros(until_timer));
        }
    }
}
