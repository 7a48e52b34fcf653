//! Where and at what priority the service thread runs.
//!
//! A thread inherits its maker's CPUs and priority. Behind a real-time thread that spins on the same
//! CPU it would never run. So in a real-time program it moves to the host's ordinary CPUs, if there are
//! any. It takes the next priority above the program's, as a lock's *priority ceiling*: any job that
//! preempted it while it held a stack's lock would stall the real-time threads too.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};
use std::time::Duration;

use rustix::process::{Pid, Resource, getrlimit};
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};
use shunt_sys::{Result, raw};

const HIGHEST_PRIORITY: u32 = 99;
const START_TIMEOUT: Duration = Duration::from_secs(1);
const NO_CPU: usize = usize::MAX;

/// A thread of the program's that has, or is getting, this priority. An ordinary one's is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RealTime {
    /// The calling thread.
    Caller(u32),
    /// One that has yet to start.
    NewThread(u32),
}

pub(super) struct Scheduling {
    /// The service thread's ID, or 0.
    thread: AtomicI32,
    /// The highest priority of any of the program's threads.
    priority: AtomicU32,
    /// The CPU to which a real-time thread is pinned.
    busy_cpu: AtomicUsize,
}

impl Scheduling {
    pub(super) const fn new() -> Self {
        let (thread, priority) = (AtomicI32::new(0), AtomicU32::new(0));
        Self { thread, priority, busy_cpu: AtomicUsize::new(NO_CPU) }
    }

    /// Has `spawn` start the thread. A real-time caller then sleeps, so that the thread can move.
    pub(super) fn starting<T, E>(&self, spawn: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let mut priority = 0_u32;
        // SAFETY: the kernel writes the priority, which is all that `sched_param` holds.
        let _ = unsafe { raw::syscall(libc::SYS_sched_getparam, [0, &raw mut priority as usize]) };
        if priority == 0 {
            return spawn();
        }
        self.note(RealTime::Caller(priority), &[]);
        spawn()
            .inspect(|_| _ = crate::sleep::until(START_TIMEOUT, || self.thread.load(SeqCst) != 0))
    }

    /// The service thread calls this first. `chosen` is `SHUNT_SERVICE_CPUS`.
    pub(super) fn take_place(&self, chosen: &[usize]) {
        self.thread.store(gettid().as_raw_pid(), SeqCst);
        self.place(chosen);
    }

    /// The thread has ended, or is the parent's.
    pub(super) fn forget_thread(&self) {
        self.thread.store(0, SeqCst);
    }

    /// Moves the service thread out of the way of a real-time thread, now or when it starts.
    pub(super) fn note(&self, thread: RealTime, chosen: &[usize]) {
        let (RealTime::Caller(priority) | RealTime::NewThread(priority)) = thread;
        if !(1..=HIGHEST_PRIORITY).contains(&priority) {
            return;
        }
        let own = sched_getaffinity(None).ok().filter(|_| matches!(thread, RealTime::Caller(_)));
        let busy = own.as_ref().and_then(sole_cpu);
        let has_moved = busy.is_some_and(|cpu| self.busy_cpu.swap(cpu, SeqCst) != cpu);
        if self.priority.fetch_max(priority, SeqCst) < priority || has_moved {
            self.place(chosen);
        }
    }

    fn place(&self, chosen: &[usize]) {
        let Some(thread) = Pid::from_raw(self.thread.load(SeqCst)) else { return };
        let (priority, busy) = (self.priority.load(SeqCst), self.busy_cpu.load(SeqCst));
        if !chosen.is_empty() {
            if let Err(error) = sched_setaffinity(Some(thread), &set_of(chosen.iter().copied())) {
                tracing::warn!(
                    "SHUNT_SERVICE_CPUS: cannot run the service thread on {chosen:?}: {error}"
                );
            }
        } else if priority != 0 {
            // Process 1 keeps off the CPUs that the host has isolated.
            let masks =
                [Pid::INIT, thread].map(|it| sched_getaffinity(Some(it)).unwrap_or_default());
            let others = masks.iter().flat_map(cpus_in).filter(|&cpu| cpu != busy);
            // This fails if there is none, or if a cpuset forbids them all.
            let _ = sched_setaffinity(Some(thread), &set_of(others));
        }
        let sole = || sched_getaffinity(Some(thread)).ok().as_ref().and_then(sole_cpu);
        if priority != 0
            && let Err(error) = raise_above(thread, priority)
            && sole() == Some(busy)
        {
            tracing::warn!(
                "a real-time thread may starve the service thread ({error}); set SHUNT_SERVICE_CPUS"
            );
        }
    }
}

/// Failing that, `thread` gets the highest priority that the process may give it.
fn raise_above(thread: Pid, priority: u32) -> Result<usize> {
    let set = |priority: u32| {
        let (thread, policy) = (thread.as_raw_pid() as usize, libc::SCHED_FIFO as usize);
        let arguments = [thread, policy, &raw const priority as usize];
        // SAFETY: the kernel only reads the priority, which is all that `sched_param` holds.
        unsafe { raw::syscall(libc::SYS_sched_setscheduler, arguments) }
    };
    let ceiling = HIGHEST_PRIORITY.min(priority + 1);
    let permitted = || getrlimit(Resource::Rtprio).current.unwrap_or(0).min(ceiling.into());
    set(ceiling).or_else(|_| set(permitted() as u32))
}

fn cpus_in(set: &CpuSet) -> impl Iterator<Item = usize> {
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu))
}

fn sole_cpu(set: &CpuSet) -> Option<usize> {
    cpus_in(set).next().filter(|_| set.count() == 1)
}

fn set_of(cpus: impl Iterator<Item = usize>) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(cpu));
    set
}
