//! Giving a UDP socket back to the kernel, and seeing its unread datagrams to their reader.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{EventfdFlags, eventfd};
use shunt_device::Protocol;
use shunt_stats::Reason;
use shunt_sys::{HiddenFd, realtime_nanos};

use super::draining::Draining;
use super::groups::Groups;
use super::options::Options;
use super::peek::peek_with_time;
use super::queue::Queue;
use super::requeue::{Keep, requeue};
use super::{Datagram, Parked, SHUT_DOWN, parked};
use crate::interest::READABLE;
use crate::replay::{Replay, namespace_of};
use crate::share::{OwnedElsewhere, Share};
use crate::socket::{Path, Socket};
use crate::{Host, SocketId, Stack, Transport};

impl Datagram {
    /// Brings a draining socket up to date. Returns whether the kernel alone can serve it now.
    fn is_drained(&mut self, fd: BorrowedFd<'_>, has_network: bool) -> bool {
        let Some(draining) = &mut self.draining else { return false };
        draining.refill(&mut self.queue);
        draining.marker.take_if(|_| self.queue.is_empty());
        let (until, is_watched) = (draining.copies_until, draining.is_watched && has_network);
        self.recheck_kernel(fd);
        self.drop_second_copies_quietly(fd);
        let awaits_copies = || match self.kernel_events {
            0 => is_watched && realtime_nanos() < until,
            READABLE => {
                peek_with_time(fd, &self.options).is_ok_and(|it| it.system_time < Some(until))
            }
            events => events & SHUT_DOWN == 0 && is_watched && realtime_nanos() < until,
        };
        self.is_closing
            || self.queue.is_empty()
                && !(self.groups.as_ref().is_some_and(|it| it.overlaps()) && awaits_copies())
    }
}

impl Socket {
    fn draining(&self) -> Option<&Draining> {
        if let Path::Datagram(datagram) = &self.path { datagram.draining.as_ref() } else { None }
    }

    /// Whether it has been handed back, but has datagrams that the kernel lacks.
    #[inline]
    pub(crate) fn is_draining(&self) -> bool {
        self.draining().is_some()
    }

    /// Whether it is draining, and any other holder can find what it has.
    pub(crate) fn is_parked(&self) -> bool {
        self.draining().is_some_and(Draining::is_parked)
    }

    /// What stands for its unread datagrams in the kernel's epoll sets.
    pub(crate) fn marker(&self) -> Option<&HiddenFd> {
        self.draining()?.marker.as_ref()
    }

    /// Has the kernel's sets, where its entries are, report that it holds datagrams.
    fn mark_unread(&mut self) {
        let Some(Datagram { draining: Some(draining), queue, .. }) = self.datagram() else {
            return;
        };
        if !queue.is_empty() {
            draining.marker = eventfd(1, EventfdFlags::CLOEXEC).and_then(HiddenFd::new).ok();
            self.marker().inspect(|marker| self.interests.iter().for_each(|it| it.mark(marker)));
        }
    }

    /// What a forked child keeps of its parent's unread datagrams.
    pub(crate) fn inherit_parked(&mut self) {
        let parked = self.datagram().and_then(|it| it.draining.as_mut()?.take_parked());
        self.parked = parked.map(Box::new).or(self.parked.take());
    }

    /// Whether its epoll entries are Shunt's to serve.
    #[inline]
    pub(crate) fn serves_interests(&self) -> bool {
        self.is_adopted() && self.draining().is_none_or(|draining| !draining.is_in_kernel_sets)
    }
}

impl Host {
    /// Whether some socket's unread datagrams wait for a new holder.
    pub fn has_parked_datagrams(&self) -> bool {
        self.settings().stats_dir.as_deref().is_some_and(parked::any_is_parked)
    }

    /// What kind of socket `fd` is, if another process has left unread datagrams for it.
    pub fn parked_transport(&self, fd: BorrowedFd<'_>) -> Option<Transport> {
        let transport = self
            .has_parked_datagrams()
            .then(|| Transport::ask(fd))?
            .filter(|it| it.protocol == Protocol::Udp)?;
        self.find_parked(fd).map(|_| transport)
    }

    fn find_parked(&self, fd: BorrowedFd<'_>) -> Option<Parked> {
        Parked::find(self.settings().stats_dir.as_deref()?, fd).ok()
    }

