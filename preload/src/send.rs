//! `write`, the `send` family, `sendfile` and `splice`.

use std::ffi::{c_int, c_uint, c_void};

use libc::{msghdr, off_t, sockaddr, socklen_t};
use shunt_interpose::data::{data_call, export_passed_descriptors, transmit, transmit_by};
use shunt_runtime::{
    ANY_COUNT, Direction, FileRange, MSG_DUMMY, Reason, SendRequest, SocketHandle, WITH_CONTROLS,
};
use shunt_sys::probe;

use crate::enter::{is_plain, on_kernel, on_socket, splice_on_kernel, visible};
use crate::next::gate;
use crate::{DESCRIPTORS, next};

gate!(
    write(fd: c_int, buffer: *const c_void, len: usize) -> isize,
    libc if is_plain(fd), else write_socket
);

#[inline(always)]
unsafe fn write_socket(fd: c_int, buffer: *const c_void, len: usize) -> isize {
    // SAFETY: the caller vouches for the arguments, which libc gets untouched.
    unsafe {
        transmit(
            fd,
            move || SendRequest::new(buffer, len, 0),
            move || next::write(visible(fd), buffer, len),
        )
    }
}

gate!(
    send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize,
    libc if is_plain(fd) && flags & MSG_DUMMY == 0, else send_bytes
);

#[inline(always)]
unsafe fn send_bytes(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: the caller vouches for the arguments, which libc gets untouched.
    unsafe {
        let kernel = move || next::send(visible(fd), buffer, len, flags);
        transmit(fd, move || SendRequest::new(buffer, len, flags), kernel)
    }
}

gate!(
    sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> isize,
    libc if is_plain(fd) && flags & MSG_DUMMY == 0, else send_to
);

#[inline(always)]
unsafe fn send_to(
    fd: c_int,
    buffer: *const c_void,
    len: usize,
    flags: c_int,
    to: *const sockaddr,
    to_len: socklen_t,
) -> isize {
    // SAFETY: the caller vouches for the arguments, which libc gets untouched.
    unsafe {
        let kernel = move || next::sendto(visible(fd), buffer, len, flags, to, to_len);
        transmit(
            fd,
            move || SendRequest::new(buffer, len, flags).with_destination(to, to_len),
            kernel,
        )
    }
}

gate!(
    sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize,
    libc if is_plain(fd)
        && flags & MSG_DUMMY == 0
        && (!probe::can_read_one(message) || (*message).msg_controllen == 0),
    else send_message
);

#[inline(always)]
unsafe fn send_message(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the same contract, and the header is read only if it can be.
    unsafe {
        if !probe::can_read_one(message) {
            return send_any_message(fd, message, flags);
        } else if (*message).msg_controllen == 0 {
            match (*message).msg_iovlen {
                1 => return send_vectors::<1>(fd, &*message, flags),
                2 => return send_vectors::<2>(fd, &*message, flags),
                _ => {}
            }
        } else if DESCRIPTORS.is_socket(fd) && (*message).msg_iovlen == 1 {
            // Only other descriptors can pass one with `SCM_RIGHTS`.
            return send_vectors::<WITH_CONTROLS>(fd, &*message, flags);
        }
        send_any_message(fd, message, flags)
    }
}

#[inline(never)]
unsafe fn send_any_message(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the caller vouches for the header and all that it points at.
    unsafe {
        if probe::can_read_one(message) {
            export_passed_descriptors(fd, &*message);
            if DESCRIPTORS.is_tracked(fd) || flags & MSG_DUMMY != 0 {
                return send_vectors::<ANY_COUNT>(fd, &*message, flags);
            }
        }
        next::sendmsg(visible(fd), message, flags)
    }
}

/// Sends a message that is as [`SendRequest::fast_path_of`] requires.
#[inline(never)]
unsafe fn send_vectors<const COUNT: usize>(fd: c_int, message: &msghdr, flags: c_int) -> isize {
    // SAFETY: the caller vouches for the message, which libc gets untouched.
    unsafe {
        transmit_by(
            fd,
            #[inline(always)]
            move |socket: &mut SocketHandle<'_>| {
                SendRequest::fast_path_of::<COUNT>(message, flags, socket)
            },
            move || SendRequest::from_message(message, flags),
            move || next::sendmsg(visible(fd), message, flags),
        )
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
    let kernel = move || splice_on_kernel(file, Direction::Receive, call);
    if !DESCRIPTORS.is_tracked(fd) {
        return kernel();
    }
    // SAFETY: the offset is this call's to change.
    if visible(file) != file || !offset.is_null() && !unsafe { probe::can_write(offset, 1) } {
        on_socket(fd, |mut socket| socket.blame_call("an invalid argument"));
        return on_kernel(fd, Reason::UnusualCall, kernel);
    }
    // SAFETY: the caller vouches for the offset.
    data_call(fd, || FileRange::new(file, unsafe { offset.as_mut() }, len), kernel)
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
    splice_on_kernel(from, Direction::Receive, || splice_on_kernel(to, Direction::Send, kernel))
}

crate::hooks::aliases! { __write = write, __send = send, sendfile64 = sendfile }
