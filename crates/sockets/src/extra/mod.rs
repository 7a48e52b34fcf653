//! The hooks for a layer above the sockets, such as libvma's extra API.

mod borrower;
mod buffers;
mod in_place;

use std::any::Any;
use std::fmt::Write;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use rustix::net::sockopt::socket_acceptconn;
use shunt_ring::Ip;
use shunt_stats::{Reason, Record};

pub use self::borrower::{Borrower, Purpose};
pub use self::buffers::{LONGEST_LOAN, LentBuffers};
use crate::carrier::{Carrier, Context};
use crate::readiness::READABLE;
use crate::request::{Name, local_of};
use crate::socket::Socket;
use crate::{EpollSet, Waker};

/// State that a higher layer keeps with a socket.
pub trait Attachment: Any + Send {
    /// Whether that layer judges each message before the program can read it.
    fn filters_receives(&self) -> bool;

    /// Forgets the parent's threads, in a forked child.
    fn reset_after_fork(&mut self);
}

/// What a socket keeps for a higher layer.
#[derive(Default)]
pub struct Extra {
    /// The buffers that it has lent to the program.
    pub loans: LentBuffers,
    /// The destination and the details of the last datagram that was peeked at in place.
    shown: Option<(Ip, Details)>,
    /// That layer's own state.
    pub attachment: Option<Box<dyn Attachment>>,
}

/// What the callback is told of the next message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Details {
    /// Where it was sent, as a `sockaddr_in` or a `sockaddr_in6`.
    pub destination: [u8; size_of::<libc::sockaddr_in6>()],
    /// When it arrived, in nanoseconds of `CLOCK_REALTIME`; 0 if that is not known.
    pub system_nanos: u64,
    /// The datagrams behind it in Shunt's queue, and their bytes.
    pub waiting: (usize, usize),
}

/// One socket, as a higher layer sees it.
pub struct SocketView<'a> {
    socket: &'a mut Socket,
    carrier: &'a mut Carrier,
    cx: &'a mut Context,
}

impl<'a> SocketView<'a> {
    pub(crate) fn new(
        socket: &'a mut Socket,
        carrier: &'a mut Carrier,
        cx: &'a mut Context,
    ) -> Self {
        Self { socket, carrier, cx }
    }

    /// What the socket keeps for that layer, and whether it is a stream.
    pub fn extra(&mut self) -> (&mut Extra, bool) {
        let is_stream = self.socket.transport().is_tcp();
        (self.socket.extra.get_or_insert_default(), is_stream)
    }

    /// Shows how many buffers it has lent among its counters.
    pub fn publish_loans(&self) {
        self.socket.counters.zero_copy_buffers.set(self.loans() as u64);
    }

    fn loans(&self) -> usize {
        self.socket.extra.as_ref().map_or(0, |extra| extra.loans.count())
    }

    /// Describes the message of `len` bytes that a peek has just given, perhaps `in_place`.
    pub fn describe_next(&self, len: usize, in_place: bool) -> Option<Details> {
        let local = self.socket.local.or_else(|| local_of(self.socket.fd()))?;
        let known = match &*self.carrier {
            _ if in_place => self.socket.extra.as_ref()?.shown,
            Carrier::Datagram(datagram) => datagram.describe_next(len),
            Carrier::Stream(_) | Carrier::Kernel | Carrier::Local(_) => None,
        };
        let (ip, details) = known.unwrap_or((local.ip().into(), Details::default()));
        let scope = if let SocketAddr::V6(local) = local { local.scope_id() } else { 0 };
        let name = Name { ip, scope, port: local.port(), family: self.socket.transport().family() };
        Some(Details { destination: name.to_c().0, ..details })
    }

    /// If its receives are filtered, and it is in `set` with `data`: that entry's descriptor and events.
    pub fn filtered_entry(&self, set: &EpollSet, data: u64) -> Option<(RawFd, u32)> {
        self.socket.extra.as_ref()?.attachment.as_ref().filter(|it| it.filters_receives())?;
        self.socket.subscribers.find(set, data)
    }

    /// Overrides `SHUNT_ADOPT` for a new socket. Rules still keep it on the kernel.
    pub fn prefer(&mut self, accelerated: bool) {
        if accelerated {
            self.socket.allow_adoption(self.cx);
        } else {
            self.socket.disable(Reason::Rule);
            self.socket.children_reason = Some(Reason::Rule);
        }
    }

    /// Whether the socket, or a connection that it accepts, may yet be adopted.
    pub fn may_accelerate(&self) -> bool {
        let is_listening = || socket_acceptconn(self.socket.fd()) == Ok(true);
        !self.socket.lifecycle().is_disabled()
            || self.socket.children_reason.is_none() && is_listening()
    }

    /// Has `waker` woken, from now on, whenever it gains data.
    pub fn subscribe(&mut self, waker: &'static Waker) {
        self.socket.waiters.note_poll();
        if !self.socket.subscribers.wakes(waker) {
            self.socket.subscribers.enlist(waker, READABLE);
        }
    }

    /// Its line for `dump_fd_stats`, unless `fd` is given and does not name it.
    pub fn describe(&self, fd: Option<RawFd>) -> Option<String> {
        let (socket, counters) = (&*self.socket, &*self.socket.counters);
        let is_named = |fd: &RawFd| socket.descriptors.numbers().contains(fd);
        let fd = fd.map_or(Some(socket.fd().as_raw_fd()), |fd| Some(fd).filter(is_named))?;
        let reason = socket.lifecycle().reason().or(counters.reason.get());
        let path = reason.map_or("accelerated", Reason::name);
        let mut line = format!("fd {fd}: {} path={path}", counters.protocol_name());
        let local = socket.local.or_else(|| socket.remote.and_then(|_| local_of(socket.fd())));

        for (name, address) in [("local", local), ("remote", socket.remote)] {
            address.map(|address| write!(line, " {name}={address}"));
        }
        for field in shunt_stats::Socket::FIELDS {
            let _ = write!(line, " {}={}", field.name, (field.of)(counters).get());
        }
        Some(format!("{line} loans={}", self.loans()))
    }
}
