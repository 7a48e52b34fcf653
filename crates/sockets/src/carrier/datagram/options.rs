//! The options of a UDP socket that the fast path acts on.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use libc::SOL_SOCKET;
use shunt_stats::Reason;
use shunt_sys::option;

use super::ancillary::Wanted;
use super::{Datagram, multicast};
use crate::carrier::Context;
use crate::request::{Name, local_of, peer_of, scope_of};
use crate::socket::options::{LastStamp, OptionName, is_timeout};
use crate::socket::{Socket, unchanged};
use crate::timestamping::Flags;

/// The `SOF_TIMESTAMPING_*` flags that together report when the kernel received a datagram.
const SYSTEM_STAMPS: i32 =
    (libc::SOF_TIMESTAMPING_RX_SOFTWARE | libc::SOF_TIMESTAMPING_SOFTWARE) as i32;

/// What a change of option calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Nothing,
    /// Steering the new group, if it is like one that is steered.
    Joining,
    /// Reading the options again.
    Reading,
    /// Reading the [`Shape`] again.
    Shaping,
    /// Having the kernel judge each destination again.
    Sending,
    /// Reading the options, and having the kernel judge each source and destination again.
    Everything,
    /// Forgetting a group, of which the socket may want less.
    Narrowing,
    /// Forgetting every group, and reading the options again.
    Merging,
    /// Leaving the socket to the kernel.
    Unserved,
}

pub(crate) fn effect_of((level, name): OptionName) -> Effect {
    use libc::*;
    match (level, name) {
        // A join that names a source replaces one that was for all sources.
        _ if multicast::narrows(level, name) => Effect::Narrowing,
        _ if multicast::joins(level, name) => Effect::Joining,
        // These concern the groups that it has not joined, which are never steered.
        (SOL_IP, IP_MULTICAST_ALL) | (SOL_IPV6, IPV6_MULTICAST_ALL) => Effect::Nothing,
        _ if is_timeout((level, name)) => Effect::Reading,
        (SOL_SOCKET, SO_SNDBUF | SO_SNDBUFFORCE | SO_BROADCAST | SO_LINGER | SO_KEEPALIVE)
        | (SOL_SOCKET, SO_DEBUG | SO_PRIORITY | SO_BUSY_POLL | SO_RCVLOWAT | SO_OOBINLINE)
        | (SOL_IP, IP_RECVERR | IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT)
        | (SOL_IPV6, IPV6_RECVERR | IPV6_FREEBIND) => Effect::Nothing,
        // The kernel's merged copy of a group's datagrams could not be paired with the ring's.
        (SOL_UDP, UDP_GRO) => Effect::Merging,
        (SOL_SOCKET, SO_RCVBUF | SO_RCVBUFFORCE | SO_RXQ_OVFL)
        | (SOL_SOCKET, SO_TIMESTAMP | SO_TIMESTAMPNS | SO_TIMESTAMPING)
        | (SOL_IP, IP_PKTINFO | IP_RECVTTL | IP_RECVTOS | IP_RECVORIGDSTADDR)
        | (SOL_IPV6, IPV6_RECVPKTINFO | IPV6_RECVHOPLIMIT)
        | (SOL_IPV6, IPV6_RECVTCLASS | IPV6_RECVORIGDSTADDR) => Effect::Reading,
        (SOL_IP, IP_TOS) | (SOL_IPV6, IPV6_TCLASS) | (SOL_UDP, UDP_SEGMENT) => Effect::Shaping,
        (SOL_SOCKET, SO_MARK | SO_MAX_PACING_RATE)
        | (SOL_IP, IP_MULTICAST_IF | IP_MULTICAST_TTL | IP_MULTICAST_LOOP)
        | (SOL_IPV6, IPV6_MULTICAST_IF | IPV6_MULTICAST_HOPS | IPV6_MULTICAST_LOOP)
        | (SOL_IPV6, IPV6_UNICAST_HOPS | IPV6_MTU_DISCOVER | IPV6_AUTOFLOWLABEL)
        | (SOL_IPV6, IPV6_DONTFRAG)
        | (SOL_IP, IP_TTL | IP_MTU_DISCOVER) => Effect::Sending,
        (SOL_SOCKET, SO_REUSEADDR | SO_REUSEPORT | SO_INCOMING_CPU)
        | (SOL_SOCKET, SO_BINDTODEVICE | SO_BINDTOIFINDEX)
        | (SOL_IPV6, IPV6_V6ONLY) => Effect::Everything,
        _ => Effect::Unserved,
    }
}

/// Whether another socket could be bound to this socket's address and port.
pub(crate) fn shares_port(fd: BorrowedFd<'_>) -> bool {
    let is_on = |name| option::get(fd, SOL_SOCKET, name) != Ok(0);
    is_on(libc::SO_REUSEADDR) || is_on(libc::SO_REUSEPORT)
}

