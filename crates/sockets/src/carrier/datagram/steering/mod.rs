//! The flows that a UDP socket has taken from the kernel, and giving them back.

mod learning;
mod multicast;
mod rules;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use shunt_device::{FlowKey, Protocol};
use shunt_stats::Reason;
use shunt_sys::realtime_nanos;
use smallvec::SmallVec;

pub(super) use self::multicast::stamp_of;
use self::rules::Awaited;
use super::Options;
use super::filter::{GroupKey, Selector};
use super::groups::Groups;
use super::peek::Peeked;
use crate::HashMap;
use crate::carrier::Context;
use crate::lifecycle::{Obstacle, Turnover};
use crate::network::{Permit, Tracked, flow_of};
use crate::readiness::{READABLE, kernel_events};
use crate::review::{Claims, Subject};
use crate::rings::Rings;
use crate::socket::Socket;

/// How many of a shared port's flows the kernel is asked about at one visit.
const FLOWS_PER_VISIT: usize = 8;

/// One unicast flow that is steered to the socket.
#[derive(Clone, Copy, Debug)]
struct Flow {
    key: FlowKey,
    slot: usize,
    permit: Permit,
}

/// The room that a socket has asked a ring to keep for its bursts.
#[derive(Clone, Copy, Debug)]
struct Reservation {
    slot: usize,
    bytes: usize,
    /// The ring's drops that the socket has counted, or that came before its time.
    drops: u64,
}

/// Flows whose rules are being removed. The rings may still hold their datagrams when those are gone,
/// so the stack empties them, and then passes this to [`Steering::finish_release`].
#[derive(Debug, Default)]
#[must_use]
pub(crate) struct Release {
    /// Each with its ring's slot.
    flows: Vec<(FlowKey, usize)>,
    groups: HashMap<GroupKey, usize>,
}

#[derive(Debug, Default)]
pub(crate) struct Steering {
    /// A copy of the carrier's, which [`set_options`](Self::set_options) keeps current.
    options: Options,
    /// Set once a group has been steered to the socket.
    groups: Option<Box<Groups>>,
    flows: Vec<Flow>,
    awaited: Vec<Awaited>,
    leaving: Option<Box<Release>>,
    reservations: SmallVec<[Reservation; 1]>,
    /// The kernel's queue holds datagrams from before a flow was steered.
    kernel_is_older: bool,
    /// When a flow was last given back, in nanoseconds of `CLOCK_REALTIME`.
    released_at: u64,
    /// The kernel holds datagrams from before this time, when it accepted what it may now refuse.
    doubtful_before: Option<u64>,
    /// The kernel's datagrams that pass before the next look at one, and between two looks.
    until_look: u32,
    pause: u32,
    /// Why the datagram that was last looked at came through the kernel.
    detour: Option<Reason>,
    turnover: Turnover,
    /// Set if another process could bind its port: the next flow to ask the kernel about.
    next_contested: Option<usize>,
    /// A group's datagram that found its ring still opening.
    postponed: Option<Box<Peeked>>,
    /// A group that the kernel has delivered whole, and the next membership to steer if it is alike.
    next_membership: Option<(GroupKey, usize)>,
    /// With `SHUNT_MULTICAST_EXCLUSIVE`, the next membership to steer without a datagram.
    next_exclusive: usize,
    /// The watcher holds the socket, in order to take its filter off after a crash.
    is_guarded: bool,
}

