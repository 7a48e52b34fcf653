//! What a process's stacks have in common.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use shunt_handover::Heartbeat;
use shunt_settings::{Adopt, Role, Rules, Settings, Verdict};
use shunt_stats::{Publisher, Reason};
use shunt_sys::{Guard, Lock, StaticRef};
use zerocopy::FromZeros;

use crate::device_probe::DeviceProbe;
use crate::rings::Wanted;
use crate::share::Family;
use crate::watch::Watch;

/// The most stacks in a process: one for each bit of a mask.
pub const STACK_LIMIT: usize = 64;

/// On a cache line of its own, since its stack writes it at every poll.
#[derive(Default)]
#[repr(align(64))]
struct PollTime(AtomicU64);

/// The settings, the published counters, the watcher, and whether adoption is allowed at all.
pub struct Host {
    settings: Settings,
    /// Starts or wakes the service thread, and says whether it runs.
    pub(crate) wake_service: Box<dyn Fn() -> bool + Send + Sync>,
    /// Clears a descriptor's entry in the process's table. The caller holds the lock of its stack.
    pub untrack: Box<dyn Fn(RawFd) + Send + Sync>,
    publisher: StaticRef<Publisher>,
    pub(crate) spare_counters: &'static shunt_stats::Socket,
    pub(crate) family: StaticRef<Family>,
    pub(crate) heartbeat: StaticRef<Heartbeat>,
    /// Requests for hand-back from this process's own `vfork` children.
    requests: AtomicU32,
    /// One more than the number of the reason for which adoption has stopped; 0 if it has not.
    stopped: AtomicU8,
    pauses: AtomicU32,
    pub(crate) changed_user: AtomicBool,
    pub(crate) kept_capabilities: AtomicBool,
    /// The stacks that have a socket for which another stack's thread waits, as a mask.
    pub(crate) contested: AtomicU64,
    poll_time: [PollTime; STACK_LIMIT],
    pub(crate) state: Lock<State>,
}

#[derive(Default)]
pub(crate) struct State {
    rules: Option<Rules>,
    pub(crate) wanted: Vec<Wanted>,
    pub(crate) device_probe: DeviceProbe,
    pub(crate) watch: Watch,
}

/// Keeps the host still across a `fork`.
pub struct HostHold {
    host: &'static Host,
    state: Guard<'static, State>,
}

impl Host {
    /// Opens nothing yet.
    pub fn new(
        settings: Settings,
        wake_service: Box<dyn Fn() -> bool + Send + Sync>,
        untrack: Box<dyn Fn(RawFd) + Send + Sync>,
    ) -> Self {
        Self {
            settings,
            wake_service,
            untrack,
            publisher: StaticRef::new(),
            spare_counters: Box::leak(Box::new(FromZeros::new_zeroed())),
            family: StaticRef::new(),
            heartbeat: StaticRef::new(),
            requests: AtomicU32::new(0),
            stopped: AtomicU8::new(0),
            pauses: AtomicU32::new(0),
            changed_user: AtomicBool::new(false),
            kept_capabilities: AtomicBool::new(false),
            contested: AtomicU64::new(0),
            poll_time: std::array::from_fn(|_| PollTime::default()),
            state: Lock::default(),
        }
    }

