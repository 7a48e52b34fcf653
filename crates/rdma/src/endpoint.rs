//! What the two ends of a connection tell each other.

use std::fmt;
use std::net::Ipv6Addr;

use shunt_verbs::{GlobalPath, Mtu, Path, Peering};

use crate::{Error, Result};

/// A port's link protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// InfiniBand.
    InfiniBand = 0,
    /// RDMA in Ethernet frames.
    RoceV1 = 1,
    /// RDMA in UDP.
    RoceV2 = 2,
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Its port's link protocol.
    pub fabric: Fabric,
    /// The port's LID; 0 on RoCE.
    pub lid: u16,
    /// The port's GID.
    pub gid: Ipv6Addr,
    /// Whether packets to it need a global route header, and not only its LID.
    pub needs_gid: bool,
    /// The largest MTU that it accepts. A connection has the lesser of its ends'.
    pub mtu: Mtu,
    /// The most RDMA READs that it can have under way.
    pub reads: u8,
    /// Its queue pair's number.
    pub queue: u32,
    /// The first packet sequence number that it sends.
    pub psn: u32,
}

impl Endpoint {
    /// Queue pair and sequence numbers have 24 bits.
    pub(crate) const LARGEST_NUMBER: u32 = 0xff_ffff;

    /// How this end, on `port` and with the GID at `source_index`, reaches `peer`.
    pub fn peering(&self, port: u8, source_index: u8, peer: &Self) -> Result<Peering> {
        if peer.queue.max(peer.psn) > Self::LARGEST_NUMBER || peer.reads == 0 {
            return Err(Error::Peer("described a queue pair that cannot exist".into()));
        }
        if self.protocol() != peer.protocol() {
            let (ours, theirs) = (self.protocol(), peer.protocol());
            return Err(Error::Peer(format!(
                "speaks {theirs} and this end {ours}; choose ports and GID indexes that agree"
            )));
        }
        let global = GlobalPath { gid: peer.gid, source_index };
        let global = (self.needs_gid || peer.needs_gid).then_some(global);
        Ok(Peering {
            path: Path { port, lid: peer.lid, global },
            mtu: self.mtu.min(peer.mtu),
            remote_queue: peer.queue,
            send_psn: self.psn,
            receive_psn: peer.psn,
            // Cards round this to a power of two. Round it here, so that both ends use the same
            // value.
            reads: 1 << self.reads.min(peer.reads).ilog2(),
        })
    }

    fn protocol(&self) -> String {
        match (self.fabric, self.gid.to_ipv4_mapped()) {
            (Fabric::RoceV2, Some(_)) => "RoCE v2 over IPv4".into(),
            (Fabric::RoceV2, None) => "RoCE v2 over IPv6".into(),
            (fabric, _) => fabric.to_string(),
        }
    }
}
