//! Giving a UDP socket back to the kernel, and seeing its unread datagrams to their reader.

use std::os::fd::BorrowedFd;

use shunt_stats::Reason;
use shunt_sys::realtime_nanos;

use super::draining::Draining;
use super::merge::date;
use super::peek::peek_with_time;
use super::queue::Queue;
use super::requeue::{Keep, requeue};
use super::{Datagram, Options, Parked, parked};
use crate::Host;
use crate::carrier::Context;
use crate::readiness::{READABLE, SHUT_DOWN};
use crate::socket::Socket;

impl Datagram {
    /// Whether the socket has been handed back, but has datagrams that the kernel lacks, or that
    /// the kernel must not overtake.
    #[inline]
    pub(crate) fn is_draining(&self) -> bool {
        self.draining.is_some()
    }

    /// Whether the socket is draining, and any other holder can find its datagrams.
    pub(crate) fn is_parked(&self) -> bool {
        self.parked().is_some()
    }

    /// All flows have been released, so from now on Shunt only serves the queued datagrams.
    pub(crate) fn start_draining(&mut self, socket: &mut Socket, cx: &mut Context) {
        socket.drops.sample(socket.descriptors.fd(), self.steering.groups().is_some());
        self.sample_drops(socket);
        self.steering.stop(socket, cx);
        self.destinations.clear();
        self.draining = Some(Box::new(Draining::new()));
    }

    /// Puts what a draining socket holds where the reader that `reason` suggests will find it.
    pub(crate) fn pass_on_unread(&mut self, socket: &mut Socket, reason: Reason, cx: &mut Context) {
        use Reason::*;
        match reason {
            // These readers may not come through Shunt.
            Passed | Stdio | AsyncIo | RawCalls | UnseenWaiter | Splice | UnusualCall => {
                self.requeue(socket, Keep::Everything, cx)
            }
            Seccomp => self.requeue(socket, Keep::Nothing, cx),
            _ => {}
        }
        if socket.holders.is_shared() || matches!(reason, Passed | Inherited) {
            self.park(socket, cx);
        }
    }

    /// Brings a draining socket up to date. Returns whether the kernel alone can serve it now, in
    /// which case the file of its parked datagrams is removed.
    pub(crate) fn is_drained(&mut self, socket: &mut Socket, cx: &mut Context) -> bool {
        let Some(draining) = &mut self.draining else { return false };
        draining.refill(&mut self.queue);
        let until = draining.copies_until;
        let is_watched = draining.is_watched && cx.network.is_open();
        if self.queue.is_empty() {
            socket.subscribers.unmark();
        }
        self.recheck_kernel(socket.fd());
        self.drop_second_copies_quietly(socket.fd());
        let overlaps = self.steering.groups().is_some_and(|it| it.overlaps());
        let is_drained = self.is_closing
            || self.queue.is_empty()
                && socket.fence_sends(cx).is_none()
                && !(overlaps && self.awaits_copies(socket.fd(), until, is_watched));
        self.parked().filter(|_| is_drained).inspect(|parked| parked.remove());
        is_drained
    }

    /// Whether the kernel may have, or get by `until`, copies of what the rings brought.
    fn awaits_copies(&self, fd: BorrowedFd<'_>, until: u64, is_watched: bool) -> bool {
        if self.kernel_events == READABLE {
            return peek_with_time(fd, &self.options).is_ok_and(|it| it.system_time < Some(until));
        }
        self.kernel_events & SHUT_DOWN == 0 && is_watched && realtime_nanos() < until
    }

    /// Puts a draining socket's datagrams where its other holders find them.
    pub(crate) fn park(&mut self, socket: &mut Socket, cx: &mut Context) {
        let Some(draining @ Draining { parked: None, .. }) = self.draining.as_deref_mut() else {
            return;
        };
        self.queue.amend(usize::MAX, |arrival| date(arrival, &mut cx.rings));
        let notes: Vec<_> =
            self.steering.groups().into_iter().flat_map(|it| it.notes().iter()).collect();
        let folder = cx.host.settings().stats_dir.as_deref();
        let parked = draining.park(folder, socket.fd(), &mut self.queue, &notes);
        // Without a name, only a holder that is yet to be forked could find them.
        let has_name = draining.parked.as_ref().is_some_and(Parked::has_name);
        if parked.is_err() || !has_name && socket.holders.is_shared() {
            self.requeue(socket, Keep::Everything, cx);
        }
    }

