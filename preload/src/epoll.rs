//! Making, changing and waiting on epoll sets.

use std::ffi::c_int;
use std::slice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{epoll_event, sigset_t, timespec};
use shunt_runtime::SetWait;
use shunt_sys::probe;

use crate::enter::{from_c, inside, inside_for, sanitizers, to_c};
use crate::next::gate;
use crate::wait::{Limits, limits, millis, read_limits, wait, without_waiting};
use crate::{DESCRIPTORS, PROCESS, extra, next};

/// The kernel refuses a call with more room (`EP_MAX_EVENTS`).
const MOST_EVENTS: c_int = c_int::MAX / size_of::<epoll_event>() as c_int;

fn set_created(fd: c_int) -> c_int {
    if fd >= 0 {
        inside(|_| PROCESS.set_created(fd));
    }
    fd
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn epoll_create(size: c_int) -> c_int {
    // SAFETY: libc gets the caller's argument untouched.
    set_created(unsafe { next::epoll_create(size) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn epoll_create1(flags: c_int) -> c_int {
    // SAFETY: libc gets the caller's argument untouched.
    set_created(unsafe { next::epoll_create1(flags) })
}

gate!(
    epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int,
    libc if !DESCRIPTORS.is_tracked(fd) && !sanitizers::is_annotating(), else change_set
);

#[inline(always)]
unsafe fn change_set(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = || unsafe { next::epoll_ctl(set, operation, fd, event) };
    sanitizers::release();
    // SAFETY: any bytes are an event. A removal ignores it.
    let event = (operation != libc::EPOLL_CTL_DEL).then(|| unsafe { probe::read(event) }).flatten();
    inside_for(fd, |thread| {
        PROCESS.change_set(thread, set, operation, fd, event, || from_c(kernel() as isize))
    })
    .map_or_else(kernel, |result| to_c(result) as c_int)
}

unsafe extern "C" {
    /// glibc keeps this true until the process starts a second thread.
    safe static __libc_single_threaded: AtomicBool;
}

/// Whether the kernel can serve a wait on `set` with one system call, where Shunt would make three:
/// no member is adopted, and there is no other thread that could adopt one meanwhile.
#[inline(always)]
fn is_left_to_kernel(set: c_int) -> bool {
    __libc_single_threaded.load(Relaxed)
        && DESCRIPTORS.set_is_all_on_kernel(set)
        && !extra::has_callbacks()
}

#[inline(always)]
unsafe fn wait_on_set(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    limits: impl Limits,
    kernel: impl Fn() -> c_int + Copy,
) -> c_int {
    if !extra::has_callbacks()
        && is_array(events, room)
        && let Some(count) = without_waiting(
            #[inline(always)]
            move |_| {
                // SAFETY: the caller vouches for the array, which may be uninitialised.
                let events = unsafe { slice::from_raw_parts_mut(events.cast(), room as usize) };
                SetWait::fast_path(&PROCESS, set, events, limits.may_wait())
            },
        )
    {
        return count;
    }
    // SAFETY: the same contract. Only the copy of `kernel` needs an address.
    unsafe { wait_in_general(set, events, room, limits, &{ kernel }) }
}

#[inline(always)]
fn is_array(events: *mut epoll_event, room: c_int) -> bool {
    !events.is_null() && (1..=MOST_EVENTS).contains(&room)
}

#[cold]
#[inline(never)]
unsafe fn wait_in_general(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    limits: impl Limits,
    kernel: &dyn Fn() -> c_int,
) -> c_int {
    if !DESCRIPTORS.is_tracked(set) || !is_array(events, room) {
        return kernel();
    }
    let limits = limits.get();
    if extra::has_callbacks() {
        // SAFETY: the same contract.
        return unsafe { extra::wait_on_set_filtered(set, events, room, limits) };
    }
    // SAFETY: the caller vouches for the array, which may be uninitialised.
    let events = unsafe { slice::from_raw_parts_mut(events.cast(), room as usize) };
    let result = wait(|waiter| SetWait::run(waiter, set, events, limits), kernel);
    sanitizers::acquire();
    result
}

gate!(
    epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int,
    libc if is_left_to_kernel(set), else wait_for_millis
);

#[inline(always)]
unsafe fn wait_for_millis(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: c_int,
) -> c_int {
    // SAFETY: the caller vouches for the array, and libc gets the arguments untouched.
    unsafe {
        wait_on_set(set, events, room, timeout, move || {
            next::epoll_wait(set, events, room, timeout)
        })
    }
}

gate!(
    epoll_pwait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int,
    libc if is_left_to_kernel(set), else wait_with_mask
);

#[inline(always)]
unsafe fn wait_with_mask(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: c_int,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the caller vouches for each pointer, and libc gets the arguments untouched.
    unsafe {
        let kernel = || next::epoll_pwait(set, events, room, timeout, mask);
        let Ok(limits) = limits(millis(timeout), mask) else { return kernel() };
        wait_on_set(set, events, room, limits, kernel)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn epoll_pwait2(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the caller vouches for each pointer, and libc gets the arguments untouched.
    unsafe {
        let kernel = || next::epoll_pwait2(set, events, room, timeout, mask);
        let Ok(limits) = read_limits(timeout, mask) else { return kernel() };
        wait_on_set(set, events, room, limits, kernel)
    }
}
