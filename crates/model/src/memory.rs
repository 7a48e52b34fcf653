//! Memory that the card shares with its driver.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// A window on shared memory. Offsets wrap at its length, as a ring's do, so none is out of range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    start: NonNull<u8>,
    mask: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Window {}

impl Window {
    /// # Safety
    /// `len` is a power of two, at least 8. So many bytes at `start`, which is aligned to 8, stay
    /// readable and writable while the window is used, and no mutable reference covers them.
    pub(crate) unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self { start, mask: len - 1 }
    }

    pub(crate) fn len(self) -> usize {
        self.mask + 1
    }

    /// The bytes at `offset`, in place unless they wrap, and then copied to `spare`.
    #[inline]
    pub(crate) fn view(self, offset: usize, spare: &mut [u8]) -> &[u8] {
        let offset = offset & self.mask;
        if offset + spare.len() > self.len() {
            self.read(offset, spare);
            return spare;
        }
        // SAFETY: the range lies within the window, and a driver leaves a posted WQE alone.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(offset), spare.len()) }
    }

    /// An aligned block, which no one else is writing. `N` is a power of two.
    #[inline]
    pub(crate) fn load<const N: usize>(self, offset: usize) -> [u8; N] {
        if N > self.len() {
            return [0; N];
        }
        // SAFETY: the block is in range.
        unsafe { self.start.add(offset & self.mask & !(N - 1)).cast().read() }
    }

    /// Stores an aligned block, which no one else is reading. `N` is a power of two.
    #[inline]
    pub(crate) fn store<const N: usize>(self, offset: usize, bytes: [u8; N]) {
        if N <= self.len() {
            // SAFETY: the block is in range.
            unsafe { self.start.add(offset & self.mask & !(N - 1)).cast().write(bytes) }
        }
    }

    #[cold]
    fn read(self, offset: usize, into: &mut [u8]) {
        let offset = offset & self.mask;
        let first = into.len().min(self.len() - offset);
        let second = (into.len() - first).min(self.len());
        // SAFETY: both pieces lie within the window and within `into`.
        unsafe {
            ptr::copy_nonoverlapping(self.start.as_ptr().add(offset), into.as_mut_ptr(), first);
            if second != 0 {
                ptr::copy_nonoverlapping(self.start.as_ptr(), into.as_mut_ptr().add(first), second);
            }
        }
    }

    /// Writes one aligned block of 64-bit big-endian words, the last of them last.
    #[inline]
    pub(crate) fn publish<const N: usize>(self, offset: usize, words: [u64; N]) {
        let (block, offset) = (N * 8, offset & self.mask & !(N * 8 - 1));
        if block <= self.len() {
            for (index, word) in words.into_iter().enumerate() {
                // SAFETY: the block is in range and aligned.
                let target = unsafe {
                    AtomicU64::from_ptr(self.start.as_ptr().add(offset + index * 8).cast())
                };
                target.store(word.to_be(), Release);
            }
        }
    }

    /// A big-endian word.
    #[inline]
    pub(crate) fn load32(self, offset: usize) -> u32 {
        u32::from_be(self.word(offset).load(Acquire))
    }

    #[inline]
    pub(crate) fn swap32(self, offset: usize, value: u32) -> u32 {
        u32::from_be(self.word(offset).swap(value.to_be(), AcqRel))
    }

    /// Eight bytes as one big-endian number.
    #[inline]
    pub(crate) fn load64(self, offset: usize) -> u64 {
        u64::from_be(self.double_word(offset).load(Acquire))
    }

    #[inline]
    pub(crate) fn store64(self, offset: usize, value: u64) {
        self.double_word(offset).store(value.to_be(), Release);
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the offset is in range and aligned.
        unsafe { AtomicU32::from_ptr(self.start.as_ptr().add(offset & self.mask & !3).cast()) }
    }

    #[inline]
    fn double_word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is in range and aligned.
        unsafe { AtomicU64::from_ptr(self.start.as_ptr().add(offset & self.mask & !7).cast()) }
    }
}
