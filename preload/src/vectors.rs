//! `readv`, `writev`, and their forms with an offset and flags.

use std::ffi::c_int;

use libc::{iovec, off_t};
use shunt_interpose::data::transmit;
use shunt_runtime::{Reason, RecvRequest, SendRequest};

use crate::enter::{is_plain, on_kernel, on_socket, visible};
use crate::next::gate;
use crate::receive::receive;
use crate::{DESCRIPTORS, next};

gate!(
    readv(fd: c_int, vectors: *const iovec, count: c_int) -> isize,
    libc if is_plain(fd), else scatter
);

#[inline(always)]
unsafe fn scatter(fd: c_int, vectors: *const iovec, count: c_int) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = move || unsafe { next::readv(visible(fd), vectors, count) };
    // SAFETY: the caller vouches for the vectors.
    let request = unsafe { RecvRequest::from_vectors(vectors, count as usize, 0) };
    if request.has_no_room() { kernel() } else { receive(fd, || request, kernel) }
}

gate!(
    writev(fd: c_int, vectors: *const iovec, count: c_int) -> isize,
    libc if is_plain(fd), else gather
);

#[inline(always)]
unsafe fn gather(fd: c_int, vectors: *const iovec, count: c_int) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = move || unsafe { next::writev(visible(fd), vectors, count) };
    // SAFETY: the caller vouches for the vectors.
    let request = unsafe { SendRequest::from_vectors(vectors, count as usize, 0) };
    // Unlike `write`, an empty `writev` never reaches the socket.
    if request.is_empty() { kernel() } else { transmit(fd, || request, kernel) }
}

/// Exports a call that, with no offset and no flags, is the same as `$plain`.
macro_rules! with_offset {
    ($name:ident = $plain:ident) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(
            fd: c_int,
            vectors: *const iovec,
            count: c_int,
            offset: off_t,
            flags: c_int,
        ) -> isize {
            if DESCRIPTORS.is_tracked(fd) && offset == -1 && flags == 0 {
                // SAFETY: the same contract.
                return unsafe { $plain(fd, vectors, count) };
            }
            // SAFETY: libc gets the caller's arguments untouched.
            let kernel = move || unsafe { next::$name(visible(fd), vectors, count, offset, flags) };
            on_socket(fd, |mut socket| socket.blame_call(stringify!($name)));
            on_kernel(fd, Reason::UnusualCall, kernel)
        }
    };
}

with_offset!(preadv2 = scatter);
with_offset!(pwritev2 = gather);

crate::hooks::aliases! { preadv64v2 = preadv2, pwritev64v2 = pwritev2 }
