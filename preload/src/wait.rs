//! `select`, `poll` and `epoll`.

use std::ffi::c_int;
use std::slice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use shunt_runtime::{FdSets, Patience, Thread, Waited};
use shunt_sys::{Clock, Errno, Result};

use crate::enter::{from_c, inside, inside_cancellable, inside_for, to_c};
use crate::next::gate;
use crate::receive::check_room;
use crate::{DESCRIPTORS, PROCESS, extra, next};

/// More entries than any process may have descriptors: the kernel refuses such a call.
const MOST_ENTRIES: nfds_t = 1 << 30;
const MOST_EVENTS: c_int = c_int::MAX / size_of::<epoll_event>() as c_int;

/// A timeout as a duration; an error if the kernel would refuse it.
pub(crate) fn duration(timeout: Option<&timespec>) -> Result<Option<Duration>> {
    let Some(timeout) = timeout else { return Ok(None) };
    match (u64::try_from(timeout.tv_sec), u32::try_from(timeout.tv_nsec)) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => Ok(Some(Duration::new(seconds, nanos))),
        _ => Err(Errno::INVAL),
    }
}

pub(crate) fn to_timespec(duration: Duration) -> timespec {
    timespec { tv_sec: duration.as_secs() as i64, tv_nsec: duration.subsec_nanos().into() }
}

fn millis(timeout: c_int) -> Option<Duration> {
    u64::try_from(timeout).ok().map(Duration::from_millis)
}

/// The kernel reads only the first word of a signal set.
unsafe fn patience(timeout: Option<Duration>, mask: *const sigset_t) -> Patience {
    // SAFETY: the caller vouches for the set.
    Patience { timeout, signal_mask: unsafe { mask.cast::<u64>().as_ref() }.copied() }
}

#[inline(always)]
pub(crate) fn wait(
    mut attempt: impl FnMut(&Thread) -> Waited,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    loop {
        match inside_cancellable(-1, &mut attempt) {
            Some(Waited::Done(result)) => return to_c(result) as c_int,
            Some(Waited::Restart) => {}
            Some(Waited::Kernel(set)) => {
                let result = kernel();
                set.leave_kernel();
                return result;
            }
            Some(Waited::Untracked) | None => return kernel(),
        }
    }
}

unsafe fn poll_entries(
    entries: *mut pollfd,
    count: nfds_t,
    patience: Patience,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    if entries.is_null() || count > MOST_ENTRIES || DESCRIPTORS.is_unused() {
        return kernel();
    }
    // SAFETY: the caller vouches for the array.
    let entries = unsafe { slice::from_raw_parts_mut(entries, count as usize) };
    if !entries.iter().any(|entry| DESCRIPTORS.is_tracked(entry.fd)) {
        return kernel();
    }
    if extra::has_callbacks() {
        // SAFETY: the same contract.
        return unsafe { extra::poll_screened(entries.as_mut_ptr(), count, patience) };
    }
    wait(|thread| PROCESS.poll(thread, entries, patience), kernel)
}

gate!(
    poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int,
    libc if DESCRIPTORS.is_unused()
        || (count == 1 && entries.as_ref().is_some_and(|it| !DESCRIPTORS.is_tracked(it.fd))),
    else poll_for_millis
);

