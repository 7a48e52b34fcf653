//! Shunt's own heap. A signal handler may call a socket function while its thread is inside
//! `malloc`, and the program's allocator may itself call the symbols that Shunt interposes.

use std::alloc::{GlobalAlloc, Layout};

use dlmalloc::Dlmalloc;
use shunt_sys::{Guard, Lock};

pub(crate) struct Heap(Lock<Dlmalloc>);

#[global_allocator]
pub(crate) static HEAP: Heap = Heap(Lock::new(Dlmalloc::new()));

impl Heap {
    /// Keeps every other thread out of the heap, so that `fork` copies it whole.
    pub(crate) fn freeze(&self) -> Guard<'_, Dlmalloc> {
        self.0.lock()
    }
}

// SAFETY: dlmalloc meets the trait's contract, and the lock serialises its callers.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is dlmalloc's.
        unsafe { self.0.lock().malloc(layout.size(), layout.align()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is dlmalloc's.
        unsafe { self.0.lock().calloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is dlmalloc's.
        unsafe { self.0.lock().free(block, layout.size(), layout.align()) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract is dlmalloc's.
        unsafe { self.0.lock().realloc(block, layout.size(), layout.align(), size) }
    }
}
