//! An adopted TCP connection: the engine, joined to its bytes and its ring.

mod adoption;
mod calls;
mod carryover;
mod express;
mod file;
mod hand_back;
mod kernel;
mod lending;
mod options;
mod upkeep;

use shunt_device::{Frame, MemoryKey, SendError};
use shunt_handover::Stream;
use shunt_netlink::Mac;
use shunt_ring::{Headers, Packet, Ring};
use shunt_stats::Reason;
use shunt_tcp::{HandBack, Outcome, Segment, Seq, Stall};

pub(crate) use self::carryover::Carryover;
pub use self::file::FileRange;
pub(crate) use self::hand_back::OnRefusal;
use self::hand_back::{Departure, Ending};
pub(crate) use self::kernel::{finish_receive, finish_send};
use self::upkeep::Upkeep;
use crate::interest::{READABLE, WRITABLE};
use crate::network::Neighbour;
use crate::poll::{Input, Reader};
use crate::socket::Path;
use crate::timer_queue::TimerQueue;
use crate::{NEVER, SendRequest, SocketId, Stack};

pub(crate) struct Connection {
    engine: shunt_tcp::Connection,
    pub(crate) stream: Stream,
    headers: Headers,
    pub(crate) port: usize,
    /// Set while the device may read the send ring in place.
    key: Option<MemoryKey>,
    /// The time of its entry among the timer queue's timers.
    timer: u64,
    is_queued: bool,
    /// The program has found it unwritable, and is owed an event when that changes.
    wants_space: bool,
    departure: Option<Box<Departure>>,
    /// The program has closed it, and its socket is pinned until the kernel takes it back.
    pub(crate) outlives_close: bool,
    /// The watcher that guards it.
    pub(crate) watcher: i32,
    upkeep: Upkeep,
}

impl Connection {
    #[inline]
    pub(crate) fn readiness(&mut self) -> u32 {
        let writable = self.engine.writable();
        self.wants_space |= !writable;
        (if self.engine.read_ready() { READABLE } else { 0 }) | if writable { WRITABLE } else { 0 }
    }

    /// Takes one segment, and returns the events that the socket gains by it.
    #[inline(always)]
    pub(crate) fn input(
        &mut self,
        id: SocketId,
        packet: &Packet<'_>,
        input: &mut Input<'_, '_, '_>,
    ) -> u32 {
        const CONGESTION_EXPERIENCED: u8 = 0b11;
        if self.departure.is_some() {
            self.keep_for_kernel(packet);
            return 0;
        }
        let marked = packet.traffic_class() & CONGESTION_EXPERIENCED == CONGESTION_EXPERIENCED;
        let Some(segment) = Segment::parse(packet.transport, marked) else {
            self.upkeep.malformed += 1;
            return 0;
        };
        let (read, stream) = (self.engine.read_seq(), &mut self.stream);
        let reader = input.reader.as_deref_mut().filter(|reader| reader.id == id);
        let mut taken = 0;
        let outcome = self.engine.handle_segment(
            input.now,
            &segment,
            #[inline(always)]
            |seq, bytes, _| match reader {
                Some(Reader { request, served, .. })
                    if seq == read && bytes.len() <= request.pieces.remaining =>
                {
                    request.put(bytes);
                    taken = bytes.len();
                    stream.publish_read(seq + taken as u32);
                    *served = (request.pieces.remaining == 0).then_some(taken);
                    true
                }
                _ => store(stream, read, seq, bytes),
            },
        );
        if taken != 0 {
            self.engine.consumed(taken);
        }
        if outcome.hand_back == Some(HandBack::Urgent) {
            self.depart(id, Reason::UrgentData, Ending::Nothing, input.timers);
            self.keep_for_kernel(packet);
        }
        self.absorb(id, outcome, input.timers)
    }

