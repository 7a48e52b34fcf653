//! Reconnects a socket in repair mode with its old addresses, even if the host's routes have
//! changed.
//!
//! An established connection survives the loss of its route or its address, but `connect` needs
//! both. `IP_TRANSPARENT` removes the need for the address, and a [`RouteOverride`] makes `connect`
//! use some other route. Nothing is sent, and the socket looks up its real route when it next has a
//! segment to send.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use rustix::net;
use shunt_netlink::{Netlink, RouteKind};
use shunt_sys::{Errno, option};
use shunt_tcp::Seq;

use crate::kernel::{self, IP_LOCAL_PORT_RANGE, Queue, SO_BINDTOIFINDEX};
use crate::record::Saved;
use crate::{Failure, Result};

const LOOPBACK_INDEX: u32 = 1;
/// Every interface that is up has a route to this group.
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// The errors of a missing route or interface, and of `unreachable`, `blackhole` and `prohibit`.
const NO_ROUTE: [Errno; 5] =
    [Errno::NETUNREACH, Errno::NODEV, Errno::HOSTUNREACH, Errno::INVAL, Errno::ACCESS];

/// Options that make `connect` look up another route. The default value overrides nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct RouteOverride {
    /// An interface to bind to. IPv4 treats any destination as on-link for a socket that is bound
    /// to an interface.
    interface: Option<u32>,
    /// The first hop of a source route, which is looked up in place of the peer.
    first_hop: Option<IpAddr>,
}

impl RouteOverride {
    fn all(saved: &Saved) -> [Self; 4] {
        let local = saved.local.wire_ip();
        let on = |interface, hop: Ipv6Addr| Self {
            interface: Some(interface),
            first_hop: local.is_ipv6().then_some(hop.into()),
        };
        [
            Self::default(),
            on(LOOPBACK_INDEX, Ipv6Addr::LOCALHOST),
            on(saved.interface, ALL_NODES),
            // If the program bound only a port, the socket cannot be bound again to give it an
            // address. It takes its route's source address, and a route to the local address has
            // the right one.
            Self { interface: None, first_hop: Some(local) },
        ]
    }

    fn look_up(self, netlink: &mut Netlink, saved: &Saved) -> Result<RouteKind> {
        let destination = self.first_hop.unwrap_or(saved.remote.wire_ip());
        netlink.route_kind(destination, self.interface.or(Some(saved.bound_device as u32)))
    }

    fn take(self, fd: BorrowedFd<'_>) -> Result<()> {
        const LOOSE_SOURCE_ROUTE: [u8; 3] = [131, 7, 4];
        const SEGMENT_ROUTING_HEADER: [u8; 8] = [0, 2, 4, 0, 0, 0, 0, 0];
        if let Some(index) = self.interface {
            option::set(fd, SOL_SOCKET, SO_BINDTOIFINDEX, index as i32)?;
        }
        match self.first_hop {
            Some(IpAddr::V4(hop)) => {
                set_source_route(fd, true, &[&LOOSE_SOURCE_ROUTE[..], &hop.octets()].concat())
            }
            Some(IpAddr::V6(hop)) => {
                set_source_route(fd, false, &[&SEGMENT_ROUTING_HEADER[..], &hop.octets()].concat())
            }
            None => Ok(()),
        }
    }
}

/// Which parts of the local address are set with `bind`. Less is better: a bound address stays
/// after a disconnect, and a bound port cannot be shared with other outgoing connections.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Binding {
    Nothing,
    Address,
    AddressAndPort,
}

/// The initial sequence numbers and MSS. Linux accepts them only before `connect`.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    pub(crate) send: Seq,
    pub(crate) receive: Seq,
    /// `TCP_MAXSEG`, from which `connect` works out the segment size.
    pub(crate) mss: u32,
}

/// The result of checking the host's routes just before reconnecting.
#[derive(Clone, Copy)]
pub(crate) struct Routes {
    has_address: bool,
}

impl Routes {
    /// Fails if no route could make `connect` succeed, which happens only when every usable
    /// interface is down. It is then better to leave the socket frozen, so that it keeps its port
    /// and sends no reset.
    pub(crate) fn probe(netlink: &mut Netlink, saved: &Saved) -> Result<Self> {
        let [others @ .., to_own_address] = RouteOverride::all(saved);
        let has_address = to_own_address.look_up(netlink, saved) == Ok(RouteKind::Local);
        // A lookup that fails for another reason does not prove that there is no route.
        let may_exist = |route: &RouteOverride| {
            !route.look_up(netlink, saved).is_err_and(|error| NO_ROUTE.contains(&error))
        };
        if has_address || others.iter().any(may_exist) {
            Ok(Self { has_address })
        } else {
            Err(Errno::NETUNREACH)
        }
    }

    /// Whether the connection's local address is still this host's.
    pub(crate) fn has_address(self) -> bool {
        self.has_address
    }

    /// Disconnects a socket that is in repair mode, and connects it with empty queues.
    pub(crate) fn reconnect(
        self,
        fd: BorrowedFd<'_>,
        saved: &Saved,
        start: Start,
    ) -> Result<(), Failure> {
        if saved.initiated_here != 0 {
            if self.attempt(fd, saved, start, Binding::Nothing, RouteOverride::default())?.is_ok() {
                return Ok(());
            }
            match self.try_every_route(fd, saved, start, Binding::Address) {
                // The port is outside the ephemeral range, or another socket has bound it.
                Err(Failure { error: Errno::ADDRNOTAVAIL, .. }) => {}
                outcome => return outcome,
            }
        }
        self.try_every_route(fd, saved, start, Binding::AddressAndPort)
    }

