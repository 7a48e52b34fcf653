//! The socket calls that the API is built on.

use std::ffi::{c_int, c_void};

use libc::{epoll_event, sockaddr, socklen_t};

// These are Shunt's own symbols, called as a program would call them. Unlike the declarations in the
// `libc` crate, these let a cancellation unwind.
unsafe extern "C-unwind" {
    pub(crate) fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    pub(crate) fn epoll_ctl(
        set: c_int,
        operation: c_int,
        fd: c_int,
        event: *mut epoll_event,
    ) -> c_int;
    pub(crate) fn epoll_wait(
        set: c_int,
        events: *mut epoll_event,
        room: c_int,
        timeout: c_int,
    ) -> c_int;
    pub(crate) fn recvfrom(
        fd: c_int,
        buffer: *mut c_void,
        len: usize,
        flags: c_int,
        from: *mut sockaddr,
        from_len: *mut socklen_t,
    ) -> isize;
}
