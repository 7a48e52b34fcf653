//! Fuzz targets: each turns bytes into input for one parser or state machine, and panics if an
//! invariant breaks.
//!
//! A target builds sound input and then damages it, so random bytes get as far as a fuzzer's
//! corpus would. It returns whether the input was accepted, which the seeded tests count to show
//! that both outcomes are reached.

mod completions;
mod frames;
mod handshake;
mod input;
mod local;
mod meeting;
mod rules;
mod settings;
mod stats;
mod tcp;
mod watcher;

pub use completions::completions;
pub use frames::frames;
pub use handshake::handshake;
pub use local::local;
pub use meeting::meeting;
pub use rules::rules;
pub use settings::settings;
pub use stats::stats;
pub use tcp::tcp;
pub use watcher::watcher;
