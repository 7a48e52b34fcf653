//! A stack, and the coming and going of its sockets.

use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicU64;

use shunt_device::Protocol;
use shunt_stats::Reason;
use shunt_sys::{Clock, HiddenFd, Tripwire};

use crate::interest::ReadyLists;
use crate::network::Network;
use crate::rings::RingSlot;
use crate::sleep::Sleepers;
use crate::socket::{Socket, Sockets};
use crate::timer_queue::TimerQueue;
use crate::{Host, Origin, SocketId, Transport};

/// Sockets, their rings and their timers: all that one lock protects.
pub struct Stack {
    pub(crate) sockets: Sockets,
    /// A closed ring leaves a gap, so that the others keep their numbers.
    pub(crate) ports: Vec<Option<Box<RingSlot>>>,
    pub(crate) timers: TimerQueue,
    pub(crate) ready: ReadyLists,
    /// The UDP sockets that have set datagrams aside, of which the kernel may have copies.
    pub(crate) staged: Vec<SocketId>,
    pub(crate) clock: Clock,
    /// When the program last polled, and a copy that the service thread reads without the lock.
    pub(crate) polled_at: u64,
    pub(crate) published_poll_time: &'static AtomicU64,
    /// The service thread has polled, and no reader has caught up since.
    pub(crate) service_polled: bool,
    /// A sender looks for acknowledgements and resets first if nobody has for this many microseconds.
    pub(crate) send_poll_interval: u64,
    /// Trips when the network's kernel side has news.
    pub(crate) tripwire: Tripwire,
    pub(crate) network: Option<Box<Network>>,
    pub(crate) sleepers: Sleepers,
    /// The next socket that upkeep looks at.
    pub(crate) next_visit: u32,
    /// Where a datagram in many pieces is joined.
    pub(crate) scratch: Vec<u8>,
    pub(crate) host: &'static Host,
    pub(crate) index: u8,
}

impl Stack {
    /// The process's `index`th stack, empty.
    pub fn new(index: u8, host: &'static Host) -> Self {
        Self {
            sockets: Sockets::default(),
            ports: Vec::new(),
            timers: TimerQueue::default(),
            ready: ReadyLists::default(),
            staged: Vec::new(),
            clock: Clock::default(),
            polled_at: 0,
            published_poll_time: host.poll_time(index),
            service_polled: false,
            send_poll_interval: host.settings().send_poll_interval.as_micros() as u64,
            tripwire: Tripwire::new(),
            network: None,
            sleepers: Sleepers::default(),
            next_visit: 0,
            scratch: Vec::new(),
            host,
            index,
        }
    }

    /// Its place among the process's stacks.
    #[inline]
    pub fn index(&self) -> u8 {
        self.index
    }

    /// Starts tracking a new kernel socket.
    pub fn open(&mut self, fd: RawFd, transport: Transport, origin: Origin) -> Option<SocketId> {
        if self.sockets.is_full() {
            return None;
        }
        let mut socket = Box::new(Socket::new(fd, transport, origin, self.host));
        match origin {
            Origin::Created => socket.apply_defaults(self.host.settings()),
            Origin::Accepted(inherited) => {
                socket.remote = crate::address::peer_of(socket.fd());
                socket.reconsider(self.host);
                inherited.inspect(|&reason| socket.disable(reason));
            }
        }
        if fd <= libc::STDERR_FILENO {
            socket.disable(Reason::Stdio);
        }
        socket.publish(self.host);
        Some(self.sockets.insert(socket))
    }

    /// What a connection accepted from this listener starts as.
    pub fn inheritance(&self, id: SocketId) -> (Transport, Origin) {
        let listener = self.sockets.get(id);
        let transport = listener
            .map_or(Transport { protocol: Protocol::Tcp, ipv6: false }, |listener| {
                listener.transport
            });
        (
            transport,
            Origin::Accepted(listener.and_then(|listener| listener.candidacy.inherited_reason)),
        )
    }

    /// `listen` has succeeded.
    pub fn listening(&mut self, id: SocketId) {
        self.renamed(id);
        self.disable(id, Reason::Listening);
    }

