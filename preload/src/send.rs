//! `write`, the `send` family, `sendfile` and `splice`.

use std::ffi::{c_int, c_uint, c_void};

use libc::{msghdr, off_t, sockaddr, socklen_t};
use shunt_runtime::{Direction, FileRange, MSG_DUMMY, Outcome, Reason, SendRequest};
use shunt_sys::{Unobserved, option, probe, raw};

use crate::enter::{
    inside, inside_briefly, inside_cancellable, inside_for, is_plain, on_kernel, one_buffer_call,
    sanitizers, settle, visible,
};
use crate::next::gate;
use crate::{DESCRIPTORS, PROCESS, next};

#[inline(never)]
fn attempt(fd: c_int, request: &mut SendRequest<'_>) -> Option<Outcome> {
    sanitizers::release();
    inside_cancellable(fd, |thread| PROCESS.transfer(thread, fd, request))
}

#[inline(always)]
pub(crate) fn transmit(
    fd: c_int,
    mut request: SendRequest<'_>,
    kernel: impl FnOnce() -> isize,
) -> isize {
    let dummy_len = request.dummy_len();
    settle(|| attempt(fd, &mut request), || unless_dummy(fd, dummy_len, kernel), Direction::Send)
}

/// The kernel would ignore the flag of a dummy send, and really send. So one on an Internet socket
/// that Shunt does not track ends here.
#[inline(always)]
fn unless_dummy(fd: c_int, dummy_len: Option<usize>, kernel: impl FnOnce() -> isize) -> isize {
    dummy_len.filter(|_| is_internet_socket(fd)).map_or_else(kernel, |len| len as isize)
}

#[cold]
pub(crate) fn is_internet_socket(fd: c_int) -> bool {
    let domain = option::get(raw::program_fd(visible(fd)), libc::SOL_SOCKET, libc::SO_DOMAIN);
    matches!(domain, Ok(libc::AF_INET | libc::AF_INET6))
}

/// Whether a sanitizer has to hear of the call first, which rules the short way out.
#[inline(always)]
fn is_screened() -> bool {
    Unobserved::is_needed()
}

/// Completes a call that the short way has left at `first`.
#[inline(always)]
fn go_on(
    first: Outcome,
    fd: c_int,
    request: &mut SendRequest<'_>,
    kernel: impl FnOnce() -> isize,
) -> isize {
    let (mut first, dummy_len) = (Some(first), request.dummy_len());
    let kernel = || unless_dummy(fd, dummy_len, kernel);
    settle(|| first.take().or_else(|| attempt(fd, request)), kernel, Direction::Send)
}

one_buffer_call!(write(fd, buffer: *const c_void, len: usize) = SendRequest::new(buffer, len, 0));
one_buffer_call!(send(fd, buffer: *const c_void, len: usize, flags: c_int) = SendRequest::new(buffer, len, flags), also if flags & MSG_DUMMY != 0);
one_buffer_call!(
    sendto(fd, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t)
        = SendRequest::new(buffer, len, flags).with_destination(to, to_len), also if flags & MSG_DUMMY != 0
);

gate!(
    sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize,
    libc if is_plain(fd)
        && flags & MSG_DUMMY == 0
        && (!probe::can_read(message, 1) || (*message).msg_controllen == 0),
    else send_message
);

#[inline(always)]
unsafe fn send_message(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = move || unsafe { next::sendmsg(visible(fd), message, flags) };
    if !probe::can_read(message, 1) {
        return kernel();
    }
    // SAFETY: the caller vouches for the header and all that it points at.
    unsafe {
        export_passed_descriptors(fd, &*message);
        if !DESCRIPTORS.is_tracked(fd) && flags & MSG_DUMMY == 0 {
            return kernel();
        }
        transmit(fd, SendRequest::from_message(&*message, flags), kernel)
    }
}

/// Gives up the sockets that `message` passes with `SCM_RIGHTS`: their new holder is out of sight.
#[inline(always)]
pub(crate) unsafe fn export_passed_descriptors(fd: c_int, message: &msghdr) {
    if message.msg_controllen != 0 && !DESCRIPTORS.is_tracked(fd) {
        // SAFETY: the caller vouches for the control messages.
        inside(|_| PROCESS.export_passed(&unsafe { SendRequest::from_message(message, 0) }));
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sendfile(
    fd: c_int,
    file: c_int,
    offset: *mut off_t,
    len: usize,
) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let call = move || unsafe { next::sendfile(visible(fd), visible(file), offset, len) };
    let kernel = move || on_kernel(file, Reason::Splice, call);
    if !DESCRIPTORS.is_tracked(fd) {
        return kernel();
    }
    // SAFETY: the offset is this call's to change.
    if visible(file) != file || !offset.is_null() && !unsafe { probe::can_write(offset, 1) } {
        return on_kernel(fd, Reason::UnusualCall, kernel);
    }
    // SAFETY: the caller vouches for the offset.
    let mut range = FileRange::new(file, unsafe { offset.as_mut() }, len);
    settle(
        || inside_for(fd, |thread| PROCESS.transfer(thread, fd, &mut range)),
        kernel,
        Direction::Send,
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn splice(
    from: c_int,
    from_offset: *mut off_t,
    to: c_int,
    to_offset: *mut off_t,
    len: usize,
    flags: c_uint,
) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel =
        || unsafe { next::splice(visible(from), from_offset, visible(to), to_offset, len, flags) };
    on_kernel(from, Reason::Splice, || on_kernel(to, Reason::Splice, kernel))
}

crate::hooks::aliases! { __write = write, __send = send, sendfile64 = sendfile }
