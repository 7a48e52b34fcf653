//! What `select`, `poll` and `epoll_wait` have in common: timeouts, signal masks and retries.

use std::ffi::c_int;
use std::time::Duration;

use libc::{sigset_t, timespec};
use shunt_runtime::{WaitLimits, Waited, Waiter};
use shunt_sys::{Clock, Errno, Result, Unobserved, probe};

use crate::data::leave_slowly;
use crate::enter::{contained, inside_cancellable, to_c};
use crate::{PROCESS, thread};

/// The argument at `address`, which may be null, or `EFAULT`.
///
/// # Safety
/// Any bytes are a valid `T`.
#[inline(always)]
pub unsafe fn optional<T>(address: *const T) -> Result<Option<T>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: this function's contract.
    unsafe { probe::read(address) }.map(Some).ok_or(Errno::FAULT)
}

/// A timeout argument as a duration; an error if the kernel would refuse it.
///
/// # Safety
/// No other thread writes to what is read.
#[inline(always)]
pub unsafe fn read_timeout(timeout: *const timespec) -> Result<Option<Duration>> {
    // SAFETY: any bytes are a `timespec`.
    duration(unsafe { optional(timeout) }?.as_ref())
}

/// A timeout as a duration; an error if the kernel would refuse it.
pub fn duration(timeout: Option<&timespec>) -> Result<Option<Duration>> {
    let Some(timeout) = timeout else { return Ok(None) };
    match (u64::try_from(timeout.tv_sec), u32::try_from(timeout.tv_nsec)) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => Ok(Some(Duration::new(seconds, nanos))),
        _ => Err(Errno::INVAL),
    }
}

/// A duration in its C form.
pub fn to_timespec(duration: Duration) -> timespec {
    timespec { tv_sec: duration.as_secs() as i64, tv_nsec: duration.subsec_nanos().into() }
}

/// What is left of `limit`, which began at the [`Clock::exact`] time `started`.
pub fn time_left(limit: Duration, started: u64) -> Duration {
    limit.saturating_sub(Duration::from_micros(Clock::exact() - started))
}

/// A timeout in milliseconds. A negative one means no limit.
pub fn millis(timeout: c_int) -> Option<Duration> {
    u64::try_from(timeout).ok().map(Duration::from_millis)
}

/// A wait's limits; an error if the kernel would refuse the mask, of which it reads one word.
///
/// # Safety
/// No other thread writes to what is read.
#[inline(always)]
pub unsafe fn limits(timeout: Option<Duration>, mask: *const sigset_t) -> Result<WaitLimits> {
    // SAFETY: any bytes are a word.
    Ok(WaitLimits { timeout, signal_mask: unsafe { optional(mask.cast::<u64>()) }? })
}

/// As [`limits`], with a timeout argument.
///
/// # Safety
/// No other thread writes to what is read.
#[inline(always)]
pub unsafe fn read_limits(timeout: *const timespec, mask: *const sigset_t) -> Result<WaitLimits> {
    // SAFETY: the same contract.
    unsafe { limits(read_timeout(timeout)?, mask) }
}

/// A call's limits, which need converting only if it has to wait.
pub trait Limits: Copy {
    /// As [`WaitLimits::may_wait`].
    fn may_wait(self) -> bool;
    /// Converts them.
    fn get(self) -> WaitLimits;
}

/// A timeout as [`millis`] takes it.
impl Limits for c_int {
    #[inline(always)]
    fn may_wait(self) -> bool {
        self != 0
    }

    fn get(self) -> WaitLimits {
        WaitLimits { timeout: millis(self), signal_mask: None }
    }
}

impl Limits for WaitLimits {
    #[inline(always)]
    fn may_wait(self) -> bool {
        WaitLimits::may_wait(&self)
    }

    fn get(self) -> WaitLimits {
        self
    }
}

/// Tries a readiness call's fast path, which leaves `errno` alone. All that is unusual about the
/// caller is left to [`wait`].
#[inline(always)]
pub fn without_waiting(fast_path: impl FnOnce(Waiter<'_>) -> Option<usize>) -> Option<c_int> {
    let thread = thread::current();
    if Unobserved::is_needed() || thread.is_unusual() {
        return None;
    }
    thread.enter();
    let count = contained(
        #[inline(always)]
        move || fast_path(Waiter::new(&PROCESS, thread)),
    );
    let Some(Some(count)) = count else {
        leave_slowly(thread);
        return None;
    };
    thread.leave();
    Some(count as c_int)
}

/// Completes a readiness call: retries it after a cancellation, or leaves it to the kernel.
#[inline(always)]
pub fn wait(
    mut attempt: impl FnMut(Waiter<'_>) -> Waited,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    loop {
        match inside_cancellable(-1, |thread| attempt(Waiter::new(&PROCESS, thread))) {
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
