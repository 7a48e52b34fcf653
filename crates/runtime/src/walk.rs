//! Visiting many sockets in steps, between which their stack's lock is free for other threads.

use std::os::fd::RawFd;

use shunt_sockets::{STACK_LIMIT, SocketHandle, SocketId, Stack};
use shunt_sys::{Clock, Lock, Pause};

use crate::stacks::Stacks;

/// A step visits no further socket once it has lasted this many microseconds.
const STEP: u64 = 100;

/// A position in a visit to every socket. One that opens meanwhile may be missed.
#[derive(Default)]
pub(crate) struct Walk {
    stack: u8,
    next: u32,
}

impl Walk {
    /// Takes one step. Returns whether there are more.
    pub(crate) fn step(
        &mut self,
        stacks: &Stacks,
        mut visit: impl FnMut(SocketHandle<'_>),
    ) -> bool {
        while usize::from(self.stack) < STACK_LIMIT {
            if stacks.get(self.stack).is_some_and(|it| step_in(it, &mut self.next, &mut visit)) {
                return true;
            }
            *self = Self { stack: self.stack + 1, next: 0 };
        }
        false
    }
}

/// Does `work` under one hold of the lock, until it returns false or the step is over. Returns
/// whether there is more.
pub(crate) fn step(stack: &Lock<Stack>, mut work: impl FnMut(&mut Stack) -> bool) -> bool {
    let mut stack = stack.lock_in_turn();
    let end = Clock::exact() + STEP;
    while work(&mut stack) {
        if Clock::exact() >= end {
            return true;
        }
    }
    false
}

/// One step of a visit to a stack's sockets, from `next` on.
fn step_in(stack: &Lock<Stack>, next: &mut u32, mut visit: impl FnMut(SocketHandle<'_>)) -> bool {
    step(stack, |stack| {
        visit(stack.socket(SocketId(*next)));
        *next += 1;
        (*next as usize) < stack.ids().len()
    })
}

/// Visits every socket of one stack, in steps.
pub fn each_socket_in(stack: &Lock<Stack>, mut visit: impl FnMut(SocketHandle<'_>)) {
    let mut next = 0;
    while step_in(stack, &mut next, &mut visit) {}
}

impl Stacks {
    /// Visits every socket, in steps. The caller holds no stack's lock.
    pub fn each_socket(&self, mut visit: impl FnMut(SocketHandle<'_>)) {
        let _pause = Pause::begin();
        self.iter().for_each(|stack| each_socket_in(stack, &mut visit));
    }

    /// Visits every UDP socket in steps, however many connections there are.
    pub(crate) fn each_udp_socket(&self, mut visit: impl FnMut(SocketHandle<'_>)) {
        let _pause = Pause::begin();
        for stack in self.iter() {
            let mut next = SocketId(0);
            while step(stack, |stack| {
                let Some(id) = stack.next_udp(next) else { return false };
                visit(stack.socket(id));
                next = SocketId(id.0 + 1);
                true
            }) {}
        }
    }

    /// Visits the sockets among `fds`, in steps. It misses none that moves to another stack.
    pub(crate) fn each_of(&self, fds: &[RawFd], mut visit: impl FnMut(RawFd, SocketHandle<'_>)) {
        let mut fds = fds.iter().copied().peekable();
        while let Some(fd) = fds.next() {
            self.let_waiters_in(fd);
            let Some(mut first) = self.find(fd) else { continue };
            let (index, end) = (first.stack.index(), Clock::exact() + STEP);
            visit(fd, first.handle());
            while let Some(place) = fds.peek().and_then(|&fd| self.place(fd))
                && place.stack == index
                && let Some(fd) = fds.next_if(|_| Clock::exact() < end)
            {
                visit(fd, first.stack.socket(place.id));
            }
        }
    }

    /// Lets the threads that wait for the stack of `fd` have it, before the next step of long work.
    pub(crate) fn let_waiters_in(&self, fd: RawFd) {
        self.place(fd).and_then(|place| self.get(place.stack)).inspect(|it| it.let_waiters_in());
    }
}
