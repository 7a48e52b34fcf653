//! Moving groups between the kernel and the rings: the rules, the filter and the kernel's copies.
//!
//! [`Groups`] decides what is to be done, and this does it.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use rustix::net::{RecvFlags, recv};
use shunt_device::{Delivery, Device, FlowKey, Protocol};
use shunt_ring::Ring;
use shunt_settings::{Adopt, Role};
use shunt_stats::Reason;
use shunt_sys::{Errno, Result, realtime_nanos};

use super::Datagram;
use super::filter::{self, GroupKey, Selector};
use super::groups::{Groups, KernelCopy, Sighting};
use super::multicast::hears_every_source;
use super::order::system_nanos;
use super::overlap::{Stamp, fingerprint};
use super::parked::Parked;
use super::peek::{Peeked, last_kernel_stamp, peek_with_destination, peek_with_time};
use crate::interest::READABLE;
use crate::socket::{Path, Socket};
use crate::{SocketId, Stack};

/// How far the dropping of second copies may run ahead of the reader in one call.
const DROPPED_AHEAD: usize = 4;
/// How many rules one call makes for groups that have had no datagram yet.
const GROUPS_AT_ONCE: usize = 16;

/// What is at the front of the kernel's queue.
pub(super) enum Front {
    /// Nothing, or a datagram that no ring has.
    Sole,
    /// A datagram that a ring may yet bring too.
    First(KernelCopy),
    /// A datagram that came after the next one from a ring. It may be a second copy.
    Later,
}

/// When `copy` arrived at `ring`, if its device says.
pub(super) fn stamp_of(copy: &Sighting, ring: &mut Ring) -> Option<Stamp> {
    match (copy.system_time, copy.hardware_time) {
        (0, 0) => None,
        (0, ticks) => ring.device().system_nanos(ticks).map(Stamp::Card),
        (nanos, _) => Some(Stamp::Kernel(nanos)),
    }
}

impl Datagram {
    fn flow_of(&self, key: GroupKey) -> FlowKey {
        FlowKey::new(
            Protocol::Udp,
            (key.address.canonical(), self.options.local.port()).into(),
            None,
        )
    }

    /// Drops the datagrams at the front of the kernel's queue that a ring has brought already.
    pub(super) fn drop_second_copies(&mut self, fd: BorrowedFd<'_>) -> Result<Front> {
        for dropped in 0.. {
            let Some(groups) = self.groups.as_mut().filter(|groups| groups.overlaps()) else {
                break;
            };
            if self.kernel_events & READABLE == 0 {
                groups.pass(realtime_nanos());
                break;
            }
            let stamp = match peek_with_time(fd, &self.options) {
                Ok(Peeked { system_time: Some(stamp), .. }) => stamp,
                Ok(_) | Err(Errno::AGAIN) => break,
                Err(error) => return Err(error),
            };
            groups.pass(stamp);
            let next = self.queue.front().map(|(arrival, _)| system_nanos(&arrival));
            if !groups.may_have_copy(stamp) {
                break;
            } else if dropped >= DROPPED_AHEAD && next.is_some_and(|next| next < stamp) {
                return Ok(Front::Later);
            }
            let Some(copy) = kernel_copy(&peek_with_destination(fd, &self.options)?, stamp) else {
                break;
            };
            if !groups.is_second_from_kernel(&copy) {
                return Ok(Front::First(copy));
            }
            recv(fd, &mut [0; 0], RecvFlags::DONTWAIT)?;
            self.recheck_kernel(fd);
        }
        Ok(Front::Sole)
    }

    /// Set while other processes may be draining the socket too.
    pub(super) fn parked(&self) -> Option<&Parked> {
        self.draining.as_ref()?.parked()
    }

    /// The same outside a receive, where an error that a peek consumed could not be reported.
    pub(super) fn drop_second_copies_quietly(&mut self, fd: BorrowedFd<'_>) {
        if self.kernel_events & crate::interest::FAILED == 0 {
            self.parked().inspect(|parked| parked.lock_kernel_queue());
            let _ = self.drop_second_copies(fd);
            self.parked().inspect(|parked| parked.unlock_kernel_queue());
        }
    }
}

