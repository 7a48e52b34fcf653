//! A socket's part in epoll sets and in other waits, for those who visit every socket.

use shunt_stats::Reason;

use super::SocketHandle;
use crate::readiness::{FAILED, READABLE};
use crate::{EpollSet, Waker};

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
