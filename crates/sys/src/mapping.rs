//! Owned memory mappings.

use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Errno, Result};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Readable, writable pages that a forked child does not inherit.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type hands out only raw pointers into it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Private zeroed memory. `flags` adds to `MAP_PRIVATE`: `POPULATE`, `HUGETLB`, `NORESERVE`.
    pub fn anonymous(len: usize, flags: MapFlags) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags | MapFlags::PRIVATE)
        };
        Self::own(start?, len)?.advised(Advice::LinuxDontFork)
    }

    /// A shared view of a file or a device. `flags` adds to `MAP_SHARED`.
    pub fn shared(fd: impl AsFd, offset: u64, len: usize, flags: MapFlags) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe {
            mm::mmap(ptr::null_mut(), len, READ_WRITE, flags | MapFlags::SHARED, fd, offset)
        };
        Self::own(start?, len)?.advised(Advice::LinuxDontFork)
    }

    /// Zeroed memory that forked children, unlike with the mappings above, do share.
    pub fn shared_with_children(len: usize) -> Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        Self::own(unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?, len)
    }

    /// A shared view of a file's start, which forked children inherit too.
    pub fn file_shared_with_children(fd: impl AsFd, len: usize) -> Result<Self> {
        Self::shared(fd, 0, len, MapFlags::empty())?.advised(Advice::LinuxDoFork)
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The whole range.
    #[inline]
    pub fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }

    /// The length in bytes.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "the kernel refuses an empty mapping")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Asks for transparent huge pages, where the kernel has them.
    pub fn prefer_huge_pages(&self) -> Result<()> {
        // SAFETY: the range is this mapping, and the advice leaves its contents alone.
        unsafe { mm::madvise(self.as_ptr().cast(), self.len, Advice::LinuxHugepage) }
    }

    fn own(start: *mut std::ffi::c_void, len: usize) -> Result<Self> {
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    fn advised(self, advice: Advice) -> Result<Self> {
        // SAFETY: the range is this mapping, and the advice leaves its contents alone.
        unsafe { mm::madvise(self.as_ptr().cast(), self.len, advice) }.map(|()| self)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and pointers into it may not outlive it.
        let _ = unsafe { mm::munmap(self.as_ptr().cast(), self.len) };
    }
}
