//! `select` and `pselect`.

use std::ffi::c_int;
use std::time::Duration;

use libc::{fd_set, sigset_t, timespec, timeval};
use shunt_runtime::{FdSets, WaitLimits};
use shunt_sys::{Clock, probe};

use crate::enter::{fail, inside};
use crate::wait::{optional, read_limits, time_left, wait};
use crate::{DESCRIPTORS, PROCESS, extra, next};

/// A timeout whose microseconds may exceed a second. `None` if it is negative.
fn timeval_duration(timeout: &timeval) -> Option<Duration> {
    let seconds = Duration::from_secs(timeout.tv_sec.try_into().ok()?);
    Some(seconds.saturating_add(Duration::from_micros(timeout.tv_usec.try_into().ok()?)))
}

unsafe fn select_sets(
    count: c_int,
    sets: [*mut fd_set; 3],
    limits: WaitLimits,
    kernel: impl FnOnce(c_int) -> c_int,
) -> c_int {
    let count = if count > libc::FD_SETSIZE as c_int {
        inside(|_| FdSets::reach(&PROCESS, count)).unwrap_or(count)
    } else {
        count
    };
    let kernel = || kernel(count);
    if count == 0 {
        crate::thread::current().note_nap();
    }
    if count < 0 || DESCRIPTORS.is_unused() {
        return kernel();
    }
    // SAFETY: the caller vouches for the sets.
    let Some(readable) = (unsafe { FdSets::new(count as usize, sets) }) else { return kernel() };
    if extra::has_callbacks() && count as usize <= libc::FD_SETSIZE {
        // SAFETY: the same contract.
        return unsafe { extra::select_filtered(count, sets, limits) };
    }
    wait(|waiter| readable.select(waiter, limits), kernel)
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
        let kernel = |count| next::select(count, read, write, except, timeout);
        let limit = match optional(timeout).map(|it| it.as_ref().map(timeval_duration)) {
            Err(error) => return fail(error) as c_int,
            Ok(Some(None)) => return kernel(count),
            Ok(limit) => limit.flatten(),
        };
        let started = limit.filter(|limit| !limit.is_zero()).map(|limit| (limit, Clock::exact()));
        let result = select_sets(
            count,
            [read, write, except],
            WaitLimits { timeout: limit, signal_mask: None },
            kernel,
        );
        if let Some((limit, started)) = started.filter(|_| probe::can_write(timeout, 1)) {
            let left = if result == 0 { Duration::ZERO } else { time_left(limit, started) };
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
        let kernel = |count| next::pselect(count, read, write, except, timeout, mask);
        match read_limits(timeout, mask) {
            Ok(limits) => select_sets(count, [read, write, except], limits, kernel),
            Err(error) => fail(error) as c_int,
        }
    }
}

crate::hooks::aliases! { __select = select }
