//! The unicast flows that a socket has taken from the kernel, and giving flows back.

use std::net::SocketAddr;

use shunt_device::{Device, FlowKey};
use shunt_stats::Reason;
use shunt_sys::realtime_nanos;
use smallvec::SmallVec;

use super::filter::GroupKey;
use super::peek::Peeked;
use crate::interest::READABLE;
use crate::rings::Urgency;
use crate::sleep::kernel_events;
use crate::socket::Socket;
use crate::{SocketId, Stack};

/// How many of a shared port's flows the kernel is asked about at one visit.
const FLOWS_PER_VISIT: usize = 8;

/// One unicast flow that is steered to the socket.
#[derive(Clone, Debug)]
pub(super) struct Flow {
    pub(super) key: FlowKey,
    pub(super) port: usize,
    pub(super) interface: u32,
}

/// The room that a socket has asked a ring to keep for its bursts.
#[derive(Clone, Copy, Debug)]
struct Reservation {
    port: usize,
    bytes: usize,
    /// The ring's drops that the socket has counted, or that came before its time.
    drops: u64,
}

#[derive(Debug, Default)]
pub(super) struct Steering {
    /// The kernel's queue holds datagrams from before a flow was steered.
    pub(super) kernel_is_older: bool,
    /// When a flow was last given back, in nanoseconds of `CLOCK_REALTIME`.
    pub(super) released_at: u64,
    /// It holds datagrams from before this time, when the kernel accepted what it may now refuse.
    pub(super) doubtful_before: Option<u64>,
    pub(super) flows: Vec<Flow>,
    /// The kernel's datagrams that pass before the next look at one, and between two looks.
    pub(super) until_look: u32,
    pub(super) pause: u32,
    /// Set if another process could bind its port: the next flow to ask the kernel about.
    pub(super) next_contested: Option<usize>,
    /// A group's datagram that found its ring still opening.
    pub(super) postponed: Option<Peeked>,
    /// A group that the kernel has delivered whole, and the next membership to steer if it is alike.
    pub(super) next_membership: Option<(GroupKey, usize)>,
    reservations: SmallVec<[Reservation; 1]>,
}

impl Steering {
    pub(super) fn note_kernel_is_empty(&mut self) {
        (self.kernel_is_older, self.doubtful_before) = (false, None);
    }

    /// Whether the ring at `port` brings the socket anything.
    pub(super) fn uses(&self, port: usize) -> bool {
        self.reservations.iter().any(|reservation| reservation.port == port)
    }

    pub(super) fn uses_a_ring(&self) -> bool {
        !self.reservations.is_empty()
    }
}

impl Stack {
    /// The kernel may now refuse what it accepted, so the datagrams that it holds prove nothing.
    pub(super) fn doubt_backlog(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        if let Some(datagram) = socket.datagram() {
            datagram.steering.postponed = None;
            datagram.steering.doubtful_before =
                (kernel_events(fd, READABLE) & READABLE != 0).then(realtime_nanos);
        }
    }

    /// Has the ring at `port`, which is about to get a flow of the socket's, keep room for all that
    /// its receive buffer could hold.
    pub(super) fn reserve_backlog(
        &mut self,
        id: SocketId,
        port: usize,
        urgency: Urgency,
    ) -> Result<(), Reason> {
        let datagram = self.datagram(id).ok_or(Reason::Closing)?;
        if datagram.steering.uses(port) {
            return Ok(());
        }
        let bytes = datagram.options.receive_buffer;
        let backlogs = &self.network.as_ref().ok_or(Reason::NoDevice)?.backlogs;
        self.hold_backlog(port, backlogs.get(&port).unwrap_or(&0) + bytes, urgency)?;
        *self.network.as_mut().ok_or(Reason::NoDevice)?.backlogs.entry(port).or_default() += bytes;
        let ring = &Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.ring;
        let reservation = Reservation { port, bytes, drops: ring.counters().receive_drops.get() };
        self.datagram(id).ok_or(Reason::Closing)?.steering.reservations.push(reservation);
        Ok(())
    }

    /// Follows a change in the socket's receive buffer, or in the rings that it uses.
    pub(super) fn revise_reservations(&mut self, id: SocketId) {
        self.count_ring_drops(id);
        let datagram = self.sockets.get_mut(id).and_then(Socket::datagram);
        let (Some(datagram), Some(network)) = (datagram, &mut self.network) else { return };
        let (Steering { flows, reservations, .. }, groups) =
            (&mut datagram.steering, &datagram.groups);
        let mut changed = SmallVec::<[_; 2]>::new();
        reservations.retain(|Reservation { port, bytes, .. }| {
            let is_used = flows.iter().any(|flow| flow.port == *port)
                || groups.iter().flat_map(|it| it.steered()).any(|(_, other)| other == *port);
            let wanted = if is_used { datagram.options.receive_buffer } else { 0 };
            if wanted != *bytes {
                let total = network.backlogs.entry(*port).or_default();
                *total = *total + wanted - std::mem::replace(bytes, wanted);
                changed.push((*port, *total));
            }
            is_used
        });
        for (port, total) in changed {
            // A ring that cannot grow goes on as it is.
            let _ = self.hold_backlog(port, total, Urgency::Soon);
        }
    }

