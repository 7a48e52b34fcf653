//! Reading and writing an adopted connection.

use shunt_device::Device;
use shunt_handover::ByteRing;
use shunt_ring::Ring;
use shunt_stats::Reason;
use shunt_sys::Result;
use shunt_tcp::Seq;

use super::Connection;
use crate::poll::Reader;
use crate::socket::Path;
use crate::{Direction, Progress, RecvRequest, SendRequest, SocketId, Stack, Transfer};

/// The most that is copied before some of it is sent.
const CHUNK: usize = 128 << 10;
/// Registering memory with a card is slow, and pays only for a bulk sender.
const SMALLEST_REGISTERED_RING: usize = 256 << 10;

/// The bytes that a call writes to a connection.
pub(super) trait Source: Transfer {
    fn remaining(&self) -> usize;

    /// Moves up to `len` bytes to `seq` in `ring`, and returns how many. Fewer means the end.
    fn copy_to(&mut self, ring: &mut ByteRing, seq: Seq, len: usize) -> Result<usize>;

    fn flags(&self) -> i32;
}

impl Source for SendRequest<'_> {
    #[inline(always)]
    fn remaining(&self) -> usize {
        self.pieces.remaining
    }

    #[inline(always)]
    fn copy_to(&mut self, ring: &mut ByteRing, seq: Seq, len: usize) -> Result<usize> {
        let mut copied = 0;
        while copied < len {
            let piece = self.take(len - copied);
            ring.write(seq + copied as u32, piece);
            copied += piece.len();
        }
        Ok(len)
    }

    #[inline(always)]
    fn flags(&self) -> i32 {
        self.flags
    }
}

impl Connection {
    /// Notes how much satisfies a call, which must know that even after a hand-back.
    #[inline(always)]
    pub(crate) fn set_goal(&self, request: &mut RecvRequest<'_>) {
        request.set_goal(self.engine.options().receive_lowat as usize);
    }

    /// Gives `request` what waits in the ring.
    #[inline]
    fn read(&mut self, request: &mut RecvRequest<'_>) {
        let (seq, len) =
            (self.engine.read_seq(), self.engine.readable().min(request.pieces.remaining));
        let start = request.pieces;
        if request.has(libc::MSG_TRUNC) {
            request.pieces.skip(len);
        } else {
            self.stream
                .receive_ring()
                .slices(seq, len)
                .into_iter()
                .for_each(|piece| request.put(piece));
        }
        if request.has(libc::MSG_PEEK) {
            (request.pieces, request.peeked) = (start, len);
        } else {
            self.stream.publish_read(seq + len as u32);
            self.engine.consumed(len);
        }
    }

    /// Makes the send ring hold `capacity` bytes.
    #[cold]
    fn grow_send_ring(&mut self, capacity: usize, ring: &mut Ring) -> Result<()> {
        self.deregister(ring);
        let grown = self.stream.reserve_send(capacity);
        if self.stream.send_ring().capacity() >= SMALLEST_REGISTERED_RING {
            // SAFETY: every path that moves or frees the send ring deregisters it first.
            self.key = unsafe { ring.device().register(self.stream.send_ring().memory()) };
        }
        grown
    }

    pub(super) fn deregister(&mut self, ring: &mut Ring) {
        if let Some(key) = self.key.take() {
            ring.device().deregister(key);
        }
    }

    /// Takes one chunk from `source` and sends what may leave. Returns the bytes taken.
    #[inline(always)]
    fn write(&mut self, source: &mut impl Source, now: u64, ring: &mut Ring) -> Result<usize> {
        let (space, end) = (self.engine.send_space(), self.engine.write_end());
        let mut len = space.min(source.remaining()).min(CHUNK);
        let queued = self.queued();
        if queued + len > self.stream.send_ring().capacity()
            && self.grow_send_ring(queued + len, ring).is_err()
        {
            len = self.stream.send_ring().capacity() - queued;
        }
        if len != 0 {
            len = source.copy_to(self.stream.send_ring_mut(), end, len)?;
            self.stream.publish_written(end + len as u32);
            let is_last = source.remaining() == 0;
            if !is_last && len < space {
                self.engine.written_in_part(len);
            } else {
                self.engine.written(len, is_last && source.flags() & libc::MSG_MORE != 0);
            }
            self.transmit(now, ring);
            ring.flush();
            if is_last && source.flags() & libc::MSG_EOR != 0 {
                self.engine.end_record();
            }
        }
        Ok(len)
    }

