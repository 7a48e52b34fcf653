//! A ring's buffers: one arena, registered once, cut into pools.
//!
//! A card finishes with buffers in the order that it was given them. So a pool needs no free list:
//! it hands them out in a circle, and one position says how far they have come back.

use std::ptr::NonNull;
use std::sync::Arc;

use rustix::mm::MapFlags;
use shunt_sys::{Errno, Mapping, Result};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Where an arena's pages should come from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// Leave the pages untouched, because pinning them will fault them in.
    pub untouched: bool,
    /// Use huge pages if the host has any.
    pub huge_pages: bool,
    /// The NUMA node to prefer: the card's.
    pub node: Option<u32>,
}

/// Resident memory that a card can be given in one registration.
#[derive(Debug)]
pub struct Arena {
    mapping: Arc<Mapping>,
    used: usize,
}

impl Arena {
    /// Maps at least `len` bytes and as a rule touches every page, so that no packet waits for a fault.
    pub fn new(len: usize, placement: Placement) -> Result<Self> {
        let huge = placement.huge_pages && len >= HUGE_PAGE / 2;
        let page = rustix::param::page_size();
        let len = len.checked_next_multiple_of(if huge { HUGE_PAGE } else { page });
        let len = len.ok_or(Errno::NOMEM)?;
        let reserved = huge.then(|| MapFlags::hugetlb_with_size_log2(HUGE_PAGE.ilog2())).flatten();
        let mapping = match reserved.and_then(|flags| Mapping::anonymous(len, flags).ok()) {
            Some(mapping) => mapping,
            None => Mapping::anonymous(len, MapFlags::empty())?,
        };
        // Huge pages and the NUMA node are only hints, so failures are ignored.
        if huge {
            let _ = mapping.prefer_huge_pages();
        }
        if let Some(node) = placement.node {
            let _ = prefer_node(&mapping, node);
        }
        for offset in (0..if placement.untouched { 0 } else { len }).step_by(page) {
            // SAFETY: the offset is within the new mapping.
            unsafe { mapping.as_ptr().add(offset).write_volatile(0) };
        }
        Ok(Self { mapping: Arc::new(mapping), used: 0 })
    }

    /// All of it. It stays mapped while the arena or any of its pools exists.
    pub fn memory(&self) -> NonNull<[u8]> {
        self.mapping.memory()
    }

    /// Cuts off `count` buffers of `size` bytes. `count` is a power of two.
    pub fn pool(&mut self, count: u32, size: usize) -> Result<BufferPool> {
        if !count.is_power_of_two() || count > 1 << 30 || size == 0 {
            return Err(Errno::INVAL);
        }
        let len = size.checked_mul(count as usize);
        let len = len.filter(|&len| len <= self.mapping.len() - self.used).ok_or(Errno::NOMEM)?;
        // SAFETY: `used` is within the mapping.
        let start = unsafe { self.memory().cast().add(self.used) };
        self.used += len;
        let mapping = Arc::clone(&self.mapping);
        Ok(BufferPool { start, size, count, taken: 0, returned: 0, mapping })
    }
}

fn prefer_node(mapping: &Mapping, node: u32) -> Result<()> {
    const MPOL_PREFERRED: usize = 1;
    let mut nodes = [0u64; 16];
    *nodes.get_mut(node as usize / 64).ok_or(Errno::INVAL)? = 1 << (node % 64);
    let (start, nodes, bits) = (mapping.as_ptr() as usize, nodes.as_ptr() as usize, 16 * 64 + 1);
    let arguments = [start, mapping.len(), MPOL_PREFERRED, nodes, bits, 0];
    // SAFETY: the range is the mapping, and the kernel reads one bit fewer than `bits` of `nodes`.
    unsafe { shunt_sys::raw::syscall(libc::SYS_mbind, arguments) }.map(drop)
}

/// Equal buffers, side by side, that belong to one queue and need no lock.
#[derive(Debug)]
pub struct BufferPool {
    start: NonNull<u8>,
    size: usize,
    count: u32,
    /// Running totals, which wrap.
    taken: u32,
    returned: u32,
    mapping: Arc<Mapping>,
}

// SAFETY: the pool alone hands out its part of the arena, and is tied to no thread.
unsafe impl Send for BufferPool {}

impl BufferPool {
    /// A good buffer size for `len` bytes: an odd number of cache lines, so that the buffers' first
    /// lines spread over all of the cache's sets.
    pub const fn size_for(len: usize) -> usize {
        (len.div_ceil(CACHE_LINE) | 1) * CACHE_LINE
    }

    /// Takes the next buffers, as many in a row as hold `len` bytes, or none if too few are free.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<NonNull<u8>> {
        let needed = if len <= self.size { 1 } else { len.div_ceil(self.size) };
        let to_end = self.count - (self.taken & (self.count - 1));
        // A run cannot wrap, so it also takes the buffers that it skips.
        let skipped = if needed > to_end as usize { to_end } else { 0 };
        if needed.saturating_add(skipped as usize) > self.free() as usize {
            return None;
        }
        let first = self.taken.wrapping_add(skipped);
        self.taken = first.wrapping_add(needed as u32);
        Some(self.buffer(first))
    }

    /// Takes the next buffer, if it is free.
    #[inline(always)]
    pub fn take_one(&mut self) -> Option<NonNull<u8>> {
        let index = (self.free() != 0).then_some(self.taken)?;
        self.taken = index.wrapping_add(1);
        Some(self.buffer(index))
    }

    /// A position that stands for every buffer taken so far, with which to release them later.
    #[inline(always)]
    pub fn mark(&self) -> u32 {
        self.taken
    }

    /// Frees the buffers taken before `mark`. A mark that is not outstanding frees nothing.
    #[inline]
    pub fn release_before(&mut self, mark: u32) {
        if self.is_outstanding(mark) {
            self.returned = mark;
        }
    }

    /// Frees the buffers taken since `mark`, which the card was never given.
    #[inline]
    pub fn release_since(&mut self, mark: u32) {
        if self.is_outstanding(mark) {
            self.taken = mark;
        }
    }

    /// Whether every buffer taken before `mark`, a recent one, is free again.
    pub fn is_released(&self, mark: u32) -> bool {
        mark.wrapping_sub(self.returned) as i32 <= 0
    }

    /// Buffer number `index`, counted in a circle, for a queue that keeps its own account.
    #[inline(always)]
    pub fn buffer(&self, index: u32) -> NonNull<u8> {
        // SAFETY: the index is masked to the pool.
        unsafe { self.start.add((index & (self.count - 1)) as usize * self.size) }
    }

    /// The arena's memory, which stays mapped while anyone has this.
    pub fn mapping(&self) -> Arc<Mapping> {
        Arc::clone(&self.mapping)
    }

    /// One buffer's size.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.size
    }

    /// How many buffers there are.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.count
    }

    /// How many of them are not taken.
    #[inline]
    pub fn free(&self) -> u32 {
        self.count - self.taken.wrapping_sub(self.returned)
    }

    #[inline]
    fn is_outstanding(&self, mark: u32) -> bool {
        mark.wrapping_sub(self.returned) <= self.taken.wrapping_sub(self.returned)
    }
}

#[cfg(test)]
mod tests;
