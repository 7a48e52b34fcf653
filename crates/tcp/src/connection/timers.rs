//! Arming the timers, and what happens when they expire.

use super::Connection;
use crate::flight::Fate;
use crate::rtt::TIMER_SLACK;
use crate::{CongestionState, MILLISECOND, NEVER, SECOND, Stall};

/// Timeouts in a row after which the kernel gets to try.
const TIMEOUTS_BEFORE_STALL: u8 = 2;
/// On a path that has lately lost a segment and then delivered it, two in a row are mere bad luck.
const TIMEOUTS_BEFORE_STALL_IF_LOSSY: u8 = 5;
const LOSS_MEMORY: u64 = 30 * SECOND;
/// `tcp_retries2`.
const MAX_WINDOW_PROBES: u8 = 15;

/// What the sender's timer is waiting for. It serves one purpose at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    Retransmit,
    LossProbe,
    Reordering,
    Persist,
}

/// A segment that a timer has asked for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Probe {
    TailLoss,
    Window,
    Keepalive,
}

#[derive(Debug)]
pub(super) struct Timers {
    pub(super) sender: u64,
    purpose: Purpose,
    /// When the retransmission timeout falls, even while the timer serves another purpose.
    retransmit: u64,
    pub(super) cork: u64,
    pub(super) keepalive: u64,
    /// When an acceptable segment last arrived.
    pub(super) last_heard: u64,
    /// The earliest time for another answer to an unacceptable segment.
    pub(super) next_reply: u64,
    /// When the first of the current run of timeouts or window probes fell.
    stalled_since: u64,
    /// Until when the path counts as one that loses segments.
    lossy_until: u64,
    pub(super) timeouts: u8,
    pub(super) backoff: u8,
    pub(super) unanswered_probes: u8,
}

impl Timers {
    pub(super) fn new(now: u64) -> Self {
        Timers {
            sender: NEVER,
            purpose: Purpose::Retransmit,
            retransmit: NEVER,
            cork: NEVER,
            keepalive: NEVER,
            last_heard: now,
            next_reply: 0,
            stalled_since: NEVER,
            lossy_until: 0,
            timeouts: 0,
            backoff: 0,
            unanswered_probes: 0,
        }
    }

    pub(super) fn are_predictable(&self) -> bool {
        self.backoff == 0 && self.unanswered_probes == 0 && self.cork == NEVER
    }

    /// The peer has taken more data, or made room for it.
    pub(super) fn progress(&mut self) {
        self.stalled_since = NEVER;
        self.timeouts = 0;
        self.backoff = 0;
    }

    /// A retransmission has been delivered.
    pub(super) fn loss_repaired(&mut self, now: u64) {
        self.lossy_until = now + LOSS_MEMORY;
    }

    fn has_stalled(&self) -> bool {
        let lossy = self.stalled_since < self.lossy_until;
        self.timeouts >= if lossy { TIMEOUTS_BEFORE_STALL_IF_LOSSY } else { TIMEOUTS_BEFORE_STALL }
    }

    #[inline]
    fn set(&mut self, purpose: Purpose, at: u64) {
        self.purpose = purpose;
        self.sender = at;
    }
}

impl Connection {
    /// When [`handle_timeout`](Self::handle_timeout) must next be called.
    #[inline]
    pub fn deadline(&self) -> Option<u64> {
        let timers = &self.timers;
        let earliest = timers.sender.min(timers.cork).min(timers.keepalive).min(self.acks.deadline);
        (earliest != NEVER).then_some(earliest)
    }

