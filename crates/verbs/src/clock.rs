//! Converts a card's ticks to the system's time, by reading both clocks together now and then.
//!
//! The clocks are read only while timestamps are in use, so other programs pay nothing.

use shunt_sys::realtime_nanos;

use crate::{Context, TickRate};

/// Readings are this fresh while timestamps are in use, which bounds the clocks' drift apart.
const REFRESH_NANOS: u64 = 90_000_000;
/// A conversion reads the clocks itself if the last reading is this old, because housekeeping has
/// not run.
const STALE_NANOS: u64 = 4 * REFRESH_NANOS;
/// A drift beyond what an oscillator and NTP can cause means that the system's clock was set.
const GREATEST_DRIFT: f64 = 0.001;
/// How many bits of a tick count matter. A bond keeps its member's number in the bits above.
pub const TICK_BITS: u32 = 56;

/// The card's counter, and `CLOCK_REALTIME` just after it was read.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    ticks: u64,
    nanos: u64,
}

impl Reading {
    /// Reads both clocks, if the card's can be read.
    pub fn of(context: &Context) -> Option<Self> {
        context.ticks().map(|ticks| Self { ticks, nanos: realtime_nanos() })
    }
}

/// The relation between a card's counter and the system's clock.
#[derive(Debug, Default)]
pub struct CardClock {
    nominal_period: f64,
    /// Nanoseconds per tick, between the last two readings.
    period: f64,
    unused_bits: u32,
    /// Taken at the start, so that even the first conversion knows the true period.
    first: Option<Reading>,
    latest: Option<Reading>,
    in_use: bool,
}

impl CardClock {
    /// Here and below, `read` takes a [`Reading`].
    pub fn new(rate: TickRate, read: impl FnMut() -> Option<Reading>) -> Self {
        let period = 1e6 / rate.kilohertz as f64;
        let unused_bits = rate.mask.leading_zeros().clamp(u64::BITS - TICK_BITS, u64::BITS - 1);
        let clock = Self { nominal_period: period, period, unused_bits, ..Self::default() };
        Self { first: clock.best_reading(read), ..clock }
    }

    /// The time since the counter started.
    pub fn own_nanos(&self, ticks: u64) -> u64 {
        (ticks as f64 * self.nominal_period) as u64
    }

    /// The system's time at `ticks`, which is no later than `now`.
    pub fn system_nanos(
        &mut self,
        ticks: u64,
        now: u64,
        read: impl FnMut() -> Option<Reading>,
    ) -> Option<u64> {
        self.in_use = true;
        self.refresh(now, STALE_NANOS, read);
        let latest = self.latest?;
        let later = self.ticks_between(latest.ticks, ticks) * self.period;
        latest.nanos.checked_add_signed(later as i64).map(|nanos| nanos.min(now))
    }

    /// Takes the next reading early, so that the program's own calls need not.
    pub fn maintain(&mut self, now: u64, read: impl FnMut() -> Option<Reading>) {
        if self.in_use && self.refresh(now, REFRESH_NANOS, read) {
            self.in_use = false;
        }
    }

    /// Returns whether a reading was due.
    fn refresh(&mut self, now: u64, age: u64, read: impl FnMut() -> Option<Reading>) -> bool {
        if self.latest.is_some_and(|latest| now.wrapping_sub(latest.nanos) < age) {
            return false;
        }
        let reading = self.best_reading(read);
        // Two readings that are close together would measure only their own error, not the period.
        let first = self.first.take().filter(|it| now.wrapping_sub(it.nanos) >= REFRESH_NANOS);
        let measured = self.latest.or(first).zip(reading).map(|(old, new)| {
            new.nanos.wrapping_sub(old.nanos) as f64 / self.ticks_between(old.ticks, new.ticks)
        });
        self.period = measured
            .filter(|period| (period / self.nominal_period - 1.0).abs() < GREATEST_DRIFT)
            .unwrap_or(self.period);
        self.latest = reading;
        true
    }

    fn best_reading(&self, read: impl FnMut() -> Option<Reading>) -> Option<Reading> {
        // An interrupt between the two reads can only make the system's time late, so the earliest
        // of three readings is the best.
        std::iter::from_fn(read).take(3).reduce(|best, next| {
            let expected = self.ticks_between(best.ticks, next.ticks) * self.nominal_period;
            if (next.nanos.wrapping_sub(best.nanos) as f64) < expected { next } else { best }
        })
    }

    fn ticks_between(&self, from: u64, to: u64) -> f64 {
        ((to.wrapping_sub(from) << self.unused_bits) as i64 >> self.unused_bits) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 1_700_000_000_000_000_000;
    const SECOND: u64 = 1_000_000_000;
    const MASK: u64 = (1 << 48) - 1;

    fn clock() -> CardClock {
        CardClock::new(TickRate { kilohertz: 250_000, mask: MASK }, || {
            Some(Reading { ticks: ticks_at(START), nanos: START })
        })
    }

    /// A counter that runs 50 ppm fast, and wraps soon after `START`.
    fn ticks_at(nanos: u64) -> u64 {
        let ticks = (nanos - START) / 4;
        (ticks + ticks / 20_000).wrapping_sub(1000) & MASK
    }

    fn convert(clock: &mut CardClock, arrival: u64, now: u64) -> u64 {
        let read = || Some(Reading { ticks: ticks_at(now), nanos: now });
        clock.system_nanos(ticks_at(arrival), now, read).unwrap()
    }

    #[test]
    fn two_readings_cancel_the_oscillators_error_across_a_wrap() {
        let mut clock = clock();
        assert_eq!(convert(&mut clock, START, START + 8000), START);
        let old = START + SECOND;
        assert!(convert(&mut clock, old, START + 5 * SECOND).abs_diff(old) < 10);
    }

    #[test]
    fn the_first_conversion_is_right_after_a_long_wait() {
        let old = START + SECOND;
        assert!(convert(&mut clock(), old, START + 5 * SECOND).abs_diff(old) < 10);
    }

    #[test]
    fn an_interrupted_reading_is_passed_over() {
        let mut readings = [(0, 900_000), (901_000, 0), (902_000, 70_000)]
            .into_iter()
            .map(|(at, delay)| Reading { ticks: ticks_at(START + at), nanos: START + at + delay });
        let time = clock().system_nanos(ticks_at(START), START + 1, || readings.next());
        assert!(time.unwrap().abs_diff(START) < 100);
    }

    #[test]
    fn setting_the_system_clock_does_not_change_the_rate() {
        let (mut clock, now) = (clock(), START + SECOND);
        convert(&mut clock, START, START);
        let read = || Some(Reading { ticks: ticks_at(now), nanos: now - 60 * SECOND });
        let time = clock.system_nanos(ticks_at(now - 4000), now - 60 * SECOND, read);
        assert!(time.unwrap().abs_diff(now - 60 * SECOND - 4000) < 10);
    }

    #[test]
    fn housekeeping_reads_the_card_only_while_timestamps_are_in_use() {
        let (mut clock, mut reads) = (clock(), 0);
        convert(&mut clock, START, START);
        for now in (1..10).map(|seconds| START + seconds * SECOND) {
            clock.maintain(now, || {
                reads += 1;
                Some(Reading { ticks: ticks_at(now), nanos: now })
            });
        }
        assert_eq!(reads, 3);
    }
}
