//! Interfaces and their addresses (`linux/if_link.h`, `linux/if_addr.h`).

use std::net::IpAddr;

use shunt_sys::Result;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::message::{self, AF_INET6, Attributes, NLM_F_DUMP, Request};
use crate::{Mac, Netlink};

const RTM_GETLINK: u16 = 18;
const RTM_GETADDR: u16 = 22;
const RTM_GETMULTICAST: u16 = 58;

const IFLA_ADDRESS: u16 = 1;
const IFLA_IFNAME: u16 = 3;
pub(crate) const IFLA_MTU: u16 = 4;
const IFLA_LINK: u16 = 5;
pub(crate) const IFLA_MASTER: u16 = 10;
pub(crate) const IFLA_LINKINFO: u16 = 18;
const IFLA_AF_SPEC: u16 = 26;
const IFLA_EXT_MASK: u16 = 29;
const IFLA_LINK_NETNSID: u16 = 37;
const IFLA_INFO_KIND: u16 = 1;
pub(crate) const IFLA_INFO_DATA: u16 = 2;
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const IFLA_BOND_MODE: u16 = 1;
const IFLA_BOND_ACTIVE_SLAVE: u16 = 2;
const IFLA_INET6_CONF: u16 = 2;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

const IFF_UP: u32 = 0x1;
const IFF_RUNNING: u32 = 0x40;
const IFF_MASTER: u32 = 0x400;
const IFF_SLAVE: u32 = 0x800;
const ARPHRD_ETHER: u16 = 1;
const ARPHRD_INFINIBAND: u16 = 32;
const ARPHRD_LOOPBACK: u16 = 772;
const ETH_P_8021Q: [u8; 2] = [0x81, 0x00];

const IFA_ADDRESS: u16 = 1;
const IFA_LOCAL: u16 = 2;
const IFA_MULTICAST: u16 = 7;
const IFA_F_OPTIMISTIC: u8 = 0x04;
const IFA_F_DADFAILED: u8 = 0x08;
const IFA_F_TENTATIVE: u8 = 0x40;

/// The kinds of link that encapsulate or encrypt what is sent through them.
const TUNNELS: &str = "bareudp erspan geneve gre gretap gtp ip6erspan ip6gre ip6gretap ip6tnl \
                       ipip macsec ovpn sit vti vti6 vxlan wireguard xfrm";

/// A network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    /// The interface index.
    pub index: u32,
    /// The interface name.
    pub name: String,
    /// The Ethernet address; zero if the link has another kind of address, or none.
    pub mac: Mac,
    /// The largest IP packet that it carries.
    pub mtu: u32,
    /// Whether it is administratively up.
    pub up: bool,
    /// Whether it is administratively up and has a carrier.
    pub running: bool,
    /// What it is.
    pub kind: LinkKind,
    /// The bond, bridge or VRF that it belongs to.
    pub master: Option<u32>,
}

/// What an interface is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// It carries plain Ethernet frames: a NIC, veth, bridge, macvlan or tap.
    Ethernet,
    /// The loopback interface.
    Loopback,
    /// IP over InfiniBand.
    Infiniband,
    /// An 802.1Q VLAN.
    Vlan {
        /// The VLAN identifier.
        id: u16,
        /// The interface that carries the tagged frames; `None` if it is in another namespace.
        parent: Option<u32>,
    },
    /// A bond. Its members name it as their `master`.
    Bond {
        /// How it spreads traffic.
        mode: BondMode,
        /// The member that carries the traffic, in the modes that have one.
        active: Option<u32>,
    },
    /// It encapsulates or encrypts what is sent through it.
    Tunnel,
    /// Anything else.
    Other,
}

/// How a bond spreads traffic over its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BondMode {
    /// `active-backup`: one member at a time.
    ActiveBackup,
    /// `balance-xor`: by a hash of each flow.
    Xor,
    /// `802.3ad`: by a hash of each flow, over the members that LACP has agreed on.
    Lacp,
    /// `balance-rr`: each frame on the next member.
    RoundRobin,
    /// Broadcast or adaptive balancing.
    Other,
}

