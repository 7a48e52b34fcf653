//! What a socket keeps for libvma's extra API. The data path never looks at it.

mod borrower;
mod buffers;

use std::any::Any;
use std::fmt::Write;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;

use shunt_device::Protocol;
use shunt_settings::Adopt;
use shunt_stats::{Reason, Record};

pub use self::borrower::Borrower;
pub(crate) use self::borrower::InPlace;
pub use self::buffers::{LONGEST_LOAN, LentBuffers};
use crate::address::{Name, local_of};
use crate::interest::{FAILED, READABLE};
use crate::socket::{Path, Socket};
use crate::{EpollSet, RecvRequest, SleepList, SocketId, Stack, Waker};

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
    /// That layer's own state.
    pub attachment: Option<Box<dyn Attachment>>,
}

impl Extra {
    pub(crate) fn reset_after_fork(&mut self) {
        self.attachment.iter_mut().for_each(|attachment| attachment.reset_after_fork());
    }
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

impl Socket {
    fn wakes(&self, waker: &Waker) -> bool {
        self.sleepers.iter().any(|(other, _)| ptr::eq(*other, waker))
    }

    /// Its line for `dump_fd_stats`, under `fd` or else its first descriptor.
    fn describe(&self, fd: Option<RawFd>) -> String {
        let (counters, fd) = (&*self.counters, fd.unwrap_or(self.fd().as_raw_fd()));
        let path =
            if counters.accelerated() { "accelerated" } else { self.candidacy.reason.name() };
        let mut line = format!("fd {fd}: {} path={path}", counters.protocol_name());
        for (name, address) in [("local", self.local), ("remote", self.remote)] {
            address.map(|address| write!(line, " {name}={address}"));
        }
        for field in shunt_stats::Socket::FIELDS {
            let _ = write!(line, " {}={}", field.name, (field.of)(counters).get());
        }
        let loans = self.extra.as_ref().map_or(0, |extra| extra.loans.count());
        format!("{line} loans={loans}")
    }
}

impl RecvRequest<'_> {
    /// The call's flags and the room that is left, unless only the kernel can serve it.
    pub fn request(&self) -> Option<(i32, usize)> {
        (!self.is_unusual()).then_some((self.flags, self.pieces.remaining))
    }

    /// Adds a stream's bytes, and returns how many there are now.
    pub fn append(&mut self, bytes: &[u8]) -> usize {
        if self.is_unusual() {
            return 0;
        } else if self.has(libc::MSG_TRUNC) {
            self.pieces.skip(bytes.len());
        } else {
            self.put(bytes);
        }
        self.put_no_details();
        self.pieces.done
    }
}

impl Stack {
    /// A socket's part in the extra API, and whether it is a stream.
    pub fn extra(&mut self, id: SocketId) -> Option<(&mut Extra, bool)> {
        let socket = self.sockets.get_mut(id)?;
        Some((socket.extra.get_or_insert_default(), socket.transport.protocol == Protocol::Tcp))
    }

    /// Shows how many buffers the socket has lent among its counters.
    pub fn publish_loans(&self, id: SocketId) {
        if let Some(Socket { extra: Some(extra), counters, .. }) = self.sockets.get(id) {
            counters.zero_copy_buffers.set(extra.loans.count() as u64);
        }
    }

    /// Describes the message of `len` bytes that a peek has just given.
    pub fn describe_next(&self, id: SocketId, len: usize) -> Option<Details> {
        let socket = self.sockets.get(id)?;
        let local = socket.local.or_else(|| local_of(socket.fd()))?;
        let queued = match &socket.path {
            Path::Datagram(datagram) => datagram.describe_next(len),
            _ => None,
        };
        let (ip, details) = queued.unwrap_or((local.ip().into(), Details::default()));
        let scope = if let SocketAddr::V6(local) = local { local.scope_id() } else { 0 };
        let name = Name { ip, scope, port: local.port(), family: socket.transport.family() };
        Some(Details { destination: name.to_c().0, ..details })
    }

    /// If the socket has a callback and is in `set` with `data`: its descriptor and its events there.
    pub fn screened_as(&self, id: SocketId, set: &EpollSet, data: u64) -> Option<(RawFd, u32)> {
        let socket = self.sockets.get(id)?;
        socket.extra.as_ref()?.attachment.as_ref().filter(|it| it.filters_receives())?;
        let mut entries = socket.interests.iter().filter(|interest| ptr::eq(interest.set, set));
        entries
            .find(|interest| interest.data == data)
            .map(|interest| (interest.fd, interest.events))
    }

    /// As [`screened_as`](Self::screened_as), for whichever socket that is.
    pub fn find_screened(&self, set: &EpollSet, data: u64) -> Option<(RawFd, u32)> {
        self.sockets.ids().find_map(|id| self.screened_as(id, set, data))
    }

    /// Overrides `SHUNT_ADOPT` for a new socket. Rules still keep it on the kernel.
    pub fn prefer(&mut self, id: SocketId, accelerated: bool) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        if !accelerated {
            self.disable_with_children(id, Reason::Rule);
        } else if socket.adopt == Adopt::Never {
            socket.adopt = Adopt::Auto;
            socket.reconsider(self.host);
        }
    }

    /// Whether the socket, or a connection that it accepts, may yet be adopted.
    pub fn may_accelerate(&self, id: SocketId) -> bool {
        self.sockets.get(id).is_some_and(|socket| match socket.candidacy.reason {
            Reason::Listening => socket.candidacy.inherited_reason.is_none(),
            _ => !socket.is_disabled(),
        })
    }

    /// Has `waker` woken, from now on, whenever the socket gains data.
    pub fn subscribe(&mut self, id: SocketId, waker: &'static Waker) {
        self.seen_waiting(id);
        if self.sockets.get(id).is_some_and(|socket| !socket.wakes(waker)) {
            self.enlist(id, waker, READABLE, None);
        }
    }

    /// Arms the rings for `waker`'s sockets, and lists what to sleep on. Returns false if one of
    /// them has something to read already.
    pub fn arm_for(&mut self, waker: &'static Waker, sleep: &mut SleepList) -> bool {
        if !self.sockets.iter().any(|socket| socket.wakes(waker)) {
            return true;
        }
        self.poll();
        self.watch_rings(sleep);
        self.sockets.ids().all(|id| {
            let socket = self.sockets.get_mut(id).filter(|socket| socket.wakes(waker));
            socket.and_then(Socket::readiness).unwrap_or(0) & (READABLE | FAILED) == 0
        })
    }

    /// A line about each socket, or only about the one that `fd` names.
    pub fn describe(&self, fd: Option<RawFd>) -> impl Iterator<Item = String> {
        let named = move |socket: &&Socket| fd.is_none_or(|fd| socket.descriptors.contains(&fd));
        self.sockets.iter().filter(named).map(move |socket| socket.describe(fd))
    }
}
