//! Following the kernel's routes, neighbours, interfaces and firewall.

pub(crate) mod ipoib;

use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};

use rustix::event::{Timespec, epoll};
use shunt_device::Protocol;
use shunt_handover::Handover;
use shunt_netlink::{
    Change, Conntrack, LinkKind, Mac, Monitor, Netlink, Policy, Route, RouteKind, RouteQuery,
};
use shunt_stats::Reason;
use shunt_sys::{Errno, HiddenFd, Result};

use crate::replay::Replay;
use crate::rings::Urgency;
use crate::socket::Path;
use crate::{HashMap, SECOND, SocketId, Stack};

/// The monitor's key in the kernel-side set, where every other key is a socket's number.
const MONITOR: u64 = u64::MAX;
/// Less than the kernel lets a neighbour stay reachable without confirmation.
const NEIGHBOUR_REFRESH: u64 = 5 * SECOND;

/// Why an interface has no ring.
pub(crate) enum LinkState {
    Opening,
    Refused { reason: Reason, until: u64 },
}

/// A next hop: its interface and its address.
pub(crate) type Neighbour = (u32, IpAddr);

/// The way to a destination.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hop {
    pub(crate) port: usize,
    pub(crate) route: Route,
    pub(crate) mac: Mac,
}

impl Hop {
    pub(crate) fn neighbour(&self) -> Neighbour {
        (self.route.interface, self.route.next_hop)
    }
}

/// A stack's lines to the kernel of one network namespace.
pub(crate) struct Network {
    pub(crate) netlink: Netlink,
    pub(crate) monitor: Monitor,
    pub(crate) conntrack: Conntrack,
    pub(crate) handover: Handover,
    pub(crate) replay: Replay,
    pub(crate) policy: Policy,
    policy_is_guess: bool,
    /// An epoll set of the monitor and of adopted UDP sockets, whose kernel side stays live.
    pub(crate) kernel_side: HiddenFd,
    pub(crate) namespace: u64,
    pub(crate) links: HashMap<u32, LinkState>,
    /// The next hops in use: each one's address, and when the kernel was last told of its use.
    neighbours: HashMap<Neighbour, (Mac, u64)>,
}

impl Network {
    fn open() -> Result<Self> {
        let (monitor, replay) = (Monitor::open()?, Replay::open()?);
        let kernel_side = HiddenFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
        epoll::add(
            &kernel_side,
            &monitor,
            epoll::EventData::new_u64(MONITOR),
            epoll::EventFlags::IN,
        )?;
        let (policy, policy_is_guess) = Policy::read_or_guess();
        Ok(Self {
            netlink: Netlink::open()?,
            conntrack: Conntrack::open()?,
            handover: Handover::open()?,
            policy,
            policy_is_guess,
            namespace: replay.namespace()?,
            monitor,
            replay,
            kernel_side,
            links: HashMap::default(),
            neighbours: HashMap::default(),
        })
    }

    pub(crate) fn route(&mut self, query: &RouteQuery) -> Result<Route, Reason> {
        if self.policy_is_guess {
            (self.policy, self.policy_is_guess) = Policy::read_or_guess();
            if self.policy_is_guess {
                return Err(Reason::NoResources);
            }
        }
        let route = self.netlink.route(query).map_err(|error| match error {
            Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS => Reason::NoResources,
            _ => Reason::Unresolved,
        })?;
        match route.kind {
            RouteKind::Unicast | RouteKind::Multicast { .. } if self.policy.ipsec => {
                Err(Reason::Ipsec)
            }
            RouteKind::Unicast | RouteKind::Multicast { .. } => Ok(route),
            RouteKind::Local | RouteKind::Broadcast => Err(Reason::Loopback),
            RouteKind::Other => Err(Reason::Tunnel),
        }
    }

    pub(crate) fn check_untranslated(
        &mut self,
        protocol: Protocol,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<(), Reason> {
        if !self.policy.translates {
            return Ok(());
        }
        match self.conntrack.lookup(protocol as u8, local, remote) {
            Ok(entry) if entry.is_none_or(|entry| !entry.translated) => Ok(()),
            _ => Err(Reason::Nat),
        }
    }

    /// The kernel stops checking a neighbour that it sends nothing to.
    pub(crate) fn keep_fresh(&mut self, neighbour: Neighbour, now: u64) {
        if let Some((_, told)) = self.neighbours.get_mut(&neighbour)
            && now >= *told + NEIGHBOUR_REFRESH
        {
            *told = now;
            // If it fails, a neighbour that moves is found by the stall that follows.
            let _ = self.netlink.use_neighbour(neighbour.0, neighbour.1);
        }
    }
}

/// What a batch of announcements amounts to.
#[derive(Default)]
struct News {
    paths: bool,
    policy: bool,
    membership: bool,
    moved: Vec<(Neighbour, Mac)>,
}

impl Stack {
    pub(crate) fn open_network(&mut self) -> Result<(), Reason> {
        if self.network.is_none() {
            self.host.usable_links()?;
            let network = Network::open().map_err(|error| {
                self.host.report(format!("cannot open the kernel's network interfaces ({error}); Shunt needs Linux 5.14, netlink and raw sockets"));
                Reason::NoResources
            })?;
            self.network = Some(Box::new(network));
            self.sleepers.rouse_leader();
        }
        Ok(())
    }

    /// Closes the rings and all else that belongs to a namespace. No socket may be adopted.
    pub fn close_network(&mut self) {
        self.await_paced_sends();
        self.close_ports(|_| true);
        self.tripwire.disarm();
        self.network = None;
    }

