//! One socket in its stack: what the program's calls on it do.
//!
//! A handle joins a socket's parts to each other and to the poll loop. The rules are theirs: the
//! lifecycle decides when it is adopted, its carrier moves its data, and its subscribers wait.

mod adoption;
mod calls;
mod control;
mod hand_back;
mod reader;
mod sharing;

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use shunt_stats::Reason;
use shunt_sys::{Errno, Result, raw};

pub use self::adoption::{Adoption, NewRule};
pub(super) use self::calls::unusual;
pub(crate) use self::reader::Reader;
use super::Stack;
use super::local::LocalHandle;
use super::table::Entry;
use crate::EpollSet;
use crate::carrier::datagram::{Datagram, Trial};
use crate::carrier::stream::Connection;
use crate::carrier::{Carrier, Context};
use crate::readiness::{FAILED, READABLE};
use crate::socket::{Culprit, Socket};
use crate::{Direction, Origin, SleepList, SocketId, Transport, Waker};

/// A socket, and the locked stack that it is in.
pub struct SocketHandle<'a> {
    stack: &'a mut Stack,
    id: SocketId,
}

/// Stands for one call in the kernel. While it is out, no ring takes over its socket's input.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    stack: u8,
    id: SocketId,
    generation: u32,
    trial: Option<Trial>,
    is_traffic: bool,
}

impl Ticket {
    /// The stack and the socket to return it to.
    pub fn place(self) -> (u8, SocketId) {
        (self.stack, self.id)
    }

    /// Says whether the call's bytes count as traffic.
    pub fn counting(self, is_traffic: bool) -> Self {
        Self { is_traffic, ..self }
    }
}

/// What the kernel did under a [`Ticket`].
#[derive(Clone, Copy, Debug)]
pub enum KernelCall {
    /// It moved data.
    Transfer {
        /// Which way.
        direction: Direction,
        /// The bytes, or the error.
        result: Result<usize>,
        /// How many messages those bytes were.
        messages: u32,
    },
    /// It was asked to connect.
    Connected {
        /// What it answered.
        result: Result<usize>,
        /// Where to, if that was an Internet address.
        to: Option<SocketAddr>,
    },
    /// Something else.
    Other,
}

impl<'a> SocketHandle<'a> {
    #[inline(always)]
    pub(super) fn new(stack: &'a mut Stack, id: SocketId) -> Self {
        Self { stack, id }
    }

