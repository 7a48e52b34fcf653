//! Where a sender's time goes, as `TCP_INFO` reports it.

use crate::Times;

/// What keeps the sender from sending more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Limit {
    /// Nothing that `TCP_INFO` times separately.
    #[default]
    Other,
    ReceiveWindow,
    SendBuffer,
}

#[derive(Debug, Default)]
pub(crate) struct Chronograph {
    /// The time with segments in flight, less the start time of the current flight. Starting and
    /// ending a flight then cost the fast path one instruction each.
    in_flight: u64,
    /// The totals up to `since`. Their `busy` counts only the time with nothing in flight.
    totals: Times,
    since: u64,
    limit: Limit,
    /// Bytes wait to be sent, and none are in flight.
    stalled: bool,
    /// The sender is recovering from a retransmission timeout.
    timed_out: bool,
}

impl Chronograph {
    #[inline(always)]
    pub(crate) fn start_flight(&mut self, now: u64) {
        self.in_flight = self.in_flight.wrapping_sub(now);
    }

    #[inline(always)]
    pub(crate) fn end_flight(&mut self, now: u64) {
        self.in_flight = self.in_flight.wrapping_add(now);
    }

    /// Whether it is timing something whose end the fast path would not report.
    pub(crate) fn is_timing(&self) -> bool {
        self.limit != Limit::Other || self.stalled
    }

    /// Notes the sender's condition from `now` on.
    pub(crate) fn note(&mut self, now: u64, limit: Limit, stalled: bool, timed_out: bool) {
        self.totals = self.totals_at(now);
        if timed_out && !self.timed_out {
            self.totals.rto_recoveries += 1;
        }
        (self.since, self.limit, self.stalled, self.timed_out) = (now, limit, stalled, timed_out);
    }

    pub(crate) fn read(&self, now: u64, has_flight: bool) -> Times {
        let totals = self.totals_at(now);
        let in_flight = self.in_flight.wrapping_add(if has_flight { now } else { 0 });
        Times { busy: totals.busy.wrapping_add(in_flight), ..totals }
    }

    fn totals_at(&self, now: u64) -> Times {
        let elapsed = |running: bool| if running { now.saturating_sub(self.since) } else { 0 };
        Times {
            busy: self.totals.busy + elapsed(self.stalled),
            rwnd_limited: self.totals.rwnd_limited + elapsed(self.limit == Limit::ReceiveWindow),
            sndbuf_limited: self.totals.sndbuf_limited + elapsed(self.limit == Limit::SendBuffer),
            rto_recovery: self.totals.rto_recovery + elapsed(self.timed_out),
            rto_recoveries: self.totals.rto_recoveries,
        }
    }
}