    /// Finds the ring and the neighbour that the kernel would use.
    pub(crate) fn resolve(&mut self, query: &RouteQuery, urgency: Urgency) -> Result<Hop, Reason> {
        let route = self.network.as_mut().ok_or(Reason::NoDevice)?.route(query)?;
        let (port, now) = (self.shared_port(route.interface, urgency)?, self.clock.now());
        let link = Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.ring.link();
        let mac = match (route.kind, link.kind) {
            (RouteKind::Multicast { .. }, LinkKind::Infiniband) => return Err(Reason::Interface),
            (RouteKind::Multicast { .. }, _) => {
                return Ok(Hop {
                    port,
                    route,
                    mac: multicast_mac(query.destination.to_canonical()),
                });
            }
            (_, LinkKind::Infiniband) => self.resolve_ipoib(port, route)?,
            _ => {
                let netlink = &mut self.network.as_mut().ok_or(Reason::NoDevice)?.netlink;
                let found = netlink.neighbour(route.interface, route.next_hop);
                found.ok().flatten().ok_or(Reason::Unresolved)?
            }
        };
        let (hop, network) =
            (Hop { port, route, mac }, self.network.as_mut().ok_or(Reason::NoDevice)?);
        network.neighbours.entry(hop.neighbour()).or_insert((mac, now));
        Ok(hop)
    }

    /// Takes the kernel side's news, and sets the tripwire again.
    #[cold]
    pub(crate) fn hear_kernel(&mut self) {
        const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
        let Some(network) = &self.network else { return };
        let mut room = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&network.kernel_side, &mut room, Some(&NO_WAIT)) else {
            return;
        };
        for event in events {
            match event.data.u64() {
                MONITOR => self.follow_changes(),
                id => self.note_kernel_events(SocketId(id as u32), { event.flags }.bits()),
            }
        }
        if let Some(network) = &self.network {
            // Unarmed, it only costs a system call at each poll.
            let _ = self.tripwire.arm(std::os::fd::AsFd::as_fd(&network.kernel_side));
        }
    }

    fn follow_changes(&mut self) {
        let Some(Network { monitor, neighbours, links, .. }) = self.network.as_deref_mut() else {
            return;
        };
        let (mut news, mut without_mac) = (News::default(), Vec::new());
        monitor.drain(|change| match change {
            Change::Link(interface) => {
                links.retain(|&index, state| {
                    index != interface || matches!(state, LinkState::Opening)
                });
                news.paths = true;
            }
            Change::Address | Change::Route => news.paths = true,
            Change::Firewall | Change::Ipsec => news.policy = true,
            Change::Membership => news.membership = true,
            Change::Overflow => (news.paths, news.policy) = (true, true),
            Change::Neighbour { interface, address, mac } => {
                match (neighbours.get_mut(&(interface, address)), mac) {
                    (Some((known, _)), Some(mac)) if *known != mac => {
                        *known = mac;
                        news.moved.push(((interface, address), mac));
                    }
                    // Its next use has the kernel look for it again.
                    (Some((_, told)), None) => {
                        *told = 0;
                        without_mac.push((interface, address));
                    }
                    _ => {}
                }
            }
        });
        for neighbour in without_mac {
            news.paths |= self.follow_ipoib_neighbour(neighbour);
        }
        if news.paths || news.policy || news.membership || !news.moved.is_empty() {
            self.apply(&news);
        }
    }

    fn apply(&mut self, news: &News) {
        let _raised = self.host.raise();
        let Some(network) = &mut self.network else { return };
        let before = network.policy;
        if news.policy {
            (network.policy, network.policy_is_guess) = Policy::read_or_guess();
        }
        // New rules apply to old connections too, so the kernel gets to judge each one again.
        let rejudge = news.policy && (before, network.policy) != Default::default();
        if news.paths {
            self.check_links();
        }
        for id in self.sockets.ids() {
            match self.sockets.get_mut(id).map(|socket| &mut socket.path) {
                Some(Path::Stream(connection)) => {
                    news.moved
                        .iter()
                        .for_each(|&(neighbour, mac)| connection.neighbour_moved(neighbour, mac));
                    if rejudge || (news.paths && !self.stream_path_holds(id)) {
                        self.try_hand_back(id, Reason::PathChanged);
                    }
                }
                Some(Path::Datagram(_)) if rejudge => self.relearn(id),
                Some(Path::Datagram(_)) => {
                    self.refresh_destinations(id);
                    if news.paths {
                        self.unsteer_stale(id);
                    }
                }
                _ => {}
            }
        }
        self.settle();
    }

    fn check_links(&mut self) {
        // A bond's device learns here that a member has come or gone.
        self.ports.iter_mut().flatten().for_each(|port| port.ring.device().note_link_change());
        self.maintain_devices(true);
        let Some(network) = &mut self.network else { return };
        for port in self.ports.iter_mut().flatten() {
            let opened = port.ring.link();
            let link = network
                .netlink
                .link(opened.index)
                .ok()
                .filter(|link| (link.mtu, link.mac) == (opened.mtu, opened.mac));
            port.condemned |= link.is_none();
            port.link_running = link.is_some_and(|link| link.running);
            port.ring
                .set_own_addresses(&network.netlink.addresses(opened.index).unwrap_or_default());
        }
    }
}

/// RFC 1112 §6.4 and RFC 2464 §7.
fn multicast_mac(group: IpAddr) -> Mac {
    match group {
        IpAddr::V4(group) => {
            let [_, b, c, d] = group.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}
