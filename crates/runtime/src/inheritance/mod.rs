//! Sockets and epoll sets that another program inherits only because they lack close-on-exec.
//!
//! Most such programs close them or soon end. So they go to the kernel for the time being, and may
//! be adopted again once the service thread's search finds that no other process holds them.
//!
//! Handing back thousands of connections takes seconds. If there are many, and the program will load
//! Shunt, they are **lent** instead: it starts at once, and they stay adopted. Should it still hold
//! them a moment later, the service thread [hands them back](recalls), and the program
//! [waits](heir) for each one that it uses.

pub(crate) mod arrivals;
pub(crate) mod heir;
mod holders;
mod program;
mod recalls;

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use once_cell::race::OnceBox;
use rustix::io::{FdFlags, fcntl_getfd};
use rustix::time::{ClockId, clock_gettime};
use shunt_handover::is_frozen;
use shunt_sockets::{EpollSet, Heirs, Host, Sharing, SocketHandle};
use shunt_sys::{Clock, Pause, raw};

pub use self::program::Program;
pub(crate) use self::recalls::Recalls;
use crate::process::Process;
use crate::status::Status;

/// So many hand-backs take about 15 ms. They come first, which suits a child that bypasses libc.
const MOST_HANDED_BACK_FIRST: usize = 128;
/// libc is taken to have made its child within this many microseconds of being called. `system` goes on
/// for longer, and Shunt cannot see the moment.
const LONGEST_LAUNCH: u64 = 100_000;

/// How long a process waits for a relative's service thread to hand back so many sockets.
pub(crate) fn hand_back_timeout(sockets: usize) -> Duration {
    Duration::from_secs(5) + Duration::from_millis(2) * sockets as u32
}

/// The process's own sockets and epoll sets that would survive an exec.
pub struct Inheritable {
    process: &'static Process,
    fds: Vec<RawFd>,
    _pause: Pause,
}

impl Inheritable {
    /// Lists them.
    pub fn of(process: &'static Process) -> Self {
        let (_pause, table) = (Pause::begin(), process.descriptors());
        let fds = table.all().filter(|&fd| !table.is_loan(fd) && survives_exec(fd)).collect();
        Self { process, fds, _pause }
    }

    /// Shares them with a child that is about to be started.
    pub(crate) fn share_with_child(self, program: Program) {
        self.plan(holders::now, || self.loads_shunt(program)).inspect(|&plan| self.share(plan));
        self.awaited_loans(program).for_each(|fd| self.process.settle_loan(fd));
    }

    /// Shares them with the program that is about to replace this one, in the same process.
    pub(crate) fn share_with_successor(self, program: Program) {
        self.plan(own_start, || self.loads_shunt(program)).inspect(|&plan| self.share(plan));
        self.awaited_loans(program).for_each(|fd| self.process.settle_loan(fd));
    }

    /// Shares them with the child of a `vfork`, whose `exec` will show whether a loan can stand.
    pub fn share_with_vfork_child(self) {
        self.plan(holders::now, || true).inspect(|&plan| self.share(plan));
    }

    fn loads_shunt(&self, program: Program) -> bool {
        self.process.inheritances().will_load_shunt(program)
    }

    /// What this process has on loan itself and passes on, if `program` cannot wait for it.
    fn awaited_loans(&self, program: Program) -> impl Iterator<Item = RawFd> {
        let table = self.process.descriptors();
        let must_wait = self.process.has_loans() && !self.loads_shunt(program);
        let loans = table.all().take_while(move |_| must_wait);
        loans.filter(|&fd| table.is_loan(fd) && survives_exec(fd))
    }

    fn sets(&self) -> impl Iterator<Item = &'static EpollSet> {
        self.fds.iter().filter_map(|&fd| self.process.descriptors().set(fd))
    }

    /// Decides what is lent to the processes that start at `since` or later, if they inherit anything.
    fn plan(&self, since: fn() -> u64, loads_shunt: impl FnOnce() -> bool) -> Option<Plan> {
        let since = self.fds.first().map(|_| since())?;
        let has_set = self.sets().next().is_some();
        let many_sockets = are_many_frozen(self.fds.iter().copied());
        // An epoll set brings its members with it, although they may be close-on-exec.
        let many = many_sockets || has_set && are_many_frozen(self.process.descriptors().all());
        // What the watcher has taken no longer looks frozen, but its hand-back is not complete.
        let lends = many && !self.process.host().has_taken_streams() && loads_shunt();
        Some(Plan {
            sockets: Heirs { since, can_wait: lends && many_sockets },
            sets: Heirs { since, can_wait: lends },
            recalls_members: has_set && !lends,
        })
    }

    fn share(&self, plan: Plan) {
        let (stacks, sharing) = (self.process.stacks(), Sharing::new(self.process.host()));
        self.sets().for_each(|set| set.bequeath(plan.sets, &sharing));
        let mut awaited = Vec::new();
        stacks.each_of(&self.fds, |fd, mut socket| {
            socket.bequeath(plan.sockets, &sharing);
            awaited.extend(socket.awaited_owner().map(|owner| (fd, owner)));
        });
        if plan.recalls_members {
            stacks.each_socket(|mut socket| socket.yield_to_holders());
        }
        stacks.await_peers();
        // Related processes were asked in the loop above, so they hand theirs back in parallel.
        awaited.into_iter().for_each(|(fd, owner)| stacks.await_hand_back(fd, owner));
    }

    /// Marks them as inherited again, in a `vfork` child that is about to exec. Shunt cannot see a
    /// `vfork` return, so a search may have run before this child existed, and found no holder.
    pub fn renew_in_vfork_child(self, program: Program) {
        let (stacks, table) = (self.process.stacks(), self.process.descriptors());
        self.awaited_loans(program).for_each(|fd| heir::await_loan(table, fd));
        let Some(plan) = self.plan(own_start, || self.loads_shunt(program)) else { return };
        self.sets().for_each(|set| set.renew_inheritance(plan.sets));
        let (sharing, mut awaited) = (Sharing::new(self.process.host()), Vec::new());
        stacks.each_of(&self.fds, |fd, mut socket| {
            socket.bequeath_in_vfork_child(plan.sockets, &sharing);
            awaited.extend(socket.is_awaited().then_some(fd));
        });
        if plan.recalls_members {
            let all: Vec<_> = table.all().collect();
            stacks.each_of(&all, |fd, mut it| awaited.extend(it.is_awaited().then_some(fd)));
        }
        // This child's descriptors are not the parent's, so the parent's service thread does the work.
        let is_done = |&fd: &_| stacks.find(fd).is_none_or(|mut it| !it.handle().is_awaited());
        crate::sleep::until_each(hand_back_timeout(awaited.len()), awaited.into_iter(), is_done);
    }
}