    /// A ring that has no room cannot say whose frames it drops, so each of its sockets counts them.
    pub(super) fn count_ring_drops(&mut self, id: SocketId) {
        let Some(Socket { path: crate::socket::Path::Datagram(datagram), counters, .. }) =
            self.sockets.get_mut(id)
        else {
            return;
        };
        for Reservation { port, drops, .. } in &mut datagram.steering.reservations {
            if let Some(port) = Self::port(&mut self.ports, *port) {
                let total = port.ring.counters().receive_drops.get();
                counters.drops_ring_full.add(total.saturating_sub(std::mem::replace(drops, total)));
            }
        }
    }

    /// Removes the rules of `flows`, each with its ring, and takes in all that they brought.
    /// Returns the time by which they were gone.
    pub(super) fn release_flows(&mut self, id: SocketId, flows: &[(FlowKey, usize)]) -> u64 {
        let _raised = self.host.raise();
        for (key, port) in flows {
            Self::port(&mut self.ports, *port)
                .into_iter()
                .for_each(|it| it.ring.unsteer(key, id.0));
        }
        let released_at = realtime_nanos();
        self.ports.iter_mut().flatten().for_each(|port| port.ring.device().catch_up());
        self.drain_rings();
        self.sort_staged(Some(id));
        for (key, port) in flows {
            Self::port(&mut self.ports, *port).into_iter().for_each(|it| it.ring.forget(key, id.0));
        }
        if let Some(steering) = self.datagram(id).map(|datagram| &mut datagram.steering) {
            (steering.released_at, steering.until_look, steering.pause) = (released_at, 0, 0);
        }
        released_at
    }

    /// Gives the kernel the unicast flows that `chosen` picks. What they brought stays in the queue.
    fn unsteer_unicast(&mut self, id: SocketId, chosen: impl Fn(&Flow) -> bool) {
        let Some(datagram) = self.datagram(id) else { return };
        let leaving = datagram.steering.flows.extract_if(.., |flow| chosen(flow));
        let leaving: Vec<_> = leaving.map(|flow| (flow.key, flow.port)).collect();
        if !leaving.is_empty() {
            self.release_flows(id, &leaving);
            self.revise_reservations(id);
            self.run_pending();
        }
    }

    pub(super) fn unsteer_all(&mut self, id: SocketId) {
        self.datagram(id).into_iter().for_each(|it| it.steering.next_membership = None);
        self.unsteer_groups(id, |_, _| true);
        self.unsteer_unicast(id, |_| true);
        self.revise_reservations(id);
    }

    /// Gives up the flows whose ring or address is gone.
    pub(crate) fn unsteer_stale(&mut self, id: SocketId) {
        let Some(flows) = self.datagram(id).map(|datagram| datagram.steering.flows.clone()) else {
            return;
        };
        let serviceable: Vec<_> = (0..self.ports.len()).map(|it| self.is_serviceable(it)).collect();
        let is_gone = |port: usize| serviceable.get(port) != Some(&true);
        let is_stale = |flow: &Flow| {
            let network = self.network.as_mut();
            is_gone(flow.port)
                || !network.is_some_and(|it| it.is_own_address(flow.key.local.0, flow.interface))
        };
        let stale: Vec<_> =
            flows.into_iter().filter(is_stale).map(|flow| (flow.key, flow.port)).collect();
        self.unsteer_unicast(id, |flow| stale.contains(&(flow.key, flow.port)));
        self.unsteer_groups(id, |_, port| is_gone(port));
    }

    /// Another socket now has `port` too, and the kernel may choose it for flows that were steered.
    pub fn reconsider_port(&mut self, port: u16) {
        for id in self.sockets.ids() {
            if self.datagram(id).is_some_and(|datagram| datagram.options.local.port() == port) {
                self.yield_port(id);
            }
        }
    }

    fn yield_port(&mut self, id: SocketId) {
        self.unsteer_unicast(id, |_| true);
        // Asking whether it has a backlog would be a system call for each pair of sockets.
        if let Some(datagram) = self.datagram(id) {
            datagram.steering.doubtful_before = Some(realtime_nanos());
        }
    }

    /// Linux does not announce that another process has bound a port. So this asks which socket
    /// the kernel would now choose for a few flows, and gives them all back if it is another.
    pub(super) fn check_for_successor(&mut self, id: SocketId) {
        let (Some(socket), Some(network)) = (self.sockets.get_mut(id), &mut self.network) else {
            return;
        };
        let fd = socket.fd();
        let Some(steering) = socket.datagram().map(|datagram| &mut datagram.steering) else {
            return;
        };
        let (Some(next), count @ 1..) = (&mut steering.next_contested, steering.flows.len()) else {
            return;
        };
        let inode = rustix::fs::fstat(fd).map(|status| status.st_ino);
        let is_still_ours = |Flow { key, interface, .. }: &Flow| {
            let (to, from) = (SocketAddr::from(key.local), key.remote.map(SocketAddr::from));
            let mut ask = from.zip(network.diagnostics.as_mut()).into_iter();
            ask.any(|(from, kernel)| kernel.udp_receiver(from, to, *interface) == inode)
        };
        let start = std::mem::replace(next, (*next + FLOWS_PER_VISIT) % count);
        let flows = steering.flows.iter().cycle().skip(start);
        if !flows.take(count.min(FLOWS_PER_VISIT)).all(is_still_ours) {
            self.yield_port(id);
        }
    }
}
