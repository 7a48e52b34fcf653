//! Building the headers that the kernel would give a datagram to one destination.

use std::net::{IpAddr, SocketAddr};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET};
use shunt_device::{Device, Protocol};
use shunt_handover::automatic_flow_label;
use shunt_netlink::{RouteKind, RouteQuery};
use shunt_ring::{Envelope, Headers, UDP_HEADER_LEN};
use shunt_settings::{Adopt, Role};
use shunt_stats::Reason;
use shunt_sys::option;

use super::Options;
use super::ancillary::Overrides;
use super::destinations::{Fast, Key};
use crate::carrier::{Context, first_identification};
use crate::lifecycle::Obstacle;
use crate::request::scope_of;
use crate::socket::Socket;

/// Looks up the route, the neighbour and the ring for the destination `key`.
pub(super) fn look_up(
    key: Key,
    socket: &Socket,
    options: &Options,
    cx: &mut Context,
) -> Result<Fast, Obstacle> {
    let named = (key.name.family != 0).then(|| key.name.address());
    let to = named.or(options.peer).ok_or(Obstacle::NotConnected)?;
    if socket.decide(cx.host, Role::UdpSender, Some(options.local), Some(to)) == Adopt::Never {
        return Err(Reason::Rule.into());
    }
    let sending = Sending::read(socket, to, key.overrides)?;
    let bound = Some(options.local.ip()).filter(|ip| !ip.is_unspecified() && !ip.is_multicast());
    let query = RouteQuery {
        source: key.overrides.source.or(bound).or(sending.multicast_source),
        protocol: Protocol::Udp as u8,
        source_port: options.local.port(),
        destination_port: to.port(),
        interface: scope_of(to)
            .or(Some(key.overrides.interface).filter(|&index| index != 0))
            .or(options.bound_device)
            .or(sending.multicast_interface),
        mark: sending.mark,
        tos: sending.traffic_class,
        uid: rustix::fs::fstat(socket.fd()).ok().map(|status| status.st_uid),
        ..RouteQuery::to(to.ip())
    };
    let hop = cx.rings.resolve(&query, socket.urgency(), &mut cx.network)?;
    if hop.route.kind == (RouteKind::Multicast { local_members: true }) && sending.multicast_loop {
        return Err(Reason::Loopback.into());
    }
    let source = SocketAddr::new(query.source.unwrap_or(hop.route.source), options.local.port());
    if source.is_ipv4() != to.is_ipv4() || source.ip().is_unspecified() {
        return Err(Reason::Unresolved.into());
    }
    cx.network.check_untranslated(Protocol::Udp, source, to)?;
    let sender = (socket.id(), socket.options.pacing);
    let slot = cx.rings.for_sender(sender, hop.slot, &mut cx.network)?;
    let ring = cx.rings.ring(slot).ok_or(Reason::NoDevice)?;
    let envelope = Envelope {
        protocol: Protocol::Udp,
        source,
        destination: to,
        hop_limit: sending.hop_limit.unwrap_or(hop.route.hop_limit),
        traffic_class: sending.traffic_class,
        flow_label: if sending.labels_flows { automatic_flow_label(source, to) } else { 0 },
        dont_fragment: sending.dont_fragment,
    };
    let headers = Headers::new(&envelope, ring.link().mac, hop.mac, first_identification());
    let mtu = ring.device().capabilities().mtu.min(hop.route.mtu as usize).min(u16::MAX.into());
    let longest_payload = mtu.saturating_sub(headers.ip_len() + UDP_HEADER_LEN);
    socket.publish_accelerated(&ring.link().name);
    Ok(Fast { headers, slot, longest_payload, neighbour: hop.neighbour(), used: false })
}

/// The options that shape a datagram to one destination.
struct Sending {
    hop_limit: Option<u8>,
    traffic_class: u8,
    mark: u32,
    dont_fragment: bool,
    labels_flows: bool,
    multicast_loop: bool,
    multicast_interface: Option<u32>,
    multicast_source: Option<IpAddr>,
}

impl Sending {
    fn read(socket: &Socket, to: SocketAddr, overrides: Overrides) -> Result<Self, Reason> {
        let (ipv4, multicast) = (to.is_ipv4(), to.ip().is_multicast());
        if ![0, if ipv4 { 4 } else { 6 }].contains(&overrides.version) {
            return Err(Reason::UnusualCall);
        }
        let get = |ipv4_name, ipv6_name| {
            let (level, name) = if ipv4 { (SOL_IP, ipv4_name) } else { (SOL_IPV6, ipv6_name) };
            option::get(socket.fd(), level, name).map_err(|_| Reason::SocketOption)
        };
        let hop_limit = match (overrides.hop_limit, multicast) {
            (Some(limit), _) => Some(limit),
            (None, true) => Some(get(libc::IP_MULTICAST_TTL, libc::IPV6_MULTICAST_HOPS)? as u8),
            (None, false) if socket.options.chose_hop_limit => {
                Some(get(libc::IP_TTL, libc::IPV6_UNICAST_HOPS)? as u8)
            }
            (None, false) => None,
        };
        // Such a datagram never leaves the host.
        if hop_limit == Some(0) {
            return Err(Reason::Loopback);
        }
        let discovery = get(libc::IP_MTU_DISCOVER, libc::IPV6_MTU_DISCOVER)?;
        let (multicast_interface, multicast_source) =
            if multicast { socket.multicast.egress(ipv4) } else { (None, None) };
        Ok(Self {
            hop_limit,
            traffic_class: overrides
                .traffic_class
                .unwrap_or(get(libc::IP_TOS, libc::IPV6_TCLASS)? as u8),
            mark: option::get(socket.fd(), SOL_SOCKET, libc::SO_MARK).unwrap_or(0) as u32,
            dont_fragment: matches!(
                discovery,
                libc::IP_PMTUDISC_WANT | libc::IP_PMTUDISC_DO | libc::IP_PMTUDISC_PROBE
            ),
            labels_flows: !ipv4
                && option::get(socket.fd(), SOL_IPV6, libc::IPV6_AUTOFLOWLABEL) == Ok(1),
            multicast_loop: get(libc::IP_MULTICAST_LOOP, libc::IPV6_MULTICAST_LOOP)? != 0,
            multicast_interface,
            multicast_source,
        })
    }
}