fn kernel_copy(peeked: &Peeked, stamp: u64) -> Option<KernelCopy> {
    let group = peeked.destination.filter(|address| address.is_multicast())?.into();
    let source = (peeked.source.ip, peeked.source.port);
    let fingerprint = fingerprint(source, group, peeked.len, peeked.start());
    Some(KernelCopy { group, interface: peeked.interface, source, fingerprint, stamp })
}

impl Stack {
    /// Has the rings deliver the group of a datagram that the kernel is delivering, or only its
    /// sender if senders may be told apart. Returns whether that is new.
    pub(super) fn steer_group(
        &mut self,
        id: SocketId,
        group: IpAddr,
        peeked: &Peeked,
        has_no_firewall: bool,
    ) -> Result<bool, Reason> {
        let socket = self.sockets.get(id).ok_or(Reason::Closing)?;
        let mut interfaces = socket.multicast.interfaces(group);
        interfaces.retain(|&joined| peeked.interface.is_none_or(|interface| interface == joined));
        let is_whole = has_no_firewall
            && interfaces.iter().all(|&it| hears_every_source(socket.fd(), group, it));
        // The kernel's verdict on a source holds only for the interface that it came by.
        if interfaces.is_empty() || (interfaces.len() > 1 && !is_whole) {
            return Err(Reason::Interface);
        }
        // Copies are paired by their stamps, which the kernel makes a moment after it is asked to.
        peeked.system_time.ok_or(Reason::Opening)?;
        let source = (!is_whole).then_some((peeked.source.ip, peeked.source.port));
        for &interface in &interfaces {
            self.admit(id, (GroupKey { address: group.into(), interface }, source))?;
        }
        if let Some(datagram) = self.datagram(id).filter(|_| is_whole)
            && datagram.options.local.ip().is_unspecified()
        {
            let like = GroupKey { address: group.into(), interface: interfaces[0] };
            datagram.steering.next_membership = Some((like, 0));
            self.steer_memberships(id);
        }
        Ok(true)
    }

    /// Steers some more of the socket's groups that are like one that the kernel has delivered
    /// whole. A sender's datagrams to different groups then take one path, and keep their order.
    pub(super) fn steer_memberships(&mut self, id: SocketId) {
        for _ in 0..GROUPS_AT_ONCE {
            let Some(socket) = self.sockets.get_mut(id) else { return };
            let (fd, adopt) = (socket.fd(), socket.adopt);
            let Path::Datagram(datagram) = &mut socket.path else { return };
            let Some((like, index)) = &mut datagram.steering.next_membership else { return };
            let (group, key) = loop {
                let Some((group, interface)) = socket.multicast.membership(*index) else { return };
                *index += 1;
                let key = GroupKey { address: group.into(), ..*like };
                if (interface, group.is_ipv4()) == (Some(like.interface), like.address.is_v4())
                    && !datagram.groups.as_ref().is_some_and(|groups| groups.has(key))
                {
                    break (group, key);
                }
            };
            let local = Some((group, datagram.options.local.port()).into());
            if hears_every_source(fd, group, key.interface)
                && self.host.decide(Role::UdpReceiver, local, None, adopt) != Adopt::Never
            {
                let _raised = self.host.raise();
                // A group that is refused now is tried again when it has a datagram.
                let _ = self.admit(id, (key, None));
            }
        }
    }

    fn admit(&mut self, id: SocketId, (key, source): Selector) -> Result<(), Reason> {
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        let urgency = socket.candidacy.urgency();
        let datagram = socket.datagram().ok_or(Reason::Closing)?;
        let (flow, groups) =
            (datagram.flow_of(key), datagram.groups.get_or_insert_with(Groups::new));
        if groups.is_full() {
            return Err(Reason::NoResources);
        }
        let is_steered = groups.has(key);
        let is_exclusive = source.is_none() && self.host.settings().multicast_exclusive;
        let wanted = if is_exclusive { Delivery::Exclusive } else { Delivery::Shared };
        let port = self.shared_port(key.interface, urgency)?;
        self.reserve_backlog(id, port, urgency)?;
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        let ring = &mut Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.ring;
        if !is_steered {
            ring.steer(&flow, wanted, id.0).map_err(|_| Reason::NoResources)?;
            // A device may wake through another descriptor once it shares a flow.
            self.sleepers.rouse_leader();
        }
        socket.note_accelerated(&ring.link().name);
        let Datagram { groups, steering, .. } = socket.datagram().ok_or(Reason::Closing)?;
        let (groups, delivery) = (groups.get_or_insert_with(Groups::new), ring.delivery(&flow));
        groups.admit((key, source), port, delivery.unwrap_or(wanted), realtime_nanos());
        steering.kernel_is_older = true;
        Ok(())
    }

