//! The service thread: it opens rings, and runs timers and drains rings while the program does not.

mod audit;
mod confinement;
mod scheduling;
mod worker;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use once_cell::race::OnceRef;
use rustix::process::{Pid, getpid};
use rustix::thread::gettid;
use shunt_sockets::Waker;
use shunt_sys::{Guard, HiddenFd, Lock, StaticRef, raw, signal};

pub use self::confinement::Confinement;
pub use self::scheduling::RealTime;
use self::scheduling::Scheduling;
use self::worker::Worker;
use crate::process::Process;

const STACK_SIZE: usize = 512 << 10;
/// Signals 32 and 33, which glibc needs every thread to take.
const GLIBC_SIGNALS: u64 = 0b11 << 31;

/// Starts, wakes and stops the thread.
pub(crate) struct Service {
    /// Held while the thread works, so that it is asleep whenever anyone else holds it.
    working: Lock<()>,
    /// Locked only by holders of a stack's lock, and to stop the thread, so `fork` need not take it.
    thread: Lock<Option<JoinHandle<Pid>>>,
    waker: StaticRef<Waker>,
    stopping: AtomicBool,
    /// The thread runs whenever the process has a ring.
    running: AtomicBool,
    /// Told when that changes.
    observer: OnceRef<'static, fn(bool)>,
    scheduling: Scheduling,
    confinement: confinement::State,
}

impl Service {
    pub(crate) const fn new() -> Self {
        Self {
            working: Lock::new(()),
            thread: Lock::new(None),
            waker: StaticRef::new(),
            stopping: AtomicBool::new(false),
            running: AtomicBool::new(false),
            observer: OnceRef::new(),
            scheduling: Scheduling::new(),
            confinement: confinement::State::new(),
        }
    }

    /// Keeps the thread from working.
    pub(crate) fn hold(&self) -> Guard<'_, ()> {
        self.working.lock()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.running.load(Acquire)
    }

    pub(crate) fn observe(&self, observer: &'static fn(bool)) {
        self.observer.get_or_init(|| observer)(self.is_running());
    }

    fn set_running(&self, running: bool) {
        self.running.store(running, Release);
        self.observer.get().inspect(|observer| observer(running));
    }

    /// Starts the thread, or wakes it. Returns false if it cannot run.
    pub(crate) fn wake(&'static self, process: &'static Process) -> bool {
        let mut thread = self.thread.lock();
        let Some(waker) = self.waker.get().or_else(Waker::open) else { return false };
        self.waker.set(Some(waker));
        if thread.is_none() {
            // Opened by the thread itself, it would take a number that the program may be counting on.
            let status = crate::status::open("self").and_then(HiddenFd::duplicate).ok();
            let run = move || {
                Worker::default().run(process, self, waker, status);
                self.scheduling.forget_thread();
                gettid()
            };
            let builder = Builder::new().name("shunt".into()).stack_size(STACK_SIZE);
            // The thread inherits this mask, and so never runs a handler of the program's.
            let mask = signal::set_mask(signal::ALL & !GLIBC_SIGNALS);
            let spawned = self.scheduling.starting(|| builder.spawn(run));
            signal::set_mask(mask);
            let report = |error| {
                let advice = "allow the program more processes (RLIMIT_NPROC, pids.max)";
                process
                    .host()
                    .report(format!("cannot start the service thread ({error}); {advice}"))
            };
            *thread = spawned.map_err(report).ok();
            self.set_running(thread.is_some());
        }
        waker.wake();
        thread.is_some()
    }

    /// Keeps the thread from starving behind a real-time one. `cpus` is `SHUNT_SERVICE_CPUS`.
    pub(crate) fn make_way_for(&self, thread: RealTime, cpus: &[usize]) {
        self.scheduling.note(thread, cpus);
    }

    /// Ends the thread. The caller holds no lock.
    pub(crate) fn stop(&self) {
        let Some(thread) = self.thread.lock().take() else { return };
        self.stopping.store(true, Release);
        self.waker.get().inspect(|waker| waker.wake());
        if let Ok(id) = thread.join() {
            // `unshare` and `setns` refuse while the kernel still counts the thread.
            crate::sleep::until(Duration::from_secs(1), || !exists(id));
        }
        self.stopping.store(false, Release);
        self.set_running(false);
    }

    /// What wakes the thread, if there is one.
    pub(crate) fn running_waker(&self) -> Option<&'static Waker> {
        let is_alive = |thread: &JoinHandle<_>| !thread.is_finished();
        self.waker.get().filter(|_| self.thread.lock().as_ref().is_some_and(is_alive))
    }

    /// Forgets the parent's thread, in a forked child.
    pub(crate) fn reset_after_fork(&self) {
        std::mem::forget(self.thread.lock().take());
        self.waker.set(None);
        self.scheduling.forget_thread();
        self.confinement.reset_after_fork();
        self.stopping.store(false, Release);
        self.set_running(false);
    }
}

fn exists(thread: Pid) -> bool {
    let ids = [getpid(), thread].map(|id| id.as_raw_nonzero().get() as usize);
    // SAFETY: signal 0 is never sent.
    unsafe { raw::syscall(libc::SYS_tgkill, [ids[0], ids[1], 0]) }.is_ok()
}
