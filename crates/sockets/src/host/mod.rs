//! What a process's stacks have in common.

mod io_urings;
mod probe;

use std::ffi::CString;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use crossbeam_utils::CachePadded;
use shunt_handover::{Heartbeat, SharedArena};
use shunt_settings::{Adopt, Role, Rules, Settings, Verdict};
use shunt_stats::{Publisher, Reason};
use shunt_sys::{Guard, Lock, Result, StaticRef};
use zerocopy::FromZeros;

use self::io_urings::IoUrings;
pub use self::io_urings::{Look, UnseenRing};
use self::probe::DeviceProbe;
use crate::Transport;
use crate::carrier::datagram::parked;
use crate::kernel::{Kernel, Linux, Namespace, Privileges, Raised, Watch};
use crate::lifecycle::ShortLives;
use crate::rings::{Need, OpenedRing};
use crate::share::{Family, RunQueue};
use crate::socket::Socket;
use crate::waiters::{Census, Findings};

/// The most stacks in a process: one for each bit of a mask.
pub const STACK_LIMIT: usize = 64;

/// The settings, the published counters, the watcher, and whether adoption is allowed at all.
pub struct Host {
    settings: Settings,
    /// Starts or wakes the service thread, and says whether it runs.
    wake_service: Box<dyn Fn() -> bool + Send + Sync>,
    /// Clears a descriptor's entry in the process's table. The caller holds the lock of its stack.
    untrack: Box<dyn Fn(RawFd) + Send + Sync>,
    publisher: StaticRef<Publisher>,
    /// Where a socket counts until it is published.
    spare_counters: &'static shunt_stats::Socket,
    family: StaticRef<Family>,
    heartbeat: StaticRef<Heartbeat>,
    /// Requests for hand-back from this process's own `vfork` children.
    requests: AtomicU32,
    /// One more than the number of the reason for which adoption has stopped; 0 if it has not.
    stopped: AtomicU8,
    pauses: AtomicU32,
    privileges: Privileges,
    /// The stacks that have a socket for which another stack's thread waits, as a mask.
    contested: AtomicU64,
    /// Each stack writes its own at every poll.
    poll_time: [CachePadded<AtomicU64>; STACK_LIMIT],
    state: Lock<State>,
    /// Whoever holds this lock takes no other of the host's.
    watch: Lock<Watch>,
    /// The same goes for this one.
    namespace: Lock<Namespace>,
    release_deadline: AtomicU64,
    least_service_pause: AtomicU64,
    census: Census,
    wants_loopback_policy: AtomicBool,
    has_met_peer: AtomicBool,
    pub(crate) short_lives: ShortLives,
    /// Held by a thread of the program's while it gives a device a command, without a stack's lock.
    commands: Lock<()>,
}

#[derive(Default)]
struct State {
    rules: Option<Rules>,
    /// Slow work for the service thread, the oldest first, each with the stack that needs it.
    wanted: Vec<(u8, Need)>,
    device_probe: DeviceProbe,
    io_urings: IoUrings,
    run_queue: RunQueue,
}

/// Keeps the host locked across a `fork`.
pub struct HostHold {
    host: &'static Host,
    state: Guard<'static, State>,
    watch: Guard<'static, Watch>,
    namespace: Guard<'static, Namespace>,
    _census: Guard<'static, Findings>,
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
            privileges: Privileges::default(),
            contested: AtomicU64::new(0),
            poll_time: std::array::from_fn(|_| CachePadded::default()),
            state: Lock::default(),
            watch: Lock::default(),
            namespace: Lock::default(),
            census: Census::default(),
            wants_loopback_policy: AtomicBool::new(false),
            has_met_peer: AtomicBool::new(false),
            short_lives: ShortLives::default(),
            release_deadline: AtomicU64::new(0),
            least_service_pause: AtomicU64::new(0),
            commands: Lock::default(),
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

    /// Microseconds for which the service thread sleeps at least, unless it is woken. This is 0
    /// except among many processes on one interface, or once the process has closed its rings.
    #[inline]
    pub fn least_service_pause(&self) -> u64 {
        self.least_service_pause.load(Relaxed)
    }

    /// Sets that, and tells the watcher to expect no more heartbeats than follow from it.
    pub fn set_least_service_pause(&self, micros: u64) {
        self.least_service_pause.store(micros, Relaxed);
        self.heartbeat().inspect(|heartbeat| heartbeat.set_pause(micros as u32));
    }