    /// Publishes what the engine has learnt, plans what follows, and returns the events gained.
    #[inline(always)]
    fn absorb(&mut self, id: SocketId, outcome: Outcome, timers: &mut TimerQueue) -> u32 {
        self.publish_progress();
        match outcome.hand_back {
            None | Some(HandBack::Urgent) => self.plan(id, timers),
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
    fn plan(&mut self, id: SocketId, timers: &mut TimerQueue) {
        if self.engine.wants_transmit() && !self.is_queued {
            self.is_queued = true;
            timers.add_output(id);
        }
        if let Some(at) = self.engine.deadline().filter(|&at| at < self.timer) {
            self.timer = at;
            timers.add_timer(id, at);
        }
    }

    /// Queues every segment that may leave now. The caller rings the doorbell, and then plans.
    #[inline(always)]
    fn transmit(&mut self, now: u64, ring: &mut Ring) {
        let Self { engine, stream, headers, key, .. } = self;
        let mut sent = engine.snd_nxt();
        engine.transmit(
            now,
            #[inline(always)]
            |outgoing| {
                sent = sent.later(outgoing.seq + outgoing.len as u32);
                stream.publish_sent(sent);
                let header_len = outgoing.write_header(headers.tcp_mut());
                headers.set_ect(outgoing.ect);
                let payload = stream.send_ring().slices(outgoing.seq, outgoing.len);
                let frame = Frame {
                    key: *key,
                    ..headers.frame(header_len, payload, outgoing.segment_size)
                };
                // A frame that can never go counts as lost, which leads to a hand-back.
                ring.send(&frame) != Err(SendError::Full)
            },
        );
        stream.publish_window_end(engine.window_edge());
    }

    /// A frame like the next one that `request` would make.
    pub(crate) fn dummy<'a, 'call: 'a>(
        &'a mut self,
        request: &mut SendRequest<'call>,
    ) -> (usize, Frame<'a>) {
        const HEADER_WITH_TIMESTAMP: usize = 32;
        const SMALLEST_SEGMENT: usize = 536;
        (
            self.port,
            self.headers.frame(HEADER_WITH_TIMESTAMP, [request.take(SMALLEST_SEGMENT), &[]], 0),
        )
    }

    /// The times of its entries among the timer queue's timers that still count.
    pub(crate) fn timers(&self) -> impl Iterator<Item = u64> {
        [self.timer, self.upkeep.late_segment_at].into_iter().filter(|&at| at != NEVER)
    }

    /// Whether its buffers have failed to grow.
    pub(crate) fn is_starved(&self) -> bool {
        self.stream.is_starved()
    }

    pub(crate) fn neighbour_moved(&mut self, neighbour: Neighbour, mac: Mac) {
        if neighbour == self.upkeep.neighbour() {
            self.headers.redirect(mac);
        }
    }
}

/// Puts received bytes in their place in the ring. Returns false if it cannot grow to hold them.
#[inline]
fn store(stream: &mut Stream, read: Seq, seq: Seq, bytes: &[u8]) -> bool {
    let reach = (seq - read) as usize + bytes.len();
    let fits = reach <= stream.receive_ring().capacity() || stream.reserve_receive(reach).is_ok();
    if fits {
        stream.receive_ring_mut().write(seq, bytes);
    }
    fits
}

impl Stack {
    /// Sends for a connection that was on the timer queue.
    pub(crate) fn transmit_waiting(&mut self, id: SocketId, now: u64) {
        let Some(Path::Stream(connection)) =
            self.sockets.get_mut(id).map(|socket| &mut socket.path)
        else {
            return;
        };
        connection.is_queued = false;
        if let Some(port) =
            Self::port(&mut self.ports, connection.port).filter(|_| connection.departure.is_none())
        {
            connection.transmit(now, &mut port.ring);
            connection.plan(id, &mut self.timers);
        }
    }

    /// Runs the timer that was set for `at`, unless an earlier one has replaced it.
    pub(crate) fn expire(&mut self, id: SocketId, at: u64, now: u64) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Path::Stream(connection) = &mut socket.path else { return };
        // Once the watcher has given it to the kernel, the peer's silence means nothing.
        if connection.departure.is_some() || connection.is_taken() {
            return;
        }
        if at == connection.upkeep.late_segment_at {
            let gained = connection.collect_late_segment(id, fd, &mut self.timers);
            socket.notify(id, gained, &mut self.ready);
            return self.expire(id, at, now);
        }
        if at == connection.timer {
            connection.timer = NEVER;
            match connection.engine.handle_timeout(now) {
                Some(Stall::TimedOut) => {
                    return connection.depart(
                        id,
                        Reason::Closing,
                        Ending::TimedOut,
                        &mut self.timers,
                    );
                }
                Some(Stall::Retransmissions) => self.timers.add_hand_back(id, Reason::Stalled),
                None => {}
            }
            connection.plan(id, &mut self.timers);
        }
    }
}
