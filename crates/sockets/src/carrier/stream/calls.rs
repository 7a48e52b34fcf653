//! Reading and writing an adopted connection.

use shunt_device::{Doorbell, Frame, MemoryKey};
use shunt_handover::ByteRing;
use shunt_ring::{Region, Ring};
use shunt_settings::DeviceChoice;
use shunt_sys::Result;
use shunt_sys::panics::having_moved;
use shunt_tcp::Seq;

use super::Connection;
use crate::carrier::Sink;
use crate::timer_queue::TimerQueue;
use crate::{RecvRequest, SendRequest, SocketId, Transfer};

/// The most that is copied before some of it is sent.
const CHUNK: usize = 128 << 10;
/// Registering memory with a card is slow, and pays only for a bulk sender.
const SMALLEST_REGISTERED_RING: usize = 256 << 10;
/// It also pays for a connection that has copied so many bytes twice, in writes of this length.
const MOST_COPIED_TWICE: usize = 128 << 10;
const LONG_WRITE: usize = 512;
/// A payload that wraps round the send ring is dearer to send, which this makes rare.
const ROOM_WHEN_REGISTERED: usize = 32 << 10;

/// The bytes that a call writes to a connection.
pub(crate) trait Source: Transfer {
    fn remaining(&self) -> usize;

    /// Moves up to `len` bytes to `seq` in `ring`, and returns how many. Fewer means the end.
    fn copy_to(&mut self, ring: &mut ByteRing, seq: Seq, len: usize) -> Result<usize>;

    fn flags(&self) -> i32;

    fn control(&self) -> &[u8] {
        &[]
    }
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

    fn control(&self) -> &[u8] {
        self.control
    }
}

impl Connection {
    /// The least that a receive waits for: `SO_RCVLOWAT`.
    #[inline(always)]
    pub(crate) fn low_water(&self) -> usize {
        self.engine.options().receive_lowat as usize
    }

    /// The bytes that wait in the receive ring.
    #[inline(always)]
    pub(crate) fn unread(&self) -> usize {
        self.engine.readable()
    }

    /// Gives `request` what waits in the receive ring.
    #[inline]
    pub(crate) fn read(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
        timers: &mut TimerQueue,
    ) {
        let (seq, len) = (self.engine.read_seq(), self.unread().min(request.pieces.remaining));
        let start = request.pieces;
        if request.has(libc::MSG_TRUNC) {
            request.pieces.skip(len);
        } else {
            let [first, second] = self.stream.receive_ring().slices(seq, len);
            request.put(first);
            if !second.is_empty() {
                request.put(second);
            }
        }
        if request.has(libc::MSG_PEEK) {
            (request.pieces, request.peeked) = (start, len);
        } else {
            self.consume(len);
        }
        self.schedule(id, timers);
    }

    /// Gives `sink` the next `len` bytes of those, unless they wrap round the ring.
    #[inline(always)]
    pub(crate) fn read_unwrapped(
        &mut self,
        id: SocketId,
        sink: &mut impl Sink,
        len: usize,
        timers: &mut TimerQueue,
    ) -> Option<()> {
        sink.take(self.stream.receive_ring().unwrapped(self.engine.read_seq(), len)?, || None);
        self.consume(len);
        self.schedule_after_read(id, timers);
        Some(())
    }

    #[inline(always)]
    fn consume(&mut self, len: usize) {
        self.stream.publish_read(self.engine.read_seq() + len as u32);
        self.engine.consumed(len);
    }

    /// Makes the send ring hold `capacity` bytes.
    #[cold]
    fn grow_send_ring(&mut self, capacity: usize, ring: &mut Ring) -> Result<()> {
        self.stream.reserve_send(capacity)?;
        self.deregister(ring);
        if self.stream.send_ring().capacity() >= SMALLEST_REGISTERED_RING {
            self.register(ring);
        }
        Ok(())
    }

    /// Registers the send ring once that pays.
    #[inline(always)]
    fn note_long_write(&mut self, len: usize, ring: &mut Ring) {
        self.copied_twice += len;
        if self.copied_twice >= MOST_COPIED_TWICE {
            self.copied_twice = 0;
            let always_copies =
                matches!(ring.device().kind(), DeviceChoice::Packet | DeviceChoice::Xdp);
            if !always_copies
                && self.region.is_none()
                && self.stream.reserve_send(ROOM_WHEN_REGISTERED).is_ok()
            {
                self.register(ring);
            }
        }
    }

    /// Lets the device read the send ring in place, which spares a copy of each byte.
    #[cold]
    fn register(&mut self, ring: &mut Ring) {
        let bytes = self.stream.send_ring();
        if let Some(pin) = bytes.pin() {
            // SAFETY: the pin keeps the memory, and every hand-back deregisters the region.
            self.region = Some(unsafe { ring.register(Region::new(bytes.memory(), pin)) });
        }
    }

    /// Stops sending from the send ring in place, before that moves or is freed.
    pub(super) fn deregister(&mut self, ring: &mut Ring) {
        self.region.take().into_iter().for_each(|region| ring.deregister(region));
    }

