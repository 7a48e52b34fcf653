//! The table of the program's epoll sets.

use std::os::fd::RawFd;

use shunt_sockets::EpollSet;
use shunt_sys::{Guard, Lock};

use crate::descriptors::Descriptors;
use crate::stacks::Stacks;

pub(crate) struct Sets {
    descriptors: &'static Descriptors,
    /// Closed sets are reused, never freed, since waits use them without a lock. This lock is also
    /// held to change a set's entry in the descriptor table.
    closed: Lock<Vec<&'static EpollSet>>,
}

impl Sets {
    pub(crate) const fn new(descriptors: &'static Descriptors) -> Self {
        Self { descriptors, closed: Lock::new(Vec::new()) }
    }

    /// Keeps sets from being opened, copied or closed.
    pub(crate) fn lock(&self) -> Guard<'_, Vec<&'static EpollSet>> {
        self.closed.lock()
    }

    /// Tracks the new set behind `fd`, if there is room.
    pub(crate) fn open(&self, fd: RawFd) {
        let mut closed = self.lock();
        if let Some(set) = closed.pop().or_else(|| self.descriptors.add_set()) {
            self.descriptors.put_set(fd, set);
        }
    }

    /// Tracks `copy` as the set that `fd` is, if it is one.
    pub(crate) fn duplicate(&self, fd: RawFd, copy: RawFd) {
        let _table = self.lock();
        self.descriptors.set(fd).inspect(|set| self.descriptors.put_set(copy, set));
    }

    /// Stops tracking `fd` if `is_closed`, which is asked while the number cannot be tracked anew.
    /// `on_last` is told of a set that has lost its last descriptor, before the set is reused.
    pub(crate) fn close_if(
        &self,
        fd: RawFd,
        stacks: &Stacks,
        is_closed: impl FnOnce() -> bool,
        on_last: impl FnOnce(&EpollSet),
    ) {
        let mut closed = self.lock();
        let Some(set) = self.descriptors.set(fd).filter(|_| is_closed()) else { return };
        self.descriptors.clear(fd);
        if set.has_had_sockets() && set.descriptors() == [fd] {
            stacks.each_socket(|mut socket| socket.forget_set(set));
        }
        // With the stacks locked, none of them is using the number that is about to close.
        let (mut stacks, _table) = stacks.lock_all();
        if set.remove_descriptor(fd) {
            stacks.iter_mut().for_each(|stack| stack.forget_set(set));
            set.reset();
            on_last(set);
            closed.push(set);
        }
    }
}

/// Prepares a set for its first use since a `fork`. Members that a related process has adopted are
/// missing from the kernel's set until that process hands them back.
#[inline]
pub(crate) fn claim(set: &EpollSet, stacks: &Stacks) {
    #[cold]
    fn claim_members(set: &EpollSet, stacks: &Stacks) {
        set.claim();
        let mut members = Vec::new();
        stacks.each_socket(|mut socket| {
            if socket.is_in(set) {
                members.extend(socket.descriptors().first().copied());
            }
        });
        for fd in members {
            stacks.let_waiters_in(fd);
            drop(stacks.lock(fd));
        }
    }
    if set.is_unclaimed() {
        claim_members(set, stacks);
    }
}

/// Puts a set's members back in the kernel, because a wait that Shunt does not serve depends on it.
pub(crate) fn expose(set: &'static EpollSet, stacks: &Stacks) {
    claim(set, stacks);
    if set.expose() {
        stacks.each_socket(|mut socket| socket.yield_to_holders());
    }
}
