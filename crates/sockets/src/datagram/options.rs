//! The options of a UDP socket that the fast path acts on.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use libc::SOL_SOCKET;
use shunt_device::Protocol;
use shunt_stats::Reason;
use shunt_sys::{Result, option};

use super::ancillary::Wanted;
use super::multicast;
use super::peek::SIOCGSTAMPNS;
use crate::address::{local_of, peer_of};
use crate::control::is_timeout;
use crate::socket::Socket;
use crate::{SocketId, Stack};

const SIOCGSTAMP: libc::c_ulong = 0x8906;
const SOF_TIMESTAMPING_TX_COMPLETION: u32 = 1 << 18;
/// The `SOF_TIMESTAMPING_*` flags that stamp what is sent.
const TRANSMIT_STAMPS: i32 = (libc::SOF_TIMESTAMPING_TX_HARDWARE
    | libc::SOF_TIMESTAMPING_TX_SOFTWARE
    | libc::SOF_TIMESTAMPING_TX_SCHED
    | libc::SOF_TIMESTAMPING_TX_ACK
    | SOF_TIMESTAMPING_TX_COMPLETION) as i32;
/// Those that together report when the kernel received a datagram.
const SYSTEM_STAMPS: i32 =
    (libc::SOF_TIMESTAMPING_RX_SOFTWARE | libc::SOF_TIMESTAMPING_SOFTWARE) as i32;

/// What a change of option calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    Nothing,
    /// Reading the options again.
    Reading,
    /// That, and having the kernel judge each destination again.
    Sending,
    /// That, and each source too.
    Everything,
    /// Forgetting a group, of which it may want less.
    Narrowing,
    /// Forgetting every group.
    Merging,
    /// Leaving the socket to the kernel.
    Unserved,
}

fn effect_of(level: i32, name: i32) -> Effect {
    use libc::*;
    match (level, name) {
        // A join that names a source replaces one that was for all sources.
        _ if multicast::narrows(level, name) => Effect::Narrowing,
        _ if multicast::joins(level, name) => Effect::Nothing,
        // These concern the groups that it has not joined, which are never steered.
        (SOL_IP, IP_MULTICAST_ALL) | (SOL_IPV6, IPV6_MULTICAST_ALL) => Effect::Nothing,
        _ if is_timeout(level, name) => Effect::Reading,
        (
            SOL_SOCKET,
            SO_SNDBUF | SO_SNDBUFFORCE | SO_BROADCAST | SO_LINGER | SO_KEEPALIVE | SO_DEBUG,
        )
        | (SOL_SOCKET, SO_PRIORITY | SO_BUSY_POLL | SO_RCVLOWAT | SO_OOBINLINE)
        | (SOL_IP, IP_RECVERR | IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT)
        | (SOL_IPV6, IPV6_RECVERR | IPV6_FREEBIND | IPV6_DONTFRAG) => Effect::Nothing,
        // Whole datagrams are a valid answer to a request for merged ones, but the kernel's
        // merged copy of a group's could not be paired with them.
        (SOL_UDP, UDP_GRO) => Effect::Merging,
        (
            SOL_SOCKET,
            SO_RCVBUF | SO_RCVBUFFORCE | SO_TIMESTAMP | SO_TIMESTAMPNS | SO_TIMESTAMPING,
        )
        | (SOL_IP, IP_PKTINFO | IP_RECVTTL | IP_RECVTOS | IP_RECVORIGDSTADDR)
        | (
            SOL_IPV6,
            IPV6_RECVPKTINFO | IPV6_RECVHOPLIMIT | IPV6_RECVTCLASS | IPV6_RECVORIGDSTADDR,
        ) => Effect::Reading,
        (SOL_SOCKET, SO_MARK | SO_MAX_PACING_RATE)
        | (
            SOL_IP,
            IP_TOS | IP_TTL | IP_MTU_DISCOVER | IP_MULTICAST_IF | IP_MULTICAST_TTL
            | IP_MULTICAST_LOOP,
        )
        | (SOL_IPV6, IPV6_TCLASS | IPV6_UNICAST_HOPS | IPV6_MTU_DISCOVER | IPV6_AUTOFLOWLABEL)
        | (SOL_IPV6, IPV6_MULTICAST_IF | IPV6_MULTICAST_HOPS | IPV6_MULTICAST_LOOP) => {
            Effect::Sending
        }
        (
            SOL_SOCKET,
            SO_REUSEADDR | SO_REUSEPORT | SO_BINDTODEVICE | SO_BINDTOIFINDEX | SO_INCOMING_CPU,
        )
        | (SOL_IPV6, IPV6_V6ONLY) => Effect::Everything,
        _ => Effect::Unserved,
    }
}

/// Whether another socket could be bound to its address and port.
pub(crate) fn shares_port(fd: BorrowedFd<'_>) -> bool {
    [libc::SO_REUSEADDR, libc::SO_REUSEPORT]
        .into_iter()
        .any(|name| option::get(fd, SOL_SOCKET, name) != Ok(0))
}

/// What arriving datagrams depend on. Those for sending are read as each destination is resolved.
#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub(super) wanted: Wanted,
    /// Its `SO_TIMESTAMPING` leaves out the system's time, and can keep `SIOCGSTAMPNS` from giving it.
    pub(super) hides_time: bool,
    /// It asks for timestamps of what it sends, which only the kernel makes.
    pub(super) stamps_sends: bool,
    pub(super) family: u16,
    pub(super) receive_buffer: usize,
    pub(super) local: SocketAddr,
    pub(super) peer: Option<SocketAddr>,
    pub(super) bound_device: Option<u32>,
}

