//! Which arriving flows a socket takes from the kernel.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET};
use shunt_device::{Delivery, FlowKey, Protocol};
use shunt_netlink::{RouteKind, RouteQuery};
use shunt_ring::{Ip, Packet};
use shunt_settings::{Adopt, Role};
use shunt_stats::Reason;
use shunt_sys::{Errno, Result, option};

use super::filter::{self, MOST_FILTERED};
use super::queue::Arrival;
use super::shares_port;
use crate::address::{Name, scope_of};
use crate::inbox::control_messages;
use crate::interest::FAILED;
use crate::network::Network;
use crate::{Inbox, SocketId, Stack};

const MOST_FLOWS: usize = 4096;
/// While nothing is learnt, at most this many datagrams pass between two looks.
const LONGEST_PAUSE: u32 = 64;

/// One flow that is steered to the socket.
#[derive(Clone, Debug)]
pub(crate) struct Flow {
    pub(super) key: FlowKey,
    pub(super) port: usize,
    pub(super) interface: u32,
    /// For a group: each source that the kernel has delivered, and the address that answers it.
    pub(super) sources: Vec<(Ip, Ip)>,
    /// For a group whose kernel copy is filtered out: the longest IP packet that the ring gets.
    pub(super) filtered_up_to: Option<u32>,
}

#[derive(Debug, Default)]
pub(super) struct Steering {
    pub(super) has_groups: bool,
    /// The kernel's queue holds datagrams from before a flow was steered.
    pub(super) kernel_is_older: bool,
    pub(super) flows: Vec<Flow>,
    until_look: u32,
    pause: u32,
}

impl Steering {
    fn source_in_group(&self, group: Ip, source: Ip) -> Option<&(Ip, Ip)> {
        let groups = self.flows.iter().filter(|flow| Ip::from(flow.key.local.0) == group);
        groups.flat_map(|flow| &flow.sources).find(|(known, _)| *known == source)
    }

    /// A group's rule takes every source. The kernel judges those that it has not delivered yet.
    #[inline]
    pub(super) fn accepts(&self, packet: &Packet<'_>) -> bool {
        !packet.destination.canonical().is_multicast()
            || self.source_in_group(packet.destination, packet.source).is_some()
            || self.flows.iter().any(|flow| {
                flow.filtered_up_to.is_none() && Ip::from(flow.key.local.0) == packet.destination
            })
    }

    pub(super) fn reply_from(&self, arrival: &Arrival) -> Ip {
        self.source_in_group(arrival.destination, arrival.source)
            .map_or(arrival.destination, |(_, reply_from)| *reply_from)
    }
}

/// The next datagram in a kernel socket.
pub(super) struct Peeked {
    pub(super) source: Name,
    pub(super) len: usize,
    /// These two are known only if the socket asks for them.
    destination: Option<IpAddr>,
    pub(super) system_time: Option<u64>,
}

/// Looks at the kernel's next datagram, copying what fits to `payload`.
pub(super) fn peek(fd: BorrowedFd<'_>, payload: &mut [u8]) -> Result<Peeked> {
    let (mut name, mut control) = ([0_u8; 32], [0_u8; 512]);
    let mut vector = libc::iovec { iov_base: payload.as_mut_ptr().cast(), iov_len: payload.len() };
    // SAFETY: all zeros is a valid header, and it then points only at buffers that outlive the call.
    let (len, header) = unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as u32);
        (header.msg_iov, header.msg_iovlen) = (&raw mut vector, 1);
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control.len());
        (Inbox::from_message(&raw mut header, libc::MSG_PEEK).receive_from_kernel(fd)?, header)
    };
    let mut peeked = Peeked {
        source: Name::from_c(&name).ok_or(Errno::AGAIN)?,
        len,
        destination: None,
        system_time: None,
    };
    let time = |value: &[u8], unit: u64| match value.as_chunks().0 {
        [seconds, part, ..] => {
            Some(u64::from_ne_bytes(*seconds) * 1_000_000_000 + u64::from_ne_bytes(*part) * unit)
        }
        _ => None,
    };
    for (level, kind, value) in control_messages(&control[..header.msg_controllen]).flatten() {
        match (level, kind) {
            (SOL_IP, libc::IP_PKTINFO) => {
                peeked.destination = value.last_chunk::<4>().map(|&address| address.into())
            }
            (SOL_IPV6, libc::IPV6_PKTINFO) => {
                peeked.destination = value.first_chunk().map(|&address| Ip::v6(address).canonical())
            }
            (SOL_SOCKET, libc::SCM_TIMESTAMP) => peeked.system_time = time(value, 1000),
            (SOL_SOCKET, libc::SCM_TIMESTAMPNS | libc::SCM_TIMESTAMPING) => {
                peeked.system_time = peeked.system_time.or(time(value, 1))
            }
            _ => {}
        }
    }
    Ok(peeked)
}

