//! The writes of a stream whose send timestamps are still owed.
//!
//! They are kept in the shared arena, so that the kernel makes those stamps whoever hands the
//! connection back. Each has a slot in a ring, and a free slot is all zeros. A reader orders the
//! slots by sequence number, and so needs no index that would have to agree with them.

use std::sync::Arc;

use shunt_sys::Result;
use shunt_tcp::Seq;

use crate::arena::Arena;
use crate::{ByteRing, Progress};

const SLOT_LEN: usize = size_of::<u64>();

/// A write whose timestamps are still owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StampRequest {
    /// One past its last byte.
    pub end: Seq,
    /// The `SOF_TIMESTAMPING_TX_*` flags.
    pub flags: u32,
}

/// A queue of them, the oldest first.
#[derive(Debug)]
pub(crate) struct StampRequests {
    ring: ByteRing,
    /// Where the oldest is in the ring, and the bytes that they all take.
    start: Seq,
    len: usize,
}

impl StampRequests {
    /// An empty queue with a ring of at least `capacity` bytes.
    pub(crate) fn new(arena: &Arc<Arena>, capacity: usize) -> Result<Self> {
        let mut ring = ByteRing::new(arena.allocate(capacity.max(ByteRing::SMALLEST))?);
        ring.slices_mut(Seq(0), usize::MAX)[0].fill(0);
        Ok(Self { ring, start: Seq(0), len: 0 })
    }

    pub(crate) fn ring(&self) -> &ByteRing {
        &self.ring
    }

    /// The ring, to fill with a copy of another process's.
    pub(crate) fn ring_mut(&mut self) -> &mut ByteRing {
        &mut self.ring
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len == self.ring.capacity()
    }

    /// The same requests in a ring of twice the size.
    pub(crate) fn doubled(&self) -> Result<Self> {
        let mut larger = Self::new(self.ring.arena(), 2 * self.ring.capacity())?;
        larger.ring.write(Seq(0), &self.ring.slices(self.start, self.len).concat());
        Ok(Self { len: self.len, ..larger })
    }

    /// Adds the newest. The ring must not be full.
    pub(crate) fn push(&mut self, StampRequest { end, flags }: StampRequest) {
        self.store(self.len, u64::from(flags) << 32 | u64::from(end.0));
        self.len += SLOT_LEN;
    }

    /// Removes the newest, if it ends at `end`.
    pub(crate) fn remove_newest(&mut self, end: Seq) {
        if let Some(offset) = self.len.checked_sub(SLOT_LEN).filter(|&it| self.load(it).end == end)
        {
            self.store(offset, 0);
            self.len = offset;
        }
    }

    /// Removes the oldest, if it ends at `end`.
    pub(crate) fn remove_oldest(&mut self, end: Seq) {
        if self.len != 0 && self.load(0).end == end {
            self.store(0, 0);
            (self.start, self.len) = (self.start + SLOT_LEN as u32, self.len - SLOT_LEN);
        }
    }

    /// Those of unacknowledged writes, in order.
    pub(crate) fn owed(&self, progress: Progress) -> Vec<StampRequest> {
        let reach = |request: &StampRequest| (request.end - progress.acknowledged) as usize;
        let slots = (0..self.ring.capacity()).step_by(SLOT_LEN).map(|offset| self.load(offset));
        let is_owed =
            |it: &StampRequest| it.flags != 0 && (1..=progress.queued()).contains(&reach(it));
        let mut owed: Vec<_> = slots.filter(is_owed).collect();
        owed.sort_unstable_by_key(reach);
        owed
    }

    fn load(&self, offset: usize) -> StampRequest {
        let [slot, _] = self.ring.slices(self.start + offset as u32, SLOT_LEN);
        let word = slot.try_into().map_or(0, u64::from_ne_bytes);
        StampRequest { end: Seq(word as u32), flags: (word >> 32) as u32 }
    }

    fn store(&mut self, offset: usize, word: u64) {
        self.ring.write(self.start + offset as u32, &word.to_ne_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SharedArena;
    use crate::record::Phase;

    #[test]
    fn a_copy_of_a_stream_has_the_requests_that_are_still_owed() {
        let (arena, first) = (SharedArena::new().unwrap(), Seq(u32::MAX - 300));
        let request = |number: u32| StampRequest { end: first + number, flags: number };
        let mut stream = arena.stream().unwrap();
        stream.enter(Phase::Frozen);
        // The ring wraps, and then grows.
        (1..=200).for_each(|number| stream.request_stamps(request(number)));
        (1..=100).for_each(|number| stream.note_stamped(first + number));
        (201..=1000).for_each(|number| stream.request_stamps(request(number)));
        stream.cancel_stamps(first + 1000);
        stream.publish_acknowledged(first + 150, 0);
        stream.publish_written(first + 1000);

        let copy = arena.import(arena.file(), stream.record_offset(), 0).unwrap().unwrap();

        assert_eq!(copy.owed_stamps(), Vec::from_iter((151..1000).map(request)));
    }
}