/// The terms on which one program inherits.
#[derive(Clone, Copy)]
struct Plan {
    sockets: Heirs,
    sets: Heirs,
    /// The members of its epoll sets must be back in the kernel before it starts.
    recalls_members: bool,
}

fn survives_exec(fd: RawFd) -> bool {
    fcntl_getfd(raw::program_fd(fd)).is_ok_and(|it| !it.contains(FdFlags::CLOEXEC))
}

fn are_many_frozen(fds: impl Iterator<Item = RawFd>) -> bool {
    fds.filter(|&fd| is_frozen(raw::program_fd(fd))).nth(MOST_HANDED_BACK_FIRST).is_some()
}

/// What a process's spawns and its service thread tell each other.
pub(crate) struct Inheritances {
    /// Calls whose child may not exist yet, so that no search could find it.
    spawns: AtomicU32,
    /// By this time the child of the latest of them exists.
    launched_by: AtomicU64,
    /// A possible holder is all that keeps a busy socket on the kernel.
    search_wanted: AtomicBool,
    /// The program has made or accepted a TCP or UDP socket, perhaps before a `fork`.
    has_had_socket: AtomicBool,
    /// Where `libshunt.so` is.
    library: OnceBox<PathBuf>,
}

impl Inheritances {
    pub(crate) const fn new() -> Self {
        Self {
            spawns: AtomicU32::new(0),
            launched_by: AtomicU64::new(0),
            search_wanted: AtomicBool::new(false),
            has_had_socket: AtomicBool::new(false),
            library: OnceBox::new(),
        }
    }

    /// The program has made or accepted a socket.
    pub(crate) fn note_own_socket(&self) {
        if self.is_launcher() {
            self.has_had_socket.store(true, SeqCst);
        }
    }

    /// Whether the program has had no socket of its own. What such a program starts may be the one
    /// that the user wants accelerated. What any other starts is taken for a helper.
    pub(crate) fn is_launcher(&self) -> bool {
        !self.has_had_socket.load(SeqCst)
    }

    /// Whether `program` is sure either to load Shunt, or not to start at all.
    pub(crate) fn will_load_shunt(&self, program: Program) -> bool {
        self.library.get().is_some_and(|library| program.cannot_run_without(library))
    }

    pub(crate) fn set_library(&self, path: PathBuf) {
        self.library.get_or_init(|| Box::new(path));
    }

    /// `share` prepares what the child will inherit.
    pub(crate) fn begin_spawn(&self, share: impl FnOnce()) {
        self.launched_by.store(u64::MAX, SeqCst);
        self.spawns.fetch_add(1, SeqCst);
        share();
        self.launched_by.store(Clock::exact() + LONGEST_LAUNCH, SeqCst);
    }

    /// `fd` is new, and another thread's child may be about to inherit it. If it were adopted
    /// regardless, that child would wait for a hand-back that never comes.
    pub(crate) fn share_if_spawning(
        &self,
        host: &'static Host,
        fd: RawFd,
        mut socket: SocketHandle<'_>,
    ) {
        if self.is_spawning() && Clock::exact() < self.launched_by.load(SeqCst) && survives_exec(fd)
        {
            // The child may have started in the previous tick, just after the kernel made `fd`.
            let heirs = Heirs { since: holders::now().saturating_sub(1), can_wait: true };
            socket.bequeath(heirs, &Sharing::new(host));
        }
    }

    pub(crate) fn end_spawn(&self) {
        let _ = self.spawns.fetch_update(SeqCst, SeqCst, |spawns| spawns.checked_sub(1));
    }

    fn is_spawning(&self) -> bool {
        self.spawns.load(SeqCst) != 0
    }

    /// Returns whether the request is new, so that the service thread must be woken.
    pub(crate) fn request_search(&self) -> bool {
        !self.search_wanted.swap(true, SeqCst)
    }

    /// Returns whether there was one. The next request wakes the service thread, or starts it.
    pub(crate) fn take_request(&self) -> bool {
        self.search_wanted.swap(false, SeqCst)
    }

    pub(crate) fn reset_after_fork(&self) {
        self.spawns.store(0, SeqCst);
        self.take_request();
    }
}

/// When this process started; failing that, at boot.
fn own_start() -> u64 {
    Status::of("self").map_or(0, |status| status.started)
}

fn micros(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}
