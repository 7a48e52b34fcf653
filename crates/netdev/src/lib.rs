//! Devices for any Ethernet interface: [`PacketDevice`] and [`XdpDevice`].
//!
//! # Invariants
//! - A single decision settles each arriving packet. So while rules change, no packet of an
//!   exclusive flow goes to both the device and the kernel, or to neither.
//! - Everything that a device installs in the kernel belongs to a descriptor, and is removed when
//!   that closes. A leased ring's rules are removed by its dispatcher, a moment later.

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
mod xdp;

pub use config::Config;
pub use error::OpenError;
pub use keep_alive::unsteer_through;
pub use packet::{Launcher, PacketDevice, RawSocket, dispatch};
pub use xdp::XdpDevice;
