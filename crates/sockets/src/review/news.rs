//! The announcements that a stack's rings and its table of neighbours must follow.

use std::net::IpAddr;

use shunt_netlink::{Link, Mac};

use crate::network::Neighbour;

#[derive(Debug, Default)]
pub(crate) struct News {
    /// Announcements were lost, so anything may have changed.
    pub(crate) is_incomplete: bool,
    /// The interfaces that have changed, or whose addresses have.
    pub(crate) interfaces: Vec<u32>,
    /// A bond or one of its members has changed.
    pub(crate) is_about_bond: bool,
    /// Each with its Ethernet address, if it has a valid one.
    pub(crate) neighbours: Vec<(Neighbour, Option<Mac>)>,
}

impl News {
    pub(super) fn is_empty(&self) -> bool {
        !self.is_incomplete && self.interfaces.is_empty() && self.neighbours.is_empty()
    }

    /// Whether a ring on `interface` may be affected.
    pub(crate) fn concerns(&self, interface: u32) -> bool {
        self.is_incomplete || self.is_about_bond || self.interfaces.contains(&interface)
    }
}

/// An interface as it is now.
pub(crate) struct LinkState {
    pub(crate) interface: u32,
    /// `None` if it is gone.
    pub(crate) link: Option<Link>,
    pub(crate) addresses: Vec<IpAddr>,
}
