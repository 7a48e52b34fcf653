//! `write`, the `send` family, `sendfile` and `splice`.

use std::ffi::{c_int, c_uint, c_void};

use libc::{msghdr, off_t, sockaddr, socklen_t};
use shunt_interpose::data::data_call;
use shunt_runtime::{FileRange, MSG_DUMMY, Reason, SendRequest};
use shunt_sys::{option, probe, raw};

use crate::enter::{inside, is_plain, on_kernel, visible};
use crate::next::gate;
use crate::{DESCRIPTORS, PROCESS, next};

#[inline(always)]
pub(crate) fn transmit(
    fd: c_int,
    mut request: SendRequest<'_>,
    kernel: impl FnOnce() -> isize,
) -> isize {
    if let Some(len) = request.dummy_len() {
        return send_dummy(fd, request, len, kernel);
    }
    data_call(fd, &mut request, kernel)
}

/// The kernel would ignore the flag of a dummy send, and really send. So one on an Internet socket
/// that Shunt does not track ends here.
#[cold]
#[inline(never)]
fn send_dummy(
    fd: c_int,
    mut request: SendRequest<'_>,
    len: usize,
    kernel: impl FnOnce() -> isize,
) -> isize {
    data_call(fd, &mut request, || if is_internet_socket(fd) { len as isize } else { kernel() })
}

#[cold]
pub(crate) fn is_internet_socket(fd: c_int) -> bool {
    let domain = option::get(raw::program_fd(visible(fd)), libc::SOL_SOCKET, libc::SO_DOMAIN);
    matches!(domain, Ok(libc::AF_INET | libc::AF_INET6))
}

gate!(
    write(fd: c_int, buffer: *const c_void, len: usize) -> isize,
    libc if is_plain(fd), else write_socket
);

#[inline(always)]
unsafe fn write_socket(fd: c_int, buffer: *const c_void, len: usize) -> isize {
    // SAFETY: the caller vouches for the arguments, which libc gets untouched.
    unsafe {
        transmit(fd, SendRequest::new(buffer, len, 0), move || {
            next::write(visible(fd), buffer, len)
        })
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
        transmit(fd, SendRequest::new(buffer, len, flags), kernel)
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
        transmit(fd, SendRequest::new(buffer, len, flags).with_destination(to, to_len), kernel)
    }
}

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
    data_call(fd, &mut FileRange::new(file, unsafe { offset.as_mut() }, len), kernel)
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
