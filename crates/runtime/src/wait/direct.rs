//! Waiting with one system call, when the kernel has everything that a readiness call names.
//!
//! The wait loop takes three: a check, a sleep that a waker can end, and another check. A direct
//! wait has no waker, so it lasts for a short slice only, and the wait loop takes over after that.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shunt_sys::{Errno, Result};

use super::{WaitLimits, Waiter};

/// The longest that a cancellation can go unnoticed. It exceeds any kernel's tick, so the timer is
/// not the next to expire, and starting it does not reprogram the hardware.
const SLICE: Duration = Duration::from_millis(12);
/// A wait that outlasts its slice costs a needless wake-up, so this many after it are not direct.
const SKIPPED_AFTER_LONG_WAIT: u8 = 32;

/// How many of a thread's next waits go straight to the wait loop.
#[derive(Debug, Default)]
pub(super) struct DirectWaits(AtomicU8);

impl DirectWaits {
    /// The length of a direct wait within `limits`, if there is to be one.
    fn slice(&self, limits: &WaitLimits) -> Option<Duration> {
        if limits.signal_mask.is_some() || limits.timeout == Some(Duration::ZERO) {
            return None;
        }
        let skips = self.0.load(Relaxed);
        self.0.store(skips.saturating_sub(1), Relaxed);
        (skips == 0).then(|| limits.timeout.map_or(SLICE, |timeout| timeout.min(SLICE)))
    }

    /// A wait of `slice` has timed out. Returns whether the call has, too.
    fn time_out(&self, slice: Duration, limits: &mut WaitLimits) -> bool {
        limits.timeout = limits.timeout.map(|timeout| timeout - slice);
        let is_over = limits.timeout == Some(Duration::ZERO);
        self.0.store(if is_over { 0 } else { SKIPPED_AFTER_LONG_WAIT }, Relaxed);
        is_over
    }
}

impl Waiter<'_> {
    /// Returns the call's result, or else leaves the rest of the wait in `limits`. `kernel` waits
    /// for the time that it is given, and gives `None` if the wait loop has to decide.
    pub(super) fn wait_directly(
        self,
        limits: &mut WaitLimits,
        kernel: impl FnOnce(Duration) -> Option<Result<usize>>,
    ) -> Option<Result<usize>> {
        let history = &self.thread.history().direct;
        let slice = history.slice(limits).filter(|_| !self.thread.is_interrupted())?;
        match kernel(slice)? {
            Ok(0) if self.thread.is_interrupted() => Some(Err(Errno::INTR)),
            Ok(0) => history.time_out(slice, limits).then_some(Ok(0)),
            result => Some(result),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn within(timeout: Option<Duration>) -> WaitLimits {
        WaitLimits { timeout, signal_mask: None }
    }

    #[test]
    fn a_short_timeout_is_waited_out_in_one_slice() {
        let (waits, mut limits) = (DirectWaits::default(), within(Some(SLICE / 2)));
        assert_eq!(waits.slice(&limits), Some(SLICE / 2));

        assert!(waits.time_out(SLICE / 2, &mut limits));

        assert_eq!(waits.slice(&within(None)), Some(SLICE));
    }

    #[test]
    fn a_long_wait_keeps_the_rest_of_its_time_and_the_next_ones_are_not_direct() {
        let (waits, mut limits) = (DirectWaits::default(), within(Some(3 * SLICE)));

        assert!(!waits.time_out(SLICE, &mut limits));

        assert_eq!(limits.timeout, Some(2 * SLICE));
        let next_direct = (0..100).position(|_| waits.slice(&limits).is_some());
        assert_eq!(next_direct, Some(SKIPPED_AFTER_LONG_WAIT.into()));
    }

    #[test]
    fn a_mere_check_and_a_wait_under_another_signal_mask_are_not_direct() {
        let masked = WaitLimits { timeout: None, signal_mask: Some(0) };
        for limits in [within(Some(Duration::ZERO)), masked] {
            assert_eq!(DirectWaits::default().slice(&limits), None);
        }
    }
}
