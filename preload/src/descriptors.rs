//! Closing and copying descriptors.

use std::ffi::{c_char, c_int, c_uint};

use libc::FILE;
use shunt_interpose::creation;
use shunt_sys::{Errno, hidden};

use crate::enter::{errno, fail, inside, inside_for, is_hidden, is_plain, set_errno, to_c};
use crate::next::gate;
use crate::{DESCRIPTORS, PROCESS, next, numbers};

#[inline(always)]
fn before_closing(fd: c_int) {
    if DESCRIPTORS.is_tracked(fd) {
        inside(|_| PROCESS.closing(fd));
    }
}

gate!(close(fd: c_int) -> c_int, libc if is_plain(fd), else close_known);

#[inline(always)]
unsafe fn close_known(fd: c_int) -> c_int {
    if is_hidden(fd) {
        return fail(Errno::BADF) as c_int;
    }
    before_closing(fd);
    // SAFETY: libc gets the caller's argument untouched.
    unsafe { next::close(fd) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let closes = first <= last && flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0;
    match closes.then(|| inside(|_| PROCESS.close_range(first, last, flags as c_uint))).flatten() {
        Some(result) => to_c(result.map(|()| 0)) as c_int,
        // SAFETY: libc gets the caller's arguments untouched.
        None => unsafe { next::close_range(first, last, flags) },
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn closefrom(first: c_int) {
    if inside(|_| PROCESS.close_from(first.max(0))).is_none() {
        // SAFETY: libc gets the caller's argument untouched.
        unsafe { next::closefrom(first) }
    }
}

/// glibc closes a stream's descriptor without passing through `close`.
unsafe fn before_closing_stream(stream: *mut FILE) {
    if !stream.is_null() {
        let saved_errno = errno();
        // SAFETY: the caller vouches for the stream.
        let fd = unsafe { libc::fileno(stream) };
        set_errno(saved_errno);
        before_closing(fd);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn fclose(stream: *mut FILE) -> c_int {
    // SAFETY: the caller vouches for the stream, and libc gets it untouched.
    unsafe {
        before_closing_stream(stream);
        next::fclose(stream)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn freopen(
    path: *const c_char,
    mode: *const c_char,
    stream: *mut FILE,
) -> *mut FILE {
    // SAFETY: the caller vouches for the stream, and libc gets the arguments untouched.
    unsafe {
        before_closing_stream(stream);
        let reopened = numbers::reopened(next::freopen(path, mode, stream));
        creation::stream_created(reopened);
        reopened
    }
}

/// Makes a copy of `fd` with `kernel`, and tracks it as `fd` is tracked.
#[inline(never)]
pub(crate) fn duplicate(fd: c_int, kernel: impl FnOnce() -> c_int) -> c_int {
    if is_hidden(fd) {
        return fail(Errno::BADF) as c_int;
    }
    let copy = kernel();
    if copy >= 0 && copy != fd && (DESCRIPTORS.is_tracked(fd) || DESCRIPTORS.is_tracked(copy)) {
        inside_for(fd, |_| PROCESS.duplicated(fd, copy));
    }
    copy
}

fn duplicate_onto(fd: c_int, target: c_int, kernel: impl Fn() -> c_int) -> c_int {
    let concerned =
        DESCRIPTORS.is_tracked(fd) || DESCRIPTORS.is_tracked(target) || hidden::contains(target);
    if concerned
        && fd != target
        && let Some(Err(error)) = inside_for(fd, |_| PROCESS.replacing(fd, target))
    {
        return fail(error) as c_int;
    }
    duplicate(fd, || numbers::copy_onto(target, kernel))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dup(fd: c_int) -> c_int {
    // SAFETY: libc gets the caller's argument untouched.
    let kernel = move || unsafe { next::dup(fd) };
    if !is_plain(fd) {
        return duplicate(fd, kernel);
    }
    let copy = kernel();
    if DESCRIPTORS.is_tracked(copy) { duplicate(fd, move || copy) } else { copy }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dup2(fd: c_int, target: c_int) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    duplicate_onto(fd, target, || unsafe { next::dup2(fd, target) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = || unsafe { next::dup3(fd, target, flags) };
    if flags & !libc::O_CLOEXEC != 0 { kernel() } else { duplicate_onto(fd, target, kernel) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pidfd_getfd(process: c_int, fd: c_int, flags: c_uint) -> c_int {
    let (a, b, c) = (process as usize, fd as usize, flags as usize);
    // SAFETY: the kernel gets the caller's arguments untouched. Before 2.36, glibc has no wrapper.
    let copy = unsafe { next::syscall(libc::SYS_pidfd_getfd, a, b, c, 0, 0, 0) } as c_int;
    if copy >= 0 && (DESCRIPTORS.is_tracked(fd) || DESCRIPTORS.is_tracked(copy)) {
        inside_for(fd, |_| PROCESS.fetched(fd, copy));
    }
    copy
}

crate::hooks::aliases! { __close = close, __dup2 = dup2, freopen64 = freopen }
