//! One netlink socket: requests with their replies, and subscriptions.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use shunt_sys::{Errno, HiddenFd, Result, option};
use zerocopy::FromBytes;

use crate::message::{self, Header, Request};

/// The protocol for links, routes and traffic control.
pub const ROUTE: Option<Protocol> = None;
/// The protocol for nftables, ipset and connection tracking.
pub const NETFILTER: Option<Protocol> = Some(netlink::NETFILTER);
/// The protocol that lists sockets.
pub const SOCK_DIAG: Option<Protocol> = Some(netlink::SOCK_DIAG);
/// The protocol for IPsec.
pub const XFRM: Option<Protocol> = Some(netlink::XFRM);

/// The file status flag that tells Shunt's own UDP sockets from its program's. It has no effect on
/// a socket, and `shunt stats` can read it in `/proc/PID/fdinfo`.
pub const BLANK_MARK: OFlags = OFlags::APPEND;

const SOL_NETLINK: i32 = 270;
const NETLINK_ADD_MEMBERSHIP: i32 = 1;
const NETLINK_DROP_MEMBERSHIP: i32 = 2;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const NLM_F_DUMP_INTR: u16 = 0x10;

/// The kernel fills a dump's datagrams up to this size.
const DATAGRAM_CAPACITY: usize = 32 * 1024;
/// How often a dump starts again because its table changed meanwhile.
const DUMP_ATTEMPTS: usize = 8;

/// A UDP socket that never gets an address, for what the kernel tells only through `getsockopt`.
pub fn blank_udp(family: AddressFamily) -> Result<HiddenFd> {
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let socket = HiddenFd::new(socket)?;
    fcntl_setfl(&socket, BLANK_MARK).map(|()| socket)
}

/// A non-blocking netlink socket, hidden from the program.
#[derive(Debug)]
pub struct Socket {
    fd: HiddenFd,
    sequence: u32,
}

/// Whether the table stayed unchanged while the kernel dumped it.
#[derive(PartialEq)]
enum Snapshot {
    Consistent,
    Interrupted,
}

