//! A buddy allocator over a sealed, growing memory file.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::MapFlags;
use rustix::process::{Resource, getrlimit};
use shunt_sys::{Errno, HiddenFd, Lock, Mapping, Result};

/// The file is mapped in chunks of 4 MB. A larger block is a chunk of its own.
const CHUNK_ORDER: u32 = 22;
/// No block exceeds 1 GB, so sequence numbers within one always compare correctly.
pub(crate) const LARGEST_ORDER: u32 = 30;

#[derive(Debug)]
pub(crate) struct Arena {
    file: HiddenFd,
    space: Lock<Space>,
    /// Set when the file fails to grow, and cleared when a whole chunk can be allocated again.
    short: AtomicBool,
}

#[derive(Debug, Default)]
struct Space {
    chunks: BTreeMap<u64, Mapping>,
    /// The offsets of the free blocks of each order.
    free: [BTreeSet<u64>; LARGEST_ORDER as usize + 1],
    file_len: u64,
    /// The offsets of the blocks that have a [`Pin`] beside their owner.
    pinned: BTreeSet<u64>,
}

impl Arena {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = HiddenFd::new(fs::memfd_create(c"shunt-arena", flags)?)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Arc::new(Self { file, space: Lock::default(), short: AtomicBool::new(false) }))
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(crate) fn is_short(&self) -> bool {
        self.short.load(Relaxed)
    }

    /// Fails while the arena is short of memory. The shortage ends once a whole chunk can be
    /// allocated.
    pub(crate) fn check_room(self: &Arc<Self>) -> Result<()> {
        if self.is_short() {
            self.allocate(1 << CHUNK_ORDER)?;
            self.short.store(false, Relaxed);
        }
        Ok(())
    }

    /// Allocates at least `len` uninitialised bytes. A block is aligned to its size, or to a page
    /// if it is larger than one.
    pub(crate) fn allocate(self: &Arc<Self>, len: usize) -> Result<Block> {
        if len > 1 << LARGEST_ORDER {
            return Err(Errno::NOMEM);
        }
        let order = len.next_power_of_two().ilog2();
        let chunk_order = order.max(CHUNK_ORDER);
        let mut space = self.space.lock();
        let smallest_free = (order..=chunk_order)
            .find_map(|larger| Some((space.free[larger as usize].pop_first()?, larger)));
        let (offset, found_order) = match smallest_free {
            Some(found) => found,
            None => {
                let added = space.add_chunk(self.file(), chunk_order);
                self.short.fetch_or(added.is_err(), Relaxed);
                (added?, chunk_order)
            }
        };
        for half in order..found_order {
            space.free[half as usize].insert(offset + (1 << half));
        }
        let start = space.address_of(offset).ok_or(Errno::NOMEM)?;
        Ok(Block { start, order, offset, arena: Arc::clone(self) })
    }

    fn free(&self, offset: u64, order: u32) {
        let mut space = self.space.lock();
        if space.pinned.remove(&offset) {
            return;
        }
        let (mut merged, mut merged_order) = (offset, order);
        while merged_order < CHUNK_ORDER
            && space.free[merged_order as usize].remove(&(merged ^ (1 << merged_order)))
        {
            merged &= !(1 << merged_order);
            merged_order += 1;
        }
        space.free[merged_order as usize].insert(merged);

        let page = rustix::param::page_size() as u64;
        let whole_pages = page.max(1 << order);
        if 1 << merged_order >= whole_pages {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // A block larger than a chunk is not aligned to its size, so round to a page only.
            // On failure the pages merely stay resident until the block is used again.
            let _ = fs::fallocate(&self.file, punch, offset & !(page - 1), whole_pages);
        }
    }
}

impl Space {
    fn add_chunk(&mut self, file: BorrowedFd<'_>, order: u32) -> Result<u64> {
        let (offset, file_len) = (self.file_len, self.file_len + (1 << order));
        // Growing the file past `RLIMIT_FSIZE` would make the kernel send the program SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| file_len > limit) {
            return Err(Errno::FBIG);
        }
        let mapping = Mapping::shared(file, offset, 1 << order, MapFlags::empty())?;
        fs::ftruncate(file, file_len)?;
        self.chunks.insert(offset, mapping);
        self.file_len = file_len;
        Ok(offset)
    }

    fn address_of(&self, offset: u64) -> Option<NonNull<u8>> {
        let (chunk_offset, chunk) = self.chunks.range(..=offset).next_back()?;
        NonNull::new(chunk.as_ptr().wrapping_add((offset - chunk_offset) as usize))
    }
}

/// An allocation from the arena. Its size is a power of two, and dropping it frees it.
#[derive(Debug)]
pub(crate) struct Block {
    start: NonNull<u8>,
    order: u32,
    offset: u64,
    arena: Arc<Arena>,
}

// SAFETY: a block is the only owner of its bytes, which belong to no thread.
unsafe impl Send for Block {}
// SAFETY: a shared block hands out only a raw pointer.
unsafe impl Sync for Block {}

impl Block {
    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn order(&self) -> u32 {
        self.order
    }

    /// Where the block is in the file.
    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    /// `None` while it has a pin already.
    pub(crate) fn pin(&self) -> Option<Pin> {
        let is_first = self.arena.space.lock().pinned.insert(self.offset);
        is_first.then(|| Pin { _copy: Self { arena: Arc::clone(&self.arena), ..*self } })
    }

    pub(crate) fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }
}

/// Keeps some memory from being freed. Of a block and its pin, the second to drop frees it.
#[derive(Debug)]
pub struct Pin {
    _copy: Block,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.arena.free(self.offset, self.order);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pinned_block_is_not_used_again_until_both_have_dropped() {
        let arena = Arena::new().unwrap();
        let block = arena.allocate(1 << 20).unwrap();
        let (offset, pin) = (block.offset(), block.pin().unwrap());

        drop(block);
        assert_ne!(arena.allocate(1 << 20).unwrap().offset(), offset);
        drop(pin);
        assert_eq!(arena.allocate(1 << 20).unwrap().offset(), offset);
    }

    #[test]
    fn freeing_a_block_of_any_size_leaves_the_others_alone() {
        for order in 8..=25 {
            let arena = Arena::new().unwrap();
            let [before, freed, after] =
                [256, 1 << order, 256].map(|len| arena.allocate(len).unwrap());
            for block in [&before, &after] {
                rustix::io::pwrite(arena.file(), &[7; 256], block.offset()).unwrap();
            }

            drop(freed);

            for block in [&before, &after] {
                let mut bytes = [0; 256];
                rustix::io::pread(arena.file(), &mut bytes, block.offset()).unwrap();
                assert_eq!(bytes, [7; 256], "after freeing 2^{order} bytes");
            }
        }
    }
}
