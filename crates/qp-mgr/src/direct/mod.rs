//! The mlx5 data path, which writes WQEs into the queues' memory with no library in between.

mod device_ring;
mod packet;
mod receive;
mod reliable;
mod send;
mod striding;

use std::ops::Range;
use std::ptr::NonNull;

use shunt_cq_mgr::{CompletionMemory, CompletionQueue, ReceiveSlots};
use shunt_device::{BufferPool, Doorbell, ETHERNET_HEADER_LEN, Frame, MemoryKey, SendError};
use shunt_mlx5::BadGeometry;
use shunt_mlx5::wqe::DataSegment;
use zerocopy::IntoBytes;

pub(crate) use self::device_ring::DeviceRing;
pub use self::packet::PacketOptions;
pub use self::receive::{ReceiveMemory, ReceiveQueue};
pub use self::reliable::{Payload, Reliable};
pub use self::send::{PostError, SendMemory, SendPolicy, SendQueue, Tracking};
pub use self::striding::StridingSlots;
use crate::data_path::take_buffer;
use crate::{Buffers, DataPath, Outbound, Parts, Plan};

/// Where a queue pair and its two completion queues lie.
pub struct DirectMemory {
    /// The send queue.
    pub send: SendMemory,
    /// The receive queue.
    pub receive: ReceiveMemory,
    /// The completion queues for sends and for receives.
    pub completions: [CompletionMemory; 2],
}

/// Turns frames into mlx5 WQEs.
pub struct Direct {
    queue: SendQueue,
    /// The send buffers' mark when a completion was last asked for on their account.
    signalled_mark: u32,
}

impl Direct {
    /// Takes over the queues, and points the receive slots at their buffers.
    ///
    /// # Safety
    /// `memory` describes new queues, stays mapped while the parts are used, and has no other user.
    pub unsafe fn parts(
        memory: DirectMemory,
        buffers: Buffers,
        plan: &Plan,
    ) -> Result<Parts<Self>, BadGeometry> {
        if memory.receive.entries != buffers.receive.count() {
            return Err(BadGeometry("receive queue size"));
        }
        let pool = &buffers.receive;
        let buffer = |slot| pointer(pool.buffer(slot).as_ptr(), pool.size(), buffers.key);
        // SAFETY: the caller vouches for the queues, and each receive slot has a buffer to itself.
        unsafe {
            Self::parts_with(ReceiveQueue::new(memory.receive, buffer)?, memory, buffers, plan)
        }
    }

    /// As [`parts`](Self::parts), for a striding receive queue.
    ///
    /// # Safety
    /// The same.
    pub(crate) unsafe fn striding_parts(
        memory: DirectMemory,
        buffers: Buffers,
        plan: &Plan,
    ) -> Result<Parts<Self, StridingSlots>, BadGeometry> {
        // SAFETY: the caller vouches for the queues.
        unsafe {
            let slots = StridingSlots::new(memory.receive, &buffers.receive, buffers.key)?;
            Self::parts_with(slots, memory, buffers, plan)
        }
    }

    /// # Safety
    /// As for [`parts`](Self::parts).
    unsafe fn parts_with<S: ReceiveSlots>(
        slots: S,
        memory: DirectMemory,
        buffers: Buffers,
        plan: &Plan,
    ) -> Result<Parts<Self, S>, BadGeometry> {
        let [sent, received] = memory.completions;
        if buffers.receive.count() > received.entries {
            return Err(BadGeometry("receive queue size"));
        }
        let policy = SendPolicy {
            signal_every: plan.signal_interval(),
            blueflame: plan.blueflame,
            multi_packet: plan.features.multi_packet,
            completion_entries: sent.entries,
        };
        // SAFETY: the caller vouches for the queues.
        unsafe {
            Ok(Parts {
                path: Self { queue: SendQueue::new(memory.send, policy)?, signalled_mark: 0 },
                slots,
                sent: CompletionQueue::new(sent)?,
                received: CompletionQueue::new(received)?,
                buffers,
            })
        }
    }

