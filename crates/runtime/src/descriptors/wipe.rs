//! Keeping the table from a child that is forked without libc.
//!
//! No hook runs for such a child. With its parent's table it would serve calls from a copy of the
//! parent's state, reading the same datagrams again and using memory that it did not inherit. So the
//! kernel gives a child an empty table (`MADV_WIPEONFORK`), except during libc's `fork`.

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use shunt_sys::raw;

use super::Descriptors;

/// `MADV_WIPEONFORK` has been set. This lies outside the table, and so reaches every child.
static ADVISED: AtomicBool = AtomicBool::new(false);

/// While this lives, a child inherits the table. Whoever holds it keeps others from forking.
pub(crate) struct KeptOnFork(&'static Descriptors);

impl Descriptors {
    /// Whether this process is such a child, in which Shunt must do nothing.
    #[inline(always)]
    pub fn is_wiped(&self) -> bool {
        ADVISED.load(Acquire) && !self.is_intact.load(Relaxed)
    }

    /// The table is getting an entry. The caller holds a lock that `fork` takes.
    pub(super) fn wipe_on_fork(&self) {
        if !self.is_intact.swap(true, Relaxed) {
            self.advise(libc::MADV_WIPEONFORK);
            ADVISED.store(true, Release);
        }
    }

    /// Lets the child of the coming `fork` have the table.
    pub(crate) fn keep_on_fork(&'static self) -> Option<KeptOnFork> {
        ADVISED.load(Acquire).then(|| {
            self.advise(libc::MADV_KEEPONFORK);
            KeptOnFork(self)
        })
    }

    fn advise(&self, advice: i32) {
        let page = rustix::param::page_size();
        let arguments =
            [ptr::from_ref(self) as usize, size_of::<Self>() / page * page, advice as usize];
        // SAFETY: the pages hold nothing but the table, for which zeros are valid. If the kernel
        // refuses, as where pages are larger than the table's alignment, every child inherits it.
        let _ = unsafe { raw::syscall(libc::SYS_madvise, arguments) };
    }
}

impl Drop for KeptOnFork {
    fn drop(&mut self) {
        self.0.advise(libc::MADV_WIPEONFORK);
    }
}
