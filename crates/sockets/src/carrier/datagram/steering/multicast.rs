//! Moving groups between the kernel and the rings: their rules, and the socket's filter.
//!
//! [`Groups`](super::Groups) decides what is to be done, and this does it.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use shunt_device::{Delivery, Protocol};
use shunt_policy::Direction;
use shunt_ring::Ring;
use shunt_settings::Role;
use shunt_stats::Reason;
use shunt_sys::realtime_nanos;

use super::{Release, Steering, group_flow};
use crate::HashMap;
use crate::carrier::Context;
use crate::carrier::datagram::filter::{self, GroupKey, Selector};
use crate::carrier::datagram::groups::Sighting;
use crate::carrier::datagram::multicast::hears_every_source;
use crate::carrier::datagram::overlap::Stamp;
use crate::carrier::datagram::peek::{Peeked, last_kernel_stamp};
use crate::lifecycle::Obstacle;
use crate::network::flow_of;
use crate::socket::Socket;

/// How many rules one call makes for groups that have had no datagram yet.
const GROUPS_AT_ONCE: usize = 16;

/// When `copy` arrived at `ring`, if its device says.
pub(crate) fn stamp_of(copy: &Sighting, ring: &mut Ring) -> Option<Stamp> {
    match (copy.system_time, copy.hardware_time) {
        (0, 0) => None,
        (0, ticks) => ring.device().system_nanos(ticks).map(Stamp::Card),
        (nanos, _) => Some(Stamp::Kernel(nanos)),
    }
}

impl Steering {
    /// Has the rings deliver the group of a datagram that the kernel is delivering, or only its
    /// sender if a firewall or a source filter may tell senders apart.
    pub(super) fn steer_group(
        &mut self,
        group: IpAddr,
        peeked: &Peeked,
        socket: &Socket,
        cx: &mut Context,
    ) -> Result<(), Obstacle> {
        let mut interfaces = socket.multicast.interfaces(group);
        interfaces.retain(|&joined| peeked.interface.is_none_or(|interface| interface == joined));
        let key = |interface| GroupKey { address: group.into(), interface };
        let mut is_whole = true;
        for &interface in &interfaces {
            is_whole = is_whole && self.may_take_whole(key(interface), socket, cx)?;
        }
        // The kernel's verdict on a source holds only for the interface that it came by.
        if interfaces.is_empty() || (interfaces.len() > 1 && !is_whole) {
            return Err(Reason::Interface.into());
        }
        // Copies are paired by their stamps, which the kernel makes a moment after it is asked to.
        peeked.system_time.ok_or(Obstacle::Opening)?;
        let source = (!is_whole).then_some(peeked.sender());
        if !is_whole {
            let flow = self.flow_of((key(interfaces[0]), source), socket);
            cx.network.admit(socket, flow, &[Direction::In])?;
        }
        interfaces.iter().try_for_each(|&it| self.admit((key(it), source), socket, cx))?;
        if is_whole && self.options.local.ip.canonical().is_unspecified() {
            self.next_membership = Some((key(interfaces[0]), 0));
            self.steer_memberships(socket, cx);
        }
        Ok(())
    }

    /// Steers some more of the socket's groups that are like one that the kernel has delivered
    /// whole. A sender's datagrams to different groups then take one path, and keep their order.
    pub(crate) fn steer_memberships(&mut self, socket: &Socket, cx: &mut Context) {
        for _ in 0..GROUPS_AT_ONCE {
            let Some((like, index)) = &mut self.next_membership else { return };
            let key = loop {
                let Some((group, interface)) = socket.multicast.membership(*index) else { return };
                *index += 1;
                let key = GroupKey { address: group.into(), ..*like };
                if (interface, group.is_ipv4()) == (Some(like.interface), like.address.is_v4())
                    && !self.groups.as_ref().is_some_and(|groups| groups.has(key))
                {
                    break key;
                }
            };
            self.steer_unseen(key, socket, cx);
        }
    }

