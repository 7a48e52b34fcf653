//! When a socket is adopted, and when it is handed back.

mod migration;
mod starvation;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::sockopt::{Timeout, socket_timeout};
use shunt_device::Protocol;
use shunt_settings::{Adopt, DeviceChoice, Role};
use shunt_stats::Reason;

use self::migration::Pull;
pub(crate) use self::starvation::Starvation;
use crate::address::{local_of, peer_of};
use crate::interest::{FAILED, Interest};
use crate::replay::namespace_of;
use crate::rings::Urgency;
use crate::socket::{Path, Socket};
use crate::{Host, MILLISECOND, NEVER, Origin, SECOND, SocketId, Stack};

/// A non-blocking socket that fails this often in a row is being spun on.
const SPUN_ON: u8 = 8;
/// Sends in a row that find the kernel still sending, before the sender is held.
const BUSY_SENDS: u8 = 4;
const LONGEST_BACK_OFF: u64 = 10 * SECOND;
/// Messages that the kernel carries after a change of path, to let its firewall and path MTU act.
const PROBATION: u32 = 32;
/// Calls of this many bytes gain more from the kernel's merged frames than from `xdp`.
const BULK_CALL: u16 = 8192;

/// Why adoption is being considered now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The socket has just been bound, connected or accepted.
    Named,
    /// The program is about to receive.
    Receiving,
    /// The program is about to send.
    Sending,
    /// It is about to send, and has been held for the kernel to catch up.
    AfterHold,
    /// It is about to arm a one-shot epoll entry, whose state is then known.
    Rearming,
}

/// The result of trying to adopt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adoption {
    /// The socket is adopted.
    Adopted,
    /// It would be, if the kernel's send queue emptied: wait a moment and try again.
    HoldWrites,
    /// It stays on the kernel for now.
    Refused,
}

/// A socket's progress towards adoption.
#[derive(Debug)]
pub(crate) struct Candidacy {
    /// Why it is on the kernel.
    pub(crate) reason: Reason,
    barred: bool,
    /// A bar that the connections of a listener inherit.
    pub(crate) hereditary: Option<Reason>,
    /// Adopt at once, opening a ring within the call if need be.
    immediate: bool,
    /// Messages that the kernel has yet to carry.
    countdown: u32,
    not_before: u64,
    /// Doubles the next delay.
    setbacks: u8,
    adopted_at: u64,
    /// Calls under way in the kernel.
    pub(crate) in_kernel: u32,
    pub(crate) seen_waiting: bool,
    would_block: u8,
    /// A moving average of the bytes in the kernel's calls.
    usual_len: u16,
    busy_sends: u8,
    /// Its route led to an open ring when last looked up.
    pub(crate) routed: bool,
    pull: Pull,
}

impl Candidacy {
    pub(crate) fn new(protocol: Protocol, host: &Host) -> Self {
        let mut candidacy = Self {
            reason: Reason::NotConnected,
            barred: false,
            hereditary: None,
            immediate: false,
            countdown: 0,
            not_before: NEVER,
            setbacks: 0,
            adopted_at: 0,
            in_kernel: 0,
            seen_waiting: false,
            would_block: 0,
            usual_len: 0,
            busy_sends: 0,
            routed: false,
            pull: Pull::default(),
        };
        if protocol == Protocol::Udp {
            candidacy.begin(host.settings().adopt, host);
        }
        candidacy
    }

    fn begin(&mut self, adopt: Adopt, host: &Host) {
        self.immediate = adopt == Adopt::Always;
        self.countdown = if self.immediate { 0 } else { host.settings().adopt_after };
        (self.reason, self.not_before) =
            if adopt == Adopt::Never { (Reason::Rule, NEVER) } else { (Reason::WarmingUp, 0) };
    }

    pub(crate) fn start_afresh(&mut self) {
        (self.in_kernel, self.routed) = (0, false);
        if !self.barred && self.not_before != NEVER {
            self.reason = Reason::Shared;
        }
    }

    /// The kernel has carried `messages`, or with 0 has found that the call would block.
    #[inline]
    pub(crate) fn count(&mut self, messages: u32) {
        self.countdown = self.countdown.saturating_sub(messages);
        self.would_block = if messages == 0 { self.would_block.saturating_add(1) } else { 0 };
        self.seen_waiting |= self.would_block >= SPUN_ON;
    }

