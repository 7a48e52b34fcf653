//! The timestamp clock and protection against wrapped sequence numbers (RFC 7323).

use crate::segment::Stamp;
use crate::{MILLISECOND, SECOND, Seq, Timestamps};

/// Linux's `TCP_PAWS_WRAP`: after this long, a peer's microsecond clock may have wrapped.
const RECENT_LIFETIME: u64 = 2147 * SECOND;

#[derive(Debug)]
pub(crate) struct StampClock {
    microseconds: bool,
    offset: u32,
    /// Until this time the clock stands still, at what it will show then.
    held_until: u64,
    /// The peer's timestamp to echo. The kernel does not reveal it, so it starts as zero, which
    /// means "unknown" here as it does to the peer.
    recent: u32,
    recent_at: u64,
}

impl StampClock {
    pub(crate) fn new(reading: Timestamps, now: u64) -> Self {
        let Timestamps { value, microseconds } = reading;
        let mut clock =
            StampClock { microseconds, offset: 0, held_until: 0, recent: 0, recent_at: now };
        clock.offset = value.wrapping_sub(clock.value(now));
        clock
    }

    pub(crate) fn hold_until(&mut self, time: u64) {
        self.held_until = time;
    }

    pub(crate) fn reading(&self, now: u64) -> Timestamps {
        Timestamps { value: self.value(now), microseconds: self.microseconds }
    }

    #[inline]
    pub(crate) fn value(&self, now: u64) -> u32 {
        let now = now.max(self.held_until);
        let ticks = if self.microseconds { now } else { now / MILLISECOND };
        (ticks as u32).wrapping_add(self.offset)
    }

    #[inline]
    pub(crate) fn stamp(&self, now: u64) -> Stamp {
        Stamp { value: self.value(now), echo: self.recent }
    }

    /// How many of the peer's ticks `value` is older than the one being echoed.
    pub(crate) fn lag(&self, value: u32, now: u64) -> u32 {
        let unknown = self.recent == 0 || now.saturating_sub(self.recent_at) >= RECENT_LIFETIME;
        if unknown { 0 } else { Seq(self.recent).beyond(Seq(value)) }
    }

    /// A cheaper test that `lag` is zero, which may wrongly say no.
    #[inline]
    pub(crate) fn is_current(&self, value: u32) -> bool {
        Seq(value) >= Seq(self.recent)
    }

    #[inline]
    pub(crate) fn remember(&mut self, value: u32, now: u64) {
        self.recent = value;
        self.recent_at = now;
    }

    /// The time since this clock showed `echo`, and at least one tick, if that is believable.
    pub(crate) fn round_trip(&self, echo: u32, now: u64) -> Option<u64> {
        let tick = if self.microseconds { 1 } else { MILLISECOND };
        let elapsed = u64::from(self.value(now).wrapping_sub(echo)).max(1) * tick;
        (echo != 0 && elapsed <= crate::rtt::MAX_RTO).then_some(elapsed)
    }

    pub(crate) fn recent(&self) -> u32 {
        self.recent
    }
}
