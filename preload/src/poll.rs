//! `poll` and `ppoll`.

use std::ffi::c_int;
use std::mem::offset_of;
use std::slice;

use libc::{nfds_t, pollfd, sigset_t, timespec};
use shunt_runtime::Poll;
use shunt_sys::{Errno, probe};

use crate::enter::fail;
use crate::next::gate;
use crate::wait::{Limits, read_limits, wait, without_waiting};
use crate::{DESCRIPTORS, extra, next};

/// More entries than any process may have descriptors: the kernel refuses such a call.
const MOST_ENTRIES: nfds_t = 1 << 30;

/// Whether the `revents` of at least one entry can be written, and so all from the first of them on
/// can be read.
///
/// # Safety
/// The entries are this call's.
#[inline(always)]
unsafe fn can_write_results(entries: *mut pollfd, count: nfds_t) -> bool {
    let results = entries.cast::<u8>().wrapping_add(offset_of!(pollfd, revents));
    // SAFETY: each byte that is tested lies in a `revents`, which is this call's to change.
    unsafe {
        probe::can_write(
            results,
            count as usize * size_of::<pollfd>() - offset_of!(pollfd, revents),
        )
    }
}

#[inline(always)]
unsafe fn poll_entries(
    entries: *mut pollfd,
    count: nfds_t,
    limits: impl Limits,
    kernel: impl Fn() -> c_int + Copy,
) -> c_int {
    // SAFETY: the caller vouches for the array.
    unsafe {
        if (1..=MOST_ENTRIES).contains(&count)
            && !extra::has_callbacks()
            && probe::read(entries.cast::<c_int>()).is_some_and(|fd| DESCRIPTORS.is_tracked(fd))
            && can_write_results(entries, count)
            && let list = slice::from_raw_parts_mut(entries, count as usize)
            && let Some(ready) = without_waiting(
                #[inline(always)]
                move |waiter| Poll::fast_path(waiter, list, limits.may_wait()),
            )
        {
            return ready;
        }
        // Only the copy of `kernel` needs an address.
        poll_in_general(entries, count, limits, &{ kernel })
    }
}

#[cold]
#[inline(never)]
unsafe fn poll_in_general(
    entries: *mut pollfd,
    count: nfds_t,
    limits: impl Limits,
    kernel: &dyn Fn() -> c_int,
) -> c_int {
    if count == 0 {
        crate::thread::current().note_nap();
    }
    if !(1..=MOST_ENTRIES).contains(&count)
        || DESCRIPTORS.is_unused()
        || !probe::can_read(entries, count as usize)
    {
        return kernel();
    }
    // SAFETY: the caller vouches for the array.
    let entries = unsafe { slice::from_raw_parts_mut(entries, count as usize) };
    if !entries.iter().any(|entry| DESCRIPTORS.is_tracked(entry.fd)) {
        return kernel();
    }
    // SAFETY: the caller vouches for the array.
    if !unsafe { can_write_results(entries.as_mut_ptr(), count) } {
        return fail(Errno::FAULT) as c_int;
    }
    let limits = limits.get();
    if extra::has_callbacks() {
        // SAFETY: the same contract.
        return unsafe { extra::poll_filtered(entries.as_mut_ptr(), count, limits) };
    }
    shunt_interpose::allowed::poll(entries, kernel)
        .unwrap_or_else(|| wait(|waiter| Poll::run(waiter, entries, limits), kernel))
}

gate!(
    poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int,
    libc if DESCRIPTORS.is_unused()
        || (count == 1 && probe::read(entries.cast::<c_int>()).is_none_or(|fd| !DESCRIPTORS.is_tracked(fd))),
    else poll_for_millis
);

#[inline(always)]
unsafe fn poll_for_millis(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    // SAFETY: the caller vouches for the array, and libc gets the arguments untouched.
    unsafe { poll_entries(entries, count, timeout, move || next::poll(entries, count, timeout)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ppoll(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the caller vouches for each pointer, and libc gets the arguments untouched.
    unsafe {
        let kernel = || next::ppoll(entries, count, timeout, mask);
        match read_limits(timeout, mask) {
            Ok(limits) => poll_entries(entries, count, limits, kernel),
            Err(error) => fail(error) as c_int,
        }
    }
}

crate::hooks::aliases! { __poll = poll }
