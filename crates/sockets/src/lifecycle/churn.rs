//! Noticing that connections end so often that each system call for one slows the program.

use crate::MILLISECOND;

/// Churn is this many ends in a row, with no gap above [`LONGEST_GAP`].
const RUN: u8 = 64;
const LONGEST_GAP: u64 = 10 * MILLISECOND;

/// The latest run of a stack's connections that have ended.
#[derive(Debug, Default)]
pub(crate) struct Churn {
    ends: u8,
    latest: u64,
}

impl Churn {
    pub(crate) fn note_end(&mut self, now: u64) {
        self.ends = if self.has_paused(now) { 1 } else { self.ends.saturating_add(1) };
        self.latest = now;
    }

    pub(crate) fn is_high(&self, now: u64) -> bool {
        self.ends >= RUN && !self.has_paused(now)
    }

    fn has_paused(&self, now: u64) -> bool {
        now.saturating_sub(self.latest) > LONGEST_GAP
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quick_run_of_ends_is_churn_and_a_pause_ends_it() {
        for (gap, is_high) in [(MILLISECOND, true), (2 * LONGEST_GAP, false)] {
            let mut churn = Churn::default();
            (0..=1000).for_each(|count| churn.note_end(count * gap));

            assert_eq!(churn.is_high(1000 * gap), is_high);
            assert!(!churn.is_high(1000 * gap + 2 * LONGEST_GAP));
        }
    }
}