    /// One of the kernel's calls has moved `len` bytes.
    #[inline]
    pub(crate) fn weigh(&mut self, len: usize) {
        let len = len.min(u16::MAX.into());
        let before = if self.usual_len == 0 { len } else { self.usual_len.into() };
        self.usual_len = (7 * before + len).div_ceil(8) as u16;
    }

    pub(crate) fn urgency(&self) -> Urgency {
        if self.immediate { Urgency::Now } else { Urgency::Soon }
    }

    fn back_off(&mut self, first: u64, now: u64) {
        self.not_before =
            now + first.saturating_mul(1 << self.setbacks).min(LONGEST_BACK_OFF.max(first));
        self.setbacks = (self.setbacks + 1).min(20);
    }
}

impl Socket {
    pub(crate) fn is_barred(&self) -> bool {
        self.candidacy.barred
    }

    /// Keeps a socket that is on the kernel there for good. The first reason stands.
    pub(crate) fn bar(&mut self, reason: Reason) {
        if !std::mem::replace(&mut self.candidacy.barred, true) {
            self.set_reason(reason);
        }
    }

    pub(crate) fn set_reason(&mut self, reason: Reason) {
        self.candidacy.reason = reason;
        self.counters.reason.set(reason);
    }

    /// Whether a thread could be waiting for it where Shunt would not know.
    pub(crate) fn may_have_unseen_waiter(&self) -> bool {
        self.nonblocking && !self.candidacy.seen_waiting
    }

    /// Judges it by its addresses, which have changed.
    pub(crate) fn reconsider(&mut self, host: &Host) {
        self.local = local_of(self.fd());
        self.publish_names();
        let decide = |role| host.decide(role, self.local, self.remote, self.adopt);
        let adopt = match (self.transport.protocol, self.origin, self.remote) {
            _ if self.is_barred() => return,
            (Protocol::Tcp, _, None) => return,
            (Protocol::Tcp, Origin::Created, _) => decide(Role::TcpClient),
            (Protocol::Tcp, Origin::Accepted(_), _) => decide(Role::TcpServer),
            (Protocol::Udp, _, Some(_))
                if host.with_rules(|rules| !rules.is_empty())
                    && decide(Role::UdpConnect) == Adopt::Never =>
            {
                Adopt::Never
            }
            // Each source and destination has its own verdict later.
            (Protocol::Udp, ..) => match decide(Role::UdpReceiver) {
                Adopt::Never if host.with_rules(|rules| !rules.is_empty()) => Adopt::Auto,
                adopt => adopt,
            },
        };
        self.candidacy.begin(adopt, host);
        if [self.local, self.remote].into_iter().flatten().any(|address| address.ip().is_loopback())
        {
            (self.candidacy.reason, self.candidacy.not_before) = (Reason::Loopback, NEVER);
        }
        self.set_reason(self.candidacy.reason);
    }

    /// Reads how it blocks.
    pub(crate) fn read_blocking(&mut self) {
        let fd: BorrowedFd<'_> = self.fd();
        self.nonblocking = fcntl_getfl(fd).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK));
        self.counters.nonblocking.set(self.nonblocking.into());
        self.timeouts =
            [Timeout::Recv, Timeout::Send].map(|which| socket_timeout(fd, which).ok().flatten());
    }
}

impl Stack {
    /// Whether Shunt carries the socket's traffic.
    #[inline]
    pub fn is_adopted(&self, id: SocketId) -> bool {
        self.sockets.get(id).is_some_and(Socket::is_adopted)
    }

    /// The program is about to `poll` the socket. Returns whether it is adopted.
    #[inline]
    pub fn seen_waiting(&mut self, id: SocketId) -> bool {
        self.sockets.get_mut(id).is_some_and(|socket| {
            socket.candidacy.seen_waiting = true;
            socket.is_adopted()
        })
    }

    /// `bind` or `connect` has succeeded. Returns the port, if another UDP socket may share it.
    pub fn renamed(&mut self, id: SocketId) -> Option<u16> {
        let socket = self.sockets.get_mut(id)?;
        if socket.transport.protocol == Protocol::Tcp {
            if !socket.is_adopted() {
                socket.reconsider(self.host);
            }
            return None;
        }
        socket.remote = peer_of(socket.fd());
        socket.reconsider(self.host);
        let shared_port = socket
            .local
            .filter(|_| crate::datagram::shares_port(socket.fd()))
            .map(|local| local.port());
        if socket.candidacy.not_before == NEVER {
            let reason = socket.candidacy.reason;
            self.hand_back(id, reason);
        }
        self.datagram_renamed(id);
        shared_port
    }

