//! Making, naming, connecting and shutting down sockets. The kernel does each; Shunt takes note.

use std::ffi::c_int;

use libc::{sockaddr, socklen_t};
use shunt_runtime::{Addressee, KernelCall, SocketHandle};
use shunt_sys::probe;

use crate::enter::{finish, from_c, inside, on_socket, on_socket_after, to_c, visible};
use crate::{DESCRIPTORS, PROCESS, next};

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let fd = unsafe { next::socket(domain, kind, protocol) };
    if fd >= 0 {
        inside(|_| PROCESS.socket_created(fd, domain, kind, protocol));
    }
    fd
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let result = unsafe { next::bind(visible(fd), address, len) };
    if result == 0 && DESCRIPTORS.is_tracked(fd) {
        inside(|thread| PROCESS.renamed(thread, fd));
    }
    result
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn listen(fd: c_int, backlog: c_int) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let result = unsafe { next::listen(visible(fd), backlog) };
    if result == 0 {
        on_socket(fd, |mut socket| socket.listening());
    }
    result
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn accept(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    accepted(fd, unsafe { next::accept(visible(fd), address, len) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn accept4(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    accepted(fd, unsafe { next::accept4(visible(fd), address, len, flags) })
}

fn accepted(listener: c_int, fd: c_int) -> c_int {
    if fd >= 0 {
        inside(|thread| PROCESS.accepted(thread, listener, fd));
    }
    fd
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn connect(
    fd: c_int,
    address: *const sockaddr,
    len: socklen_t,
) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = || unsafe { next::connect(visible(fd), address, len) };
    let refused = len as usize > size_of::<libc::sockaddr_storage>();
    if !DESCRIPTORS.is_tracked(fd)
        || refused
        || !probe::can_read(address.cast::<u8>(), len as usize)
    {
        return kernel();
    }
    // SAFETY: the address has just been found readable.
    let to = unsafe { Addressee::new(address, len) }.read();
    let vacate = |mut socket: SocketHandle<'_>| socket.vacate_rings();
    let ticket = on_socket_after(fd, vacate, |mut socket| {
        socket.catch_up();
        socket.enter_connect(to)
    })
    .flatten();
    let result = kernel();
    if let Some(ticket) = ticket {
        finish(ticket, KernelCall::Connected { result: from_c(result as isize), to });
    }
    result
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn shutdown(fd: c_int, how: c_int) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = || unsafe { next::shutdown(visible(fd), how) };
    if !(libc::SHUT_RD..=libc::SHUT_RDWR).contains(&how) {
        return kernel();
    }
    let vacate = |mut socket: SocketHandle<'_>| socket.vacate_rings_to_shut_down();
    on_socket_after(fd, vacate, |mut socket| socket.shut_down(how, || from_c(kernel() as isize)))
        .map_or_else(kernel, |result| to_c(result) as c_int)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn getsockname(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    while_connected(fd, || unsafe { next::getsockname(visible(fd), address, len) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn getpeername(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    while_connected(fd, || unsafe { next::getpeername(visible(fd), address, len) })
}

/// Keeps `kernel` clear of a hand-back, during which the socket is briefly without addresses.
fn while_connected(fd: c_int, kernel: impl Fn() -> c_int) -> c_int {
    on_socket(fd, |mut socket| {
        socket.catch_up();
        from_c(kernel() as isize)
    })
    .map_or_else(kernel, |result| to_c(result) as c_int)
}

crate::hooks::aliases! { __connect = connect, __socket = socket }
