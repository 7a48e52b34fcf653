//! Moving a group's sources between the kernel and the rings, which both get its datagrams.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use shunt_device::{Delivery, Device, FlowKey};
use shunt_ring::{Ip, UDP_HEADER_LEN};
use shunt_stats::Reason;
use shunt_sys::Clock;

use super::Datagram;
use super::filter::{self, MOST_FILTERED};
use super::peek::{Peeked, Walk};
use super::steering::{Flow, Source, Steering};
use crate::socket::Socket;
use crate::{SocketId, Stack};

/// Microseconds in which another core gets a datagram from the ring's tap to the socket's queue, even
/// if an interrupt comes between. The kernel's own way to wait for that takes milliseconds.
const IN_FLIGHT: u64 = 100;
/// The kernel compiles a whole filter at each change. Waiting until it has delivered one datagram for
/// this many sources in the filter keeps that work in proportion to the traffic.
const SOURCES_PER_MISS: usize = 4;

/// Lets the datagrams that the kernel has begun to deliver reach the socket or its filter.
fn await_deliveries() {
    let until = Clock::exact() + IN_FLIGHT;
    while Clock::exact() < until {
        std::hint::spin_loop();
    }
}

/// The longest payload in an IP packet of `mtu` bytes.
fn longest_payload(ip: Ip, mtu: usize) -> usize {
    mtu.saturating_sub(UDP_HEADER_LEN + if ip.is_v4() { 20 } else { 40 })
}

/// The longest payload that no path fragments (RFC 791 §3.1, RFC 8200 §5).
pub(super) fn always_whole(ip: Ip) -> usize {
    longest_payload(ip, if ip.is_v4() { 576 } else { 1280 })
}

impl Stack {
    /// If the datagram's source is known already, has the rings deliver every length that they have
    /// seen from it, and says whether that is more than they do now.
    pub(super) fn widen_known_source(
        &mut self,
        id: SocketId,
        peeked: &Peeked,
        group: IpAddr,
    ) -> Option<Result<bool, Reason>> {
        let flows = &mut self.sockets.get_mut(id)?.datagram()?.steering.flows;
        let (mut known, mut widened, mut is_split) = (false, false, false);
        for flow in flows.iter_mut().filter(|flow| flow.key.local.0 == group) {
            let mtu = Self::port(&mut self.ports, flow.port).map_or(0, |port| port.ring.link().mtu);
            for source in flow
                .sources
                .iter_mut()
                .filter(|source| source.is(peeked.source.ip, peeked.source.port))
            {
                let longest = source.longest_seen.min(longest_payload(source.ip, mtu as usize));
                known |= peeked.interface.is_none_or(|interface| interface == flow.interface);
                source.longest_planned = source.longest_planned.max(longest);
                widened |= source.awaits_filter();
                is_split |= source.longest.is_some();
            }
        }
        known.then(|| if widened { self.note_miss(id, is_split).map(|()| true) } else { Ok(false) })
    }

    /// Steers the datagram's source, on the interfaces where the socket has joined the group.
    pub(super) fn steer_group(
        &mut self,
        id: SocketId,
        key: FlowKey,
        peeked: &Peeked,
        reply_from: Option<IpAddr>,
        unfiltered: bool,
    ) -> Result<bool, Reason> {
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        let urgency = socket.candidacy.urgency();
        let takes_all = unfiltered && !socket.multicast.filters_sources;
        let mut interfaces = socket.multicast.interfaces(key.local.0);
        interfaces.retain(|&joined| peeked.interface.is_none_or(|interface| interface == joined));
        // The kernel's verdict on a source holds only for the interface that it came by.
        if interfaces.is_empty() || (interfaces.len() > 1 && !takes_all) {
            return Err(Reason::Interface);
        }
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
        let exclusive = takes_all && self.host.settings().multicast_exclusive;
        for &port in &ports {
            self.open_group(id, key, port, exclusive)?;
        }

        let datagram = self.sockets.get_mut(id).and_then(Socket::datagram);
        let Steering { flows, kernel_is_older, .. } =
            &mut datagram.ok_or(Reason::Closing)?.steering;
        let mut needs_filter = false;
        let (ip, netlink) =
            (peeked.source.ip, &mut self.network.as_mut().ok_or(Reason::NoDevice)?.netlink);
        for flow in flows.iter_mut().filter(|flow| flow.key == key && ports.contains(&flow.port)) {
            // With no route back, the kernel offers the interface's first address.
            let reply_from = reply_from.or_else(|| {
                netlink.addresses(flow.interface).ok()?.into_iter().find(IpAddr::is_ipv4)
            });
            flow.sources.push(Source {
                ip,
                port: (!unfiltered).then_some(peeked.source.port),
                reply_from: reply_from.map_or(Ip::v4([0; 4]), Ip::from),
                longest: (!flow.shared).then(|| always_whole(ip)),
                longest_planned: always_whole(ip),
                longest_seen: 0,
            });
            *kernel_is_older |= !flow.shared;
            needs_filter |= flow.shared;
        }
        if needs_filter {
            self.note_miss(id, false)?;
        }
        if let (Some(socket), Some(port)) =
            (self.sockets.get(id), Self::port(&mut self.ports, ports[0]))
        {
            socket.note_accelerated(&port.ring.link().name);
        }
        Ok(true)
    }

