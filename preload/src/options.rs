//! Socket options, `fcntl` and `ioctl`.

use std::ffi::{c_int, c_ulong, c_void};

use libc::socklen_t;
use shunt_runtime::{Reason, SocketHandle};
use shunt_sys::{Errno, probe, raw};

use crate::descriptors::duplicate;
use crate::enter::{
    change_rules, fail, from_c, inside_for, is_hidden, is_plain, on_socket, on_socket_after, to_c,
    visible,
};
use crate::next::gate;
use crate::{DESCRIPTORS, extra, next};

gate!(
    setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int,
    libc if is_plain(fd), else set_option
);

#[inline(always)]
unsafe fn set_option(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = || unsafe { next::setsockopt(visible(fd), level, name, value, len) };
    // SAFETY: the caller vouches for the value.
    if let Some(result) = unsafe { extra::take_option(fd, (level, name), value, len) } {
        return result;
    }
    // The kernel reads only as much as the option needs.
    let value = || match probe::readable_count(value.cast::<u8>(), (len as c_int).max(0) as usize) {
        0 => &[][..],
        // SAFETY: that many bytes have just been found readable.
        len => unsafe { std::slice::from_raw_parts(value.cast(), len) },
    };
    let vacate = |mut socket: SocketHandle<'_>| socket.vacate_rings_for(level, name, value());
    let Some((result, is_udp)) = on_socket_after(fd, vacate, |mut socket| {
        (socket.set_option(level, name, value(), || from_c(kernel() as isize)), socket.is_udp())
    }) else {
        return kernel();
    };
    if is_udp {
        change_rules(fd, |mut socket| socket.additions_for(level, name));
    }
    to_c(result) as c_int
}

gate!(
    getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int,
    libc if fd >= 0 && is_plain(fd), else get_option
);

#[inline(always)]
unsafe fn get_option(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut socklen_t,
) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = || unsafe { next::getsockopt(visible(fd), level, name, value, len) };
    // SAFETY: the caller vouches for the value and its length.
    if unsafe { extra::give_api(fd, (level, name), value, len) } {
        return 0;
    }
    on_socket(fd, |mut socket| {
        socket.get_option(level, name, || {
            from_c(kernel() as isize)?;
            // SAFETY: the kernel has just accepted both pointers and written `len` bytes of value.
            Ok(unsafe {
                match len.as_ref() {
                    Some(&len) if !value.is_null() => {
                        std::slice::from_raw_parts_mut(value.cast(), len as usize)
                    }
                    _ => &mut [],
                }
            })
        })
    })
    .map_or_else(kernel, |result| to_c(result.map(|()| 0)) as c_int)
}

gate!(
    fcntl(fd: c_int, command: c_int, argument: usize) -> c_int,
    libc if is_plain(fd) && !matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC), else control
);

/// Variadic in C. On both supported ABIs a third word arrives where a named argument would.
#[inline(always)]
unsafe fn control(fd: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = || unsafe { next::fcntl(fd, command, argument) };
    if is_hidden(fd) {
        return fail(Errno::BADF) as c_int;
    }
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, kernel),
        libc::F_SETFL => set_status(fd, argument as c_int & libc::O_ASYNC != 0, kernel),
        // An adopted connection's signal is Shunt's mark of a frozen socket.
        raw::F_SETSIG => set_status(fd, true, kernel),
        raw::F_GETSIG if on_socket(fd, |socket| socket.is_adopted()) == Some(true) => 0,
        // An epoll set's is the mark of one that Shunt knows.
        raw::F_GETSIG if DESCRIPTORS.set(fd).is_some() => 0,
        libc::F_SETFD => set_inheritance(fd, argument as c_int & libc::FD_CLOEXEC == 0, kernel),
        _ => kernel(),
    }
}

gate!(
    ioctl(fd: c_int, request: c_ulong, argument: usize) -> c_int,
    libc if is_plain(fd), else control_socket
);

/// Variadic in C, like `fcntl`.
#[inline(always)]
unsafe fn control_socket(fd: c_int, request: c_ulong, argument: usize) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = || unsafe { next::ioctl(visible(fd), request, argument) };
    // The kernel ignores the upper half, which callers often fill by sign extension.
    let request = c_ulong::from(request as u32);
    let value = argument as *mut c_int;
    match request {
        libc::FIONBIO => set_status(fd, false, kernel),
        libc::FIOASYNC => {
            // SAFETY: any bytes are an `int`.
            set_status(fd, unsafe { probe::read(value) }.is_some_and(|on| on != 0), kernel)
        }
        libc::FIONCLEX => set_inheritance(fd, true, kernel),
        // SAFETY: each request that has an answer gives up room for it.
        _ => unsafe {
            let answer = on_socket(fd, |mut socket| match socket.last_stamp(request) {
                Some(time) => give(value.cast(), time),
                None => give(value, socket.query(request)?),
            });
            answer.flatten().unwrap_or_else(kernel)
        },
    }
}

/// Stores an `ioctl`'s answer, and returns its result. An invalid pointer is the kernel's to refuse.
unsafe fn give<T>(place: *mut T, answer: T) -> Option<c_int> {
    // SAFETY: the caller may change the place, which is tested first.
    unsafe { probe::can_write(place, 1).then(|| place.write_unaligned(answer)).map(|()| 0) }
}

fn set_status(fd: c_int, signal_driven: bool, kernel: impl Fn() -> c_int) -> c_int {
    on_socket(fd, |mut socket| {
        if signal_driven {
            socket.disable(Reason::SignalDriven);
        }
        let result = from_c(kernel() as isize);
        socket.status_changed();
        result
    })
    .map_or_else(kernel, |result| to_c(result) as c_int)
}

fn set_inheritance(fd: c_int, inheritable: bool, kernel: impl FnOnce() -> c_int) -> c_int {
    if inheritable && DESCRIPTORS.is_tracked(fd) {
        // Only a `vfork` child has anything to do: it is about to pass the socket on.
        inside_for(fd, |_| ());
    }
    kernel()
}

crate::hooks::aliases! { fcntl64 = fcntl, __fcntl = fcntl }