    /// The descriptors that name a socket.
    pub fn descriptors(&self, id: SocketId) -> impl Iterator<Item = RawFd> {
        self.sockets.get(id).into_iter().flat_map(|socket| socket.descriptors.iter().copied())
    }

    /// `fd` now names the socket too.
    pub fn add_descriptor(&mut self, id: SocketId, fd: RawFd) {
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.descriptors.push(fd);
        }
    }

    /// `fd` is about to close. If it is the last, the kernel gets the socket in order to close it.
    pub fn remove_descriptor(&mut self, id: SocketId, fd: RawFd) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let is_last = socket.descriptors.iter().all(|&other| other == fd);
        if is_last && socket.share.is_none() {
            socket.interests.clear();
        }
        if is_last && socket.pins != 0 {
            socket.pinned_fd = HiddenFd::duplicate(socket.fd()).ok();
        }
        if is_last && socket.pinned_fd.is_none() {
            self.close(id);
        } else if socket.interests.iter().any(|interest| interest.fd == fd) {
            // The kernel keeps such an entry, but only this number could remove or restore it.
            self.disable(id, Reason::Epoll);
            self.return_interests(id);
        }
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let used = socket.fd();
        socket.descriptors.retain(|other| *other != fd);
        socket.publish_names();
        if used.as_raw_fd() == fd {
            self.rewatch_datagram(id, used);
        }
    }

    /// Keeps the socket's number and connection for a blocked call.
    #[inline]
    pub fn pin(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.pins += 1;
        }
        self.before_first_wait(id);
    }

    /// Undoes [`pin`](Self::pin).
    #[inline]
    pub fn unpin(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        socket.pins -= 1;
        if socket.pins == 0 && socket.descriptors.is_empty() {
            self.close(id);
        }
    }

    #[cold]
    pub(crate) fn close(&mut self, id: SocketId) {
        self.discard_unshared_datagrams(id);
        let disabled = self.sockets.get(id).is_none_or(Socket::is_disabled);
        self.hand_back(id, Reason::Closing);
        self.abandon_parked(id, disabled);
        self.close_paced_ring(id);
        let Some(socket) = self.sockets.get_mut(id) else { return };
        socket.leave_share(disabled);
        if socket.pins == 0 {
            self.sockets.remove(id);
        }
    }

    /// Moves an idle kernel socket to `target`, and returns its number there.
    pub fn migrate(&mut self, id: SocketId, target: &mut Self) -> Option<SocketId> {
        let socket = self.sockets.get(id)?;
        if socket.is_adopted()
            || socket.candidacy.in_kernel != 0
            || socket.pins != 0
            || target.sockets.is_full()
        {
            return None;
        }
        self.close_paced_ring(id);
        Some(target.sockets.insert(self.sockets.remove(id)?))
    }

    /// The process is about to end or exec: the kernel gets everything.
    pub fn release_all(&mut self) {
        let exiting = self.host.stopped() == Some(Reason::Exiting);
        self.hand_back_all(Reason::Exiting);
        self.await_paced_sends();
        for id in self.sockets.ids() {
            self.abandon_parked(id, self.sockets.get(id).is_some_and(Socket::is_disabled));
            let Some(socket) = self.sockets.get_mut(id) else { continue };
            socket.leave_share(socket.is_disabled());
            if exiting {
                socket.unpublish();
            }
            socket.unclaimed |= exiting || socket.share.is_some();
        }
    }

    /// Keeps only the sockets, in a forked child. The rest is the parent's, and is not even mapped.
    pub fn reset_after_fork(&mut self) {
        let mut parent = mem::replace(self, Self::new(self.index, self.host));
        self.sockets = mem::take(&mut parent.sockets);
        mem::forget(parent);
        for id in self.sockets.ids() {
            let Some(socket) = self.sockets.get_mut(id) else { continue };
            socket.reset_after_fork();
            if socket.descriptors.is_empty() {
                self.sockets.remove(id);
            }
        }
    }
}

impl Socket {
    /// A disabled socket may have holders out of sight, for whom this process's count stands.
    fn leave_share(&mut self, disabled: bool) {
        if !disabled {
            self.share.iter_mut().for_each(crate::share::Share::leave);
        }
    }
}