    /// Runs the timers that have expired. Calling it early does no harm.
    pub fn handle_timeout(&mut self, now: u64) -> Option<Stall> {
        if now >= self.acks.deadline {
            self.acks.expire();
        }
        if now >= self.timers.cork {
            self.timers.cork = NEVER;
            self.push();
        }
        let mut stall = None;
        if now >= self.timers.sender {
            self.may_send = true;
            match self.timers.purpose {
                Purpose::Retransmit => stall = self.retransmission_timeout(now),
                Purpose::Persist => stall = self.persist_timeout(now),
                Purpose::Reordering => self.reordering_timeout(now),
                Purpose::LossProbe => {
                    self.probe_due = Some(Probe::TailLoss);
                    self.restart_retransmission_timer(now);
                }
            }
        }
        if now >= self.timers.keepalive {
            stall = self.keepalive_timeout(now).or(stall);
        }
        self.predict();
        stall
    }

    /// The timeout with its back-off, cut short so that the user timeout is noticed on time.
    fn next_attempt(&self, now: u64) -> u64 {
        let attempt = now + self.rtt.backed_off(self.timers.backoff);
        Some(self.user_deadline()).filter(|&at| at > now).map_or(attempt, |at| at.min(attempt))
    }

    fn user_deadline(&self) -> u64 {
        self.options.user_timeout.map_or(NEVER, |it| self.timers.stalled_since.saturating_add(it))
    }

    pub(super) fn restart_retransmission_timer(&mut self, now: u64) {
        self.timers.retransmit = self.next_attempt(now);
        self.arm_for_flight(now);
    }

    /// Waits for a tail loss probe if one is allowed (RFC 8985 §7.2), or else for the timeout.
    fn arm_for_flight(&mut self, now: u64) {
        let may_probe = self.sack
            && !self.recovery.is_repairing()
            && self.recovery.probe.is_none()
            && self.probe_due.is_none()
            && self.flight.count(Fate::Sacked) == 0;
        if may_probe {
            let probe = now + self.rtt.probe_timeout(self.flight.outstanding() == 1);
            self.timers.set(Purpose::LossProbe, probe.min(self.timers.retransmit));
        } else {
            self.timers.set(Purpose::Retransmit, self.timers.retransmit);
        }
    }

    /// [`Self::restart_retransmission_timer`] for header prediction, with one segment in flight.
    #[inline]
    pub(super) fn time_lone_segment(&mut self, now: u64) {
        self.timers.retransmit = now + self.rtt.rto();
        let purpose = if self.sack { Purpose::LossProbe } else { Purpose::Retransmit };
        self.timers.set(purpose, self.timers.retransmit);
    }

    pub(super) fn time_new_data(&mut self, now: u64, flight_was_empty: bool) {
        if flight_was_empty {
            self.timers.progress();
            self.restart_retransmission_timer(now);
        } else if self.timers.purpose == Purpose::LossProbe {
            self.arm_for_flight(now);
        }
    }

    pub(super) fn time_retransmitted_head(&mut self, now: u64) {
        self.timers.retransmit = self.next_attempt(now);
        if self.timers.purpose != Purpose::Reordering {
            self.arm_for_flight(now);
        }
    }

    /// Sets the timer after an acknowledgement. `look_again` is RACK's request.
    pub(super) fn update_retransmission_timer(
        &mut self,
        now: u64,
        advanced: bool,
        look_again: Option<u64>,
    ) {
        if self.flight.is_empty() {
            if advanced {
                self.timers.sender = NEVER;
            }
            return;
        }
        if advanced {
            self.timers.retransmit = self.next_attempt(now);
        }
        match look_again.map(|at| at + TIMER_SLACK).filter(|&at| at < self.timers.retransmit) {
            Some(at) => self.timers.set(Purpose::Reordering, at),
            None if advanced || self.recovery.is_repairing() => self.arm_for_flight(now),
            None => {}
        }
    }

    pub(super) fn start_persist_timer(&mut self, now: u64) {
        if self.timers.sender == NEVER {
            self.timers.set(Purpose::Persist, self.next_attempt(now));
        }
    }

