//! Asking the kernel for its routes, neighbours and firewall policy.

mod changes;
pub(crate) mod ipoib;

use std::net::{IpAddr, SocketAddr};

use rustix::event::epoll;
use shunt_device::Protocol;
use shunt_handover::Handover;
use shunt_netlink::{
    Conntrack, Diagnostics, LinkKind, Mac, Monitor, Netlink, Policy, Route, RouteKind, RouteQuery,
};
use shunt_stats::Reason;
use shunt_sys::{Errno, HiddenFd, Result};

use crate::replay::Replay;
use crate::rings::Urgency;
use crate::{HashMap, SECOND, Stack};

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
    /// For each ring, the sum of the receive buffers of the UDP sockets that it brings datagrams.
    pub(crate) backlogs: HashMap<usize, usize>,
    /// Opened once a flow is steered on a port that another process could bind.
    pub(crate) diagnostics: Option<Diagnostics>,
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
            backlogs: HashMap::default(),
            diagnostics: None,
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

    pub(crate) fn is_own_address(&mut self, address: IpAddr, interface: u32) -> bool {
        let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        let query =
            RouteQuery { interface: link_local.then_some(interface), ..RouteQuery::to(address) };
        self.netlink.route(&query).is_ok_and(|route| route.kind == RouteKind::Local)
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
        self.sockets.ids().for_each(|id| self.review_draining(id));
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

/// An unpredictable start for a flow's IPv4 identification field (RFC 7739).
pub(crate) fn first_identification() -> u16 {
    let mut bytes = [0; 2];
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    u16::from_ne_bytes(bytes)
}
