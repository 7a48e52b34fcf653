//! An adopted UDP socket. Its kernel socket stays live, and carries whatever the rings do not.
//!
//! Shunt only repeats what the kernel has done once: it sends to a destination that the kernel has
//! accepted, and steers a flow that the kernel has delivered to this socket.

mod ancillary;
mod destinations;
mod detours;
mod draining;
mod filter;
mod fragmentation;
mod groups;
mod hand_back;
mod merge;
mod message;
mod multicast;
mod options;
mod overlap;
pub(crate) mod parked;
mod peek;
mod queue;
mod receive;
mod requeue;
mod resolution;
mod segmentation;
mod send;
mod steering;
mod table;

use std::os::fd::BorrowedFd;

use shunt_ring::Ip;
use shunt_stats::Reason;

pub(crate) use self::ancillary::Wanted;
use self::destinations::Destinations;
pub(crate) use self::destinations::{Key as DestinationKey, Trial};
use self::detours::Detours;
use self::draining::Draining;
pub(crate) use self::filter::{GroupKey, detach_filter};
pub(crate) use self::multicast::{Multicast, group_of};
use self::options::Options;
pub(crate) use self::options::{Effect, effect_of, shares_port};
pub(crate) use self::parked::Parked;
use self::queue::{Arrival, Queue};
pub(crate) use self::requeue::Keep;
pub(crate) use self::steering::Release;
use self::steering::Steering;
use super::Context;
use crate::lifecycle::Obstacle;
use crate::readiness::{FAILED, READABLE, SHUT_DOWN, WRITABLE, kernel_events};
use crate::review::{Claim, Claims, Cursor, Finding, Subject};
use crate::rings::Rings;
use crate::socket::Socket;
use crate::{HashMap, timestamping};

/// After this many messages through the kernel with nothing on a ring, adoption is only a cost.
const FUTILE_MESSAGES: u32 = 256;

#[derive(Default)]
pub(crate) struct Datagram {
    /// What the kernel socket has: data, or an error.
    kernel_events: u32,
    /// The kernel holds the start of a datagram that was sent with `MSG_MORE`.
    corked: bool,
    options: Options,
    queue: Queue,
    destinations: Destinations,
    steering: Steering,
    /// What a ring has just brought, and the kernel may have too.
    staged: Queue,
    /// The datagram that a call has just taken, if its control messages are still to be made.
    undescribed: Option<Arrival>,
    /// Set once the socket has been handed back.
    draining: Option<Box<Draining>>,
    /// Nobody will read from the socket again.
    is_closing: bool,
    /// The address that would answer each multicast source, as far as that has been asked for.
    reply_addresses: HashMap<Ip, Ip>,
    /// The slot of the ring that last brought it a datagram.
    recent_slot: usize,
    /// What last kept one of its flows on the kernel, while no other was accelerated.
    obstacle: Obstacle,
    futile_messages: u32,
    detours: Detours,
    /// Where a datagram in many pieces is joined.
    scratch: Vec<u8>,
}

impl Datagram {
    fn new(socket: &Socket, options: Options) -> Box<Self> {
        let kernel_events = kernel_events(socket.fd(), READABLE);
        let obstacle = socket.lifecycle().reason().unwrap_or(Reason::WarmingUp).into();
        let steering = Steering::new(options);
        Box::new(Self { kernel_events, options, steering, obstacle, ..Self::default() })
    }

