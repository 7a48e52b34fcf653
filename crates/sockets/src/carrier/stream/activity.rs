//! Telling when a connection has been quiet, or stuck, for about a second.
//!
//! If the watcher is killed with the program, an adopted connection vanishes without a word to its
//! peer. A quiet or stuck one gains nothing from being adopted, so the kernel gets it back.

use shunt_tcp::Seq;

use crate::MILLISECOND;

/// A change is seen up to 100 ms late, and so is the end of this span. Together they make a second.
const LIMIT: u64 = 800 * MILLISECOND;
/// A probe that is sent after this long is answered before the limit.
const PROBE_AFTER: u64 = 600 * MILLISECOND;

/// Where a connection stands in both directions.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    pub(super) acknowledged: Seq,
    pub(super) written: Seq,
    pub(super) received: Seq,
}

/// What has been seen of a connection. It costs the data path nothing, because it is only sampled.
#[derive(Debug)]
pub(super) struct Activity {
    last: Position,
    moved_at: u64,
    /// When the peer was probed, if it has been since then.
    probed_at: Option<u64>,
    /// The end of some bytes that the peer has yet to acknowledge, and when they were first seen.
    waiting: Option<(Seq, u64)>,
}

impl Activity {
    pub(super) fn new(position: Position, now: u64) -> Self {
        Self { last: position, moved_at: now, probed_at: None, waiting: None }
    }

    pub(super) fn sample(&mut self, position: Position, now: u64) {
        let Position { acknowledged, written, received } = position;
        if (written, received) != (self.last.written, self.last.received) {
            (self.moved_at, self.probed_at) = (now, None);
        }
        // Sequence numbers wrap, so the test is whether the mark still lies among the queued bytes.
        let is_queued = |end: Seq| (1..=written - acknowledged).contains(&(end - acknowledged));
        let marks = [self.waiting, Some((written, now))];
        self.waiting = marks.into_iter().flatten().find(|&(end, _)| is_queued(end));
        self.last = position;
    }

    /// When the connection was last seen to have been written to, or to have received.
    pub(super) fn moved_at(&self) -> u64 {
        self.moved_at
    }

    /// Returns true once in each quiet spell, shortly before that counts.
    pub(super) fn take_probe(&mut self, now: u64) -> bool {
        let is_due = self.probed_at.is_none() && now.saturating_sub(self.moved_at) >= PROBE_AFTER;
        self.probed_at = self.probed_at.or(is_due.then_some(now));
        is_due
    }

    pub(super) fn is_answered(&self, last_heard: u64) -> bool {
        self.probed_at.is_some_and(|at| last_heard >= at)
    }

    pub(super) fn is_quiet_or_stuck(&self, now: u64) -> bool {
        let since = self.waiting.map_or(self.moved_at, |(_, since)| since.min(self.moved_at));
        now.saturating_sub(since) >= LIMIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples `[acknowledged, written, received]` ten times a second for five seconds, across the
    /// wrap of sequence numbers. Returns the first sample that finds it quiet or stuck.
    fn verdict(story: impl Fn(u32) -> [u32; 3]) -> Option<u32> {
        let position = |step| {
            let [acknowledged, written, received] = story(step).map(|n| Seq(u32::MAX - 20) + n);
            Position { acknowledged, written, received }
        };
        let mut activity = Activity::new(position(0), 0);
        (1..50).find(|&step| {
            let now = u64::from(step) * 100 * MILLISECOND;
            activity.sample(position(step), now);
            activity.is_quiet_or_stuck(now)
        })
    }

    #[test]
    fn a_connection_that_stops_is_quiet_within_a_second() {
        assert_eq!(verdict(|step| [step.min(10); 3]), Some(18));
    }

    #[test]
    fn two_messages_a_second_in_either_direction_keep_it_busy() {
        assert_eq!(verdict(|step| [step / 5, step / 5, 0]), None);
        assert_eq!(verdict(|step| [0, 0, step / 5]), None);
    }

    #[test]
    fn a_backlog_that_keeps_turning_over_is_not_stuck() {
        assert_eq!(verdict(|step| [step * 10, step * 10 + 30, 0]), None);
    }

    #[test]
    fn unacknowledged_bytes_count_although_it_receives_and_is_written_to() {
        assert_eq!(verdict(|step| [0, step, step]), Some(9));
    }

    #[test]
    fn so_do_bytes_that_wait_behind_a_trickle() {
        assert_eq!(verdict(|step| [step, step + 1000, 0]), Some(9));
    }
}
