//! What a stack knows of its network namespace: the host's policy, routes and neighbours.
//!
//! A flow is checked here once, before it is accelerated. The [reviewer](crate::review) checks it
//! from then on.

mod permit;
mod verdict;

use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::event::{Timespec, epoll};
use shunt_device::Protocol;
use shunt_netlink::{Change, Mac, Route, RouteKind, RouteQuery};
use shunt_policy::{Direction, Flow, Objection};
use shunt_stats::Reason;
use shunt_sys::{Clock, Errno, HiddenFd, Tripwire};
use smallvec::SmallVec;

pub(crate) use self::permit::{Path, Permit, flow_of};
pub(crate) use self::verdict::{BOTH_WAYS, Tracked, Verdict, reason_for, remote_of};
use crate::kernel::Kernel;
use crate::review::{News, Scope};
use crate::socket::Socket;
use crate::timer_queue::Stray;
use crate::{HashMap, Host, SleepList, SocketId};

/// The key of the kernel's announcements in the epoll set, and that of the doorbell. Every other key is a socket's number.
const ANNOUNCEMENTS: u64 = u64::MAX;
const DOORBELL: u64 = u64::MAX - 1;
const EVENTS_AT_ONCE: usize = 64;
/// When there are more, all are forgotten. Routine reviews still follow those in use.
const MOST_NEIGHBOURS: usize = 16_384;

/// A next hop: its interface and its address.
pub(crate) type Neighbour = (u32, IpAddr);

/// What the kernel has for a stack.
#[derive(Clone, Copy, Debug)]
pub(crate) enum KernelEvent {
    /// A link has changed, or this host has joined or left groups.
    Announcements,
    /// A peer on this host has rung.
    Doorbell,
    /// An adopted socket's live kernel socket has gained these events.
    Socket(SocketId, u32),
}

/// The UDP destinations that must be looked up again before their next datagram.
pub(crate) enum Doubts {
    /// The groups that these sockets send to. One has gained or lost members on this host.
    GroupsOf(Vec<SocketId>),
    /// A ring's interface has a smaller MTU, or announcements were lost.
    All,
}

pub(crate) struct Network {
    kernel: Box<dyn Kernel>,
    host: &'static Host,
    is_open: bool,
    /// An epoll set of announcements, the doorbell, and the adopted sockets that are live in the kernel.
    events: Option<HiddenFd>,
    /// Trips when that set has an event.
    tripwire: Tripwire,
    /// The next hops that have been used, each with its Ethernet address if it has a valid one.
    neighbours: HashMap<Neighbour, Option<Mac>>,
    /// The sockets that send to each group. They must learn at once that it has a member on this
    /// host, because only the kernel can give that one its copy.
    senders: HashMap<IpAddr, SmallVec<[SocketId; 2]>>,
    follows_links: bool,
    follows_memberships: bool,
}

impl Network {
    pub(crate) fn new(kernel: Box<dyn Kernel>, host: &'static Host) -> Self {
        let (tripwire, neighbours, senders) = Default::default();
        Self {
            kernel,
            host,
            is_open: false,
            events: None,
            tripwire,
            neighbours,
            senders,
            follows_links: false,
            follows_memberships: false,
        }
    }

