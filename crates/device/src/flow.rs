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

/// The arriving packets that one rule matches. Only a [group's](Self::group) matches IP fragments,
/// unless [asked to](crate::Device::steer_fragments).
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

    /// The packets to a multicast group that rules for its ports miss: fragments, and packets with
    /// IP options or extension headers. With [`whole_groups`](crate::Capabilities::whole_groups) it
    /// is every packet to the group. It matches only Ethernet multicast, and must be shared.
    pub fn group(address: IpAddr) -> Self {
        Self { protocol: Protocol::Udp, local: (address, 0), remote: None }
    }

    /// Whether [`group`](Self::group) made it.
    pub fn is_group(&self) -> bool {
        self.local.0.is_multicast() && *self == Self::group(self.local.0)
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

/// The Ethernet address of a multicast group (RFC 1112 §6.4, RFC 2464 §7).
pub fn multicast_mac(group: IpAddr) -> [u8; 6] {
    match group.to_canonical() {
        IpAddr::V4(group) => {
            let [_, b, c, d] = group.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}
