//! Keeping Shunt's own descriptors clear of the numbers that the program claims.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use shunt_sys::{Result, hidden, raw};

use crate::process::Process;

impl Process {
    /// The program has set its `RLIMIT_NOFILE`.
    pub fn descriptor_limit_changed(&self) {
        if self.retired.load(Relaxed) {
            return;
        }
        let old_copies = self.with_own_descriptors_still(hidden::follow_limit);
        if !old_copies.is_empty() {
            // The kernel looks a sleeper's descriptors up again each time that it wakes.
            self.rouse_sleepers();
        }
    }

    /// Makes the program's `dup2` onto `target` by calling `kernel`, unless that would close a
    /// file of the program's, which may take long. `None` then leaves the call to the caller.
    ///
    /// Another thread may be opening one of Shunt's descriptors, which gets the lowest free number
    /// for a moment. If the `dup2` replaced that, Shunt would use and close the program's file.
    pub fn take_free_number(
        &self,
        target: RawFd,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Option<Result<usize>> {
        if self.retired.load(Relaxed) || self.descriptors.is_unused() {
            return None;
        }
        self.with_own_descriptors_still(|| {
            let is_free = rustix::io::fcntl_getfd(raw::program_fd(target)).is_err();
            (is_free || hidden::contains(target))
                .then(|| hidden::vacate(target).and_then(|()| kernel()))
        })
    }

    /// Runs `work` while no other thread opens, uses or closes a descriptor of Shunt's.
    pub(crate) fn with_own_descriptors_still<T>(&self, work: impl FnOnce() -> T) -> T {
        let _gate = self.service.gate.lock();
        let _registry = self.registry.lock();
        let _stacks: Vec<_> = self.stacks().map(|stack| stack.lock()).collect();
        work()
    }
}