    /// Makes the counters' file at first use.
    pub(crate) fn publisher(&self) -> Option<&'static Publisher> {
        self.publisher.get().or_else(|| {
            let state = self.state.lock();
            self.publisher.get().or_else(|| self.start_publishing(&state.device_probe.problem))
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
        let log = self.settings.stats_file.as_ref().map(|it| it.for_process(std::process::id()));
        if let Some(path) = log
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
        self.privileges.note_user(user);
        if self.settings.local {
            // The watcher needs no privilege for peers on this host. A failure shows when it starts.
            let _ = self.watch().open_library();
        }
        if let Some(publisher) = self.publisher.get().filter(|_| user != u32::MAX) {
            publisher.give_to(user);
        }
    }

    /// What the rules say of a socket in `role`, if any of them matches.
    pub(crate) fn verdict(
        &self,
        role: Role,
        local: Option<SocketAddr>,
        remote: Option<SocketAddr>,
    ) -> Option<Adopt> {
        let any = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        match self.with_rules(|it| it.decide(role, local.unwrap_or(any), remote.unwrap_or(any)))? {
            Verdict::Accelerate => Some(Adopt::Always),
            Verdict::Kernel => Some(Adopt::Never),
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
        if let Some(id) = rules.unmatched_id() {
            tracing::warn!("no group in the rules file has the application ID {id}");
        }
        // `shunt run` has given these warnings already.
        if std::env::var_os("SHUNT_INTERNAL_LAUNCHED").is_none() {
            rules.unreachable_groups().iter().for_each(|warning| tracing::warn!("{warning}"));
        }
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
        self.state.lock().device_probe.found = None;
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

    /// Whether the rings are being given up, so that the service thread may not run again.
    pub(crate) fn is_winding_down(&self) -> bool {
        self.stopped().is_some() || self.pauses.load(SeqCst) != 0
    }

    /// Keeps the program's other threads from giving a device a command with no other lock held.
    pub fn hold_commands(&self) -> Guard<'_, ()> {
        self.commands.lock()
    }

    pub(crate) fn request_hand_back(&self) {
        self.requests.fetch_add(1, SeqCst);
    }

    /// Changes whenever a relative asks for sockets to be handed back.
    pub fn hand_back_requests(&self) -> u32 {
        let from_family = self.family.get().map_or(0, |family| family.requests().load(SeqCst));
        self.requests.load(SeqCst).wrapping_add(from_family)
    }

    pub(crate) fn poll_time(&self, stack: u8) -> &AtomicU64 {
        &self.poll_time[usize::from(stack)]
    }

    /// When the program last polled a stack, in microseconds of `CLOCK_MONOTONIC`.
    pub fn last_polled(&self, stack: u8) -> u64 {
        self.poll_time(stack).load(Relaxed)
    }

    /// The stacks, among `stacks`, whose sockets another stack's thread has waited for since this
    /// was last asked.
    pub fn take_contested(&self, stacks: u64) -> u64 {
        self.contested.fetch_and(!stacks, Relaxed) & stacks
    }

    pub(crate) fn note_contested(&self, stack: u8) {
        self.contested.fetch_or(1 << stack, Relaxed);
    }

    /// The watcher.
    pub fn watch(&self) -> Guard<'_, Watch> {
        self.watch.lock()
    }

    pub(crate) fn watch_in_turn(&self) -> Guard<'_, Watch> {
        self.watch.lock_in_turn()
    }

    /// Until when the watcher's release of some sockets is waited for; 0 if there is none. It changes
    /// only under the watcher's lock.
    pub(crate) fn release_deadline(&self) -> &AtomicU64 {
        &self.release_deadline
    }