#[inline(always)]
unsafe fn poll_for_millis(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    let patience = Patience { timeout: millis(timeout), signal_mask: None };
    // SAFETY: the caller vouches for the array, and libc gets the arguments untouched.
    unsafe { poll_entries(entries, count, patience, || next::poll(entries, count, timeout)) }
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
        let Ok(timeout) = duration(timeout.as_ref()) else { return kernel() };
        poll_entries(entries, count, patience(timeout, mask), kernel)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn __poll_chk(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: c_int,
    room: usize,
) -> c_int {
    check_room(count as usize, room / size_of::<pollfd>());
    // SAFETY: the same contract.
    unsafe { poll(entries, count, timeout) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn __ppoll_chk(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
    room: usize,
) -> c_int {
    check_room(count as usize, room / size_of::<pollfd>());
    // SAFETY: the same contract.
    unsafe { ppoll(entries, count, timeout, mask) }
}

unsafe fn select_sets(
    count: c_int,
    sets: [*mut fd_set; 3],
    patience: Patience,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    if count < 0 || DESCRIPTORS.is_unused() {
        return kernel();
    }
    if extra::has_callbacks() && count as usize <= libc::FD_SETSIZE {
        // SAFETY: the same contract.
        return unsafe { extra::select_screened(count, sets, patience) };
    }
    // SAFETY: the caller vouches for the sets.
    wait(
        |thread| PROCESS.select(thread, unsafe { FdSets::new(count as usize, sets) }, patience),
        kernel,
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn select(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    // SAFETY: the caller vouches for each pointer, and libc gets the arguments untouched.
    unsafe {
        let kernel = || next::select(count, read, write, except, timeout);
        let limit = match timeout
            .as_ref()
            .map(|limit| (u64::try_from(limit.tv_sec), u64::try_from(limit.tv_usec)))
        {
            None => None,
            Some((Ok(seconds), Ok(micros))) => {
                Some(Duration::from_secs(seconds).saturating_add(Duration::from_micros(micros)))
            }
            Some(_) => return kernel(),
        };
        let started = limit.filter(|limit| !limit.is_zero()).map(|limit| (limit, Clock::exact()));
        let result = select_sets(
            count,
            [read, write, except],
            Patience { timeout: limit, signal_mask: None },
            kernel,
        );
        if let Some((limit, started)) = started {
            let waited =
                if result == 0 { limit } else { Duration::from_micros(Clock::exact() - started) };
            let left = limit.saturating_sub(waited);
            *timeout =
                timeval { tv_sec: left.as_secs() as i64, tv_usec: left.subsec_micros().into() };
        }
        result
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pselect(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the caller vouches for each pointer, and libc gets the arguments untouched.
    unsafe {
        let kernel = || next::pselect(count, read, write, except, timeout, mask);
        let Ok(timeout) = duration(timeout.as_ref()) else { return kernel() };
        select_sets(count, [read, write, except], patience(timeout, mask), kernel)
    }
}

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
    libc if !DESCRIPTORS.is_tracked(fd), else change_set
);

#[inline(always)]
unsafe fn change_set(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    let kernel = || unsafe { next::epoll_ctl(set, operation, fd, event) };
    // SAFETY: the caller vouches for the event, which a removal ignores.
    let event = (operation != libc::EPOLL_CTL_DEL && !event.is_null())
        .then(|| unsafe { event.read_unaligned() });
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
    patience: Patience,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    if !DESCRIPTORS.is_tracked(set) || events.is_null() || !(1..=MOST_EVENTS).contains(&room) {
        return kernel();
    }
    if extra::has_callbacks() {
        // SAFETY: the same contract.
        return unsafe { extra::wait_on_set_screened(set, events, room, patience) };
    }
    // SAFETY: the caller vouches for the array, which may be uninitialised.
    let events = unsafe { slice::from_raw_parts_mut(events.cast(), room as usize) };
    wait(|thread| PROCESS.wait_on_set(thread, set, events, patience), kernel)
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
    let patience = Patience { timeout: millis(timeout), signal_mask: None };
    // SAFETY: the caller vouches for the array, and libc gets the arguments untouched.
    unsafe {
        wait_on_set(set, events, room, patience, || next::epoll_wait(set, events, room, timeout))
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
        wait_on_set(set, events, room, patience(millis(timeout), mask), kernel)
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
        let Ok(timeout) = duration(timeout.as_ref()) else { return kernel() };
        wait_on_set(set, events, room, patience(timeout, mask), kernel)
    }
}

crate::hooks::aliases! { __poll = poll, __select = select }
