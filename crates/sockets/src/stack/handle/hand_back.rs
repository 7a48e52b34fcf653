//! Giving a socket of either kind back to the kernel.
//!
//! The kernel refuses a connection only for want of memory, or while neither its interface nor
//! loopback is up. That never ends the connection. What happens instead depends on the cause:
//!
//! | Cause | Meanwhile |
//! |---|---|
//! | Shunt's own decision, a plain option, `shutdown`, another process's use | The engine carries on, and the service thread tries again. |
//! | The program's end | The same, until the watcher takes over. |
//! | `close` | The watcher tries again, or the engine carries on if another process may use the socket. |
//! | A call that only a live kernel socket can serve | The call waits a while, and then the watcher tries again. |

use std::mem;

use shunt_stats::Reason;

use super::SocketHandle;
use crate::RuleChanges;
use crate::carrier::datagram::{Datagram, Effect, Release, effect_of, group_of};
use crate::carrier::stream::OnRefusal;
use crate::carrier::{Carrier, Context};
use crate::readiness::FAILED;
use crate::socket::{Culprit, Socket};

impl SocketHandle<'_> {
    /// Gives the socket to the kernel now, unless the kernel refuses and `reason` can wait.
    pub fn hand_back(&mut self, reason: Reason) {
        if !self.is_adopted() {
        } else if reason == Reason::Closing {
            self.hand_back_to_close();
            self.stack.run_pending();
        } else {
            self.stack.hand_back_each([self.id], reason);
        }
    }

    /// Whether a hand-back is waiting for a peer on this host to return the unread bytes. The caller frees
    /// the lock and asks again. This is false after a second at the latest.
    #[inline]
    pub fn awaits_peer(&mut self) -> bool {
        self.local().exists() && self.local().awaits_peer()
    }

    /// Whether it, or a connection that it accepts, is on a device or could yet be.
    pub fn may_leave_kernel(&self) -> bool {
        self.is(|socket| match socket.lifecycle().reason() {
            _ if socket.has_local_peer == Some(true) => false,
            Some(Reason::Listening) => !socket.local.is_some_and(|it| it.ip().is_loopback()),
            Some(Reason::NotConnected) | None => true,
            Some(_) => socket.lifecycle().is_candidate(),
        })
    }

    /// Names what is about to keep the socket on the kernel for `reason`.
    pub(crate) fn blame(&mut self, reason: Reason, culprit: Culprit) {
        self.get().inspect(|socket| _ = socket.blame(reason, culprit));
    }

    /// Names the unusual call that is about to keep the socket on the kernel.
    pub fn blame_call(&mut self, name: &'static str) {
        self.blame(Reason::UnusualCall, Culprit::Named(name));
    }

    /// Hands the socket back because of something that the fast path does not serve.
    pub(crate) fn hand_back_for(&mut self, reason: Reason, culprit: Culprit) {
        if self.is_adopted() {
            self.blame(reason, culprit);
            self.hand_back(reason);
        }
    }

    /// Gives the socket to the kernel for good.
    pub fn disable(&mut self, reason: Reason) {
        self.hand_back(reason);
        self.get().into_iter().for_each(|socket| socket.disable(reason));
    }

    /// As [`disable`](Self::disable), and also for the connections that it will accept.
    pub(super) fn disable_with_children(&mut self, reason: Reason) {
        self.disable(reason);
        self.get().into_iter().for_each(|socket| socket.children_reason = Some(reason));
    }

    /// Something may wait for its epoll entries that only the kernel can wake.
    pub(super) fn disable_for_epoll(&mut self) {
        self.disable(Reason::Epoll);
        self.with_datagram(|it, socket, _| it.return_interests(socket));
    }

    /// Gives the socket to the kernel, now or else as soon as the kernel takes it.
    pub(crate) fn try_hand_back(&mut self, reason: Reason) {
        self.give_up(reason, OnRefusal::Postpone);
    }

    fn hand_back_to_close(&mut self) {
        // A process that shares the socket waits for this one to disown it, not for the watcher.
        if !self.local().prepare_to_close() || self.is(|socket| socket.holders.is_shared()) {
            self.try_hand_back(Reason::Closing);
            let is_connection = |it: &_| matches!(it, Carrier::Stream(_) | Carrier::Local(_));
            let entry = self.stack.sockets.get_mut(self.id);
            let Some(entry) = entry.filter(|it| is_connection(&it.carrier)) else { return };
            if entry.socket.descriptors.keep_open() {
                if !mem::replace(&mut entry.outlives_close, true) {
                    entry.socket.descriptors.pin();
                }
                return;
            }
        }
        self.local().discard_unread();
        self.give_up(Reason::Closing, OnRefusal::LeaveToWatcher);
    }

    pub(crate) fn give_up(&mut self, reason: Reason, on_refusal: OnRefusal) {
        if !self.is_adopted() {
            return;
        }
        self.verify_descriptors();
        let _raised = self.stack.cx.host.raise();
        let returned = (self.return_stream(reason, on_refusal))
            .or_else(|| self.return_datagram(reason))
            .or_else(|| self.local().hand_back(reason));
        let (Some(reason), Some(entry)) = (returned, self.stack.sockets.get_mut(self.id)) else {
            return;
        };
        // Shunt goes on serving the epoll entries of a socket that is draining.
        if entry.carrier.is_kernel() {
            entry.socket.subscribers.rejoin_kernel_sets();
        }
        // A request that is still queued would meet the next socket with this number.
        self.stack.cx.timers.take_hand_back_of(self.id);
        entry.socket.holders.disown();
        entry.socket.subscribers.wake(FAILED);
        entry.socket.note_hand_back(reason, &mut self.stack.cx);
        if mem::take(&mut entry.outlives_close) {
            self.unpin();
        }
    }

    /// Returns the reason to show, unless the hand-back has to wait.
    fn return_stream(&mut self, reason: Reason, on_refusal: OnRefusal) -> Option<Reason> {
        let restored =
            self.with_stream(|it, socket, cx| it.restore(socket, reason, on_refusal, cx))??;
        self.stack.drain_rings();
        let (carrier, socket, cx) = self.parts()?;
        let Carrier::Stream(connection) = mem::replace(carrier, Carrier::Kernel) else {
            return None;
        };
        Some(connection.resume(socket, restored, cx))
    }

    /// Returns `reason`, unless the kernel had its flows already. It may stay draining.
    fn return_datagram(&mut self, reason: Reason) -> Option<Reason> {
        let was_carried = !self.with_datagram(|it, _, _| it.is_draining())?;
        if was_carried {
            self.release_now(|it, socket, cx| {
                socket.fence_sends(cx);
                it.steering().release_all(socket, cx)
            });
            let (carrier, socket, cx) = self.parts()?;
            let datagram = carrier.datagram()?;
            datagram.start_draining(socket, cx);
            if datagram.is_drained(socket, cx) {
                *carrier = Carrier::Kernel;
                cx.network.unwatch_socket(socket.fd());
            }
        }
        self.with_datagram(|it, socket, cx| it.pass_on_unread(socket, reason, cx));
        was_carried.then_some(reason)
    }

    /// Leaves a draining socket to the kernel if it has nothing left that the kernel lacks.
    #[cold]
    pub(crate) fn review_draining(&mut self) {
        if self.with_datagram(|it, socket, cx| it.is_drained(socket, cx)) == Some(true) {
            self.stop_draining();
        }
    }

    pub(super) fn stop_draining(&mut self) {
        let Some((carrier @ Carrier::Datagram(_), socket, cx)) = self.parts() else { return };
        *carrier = Carrier::Kernel;
        cx.network.unwatch_socket(socket.fd());
        socket.subscribers.rejoin_kernel_sets();
        socket.subscribers.wake(FAILED);
    }
}

