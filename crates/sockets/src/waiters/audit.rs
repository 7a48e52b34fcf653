//! Suspecting, from an adopted socket's counters, that a thread waits for it without libc.
//!
//! The service thread audits each socket ten times a second. `/proc` then confirms a suspicion.

use std::mem;

/// What the audits have seen of one socket since its adoption.
#[derive(Debug, Default)]
pub(crate) struct Audit {
    /// It was adopted as it was named, and no call has waited on it yet.
    provisional: bool,
    last: Reads,
    /// The audits in a row that have found the same data unread.
    stalled: u32,
    /// The audits that have found it read in vain, outside any epoll set that Shunt serves.
    fruitless: u32,
}

/// A socket's receive calls so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reads {
    successes: u64,
    failures: u64,
}

impl From<&shunt_stats::Socket> for Reads {
    fn from(counters: &shunt_stats::Socket) -> Self {
        let successes = counters.rx_packets.get() + counters.kernel_rx_packets.get();
        Self { successes, failures: counters.rx_eagains.get() }
    }
}

impl Audit {
    pub(crate) fn begin(reads: Reads, provisional: bool) -> Self {
        Self { provisional, last: reads, ..Self::default() }
    }

    pub(crate) fn is_provisional(&self) -> bool {
        self.provisional
    }

    /// A call is about to wait. Returns whether it is the first since a provisional adoption.
    #[inline]
    pub(crate) fn note_wait(&mut self) -> bool {
        mem::take(&mut self.provisional)
    }

    /// Whether a read has found nothing since the last audit.
    pub(crate) fn has_failed(&self, reads: Reads) -> bool {
        reads.failures != self.last.failures
    }

    /// Whether the data that the last audit found unread has still not been asked for.
    pub(crate) fn is_stalled(&self, reads: Reads) -> bool {
        self.stalled != 0 && reads == self.last
    }

    /// Whether to look for a waiter. One that sleeps for good leaves data unread, and one with a
    /// timer reads in vain at each tick. Both are asked about less often the longer they last.
    pub(crate) fn suspects_waiter(
        &mut self,
        reads: Reads,
        has_unread: bool,
        is_in_doubt: bool,
    ) -> bool {
        let before = mem::replace(&mut self.last, reads);
        let was_stalled = if reads == before { self.stalled } else { 0 };
        self.stalled = if has_unread { was_stalled.saturating_add(1) } else { 0 };
        let is_fruitless = is_in_doubt && reads.failures != before.failures;
        self.fruitless = self.fruitless.saturating_add(is_fruitless.into());
        // Data that is unread once may have only just come, unless nothing has ever been read.
        let least = if self.provisional && reads == Reads::default() { 1 } else { 2 };
        self.stalled >= least && self.stalled.is_power_of_two()
            || is_fruitless && self.fruitless.is_power_of_two()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The audits, from 1, at which a socket is suspected. `reads` gives its counts at each.
    fn suspected(has_unread: bool, is_in_doubt: bool, reads: fn(u64) -> (u64, u64)) -> Vec<u64> {
        let mut audit = Audit::default();
        let suspects = |&serial: &u64| {
            let (successes, failures) = reads(serial);
            audit.suspects_waiter(Reads { successes, failures }, has_unread, is_in_doubt)
        };
        (1..20).filter(suspects).collect()
    }

    #[test]
    fn suspicion_is_checked_ever_less_often() {
        assert_eq!(suspected(true, false, |_| (5, 5)), [2, 4, 8, 16]);
        assert_eq!(suspected(false, true, |serial| (5, serial)), [1, 2, 4, 8, 16]);
    }

    #[test]
    fn an_idle_socket_a_slow_reader_and_an_event_loop_are_not_suspected() {
        assert_eq!(suspected(false, true, |_| (5, 0)), []);
        assert_eq!(suspected(true, true, |serial| (serial, 0)), []);
        assert_eq!(suspected(false, false, |serial| (serial, serial)), []);
    }
}
