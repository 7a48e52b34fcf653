//! What a stack knows of its network namespace: the firewall's policy, routes and neighbours.

use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::event::{Timespec, epoll};
use shunt_device::Protocol;
use shunt_netlink::{Change, Mac, Policy, Route, RouteKind, RouteQuery};
use shunt_stats::Reason;
use shunt_sys::{Errno, HiddenFd, Result, Tripwire};
use smallvec::SmallVec;

use crate::kernel::Kernel;
use crate::timer_queue::Stray;
use crate::{HashMap, SECOND, SleepList, SocketId};

/// The key of the kernel's announcements in the epoll set. Every other key is a socket's number.
const ANNOUNCEMENTS: u64 = u64::MAX;
const EVENTS_AT_ONCE: usize = 64;
/// Less than the kernel lets a neighbour stay reachable without confirmation.
const NEIGHBOUR_REFRESH: u64 = 5 * SECOND;

/// A next hop: its interface and its address.
pub(crate) type Neighbour = (u32, IpAddr);

/// What the kernel has for a stack.
#[derive(Clone, Copy, Debug)]
pub(crate) enum KernelEvent {
    Announcements,
    /// An adopted UDP socket's kernel socket has gained these events.
    Socket(SocketId, u32),
}

/// What a batch of announcements amounts to.
#[derive(Debug, Default)]
pub(crate) struct News {
    /// A link, an address or a route has changed.
    pub(crate) paths: bool,
    /// The firewall has changed. New rules apply to old flows too, so each is judged again.
    pub(crate) firewall: bool,
    pub(crate) membership: bool,
    pub(crate) links: Vec<u32>,
    pub(crate) moved: Vec<(Neighbour, Mac)>,
    /// Neighbours in use that were announced without an Ethernet address, as those on IPoIB are.
    pub(crate) without_mac: Vec<Neighbour>,
}

pub(crate) struct Network {
    kernel: Box<dyn Kernel>,
    /// While the network is open: an epoll set of the announcements, and of adopted UDP sockets.
    events: Option<HiddenFd>,
    /// Trips when that set has an event.
    tripwire: Tripwire,
    policy: Policy,
    policy_is_guess: bool,
    /// The next hops in use: each one's address, and when the kernel was last told of its use.
    neighbours: HashMap<Neighbour, (Mac, u64)>,
}

impl Network {
    pub(crate) fn new(kernel: Box<dyn Kernel>) -> Self {
        let (tripwire, policy, neighbours) = Default::default();
        Self { kernel, events: None, tripwire, policy, policy_is_guess: false, neighbours }
    }

    pub(crate) fn kernel(&mut self) -> &mut dyn Kernel {
        &mut *self.kernel
    }

    pub(crate) fn is_open(&self) -> bool {
        self.events.is_some()
    }