impl Socket {
    /// Opens one in the calling thread's network namespace.
    pub fn open(protocol: Option<Protocol>) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let fd = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        let fd = HiddenFd::new(fd)?;
        // Bind now, because the kernel sends no notifications to a socket without a port ID.
        net::bind(&fd, &SocketAddrNetlink::new(0, 0))?;
        Ok(Self::new(fd))
    }

    pub(crate) fn new(fd: HiddenFd) -> Self {
        Self { fd, sequence: 0 }
    }

    /// Subscribes to a multicast group.
    pub fn join(&self, group: i32) -> Result<()> {
        option::set(&self.fd, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, group)
    }

    /// Ends a subscription.
    pub fn leave(&self, group: i32) -> Result<()> {
        option::set(&self.fd, SOL_NETLINK, NETLINK_DROP_MEMBERSHIP, group)
    }

    /// The next datagram, or `AGAIN`.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        // A process has over a dozen sockets, and a buffer for each would keep two pages resident.
        let mut datagram = Vec::with_capacity(DATAGRAM_CAPACITY);
        let room = rustix::buffer::spare_capacity(&mut datagram);
        let (_, len) = net::recv(&self.fd, room, RecvFlags::TRUNC)?;
        if len == datagram.len() { Ok(datagram) } else { Err(Errno::MSGSIZE) }
    }

    /// Makes a request that is answered by an acknowledgement alone.
    pub fn command(&mut self, request: &mut Request) -> Result<()> {
        self.exchange(request, |_| ()).map(drop)
    }

    /// Sends a batch of requests and returns the first error. The kernel answers only those that
    /// fail.
    pub(crate) fn send_unacknowledged(&mut self, requests: &[u8]) -> Result<()> {
        net::send(&self.fd, requests, SendFlags::empty())?;
        let mut outcome = Ok(());
        loop {
            outcome = outcome.and(match self.receive() {
                Ok(replies) => message::messages(&replies).try_for_each(|(_, body)| status(body)),
                Err(Errno::AGAIN) => return outcome,
                Err(error @ (Errno::NOBUFS | Errno::MSGSIZE)) => Err(error),
                Err(error) => return Err(error),
            });
        }
    }

    /// Makes a request that is answered by one message.
    pub fn get<T>(
        &mut self,
        request: &mut Request,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<T> {
        let mut answer = None;
        self.exchange(request, |body| answer = parse(body))?;
        answer.ok_or(Errno::BADMSG)
    }

    /// Dumps a table and keeps the rows that `parse` accepts.
    pub fn dump<T>(
        &mut self,
        request: &mut Request,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut rows = Vec::new();
            if self.exchange(request, |body| rows.extend(parse(body)))? == Snapshot::Consistent {
                return Ok(rows);
            }
        }
        Err(Errno::AGAIN)
    }

    /// The bodies of a dump's messages, or `None` if they come to more than `limit` bytes. Only
    /// closing a socket ends its dump early, so this may replace the descriptor.
    pub fn dump_if_short(
        &mut self,
        request: &mut Request,
        limit: usize,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let protocol = net::sockopt::socket_protocol(&self.fd)?;
        let (mut bodies, mut len, mut replacement) = (Vec::new(), 0, None);
        let is_whole = self.converse(request, |header, body| {
            if is_last(header) {
                return Some(status(body).map(|()| len <= limit));
            }
            len += body.len();
            if len <= limit {
                bodies.push(body.to_vec());
                return None;
            }
            // Without a descriptor to spare, read on to the end instead.
            replacement = Some(Self::open(protocol).ok()?);
            Some(Ok(false))
        })??;
        if let Some(replacement) = replacement {
            *self = replacement;
        }
        Ok(is_whole.then_some(bodies))
    }

    /// Like [`command`](Self::command), for ipset, whose error numbers exceed those of `Errno`.
    pub fn error_number(&mut self, request: &mut Request) -> Result<u32> {
        self.converse(request, |header, body| {
            let (code, _) = i32::read_from_prefix(body).ok().filter(|_| is_last(header))?;
            Some(code.unsigned_abs())
        })
    }

    fn exchange(&mut self, request: &mut Request, mut each: impl FnMut(&[u8])) -> Result<Snapshot> {
        let (is_dump, mut snapshot) = (request.is_dump(), Snapshot::Consistent);
        self.converse(request, |header, body| {
            if header.flags & NLM_F_DUMP_INTR != 0 {
                snapshot = Snapshot::Interrupted;
            }
            if is_last(header) {
                return Some(status(body));
            }
            each(body);
            (!is_dump).then_some(Ok(()))
        })??;
        Ok(snapshot)
    }

    /// Sends a request, and reads its replies until `conclude` returns something.
    fn converse<T>(
        &mut self,
        request: &mut Request,
        mut conclude: impl FnMut(Header, &[u8]) -> Option<T>,
    ) -> Result<T> {
        self.sequence = self.sequence.wrapping_add(1);
        let sequence = self.sequence;
        net::send(&self.fd, request.seal(sequence), SendFlags::empty())?;
        loop {
            // Skip other sequence numbers, which are leftover replies to a request that failed half
            // way.
            let conclusion = message::messages(&self.receive()?)
                .filter(|(header, _)| header.sequence == sequence)
                .find_map(|(header, body)| conclude(header, body));
            if let Some(conclusion) = conclusion {
                return Ok(conclusion);
            }
        }
    }
}

fn is_last(header: Header) -> bool {
    matches!(header.kind, NLMSG_ERROR | NLMSG_DONE)
}

/// Decodes the negated error number that ends a reply.
fn status(body: &[u8]) -> Result<()> {
    match i32::read_from_prefix(body) {
        Ok((0.., _)) => Ok(()),
        Ok((code @ -4095..0, _)) => Err(Errno::from_raw_os_error(-code)),
        _ => Err(Errno::BADMSG),
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
