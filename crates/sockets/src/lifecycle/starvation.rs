//! Leaving sockets to the kernel while their threads wait for a core.
//!
//! One sleeper watches a stack's rings and wakes the others, so a message needs two threads to be
//! scheduled where the kernel needs one. Behind threads that only compute, that is three times slower.
//!
//! A thread that relays between its sockets and other threads, as ZeroMQ's does, also loses when it
//! cannot spin. Each message from another thread takes it three system calls, and the kernel one.

use crate::MILLISECOND;

/// Starvation counts as lasting after this many sleeps, with no gap above [`LONGEST_GAP`].
const LASTING: u32 = 1000;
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

/// Counts the sleeps of a thread that is short of a core, and that the kernel's descriptors end.
#[derive(Debug, Default)]
pub(crate) struct Relays {
    sleeps: Starvation,
    /// The frames that had been received at the first of those sleeps.
    frames: u64,
}

impl Relays {
    /// With more frames than this for each such sleep, the rings still save more than it costs.
    const FRAMES_PER_SLEEP: u64 = 4;

    /// Returns whether it is time to give sockets up. `frames` is the rings' total so far.
    pub(crate) fn count(&mut self, now: u64, frames: u64) -> bool {
        let has_lasted = self.sleeps.count(now);
        if self.sleeps.sleeps == 1 {
            self.frames = frames;
        }
        has_lasted && frames.wrapping_sub(self.frames) < Self::FRAMES_PER_SLEEP * u64::from(LASTING)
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
        assert_eq!(verdicts((0..2500).map(|count| count * MILLISECOND)), [1000, 2000]);
    }

    #[test]
    fn a_relay_gives_up_unless_each_sleep_serves_many_frames() {
        let gives_up = |frames_each: u64| {
            let mut relays = Relays::default();
            (0..2500).any(|count| relays.count(count * MILLISECOND, count * frames_each))
        };

        assert_eq!([1, 3, 5, 100].map(gives_up), [true, true, false, false]);
    }

    #[test]
    fn bursts_do_not_add_up() {
        assert_eq!(verdicts((0..10_000).map(|count| count / 999 * SECOND)), []);
    }
}
