//! What moves an adopted socket's data.
//!
//! A carrier owns its state, and is given its own [`Socket`] and the stack's [`Context`]. It never
//! sees another socket, and it cannot poll. Work that needs either goes on the timer queue, or is
//! returned to the caller.

pub(crate) mod datagram;
pub(crate) mod local;
pub(crate) mod stream;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use shunt_device::Protocol as IpProtocol;
use shunt_netlink::RouteQuery;
use shunt_ring::{Fate, Packet};
use shunt_sys::{Clock, option};

use self::datagram::Datagram;
use self::local::{LocalConnection, Peers};
use self::stream::Connection;
use crate::Host;
use crate::kernel::Kernel;
use crate::lifecycle::Churn;
use crate::network::Network;
use crate::readiness::ReadyLists;
use crate::request::{Controls, Name, scope_of};
use crate::rings::{Opener, Rings};
use crate::socket::Socket;
use crate::socket::options::ip_option;
use crate::timer_queue::TimerQueue;

/// Who carries a socket's traffic.
pub(crate) enum Carrier {
    Kernel,
    Stream(Box<Connection>),
    /// Also a UDP socket that has been handed back, but still has unread datagrams.
    Datagram(Box<Datagram>),
    /// A connection to a peer on this host.
    Local(Box<LocalConnection>),
}

impl Carrier {
    #[inline]
    pub(crate) fn is_kernel(&self) -> bool {
        matches!(self, Self::Kernel)
    }

    #[inline(always)]
    pub(crate) fn stream(&mut self) -> Option<&mut Connection> {
        if let Self::Stream(connection) = self { Some(connection) } else { None }
    }

    #[inline(always)]
    pub(crate) fn datagram(&mut self) -> Option<&mut Datagram> {
        if let Self::Datagram(datagram) = self { Some(datagram) } else { None }
    }

    #[inline(always)]
    pub(crate) fn local(&mut self) -> Option<&mut LocalConnection> {
        if let Self::Local(connection) = self { Some(connection) } else { None }
    }

    /// What `poll` would report, unless the kernel has the socket.
    #[inline(always)]
    pub(crate) fn readiness(&mut self) -> Option<u32> {
        self.readiness_for(u32::MAX)
    }

    /// The same, except that events which are not `wanted` may be missing.
    #[inline(always)]
    pub(crate) fn readiness_for(&mut self, wanted: u32) -> Option<u32> {
        match self {
            Self::Stream(connection) => Some(connection.readiness(wanted)),
            Self::Datagram(datagram) => Some(datagram.readiness()),
            other => {
                shunt_sys::cold_path();
                Some(other.local()?.readiness())
            }
        }
    }
}

/// All of a stack but its sockets.
pub(crate) struct Context {
    pub(crate) clock: Clock,
    pub(crate) rings: Rings,
    pub(crate) timers: TimerQueue,
    pub(crate) ready: ReadyLists,
    pub(crate) network: Network,
    pub(crate) local: Peers,
    pub(crate) churn: Churn,
    pub(crate) host: &'static Host,
}

impl Context {
    pub(crate) fn new(stack: u8, host: &'static Host, kernel: Box<dyn Kernel>) -> Self {
        let (rings, ready) = (Rings::new(stack, host), ReadyLists::new(stack));
        let (clock, timers, local, churn) = Default::default();
        Self {
            clock,
            rings,
            timers,
            ready,
            network: Network::new(kernel, host),
            local,
            churn,
            host,
        }
    }

    /// Whether a poll would have more to do than to look at the rings.
    #[inline(always)]
    pub(crate) fn has_work(&self, now: u64) -> bool {
        self.network.has_events() || self.timers.is_overdue(now)
    }

    pub(crate) fn opener(&mut self) -> Opener<'_> {
        Opener { rings: &mut self.rings, network: &mut self.network }
    }

    pub(crate) fn kernel(&mut self) -> &mut dyn Kernel {
        self.network.kernel()
    }
}

/// The part of the [`Context`] that a carrier may use while a ring is being read.
pub(crate) struct Input<'a> {
    pub(crate) timers: &'a mut TimerQueue,
    pub(crate) ready: &'a mut ReadyLists,
    pub(crate) network: &'a Network,
    pub(crate) now: u64,
    /// The ring's slot, and its interface.
    pub(crate) slot: usize,
    pub(crate) interface: u32,
}

/// The input side of a carrier.
pub(crate) trait Protocol {
    /// Takes one packet of `socket`'s, and gives its payload to `sink`. A packet that is more
    /// than `sink` can take is queued if `sink` allows that, and else is left with nothing changed.
    fn input<S: Sink>(
        &mut self,
        socket: &mut Socket,
        packet: &Packet<'_>,
        sink: &mut S,
        input: &mut Input<'_>,
    ) -> Fate;

    /// Gives `sink` the control messages of what it has just taken, if they could not be made while
    /// the frame was being read.
    fn describe(&mut self, _socket: &mut Socket, _sink: &(impl Sink + Copy), _cx: &mut Context) {}

    /// Whether `packet` would do nothing but make the socket readable, and a reader with room could
    /// take it straight from its ring.
    fn may_leave_for_reader(&mut self, packet: &Packet<'_>, interface: u32) -> bool;
}

/// Where a packet's payload goes: into a receive call's buffer, or out on loan.
pub(crate) trait Sink {
    /// Whether the socket's queue takes the packets that this cannot.
    const MAY_QUEUE: bool = false;
    /// Whether it takes [control messages](Self::put_controls).
    const TAKES_CONTROLS: bool = false;

    /// The longest payload that it can take, if it can take any.
    fn room(&mut self) -> Option<usize>;

    /// Takes a payload that fits. A datagram has a `source`.
    fn take(&mut self, payload: &[u8], source: impl FnOnce() -> Option<Name>) -> Fate;

    /// Lets `fill` add the control messages of the payload that it has taken.
    fn put_controls(&mut self, _fill: impl FnOnce(&mut Controls<'_>)) {}
}

/// The question that the kernel's own routing of a socket's flow answers.
fn route_query(
    fd: BorrowedFd<'_>,
    protocol: IpProtocol,
    from: SocketAddr,
    to: SocketAddr,
) -> RouteQuery {
    let get = |name| option::get(fd, libc::SOL_SOCKET, name).unwrap_or(0) as u32;
    RouteQuery {
        source: Some(from.ip()),
        protocol: protocol as u8,
        source_port: from.port(),
        destination_port: to.port(),
        interface: Some(get(libc::SO_BINDTOIFINDEX)).filter(|&index| index != 0).or(scope_of(to)),
        mark: get(libc::SO_MARK),
        tos: ip_option(fd, to, libc::IP_TOS, libc::IPV6_TCLASS).unwrap_or(0) as u8,
        uid: rustix::fs::fstat(fd).ok().map(|status| status.st_uid),
        ..RouteQuery::to(to.ip())
    }
}

/// An unpredictable start for a flow's IPv4 identification field (RFC 7739).
fn first_identification() -> u16 {
    let mut bytes = [0; 2];
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    u16::from_ne_bytes(bytes)
}
