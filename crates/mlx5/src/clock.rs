//! Converts a completion's timestamp to nanoseconds.

/// The kernel's latest reading of the card's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockSnapshot {
    /// The time of the reading.
    pub nanos: u64,
    /// The tick counter at that time.
    pub ticks: u64,
    /// The part of a nanosecond left over, scaled by 2^`shift`.
    pub fraction: u64,
    /// Nanoseconds per tick, scaled by 2^`shift`.
    pub multiplier: u32,
    /// The scale.
    pub shift: u32,
    /// The tick counter's significant bits.
    pub mask: u64,
}

impl ClockSnapshot {
    /// The time at which the counter read `ticks`, taken as the nearest such moment.
    pub fn nanos_at(&self, ticks: u64) -> u64 {
        let scaled = |ticks: u64| u128::from(ticks & self.mask) * u128::from(self.multiplier);
        let unscaled = |value: u128| value.checked_shr(self.shift).unwrap_or(0) as u64;
        let ahead = ticks.wrapping_sub(self.ticks);
        if ahead & self.mask <= self.mask / 2 {
            self.nanos.wrapping_add(unscaled(scaled(ahead) + u128::from(self.fraction)))
        } else {
            let behind = scaled(ahead.wrapping_neg()).saturating_sub(self.fraction.into());
            self.nanos.wrapping_sub(unscaled(behind))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MASK: u64 = (1 << 41) - 1;
    /// Four nanoseconds per tick, ten ticks before the counter wraps.
    const CLOCK: ClockSnapshot = ClockSnapshot {
        nanos: 1 << 50,
        ticks: MASK - 9,
        fraction: 0,
        multiplier: 4 << 23,
        shift: 23,
        mask: MASK,
    };

    #[test]
    fn ticks_convert_on_both_sides_of_the_reading_and_across_the_wrap() {
        assert_eq!(CLOCK.nanos_at(5), CLOCK.nanos + 60);
        assert_eq!(CLOCK.nanos_at(MASK - 19), CLOCK.nanos - 40);
    }

    #[test]
    fn a_stale_reading_does_not_overflow() {
        assert_eq!(CLOCK.nanos_at(CLOCK.ticks + MASK / 2), CLOCK.nanos + 4 * (MASK / 2));
    }
}
