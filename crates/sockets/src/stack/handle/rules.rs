//! Following a socket's flow rules as its device makes and removes them.

use shunt_stats::Reason;

use super::SocketHandle;
use crate::RuleChanges;
use crate::carrier::Context;
use crate::carrier::datagram::{Datagram, Effect, Release, effect_of, group_of};
use crate::socket::Socket;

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

    /// The same for the flows that the kernel needs before an option is set.
    pub fn vacate_rings_for(&mut self, level: i32, name: i32, value: &[u8]) -> RuleChanges {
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
        if self.with_stream(|_, _, cx| cx.rings.any_is_slow()) == Some(true) {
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
