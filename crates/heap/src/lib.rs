//! Shunt's own heap. A signal handler may call a socket function while its thread is inside
//! `malloc`, and the program's allocator may itself call the symbols that Shunt interposes.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr;

use dlmalloc::{Allocator, Dlmalloc};
use shunt_sys::{Guard, Lock, raw};

/// A multiple of the page size on every machine, and what dlmalloc asks for at a time.
const GRANULE: usize = 64 << 10;
/// Larger blocks do not count as use: they are temporary, and would trigger needless releases.
const LARGEST_COUNTED: usize = 256 << 10;
/// Less free memory than this is not worth giving back.
const LEAST_RELEASE: usize = 256 << 10;
/// The caller of `free` pays for a release, about 0.1 ms a megabyte, so no more than this builds up.
const LARGEST_RELEASE: usize = 1 << 20;
/// In a heap this small a release is cheap, so one follows each page by which its use falls.
const SMALL_HEAP: usize = 1 << 20;
const SMALL_HEAP_STEP: usize = 4 << 10;
/// Address space that is set aside, untouched, for when the program has used up the rest. Adoption
/// stops then, and this is enough to hand back and to keep track of some thousand more sockets.
const RESERVE: usize = 4 << 20;

/// A global allocator over dlmalloc, which gives free pages back as its use falls.
pub struct Heap(Lock<Pool>);

impl Heap {
    /// A heap that has mapped nothing yet.
    pub const fn new() -> Self {
        let blocks =
            Dlmalloc::new_with_allocator(Pages { may_grow: true, reserve: Cell::new(None) });
        Self(Lock::new(Pool { blocks, in_use: 0, peak: 0, released_at: 0 }))
    }

    /// Keeps every other thread out of the heap, so that `fork` copies it whole.
    pub fn freeze(&self) -> Guard<'_, Pool> {
        self.0.lock()
    }
}

impl Default for Heap {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: dlmalloc meets the trait's contract, and the lock serialises its callers.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut pool = self.0.lock();
        // SAFETY: the caller's contract is dlmalloc's.
        let block = unsafe { pool.blocks.malloc(layout.size(), layout.align()) };
        pool.replaced(0, layout.size(), block)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let mut pool = self.0.lock();
        // SAFETY: the caller's contract is dlmalloc's.
        let block = unsafe { pool.blocks.calloc(layout.size(), layout.align()) };
        pool.replaced(0, layout.size(), block)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let mut pool = self.0.lock();
        // SAFETY: the caller's contract is dlmalloc's.
        unsafe { pool.blocks.free(block, layout.size(), layout.align()) };
        pool.replaced(layout.size(), 0, block);
        if pool.has_shrunk() {
            pool.release_free_pages();
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let mut pool = self.0.lock();
        // SAFETY: the caller's contract is dlmalloc's.
        let block = unsafe { pool.blocks.realloc(block, layout.size(), layout.align(), size) };
        pool.replaced(layout.size(), size, block)
    }
}

/// The heap's blocks, and how many bytes the smaller ones hold.
pub struct Pool {
    blocks: Dlmalloc<Pages>,
    in_use: usize,
    /// The most in use since free pages were last released.
    peak: usize,
    /// What was in use then.
    released_at: usize,
}

impl Pool {
    /// Notes that `block`, unless it is null, has changed from one size to another.
    fn replaced(&mut self, old: usize, new: usize, block: *mut u8) -> *mut u8 {
        let counted = |size| if size <= LARGEST_COUNTED && !block.is_null() { size } else { 0 };
        self.in_use = self.in_use + counted(new) - counted(old);
        self.peak = self.peak.max(self.in_use);
        block
    }

    /// Whether use has fallen by half or by the largest release, or has gone on falling since the last
    /// one. That matters because the last few blocks lie scattered, and keep many pages resident.
    fn has_shrunk(&self) -> bool {
        let step = if self.in_use < SMALL_HEAP { SMALL_HEAP_STEP } else { self.in_use / 8 };
        self.peak - self.in_use > self.in_use.clamp(LEAST_RELEASE, LARGEST_RELEASE)
            || self.released_at.saturating_sub(self.in_use) > step
    }

