//! Adopting a socket, and checking afterwards that nothing unseen waits for it.

use shunt_device::FlowKey;
use shunt_stats::Reason;
use shunt_sys::{Pause, option};

use super::SocketHandle;
use crate::RingChoice;
use crate::carrier::Carrier;
use crate::carrier::datagram::{Datagram, shares_port};
use crate::carrier::local::LocalConnection;
use crate::carrier::stream::Candidate;
use crate::lifecycle::{Action, Event, Obstacle};
use crate::readiness::{FAILED, READABLE};
use crate::socket::Socket;
use crate::waiters::{Audit, Membership, Question, Sightings};
use crate::{Allowance, Occasion, SocketId};

/// The result of trying to adopt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adoption {
    /// The socket is adopted.
    Adopted,
    /// The socket could be adopted if the kernel's send queue emptied: wait a moment and try again.
    HoldWrites,
    /// The adoption depends on the census's answer to this: ask, and try again.
    Ask(Question),
    /// It is to be adopted at once, but its ring is still [opening](crate::Stack::is_opening_ring): wait for
    /// that, and try again.
    AwaitRing,
    /// Its device has to [make this rule](crate::Stack::rule_changes) first: have that done, try again, and
    /// then [withdraw](crate::Stack::withdraw) the rule whatever the result.
    MakeRule(NewRule),
    /// It stays on the kernel for now.
    Refused,
}

/// The flow rule of a connection that is being adopted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewRule {
    pub(in crate::stack) id: SocketId,
    pub(in crate::stack) flow: FlowKey,
    pub(in crate::stack) slot: usize,
}

/// Whether the socket's adoption takes its turn among the steps that move UDP flows to the rings.
fn is_rationed(socket: &Socket) -> bool {
    !socket.transport().is_tcp() && !socket.lifecycle().is_immediate()
}