    /// The settings.
    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The process's own counters, once it has had a socket.
    #[inline]
    pub fn counters(&self) -> Option<&'static shunt_stats::Process> {
        self.publisher.get().map(Publisher::process)
    }

    /// All of the process's counters, once it has had a socket.
    #[inline]
    pub fn published(&self) -> Option<&'static Publisher> {
        self.publisher.get()
    }

    /// What shows the watcher that the process runs, once it has adopted a connection.
    #[inline]
    pub fn heartbeat(&self) -> Option<&'static Heartbeat> {
        self.heartbeat.get()
    }

    /// Whether the watcher has given the kernel a connection that a stack still counts as adopted.
    #[inline]
    pub fn has_taken_streams(&self) -> bool {
        self.heartbeat().is_some_and(Heartbeat::has_taken)
    }

    /// Makes the counters' file at first use.
    pub(crate) fn publisher(&self) -> Option<&'static Publisher> {
        self.publisher.get().or_else(|| {
            let state = self.state.lock();
            self.publisher.get().or_else(|| self.start_publishing(state.device_probe.problem()))
        })
    }

    fn start_publishing(&self, status: &str) -> Option<&'static Publisher> {
        let directory =
            self.settings.stats_dir.as_deref().filter(|_| self.stopped() != Some(Reason::Exiting));
        let publisher = Publisher::create(directory)
            .inspect_err(|error| tracing::warn!("cannot keep counters: {error}"))
            .ok()?;
        publisher.set_status(status);
        let listed = self.settings.vma_options.listed_sockets;
        publisher.process().listed_sockets.set(listed.map_or(0, |most| u64::from(most) + 1));
        if let Some(path) =
            self.settings.stats_file.as_ref().map(|file| file.for_process(std::process::id()))
            && let Err(error) = publisher.log_closed_sockets(&path)
        {
            tracing::warn!("SHUNT_STATS_FILE: cannot open {}: {error}", path.display());
        }
        Some(self.publisher.install(publisher))
    }

    /// Removes the counters' file.
    pub fn unpublish(&self) {
        self.publisher.get().inspect(|publisher| publisher.remove());
    }

    /// Sets the line that says why no device is in use.
    pub fn set_status(&self, status: &str) {
        self.published().inspect(|publisher| publisher.set_status(status));
    }

    /// The process is about to become `user`.
    pub fn before_user_change(&self, user: u32) {
        self.changed_user.store(user != 0, Relaxed);
        if let Some(publisher) = self.publisher.get().filter(|_| user != u32::MAX) {
            publisher.give_to(user);
        }
    }

    /// What the rules, and failing them `default`, say of a socket in `role`.
    pub(crate) fn decide(
        &self,
        role: Role,
        local: Option<SocketAddr>,
        remote: Option<SocketAddr>,
        default: Adopt,
    ) -> Adopt {
        let known =
            |address: Option<SocketAddr>| address.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        match self.with_rules(|rules| rules.decide(role, known(local), known(remote))) {
            Some(Verdict::Accelerate) => Adopt::Always,
            Some(Verdict::Kernel) => Adopt::Never,
            None => default,
        }
    }

    /// Runs `work` on the rules, which are read at first use.
    pub fn with_rules<T>(&self, work: impl FnOnce(&mut Rules) -> T) -> T {
        work(self.state.lock().rules.get_or_insert_with(|| self.load_rules()))
    }

    fn load_rules(&self) -> Rules {
        let executable = rustix::fs::readlink("/proc/self/exe", Vec::new()).unwrap_or_default();
        let executable = executable.to_string_lossy();
        let program = executable.rsplit('/').next().unwrap_or_default();
        let rules = Rules::load(&self.settings, program).unwrap_or_else(|error| {
            tracing::warn!("{error}; no rules apply");
            Rules::new(program, self.settings.application_id.as_deref())
        });
        rules
            .unmatched_id()
            .inspect(|id| tracing::warn!("no group in the rules file has the application ID {id}"));
        rules
    }

    /// Adopts nothing more, for the first reason given. An exit overrides any other.
    pub fn stop(&self, reason: Reason) {
        if reason == Reason::Exiting || self.stopped().is_none() {
            self.stopped.store(reason as u8 + 1, SeqCst);
        }
    }

    /// Undoes a [`stop`](Self::stop) for `reason`.
    pub fn restart_after(&self, reason: Reason) {
        let _ = self.stopped.compare_exchange(reason as u8 + 1, 0, SeqCst, SeqCst);
    }

    pub(crate) fn stopped(&self) -> Option<Reason> {
        Reason::ALL.get(usize::from(self.stopped.load(SeqCst).checked_sub(1)?)).copied()
    }

    /// Adopts nothing until [`resume`](Self::resume).
    pub fn pause(&self) {
        self.pauses.fetch_add(1, SeqCst);
    }

    /// Allows adoption again, and forgets what was known of the devices.
    pub fn resume(&self) {
        let mut state = self.state.lock();
        state.wanted.clear();
        state.device_probe.expire();
        // A pause that began before the host existed was never counted.
        let _ = self.pauses.fetch_update(SeqCst, SeqCst, |pauses| pauses.checked_sub(1));
    }

    pub(crate) fn check_adopting(&self) -> Result<(), Reason> {
        self.stopped()
            .or((self.pauses.load(SeqCst) != 0).then_some(Reason::Namespace))
            // A card would give a new rule the handle of one that the watcher has destroyed, and
            // the hand-back that is still to come would destroy that again.
            .or(self.has_taken_streams().then_some(Reason::Stopped))
            .map_or(Ok(()), Err)
    }

    pub(crate) fn request_hand_back(&self) {
        self.requests.fetch_add(1, SeqCst);
    }

    /// Changes whenever a relative asks for sockets to be handed back.
    pub fn hand_back_requests(&self) -> u32 {
        self.requests
            .load(SeqCst)
            .wrapping_add(self.family.get().map_or(0, |family| family.requests().load(SeqCst)))
    }

    pub(crate) fn poll_time(&self, stack: u8) -> &AtomicU64 {
        &self.poll_time[usize::from(stack)].0
    }

    /// When the program last polled a stack, in microseconds of `CLOCK_MONOTONIC`.
    pub fn last_polled(&self, stack: u8) -> u64 {
        self.poll_time(stack).load(Relaxed)
    }

    /// Keeps it still until a `fork` is over.
    pub fn hold(&'static self) -> HostHold {
        HostHold { host: self, state: self.state.lock() }
    }
}

impl HostHold {
    /// Forgets what is the parent's, in a forked child.
    pub fn reset_after_fork(&mut self) {
        self.host.publisher.set(None);
        self.host.heartbeat.set(None);
        self.host.restart_after(Reason::Exiting);
        self.host.state.forget_waiters();
        self.state.wanted.clear();
        self.state.watch.reset_after_fork();
    }
}