    /// Whether the frame belongs in a multi-packet WQE, all of whose frames are treated alike.
    #[inline(always)]
    fn is_batched(&self, frame: &Frame<'_>, doorbell: Doorbell) -> bool {
        doorbell == Doorbell::Later
            && !frame.dummy
            && !frame.is_fragment
            && self.queue.is_batching()
    }

    /// Copies a whole frame to a send buffer, and has a multi-packet WQE point at that.
    #[inline(always)]
    fn add_buffered(&mut self, frame: &Frame<'_>, buffer: &mut [u8], key: u32) -> bool {
        let (headers, payload) = buffer.split_at_mut(frame.headers.len());
        headers.copy_from_slice(frame.headers);
        frame.payload.copy_to(payload);
        let piece = pointer(buffer.as_ptr(), buffer.len(), key);
        self.queue.add_entry(size_of_val(&piece), |entry| entry.copy_from_slice(piece.as_bytes()))
    }

    /// Long payloads use up the buffers well before the count of sends asks for a completion.
    #[inline(always)]
    fn is_signal_due(&self, mark: u32, buffers: &BufferPool) -> bool {
        mark.wrapping_sub(self.signalled_mark) >= buffers.count() / 4
    }
}

impl DataPath for Direct {
    type Completions = CompletionQueue;
    type Slots = ReceiveQueue;

