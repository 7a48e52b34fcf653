//! The mark by which any process that holds a socket can tell that it is frozen.
//!
//! Repair mode would not do, because a hand-back leaves and enters it again on its way. The mark is
//! the signal that `O_ASYNC` would send, and a socket that sends one is never frozen.

use std::os::fd::{AsFd, BorrowedFd};

use shunt_sys::raw;

use crate::Result;

/// No program chooses this signal for I/O, and by default it does nothing.
const FROZEN: i32 = libc::SIGWINCH;

/// Whether `fd` is a socket that has been frozen, and whose hand-back is not complete.
pub fn is_frozen(fd: impl AsFd) -> bool {
    raw::io_signal(fd) == Ok(FROZEN)
}

pub(crate) fn set(fd: BorrowedFd<'_>) -> Result<()> {
    raw::set_io_signal(fd, FROZEN)
}

pub(crate) fn clear(fd: BorrowedFd<'_>) {
    // Once the mark is set, this needs no memory and cannot fail.
    let _ = raw::set_io_signal(fd, 0);
}
