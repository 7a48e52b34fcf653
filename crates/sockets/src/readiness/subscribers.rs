//! A socket's entries in epoll sets, the threads asleep on it, and each set's list of ready sockets.

use std::os::fd::{AsRawFd, RawFd};
use std::{mem, ptr};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use rustix::event::{EventfdFlags, eventfd};
use rustix::pipe::{PipeFlags, pipe_with};
use shunt_sys::{Errno, HiddenFd, Result, raw};
use smallvec::SmallVec;

use super::list::ReadyList;
use super::set::Served;
use super::{EpollSet, FAILED, READABLE, WRITABLE, Waker};
use crate::SocketId;

const EDGE: u32 = libc::EPOLLET as u32;
const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;
/// Flags whose rules are left to the kernel.
const UNUSUAL: u32 = (libc::EPOLLEXCLUSIVE | libc::EPOLLWAKEUP) as u32;

/// The arguments of one `epoll_ctl`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Change {
    pub(crate) set: &'static EpollSet,
    pub(crate) operation: i32,
    pub(crate) fd: RawFd,
    pub(crate) events: u32,
    pub(crate) data: u64,
}

impl Change {
    /// Whether the entry would have a waiter that only the kernel can wake.
    pub(crate) fn needs_kernel(&self) -> bool {
        self.events & UNUSUAL != 0 || self.set.has_kernel_waiters() || self.set.is_exposed()
    }
}

/// One entry, which the kernel keys by the socket and the descriptor that it was added with.
#[derive(Debug)]
struct Interest {
    set: &'static EpollSet,
    fd: RawFd,
    events: u32,
    data: u64,
    /// Tells it from an earlier entry that a ready list may still name.
    serial: u32,
    queued: bool,
    /// A one-shot entry that Shunt reported. The kernel cannot be given one in that state, so it
    /// stays out of the kernel's set until it is armed again.
    spent: bool,
    served: Option<Served>,
}

impl Interest {
    /// Whether this is a one-shot entry that may have fired in the kernel, which does not say.
    fn may_have_fired(&self) -> bool {
        self.events & ONE_SHOT != 0 && !self.spent
    }

    /// Has the kernel's set report this entry while `marker` is readable, or has an error.
    fn mark(&self, marker: &HiddenFd) {
        self.unmark(marker);
        if !self.spent {
            // This fails only where the entry itself could not be made.
            let _ = self.control(EPOLL_CTL_ADD, marker.as_raw_fd(), self.events & !WRITABLE);
        }
    }

    fn unmark(&self, marker: &HiddenFd) {
        // This fails if the marker is not there.
        let _ = self.control(EPOLL_CTL_DEL, marker.as_raw_fd(), 0);
    }

    fn tell_kernel(&self, operation: i32) -> Result<usize> {
        self.control(operation, self.fd, self.events)
    }

    fn control(&self, operation: i32, fd: RawFd, events: u32) -> Result<usize> {
        let event = epoll_event { events, u64: self.data };
        let arguments =
            [self.set.fd() as usize, operation as usize, fd as usize, &raw const event as usize];
        // SAFETY: the kernel only reads the event.
        unsafe { raw::syscall(libc::SYS_epoll_ctl, arguments) }
    }
}

/// The socket that has been reported as readable for a frame which is still next on the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Announced(SocketId);

impl Announced {
    const NOBODY: Self = Self(SocketId(u32::MAX));

    /// The events that a socket has by that frame.
    #[inline(always)]
    pub(crate) fn events_of(self, id: SocketId) -> u32 {
        if self.0 == id { READABLE } else { 0 }
    }
}

/// For each set, one stack's adopted members that may be ready, each with its entry's serial.
#[derive(Debug)]
pub(crate) struct ReadyLists {
    lists: Vec<ReadyList>,
    serial: u32,
    stack: u8,
    announced: Announced,
}

impl ReadyLists {
    pub(crate) fn new(stack: u8) -> Self {
        Self { lists: Vec::new(), serial: 0, stack, announced: Announced::NOBODY }
    }

    #[inline(always)]
    pub(crate) fn has_announcement(&self) -> bool {
        self.announced != Announced::NOBODY
    }

    /// The ring's next frame has been taken, or there is none.
    #[inline(always)]
    pub(crate) fn forget_announcement(&mut self) {
        self.announced = Announced::NOBODY;
    }

    #[inline(always)]
    pub(crate) fn announced(&self) -> Announced {
        self.announced
    }