/// The options for sending that a program may change between any two datagrams.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Shape {
    pub(super) ipv4_class: u8,
    pub(super) ipv6_class: u8,
    /// `UDP_SEGMENT`, or 0.
    pub(super) segment_size: u16,
}

impl Shape {
    fn read(fd: BorrowedFd<'_>) -> Self {
        let get = |level, name| option::get(fd, level, name).unwrap_or(0);
        Self {
            ipv4_class: get(libc::SOL_IP, libc::IP_TOS) as u8,
            ipv6_class: get(libc::SOL_IPV6, libc::IPV6_TCLASS) as u8,
            segment_size: get(libc::SOL_UDP, libc::UDP_SEGMENT) as u16,
        }
    }
}

/// What datagrams depend on. Most options for sending are read as each destination is resolved.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options {
    pub(super) wanted: Wanted,
    pub(super) shape: Shape,
    /// Its `SO_TIMESTAMPING` leaves out the system's time, and can keep `SIOCGSTAMPNS` from giving it.
    pub(super) hides_time: bool,
    pub(super) stamping: Flags,
    pub(super) receive_buffer: usize,
    /// The socket's own address, and its family.
    pub(super) local: Name,
    pub(super) peer: Option<SocketAddr>,
    pub(super) bound_device: Option<u32>,
}

impl Options {
    pub(super) fn read(socket: &Socket) -> Option<Self> {
        let (fd, family) = (socket.fd(), socket.transport().family());
        let local = local_of(fd)?;
        let scope = scope_of(local).unwrap_or(0);
        let get = |name| option::get(fd, SOL_SOCKET, name).unwrap_or(0);
        let stamping = get(libc::SO_TIMESTAMPING);
        Some(Self {
            wanted: Wanted::read(fd, family == libc::AF_INET6 as u16)
                .with_last_stamp(socket.options.last_stamp != LastStamp::Unasked),
            shape: Shape::read(fd),
            hides_time: stamping != 0
                && stamping & SYSTEM_STAMPS != SYSTEM_STAMPS
                && get(libc::SO_TIMESTAMP) == 0,
            stamping: Flags(stamping as u32),
            receive_buffer: get(libc::SO_RCVBUF) as usize,
            local: Name { ip: local.ip().into(), scope, port: local.port(), family },
            peer: peer_of(fd),
            bound_device: Some(get(libc::SO_BINDTOIFINDEX) as u32).filter(|&index| index != 0),
        })
    }
}

impl Datagram {
    /// Reads the options again. Returns a reason to hand the socket back, if there is one.
    pub(crate) fn reread(&mut self, socket: &mut Socket, cx: &mut Context) -> Option<Reason> {
        socket.read_blocking();
        let Some(options) = Options::read(socket) else { return Some(Reason::NotConnected) };
        self.options = options;
        self.destinations.forget_recent();
        socket.local = Some(self.options.local.address());
        socket.publish_names();
        cx.rings.forecast().note_adopted(self.options.receive_buffer);
        self.steering.set_options(self.options, socket, cx);
        None
    }

    /// Whether a control message gives each datagram's time, which `SIOCGSTAMP` then does not.
    pub(crate) fn reports_system_time(&self) -> bool {
        self.options.wanted.system_stamp()
    }

    pub(crate) fn reread_shape(&mut self, socket: &Socket) {
        self.options.shape = Shape::read(socket.fd());
        self.destinations.forget_recent();
    }

    /// Whether `value` is what its [`Shape`] has, so that setting it needs no system call.
    pub(crate) fn has_option(&self, socket: &Socket, option: OptionName, value: &[u8]) -> bool {
        let Shape { ipv4_class, ipv6_class, segment_size } = self.options.shape;
        let is_ipv6 = i32::from(socket.transport().family()) == libc::AF_INET6;
        let known = match option {
            (libc::SOL_IP, libc::IP_TOS) => ipv4_class.into(),
            (libc::SOL_IPV6, libc::IPV6_TCLASS) if is_ipv6 => ipv6_class.into(),
            (libc::SOL_UDP, libc::UDP_SEGMENT) => segment_size.into(),
            _ => return false,
        };
        // Another process may have changed the options of a socket that is only draining.
        !self.is_draining() && unchanged::integer(option, value) == Some(known)
    }

    /// As [`reread`](Self::reread), after a change in which datagrams it gets.
    pub(crate) fn rebind(&mut self, socket: &mut Socket, cx: &mut Context) -> Option<Reason> {
        self.steering.doubt_backlog(socket.fd());
        self.reread(socket, cx)
    }

    /// Its addresses have changed, so its flows have to be learnt again.
    pub(crate) fn note_renamed(&mut self, socket: &Socket) {
        if !self.is_draining() {
            self.note_refusal(socket, Reason::WarmingUp.into());
        }
    }

    pub(crate) fn forget_destinations(&mut self) {
        self.destinations.clear();
    }
}
