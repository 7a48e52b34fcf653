//! Devices for any Ethernet interface: [`PacketDevice`] and [`XdpDevice`].
//!
//! # Invariants
//! - One decision settles each arriving packet, so while rules change no packet of an exclusive
//!   flow goes to both the device and the kernel, or to neither.
//! - All that a device puts in the kernel hangs on descriptors, and vanishes when they close.

mod bpf;
mod classifier;
mod config;
mod error;
mod gauge;
mod keep_alive;
mod link;
mod packet;
mod prefetch;
mod rules;
mod wake;
mod xdp;

pub use config::Config;
pub use error::OpenError;
pub use keep_alive::unsteer_through;
pub use packet::PacketDevice;
pub use xdp::XdpDevice;

/// How long a device waits for its frames to leave.
const SEND_PATIENCE: std::time::Duration = std::time::Duration::from_millis(500);
