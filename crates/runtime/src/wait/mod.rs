//! The one wait loop: spin on the rings, then arm them and sleep.

mod direct;
mod epoll;
mod poll;
mod select;
mod spin;
mod yielding;

use std::hint::spin_loop;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use shunt_settings::RingPolicy;
use shunt_sockets::{EpollSet, SleepList, SocketHandle, Stack, Waker};
use shunt_stats::{Call, Multiplexer};
use shunt_sys::{Clock, Errno, Guard, Lock, Result};

pub use self::epoll::SetWait;
pub use self::poll::Poll;
pub use self::select::FdSets;
use crate::adoption::Adopter;
use crate::process::Process;
use crate::thread::{Thread, UNWAKEABLE_SLEEP};

const SPINS_PER_CLOCK_READ: u32 = 16;
const DEFAULT_SPINS_PER_KERNEL_POLL: u32 = 64;
/// Microseconds without a poll, after which a spinning thread takes itself to be locked out.
const LOCKED_OUT: u64 = 100;

/// What a thread's earlier waits have shown. All zeros is a new thread's.
#[derive(Debug, Default)]
pub(crate) struct WaitHistory {
    direct: direct::DirectWaits,
    spins: spin::SpinHistory,
    yielding: yielding::Yielding,
    /// Calls of `poll` in a row that have not asked the kernel.
    kernel_skips: AtomicU32,
    /// Its last `poll` named descriptors of the kernel's or several stacks, as the next will.
    polls_widely: AtomicBool,
}

/// How long a readiness call may wait, and under which signal mask.
#[derive(Clone, Copy, Debug)]
pub struct WaitLimits {
    /// `None` means no limit.
    pub timeout: Option<Duration>,
    /// Replaces the thread's mask during the wait.
    pub signal_mask: Option<u64>,
}

impl WaitLimits {
    /// Whether a call that finds nothing ready has more to do.
    #[inline(always)]
    pub fn may_wait(&self) -> bool {
        self.timeout != Some(Duration::ZERO) || self.signal_mask.is_some()
    }
}

/// How a readiness call goes on.
#[derive(Clone, Copy, Debug)]
pub enum Waited {
    /// It is over.
    Done(Result<usize>),
    /// The thread has been cancelled. If it survives that, it makes the call again.
    Restart,
    /// The kernel makes the call, and the set must be told when that returns.
    Kernel(&'static EpollSet),
    /// It does not concern Shunt.
    Untracked,
}

impl Waited {
    /// Counts it if it is over.
    #[inline(always)]
    fn counted(self, counters: Option<&Multiplexer>, call: Call) -> Self {
        if let (Self::Done(result), Some(counters)) = (self, counters) {
            counters.count(call, result.ok());
        }
        self
    }
}

/// Why a wait ended without a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    TimedOut,
    Interrupted,
    Cancelled,
    Failed(Errno),
}

/// The call's result, or why the wait ended without one.
type Ended = Result<Result<usize>, Stop>;

/// How much a check covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Check {
    /// Reads memory, and passes over a stack that another thread is using.
    Memory,
    /// As `Memory`, and also asks the kernel about its descriptors.
    WithKernel,
    /// Misses nothing.
    Complete,
}

impl Check {
    #[inline(always)]
    pub(crate) fn lock(self, stack: &'static Lock<Stack>) -> Option<Guard<'static, Stack>> {
        if self == Self::Complete { Some(stack.lock()) } else { stack.try_lock() }
    }
}

/// Something to wait for.
pub(crate) trait Condition {
    /// Whether it is `select`, `poll` or `epoll_wait`, as opposed to a blocking send or receive.
    const MULTIPLEXES: bool = false;

    /// A multiplexer's counters.
    fn counters(&self) -> Option<&'static Multiplexer> {
        None
    }