    /// Has the filter drop the kernel's copies of whatever is ready for that.
    pub(super) fn extend_filter(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Some(Datagram { groups, kernel_events, .. }) = socket.datagram() else { return };
        let Some(groups) = groups.as_mut().filter(|groups| groups.awaits_filter()) else { return };
        let now = realtime_nanos();
        if *kernel_events == 0 {
            last_kernel_stamp(fd)
                .inspect(|&last| groups.note_idle_kernel(now.saturating_sub(last)));
        }
        let Some(selectors) = groups.next_filter(now) else { return };
        if filter::install(fd, &selectors) {
            groups.filter_grew(&selectors, realtime_nanos());
            self.guard_filter(id);
        } else {
            let waiting = groups.filter_refused(selectors.len());
            self.unsteer_groups(id, |key, _| waiting.contains(&key));
        }
    }

    /// A filter would outlive this process on a socket that another holds too, and drop all that
    /// one's datagrams. So the watcher holds such a socket, and takes the filter off after a crash.
    pub(crate) fn guard_filter(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        if let Socket { path: Path::Datagram(datagram), share: Some(share), file, .. } = socket
            && datagram.groups.is_some()
            && datagram.draining.is_none()
            && !datagram.is_guarded
            && let Some(watcher) = self.host.guard_filter(file.inode, fd)
        {
            share.note_watcher(watcher);
            datagram.is_guarded = true;
        }
    }

    /// Undoes [`guard_filter`](Self::guard_filter), once the filter is off.
    pub(super) fn release_filter_guard(&mut self, id: SocketId) {
        if let Some(Socket { path: Path::Datagram(datagram), file, .. }) = self.sockets.get_mut(id)
            && std::mem::take(&mut datagram.is_guarded)
        {
            self.host.release_filter(file.inode);
        }
    }

    /// Makes room in a full filter for the senders that have come since it filled.
    pub(super) fn clear_crowded_filter(&mut self, id: SocketId) {
        if let Some(groups) = self.datagram(id).and_then(|datagram| datagram.groups.as_mut()) {
            let crowded = groups.crowded(realtime_nanos());
            self.unsteer_groups(id, |key, _| crowded.contains(&key));
        }
    }

    /// Gives the kernel the groups that `chosen` picks, by their keys and their rings.
    pub(super) fn unsteer_groups(
        &mut self,
        id: SocketId,
        chosen: impl Fn(GroupKey, usize) -> bool,
    ) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Some(datagram) = socket.datagram() else { return };
        let Some(groups) = &mut datagram.groups else { return };
        let mut leaving: crate::HashMap<_, _> =
            groups.steered().filter(|&(key, port)| chosen(key, port)).collect();
        if leaving.is_empty() {
            return;
        }
        // The filter goes before the rule, so that no datagram misses both paths.
        if !filter::install(fd, &groups.filter_without(|key| leaving.contains_key(&key))) {
            // The socket is charged for the old filter and the new at once, and may afford only one.
            filter::detach_filter(fd);
            leaving = groups.steered().collect();
        }
        groups.filter_shrank(|key| leaving.contains_key(&key), realtime_nanos());
        let flows: Vec<_> =
            leaving.iter().map(|(&key, &port)| (datagram.flow_of(key), port)).collect();
        let released_at = self.release_flows(id, &flows);
        let Some(datagram) = self.sockets.get_mut(id).and_then(Socket::datagram) else { return };
        if let Some(groups) = datagram.groups.as_mut() {
            groups.remove(
                |key| leaving.contains_key(&key),
                released_at,
                |copy| stamp_of(copy, &mut Self::port(&mut self.ports, copy.port)?.ring),
            );
        }
        self.revise_reservations(id);
        self.run_pending();
    }
}
