//! Sending datagrams, and the destinations that they can go to without the kernel.

use std::net::{IpAddr, SocketAddr};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET};
use shunt_device::{Device, Frame, Protocol, SendError};
use shunt_netlink::{RouteKind, RouteQuery};
use shunt_ring::{Envelope, Headers, Ring, UDP_HEADER_LEN};
use shunt_settings::{Adopt, Role};
use shunt_stats::Reason;
use shunt_sys::{Clock, Result, option};

use super::Datagram;
use super::ancillary::Overrides;
use crate::address::{Name, scope_of};
use crate::interest::FAILED;
use crate::network::Neighbour;
use crate::socket::Socket;
use crate::{Direction, HashMap, MILLISECOND, Outbox, Progress, SECOND, SocketId, Stack};

/// When there are more, all are forgotten and those in use are learnt again.
const MOST_DESTINATIONS: usize = 4096;
/// The most that are looked up again at once; the others are when they are next used.
const MOST_REFRESHED: usize = 64;
const LONGEST_RETRY_DELAY: u64 = 2 * SECOND;
/// Connection tracking forgets a UDP flow that it has not seen for 30 s.
const TRACKING_REFRESH: u64 = 20 * SECOND;
/// How long a sender waits for a full device before the kernel gets its datagram.
const FULL_DEVICE_PATIENCE: u64 = 20 * MILLISECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Key {
    name: Name,
    overrides: Overrides,
}

struct Fast {
    headers: Headers,
    port: usize,
    longest_payload: usize,
    neighbour: Neighbour,
    /// It has been sent to since the service thread last looked.
    used: bool,
}

enum State {
    /// The kernel has not sent to it yet.
    Untried,
    /// The kernel has. It is looked up at its next use after `at`.
    Approved {
        at: u64,
        delay: u64,
    },
    Fast(Fast),
}

struct Destination {
    key: Key,
    state: State,
    approved_at: u64,
}

/// A send that the kernel is making to an untried destination.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trial {
    index: u32,
    epoch: u32,
}

#[derive(Default)]
pub(super) struct Destinations {
    list: Vec<Destination>,
    recent: usize,
    indices: HashMap<Key, usize>,
    epoch: u32,
    trial: Option<Trial>,
    refreshed_at: u64,
}

impl Destinations {
    pub(super) fn clear(&mut self) {
        *self = Self { epoch: self.epoch.wrapping_add(1), ..Self::default() };
    }

    pub(super) fn any_is_fast(&self) -> bool {
        self.list.iter().any(|destination| matches!(destination.state, State::Fast(_)))
    }

    /// The destination last used, if it is `name`'s, has no overrides and is fast.
    #[inline(always)]
    fn recent(&mut self, name: Name) -> Option<&mut Fast> {
        match self.list.get_mut(self.recent)? {
            Destination { key, state: State::Fast(fast), .. }
                if key.name == name && key.overrides.version == 0 =>
            {
                Some(fast)
            }
            _ => None,
        }
    }

    fn index_of(&mut self, key: Key) -> usize {
        if self.list.len() == MOST_DESTINATIONS && !self.indices.contains_key(&key) {
            self.clear();
        }
        *self.indices.entry(key).or_insert_with(|| {
            self.list.push(Destination { key, state: State::Untried, approved_at: 0 });
            self.list.len() - 1
        })
    }
}

impl Datagram {
    pub(crate) fn take_trial(&mut self) -> Option<Trial> {
        self.destinations.trial.take()
    }

    /// A frame like the one that `outbox` would make, if it would go by a ring.
    pub(crate) fn dummy<'a, 'call: 'a>(
        &'a mut self,
        outbox: &mut Outbox<'call>,
    ) -> Option<(usize, Frame<'a>)> {
        let index =
            *self.destinations.indices.get(&Key { name: outbox.to.name()?, ..Key::default() })?;
        let State::Fast(fast) = &mut self.destinations.list.get_mut(index)?.state else {
            return None;
        };
        Some((fast.port, fast.headers.datagram([outbox.take(fast.longest_payload), &[]])))
    }
}

impl Stack {
    /// Sends one datagram, and rings the doorbell if `FLUSH`.
    #[inline(always)]
    pub(crate) fn send_datagram<const FLUSH: bool>(
        &mut self,
        id: SocketId,
        outbox: &mut Outbox<'_>,
    ) -> Progress {
        if self.send_datagram_at_once::<FLUSH>(id, outbox) {
            return Progress::Done(Ok(outbox.len()));
        }
        self.send_datagram_slowly(id, outbox, FLUSH).unwrap_or(Progress::Kernel)
    }