    /// Visits those of its sockets that are in the stack with this index, in steps.
    fn each_socket(&self, stack: u8, visit: impl FnMut(SocketHandle<'_>));

    /// The stacks whose rings can bring it about, as a mask.
    fn stacks(&self) -> u64;

    /// The call's result, once it has one.
    fn check(&mut self, check: Check) -> Option<Result<usize>>;

    /// Has `waker` woken by any change that Shunt makes, and lists the kernel's descriptors.
    fn enlist(&mut self, waker: &'static Waker, sleep: &mut SleepList);

    fn delist(&mut self, waker: &'static Waker);
}

/// A thread that waits.
#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    process: &'static Process,
    thread: &'a Thread,
}

impl<'a> Waiter<'a> {
    /// The calling thread, which is inside Shunt.
    #[inline(always)]
    pub fn new(process: &'static Process, thread: &'a Thread) -> Self {
        Self { process, thread }
    }

    /// Completes a readiness call whose first check has failed.
    #[inline]
    fn wait_for_readiness(self, limits: WaitLimits, condition: &mut impl Condition) -> Waited {
        let mut wait = || self.wait(limits.timeout, condition);
        let result = match limits.signal_mask {
            Some(mask) => self.thread.with_mask(mask, wait, |it| *it == Err(Stop::Interrupted)),
            None if limits.timeout == Some(Duration::ZERO) => Err(Stop::TimedOut),
            None => wait(),
        };
        match result {
            Ok(result) => Waited::Done(result),
            Err(Stop::TimedOut) => Waited::Done(Ok(0)),
            Err(Stop::Interrupted) => Waited::Done(Err(Errno::INTR)),
            Err(Stop::Failed(error)) => Waited::Done(Err(error)),
            Err(Stop::Cancelled) => Waited::Restart,
        }
    }

    /// Waits for a condition whose first check has failed.
    #[inline]
    pub(crate) fn wait(self, timeout: Option<Duration>, condition: &mut impl Condition) -> Ended {
        let started = Clock::exact();
        let deadline = timeout.map(|timeout| started.saturating_add(micros(timeout)));
        let counters = self.process.host().counters();
        if self.process.host().settings().rings == RingPolicy::Thread {
            Adopter::new(self.process, self.thread).check_migration(started, condition);
        }
        if condition.stacks() != 0
            && let Some(ended) = self.spin(started, deadline.unwrap_or(u64::MAX), condition)
        {
            counters.inspect(|counters| counters.spin_hits.add_shared(ended.is_ok().into()));
            return ended;
        }
        let result = self.sleep(deadline, condition);
        condition.counters().inspect(|counters| counters.wake_ups.add(result.is_ok().into()));
        if let (Err(Stop::TimedOut), Some(counters)) = (&result, counters) {
            counters.timeouts.add_shared(1);
        }
        result
    }

    #[inline]
    fn spin<C: Condition>(self, started: u64, deadline: u64, condition: &mut C) -> Option<Ended> {
        let (settings, history) = (self.process.host().settings(), self.thread.history());
        let transfer_spin = settings.vma_options.transfer_spin.filter(|_| !C::MULTIPLEXES);
        let (budget, may_yield) = history.spins.budget(transfer_spin.unwrap_or(settings.spin));
        if may_yield && history.yielding.is_paused(started) {
            return None;
        }
        let ratio = settings.kernel_poll_ratio.unwrap_or(DEFAULT_SPINS_PER_KERNEL_POLL).max(1);
        let (mut now, mut end) = (started, started.saturating_add(budget));
        let (mut yielded, mut until_kernel) = (started, ratio);
        while now < end.min(deadline) {
            if may_yield
                && let Some(away) =
                    history.yielding.yield_if_due(now, now - yielded, self.process.host())
            {
                // Time that other threads took is not spinning, but each yield costs a microsecond.
                (end, yielded) = (end + away - 1, now + away);
                if history.yielding.is_paused(now) {
                    return None;
                }
            }
            for _ in 0..if history.yielding.is_core_shared() { 1 } else { SPINS_PER_CLOCK_READ } {
                until_kernel = until_kernel.checked_sub(1).unwrap_or(ratio - 1);
                let check = if until_kernel == 0 { Check::WithKernel } else { Check::Memory };
                if let Some(result) = condition.check(check) {
                    history.spins.note_success();
                    return Some(Ok(result));
                }
                spin_loop();
            }
            if let Err(stop) = self.check_interruption() {
                return Some(Err(stop));
            }
            if settings.vma_options.yields {
                rustix::thread::sched_yield();
            }
            if self.is_locked_out(now, condition.stacks())
                && let Some(result) = condition.check(Check::Complete)
            {
                return Some(Ok(result));
            }
            let before = std::mem::replace(&mut now, Clock::exact());
            condition.counters().inspect(|counters| counters.spin_us.add(now - before));
        }
        None
    }

    /// A spin passes over a stack that is in use. If that lasts, it waits for the lock like any other
    /// call, so that work in steps lets it in, and the wait counts as a pause.
    #[inline]
    fn is_locked_out(self, now: u64, stacks: u64) -> bool {
        let host = self.process.host();
        crate::stacks::indices(stacks).any(|index| now > host.last_polled(index) + LOCKED_OUT)
    }

    #[cold]
    fn sleep<C: Condition>(self, deadline: Option<u64>, condition: &mut C) -> Ended {
        let (stacks, is_starved) =
            (self.process.stacks(), self.thread.history().yielding.is_starved());
        if is_starved {
            self.note_starvation(condition.stacks(), false);
        }
        let mut is_relay = false;
        let (waker, mut watched) = (self.process.wakers().take(), 0);
        self.thread.set_waker(Some(waker));
        let result = loop {
            let mut list = SleepList::new(waker);
            condition.enlist(waker, &mut list);
            let (mask, kernel_entries) = (condition.stacks(), 1..list.entries().len());
            watched |= mask;
            stacks.among(mask).for_each(|stack| stack.lock().begin_sleep(waker, &mut list));
            // Whatever happens after this check also ends the sleep.
            let checked = if mask == 0 { None } else { condition.check(Check::Complete) };
            let slept = if checked.is_none() { self.block(deadline, &mut list) } else { Ok(()) };
            is_relay |= list.entries()[kernel_entries].iter().any(|entry| entry.revents != 0);
            list.count_interrupts(self.process.host());
            list.consume_wake_up();
            stacks.among(mask).for_each(|stack| stack.lock().end_sleep(waker));
            condition.delist(waker);
            match (checked.or_else(|| condition.check(Check::Complete)), slept) {
                (Some(result), _) => break Ok(result),
                (None, Err(stop)) => break Err(stop),
                (None, Ok(())) => {}
            }
        };
        stacks.among(watched).for_each(|stack| stack.lock().pass_on_watch());
        self.thread.set_waker(None);
        self.process.wakers().put_back(waker);
        if is_starved && is_relay && C::MULTIPLEXES {
            self.note_starvation(watched, true);
        }
        result
    }

    /// Counts a sleep of a thread that is short of a core, and gives sockets up if that lasts.
    fn note_starvation(self, stacks: u64, is_relay: bool) {
        let note = if is_relay { Stack::note_starved_relay } else { Stack::note_starved_sleeper };
        for stack in self.process.stacks().among(stacks) {
            if note(&mut stack.lock()) {
                crate::each_socket_in(stack, |mut socket| socket.leave_crowd(is_relay));
            }
        }
    }

    /// Blocks in the kernel once.
    fn block(self, deadline: Option<u64>, list: &mut SleepList) -> Result<(), Stop> {
        shunt_sys::panics::trap("sleep");
        self.check_interruption()?;
        let left = match deadline.map(|deadline| deadline.saturating_sub(Clock::exact())) {
            Some(0) => return Err(Stop::TimedOut),
            left => left.map(Duration::from_micros),
        };
        if !list.can_be_woken() {
            list.limit(UNWAKEABLE_SLEEP);
        }
        self.process.host().counters().inspect(|counters| counters.sleeps.add_shared(1));
        let timeout = [left, list.longest()].into_iter().flatten().min();
        match self.thread.sleep(list.entries(), timeout) {
            Ok(0) if timeout == left && !self.thread.is_interrupted() => Err(Stop::TimedOut),
            Ok(_) => self.check_interruption(),
            Err(Errno::INTR) => Err(Stop::Interrupted),
            Err(error) => Err(Stop::Failed(error)),
        }
    }

    #[inline]
    fn check_interruption(self) -> Result<(), Stop> {
        match self.thread.is_interrupted() {
            true => Err(Stop::Interrupted),
            false if self.thread.must_cancel() => Err(Stop::Cancelled),
            false => Ok(()),
        }
    }
}

/// Rounded up, so that no wait ends early.
fn micros(duration: Duration) -> u64 {
    let fraction = duration.subsec_nanos().div_ceil(1000);
    duration.as_secs().saturating_mul(1_000_000).saturating_add(fraction.into())
}