    /// Has a ring receive a group. Unless it alone does, it delivers no source yet.
    fn open_group(
        &mut self,
        id: SocketId,
        key: FlowKey,
        port: usize,
        exclusive: bool,
    ) -> Result<(), Reason> {
        let steering = &mut self
            .sockets
            .get_mut(id)
            .and_then(Socket::datagram)
            .ok_or(Reason::Closing)?
            .steering;
        if steering.flows.iter().any(|flow| flow.key == key && flow.port == port) {
            return Ok(());
        }
        let ring = &mut Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.ring;
        let wanted = if exclusive { Delivery::Exclusive } else { Delivery::Shared };
        ring.steer(&key, wanted, id.0).map_err(|_| Reason::NoResources)?;
        let shared = !exclusive || ring.delivery(&key) == Some(Delivery::Shared);
        steering.flows.push(Flow {
            key,
            port,
            interface: ring.link().index,
            sources: Vec::new(),
            shared,
        });
        steering.has_groups = true;
        // A device may wake through another descriptor once it shares a flow.
        self.sleepers.rouse_leader();
        Ok(())
    }

    /// The kernel is delivering a datagram that a ring would, were the filter rebuilt. `is_split` says
    /// that a ring delivers its source's shorter ones.
    fn note_miss(&mut self, id: SocketId, is_split: bool) -> Result<(), Reason> {
        let datagram = self.datagram(id).ok_or(Reason::Closing)?;
        let may_reorder = is_split && datagram.order_is_unsure();
        let steering = &mut datagram.steering;
        let shared = steering.flows.iter().filter(|flow| flow.shared);
        let filtered = shared.flat_map(|flow| &flow.sources).flat_map(|it| it.longest).count();
        steering.missed += 1;
        let is_due = may_reorder || steering.missed * SOURCES_PER_MISS >= filtered;
        if is_due { self.switch_to_plan(id) } else { Ok(()) }
    }

    /// Has the rings deliver all that is planned. If the kernel refuses the filter, the plan is
    /// dropped, and as the misses still stand, its sources are then tried one at a time.
    fn switch_to_plan(&mut self, id: SocketId) -> Result<(), Reason> {
        let mut result = Err(Reason::NoResources);
        self.with_both_delivering(id, |stack, fd| {
            let Some(Datagram { steering, .. }) = stack.datagram(id) else { return };
            let mut flows = steering.flows.clone();
            for source in flows.iter_mut().flat_map(|flow| &mut flow.sources) {
                source.longest = Some(source.longest_planned);
            }
            if filter::install(fd, &flows) {
                (steering.flows, steering.kernel_is_older, steering.missed) = (flows, true, 0);
                result = Ok(());
            } else {
                steering.flows.iter_mut().for_each(Flow::drop_plan);
            }
        });
        result
    }

    fn catch_up_with_kernel(&mut self) {
        self.ports.iter_mut().flatten().for_each(|port| port.ring.device().catch_up());
        self.drain_rings();
    }

    /// Moves multicast between ring and kernel. Both deliver for a moment, so that nothing is lost,
    /// and whatever both delivered is then taken out of the queue.
    pub(super) fn with_both_delivering(
        &mut self,
        id: SocketId,
        switch: impl FnOnce(&mut Self, BorrowedFd<'_>),
    ) {
        let Some(fd) = self.sockets.get(id).map(Socket::fd) else { return };
        // Once the walk is at the end and the rings have caught up and are empty, in that order,
        // no datagram that it has passed can turn up on a ring.
        let mut walk = Walk::start(fd);
        walk.iter_mut().for_each(|walk| walk.go_on(|_, _| {}));
        self.catch_up_with_kernel();
        let earlier = self.datagram(id).map_or(0, |datagram| datagram.queue.len());
        // What the rings have judged by the old sources must meet the old filter.
        await_deliveries();
        switch(self, fd);
        // What the rings have now must be in the kernel's queue too, if it ever will be.
        await_deliveries();
        self.catch_up_with_kernel();
        let Some(Datagram { queue, options, .. }) = self.datagram(id) else { return };
        if let Some(walk) = walk.as_mut().filter(|_| queue.len() > earlier) {
            walk.go_on_with_destinations(options, |peeked, payload| {
                let (source, to) = ((peeked.source.ip, peeked.source.port), peeked.destination);
                queue.remove_copy(earlier, source, to.map(Ip::from), peeked.system_time, payload);
            });
        }
    }
}
