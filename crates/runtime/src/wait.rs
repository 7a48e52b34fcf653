//! The one wait loop: spin on the rings, then arm them and sleep.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shunt_settings::{RingPolicy, Spin};
use shunt_sockets::{EpollSet, SleepList, SocketId, Stack, Waker};
use shunt_stats::{Call, Multiplexer};
use shunt_sys::{Clock, Errno, Guard, Lock, Result};

use crate::process::Process;
use crate::thread::{BLIND_NAP, Thread};

/// Spins between looks at the clock.
const SPINS_PER_CLOCK_READ: u32 = 16;
/// Spins between looks at the kernel's descriptors.
const DEFAULT_SPINS_PER_GLANCE: u32 = 64;
/// After this many futile spins in a row, most waits go straight to sleep.
const FUTILE_SPINS_TOLERATED: u8 = 4;
/// Then one wait in this many still spins, to find out whether that pays again.
const WAITS_PER_PROBE: u8 = 32;
/// A longer budget is a deliberate choice, and is always spent.
const LONGEST_ADAPTIVE_SPIN: Duration = Duration::from_millis(1);

/// How long a readiness call may wait, and under which signal mask.
#[derive(Clone, Copy, Debug)]
pub struct WaitLimits {
    /// `None` is for ever.
    pub timeout: Option<Duration>,
    /// Replaces the thread's mask during the wait.
    pub signal_mask: Option<u64>,
}

/// How a readiness call goes on.
#[derive(Clone, Copy, Debug)]
pub enum Waited {
    /// It is over.
    Done(Result<usize>),
    /// Let cancellation have its turn, then ask again.
    Restart,
    /// The kernel makes it; tell the set afterwards.
    Kernel(&'static EpollSet),
    /// It does not concern Shunt.
    Untracked,
}

impl Waited {
    /// Counts it if it is over.
    #[inline(always)]
    pub(crate) fn counted(self, counters: Option<&Multiplexer>, call: Call) -> Self {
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

/// How hard a check tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Look {
    /// Reads memory, and passes over a stack that another thread is using.
    Spin,
    /// As `Spin`, and also asks the kernel about its descriptors.
    Glance,
    /// Misses nothing.
    Thorough,
}

impl Look {
    #[inline(always)]
    pub(crate) fn lock(self, stack: &'static Lock<Stack>) -> Option<Guard<'static, Stack>> {
        if self == Self::Thorough { Some(stack.lock()) } else { stack.try_lock() }
    }
}

/// Something to wait for.
pub(crate) trait Condition {
    type Output;

    /// Whether it is `select`, `poll` or `epoll_wait`, and no blocking send or receive.
    const MULTIPLEXES: bool = false;

    /// A multiplexer's counters.
    fn counters(&self) -> Option<&'static Multiplexer> {
        None
    }

    /// Those of its sockets that `stack` has.
    fn sockets(&self, stack: &Stack) -> Vec<SocketId>;

    /// The stacks whose rings can bring it about, as a mask.
    fn stacks(&self) -> u64;

    fn check(&mut self, look: Look) -> Option<Self::Output>;

