//! `epoll`: the kernel's set, merged with the adopted sockets that were taken out of it.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::epoll_event;
use shunt_sockets::{EpollSet, SleepList, SocketHandle, Waker};
use shunt_stats::{Call, Multiplexer};
use shunt_sys::{Errno, Result, file};

use super::{Check, Condition, WaitLimits, Waited, Waiter};
use crate::process::Process;

/// A caller with room for fewer events than this would notice an unfair turn, so the kernel's
/// turn then lasts for as many events as it has members.
const SMALL_ROOM: usize = 8;
const LONGEST_KERNEL_TURN: usize = 64;
/// About what `/proc` prints for each member of a set.
const FDINFO_LINE_LEN: usize = 100;

type Events = [MaybeUninit<epoll_event>];

/// One call of `epoll_wait`.
pub struct SetWait<'a> {
    process: &'static Process,
    set: &'static EpollSet,
    fd: RawFd,
    events: &'a mut Events,
}

impl SetWait<'_> {
    /// Serves an `epoll_wait` that needs one stack and nothing from the kernel, if it has a result
    /// without waiting. It leaves `errno` alone.
    #[inline(always)]
    pub fn fast_path(
        process: &'static Process,
        fd: RawFd,
        events: &mut Events,
        may_wait: bool,
    ) -> Option<usize> {
        let set = process.descriptors().set(fd).filter(|set| set.is_quiet_in_kernel())?;
        let mut stack = process.stacks().get(set.sole_stack()?)?.lock_if_free()?;
        stack.poll_for_readiness();
        let count = stack.collect(set, events);
        drop(stack);
        let finish = std::convert::identity(
            #[inline(always)]
            |count| {
                if let Some(counters) = process.set_counters(set) {
                    counters.count(Call::Epoll(fd as u32), Some(count));
                }
                Some(count)
            },
        );
        match count {
            // A socket that was handed back just now is in the kernel's set.
            0 if may_wait || set.may_have_kernel_events() => None,
            0 => finish(0),
            _ => finish(count),
        }
    }

    /// Serves `epoll_wait`.
    #[inline]
    pub fn run(waiter: Waiter<'_>, fd: RawFd, events: &mut Events, limits: WaitLimits) -> Waited {
        let process = waiter.process;
        let Some(set) = process.descriptors().set(fd) else {
            process.settle_loan(fd);
            return Waited::Untracked;
        };
        crate::sets::claim(set, process.stacks());
        if set.enter_kernel() {
            return Waited::Kernel(set);
        }
        let (mut wait, mut limits) = (SetWait { process, set, fd, events }, limits);
        let direct = if set.stacks() == 0 { wait.directly(waiter, &mut limits) } else { None };
        let waited = match direct.or_else(|| wait.check(Check::Complete)) {
            Some(result) => Waited::Done(result),
            None if limits.timeout == Some(Duration::ZERO) => Waited::Done(Ok(0)),
            None => waiter.wait_for_readiness(limits, &mut wait),
        };
        waited.counted(process.set_counters(set), Call::Epoll(fd as u32))
    }

    #[inline(never)]
    fn directly(&mut self, waiter: Waiter<'_>, limits: &mut WaitLimits) -> Option<Result<usize>> {
        let result = waiter.wait_directly(limits, |it| self.set.wait(self.fd, self.events, it));
        let ready = result?.unwrap_or(0) as u64;
        self.counters().inspect(|counters| counters.kernel_ready.add(ready));
        result
    }

    /// Adds adopted sockets' events after the first `count`, and returns the new count.
    #[inline]
    fn collect_adopted(&mut self, mut count: usize, check: Check) -> usize {
        let (stacks, mask) = (self.process.stacks(), self.set.stacks());
        // With several stacks, each in turn comes first.
        let later = if mask.is_power_of_two() { 0 } else { self.set.rotate(mask) };
        for stack in stacks.among(mask & !later).chain(stacks.among(mask & later)) {
            if let Some(mut stack) = check.lock(stack) {
                stack.poll_for_readiness();
                count += stack.collect(self.set, &mut self.events[count..]);
            }
        }
        count
    }

    fn collect_kernel(&mut self, count: usize) -> Result<usize> {
        let room = &mut self.events[count..];
        if room.is_empty() {
            return Ok(count);
        }
        let more = self.set.collect(self.fd, room)?;
        self.counters().inspect(|counters| counters.kernel_ready.add(more as u64));
        Ok(count + more)
    }

    /// Merges both sources so that, when room is short, they take turns as one list would.
    fn collect_both(&mut self, check: Check) -> Result<usize> {
        let (room, turns) = (self.events.len(), &self.set.turns);
        let owed = turns.owed_to_adopted.load(Relaxed);
        if owed > 0 {
            let count = self.collect_adopted(0, check);
            let still_owed = if count < room { 0 } else { owed.saturating_sub(count) };
            turns.owed_to_adopted.store(still_owed, Relaxed);
            let total = self.collect_kernel(count);
            return if count > 0 { total.or(Ok(count)) } else { total };
        }
        let had_adopted = self.set.stacks() != 0;
        let count = self.collect_kernel(0)?;
        if count < room {
            turns.served_from_kernel.store(0, Relaxed);
            let total = self.collect_adopted(count, check);
            // A socket handed back just now is in neither result.
            let is_missed = total == 0 && had_adopted && self.set.may_have_kernel_events();
            return if is_missed { self.collect_kernel(0) } else { Ok(total) };
        }
        let served = turns.served_from_kernel.fetch_add(count, Relaxed) + count;
        let stacks = self.process.stacks().among(self.set.stacks());
        let waiting = stacks.map(|stack| stack.lock().count_ready(self.set)).sum();
        if waiting > 0 && (room >= SMALL_ROOM || served >= self.kernel_members()) {
            turns.served_from_kernel.store(0, Relaxed);
            turns.owed_to_adopted.store(waiting, Relaxed);
        }
        Ok(count)
    }

    #[cold]
    fn kernel_members(&self) -> usize {
        let path = format!("/proc/self/fdinfo/{}", self.fd);
        let text = file::read(path, FDINFO_LINE_LEN * LONGEST_KERNEL_TURN);
        text.map_or(LONGEST_KERNEL_TURN, |text| {
            text.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"tfd:")).count()
        })
    }
}

