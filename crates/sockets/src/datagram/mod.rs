//! An adopted UDP socket. Its kernel socket stays live, and carries whatever the rings do not.
//!
//! Shunt only repeats what the kernel has done once: it sends to a destination that the kernel has
//! accepted, and steers a flow that the kernel has delivered to this socket.

mod ancillary;
mod destinations;
mod draining;
mod express;
mod filter;
mod groups;
mod hand_back;
mod learning;
mod lending;
mod multicast;
mod options;
mod order;
mod overlap;
mod parked;
mod peek;
mod queue;
mod receive;
mod requeue;
mod resolution;
mod send;
mod steering;
mod switch;
mod table;

use std::os::fd::BorrowedFd;

use rustix::event::epoll;
use shunt_ring::Ip;
use shunt_stats::Reason;

use self::destinations::Destinations;
pub(crate) use self::destinations::Trial;
use self::draining::Draining;
pub(crate) use self::filter::detach_filter;
use self::groups::Groups;
pub(crate) use self::multicast::Multicast;
use self::options::Options;
pub(crate) use self::options::shares_port;
pub(crate) use self::parked::Parked;
use self::queue::Queue;
pub(crate) use self::requeue::Keep;
use self::steering::Steering;
use crate::interest::{FAILED, READABLE, WRITABLE};
use crate::rings::Urgency;
use crate::sleep::kernel_events;
use crate::socket::{Path, Socket};
use crate::{HashMap, SocketId, Stack};

/// After this many messages through the kernel with nothing on a ring, adoption is only a cost.
const FUTILE_MESSAGES: u32 = 256;
const SHUT_DOWN: u32 = libc::POLLRDHUP as u32;

pub(crate) struct Datagram {
    /// What the kernel socket has: data, or an error.
    kernel_events: u32,
    /// The kernel holds the start of a datagram that was sent with `MSG_MORE`.
    corked: bool,
    options: Options,
    queue: Queue,
    destinations: Destinations,
    steering: Steering,
    /// Set once a group has been steered to it.
    groups: Option<Box<Groups>>,
    /// What a ring has just brought, and the kernel may have too.
    staged: Queue,
    /// Set once it has been handed back.
    draining: Option<Draining>,
    /// The watcher holds the socket, in order to take its filter off after a crash.
    is_guarded: bool,
    /// Nobody will read from it again.
    is_closing: bool,
    /// The address that would answer each multicast source, as far as that has been asked for.
    reply_addresses: HashMap<Ip, Ip>,
    /// The ring that last brought it a datagram.
    pub(crate) recent_port: usize,
    futile_messages: u32,
}

impl Datagram {
    fn new(fd: BorrowedFd<'_>, options: Options) -> Box<Self> {
        Box::new(Self {
            kernel_events: kernel_events(fd, READABLE),
            corked: false,
            options,
            queue: Queue::default(),
            destinations: Destinations::default(),
            steering: Steering::default(),
            groups: None,
            staged: Queue::default(),
            draining: None,
            is_guarded: false,
            is_closing: false,
            reply_addresses: HashMap::default(),
            recent_port: 0,
            futile_messages: 0,
        })
    }

    /// `SO_RCVBUF`, as the kernel reports it.
    pub(crate) fn receive_buffer(&self) -> usize {
        self.options.receive_buffer
    }

    #[inline]
    pub(crate) fn readiness(&self) -> u32 {
        let readable = if self.queue.is_empty() { 0 } else { READABLE };
        readable | self.kernel_events | WRITABLE | libc::EPOLLWRBAND as u32
    }

    pub(crate) fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether the next datagram from a ring may go straight to a reader, as bytes alone.
    #[inline(always)]
    fn awaits_a_ring(&self) -> bool {
        self.queue.is_empty() && self.kernel_events == 0 && self.options.wanted.is_empty()
    }

    /// Asks the kernel what its socket has left, after a call that took something from it.
    fn recheck_kernel(&mut self, fd: BorrowedFd<'_>) {
        self.kernel_events = kernel_events(fd, READABLE | SHUT_DOWN);
        if self.kernel_events & READABLE == 0 {
            self.steering.note_kernel_is_empty();
        }
    }

    fn uses_a_ring(&self) -> bool {
        self.steering.uses_a_ring() || self.destinations.any_is_fast()
    }
}

#[inline(always)]
fn is_group(address: Ip) -> bool {
    address.canonical().is_multicast()
}

impl Socket {
    fn datagram(&mut self) -> Option<&mut Datagram> {
        if let Path::Datagram(datagram) = &mut self.path { Some(datagram) } else { None }
    }

    /// Shows why one of its flows stays on the kernel, unless another is accelerated.
    fn note_refusal(&mut self, reason: Reason) {
        if self.datagram().is_some_and(|datagram| !datagram.uses_a_ring()) {
            self.set_reason(reason);
        }
    }
}

