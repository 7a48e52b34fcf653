//! A stack's connections to peers on this host: their calls, and noticing what their peers write.
//!
//! A readiness call looks at the rings of the connections that have lately been busy. Any other ring,
//! and one for which a thread sleeps, is *armed*: its writer rings the stack's doorbell.

use std::mem;

use shunt_stats::Reason;
use smallvec::SmallVec;

use super::Stack;
use super::table::Entry;
use crate::carrier::local::{Effect, LocalConnection, effect_of};
use crate::carrier::stream::kernel_unread;
use crate::carrier::{Carrier, Context};
use crate::lifecycle::Event;
use crate::readiness::READABLE;
use crate::socket::options::OptionName;
use crate::socket::{Culprit, Socket};
use crate::{Direction, Progress, RecvRequest, SendRequest, SocketId, Transfer};

/// A poll looks at no more rings than this, however many connections are busy.
const MOST_POLLED: usize = 256;

/// One socket, whose methods do nothing unless it is adopted as such a connection.
pub(super) struct LocalHandle<'a> {
    pub(super) stack: &'a mut Stack,
    pub(super) id: SocketId,
}

impl LocalHandle<'_> {
    #[inline(always)]
    fn parts(&mut self) -> Option<(&mut LocalConnection, &mut Socket, &mut Context)> {
        let Entry { carrier, socket, .. } = self.stack.sockets.get_mut(self.id)?;
        Some((carrier.local()?, socket, &mut self.stack.cx))
    }

    pub(super) fn exists(&mut self) -> bool {
        self.parts().is_some()
    }

    fn try_hand_back(&mut self, reason: Option<Reason>) {
        reason.inspect(|&reason| self.stack.socket(self.id).try_hand_back(reason));
    }

    /// Serves a receive that is not unusual.
    #[inline(never)]
    pub(super) fn receive(mut self, request: &mut RecvRequest<'_>) -> Progress {
        request.set_goal(1);
        self.stack.poll();
        let (mut is_by_kernel, mut is_empty_read, mut reports_unread) = (false, false, false);
        if let Some((connection, socket, cx)) = self.parts() {
            reports_unread = connection.reports_unread;
            is_empty_read = request.pieces.remaining == 0 && connection.unread(socket.fd()) != 0;
            match connection.read(request, socket, cx) {
                Ok(0) if !connection.is_leaving() => {}
                Ok(len) => {
                    is_by_kernel = len != 0 && !connection.is_leaving();
                    self.follow_peer();
                }
                Err(reason) => self.stack.socket(self.id).hand_back(reason),
            }
        }
        let Some(Entry { carrier, socket, .. }) = self.stack.sockets.get_mut(self.id) else {
            return Progress::Kernel;
        };
        let moved = request.transferred();
        let may_wait = !socket.options.nonblocking && !request.has(libc::MSG_DONTWAIT);
        if moved != 0 || is_empty_read {
            request.put_no_details();
            if reports_unread {
                let fd = socket.fd();
                let left =
                    carrier.local().map_or_else(|| kernel_unread(fd), |it| it.left_to_read(fd));
                request.put_details(0, |it| {
                    it.add(libc::SOL_TCP, libc::TCP_CM_INQ, &left.to_ne_bytes())
                });
            }
        }
        if moved >= request.goal || is_empty_read || moved != 0 && !may_wait {
            if !is_by_kernel {
                return socket.received(request, moved);
            }
            socket.count_kernel(Direction::Receive, Ok(moved), request.is_traffic().into());
            return Progress::Done(Ok(moved));
        }
        match carrier.local() {
            None if moved == 0 => Progress::Kernel,
            // The program may have been told that it is readable.
            Some(it) if !may_wait && moved == 0 && request.pieces.remaining != 0 => {
                if it.awaits_return(self.stack.cx.clock.latest()) {
                    return Progress::Again;
                }
                socket.stalled(Direction::Receive, moved, request.flags)
            }
            _ => socket.stalled(Direction::Receive, moved, request.flags),
        }
    }

    /// Serves a send. One that it leaves to the kernel must [give way](Self::give_way) first.
    #[inline(never)]
    pub(super) fn send(mut self, request: &mut SendRequest<'_>) -> Progress {
        if request.is_unusual() || request.to.is_invalid() || !request.control.is_empty() {
            let reason = super::handle::unusual(request.flags);
            self.stack.socket(self.id).hand_back_for(reason, request.culprit());
            return Progress::Kernel;
        }
        self.stack.poll();
        let Some((connection, socket, cx)) = self.parts() else { return Progress::Kernel };
        let (progress, reason) = connection.send(socket, request, cx);
        if reason.is_some() {
            shunt_sys::panics::having_moved(request.transferred(), || self.try_hand_back(reason));
        }
        progress
    }

    /// The kernel is about to be given a call on the socket, which may send.
    #[cold]
    pub(super) fn give_way(mut self) {
        self.parts().into_iter().for_each(|(connection, socket, _)| connection.give_way(socket));
    }

    /// The program is about to change an option.
    pub(super) fn prepare_for(self, option: OptionName) {
        match effect_of(option) {
            Effect::Nothing => {}
            Effect::Room => self.give_way(),
            Effect::Unserved => self
                .stack
                .socket(self.id)
                .hand_back_for(Reason::SocketOption, Culprit::Option(option)),
        }
    }

    /// It is joining a set on which a thread sleeps already.
    #[cold]
    pub(super) fn arm(mut self) {
        self.parts().into_iter().for_each(|(connection, ..)| connection.set_armed(true));
    }

    #[cold]
    fn follow_peer(&mut self) {
        let reason =
            self.parts().and_then(|(connection, socket, _)| connection.follow_peer(socket));
        self.try_hand_back(reason);
    }

    /// Its kernel socket has had an event.
    pub(super) fn follow_kernel(mut self) {
        let reason = self.parts().and_then(|(it, socket, cx)| it.follow_kernel(socket, cx));
        self.try_hand_back(reason);
    }

    /// Makes sure that its next bytes are noticed, and acts on all that its peer has done so far. If it
    /// `is_busy`, polls look at its ring from now on.
    pub(super) fn review(mut self, is_busy: bool) {
        let Some((connection, socket, cx)) = self.parts() else { return };
        if is_busy && !connection.is_polled && cx.local.polled.len() < MOST_POLLED {
            connection.is_polled = true;
            cx.local.polled.push(socket.id());
        }
        connection.set_armed(!connection.is_polled || socket.subscribers.has_sleepers());
        if connection.has_news() {
            socket.notify(READABLE, &mut cx.ready);
        }
        self.follow_peer();
    }

    /// The service thread's check. Returns whether that has taken long.
    #[inline(never)]
    pub(super) fn visit(mut self, watcher: i32, now: u64) -> bool {
        let Some((connection, socket, cx)) = self.parts() else { return false };
        let (id, visited) = (socket.id(), connection.visit(socket, (watcher, now), cx));
        if visited == Ok(true) && mem::take(&mut connection.is_polled) {
            cx.local.polled.retain(|&other| other != id);
        }
        let judged = visited.and_then(|_| connection.follow_rules(socket, cx));
        let reason = judged.err().filter(|_| !connection.is_leaving());
        self.try_hand_back(reason);
        LocalHandle { stack: self.stack, id }.review(false);
        judged != Ok(false) || visited != Ok(true) || !self.exists()
    }

    /// Its unread bytes are about to be needed in the kernel, by a reader that Shunt does not serve.
    pub(super) fn recall(mut self) {
        self.parts()
            .into_iter()
            .for_each(|(_, socket, cx)| _ = cx.local.recalled.insert(socket.id()));
    }

    /// The program is closing it. Returns false if another process may yet read its unread bytes.
    pub(super) fn prepare_to_close(mut self) -> bool {
        let Some((connection, socket, cx)) = self.parts() else { return true };
        if socket.holders.is_shared() || cx.local.recalled.contains(&socket.id()) {
            cx.local.recalled.insert(socket.id());
            return false;
        } else if connection.discard_unread() {
            shunt_local::reset_at_close(socket.fd());
        }
        true
    }

    /// Lets the next hand-back go without the unread bytes.
    pub(super) fn discard_unread(mut self) {
        self.parts().map(|(connection, ..)| connection.discard_unread());
    }

    /// Advances its hand-back, and returns whether that is still waiting for the peer.
    pub(super) fn awaits_peer(mut self) -> bool {
        if self.parts().is_none_or(|(connection, ..)| !connection.is_leaving()) {
            return false;
        }
        // The peer may be in this stack, or may be waiting for it in the same way.
        self.stack.poll();
        let awaits = self.parts().is_some_and(|(it, socket, cx)| it.awaits_peer(socket, cx));
        if !awaits {
            self.follow_peer();
        }
        awaits
    }

    /// Returns `reason` once the kernel has the socket. Until then it is leaving, and nothing waits here.
    #[inline(never)]
    pub(super) fn hand_back(self, reason: Reason) -> Option<Reason> {
        let Entry { carrier, socket, .. } = self.stack.sockets.get_mut(self.id)?;
        let cx = &mut self.stack.cx;
        if !carrier.local()?.leave(socket, cx) {
            socket.apply(Event::HandBackRefused(reason), cx.clock.now());
            return None;
        }
        let Carrier::Local(connection) = mem::replace(carrier, Carrier::Kernel) else {
            return None;
        };
        connection.finish(socket, cx);
        Some(reason)
    }
}