    /// dlmalloc returns memory only from the ends of its mappings, and cannot list its free blocks.
    /// So this takes them all, largest first, discards the pages inside them, and frees them again.
    #[cold]
    fn release_free_pages(&mut self) {
        const WORD: usize = size_of::<usize>();
        // SAFETY: asking for the page size has no precondition.
        let page = unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize;
        (self.peak, self.released_at) = (self.in_use, self.in_use);
        self.blocks.allocator_mut().may_grow = false;
        let (mut taken, mut size) = (ptr::null_mut::<u8>(), 256 * page);
        while size >= 4 * page {
            // SAFETY: any size will do with a word's alignment.
            let block = unsafe { self.blocks.malloc(size, WORD) };
            if block.is_null() {
                size /= 2;
                continue;
            }
            let start = (block.addr() + 2 * WORD).next_multiple_of(page);
            let len = (block.addr() + size - start) / page * page;
            // SAFETY: the block is ours, and the pages lie inside it, after the link to the last.
            unsafe {
                block.cast::<(*mut u8, usize)>().write((taken, size));
                // Locked pages stay, as the program asked.
                let _ = raw::syscall(libc::SYS_madvise, [start, len, libc::MADV_DONTNEED as usize]);
            }
            taken = block;
        }
        self.blocks.allocator_mut().may_grow = true;
        while !taken.is_null() {
            // SAFETY: each block on the list was taken above, and starts with its link and size.
            unsafe {
                let (next, size) = taken.cast::<(*mut u8, usize)>().read();
                self.blocks.free(taken, size, WORD);
                taken = next;
            }
        }
    }
}

/// Where dlmalloc gets its memory.
struct Pages {
    may_grow: bool,
    /// The address of [`RESERVE`] bytes.
    reserve: Cell<Option<usize>>,
}

fn map(size: usize) -> Option<usize> {
    let access = (libc::PROT_READ | libc::PROT_WRITE) as usize;
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as usize;
    // SAFETY: the kernel picks an unused address.
    unsafe { raw::syscall(libc::SYS_mmap, [0, size, access, flags, usize::MAX]) }.ok()
}

// SAFETY: it hands out fresh private mappings, and unmaps only what dlmalloc gives up.
unsafe impl Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let mapped = self.may_grow.then(|| map(size));
        let (start, size) = match (mapped, self.reserve.get()) {
            (Some(Some(start)), reserve) => {
                self.reserve.set(reserve.or_else(|| map(RESERVE)));
                (start, size)
            }
            (Some(None), Some(reserve)) if size <= RESERVE => {
                self.reserve.set(None);
                (reserve, RESERVE)
            }
            _ => (0, 0),
        };
        (ptr::with_exposed_provenance_mut(start), size, 0)
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, old_size: usize, new_size: usize) -> bool {
        self.free(start.wrapping_add(new_size), old_size - new_size)
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: dlmalloc has no more use for the range.
        unsafe { raw::syscall(libc::SYS_munmap, [start.addr(), size]) }.is_ok()
    }

    /// What is left of a spent reserve must stay.
    fn can_release_part(&self, _: u32) -> bool {
        self.reserve.get().is_some()
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        GRANULE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_resident(address: *mut u8) -> bool {
        let mut state = 0_u8;
        let arguments = [address.addr() & !(GRANULE - 1), 1, &raw mut state as usize];
        // SAFETY: the kernel writes one byte for the one page. It refuses one that is unmapped.
        unsafe { raw::syscall(libc::SYS_mincore, arguments) }.is_ok() && state & 1 != 0
    }

    #[test]
    fn free_pages_between_live_blocks_are_given_back() {
        let (heap, layout) = (Heap::new(), Layout::new::<[u8; 1024]>());
        // SAFETY: each block is written within its layout, and freed at most once.
        unsafe {
            let blocks: Vec<_> = (0..8192).map(|_| heap.alloc(layout)).collect();
            blocks.iter().for_each(|block| block.write_bytes(7, layout.size()));
            let resident = || blocks.iter().filter(|&&block| is_resident(block)).count();
            assert!(resident() > 8000);

            let (kept, freed): (Vec<_>, Vec<_>) = (0..blocks.len()).partition(|it| it % 1024 == 0);
            freed.into_iter().for_each(|index| heap.dealloc(blocks[index], layout));

            assert!(resident() < 2048, "{} blocks are on resident pages", resident());
            assert!(
                kept.into_iter()
                    .all(|index| blocks[index].cast::<[u8; 1024]>().read() == [7; 1024])
            );
        }
    }
}
