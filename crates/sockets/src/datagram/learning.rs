//! Steering the flows that the kernel is seen to deliver.

use std::net::SocketAddr;

use shunt_device::{Delivery, FlowKey, Protocol};
use shunt_netlink::{Diagnostics, RouteQuery};
use shunt_settings::{Adopt, Role};
use shunt_stats::Reason;
use shunt_sys::{Result, option};

use super::peek::{Peeked, peek_with_destination};
use super::shares_port;
use super::steering::Flow;
use crate::address::scope_of;
use crate::interest::FAILED;
use crate::rings::Urgency;
use crate::{SocketId, Stack};

const MOST_FLOWS: usize = 4096;
/// While nothing is learnt, at most this many datagrams pass between two looks.
const LONGEST_PAUSE: u32 = 64;

impl Stack {
    /// Steers the flow of the datagram that the kernel is about to deliver, now and then.
    pub(super) fn learn_from_kernel(&mut self, id: SocketId) -> Result<()> {
        self.steer_memberships(id);
        let Some(socket) = self.sockets.get_mut(id) else { return Ok(()) };
        let fd = socket.fd();
        let Some(datagram) = socket
            .datagram()
            .filter(|datagram| datagram.kernel_events & FAILED == 0 && datagram.draining.is_none())
        else {
            return Ok(());
        };
        if let Some(later) = datagram.steering.until_look.checked_sub(1) {
            datagram.steering.until_look = later;
            return Ok(());
        }
        let peeked = peek_with_destination(fd, &datagram.options)?;
        if let Some(limit) = datagram.steering.doubtful_before
            && peeked.system_time.is_none_or(|stamp| stamp <= limit)
        {
            return Ok(());
        }
        let _raised = self.host.raise();
        let learnt = self.steer(id, &peeked);
        if learnt.is_err() {
            // Room may have been reserved for a flow that was then refused.
            self.revise_reservations(id);
        }
        let Some(socket) = self.sockets.get_mut(id) else { return Ok(()) };
        if let Some(steering) = socket.datagram().map(|datagram| &mut datagram.steering) {
            let passing = matches!(learnt, Ok(true) | Err(Reason::Opening | Reason::Busy));
            steering.pause = if passing { 0 } else { (2 * steering.pause).clamp(1, LONGEST_PAUSE) };
            steering.until_look = steering.pause;
            let is_for_group = peeked.destination.is_some_and(|it| it.is_multicast());
            steering.postponed =
                Some(peeked).filter(|_| is_for_group && learnt == Err(Reason::Opening));
        }
        learnt.err().inspect(|&reason| socket.note_refusal(reason));
        Ok(())
    }

    /// A ring has opened. A group needs some time on it before the filter may take the group, and
    /// that starts now for those that have waited.
    pub(crate) fn steer_postponed_groups(&mut self) {
        let _raised = self.host.raise();
        for id in self.sockets.ids() {
            let datagram = self.datagram(id).filter(|datagram| datagram.draining.is_none());
            if let Some(peeked) = datagram.and_then(|datagram| datagram.steering.postponed)
                && self.steer(id, &peeked) != Err(Reason::Opening)
                && let Some(datagram) = self.datagram(id)
            {
                datagram.steering.postponed = None;
            }
        }
    }

    /// Returns whether the flow is new.
    fn steer(&mut self, id: SocketId, peeked: &Peeked) -> Result<bool, Reason> {
        let (source, destination) =
            (peeked.source.address(), peeked.destination.ok_or(Reason::Unresolved)?);
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        if socket.candidacy.in_kernel != 0 {
            return Err(Reason::Busy);
        } else if socket.may_have_unseen_waiter() {
            return Err(Reason::UnseenWaiter);
        }
        let (fd, urgency) = (socket.fd(), socket.candidacy.urgency());
        let adopt = socket.adopt;
        let datagram = socket.datagram().ok_or(Reason::Closing)?;
        let options = datagram.options;
        let local = SocketAddr::new(destination, options.local.port());
        let exact = FlowKey::new(Protocol::Udp, local, Some(source));
        let any_source = FlowKey { remote: None, ..exact };
        let flows = &datagram.steering.flows;
        let is_known = if destination.is_multicast() {
            let (source, groups) =
                ((peeked.source.ip, peeked.source.port), datagram.groups.as_ref());
            groups.is_some_and(|it| it.admits_any(destination.into(), peeked.interface, source))
        } else {
            flows.iter().any(|flow| flow.key == exact || flow.key == any_source)
        };
        if is_known {
            return Ok(false);
        }
        if flows.len() >= MOST_FLOWS {
            return Err(Reason::NoResources);
        }
        if self.host.decide(Role::UdpReceiver, Some(local), Some(source), adopt) == Adopt::Never {
            return Err(Reason::Rule);
        }

        let network = self.network.as_mut().ok_or(Reason::NoDevice)?;
        network.check_untranslated(Protocol::Udp, local, source)?;
        let back = network.route(&RouteQuery {
            interface: scope_of(source).or(options.bound_device),
            ..RouteQuery::to(source.ip())
        });
        let unfiltered = !network.policy.translates
            && (!network.policy.filters_input || self.host.settings().udp_skip_firewall);
        if destination.is_multicast() {
            // A connected socket hears one port of one source, which a group's rule cannot express.
            // With `UDP_GRO` the kernel merges its copies, which then cannot be paired.
            let merges = option::get(fd, libc::SOL_UDP, libc::UDP_GRO) == Ok(1);
            if options.peer.is_some()
                || merges
                || matches!(back, Err(Reason::Loopback | Reason::Ipsec))
            {
                return Err(back.err().unwrap_or(Reason::UnusualCall));
            }
            return self.steer_group(id, destination, peeked, unfiltered);
        }
        let back = back?;
        let interface = peeked.interface.unwrap_or(back.interface);
        // A broadcast is for every socket on the port.
        if !network.is_own_address(destination, interface) {
            return Err(Reason::Loopback);
        }
        let is_contested = shares_port(fd);
        if is_contested && network.diagnostics.is_none() {
            network.diagnostics = Diagnostics::open().ok();
        }
        let steering = &mut self.datagram(id).ok_or(Reason::Closing)?.steering;
        steering.next_contested = steering.next_contested.or(Some(0)).filter(|_| is_contested);
        let key =
            if unfiltered && options.peer.is_none() && !is_contested { any_source } else { exact };
        self.steer_unicast(id, key, interface, urgency).map(|()| true)
    }

    fn steer_unicast(
        &mut self,
        id: SocketId,
        key: FlowKey,
        interface: u32,
        urgency: Urgency,
    ) -> Result<(), Reason> {
        let port = self.shared_port(interface, urgency)?;
        self.reserve_backlog(id, port, urgency)?;
        let ring = &mut Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.ring;
        ring.steer(&key, Delivery::Exclusive, id.0).map_err(|_| Reason::NoResources)?;
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        socket.note_accelerated(&ring.link().name);
        let steering = &mut socket.datagram().ok_or(Reason::Closing)?.steering;
        steering.flows.push(Flow { key, port, interface });
        steering.kernel_is_older = true;
        Ok(())
    }
}