    /// With `SHUNT_MULTICAST_EXCLUSIVE`, steers some of the socket's groups without waiting for the
    /// kernel to deliver one. It never will if another process has taken the group. Equal rules of
    /// several processes each get the frame.
    pub(crate) fn steer_exclusive(&mut self, socket: &mut Socket, cx: &mut Context) {
        let (count, bound) = (socket.multicast.len(), self.options.local.ip.canonical());
        if !cx.host.settings().multicast_exclusive
            || count == 0
            || self.options.peer.is_some()
            || self.leaving.is_some()
            || !socket.lifecycle().is_immediate()
            || socket.lifecycle().leaving().is_some()
            || socket.is_in_kernel_call()
            || socket.may_have_unseen_waiter()
        {
            return;
        }
        let mut attempts = 0;
        for index in (self.next_exclusive..).take(count).map(|index| index % count) {
            let Some((group, Some(interface))) = socket.multicast.membership(index) else {
                continue;
            };
            let key = GroupKey { address: group.into(), interface };
            if !(bound.is_unspecified() || bound == group)
                || self.options.bound_device.is_some_and(|device| device != interface)
                || self.groups.as_ref().is_some_and(|groups| groups.has(key))
            {
                continue;
            } else if attempts == GROUPS_AT_ONCE {
                return self.next_exclusive = index;
            }
            attempts += 1;
            self.steer_unseen(key, socket, cx);
        }
    }

    /// Steers a whole group that the kernel has not delivered, if nothing forbids that.
    fn steer_unseen(&mut self, key: GroupKey, socket: &Socket, cx: &mut Context) {
        let local = (key.address.canonical(), self.options.local.port).into();
        let _raised = cx.host.raise();
        if !socket.forbids(cx.host, Role::UdpReceiver, local, None)
            && self.may_take_whole(key, socket, cx) == Ok(true)
        {
            // A group that is refused now is tried again later.
            let _ = self.admit((key, None), socket, cx);
        }
    }

    fn flow_of(&self, selector: Selector, socket: &Socket) -> shunt_policy::Flow {
        let ends = (self.options.local.address(), None);
        group_flow(flow_of(socket.fd(), Protocol::Udp, ends, 0), selector)
    }

    /// Whether neither the socket nor the host's policy tells the group's senders apart.
    fn may_take_whole(
        &self,
        key: GroupKey,
        socket: &Socket,
        cx: &mut Context,
    ) -> Result<bool, Obstacle> {
        // The policy is read with the first ring.
        cx.opener().shared(key.interface)?;
        let group = key.address.canonical();
        // Only the kernel knows what another holder of the socket has set.
        Ok(socket.multicast.has_joined_whole(group, key.interface)
            && (!socket.holders.is_shared()
                || hears_every_source(socket.fd(), group, key.interface))
            && cx.network.judge(self.flow_of((key, None), socket), &[Direction::In])?.is_ok())
    }

    fn admit(
        &mut self,
        (key, source): Selector,
        socket: &Socket,
        cx: &mut Context,
    ) -> Result<(), Obstacle> {
        if self.groups_or_new().is_full() {
            return Err(Reason::NoResources.into());
        }
        let is_exclusive = source.is_none() && cx.host.settings().multicast_exclusive;
        let wanted = if is_exclusive { Delivery::Exclusive } else { Delivery::Shared };
        let slot = self.reserve_ring(key.interface, cx)?;
        // A device may wake through another descriptor once it shares a flow.
        cx.rings.sleepers().wake_leader();
        let flow = key.flow(self.options.local.port);
        if !self.groups_or_new().has(key) {
            return self.add_rule((flow, wanted), Some((key, source)), slot, socket, cx);
        }
        let delivery = cx.rings.ring(slot).and_then(|ring| ring.delivery(&flow)).unwrap_or(wanted);
        self.groups_or_new().admit((key, source), slot, delivery, realtime_nanos());
        self.kernel_is_older = true;
        Ok(())
    }

