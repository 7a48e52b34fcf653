//! The process as a whole: its parts, its start, pausing it, and its end.

mod fork;
mod tracking;

use std::any::Any;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::Duration;

use once_cell::race::OnceRef;
use shunt_handover::Fate;
use shunt_settings::Settings;
use shunt_sockets::{AllowedCall, EpollSet, Host};
use shunt_stats::{Call, Multiplexer, Reason};
use shunt_sys::panics::{self, Panic};
use shunt_sys::{Guard, Lock, Pause, keeping_errno};

pub use self::fork::Forking;
use crate::alternate_stack::on_alternate_stack;
use crate::cancellation::{Cancellers, uncancellable};
use crate::capabilities::AmbientCapabilities;
use crate::descriptors::Descriptors;
use crate::inheritance::{Inheritable, Inheritances, Program};
use crate::io_uring;
use crate::service::{RealTime, Service};
use crate::sets::Sets;
use crate::stacks::Stacks;
use crate::thread::{Caller, Thread};
use crate::wakers::Wakers;

const LEAST_HAND_BACK_TIMEOUT: Duration = Duration::from_secs(1);
/// Several times what a hand-back takes.
const TIMEOUT_PER_SOCKET: Duration = Duration::from_millis(1);

/// State that a higher layer keeps for the process. A forked child forgets it without dropping it.
pub type Extension = Option<Box<dyn Any + Send>>;

/// Everything that Shunt keeps for one process.
pub struct Process {
    descriptors: &'static Descriptors,
    current_thread: fn() -> &'static Thread,
    pid: AtomicI32,
    retired: AtomicBool,
    /// This lock is also held to make the host.
    extension: Lock<Extension>,
    host: OnceRef<'static, Host>,
    stacks: Stacks,
    sets: Sets,
    wakers: Wakers,
    service: Service,
    inheritances: Inheritances,
    cancellers: Cancellers,
    /// Whoever holds this lock takes no other.
    io_urings: Lock<io_uring::Table>,
}

impl Process {
    /// A process that has done nothing yet.
    pub const fn new(descriptors: &'static Descriptors, thread: fn() -> &'static Thread) -> Self {
        Self {
            descriptors,
            current_thread: thread,
            pid: AtomicI32::new(0),
            retired: AtomicBool::new(false),
            extension: Lock::new(None),
            host: OnceRef::new(),
            stacks: Stacks::new(descriptors),
            sets: Sets::new(descriptors),
            wakers: Wakers::new(),
            service: Service::new(),
            inheritances: Inheritances::new(),
            cancellers: Cancellers::new(),
            io_urings: Lock::new(io_uring::Table::new()),
        }
    }

    /// Its stacks, and through them its sockets.
    #[inline(always)]
    pub fn stacks(&self) -> &Stacks {
        &self.stacks
    }

    /// Its calls of `pthread_cancel`.
    pub fn cancellers(&self) -> &Cancellers {
        &self.cancellers
    }

