//! A socket's entries in epoll sets, and the lists of those that are ready.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use shunt_stats::Reason;
use shunt_sys::{Errno, HiddenFd, Result, raw};

use crate::datagram::Keep;
use crate::socket::Socket;
use crate::{EpollSet, SocketId, Stack};

pub(crate) const READABLE: u32 = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
pub(crate) const WRITABLE: u32 = (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32;
pub(crate) const FAILED: u32 = (libc::EPOLLERR | libc::EPOLLHUP) as u32;
const EDGE: u32 = libc::EPOLLET as u32;
const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;
/// Their rules are left to the kernel.
const UNUSUAL: u32 = (libc::EPOLLEXCLUSIVE | libc::EPOLLWAKEUP) as u32;

/// One entry, which the kernel keys by the socket and the descriptor that it was added with.
#[derive(Debug)]
pub(crate) struct Interest {
    pub(crate) set: &'static EpollSet,
    pub(crate) fd: RawFd,
    pub(crate) events: u32,
    pub(crate) data: u64,
    /// Tells it from an earlier entry that a ready list may still name.
    serial: u32,
    queued: bool,
    /// A one-shot entry that Shunt reported. The kernel cannot be given one in that state, so it
    /// stays out of the kernel's set until it is armed again.
    spent: bool,
}

impl Interest {
    /// Whether it may have fired in the kernel, which does not say.
    pub(crate) fn may_have_fired(&self) -> bool {
        self.events & ONE_SHOT != 0 && !self.spent
    }

    pub(crate) fn is_unusual(&self) -> bool {
        self.events & UNUSUAL != 0
    }

    /// Whether something that only the kernel can wake may wait for it.
    pub(crate) fn needs_kernel(&self) -> bool {
        self.is_unusual() || self.set.is_exposed()
    }

    /// Has the kernel's set report this entry as readable while `marker` is.
    pub(crate) fn mark(&self, marker: &HiddenFd) {
        self.unmark(marker);
        if !self.spent {
            // It fails only where the entry itself could not be made.
            let _ = self.control(EPOLL_CTL_ADD, marker.as_raw_fd(), self.events & !WRITABLE);
        }
    }

    fn unmark(&self, marker: &HiddenFd) {
        // It fails if the marker is not there.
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

/// For each set, the adopted members that may be ready.
#[derive(Debug, Default)]
pub(crate) struct ReadyLists {
    lists: Vec<VecDeque<(SocketId, u32)>>,
    serial: u32,
}

impl ReadyLists {
    #[inline]
    fn of(&mut self, set: &EpollSet) -> &mut VecDeque<(SocketId, u32)> {
        if set.index() >= self.lists.len() {
            self.lists.resize_with(set.index() + 1, VecDeque::new);
        }
        &mut self.lists[set.index()]
    }

    #[inline]
    fn offer(&mut self, id: SocketId, interest: &mut Interest, events: u32) {
        if (interest.events | FAILED) & events != 0 && !interest.queued && !interest.spent {
            interest.queued = true;
            self.of(interest.set).push_back((id, interest.serial));
            interest.set.wake();
        }
    }

    fn renumber(&mut self, interest: &mut Interest) {
        self.serial = self.serial.wrapping_add(1);
        interest.serial = self.serial;
    }
}

impl Socket {
    /// Tells its sets and its sleepers that it has gained `events`.
    #[inline(always)]
    pub(crate) fn notify(&mut self, id: SocketId, events: u32, ready: &mut ReadyLists) {
        if !self.interests.is_empty() && self.serves_interests() {
            self.interests.iter_mut().for_each(|interest| ready.offer(id, interest, events));
        }
        self.notify_sleepers(events);
    }

    #[inline(always)]
    pub(crate) fn notify_sleepers(&self, events: u32) {
        self.sleepers
            .iter()
            .filter(|(_, wanted)| (wanted | FAILED) & events != 0)
            .for_each(|(waker, _)| waker.wake());
    }

    fn is_in(&self, set: &EpollSet) -> bool {
        self.interests.iter().any(|interest| ptr::eq(interest.set, set))
    }

    /// Takes it out of the kernel's sets, all or none.
    pub(crate) fn leave_kernel_sets(&self) -> Result<()> {
        let entered = || self.interests.iter().filter(|interest| !interest.spent);
        for (removed, interest) in entered().enumerate() {
            if let Err(error) = interest.tell_kernel(EPOLL_CTL_DEL) {
                entered()
                    .take(removed)
                    .for_each(|interest| _ = interest.tell_kernel(EPOLL_CTL_ADD));
                return Err(error);
            }
        }
        Ok(())
    }

    /// Does nothing for a socket whose entries are still Shunt's to serve.
    pub(crate) fn rejoin_kernel_sets(&mut self) {
        if self.serves_interests() {
            return;
        }
        for interest in self.interests.iter_mut().filter(|interest| !interest.spent) {
            interest.queued = false;
            // Another holder of the socket and the set may have been quicker.
            if let Err(error) = interest.tell_kernel(EPOLL_CTL_ADD)
                && error != Errno::EXIST
            {
                tracing::error!(
                    "cannot return descriptor {} to its epoll set: {error}",
                    interest.fd
                );
            }
        }
    }
}

impl Stack {
    /// Serves `epoll_ctl`. `set` is `None` if Shunt does not track it.
    pub fn change_interest(
        &mut self,
        id: SocketId,
        set: Option<&'static EpollSet>,
        operation: i32,
        fd: RawFd,
        event: Option<epoll_event>,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let known = matches!(
            (operation, event),
            (EPOLL_CTL_ADD | EPOLL_CTL_MOD, Some(_)) | (EPOLL_CTL_DEL, _)
        );
        let Some(set) = set.filter(|_| known) else {
            self.hand_back(id, Reason::Epoll);
            self.return_interests(id);
            self.requeue_unread(id, Keep::Order);
            return kernel().inspect(|_| self.disable(id, Reason::Epoll));
        };
        let (events, data) = event.map_or((0, 0), |event| (event.events, event.u64));
        set.note_socket();
        if operation != EPOLL_CTL_DEL
            && (events & UNUSUAL != 0 || set.has_kernel_waiters() || !set.is_private())
        {
            self.hand_back(id, Reason::Epoll);
            if events & UNUSUAL != 0 || set.has_kernel_waiters() || set.is_exposed() {
                self.return_interests(id);
            }
        }
        let Some(socket) = self.sockets.get_mut(id) else { return kernel() };
        let adopted = socket.serves_interests();
        let mut index = socket
            .interests
            .iter()
            .position(|interest| ptr::eq(interest.set, set) && interest.fd == fd);
        let spent = index.is_some_and(|index| socket.interests[index].spent);
        match (operation, index) {
            _ if !adopted && !spent => _ = kernel()?,
            (EPOLL_CTL_ADD, Some(_)) => return Err(Errno::EXIST),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, None) => return Err(Errno::NOENT),
            _ => {}
        }
        if operation == EPOLL_CTL_DEL {
            let removed = index.map(|index| socket.interests.swap_remove(index));
            removed.iter().zip(socket.marker()).for_each(|(entry, marker)| entry.unmark(marker));
            let list = self.ready.of(set);
            if list.back().copied() == removed.map(|removed| (id, removed.serial)) {
                list.pop_back();
            }
            return Ok(0);
        }
        let ready = socket.readiness().unwrap_or(0);
        let index = *index.get_or_insert_with(|| {
            let mut interest =
                Interest { set, fd, events, data, serial: 0, queued: false, spent: false };
            self.ready.renumber(&mut interest);
            socket.interests.push(interest);
            socket.interests.len() - 1
        });
        let interest = &mut socket.interests[index];
        (interest.events, interest.data, interest.spent) = (events, data, false);
        if adopted {
            set.note_stack(self.index);
            self.ready.offer(id, interest, ready);
        } else if spent {
            interest.tell_kernel(EPOLL_CTL_ADD)?;
        }
        socket.marker().inspect(|marker| socket.interests[index].mark(marker));
        Ok(0)
    }

    /// Takes the events of `set`'s members in this stack.
    #[inline]
    pub fn collect(&mut self, set: &EpollSet, events: &mut [MaybeUninit<epoll_event>]) -> usize {
        let mut count = 0;
        // Level-triggered members go round to the back, and must not be met twice.
        for _ in 0..self.ready.of(set).len() {
            let Some(slot) = events.get_mut(count) else { break };
            let Some((id, serial)) = self.ready.of(set).pop_front() else { break };
            let ready = self.readiness(id).unwrap_or(0);
            let Some(socket) = self.sockets.get_mut(id) else { continue };
            let Some(interest) = socket
                .interests
                .iter_mut()
                .find(|interest| interest.serial == serial && interest.queued)
            else {
                continue;
            };
            let ready = ready & (interest.events | FAILED);
            interest.queued = ready != 0 && interest.events & (EDGE | ONE_SHOT) == 0;
            if interest.queued {
                self.ready.of(set).push_back((id, serial));
            }
            if ready != 0 {
                interest.spent = interest.events & ONE_SHOT != 0;
                slot.write(epoll_event { events: ready, u64: interest.data });
                count += 1;
            }
        }
        count
    }

    /// How many of `set`'s members in this stack may be ready.
    pub fn count_ready(&mut self, set: &EpollSet) -> usize {
        self.poll();
        self.ready.of(set).len()
    }

    /// A descriptor for each of `set`'s members in this stack.
    pub fn members(&self, set: &EpollSet) -> Vec<RawFd> {
        self.sockets
            .iter()
            .filter(|socket| socket.is_in(set))
            .filter_map(|socket| socket.descriptors.first().copied())
            .collect()
    }

    /// Returns the socket to the kernel's sets, which its owner did not live to do.
    pub fn restore_interests(&self, id: SocketId) {
        let Some(socket) = self.sockets.get(id).filter(|socket| !socket.is_adopted()) else {
            return;
        };
        for interest in socket.interests.iter().filter(|interest| !interest.spent) {
            // It is there already if the set was this process's alone.
            let _ = interest.tell_kernel(EPOLL_CTL_ADD);
        }
    }

    /// The last descriptor of `set` is closing.
    pub fn forget_set(&mut self, set: &EpollSet) {
        for id in self.sockets.ids() {
            let shared = |socket: &Socket| socket.is_in(set) && !set.is_private();
            if self.sockets.get(id).is_some_and(shared) {
                // The set lives on in another process, with this socket in it.
                self.disable(id, Reason::Epoll);
                self.return_interests(id);
            }
            if let Some(socket) = self.sockets.get_mut(id) {
                socket.interests.retain(|interest| !ptr::eq(interest.set, set));
            }
        }
        *self.ready.of(set) = VecDeque::new();
    }

    /// Starts serving a newly adopted socket's entries. An edge that the kernel had yet to report
    /// cannot be told from one that it had, so whatever is ready is reported again.
    pub(crate) fn take_over_interests(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        for interest in &mut socket.interests {
            interest.set.note_stack(self.index);
            self.ready.renumber(interest);
            // A forked child has its parent's entries, but not its ready lists.
            interest.queued = false;
            // An armed one-shot entry is taken over only on its way to being armed again, and must
            // not fire both before and after that.
            interest.spent |= interest.may_have_fired();
        }
        let ready = socket.readiness().unwrap_or(0);
        socket.notify(id, ready, &mut self.ready);
    }
}
