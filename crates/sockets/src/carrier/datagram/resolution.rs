//! Building the headers that the kernel would give a datagram to one destination.

use std::net::SocketAddr;

use libc::{IP_PMTUDISC_DO, IP_PMTUDISC_PROBE, IP_PMTUDISC_WANT, SOL_IPV6};
use shunt_device::Protocol;
use shunt_handover::automatic_flow_label;
use shunt_netlink::RouteKind;
use shunt_policy::Direction;
use shunt_ring::{Envelope, Headers, Ring, UDP_HEADER_LEN};
use shunt_settings::{DeviceChoice, Role};
use shunt_stats::Reason;
use shunt_sys::option;

use super::Options;
use super::destinations::{Fast, Key};
use crate::carrier::{Context, first_identification, route_query};
use crate::lifecycle::Obstacle;
use crate::network::Path;
use crate::request::scope_of;
use crate::socket::Socket;
use crate::socket::options::ip_option;

/// Looks up the route, the neighbour and the ring for the destination `key`.
pub(super) fn look_up(
    key: Key,
    socket: &Socket,
    options: &Options,
    cx: &mut Context,
) -> Result<Fast, Obstacle> {
    let (fd, local, overrides) = (socket.fd(), options.local.address(), key.overrides);
    let named = (key.name.family != 0).then(|| key.name.address());
    let to = named.or(options.peer).ok_or(Obstacle::NotConnected)?;
    if socket.forbids(cx.host, Role::UdpSender, local, Some(to)) {
        return Err(Reason::Rule.into());
    }
    let get = |ipv4, ipv6| ip_option(fd, to, ipv4, ipv6).map_err(|_| Reason::SocketOption);
    let (mut hop_limit, mut interface, mut source) = (None, None, None);
    if to.ip().is_multicast() {
        hop_limit = Some(get(libc::IP_MULTICAST_TTL, libc::IPV6_MULTICAST_HOPS)? as u8);
        (interface, source) = socket.multicast.egress(to.is_ipv4());
    } else if socket.options.chose_hop_limit {
        hop_limit = Some(get(libc::IP_TTL, libc::IPV6_UNICAST_HOPS)? as u8);
    }
    let hop_limit = overrides.hop_limit.or(hop_limit);
    // Such a datagram never leaves the host.
    if hop_limit == Some(0) {
        return Err(Reason::Loopback.into());
    }
    let discovery = get(libc::IP_MTU_DISCOVER, libc::IPV6_MTU_DISCOVER)?;
    let is_looped = get(libc::IP_MULTICAST_LOOP, libc::IPV6_MULTICAST_LOOP)? != 0;
    let labels_flows = to.is_ipv6() && option::get(fd, SOL_IPV6, libc::IPV6_AUTOFLOWLABEL) == Ok(1);

    cx.network.note_sender(to.ip(), socket.id());
    let mut query = route_query(fd, Protocol::Udp, local, to);
    let bound = query.source.filter(|ip| !ip.is_unspecified() && !ip.is_multicast());
    let chosen = Some(overrides.interface).filter(|&index| index != 0);
    query.source = overrides.source.or(bound).or(source);
    query.interface = scope_of(to).or(chosen).or(query.interface).or(interface);
    query.tos = overrides.traffic_class;
    let hop = cx.opener().resolve(&query)?;
    // A card loops a group's frames back to this host. IPv4 drops that copy for its source address,
    // but IPv6 delivers it.
    let is_card =
        |ring: &mut Ring| matches!(ring.device().kind(), DeviceChoice::Mlx5 | DeviceChoice::Verbs);
    let is_looped = is_looped || to.is_ipv6() && cx.rings.ring(hop.slot).is_some_and(is_card);
    if hop.route.kind == (RouteKind::Multicast { local_members: true }) && is_looped {
        return Err(Reason::Loopback.into());
    }
    let source = SocketAddr::new(query.source.unwrap_or(hop.route.source), local.port());
    if source.is_ipv4() != to.is_ipv4() || source.ip().is_unspecified() {
        return Err(Reason::Unresolved.into());
    }
    let path = Path { query, hop };
    let permit = cx.network.admit(socket, path.flow(fd, Protocol::Udp), &[Direction::Out])?;

    let slot = cx.opener().for_sender(socket, hop.slot)?;
    let ring = cx.rings.ring(slot).ok_or(Reason::NoDevice)?;
    let envelope = Envelope {
        protocol: Protocol::Udp,
        source,
        destination: to,
        hop_limit: hop_limit.unwrap_or(hop.route.hop_limit),
        traffic_class: query.tos,
        flow_label: if labels_flows { automatic_flow_label(source, to) } else { 0 },
        dont_fragment: matches!(discovery, IP_PMTUDISC_WANT | IP_PMTUDISC_DO | IP_PMTUDISC_PROBE),
    };
    let headers = Headers::new(&envelope, ring.link().mac, hop.mac, first_identification());
    let mtu = ring.device().capabilities().mtu.min(hop.route.mtu as usize).min(u16::MAX.into());
    let longest_payload = mtu.saturating_sub(headers.ip_len() + UDP_HEADER_LEN);
    socket.publish_accelerated(&ring.link().name);
    let grounds = Box::new((permit, path));
    Ok(Fast { headers, slot, longest_payload, fragmenting: None, grounds, used: false })
}
