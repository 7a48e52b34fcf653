//! Giving a socket of either kind back to the kernel, and setting when it may be adopted again.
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

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use rustix::thread::{Timespec, nanosleep};
use shunt_stats::Reason;
use shunt_sys::{Clock, HiddenFd};

use super::candidacy::{LONGEST_BACK_OFF, first_delay};
use crate::interest::FAILED;
use crate::share::Share;
use crate::socket::Path;
use crate::stream::OnRefusal;
use crate::{NEVER, SECOND, SocketId, Stack};

/// Messages that the kernel carries after a change of path, to let its firewall and path MTU act.
const PROBATION: u32 = 32;
/// How long a call waits for the kernel to accept a connection that the call cannot do without.
const PATIENCE: u64 = 5 * SECOND;
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// Whether a frozen socket can keep the option until it is rebuilt, with no harm to either.
fn survives_rebuilding(level: i32, name: i32) -> bool {
    use libc::{IP_MTU_DISCOVER, IP_RECVERR, IP_TOS, IP_TTL};
    use libc::{IPV6_MTU_DISCOVER, IPV6_RECVERR, IPV6_TCLASS, IPV6_UNICAST_HOPS};
    use libc::{SO_INCOMING_CPU, SO_MARK, SO_OOBINLINE, SO_REUSEPORT};
    use libc::{TCP_DEFER_ACCEPT, TCP_SYNCNT, TCP_THIN_LINEAR_TIMEOUTS, TCP_WINDOW_CLAMP};
    matches!(
        (level, name),
        (SOL_SOCKET, SO_INCOMING_CPU | SO_MARK | SO_OOBINLINE | SO_REUSEPORT)
            | (SOL_IP, IP_MTU_DISCOVER | IP_RECVERR | IP_TOS | IP_TTL)
            | (SOL_IPV6, IPV6_MTU_DISCOVER | IPV6_RECVERR | IPV6_TCLASS | IPV6_UNICAST_HOPS)
            | (
                SOL_TCP,
                TCP_DEFER_ACCEPT | TCP_SYNCNT | TCP_THIN_LINEAR_TIMEOUTS | TCP_WINDOW_CLAMP
            )
    )
}

impl Stack {
    /// Undoes [`seize`](Self::seize).
    pub(crate) fn relinquish(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        socket.rejoin_kernel_sets();
        socket.share.iter().for_each(Share::disown);
        socket.notify_sleepers(FAILED);
    }

    /// Gives the socket to the kernel now, unless the kernel refuses and `reason` can wait.
    pub(crate) fn hand_back(&mut self, id: SocketId, reason: Reason) {
        if !self.is_adopted(id) {
            return;
        }
        if reason == Reason::Closing {
            self.hand_back_to_close(id);
            self.run_pending();
        } else {
            self.hand_back_each([id], reason);
        }
    }

    fn hand_back_to_close(&mut self, id: SocketId) {
        // A process that shares the socket waits for this one to disown it, not for the watcher.
        if self.share_of(id).is_some() {
            self.try_hand_back(id, Reason::Closing);
            if !self.is_in_engine(id) || self.keep_past_close(id).is_some() {
                return;
            }
        }
        self.give_up(id, Reason::Closing, OnRefusal::LeaveToWatcher);
    }

    fn keep_past_close(&mut self, id: SocketId) -> Option<()> {
        let socket = self.sockets.get_mut(id)?;
        if socket.pinned_fd.is_none() {
            socket.pinned_fd = Some(HiddenFd::duplicate(socket.fd()).ok()?);
        }
        let Path::Stream(connection) = &mut socket.path else { return None };
        if !std::mem::replace(&mut connection.outlives_close, true) {
            self.pin(id);
        }
        Some(())
    }

    /// Gives the socket to the kernel, now or else as soon as the kernel takes it.
    pub(crate) fn try_hand_back(&mut self, id: SocketId, reason: Reason) {
        self.give_up(id, reason, OnRefusal::Postpone);
    }

    /// Hands a connection back before the program sets an option that the engine does not serve.
    pub(crate) fn hand_back_for_option(&mut self, id: SocketId, level: i32, name: i32) {
        if survives_rebuilding(level, name) {
            self.try_hand_back(id, Reason::SocketOption);
            self.run_pending();
        } else {
            self.hand_back(id, Reason::SocketOption);
        }
    }

