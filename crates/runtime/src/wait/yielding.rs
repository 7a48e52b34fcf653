//! Giving the core away while spinning, to threads that have work.
//!
//! With more busy threads than cores, the thread that a spinner waits for may be queued behind it.
//! Yielding to that thread is also much cheaper than sleeping and being woken. But a thread that
//! only computes keeps the core for its whole time slice, so where that is common a
//! wait neither yields nor spins. It sleeps at once, and the scheduler then lets it in promptly.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

use shunt_sockets::Host;
use shunt_sys::Clock;

/// All in microseconds. A thread that seems to have its core to itself spins this long between yields.
const UNSHARED_SPIN: u64 = 8;
/// A yield that takes this long has run another thread.
const SWITCHED: u64 = 2;
/// One that takes this long has lost a whole time slice.
const WHOLE_SLICE: u64 = 1_000;
/// How long spinning stops once it has cost too many slices.
const PAUSE: u64 = 250_000;
/// Yields in a row that find no other thread, before the core counts as this thread's alone.
const UNSHARED_AFTER: u16 = 16;
/// Losing a slice costs this much, and each short turn of another thread pays back one.
const SLICE_DEBT: u16 = 16;
const MOST_DEBT: u16 = 8 * SLICE_DEBT;
/// A peer on this host takes many short turns, and each saves only a wake-up. So in a process that has
/// one, it takes this much of such a turn to pay back one.
const PEER_TURN: u64 = 128;
/// Each span of this length in which the thread may spin pays back one, so that rare losses do not add up.
const FORGIVEN_AFTER: u64 = 2_000;

/// What a thread has learnt about other threads on its core. All zeros is a new thread's.
#[derive(Debug, Default)]
pub(super) struct Yielding {
    /// Counts down from [`UNSHARED_AFTER`] with each yield that finds no other thread.
    shared: AtomicU16,
    debt: AtomicU16,
    not_before: AtomicU64,
    last_loss: AtomicU64,
}

impl Yielding {
    /// Whether other threads have lately taken the core when it was offered.
    #[inline]
    pub(super) fn is_core_shared(&self) -> bool {
        self.shared.load(Relaxed) != 0
    }

    /// Whether a wait must not spin now.
    #[inline]
    pub(super) fn is_paused(&self, now: u64) -> bool {
        now < self.not_before.load(Relaxed)
    }

    /// Whether it has lately stopped spinning, because threads that only compute would keep the core.
    pub(super) fn is_starved(&self) -> bool {
        let not_before = self.not_before.load(Relaxed);
        not_before != 0 && Clock::exact() < not_before + PAUSE
    }

    /// Yields if that is worthwhile after `spun` microseconds of spinning. Returns how long it took.
    #[inline]
    pub(super) fn yield_if_due(&self, now: u64, spun: u64, host: &Host) -> Option<u64> {
        self.is_due(now, spun).then(|| {
            rustix::thread::sched_yield();
            let away = Clock::exact().saturating_sub(now);
            self.learn(now, away, host.has_met_peer());
            away
        })
    }

    #[inline]
    fn is_due(&self, now: u64, spun: u64) -> bool {
        self.is_core_shared() || (spun >= UNSHARED_SPIN && !self.is_paused(now))
    }

    fn learn(&self, now: u64, away: u64, has_peer: bool) {
        let (shared, mut debt) = (self.shared.load(Relaxed), self.debt.load(Relaxed));
        if away >= WHOLE_SLICE {
            let since = self.last_loss.swap(now + away, Relaxed).max(self.not_before.load(Relaxed));
            let forgiven = now.saturating_sub(since) / FORGIVEN_AFTER;
            debt = u64::from(debt).saturating_sub(forgiven) as u16;
        }
        let (shared, debt) = match away {
            ..SWITCHED => (shared.saturating_sub(1), debt),
            SWITCHED..WHOLE_SLICE if has_peer => {
                (UNSHARED_AFTER, debt.saturating_sub((away / PEER_TURN) as u16))
            }
            SWITCHED..WHOLE_SLICE => (UNSHARED_AFTER, debt.saturating_sub(1)),
            _ if debt + SLICE_DEBT <= MOST_DEBT => (shared, debt + SLICE_DEBT),
            _ => {
                self.not_before.store(now + PAUSE, Relaxed);
                (0, debt)
            }
        };
        self.shared.store(shared, Relaxed);
        self.debt.store(debt, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(yields: impl IntoIterator<Item = u64>) -> Yielding {
        let yielding = Yielding::default();
        yields.into_iter().for_each(|away| yielding.learn(0, away, false));
        yielding
    }

    #[test]
    fn a_thread_alone_on_its_core_spins_before_it_yields() {
        let yielding = after([20].into_iter().chain([0; UNSHARED_AFTER as usize]));

        assert!(!yielding.is_due(0, UNSHARED_SPIN - 1));
        assert!(yielding.is_due(0, UNSHARED_SPIN));
    }

    #[test]
    fn a_thread_on_a_shared_core_yields_at_once_despite_a_rare_lost_slice() {
        let yielding = after((1..=10_000).map(|count| if count % 30 == 0 { 3_000 } else { 20 }));

        assert!(yielding.is_due(0, 0));
    }

    #[test]
    fn the_short_turns_of_a_peer_on_this_host_do_not_make_up_for_lost_slices() {
        let is_paused = |turn| {
            let yielding = Yielding::default();
            (1..=1_000)
                .for_each(|n| yielding.learn(0, if n % 30 == 0 { 3_000 } else { turn }, true));
            yielding.is_paused(0)
        };

        assert_eq!([20, 300].map(is_paused), [true, false]);
    }

    #[test]
    fn a_slice_that_is_lost_now_and_then_never_stops_the_spinning() {
        let yielding = Yielding::default();
        for now in (0..100).map(|count| count * 50_000) {
            yielding.learn(now, 3_000, false);
            assert!(!yielding.is_paused(now));
        }
    }

    #[test]
    fn a_thread_that_keeps_losing_slices_seldom_tries_again() {
        let yielding = after([20].into_iter().chain([3_000; 9]));
        assert!(!yielding.is_due(PAUSE - 1, 50));
        assert!(yielding.is_due(PAUSE, 50));

        yielding.learn(PAUSE, 3_000, false);

        assert!(!yielding.is_due(2 * PAUSE - 1, 50));
    }
}