    /// Whether [`adopt`](Self::adopt) is worth calling.
    #[inline]
    pub fn is_due(&mut self, id: SocketId, occasion: Occasion) -> bool {
        let Some(socket) = self.sockets.get(id) else { return false };
        let Candidacy { barred, countdown, not_before, .. } = socket.candidacy;
        let knowable = usize::from(occasion == Occasion::Rearming && socket.interests.len() == 1);
        !barred
            && countdown == 0
            && not_before != NEVER
            && !socket.is_adopted()
            && socket.interests.iter().filter(|interest| interest.is_inscrutable()).count()
                <= knowable
            && self.clock.now() >= not_before
    }

    /// Adopts the socket if it can, or else notes why not and when to try again.
    pub fn adopt(&mut self, id: SocketId, occasion: Occasion) -> Adoption {
        if !self.is_due(id, occasion) {
            return if self.is_adopted(id) { Adoption::Adopted } else { Adoption::Refused };
        }
        let (result, now) = (self.take_over(id), self.clock.now());
        let on_loan = result.is_err() && self.awaits_loan(id);
        let Some(socket) = self.sockets.get_mut(id) else { return Adoption::Refused };
        let Err(reason) = result else {
            (socket.candidacy.adopted_at, socket.candidacy.busy_sends) = (now, 0);
            socket.counters.thread.set(rustix::thread::gettid().as_raw_pid() as u64);
            socket.sleepers.iter().for_each(|(waker, _)| waker.wake());
            self.take_over_interests(id);
            return Adoption::Adopted;
        };
        socket.set_reason(reason);
        let candidacy = &mut socket.candidacy;
        match (reason, occasion) {
            // The search that ends a loan has a back-off of its own.
            _ if on_loan => candidacy.not_before = now + 20 * MILLISECOND,
            (Reason::Busy, Occasion::Sending) if candidacy.in_kernel == 0 => {
                candidacy.busy_sends = (candidacy.busy_sends + 1) % BUSY_SENDS;
                if candidacy.busy_sends == 0 {
                    return Adoption::HoldWrites;
                }
            }
            (Reason::Busy, Occasion::AfterHold) | (Reason::Shared, _) => {
                candidacy.back_off(first_delay(self.host), now)
            }
            (Reason::Busy | Reason::UnseenWaiter, _) | (Reason::NotConnected, Occasion::Named) => {}
            (Reason::Opening, _) => candidacy.not_before = now + MILLISECOND,
            _ => candidacy.back_off(first_delay(self.host).max(MILLISECOND), now),
        }
        Adoption::Refused
    }

    fn take_over(&mut self, id: SocketId) -> Result<(), Reason> {
        self.host.check_adopting()?;
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        socket.check_privacy()?;
        let protocol = socket.transport.protocol;
        // Decided before a ring opens, because the program on the interface alone can stop merging.
        if protocol == Protocol::Tcp
            && self.host.settings().device == DeviceChoice::Xdp
            && !socket.candidacy.immediate
            && socket.candidacy.usual_len >= BULK_CALL
        {
            return Err(Reason::Bulk);
        }
        let kernel_waits =
            socket.interests.iter().any(|interest: &Interest| interest.set.has_kernel_waiters());
        if kernel_waits || (protocol == Protocol::Tcp && socket.candidacy.in_kernel != 0) {
            return Err(Reason::Busy);
        }
        if protocol == Protocol::Tcp {
            socket.check_stream_is_idle()?;
        }
        socket.read_blocking();
        if protocol == Protocol::Tcp && socket.may_have_unseen_waiter() {
            return Err(Reason::UnseenWaiter);
        }
        let (fd, immediate) = (socket.fd(), socket.candidacy.immediate);
        let _raised = self.host.raise();
        self.open_network()?;
        // A change that is still unread would be taken for one that came after.
        if self.tripwire.tripped() {
            self.hear_kernel();
        }
        if self.network.as_ref().is_none_or(|network| namespace_of(fd) != Ok(network.namespace)) {
            return Err(Reason::Namespace);
        }
        if immediate {
            self.host.check_no_io_uring()?;
        }
        match protocol {
            Protocol::Tcp => self.adopt_stream(id),
            Protocol::Udp => self.adopt_datagram(id),
        }
    }

