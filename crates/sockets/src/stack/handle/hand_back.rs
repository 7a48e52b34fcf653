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
use crate::carrier::Carrier;
use crate::carrier::stream::OnRefusal;
use crate::readiness::FAILED;
use crate::socket::Culprit;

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

    /// Whether it, or a connection that it accepts, is adopted or could yet be.
    pub fn may_leave_kernel(&self) -> bool {
        self.is(|socket| match socket.lifecycle().reason() {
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
        if self.is(|socket| socket.holders.is_shared()) {
            self.try_hand_back(Reason::Closing);
            let entry = self.stack.sockets.get_mut(self.id);
            let Some(entry) = entry.filter(|it| matches!(it.carrier, Carrier::Stream(_))) else {
                return;
            };
            if entry.socket.descriptors.keep_open() {
                if !mem::replace(&mut entry.outlives_close, true) {
                    entry.socket.descriptors.pin();
                }
                return;
            }
        }
        self.give_up(Reason::Closing, OnRefusal::LeaveToWatcher);
    }

    pub(crate) fn give_up(&mut self, reason: Reason, on_refusal: OnRefusal) {
        if !self.is_adopted() {
            return;
        }
        self.verify_descriptors();
        let _raised = self.stack.cx.host.raise();
        let returned =
            self.return_stream(reason, on_refusal).or_else(|| self.return_datagram(reason));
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
