//! What is judged, and why it may be refused.

use std::net::{IpAddr, SocketAddr};

/// Whose packets are judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Those that this host receives.
    In,
    /// Those that it sends.
    Out,
}

/// The steady packets of a flow: UDP datagrams, or TCP segments with ACK and without SYN, FIN or
/// RST. They have no IP options or extension headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    /// The IP protocol number.
    pub protocol: u8,
    /// Never IPv4-mapped. For received multicast it is the group. The wildcard address stands for
    /// every address, and port 0 for every port.
    pub local: SocketAddr,
    /// `None` stands for every address: the flow passes only if all of them do.
    pub remote_ip: Option<IpAddr>,
    /// `None` stands for every port.
    pub remote_port: Option<u16>,
    /// The index of the interface that it uses.
    pub interface: u32,
    /// Some of its datagrams cross that interface in fragments.
    pub is_fragmented: bool,
    /// The socket's `SO_MARK`. This and the fields below describe what it sends.
    pub mark: u32,
    /// The socket's owner.
    pub uid: u32,
    /// The owner's group.
    pub gid: u32,
    /// `IP_TOS` or `IPV6_TCLASS`.
    pub tos: u8,
}

impl Flow {
    /// One with any remote end, whose socket is root's and has no options.
    pub fn new(protocol: u8, local: SocketAddr, interface: u32) -> Self {
        let (remote_ip, remote_port, is_fragmented, mark, uid, gid, tos) = Default::default();
        Self {
            protocol,
            local,
            remote_ip,
            remote_port,
            interface,
            is_fragmented,
            mark,
            uid,
            gid,
            tos,
        }
    }
}

/// What connection tracking knows of the flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    /// Any state: new, established, invalid or untracked. NAT chains are judged too, and a
    /// translation that the flow could reach is an objection.
    Any,
    /// No entry: UDP is new, and TCP is new or invalid. NAT chains are judged too.
    Missing,
    /// NAT chains are skipped, as the kernel skips them. The caller checks `translated`.
    Entry(shunt_netlink::Entry),
}

/// Why a flow must stay on the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    /// What would happen to its packets.
    pub kind: ObjectionKind,
    /// For people, at most 120 bytes, in the words of the tool that would list it. For example
    /// `nft inet filter input handle 7 (limit)` or `tc qdisc tbf 8001: on wire0`.
    pub rule: String,
}

/// What would happen to a flow's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectionKind {
    /// Every packet is dropped or rejected.
    Drops,
    /// The verdict may differ from packet to packet, the packets are changed, copied, queued or
    /// shaped, or the rule (or the whole rule set) is not understood.
    Varies,
    /// Their addresses or ports may be translated.
    Translates,
    /// An IPsec policy may select them.
    Ipsec,
}

impl Objection {
    const LONGEST: usize = 120;

    /// Names can be very long. The middle is what gets cut, because the end identifies the rule.
    pub(crate) fn new(kind: ObjectionKind, rule: String) -> Self {
        const KEPT: usize = (Objection::LONGEST - "...".len()) / 2;
        if rule.len() <= Self::LONGEST {
            return Self { kind, rule };
        }
        let head = (0..=KEPT).rev().find_map(|end| rule.get(..end));
        let tail = (rule.len() - KEPT..=rule.len()).find_map(|start| rule.get(start..));
        Self { kind, rule: format!("{}...{}", head.unwrap_or_default(), tail.unwrap_or_default()) }
    }

    pub(crate) fn varies(rule: String) -> Self {
        Self::new(ObjectionKind::Varies, rule)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_loses_its_middle() {
        let rule = Objection::varies(format!("nft ip {} handle 7", "é".repeat(200))).rule;
        assert!(rule.len() <= 120 && rule.starts_with("nft ip é") && rule.ends_with("é handle 7"));
    }
}