impl Stack {
    fn datagram(&mut self, id: SocketId) -> Option<&mut Datagram> {
        self.sockets.get_mut(id)?.datagram()
    }

    pub(crate) fn adopt_datagram(&mut self, id: SocketId) -> Result<(), Reason> {
        let socket = self.sockets.get(id).ok_or(Reason::Closing)?;
        let (fd, urgency) = (socket.fd(), socket.candidacy.urgency());
        let options = Options::read(socket)?;
        if options.stamps_sends {
            return Err(Reason::SocketOption);
        }
        if urgency == Urgency::Now {
            for link in self.host.usable_links()? {
                // An interface that refuses says why when a flow needs it.
                let _ = self.shared_port(link.index, urgency);
            }
        }
        if !(self.host.wake_service)() {
            return Err(Reason::NoResources);
        }
        self.seize(id, 0)?;
        if !self.watch_kernel_side(id, fd) {
            self.relinquish(id);
            return Err(Reason::NoResources);
        }
        peek::start_kernel_stamps(fd);
        let datagram = Datagram::new(fd, options);
        self.sockets.get_mut(id).ok_or(Reason::Closing)?.path = Path::Datagram(datagram);
        self.doubt_backlog(id);
        Ok(())
    }

    /// Returns false if it cannot be told of what the kernel socket gets.
    fn watch_kernel_side(&self, id: SocketId, fd: BorrowedFd<'_>) -> bool {
        let data = epoll::EventData::new_u64(id.0.into());
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        self.network.as_ref().is_some_and(|it| epoll::add(&it.kernel_side, fd, data, flags).is_ok())
    }

    fn unwatch_kernel_side(&self, fd: BorrowedFd<'_>) {
        if let Some(network) = &self.network {
            let _ = epoll::delete(&network.kernel_side, fd);
        }
    }

    /// `closing` is about to close. An epoll entry made with it would outlive it, and could then
    /// never be removed, so the socket is watched through the descriptor that it has now.
    pub(crate) fn rewatch_datagram(&mut self, id: SocketId, closing: BorrowedFd<'_>) {
        let Some(socket @ Socket { path: Path::Datagram(_), .. }) = self.sockets.get(id) else {
            return;
        };
        self.unwatch_kernel_side(closing);
        if !self.watch_kernel_side(id, socket.fd()) {
            self.hand_back(id, Reason::NoResources);
        }
    }

    /// The kernel socket has gained `events`.
    pub(crate) fn note_kernel_events(&mut self, id: SocketId, events: u32) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Some(datagram) = socket.datagram() else { return };
        let mut gained = events & FAILED | if events & READABLE != 0 { READABLE } else { 0 };
        datagram.kernel_events |= gained;
        datagram.drop_second_copies_quietly(fd);
        gained &= datagram.kernel_events;
        socket.notify(id, gained, &mut self.ready);
        self.extend_filter(id);
        if gained & FAILED != 0 {
            // The error may be that of a smaller path MTU.
            self.refresh_destinations(id);
        }
    }

    /// Has the kernel judge every source and destination anew.
    pub(crate) fn relearn(&mut self, id: SocketId) {
        self.unsteer_all(id);
        self.doubt_backlog(id);
        if let Some(datagram) = self.datagram(id) {
            datagram.destinations.clear();
            datagram.reply_addresses.clear();
        }
    }

    /// Counts a message that went through the kernel, and gives up on a socket that has no other kind.
    fn note_kernel_message(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let reason = socket.candidacy.reason;
        let Some(datagram) = socket.datagram() else { return };
        datagram.futile_messages += u32::from(reason != Reason::Opening);
        if datagram.futile_messages > FUTILE_MESSAGES {
            datagram.futile_messages = 0;
            if !datagram.uses_a_ring() && datagram.queue.is_empty() && !datagram.corked {
                self.hand_back(id, reason);
            }
        }
    }

    /// The service thread's look at a socket.
    pub(crate) fn visit_datagram(&mut self, id: SocketId, now: u64) {
        let Some(socket) = self.sockets.get(id) else { return };
        if let Path::Datagram(datagram) = &socket.path {
            socket.counters.rx_queue_bytes.set(datagram.queue.bytes() as u64);
            socket.counters.rx_queue_limit_bytes.set(datagram.options.receive_buffer as u64);
            socket.counters.rx_queue_packets.set(datagram.queue.len() as u64);
            self.age_destinations(id, now);
            self.count_ring_drops(id);
            self.check_for_successor(id);
            self.clear_crowded_filter(id);
            self.note_kernel_events(id, 0);
            self.review_draining(id);
        }
    }
}
