//! `fork`: the parent keeps what it had, and the child starts with plain kernel sockets.

use std::sync::atomic::Ordering::Relaxed;

use shunt_sockets::{EpollSet, HostHold, SetHold, Sharing, Stack};
use shunt_sys::{Guard, Lock, Pause, hidden, panics};

use super::{Extension, Process, own_pid};
use crate::descriptors::KeptOnFork;
use crate::wakers::Pool;
use crate::walk;

/// Holds the lock of every part, so no other thread opens, uses or closes a hidden descriptor.
pub(super) struct Frozen<'a> {
    _service: Guard<'a, ()>,
    _commands: Option<Guard<'a, ()>>,
    extension: Guard<'a, Extension>,
    _sets: Guard<'a, Vec<&'static EpollSet>>,
    wakers: Guard<'a, Pool>,
    stacks: (Vec<Guard<'static, Stack>>, Guard<'a, crate::stacks::Assignments>),
    io_urings: Guard<'a, crate::io_uring::Table>,
}

impl<'a> Frozen<'a> {
    pub(super) fn new(process: &'a Process) -> Self {
        Self {
            _service: process.service.hold(),
            _commands: process.host.get().map(|host| host.hold_commands()),
            extension: process.extension.lock(),
            _sets: process.sets.lock(),
            wakers: process.wakers.lock(),
            stacks: process.stacks.lock_all(),
            io_urings: process.io_urings(),
        }
    }

    pub(super) fn during<T>(process: &'a Process, work: impl FnOnce() -> T) -> T {
        let _frozen = Self::new(process);
        work()
    }
}

/// A `fork` in progress. The child gets a copy with nothing half done; the parent just drops this.
pub struct Forking {
    process: &'static Process,
    /// Before the locks, because it must drop while they are held.
    _table: Option<KeptOnFork>,
    frozen: Frozen<'static>,
    sets: Vec<SetHold>,
    host: HostHold,
}

impl Forking {
    /// Gives every socket and epoll set a record that parent and child share.
    pub fn begin(process: &'static Process) -> Self {
        let (host, _pause) = (process.host(), Pause::begin());
        let sharing = Sharing::new(host);
        // As little as possible is left to do while every lock is held.
        for stack in process.stacks.iter() {
            stack.lock().begin_fork();
            while walk::step(stack, |stack| stack.share_next(&sharing)) {}
        }
        let mut frozen = Frozen::new(process);
        frozen.stacks.0.iter_mut().for_each(|stack| stack.share_sockets(&sharing));
        panics::trap("fork");
        let sets = process.descriptors.sets().map(|set| set.share(&sharing)).collect();
        // A retired process makes no system call of its own, and its table is empty.
        let table = (!process.is_retired()).then(|| process.descriptors.keep_on_fork()).flatten();
        Self { process, _table: table, frozen, sets, host: host.hold() }
    }

    /// Forgets all that belongs to the parent: its rings, its watcher, its counters, its threads.
    pub fn finish_in_child(mut self) {
        panics::trap("child");
        self.host.reset_after_fork();
        self.frozen.stacks.0.iter_mut().for_each(|stack| stack.reset_after_fork());
        self.sets.iter_mut().for_each(SetHold::reset_after_fork);
        *self.frozen.wakers = Pool::default();
        std::mem::forget(self.frozen.extension.take());
        self.frozen.io_urings.reset_after_fork();
        self.process.io_urings.forget_waiters();
        self.process.cancellers.reset_after_fork();
        self.process.service.reset_after_fork();
        self.process.inheritances.reset_after_fork();
        self.process.stacks.iter().for_each(Lock::forget_waiters);
        // SAFETY: everything that owned a hidden descriptor has just been forgotten.
        unsafe { hidden::close_all() };
        // This comes last, so that a child that panics earlier is not taken for the program.
        self.process.pid.store(own_pid(), Relaxed);
    }
}