    /// The bytes written and not acknowledged.
    #[inline(always)]
    pub(super) fn queued(&self) -> usize {
        (self.engine.write_end() - self.engine.snd_una()) as usize
    }

    /// Whether some bytes wait to be sent, perhaps for an acknowledgement that has arrived.
    #[inline(always)]
    fn is_holding(&self) -> bool {
        self.engine.snd_nxt() != self.engine.write_end()
    }
}

impl Stack {
    #[inline(always)]
    pub(crate) fn receive_stream(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
    ) -> Progress {
        let Some(Path::Stream(connection)) = self.sockets.get(id).map(|socket| &socket.path) else {
            return Progress::Kernel;
        };
        let whole = request.pieces.remaining + request.pieces.done;
        connection.set_goal(request);
        if connection.engine.readable() < request.pieces.remaining.max(1) {
            let direct = !request.has(libc::MSG_PEEK | libc::MSG_TRUNC);
            self.poll_for(Some(&mut Reader { id, request, served: None }).filter(|_| direct));
        }

        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        let (adopted, mut available) = (socket.is_adopted(), 0);
        if let Path::Stream(connection) = &mut socket.path {
            available = connection.engine.readable();
            if available != 0 {
                connection.read(request);
                connection.plan(id, &mut self.timers);
            }
        }
        let moved = request.transferred();
        let progress = if moved >= request.goal || (whole == 0 && available != 0) {
            socket.received(request, moved)
        } else if !adopted && moved == 0 {
            return Progress::Kernel;
        } else if moved != 0 && (socket.nonblocking || request.has(libc::MSG_DONTWAIT)) {
            socket.received(request, moved)
        } else {
            socket.stalled(Direction::Receive, moved, request.has(libc::MSG_DONTWAIT))
        };
        // A call that waits on can end short at any time, by a timeout, a signal or a reset.
        if moved != 0 || matches!(progress, Progress::Done(Ok(_))) {
            request.put_no_details();
        }
        if moved >= available {
            self.note_caught_up();
        }
        if self.timers.has_output() {
            self.run_pending();
        }
        progress
    }

    #[inline(always)]
    pub(crate) fn send_stream(&mut self, id: SocketId, request: &mut SendRequest<'_>) -> Progress {
        if request.is_unusual() | request.to.invalid | !request.control.is_empty() {
            self.hand_back(
                id,
                if request.has(libc::MSG_OOB) { Reason::UrgentData } else { Reason::UnusualCall },
            );
            return Progress::Kernel;
        }
        self.write_stream(id, request)
    }

    #[inline(always)]
    pub(super) fn write_stream(&mut self, id: SocketId, source: &mut impl Source) -> Progress {
        let now = self.clock.now();
        let mut polled = now - self.polled_at >= self.send_poll_interval;
        if polled {
            self.poll();
        }
        loop {
            let now = self.clock.latest();
            let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
            let (moved, dont_wait) =
                (source.transferred(), source.flags() & libc::MSG_DONTWAIT != 0);
            let Path::Stream(connection) = &mut socket.path else {
                return if moved == 0 {
                    Progress::Kernel
                } else {
                    socket.stalled(Direction::Send, moved, dont_wait)
                };
            };
            let Some(port) = Self::port(&mut self.ports, connection.port) else {
                return Progress::Kernel;
            };
            let written = connection.write(source, now, &mut port.ring);
            connection.plan(id, &mut self.timers);
            let held = connection.is_holding();
            let progress = match written {
                Err(error) => {
                    socket.done(Direction::Send, if moved == 0 { Err(error) } else { Ok(moved) })
                }
                Ok(len) if source.remaining() == 0 => socket.done(Direction::Send, Ok(moved + len)),
                Ok(0) if polled => {
                    connection.wants_space = true;
                    return socket.stalled(Direction::Send, moved, dont_wait);
                }
                Ok(_) => {
                    self.poll();
                    polled = true;
                    continue;
                }
            };
            if held && !polled {
                self.poll();
            }
            return progress;
        }
    }
}