impl SocketHandle<'_> {
    /// `bind` or `connect` has succeeded. Returns the port, if another UDP socket may share it.
    pub fn renamed(&mut self) -> Option<u16> {
        let (carrier, socket, cx) = self.parts()?;
        if socket.transport().is_tcp() {
            carrier.is_kernel().then(|| socket.rename(cx));
            return None;
        }
        socket.read_remote(cx);
        let action = socket.rename(cx);
        let shared_port = socket.local.filter(|_| shares_port(socket.fd())).map(|it| it.port());
        match action {
            Some(Action::HandBack(reason)) => self.hand_back(reason),
            _ => _ = self.with_datagram(|it, socket, _| it.note_renamed(socket)),
        }
        self.check_datagram(Datagram::rebind);
        shared_port
    }

    /// `listen` has succeeded.
    pub fn listening(&mut self) {
        self.renamed();
        self.disable(Reason::Listening);
    }

    /// The program is about to `poll` it. Returns whether it is adopted.
    #[inline]
    pub fn seen_waiting(&mut self) -> bool {
        self.parts().is_some_and(|(carrier, socket, _)| {
            socket.waiters.note_poll();
            !carrier.is_kernel()
        })
    }

    /// Whether [`adopt`](Self::adopt) is worth calling.
    #[inline]
    pub fn is_due(&mut self, occasion: Occasion) -> bool {
        let Some((Carrier::Kernel, socket, cx)) = self.parts() else { return false };
        socket.lifecycle().due_at().is_some_and(|at| {
            let now = cx.clock.now();
            now >= at
                && (!is_rationed(socket) || cx.timers.may_take_step(now))
                && socket.subscribers.know_one_shots(occasion == Occasion::Rearming)
                && (!socket.waiters.is_still_doubted(now) || socket.subscribers.is_in_seen_set())
        })
    }

    /// Lets its next calls go to the kernel without the lock, if it is to stay there. Returns
    /// whether they may.
    #[inline]
    pub fn allow(&mut self, allowance: &'static Allowance) -> bool {
        self.parts().is_some_and(|(carrier, it, _)| carrier.is_kernel() && it.allow(allowance))
    }

    /// Whether it is to be adopted without a warm-up.
    pub fn is_immediate(&self) -> bool {
        self.is(|socket| socket.lifecycle().is_immediate())
    }

    /// Adopts the socket if possible, or else notes why not and when to try again.
    pub fn adopt(&mut self, occasion: Occasion) -> Adoption {
        if !self.is_due(occasion) {
            return if self.is_adopted() { Adoption::Adopted } else { Adoption::Refused };
        }
        let _pause = Pause::begin();
        if let Some((_, socket, cx)) = self.parts().filter(|it| it.1.local.is_none()) {
            socket.read_local(cx);
        }
        let mut awaited = None;
        let mut result = self.take_over(&mut awaited);
        if self.finds_local_peer(result.as_ref().err()) {
            result = self.take_over(&mut awaited);
        }
        if let Some((flow, slot)) = awaited {
            return Adoption::MakeRule(NewRule { id: self.id, flow, slot });
        } else if matches!(result, Err(Obstacle::Opening))
            && self.is_immediate()
            && self.stack.is_opening_ring()
        {
            return Adoption::AwaitRing;
        }
        let has_heirs = result.is_err() && self.awaits_heirs();
        let Some((carrier, socket, cx)) = self.parts() else { return Adoption::Refused };
        let (now, is_unused) = (cx.clock.now(), occasion == Occasion::Named);
        let obstacle = match result {
            Ok(new) => {
                *carrier = new;
                if is_rationed(socket) {
                    cx.timers.note_step(now);
                }
                socket.apply(Event::Adopted, now);
                socket.waiters.note_adoption(Audit::begin((&*socket.counters).into(), is_unused));
                socket.options.unblocked_unseen = false;
                socket.counters.thread.set(rustix::thread::gettid().as_raw_pid() as u64);
                socket.subscribers.wake(FAILED);
                let events = carrier.readiness().unwrap_or(0);
                socket.subscribers.take_over(socket.id(), events, &mut cx.ready);
                self.stack.take_early_frames(self.id);
                self.local().review(true);
                return Adoption::Adopted;
            }
            Err(obstacle) if has_heirs => Obstacle::Heirs(obstacle.reason()),
            Err(obstacle) => obstacle,
        };
        cx.rings.note_reason(obstacle.reason(), now);
        // Holding this sender would not get another thread out of the kernel.
        let is_in_use = occasion == Occasion::Sending && socket.is_in_kernel_call();
        let refusal =
            Event::Refused(obstacle, if is_in_use { Occasion::Receiving } else { occasion });
        if socket.apply(refusal, now) == Some(Action::HoldWrites) {
            return Adoption::HoldWrites;
        }
        if obstacle == Obstacle::UnseenWaiter {
            match socket.waiters.question(socket.descriptors.file(), is_unused) {
                Some(question) => return Adoption::Ask(question),
                None if is_unused => {}
                None => socket.waiters.note_doubt(now),
            }
        }
        Adoption::Refused
    }

    /// Whether a connection that no device would take turns out to join two of the host's addresses.
    fn finds_local_peer(&mut self, obstacle: Option<&Obstacle>) -> bool {
        use Reason::*;
        let Some((_, socket, cx)) = self.parts().filter(|it| it.1.has_local_peer.is_none()) else {
            return false;
        };
        if let Some(Obstacle::Lasting(
            Loopback | NoDevice | NoPrivilege | DroppedPrivileges | Bulk,
        )) = obstacle
        {
            socket.has_local_peer = Some(LocalConnection::has_peer(socket, cx));
        }
        socket.has_local_peer == Some(true)
    }

    fn take_over(&mut self, awaited: &mut Option<(FlowKey, usize)>) -> Result<Carrier, Obstacle> {
        let is_local = self.is(|socket| socket.has_local_peer == Some(true));
        if is_local {
            let (_, socket, cx) = self.parts().ok_or(Reason::Closing)?;
            cx.host.check_adopting()?;
            LocalConnection::make_contact(socket, cx)?;
        }
        self.check_socket()?;
        self.catch_up_with_closes();
        let (_, socket, cx) = self.parts().ok_or(Reason::Closing)?;
        if socket.lifecycle().is_disabled() {
            return Err(Reason::Closing.into());
        }
        let _raised = cx.host.raise();
        if is_local {
            cx.host.check_no_io_uring()?;
            return LocalConnection::adopt(socket, cx).map(Carrier::Local);
        }
        if !cx.network.is_open() {
            cx.network.open()?;
            cx.rings.sleepers().wake_leader();
        }
        // An event that is still unread would be taken for one that came after the adoption.
        if cx.network.has_events() {
            self.stack.take_kernel_events();
        }
        let (_, socket, cx) = self.parts().ok_or(Reason::Closing)?;
        if !cx.kernel().is_home_of(socket.fd()) {
            return Err(Reason::Namespace.into());
        }
        cx.host.check_no_io_uring()?;
        if !socket.transport().is_tcp() {
            // Its first send may have given it a port.
            socket.read_local(cx);
            return Datagram::adopt(socket, cx).map(Carrier::Datagram);
        }
        let connection = Candidate::prepare(socket, awaited, cx)?.adopt();
        connection.map(Carrier::Stream).inspect_err(|_| {
            self.stack.take_early_frames(self.id);
            self.stack.poll();
        })
    }

    /// The checks that concern only how the program uses the socket.
    fn check_socket(&mut self) -> Result<(), Obstacle> {
        let (_, socket, cx) = self.parts().ok_or(Reason::Closing)?;
        cx.host.check_adopting()?;
        socket.check_privacy()?;
        let is_tcp = socket.transport().is_tcp();
        let needs_ring = is_tcp && socket.has_local_peer != Some(true);
        // Decided before a ring opens, because that alone slows the kernel's path.
        if needs_ring && socket.is_bulk_for(cx.host.settings().device) {
            return Err(Reason::Bulk.into());
        }
        if needs_ring && cx.host.is_crowded(socket, cx.clock.now()) {
            return Err(Reason::Crowded.into());
        }
        if socket.subscribers.sets().any(|set| set.recall_waiters())
            || is_tcp && (socket.is_in_kernel_call() || socket.history.is_busy(socket.fd()))
        {
            return Err(Obstacle::Busy);
        }
        socket.read_blocking();
        // A UDP socket can send meanwhile. Its flows are not steered until there is evidence.
        if socket.may_have_unseen_waiter() && is_tcp {
            return Err(Obstacle::UnseenWaiter);
        } else if !socket.waiters.is_never_awaited() && socket.could_mislead_waiter() {
            return Err(Obstacle::Busy);
        }
        let is_cleared = socket.subscribers.is_in_seen_set() || socket.waiters.ask_census();
        if is_cleared { Ok(()) } else { Err(Obstacle::UnseenWaiter) }
    }

    /// Takes the answer to what [`Adoption::Ask`] has asked. Returns whether the adoption can go on.
    pub fn take_census_answer(&mut self, question: Question, answer: Membership) -> bool {
        let Some((_, socket, cx)) = self.parts() else { return false };
        if socket.descriptors.file() != question.file {
            return false;
        }
        socket.waiters.take_answer(answer);
        let event = match answer {
            Membership::None => return true,
            Membership::TooEarly => return false,
            Membership::UnknownUntil(time) => Event::Deferred(time),
            Membership::Member => Event::Refused(Reason::UnseenWaiter.into(), Occasion::Receiving),
        };
        socket.apply(event, cx.clock.now());
        false
    }

    /// The thread whose stack is `waiter` waits for the socket, which is a vote for moving there.
    pub fn note_waiter(&mut self, waiter: u8) {
        let home = self.stack.index;
        let Some((_, socket, cx)) = self.parts().filter(|it| !it.0.is_kernel()) else { return };
        let may_move = matches!(socket.ring_choice, None | Some(RingChoice::Thread));
        if may_move && socket.migration.vote(waiter, home, cx.clock.now()) {
            cx.host.note_contested(home);
            if socket.migration.destination().is_some() {
                self.try_hand_back(Reason::Migrating);
                self.stack.run_pending();
            }
        }
    }

    /// Whose ring it is to use, if the program has said.
    pub fn ring_choice(&mut self) -> Option<RingChoice> {
        self.get()?.ring_choice
    }

    /// Takes effect at its next adoption. If it is adopted now, it is handed back for that.
    pub fn choose_ring(&mut self, choice: RingChoice) {
        let Some(socket) = self.get() else { return };
        let is_known = match (socket.ring_choice, choice) {
            (Some(RingChoice::Stack(_)), RingChoice::Socket) => true,
            (earlier, _) => earlier == Some(choice),
        };
        if !is_known {
            (socket.ring_choice, socket.migration) = (Some(choice), Default::default());
            if self.is_adopted() {
                self.try_hand_back(Reason::Migrating);
                self.stack.run_pending();
            }
        }
    }

    /// The stack that the socket should move to, having been handed back for that.
    pub fn destination(&mut self) -> Option<u8> {
        self.get()?.migration.destination()
    }

    /// Looks for a `close`, a `shutdown` or an `O_NONBLOCK` that bypassed libc. Returns whether a
    /// thread may be waiting for it in the kernel.
    pub fn audit(&mut self) -> bool {
        let is_concerned = self.is_adopted() || self.is(|it| it.descriptors.has_unseen_close);
        if !is_concerned || !self.catch_up_with_closes() {
            return false;
        }
        if self.with_stream(|it, _, _| it.stream().is_shut_down()) == Some(true) {
            self.try_hand_back(Reason::Closing);
            self.stack.run_pending();
            return false;
        }
        self.audit_blocking();
        let Some((carrier, socket, _)) = self.parts() else { return false };
        let Some(events) = carrier.readiness() else { return false };
        let reads = (&*socket.counters).into();
        if socket.waiters.audit.has_failed(reads) && socket.could_mislead_waiter() {
            self.hand_back_to_unseen_waiter();
            return false;
        }
        let is_in_doubt = socket.options.nonblocking && !socket.subscribers.is_in_seen_set();
        socket.waiters.audit.suspects_waiter(reads, events & READABLE != 0, is_in_doubt)
            && !socket.is_in_kernel_call()
    }

    /// Leaves the socket to the kernel, and returns true, if `sightings` show a waiter for it.
    pub fn yield_to_waiter(&mut self, sightings: &Sightings) -> bool {
        // A thread that Shunt has let into the kernel on this socket holds a ticket.
        let is_awaited = self.is_adopted()
            && self.is(|it| !it.is_in_kernel_call() && sightings.show_waiter_for(it));
        if is_awaited {
            self.hand_back_to_unseen_waiter();
            self.disable(Reason::UnseenWaiter);
        }
        is_awaited
    }

    /// Notices an `O_NONBLOCK` that was set without libc, as async-io sets it.
    #[cold]
    pub(super) fn audit_blocking(&mut self) {
        let Some((_, socket, _)) = self.parts().filter(|it| !it.0.is_kernel()) else { return };
        if !socket.options.nonblocking && socket.is_nonblocking_in_kernel() {
            socket.read_blocking();
            socket.options.unblocked_unseen = true;
            socket.subscribers.wake(FAILED);
            self.hand_back_to_unseen_waiter();
        }
    }

    /// Hands the socket back. It is adopted again only on new evidence of how it is waited for.
    fn hand_back_to_unseen_waiter(&mut self) {
        self.get().into_iter().for_each(|socket| socket.waiters = Default::default());
        self.hand_back(Reason::UnseenWaiter);
        // The bytes that a hand-back queues wake nobody. Setting `SO_RCVLOWAT`, even to the value
        // that it has, makes the kernel announce them.
        let Some(socket) = self.get() else { return };
        let (fd, level, name) = (socket.fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT);
        let _ = option::get(fd, level, name).and_then(|least| option::set(fd, level, name, least));
    }
}
