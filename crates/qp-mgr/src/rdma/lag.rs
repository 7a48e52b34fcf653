//! Which physical port each of the process's rings sends from, under hardware LAG.
//!
//! The kernel deals ports out in turn to all programs, so one program's rings can all get the same.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Each ring's device and port, or 0. There is no lock that a `fork` could leave held.
static SEATS: [AtomicU64; 512] = [const { AtomicU64::new(0) }; 512];

/// One ring's place on a port.
pub(super) struct LagPort {
    /// Counted from 1.
    pub(super) number: u8,
    seat: Option<&'static AtomicU64>,
}

impl LagPort {
    /// Takes the one of a device's first `ports` with the fewest rings. The kernel's `choice` wins
    /// a tie, which spreads the first rings of different processes.
    pub(super) fn take(device: &str, ports: u8, choice: u8) -> Self {
        let mut hasher = DefaultHasher::new();
        device.hash(&mut hasher);
        let name = |port: u8| hasher.finish() << 8 | u64::from(port);
        let rings = |port| SEATS.iter().filter(|seat| seat.load(Relaxed) == name(port)).count();
        let number =
            (1..=ports).min_by_key(|&port| (rings(port), port != choice)).unwrap_or(choice);
        let is_taken =
            |seat: &&AtomicU64| seat.compare_exchange(0, name(number), Relaxed, Relaxed).is_ok();
        Self { number, seat: SEATS.iter().find(is_taken) }
    }
}

impl Drop for LagPort {
    fn drop(&mut self) {
        self.seat.inspect(|seat| seat.store(0, Relaxed));
    }
}