impl Condition for SetWait<'_> {
    const MULTIPLEXES: bool = true;

    #[inline]
    fn counters(&self) -> Option<&'static Multiplexer> {
        self.process.set_counters(self.set)
    }

    fn each_socket(&self, stack: u8, mut visit: impl FnMut(SocketHandle<'_>)) {
        let Some(stack) = self.process.stacks().get(stack) else { return };
        crate::each_socket_in(stack, |mut socket| {
            if socket.is_in(self.set) {
                visit(socket);
            }
        });
    }

    #[inline]
    fn stacks(&self) -> u64 {
        self.set.stacks()
    }

    #[inline]
    fn check(&mut self, check: Check) -> Option<Result<usize>> {
        if !self.process.descriptors().set(self.fd).is_some_and(|set| std::ptr::eq(set, self.set)) {
            return Some(Err(Errno::BADF));
        }
        let result = match self.set.may_have_kernel_events() {
            true => self.collect_both(check),
            false => match self.collect_adopted(0, check) {
                0 if self.set.may_have_kernel_events() => self.collect_kernel(0),
                count => Ok(count),
            },
        };
        (result != Ok(0)).then_some(result)
    }

    fn enlist(&mut self, waker: &'static Waker, sleep: &mut SleepList) {
        self.set.enlist(waker);
        sleep.watch(self.fd, libc::POLLIN);
    }

    fn delist(&mut self, waker: &'static Waker) {
        self.set.delist(waker);
    }
}
