//! A connection's bytes in one direction, indexed by sequence number.

use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use shunt_sys::{Result, copy_any};
use shunt_tcp::Seq;

use crate::arena::{Arena, Block, Pin};

/// A circular buffer over a byte stream: byte `seq` is at `seq % capacity`, and the capacity is a
/// power of two.
///
/// The ring does not track which bytes are valid. A length above the capacity is clamped to it.
#[derive(Debug)]
pub struct ByteRing {
    mask: usize,
    block: Block,
}

impl ByteRing {
    /// The capacity of a new ring.
    pub const SMALLEST: usize = 2048;

    pub(crate) fn new(block: Block) -> Self {
        Self { mask: (1 << block.order()) - 1, block }
    }

    /// How many consecutive bytes it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.mask + 1
    }

    /// The ring's memory, which is page-aligned if it is at least a page. Resizing moves the ring
    /// and discards the old pages, unless they are [pinned](Self::pin).
    #[inline]
    pub fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.block.start(), self.capacity())
    }

    /// Keeps its present memory as it is for a device, even after the ring has moved or dropped.
    /// `None` if that memory has a pin already.
    pub fn pin(&self) -> Option<Pin> {
        self.block.pin()
    }

    /// Stores `data` from `seq` on.
    #[inline(always)]
    pub fn write(&mut self, seq: Seq, data: &[u8]) {
        let index = seq.0 as usize & self.mask;
        if index + data.len() <= self.mask {
            // SAFETY: the range lies within the block, which this ring owns.
            unsafe { copy_any(data, self.block.start().as_ptr().add(index)) };
        } else {
            self.write_any(seq, data);
        }
    }

    #[cold]
    #[inline(never)]
    fn write_any(&mut self, seq: Seq, data: &[u8]) {
        let [first, second] = self.slices_mut(seq, data.len());
        let (before_wrap, rest) = data.split_at(first.len());
        first.copy_from_slice(before_wrap);
        second.copy_from_slice(&rest[..second.len()]);
    }

    /// The `len` bytes from `seq` on. The second slice is empty unless they wrap.
    #[inline]
    pub fn slices(&self, seq: Seq, len: usize) -> [&[u8]; 2] {
        // SAFETY: both parts lie within the block, which this ring owns.
        self.parts(seq, len).map(|(start, len)| unsafe { slice::from_raw_parts(start, len) })
    }

    /// The same bytes in one piece, unless they wrap or end with the ring.
    #[inline(always)]
    pub fn unwrapped(&self, seq: Seq, len: usize) -> Option<&[u8]> {
        let index = seq.0 as usize & self.mask;
        // SAFETY: the range lies within the block, which this ring owns.
        (len <= self.mask - index)
            .then(|| unsafe { slice::from_raw_parts(self.block.start().as_ptr().add(index), len) })
    }

    /// As [`slices`](Self::slices), to be filled in place.
    #[inline]
    pub fn slices_mut(&mut self, seq: Seq, len: usize) -> [&mut [u8]; 2] {
        // SAFETY: as in `slices`; together they span at most the capacity, so they are disjoint.
        self.parts(seq, len).map(|(start, len)| unsafe { slice::from_raw_parts_mut(start, len) })
    }

    #[inline]
    fn parts(&self, seq: Seq, len: usize) -> [(*mut u8, usize); 2] {
        let (base, index) = (self.block.start().as_ptr(), seq.0 as usize & self.mask);
        let len = len.min(self.capacity());
        let before_wrap = len.min(self.capacity() - index);
        [(base.wrapping_add(index), before_wrap), (base, len - before_wrap)]
    }

    pub(crate) fn arena(&self) -> &Arc<Arena> {
        self.block.arena()
    }

    /// Allocates a ring of at least `capacity`, and copies `len` bytes from `seq` on into it.
    pub(crate) fn resized(&self, capacity: usize, seq: Seq, len: usize) -> Result<Self> {
        let mut resized = Self::new(self.block.arena().allocate(capacity)?);
        let [first, second] = self.slices(seq, len);
        resized.write(seq, first);
        resized.write(seq + first.len() as u32, second);
        Ok(resized)
    }

    /// Its offset in the shared arena, with the logarithm of its capacity in the low byte.
    pub(crate) fn location(&self) -> u64 {
        self.block.offset() | u64::from(self.block.order())
    }

    /// Decodes a [`location`](Self::location) into an offset and a capacity. `None` if the capacity
    /// is too large.
    pub(crate) fn locate(location: u64) -> Option<(u64, usize)> {
        let order = u32::from(location as u8);
        (order <= crate::arena::LARGEST_ORDER).then(|| (location & !0xff, 1 << order))
    }
}
