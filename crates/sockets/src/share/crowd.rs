//! Leaving a server with a process for each connection to the kernel, while its cores are busy.
//!
//! Such a process cannot spin then, so it sleeps for every message. A sleep on a ring costs more
//! than one in a kernel socket, and each process also needs a watcher and a service thread.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use shunt_sys::file;

use crate::{MILLISECOND, SECOND};

/// Fewer processes than this are judged one by one, by how their waits go.
const FEWEST_RELATIVES: usize = 8;
/// How long a relative counts after it has last asked. This outlasts the longest back-off.
const PRESENCE: u64 = 12 * SECOND;
const READING_INTERVAL: u64 = 50 * MILLISECOND;

/// When each of a family's processes began to use an inherited connection, or last wanted to
/// carry one. Processes may share a place, which only makes the count too low. It lies in the
/// family's shared memory.
#[repr(transparent)]
pub(crate) struct Roll([AtomicU64; 64]);

impl Roll {
    pub(crate) fn enter(&self, pid: u32, now: u64) {
        // Each process takes a few IDs, for its threads and helpers, so the low bits are mixed.
        let place = pid.wrapping_mul(0x9e37_79b9) as usize >> (u32::BITS - self.0.len().ilog2());
        self.0[place].store(now + PRESENCE, Relaxed);
    }

    /// Enters a process, and returns whether it has many relatives.
    pub(crate) fn is_one_of_many(&self, pid: u32, now: u64) -> bool {
        self.enter(pid, now);
        self.0.iter().filter(|until| until.load(Relaxed) > now).count() >= FEWEST_RELATIVES
    }
}

/// How long the main thread has lately run, and waited for a core. Times are in nanoseconds.
#[derive(Default)]
pub(crate) struct RunQueue {
    /// The totals at the start of the span that is judged.
    start: [u64; 2],
    is_contended: bool,
    next_reading: u64,
}

impl RunQueue {
    /// Whether it waits for a core at least half as long as it runs.
    pub(crate) fn is_contended(&mut self, now: u64) -> bool {
        if now >= self.next_reading {
            self.next_reading = now + READING_INTERVAL;
            read_totals().into_iter().for_each(|totals| self.note(totals));
        }
        self.is_contended
    }

    fn note(&mut self, totals: [u64; 2]) {
        let [run, waited] = [0, 1].map(|it| totals[it].saturating_sub(self.start[it]));
        self.is_contended = waited > run / 2;
        // The span keeps most of its past, so that one late wake-up does not decide.
        self.start = [self.start[0] + run / 4, self.start[1] + waited / 4];
    }
}

fn read_totals() -> Option<[u64; 2]> {
    let text = file::read_text(c"/proc/self/schedstat").ok()?;
    let mut numbers = text.split(' ').map_while(|word| word.parse().ok());
    Some([numbers.next()?, numbers.next()?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relatives_count_while_they_keep_asking() {
        let roll = Roll(std::array::from_fn(|_| AtomicU64::new(0)));
        assert!((0..100).all(|_| !roll.is_one_of_many(1000, SECOND)));

        let first = (1..16).find(|child| roll.is_one_of_many(1000 + 4 * child, SECOND));

        assert!(matches!(first, Some(7..)), "{first:?}");
        assert!(!roll.is_one_of_many(1000, SECOND + PRESENCE));
    }

    #[test]
    fn only_lasting_waits_for_a_core_count_and_they_fade() {
        let (mut queue, mut totals) = (RunQueue::default(), [0, 0]);
        let mut after = |waits: &[u64]| {
            for waited in waits {
                totals = [totals[0] + 1000, totals[1] + waited];
                queue.note(totals);
            }
            queue.is_contended
        };

        assert!(!after(&[10, 10, 10, 10, 10, 1200]));
        assert!(after(&[1200; 3]));
        assert!(!after(&[10; 4]));
    }
}
