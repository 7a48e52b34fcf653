//! Telling this address space from the one that it was forked from.
//!
//! A process ID cannot do that: IDs are reused, a child in a new PID namespace may have its
//! parent's, and a `vfork` child has another ID but the same memory.

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceRef;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::Result;

/// The current generation, on a page that the kernel zeroes in a forked child.
static CURRENT: OnceRef<'static, AtomicU32> = OnceRef::new();
/// The last generation that this process or an ancestor has taken.
static LAST: AtomicU32 = AtomicU32::new(0);

/// Differs between a process and each of its forked descendants, however they were forked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AddressSpace(u32);

impl AddressSpace {
    pub(crate) fn current() -> Result<Self> {
        let current = CURRENT.get_or_try_init(page_wiped_on_fork)?;
        if current.load(Relaxed) == 0 {
            let _ = current.compare_exchange(0, LAST.fetch_add(1, Relaxed) + 1, Relaxed, Relaxed);
        }
        Ok(Self(current.load(Relaxed)))
    }
}

fn page_wiped_on_fork() -> Result<&'static AtomicU32> {
    let (len, access) = (size_of::<AtomicU32>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel picks an unused address. The page is zeroed, and stays mapped once shared.
    unsafe {
        let page = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
        mm::madvise(page, len, Advice::LinuxWipeOnFork)
            .inspect_err(|_| _ = mm::munmap(page, len))?;
        Ok(&*page.cast())
    }
}
