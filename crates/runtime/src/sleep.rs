//! Polling for a condition that nothing announces.

use std::time::Duration;

use rustix::thread::{Timespec, nanosleep};
use shunt_sys::Clock;

const INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000 };

/// Returns whether `done` came true within `limit`. Unlike libc's sleeps, it is no cancellation point.
pub(crate) fn until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = Clock::exact() + limit.as_micros() as u64;
    while !done() {
        if Clock::exact() > deadline {
            return false;
        }
        let _ = nanosleep(&INTERVAL);
    }
    true
}

/// As [`until`], for each of `items` in turn and within one limit for them all.
pub(crate) fn until_each<T>(
    limit: Duration,
    items: impl Iterator<Item = T>,
    mut done: impl FnMut(&T) -> bool,
) -> bool {
    let mut items = items.peekable();
    until(limit, || {
        while items.next_if(&mut done).is_some() {}
        items.peek().is_none()
    })
}
