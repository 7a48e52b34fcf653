//! What a ConnectX-4 or later reads and writes: descriptors, completions, doorbells and commands.
//!
//! Everything that the card sees is big-endian, and each layout's offsets are checked at compile
//! time. This crate keeps no queue state; `shunt-qp-mgr` and `shunt-cq-mgr` do.

pub mod barrier;
mod clock;
pub mod cqe;
pub mod devx;
pub mod doorbell;
mod matching;
pub mod wqe;

pub use clock::ClockSnapshot;
pub use matching::HeaderMatch;

/// A queue's shape is one that no card has. The text names the part at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadGeometry(pub &'static str);

impl std::fmt::Display for BadGeometry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the driver reported an unusable {}", self.0)
    }
}

impl std::error::Error for BadGeometry {}
