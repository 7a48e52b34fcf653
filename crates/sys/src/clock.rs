//! Monotonic time in a few instructions.

use rustix::time::{ClockId, clock_gettime};

/// The longest that the processor's counter is trusted between readings of the kernel's clock.
const LONGEST_STRETCH_NANOS: u128 = 100_000_000;

/// `CLOCK_MONOTONIC`, interpolated with the processor's counter.
///
/// It calibrates itself as it is used: it extrapolates over at most a sixteenth of the span that it
/// has measured. A counter that jumps, in either direction, only causes a reading of the kernel's clock.
#[derive(Clone, Debug)]
pub struct Clock {
    base_ticks: u64,
    base_micros: u64,
    trusted_ticks: u64,
    /// Microseconds per tick, times 2^32.
    slope: u64,
    latest: u64,
    first_ticks: u64,
    first_nanos: u64,
}

impl Default for Clock {
    fn default() -> Self {
        let first_nanos = nanos(ClockId::Monotonic);
        Self {
            base_ticks: 0,
            base_micros: 0,
            trusted_ticks: 0,
            slope: 0,
            latest: 0,
            first_ticks: ticks(),
            first_nanos,
        }
    }
}

impl Clock {
    /// Microseconds of `CLOCK_MONOTONIC`, never less than before.
    #[inline(always)]
    pub fn now(&mut self) -> u64 {
        let elapsed = ticks().wrapping_sub(self.base_ticks);
        let now = if elapsed < self.trusted_ticks {
            self.base_micros + ((elapsed * self.slope) >> 32)
        } else {
            self.synchronise()
        };
        self.latest = self.latest.max(now);
        self.latest
    }

    /// The last value that [`now`](Self::now) gave.
    #[inline]
    pub fn latest(&self) -> u64 {
        self.latest
    }

    /// Never gives less than `now` again.
    pub fn catch_up(&mut self, now: u64) {
        self.latest = self.latest.max(now);
    }

    /// Microseconds of `CLOCK_MONOTONIC`, straight from the kernel.
    #[inline]
    pub fn exact() -> u64 {
        nanos(ClockId::Monotonic) / 1000
    }

    #[cold]
    fn synchronise(&mut self) -> u64 {
        let before = ticks();
        let now = nanos(ClockId::Monotonic);
        self.base_ticks = ticks();
        self.base_micros = now / 1000;
        self.trusted_ticks = 0;
        let Some(span_ticks) = self.base_ticks.checked_sub(self.first_ticks) else {
            (self.first_ticks, self.first_nanos) = (self.base_ticks, now);
            return self.base_micros;
        };
        // Being preempted between the two readings would skew the slope.
        let undisturbed = self.base_ticks.wrapping_sub(before) < span_ticks / 1024;
        if undisturbed && now > self.first_nanos {
            let (span_ticks, span_nanos) =
                (u128::from(span_ticks), u128::from(now - self.first_nanos));
            self.slope = ((span_nanos << 32) / (span_ticks * 1000)) as u64;
            self.trusted_ticks =
                (span_ticks / 16).min(span_ticks * LONGEST_STRETCH_NANOS / span_nanos) as u64;
        }
        self.base_micros
    }
}

/// Nanoseconds of `CLOCK_REALTIME`.
pub fn realtime_nanos() -> u64 {
    nanos(ClockId::Realtime)
}

#[inline]
fn nanos(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[inline]
fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: reading the counter has no side effect.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    {
        let ticks;
        // SAFETY: reading the counter has no side effect.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack)) };
        ticks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_kernels_clock_and_never_runs_backwards() {
        let (mut clock, mut previous) = (Clock::default(), 0);
        for _ in 0..200_000 {
            let (before, now, after) = (Clock::exact(), clock.now(), Clock::exact());
            assert!(now >= previous);
            assert!(before - 20_000 < now && now < after + 20_000, "{now} is far from {before}");
            previous = now;
        }
    }
}
