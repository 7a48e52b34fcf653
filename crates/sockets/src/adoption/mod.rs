//! When a socket is adopted, and when it is handed back.

mod audit;
mod candidacy;
mod hand_back;
mod migration;
mod spin;
mod starvation;
mod waiters;

use shunt_device::Protocol;
use shunt_settings::DeviceChoice;
use shunt_stats::Reason;

use self::audit::Audit;
pub(crate) use self::candidacy::Candidacy;
use self::candidacy::first_delay;
pub(crate) use self::starvation::Starvation;
use crate::address::peer_of;
use crate::device_probe::Question;
use crate::replay::namespace_of;
use crate::share::Share;
use crate::socket::Socket;
use crate::{MILLISECOND, NEVER, SocketId, Stack};

/// Sends in a row that find the kernel still sending, before the sender is held.
const BUSY_SENDS: u8 = 4;
/// How often adoption is tried while the socket is lent. The search that ends a loan has a back-off
/// of its own.
const LOAN_RETRY: u64 = 20 * MILLISECOND;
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
    /// It would be, if the host's answer to this were favourable: ask, and try again.
    Ask(Question),
    /// It stays on the kernel for now.
    Refused,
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
            socket.candidacy.waiters.note_poll();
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
        let Candidacy { disabled, countdown, not_before, .. } = socket.candidacy;
        // Whether a one-shot entry has fired stops mattering as it is armed again.
        let rearmed = usize::from(occasion == Occasion::Rearming && socket.interests.len() == 1);
        !disabled
            && countdown == 0
            && not_before != NEVER
            && !socket.is_adopted()
            && socket.interests.iter().filter(|interest| interest.may_have_fired()).count()
                <= rearmed
            && {
                let now = self.clock.now();
                now >= not_before && !socket.is_still_doubted(now)
            }
    }

    /// Adopts the socket if it can, or else notes why not and when to try again.
    pub fn adopt(&mut self, id: SocketId, occasion: Occasion) -> Adoption {
        if !self.is_due(id, occasion) {
            return if self.is_adopted(id) { Adoption::Adopted } else { Adoption::Refused };
        }
        let (result, now) = (self.take_over(id), self.clock.now());
        let on_loan = result.is_err() && self.awaits_heirs(id);
        let Some(socket) = self.sockets.get_mut(id) else { return Adoption::Refused };
        let Err(reason) = result else {
            (socket.candidacy.adopted_at, socket.candidacy.busy_sends) = (now, 0);
            socket.candidacy.waiters.note_adoption();
            socket.candidacy.audit = Audit::begin(socket, occasion);
            socket.counters.thread.set(rustix::thread::gettid().as_raw_pid() as u64);
            socket.sleepers.iter().for_each(|(waker, _)| waker.wake());
            self.take_over_interests(id);
            return Adoption::Adopted;
        };
        socket.set_reason(reason);
        if let (Reason::UnseenWaiter, Some(question)) = (reason, socket.census_question(occasion)) {
            return Adoption::Ask(question);
        }
        let candidacy = &mut socket.candidacy;
        match (reason, occasion) {
            _ if on_loan => candidacy.not_before = now + LOAN_RETRY,
            (Reason::Busy, Occasion::Sending) if candidacy.in_kernel == 0 => {
                candidacy.busy_sends = (candidacy.busy_sends + 1) % BUSY_SENDS;
                if candidacy.busy_sends == 0 {
                    return Adoption::HoldWrites;
                }
            }
            (Reason::Busy, Occasion::AfterHold) | (Reason::Shared, _) => {
                candidacy.back_off(first_delay(self.host), now)
            }
            (Reason::Busy, _) | (Reason::NotConnected | Reason::UnseenWaiter, Occasion::Named) => {}
            (Reason::UnseenWaiter, _) => candidacy.waiters.note_doubt(now),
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
            socket.interests.iter().any(|interest| interest.set.has_kernel_waiters());
        if kernel_waits || (protocol == Protocol::Tcp && socket.candidacy.in_kernel != 0) {
            return Err(Reason::Busy);
        }
        if protocol == Protocol::Tcp {
            socket.check_stream_is_idle()?;
        }
        socket.read_blocking();
        // A UDP socket can send meanwhile. Its flows are not steered until there is evidence.
        if socket.may_have_unseen_waiter() && protocol == Protocol::Tcp {
            return Err(Reason::UnseenWaiter);
        }
        if socket.is_only_spun_on() && socket.misleads_raw_waiters() {
            return Err(Reason::Busy);
        }
        socket.check_census()?;
        self.catch_up_with_closes(id);
        let socket = self.sockets.get(id).ok_or(Reason::Closing)?;
        if socket.is_disabled() {
            return Err(socket.candidacy.reason);
        }
        let (fd, immediate) = (socket.fd(), socket.candidacy.immediate);
        let _raised = self.host.raise();
        self.open_network()?;
        // A change that is still unread would be taken for one that came after.
        if self.tripwire.tripped() {
            self.take_kernel_events();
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
            socket.share.iter().for_each(Share::disown);
            Reason::Epoll
        })
    }
}
