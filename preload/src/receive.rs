//! The `read` and `recv` families.

use std::ffi::{c_int, c_void};

use libc::{iovec, msghdr, off_t, sockaddr, socklen_t};
use shunt_runtime::{Direction, Inbox, Outcome, Reason};

use crate::enter::{inside_briefly, inside_cancellable, on_kernel, one_buffer_call, settle};
use crate::next::gate;
use crate::{DESCRIPTORS, PROCESS, extra, next};

#[inline(never)]
fn attempt(fd: c_int, inbox: &mut Inbox<'_>) -> Option<Outcome> {
    inside_cancellable(fd, |thread| PROCESS.transfer(thread, fd, inbox))
}

#[inline(always)]
pub(crate) fn receive(fd: c_int, inbox: &mut Inbox<'_>, kernel: impl FnOnce() -> isize) -> isize {
    if extra::has_callbacks() {
        return extra::receive_screened(fd, inbox, kernel);
    }
    receive_unscreened(fd, inbox, kernel)
}

#[inline(always)]
pub(crate) fn receive_unscreened(
    fd: c_int,
    inbox: &mut Inbox<'_>,
    kernel: impl FnOnce() -> isize,
) -> isize {
    settle(|| attempt(fd, inbox), kernel, Direction::Receive)
}

#[inline(always)]
fn is_screened() -> bool {
    extra::has_callbacks()
}

#[inline(always)]
fn go_on(
    first: Outcome,
    fd: c_int,
    inbox: &mut Inbox<'_>,
    kernel: impl FnOnce() -> isize,
) -> isize {
    if let Outcome::Restart = first {
        return receive(fd, inbox, kernel);
    }
    let mut first = Some(first);
    settle(|| first.take(), kernel, Direction::Receive)
}

// Reading nothing succeeds at once and consumes nothing, on any socket.
one_buffer_call!(read(fd, buffer: *mut c_void, len: usize) = Inbox::new(buffer, len, 0), unless len == 0);
one_buffer_call!(recv(fd, buffer: *mut c_void, len: usize, flags: c_int) = Inbox::new(buffer, len, flags));
one_buffer_call!(
    recvfrom(fd, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t)
        = Inbox::new(buffer, len, flags).with_source(from, from_len)
);

gate!(
    recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize,
    libc if !DESCRIPTORS.is_tracked(fd) || message.is_null(), else receive_message
);

#[inline(always)]
unsafe fn receive_message(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = move || unsafe { next::recvmsg(fd, message, flags) };
    // SAFETY: the caller vouches for the header and all that it points at.
    receive(fd, &mut unsafe { Inbox::from_message(message, flags) }, kernel)
}

gate!(
    readv(fd: c_int, vectors: *const iovec, count: c_int) -> isize,
    libc if !DESCRIPTORS.is_tracked(fd), else scatter
);

#[inline(always)]
unsafe fn scatter(fd: c_int, vectors: *const iovec, count: c_int) -> isize {
    // SAFETY: the caller vouches for the vectors, and libc gets them untouched.
    unsafe { read_vectors(fd, vectors, count, move || next::readv(fd, vectors, count)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn preadv2(
    fd: c_int,
    vectors: *const iovec,
    count: c_int,
    offset: off_t,
    flags: c_int,
) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = move || unsafe { next::preadv2(fd, vectors, count, offset, flags) };
    if offset != -1 || flags != 0 {
        return on_kernel(fd, Reason::UnusualCall, kernel);
    }
    // SAFETY: the caller vouches for the vectors.
    unsafe { read_vectors(fd, vectors, count, kernel) }
}

#[inline(always)]
unsafe fn read_vectors(
    fd: c_int,
    vectors: *const iovec,
    count: c_int,
    kernel: impl FnOnce() -> isize,
) -> isize {
    if !DESCRIPTORS.is_tracked(fd) {
        return kernel();
    }
    // SAFETY: the caller vouches for the vectors.
    let mut inbox = unsafe { Inbox::from_vectors(vectors, count as usize, 0) };
    if inbox.has_no_room() { kernel() } else { receive(fd, &mut inbox, kernel) }
}

/// Ends the program as glibc's fortified functions do when a buffer is too small.
pub(crate) fn check_room(len: usize, room: usize) {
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

crate::hooks::aliases! { __read = read, __recv = recv, preadv64v2 = preadv2 }