impl Steering {
    pub(super) fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }

    pub(super) fn set_options(&mut self, options: Options, socket: &Socket, cx: &mut Context) {
        self.options = options;
        self.revise_reservations(socket, cx);
    }

    #[inline(always)]
    pub(super) fn groups(&mut self) -> Option<&mut Groups> {
        self.groups.as_deref_mut()
    }

    pub(super) fn groups_or_new(&mut self) -> &mut Groups {
        self.groups.get_or_insert_with(Groups::new)
    }

    /// Set if the kernel's queue holds datagrams from before a flow was steered. The value is when
    /// a flow was last given back.
    pub(super) fn older_backlog(&self) -> Option<u64> {
        self.kernel_is_older.then_some(self.released_at)
    }

    pub(super) fn note_kernel_is_empty(&mut self) {
        (self.kernel_is_older, self.doubtful_before) = (false, None);
    }

    /// Whether the ring in `slot` brings the socket anything.
    pub(super) fn uses(&self, slot: usize) -> bool {
        self.reservations.iter().any(|reservation| reservation.slot == slot)
    }

    pub(crate) fn port(&self) -> u16 {
        self.options.local.port
    }

    pub(super) fn uses_a_ring(&self) -> bool {
        !self.reservations.is_empty()
    }

    /// The kernel may now refuse what it accepted, so the datagrams that it holds prove nothing.
    pub(super) fn doubt_backlog(&mut self, fd: BorrowedFd<'_>) {
        self.postponed = None;
        self.doubtful_before = (kernel_events(fd, READABLE) & READABLE != 0).then(realtime_nanos);
    }

    /// The slot of the ring on `interface`, which keeps room for all that the socket's buffer holds.
    fn reserve_ring(&mut self, interface: u32, cx: &mut Context) -> Result<usize, Obstacle> {
        let bytes = self.options.receive_buffer;
        let slot = cx.opener().shared(interface)?;
        if !self.uses(slot) {
            let reserved = cx.opener().reserve(slot, 0, bytes);
            reserved.inspect_err(|_| cx.rings.cancel_reservation(slot, bytes))?;
            let drops = cx.rings.ring(slot).ok_or(Reason::NoDevice)?.counters().receive_drops.get();
            self.reservations.push(Reservation { slot, bytes, drops });
        }
        Ok(slot)
    }

    /// Follows a change in the socket's receive buffer, or in the rings that it uses.
    fn revise_reservations(&mut self, socket: &Socket, cx: &mut Context) {
        self.count_ring_drops(socket, cx);
        self.reservations.retain(|Reservation { slot, bytes, .. }| {
            let is_used = self.flows.iter().any(|flow| flow.slot == *slot)
                || self.awaited.iter().any(|awaited| awaited.slot == *slot)
                || self.groups.iter().flat_map(|it| it.steered()).any(|(_, other)| other == *slot);
            let wanted = if is_used { self.options.receive_buffer } else { 0 };
            if wanted != *bytes {
                // A ring that cannot grow goes on as it is.
                let _ = cx.opener().reserve(*slot, *bytes, wanted);
                *bytes = wanted;
            }
            is_used
        });
    }

    /// A ring that has no room cannot say whose frames it drops, so each of its sockets counts them.
    fn count_ring_drops(&mut self, socket: &Socket, cx: &mut Context) {
        for Reservation { slot, drops, .. } in &mut self.reservations {
            let total = cx.rings.ring(*slot).map_or(*drops, |it| it.counters().receive_drops.get());
            let new = total.saturating_sub(std::mem::replace(drops, total));
            socket.counters.drops_ring_full.add(new);
        }
    }

    /// Removes the rules of the unicast flows and of the groups that are chosen.
    fn release(
        &mut self,
        socket: &Socket,
        is_chosen_flow: impl Fn(&Flow) -> bool,
        is_chosen_group: impl Fn(GroupKey, usize) -> bool,
        cx: &mut Context,
    ) -> Option<Release> {
        let groups = self.unfilter(socket.fd(), &is_chosen_group);
        let unicast =
            self.flows.extract_if(.., |it| is_chosen_flow(it)).map(|it| (it.key, it.slot));
        let multicast =
            groups.iter().map(|(&key, &slot)| (key.flow(self.options.local.port), slot));
        let flows: Vec<_> = multicast.chain(unicast).collect();
        self.stop_awaiting(is_chosen_group, &flows, socket, cx);
        let _raised = (!flows.is_empty()).then(|| cx.host.raise())?;
        for (key, slot) in &flows {
            cx.rings.ring(*slot).into_iter().for_each(|ring| ring.unsteer(key, socket.id().0));
        }
        Some(Release { flows, groups })
    }

    /// The rules were gone by `at`, in nanoseconds of `CLOCK_REALTIME`.
    pub(crate) fn finish_release(
        &mut self,
        socket: &Socket,
        release: Release,
        at: u64,
        cx: &mut Context,
    ) {
        for (key, slot) in &release.flows {
            cx.rings.ring(*slot).into_iter().for_each(|ring| ring.forget(key, socket.id().0));
        }
        self.released_at = if self.leaving.is_some() { u64::MAX } else { at };
        (self.until_look, self.pause) = (0, 0);
        if let Some(groups) = self.groups().filter(|_| !release.groups.is_empty()) {
            let is_leaving = |key| release.groups.contains_key(&key);
            groups.remove(is_leaving, at, |copy| stamp_of(copy, cx.rings.ring(copy.slot)?));
        }
        self.revise_reservations(socket, cx);
    }

    /// Gives the kernel every flow that the socket receives.
    pub(crate) fn release_all(&mut self, socket: &Socket, cx: &mut Context) -> Option<Release> {
        self.next_membership = None;
        self.revise_reservations(socket, cx);
        self.release(socket, |_| true, |_, _| true, cx)
    }

    /// Gives the kernel the flows whose ring is out of service.
    pub(super) fn release_stale(&mut self, socket: &Socket, cx: &mut Context) -> Option<Release> {
        let live: Vec<_> = (0..cx.rings.len()).filter(|&it| cx.rings.is_serviceable(it)).collect();
        self.release(socket, |flow| !live.contains(&flow.slot), |_, slot| !live.contains(&slot), cx)
    }

    /// Offers the first `left` unicast flows, from the last, and then the groups. Returns false if
    /// `claims` filled before that.
    pub(super) fn offer_claims(
        &mut self,
        socket: &Socket,
        left: &mut usize,
        claims: &mut Claims<'_>,
        rings: &mut Rings,
    ) -> bool {
        claims.begin_flows(self.flows.len());
        *left = self.flows.len().min(*left);
        while *left != 0 && !claims.is_full() {
            *left -= 1;
            let Flow { key, slot, permit } = &mut self.flows[*left];
            if let Some(ring) = rings.ring(*slot) {
                claims.offer(Subject::Steered(*key), (permit, None), ring, |it| {
                    it.take_activity(key)
                });
            }
        }
        // A group has no route or tracking entry of its own, so only the policy can end it.
        if let Some(groups) = self.groups.as_ref().filter(|_| *left == 0 && claims.doubts_policy())
        {
            let template =
                flow_of(socket.fd(), Protocol::Udp, (self.options.local.address(), None), 0);
            for (selector, slot) in groups.selectors() {
                let flow = group_flow(template, selector);
                let mut permit = Permit { flow, tracked: Tracked::Unasked, used_at: u64::MAX };
                if let Some(ring) = rings.ring(slot) {
                    claims.offer(Subject::Group(selector.0), (&mut permit, None), ring, |_| false);
                }
            }
        }
        *left == 0
    }

    /// Gives the kernel the chosen flows and groups. What it holds already is no evidence for them.
    pub(super) fn revoke(
        &mut self,
        is_chosen: impl Fn(Subject) -> bool,
        socket: &Socket,
        cx: &mut Context,
    ) -> Option<Release> {
        let is_chosen_flow = |flow: &Flow| is_chosen(Subject::Steered(flow.key));
        let release =
            self.release(socket, is_chosen_flow, |key, _| is_chosen(Subject::Group(key)), cx)?;
        self.doubt_backlog(socket.fd());
        Some(release)
    }

    /// Another socket now has the port too, and the kernel may choose it for the unicast flows.
    pub(crate) fn yield_port(&mut self, socket: &Socket, cx: &mut Context) -> Option<Release> {
        let release = self.release(socket, |_| true, |_, _| false, cx);
        // Asking the kernel for a backlog would be a system call for each pair of sockets.
        self.doubtful_before = Some(realtime_nanos());
        release
    }

    pub(super) fn visit(&mut self, socket: &Socket, cx: &mut Context) -> Option<Release> {
        self.count_ring_drops(socket, cx);

        if self.has_successor(socket, cx) {
            return self.yield_port(socket, cx);
        }
        // This makes room in a full filter for the senders that have come since it filled.
        let crowded = self.groups()?.crowded(realtime_nanos());
        self.release(socket, |_| false, |key, _| crowded.contains(&key), cx)
    }

    /// Linux does not announce that another process has bound a port. So this asks, for a few
    /// flows, whether the kernel would now choose another socket.
    fn has_successor(&mut self, socket: &Socket, cx: &mut Context) -> bool {
        let count = self.flows.len();
        let Some(next) = self.next_contested.as_mut().filter(|_| count != 0) else { return false };
        let start = std::mem::replace(next, (*next + FLOWS_PER_VISIT) % count);
        let mut flows = self.flows.iter().cycle().skip(start).take(count.min(FLOWS_PER_VISIT));
        flows.any(|Flow { key, permit, .. }| {
            let mut ask =
                |from| cx.kernel().udp_receiver(from, key.local.into(), permit.flow.interface);
            key.remote.and_then(|from| ask(SocketAddr::from(from))) != Some(socket.inode())
        })
    }
}

/// What the host's policy judges for a whole group or one sender. `like` is any flow of the socket's.
fn group_flow(like: shunt_policy::Flow, (key, sender): Selector) -> shunt_policy::Flow {
    shunt_policy::Flow {
        local: SocketAddr::new(key.address.canonical(), like.local.port()),
        remote_ip: sender.map(|(ip, _)| ip.canonical()),
        remote_port: sender.map(|(_, port)| port),
        interface: key.interface,
        ..like
    }
}
