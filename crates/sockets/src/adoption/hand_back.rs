//! Giving a socket of either kind back to the kernel, and setting when it may be adopted again.

use shunt_stats::Reason;

use super::candidacy::{LONGEST_BACK_OFF, first_delay};
use crate::interest::FAILED;
use crate::share::Share;
use crate::socket::Path;
use crate::{NEVER, SocketId, Stack};

/// Messages that the kernel carries after a change of path, to let its firewall and path MTU act.
const PROBATION: u32 = 32;

impl Stack {
    /// Undoes [`seize`](Self::seize).
    pub(crate) fn relinquish(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        socket.rejoin_kernel_sets();
        socket.share.iter().for_each(Share::disown);
        socket.notify_sleepers(FAILED);
    }

    /// Gives the socket to the kernel now. A connection that the kernel cannot take is reset.
    pub(crate) fn hand_back(&mut self, id: SocketId, reason: Reason) {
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
            Some(Path::Datagram(_)) => self.return_datagram_for(id, reason).then_some(reason),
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
        let is_setback = !matches!(reason, Reason::Migrating | Reason::Quiet | Reason::Stopped);
        if candidacy.not_before != NEVER && is_setback {
            candidacy.back_off(first_delay(self.host), now);
        }
        candidacy.routed = false;
        candidacy.countdown = match reason {
            Reason::PathChanged | Reason::Stalled => PROBATION,
            Reason::Migrating | Reason::Stopped => 0,
            _ if candidacy.immediate => 0,
            _ => self.host.settings().adopt_after,
        };
        candidacy.barred |= matches!(reason, Reason::Closing | Reason::HandBackFailed);
        tracing::debug!(fd = ?socket.descriptors, reason = reason.name(), "handed back");
    }
}