    /// Groups that the kernel refuses to filter out go back to it.
    pub(crate) fn extend_filter(
        &mut self,
        socket: &Socket,
        kernel_is_idle: bool,
        cx: &mut Context,
    ) -> Option<Release> {
        // Groups that are on their way together reach the filter together.
        self.awaited.is_empty().then_some(())?;
        let (groups, now) = (self.groups().filter(|it| it.awaits_filter())?, realtime_nanos());
        if kernel_is_idle && let Some(last) = last_kernel_stamp(socket.fd()) {
            groups.note_idle_kernel(now.saturating_sub(last));
        }
        let selectors =
            cx.timers.may_take_step(cx.clock.now()).then(|| groups.next_filter(now))??;
        cx.timers.note_step(cx.clock.now());
        if filter::install(socket.fd(), &selectors) {
            groups.filter_grew(&selectors, realtime_nanos());
            self.guard_filter(socket, cx);
            return None;
        }
        let waiting = groups.filter_refused(selectors.len());
        self.release(socket, |_| false, |key, _| waiting.contains(&key), cx)
    }

    /// The socket may now want less of `group`, or with `None` of any. Once the release is over,
    /// [`steer_memberships`](Self::steer_memberships) starts again from the first.
    pub(crate) fn narrow(
        &mut self,
        group: Option<IpAddr>,
        socket: &Socket,
        cx: &mut Context,
    ) -> Option<Release> {
        let is_chosen = |key: GroupKey, _| group.is_none_or(|it| key.address == it.into());
        let release = self.release(socket, |_| false, is_chosen, cx);
        self.doubt_backlog(socket.fd());
        self.next_membership.iter_mut().for_each(|(_, index)| *index = 0);
        release
    }

    /// Takes the chosen groups out of the filter, before their rules go, so that no datagram misses
    /// both paths. Returns the groups that must now go, each with its ring's slot.
    pub(super) fn unfilter(
        &mut self,
        fd: BorrowedFd<'_>,
        is_chosen: impl Fn(GroupKey, usize) -> bool,
    ) -> HashMap<GroupKey, usize> {
        let Some(groups) = self.groups() else { return HashMap::default() };
        let mut leaving: HashMap<_, _> =
            groups.steered().filter(|&(key, slot)| is_chosen(key, slot)).collect();
        if leaving.is_empty() {
            return leaving;
        }
        let rest = groups.filter_without(|key| leaving.contains_key(&key));
        if rest.len() != groups.filter_without(|_| false).len() && !filter::install(fd, &rest) {
            // The socket is charged for the old filter and the new at once, and may afford only one.
            filter::detach_filter(fd);
            leaving = groups.steered().collect();
        }
        groups.filter_shrank(|key| leaving.contains_key(&key), realtime_nanos());
        leaving
    }

    /// A filter would outlive this process on a socket that another holds too, and drop all that
    /// one's datagrams. So the watcher holds such a socket, and takes the filter off after a crash.
    pub(crate) fn guard_filter(&mut self, socket: &Socket, cx: &mut Context) {
        if !self.is_guarded
            && socket.holders.is_shared()
            && self.groups().is_some_and(|it| it.steered().next().is_some())
            && let Ok(watcher) = cx.host.watch().guard_filter(socket.fd(), socket.inode())
        {
            socket.holders.note_watcher(watcher);
            self.is_guarded = true;
        }
    }

    /// The socket has been handed back and its filter is off, so the watcher need not hold it.
    pub(crate) fn stop(&mut self, socket: &Socket, cx: &mut Context) {
        self.postponed = None;
        if std::mem::take(&mut self.is_guarded) {
            cx.host.release(|watcher| watcher.release_filter(socket.inode()));
        }
    }
}
