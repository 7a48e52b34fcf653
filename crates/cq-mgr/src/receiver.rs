//! The receive side: completions become frames, and their buffers go back to the card in batches.

use std::ptr::NonNull;
use std::sync::Arc;

use shunt_device::{Buffer, BufferPool, Checksum, Kept, MemoryKey, Occupancy, Received, Spares};
use shunt_mlx5::cqe::StridingCount;
use shunt_sys::prefetch;
use shunt_verbs::Result;

use crate::framing::Framing;
use crate::{Completion, Completions, Failure, Tally};

/// A receive queue: a circle of slots that each have a buffer, and that complete in order.
pub trait ReceiveSlots: Send + 'static {
    /// Whether [`replace`](Self::replace) works.
    const CAN_REPLACE: bool = false;

    /// How many slots one WQE has. If it is more than one, they are strides, and a frame takes as
    /// many in a row as it needs.
    const STRIDES: u32 = 1;

    /// The buffer of the slot that completes next.
    fn next_buffer(&self) -> Buffer;
    /// Gives the slot that is `back` before that one `spare` in place of its buffer.
    ///
    /// # Safety
    /// The slot has completed and is not posted, and the card may use `spare` as it did the old buffer.
    unsafe fn replace(&mut self, _back: u32, _spare: Buffer) {}
    /// Takes in a completion, good or bad, for `slots` from that one on, or else for all that are
    /// left in its WQE.
    fn complete(&mut self, slots: u32);
    /// How many slots are left in the WQE that completes next.
    fn left_in_wqe(&self) -> u32 {
        1
    }
    /// How many slots the card has.
    fn outstanding(&self) -> u32;
    /// Gives the card every slot that it does not have. Their buffers must be out of use.
    fn post_all(&mut self) -> Result<()>;
    /// Starts again from the first slot, as the card does when the queue pair is reset.
    fn reset(&mut self);
}

/// A frame whose buffer was lent before the frame was consumed.
struct SharedFrame {
    /// How many completions came before it.
    number: u64,
    /// Its slot gets this once the frame has been consumed.
    spare: Buffer,
    buffer: Arc<Kept>,
}

/// A receive queue with its completion queue and its buffers. It starts closed.
pub struct Receiver<C, Q> {
    completions: C,
    slots: Q,
    /// Where the next frame will lie. It is kept ready because most looks find no frame.
    next_address: usize,
    buffers: BufferPool,
    /// They are made at first use. It is `Some(None)` if that has failed.
    spares: Option<Option<Spares>>,
    shared: Option<SharedFrame>,
    framing: Framing,
    batch: u32,
    /// Buffers are posted when the card has fewer than this. It is 0 while the queue is closed.
    refill_below: u32,
    was_full: bool,
    tally: Tally,
}

impl<C: Completions, Q: ReceiveSlots> Receiver<C, Q> {
    /// Consumed buffers will be posted `batch` at a time, which is at most half of them.
    ///
    /// # Safety
    /// `slots` has one slot for each of `buffers`, in their order if they are strides,
    ///  and it alone completes into `completions`.
    pub unsafe fn new(
        completions: C,
        slots: Q,
        buffers: BufferPool,
        batch: u32,
        framing: Framing,
    ) -> Self {
        Self {
            completions,
            next_address: slots.next_buffer().address,
            slots,
            buffers,
            spares: None,
            shared: None,
            framing,
            batch,
            refill_below: 0,
            was_full: false,
            tally: Tally::default(),
        }
    }