    /// Removes what was parked for sockets that have closed since.
    pub fn sweep_parked_datagrams(&self) {
        use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let namespace = socket.and_then(|it| namespace_of(shunt_sys::Transient::from(it).as_fd()));
        if let (Some(stats_dir), Ok(namespace)) = (&self.settings().stats_dir, namespace) {
            parked::sweep(stats_dir, namespace);
        }
    }
}

impl Stack {
    /// Gives the kernel the socket's flows. Returns false if it had them already.
    ///
    /// The socket may stay [draining](Socket::is_draining).
    pub(crate) fn return_datagram(&mut self, id: SocketId, reason: Reason) -> bool {
        let was_carried = self.datagram(id).is_some_and(|datagram| datagram.draining.is_none());
        if was_carried {
            self.finish_sends(id);
            self.unsteer_all(id);
            self.release_filter_guard(id);
            let Some(datagram) = self.datagram(id) else { return false };
            datagram.destinations.clear();
            datagram.draining = Some(Draining::new());
            if self.is_drained(id) {
                self.end_draining(id);
                return true;
            }
        }
        use Reason::*;
        // These readers may not come through Shunt.
        if matches!(reason, Passed | Stdio | AsyncIo | RawCalls | UnseenWaiter)
            || matches!(reason, Splice | UnusualCall | Seccomp)
        {
            self.requeue_unread(
                id,
                if reason == Seccomp { Keep::Nothing } else { Keep::Everything },
            );
        }
        let is_shared = self.sockets.get(id).is_some_and(|socket| socket.share.is_some());
        if is_shared || matches!(reason, Passed | Inherited) {
            self.park_unread(id);
        }
        was_carried
    }

    fn is_drained(&mut self, id: SocketId) -> bool {
        let Some(socket) = self.sockets.get_mut(id) else { return false };
        let (fd, has_network) = (socket.fd(), self.network.is_some());
        socket.datagram().is_some_and(|datagram| datagram.is_drained(fd, has_network))
    }

    fn end_draining(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        socket.path = Path::Kernel;
        let fd = socket.fd();
        self.unwatch_kernel_side(fd);
    }

    /// Leaves a draining socket to the kernel if it has nothing left that the kernel lacks.
    #[cold]
    pub(crate) fn review_draining(&mut self, id: SocketId) {
        if self.is_drained(id) {
            self.sockets.get(id).and_then(Socket::draining).inspect(|draining| draining.finish());
            self.stop_serving(id);
        }
    }

