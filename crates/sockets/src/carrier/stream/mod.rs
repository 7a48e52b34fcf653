//! An adopted TCP connection: the engine, joined to its bytes and its ring.

mod activity;
mod adoption;
mod calls;
mod hand_back;
mod history;
mod merging;
mod options;
mod reports;
mod stamps;
mod upkeep;

use std::sync::Arc;

use shunt_device::{Doorbell, Frame, SendError};
use shunt_handover::Stream;
use shunt_ring::{Fate, Headers, Packet, Region, Ring};
use shunt_stats::Reason;
use shunt_tcp::{HandBack, Outcome, Segment, Seq, Stall};

pub(crate) use self::adoption::{Candidate, obstacle_of};
pub(crate) use self::calls::Source;
pub(crate) use self::hand_back::OnRefusal;
use self::hand_back::{Departure, Ending};
pub(crate) use self::history::History;
use self::merging::Merger;
pub(crate) use self::options::{needs_live_socket, survives_rebuilding};
pub(crate) use self::reports::{Reports, asks_for_reports, kernel_unread};
use self::stamps::Stamps;
use self::upkeep::Upkeep;
use super::{Context, Input, Protocol, Sink};
use crate::readiness::{READABLE, WRITABLE};
use crate::socket::Socket;
use crate::timer_queue::TimerQueue;
use crate::{NEVER, RecvRequest, SocketId};

pub(crate) struct Connection {
    engine: shunt_tcp::Connection,
    stream: Stream,
    headers: Headers,
    slot: usize,
    /// Set while the device may read the send ring in place.
    region: Option<Arc<Region>>,
    /// The bytes of long writes since registering was last considered.
    copied_twice: usize,
    /// The time of its entry among the timer queue's timers.
    timer: u64,
    /// It is on the timer queue's list of connections with output.
    is_queued: bool,
    /// The program has found it unwritable, and is owed an event when that changes.
    wants_space: bool,
    /// The kernel would pass none of its packets, but cannot take it back. So it drops them itself.
    is_cut_off: bool,
    departure: Option<Box<Departure>>,
    /// Set once the socket has asked for timestamps.
    stamps: Option<Box<Stamps>>,
    upkeep: Upkeep,
}

impl Protocol for Connection {
    #[inline(always)]
    fn input<S: Sink>(
        &mut self,
        socket: &mut Socket,
        packet: &Packet<'_>,
        sink: &mut S,
        input: &mut Input<'_>,
    ) -> Fate {
        if S::MAY_QUEUE {
            let gained = self.take_segment(socket.id(), packet, sink, input);
            socket.notify_of_frame(gained, input.ready);
            return Fate::Consume;
        }
        if let Some(room) = sink.room()
            && let Some(segment) = self.plain_segment(packet)
            && segment.payload().len() <= room
            && self.engine.receive_predicted(input.now, &segment)
        {
            let fate = sink.take(segment.payload(), || None);
            self.stream.publish_read(self.engine.read_seq());
            self.publish_progress();
            self.schedule_after_read(socket.id(), input.timers);
            return fate;
        }
        Fate::Leave
    }

    #[inline(always)]
    fn may_leave_for_reader(&mut self, packet: &Packet<'_>, _: u32) -> bool {
        matches!(self.plain_segment(packet), Some(it) if self.engine.may_leave_for_reader(&it))
    }
}