    /// As [`shunt_device::Device::peek`]. A failed receive is consumed here. If the card has
    /// stopped, that closes the queue and calls `on_failure`.
    #[inline(always)]
    pub fn peek(&mut self, on_failure: impl FnOnce()) -> Option<Received<'_>> {
        let (start, completion) = loop {
            let start = std::ptr::with_exposed_provenance_mut::<u8>(self.next_address);
            // The frame's first cache line is fetched at the same time as its completion.
            prefetch(start);
            let completion = self.front()?;
            match completion.failure {
                None if Q::STRIDES > 1 && StridingCount(completion.len).frame_len().is_none() => {
                    self.consume()
                }
                None => break (start, completion),
                Some(failure) if self.consume_failed(failure) => {
                    on_failure();
                    return None;
                }
                Some(_) => {}
            }
        };
        let len = match Q::STRIDES {
            1 => completion.len as usize,
            _ => StridingCount(completion.len).frame_len().unwrap_or(0),
        };
        let len = len.min(self.slots.left_in_wqe() as usize * self.buffers.size());
        // SAFETY: the card is done with the buffer, and gets it back only after this borrow ends.
        let buffer = unsafe { std::slice::from_raw_parts_mut(start, len) };
        let verified = completion.checksums_verified;
        Some(Received {
            bytes: self.framing.frame(buffer),
            checksum: if verified { Checksum::Trusted } else { Checksum::Unverified },
            tag: completion.tag,
            segment_size: 0,
            system_time: 0,
            hardware_time: completion.ticks,
        })
    }

    /// Whether a completion waits, good or bad.
    #[inline(always)]
    pub fn has_completion(&mut self) -> bool {
        self.front().is_some()
    }

    /// As [`shunt_device::Device::occupancy`].
    #[inline(always)]
    pub fn occupancy(&mut self) -> Occupancy {
        match self.has_completion() {
            false => Occupancy::Empty,
            true if !self.completions.may_have_second() => Occupancy::One,
            true if matches!(self.spares, Some(Some(_))) => Occupancy::Lendable,
            true => Occupancy::Unknown,
        }
    }

    /// As [`shunt_device::Device::consume`].
    #[inline(always)]
    pub fn consume(&mut self) {
        debug_assert!(self.has_completion(), "only a frame that was peeked at can be consumed");
        let slots = if Q::STRIDES == 1 { 1 } else { self.strides_used() };
        self.completions.skip();
        self.slots.complete(slots);
        self.next_address = self.slots.next_buffer().address;
        self.framing.advance();
        self.tally.completions += 1;
        if self.slots.outstanding() < self.refill_below {
            self.post_buffers();
        }
    }

    /// Whether a spare is free for the next frame. At first use, `register` gives the spares to the card.
    #[inline]
    pub fn has_spare(&mut self, register: impl FnOnce(NonNull<[u8]>) -> Option<MemoryKey>) -> bool {
        let make = || shunt_sys::keeping_errno(|| Spares::new(&self.buffers, register));
        Q::CAN_REPLACE
            && self.shared.as_ref().is_none_or(|it| it.number != self.tally.completions)
            && self.spares.get_or_insert_with(make).as_ref().is_some_and(|it| !it.is_empty())
    }

    /// As [`shunt_device::Device::keep`], once [`has_spare`](Self::has_spare) has been asked.
    #[inline]
    pub fn keep(&mut self) -> Option<Kept> {
        self.front()?;
        let (spare, kept) =
            self.spares.as_mut()?.as_mut()?.reserve_for(self.slots.next_buffer())?;
        // SAFETY: the slot has completed, and the spare is registered, unused and as long.
        unsafe { self.slots.replace(0, spare) };
        self.consume();
        Some(kept)
    }

    /// As [`shunt_device::Device::share`], once [`has_spare`](Self::has_spare) has been asked.
    pub fn share(&mut self) -> Option<Arc<Kept>> {
        self.front()?;
        self.replace_shared();
        if self.shared.is_none() {
            let (spare, kept) =
                self.spares.as_mut()?.as_mut()?.reserve_for(self.slots.next_buffer())?;
            self.shared =
                Some(SharedFrame { number: self.tally.completions, spare, buffer: kept.into() });
        }
        self.shared.as_ref().map(|it| Arc::clone(&it.buffer))
    }

    /// Gives a shared frame's slot its spare, if that frame has been consumed.
    fn replace_shared(&mut self) {
        let consumed = self.tally.completions;
        if let Some(SharedFrame { number, spare, .. }) =
            self.shared.take_if(|it| it.number != consumed)
        {
            // SAFETY: as in `keep`. This runs before any slot is posted again.
            unsafe { self.slots.replace((consumed - number) as u32, spare) };
        }
    }

    /// Posts the consumed buffers now, without waiting for a full batch.
    pub fn refill(&mut self) {
        if self.refill_below != 0 && self.idle_buffers() != 0 {
            self.post_buffers();
        }
    }

    /// As [`shunt_device::Device::arm`], given the number of events read since the last call.
    pub fn arm(&mut self, events_read: u32) -> bool {
        self.refill();
        self.completions.arm(events_read).map_err(|error| self.fail(error)).unwrap_or(true)
    }

    /// Whether the card may have run out of buffers since the last call.
    pub fn take_was_full(&mut self) -> bool {
        std::mem::take(&mut self.was_full) | self.is_full()
    }

    fn is_full(&mut self) -> bool {
        // Entries count frames, and the longest takes this many strides.
        let slots_per_frame = if Q::STRIDES == 1 { 1 } else { 80 };
        self.completions.was_full(self.slots.outstanding().div_ceil(slots_per_frame))
    }

    /// A queue that has stopped reports each WQE once.
    fn strides_used(&mut self) -> u32 {
        let running = self.front().filter(|it| !it.failure.is_some_and(Failure::stops_receiving));
        running.map_or(Q::STRIDES, |completion| StridingCount(completion.len).strides())
    }

    /// Starts to post buffers. The queue pair must be ready to receive.
    pub fn open(&mut self) {
        (self.refill_below, self.tally.fault) = (self.buffers.count() - self.batch + 1, None);
        self.refill();
    }

    /// Stops posting buffers. The frames that have arrived can still be received.
    pub fn close(&mut self) {
        self.refill_below = 0;
    }

    /// Discards what has arrived, and returns whether the card has no buffer left.
    pub fn drain(&mut self) -> bool {
        while self.has_completion() {
            if self.peek(|| ()).is_some() {
                self.consume();
                self.tally.discarded += 1;
            }
        }
        self.completions.release();
        self.slots.outstanding() == 0
    }

    /// Takes back every buffer. The queue pair has been reset, or is dead.
    pub fn reset(&mut self) {
        self.drain();
        self.replace_shared();
        self.slots.reset();
        self.next_address = self.slots.next_buffer().address;
    }

    /// What it has read so far.
    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    /// How many WQEs are waiting to be posted.
    pub fn idle_buffers(&self) -> u32 {
        self.buffers.count().saturating_sub(self.slots.outstanding()) / Q::STRIDES
    }

    /// How many WQEs there are.
    pub fn total_buffers(&self) -> u32 {
        self.buffers.count() / Q::STRIDES
    }

    #[inline(always)]
    fn front(&mut self) -> Option<Completion> {
        self.completions.front().map_err(|error| self.fail(error)).ok()?
    }

    /// Entries are released first, so that the completion queue has room for the new buffers' frames.
    #[cold]
    #[inline(never)]
    fn post_buffers(&mut self) {
        self.was_full |= self.is_full();
        self.replace_shared();
        self.completions.release();
        if let Err(error) = self.slots.post_all() {
            self.fail(error);
        }
    }

    /// Returns whether the card has stopped, and would only flush whatever else is posted.
    #[cold]
    #[inline(never)]
    fn consume_failed(&mut self, failure: Failure) -> bool {
        if failure.stops_receiving() {
            self.tally.note_failure("receive", failure);
            self.close();
        } else {
            self.tally.errors += 1;
            self.tally.discarded += 1;
        }
        self.consume();
        failure.stops_receiving()
    }

    #[cold]
    fn fail(&mut self, error: shunt_verbs::Error) {
        self.tally.note_fault(error);
        self.close();
    }
}