    fn stop_serving(&mut self, id: SocketId) {
        self.end_draining(id);
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.rejoin_kernel_sets();
            socket.notify_sleepers(crate::interest::FAILED);
        }
    }

    /// Puts a draining socket's datagrams where its other holders find them.
    pub(crate) fn park_unread(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Some(Datagram { draining: Some(draining), queue, groups, .. }) = socket.datagram()
        else {
            return;
        };
        if draining.is_parked() {
            return;
        }
        let ports = &mut self.ports;
        queue.amend(usize::MAX, |arrival| super::order::date(arrival, ports));
        let notes: Vec<_> = groups.iter_mut().flat_map(|it| it.notes().iter()).collect();
        let parked = draining.park(self.host.settings().stats_dir.as_deref(), fd, queue, &notes);
        // Without a name, only a holder that is yet to be forked could find them.
        let has_name = draining.parked().is_some_and(Parked::has_name);
        if parked.is_err() || !has_name && socket.share.is_some() {
            self.requeue_unread(id, Keep::Everything);
        }
    }

    /// Lets a child that is about to be forked have what the socket holds, now or later.
    pub(crate) fn bequeath_unread(&mut self, id: SocketId) {
        let stats_dir = self.host.settings().stats_dir.as_deref();
        let Some(buffer) = self.datagram(id).map(|it| it.receive_buffer()) else { return };
        if !stats_dir.is_some_and(|it| parked::could_create(it, buffer)) {
            self.hand_back(id, Reason::Shared);
        }
        self.park_unread(id);
    }

    /// Gets hold of what another process has parked, while this one can still reach the file.
    /// If that process has the socket adopted, wait for its hand-back and call again.
    pub fn secure_parked(&mut self, id: SocketId) -> Option<OwnedElsewhere> {
        let is_udp = |socket: &&mut Socket| socket.transport.protocol == Protocol::Udp;
        let socket = self.sockets.get_mut(id).filter(is_udp).filter(|it| it.unclaimed)?;
        let (fd, share) = (socket.fd(), socket.share.as_mut()?);
        if let Some(owner) = share.ask_owner() {
            return Some(owner);
        }
        socket.parked = self.host.find_parked(fd).map(Box::new).or(socket.parked.take());
        share.leave();
        None
    }

    /// Starts serving the datagrams that another holder of the socket has left unread, if any has.
    pub fn take_up_parked(&mut self, id: SocketId) {
        let is_udp = |socket: &&mut Socket| socket.transport.protocol == Protocol::Udp;
        let Some(socket) = self.sockets.get_mut(id).filter(is_udp).filter(|it| !it.is_adopted())
        else {
            return;
        };
        let (fd, held) = (socket.fd(), socket.parked.take().filter(|it| !it.is_removed()));
        let Some(parked) = held.map(|it| *it).or_else(|| self.host.find_parked(fd)) else { return };
        let (mut draining, notes) = Draining::take_up(parked);
        let Ok(options) = Options::read(socket) else { return };
        socket.read_blocking();
        draining.is_in_kernel_sets =
            socket.interests.iter().any(|it| it.needs_kernel() || it.may_have_fired());
        if !draining.is_in_kernel_sets {
            // It is out of them already if the sets are shared with a holder that is draining.
            let _ = socket.leave_kernel_sets();
        }
        draining.is_watched = self.watch_kernel_side(id, fd);
        let mut datagram = Datagram::new(fd, options);
        notes
            .into_iter()
            .for_each(|note| datagram.groups.get_or_insert_with(Groups::new).notes().add(note));
        draining.refill(&mut datagram.queue);
        let serves_interests = !draining.is_in_kernel_sets;
        datagram.draining = Some(draining);
        self.sockets.get_mut(id).into_iter().zip([datagram]).for_each(|(socket, datagram)| {
            socket.path = Path::Datagram(datagram);
            if !serves_interests {
                socket.mark_unread();
            }
        });
        if serves_interests {
            self.take_over_interests(id);
        }
        self.review_draining(id);
    }

    /// Something waits for a draining socket in the kernel, so its epoll entries must be there.
    pub(crate) fn return_interests(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let Some(draining) = socket.datagram().and_then(|it| it.draining.as_mut()) else { return };
        if !std::mem::replace(&mut draining.is_in_kernel_sets, true) {
            socket.rejoin_kernel_sets();
            socket.mark_unread();
        }
    }

    /// Gives the kernel's socket a draining one's datagrams, for a reader that Shunt cannot serve.
    pub(crate) fn requeue_unread(&mut self, id: SocketId, keep: Keep) {
        let _raised = self.host.raise();
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Some(datagram) = socket.datagram().filter(|it| it.draining.is_some()) else { return };
        match &self.network {
            Some(network) => requeue(datagram, fd, &network.replay, keep),
            None => drop(Replay::open().map(|replay| requeue(datagram, fd, &replay, keep))),
        }
        datagram.draining.as_mut().and_then(|it| it.marker.take_if(|_| datagram.queue.is_empty()));
    }

    /// The socket is closing, so nobody will read what it holds, unless another process has it too.
    pub(crate) fn discard_unshared_datagrams(&mut self, id: SocketId) {
        let is_unshared = |socket: &&mut Socket| socket.share.is_none() && !socket.is_parked();
        if let Some(datagram) =
            self.sockets.get_mut(id).filter(is_unshared).and_then(Socket::datagram)
        {
            (datagram.queue, datagram.options.receive_buffer) = (Queue::default(), 0);
            datagram.is_closing = true;
        }
    }

    /// This process is letting go of a socket. What it has parked stays for the other holders.
    pub(crate) fn abandon_parked(&mut self, id: SocketId, was_disabled: bool) {
        let Some(socket) = self.sockets.get(id) else { return };
        let Some(draining) = socket.draining().filter(|draining| draining.is_parked()) else {
            return;
        };
        // A forked holder is under Shunt, but another program may not be.
        if draining.is_origin()
            && (was_disabled || socket.share.as_ref().is_some_and(Share::is_lent))
        {
            // The program that gets an epoll set does not know its entries, so only the kernel can.
            let is_awaited = socket.interests.iter().any(|it| it.set.loan().is_some());
            self.requeue_unread(id, if is_awaited { Keep::Order } else { Keep::Everything });
        }
        if let Some(draining) = self.datagram(id).and_then(|it| it.draining.as_mut()) {
            draining.is_watched = false;
        }
        self.review_draining(id);
        if self.is_adopted(id) {
            self.stop_serving(id);
        }
    }
}
