//! The route that the kernel would give a packet (`linux/rtnetlink.h`).

use std::collections::BTreeMap;
use std::net::IpAddr;

use rustix::net::{AddressFamily, sockopt};
use shunt_sys::{Errno, HiddenFd, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::message::{self, AF_INET, AF_INET6, Request};
use crate::socket::blank_udp;
use crate::{Netlink, Prefix};

const RTM_GETROUTE: u16 = 26;

const RTA_DST: u16 = 1;
const RTA_SRC: u16 = 2;
const RTA_OIF: u16 = 4;
const RTA_GATEWAY: u16 = 5;
const RTA_PREFSRC: u16 = 7;
const RTA_METRICS: u16 = 8;
const RTA_MARK: u16 = 16;
const RTA_VIA: u16 = 18;
const RTA_ENCAP_TYPE: u16 = 21;
const RTA_UID: u16 = 25;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTAX_MTU: u16 = 2;
const RTAX_HOPLIMIT: u16 = 10;

const RTN_UNICAST: u8 = 1;
const RTN_LOCAL: u8 = 2;
const RTN_BROADCAST: u8 = 3;
const RTN_ANYCAST: u8 = 4;
const RTN_MULTICAST: u8 = 5;
const RTCF_LOCAL: u32 = 0x8000_0000;

/// The bits of the traffic class that routing ignores.
const ECN_MASK: u8 = 0x3;

/// Everything about a packet that routing rules and multipath hashing can look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouteQuery {
    /// Where the packet goes.
    pub destination: IpAddr,
    /// The address that the socket is bound to; `None` or a wildcard lets the kernel choose.
    pub source: Option<IpAddr>,
    /// The IP protocol number, TCP's or UDP's; 0 if it does not matter.
    pub protocol: u8,
    /// The source port; 0 for none.
    pub source_port: u16,
    /// The destination port; 0 for none.
    pub destination_port: u16,
    /// The interface that the socket is bound to, its multicast interface, or a scope identifier.
    pub interface: Option<u32>,
    /// `SO_MARK`.
    pub mark: u32,
    /// `IP_TOS` or `IPV6_TCLASS`.
    pub tos: u8,
    /// The socket's owner; `None` is the calling user.
    pub uid: Option<u32>,
}

impl RouteQuery {
    /// A query that gives nothing but the destination.
    pub fn to(destination: IpAddr) -> Self {
        Self {
            destination,
            source: None,
            protocol: 0,
            source_port: 0,
            destination_port: 0,
            interface: None,
            mark: 0,
            tos: 0,
            uid: None,
        }
    }
}

/// How the kernel would send a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The interface that it leaves by.
    pub interface: u32,
    /// Its source address; the wildcard if the interface has none to offer.
    pub source: IpAddr,
    /// The gateway, or else the destination. An IPv4 route may have an IPv6 gateway.
    pub next_hop: IpAddr,
    /// The smallest of the learnt path MTU, the route's MTU and the interface's. The kernel sends
    /// no notification when it learns a path MTU, so only another query shows it.
    pub mtu: u32,
    /// The TTL or hop limit of unicast packets: the route's, or else the system's default.
    pub hop_limit: u8,
    /// What kind of destination it is.
    pub kind: RouteKind,
}

/// What kind of destination a route leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    /// Another host.
    Unicast,
    /// This host.
    Local,
    /// Every host on a link.
    Broadcast,
    /// A multicast group.
    Multicast {
        /// Whether a socket on this host has joined the group on the route's interface.
        local_members: bool,
    },
    /// The route does more than send the packet: it encapsulates it, for example.
    Other,
}

/// `struct rtmsg`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    destination_len: u8,
    source_len: u8,
    tos: u8,
    table: u8,
    origin: u8,
    scope: u8,
    kind: u8,
    flags: u32,
}

/// The kernel's answer, before the interface's and the system's defaults fill its gaps.
struct Answer {
    interface: u32,
    source: Option<IpAddr>,
    gateway: Option<IpAddr>,
    mtu: Option<u32>,
    hop_limit: Option<u32>,
    kind: RouteKind,
}

/// What fills the gaps in the kernel's answers. Asking for it takes the kernel's RTNL lock, which
/// another process can hold for long, so it is remembered. Asking for a route takes no lock.
#[derive(Default)]
pub(crate) struct Defaults {
    /// The MTU and the hop limit, by interface and whether they are IPv6's.
    links: BTreeMap<(u32, bool), (u32, u32)>,
    /// Shows `net.ipv4.ip_default_ttl`, also in a chroot that has no `/proc`.
    blank_socket: Option<HiddenFd>,
}

impl Netlink {
    /// Has later routes follow any change in an interface's MTU or in the default hop limit.
    pub fn forget_defaults(&mut self) {
        self.defaults.links.clear();
    }

    fn defaults(&mut self, interface: u32, is_ipv6: bool) -> Result<(u32, u32)> {
        if let Some(&known) = self.defaults.links.get(&(interface, is_ipv6)) {
            return Ok(known);
        }
        let found = if is_ipv6 {
            self.ipv6_settings(interface).map(|settings| (settings.mtu, settings.hop_limit))?
        } else {
            (self.mtu(interface)?, self.default_ttl()?)
        };
        self.defaults.links.insert((interface, is_ipv6), found);
        Ok(found)
    }

    fn default_ttl(&mut self) -> Result<u32> {
        sockopt::ip_ttl(match &mut self.defaults.blank_socket {
            Some(socket) => socket,
            none => none.insert(blank_udp(AddressFamily::INET)?),
        })
    }

