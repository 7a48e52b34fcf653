//! The flows that a device can be asked to steer.

use std::net::{IpAddr, SocketAddr};

/// A transport protocol, by its IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Protocol {
    /// TCP.
    Tcp = 6,
    /// UDP.
    Udp = 17,
}

/// The arriving packets that one rule matches. It never matches an IP fragment.
///
/// Addresses are as on the wire: never IPv4-mapped, never a wildcard, and both of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    /// The transport protocol.
    pub protocol: Protocol,
    /// The packets' destination address and port.
    pub local: (IpAddr, u16),
    /// Their source; `None` matches any. A rule with a source wins over one without.
    pub remote: Option<(IpAddr, u16)>,
}

impl FlowKey {
    /// The flow of packets from `remote`, or from anywhere, to `local`. Unmaps IPv4-mapped addresses.
    pub fn new(protocol: Protocol, local: SocketAddr, remote: Option<SocketAddr>) -> Self {
        let on_wire = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        Self { protocol, local: on_wire(local), remote: remote.map(on_wire) }
    }
}

/// Who gets a steered packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// The device alone: the kernel's protocols never see it.
    Exclusive,
    /// The device, and also the kernel and other devices that steer the same flow (multicast).
    Shared,
}
