//! Recognising a program that reads a non-blocking socket between timed sleeps.
//!
//! Such a program does not rely on being woken, however long it sleeps. Its sleeps through libc are
//! counted. If they are all that the kernel counts between two reads, it has waited nowhere else.

use once_cell::race::OnceBox;

use super::spin::Usage;

/// This many gaps in a row that held only timed sleeps are evidence.
const NAPPED_GAPS: u8 = 8;

type Counter = Box<dyn Fn() -> u32 + Send + Sync>;

static COUNTER: OnceBox<Counter> = OnceBox::new();

/// Has `counter` say how many timed sleeps the calling thread has begun through libc.
pub fn observe_naps(counter: Counter) {
    COUNTER.get_or_init(|| Box::new(counter));
}

/// The calling thread's timed sleeps so far.
pub(super) fn count() -> u32 {
    COUNTER.get().map_or(0, |counter| counter())
}

/// Follows one socket's reads.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct NapDetector {
    /// The thread's usage and timed sleeps at the last read that was looked at.
    last: Option<(Usage, u32)>,
    /// The reads that have succeeded since the last that failed, or since the first.
    successes: u8,
    napped_gaps: u8,
}

impl NapDetector {
    pub(super) fn is_convinced(&self) -> bool {
        self.napped_gaps >= NAPPED_GAPS
    }

    /// Whether it is convinced, and the reader has lately found data every time.
    pub(super) fn always_finds_data(&self) -> bool {
        self.is_convinced() && self.successes >= NAPPED_GAPS
    }

    /// A thread that has made `naps` timed sleeps has read. Asking for its usage takes a system
    /// call, so a successful read is looked at only if it follows a failure or such a sleep.
    pub(super) fn read(&mut self, has_failed: bool, naps: u32, usage: impl FnOnce() -> Usage) {
        let has_napped = self.last.is_none_or(|(_, earlier_naps)| earlier_naps != naps);
        let is_telling = has_failed || self.successes == 0 || has_napped;
        self.successes = if has_failed { 0 } else { self.successes.saturating_add(1) };
        if naps == 0 || self.is_convinced() || !is_telling {
            return;
        }
        let now = usage();
        if let Some((then, earlier_naps)) = self.last.replace((now, naps)) {
            match now.sleeps_since(then) {
                Some(0) => {}
                Some(sleeps) if sleeps <= naps.wrapping_sub(earlier_naps).into() => {
                    self.napped_gaps += 1
                }
                _ => self.napped_gaps = 0,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each gap between two reads has so many timed sleeps, and so many other sleeps. The verdict
    /// must be the same whether all the reads fail or none does.
    fn convinces(gaps: &[(u32, u64)]) -> bool {
        let [failing, succeeding] = [true, false].map(|has_failed| {
            let (mut detector, mut naps, mut sleeps) = (NapDetector::default(), 1, 1);
            for &(timed, other) in gaps.iter().cycle().take(100) {
                detector.read(has_failed, naps, || Usage::after_sleeps(sleeps));
                (naps, sleeps) = (naps + timed, sleeps + u64::from(timed) + other);
            }
            detector
        });
        assert!(!failing.always_finds_data());
        assert_eq!(succeeding.always_finds_data(), failing.is_convinced());
        failing.is_convinced()
    }

    #[test]
    fn timed_sleeps_are_evidence_even_between_bursts_of_reads() {
        assert!(convinces(&[(1, 0)]));
        assert!(convinces(&[(0, 0), (0, 0), (2, 0)]));
    }

    #[test]
    fn they_are_none_beside_any_other_wait() {
        assert!(!convinces(&[(0, 1)]));
        assert!(!convinces(&[(1, 1)]));
        assert!(!convinces(&[(1, 0), (1, 0), (1, 0), (0, 1)]));
    }
}
