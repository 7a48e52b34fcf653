//! Timing what holds a thread up: its waits for a lock, and work that is off the fast path.

use once_cell::race::OnceRef;

use crate::Clock;

static OBSERVER: OnceRef<'static, fn(u64)> = OnceRef::new();

/// A pause of the calling thread, which lasts until this drops. It reads the clock twice.
#[derive(Debug)]
#[must_use = "the pause ends when this drops"]
pub struct Pause {
    began: u64,
}

impl Pause {
    /// Has `observer` told the microseconds of each pause, on the thread that paused. It may take
    /// no lock. Only the first observer counts.
    pub fn observe(observer: &'static fn(u64)) {
        OBSERVER.get_or_init(|| observer);
    }

    /// Begins one. Pauses may nest.
    pub fn begin() -> Self {
        Self { began: Clock::exact() }
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        OBSERVER.get().inspect(|observer| observer(Clock::exact().saturating_sub(self.began)));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::thread::{scope, sleep, yield_now};
    use std::time::Duration;

    use super::*;
    use crate::Lock;

    thread_local!(static LONGEST: Cell<Option<u64>> = const { Cell::new(None) });

    #[test]
    fn only_a_lock_that_is_waited_for_makes_a_pause() {
        Pause::observe(&((|micros| LONGEST.set(LONGEST.get().max(Some(micros)))) as fn(u64)));
        let lock = Lock::new(());
        let held = lock.lock();

        let waited = scope(|scope| {
            let waiter = scope.spawn(|| (drop(lock.lock()), LONGEST.get()).1);
            while !lock.is_awaited() {
                yield_now();
            }
            sleep(Duration::from_millis(2));
            drop(held);
            waiter.join().unwrap()
        });

        assert!(waited >= Some(2000), "{waited:?}");
        assert_eq!(LONGEST.get(), None);
    }
}
