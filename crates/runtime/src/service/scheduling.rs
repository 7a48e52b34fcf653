//! Where and at what priority the service thread runs.
//!
//! A thread inherits its maker's CPUs and priority. Behind a real-time thread that spins on the same
//! CPU it would never run. So in a real-time program it moves to the host's ordinary CPUs, at
//! ordinary priority. If there is no other CPU, it preempts the program instead.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::time::Duration;

use rustix::process::{Pid, Resource, getrlimit};
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};
use shunt_sys::{Result, raw};

const HIGHEST_PRIORITY: u64 = 99;
const START_TIMEOUT: Duration = Duration::from_secs(1);
const NO_CPU: usize = usize::MAX;

/// A thread of the program's that is, or is becoming, a real-time one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RealTime {
    /// The calling thread.
    Caller,
    /// One that has yet to start.
    NewThread,
}

impl RealTime {
    /// Whether `policy` is a real-time one.
    pub fn is_policy(policy: i32) -> bool {
        matches!(policy & !libc::SCHED_RESET_ON_FORK, libc::SCHED_FIFO | libc::SCHED_RR)
    }
}

pub(super) struct Scheduling {
    /// The service thread's ID, or 0.
    thread: AtomicI32,
    is_real_time: AtomicBool,
    /// The CPU to which a real-time thread is pinned.
    busy_cpu: AtomicUsize,
}

impl Scheduling {
    pub(super) const fn new() -> Self {
        let (thread, is_real_time) = (AtomicI32::new(0), AtomicBool::new(false));
        Self { thread, is_real_time, busy_cpu: AtomicUsize::new(NO_CPU) }
    }

    /// Has `spawn` start the thread. A real-time caller then sleeps, so that the thread can move.
    pub(super) fn starting<T, E>(&self, spawn: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        // SAFETY: it takes no pointer and changes nothing.
        let policy = unsafe { raw::syscall(libc::SYS_sched_getscheduler, [0]) };
        if !policy.is_ok_and(|policy| RealTime::is_policy(policy as i32)) {
            return spawn();
        }
        self.note(RealTime::Caller, &[]);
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
        let own = sched_getaffinity(None).ok().filter(|_| thread == RealTime::Caller);
        let busy = own.as_ref().and_then(sole_cpu);
        let has_moved = busy.is_some_and(|cpu| self.busy_cpu.swap(cpu, SeqCst) != cpu);
        if !self.is_real_time.swap(true, SeqCst) || has_moved {
            self.place(chosen);
        }
    }

    fn place(&self, chosen: &[usize]) {
        let Some(thread) = Pid::from_raw(self.thread.load(SeqCst)) else { return };
        let (is_real_time, busy) = (self.is_real_time.load(SeqCst), self.busy_cpu.load(SeqCst));
        if !chosen.is_empty() {
            if let Err(error) = sched_setaffinity(Some(thread), &set_of(chosen.iter().copied())) {
                tracing::warn!(
                    "SHUNT_SERVICE_CPUS: cannot run the service thread on {chosen:?}: {error}"
                );
            }
        } else if is_real_time {
            // Process 1 keeps off the CPUs that the host has isolated.
            let masks =
                [Pid::INIT, thread].map(|it| sched_getaffinity(Some(it)).unwrap_or_default());
            let others = masks.iter().flat_map(cpus_in).filter(|&cpu| cpu != busy);
            // This fails if there is none, or if a cpuset forbids them all.
            let _ = sched_setaffinity(Some(thread), &set_of(others));
        }
        if is_real_time {
            let sole = sched_getaffinity(Some(thread)).ok().as_ref().and_then(sole_cpu);
            set_priority(thread, sole.is_some_and(|cpu| cpu == busy));
        }
    }
}

fn set_priority(thread: Pid, must_preempt: bool) {
    let set = |policy: i32, priority: u64| {
        let priority = priority as i32;
        let arguments =
            [thread.as_raw_pid() as usize, policy as usize, &raw const priority as usize];
        // SAFETY: the kernel only reads the priority, which is all that `sched_param` holds.
        unsafe { raw::syscall(libc::SYS_sched_setscheduler, arguments) }
    };
    let permitted = || getrlimit(Resource::Rtprio).current.unwrap_or(0).min(HIGHEST_PRIORITY);
    let result = match must_preempt {
        true => {
            set(libc::SCHED_FIFO, HIGHEST_PRIORITY).or_else(|_| set(libc::SCHED_FIFO, permitted()))
        }
        false => set(libc::SCHED_OTHER, 0),
    };
    if let Err(error) = result {
        tracing::warn!(
            "a real-time thread may starve the service thread ({error}); set SHUNT_SERVICE_CPUS"
        );
    }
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