    /// Hands the socket back before `shutdown`. Returns false if the kernel refuses it, in which
    /// case the `shutdown` is noted, and must not reach the frozen socket.
    pub(crate) fn hand_back_for_shutdown(&mut self, id: SocketId, how: i32) -> bool {
        if self.is_adopted(id) {
            self.try_hand_back(id, Reason::Closing);
            self.run_pending();
        }
        let path = self.sockets.get_mut(id).map(|socket| &mut socket.path);
        let Some(Path::Stream(connection)) = path else { return true };
        connection.shut_down_later(how);
        false
    }

    /// Gives the socket to the kernel for good.
    pub fn disable(&mut self, id: SocketId, reason: Reason) {
        self.hand_back(id, reason);
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.disable(reason);
        }
    }

    /// As [`disable`](Self::disable), and also for the connections that it will accept.
    pub(crate) fn disable_with_children(&mut self, id: SocketId, reason: Reason) {
        self.disable(id, reason);
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.candidacy.inherited_reason = Some(reason);
        }
    }

    /// Gives every socket to the kernel now.
    pub fn hand_back_all(&mut self, reason: Reason) {
        self.hand_back_each(self.sockets.ids(), reason);
    }

    fn hand_back_each(&mut self, ids: impl IntoIterator<Item = SocketId>, reason: Reason) {
        let mut refused = Vec::new();
        for id in ids {
            self.try_hand_back(id, reason);
            refused.extend(self.is_in_engine(id).then_some(id));
        }
        if !refused.is_empty() && !matches!(reason, Reason::Shared | Reason::Exiting) {
            self.insist(refused, reason);
        }
        self.run_pending();
    }

    /// Waits for the kernel to take connections that it has refused.
    #[cold]
    fn insist(&mut self, mut refused: Vec<SocketId>, reason: Reason) {
        // One call may come here for each of many sockets, and must not wait for each.
        let has_just_waited = Clock::exact() < self.timers.no_waiting_until;
        let until = Clock::exact() + if has_just_waited { 0 } else { PATIENCE };
        while !refused.is_empty() && Clock::exact() < until {
            // libc's sleeps are cancellation points.
            let _ = nanosleep(&PAUSE);
            refused.retain(|&id| {
                self.try_hand_back(id, reason);
                self.is_in_engine(id)
            });
        }
        for id in refused {
            self.give_up(id, reason, OnRefusal::LeaveToWatcher);
            self.timers.no_waiting_until = Clock::exact() + SECOND;
        }
    }

    fn is_in_engine(&self, id: SocketId) -> bool {
        matches!(self.sockets.get(id).map(|socket| &socket.path), Some(Path::Stream(_)))
    }

    fn give_up(&mut self, id: SocketId, reason: Reason, on_refusal: OnRefusal) {
        if !self.is_adopted(id) {
            return;
        }
        self.verify_descriptors(id);
        let _raised = self.host.raise();
        let mut is_pinned = false;
        let reason = match self.sockets.get(id).map(|socket| &socket.path) {
            Some(Path::Stream(connection)) => {
                is_pinned = connection.outlives_close;
                self.return_stream(id, reason, on_refusal)
            }
            Some(Path::Datagram(_)) => self.return_datagram(id, reason).then_some(reason),
            _ => None,
        };
        let Some(reason) = reason else { return };
        self.relinquish(id);
        self.note_hand_back(id, reason);
        if is_pinned {
            self.unpin(id);
        }
    }

    /// Counts a hand-back, and sets when the socket may be adopted again.
    fn note_hand_back(&mut self, id: SocketId, reason: Reason) {
        let now = self.clock.now();
        let Some(socket) = self.sockets.get_mut(id) else { return };
        if socket.counters.accelerated() {
            socket.counters.hand_backs.add(1);
            socket.counters.last_hand_back.set(reason);
            socket.counters.clear_queues();
            socket.counters.migrations.add((reason == Reason::Migrating).into());
            if self.host.settings().vma_options.logs_unserved_calls && reason.is_unserved_call() {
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
        candidacy.disabled |= matches!(reason, Reason::Closing | Reason::HandBackFailed);
        tracing::debug!(fd = ?socket.descriptors, reason = reason.name(), "handed back");
    }
}
