//! Sockets and epoll sets that another program inherits only because they lack close-on-exec.
//!
//! Most such programs close them or soon end. So they go to the kernel for the time being, and may
//! be adopted again once the service thread's search finds that no other process holds them.

mod holders;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_getfd};
use rustix::time::{ClockId, clock_gettime};
use shunt_sockets::{Inheritance, Sharing};
use shunt_sys::{Clock, Pause, raw};

use crate::process::Process;
use crate::status::Status;

/// How long a `vfork` child waits for its parent's hand-back.
pub(crate) const VFORK_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a search is at least this many times the processor time that the search took.
const PAUSE_FACTOR: u64 = 20;
/// In microseconds. The pause also doubles with each search.
const SHORTEST_PAUSE: u64 = 10_000;
const LONGEST_PAUSE: u64 = 10_000_000;

/// The tracked descriptors that would survive an exec.
pub struct Inheritable {
    process: &'static Process,
    fds: Vec<RawFd>,
}

impl Inheritable {
    /// Lists them.
    pub fn of(process: &'static Process) -> Self {
        let survives = |&fd: &_| {
            fcntl_getfd(raw::program_fd(fd)).is_ok_and(|it| !it.contains(FdFlags::CLOEXEC))
        };
        Self { process, fds: process.descriptors().all().filter(survives).collect() }
    }

    /// Hands them back for a child that is about to be started.
    pub fn share_with_child(self) {
        self.share(holders::now);
    }

    /// Hands them back for the program that is about to replace this one, in the same process.
    pub(crate) fn share_with_successor(self) {
        self.share(own_start);
    }

    /// Any process that starts at `since` or later may hold them.
    fn share(self, since: fn() -> u64) {
        let Some(since) = self.fds.first().map(|_| since()) else { return };
        let _pause = Pause::begin();
        let (stacks, mut sharing) = (self.process.stacks(), Sharing::new(self.process.host()));
        for &fd in &self.fds {
            if let Some(mut socket) = stacks.find(fd) {
                socket.handle().bequeath(since, &mut sharing);
            }
            self.process.descriptors().set(fd).inspect(|set| set.bequeath(since, &mut sharing));
        }
        stacks.each(|stack| stack.hand_back_shared());
        // Related processes were asked in the loop above, so they hand theirs back in parallel.
        for fd in self.fds {
            if let Some(owned) = stacks.find(fd).and_then(|mut it| it.handle().other_owner()) {
                stacks.await_hand_back(fd, owned);
            }
        }
    }

    /// Marks them as inherited again, in a `vfork` child that is about to exec. Shunt cannot see a
    /// `vfork` return, so a search may have run before this child existed, and found no holder.
    pub fn renew_in_vfork_child(self) {
        let Some(since) = self.fds.first().map(|_| own_start()) else { return };
        let stacks = self.process.stacks();
        for &fd in &self.fds {
            stacks.find(fd).into_iter().for_each(|mut it| it.handle().renew_inheritance(since));
            self.process.descriptors().set(fd).inspect(|set| set.renew_inheritance(since));
        }
        let is_on_kernel =
            |&fd: &_| stacks.find(fd).is_none_or(|mut it| it.handle().is_handed_over());
        crate::sleep::until(VFORK_TIMEOUT, || self.fds.iter().all(is_on_kernel));
    }
}

/// Whether the service thread should search for other holders.
pub(crate) struct Inheritances {
    /// Calls whose child may not exist yet, so that no search could find it.
    spawns: AtomicU32,
    /// A possible holder is all that keeps a busy socket on the kernel.
    search_wanted: AtomicBool,
}

impl Inheritances {
    pub(crate) const fn new() -> Self {
        Self { spawns: AtomicU32::new(0), search_wanted: AtomicBool::new(false) }
    }

    pub(crate) fn begin_spawn(&self) {
        self.spawns.fetch_add(1, SeqCst);
    }

    pub(crate) fn end_spawn(&self) {
        let _ = self.spawns.fetch_update(SeqCst, SeqCst, |spawns| spawns.checked_sub(1));
    }

    /// Returns whether the request is new, so that the service thread must be woken.
    pub(crate) fn request_search(&self) -> bool {
        !self.search_wanted.swap(true, SeqCst)
    }

    /// The service thread is gone, so the next request must start another.
    pub(crate) fn withdraw_request(&self) {
        self.search_wanted.store(false, SeqCst);
    }

    pub(crate) fn reset_after_fork(&self) {
        self.spawns.store(0, SeqCst);
        self.withdraw_request();
    }
}

/// The service thread's searches, and when the next may run.
#[derive(Default)]
pub(crate) struct Searches {
    ended: u64,
    cost: u64,
    back_off: u64,
}

impl Searches {
    /// Makes all that no other process holds adoptable again, if a search is wanted and due.
    pub(crate) fn run_if_due(&mut self, process: &'static Process) {
        let requests = process.inheritances();
        if !self.is_due(Clock::exact()) || !requests.search_wanted.swap(false, SeqCst) {
            return;
        }
        let before = micros(ClockId::ThreadCPUTime);
        let mut files: Vec<_> =
            process.descriptors().sets().filter_map(|set| set.inheritance()).collect();
        process.stacks().each(|stack| files.extend(stack.inheritances()));
        // A spawn that begins after this check marks its files anew, which `end` respects.
        if requests.spawns.load(SeqCst) == 0 {
            let describe = |file: &Inheritance| (file.identity, file.since());
            let watcher = process.host().watch().pid();
            holders::retain_unheld(&mut files, describe, watcher);
            files.iter().for_each(Inheritance::end);
        }
        self.record(Clock::exact(), micros(ClockId::ThreadCPUTime) - before);
    }

    /// Something new may have been inherited, of which the earlier searches say nothing.
    pub(crate) fn reset_back_off(&mut self) {
        self.back_off = 0;
    }

    fn is_due(&self, now: u64) -> bool {
        now >= self.ended + self.back_off.max(PAUSE_FACTOR * self.cost)
    }

    fn record(&mut self, now: u64, cost: u64) {
        let back_off = (2 * self.back_off).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        *self = Self { ended: now, cost, back_off };
    }
}

/// When this process started; failing that, at boot.
fn own_start() -> u64 {
    Status::of("self").map_or(0, |status| status.started)
}

fn micros(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searches_back_off_until_a_new_inheritance_but_never_outrun_their_cost() {
        let mut searches = Searches::default();
        (0..3).for_each(|_| searches.record(0, 100));
        assert!(!searches.is_due(4 * SHORTEST_PAUSE - 1) && searches.is_due(4 * SHORTEST_PAUSE));

        searches.reset_back_off();

        assert!(!searches.is_due(100 * PAUSE_FACTOR - 1) && searches.is_due(100 * PAUSE_FACTOR));
    }
}
