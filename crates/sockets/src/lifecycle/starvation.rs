//! Leaving sockets to the kernel while their threads wait for a core.
//!
//! One sleeper watches a stack's rings and wakes the others, so a message needs two threads to be
//! scheduled where the kernel needs one. Behind threads that only compute, that is three times slower.

use crate::MILLISECOND;

/// Starvation counts as lasting after this many sleeps, with no gap above [`LONGEST_GAP`].
const LASTING: u32 = 2000;
const LONGEST_GAP: u64 = 100 * MILLISECOND;

/// Counts the sleeps of threads that are short of a core.
#[derive(Debug, Default)]
pub(crate) struct Starvation {
    sleeps: u32,
    latest: u64,
}

impl Starvation {
    /// Returns whether it is time to give sockets up.
    pub(crate) fn count(&mut self, now: u64) -> bool {
        let gap = now.saturating_sub(std::mem::replace(&mut self.latest, now));
        self.sleeps = if gap > LONGEST_GAP { 1 } else { self.sleeps + 1 };
        self.sleeps %= LASTING;
        self.sleeps == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SECOND;

    fn verdicts(times: impl Iterator<Item = u64>) -> Vec<usize> {
        let mut starvation = Starvation::default();
        times.zip(1..).filter(|&(now, _)| starvation.count(now)).map(|(_, count)| count).collect()
    }

    #[test]
    fn lasting_starvation_gives_sockets_up_again_and_again() {
        assert_eq!(verdicts((0..4500).map(|count| count * MILLISECOND)), [2000, 4000]);
    }

    #[test]
    fn bursts_do_not_add_up() {
        assert_eq!(verdicts((0..10_000).map(|count| count / 1999 * SECOND)), []);
    }
}