/// An interface's `net.ipv6.conf` settings: the start of the `DEVCONF_*` array.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct Ipv6Settings {
    _forwarding: u32,
    pub(crate) hop_limit: u32,
    pub(crate) mtu: u32,
}

/// `struct ifinfomsg`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct LinkHeader {
    family: u8,
    padding: u8,
    hardware: u16,
    pub(crate) index: u32,
    flags: u32,
    changed: u32,
}

impl LinkHeader {
    pub(crate) fn is_bonded(&self) -> bool {
        self.flags & (IFF_MASTER | IFF_SLAVE) != 0
    }
}

/// `struct ifaddrmsg`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AddressHeader {
    family: u8,
    prefix_len: u8,
    flags: u8,
    scope: u8,
    index: u32,
}

impl Netlink {
    /// Every interface.
    pub fn links(&mut self) -> Result<Vec<Link>> {
        self.socket.dump(&mut link_request(NLM_F_DUMP, 0), parse_link)
    }

    /// One interface, or `NODEV`.
    pub fn link(&mut self, index: u32) -> Result<Link> {
        self.socket.get(&mut link_request(0, index), parse_link)
    }

    /// Its MTU alone, which is much quicker to find in the reply.
    pub(crate) fn mtu(&mut self, index: u32) -> Result<u32> {
        let parse = |body: &[u8]| message::split::<LinkHeader>(body)?.1.get(IFLA_MTU);
        self.socket.get(&mut link_request(0, index), parse)
    }

    /// An interface's addresses, except those for which duplicate address detection is pending or
    /// has failed.
    pub fn addresses(&mut self, index: u32) -> Result<Vec<IpAddr>> {
        let mut request = Request::new(RTM_GETADDR, NLM_F_DUMP, AddressHeader::default());
        self.socket.dump(&mut request, |body| {
            let (header, attributes) = message::split::<AddressHeader>(body)?;
            let pending = header.flags & (IFA_F_TENTATIVE | IFA_F_OPTIMISTIC) == IFA_F_TENTATIVE;
            if header.index != index || pending || header.flags & IFA_F_DADFAILED != 0 {
                return None;
            }
            // On a point-to-point link, IFA_ADDRESS is the peer's.
            attributes.address(IFA_LOCAL).or_else(|| attributes.address(IFA_ADDRESS))
        })
    }

    pub(crate) fn ipv6_settings(&mut self, index: u32) -> Result<Ipv6Settings> {
        self.socket.get(&mut link_request(0, index), |body| {
            let (_, attributes) = message::split::<LinkHeader>(body)?;
            attributes.nested(IFLA_AF_SPEC).nested(AF_INET6.into()).get(IFLA_INET6_CONF)
        })
    }

    /// The IPv6 groups that this host has joined on an interface.
    pub(crate) fn ipv6_groups(&mut self, index: u32) -> Result<Vec<IpAddr>> {
        let header = AddressHeader { family: AF_INET6, ..AddressHeader::default() };
        self.socket.dump(&mut Request::new(RTM_GETMULTICAST, NLM_F_DUMP, header), |body| {
            let (header, attributes) = message::split::<AddressHeader>(body)?;
            attributes.address(IFA_MULTICAST).filter(|_| header.index == index)
        })
    }
}

pub(crate) fn interface_of_address(body: &[u8]) -> Option<u32> {
    Some(message::split::<AddressHeader>(body)?.0.index)
}

pub(crate) fn group_of_membership(body: &[u8]) -> Option<IpAddr> {
    message::split::<AddressHeader>(body)?.1.address(IFA_MULTICAST)
}

pub(crate) fn link_request(flags: u16, index: u32) -> Request {
    let mut request = Request::new(RTM_GETLINK, flags, LinkHeader { index, ..Default::default() });
    request.put(IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS);
    request
}

