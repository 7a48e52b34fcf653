//! A bond's members, and how it chooses among them (`linux/if_link.h`, `linux/if_bonding.h`).

use shunt_sys::Result;

use crate::Netlink;
use crate::link::{self, IFLA_INFO_DATA, IFLA_LINKINFO, IFLA_MASTER, LinkHeader};
use crate::message::{self, NLM_F_DUMP};

const IFLA_INFO_SLAVE_KIND: u16 = 4;
const IFLA_INFO_SLAVE_DATA: u16 = 5;
const IFLA_BOND_XMIT_HASH_POLICY: u16 = 14;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const IFLA_BOND_SLAVE_MII_STATUS: u16 = 2;
const BOND_STATE_ACTIVE: u8 = 0;
const BOND_LINK_UP: u8 = 0;

/// A bond's current state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BondState {
    /// The fields that the bond hashes to choose a frame's member.
    pub hash: BondHash,
    /// Its members, in the order of their indices.
    pub members: Vec<BondMember>,
}

/// An interface in a bond.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BondMember {
    /// The interface index.
    pub index: u32,
    /// Whether the kernel sends on it: its link is up and, under LACP, the partner has agreed.
    pub carries: bool,
}

/// What `xmit_hash_policy` looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BondHash {
    /// Ethernet addresses.
    Link,
    /// Ethernet and IP addresses.
    Network,
    /// IP addresses and ports.
    Transport,
    /// The VLAN and the sender's Ethernet address, which are the same for a whole interface.
    Source,
}

impl Netlink {
    /// The bond with this index, or `NODEV`.
    pub fn bond(&mut self, index: u32) -> Result<BondState> {
        let hash = self.socket.get(&mut link::link_request(0, index), parse_hash)?;
        let mut request = link::link_request(NLM_F_DUMP, 0);
        let mut members = self.socket.dump(request.put(IFLA_MASTER, index), parse_member)?;
        members.sort_by_key(|member| member.index);
        Ok(BondState { hash, members })
    }
}

fn parse_hash(body: &[u8]) -> Option<BondHash> {
    let data = message::split::<LinkHeader>(body)?.1.nested(IFLA_LINKINFO).nested(IFLA_INFO_DATA);
    Some(match data.get::<u8>(IFLA_BOND_XMIT_HASH_POLICY) {
        Some(1 | 4) => BondHash::Transport,
        Some(2 | 3) => BondHash::Network,
        Some(5) => BondHash::Source,
        _ => BondHash::Link,
    })
}

fn parse_member(body: &[u8]) -> Option<BondMember> {
    let link = link::parse_link(body)?;
    let info = message::split::<LinkHeader>(body)?.1.nested(IFLA_LINKINFO);
    let data = info.nested(IFLA_INFO_SLAVE_DATA);
    let is_held_back = info.text(IFLA_INFO_SLAVE_KIND) == Some(b"bond")
        && (data.get(IFLA_BOND_SLAVE_STATE), data.get(IFLA_BOND_SLAVE_MII_STATUS))
            != (Some(BOND_STATE_ACTIVE), Some(BOND_LINK_UP));
    Some(BondMember { index: link.index, carries: link.running && !is_held_back })
}