    fn reordering_timeout(&mut self, now: u64) {
        let was_repairing = self.recovery.is_repairing();
        let look_again = self.detect_loss(now, false);
        if !was_repairing && self.recovery.is_repairing() {
            self.pace_reduction(1, false);
        }
        // If this timer ran late, its retransmissions still go before any timeout, as in Linux.
        self.timers.retransmit = self.timers.retransmit.max(now + TIMER_SLACK);
        self.arm_for_flight(now);
        self.update_retransmission_timer(now, false, look_again);
    }

    /// RFC 6298 §5.
    fn retransmission_timeout(&mut self, now: u64) -> Option<Stall> {
        let timed_out = now >= self.user_deadline();
        // A peer that shrank its window to nothing, and still answers, is only being probed.
        let answering = self.sender.window == 0 && self.timers.last_heard >= self.sender.last_data;
        self.timers.timeouts = if answering { 0 } else { self.timers.timeouts.saturating_add(1) };
        self.counters.rto_expiries += 1;
        self.back_off(now);
        self.enter(CongestionState::Loss);
        self.congestion.collapse();
        self.recovery.duplicate_acks = 0;
        // A peer that has not acknowledged what it reported holding has discarded it.
        let reneged = self.flight.first().is_some_and(|first| first.fate == Fate::Sacked);
        self.flight.judge(|record| match record.fate {
            Fate::Sacked if !reneged => Some(Fate::Sacked),
            _ => Some(Fate::Lost),
        });
        self.restart_retransmission_timer(now);
        if timed_out {
            return Some(Stall::TimedOut);
        }
        self.timers.has_stalled().then_some(Stall::Retransmissions)
    }

    /// RFC 9293 §3.8.6.1.
    fn persist_timeout(&mut self, now: u64) -> Option<Stall> {
        let timed_out =
            now >= self.user_deadline() || self.timers.unanswered_probes >= MAX_WINDOW_PROBES;
        self.back_off(now);
        self.timers.set(Purpose::Persist, self.next_attempt(now));
        if timed_out {
            return Some(Stall::TimedOut);
        }
        self.counters.window_probes += 1;
        self.request_probe(Probe::Window);
        None
    }

    fn back_off(&mut self, now: u64) {
        self.timers.stalled_since = self.timers.stalled_since.min(now);
        self.timers.backoff = self.timers.backoff.saturating_add(1);
    }

    /// Asks for an acknowledgement with a probe that does not count towards any timeout.
    pub fn solicit_ack(&mut self) {
        self.probe_due.get_or_insert(Probe::Keepalive);
        self.may_send = true;
    }

    /// When an acceptable segment last arrived.
    pub fn last_heard(&self) -> u64 {
        self.timers.last_heard
    }

    fn request_probe(&mut self, probe: Probe) {
        self.timers.unanswered_probes = self.timers.unanswered_probes.saturating_add(1);
        self.probe_due = Some(probe);
        self.may_send = true;
    }

    /// RFC 9293 §3.8.4. Traffic does not move the timer; it is put right here.
    fn keepalive_timeout(&mut self, now: u64) -> Option<Stall> {
        let keepalive = self.options.keepalive?;
        let after = |wait: u64| now.saturating_add(wait.max(MILLISECOND));
        let silence = now.saturating_sub(self.timers.last_heard);
        if self.sender.queued() > 0 {
            self.timers.keepalive = after(keepalive.idle);
            return None;
        }
        if silence < keepalive.idle {
            self.timers.keepalive = after(keepalive.idle - silence);
            return None;
        }
        self.timers.keepalive = after(keepalive.interval);
        let probes = self.timers.unanswered_probes;
        let exhausted = match self.options.user_timeout {
            Some(limit) => probes > 0 && silence >= limit,
            None => u32::from(probes) >= keepalive.probes.min(u8::MAX.into()),
        };
        if exhausted {
            return Some(Stall::TimedOut);
        }
        self.request_probe(Probe::Keepalive);
        None
    }
}