    #[inline(always)]
    fn post_fast(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> bool {
        if self.is_batched(frame, doorbell) {
            return self.queue.add_inline(frame.headers, frame.payload);
        }
        self.queue.post_inline_fast(frame.headers, frame.payload, options(frame), doorbell)
    }

    #[inline(always)]
    fn post_buffered(&mut self, frame: &Frame<'_>, out: &mut Outbound, doorbell: Doorbell) -> bool {
        let (before, len) = (out.buffers.mark(), frame.payload.len());
        if frame.segment_size != 0
            || out.device_ring.is_some()
            || len == 0
            || frame.total_len() <= out.plan.inline_limit
            || frame.total_len() > ETHERNET_HEADER_LEN + out.plan.features.mtu
        {
            return false;
        }
        if let Some(MemoryKey(key)) = frame.key {
            let Some([whole, []]) = frame.payload.as_pair() else { return false };
            let piece = pointer(whole.as_ptr(), len, key);
            return self.queue.post_gather_fast(frame.headers, piece, options(frame), doorbell);
        }
        if self.is_signal_due(before.wrapping_add(1), &out.buffers) {
            return false;
        }
        let Some(start) = out.buffers.take_one() else { return false };
        // SAFETY: a buffer holds any frame within the MTU, and the card is done with this one.
        let buffer = |len| unsafe { NonNull::slice_from_raw_parts(start, len).as_mut() };
        let is_posted = if self.is_batched(frame, doorbell) {
            self.add_buffered(frame, buffer(frame.total_len()), out.key)
        } else {
            frame.payload.copy_to(buffer(len));
            let piece = pointer(start.as_ptr(), len, out.key);
            self.queue.post_gather_fast(frame.headers, piece, options(frame), doorbell)
        };
        if !is_posted {
            out.buffers.release_since(before);
        }
        is_posted
    }

    #[inline(always)]
    fn post(&mut self, frame: &Frame<'_>, out: &mut Outbound) -> Result<(), SendError> {
        let (segment_size, mut room) = (out.plan.admit(frame)?, None);
        let (headers, peer) =
            out.link.encapsulate(frame.headers, &mut room).ok_or(SendError::Down)?;
        let peer = peer.map(|peer| peer.vector.as_ref().ok_or(SendError::Down)).transpose()?;
        let (before, options) = (out.buffers.mark(), options(frame));
        if segment_size == 0 && headers.len() + frame.payload.len() <= out.plan.inline_limit {
            let tracking = Tracking { mark: before, signal: false };
            return Ok(match peer {
                None => self.queue.post_inline(headers, frame.payload, options, tracking),
                Some(to) => {
                    self.queue.post_ipoib(to, (headers, 0), (frame.payload, &[]), options, tracking)
                }
            }?);
        }
        // The card's own memory is nearer to the wire than registered memory is.
        let key = frame.key.filter(|_| out.device_ring.is_none() || segment_size != 0);
        let frame = &Frame { key, ..*frame };
        let mut pieces = point_at_payload(frame, &mut out.buffers, out.key)?;
        let is_copy = frame.key.is_none() && segment_size == 0 && !pieces[0].is_empty();
        let must_signal = out.device_ring.as_mut().filter(|_| is_copy).is_some_and(|ring| {
            let start = std::ptr::with_exposed_provenance(pieces[0].address() as usize);
            // SAFETY: the payload has just been copied to this send buffer.
            let payload = unsafe { std::slice::from_raw_parts(start, frame.payload.len()) };
            let copy = ring.copy(payload, &out.buffers);
            pieces[0] = copy.unwrap_or(pieces[0]);
            ring.take_signal()
        });
        let mark = out.buffers.mark();
        let signal = self.is_signal_due(mark, &out.buffers) || must_signal;
        let tracking = Tracking { mark, signal };
        let outcome = match peer {
            None => self.queue.post_gather(headers, &pieces, segment_size, options, tracking),
            Some(to) => {
                let used = usize::from(pieces[0].is_empty())..2 - usize::from(pieces[1].is_empty());
                let data = (Default::default(), &pieces[used]);
                self.queue.post_ipoib(to, (headers, segment_size), data, options, tracking)
            }
        };
        match outcome {
            Ok(()) if signal => self.signalled_mark = mark,
            Ok(()) => {}
            Err(_) => out.buffers.release_since(before),
        }
        Ok(outcome?)
    }

    #[inline(always)]
    fn ring(&mut self, out: &mut Outbound) {
        if self.queue.ring() {
            out.doorbells += 1;
        }
    }

    fn signal(&mut self, out: &Outbound) {
        self.queue.signal(out.buffers.mark());
    }

    fn signal_next(&mut self) {
        self.queue.signal_next();
    }

    fn note_send_error(&mut self) {
        if self.queue.distrust_multi_packet() {
            tracing::warn!(
                "the card may have refused a multi-packet WQE, so this ring does without"
            );
        }
    }

    fn retire(&mut self, id: u64) -> Option<u32> {
        self.queue.complete(id as u16)
    }

    fn incomplete(&self) -> Range<u64> {
        self.queue.completed()..self.queue.posted()
    }

    fn posted(&self) -> u64 {
        self.queue.posted()
    }

    fn reset(&mut self, _out: &Outbound) {
        self.queue.reset();
    }
}

/// Points the card at the payload: where it lies if it is registered, or else at a copy.
#[inline(always)]
fn point_at_payload(
    frame: &Frame<'_>,
    buffers: &mut BufferPool,
    key: u32,
) -> Result<[DataSegment; 2], SendError> {
    let nothing = DataSegment::new(0, 0, 0);
    match (frame.key.zip(frame.payload.as_pair()), frame.payload.len()) {
        (Some((MemoryKey(key), pair)), _) => Ok(pair.map(|it| pointer(it.as_ptr(), it.len(), key))),
        (None, 0) => Ok([nothing; 2]),
        (None, len) => {
            let copy = take_buffer(buffers, len)?;
            frame.payload.copy_to(copy);
            Ok([pointer(copy.as_ptr(), len, key), nothing])
        }
    }
}

#[inline(always)]
fn options(frame: &Frame<'_>) -> PacketOptions {
    PacketOptions { checksums: !frame.is_fragment, dummy: frame.dummy }
}

#[inline(always)]
fn pointer(start: *const u8, len: usize, key: u32) -> DataSegment {
    DataSegment::new(start.expose_provenance() as u64, len as u32, key)
}

impl From<PostError> for SendError {
    #[inline(always)]
    fn from(error: PostError) -> Self {
        match error {
            PostError::Full => Self::Full,
            PostError::BadSize => Self::TooLong,
        }
    }
}