/// As [`peek`], with the destination whatever the socket asks for.
fn peek_with_destination(fd: BorrowedFd<'_>, ipv6: bool) -> Result<Peeked> {
    let (level, name) =
        if ipv6 { (SOL_IPV6, libc::IPV6_RECVPKTINFO) } else { (SOL_IP, libc::IP_PKTINFO) };
    let borrowed = option::get(fd, level, name) == Ok(0) && option::set(fd, level, name, 1).is_ok();
    let peeked = peek(fd, &mut []);
    if borrowed {
        let _ = option::set(fd, level, name, 0);
    }
    peeked
}

impl Network {
    fn is_own_address(&mut self, address: IpAddr, interface: u32) -> bool {
        let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        let query =
            RouteQuery { interface: link_local.then_some(interface), ..RouteQuery::to(address) };
        self.netlink.route(&query).is_ok_and(|route| route.kind == RouteKind::Local)
    }

    pub(super) fn check_untranslated(
        &mut self,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<(), Reason> {
        if !self.policy.translates {
            return Ok(());
        }
        match self.conntrack.lookup(Protocol::Udp as u8, local, remote) {
            Ok(entry) if entry.is_none_or(|entry| !entry.translated) => Ok(()),
            _ => Err(Reason::Nat),
        }
    }
}

impl Stack {
    /// Steers the flow of the datagram that the kernel is about to deliver, now and then.
    pub(super) fn learn_from_kernel(&mut self, id: SocketId) -> Result<()> {
        let Some(socket) = self.sockets.get_mut(id) else { return Ok(()) };
        let (fd, ipv6) = (socket.fd(), socket.transport.ipv6);
        let Some(datagram) =
            socket.datagram().filter(|datagram| datagram.kernel_events & FAILED == 0)
        else {
            return Ok(());
        };
        if let Some(later) = datagram.steering.until_look.checked_sub(1) {
            datagram.steering.until_look = later;
            return Ok(());
        }
        let peeked = peek_with_destination(fd, ipv6)?;
        let _raised = self.host.raise();
        let learnt = peeked
            .destination
            .ok_or(Reason::Unresolved)
            .and_then(|to| self.steer(id, peeked.source.address(), to));
        let Some(socket) = self.sockets.get_mut(id) else { return Ok(()) };
        if let Some(steering) = socket.datagram().map(|datagram| &mut datagram.steering) {
            let passing = matches!(learnt, Ok(true) | Err(Reason::Opening | Reason::Busy));
            steering.pause = if passing { 0 } else { (2 * steering.pause).clamp(1, LONGEST_PAUSE) };
            steering.until_look = steering.pause;
        }
        learnt.err().inspect(|&reason| socket.note_refusal(reason));
        Ok(())
    }

