//! Owned memory mappings.

use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::address_space::AddressSpace;
use crate::{Errno, Result, raw};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Readable, writable pages. A forked child does not inherit them unless the constructor says so.
///
/// Dropping the value in a child that lacks the pages does nothing, since the child may have mapped
/// something else at that address.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// The only address space that has the pages, or `None` if children inherit them.
    only_in: Option<AddressSpace>,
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
        Self::own(start?, len)?.kept_from_children()
    }

    /// A shared view of a file or a device. `flags` adds to `MAP_SHARED`.
    pub fn shared(fd: impl AsFd, offset: u64, len: usize, flags: MapFlags) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe {
            mm::mmap(ptr::null_mut(), len, READ_WRITE, flags | MapFlags::SHARED, fd, offset)
        };
        Self::own(start?, len)?.kept_from_children()
    }

    /// Zeroed memory that forked children, unlike with the mappings above, do share.
    pub fn shared_with_children(len: usize) -> Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        Self::own(unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?, len)
    }

    /// A shared view of a file's start, which forked children inherit too.
    pub fn file_shared_with_children(fd: impl AsFd, len: usize) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, fd, 0) };
        Self::own(start?, len)
    }

    /// A stack whose lowest page faults, so that an overflow cannot reach other memory. A forked
    /// child gets a copy, because the thread that forks may be running on it.
    pub fn stack(len: usize) -> Result<Self> {
        const MADV_GUARD_INSTALL: usize = 102;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::STACK;
        // SAFETY: the kernel picks an unused address, and nothing uses the first page yet.
        unsafe {
            let stack =
                Self::own(mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags)?, len)?;
            // From Linux 6.13, a guard page need not count against the limit on mappings.
            if raw::syscall(libc::SYS_madvise, [stack.as_ptr().addr(), 1, MADV_GUARD_INSTALL])
                .is_err()
            {
                mm::mprotect(stack.as_ptr().cast(), 1, mm::MprotectFlags::empty())?;
            }
            Ok(stack)
        }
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
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len, only_in: None })
    }

    fn kept_from_children(mut self) -> Result<Self> {
        self.only_in = Some(AddressSpace::current()?);
        // SAFETY: the range is this mapping, and the advice leaves its contents alone.
        unsafe { mm::madvise(self.as_ptr().cast(), self.len, Advice::LinuxDontFork) }.map(|()| self)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.only_in.is_none_or(|owner| AddressSpace::current() == Ok(owner)) {
            // SAFETY: the range is this mapping, and pointers into it may not outlive it.
            let _ = unsafe { mm::munmap(self.as_ptr().cast(), self.len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 256 << 10;

    /// Runs `work` in a forked child, and returns the signal that killed it.
    fn fatal_signal(work: impl FnOnce()) -> Option<i32> {
        // The child holds a copy of every descriptor, which would put off another test's close.
        let _turn = crate::hidden::tests::ONE_AT_A_TIME.lock();
        let mut status = 0;
        // SAFETY: the child makes only system calls, and exits without unwinding.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
                work();
                libc::_exit(0);
            }
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
        }
        libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status))
    }

    fn touch(address: *mut u8) {
        // SAFETY: only a child calls this, on memory that is its own or that faults.
        unsafe { address.write_volatile(1) }
    }

    #[test]
    fn dropping_in_a_child_spares_what_the_child_has_mapped_at_that_address() {
        let mapping = Mapping::anonymous(LEN, MapFlags::empty()).unwrap();
        let start = mapping.as_ptr();
        let signal = fatal_signal(|| {
            let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
            // SAFETY: the flag keeps any existing mapping.
            let _ = unsafe { mm::mmap_anonymous(start.cast(), LEN, READ_WRITE, flags) };
            drop(mapping);
            touch(start);
        });
        assert_eq!(signal, None);
    }

    #[test]
    fn a_child_unmaps_what_it_made_and_what_it_inherited() {
        let inherited = Mapping::shared_with_children(LEN).unwrap();
        let drop_and_touch = |mapping: Mapping| {
            let start = mapping.as_ptr();
            drop(mapping);
            touch(start);
        };
        let own = || drop_and_touch(Mapping::anonymous(LEN, MapFlags::empty()).unwrap());
        assert_eq!(fatal_signal(own), Some(libc::SIGSEGV));
        assert_eq!(fatal_signal(|| drop_and_touch(inherited)), Some(libc::SIGSEGV));
    }

    #[test]
    fn only_the_lowest_page_of_a_stack_faults() {
        let stack = Mapping::stack(LEN).unwrap();
        let bottom = stack.as_ptr().wrapping_add(rustix::param::page_size());
        assert_eq!(fatal_signal(|| touch(bottom)), None);
        assert_eq!(fatal_signal(|| touch(bottom.wrapping_sub(1))), Some(libc::SIGSEGV));
    }
}
