//! `epoll`: the kernel's set, merged with the adopted sockets that were taken out of it.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::epoll_event;
use shunt_sockets::{EpollSet, Occasion, SleepList, SocketId, Stack, Waker};
use shunt_stats::{Call, Multiplexer};
use shunt_sys::{Errno, Result, file};

use crate::process::Process;
use crate::thread::Thread;
use crate::wait::{Condition, Look, WaitLimits, Waited};

/// A caller with less room than this can tell whether every ready descriptor gets its turn.
const SMALL_ROOM: usize = 8;
const LONGEST_KERNEL_TURN: usize = 64;
/// About what `/proc` prints for each member of a set.
const FDINFO_LINE_LEN: usize = 100;

type Events = [MaybeUninit<epoll_event>];

impl Process {
    /// Serves `epoll_ctl` for a tracked `fd`. `kernel` makes the call as the program did.
    pub fn change_set(
        &'static self,
        thread: &Thread,
        set_fd: RawFd,
        operation: i32,
        fd: RawFd,
        event: Option<epoll_event>,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let set = self.claim_set(set_fd);
        if operation == libc::EPOLL_CTL_MOD
            && event.is_some_and(|event| event.events & libc::EPOLLONESHOT as u32 != 0)
        {
            self.adopt_if_due(thread, fd, Occasion::Rearming);
        }
        if let Some(mut socket) = self.lock(fd) {
            return socket.stack.change_interest(socket.id, set, operation, fd, event, kernel);
        }
        if let Some(inner) = self.descriptors.set(fd).filter(|_| operation == libc::EPOLL_CTL_ADD) {
            self.expose(inner);
        }
        kernel()
    }

    /// Serves `epoll_wait`.
    #[inline]
    pub fn wait_on_set(
        &'static self,
        thread: &Thread,
        fd: RawFd,
        events: &mut Events,
        limits: WaitLimits,
    ) -> Waited {
        let Some(set) = self.claim_set(fd) else { return Waited::Untracked };
        if set.enter_kernel() {
            return Waited::Kernel(set);
        }
        let mut wait = SetWait { process: self, set, fd, events };
        let waited = match wait.check(Look::Thorough) {
            Some(result) => Waited::Done(result),
            None if limits.timeout == Some(Duration::ZERO) => Waited::Done(Ok(0)),
            None => self
                .wait_for_readiness(thread, limits, &mut wait)
                .map_or_else(|stopped| stopped, |result| Waited::Done(result.unwrap_or(Ok(0)))),
        };
        waited.counted(self.set_counters(set), Call::Epoll(fd as u32))
    }

    #[inline]
    pub(crate) fn set_counters(&self, set: &EpollSet) -> Option<&'static Multiplexer> {
        self.host.get()?.published()?.epoll_set(set.index())
    }

    #[inline]
    fn claim_set(&'static self, fd: RawFd) -> Option<&'static EpollSet> {
        self.descriptors.set(fd).inspect(|set| self.claim(set))
    }

    #[inline]
    fn claim(&self, set: &EpollSet) {
        if set.is_unclaimed() {
            self.claim_with_members(set);
        }
    }

    /// Members that a relative has adopted are missing from the kernel's set until it hands back.
    #[cold]
    fn claim_with_members(&self, set: &EpollSet) {
        set.claim();
        let members: Vec<_> = self.stacks().flat_map(|stack| stack.lock().members(set)).collect();
        members.into_iter().for_each(|fd| drop(self.lock(fd)));
    }

    /// Something that only the kernel serves is waiting on `set`, so its members must be there.
    pub(crate) fn expose(&self, set: &'static EpollSet) {
        self.claim(set);
        if set.expose() {
            self.stacks().for_each(|stack| stack.lock().hand_back_shared());
        }
    }
}

struct SetWait<'a> {
    process: &'static Process,
    set: &'static EpollSet,
    fd: RawFd,
    events: &'a mut Events,
}

impl SetWait<'_> {
    /// Adds adopted sockets' events after the first `count`, and returns the new count.
    #[inline]
    fn collect_adopted(&mut self, mut count: usize, look: Look) -> usize {
        let stacks = self.set.stacks();
        // With several stacks, each in turn comes first.
        let later = if stacks.is_power_of_two() { 0 } else { self.set.rotate(stacks) };
        for stack in
            self.process.stacks_in(stacks & !later).chain(self.process.stacks_in(stacks & later))
        {
            if let Some(mut stack) = look.lock(stack) {
                stack.poll();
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
    fn collect_both(&mut self, look: Look) -> Result<usize> {
        let (room, turns) = (self.events.len(), &self.set.turns);
        let owed = turns.owed_to_adopted.load(Relaxed);
        if owed > 0 {
            let count = self.collect_adopted(0, look);
            turns
                .owed_to_adopted
                .store(if count < room { 0 } else { owed.saturating_sub(count) }, Relaxed);
            return self
                .collect_kernel(count)
                .or_else(|error| if count > 0 { Ok(count) } else { Err(error) });
        }
        let count = self.collect_kernel(0)?;
        if count < room {
            turns.served_from_kernel.store(0, Relaxed);
            let total = self.collect_adopted(count, look);
            // A socket handed back just now is in neither result.
            return if total == 0 && self.set.may_have_kernel_events() && self.set.stacks() != 0 {
                self.collect_kernel(0)
            } else {
                Ok(total)
            };
        }
        let served = turns.served_from_kernel.fetch_add(count, Relaxed) + count;
        let waiting = self
            .process
            .stacks_in(self.set.stacks())
            .map(|stack| stack.lock().count_ready(self.set))
            .sum();
        if waiting > 0 && (room >= SMALL_ROOM || served >= self.kernel_members()) {
            turns.served_from_kernel.store(0, Relaxed);
            turns.owed_to_adopted.store(waiting, Relaxed);
        }
        Ok(count)
    }

    #[cold]
    fn kernel_members(&self) -> usize {
        let members = file::read(
            format!("/proc/self/fdinfo/{}", self.fd),
            FDINFO_LINE_LEN * LONGEST_KERNEL_TURN,
        );
        members.map_or(LONGEST_KERNEL_TURN, |text| {
            text.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"tfd:")).count()
        })
    }
}

impl Condition for SetWait<'_> {
    type Output = Result<usize>;

    const MULTIPLEXES: bool = true;

    #[inline]
    fn counters(&self) -> Option<&'static Multiplexer> {
        self.process.set_counters(self.set)
    }

    fn sockets(&self, stack: &Stack) -> Vec<SocketId> {
        let places = stack.members(self.set).into_iter();
        places.filter_map(|fd| Some(self.process.descriptors.socket(fd)?.id)).collect()
    }

    #[inline]
    fn stacks(&self) -> u64 {
        self.set.stacks()
    }

    #[inline]
    fn check(&mut self, look: Look) -> Option<Result<usize>> {
        if !self.process.descriptors.set(self.fd).is_some_and(|set| std::ptr::eq(set, self.set)) {
            return Some(Err(Errno::BADF));
        }
        let result = match self.set.may_have_kernel_events() {
            true => self.collect_both(look),
            false => match self.collect_adopted(0, look) {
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