    /// Has `waker` woken by any change that Shunt makes, and lists the kernel's descriptors.
    fn enlist(&mut self, waker: &'static Waker, sleep: &mut SleepList);

    fn delist(&mut self, waker: &'static Waker);
}

impl Process {
    /// Waits for a readiness condition whose first check has failed.
    #[inline]
    pub(crate) fn wait_for_readiness<C: Condition>(
        &'static self,
        thread: &Thread,
        limits: WaitLimits,
        condition: &mut C,
    ) -> Result<Option<C::Output>, Waited> {
        let mut wait = || self.wait(thread, limits.timeout, condition);
        let result = match limits.signal_mask {
            Some(mask) => {
                thread.with_mask(mask, wait, |result| matches!(result, Err(Stop::Interrupted)))
            }
            None if limits.timeout == Some(Duration::ZERO) => Err(Stop::TimedOut),
            None => wait(),
        };
        match result {
            Ok(output) => Ok(Some(output)),
            Err(Stop::TimedOut) => Ok(None),
            Err(Stop::Interrupted) => Err(Waited::Done(Err(Errno::INTR))),
            Err(Stop::Failed(error)) => Err(Waited::Done(Err(error))),
            Err(Stop::Cancelled) => Err(Waited::Restart),
        }
    }

    /// Waits for a condition whose first check has failed.
    #[inline]
    pub(crate) fn wait<C: Condition>(
        &'static self,
        thread: &Thread,
        timeout: Option<Duration>,
        condition: &mut C,
    ) -> Result<C::Output, Stop> {
        let started = Clock::exact();
        let deadline = timeout.map(|timeout| started.saturating_add(micros(timeout)));
        let counters = self.host().counters();
        if self.host().settings().rings == RingPolicy::Thread {
            self.check_migration(thread, started, condition);
        }
        if condition.stacks() != 0
            && let Some(output) = self.spin(thread, started, deadline, condition)?
        {
            counters.inspect(|counters| counters.spin_hits.add_shared(1));
            return Ok(output);
        }
        let result = self.sleep(thread, deadline, condition);
        condition.counters().inspect(|counters| counters.wake_ups.add(result.is_ok().into()));
        if let (Err(Stop::TimedOut), Some(counters)) = (&result, counters) {
            counters.timeouts.add_shared(1);
        }
        result
    }

    #[inline]
    fn spin<C: Condition>(
        &'static self,
        thread: &Thread,
        started: u64,
        deadline: Option<u64>,
        condition: &mut C,
    ) -> Result<Option<C::Output>, Stop> {
        let settings = self.host().settings();
        let own_spin = settings.vma_options.transfer_spin.filter(|_| !C::MULTIPLEXES);
        let spin = own_spin.unwrap_or(settings.spin);
        let adapts = matches!(spin, Spin::For(budget) if budget <= LONGEST_ADAPTIVE_SPIN);
        let budget = match spin {
            _ if adapts && !is_worth_spinning(thread) => 0,
            Spin::For(budget) => micros(budget),
            Spin::Forever => u64::MAX,
        };
        let (mut end, deadline) = (started.saturating_add(budget), deadline.unwrap_or(u64::MAX));
        let spins_per_glance =
            settings.kernel_poll_ratio.unwrap_or(DEFAULT_SPINS_PER_GLANCE).max(1);
        let (mut now, mut yielded, mut until_glance) = (started, started, spins_per_glance);
        while now < end.min(deadline) {
            if adapts && let Some(away) = thread.yielding.yield_if_due(now, now - yielded) {
                // Others' time is not spinning, but each yield uses up some of the budget.
                (end, yielded) = (end + away - 1, now + away);
            }
            let spins = if thread.yielding.has_company() { 1 } else { SPINS_PER_CLOCK_READ };
            for _ in 0..spins {
                until_glance = until_glance.checked_sub(1).unwrap_or(spins_per_glance - 1);
                if let Some(output) =
                    condition.check(if until_glance == 0 { Look::Glance } else { Look::Spin })
                {
                    thread.futile_spins.store(0, Relaxed);
                    return Ok(Some(output));
                }
                spin_loop();
            }
            interruption(thread)?;
            if settings.vma_options.yields {
                rustix::thread::sched_yield();
            }
            let before = std::mem::replace(&mut now, Clock::exact());
            condition.counters().inspect(|counters| counters.spin_us.add(now - before));
        }
        Ok(None)
    }

    #[cold]
    fn sleep<C: Condition>(
        &'static self,
        thread: &Thread,
        deadline: Option<u64>,
        condition: &mut C,
    ) -> Result<C::Output, Stop> {
        if thread.yielding.is_starved() {
            self.stacks_in(condition.stacks())
                .for_each(|stack| stack.lock().note_starved_sleeper());
        }
        let waker = self.take_waker();
        thread.waker.set(Some(waker));
        let mut watched = 0;
        let result = loop {
            let mut list = SleepList::new(waker);
            condition.enlist(waker, &mut list);
            let stacks = condition.stacks();
            watched |= stacks;
            self.stacks_in(stacks).for_each(|stack| stack.lock().begin_sleep(waker, &mut list));
            // Whatever happens after this check also ends the sleep.
            let checked = if stacks == 0 { None } else { condition.check(Look::Thorough) };
            let slept =
                if checked.is_none() { self.nap(thread, deadline, &mut list) } else { Ok(()) };
            list.count_interrupts(self.host());
            list.consume_wake_up();
            self.stacks_in(stacks).for_each(|stack| stack.lock().end_sleep(waker));
            condition.delist(waker);
            match (checked.or_else(|| condition.check(Look::Thorough)), slept) {
                (Some(output), _) => break Ok(output),
                (None, Err(stop)) => break Err(stop),
                (None, Ok(())) => {}
            }
        };
        self.stacks_in(watched).for_each(|stack| stack.lock().pass_on_watch());
        thread.waker.set(None);
        self.return_waker(waker);
        result
    }

    fn nap(
        &'static self,
        thread: &Thread,
        deadline: Option<u64>,
        list: &mut SleepList,
    ) -> Result<(), Stop> {
        shunt_sys::panics::trap("sleep");
        interruption(thread)?;
        let left = match deadline.map(|deadline| deadline.saturating_sub(Clock::exact())) {
            Some(0) => return Err(Stop::TimedOut),
            left => left.map(Duration::from_micros),
        };
        if !list.can_be_woken() {
            list.limit(BLIND_NAP);
        }
        self.host().counters().inspect(|counters| counters.sleeps.add_shared(1));
        let timeout = [left, list.longest()].into_iter().flatten().min();
        match thread.sleep(list.entries(), timeout) {
            Ok(0) if timeout == left && !thread.is_interrupted() => Err(Stop::TimedOut),
            Ok(_) => interruption(thread),
            Err(Errno::INTR) => Err(Stop::Interrupted),
            Err(error) => Err(Stop::Failed(error)),
        }
    }
}

#[inline]
fn interruption(thread: &Thread) -> Result<(), Stop> {
    if thread.is_interrupted() {
        Err(Stop::Interrupted)
    } else if thread.must_cancel() {
        Err(Stop::Cancelled)
    } else {
        Ok(())
    }
}

/// Spinning is wasted on a quiet socket, and harmful when the peer needs this very core. Counts
/// this wait as futile until it proves otherwise.
fn is_worth_spinning(thread: &Thread) -> bool {
    let futile = thread.futile_spins.load(Relaxed);
    let probe = futile == FUTILE_SPINS_TOLERATED + WAITS_PER_PROBE;
    thread.futile_spins.store(if probe { FUTILE_SPINS_TOLERATED } else { futile + 1 }, Relaxed);
    futile < FUTILE_SPINS_TOLERATED || probe
}

/// Rounded up, so that no wait ends early.
fn micros(duration: Duration) -> u64 {
    duration
        .as_secs()
        .saturating_mul(1_000_000)
        .saturating_add(duration.subsec_nanos().div_ceil(1000).into())
}
