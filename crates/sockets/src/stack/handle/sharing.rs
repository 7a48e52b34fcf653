//! A socket that other processes hold too, after a `fork` or a spawn.

use shunt_handover::is_frozen;
use shunt_stats::Reason;

use super::SocketHandle;
use crate::carrier::Carrier;
use crate::carrier::datagram::{Datagram, Keep, detach_filter};
use crate::{Arrival, EpollSet, Heirs, Inheritance, OwnedElsewhere, Sharing};

impl SocketHandle<'_> {
    /// Whether [`claim`](Self::claim) has anything to do.
    #[inline]
    pub fn is_unclaimed(&self) -> bool {
        self.is(|socket| socket.holders.is_unclaimed())
    }

    /// Prepares for a use of it. If another process has it adopted, wait for that and claim again.
    #[inline]
    pub fn claim(&mut self) -> Option<OwnedElsewhere> {
        if self.is_unclaimed() { self.reborrow().claim_inherited() } else { None }
    }

    #[cold]
    fn claim_inherited(&mut self) -> Option<OwnedElsewhere> {
        let (_, socket, cx) = self.parts()?;
        if let Some(owner) = socket.holders.claim() {
            return Some(owner);
        }
        if socket.holders.is_shared() && !socket.multicast.is_empty() {
            // An owner that was killed with its watcher has left its filter behind.
            detach_filter(socket.fd());
        }
        if socket.transport().is_tcp() && socket.lifecycle().is_candidate() {
            cx.host.join_crowd(cx.clock.now());
        }
        socket.publish(cx.host);
        self.take_up_parked();
        None
    }

    /// What to wait for, if another process has it adopted and its heirs cannot wait.
    pub fn awaited_owner(&mut self) -> Option<OwnedElsewhere> {
        let (carrier, socket, _) = self.parts()?;
        (carrier.is_kernel() && socket.holders.has_urgent_heirs())
            .then(|| socket.holders.owner())?
    }

    /// Whether a program that cannot wait is about to inherit it, and some process has it adopted.
    pub fn is_awaited(&mut self) -> bool {
        self.is(|socket| socket.holders.has_urgent_heirs() && socket.holders.owner().is_some())
            || self.is_connection() && self.is_needed_elsewhere()
    }

    fn is_connection(&mut self) -> bool {
        self.with_stream(|_, _, _| ()).is_some()
    }

    fn is_needed_elsewhere(&self) -> bool {
        self.is(|it| {
            it.holders.is_needed_elsewhere()
                || it.holders.is_export_requested
                || it.subscribers.need_kernel()
                || it.subscribers.sets().any(EpollSet::is_needed_elsewhere)
        })
    }

    /// Whether it is a connection that stays adopted, although a program may have inherited it or
    /// its epoll set.
    pub fn is_on_loan(&mut self) -> bool {
        self.is_connection()
            && self.is(|socket| socket.check_privacy().is_err())
            && !self.is_needed_elsewhere()
    }

    /// Hands it back if it is on loan.
    pub fn end_loan(&mut self) {
        if self.is_on_loan() {
            self.try_hand_back(Reason::Inherited);
            self.stack.run_pending();
        }
    }

    /// What to look for in other processes, if its possible heirs keep it from being adopted.
    pub fn inheritance(&mut self) -> Option<Inheritance> {
        let socket = self.get().filter(|socket| !socket.lifecycle().is_disabled())?;
        socket.holders.inheritance(socket.inode())
    }

    /// Another socket now has `port` too, and the kernel may choose it for flows that were steered.
    pub fn reconsider_port(&mut self, port: u16) {
        self.release(|it, socket, cx| {
            let steering = it.steering();
            (steering.port() == port).then(|| steering.yield_port(socket, cx))?
        });
    }

    /// Returns the socket to the kernel's epoll sets, after its owner has died without doing so.
    pub fn restore_interests(&mut self) {
        if let Some((Carrier::Kernel, socket, _)) = self.parts() {
            socket.subscribers.rejoin_kernel_sets();
        }
    }

    /// Starts serving the datagrams that another holder has left unread, if any has.
    pub fn take_up_parked(&mut self) {
        if let Some((carrier @ Carrier::Kernel, socket, cx)) = self.parts()
            && !socket.transport().is_tcp()
            && let Some(datagram) = Datagram::take_up_parked(socket, cx)
        {
            *carrier = Carrier::Datagram(datagram);
            self.review_draining();
        }
    }

    /// Gets hold of what another process has parked, while this one can still reach the file.
    /// If that process has the socket adopted, wait for its hand-back and call again.
    pub fn secure_parked(&mut self) -> Option<OwnedElsewhere> {
        let (_, socket, cx) = self.parts()?;
        let is_inherited = socket.holders.is_unclaimed() && socket.holders.is_shared();
        if socket.transport().is_tcp() || !is_inherited {
            return None;
        } else if let Some(owner) = socket.holders.owner() {
            socket.holders.join();
            return Some(owner);
        }
        socket.holders.keep_parked(cx.host.find_parked(socket.fd()));
        socket.holders.leave();
        None
    }

    /// Whether it could be adopted, but has no record that would tell other holders so.
    fn needs_record(&self) -> bool {
        self.is(|socket| !socket.holders.is_shared() && !socket.lifecycle().is_disabled())
    }

    /// Prepares it for a `fork`.
    pub(crate) fn share_with_child(&mut self, sharing: &Sharing) {
        self.check_datagram(|it, _, cx| (!it.could_park_later(cx.host)).then_some(Reason::Shared));
        self.with_datagram(|it, socket, cx| it.park(socket, cx));
        let Some(record) = self.needs_record().then(|| sharing.record()) else { return };
        let (Some(share), Some((carrier, socket, cx))) = (record, self.parts()) else {
            return self.disable(Reason::NoResources);
        };
        // A parent that is not using the socket may merely hold it, as a forking server does.
        let is_in_use = !carrier.is_kernel()
            || socket.is_in_kernel_call()
            || socket.descriptors.is_pinned()
            || socket.subscribers.sets().len() != 0;
        socket.holders.share(share, is_in_use && !sharing.parent_is_leaving());
        if socket.lifecycle().is_adopted() {
            // The child does not exist yet, so this fails only if the parent is leaving.
            let _ = socket.holders.own(cx.host.watch().pid());
        }
        self.with_datagram(|it, socket, cx| it.steering().guard_filter(socket, cx));
    }

    /// It has come from another process, and is not adopted while any other holds it.
    pub fn arrived(&mut self, arrival: Arrival, sharing: &Sharing) {
        self.bequeath(arrival.heirs(), sharing);
        self.get().into_iter().for_each(|socket| socket.holders.arrival = Some(arrival));
    }

    /// `heirs` may inherit it. It is handed back, unless it is a connection and they can wait.
    pub fn bequeath(&mut self, heirs: Heirs, sharing: &Sharing) {
        if self.needs_record() {
            if !(heirs.can_wait && self.is_connection()) {
                self.hand_back(Reason::Inherited);
            }
            self.give_record(sharing);
        }
        self.renew_inheritance(heirs);
        self.yield_to_holders();
        self.with_datagram(|it, socket, cx| it.park(socket, cx));
    }

    /// As [`bequeath`](Self::bequeath), but it leaves any hand-back to the owner's service thread.
    pub fn bequeath_in_vfork_child(&mut self, heirs: Heirs, sharing: &Sharing) {
        // It has no record if another thread opened it just before the `vfork`.
        if self.needs_record() && self.is_adopted() {
            self.request_export();
        } else if self.needs_record() {
            self.give_record(sharing);
        }
        self.renew_inheritance(heirs);
    }

    fn give_record(&mut self, sharing: &Sharing) {
        let (Some(share), Some((_, socket, cx))) = (sharing.record(), self.parts()) else {
            return self.disable(Reason::Inherited);
        };
        socket.holders.share(share, true);
        if socket.lifecycle().is_adopted() {
            // The record is new, so nobody else can be a user.
            let _ = socket.holders.own(cx.host.watch().pid());
        }
    }

    fn renew_inheritance(&mut self, heirs: Heirs) {
        let is_own_connection = self.is_connection();
        let Some(socket) = self.get() else { return };
        socket.holders.bequeath(heirs);
        // An heir knows to wait only for a socket that is frozen: not for a UDP socket, nor for a
        // connection that a relative is adopting at this moment.
        let is_unmarked = || socket.holders.owner().is_some() && !is_frozen(socket.fd());
        if heirs.can_wait && !is_own_connection && is_unmarked() {
            socket.holders.bequeath(Heirs { can_wait: false, ..heirs });
        }
    }

    /// Whether adoption waits for a spawned program that may hold the socket or its epoll set.
    pub fn awaits_heirs(&self) -> bool {
        self.is(|it| {
            it.holders.may_have_heirs()
                || it.subscribers.sets().any(|set| set.inheritance().is_some())
        }) && self.stack.cx.host.check_adopting().is_ok()
    }

    /// For a `vfork` child: returns true once it is on the kernel for good.
    pub fn request_export(&mut self) -> bool {
        let Some((carrier, socket, cx)) = self.parts() else { return true };
        if !carrier.is_kernel() && !carrier.datagram().is_some_and(|it| it.is_parked()) {
            socket.holders.is_export_requested = true;
            cx.host.request_hand_back();
            return false;
        }
        socket.holders.join().is_none().then(|| socket.disable(Reason::Inherited)).is_some()
    }

    /// Hands the socket back if something out of this process's sight now uses it or waits for it.
    pub fn yield_to_holders(&mut self) {
        if !self.is_adopted() || self.is_on_loan() {
            return;
        }
        let Some(socket) = self.get() else { return };
        if socket.holders.is_export_requested {
            self.disable(Reason::Inherited);
            self.with_datagram(|it, socket, cx| it.requeue(socket, Keep::Everything, cx));
        } else if let Err(obstacle) = socket.check_privacy() {
            let needs_kernel = socket.subscribers.need_kernel();
            self.hand_back(obstacle.reason());
            self.with_datagram(|it, socket, _| needs_kernel.then(|| it.return_interests(socket)));
        }
    }

    /// The process is about to end or exec, and has handed the socket back.
    pub(crate) fn leave_to_holders(&mut self, is_exiting: bool) {
        self.leave_share(self.is(|socket| socket.lifecycle().is_disabled()));
        let Some(socket) = self.get() else { return };
        if is_exiting {
            socket.unpublish();
        }
        socket.counters.withdraw_allowance();
        socket.holders.unclaim(is_exiting);
    }

    /// This process is done with the socket. Parked datagrams stay for the other holders.
    pub(super) fn leave_share(&mut self, was_disabled: bool) {
        if self.with_datagram(|it, _, _| it.is_parked()) == Some(true) {
            self.with_datagram(|it, socket, cx| it.abandon(socket, was_disabled, cx));
            self.review_draining();
            self.stop_draining();
        }
        // Processes that Shunt cannot see may hold a disabled socket. Our user count stays, so that
        // nobody adopts it.
        self.get().into_iter().filter(|_| !was_disabled).for_each(|socket| socket.holders.leave());
    }
}
