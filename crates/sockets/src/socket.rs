//! What is known about one socket, wherever its traffic goes.

mod stale;

use std::net::SocketAddr;
use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::time::Duration;

use shunt_device::{Pacing, Protocol};
use shunt_settings::Adopt;
use shunt_stats::{Reason, Slot};
use shunt_sys::{HiddenFd, option, raw};
use smallvec::SmallVec;

pub(crate) use self::stale::FileId;
use crate::adoption::Candidacy;
use crate::datagram::{Datagram, Multicast, Parked};
use crate::interest::Interest;
use crate::share::Share;
use crate::stream::{Carryover, Connection};
use crate::{Extra, Host, Waker};

/// The descriptor table has 24 bits for a socket's number.
const SOCKET_LIMIT: usize = 1 << 24;

/// A socket's number within its stack. It is reused after the socket closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SocketId(pub u32);

/// The kind of a socket that Shunt can accelerate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transport {
    pub(crate) protocol: Protocol,
    pub(crate) ipv6: bool,
}

impl Transport {
    /// From the arguments of `socket`; `None` for anything but plain TCP and UDP.
    pub fn of(domain: i32, kind: i32, protocol: i32) -> Option<Self> {
        let protocol = match (kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC), protocol) {
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Protocol::Tcp,
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => Protocol::Udp,
            _ => return None,
        };
        matches!(domain, libc::AF_INET | libc::AF_INET6)
            .then_some(Self { protocol, ipv6: domain == libc::AF_INET6 })
    }

    /// From the kernel.
    pub fn ask(fd: BorrowedFd<'_>) -> Option<Self> {
        let get = |name| option::get(fd, libc::SOL_SOCKET, name).ok();
        let domain = get(libc::SO_DOMAIN).filter(|&domain| domain != libc::AF_UNIX)?;
        Self::of(domain, get(libc::SO_TYPE)?, get(libc::SO_PROTOCOL)?)
    }

    pub(crate) fn family(self) -> u16 {
        if self.ipv6 { libc::AF_INET6 as u16 } else { libc::AF_INET as u16 }
    }
}

/// How a socket came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// From `socket`.
    Created,
    /// From `accept`, perhaps on a listener whose options rule adoption out.
    Accepted(Option<Reason>),
}

/// Who carries a socket's traffic.
pub(crate) enum Path {
    Kernel,
    Stream(Box<Connection>),
    Datagram(Box<Datagram>),
}

/// A socket's published counters. In a forked child it has none until it is used there.
pub(crate) struct Counters {
    /// The slot's record, or else the spare one.
    record: NonNull<shunt_stats::Socket>,
    slot: Option<Slot<shunt_stats::Socket>>,
    spare: &'static shunt_stats::Socket,
}

// SAFETY: the pointer stands for a reference to atomic cells.
unsafe impl Send for Counters {}

impl Counters {
    fn new(spare: &'static shunt_stats::Socket) -> Self {
        Self { record: spare.into(), slot: None, spare }
    }

    fn replace(
        &mut self,
        slot: Option<Slot<shunt_stats::Socket>>,
    ) -> Option<Slot<shunt_stats::Socket>> {
        self.record = slot.as_deref().unwrap_or(self.spare).into();
        std::mem::replace(&mut self.slot, slot)
    }
}

impl Deref for Counters {
    type Target = shunt_stats::Socket;

    #[inline(always)]
    fn deref(&self) -> &shunt_stats::Socket {
        // SAFETY: a slot's record lies in a mapping, which the slot keeps alive.
        unsafe { self.record.as_ref() }
    }
}

pub(crate) struct Socket {
    pub(crate) path: Path,
    pub(crate) counters: Counters,
    pub(crate) nonblocking: bool,
    /// Another process may have it; see [`Stack::claim`](crate::Stack::claim).
    pub(crate) unclaimed: bool,
    pub(crate) export_requested: bool,
    pub(crate) interests: SmallVec<[Interest; 1]>,
    /// The threads asleep on it, and the events that they want.
    pub(crate) sleepers: SmallVec<[(&'static Waker, u32); 1]>,
    pub(crate) descriptors: SmallVec<[RawFd; 2]>,
    /// What each of those must still name.
    pub(crate) file: FileId,
    /// One was closed without libc, and the rest of that `close` has yet to be done.
    pub(crate) has_lost_descriptor: bool,
    /// Calls blocked on it, which keep it open after its last descriptor closes.
    pub(crate) pins: u32,
    pub(crate) pinned_fd: Option<HiddenFd>,
    /// Tells it from earlier sockets with the same number.
    pub(crate) generation: u32,
    pub(crate) transport: Transport,
    pub(crate) origin: Origin,
    pub(crate) candidacy: Candidacy,
    pub(crate) share: Option<Share>,
    /// Another holder's unread datagrams, until this process uses the socket.
    pub(crate) parked: Option<Box<Parked>>,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) remote: Option<SocketAddr>,
    /// `SO_RCVTIMEO` and `SO_SNDTIMEO`, while it is adopted.
    pub(crate) timeouts: [Option<Duration>; 2],
    /// Options that the kernel does not give back as the program set them.
    pub(crate) window_clamp: Option<u32>,
    pub(crate) chose_hop_limit: bool,
    pub(crate) pacing: Option<Pacing>,
    /// Its count of accelerated sends when all were last known to have left.
    pub(crate) finished_sends: u64,
    pub(crate) multicast: Multicast,
    /// What holds where no rule does.
    pub(crate) adopt: Adopt,
    pub(crate) extra: Option<Box<Extra>>,
    /// What `getsockopt` must correct, once the connection has been handed back.
    pub(crate) carryover: Option<Box<Carryover>>,
}

impl Socket {
    pub(crate) fn new(
        fd: RawFd,
        transport: Transport,
        origin: Origin,
        host: &'static Host,
    ) -> Self {
        Self {
            path: Path::Kernel,
            counters: Counters::new(host.spare_counters),
            nonblocking: false,
            unclaimed: false,
            export_requested: false,
            interests: SmallVec::new(),
            sleepers: SmallVec::new(),
            descriptors: [fd].into_iter().collect(),
            file: FileId::of(fd),
            has_lost_descriptor: false,
            pins: 0,
            pinned_fd: None,
            generation: 0,
            transport,
            origin,
            candidacy: Candidacy::new(transport.protocol, host),
            share: None,
            parked: None,
            local: None,
            remote: None,
            timeouts: [None; 2],
            window_clamp: None,
            chose_hop_limit: false,
            pacing: None,
            finished_sends: 0,
            multicast: Multicast::default(),
            adopt: host.settings().adopt,
            extra: None,
            carryover: None,
        }
    }

