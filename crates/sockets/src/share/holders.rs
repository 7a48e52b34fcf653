//! What one process knows of the other processes that hold a socket.

use std::os::fd::BorrowedFd;

use shunt_stats::Reason;

use super::{Arrival, Heirs, Identity, Inheritance, OwnedElsewhere, Share};
use crate::carrier::datagram::Parked;
use crate::lifecycle::Obstacle;

#[derive(Default)]
pub(crate) struct Holders {
    /// Its record, once it has crossed a `fork` or a spawn.
    share: Option<Share>,
    /// Another process may have the socket adopted, so [`claim`](Self::claim) must precede a use.
    is_unclaimed: bool,
    /// A `vfork` child waits for the socket to be on the kernel for good.
    pub(crate) is_export_requested: bool,
    /// Another holder's unread datagrams, until this process uses the socket.
    parked: Option<Box<Parked>>,
    /// Set if it came from another process.
    pub(crate) arrival: Option<Arrival>,
}

impl Holders {
    pub(crate) fn is_shared(&self) -> bool {
        self.share.is_some()
    }

    /// Gives it a record, in which this process counts as a user if `is_user`.
    pub(crate) fn share(&mut self, share: Share, is_user: bool) {
        self.is_unclaimed = !is_user;
        let share = self.share.insert(share);
        if is_user {
            share.join();
        }
    }

    #[inline]
    pub(crate) fn is_unclaimed(&self) -> bool {
        self.is_unclaimed
    }

    /// Counts this process as a user, which asks any other to hand back. Returns what to wait for.
    pub(crate) fn join(&mut self) -> Option<OwnedElsewhere> {
        self.share.iter_mut().for_each(Share::join);
        self.owner()
    }

    /// As [`join`](Self::join). With nothing to wait for, the socket is now ready for use.
    pub(crate) fn claim(&mut self) -> Option<OwnedElsewhere> {
        let owner = self.join();
        self.is_unclaimed = owner.is_some();
        owner
    }

    /// What to wait for, if some process has the socket adopted.
    pub(crate) fn owner(&self) -> Option<OwnedElsewhere> {
        self.share.as_ref().filter(|share| share.is_owned()).cloned().map(OwnedElsewhere)
    }

    /// Stops counting as a user.
    pub(crate) fn leave(&mut self) {
        self.share.iter_mut().for_each(Share::leave);
    }

    /// The process is about to end or exec. If it does neither, it must claim the socket again.
    pub(crate) fn unclaim(&mut self, is_exiting: bool) {
        self.is_unclaimed |= is_exiting || self.is_shared();
    }

    pub(crate) fn check_sole_user(&self) -> Result<(), Obstacle> {
        match &self.share {
            Some(share) if share.may_have_heirs() => Err(Reason::Inherited.into()),
            Some(share) if !share.is_sole_user() => Err(Obstacle::Shared),
            _ => Ok(()),
        }
    }

    /// Records that this process has the socket adopted, unless another is a user.
    pub(crate) fn own(&self, watcher: i32) -> Result<(), Obstacle> {
        self.share.iter().all(|share| share.own(watcher)).then_some(()).ok_or(Obstacle::Shared)
    }

    pub(crate) fn disown(&self) {
        self.share.iter().for_each(Share::disown);
    }

    /// Names the process that tidies up after this one's death.
    pub(crate) fn note_watcher(&self, watcher: i32) {
        self.share.iter().for_each(|share| share.note_watcher(watcher));
    }

    /// `heirs` may inherit it. Any owner is asked to hand back, at once unless they can wait.
    pub(crate) fn bequeath(&self, heirs: Heirs) {
        self.share.iter().for_each(|share| share.bequeath(heirs));
    }

    /// Counts the socket as inherited again, if yet another process has received it.
    pub(crate) fn notice_arrivals(&mut self, fd: BorrowedFd<'_>) {
        if let Some(latest) = self.arrival.and_then(|known| known.later(fd)) {
            self.arrival = Some(latest);
            self.bequeath(latest.heirs());
        }
    }

    pub(crate) fn is_needed_elsewhere(&self) -> bool {
        self.share.as_ref().is_some_and(Share::is_needed_elsewhere)
    }

    pub(crate) fn has_urgent_heirs(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.terms().is_urgent())
    }

    pub(crate) fn may_have_heirs(&self) -> bool {
        self.share.as_ref().is_some_and(Share::may_have_heirs)
    }

    /// What to look for among other processes' descriptors, if it may have heirs.
    pub(crate) fn inheritance(&self, inode: u64) -> Option<Inheritance> {
        Inheritance::of(self.share.as_ref()?, Identity::Socket { inode })
    }

    /// Holds on to another process's unread datagrams, if there are any.
    pub(crate) fn keep_parked(&mut self, parked: Option<Box<Parked>>) {
        self.parked = parked.or(self.parked.take());
    }

    pub(crate) fn take_parked(&mut self) -> Option<Box<Parked>> {
        self.parked.take().filter(|parked| !parked.is_removed())
    }

    pub(crate) fn reset_after_fork(&mut self) {
        self.share.iter_mut().for_each(Share::reset_after_fork);
        (self.is_unclaimed, self.is_export_requested) = (true, false);
    }
}