    /// Tries each route override. If all fail, it returns `EADDRNOTAVAIL` if any gave that, because
    /// it means that a route was found. Otherwise it returns the first error.
    fn try_every_route(
        self,
        fd: BorrowedFd<'_>,
        saved: &Saved,
        start: Start,
        binding: Binding,
    ) -> Result<(), Failure> {
        let mut best_error = None;
        for route in RouteOverride::all(saved) {
            match self.attempt(fd, saved, start, binding, route)? {
                Ok(()) => return Ok(()),
                Err(Errno::ADDRNOTAVAIL) => best_error = Some(Errno::ADDRNOTAVAIL),
                Err(error) => best_error = best_error.or(Some(error)),
            }
        }
        Err(Failure::at("connect")(best_error.unwrap_or(Errno::NETUNREACH)))
    }

    /// Tries one binding and route. The outer error is fatal; after the inner one, another
    /// combination may work.
    fn attempt(
        self,
        fd: BorrowedFd<'_>,
        saved: &Saved,
        start: Start,
        binding: Binding,
        route: RouteOverride,
    ) -> Result<Result<()>, Failure> {
        disconnect(fd, start).map_err(Failure::at("disconnect"))?;
        let is_plain =
            self.has_address && route == RouteOverride::default() && binding != Binding::Address;
        let (connected, tidied) = if is_plain {
            (connect(fd, saved, binding), restore_port_range(fd, saved))
        } else {
            let connected = option::set(fd, SOL_IP, libc::IP_TRANSPARENT, 1)
                .and_then(|()| route.take(fd))
                .and_then(|()| connect(fd, saved, binding));
            (connected, restore_options(fd, saved))
        };
        tidied.map(|()| connected).map_err(Failure::at("restore the routing options"))
    }
}

/// Puts back every option that [`Routes::reconnect`] may have changed.
pub(crate) fn restore_options(fd: BorrowedFd<'_>, saved: &Saved) -> Result<()> {
    restore_port_range(fd, saved)?;
    option::set(fd, SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, saved.settings.binds_no_port)?;
    option::set(fd, SOL_IP, libc::IP_TRANSPARENT, 0)?;
    set_source_route(fd, saved.local.wire_ip().is_ipv4(), &[])?;
    // Setting the bound interface also makes the socket drop its cached route.
    option::set(fd, SOL_SOCKET, SO_BINDTOIFINDEX, saved.bound_device)
}

fn restore_port_range(fd: BorrowedFd<'_>, saved: &Saved) -> Result<()> {
    match option::set(fd, SOL_IP, IP_LOCAL_PORT_RANGE, saved.settings.port_range) {
        Err(Errno::NOPROTOOPT) => Ok(()),
        restored => restored,
    }
}

fn set_source_route(fd: BorrowedFd<'_>, is_ipv4: bool, route: &[u8]) -> Result<()> {
    let (level, name) =
        if is_ipv4 { (SOL_IP, libc::IP_OPTIONS) } else { (SOL_IPV6, libc::IPV6_RTHDR) };
    option::set_bytes(fd, level, name, route)
}

/// Disconnects the socket, which sends nothing in repair mode. `connect` clears the error that this
/// leaves pending.
fn disconnect(fd: BorrowedFd<'_>, start: Start) -> Result<()> {
    net::connect_unspec(fd)?;
    for (queue, seq) in [(Queue::Send, start.send), (Queue::Receive, start.receive)] {
        kernel::select(fd, queue)?;
        option::set(fd, SOL_TCP, libc::TCP_QUEUE_SEQ, seq.0 as i32)?;
    }
    option::set(fd, SOL_TCP, libc::TCP_MAXSEG, start.mss as i32)
}

fn connect(fd: BorrowedFd<'_>, saved: &Saved, binding: Binding) -> Result<()> {
    let (local, remote) = (unscoped(saved.local.address()), unscoped(saved.remote.address()));
    if binding == Binding::AddressAndPort {
        bind(fd, local)?;
    } else {
        // Narrow the ephemeral range to this one port. `connect` then takes it as an ephemeral
        // port, which other connections can share.
        let range = u32::from(local.port()) << 16 | u32::from(local.port());
        match option::set(fd, SOL_IP, IP_LOCAL_PORT_RANGE, range as i32) {
            // Linux has had the option since 6.3.
            Err(Errno::NOPROTOOPT) => return Err(Errno::ADDRNOTAVAIL),
            set => set?,
        }
    }
    if binding == Binding::Address {
        option::set(fd, SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
        bind(fd, SocketAddr::new(local.ip(), 0))?;
        if saved.local.wire_ip().is_ipv6() {
            // `bind` has set `IPV6_V6ONLY`, so restore it. That fails only if `bind` changed
            // nothing.
            let _ = option::set(fd, SOL_IPV6, libc::IPV6_V6ONLY, saved.settings.ipv6_only);
        }
    }
    net::connect(fd, &remote)?;
    let bound = kernel::local_address(fd)?;
    let is_same = (bound.ip(), bound.port()) == (local.ip(), local.port());
    if is_same { Ok(()) } else { Err(Errno::ADDRNOTAVAIL) }
}

fn bind(fd: BorrowedFd<'_>, address: SocketAddr) -> Result<()> {
    match net::bind(fd, &address) {
        // A port that was bound by its number stays bound through a disconnect.
        Err(Errno::INVAL) => Ok(()),
        bound => bound,
    }
}

/// Removes the scope ID. For a link-local connection it must match the bound interface, which a
/// [`RouteOverride`] may have changed.
fn unscoped(mut address: SocketAddr) -> SocketAddr {
    if let SocketAddr::V6(v6) = &mut address {
        v6.set_scope_id(0);
    }
    address
}
