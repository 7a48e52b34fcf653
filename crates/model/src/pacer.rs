//! A send queue's rate limit.

use shunt_device::Pacing;
use shunt_sys::Clock;

/// Spaces a send queue's frames.
#[derive(Debug)]
pub(crate) struct Pacer {
    limit: Pacing,
    /// When the rate allows the next frame to leave, in nanoseconds.
    paid_until: u64,
    /// Whether a frame is waiting. If so, the time between steps counts as credit for it.
    waiting: bool,
}

impl Pacer {
    pub(crate) fn new(limit: Pacing) -> Self {
        Self { limit, paid_until: 0, waiting: false }
    }

    pub(crate) fn admits(&mut self) -> bool {
        let now = Clock::exact() * 1000;
        if !self.waiting {
            self.paid_until = self.paid_until.max(now);
        }
        let admitted = self.paid_until <= now + self.nanos_for(self.limit.burst as usize);
        self.waiting |= !admitted;
        admitted
    }

    pub(crate) fn charge(&mut self, frame_len: usize) {
        self.paid_until += self.nanos_for(frame_len);
    }

    /// Notes that the queue is empty, so that idle time earns no credit.
    pub(crate) fn rest(&mut self) {
        self.waiting = false;
    }

    fn nanos_for(&self, bytes: usize) -> u64 {
        bytes as u64 * 8_000_000 / u64::from(self.limit.kilobits_per_second.max(1))
    }
}
