//! Steering the flows that the kernel is seen to deliver.

use std::net::SocketAddr;

use shunt_device::{Delivery, FlowKey, Protocol};
use shunt_netlink::RouteQuery;
use shunt_policy::Direction;
use shunt_ring::UDP_HEADER_LEN;
use shunt_settings::Role;
use shunt_stats::Reason;
use shunt_sys::{Result, option};

use super::{Flow, Steering};
use crate::carrier::Context;
use crate::carrier::datagram::detours::Cause;
use crate::carrier::datagram::peek::{Peeked, peek_with_destination};
use crate::carrier::datagram::shares_port;
use crate::lifecycle::Obstacle;
use crate::network::flow_of;
use crate::request::scope_of;
use crate::socket::{Culprit, Socket};

const MOST_FLOWS: usize = 4096;
/// While nothing is learnt, at most this many datagrams pass between two looks.
pub(super) const LONGEST_PAUSE: u32 = 64;
/// Steering a flow costs as much as dozens of datagrams. So beyond this many, flows are steered
/// quickly only while the earlier ones are being used.
const FLOWS_ON_TRUST: u64 = 256;

impl Steering {
    /// Now and then, steers the flow of the datagram that the kernel is about to deliver. Returns
    /// what stood in the way, or an error of the socket's that the peek has used up.
    pub(crate) fn learn(
        &mut self,
        socket: &mut Socket,
        cx: &mut Context,
    ) -> Result<Option<Obstacle>> {
        if let Some(later) = self.until_look.checked_sub(1) {
            self.until_look = later;
            return Ok(None);
        } else if !cx.timers.may_take_step(cx.clock.now()) {
            return Ok(None);
        }
        let peeked = peek_with_destination(socket.fd(), &self.options)?;
        if self.doubtful_before.is_some_and(|limit| peeked.system_time <= Some(limit)) {
            return Ok(None);
        }
        let _raised = cx.host.raise();
        let learnt = self.steer(&peeked, socket, cx);
        self.detour = Some(match learnt {
            Ok(true) => Reason::WarmingUp,
            Ok(false) => self.why_unsteered(&peeked, cx),
            Err(obstacle) => obstacle.reason(),
        });
        if self.detour == Some(Reason::Fragmented) {
            self.steer_fragments(&peeked, cx);
        } else if learnt.is_err() {
            // Room may have been reserved for a flow that was then refused.
            self.revise_reservations(socket, cx);
        }
        let passing = matches!(learnt, Ok(true) | Err(Obstacle::Opening | Obstacle::Busy));
        let passing = passing & self.weigh_source(&learnt, socket, cx);
        self.pause = if passing { 0 } else { (2 * self.pause).clamp(1, LONGEST_PAUSE) };
        self.until_look = self.pause;
        let is_for_group = peeked.destination.is_some_and(|it| it.is_multicast());
        self.postponed =
            (is_for_group && learnt == Err(Obstacle::Opening)).then(|| Box::new(peeked));
        self.postponed.iter().for_each(|_| cx.rings.postpone(socket.id()));
        Ok(learnt.err())
    }

    /// Why the kernel's datagrams are not on a ring, as far as the last look has shown.
    pub(in crate::carrier::datagram) fn cause(&self) -> Cause {
        match self.detour.unwrap_or(Reason::WarmingUp) {
            Reason::UnusualCall if self.options.peer.is_some() => Culprit::Named("connect").into(),
            Reason::UnusualCall => Culprit::Option((libc::SOL_UDP, libc::UDP_GRO)).into(),
            reason => reason.into(),
        }
    }

    /// Why the kernel has a datagram whose flow is steered.
    fn why_unsteered(&self, peeked: &Peeked, cx: &mut Context) -> Reason {
        const LOOPBACK: u32 = 1;
        let is_for_it =
            |flow: &&Flow| Some(SocketAddr::from(flow.key.local).ip()) == peeked.destination;
        let Some(flow) = self.flows.iter().find(is_for_it) else { return Reason::WarmingUp };
        let mtu = cx.rings.ring(flow.slot).map_or(usize::MAX, |it| it.device().capabilities().mtu);
        let headers = UDP_HEADER_LEN + if peeked.source.ip.is_v4() { 20 } else { 40 };
        let source = peeked.source.ip.canonical();
        let is_local = source.is_loopback() || Some(source) == peeked.destination;
        match peeked.interface.unwrap_or(flow.permit.flow.interface) {
            interface if is_local || interface == LOOPBACK => Reason::Loopback,
            interface if interface != flow.permit.flow.interface => Reason::Interface,
            _ if peeked.len + headers > mtu && !self.options.wanted.merging() => Reason::Fragmented,
            // It was in the kernel's queue before its flow was steered.
            _ => Reason::WarmingUp,
        }
    }

