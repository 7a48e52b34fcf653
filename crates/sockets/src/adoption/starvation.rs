//! Leaving sockets to the kernel while their threads wait for a core.
//!
//! One sleeper watches a stack's rings and wakes the others, so a message needs two threads to be
//! scheduled where the kernel needs one. Behind threads that only compute, that is three times slower.

use shunt_stats::Reason;

use crate::socket::Socket;
use crate::{MILLISECOND, SECOND, Stack};

/// So many sleeps, with no longer gap between them, are not a passing burst.
const LASTING: u32 = 2000;
const LONGEST_GAP: u64 = 100 * MILLISECOND;
const FEWEST_FOLLOWERS: usize = 2;
const DELAY: u64 = 10 * SECOND;

/// Counts the sleeps of threads that are short of a core.
#[derive(Debug, Default)]
pub(crate) struct Starvation {
    sleeps: u32,
    latest: u64,
}

impl Starvation {
    /// Returns whether it is time to give sockets up.
    fn count(&mut self, now: u64) -> bool {
        let gap = now.saturating_sub(std::mem::replace(&mut self.latest, now));
        self.sleeps = if gap > LONGEST_GAP { 1 } else { self.sleeps + 1 };
        self.sleeps %= LASTING;
        self.sleeps == 0
    }
}

impl Stack {
    /// A thread that shares its core with threads that only compute is about to sleep.
    pub fn note_starved_sleeper(&mut self) {
        let now = self.clock.now();
        if self.sleepers.followers() < FEWEST_FOLLOWERS || !self.sleepers.starvation.count(now) {
            return;
        }
        // All go, because one that stayed would still be preempted with the stack's lock held.
        // Members of epoll sets stay, since one sleep can serve many of them.
        let suffers = |socket: &Socket| {
            socket.is_adopted() && socket.interests.is_empty() && !socket.candidacy.immediate
        };
        for id in self.sockets.ids() {
            if self.sockets.get(id).is_some_and(suffers) {
                self.try_hand_back(id, Reason::Crowded);
                if let Some(socket) = self.sockets.get_mut(id) {
                    socket.candidacy.not_before = socket.candidacy.not_before.max(now + DELAY);
                }
            }
        }
        self.run_pending();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