    /// Starts serving a socket. Its flows leave the kernel later, one by one.
    pub(crate) fn adopt(socket: &mut Socket, cx: &mut Context) -> Result<Box<Self>, Obstacle> {
        let options = Options::read(socket).ok_or(Reason::NotConnected)?;
        timestamping::prepare(socket, cx)?;
        socket.drops.is_reported = options.wanted.drops();
        socket.drops.sample(socket.descriptors.fd(), false);
        cx.rings.forecast().note_adopted(options.receive_buffer);
        if socket.lifecycle().is_immediate() {
            for link in cx.kernel().usable_links()? {
                // An interface that refuses says why when a flow needs it.
                let _ = cx.opener().shared(link.index);
            }
            if cx.rings.is_opening() {
                return Err(Obstacle::Opening);
            }
        }
        cx.host.wake_service()?;
        socket.seize(0)?;
        if !cx.network.watch_socket(socket.id(), socket.fd()) {
            socket.relinquish();
            return Err(Reason::NoResources.into());
        }
        // Asking for the last datagram's time has the kernel stamp those that follow.
        peek::last_kernel_stamp(socket.fd());
        let mut datagram = Self::new(socket, options);
        datagram.steering.doubt_backlog(socket.fd());
        Ok(datagram)
    }

    /// The flows that the socket has taken from the kernel.
    pub(crate) fn steering(&mut self) -> &mut Steering {
        &mut self.steering
    }

    #[inline]
    pub(crate) fn readiness(&self) -> u32 {
        let readable = if self.queue.is_empty() { 0 } else { READABLE };
        readable | self.kernel_events | WRITABLE | libc::EPOLLWRBAND as u32
    }

    /// Asks the kernel what its socket has left, after a call that took something from it.
    pub(crate) fn recheck_kernel(&mut self, fd: BorrowedFd<'_>) {
        self.kernel_events = kernel_events(fd, READABLE | SHUT_DOWN);
        if self.kernel_events & READABLE == 0 {
            self.steering.note_kernel_is_empty();
        }
    }

    fn uses_a_ring(&self) -> bool {
        self.steering.uses_a_ring() || self.destinations.any_is_fast()
    }

    /// Shows why one of its flows stays on the kernel, unless another is accelerated.
    fn note_refusal(&mut self, socket: &Socket, obstacle: Obstacle) {
        if !self.uses_a_ring() {
            self.obstacle = obstacle;
            socket.counters.reason.set(obstacle.reason());
        }
    }

    /// Its device has run some commands, which may have made or refused its flows' rules.
    pub(crate) fn follow_rules(&mut self, socket: &Socket, cx: &mut Context) {
        if !self.steering.follow_rules(socket, cx) {
            self.note_refusal(socket, Reason::NoResources.into());
        }
    }

    /// Counts a message that went through the kernel. Returns a reason to hand back a socket that
    /// has no other kind.
    pub(crate) fn note_kernel_message(&mut self) -> Option<Reason> {
        if std::mem::take(&mut self.destinations.are_too_many) {
            return Some(Reason::ManyPeers);
        }
        self.futile_messages += u32::from(self.obstacle != Obstacle::Opening);
        (self.futile_messages > FUTILE_MESSAGES).then(|| self.futile_messages = 0)?;
        let is_futile = !self.uses_a_ring() && self.queue.is_empty() && !self.corked;
        is_futile.then_some(self.obstacle.reason())
    }

    /// The kernel socket has gained `events`.
    pub(crate) fn note_kernel_events(
        &mut self,
        socket: &mut Socket,
        events: u32,
        cx: &mut Context,
    ) -> Option<Release> {
        let gained = events & FAILED | if events & READABLE != 0 { READABLE } else { 0 };
        self.kernel_events |= gained;
        if self.has_error() && socket.timestamping.is_some() {
            timestamping::take_from_kernel(socket, cx);
            self.recheck_kernel(socket.fd());
        }
        self.drop_second_copies_quietly(socket.fd());
        socket.notify(gained & self.kernel_events, &mut cx.ready);
        if gained & self.kernel_events & FAILED != 0 {
            // `ss -K` reports an error, and disconnects the socket.
            if let Some(options) = Options::read(socket)
                && (options.peer, options.local) != (self.options.peer, self.options.local)
            {
                socket.remote = options.peer;
                cx.timers.add_hand_back(socket.id(), Reason::Destroyed);
            }
            // The error may be that of a smaller path MTU.
            self.refresh_destinations(socket, cx);
        }
        self.extend_filter(socket, cx)
    }