/// Following its flow rules as its device makes and removes them.
impl SocketHandle<'_> {
    /// Runs `work` on a UDP socket, and releases any flows that it gives up. On a slow device the
    /// socket goes on getting their datagrams from the ring until the rules are gone.
    pub(in crate::stack) fn release(
        &mut self,
        work: impl FnOnce(&mut Datagram, &mut Socket, &mut Context) -> Option<Release>,
    ) {
        if self.start_release(work) {
            self.finish_release();
        }
    }

    /// As [`release`](Self::release), but the kernel has the flows when it returns. That takes long
    /// on a slow device, unless the call has begun with [`vacate_rings`](Self::vacate_rings).
    pub(super) fn release_now(
        &mut self,
        work: impl FnOnce(&mut Datagram, &mut Socket, &mut Context) -> Option<Release>,
    ) {
        self.start_release(work);
        self.removals().run_in_place(self.stack.cx.host);
        self.finish_release();
    }

    /// Starts giving the kernel a UDP socket's flows, ahead of a call that needs them there.
    pub fn vacate_rings(&mut self) -> RuleChanges {
        if self.has_slow_rules() {
            self.release(|it, socket, cx| it.steering().release_all(socket, cx));
        }
        self.removals()
    }

    /// The same ahead of a call that may also need the bytes that a peer on this host has sent.
    pub fn vacate_rings_to_call(&mut self, reason: Reason) -> RuleChanges {
        if self.local().exists() {
            self.hand_back(reason);
            return RuleChanges::of_peer(self.awaits_peer());
        }
        self.vacate_rings()
    }

    /// The same for the flows that the kernel needs before an option is set.
    pub fn vacate_rings_for(&mut self, level: i32, name: i32, value: &[u8]) -> RuleChanges {
        if self.local().exists() && !self.is_unchanged((level, name), value) {
            self.local().prepare_for((level, name));
            return RuleChanges::of_peer(self.awaits_peer());
        }
        match effect_of((level, name)) {
            Effect::Merging | Effect::Everything | Effect::Unserved
                if self.has_slow_rules() && !self.is_unchanged((level, name), value) =>
            {
                return self.vacate_rings();
            }
            // The rule of a shared group can stay a while, because the kernel gets its datagrams too.
            Effect::Narrowing
                if self.stack.cx.host.settings().multicast_exclusive && self.has_slow_rules() =>
            {
                let group = group_of((level, name), value);
                self.release(|it, socket, cx| it.steering().narrow(group, socket, cx));
            }
            _ => return RuleChanges::default(),
        }
        self.removals()
    }

    /// The same ahead of a `shutdown`, which needs a connection in the kernel too.
    pub fn vacate_rings_to_shut_down(&mut self) -> RuleChanges {
        if self.local().exists() {
            // Bytes that the peer returned after the `shutdown` could reset the connection.
            self.try_hand_back(Reason::Closing);
            return RuleChanges::of_peer(self.awaits_peer());
        } else if self.with_stream(|_, _, cx| cx.rings.any_is_slow()) == Some(true) {
            self.try_hand_back(Reason::Closing);
            self.stack.run_pending();
        }
        if self.is_udp() { self.vacate_rings() } else { self.finish_departure() }
    }

    /// The removal of the rule that its connection had before a hand-back. The kernel must get the
    /// segments that this has taken before the connection ends, or it would answer them with resets.
    pub fn finish_departure(&mut self) -> RuleChanges {
        let changes = self.stack.cx.rings.take_departure(self.id);
        if changes.as_ref().is_some_and(RuleChanges::is_empty) {
            self.stack.take_leftovers();
        }
        changes.unwrap_or_default()
    }

    /// The rules that setting an option has asked for. A join returns with its group on the ring.
    pub fn additions_for(&mut self, level: i32, name: i32) -> RuleChanges {
        if effect_of((level, name)) != Effect::Joining {
            return RuleChanges::default();
        }
        self.with_datagram(|it, socket, cx| {
            let changes = it.steering().additions(cx);
            changes.is_empty().then(|| it.follow_rules(socket, cx));
            changes
        })
        .inspect(|_| self.stack.take_early_frames(self.id))
        .unwrap_or_default()
    }

    fn has_slow_rules(&mut self) -> bool {
        self.with_datagram(|_, _, cx| cx.rings.any_is_slow()) == Some(true)
            && self.catch_up_with_closes()
    }

    fn removals(&mut self) -> RuleChanges {
        self.with_datagram(|it, _, cx| it.steering().removals(cx)).unwrap_or_default()
    }

    /// Returns whether `work` has given up any flow.
    fn start_release(
        &mut self,
        work: impl FnOnce(&mut Datagram, &mut Socket, &mut Context) -> Option<Release>,
    ) -> bool {
        let release = self.with_datagram(work).flatten();
        self.stack.drop_retired_rings();
        let Some(release) = release else { return false };
        self.with_datagram(|it, _, _| it.steering().keep_release(release));
        self.stack.take_early_frames(self.id);
        true
    }

    /// Empties the rings of the released flows whose rules are gone, and forgets those flows.
    fn finish_release(&mut self) {
        let gone = self.with_datagram(|it, socket, cx| it.steering().take_release(socket, cx));
        let Some(release) = gone.flatten() else { return };
        let (_raised, at) = (self.stack.cx.host.raise(), shunt_sys::realtime_nanos());
        self.stack.cx.rings.iter().for_each(|(_, ring)| ring.device().catch_up());
        self.stack.drain_rings();
        self.stack.sort_staged(Some(self.id));
        self.with_datagram(|it, socket, cx| it.steering().finish_release(socket, release, at, cx));
        self.stack.cx.rings.dispatch_commands();
        self.stack.run_pending();
    }

    /// Its device has run some commands, which may be those that it waits for.
    pub(in crate::stack) fn follow_commands(&mut self) {
        self.with_datagram(|it, socket, cx| it.follow_rules(socket, cx));
        self.stack.take_early_frames(self.id);
        self.finish_release();
    }

    /// The kernel has a datagram for the socket, which must not overtake one that came early.
    pub(super) fn claim_early_frames(&mut self) {
        if self.stack.cx.timers.has_early(self.id) {
            self.with_datagram(|it, socket, cx| it.steering().claim_held(socket, cx));
            self.stack.take_early_frames(self.id);
        }
    }
}
