//! The program's `errno`, which Shunt leaves as it found it.

use std::cell::Cell;
use std::ffi::c_int;

/// Runs `work`, which may call into C, and undoes what that does to `errno`.
#[inline(always)]
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's, always valid, and never borrowed by anyone else.
    let errno = unsafe { &*libc::__errno_location().cast::<Cell<c_int>>() };
    let saved = errno.get();
    let result = work();
    errno.set(saved);
    result
}