impl Options {
    pub(super) fn read(socket: &Socket) -> Result<Self, Reason> {
        let fd = socket.fd();
        let get = |name| option::get(fd, SOL_SOCKET, name).unwrap_or(0);
        let stamping = get(libc::SO_TIMESTAMPING);
        Ok(Self {
            wanted: Wanted::read(fd, socket.transport.ipv6),
            hides_time: stamping != 0
                && stamping & SYSTEM_STAMPS != SYSTEM_STAMPS
                && get(libc::SO_TIMESTAMP) == 0,
            stamps_sends: stamping & TRANSMIT_STAMPS != 0,
            family: socket.transport.family(),
            receive_buffer: get(libc::SO_RCVBUF) as usize,
            local: local_of(fd).ok_or(Reason::NotConnected)?,
            peer: peer_of(fd),
            bound_device: Some(get(libc::SO_BINDTOIFINDEX) as u32).filter(|&index| index != 0),
        })
    }
}

impl Stack {
    fn is_udp(&self, id: SocketId) -> bool {
        self.sockets.get(id).is_some_and(|socket| socket.transport.protocol == Protocol::Udp)
    }

    /// What has arrived so far must be judged by the old options.
    pub(crate) fn before_datagram_option(&mut self, id: SocketId, (level, name): (i32, i32)) {
        if self.datagram(id).is_some() {
            match effect_of(level, name) {
                Effect::Merging => self.unsteer_all(id),
                Effect::Everything => self.relearn(id),
                Effect::Unserved => self.hand_back(id, Reason::SocketOption),
                Effect::Nothing | Effect::Reading | Effect::Sending | Effect::Narrowing => {}
            }
        }
    }

    /// The kernel has accepted an option.
    pub(crate) fn after_datagram_option(
        &mut self,
        id: SocketId,
        (level, name): (i32, i32),
        value: &[u8],
    ) {
        if !self.is_udp(id) {
            return;
        }
        self.note_multicast_option(id, (level, name), value);
        let effect = effect_of(level, name);
        if let Some(datagram) = self.datagram(id).filter(|_| effect == Effect::Sending) {
            datagram.destinations.clear();
        }
        match effect {
            Effect::Unserved if (level, name) == (SOL_SOCKET, libc::SO_ATTACH_FILTER) => {
                self.disable(id, Reason::Filter)
            }
            Effect::Unserved => self.disable(id, Reason::SocketOption),
            Effect::Reading => self.reread_datagram_options(id),
            Effect::Everything => self.datagram_renamed(id),
            Effect::Narrowing => {
                let group = multicast::group_of(level, name, value);
                self.unsteer_groups(id, |key, _| group.is_none_or(|it| key.address == it.into()));
                self.doubt_backlog(id);
                let next = self.datagram(id).and_then(|it| it.steering.next_membership.as_mut());
                next.into_iter().for_each(|(_, index)| *index = 0);
                self.steer_memberships(id);
            }
            Effect::Nothing if multicast::joins(level, name) => self.steer_memberships(id),
            Effect::Nothing | Effect::Sending | Effect::Merging => {}
        }
    }

    /// Something has changed that decides which datagrams the kernel gives the socket.
    pub(crate) fn datagram_renamed(&mut self, id: SocketId) {
        self.reread_datagram_options(id);
        self.doubt_backlog(id);
    }

    pub(super) fn reread_datagram_options(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id).filter(|socket| socket.is_adopted()) else {
            return;
        };
        socket.read_blocking();
        match (Options::read(socket), socket.datagram()) {
            (Ok(options), Some(datagram)) => {
                datagram.options = options;
                socket.local = Some(options.local);
                socket.publish_names();
                self.revise_reservations(id);
                if options.stamps_sends {
                    self.hand_back(id, Reason::SocketOption);
                }
            }
            (Err(reason), _) => self.hand_back(id, reason),
            _ => {}
        }
    }

    pub(crate) fn get_datagram_option<'a>(
        &mut self,
        id: SocketId,
        option: (i32, i32),
        kernel: impl FnOnce() -> Result<&'a mut [u8]>,
    ) -> Result<()> {
        if option == (SOL_SOCKET, libc::SO_GET_FILTER) {
            self.unsteer_all(id);
        }
        let result = kernel().map(drop);
        if option == (SOL_SOCKET, libc::SO_ERROR)
            && let Some(socket) = self.sockets.get_mut(id)
        {
            let fd = socket.fd();
            socket.datagram().into_iter().for_each(|datagram| datagram.recheck_kernel(fd));
        }
        result
    }

    pub(crate) fn query_datagram(&mut self, id: SocketId, request: libc::c_ulong) -> Option<i32> {
        self.review_draining(id);
        match request {
            libc::FIONREAD => self.next_queued_len(id).map(i32::from),
            // These ask when the last datagram arrived, which only the kernel remembers.
            SIOCGSTAMP | SIOCGSTAMPNS if self.is_udp(id) => {
                self.disable(id, Reason::UnusualCall);
                None
            }
            _ => None,
        }
    }
}
