//! `sendmmsg` and `recvmmsg`.

use std::ffi::{c_int, c_uint};

use libc::{mmsghdr, timespec};
use shunt_interpose::batch;
use shunt_runtime::RecvRequest;

use crate::enter::visible;
use crate::receive::receive;
use crate::{extra, next};

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sendmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { batch::send(visible(fd), messages, count, flags) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn recvmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> c_int {
    let fd = visible(fd);
    let is_filtered = extra::has_callbacks() && extra::is_filtered(fd);
    // SAFETY: the same contract, and each header is one of the caller's.
    unsafe {
        batch::receive(
            fd,
            messages,
            count,
            flags,
            timeout,
            is_filtered,
            |header, flags, follows_others| {
                let request = move || {
                    RecvRequest::from_message(header, flags).following_others(follows_others)
                };
                receive(fd, request, move || next::recvmsg(fd, header, flags))
            },
        )
    }
}

crate::hooks::aliases! { __sendmmsg = sendmmsg }
