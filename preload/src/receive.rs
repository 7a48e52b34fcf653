//! `read` and the `recv` family.

use std::ffi::{c_int, c_void};

use libc::{msghdr, sockaddr, socklen_t};
use shunt_interpose::data::{Attempt, data_call_by, fast_path_of};
use shunt_runtime::{ANY_COUNT, RecvRequest, SocketHandle, WITH_CONTROLS};
use shunt_sys::probe;

use crate::enter::{is_plain, visible};
use crate::next::gate;
use crate::{extra, next};

#[inline(always)]
pub(crate) fn receive<'a>(
    fd: c_int,
    request: impl Fn() -> RecvRequest<'a> + Copy,
    kernel: impl Fn() -> isize + Copy,
) -> isize {
    receive_by(fd, fast_path_of(request), request, kernel)
}

#[inline(always)]
pub(crate) fn receive_by<'a>(
    fd: c_int,
    fast_path: impl Attempt,
    request: impl Fn() -> RecvRequest<'a> + Copy,
    kernel: impl Fn() -> isize + Copy,
) -> isize {
    if extra::has_callbacks() {
        shunt_sys::cold_path();
        return extra::receive_filtered(fd, &mut request(), &{ kernel });
    }
    data_call_by(fd, fast_path, request, kernel)
}

gate!(
    read(fd: c_int, buffer: *mut c_void, len: usize) -> isize,
    libc if is_plain(fd), else read_socket
);

#[inline(always)]
unsafe fn read_socket(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = move || unsafe { next::read(visible(fd), buffer, len) };
    // Reading nothing succeeds at once and consumes nothing, on any socket.
    if len == 0 {
        shunt_sys::cold_path();
        return { kernel }();
    }
    // SAFETY: the caller vouches for the buffer.
    receive(fd, move || unsafe { RecvRequest::new(buffer, len, 0) }, kernel)
}

gate!(
    recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize,
    libc if is_plain(fd), else receive_bytes
);

#[inline(always)]
unsafe fn receive_bytes(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: the caller vouches for the arguments, which libc gets untouched.
    unsafe {
        let kernel = move || next::recv(visible(fd), buffer, len, flags);
        receive(fd, move || RecvRequest::new(buffer, len, flags), kernel)
    }
}

gate!(
    recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> isize,
    libc if is_plain(fd), else receive_from
);

#[inline(always)]
unsafe fn receive_from(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    flags: c_int,
    from: *mut sockaddr,
    from_len: *mut socklen_t,
) -> isize {
    // SAFETY: the caller vouches for the arguments, which libc gets untouched.
    unsafe {
        let kernel = move || next::recvfrom(visible(fd), buffer, len, flags, from, from_len);
        receive(
            fd,
            move || RecvRequest::new(buffer, len, flags).with_source(from, from_len),
            kernel,
        )
    }
}

gate!(
    recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize,
    libc if is_plain(fd), else receive_message
);

#[inline(always)]
unsafe fn receive_message(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: the same contract, and the header is read only if it can be.
    unsafe {
        if !probe::can_read_one(message) {
            return receive_unreadable(fd, message, flags);
        }
        match (*message).msg_iovlen {
            1 if (*message).msg_controllen != 0 => {
                receive_vectors::<WITH_CONTROLS>(fd, message, flags)
            }
            1 => receive_vectors::<1>(fd, message, flags),
            2 => receive_vectors::<2>(fd, message, flags),
            _ => receive_vectors::<ANY_COUNT>(fd, message, flags),
        }
    }
}

#[cold]
#[inline(never)]
unsafe fn receive_unreadable(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    unsafe { next::recvmsg(visible(fd), message, flags) }
}

/// Receives into a message that is as [`RecvRequest::fast_path_of`] requires.
#[inline(never)]
unsafe fn receive_vectors<const COUNT: usize>(
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
) -> isize {
    // SAFETY: the caller vouches for the message, which libc gets untouched.
    unsafe {
        receive_by(
            fd,
            #[inline(always)]
            move |socket: &mut SocketHandle<'_>| {
                RecvRequest::fast_path_of::<COUNT>(message, flags, socket)
            },
            move || RecvRequest::from_message(message, flags),
            move || next::recvmsg(visible(fd), message, flags),
        )
    }
}

crate::hooks::aliases! { __read = read, __recv = recv }
