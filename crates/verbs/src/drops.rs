//! Counting the frames that a card drops for want of a receive buffer.
//!
//! The driver has one count for all of a port's queues, and reading it takes a firmware command. So
//! it is read only after this queue has been full, and it may then include other programs' drops.

use shunt_device::{Errand, SlowReading};
use shunt_sys::file;

use crate::{Port, Sysfs};

/// The driver answers from a cache, so the count is read a few more times after the queue was full.
const READINGS: u8 = 5;

/// A running count of one queue's drops.
#[derive(Debug)]
pub struct DropCount {
    reading: SlowReading<Option<u64>>,
    /// `None` if the driver has no such count.
    last_reading: Option<u64>,
    readings_left: u8,
    total: u64,
}

impl DropCount {
    /// Starts to count on `port`.
    pub fn new(port: &Port) -> Self {
        let path = Sysfs::default().out_of_buffer(port);
        let mut reading = SlowReading::new(move || file::read_text(&path).ok()?.parse().ok());
        reading.ask();
        Self { last_reading: reading.take().flatten(), reading, readings_left: 0, total: 0 }
    }

    /// The drops so far.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// `was_full` says whether the queue has been out of buffers since the last call.
    pub fn update(&mut self, was_full: bool) {
        self.readings_left = if was_full { READINGS } else { self.readings_left.saturating_sub(1) };
        let Some(before) = self.last_reading else { return };
        if self.readings_left != 0 {
            self.reading.ask();
        }
        if let Some(now) = self.reading.take().flatten() {
            // The card's count has 32 bits.
            self.total += u64::from(now.wrapping_sub(before) as u32);
            self.last_reading = Some(now);
        }
    }

    /// As [`SlowReading::errand`].
    pub fn errand(&mut self) -> Option<Errand> {
        self.reading.errand()
    }
}