    /// The kind of route that leads to `destination`. Unlike [`route`](Self::route), this never
    /// opens a descriptor.
    pub fn route_kind(&mut self, destination: IpAddr, interface: Option<u32>) -> Result<RouteKind> {
        let query = RouteQuery { interface, ..RouteQuery::to(destination.to_canonical()) };
        Ok(self.socket.get(&mut request(&query), parse)?.kind)
    }

    /// Routes a packet. Fails as `connect` would, with `NETUNREACH` for example.
    pub fn route(&mut self, query: &RouteQuery) -> Result<Route> {
        let destination = query.destination.to_canonical();
        let source = query.source.map(|source| source.to_canonical());
        let source = source.filter(|source| !source.is_unspecified());
        if source.is_some_and(|source| source.is_ipv4() != destination.is_ipv4()) {
            return Err(Errno::AFNOSUPPORT);
        }
        let interface = query.interface.filter(|&index| index != 0);
        let query = RouteQuery { destination, source, interface, ..*query };

        let mut answer = self.socket.get(&mut request(&query), parse)?;
        if destination.is_ipv6() && interface.is_some_and(|index| index != answer.interface) {
            // If the query has a source address, IPv6 treats the interface as only a hint. A bound
            // socket must use it, so ask again without the source.
            answer = self.socket.get(&mut request(&RouteQuery { source: None, ..query }), parse)?;
        }

        let (link_mtu, default_hop_limit) =
            self.defaults(answer.interface, destination.is_ipv6())?;
        if destination.is_ipv6() && destination.is_multicast() && answer.kind != RouteKind::Other {
            let local_members = self.ipv6_groups(answer.interface)?.contains(&destination);
            answer.kind = RouteKind::Multicast { local_members };
        }
        Ok(Route {
            interface: answer.interface,
            source: source.or(answer.source).unwrap_or(wildcard(destination.is_ipv6())),
            next_hop: answer.gateway.unwrap_or(destination),
            mtu: answer.mtu.map_or(link_mtu, |mtu| mtu.min(link_mtu)),
            hop_limit: answer.hop_limit.unwrap_or(default_hop_limit).try_into().unwrap_or(u8::MAX),
            kind: answer.kind,
        })
    }
}

fn request(query: &RouteQuery) -> Request {
    let address_bits = if query.destination.is_ipv4() { 32 } else { 128 };
    let header = RouteHeader {
        family: message::family(query.destination),
        destination_len: address_bits,
        source_len: if query.source.is_some() { address_bits } else { 0 },
        tos: query.tos & !ECN_MASK,
        ..RouteHeader::default()
    };
    let mut request = Request::new(RTM_GETROUTE, 0, header);
    request.put_address(RTA_DST, query.destination).put(RTA_MARK, query.mark);
    request.put(RTA_SPORT, query.source_port.to_be_bytes());
    request.put(RTA_DPORT, query.destination_port.to_be_bytes());
    if let Some(source) = query.source {
        request.put_address(RTA_SRC, source);
    }
    if query.protocol != 0 {
        request.put(RTA_IP_PROTO, query.protocol);
    }
    if let Some(interface) = query.interface {
        request.put(RTA_OIF, interface);
    }
    if let Some(uid) = query.uid {
        request.put(RTA_UID, uid);
    }
    request
}

fn parse(body: &[u8]) -> Option<Answer> {
    let (header, attributes) = message::split::<RouteHeader>(body)?;
    let [interface, source, gateway, via, metrics, encapsulation] =
        attributes.pick([RTA_OIF, RTA_PREFSRC, RTA_GATEWAY, RTA_VIA, RTA_METRICS, RTA_ENCAP_TYPE]);
    let metrics = message::Attributes::new(metrics.unwrap_or_default());
    let metric = |kind| metrics.get(kind).filter(|&value| value != 0u32);
    // `struct rtvia` is a 16-bit family and an address.
    let via = || message::address(via?.get(size_of::<u16>()..)?);
    Some(Answer {
        interface: u32::read_from_prefix(interface?).ok()?.0,
        source: source.and_then(message::address),
        gateway: gateway.and_then(message::address).or_else(via),
        mtu: metric(RTAX_MTU),
        hop_limit: metric(RTAX_HOPLIMIT),
        kind: match header.kind {
            _ if encapsulation.is_some() => RouteKind::Other,
            RTN_UNICAST => RouteKind::Unicast,
            RTN_LOCAL | RTN_ANYCAST => RouteKind::Local,
            RTN_BROADCAST => RouteKind::Broadcast,
            RTN_MULTICAST => RouteKind::Multicast { local_members: header.flags & RTCF_LOCAL != 0 },
            _ => RouteKind::Other,
        },
    })
}

/// The destinations of an announced route, unless it is for multicast routing or MPLS.
pub(crate) fn destinations(body: &[u8]) -> Option<Prefix> {
    let (header, attributes) = message::split::<RouteHeader>(body)?;
    let address = attributes.address(RTA_DST).unwrap_or(wildcard(header.family == AF_INET6));
    matches!(header.family, AF_INET | AF_INET6)
        .then_some(Prefix { address, len: header.destination_len })
}

fn wildcard(is_ipv6: bool) -> IpAddr {
    if is_ipv6 { IpAddr::from([0u8; 16]) } else { IpAddr::from([0u8; 4]) }
}