    /// A copy for a cold call, so that this one can stay in registers.
    #[inline(always)]
    pub fn reborrow(&mut self) -> SocketHandle<'_> {
        self.stack.socket(self.id)
    }

    #[inline(always)]
    fn parts(&mut self) -> Option<(&mut Carrier, &mut Socket, &mut Context)> {
        let Entry { carrier, socket, .. } = self.stack.sockets.get_mut(self.id)?;
        Some((carrier, socket, &mut self.stack.cx))
    }

    #[inline(always)]
    pub(crate) fn get(&mut self) -> Option<&mut Socket> {
        self.parts().map(|(_, socket, _)| socket)
    }

    #[inline(always)]
    fn is(&self, test: impl FnOnce(&Socket) -> bool) -> bool {
        self.stack.sockets.get(self.id).is_some_and(|entry| test(&entry.socket))
    }

    /// Runs `work` if it is an adopted connection.
    #[inline(always)]
    pub(crate) fn with_stream<T>(
        &mut self,
        work: impl FnOnce(&mut Connection, &mut Socket, &mut Context) -> T,
    ) -> Option<T> {
        let (carrier, socket, cx) = self.parts()?;
        Some(work(carrier.stream()?, socket, cx))
    }

    /// Runs `work` if it is a UDP socket that Shunt serves.
    #[inline(always)]
    pub(crate) fn with_datagram<T>(
        &mut self,
        work: impl FnOnce(&mut Datagram, &mut Socket, &mut Context) -> T,
    ) -> Option<T> {
        let (carrier, socket, cx) = self.parts()?;
        Some(work(carrier.datagram()?, socket, cx))
    }

    /// The calls on it that apply if its peer is on this host.
    #[inline(always)]
    fn local(&mut self) -> LocalHandle<'_> {
        LocalHandle { stack: self.stack, id: self.id }
    }

    /// Runs `check` on an adopted connection, and tries a hand-back for any reason that it finds.
    pub(super) fn check_stream(
        &mut self,
        check: impl FnOnce(&mut Connection, &mut Socket, &mut Context) -> Option<Reason>,
    ) {
        self.with_stream(check).flatten().inspect(|&reason| self.try_hand_back(reason));
    }

    /// Whether Shunt serves its calls.
    #[inline]
    pub fn is_adopted(&self) -> bool {
        self.stack.is_adopted(self.id)
    }

    /// What a connection accepted from this listener starts as.
    pub fn child(&mut self) -> Option<(Transport, Origin)> {
        self.get().map(|it| (it.transport(), Origin::Accepted(it.children_reason, it.ring_choice)))
    }

    /// The descriptors that name it.
    pub fn descriptors(&mut self) -> &[RawFd] {
        self.get().map_or(&[], |socket| socket.descriptors.numbers())
    }

    /// `fd` now names the socket too.
    pub fn add_descriptor(&mut self, fd: RawFd) {
        self.get().into_iter().for_each(|socket| socket.descriptors.add(fd));
    }

    /// `fd` is about to close. If it is the last, the kernel gets the socket in order to close it.
    pub fn remove_descriptor(&mut self, fd: RawFd) {
        let Some(Socket { descriptors, subscribers, holders, .. }) = self.get() else { return };
        let is_last = descriptors.numbers().iter().all(|&other| other == fd);
        if is_last && !holders.is_shared() {
            subscribers.forget(None);
        }
        if is_last && !(descriptors.is_pinned() && descriptors.keep_open()) {
            self.close();
        } else if subscribers.were_added_with(fd) {
            // The kernel keeps such an entry, but only this number could remove or restore it.
            self.disable_for_epoll();
        }
        let Some((carrier, socket, cx)) = self.parts() else { return };
        let is_live = matches!(carrier, Carrier::Datagram(_) | Carrier::Local(_));
        let was_watched = is_live && socket.fd().as_raw_fd() == fd;
        socket.descriptors.remove(fd);
        socket.publish_names();
        // An epoll entry that was made with `fd` would outlive it, and could then never be removed.
        if was_watched {
            cx.network.unwatch_socket(raw::program_fd(fd).as_fd());
            let events = carrier.local().map_or(READABLE, |it| it.follow_descriptors(socket));
            if !cx.network.watch_socket_for(socket.id(), socket.fd(), events) {
                self.hand_back(Reason::NoResources);
            }
        }
    }

    /// Keeps its number and its connection for a call that is about to wait.
    #[inline]
    pub fn pin(&mut self) {
        let Some(socket) = self.get() else { return };
        socket.descriptors.pin();
        if socket.waiters.audit.note_wait() {
            self.reborrow().audit_blocking();
        }
    }

    /// Undoes [`pin`](Self::pin).
    #[inline]
    pub fn unpin(&mut self) {
        let Some(socket) = self.get() else { return };
        socket.descriptors.unpin();
        if socket.descriptors.is_closed() {
            self.reborrow().close();
        }
    }

    #[cold]
    fn close(&mut self) {
        self.with_datagram(|it, socket, cx| {
            it.discard_if_unshared(socket);
            socket.fence_sends(cx);
        });
        self.parts().into_iter().for_each(|(_, socket, cx)| socket.note_end(cx));
        self.stack.cx.rings.disown_fences(self.id);
        self.stack.cx.rings.forecast().note_member(self.id, None);
        self.stack.cx.local.cancel_meeting(self.id);
        let was_disabled = self.is(|socket| socket.lifecycle().is_disabled());
        self.hand_back(Reason::Closing);
        self.leave_share(was_disabled);
        self.stack.cx.rings.close_paced(self.id);
        if !self.is(|socket| socket.descriptors.is_pinned()) {
            self.stack.sockets.remove(self.id);
        }
    }

    /// `fd` no longer names the socket. If nothing else does, the kernel closes it now.
    pub fn lose_descriptor(&mut self, fd: RawFd) {
        self.detach_descriptor(fd);
        self.finish_unseen_close();
    }

    /// Completes any `close` that Shunt has missed. Returns whether the socket is still open.
    pub fn catch_up_with_closes(&mut self) -> bool {
        self.verify_descriptors();
        self.finish_unseen_close();
        self.get().map(|socket| socket.holders.notice_arrivals(socket.descriptors.fd())).is_some()
    }

    /// Drops the descriptors that no longer name the socket. This hands nothing back, but has the
    /// next hand-back complete a `shutdown` that was made without libc.
    fn verify_descriptors(&mut self) {
        let stale = self.get().map(|socket| socket.descriptors.stale());
        stale.into_iter().flatten().for_each(|fd| self.detach_descriptor(fd));
        self.with_stream(|it, socket, _| it.note_unseen_shutdown(socket));
    }

    fn detach_descriptor(&mut self, fd: RawFd) {
        self.stack.cx.host.untrack(fd);
        let Some((carrier, socket, cx)) = self.parts() else { return };
        tracing::debug!(fd, "closed without passing through Shunt");
        socket.descriptors.remove(fd);
        socket.descriptors.has_unseen_close = true;
        if let Some(&survivor) = socket.descriptors.numbers().first() {
            // The kernel keeps an epoll entry until the last descriptor closes.
            if socket.subscribers.were_added_with(fd) {
                socket.subscribers.rename(fd, survivor);
                socket.disable(Reason::Epoll);
            }
            carrier.local().map(|connection| connection.follow_descriptors(socket));
            return socket.publish_names();
        }
        socket.subscribers.forget(None);
        let fetched = match carrier {
            Carrier::Stream(connection) => cx.host.watch().fetch_socket(connection.stream()),
            Carrier::Local(_) => cx.host.watch().fetch_local(socket.inode()),
            Carrier::Datagram(datagram) => return datagram.discard_if_unshared(socket),
            Carrier::Kernel => return,
        };
        let complain = |error: &_| tracing::error!("cannot recover descriptor {fd}: {error}");
        socket.descriptors.set_spare(fetched.inspect_err(complain).ok());
    }

    fn finish_unseen_close(&mut self) {
        let Some(socket) = self.get() else { return };
        if !std::mem::take(&mut socket.descriptors.has_unseen_close) {
        } else if socket.descriptors.is_closed() {
            self.close();
        } else if socket.lifecycle().is_disabled() || !socket.descriptors.is_reachable() {
            self.hand_back(Reason::RawCalls);
        }
    }

    /// What `poll` would report; `None` if it is on the kernel.
    #[inline(always)]
    pub fn readiness(&mut self) -> Option<u32> {
        self.reviewed(u32::MAX, |_| {})
    }

    /// As [`readiness`](Self::readiness), for a program that waits with `poll` for the `wanted`
    /// events. Others may be missing.
    #[inline(always)]
    pub fn poll(&mut self, wanted: u32) -> Option<u32> {
        self.reviewed(wanted, |socket| socket.waiters.note_poll())
    }

    /// Shows the socket to `visit`, and returns its readiness. It leaves `errno` alone.
    #[inline(always)]
    fn reviewed(&mut self, wanted: u32, visit: impl FnOnce(&mut Socket)) -> Option<u32> {
        let mut entry = self.stack.sockets.get_mut(self.id)?;
        if entry.is_draining() {
            self.stack.review_draining(self.id);
            entry = self.stack.sockets.get_mut(self.id)?;
        }
        let events = entry.readiness(wanted, self.stack.cx.ready.announced());
        visit(&mut entry.socket);
        events
    }

    /// Has `waker` woken when it gains any of `events` or changes path. If it is on the kernel,
    /// `sleep` gets its descriptor.
    pub fn enlist(&mut self, waker: &'static Waker, events: u32, sleep: Option<&mut SleepList>) {
        let Some((carrier, socket, _)) = self.parts() else { return };
        socket.subscribers.enlist(waker, events);
        if let (Carrier::Kernel, Some(sleep)) = (carrier, sleep) {
            sleep.watch_socket(socket.fd().as_raw_fd(), events as i16);
        }
    }

    /// Undoes [`enlist`](Self::enlist).
    pub fn delist(&mut self, waker: &'static Waker) {
        self.get().into_iter().for_each(|socket| socket.subscribers.delist(waker));
    }

    /// A call that may block is about to use it in the kernel.
    #[inline]
    pub fn enter_kernel(&mut self) -> Ticket {
        let (stack, id, mut generation, mut trial) = (self.stack.index, self.id, 0, None);
        if let Some(entry) = self.stack.sockets.get_mut(id) {
            entry.socket.enter_kernel();
            (generation, trial) =
                (entry.generation, entry.carrier.datagram().and_then(|it| it.take_trial()));
            if entry.carrier.local().is_some() {
                self.local().give_way();
            }
        }
        Ticket { stack, id, generation, trial, is_traffic: true }
    }

    /// The program is about to `connect`. `None` if that cannot change the socket.
    pub fn enter_connect(&mut self, to: Option<SocketAddr>) -> Option<Ticket> {
        if self.is_adopted() {
            self.catch_up_with_closes();
        }
        match self.parts()?.0 {
            Carrier::Stream(_) | Carrier::Local(_) if to.is_some() => return None,
            Carrier::Stream(_) | Carrier::Local(_) => {
                self.local().discard_unread();
                self.hand_back_for(Reason::UnusualCall, Culprit::Named("AF_UNSPEC"))
            }
            _ => self.release_now(|it, socket, cx| it.relearn(socket, cx)),
        }
        if to.is_none() {
            self.get()?.history.note_disconnect();
        }
        Some(self.enter_kernel())
    }

    /// The call is over. Returns the socket's descriptor if its addresses may have changed.
    #[inline(always)]
    pub fn leave_kernel(&mut self, ticket: Ticket, call: KernelCall) -> Option<RawFd> {
        let entry =
            self.stack.sockets.get_mut(self.id).filter(|it| it.generation == ticket.generation)?;
        let socket = &mut entry.socket;
        socket.leave_kernel();
        match call {
            KernelCall::Transfer { direction, result, messages } => {
                let messages = if ticket.is_traffic { messages } else { 0 };
                socket.count_kernel(direction, result, messages);
                let _ = result.inspect(|&len| socket.warm_up(direction, messages, len));
                let trial = ticket.trial.filter(|_| result.is_ok());
                if entry.carrier.datagram()?.follow_call(socket, trial) {
                    self.check_datagram(Datagram::reread);
                }
                if direction == Direction::Send && self.is(|it| it.timestamping.is_some()) {
                    // Its stamps must be queued ahead of the next send's.
                    let errors = libc::EPOLLERR as u32;
                    self.release(|it, socket, cx| it.note_kernel_events(socket, errors, cx));
                }
                self.check_datagram(|it, _, _| it.note_kernel_message());
                None
            }
            KernelCall::Connected { result: Ok(_) | Err(Errno::INPROGRESS | Errno::INTR), to } => {
                socket.remote = to;
                socket.descriptors.numbers().first().copied()
            }
            KernelCall::Connected { .. } | KernelCall::Other => None,
        }
    }

    /// Runs `check` on a UDP socket, and hands it back for any reason that it finds.
    fn check_datagram(
        &mut self,
        check: impl FnOnce(&mut Datagram, &mut Socket, &mut Context) -> Option<Reason>,
    ) {
        self.with_datagram(check).flatten().inspect(|&reason| self.hand_back(reason));
    }
}

