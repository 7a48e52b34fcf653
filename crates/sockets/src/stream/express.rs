//! A short message on a calm connection, in either direction, by the fewest instructions.

use shunt_ring::{Offered, Ring};
use shunt_sys::panics::having_moved;
use shunt_tcp::Segment;

use super::Connection;
use crate::express::Written;
use crate::socket::Path;
use crate::timer_queue::TimerQueue;
use crate::{Direction, RecvRequest, SocketId, Stack};

impl Connection {
    /// Takes `bytes` and sends them as one segment, if nothing holds them back.
    #[inline(always)]
    pub(crate) fn send_at_once(&mut self, bytes: &[u8], now: u64, ring: &mut Ring) -> Written {
        if !self.engine.may_write_through(now, bytes.len())
            || self.queued() + bytes.len() > self.stream.send_ring().capacity()
        {
            return Written::No;
        }
        let Self { engine, stream, headers, .. } = self;
        stream.send_ring_mut().write(engine.write_end(), bytes);
        let sent = having_moved(
            bytes.len(),
            #[inline(always)]
            || {
                engine.write_through(
                    now,
                    bytes.len(),
                    #[inline(always)]
                    |outgoing| {
                        let end = outgoing.seq + outgoing.len as u32;
                        stream.publish_written(end);
                        stream.publish_sent(end);
                        stream.publish_window_end(outgoing.window_end);
                        let header_len = outgoing.write_header(headers.tcp_mut());
                        headers.set_ect(outgoing.ect);
                        ring.send_now(&headers.frame(header_len, bytes, 0))
                    },
                )
            },
        );
        if sent && self.engine.send_deadline() >= self.timer {
            Written::Sent
        } else {
            Written::Unplanned
        }
    }

    /// Gives `request` the ring's next frame, if that is the expected segment and satisfies it.
    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
        now: u64,
        ring: &mut Ring,
        timers: &mut TimerQueue,
    ) -> Offered<usize> {
        let Some(room) = request.plain_room().filter(|&room| room != 0) else {
            return Offered::Left;
        };
        if self.needs_general_input() {
            return Offered::Left;
        }
        let engine = &mut self.engine;
        let offered = ring.offer(
            id.0,
            #[inline(always)]
            |packet, behind| {
                let segment = Segment::parse_plain(packet.transport)?;
                let (bytes, lowat) = (segment.payload(), engine.options().receive_lowat as usize);
                // A call with room to spare gets all that has arrived.
                let satisfies = bytes.len() == request.pieces.remaining
                    || (bytes.len() >= lowat
                        && !request.has(libc::MSG_WAITALL)
                        && behind.is_empty());
                (bytes.len() <= room && satisfies && engine.read_through(now, &segment)).then(
                    #[inline(always)]
                    || request.put_piece(bytes),
                )
            },
        );
        if let Offered::Taken(_) = offered {
            self.after_read_through(id, timers);
            request.put_no_details();
        }
        offered
    }

    /// Whether the next segment must queue behind unread bytes, may owe a writer an event, or is
    /// the kernel's.
    #[inline(always)]
    pub(super) fn needs_general_input(&self) -> bool {
        self.engine.readable() != 0 || self.wants_space || self.departure.is_some()
    }

    /// A segment has gone straight to a reader.
    #[inline(always)]
    pub(super) fn after_read_through(&mut self, id: SocketId, timers: &mut TimerQueue) {
        self.stream.publish_read(self.engine.read_seq());
        self.publish_progress();
        self.plan(id, timers);
    }
}

impl Stack {
    /// Ends a send that was [`Written::Unplanned`].
    #[cold]
    #[inline(never)]
    pub(crate) fn plan_written(&mut self, id: SocketId, len: usize) {
        self.count_accelerated(id, Direction::Send, Ok(len));
        if let Some(Path::Stream(connection)) = self.sockets.get_mut(id).map(|it| &mut it.path) {
            connection.plan(id, &mut self.timers);
        }
        if self.timers.has_output() {
            self.settle_aside(len);
        }
    }
}
