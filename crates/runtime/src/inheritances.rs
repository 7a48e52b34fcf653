//! Sockets and epoll sets that another program inherits only for want of close-on-exec.
//!
//! Most such programs close them or soon end. So they are lent: they go to the kernel, and may be
//! adopted again once the service thread finds that no other process holds them.

use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustix::io::FdFlags;
use rustix::time::{ClockId, clock_gettime};
use shunt_sockets::{Inheritance, Origin, Sharing};
use shunt_stats::Reason;
use shunt_sys::{Clock, raw};

use crate::export::VFORK_PATIENCE;
use crate::process::{Locked, Process};
use crate::status::Status;
use crate::{holders, nap};

/// The service thread rests at least this many times the processor time that a search took.
const REST_FACTOR: u64 = 20;
/// In microseconds. The rest also doubles with each search.
const SHORTEST_REST: u64 = 10_000;
const LONGEST_REST: u64 = 10_000_000;

pub(crate) struct Inheritances {
    /// Calls whose child may not exist yet, so that no search could find it.
    spawns: AtomicU32,
    /// A loan is all that keeps a busy socket on the kernel.
    search_wanted: AtomicBool,
}

/// When the service thread may search again.
#[derive(Default)]
pub(crate) struct Searches {
    ended: u64,
    cost: u64,
    back_off: u64,
}

impl Searches {
    /// There may be a new loan, of which the earlier searches say nothing.
    pub(crate) fn reset_back_off(&mut self) {
        self.back_off = 0;
    }

    fn is_due(&self, now: u64) -> bool {
        now >= self.ended + self.back_off.max(REST_FACTOR * self.cost)
    }

    fn record(&mut self, now: u64, cost: u64) {
        let back_off = (2 * self.back_off).clamp(SHORTEST_REST, LONGEST_REST);
        *self = Self { ended: now, cost, back_off };
    }
}

impl Inheritances {
    pub(crate) const fn new() -> Self {
        Self { spawns: AtomicU32::new(0), search_wanted: AtomicBool::new(false) }
    }

    /// Forgets the calls of the parent's threads, in a forked child.
    pub(crate) fn reset_after_fork(&self) {
        self.spawns.store(0, SeqCst);
        self.withdraw_request();
    }

    /// The service thread is gone, so the next request must start another.
    pub(crate) fn withdraw_request(&self) {
        self.search_wanted.store(false, SeqCst);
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
    pub fn renew_inheritances(&self) {
        let inheritable = self.inheritable();
        let Some(since) = inheritable.first().map(|_| own_start()) else { return };
        for &fd in &inheritable {
            self.find(fd).inspect(|socket| socket.stack.renew_inheritance(socket.id, since));
            self.descriptors.set(fd).inspect(|set| set.renew_inheritance(since));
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

    /// The program has just started. Its sockets are not tracked, but one may have datagrams that
    /// its last holder left unread.
    pub fn take_up_inherited(&'static self) {
        if self.host().has_parked_datagrams() {
            let open = shunt_sys::file::list("/proc/self/fd").unwrap_or_default();
            open.iter().flat_map(|name| name.parse()).for_each(|fd| self.take_up_parked(fd));
            self.host().sweep_parked_datagrams();
        }
    }

    /// `fd` has come from another process. Tracks it if that one left datagrams unread.
    pub fn take_up_parked(&'static self, fd: RawFd) {
        let Some(transport) = self.host().parked_transport(raw::program_fd(fd).as_fd()) else {
            return;
        };
        self.track(fd, transport, Origin::Accepted(Some(Reason::Inherited)));
        self.find(fd).into_iter().for_each(|mut socket| socket.stack.take_up_parked(socket.id));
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

    /// Adoption has been tried. Asks for a search if a loan stood in its way.
    pub(crate) fn request_search(&'static self, socket: &Locked<'_>) {
        if socket.stack.awaits_heirs(socket.id) && !self.loans.search_wanted.swap(true, SeqCst) {
            self.wake_service();
        }
    }

    /// Ends the loans of all that no other process holds, if a search is wanted and due.
    pub(crate) fn end_inheritances(&'static self, searches: &mut Searches) {
        if !searches.is_due(Clock::exact()) || !self.loans.search_wanted.swap(false, SeqCst) {
            return;
        }
        let before = processor_time();
        let mut loans: Vec<Inheritance> =
            self.registry.lock().sets.iter().filter_map(|set| set.loan()).collect();
        self.stacks().for_each(|stack| loans.extend(stack.lock().loans()));
        // A spawn that begins after this renews its loans, which then do not end.
        if self.loans.spawns.load(SeqCst) == 0 {
            let describe = |loan: &Inheritance| (loan.identity, loan.since());
            holders::retain_unheld(&mut loans, describe, self.host().watcher_pid());
            loans.iter().for_each(Inheritance::end);
        }
        searches.record(Clock::exact(), processor_time() - before);
    }
}

/// When this process started; failing that, at boot.
fn own_start() -> u64 {
    Status::of("self").map_or(0, |status| status.started)
}

/// This thread's, in microseconds.
fn processor_time() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searches_back_off_until_a_new_loan_but_never_outrun_their_cost() {
        let mut searches = Searches::default();
        (0..3).for_each(|_| searches.record(0, 100));
        assert!(!searches.is_due(4 * SHORTEST_REST - 1) && searches.is_due(4 * SHORTEST_REST));

        searches.reset_back_off();

        assert!(!searches.is_due(100 * REST_FACTOR - 1) && searches.is_due(100 * REST_FACTOR));
    }
}
