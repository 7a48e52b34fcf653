//! Round-trip estimation and the timeouts that follow from it (RFC 6298, with Linux's constants).

use crate::{MILLISECOND, SECOND, Seq};

pub(crate) const MIN_RTO: u64 = 200 * MILLISECOND;
pub(crate) const MAX_RTO: u64 = 120 * SECOND;
const INITIAL_RTO: u64 = SECOND;
/// `TCP_TIMEOUT_MIN_US`, the slack in a probe or reordering timeout.
pub(crate) const TIMER_SLACK: u64 = 2 * MILLISECOND;
/// `tcp_min_rtt_wlen`: a minimum is forgotten after this long, in case the path has changed.
const MINIMUM_LIFETIME: u64 = 300 * SECOND;
/// See [`Rtt::skips`].
const SKIPPED_SAMPLES: u8 = 7;

#[derive(Debug)]
pub(crate) struct Rtt {
    /// Eight times the smoothed round-trip time, or zero before the first sample.
    smoothed_x8: u64,
    /// Four times the mean deviation.
    deviation_x4: u64,
    /// The timeout's margin over the round trip. It rises at once and falls once per round.
    margin: u64,
    round_peak: u64,
    round_end: Seq,
    minimum: u64,
    minimum_expiry: u64,
    rto: u64,
    skips_left: u8,
}

impl Rtt {
    pub(crate) fn new(smoothed: u32, deviation: u32, snd_nxt: Seq) -> Self {
        let smoothed = u64::from(smoothed).min(MAX_RTO);
        let deviation_x4 = 4 * u64::from(deviation).min(MAX_RTO);
        let margin = deviation_x4.max(MIN_RTO);
        Rtt {
            smoothed_x8: 8 * smoothed,
            deviation_x4,
            margin,
            round_peak: margin,
            round_end: snd_nxt,
            minimum: u32::MAX.into(),
            minimum_expiry: 0,
            skips_left: 0,
            rto: if smoothed == 0 { INITIAL_RTO } else { (smoothed + margin).min(MAX_RTO) },
        }
    }

    /// Whether the fast path may leave this sample out. Round trips far below the timeout's floor
    /// hardly move it, so one in eight of them is enough.
    #[inline]
    pub(crate) fn skips(&mut self, rtt: u64) -> bool {
        let skip = self.skips_left > 0 && rtt < MIN_RTO / 4;
        if skip {
            self.skips_left -= 1;
        }
        skip
    }

    pub(crate) fn sample(&mut self, rtt: u64, now: u64, snd_una: Seq, snd_nxt: Seq) {
        let rtt = rtt.clamp(1, MAX_RTO);
        if rtt <= self.minimum || now > self.minimum_expiry {
            self.minimum = rtt;
            self.minimum_expiry = now + MINIMUM_LIFETIME;
        }
        if self.smoothed_x8 == 0 {
            self.smoothed_x8 = 8 * rtt;
            self.deviation_x4 = 2 * rtt;
        } else {
            let error = rtt as i64 - self.smoothed() as i64;
            self.smoothed_x8 = self.smoothed_x8.wrapping_add_signed(error);
            let mut change = error.abs() - self.deviation() as i64;
            // A sudden fall in the round trip should not raise the timeout much.
            if error < 0 && change > 0 {
                change >>= 3;
            }
            self.deviation_x4 = self.deviation_x4.wrapping_add_signed(change);
        }
        self.track_margin(snd_una, snd_nxt);
        self.rto = (self.smoothed() + self.margin).min(MAX_RTO);
        self.skips_left = if self.margin == MIN_RTO { SKIPPED_SAMPLES } else { 0 };
    }

    fn track_margin(&mut self, snd_una: Seq, snd_nxt: Seq) {
        self.round_peak = self.round_peak.max(self.deviation_x4);
        self.margin = self.margin.max(self.round_peak);
        if snd_una > self.round_end {
            self.margin -= (self.margin - self.round_peak).div_ceil(4);
            self.round_peak = MIN_RTO;
            self.round_end = snd_nxt;
        }
    }

    #[inline]
    pub(crate) fn smoothed(&self) -> u64 {
        self.smoothed_x8 / 8
    }

    #[inline]
    pub(crate) fn deviation(&self) -> u64 {
        self.deviation_x4 / 4
    }

    pub(crate) fn minimum(&self) -> u64 {
        self.minimum
    }

    #[inline]
    pub(crate) fn rto(&self) -> u64 {
        self.rto
    }

    pub(crate) fn backed_off(&self, doublings: u8) -> u64 {
        (self.rto << doublings.min(16)).min(MAX_RTO)
    }

    /// RFC 8985 §7.2. A lone segment's acknowledgement may be delayed, so it waits longer.
    #[inline]
    pub(crate) fn probe_timeout(&self, lone_segment: bool) -> u64 {
        if self.smoothed_x8 == 0 {
            return INITIAL_RTO;
        }
        self.smoothed_x8 / 4 + if lone_segment { MIN_RTO } else { TIMER_SLACK }
    }
}