    /// Returns whether the flow is new.
    fn steer(
        &mut self,
        id: SocketId,
        source: SocketAddr,
        destination: IpAddr,
    ) -> Result<bool, Reason> {
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        if socket.candidacy.in_kernel != 0 {
            return Err(Reason::Busy);
        } else if socket.may_have_unseen_waiter() {
            return Err(Reason::UnseenWaiter);
        }
        let (fd, urgency) = (socket.fd(), socket.candidacy.urgency(Protocol::Udp));
        let datagram = socket.datagram().ok_or(Reason::Closing)?;
        let (options, steering) = (datagram.options, &datagram.steering);
        let local = SocketAddr::new(destination, options.local.port());
        let exact = FlowKey::new(Protocol::Udp, local, Some(source));
        let any_source = FlowKey { remote: None, ..exact };
        let known = match destination.is_multicast() {
            true => steering.source_in_group(destination.into(), source.ip().into()).is_some(),
            false => steering.flows.iter().any(|flow| flow.key == exact || flow.key == any_source),
        };
        if known {
            return Ok(false);
        } else if steering.flows.len() >= MOST_FLOWS {
            return Err(Reason::NoResources);
        } else if self.host.decide(Role::UdpReceiver, Some(local), Some(source)) == Adopt::Never {
            return Err(Reason::Rule);
        }

        let network = self.network.as_mut().ok_or(Reason::NoDevice)?;
        network.check_untranslated(local, source)?;
        let back = network.route(&RouteQuery {
            interface: scope_of(source).or(options.bound_device),
            ..RouteQuery::to(source.ip())
        });
        let unfiltered = !network.policy.translates
            && (!network.policy.filters_input || self.host.settings().udp_skip_firewall);
        if destination.is_multicast() {
            // A connected socket hears one port of one source, which a group's rule cannot express.
            if options.peer.is_some() || matches!(back, Err(Reason::Loopback | Reason::Ipsec)) {
                return Err(back.err().unwrap_or(Reason::UnusualCall));
            }
            let reply_from = back.map_or(destination, |route| route.source);
            return self.steer_group(
                id,
                any_source,
                (source.ip().into(), reply_from.into()),
                unfiltered,
            );
        }
        let interface = back?.interface;
        // A broadcast is for every socket on the port.
        if !network.is_own_address(destination, interface) {
            return Err(Reason::Loopback);
        }
        let key = if unfiltered && options.peer.is_none() && !shares_port(fd) {
            any_source
        } else {
            exact
        };
        let port = self.shared_port(interface, urgency)?;
        let ring = &mut Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.ring;
        ring.steer(&key, Delivery::Exclusive, id.0).map_err(|_| Reason::NoResources)?;
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        socket.note_accelerated(&ring.link().name);
        let steering = &mut socket.datagram().ok_or(Reason::Closing)?.steering;
        steering.flows.push(Flow {
            key,
            port,
            interface,
            sources: Vec::new(),
            filtered_up_to: None,
        });
        steering.kernel_is_older = true;
        Ok(true)
    }

    /// Steers one source of a group, on each interface where the socket has joined it.
    fn steer_group(
        &mut self,
        id: SocketId,
        key: FlowKey,
        source: (Ip, Ip),
        unfiltered: bool,
    ) -> Result<bool, Reason> {
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        let (urgency, exclusive) =
            (socket.candidacy.urgency(Protocol::Udp), self.host.settings().multicast_exclusive);
        let delivery = if exclusive && unfiltered && !socket.multicast.filters_sources {
            Delivery::Exclusive
        } else {
            Delivery::Shared
        };
        let interfaces = socket
            .multicast
            .interfaces(key.local.0, &mut self.network.as_mut().ok_or(Reason::NoDevice)?.netlink);
        let flows = &socket.datagram().ok_or(Reason::Closing)?.steering.flows;
        if flows.iter().map(|flow| flow.sources.len()).sum::<usize>() + interfaces.len()
            > MOST_FILTERED
        {
            return Err(Reason::NoResources);
        }
        let ports = interfaces
            .iter()
            .map(|&interface| self.shared_port(interface, urgency))
            .collect::<Result<Vec<_>, _>>()?;
        let mut result = Err(Reason::Interface);
        let mut filtered = true;
        self.with_both_delivering(id, |stack, fd| {
            let Some(socket) = stack.sockets.get_mut(id) else { return };
            for (port, ring) in stack
                .ports
                .iter_mut()
                .enumerate()
                .filter(|(port, _)| ports.contains(port))
                .filter_map(|(index, port)| Some((index, &mut port.as_mut()?.ring)))
            {
                let Some(steering) = socket.datagram().map(|datagram| &mut datagram.steering)
                else {
                    return;
                };
                if let Some(flow) =
                    steering.flows.iter_mut().find(|flow| flow.key == key && flow.port == port)
                {
                    flow.sources.push(source);
                } else if ring.steer(&key, delivery, id.0).is_ok() {
                    let filtered_up_to = (delivery == Delivery::Shared).then_some(ring.link().mtu);
                    steering.flows.push(Flow {
                        key,
                        port,
                        interface: ring.link().index,
                        sources: vec![source],
                        filtered_up_to,
                    });
                } else {
                    result = result.or(Err(Reason::NoResources));
                    continue;
                }
                (steering.has_groups, steering.kernel_is_older, result) = (true, true, Ok(true));
                socket.note_accelerated(&ring.link().name);
            }
            filtered = socket
                .datagram()
                .is_some_and(|datagram| filter::install(fd, &datagram.steering.flows));
        });
        // With no filter the kernel delivers everything, so the rings must deliver nothing.
        if !filtered {
            self.unsteer(id, |flow| flow.key.local.0.is_multicast());
            return Err(Reason::NoResources);
        }
        result
    }

