//! The service thread: it opens rings, and runs timers and drains rings while the program does not.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, gettid, sched_setaffinity};
use shunt_handover::Heartbeat;
use shunt_sockets::{Host, SleepList, Waker};
use shunt_sys::{Clock, HiddenFd, Lock, StaticRef, raw};

use crate::inheritances::Searches;
use crate::nap;
use crate::process::Process;
use crate::status::{self, Status};
use crate::thread::with_signals_blocked;

/// All in microseconds. A stack that the program has not polled for a tick is the service's to run.
const SHORTEST_TICK: u64 = 1_000;
const IDLE_TICK: u64 = 25_000;
const IDLE_AFTER: u64 = 1_000_000;
const INSPECTION_INTERVAL: u64 = 100_000;
const LAST_THREAD_CHECK_INTERVAL: u64 = 1_000_000;
/// Between the steps of a sweep, this is long enough for a thread that waits for the lock to wake.
const SWEEP_PAUSE: Duration = Duration::from_micros(100);
const STACK_SIZE: usize = 512 << 10;

pub(crate) struct Service {
    /// Held while the thread works, so that it is asleep whenever anyone else holds it.
    pub(crate) gate: Lock<()>,
    /// Locked only by holders of a stack's lock, and to stop the thread.
    thread: Lock<Option<JoinHandle<Pid>>>,
    waker: StaticRef<Waker>,
    stopping: AtomicBool,
    /// The thread runs whenever the process has a ring.
    running: AtomicBool,
    /// Told when that changes.
    observer: StaticRef<fn(bool)>,
}

impl Service {
    pub(crate) const fn new() -> Self {
        Self {
            gate: Lock::new(()),
            thread: Lock::new(None),
            waker: StaticRef::new(),
            stopping: AtomicBool::new(false),
            running: AtomicBool::new(false),
            observer: StaticRef::new(),
        }
    }

    pub(crate) fn is_running(&self) -> bool {
        self.running.load(Acquire)
    }

    fn set_running(&self, running: bool) {
        self.running.store(running, Release);
        self.observer.get().inspect(|observer| observer(running));
    }

    /// Ends the thread. The caller holds no lock.
    pub(crate) fn stop(&self) {
        let thread = self.thread.lock().take();
        if let Some(thread) = thread {
            self.stopping.store(true, Release);
            self.waker.get().inspect(|waker| waker.wake());
            if let Ok(id) = thread.join() {
                // `unshare` and `setns` refuse while the kernel still counts the thread.
                nap::until(Duration::from_secs(1), || !exists(id));
            }
            self.stopping.store(false, Release);
            self.set_running(false);
        }
    }

    /// What wakes the thread, if there is one.
    pub(crate) fn running_waker(&self) -> Option<&'static Waker> {
        self.waker
            .get()
            .filter(|_| self.thread.lock().as_ref().is_some_and(|thread| !thread.is_finished()))
    }

    /// Forgets the parent's thread, in a forked child.
    pub(crate) fn reset_after_fork(&self) {
        mem::forget(self.thread.lock().take());
        self.waker.set(None);
        self.stopping.store(false, Release);
        self.set_running(false);
    }
}

/// When things were last done, in microseconds.
#[derive(Default)]
struct Schedule {
    traffic: u64,
    inspection: u64,
    audits: u32,
    last_thread_check: u64,
    hand_back_requests: u32,
    searches: Searches,
    /// The stacks that the sweep has yet to finish, as a mask, and its place in the first of them.
    unswept: u64,
    sweep_position: usize,
    /// How many streams the watcher had taken when it began.
    taken_before_sweep: u32,
}

impl Process {
    /// Has `observer` told when the process gets its first ring, and when it has none again.
    pub fn observe_rings(&self, observer: &'static fn(bool)) {
        self.service.observer.set(Some(observer));
        observer(self.service.is_running());
    }

    /// Starts the thread, or wakes it. Returns false if it cannot run.
    pub(crate) fn wake_service(&'static self) -> bool {
        let mut thread = self.service.thread.lock();
        let Some(waker) = self.service.waker.get().or_else(Waker::open) else { return false };
        self.service.waker.set(Some(waker));
        if thread.is_none() {
            // Opened by the thread itself, it would take a number that the program may be counting on.
            let status = status::open("self").and_then(HiddenFd::duplicate).ok();
            let builder = Builder::new().name("shunt".into()).stack_size(STACK_SIZE);
            let spawned = with_signals_blocked(|| {
                builder.spawn(move || {
                    self.serve(waker, status);
                    gettid()
                })
            });
            *thread = spawned
                .inspect_err(|error| tracing::warn!("cannot start the service thread: {error}"))
                .ok();
            self.service.set_running(thread.is_some());
        }
        waker.wake();
        thread.is_some()
    }