impl Connection {
    /// The segment, if header prediction may be tried on it. That cannot owe a writer an event.
    #[inline(always)]
    fn plain_segment<'a>(&self, packet: &Packet<'a>) -> Option<Segment<'a>> {
        if self.wants_space | self.is_cut_off || self.departure.is_some() || packet.is_congested() {
            return None;
        }
        Segment::parse_plain(packet.transport)
    }

    /// Takes up to `most` of the ring's next frames, while they only bring this connection more data.
    /// They go to `request` if nothing is ahead of them. Returns how many it took.
    #[inline(never)]
    pub(crate) fn take_run(
        &mut self,
        socket: &mut Socket,
        request: Option<&mut RecvRequest<'_>>,
        (ring, most): (&mut Ring, usize),
        input: &mut Input<'_>,
    ) -> usize {
        let request = request.filter(|it| self.unread() == 0 && it.plain_room().is_some());
        let room = request.as_ref().map(|it| it.pieces.remaining);
        let is_open = self.departure.is_none() && !self.is_cut_off;
        let Some(run) = self.engine.begin_run(room.unwrap_or(usize::MAX)).filter(|_| is_open)
        else {
            return 0;
        };
        let (owner, read) = (socket.id().0, self.engine.read_seq());
        let run =
            Merger { owner, run, request, stream: &mut self.stream, read }.take_from(ring, most);
        if run.segments() != 0 {
            let len = self.engine.receive_run(input.now, &run);
            if room.is_some() {
                self.stream.publish_read(run.end());
                self.engine.consumed(len);
            }
            let outcome = Outcome { readable: true, ..Outcome::default() };
            let gained = self.absorb(socket.id(), outcome, input.timers);
            socket.notify(gained, input.ready);
        }
        run.segments()
    }

    /// Its ring's slot.
    #[inline(always)]
    pub(crate) fn slot(&self) -> usize {
        self.slot
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Its events. It tests for room to write only if that is `wanted`.
    #[inline(always)]
    pub(crate) fn readiness(&mut self, wanted: u32) -> u32 {
        let readable = if self.engine.read_ready() { READABLE } else { 0 };
        if wanted & WRITABLE == 0 {
            return readable;
        }
        let writable = self.engine.writable();
        self.wants_space |= !writable;
        readable | if writable { WRITABLE } else { 0 }
    }

    /// Takes any segment, into `sink` or else the receive ring. Returns the events that the socket gains.
    #[inline(always)]
    fn take_segment(
        &mut self,
        id: SocketId,
        packet: &Packet<'_>,
        sink: &mut impl Sink,
        input: &mut Input<'_>,
    ) -> u32 {
        if self.departure.is_some() {
            // Only such copies need an address, so the packet can stay in registers.
            self.keep_for_kernel(&{ *packet });
            return 0;
        } else if self.is_cut_off {
            return 0;
        }
        let Some(segment) = Segment::parse(packet.transport, packet.is_congested()) else {
            self.upkeep.malformed += 1;
            return 0;
        };
        let (read, stream, mut taken) = (self.engine.read_seq(), &mut self.stream, 0);
        let outcome = self.engine.handle_segment(
            input.now,
            &segment,
            #[inline(always)]
            |seq, bytes, _| {
                if seq != read || sink.room().is_none_or(|room| room < bytes.len()) {
                    return store(stream, read, seq, bytes);
                }
                sink.take(bytes, || None);
                taken = bytes.len();
                stream.publish_read(seq + taken as u32);
                true
            },
        );
        if taken != 0 {
            self.engine.consumed(taken);
        }
        if let Some(stamps) = &mut self.stamps
            && stamps.note_segment(
                &{ *packet },
                !segment.payload().is_empty(),
                self.engine.snd_una(),
                &mut self.stream,
            )
            && !std::mem::replace(&mut self.is_queued, true)
        {
            // The card's clock cannot be read while its frame is.
            input.timers.add_output(id);
        }
        if outcome.hand_back == Some(HandBack::Urgent) {
            self.depart(id, Reason::UrgentData, Ending::Nothing, input.timers);
            self.keep_for_kernel(&{ *packet });
        }
        self.absorb(id, outcome, input.timers)
    }

    /// Publishes what the engine has learnt, schedules what follows, and returns the events gained.
    #[inline(always)]
    fn absorb(&mut self, id: SocketId, outcome: Outcome, timers: &mut TimerQueue) -> u32 {
        self.publish_progress();
        match outcome.hand_back {
            None | Some(HandBack::Urgent) => self.schedule(id, timers),
            Some(HandBack::Fin) => self.depart(id, Reason::Closing, Ending::Fin, timers),
            Some(HandBack::Reset) => self.depart(id, Reason::Closing, Ending::Reset, timers),
        }
        let mut gained = if outcome.readable && self.engine.read_ready() { READABLE } else { 0 };
        if self.wants_space && self.engine.writable() {
            self.wants_space = false;
            gained |= WRITABLE;
        }
        gained
    }

    #[inline(always)]
    fn publish_progress(&self) {
        self.stream.publish_acknowledged(self.engine.snd_una(), self.engine.snd_wnd());
        self.stream.publish_received(self.engine.rcv_nxt());
    }

    /// Puts whatever the engine wants, to send or to be woken, on the timer queue.
    #[inline(always)]
    pub(crate) fn schedule(&mut self, id: SocketId, timers: &mut TimerQueue) {
        if self.engine.wants_transmit() && !self.is_queued {
            self.is_queued = true;
            timers.add_output(id);
        }
        if let Some(at) = self.engine.deadline().filter(|&at| at < self.timer) {
            self.timer = at;
            timers.add_timer(id, at);
        }
    }

    /// The same after a read, which can call for nothing but an acknowledgement.
    #[inline(always)]
    fn schedule_after_read(&mut self, id: SocketId, timers: &mut TimerQueue) {
        if self.engine.wants_transmit() || self.engine.ack_deadline() < self.timer {
            shunt_sys::cold_path();
            self.schedule(id, timers);
        }
    }

    /// Queues every segment that may leave now. The caller rings the doorbell, and then schedules.
    #[inline(always)]
    fn transmit(&mut self, now: u64, ring: &mut Ring) {
        let Self { engine, stream, headers, region, stamps, .. } = self;
        let key = region.as_ref().and_then(|region| region.key());
        let (mut sent, is_cut_off) = (engine.snd_nxt(), self.is_cut_off);
        engine.transmit(
            now,
            #[inline(always)]
            |outgoing| {
                sent = sent.later(outgoing.seq + outgoing.len as u32);
                stream.publish_sent(sent);
                if is_cut_off {
                    return true;
                }
                let header_len = outgoing.write_header(headers.tcp_mut());
                headers.set_ect(outgoing.ect);
                let payload = stream.send_ring().slices(outgoing.seq, outgoing.len);
                let frame =
                    Frame { key, ..headers.frame(header_len, payload, outgoing.segment_size) };
                let sent = match stamps {
                    None => ring.send(&frame, Doorbell::Later),
                    Some(stamps) => stamps.send(outgoing, &{ frame }, ring),
                };
                // A frame that can never go counts as lost, which leads to a hand-back.
                sent != Err(SendError::Full)
            },
        );
        stream.publish_window_end(engine.window_edge());
    }

    /// Sends the output for which the connection was put on the timer queue.
    pub(crate) fn send_pending(&mut self, socket: &mut Socket, now: u64, cx: &mut Context) {
        self.is_queued = false;
        if let Some(ring) = cx.rings.ring(self.slot).filter(|_| self.departure.is_none()) {
            self.transmit(now, ring);
            self.schedule(socket.id(), &mut cx.timers);
        }
        self.post_stamps(socket, cx);
    }

    /// Runs the timer that was set for `at`, unless an earlier one has replaced it.
    pub(crate) fn expire(&mut self, socket: &mut Socket, at: u64, now: u64, cx: &mut Context) {
        // Once the watcher has handed the connection back, the peer's silence means nothing.
        if self.departure.is_some() || self.stream.is_taken() {
            return;
        }
        if at == self.upkeep.late_segment_at {
            self.collect_late_segment(socket, cx);
        }
        if at == self.timer && self.departure.is_none() {
            let (id, timers) = (socket.id(), &mut cx.timers);
            self.timer = NEVER;
            match self.engine.handle_timeout(now) {
                Some(Stall::TimedOut) => {
                    return self.depart(id, Reason::Closing, Ending::TimedOut, timers);
                }
                Some(Stall::Retransmissions) => timers.add_hand_back(id, Reason::Stalled),
                None => {}
            }
            self.schedule(id, timers);
        }
    }

    /// The times of its entries in the timer queue that still count.
    pub(crate) fn timers(&self) -> impl Iterator<Item = u64> {
        [self.timer, self.upkeep.late_segment_at].into_iter().filter(|&at| at != NEVER)
    }
}

/// Puts received bytes in their place in the ring. Returns false if it cannot grow to hold them.
#[inline(always)]
fn store(stream: &mut Stream, read: Seq, seq: Seq, bytes: &[u8]) -> bool {
    let reach = (seq - read) as usize + bytes.len();
    if reach > stream.receive_ring().capacity() {
        shunt_sys::cold_path();
        if stream.reserve_receive(reach).is_err() {
            return false;
        }
    }
    stream.receive_ring_mut().write(seq, bytes);
    true
}