/// Its part in epoll sets and in other waits, for those who visit every socket.
impl SocketHandle<'_> {
    /// Whether it is a member of `set`.
    pub fn is_in(&mut self, set: &EpollSet) -> bool {
        self.get().is_some_and(|socket| socket.subscribers.is_in(set))
    }

    /// The last descriptor of `set` is closing.
    pub fn forget_set(&mut self, set: &EpollSet) {
        if self.is_in(set) {
            self.leave_set(set);
        }
    }

    /// The threads that wait are short of cores. Every socket goes to the kernel, because one that
    /// stayed would still be preempted with the stack's lock held. Members of epoll sets stay, since
    /// one sleep can serve many of them, unless `is_relay` says that sleeps are seen not to.
    pub fn leave_crowd(&mut self, is_relay: bool) {
        let is_in_set = self.is(|it| it.subscribers.sets().len() != 0);
        if self.is_adopted()
            && !self.stack.cx.host.settings().keep_crowded
            && (is_relay || !is_in_set)
            && self.is(|it| !it.lifecycle().is_immediate())
        {
            self.try_hand_back(Reason::Crowded);
            self.stack.run_pending();
        }
    }

    /// Whether it has something to read, if it wakes `waker`.
    pub fn has_input_for(&mut self, waker: &Waker) -> Option<bool> {
        self.get().filter(|socket| socket.subscribers.wakes(waker))?;
        Some(self.readiness().unwrap_or(0) & (READABLE | FAILED) != 0)
    }
}
