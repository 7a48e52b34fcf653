//! The forms that `_FORTIFY_SOURCE` compiles calls to, which also pass the buffer's size.

use std::ffi::{c_int, c_void};

use libc::{nfds_t, pollfd, sigset_t, sockaddr, socklen_t, timespec};

use crate::next;
use crate::poll::{poll, ppoll};
use crate::receive::{read, recv, recvfrom};

/// Ends the program as glibc's fortified functions do when a buffer is too small.
fn check_room(len: usize, room: usize) {
    if len > room {
        // SAFETY: it takes no arguments.
        unsafe { next::__chk_fail() }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn __read_chk(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    room: usize,
) -> isize {
    check_room(len, room);
    // SAFETY: the same contract.
    unsafe { read(fd, buffer, len) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn __recv_chk(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    room: usize,
    flags: c_int,
) -> isize {
    check_room(len, room);
    // SAFETY: the same contract.
    unsafe { recv(fd, buffer, len, flags) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn __recvfrom_chk(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    room: usize,
    flags: c_int,
    from: *mut sockaddr,
    from_len: *mut socklen_t,
) -> isize {
    check_room(len, room);
    // SAFETY: the same contract.
    unsafe { recvfrom(fd, buffer, len, flags, from, from_len) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn __poll_chk(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: c_int,
    room: usize,
) -> c_int {
    check_room(count as usize, room / size_of::<pollfd>());
    // SAFETY: the same contract.
    unsafe { poll(entries, count, timeout) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn __ppoll_chk(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
    room: usize,
) -> c_int {
    check_room(count as usize, room / size_of::<pollfd>());
    // SAFETY: the same contract.
    unsafe { ppoll(entries, count, timeout, mask) }
}