    #[inline(always)]
    pub(crate) fn descriptors(&self) -> &'static Descriptors {
        self.descriptors
    }

    pub(crate) fn current_thread(&self) -> &'static Thread {
        (self.current_thread)()
    }

    pub(crate) fn service(&self) -> &Service {
        &self.service
    }

    /// A thread is about to get a real-time priority.
    pub fn before_real_time(&self, thread: RealTime) {
        if let Some(host) = self.active_host() {
            self.service.make_way_for(thread, &host.settings().service_cpus);
        }
    }

    pub(crate) fn wakers(&self) -> &Wakers {
        &self.wakers
    }

    pub(crate) fn inheritances(&self) -> &Inheritances {
        &self.inheritances
    }

    pub(crate) fn io_urings(&self) -> Guard<'_, io_uring::Table> {
        self.io_urings.lock()
    }

    /// Locks the extension. Until the guard drops, no thread forks or moves a hidden descriptor.
    pub fn extension(&self) -> Guard<'_, Extension> {
        self.extension.lock()
    }

    /// What its stacks share. The first call reads the settings.
    #[inline]
    pub fn host(&'static self) -> &'static Host {
        self.host.get().unwrap_or_else(|| self.make_host())
    }

    #[cold]
    fn make_host(&'static self) -> &'static Host {
        let _process = self.extension.lock();
        self.host.get_or_init(|| {
            self.pid.store(own_pid(), Relaxed);
            let parsed = Settings::parse(std::env::vars_os());
            crate::log::start(&parsed.settings);
            parsed.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            let wake = Box::new(move || self.wake_service());
            let forget = Box::new(move |fd| self.descriptors.clear(fd));
            Box::leak(Box::new(Host::new(parsed.settings, wake, forget)))
        })
    }

    /// The host, if there is one and Shunt may still make system calls.
    fn active_host(&self) -> Option<&'static Host> {
        self.host.get().filter(|_| !self.is_retired())
    }

    #[inline(always)]
    pub(crate) fn set_counters(&self, set: &EpollSet) -> Option<&'static Multiplexer> {
        set.counters.get().or_else(|| self.find_set_counters(set))
    }

    #[cold]
    #[inline(never)]
    fn find_set_counters(&self, set: &EpollSet) -> Option<&'static Multiplexer> {
        let counters = self.host.get()?.published()?.epoll_set(set.index());
        counters.inspect(|_| set.counters.set(counters))
    }

    /// Ends a `poll` that the kernel has made, and that found `ready` entries unless it failed.
    #[inline(always)]
    pub fn end_allowed_poll(&self, call: AllowedCall<'_>, ready: Option<usize>) {
        call.end();
        let host = self.host.get().filter(|_| !self.descriptors.is_wiped());
        if let Some(counters) = host.and_then(Host::published).map(|it| it.poll_or_select(false)) {
            counters.count(Call::Poll, ready);
            counters.kernel_ready.add(ready.unwrap_or(0) as u64);
        }
    }

    /// The calling thread has been held up for so many microseconds.
    pub fn count_pause(&self, micros: u64) {
        let counters = self.host.get().filter(|_| !self.descriptors.is_wiped());
        if let Some(counters) = counters.and_then(|host| host.counters())
            && !self.current_thread().is_shunts()
        {
            counters.longest_pause_us.raise_shared(micros);
        }
    }

    /// Starts the service thread, or wakes it. Returns false if it cannot run.
    pub(crate) fn wake_service(&'static self) -> bool {
        self.service.wake(self)
    }

    /// Returns false if the settings forbid running without a device, and there is none.
    /// `on_rings` is told when the process gets its first ring, and when it has none again.
    pub fn start(&'static self, library: Option<&CStr>, on_rings: &'static fn(bool)) -> bool {
        self.service.observe(on_rings);
        let host = self.host();
        AmbientCapabilities::take_over(host);
        shunt_sockets::observe_naps(Box::new(move || self.current_thread().naps()));
        if let Ok(traps) = std::env::var("SHUNT_TEST_PANIC") {
            panics::arm(&traps);
        }
        let absolute = |path: &CStr| std::path::absolute(OsStr::from_bytes(path.to_bytes())).ok();
        if let Some(path) = library.and_then(absolute) {
            self.inheritances.set_library(path.clone());
            host.watch().set_library(path);
        }
        if host.settings().strict {
            return host.prove_device();
        }
        // `shunt run` sets this to its process ID, which the program keeps. That program reports a
        // missing device at its start, and changes the value so that its descendants do not.
        match std::env::var("SHUNT_INTERNAL_LAUNCHED") {
            Ok(value) if value == "told" => host.stay_quiet_about_devices(),
            Ok(pid) if pid == own_pid().to_string() && host.probe_devices() => {
                shunt_sys::environment::replace(c"SHUNT_INTERNAL_LAUNCHED=told");
            }
            _ => {}
        }
        true
    }

    /// Ends the process if the user prefers that to running on the kernel, which `problem` forces.
    pub fn end_if_strict(&'static self, problem: &str) {
        if self.host().settings().strict {
            tracing::error!("ending, because SHUNT_STRICT is set: {problem}");
            // The child of a `vfork` must leave its parent's state alone.
            if self.is_current() {
                self.before_exit();
            }
            // SAFETY: the user asked for this, and every socket is the kernel's again.
            let _ = unsafe { shunt_sys::raw::syscall(libc::SYS_exit_group, [1]) };
        }
    }

    /// The calling thread is about to start `program`. A launcher vouches for it as `shunt run`
    /// does, and passes on the capabilities that it has kept.
    pub fn launch(&'static self, program: Program) {
        if self.is_retired() || !self.inheritances.is_launcher() {
            return;
        }
        if let Some(problem) = self.host().settings().strict.then(|| program.obstacle()).flatten() {
            self.end_if_strict(&problem);
        }
        AmbientCapabilities::offer(self, program);
    }

    /// Who is calling on `thread`.
    pub fn caller(&self, thread: &Thread) -> Caller {
        let is_wiped = self.descriptors.is_wiped();
        if is_wiped { Caller::BareChild } else { thread.caller(|| self.is_current()) }
    }

    /// Whether the caller is the process that this state describes, and not a child with a copy.
    pub fn is_current(&self) -> bool {
        own_pid() == self.pid.load(Relaxed)
    }

    /// Whether the calling process may have an adopted socket.
    pub fn has_rings(&self) -> bool {
        self.service.is_running() && self.is_current()
    }

    /// Puts every socket on the kernel, closes the rings and ends Shunt's thread and watcher.
    pub fn pause(&self) {
        let Some(host) = self.active_host() else { return };
        let _pause = Pause::begin();
        host.pause();
        self.stacks.each_socket(|mut socket| socket.hand_back(Reason::Namespace));
        self.stacks.await_peers();
        uncancellable(|| {
            self.service.stop();
            self.stacks.await_paced_sends();
            self.stacks.each(|stack| stack.close_network());
        });
        self.inheritances.take_request();
        host.watch().dismiss();
    }

    /// Allows adoption again, with whatever privileges the process now has.
    pub fn resume(&self) {
        self.active_host().inspect(|host| host.resume());
    }

    /// Hands every socket back, and adopts none again.
    pub fn stop_accelerating(&self, reason: Reason) {
        if let Some(host) = self.host.get() {
            host.stop(reason);
            self.stacks.each_socket(|mut socket| socket.hand_back(reason));
            self.stacks.await_peers();
        }
        self.settle_loans();
    }

    /// Hands every socket back after a panic. Returns the bytes that its call had moved, if any.
    #[cold]
    pub fn recover(&self, panic: Panic) -> Option<usize> {
        // A hand-back can resume from any point. One that keeps failing is left to the watcher.
        const TRIES: usize = 3;
        let moved = panics::take_moved();
        drop(panic);
        let stop = || self.stop_accelerating(Reason::InternalError);
        keeping_errno(|| (0..TRIES).any(|_| catch_unwind(AssertUnwindSafe(stop)).is_ok()));
        moved
    }

    /// Leaves the process altogether: from now on Shunt makes no system call of its own.
    pub fn retire(&self, reason: Reason) {
        self.stop_accelerating(reason);
        self.export_all(reason);
        self.pause();
        self.retired.store(true, Relaxed);
        self.descriptors.all().for_each(|fd| self.closing(fd));
        self.host.get().inspect(|host| host.set_status(reason.sentence()));
    }

    /// Whether Shunt has [left](Self::retire) the process.
    pub fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }

    /// A call that starts another program is beginning; [`after_spawn`](Self::after_spawn) ends it.
    pub fn before_spawn(&'static self, program: Program) {
        self.inheritances.begin_spawn(|| Inheritable::of(self).share_with_child(program));
        self.launch(program);
    }

    /// The child exists by now, if it ever will.
    pub fn after_spawn(&self) {
        self.inheritances.end_spawn();
        self.active_host().inspect(|host| AmbientCapabilities::withdraw(host));
    }

    /// The process is about to replace its program, though that may yet fail.
    pub fn before_exec(&'static self, program: Program) {
        Inheritable::of(self).share_with_successor(program);
        self.release_all();
        self.launch(program);
    }

    /// The process is about to end.
    pub fn before_exit(&self) {
        self.host.get().inspect(|host| host.stop(Reason::Exiting));
        // The caller may be a signal handler on a small alternate stack.
        let release = || self.release_all();
        if self.has_rings() { on_alternate_stack(release) } else { release() }
    }

    /// `daemon` has returned, in the new process or, having failed, in the old.
    pub fn after_daemon(&self, replaced_stdio: bool) {
        self.host.get().inspect(|host| host.restart_after(Reason::Exiting));
        if replaced_stdio {
            self.descriptors.tracked(0, libc::STDERR_FILENO as u32).for_each(|fd| self.closing(fd));
        }
    }

    fn release_all(&self) {
        let Some(host) = self.active_host() else { return };
        self.stacks.each(|stack| stack.hand_back_all(Reason::Exiting));
        self.stacks.await_peers();
        self.stacks.await_paced_sends();
        self.stacks.each(|stack| stack.release_all());
        self.descriptors.sets().for_each(|set| set.release_all());
        host.unpublish();
        host.await_releases();
    }

    /// How long the end of the process may wait for its sockets to be handed back.
    pub fn hand_back_timeout(&self) -> Duration {
        LEAST_HAND_BACK_TIMEOUT + TIMEOUT_PER_SOCKET * self.descriptors.all().count() as u32
    }

    /// Has the watcher give the kernel every connection, and waits a bounded time for that. It
    /// takes no lock and allocates nothing, so a fault's handler may call it.
    pub fn leave_to_watcher(&self, fate: Fate) {
        if let Some(heartbeat) = self.host.get().and_then(|host| host.heartbeat()) {
            let request = heartbeat.request(fate);
            crate::sleep::until(self.hand_back_timeout(), || heartbeat.has_answered(request));
        }
    }
}

pub(crate) fn own_pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}