    /// A descriptor for the kernel's socket, good while the stack stays locked.
    #[inline]
    pub(crate) fn fd(&self) -> BorrowedFd<'static> {
        let fd = raw::program_fd(
            self.descriptors
                .first()
                .copied()
                .or(self.pinned_fd.as_ref().map(AsRawFd::as_raw_fd))
                .unwrap_or(-1),
        );
        // SAFETY: the number is not -1, and it is only ever passed to the kernel.
        unsafe { BorrowedFd::borrow_raw(fd.as_raw_fd()) }
    }

    #[inline]
    pub(crate) fn is_adopted(&self) -> bool {
        !matches!(self.path, Path::Kernel)
    }

    /// Whether the process has anything under way on it.
    pub(crate) fn is_in_use(&self) -> bool {
        self.is_adopted()
            || self.candidacy.in_kernel != 0
            || self.pins != 0
            || !self.interests.is_empty()
    }

    /// What `poll` would report, if it is adopted.
    #[inline]
    pub(crate) fn readiness(&mut self) -> Option<u32> {
        match &mut self.path {
            Path::Kernel => None,
            Path::Stream(connection) => Some(connection.readiness()),
            Path::Datagram(datagram) => Some(datagram.readiness()),
        }
    }

    /// Fails if it has a user or a waiter that Shunt cannot serve.
    pub(crate) fn check_privacy(&self) -> Result<(), Reason> {
        if self.share.as_ref().is_some_and(Share::is_lent) {
            Err(Reason::Inherited)
        } else if self.share.as_ref().is_some_and(|share| !share.is_sole_user()) {
            Err(Reason::Shared)
        } else if self
            .interests
            .iter()
            .any(|interest| interest.is_unusual() || !interest.set.is_private())
        {
            Err(Reason::Epoll)
        } else {
            Ok(())
        }
    }

    /// Makes it visible to `shunt stats`.
    pub(crate) fn publish(&mut self, host: &Host) {
        if self.counters.slot.is_none() {
            self.counters.replace(host.publisher().map(shunt_stats::Publisher::socket));
            self.counters.protocol.set(self.transport.protocol as u64);
            self.counters.inode.set(self.file.inode);
            self.counters.reason.set(self.candidacy.reason);
            self.publish_names();
        }
    }

    pub(crate) fn publish_names(&self) {
        self.counters.fd.set(self.fd().as_raw_fd() as u64);
        self.counters.local.set(self.local);
        self.counters.remote.set(self.remote);
        self.multicast.publish(self.fd(), self.local);
    }

    pub(crate) fn unpublish(&mut self) {
        self.counters.replace(None);
    }

    /// Becomes a plain kernel socket, in a forked child. What it had is the parent's to clean up.
    pub(crate) fn reset_after_fork(&mut self) {
        self.inherit_parked();
        std::mem::forget((
            std::mem::replace(&mut self.path, Path::Kernel),
            self.counters.replace(None),
            self.pinned_fd.take(),
        ));
        self.multicast.reset_after_fork();
        self.extra.iter_mut().for_each(|extra| extra.reset_after_fork());
        self.sleepers.clear();
        self.share.iter_mut().for_each(Share::reset_after_fork);
        self.candidacy.reset_after_fork();
        (self.unclaimed, self.export_requested, self.pins) = (true, false, 0);
    }
}

/// A stack's sockets, by number.
#[derive(Default)]
pub(crate) struct Sockets {
    slots: Vec<Option<Box<Socket>>>,
    free: Vec<u32>,
    generation: u32,
}

impl Sockets {
    #[inline(always)]
    pub(crate) fn get(&self, id: SocketId) -> Option<&Socket> {
        self.slots.get(id.0 as usize)?.as_deref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: SocketId) -> Option<&mut Socket> {
        self.slots.get_mut(id.0 as usize)?.as_deref_mut()
    }

    /// Every number that may be in use.
    pub(crate) fn ids(&self) -> impl ExactSizeIterator<Item = SocketId> + use<> {
        (0..self.slots.len() as u32).map(SocketId)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Socket> {
        self.slots.iter().filter_map(Option::as_deref)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.free.is_empty() && self.slots.len() == SOCKET_LIMIT
    }

    /// The table must not be full.
    pub(crate) fn insert(&mut self, mut socket: Box<Socket>) -> SocketId {
        self.generation = self.generation.wrapping_add(1);
        socket.generation = self.generation;
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        self.slots[index as usize] = Some(socket);
        SocketId(index)
    }

    pub(crate) fn remove(&mut self, id: SocketId) -> Option<Box<Socket>> {
        self.slots.get_mut(id.0 as usize)?.take().inspect(|_| self.free.push(id.0))
    }
}