    /// Gives the kernel the flows that `chosen` picks. What they brought stays in the queue.
    pub(super) fn unsteer(&mut self, id: SocketId, chosen: impl Fn(&Flow) -> bool) {
        let Some(datagram) = self.datagram(id) else { return };
        let (leaving, staying): (Vec<_>, Vec<_>) =
            datagram.steering.flows.iter().cloned().partition(chosen);
        if leaving.is_empty() {
            return;
        }
        let _raised = self.host.raise();
        let release = |stack: &mut Self| {
            for flow in &leaving {
                Self::port(&mut stack.ports, flow.port)
                    .into_iter()
                    .for_each(|port| port.ring.unsteer(&flow.key, id.0));
            }
            stack.drain_rings();
            for flow in &leaving {
                Self::port(&mut stack.ports, flow.port)
                    .into_iter()
                    .for_each(|port| port.ring.forget(&flow.key, id.0));
            }
        };
        if leaving.iter().any(|flow| flow.filtered_up_to.is_some()) {
            self.with_both_delivering(id, |stack, fd| {
                if !filter::install(fd, &staying) {
                    filter::detach_filter(fd);
                }
                release(stack);
            });
        } else {
            release(self);
        }
        if let Some(datagram) = self.datagram(id) {
            let has_groups = staying.iter().any(|flow| flow.key.local.0.is_multicast());
            datagram.steering = Steering {
                has_groups,
                flows: staying,
                until_look: 0,
                pause: 0,
                ..datagram.steering
            };
        }
        self.settle();
    }

    /// Moves multicast between ring and kernel. Both deliver for a moment, so that nothing is lost,
    /// and whatever both delivered is then taken out of the queue.
    fn with_both_delivering(
        &mut self,
        id: SocketId,
        switch: impl FnOnce(&mut Self, BorrowedFd<'_>),
    ) {
        let Some(fd) = self.sockets.get(id).map(crate::socket::Socket::fd) else { return };
        self.drain_rings();
        let mut payload = vec![0; usize::from(u16::MAX)];
        let earlier = self.datagram(id).map_or(0, |datagram| datagram.queue.len());
        // With an offset, each peek gives the next datagram.
        let walking = option::set(fd, SOL_SOCKET, libc::SO_PEEK_OFF, 0).is_ok();
        let mut walk = |visit: &mut dyn FnMut(Name, &[u8])| {
            for _ in 0..if walking { 1 << 16 } else { 0 } {
                let Ok(peeked) = peek(fd, &mut payload) else { break };
                visit(peeked.source, &payload[..peeked.len]);
            }
        };
        walk(&mut |_, _| {});
        switch(self, fd);
        self.drain_rings();
        if let Some(datagram) = self.datagram(id) {
            walk(&mut |source, payload| {
                datagram.queue.remove_copy(earlier, (source.ip, source.port), payload)
            });
        }
        let _ = option::set(fd, SOL_SOCKET, libc::SO_PEEK_OFF, -1);
    }

    /// Gives up the flows whose ring or address is gone.
    pub(crate) fn unsteer_stale(&mut self, id: SocketId) {
        let Some(flows) = self.datagram(id).map(|datagram| datagram.steering.flows.clone()) else {
            return;
        };
        let is_stale = |flow: &Flow| {
            let address = flow.key.local.0;
            Self::port(&mut self.ports, flow.port).is_none_or(|port| !port.is_serviceable())
                || !(address.is_multicast()
                    || self
                        .network
                        .as_mut()
                        .is_some_and(|network| network.is_own_address(address, flow.interface)))
        };
        let stale: Vec<_> =
            flows.into_iter().filter(is_stale).map(|flow| (flow.key, flow.port)).collect();
        self.unsteer(id, |flow| stale.contains(&(flow.key, flow.port)));
    }

    /// Another socket now has `port` too, and the kernel may choose it for flows that were steered.
    pub fn reconsider_port(&mut self, port: u16) {
        for id in self.sockets.ids() {
            self.unsteer(id, |flow| flow.key.local.1 == port && !flow.key.local.0.is_multicast());
        }
    }
}
