//! Sockets and epoll sets that another program inherits only for want of close-on-exec.
//!
//! Most such programs close them or soon end. So they are lent: they go to the kernel, and may be
//! adopted again once the service thread finds that no other process holds them.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rustix::io::FdFlags;
use shunt_sockets::{Loan, Sharing};
use shunt_sys::{Clock, raw};

use crate::export::VFORK_PATIENCE;
use crate::process::{Locked, Process};
use crate::status::Status;
use crate::{holders, nap};

/// The service thread rests this many times as long as a search took.
const REST: u64 = 20;

pub(crate) struct Loans {
    /// Calls whose child may not exist yet, so that no search could find it.
    spawns: AtomicU32,
    /// A loan is all that keeps a busy socket on the kernel.
    search_wanted: AtomicBool,
    next_search: AtomicU64,
}

impl Loans {
    pub(crate) const fn new() -> Self {
        Self {
            spawns: AtomicU32::new(0),
            search_wanted: AtomicBool::new(false),
            next_search: AtomicU64::new(0),
        }
    }

    /// Forgets the calls of the parent's threads, in a forked child.
    pub(crate) fn start_afresh(&self) {
        self.spawns.store(0, SeqCst);
    }
}

impl Process {
    /// A call that starts another program is beginning; [`after_spawn`](Self::after_spawn) ends it.
    pub fn before_spawn(&'static self) {
        self.loans.spawns.fetch_add(1, SeqCst);
        self.lend_inheritable(holders::now);
    }

    /// The child exists by now, if it ever will.
    pub fn after_spawn(&self) {
        let _ = self.loans.spawns.fetch_update(SeqCst, SeqCst, |spawns| spawns.checked_sub(1));
    }

    /// The end of a `vfork` is out of sight, so its child renews the loans instead.
    pub fn before_vfork(&'static self) {
        self.lend_inheritable(holders::now);
    }

    /// A `vfork` child is about to exec. A search may have ended its loans before it existed.
    pub fn renew_loans(&self) {
        let inheritable = self.inheritable();
        let Some(since) = inheritable.first().map(|_| own_start()) else { return };
        for &fd in &inheritable {
            self.find(fd).inspect(|socket| socket.stack.renew_loan(socket.id, since));
            self.descriptors.set(fd).inspect(|set| set.renew_loan(since));
        }
        nap::until(VFORK_PATIENCE, || inheritable.iter().all(|&fd| self.is_handed_over(fd)));
    }

    /// The process is about to exec, after which it is a holder itself.
    pub(crate) fn lend_to_successor(&'static self) {
        self.lend_inheritable(own_start);
    }

    fn lend_inheritable(&'static self, since: fn() -> u64) {
        let inheritable = self.inheritable();
        let Some(since) = inheritable.first().map(|_| since()) else { return };
        let mut sharing = Sharing::new(self.host());
        for &fd in &inheritable {
            if let Some(mut socket) = self.find(fd) {
                socket.stack.lend(socket.id, since, &mut sharing);
            }
            self.descriptors.set(fd).inspect(|set| set.lend(since, &mut sharing));
        }
        self.stacks().for_each(|stack| stack.lock().hand_back_shared());
        // Relatives have been asked for all of theirs at once.
        for fd in inheritable {
            if let Some(owned) =
                self.find(fd).and_then(|socket| socket.stack.other_owner(socket.id))
            {
                self.await_hand_back(fd, owned);
            }
        }
    }

    fn is_handed_over(&self, fd: RawFd) -> bool {
        self.find(fd).is_none_or(|socket| socket.stack.is_handed_over(socket.id))
    }

    /// The tracked descriptors that would survive an exec.
    fn inheritable(&self) -> Vec<RawFd> {
        let survives = |&fd: &RawFd| {
            rustix::io::fcntl_getfd(raw::program_fd(fd))
                .is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
        };
        self.descriptors.tracked(0, u32::MAX).filter(survives).collect()
    }

    /// Adoption has been refused, and backs off. Asks for a search if a loan is to blame.
    pub(crate) fn recall_loans(&'static self, socket: &Locked<'_>) {
        if socket.stack.awaits_loan(socket.id) {
            self.loans.search_wanted.store(true, SeqCst);
            self.summon_service();
        }
    }

    /// Ends the loans of all that no other process holds, if a search is wanted and due.
    pub(crate) fn end_loans(&'static self) {
        let started = Clock::exact();
        if started < self.loans.next_search.load(SeqCst)
            || !self.loans.search_wanted.swap(false, SeqCst)
        {
            return;
        }
        let mut loans: Vec<Loan> =
            self.registry.lock().sets.iter().filter_map(|set| set.loan()).collect();
        self.stacks().for_each(|stack| loans.extend(stack.lock().loans()));
        // A spawn that begins after this renews its loans, which then do not end.
        if self.loans.spawns.load(SeqCst) == 0 {
            let describe = |loan: &Loan| (loan.identity, loan.since());
            holders::retain_unheld(&mut loans, describe, self.host().watcher_pid());
            loans.iter().for_each(Loan::end);
        }
        let ended = Clock::exact();
        self.loans.next_search.store(ended + REST * (ended - started), SeqCst);
    }
}

/// When this process started; failing that, at boot.
fn own_start() -> u64 {
    Status::of("self").map_or(0, |status| status.started)
}
