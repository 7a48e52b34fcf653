//! How long a thread spins before it sleeps, judged by how its last waits ended.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shunt_settings::Spin;

/// After this many futile spins in a row, most waits go straight to sleep.
const FUTILE_SPINS_TOLERATED: u8 = 4;
/// After this many waits that did not spin, one does, to find out whether spinning pays again.
const WAITS_PER_PROBE: u8 = 32;
/// A longer budget is a deliberate choice, and is always spent.
const LONGEST_ADAPTIVE_SPIN: Duration = Duration::from_millis(1);

/// Counts the waits in a row that spinning did not end.
#[derive(Debug, Default)]
pub(super) struct SpinHistory(AtomicU8);

impl SpinHistory {
    /// Starts a wait. Returns its microseconds of spinning, and whether it may yield meanwhile.
    #[inline]
    pub(super) fn budget(&self, spin: Spin) -> (u64, bool) {
        match spin {
            Spin::For(budget) if budget <= LONGEST_ADAPTIVE_SPIN => {
                (if self.is_worth_spinning() { super::micros(budget) } else { 0 }, true)
            }
            Spin::For(budget) => (super::micros(budget), false),
            Spin::Forever => (u64::MAX, false),
        }
    }

    /// The wait has ended while it was spinning.
    #[inline]
    pub(super) fn note_success(&self) {
        self.0.store(0, Relaxed);
    }

    /// Spinning is wasted on a quiet socket, and harmful when the peer needs this very core.
    fn is_worth_spinning(&self) -> bool {
        let futile = self.0.load(Relaxed);
        let probe = futile == FUTILE_SPINS_TOLERATED + WAITS_PER_PROBE;
        self.0.store(if probe { FUTILE_SPINS_TOLERATED } else { futile + 1 }, Relaxed);
        futile < FUTILE_SPINS_TOLERATED || probe
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT: Spin = Spin::For(Duration::from_micros(50));

    #[test]
    fn futile_spinning_dwindles_to_probes_until_one_succeeds() {
        let history = SpinHistory::default();
        let spun: Vec<_> = (0..100).filter(|_| history.budget(SHORT).0 != 0).collect();
        assert_eq!(spun, [0, 1, 2, 3, 36, 69]);

        history.note_success();

        assert_eq!(history.budget(SHORT), (50, true));
    }

    #[test]
    fn a_long_budget_is_always_spent_and_never_yields() {
        let (history, long) = (SpinHistory::default(), Spin::For(Duration::from_millis(2)));
        assert!((0..100).all(|_| history.budget(long) == (2_000, false)));
        assert_eq!(history.budget(Spin::Forever), (u64::MAX, false));
    }
}