    /// Takes `payload` and sends it as one small segment, if header prediction says that nothing
    /// holds it back. Returns whether the connection must now be [scheduled](Self::schedule).
    #[inline(always)]
    pub(crate) fn write_predicted(
        &mut self,
        payload: [&[u8]; 2],
        now: u64,
        ring: &mut Ring,
    ) -> Option<bool> {
        let len = payload[0].len() + payload[1].len();
        if len >= LONG_WRITE {
            shunt_sys::cold_path();
            if let Some(region) = &self.region
                && let Some(key) = region.key()
                && self.stream.send_ring().unwrapped(self.engine.write_end(), len).is_some()
            {
                return self.write_segment(payload, Some(key), now, ring);
            }
            // Registering is left to the slow path.
            (self.copied_twice < MOST_COPIED_TWICE).then_some(())?;
            self.copied_twice += len;
        }
        self.write_segment(payload, None, now, ring)
    }

    /// Given the send ring's `key`, the device reads the payload from there.
    #[inline(always)]
    fn write_segment(
        &mut self,
        payload: [&[u8]; 2],
        key: Option<MemoryKey>,
        now: u64,
        ring: &mut Ring,
    ) -> Option<bool> {
        let len = payload[0].len() + payload[1].len();
        if !self.engine.may_send_predicted(now, len)
            || self.is_cut_off
            || self.queued() + len > self.stream.send_ring().capacity()
        {
            return None;
        }
        let Self { engine, stream, headers, .. } = self;
        stream.send_ring_mut().write(engine.write_end(), payload[0]);
        if !payload[1].is_empty() {
            stream.send_ring_mut().write(engine.write_end() + payload[0].len() as u32, payload[1]);
        }
        let sent = having_moved(
            len,
            #[inline(always)]
            || {
                engine.send_predicted(
                    now,
                    len,
                    #[inline(always)]
                    |outgoing| {
                        let end = outgoing.seq + outgoing.len as u32;
                        stream.publish_written(end);
                        stream.publish_sent(end);
                        stream.publish_window_end(outgoing.window_end);
                        let header_len = outgoing.write_header(headers.tcp_mut());
                        headers.set_ect(outgoing.ect);
                        let payload = match key {
                            None => payload,
                            Some(_) => match stream.send_ring().unwrapped(outgoing.seq, len) {
                                Some(copy) => [copy, &[]],
                                None => return false,
                            },
                        };
                        let frame = Frame { key, ..headers.frame(header_len, payload, 0) };
                        ring.send(&frame, Doorbell::Now).is_ok()
                    },
                )
            },
        );
        Some(!sent || self.engine.send_deadline() < self.timer)
    }

    /// Takes one chunk from `source` and sends what may leave. Returns the bytes taken. The caller
    /// then [schedules](Self::schedule) the connection.
    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        source: &mut impl Source,
        now: u64,
        ring: &mut Ring,
    ) -> Result<usize> {
        let (space, end) = (self.engine.send_space(), self.engine.write_end());
        let mut len = space.min(source.remaining()).min(CHUNK);
        let queued = self.queued();
        if queued + len > self.stream.send_ring().capacity()
            && self.grow_send_ring(queued + len, ring).is_err()
        {
            len = self.stream.send_ring().capacity() - queued;
        }
        if len >= LONG_WRITE {
            self.note_long_write(len, ring);
        }
        if len != 0 {
            let earlier = source.transferred();
            len = source.copy_to(self.stream.send_ring_mut(), end, len)?;
            self.stream.publish_written(end + len as u32);
            let is_last = source.remaining() == 0;
            if !is_last && len < space {
                self.engine.written_in_part(len);
            } else {
                self.engine.written(len, is_last && source.flags() & libc::MSG_MORE != 0);
            }
            if let Some(stamps) = &mut self.stamps {
                if earlier != 0 {
                    stamps.unmark(end, &mut self.stream);
                }
                if is_last || len == space {
                    let bytes = (end - earlier as u32, end + len as u32);
                    stamps.mark(bytes, self.engine.snd_nxt(), source, &mut self.stream);
                }
            }
            self.transmit(now, ring);
            ring.device().flush();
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
    pub(crate) fn is_holding(&self) -> bool {
        self.engine.snd_nxt() != self.engine.write_end()
    }

    /// A send has found no room, so the program is owed an event when there is some.
    pub(crate) fn note_full(&mut self) {
        self.wants_space = true;
    }

    /// A frame like the next one that `request` would make, and its ring's slot.
    pub(crate) fn dummy<'a, 'call: 'a>(
        &'a mut self,
        request: &mut SendRequest<'call>,
    ) -> (usize, Frame<'a>) {
        const HEADER_WITH_TIMESTAMP: usize = 32;
        const SMALLEST_SEGMENT: usize = 536;
        let payload = [request.take(SMALLEST_SEGMENT), &[]];
        (self.slot, self.headers.frame(HEADER_WITH_TIMESTAMP, payload, 0))
    }
}