    #[inline(always)]
    pub(crate) fn of(&mut self, set: &EpollSet) -> &mut ReadyList {
        let index = set.index();
        if index >= self.lists.len() {
            self.grow(index + 1);
        }
        &mut self.lists[index]
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        self.lists.resize_with(len, ReadyList::default);
    }

    #[inline(always)]
    fn offer(&mut self, id: SocketId, interest: &mut Interest, events: u32) {
        if !interest.queued && (interest.events | FAILED) & events != 0 && !interest.spent {
            self.queue(id, interest);
        }
    }

    #[inline(never)]
    fn queue(&mut self, id: SocketId, interest: &mut Interest) {
        interest.queued = true;
        self.of(interest.set).push_back((id, interest.serial));
        interest.set.wake();
    }

    /// The list of `set`, if it has one, and the socket that has been announced.
    #[inline(always)]
    pub(crate) fn view(&mut self, set: &EpollSet) -> Option<(&mut ReadyList, &Announced)> {
        Some((self.lists.get_mut(set.index())?, &self.announced))
    }

    fn next_serial(&mut self) -> u32 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }
}

#[inline(always)]
fn error_events(has_errors: bool) -> u32 {
    u32::from(has_errors) * libc::EPOLLERR as u32
}

/// All that waits for one socket.
#[derive(Debug, Default)]
pub(crate) struct Subscribers {
    interests: SmallVec<[Interest; 1]>,
    /// The threads asleep on it, and the events that they want.
    sleepers: SmallVec<[(&'static Waker, u32); 1]>,
    /// Shunt serves its entries, which are then in none of the kernel's sets.
    is_served: bool,
    /// An eventfd that is readable in the socket's place in the kernel's sets, while Shunt holds
    /// datagrams that the kernel does not know of.
    marker: Option<HiddenFd>,
    /// Shunt holds entries of the socket's error queue.
    has_errors: bool,
    /// A pipe with no reader, which reports that in the socket's place in the kernel's sets.
    error_marker: Option<HiddenFd>,
}

impl Subscribers {
    /// Tells its sets and its sleepers that it has gained `events`.
    #[inline(always)]
    pub(crate) fn notify(&mut self, id: SocketId, events: u32, ready: &mut ReadyLists) {
        // Most sockets have never had a second entry, and then need no loop.
        if self.is_served {
            if self.interests.spilled() {
                shunt_sys::cold_path();
                for interest in &mut self.interests {
                    ready.offer(id, interest, events);
                }
            } else if let Some(interest) = self.interests.first_mut() {
                ready.offer(id, interest, events);
            }
        }
        self.wake(events);
    }

    /// Tells them that it is readable, by a frame that stays on the ring for its reader.
    #[inline(always)]
    pub(crate) fn announce(&mut self, id: SocketId, ready: &mut ReadyLists) {
        ready.announced = Announced(id);
        self.notify(id, READABLE, ready);
    }

    /// Wakes the sleepers that want any of `events`. All of them want [`FAILED`].
    #[inline(always)]
    pub(crate) fn wake(&self, events: u32) {
        if !self.sleepers.spilled() && self.sleepers.is_empty() {
            return;
        }
        shunt_sys::cold_path();
        for (waker, wanted) in self.sleepers.as_slice() {
            if (wanted | FAILED) & events != 0 {
                waker.wake();
            }
        }
    }

    pub(crate) fn enlist(&mut self, waker: &'static Waker, events: u32) {
        self.sleepers.push((waker, events));
    }

    pub(crate) fn delist(&mut self, waker: &Waker) {
        self.sleepers.retain(|(other, _)| !ptr::eq(*other, waker));
    }

    /// Whether a thread sleeps on it, or on a set that it is in.
    pub(crate) fn has_sleepers(&self) -> bool {
        !self.sleepers.is_empty() || self.sets().any(EpollSet::has_sleepers)
    }

    pub(crate) fn wakes(&self, waker: &Waker) -> bool {
        self.sleepers.iter().any(|(other, _)| ptr::eq(*other, waker))
    }

    /// The set of each entry.
    pub(crate) fn sets(&self) -> impl ExactSizeIterator<Item = &'static EpollSet> {
        self.interests.iter().map(|interest| interest.set)
    }

    pub(crate) fn is_in(&self, set: &EpollSet) -> bool {
        self.sets().any(|other| ptr::eq(other, set))
    }

    /// The descriptor and the events of its entry in `set` that carries `data`.
    pub(crate) fn find(&self, set: &EpollSet, data: u64) -> Option<(RawFd, u32)> {
        let found = self.interests.iter().find(|it| ptr::eq(it.set, set) && it.data == data);
        found.map(|interest| (interest.fd, interest.events))
    }

    /// Whether the socket is in a set that the program waits on through libc.
    pub(crate) fn is_in_seen_set(&self) -> bool {
        self.sets().any(EpollSet::is_waited_on)
    }

    /// Whether only this process waits for its entries, and in ways that Shunt serves.
    pub(crate) fn are_private(&self) -> bool {
        self.interests.iter().all(|it| it.events & UNUSUAL == 0 && it.set.is_private())
    }

    /// Whether something that only the kernel can wake may wait for an entry.
    pub(crate) fn need_kernel(&self) -> bool {
        self.interests.iter().any(|it| it.events & UNUSUAL != 0 || it.set.is_exposed())
    }

    /// Whether Shunt knows which one-shot entries have fired. It does not matter for a sole entry
    /// that `is_rearming`.
    #[inline]
    pub(crate) fn know_one_shots(&self, is_rearming: bool) -> bool {
        is_rearming && self.interests.len() == 1
            || !self.interests.iter().any(Interest::may_have_fired)
    }

    pub(crate) fn were_added_with(&self, fd: RawFd) -> bool {
        self.interests.iter().any(|interest| interest.fd == fd)
    }

    /// Names the entries that were added with `lost` by another of the socket's descriptors.
    pub(crate) fn rename(&mut self, lost: RawFd, survivor: RawFd) {
        self.interests.iter_mut().filter(|it| it.fd == lost).for_each(|it| it.fd = survivor);
    }

    /// Forgets its entries in `set`, or with `None` in every set.
    pub(crate) fn forget(&mut self, set: Option<&EpollSet>) {
        self.interests.retain(|interest| set.is_some_and(|set| !ptr::eq(interest.set, set)));
    }

    /// Takes the socket out of the kernel's sets, all or none.
    pub(crate) fn leave_kernel_sets(&self) -> Result<()> {
        let entered = || self.interests.iter().filter(|interest| !interest.spent);
        entered().enumerate().try_for_each(|(removed, interest)| {
            interest.tell_kernel(EPOLL_CTL_DEL).map(drop).inspect_err(|_| {
                entered().take(removed).for_each(|it| _ = it.tell_kernel(EPOLL_CTL_ADD));
            })
        })
    }

    pub(crate) fn rejoin_kernel_sets(&mut self) {
        (self.is_served, self.marker) = (false, None);
        for interest in self.interests.iter_mut().filter(|interest| !interest.spent) {
            interest.queued = false;
            // Another holder of the socket and the set may have added it already.
            if let Err(error) = interest.tell_kernel(EPOLL_CTL_ADD)
                && error != Errno::EXIST
            {
                let fd = interest.fd;
                tracing::error!("cannot return descriptor {fd} to its epoll set: {error}");
            }
        }
        // This comes last, so that a wait which finds no served entry finds this one in the kernel.
        self.interests.iter_mut().for_each(|interest| interest.served = None);
        self.mark_errors();
    }

    /// Starts serving the entries of a socket that has `events`. An edge that the kernel had yet
    /// to report cannot be told from one that it had, so whatever is ready is reported again.
    pub(crate) fn take_over(&mut self, id: SocketId, events: u32, ready: &mut ReadyLists) {
        self.is_served = true;
        self.mark_errors();
        if ready.announced == Announced(id) {
            ready.forget_announcement();
        }
        for interest in &mut self.interests {
            interest.served = Some(interest.set.serve(ready.stack));
            // A forked child has its parent's entries, but not its ready lists.
            (interest.serial, interest.queued) = (ready.next_serial(), false);
            // An armed one-shot entry is taken over only on its way to being armed again, and must
            // not fire both before and after that.
            interest.spent |= interest.may_have_fired();
        }
        self.notify(id, events | self.errors(), ready);
    }

    /// `EPOLLERR` if Shunt holds entries of the socket's error queue.
    #[inline(always)]
    pub(crate) fn errors(&self) -> u32 {
        error_events(self.has_errors)
    }

    pub(crate) fn set_errors(&mut self, has_errors: bool) {
        if mem::replace(&mut self.has_errors, has_errors) != has_errors {
            self.mark_errors();
        }
    }

    /// Has the kernel's sets report those entries, if the socket is in the kernel's sets.
    fn mark_errors(&mut self) {
        let is_needed = self.has_errors && !self.is_served && !self.interests.is_empty();
        if !is_needed {
            // A forked child's copy of the marker would keep it in the sets.
            let marker = self.error_marker.take();
            marker.inspect(|marker| self.interests.iter().for_each(|it| it.unmark(marker)));
        } else if self.error_marker.is_none() {
            let ends = pipe_with(PipeFlags::CLOEXEC);
            self.error_marker = ends.and_then(|(_, writer)| HiddenFd::new(writer)).ok();
        }
        self.error_marker
            .iter()
            .for_each(|marker| self.interests.iter().for_each(|it| it.mark(marker)));
    }

    pub(crate) fn is_served(&self) -> bool {
        self.is_served
    }

    /// Has the kernel's sets report the socket as readable, until [`unmark`](Self::unmark).
    pub(crate) fn mark_readable(&mut self) {
        self.marker = eventfd(1, EventfdFlags::CLOEXEC).and_then(HiddenFd::new).ok();
        self.marker.iter().for_each(|marker| self.interests.iter().for_each(|it| it.mark(marker)));
    }

    pub(crate) fn unmark(&mut self) {
        self.marker = None;
    }

    /// Serves `epoll_ctl` for a socket that has `events` now. `kernel` makes the program's call.
    pub(crate) fn change(
        &mut self,
        (id, events): (SocketId, u32),
        change: Change,
        ready: &mut ReadyLists,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<()> {
        let Change { set, operation, fd, .. } = change;
        let index = self.interests.iter().position(|it| ptr::eq(it.set, set) && it.fd == fd);
        let was_spent = index.is_some_and(|index| self.interests[index].spent);
        match (operation, index) {
            _ if !self.is_served && !was_spent => _ = kernel()?,
            (EPOLL_CTL_ADD, Some(_)) => return Err(Errno::EXIST),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, None) => return Err(Errno::NOENT),
            _ => {}
        }
        if operation == EPOLL_CTL_DEL {
            let removed = index.map(|index| self.interests.swap_remove(index));
            let markers = self.marker.iter().chain(&self.error_marker);
            markers.for_each(|marker| removed.iter().for_each(|entry| entry.unmark(marker)));
            removed.inspect(|removed| ready.of(set).retract((id, removed.serial)));
            return Ok(());
        }
        let index = index.unwrap_or_else(|| {
            let (serial, queued, spent) = (ready.next_serial(), false, false);
            let served = self.is_served.then(|| set.serve(ready.stack));
            let (events, data) = (0, 0);
            self.interests.push(Interest { set, fd, events, data, serial, queued, spent, served });
            self.interests.len() - 1
        });
        let events = events | self.errors() | ready.announced.events_of(id);
        let interest = &mut self.interests[index];
        (interest.events, interest.data, interest.spent) = (change.events, change.data, false);
        if self.is_served {
            ready.offer(id, interest, events);
        } else if was_spent {
            interest.tell_kernel(EPOLL_CTL_ADD)?;
        }
        self.marker.iter().for_each(|marker| interest.mark(marker));
        if self.has_errors {
            self.mark_errors();
        }
        Ok(())
    }

    /// What to report for the entry with `serial`, and whether the entry stays on its ready list. A
    /// level-triggered one does while it is ready. `readiness` is given the events that it wants,
    /// and the socket's [`errors`](Self::errors).
    #[inline(always)]
    pub(crate) fn report(
        &mut self,
        serial: u32,
        readiness: impl FnOnce(u32, u32) -> u32,
    ) -> Option<(epoll_event, bool)> {
        let is_named = |it: &&mut Interest| it.serial == serial && it.queued;
        let interest = if self.interests.spilled() {
            shunt_sys::cold_path();
            self.interests.iter_mut().find(is_named)?
        } else {
            self.interests.first_mut().filter(is_named)?
        };
        let events =
            readiness(interest.events, error_events(self.has_errors)) & (interest.events | FAILED);
        let stays = events != 0 && interest.events & (EDGE | ONE_SHOT) == 0;
        if !stays {
            interest.queued = false;
            interest.spent |= events != 0 && interest.events & ONE_SHOT != 0;
        }
        (events != 0).then_some((epoll_event { events, u64: interest.data }, stays))
    }

    /// Keeps only the entries, in a forked child. The markers are the parent's to close.
    pub(crate) fn reset_after_fork(&mut self) {
        mem::forget((self.marker.take(), self.error_marker.take()));
        self.has_errors = false;
        self.sleepers.clear();
        self.interests.iter_mut().for_each(|interest| interest.served = None);
        self.is_served = false;
    }
}