    /// The last step before a socket changes hands: no other process, and no kernel set, has it.
    pub(crate) fn seize(&self, id: SocketId, watcher: i32) -> Result<(), Reason> {
        let socket = self.sockets.get(id).ok_or(Reason::Closing)?;
        if socket.share.as_ref().is_some_and(|share| !share.own(watcher)) {
            return Err(Reason::Shared);
        }
        socket.leave_kernel_sets().map_err(|_| {
            socket.share.iter().for_each(crate::share::Share::disown);
            Reason::Epoll
        })
    }

    /// Undoes [`seize`](Self::seize).
    pub(crate) fn relinquish(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        socket.rejoin_kernel_sets();
        socket.share.iter().for_each(crate::share::Share::disown);
        socket.notify_sleepers(FAILED);
    }

    /// Gives the socket to the kernel now. A connection that the kernel cannot take is reset.
    pub fn hand_back(&mut self, id: SocketId, reason: Reason) {
        if self.is_adopted(id) {
            self.give_up(id, reason, true);
            self.settle();
        }
    }

    /// Gives the socket to the kernel, unless a connection must wait for a route to return.
    pub(crate) fn try_hand_back(&mut self, id: SocketId, reason: Reason) {
        self.give_up(id, reason, false);
    }

    /// Gives the socket to the kernel for good.
    pub fn bar(&mut self, id: SocketId, reason: Reason) {
        self.hand_back(id, reason);
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.bar(reason);
        }
    }

    /// As [`bar`](Self::bar), and also for the connections that it will accept.
    pub(crate) fn bar_with_heirs(&mut self, id: SocketId, reason: Reason) {
        self.bar(id, reason);
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.candidacy.hereditary = Some(reason);
        }
    }

    /// Gives every socket to the kernel now.
    pub fn hand_back_all(&mut self, reason: Reason) {
        self.sockets.ids().for_each(|id| self.give_up(id, reason, true));
        self.settle();
    }

    fn give_up(&mut self, id: SocketId, reason: Reason, at_any_price: bool) {
        let _raised = self.host.raise();
        let reason = match self.sockets.get(id).map(|socket| &socket.path) {
            Some(Path::Stream(_)) => self.return_stream(id, reason, at_any_price),
            Some(Path::Datagram(_)) => self.return_datagram(id).then_some(reason),
            _ => None,
        };
        let (Some(reason), now) = (reason, self.clock.now()) else { return };
        self.relinquish(id);
        let Some(socket) = self.sockets.get_mut(id) else { return };
        if socket.counters.accelerated() {
            socket.counters.hand_backs.add(1);
            socket.counters.last_hand_back.set(reason);
            socket.counters.clear_queues();
            socket.counters.migrations.add((reason == Reason::Migrating).into());
            if self.host.settings().habits.logs_unserved_calls && reason.is_unserved_call() {
                let fd = socket.counters.fd.get();
                tracing::error!("fd {fd} is no longer accelerated. {}", reason.sentence());
            }
        }
        socket.set_reason(reason);
        let candidacy = &mut socket.candidacy;
        if now.saturating_sub(candidacy.adopted_at) > LONGEST_BACK_OFF {
            candidacy.setbacks = 0;
        }
        if candidacy.not_before != NEVER && reason != Reason::Migrating {
            candidacy.back_off(first_delay(self.host), now);
        }
        candidacy.routed = false;
        candidacy.countdown = match reason {
            Reason::PathChanged | Reason::Stalled => PROBATION,
            Reason::Migrating => 0,
            _ if candidacy.immediate => 0,
            _ => self.host.settings().adopt_after,
        };
        candidacy.barred |= matches!(reason, Reason::Closing | Reason::HandBackFailed);
        tracing::debug!(fd = ?socket.descriptors, reason = reason.name(), "handed back");
    }
}

fn first_delay(host: &Host) -> u64 {
    host.settings().readopt_delay.min(Duration::from_secs(86_400)).as_micros() as u64
}