    /// Sends a plain datagram in one piece to where the last one went, or else does nothing.
    #[inline(always)]
    pub(crate) fn send_datagram_at_once<const FLUSH: bool>(
        &mut self,
        id: SocketId,
        outbox: &Outbox<'_>,
    ) -> bool {
        if !(outbox.is_unusual(0) || outbox.has(libc::MSG_MORE) || outbox.to.invalid)
            && outbox.control.is_empty()
            && !self.tripwire.tripped()
            && let Some(name) = outbox.to.name()
            && let Some(payload) = outbox.contiguous()
            && let Some(socket) = self.sockets.get_mut(id)
            && let Some(datagram) = socket.datagram()
            && !datagram.corked
            && datagram.kernel_events & FAILED == 0
            && let Some(fast) = datagram.destinations.recent(name)
            && payload.len() <= fast.longest_payload
            && let Some(port) = Self::port(&mut self.ports, fast.port)
            && port.ring.send(&fast.headers.datagram([payload, &[]])).is_ok()
        {
            if FLUSH {
                port.ring.flush();
            }
            fast.used = true;
            socket.count_accelerated(Direction::Send, Ok(payload.len()));
            return true;
        }
        false
    }

    /// Every other case. `None` leaves the datagram to the kernel.
    #[inline(never)]
    fn send_datagram_slowly(
        &mut self,
        id: SocketId,
        outbox: &mut Outbox<'_>,
        flush: bool,
    ) -> Option<Progress> {
        if self.tripwire.tripped() {
            self.hear_kernel();
        }
        let datagram = self.datagram(id)?;
        let more = outbox.has(libc::MSG_MORE);
        datagram.destinations.trial = None;
        // A batch offers this message again before the kernel gets it.
        let corked =
            if flush { std::mem::replace(&mut datagram.corked, more) } else { datagram.corked };
        if corked
            || more
            || outbox.is_unusual(0)
            || outbox.to.invalid
            || datagram.kernel_events & FAILED != 0
        {
            return None;
        }
        let key = Key { name: outbox.to.name()?, overrides: Overrides::parse(outbox.control)? };
        let index = datagram.destinations.index_of(key);
        match datagram.destinations.list[index].state {
            State::Untried => {
                datagram.destinations.trial =
                    Some(Trial { index: index as u32, epoch: datagram.destinations.epoch })
            }
            State::Approved { at, .. } if at <= Clock::exact() => {
                self.resolve_destination(id, index)
            }
            State::Approved { .. } | State::Fast(_) => {}
        }

        let socket = self.sockets.get_mut(id)?;
        let destinations = &mut socket.datagram()?.destinations;
        let (State::Fast(fast), len) = (&mut destinations.list.get_mut(index)?.state, outbox.len())
        else {
            return None;
        };
        if len > fast.longest_payload {
            return None;
        }
        let start = outbox.pieces;
        let mut payload = [outbox.take(len), outbox.take(len)];
        if !outbox.is_empty() {
            self.scratch.clear();
            payload.iter().for_each(|piece| self.scratch.extend_from_slice(piece));
            while !outbox.is_empty() {
                self.scratch.extend_from_slice(outbox.take(len));
            }
            payload = [&self.scratch, &[]];
        }
        outbox.pieces = start;
        let ring = &mut Self::port(&mut self.ports, fast.port)?.ring;
        send_patiently(ring, &fast.headers.datagram(payload)).ok()?;
        if flush {
            ring.flush();
        }
        (fast.used, destinations.recent) = (true, index);
        Some(socket.done(Direction::Send, Ok(len)))
    }

    /// The kernel has sent or received for an adopted socket.
    pub(crate) fn after_kernel_transfer(
        &mut self,
        id: SocketId,
        trial: Option<Trial>,
        result: Result<usize>,
    ) {
        let now = self.clock.now();
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Some(datagram) = socket.datagram() else { return };
        if datagram.kernel_events != 0 {
            datagram.recheck_kernel(fd);
        }
        let Destinations { list, epoch, .. } = &mut datagram.destinations;
        if let Some(destination) = trial
            .filter(|trial| result.is_ok() && trial.epoch == *epoch)
            .and_then(|trial| list.get_mut(trial.index as usize))
        {
            (destination.state, destination.approved_at) =
                (State::Approved { at: 0, delay: MILLISECOND }, now);
        }
        // Its first send gives an unbound socket a port.
        if datagram.options.local.port() == 0 {
            self.reread_datagram_options(id);
        }
        self.note_kernel_message(id);
    }

    #[cold]
    fn resolve_destination(&mut self, id: SocketId, index: usize) {
        let Some(key) =
            self.datagram(id).and_then(|datagram| Some(datagram.destinations.list.get(index)?.key))
        else {
            return;
        };
        let _raised = self.host.raise();
        let (resolved, now) = (self.find_fast_way(id, key), self.clock.now());
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let Some(destination) =
            socket.datagram().and_then(|datagram| datagram.destinations.list.get_mut(index))
        else {
            return;
        };
        match resolved {
            Ok(fast) => {
                let port = fast.port;
                destination.state = State::Fast(fast);
                Self::port(&mut self.ports, port)
                    .inspect(|port| socket.note_accelerated(&port.ring.link().name));
            }
            Err(reason) => {
                let delay = match destination.state {
                    State::Approved { delay, .. } if reason != Reason::Opening => {
                        (2 * delay).min(LONGEST_RETRY_DELAY)
                    }
                    _ => MILLISECOND,
                };
                destination.state = State::Approved { at: now + delay, delay };
                socket.note_refusal(reason);
            }
        }
    }