/// All such connections of a stack.
pub(super) struct LocalPoller<'a>(pub(super) &'a mut Stack);

impl LocalPoller<'_> {
    #[inline(always)]
    fn each_polled(self, mut work: impl FnMut(&mut LocalConnection, &Socket) -> bool) {
        let Stack { sockets, cx, .. } = self.0;
        for &id in &cx.local.polled {
            if let Some(Entry { carrier: Carrier::Local(connection), socket, .. }) =
                sockets.get_mut(id)
                && work(connection, socket)
            {
                socket.notify(READABLE, &mut cx.ready);
            }
        }
    }

    /// Tells whoever waits for a busy connection of its new bytes.
    pub(super) fn poll(self) {
        self.each_polled(|connection, _| connection.has_news());
    }

    /// Arms the rings for which a thread is about to sleep, or all of them. The caller then polls.
    pub(super) fn arm(self, is_all: bool) {
        self.each_polled(|connection, socket| {
            if is_all || socket.subscribers.has_sleepers() {
                connection.set_armed(true);
            }
            false
        });
    }

    /// A thread is awake again, so some peers need no longer ring.
    pub(super) fn disarm(self) {
        self.each_polled(|connection, socket| {
            if !socket.subscribers.has_sleepers() {
                connection.set_armed(false);
            }
            false
        });
    }

    pub(super) fn answer_doorbell(self) {
        let mut rung = SmallVec::<[SocketId; 16]>::new();
        let doubted = self.0.cx.local.answer(&mut rung);
        rung.into_iter().for_each(|id| LocalHandle { stack: self.0, id }.review(true));
        doubted.into_iter().for_each(|id| LocalHandle { stack: self.0, id }.review(false));
    }
}