    pub(crate) fn open(&mut self) -> Result<(), Reason> {
        let announcements = self.kernel.open()?;
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).and_then(HiddenFd::new);
        let key = epoll::EventData::new_u64(ANNOUNCEMENTS);
        let add =
            |set: &HiddenFd| epoll::add(set, announcements, key, epoll::EventFlags::IN).is_ok();
        self.events = set.ok().filter(add);
        if !self.is_open() {
            self.kernel.close();
            return Err(Reason::NoResources);
        }
        (self.policy, self.policy_is_guess) = self.kernel.policy();
        Ok(())
    }

    pub(crate) fn close(&mut self) {
        self.tripwire.disarm();
        self.kernel.close();
        (self.events, self.neighbours) = Default::default();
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
        let (key, flags) = (id.0.into(), epoll::EventFlags::IN | epoll::EventFlags::ET);
        let add = |set| epoll::add(set, fd, epoll::EventData::new_u64(key), flags).is_ok();
        self.events.as_ref().is_some_and(add)
    }

    pub(crate) fn unwatch_socket(&self, fd: BorrowedFd<'_>) {
        let _ = self.events.as_ref().map(|set| epoll::delete(set, fd));
    }

    /// Reads the announcements, and the policy again if they concern it.
    pub(crate) fn take_news(&mut self) -> News {
        let mut news = News::default();
        self.kernel.take_changes(&mut |change| match change {
            Change::Link(interface) => {
                news.links.push(interface);
                news.paths = true;
            }
            Change::Address | Change::Route => news.paths = true,
            Change::Firewall | Change::Ipsec => news.firewall = true,
            Change::Membership => news.membership = true,
            Change::Overflow => (news.paths, news.firewall) = (true, true),
            Change::Neighbour { interface, address, mac } => {
                match (self.neighbours.get_mut(&(interface, address)), mac) {
                    (Some((known, _)), Some(mac)) if *known != mac => {
                        *known = mac;
                        news.moved.push(((interface, address), mac));
                    }
                    // Its next use has the kernel look for it again.
                    (Some((_, told)), None) => {
                        *told = 0;
                        news.without_mac.push((interface, address));
                    }
                    _ => {}
                }
            }
        });
        if news.firewall {
            let before = self.policy;
            (self.policy, self.policy_is_guess) = self.kernel.policy();
            news.firewall = (before, self.policy) != Default::default();
        }
        news
    }

    pub(crate) fn policy(&self) -> Policy {
        self.policy
    }

    /// The kernel's route, if it is one that a ring could take.
    pub(crate) fn route(&mut self, query: &RouteQuery) -> Result<Route, Reason> {
        if self.policy_is_guess {
            (self.policy, self.policy_is_guess) = self.kernel.policy();
        }
        if self.policy_is_guess {
            return Err(Reason::NoResources);
        }
        let route = self.kernel.route(query).map_err(|error| match error {
            Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS => Reason::NoResources,
            _ => Reason::Unresolved,
        })?;
        match route.kind {
            RouteKind::Local | RouteKind::Broadcast => Err(Reason::Loopback),
            RouteKind::Other => Err(Reason::Tunnel),
            _ if self.policy.ipsec => Err(Reason::Ipsec),
            RouteKind::Unicast | RouteKind::Multicast { .. } => Ok(route),
        }
    }

    pub(crate) fn check_untranslated(
        &mut self,
        protocol: Protocol,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<(), Reason> {
        let translated = self.policy.translates && self.kernel.translates(protocol, local, remote);
        if translated { Err(Reason::Nat) } else { Ok(()) }
    }

    pub(crate) fn is_own_address(&mut self, address: IpAddr, interface: u32) -> bool {
        let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        let query =
            RouteQuery { interface: link_local.then_some(interface), ..RouteQuery::to(address) };
        self.kernel.route(&query).is_ok_and(|route| route.kind == RouteKind::Local)
    }

    /// Follows the announcements about a neighbour from now on.
    pub(crate) fn note_neighbour(&mut self, neighbour: Neighbour, mac: Mac, now: u64) {
        self.neighbours.entry(neighbour).or_insert((mac, now));
    }

    /// Tells the kernel now and then that a neighbour is in use, or it would stop checking it.
    pub(crate) fn keep_fresh(&mut self, neighbour: Neighbour, now: u64) {
        if let Some((_, told)) = self.neighbours.get_mut(&neighbour)
            && now >= *told + NEIGHBOUR_REFRESH
        {
            *told = now;
            self.kernel.use_neighbour(neighbour.0, neighbour.1);
        }
    }

    /// Gives the kernel a packet that a ring took from it.
    pub(crate) fn replay(&mut self, mut stray: Stray) {
        let protocol_at = if matches!(stray.packet.first(), Some(0x40..0x50)) { 9 } else { 6 };
        let is_tcp = stray.packet.get(protocol_at) == Some(&(Protocol::Tcp as u8));
        // A firewall that rejected a segment would reset its sender, who will send it again anyway.
        let is_safe = self.policy == Policy::default() || self.kernel.injection_works();
        if self.is_open() && (is_safe || !is_tcp) {
            self.kernel.inject(&mut stray.packet, stray.segment_size.into(), stray.interface);
        }
    }
}