    /// Whether a child that is forked now could find the datagrams that are parked later.
    pub(crate) fn could_park_later(&self, host: &Host) -> bool {
        let folder = host.settings().stats_dir.as_deref();
        folder.is_some_and(|it| parked::could_create(it, self.options.receive_buffer))
    }

    /// What a forked child keeps of its parent's unread datagrams.
    pub(crate) fn take_parked(&mut self) -> Option<Box<Parked>> {
        self.draining.as_mut()?.parked.take().map(Box::new)
    }

    /// Starts serving the datagrams that another holder of the socket has left unread, if any has.
    pub(crate) fn take_up_parked(socket: &mut Socket, cx: &mut Context) -> Option<Box<Self>> {
        let parked = socket.holders.take_parked().or_else(|| cx.host.find_parked(socket.fd()))?;
        let options = Options::read(socket)?;
        let (mut draining, notes) = Draining::take_up(*parked);
        socket.read_blocking();
        draining.is_watched = cx.network.watch_socket(socket.id(), socket.fd());
        let mut datagram = Self::new(socket, options);
        notes.into_iter().for_each(|note| datagram.steering.groups_or_new().notes().add(note));
        draining.refill(&mut datagram.queue);
        datagram.draining = Some(Box::new(draining));
        let (id, subscribers) = (socket.id(), &mut socket.subscribers);
        if !subscribers.need_kernel() && subscribers.know_one_shots(false) {
            // A holder that shares the sets and is draining has taken the socket out already.
            let _ = subscribers.leave_kernel_sets();
            subscribers.take_over(id, datagram.readiness(), &mut cx.ready);
        } else if datagram.has_queued() {
            subscribers.mark_readable();
        }
        Some(datagram)
    }

    /// Something waits for a draining socket in the kernel, so its epoll entries must be there.
    pub(crate) fn return_interests(&self, socket: &mut Socket) {
        if self.is_draining() && socket.subscribers.is_served() {
            socket.subscribers.rejoin_kernel_sets();
            if self.has_queued() {
                socket.subscribers.mark_readable();
            }
        }
    }

    /// Gives the kernel's socket a draining one's datagrams, for a reader that Shunt cannot serve.
    pub(crate) fn requeue(&mut self, socket: &mut Socket, keep: Keep, cx: &mut Context) {
        requeue(self, socket.fd(), keep, cx);
        if self.queue.is_empty() {
            socket.subscribers.unmark();
        }
    }

    /// The socket is closing, so nobody will read what it holds, unless another process has it too.
    pub(crate) fn discard_if_unshared(&mut self, socket: &Socket) {
        if !socket.holders.is_shared() && !self.is_parked() {
            (self.queue, self.is_closing) = (Queue::default(), true);
            self.options.receive_buffer = 0;
        }
    }

    /// This process is letting go of a parked socket. The records stay for the other holders.
    pub(crate) fn abandon(&mut self, socket: &mut Socket, was_disabled: bool, cx: &mut Context) {
        // A forked holder is under Shunt, but another program may not be.
        let is_origin = self.draining.as_ref().is_some_and(|it| it.is_origin);
        if is_origin && (was_disabled || socket.holders.may_have_heirs()) {
            // The program that gets an epoll set does not know its entries, so only the kernel can.
            let is_awaited = socket.subscribers.sets().any(|set| set.inheritance().is_some());
            self.requeue(socket, if is_awaited { Keep::Order } else { Keep::Everything }, cx);
        }
        self.draining.iter_mut().for_each(|draining| draining.is_watched = false);
    }
}
