//! `fork`: the parent keeps what it had, and the child starts with plain kernel sockets.

use std::sync::atomic::Ordering::Relaxed;

use shunt_sockets::{HostHold, SetHold, Sharing, Stack};
use shunt_sys::{Guard, hidden, panics};

use crate::descriptors::Inheritance;
use crate::process::{Process, Registry, own_pid};

/// Holds every lock, so that the child gets a copy with nothing half done.
pub struct Forking {
    /// First, because it must drop while the locks are held.
    _table: Option<Inheritance>,
    _gate: Guard<'static, ()>,
    registry: Guard<'static, Registry>,
    stacks: Vec<Guard<'static, Stack>>,
    sets: Vec<SetHold>,
    host: HostHold,
}

impl Process {
    /// Gives every socket and epoll set a record that parent and child share.
    pub fn before_fork(&'static self) -> Forking {
        let host = self.host();
        let gate = self.service.gate.lock();
        let registry = self.registry.lock();
        let mut stacks: Vec<_> = self.stacks().map(|stack| stack.lock()).collect();
        let mut sharing = Sharing::new(host);
        stacks.iter_mut().for_each(|stack| stack.share_sockets(&mut sharing));
        panics::trap("fork");
        let sets = registry.sets.iter().map(|set| set.share(&mut sharing)).collect();
        // A retired process makes no system call of its own, and its table is empty.
        let table = (!self.retired.load(Relaxed)).then(|| self.descriptors.bequeath()).flatten();
        Forking { _table: table, _gate: gate, registry, stacks, sets, host: host.hold() }
    }

    /// Drops all that belongs to the parent: its rings, its watcher, its counters, its threads.
    pub fn after_fork_in_child(&'static self, mut forking: Forking) {
        panics::trap("child");
        forking.host.reset_after_fork();
        forking.stacks.iter_mut().for_each(|stack| stack.reset_after_fork());
        forking.sets.iter_mut().for_each(SetHold::reset_after_fork);
        forking.registry.wakers.clear();
        forking.registry.idle_wakers.clear();
        self.cancellers.store(0, Relaxed);
        std::mem::forget(forking.registry.ring_descriptor.take());
        self.service.reset_after_fork();
        self.loans.reset_after_fork();
        self.registry.forget_waiters();
        self.stacks().for_each(shunt_sys::Lock::forget_waiters);
        // SAFETY: everything that owned a hidden descriptor has just been forgotten.
        unsafe { hidden::close_all() };
        // Last, since a child that panics before this must not pass for the program.
        self.pid.store(own_pid(), Relaxed);
    }
}
