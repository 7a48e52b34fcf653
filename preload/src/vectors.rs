//! `readv`, `writev`, and their forms with an offset and flags.

use std::ffi::c_int;

use libc::{iovec, msghdr, off_t};
use shunt_interpose::data::transmit_by;
use shunt_runtime::{ANY_COUNT, Reason, RecvRequest, SendRequest, SocketHandle};
use shunt_sys::probe;

use crate::enter::{is_plain, on_kernel, on_socket, visible};
use crate::next::gate;
use crate::receive::receive_by;
use crate::{DESCRIPTORS, next};

/// Whether the first vector shows that the list is not an empty one.
#[inline(always)]
fn starts_with_bytes(vectors: *const iovec, count: c_int) -> bool {
    // SAFETY: any bytes are a vector.
    count > 0 && unsafe { probe::read(vectors) }.is_some_and(|first| first.iov_len != 0)
}

/// A message that has nothing but these vectors.
#[inline(always)]
fn message_of(vectors: *const iovec, count: c_int) -> msghdr {
    // SAFETY: all zeros is a valid header.
    let empty = unsafe { std::mem::zeroed() };
    msghdr { msg_iov: vectors.cast_mut(), msg_iovlen: count as usize, ..empty }
}

gate!(
    readv(fd: c_int, vectors: *const iovec, count: c_int) -> isize,
    libc if is_plain(fd), else scatter
);

#[inline(always)]
unsafe fn scatter(fd: c_int, vectors: *const iovec, count: c_int) -> isize {
    // SAFETY: the same contract.
    unsafe {
        match count {
            1 => scatter_list::<1>(fd, vectors, count),
            2 => scatter_list::<2>(fd, vectors, count),
            _ => scatter_list::<ANY_COUNT>(fd, vectors, count),
        }
    }
}

#[inline(never)]
unsafe fn scatter_list<const COUNT: usize>(
    fd: c_int,
    vectors: *const iovec,
    count: c_int,
) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = move || unsafe { next::readv(visible(fd), vectors, count) };
    // SAFETY: the caller vouches for the vectors.
    let request = move || unsafe { RecvRequest::from_vectors(vectors, count as usize, 0) };
    if !starts_with_bytes(vectors, count) && { request }().has_no_room() {
        shunt_sys::cold_path();
        return { kernel }();
    }
    receive_by(
        fd,
        #[inline(always)]
        // SAFETY: as above.
        move |socket: &mut SocketHandle<'_>| unsafe {
            RecvRequest::fast_path_of::<COUNT>(&mut message_of(vectors, count), 0, socket)
        },
        request,
        kernel,
    )
}

gate!(
    writev(fd: c_int, vectors: *const iovec, count: c_int) -> isize,
    libc if is_plain(fd), else gather
);

#[inline(always)]
unsafe fn gather(fd: c_int, vectors: *const iovec, count: c_int) -> isize {
    // SAFETY: the same contract.
    unsafe {
        match count {
            1 => gather_list::<1>(fd, vectors, count),
            2 => gather_list::<2>(fd, vectors, count),
            _ => gather_list::<ANY_COUNT>(fd, vectors, count),
        }
    }
}

#[inline(never)]
unsafe fn gather_list<const COUNT: usize>(fd: c_int, vectors: *const iovec, count: c_int) -> isize {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = move || unsafe { next::writev(visible(fd), vectors, count) };
    // SAFETY: the caller vouches for the vectors.
    let request = move || unsafe { SendRequest::from_vectors(vectors, count as usize, 0) };
    // Unlike `write`, an empty `writev` never reaches the socket.
    if !starts_with_bytes(vectors, count) && { request }().is_empty() {
        shunt_sys::cold_path();
        return { kernel }();
    }
    transmit_by(
        fd,
        #[inline(always)]
        // SAFETY: as above.
        move |socket: &mut SocketHandle<'_>| unsafe {
            SendRequest::fast_path_of::<COUNT>(&message_of(vectors, count), 0, socket)
        },
        request,
        kernel,
    )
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