    /// What its stacks share of their network namespace.
    pub fn namespace(&self) -> Guard<'_, Namespace> {
        self.namespace.lock()
    }

    pub(crate) fn start_heartbeat(&self, arena: &SharedArena) -> Result<&'static Heartbeat> {
        self.heartbeat().map_or_else(|| Ok(self.heartbeat.install(Heartbeat::new(arena)?)), Ok)
    }

    /// Starts the watcher from the calling thread, unless it runs.
    pub fn start_watcher(&self) -> Result<()> {
        let path = self.publisher().and_then(Publisher::path);
        let counters = path.and_then(|path| CString::new(path.as_os_str().as_bytes()).ok());
        self.watch().start(counters.as_deref())
    }

    pub(crate) fn note_met_peer(&self) {
        self.has_met_peer.store(true, Relaxed);
    }

    /// Whether the process has shared memory with a peer on this host, which needs its cores too.
    #[inline]
    pub fn has_met_peer(&self) -> bool {
        self.has_met_peer.load(Relaxed)
    }

    pub(crate) fn request_loopback_policy(&self) -> Result<(), Reason> {
        self.wants_loopback_policy.store(true, SeqCst);
        self.wake_service()
    }

    /// Whether a connection waits for the service thread to [read](crate::Loopback) loopback's policy.
    #[inline]
    pub fn take_loopback_request(&self) -> bool {
        self.wants_loopback_policy.load(Relaxed) && self.wants_loopback_policy.swap(false, SeqCst)
    }

    /// What is known of waits that bypass libc.
    pub fn census(&self) -> &Census {
        &self.census
    }

    /// The process has given up root, but has the needed capabilities in its permitted set.
    pub fn use_kept_capabilities(&self) {
        self.privileges.note_kept();
    }

    /// Makes any kept capabilities effective in the calling thread for a while.
    pub fn raise(&self) -> Raised {
        self.privileges.raise()
    }

    pub(crate) fn family(&self) -> Option<&'static Family> {
        self.family.get().or_else(|| Some(self.family.install(Family::new()?)))
    }

    /// This process has begun to use a connection that a relative holds, or held. Counting it now
    /// keeps the first of a crowd from opening rings before the others have warmed up.
    pub(crate) fn join_crowd(&self, now: u64) {
        self.family.get().inspect(|family| family.roll().enter(std::process::id(), now));
    }

    /// Whether a connection is one of many that each have a process, and those are short of cores.
    pub(crate) fn is_crowded(&self, socket: &Socket, now: u64) -> bool {
        let is_one_of_many = |it: &Family| it.roll().is_one_of_many(std::process::id(), now);
        socket.holders.is_shared()
            && !socket.lifecycle().is_immediate()
            && !self.settings.keep_crowded
            && self.family.get().is_some_and(is_one_of_many)
            && self.state.lock().run_queue.is_contended(now)
    }

    pub(crate) fn spare_counters(&self) -> &'static shunt_stats::Socket {
        self.spare_counters
    }

    /// Starts or wakes the service thread. Fails if there can be none.
    pub(crate) fn wake_service(&self) -> Result<(), Reason> {
        (self.wake_service)().then_some(()).ok_or(Reason::NoResources)
    }

    pub(crate) fn untrack(&self, fd: RawFd) {
        (self.untrack)(fd);
    }

    /// Leaves slow work for the service thread. Fails if there can be none.
    pub(crate) fn want(&self, stack: u8, need: Need) -> Result<(), Reason> {
        let mut state = self.state.lock();
        if state.wanted.iter().any(|(other, queued)| *other == stack && need.repeats(queued)) {
            return Ok(());
        }
        state.wanted.push((stack, need));
        drop(state);
        self.wake_service().inspect_err(|_| drop(self.take_wanted(stack)))
    }

    /// Takes back the slow work that a stack has asked for.
    pub(crate) fn take_wanted(&self, stack: u8) -> Vec<Need> {
        self.state.lock().wanted.extract_if(.., |it| it.0 == stack).map(|it| it.1).collect()
    }

    /// Does the oldest slow work that a stack has asked for, with no lock held, and names that stack.
    pub fn open_wanted_ring(&'static self) -> Option<(u8, OpenedRing)> {
        self.open_wanted_with(&mut Linux::new(self))
    }

    pub(crate) fn open_wanted_with(&self, kernel: &mut dyn Kernel) -> Option<(u8, OpenedRing)> {
        let (stack, need) = self.state.lock().wanted.extract_if(.., |_| true).next()?;
        let _raised = self.raise();
        Some((stack, need.open(kernel, self)))
    }

    /// Whether some socket's unread datagrams wait for a new holder.
    pub fn has_parked_datagrams(&self) -> bool {
        self.settings.stats_dir.as_deref().is_some_and(parked::any_is_parked)
    }

    /// What kind of socket `fd` is, if another process has left unread datagrams for it.
    pub fn parked_transport(&self, fd: BorrowedFd<'_>) -> Option<Transport> {
        let transport = self.has_parked_datagrams().then(|| Transport::ask(fd))??;
        self.find_parked(Some(fd).filter(|_| !transport.is_tcp())?).map(|_| transport)
    }

    pub(crate) fn find_parked(&self, fd: BorrowedFd<'_>) -> Option<Box<parked::Parked>> {
        parked::Parked::find(self.settings.stats_dir.as_deref()?, fd).ok().map(Box::new)
    }

    /// Removes what was parked for sockets that have closed since.
    pub fn sweep_parked_datagrams(&self) {
        self.settings.stats_dir.as_deref().inspect(|folder| parked::sweep_own_namespace(folder));
    }

    /// Keeps the host locked until a `fork` is over.
    pub fn hold(&'static self) -> HostHold {
        let (state, watch, namespace) = (self.state.lock(), self.watch.lock(), self.namespace());
        HostHold { host: self, state, watch, namespace, _census: self.census.state().lock() }
    }
}

impl HostHold {
    /// Forgets what is the parent's, in a forked child.
    pub fn reset_after_fork(&mut self) {
        self.host.publisher.set(None);
        self.host.heartbeat.set(None);
        self.host.set_least_service_pause(0);
        self.host.restart_after(Reason::Exiting);
        self.host.state.forget_waiters();
        self.host.watch.forget_waiters();
        self.host.census.state().forget_waiters();
        self.host.namespace.forget_waiters();
        std::mem::forget(std::mem::take(&mut *self.namespace));
        self.host.commands.forget_waiters();
        self.state.run_queue = RunQueue::default();
        std::mem::forget(std::mem::take(&mut self.state.wanted));
        self.watch.reset_after_fork();
    }
}