    /// Has the ring take the fragments of a steered flow, now that the kernel has joined some.
    fn steer_fragments(&mut self, peeked: &Peeked, cx: &mut Context) -> Option<()> {
        let local = SocketAddr::new(peeked.destination?, self.options.local.port);
        let exact = FlowKey::new(Protocol::Udp, local, Some(peeked.source.address()));
        let is_its =
            |it: &&mut Flow| it.key == exact || it.key == FlowKey { remote: None, ..exact };
        let flow = self.flows.iter_mut().find(is_its).filter(|it| !it.permit.flow.is_fragmented)?;
        cx.rings.ring(flow.slot)?.device().capabilities().steers_fragments.then_some(())?;
        let permit = cx.network.judge_fragments(&flow.permit, Direction::In)?;
        cx.rings.ring(flow.slot)?.steer_fragments(&flow.key).ok()?;
        (flow.permit, self.detour) = (permit, Some(Reason::WarmingUp));
        Some(())
    }

    /// Counts a source that was not steered, and has the socket handed back if nearly all are like
    /// that. Returns whether the flows so far have paid their way.
    fn weigh_source(
        &mut self,
        learnt: &Result<bool, Obstacle>,
        socket: &Socket,
        cx: &mut Context,
    ) -> bool {
        let (flows, counters) = (self.flows.len(), &socket.counters);
        if flows as u64 <= FLOWS_ON_TRUST || socket.lifecycle().is_immediate() {
            return true;
        }
        let is_new = *learnt == Ok(true) || flows >= MOST_FLOWS && learnt.is_err();
        // This datagram stands for those that have passed since the last look.
        if is_new && self.turnover.note_sources(1 + self.pause, counters.accelerated_messages()) {
            cx.timers.add_hand_back(socket.id(), Reason::ManyPeers);
        }
        flows as u64 - FLOWS_ON_TRUST <= counters.rx_packets.get() / 2
    }

    /// A group needs some time on its ring before the filter may take it. For one that found the
    /// ring still opening, that time starts now, and not with its next datagram.
    pub(crate) fn steer_postponed(&mut self, socket: &mut Socket, cx: &mut Context) {
        let Some(peeked) = self.postponed.take() else { return };
        if self.steer(&peeked, socket, cx) == Err(Obstacle::Opening) {
            self.postponed = Some(peeked);
            cx.rings.postpone(socket.id());
        }
    }

    /// Returns whether the flow is new.
    fn steer(
        &mut self,
        peeked: &Peeked,
        socket: &mut Socket,
        cx: &mut Context,
    ) -> Result<bool, Obstacle> {
        let destination = peeked.destination.ok_or(Reason::Unresolved)?;
        let source = peeked.source.address();
        if socket.is_in_kernel_call() {
            return Err(Obstacle::Busy);
        } else if socket.may_have_unseen_waiter() {
            return Err(Obstacle::UnseenWaiter);
        }
        let local = SocketAddr::new(destination, self.options.local.port);
        let exact = FlowKey::new(Protocol::Udp, local, Some(source));
        let any_source = FlowKey { remote: None, ..exact };
        let is_known = if destination.is_multicast() {
            let (group, source) = (destination.into(), peeked.sender());
            self.groups().is_some_and(|it| it.admits_any(group, peeked.interface, source))
        } else {
            self.flows.iter().any(|flow| flow.key == exact || flow.key == any_source)
        };
        if is_known {
            return Ok(false);
        } else if self.flows.len() >= MOST_FLOWS {
            return Err(Reason::NoResources.into());
        } else if socket.forbids(cx.host, Role::UdpReceiver, local, Some(source)) {
            return Err(Reason::Rule.into());
        }

        cx.timers.note_step(cx.clock.now());
        let interface = scope_of(source).or(self.options.bound_device);
        let back = cx.network.route(&RouteQuery { interface, ..RouteQuery::to(source.ip()) });
        if destination.is_multicast() {
            // A connected socket hears one port of one source, which a group's rule cannot express.
            // With `UDP_GRO` the kernel merges its copies, which then cannot be paired.
            let merges = option::get(socket.fd(), libc::SOL_UDP, libc::UDP_GRO) == Ok(1);
            if self.options.peer.is_some() || merges || back == Err(Reason::Loopback) {
                return Err(back.err().unwrap_or(Reason::UnusualCall).into());
            }
            return self.steer_group(destination, peeked, socket, cx).map(|()| true);
        }
        let interface = peeked.interface.unwrap_or(back?.interface);
        // A broadcast is for every socket on the port.
        if !cx.network.is_own_address(destination, interface) {
            return Err(Reason::Loopback.into());
        }
        let is_contested = shares_port(socket.fd());
        self.next_contested = self.next_contested.or(Some(0)).filter(|_| is_contested);
        // The policy is read with the first ring.
        cx.opener().shared(interface)?;
        let flow = flow_of(socket.fd(), Protocol::Udp, (local, Some(source)), interface);
        let mut for_all = None;
        if self.options.peer.is_none() && !is_contested {
            let flow = shunt_policy::Flow { remote_ip: None, remote_port: None, ..flow };
            for_all = cx.network.judge(flow, &[Direction::In])?.ok();
        }
        let (key, permit) = match for_all {
            Some(permit) => (any_source, permit),
            None => (exact, cx.network.admit(socket, flow, &[Direction::In])?),
        };
        let slot = self.reserve_ring(interface, cx)?;
        self.add_rule((key, Delivery::Exclusive), None, slot, socket, cx)?;
        self.flows.push(Flow { key, slot, permit });
        Ok(true)
    }
}