pub(crate) fn parse_link(body: &[u8]) -> Option<Link> {
    let (header, attributes) = message::split::<LinkHeader>(body)?;
    Some(Link {
        index: header.index,
        name: String::from_utf8_lossy(attributes.text(IFLA_IFNAME)?).into_owned(),
        mac: attributes.mac(IFLA_ADDRESS).unwrap_or_default(),
        mtu: attributes.get(IFLA_MTU)?,
        up: header.flags & IFF_UP != 0,
        running: header.flags & IFF_RUNNING != 0,
        kind: parse_kind(header.hardware, attributes).unwrap_or(LinkKind::Other),
        master: attributes.get(IFLA_MASTER).filter(|&index| index != 0),
    })
}

fn parse_kind(hardware: u16, attributes: Attributes<'_>) -> Option<LinkKind> {
    let info = attributes.nested(IFLA_LINKINFO);
    let data = info.nested(IFLA_INFO_DATA);
    let driver = info.text(IFLA_INFO_KIND).unwrap_or_default();
    Some(match (driver, hardware) {
        (b"vlan", _) if data.get(IFLA_VLAN_PROTOCOL) == Some(ETH_P_8021Q) => {
            let is_here = attributes.bytes(IFLA_LINK_NETNSID).is_none();
            let parent = attributes.get(IFLA_LINK).filter(|_| is_here);
            LinkKind::Vlan { id: data.get(IFLA_VLAN_ID)?, parent }
        }
        (b"bond", _) => {
            let mode = match data.get::<u8>(IFLA_BOND_MODE)? {
                0 => BondMode::RoundRobin,
                1 => BondMode::ActiveBackup,
                2 => BondMode::Xor,
                4 => BondMode::Lacp,
                _ => BondMode::Other,
            };
            LinkKind::Bond { mode, active: data.get(IFLA_BOND_ACTIVE_SLAVE) }
        }
        (b"vlan" | b"vrf", _) => LinkKind::Other,
        _ if TUNNELS.split(' ').any(|name| name.as_bytes() == driver) => LinkKind::Tunnel,
        (_, ARPHRD_ETHER) => LinkKind::Ethernet,
        (_, ARPHRD_LOOPBACK) => LinkKind::Loopback,
        (_, ARPHRD_INFINIBAND) => LinkKind::Infiniband,
        (b"tun", _) => LinkKind::Tunnel,
        _ => LinkKind::Other,
    })
}

/// Not every kernel can make VLANs and bonds, so these tests write the messages themselves.
#[cfg(test)]
mod tests {
    use super::*;

    fn kind_of(driver: [u8; 5], data: impl FnOnce(&mut Request) -> &mut Request) -> LinkKind {
        let header = LinkHeader { hardware: ARPHRD_ETHER, index: 9, ..Default::default() };
        let mut link = Request::new(RTM_GETLINK, 0, header);
        link.put(IFLA_IFNAME, *b"x\0").put(IFLA_MTU, 1500u32).put(IFLA_LINK, 4u32);
        link.nest(IFLA_LINKINFO, |info| {
            info.put(IFLA_INFO_KIND, driver).nest(IFLA_INFO_DATA, data)
        });
        let (_, body) = message::messages(link.seal(0)).next().unwrap();
        parse_link(body).unwrap().kind
    }

    #[test]
    fn only_an_802_1q_tag_makes_a_vlan() {
        let tagged = |protocol: [u8; 2]| {
            kind_of(*b"vlan\0", |data| {
                data.put(IFLA_VLAN_PROTOCOL, protocol).put(IFLA_VLAN_ID, 100u16)
            })
        };
        assert_eq!(tagged([0x81, 0x00]), LinkKind::Vlan { id: 100, parent: Some(4) });
        assert_eq!(tagged([0x88, 0xa8]), LinkKind::Other);
    }

    #[test]
    fn a_bond_names_its_mode_and_active_member() {
        let kind = kind_of(*b"bond\0", |data| {
            data.put(IFLA_BOND_MODE, 1u8).put(IFLA_BOND_ACTIVE_SLAVE, 3u32)
        });
        assert_eq!(kind, LinkKind::Bond { mode: BondMode::ActiveBackup, active: Some(3) });
    }
}