    pub(crate) fn kernel(&mut self) -> &mut dyn Kernel {
        &mut *self.kernel
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    /// Whether the kernel can have events for the stack at all.
    pub(crate) fn is_watching(&self) -> bool {
        self.events.is_some()
    }

    pub(crate) fn open(&mut self) -> Result<(), Reason> {
        self.kernel.open()?;
        self.open_events()?;
        self.is_open = true;
        Ok(())
    }

    fn open_events(&mut self) -> Result<&HiddenFd, Reason> {
        let open = || epoll::create(epoll::CreateFlags::CLOEXEC).and_then(HiddenFd::new);
        let set = self.events.take().map_or_else(open, Ok).map_err(|_| Reason::NoResources)?;
        Ok(self.events.insert(set))
    }

    /// Asks for an event while `doorbell` is readable. The network need not be open.
    pub(crate) fn watch_doorbell(&mut self, doorbell: BorrowedFd<'_>) -> Result<(), Reason> {
        let key = epoll::EventData::new_u64(DOORBELL);
        epoll::add(self.open_events()?, doorbell, key, epoll::EventFlags::IN)
            .map_err(|_| Reason::NoResources)
    }

    pub(crate) fn close(&mut self) {
        self.tripwire.disarm();
        self.kernel.close();
        (self.is_open, self.events, self.neighbours, self.senders) = Default::default();
        (self.follows_links, self.follows_memberships) = (false, false);
    }

    /// Whether the kernel may have an [event](Self::take_events). It reads memory only.
    #[inline(always)]
    pub(crate) fn has_events(&self) -> bool {
        self.tripwire.tripped()
    }

    /// Takes some events. [`rearm`](Self::rearm) must follow once they have been acted on.
    pub(crate) fn take_events(&self) -> SmallVec<[KernelEvent; EVENTS_AT_ONCE]> {
        const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
        let mut room = [MaybeUninit::uninit(); EVENTS_AT_ONCE];
        let taken = self.events.as_ref().map(|set| epoll::wait(set, &mut room, Some(&NO_WAIT)));
        let decode = |event: &epoll::Event| match event.data.u64() {
            ANNOUNCEMENTS => KernelEvent::Announcements,
            DOORBELL => KernelEvent::Doorbell,
            id => KernelEvent::Socket(SocketId(id as u32), { event.flags }.bits()),
        };
        taken.into_iter().flatten().flat_map(|(events, _)| &*events).map(decode).collect()
    }

    pub(crate) fn rearm(&mut self) {
        if let Some(set) = &self.events {
            // An unarmed tripwire only costs a system call at each poll.
            let _ = self.tripwire.arm(set.as_fd());
        }
    }

    /// Has `sleep` end when there is an event.
    pub(crate) fn watch_during(&self, sleep: &mut SleepList) {
        self.events.iter().for_each(|set| sleep.watch(set.as_raw_fd(), libc::POLLIN));
    }

    /// Asks for events about what the kernel socket `fd` receives. Returns false if there can be none.
    pub(crate) fn watch_socket(&self, id: SocketId, fd: BorrowedFd<'_>) -> bool {
        self.watch_socket_for(id, fd, epoll::EventFlags::IN.bits())
    }

    /// The same for each gain of any of `events`.
    pub(crate) fn watch_socket_for(&self, id: SocketId, fd: BorrowedFd<'_>, events: u32) -> bool {
        let key = id.0.into();
        let flags = epoll::EventFlags::from_bits_retain(events) | epoll::EventFlags::ET;
        let add = |set| epoll::add(set, fd, epoll::EventData::new_u64(key), flags).is_ok();
        self.events.as_ref().is_some_and(add)
    }

    pub(crate) fn unwatch_socket(&self, fd: BorrowedFd<'_>) {
        let _ = self.events.as_ref().map(|set| epoll::delete(set, fd));
    }

    /// A UDP socket is about to look up its route to `destination`. Nothing would send a lost
    /// datagram again, so it cannot wait for the reviewer to find the changes that would lose one.
    pub(crate) fn note_sender(&mut self, destination: IpAddr, id: SocketId) {
        if let (Some(set), false) = (&self.events, self.follows_links) {
            let key = epoll::EventData::new_u64(ANNOUNCEMENTS);
            let add = |fd| epoll::add(set, fd, key, epoll::EventFlags::IN);
            self.follows_links = self.kernel.follow_links().and_then(add).is_ok();
        }
        if !destination.is_multicast() {
            return;
        }
        if self.follows_links && !self.follows_memberships {
            // An older kernel refuses, and then routine reviews find the members.
            self.follows_memberships = self.kernel.follow_memberships().is_ok();
        }
        let senders = self.senders.entry(destination.to_canonical()).or_default();
        if !senders.contains(&id) {
            senders.push(id);
        }
    }

    /// Reads the announcements. `has_joined` says that this process has just joined or left a
    /// group, which an older kernel does not announce. `is_too_small` judges an interface's MTU.
    pub(crate) fn take_doubts(
        &mut self,
        has_joined: bool,
        mut is_too_small: impl FnMut(u32, u32) -> bool,
    ) -> Doubts {
        let (mut found, mut is_any) = (Vec::new(), false);
        self.kernel.take_changes(&mut |change| match change {
            Change::Membership(group) => {
                found.extend(self.senders.remove(&group).unwrap_or_default())
            }
            Change::Link { interface, mtu, .. } => {
                is_any |= mtu.is_some_and(|mtu| is_too_small(interface, mtu))
            }
            _ => is_any = true,
        });
        if is_any {
            self.kernel.forget_links();
            return Doubts::All;
        }
        if has_joined && !self.follows_memberships {
            found.extend(self.senders.drain().flat_map(|(_, senders)| senders));
        }
        found.sort_unstable();
        found.dedup();
        Doubts::GroupsOf(found)
    }

    /// The kernel's route, if it is one that a ring could take.
    pub(crate) fn route(&mut self, query: &RouteQuery) -> Result<Route, Reason> {
        let refusal =
            |error| if is_shortage(error) { Reason::NoResources } else { Reason::Unresolved };
        let route = self.kernel.route(query).map_err(refusal)?;
        match route.kind {
            RouteKind::Local | RouteKind::Broadcast => Err(Reason::Loopback),
            RouteKind::Other => Err(Reason::Tunnel),
            RouteKind::Unicast | RouteKind::Multicast { .. } => Ok(route),
        }
    }

    pub(crate) fn is_own_address(&mut self, address: IpAddr, interface: u32) -> bool {
        is_own_address(&mut *self.kernel, address, interface)
    }

    /// Has the host's policy judge a flow. The process must have a ring.
    pub(crate) fn judge(
        &mut self,
        flow: Flow,
        directions: &[Direction],
    ) -> Result<Result<Permit, Objection>, Reason> {
        self.kernel.equip()?;
        self.kernel.reread_policy();
        let Verdict { tracked, objection, .. } =
            Verdict::on(&flow, directions, &mut *self.kernel, self.host.settings());
        Ok(objection.map_or_else(|| Ok(Permit { flow, tracked, used_at: Clock::exact() }), Err))
    }

    /// A permit for the same flow that covers its fragments too, unless the policy objects to those.
    pub(crate) fn judge_fragments(
        &mut self,
        permit: &Permit,
        direction: Direction,
    ) -> Option<Permit> {
        let (_raised, flow) = (self.host.raise(), Flow { is_fragmented: true, ..permit.flow });
        self.judge(flow, &[direction]).ok()?.ok().map(|_| Permit { flow, ..*permit })
    }

    /// As [`judge`](Self::judge), and `socket` shows the rule that objects.
    pub(crate) fn admit(
        &mut self,
        socket: &Socket,
        flow: Flow,
        directions: &[Direction],
    ) -> Result<Permit, Reason> {
        let permit = self.judge(flow, directions)?.map_err(|it| self.publish(socket, &it))?;
        // A rule that still objects to another flow is shown again when that is next tried.
        if socket.is_rule_outdated.take() || directions == BOTH_WAYS {
            socket.counters.host_rule.set(0);
        }
        Ok(permit)
    }

    /// Whether a connection's addresses are not those on the wire.
    pub(crate) fn is_translated(&mut self, local: SocketAddr, remote: SocketAddr) -> bool {
        self.kernel.reread_policy();
        self.kernel.policy().tracks
            && (self.kernel.tracking(Protocol::Tcp as u8, local, remote))
                .is_ok_and(|entry| entry.is_some_and(|entry| entry.translated))
    }

    /// Shows that a rule keeps a flow of `socket`'s on the kernel, and returns the reason.
    pub(crate) fn publish(&self, socket: &Socket, objection: &Objection) -> Reason {
        let number = self.host.counters().map_or(0, |it| it.host_rules.number(&objection.rule));
        socket.counters.host_rule.set(number);
        socket.is_rule_outdated.set(false);
        reason_for(objection)
    }

    /// A next hop's Ethernet address. Announcements about it are followed from now on.
    pub(crate) fn neighbour(&mut self, neighbour: Neighbour) -> Option<Mac> {
        if self.neighbours.len() == MOST_NEIGHBOURS {
            self.neighbours.clear();
        }
        let known = self.neighbours.entry(neighbour).or_default();
        *known = known.or_else(|| self.kernel.neighbour(neighbour.0, neighbour.1));
        *known
    }

    /// Follows announcements, and adds the next hops that have changed to `scope`.
    pub(crate) fn follow(&mut self, news: &News, scope: &mut Scope) {
        for &(neighbour, mac) in &news.neighbours {
            if self
                .neighbours
                .get_mut(&neighbour)
                .is_some_and(|it| std::mem::replace(it, mac) != mac)
            {
                scope.add_neighbour(neighbour);
            }
        }
        if news.is_incomplete {
            self.neighbours.values_mut().for_each(|mac| *mac = None);
        }
    }

    /// Gives the kernel a packet that a ring took from it.
    pub(crate) fn replay(&mut self, mut stray: Stray) {
        let protocol_at = if matches!(stray.packet.first(), Some(0x40..0x50)) { 9 } else { 6 };
        let is_tcp = stray.packet.get(protocol_at) == Some(&(Protocol::Tcp as u8));
        // A firewall that rejected a segment would reset its sender, who will send it again anyway.
        self.kernel.reread_policy();
        let is_safe = !self.kernel.policy().has_firewall || self.kernel.injection_works();
        if self.is_open() && (is_safe || !is_tcp) {
            self.kernel.inject(&mut stray.packet, stray.segment_size.into(), stray.interface);
        }
    }
}

pub(crate) fn is_own_address(kernel: &mut dyn Kernel, address: IpAddr, interface: u32) -> bool {
    let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    kernel.route_kind(address, link_local.then_some(interface)) == Ok(RouteKind::Local)
}

/// Whether a request failed for want of resources, and so says nothing of the network.
pub(crate) fn is_shortage(error: Errno) -> bool {
    matches!(error, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)
}