    /// Has the socket's filter drop the kernel's copies of whatever groups are ready for that.
    pub(crate) fn extend_filter(&mut self, socket: &Socket, cx: &mut Context) -> Option<Release> {
        self.steering.extend_filter(socket, self.kernel_events == 0, cx)
    }

    /// Has the kernel judge every source and destination anew.
    pub(crate) fn relearn(&mut self, socket: &Socket, cx: &mut Context) -> Option<Release> {
        let release = self.steering.release_all(socket, cx);
        self.steering.doubt_backlog(socket.fd());
        self.destinations.clear();
        self.reply_addresses.clear();
        release
    }

    /// Has its destinations, or only the groups among them, looked up again at their next use.
    pub(crate) fn doubt_destinations(&mut self, only_groups: bool) {
        self.destinations
            .doubt(|fast| !only_groups || fast.grounds.1.query.destination.is_multicast());
    }

    /// Stops using the rings that cannot serve it.
    pub(crate) fn leave_faulty_rings(
        &mut self,
        socket: &Socket,
        cx: &mut Context,
    ) -> Option<Release> {
        self.destinations.doubt(|fast| !cx.rings.is_serviceable(fast.slot));
        self.steering.release_stale(socket, cx)
    }

    /// Offers its flows from `cursor` on, until `claims` is full. Returns whether none is left.
    pub(crate) fn offer_claims(
        &mut self,
        socket: &Socket,
        cursor: &mut Cursor,
        claims: &mut Claims<'_>,
        rings: &mut Rings,
    ) -> bool {
        if claims.scope().has_policy_changed && cursor.destinations == usize::MAX {
            socket.is_rule_outdated.set(true);
        }
        self.destinations.offer_claims(&mut cursor.destinations, claims, rings);
        cursor.destinations == 0
            && self.steering.offer_claims(socket, &mut cursor.flows, claims, rings)
    }

    /// Gives the kernel the flows that a review has found fault with.
    pub(crate) fn revoke(
        &mut self,
        findings: &[(Claim, Finding)],
        socket: &Socket,
        cx: &mut Context,
    ) -> Option<Release> {
        let is_found = |subject| findings.iter().any(|(claim, _)| claim.subject == subject);
        for (claim, _) in findings {
            if let Subject::Destination(key) = &claim.subject {
                self.destinations.revoke(key);
            }
        }
        self.steering.revoke(is_found, socket, cx)
    }

    /// Shows why those flows were given back.
    pub(crate) fn publish_findings(
        &mut self,
        findings: &[(Claim, Finding)],
        socket: &Socket,
        cx: &Context,
    ) {
        let reasons = findings.iter().filter_map(|(claim, finding)| match finding {
            Finding::Forbidden(objection, _) => {
                let reason = cx.network.publish(socket, objection);
                // The rule may spare every source that the socket really has.
                socket.is_rule_outdated.set(claim.stands_for_many());
                Some(reason)
            }
            Finding::Unreachable => Some(Reason::PathChanged),
            &Finding::Lapsed(reason) => Some(reason),
            Finding::Moved(_) | Finding::Advised(_) | Finding::Cleared => None,
        });
        if let Some(reason) = reasons.reduce(|_, latest| latest).filter(|_| !self.is_draining()) {
            self.note_refusal(socket, reason.into());
        }
    }

    /// Publishes the queue's gauges and looks after its flows, for the service thread.
    pub(crate) fn visit(&mut self, socket: &mut Socket, cx: &mut Context) -> Option<Release> {
        self.sample_drops(socket);
        socket.counters.rx_queue_bytes.set(self.queue.bytes() as u64);
        socket.counters.rx_queue_limit_bytes.set(self.options.receive_buffer as u64);
        socket.counters.rx_queue_packets.set(self.queue.len() as u64);
        self.steering.steer_exclusive(socket, cx);
        self.steering.visit(socket, cx)
    }
}

#[inline(always)]
fn is_group(address: Ip) -> bool {
    address.is_multicast()
}
