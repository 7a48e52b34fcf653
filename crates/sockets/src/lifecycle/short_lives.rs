//! Learning which listeners and destinations have connections that end too soon to repay adoption.

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::FixedState;

use crate::{MILLISECOND, SECOND};

const SLOTS: usize = 64;
/// So many short connections in a row make a habit. Fewer cost too little to matter.
const HABIT: u8 = 64;
/// A run of short connections is over once none has ended for this long.
const LONGEST_GAP: u64 = SECOND / 4;

/// The recent runs of short connections, by the address of their listener or destination.
///
/// It takes no lock, so every stack and a forked child can use it. Two threads may lose a count,
/// and two busy addresses may take turns in a slot; either only delays the lesson.
pub(crate) struct ShortLives([AtomicU64; SLOTS]);

/// One slot's content.
struct Run {
    /// Part of the address's hash.
    tag: u32,
    length: u8,
    /// When its latest connection ended, in milliseconds. It wraps after 49 days.
    latest: u32,
}

impl Run {
    const TAG_BITS: u32 = 24;

    fn unpack(word: u64) -> Self {
        Self { tag: (word >> 40) as u32, length: (word >> 32) as u8, latest: word as u32 }
    }

    fn pack(self) -> u64 {
        u64::from(self.tag) << 40 | u64::from(self.length) << 32 | u64::from(self.latest)
    }
}

impl Default for ShortLives {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; SLOTS])
    }
}

impl ShortLives {
    /// A connection to `service` has ended young.
    pub(crate) fn note(&self, service: SocketAddr, now: u64) {
        let (slot, run) = self.find(service, now);
        slot.store(Run { length: run.length.saturating_add(1), ..run }.pack(), Relaxed);
    }

    /// Whether a new connection to `service` is likely to end young too.
    pub(crate) fn are_usual(&self, service: SocketAddr, now: u64) -> bool {
        self.find(service, now).1.length >= HABIT
    }

    /// The slot of `service`, and its run as of `now`.
    fn find(&self, service: SocketAddr, now: u64) -> (&AtomicU64, Run) {
        let hash = FixedState::default().hash_one((service.ip(), service.port()));
        let (slot, tag) = (&self.0[hash as usize % SLOTS], (hash >> (64 - Run::TAG_BITS)) as u32);
        let (stored, latest) = (Run::unpack(slot.load(Relaxed)), (now / MILLISECOND) as u32);
        // Another stack's clock may be a little ahead of this one's.
        let gap = (latest.wrapping_sub(stored.latest) as i32).unsigned_abs();
        let is_current = stored.tag == tag && u64::from(gap) * MILLISECOND <= LONGEST_GAP;
        (slot, Run { tag, length: if is_current { stored.length } else { 0 }, latest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quick_run_on_one_address_is_a_habit_and_a_pause_ends_it() {
        let [web, feed] = ["10.0.0.1:80", "10.0.0.1:81"].map(|it| it.parse().unwrap());
        let lives = ShortLives::default();
        (0..1000).for_each(|second| lives.note(web, second * SECOND));
        assert!(!lives.are_usual(web, 999 * SECOND));

        let now = 2000 * SECOND;
        (0..1000).for_each(|_| lives.note(web, now));

        assert!(lives.are_usual(web, now + MILLISECOND) && !lives.are_usual(feed, now));
        assert!(!lives.are_usual(web, now + SECOND));
    }
}