    fn serve(&'static self, waker: &'static Waker, status: Option<HiddenFd>) {
        let (thread, host) = ((self.current_thread)(), self.host());
        thread.enter();
        let _unobserved = shunt_sys::Unobserved::begin();
        pin(host);
        let mut schedule = Schedule::default();
        while !self.service.stopping.load(Acquire) {
            host.heartbeat().inspect(|heartbeat| heartbeat.beat());
            let mut list = SleepList::new(waker);
            let round = std::panic::AssertUnwindSafe(|| {
                let _gate = self.service.gate.lock();
                self.run_round(host, &mut schedule, &mut list);
            });
            if let Err(panic) = std::panic::catch_unwind(round) {
                self.recover(panic);
                return;
            }
            if is_due(&mut schedule.last_thread_check, LAST_THREAD_CHECK_INTERVAL)
                && status.as_ref().is_some_and(is_last_thread)
            {
                return self.before_exit();
            }
            let timeout = list.longest();
            let _ = thread.sleep(list.entries(), timeout);
            list.count_interrupts(host);
            list.consume_wake_up();
        }
    }

    fn run_round(
        &'static self,
        host: &'static Host,
        schedule: &mut Schedule,
        list: &mut SleepList,
    ) {
        // Each can take long, so the stacks are run between one and the next.
        if let Some((index, opened)) = host.open_wanted_ring() {
            self.stack(index).inspect(|stack| stack.lock().install_ring(opened));
            list.limit(Duration::ZERO);
        }
        let requests = host.hand_back_requests();
        let requested = mem::replace(&mut schedule.hand_back_requests, requests) != requests;
        if requested {
            schedule.searches.reset_back_off();
        }
        self.end_inheritances(&mut schedule.searches);
        let inspecting = is_due(&mut schedule.inspection, INSPECTION_INTERVAL);
        if let Some(counters) = host.counters().filter(|_| inspecting) {
            crate::log::follow_requests(counters);
        }
        if inspecting {
            schedule.audits = schedule.audits.wrapping_add(1);
            self.audit(schedule.audits);
        }
        let tick =
            (host.settings().service_interval.as_micros() as u64).clamp(SHORTEST_TICK, IDLE_TICK);
        let now = Clock::exact();
        for index in 0..shunt_sockets::STACK_LIMIT as u8 {
            let Some(stack) = self.stack(index) else { continue };
            let since_poll = now.saturating_sub(host.last_polled(index));
            let neglected = since_poll >= tick;
            if !neglected {
                list.limit(Duration::from_micros((tick - since_poll).max(SHORTEST_TICK)));
                schedule.traffic = now;
            }
            if neglected || requested || inspecting {
                let mut stack = stack.lock();
                if requested {
                    stack.hand_back_shared();
                }
                if inspecting {
                    stack.inspect();
                }
                if neglected && stack.poll_for_program(list) {
                    schedule.traffic = now;
                }
            }
        }
        if schedule.unswept == 0 && (inspecting || host.has_taken_streams()) {
            schedule.unswept = self.stacks_in_use();
            schedule.taken_before_sweep = host.heartbeat().map_or(0, Heartbeat::taken);
        }
        if !self.continue_sweep(schedule) {
            list.limit(SWEEP_PAUSE);
        } else if let Some(heartbeat) = host.heartbeat() {
            heartbeat.note_released(schedule.taken_before_sweep);
        }
        let is_idle = now - schedule.traffic >= IDLE_AFTER;
        list.limit(Duration::from_micros(if is_idle { IDLE_TICK } else { tick }));
    }

    /// Returns whether no sweep is under way any more.
    fn continue_sweep(&self, schedule: &mut Schedule) -> bool {
        while let Some(stack) = self.stacks_in(schedule.unswept).next() {
            let next = stack.lock().sweep_from(schedule.sweep_position);
            schedule.sweep_position = next.unwrap_or(0);
            if next.is_some() {
                return false;
            }
            schedule.unswept &= schedule.unswept - 1;
        }
        true
    }
}

fn is_due(last: &mut u64, interval: u64) -> bool {
    let now = Clock::exact();
    let due = now - *last >= interval;
    if due {
        *last = now;
    }
    due
}

fn pin(host: &Host) {
    let cpus = &host.settings().service_cpus;
    if cpus.is_empty() {
        return;
    }
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    if let Err(error) = sched_setaffinity(None, &set) {
        tracing::warn!("SHUNT_SERVICE_CPUS: cannot run the service thread on {cpus:?}: {error}");
    }
}

fn exists(thread: Pid) -> bool {
    let ids = [getpid(), thread].map(|id| id.as_raw_nonzero().get() as usize);
    // SAFETY: signal 0 is never sent.
    unsafe { raw::syscall(libc::SYS_tgkill, [ids[0], ids[1], 0]) }.is_ok()
}

/// After `pthread_exit` in `main`, a process ends with its last thread, which must not be this one.
fn is_last_thread(status: &HiddenFd) -> bool {
    Status::read(status).is_ok_and(|status| status.main_thread_ended && status.threads == 2)
}
