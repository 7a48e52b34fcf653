//! What the kernel knows about the network: links, addresses, routes, neighbours and connection
//! tracking.
//!
//! # Invariants
//! - Nothing here waits for an event. The kernel answers a netlink request inside the call that
//!   makes it, and every socket is non-blocking.
//! - Only the attributes that Shunt needs are decoded, so a newer kernel's additions do no harm.
//! - An object describes the network namespace in which it was opened; use it from there.
//! - IPv4-mapped addresses are accepted everywhere and never returned.

#![forbid(unsafe_code)]

mod bond;
mod conntrack;
mod diagnostics;
mod link;
pub mod message;
mod monitor;
mod neighbour;
pub mod netfilter;
mod prefix;
mod route;
pub mod socket;
mod timeouts;

pub use bond::{BondHash, BondMember, BondState};
pub use conntrack::{Conntrack, Entry};
pub use diagnostics::{Diagnostics, KernelSocket};
pub use link::{BondMode, Link, LinkKind};
pub use monitor::{Change, Monitor};
pub use prefix::Prefix;
pub use route::{Route, RouteKind, RouteQuery};
pub use timeouts::Timeouts;

use std::os::fd::{AsFd, BorrowedFd};

use shunt_sys::Result;
use socket::Socket;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// An IPoIB address: a byte of flags, a queue pair's number and a GID (RFC 4391 §9.1.1).
pub type IpoibAddress = [u8; 20];

/// Asks the kernel about links, addresses, routes and neighbours.
pub struct Netlink {
    socket: Socket,
    defaults: route::Defaults,
}

impl Netlink {
    /// Opens a routing socket in the calling thread's network namespace. Needs no privilege.
    pub fn open() -> Result<Self> {
        Ok(Self { socket: Socket::open(socket::ROUTE)?, defaults: Default::default() })
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
