//! `read` and the `recv` family.

use std::ffi::{c_int, c_void};

use libc::{msghdr, sockaddr, socklen_t};
use shunt_runtime::{Direction, Outcome, RecvRequest};
use shunt_sys::{Unobserved, probe};

use crate::enter::{
    inside_briefly, inside_cancellable, is_plain, one_buffer_call, sanitizers, settle, visible,
};
use crate::next::gate;
use crate::{DESCRIPTORS, PROCESS, extra, next};

#[inline(never)]
fn attempt(fd: c_int, request: &mut RecvRequest<'_>) -> Option<Outcome> {
    let outcome = inside_cancellable(fd, |thread| PROCESS.transfer(thread, fd, request));
    sanitizers::acquire();
    outcome
}

#[inline(always)]
pub(crate) fn receive(
    fd: c_int,
    request: &mut RecvRequest<'_>,
    kernel: impl FnOnce() -> isize,
) -> isize {
    if extra::has_callbacks() {
        return extra::receive_screened(fd, request, kernel);
    }
    receive_unscreened(fd, request, kernel)
}

#[inline(always)]
pub(crate) fn receive_unscreened(
    fd: c_int,
    request: &mut RecvRequest<'_>,
    kernel: impl FnOnce() -> isize,
) -> isize {
    settle(|| attempt(fd, request), kernel, Direction::Receive)
}

/// Whether a receive callback or a sanitizer has to hear of the call, which rules the short way out.
#[inline(always)]
fn is_screened() -> bool {
    extra::has_callbacks() | Unobserved::is_needed()
}

/// Completes a call that the short way has left at `first`.
#[inline(always)]
fn go_on(
    first: Outcome,
    fd: c_int,
    request: &mut RecvRequest<'_>,
    kernel: impl FnOnce() -> isize,
) -> isize {
    if let Outcome::Restart = first {
        return receive(fd, request, kernel);
    }
    let mut first = Some(first);
    settle(|| first.take(), kernel, Direction::Receive)
}

// Reading nothing succeeds at once and consumes nothing, on any socket.
one_buffer_call!(read(fd, buffer: *mut c_void, len: usize) = RecvRequest::new(buffer, len, 0), unless len == 0);
one_buffer_call!(recv(fd, buffer: *mut c_void, len: usize, flags: c_int) = RecvRequest::new(buffer, len, flags));
one_buffer_call!(
    recvfrom(fd, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t)
        = RecvRequest::new(buffer, len, flags).with_source(from, from_len)
);

gate!(
    recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize,
    libc if is_plain(fd), else receive_message
);

#[inline(always)]
unsafe fn receive_message(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = move || unsafe { next::recvmsg(visible(fd), message, flags) };
    if !probe::can_read(message, 1) {
        return kernel();
    }
    // SAFETY: the caller vouches for the header and all that it points at.
    receive(fd, &mut unsafe { RecvRequest::from_message(message, flags) }, kernel)
}

crate::hooks::aliases! { __read = read, __recv = recv }