    fn find_fast_way(&mut self, id: SocketId, key: Key) -> Result<Fast, Reason> {
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        let options = socket.datagram().ok_or(Reason::Closing)?.options;
        let to = if key.name.family == 0 {
            options.peer.ok_or(Reason::NotConnected)?
        } else {
            key.name.address()
        };
        if self.host.decide(Role::UdpSender, Some(options.local), Some(to)) == Adopt::Never {
            return Err(Reason::Rule);
        }
        let (sending, urgency) =
            (Sending::read(socket, to, key.overrides)?, socket.candidacy.urgency(Protocol::Udp));
        let bound =
            Some(options.local.ip()).filter(|ip| !ip.is_unspecified() && !ip.is_multicast());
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
        let hop = self.resolve(&query, urgency)?;
        if hop.route.kind == (RouteKind::Multicast { local_members: true })
            && sending.multicast_loop
        {
            return Err(Reason::Loopback);
        }
        let source =
            SocketAddr::new(query.source.unwrap_or(hop.route.source), options.local.port());
        if source.is_ipv4() != to.is_ipv4() || source.ip().is_unspecified() {
            return Err(Reason::Unresolved);
        }
        self.network.as_mut().ok_or(Reason::NoDevice)?.check_untranslated(source, to)?;
        let port = self.sending_port(id, hop.port)?;
        let ring = &mut Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.ring;
        let envelope = Envelope {
            protocol: Protocol::Udp,
            source,
            destination: to,
            hop_limit: sending.hop_limit.unwrap_or(hop.route.hop_limit),
            traffic_class: sending.traffic_class,
            flow_label: if sending.labels_flows { flow_label(source, to) } else { 0 },
            dont_fragment: sending.dont_fragment,
        };
        let headers =
            Headers::new(&envelope, ring.link().mac, hop.mac, super::first_identification());
        let mtu = ring.device().capabilities().mtu.min(hop.route.mtu as usize).min(u16::MAX.into());
        let longest_payload = mtu.saturating_sub(headers.ip_len() + UDP_HEADER_LEN);
        Ok(Fast { headers, port, longest_payload, neighbour: hop.neighbour(), used: false })
    }

    /// Looks the destinations up again, after a change that may concern them.
    pub(crate) fn refresh_destinations(&mut self, id: SocketId) {
        let Some(datagram) = self.datagram(id) else { return };
        let mut refreshed = Vec::new();
        for (index, destination) in datagram.destinations.list.iter_mut().enumerate() {
            match destination.state {
                State::Untried => continue,
                State::Fast(_) if refreshed.len() < MOST_REFRESHED => refreshed.push(index),
                _ => {}
            }
            destination.state = State::Approved { at: 0, delay: MILLISECOND };
        }
        refreshed.into_iter().for_each(|index| self.resolve_destination(id, index));
    }

    /// Follows what the kernel does not announce: path MTUs, and on older kernels local members.
    pub(super) fn age_destinations(&mut self, id: SocketId, now: u64) {
        let (Some(network), Some(datagram)) =
            (&mut self.network, self.sockets.get_mut(id).and_then(Socket::datagram))
        else {
            return;
        };
        let (destinations, mut any_used) = (&mut datagram.destinations, false);
        if now - destinations.refreshed_at
            < if network.monitor.reports_membership() { SECOND } else { 0 }
        {
            return;
        }
        destinations.refreshed_at = now;
        let tracked = network.policy.filters_input || network.policy.filters_output;
        for destination in &mut destinations.list {
            let State::Fast(fast) = &mut destination.state else { continue };
            if std::mem::take(&mut fast.used) {
                any_used = true;
                network.keep_fresh(fast.neighbour, now);
            }
            if tracked && now - destination.approved_at > TRACKING_REFRESH {
                destination.state = State::Untried;
            }
        }
        if any_used {
            self.refresh_destinations(id);
        }
    }
}

/// A device drains by itself, and the kernel would block here too, so this waits where it is.
fn send_patiently(ring: &mut Ring, frame: &Frame<'_>) -> Result<(), SendError> {
    let mut deadline = None;
    loop {
        match ring.send(frame) {
            Err(SendError::Full)
                if Clock::exact()
                    < *deadline.get_or_insert_with(|| Clock::exact() + FULL_DEVICE_PATIENCE) =>
            {
                ring.flush();
                ring.device().maintain(false);
            }
            result => return result,
        }
    }
}

/// As steady as the kernel's label for the flow, though not the same.
fn flow_label(source: SocketAddr, destination: SocketAddr) -> u32 {
    use std::hash::BuildHasher;
    (foldhash::fast::FixedState::default().hash_one((source, destination)) as u32 & 0xf_ffff).max(1)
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
            (None, false) if socket.chose_hop_limit => {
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
