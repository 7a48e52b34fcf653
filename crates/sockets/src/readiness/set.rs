//! One of the program's epoll sets. The kernel keeps its ordinary members; the stacks keep the rest.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use libc::epoll_event;
use shunt_stats::Multiplexer;
use shunt_sys::{Guard, Lock, Result, StaticRef, Tripwire, raw};

use crate::share::Share;
use crate::{Heirs, Identity, Inheritance, Sharing, Waker};

/// The set has had a tracked socket, so waits go through Shunt.
const HAS_SOCKETS: u8 = 1;
/// The program has waited on the set through libc.
const WAITED_ON: u8 = 2;
/// The process has yet to count itself as a user of the set.
const UNCLAIMED: u8 = 4;

/// All epoll sets have one inode, so a tracked one is known by the signal that `O_ASYNC` would send.
/// An epoll set sends none, and every new file has 0 there.
const MARK: i32 = libc::SIGIO;

/// A wait in the kernel stands in the way of adoption. So a set gets one only after this many
/// waits in a row during which no member was adopted, or wanted to be.
const WAITS_BEFORE_DIRECT: u32 = 64;

/// Counts one entry as served by Shunt, for as long as it lives.
#[derive(Debug)]
pub(crate) struct Served(&'static EpollSet);

impl Drop for Served {
    #[inline]
    fn drop(&mut self) {
        self.0.served.fetch_sub(1, SeqCst);
    }
}

/// Whose turn it is when more is ready than a caller has room for.
#[derive(Debug, Default)]
pub struct Turns {
    /// Events that adopted sockets may deliver before the kernel is asked again.
    pub owed_to_adopted: AtomicUsize,
    /// Events that the kernel has delivered in its present turn.
    pub served_from_kernel: AtomicUsize,
    first_stack: AtomicU32,
}

/// An epoll set. It is never freed, but [`reset`](Self::reset) for another.
#[derive(Debug, Default)]
pub struct EpollSet {
    index: usize,
    /// The stacks in which a member has been adopted.
    stacks: AtomicU64,
    /// The entries that Shunt serves now.
    served: AtomicU32,
    /// Counts up to [`WAITS_BEFORE_DIRECT`].
    plain_waits: AtomicU32,
    /// [`HAS_SOCKETS`], [`WAITED_ON`] and [`UNCLAIMED`], in one byte so that a wait tests all at once.
    history: AtomicU8,
    /// Threads in a plain kernel wait, who would miss an adopted member.
    kernel_waiters: AtomicU32,
    /// Something out of Shunt's sight may wait on it.
    exposed: AtomicBool,
    shared: AtomicBool,
    has_sleepers: AtomicBool,
    tripwire: Tripwire,
    /// The state of fair merging.
    pub turns: Turns,
    /// Its published counters, once a wait has looked them up.
    pub counters: StaticRef<Multiplexer>,
    inner: Lock<Inner>,
}

#[derive(Debug, Default)]
struct Inner {
    descriptors: Vec<RawFd>,
    sleepers: Vec<&'static Waker>,
    share: Option<Share>,
}

/// Keeps a set locked across a `fork`.
pub struct SetHold {
    set: &'static EpollSet,
    inner: Guard<'static, Inner>,
}

impl EpollSet {
    /// A set without descriptors, which is the process's `index`th.
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    /// Its place among the process's sets.
    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    /// The stacks that may hold adopted members, as a mask.
    #[inline]
    pub fn stacks(&self) -> u64 {
        if self.served.load(SeqCst) == 0 { 0 } else { self.stacks.load(SeqCst) }
    }

    /// The stack in which members have been adopted, if there has been just one.
    #[inline(always)]
    pub fn sole_stack(&self) -> Option<u8> {
        let stacks = std::num::NonZero::new(self.stacks.load(SeqCst))?;
        stacks.is_power_of_two().then(|| stacks.trailing_zeros() as u8)
    }

    /// Picks some of `stacks` to come after the others, differently each time.
    pub fn rotate(&self, stacks: u64) -> u64 {
        let skipped = self.turns.first_stack.fetch_add(1, Relaxed) % stacks.count_ones().max(1);
        stacks & !(0..skipped).fold(stacks, |rest, _| rest & (rest - 1))
    }

    /// Marks the new set behind `fd` as a tracked one.
    pub fn mark(fd: RawFd) -> Result<()> {
        raw::set_io_signal(raw::program_fd(fd), MARK)
    }

    /// Whether `fd` names a tracked set. It does not once it has been closed without libc.
    pub fn is_marked(fd: RawFd) -> bool {
        raw::io_signal(raw::program_fd(fd)) == Ok(MARK)
    }

    /// The descriptors that name it.
    pub fn descriptors(&self) -> Vec<RawFd> {
        self.inner.lock().descriptors.clone()
    }

    /// `fd` now names it.
    pub fn add_descriptor(&self, fd: RawFd) {
        self.inner.lock().descriptors.push(fd);
    }

    /// `fd` no longer names it. Returns whether that was the last.
    pub fn remove_descriptor(&self, fd: RawFd) -> bool {
        let mut inner = self.inner.lock();
        inner.descriptors.retain(|&other| other != fd);
        inner.descriptors.is_empty()
    }

    /// Makes a closed set as good as new.
    pub fn reset(&self) {
        let mut inner = self.inner.lock();
        self.tripwire.disarm();
        if let Some(mut share) = inner.share.take() {
            share.leave();
        }
        self.stacks.store(0, SeqCst);
        self.history.store(0, SeqCst);
        self.plain_waits.store(0, SeqCst);
        for flag in [&self.exposed, &self.shared] {
            flag.store(false, SeqCst);
        }
    }

    /// Returns true if the caller should wait in the kernel, and then call `leave_kernel`.
    #[inline]
    pub fn enter_kernel(&self) -> bool {
        let history = self.history.load(Relaxed);
        if history == HAS_SOCKETS | WAITED_ON {
            return false;
        }
        if history & WAITED_ON == 0 {
            self.history.fetch_or(WAITED_ON, SeqCst);
        }
        self.kernel_waiters.fetch_add(1, SeqCst);
        let plain = self.history.load(SeqCst) & HAS_SOCKETS == 0;
        if !plain {
            self.leave_kernel();
        }
        plain
    }

    /// Whether a wait needs nothing from the kernel, and has nothing to prepare.
    #[inline(always)]
    pub fn is_quiet_in_kernel(&self) -> bool {
        self.history.load(Relaxed) == HAS_SOCKETS | WAITED_ON && !self.may_have_kernel_events()
    }

    /// Whether the program has waited on it through libc.
    #[inline]
    pub fn is_waited_on(&self) -> bool {
        self.history.load(Relaxed) & WAITED_ON != 0
    }

    /// Whether it has ever had a tracked socket.
    pub fn has_had_sockets(&self) -> bool {
        self.history.load(SeqCst) & HAS_SOCKETS != 0
    }

    /// Ends a wait in the kernel.
    #[inline]
    pub fn leave_kernel(&self) {
        self.kernel_waiters.fetch_sub(1, SeqCst);
    }

    /// Whether the kernel is worth asking. Reads memory only.
    #[inline]
    pub fn may_have_kernel_events(&self) -> bool {
        self.tripwire.tripped()
    }

    /// Takes the events of the kernel's members, through `fd`, without waiting.
    pub fn collect(&self, fd: RawFd, events: &mut [MaybeUninit<epoll_event>]) -> Result<usize> {
        let count = epoll_wait(fd, events, 0)?;
        if count == 0 && self.stacks() != 0 {
            let inner = self.inner.lock();
            if inner.descriptors.contains(&fd) {
                // An unarmed tripwire only costs a system call at each look.
                let _ = self.tripwire.arm(raw::program_fd(fd));
            }
        }
        Ok(count)
    }

    /// Waits in the kernel, unless a member may be adopted or `timeout` is not whole milliseconds.
    /// The timeout must be short, because an adopted socket that joins just now is missed until then.
    pub fn wait(
        &self,
        fd: RawFd,
        events: &mut [MaybeUninit<epoll_event>],
        timeout: Duration,
    ) -> Option<Result<usize>> {
        let count = |waits| (waits < WAITS_BEFORE_DIRECT).then_some(waits + 1);
        let is_whole = timeout.subsec_nanos().is_multiple_of(1_000_000);
        if !is_whole || self.plain_waits.fetch_update(SeqCst, SeqCst, count).is_ok() {
            return None;
        }
        self.kernel_waiters.fetch_add(1, SeqCst);
        let is_plain = self.stacks() == 0 && self.plain_waits.load(SeqCst) == WAITS_BEFORE_DIRECT;
        let result = is_plain.then(|| epoll_wait(fd, events, timeout.as_millis() as usize));
        self.leave_kernel();
        result
    }

    /// Has `waker` woken when an adopted member becomes ready.
    pub fn enlist(&self, waker: &'static Waker) {
        self.inner.lock().sleepers.push(waker);
        self.has_sleepers.store(true, SeqCst);
    }

    /// Undoes [`enlist`](Self::enlist).
    pub fn delist(&self, waker: &'static Waker) {
        let mut inner = self.inner.lock();
        inner.sleepers.retain(|other| !ptr::eq(*other, waker));
        self.has_sleepers.store(!inner.sleepers.is_empty(), SeqCst);
    }

    /// Keeps its members on the kernel from now on. Returns whether that is news.
    pub fn expose(&self) -> bool {
        !self.exposed.swap(true, SeqCst)
    }

    /// Whether something out of Shunt's sight may wait on it.
    pub(crate) fn is_exposed(&self) -> bool {
        self.exposed.load(SeqCst)
    }

    /// Counts this process as a user of a set that it inherited.
    pub fn claim(&self) {
        self.inner.lock().share.iter_mut().for_each(Share::join);
        self.history.fetch_and(!UNCLAIMED, SeqCst);
    }

    /// Whether [`claim`](Self::claim) has anything to do.
    #[inline]
    pub fn is_unclaimed(&self) -> bool {
        self.history.load(Relaxed) & UNCLAIMED != 0
    }

    /// The process is about to end or exec.
    pub fn release_all(&self) {
        if !self.exposed.load(SeqCst) {
            self.inner.lock().share.iter_mut().for_each(Share::leave);
            self.history.fetch_or(UNCLAIMED, SeqCst);
        }
    }

    /// Gives it a shared record, and keeps it locked until the `fork` is over.
    pub fn share(&'static self, sharing: &Sharing) -> SetHold {
        SetHold { set: self, inner: self.with_record(sharing) }
    }

    /// `heirs` may inherit it. Its members must then be handed back.
    pub fn bequeath(&self, heirs: Heirs, sharing: &Sharing) {
        self.with_record(sharing).share.as_ref().inspect(|share| share.bequeath(heirs));
    }

    /// As [`bequeath`](Self::bequeath), if it has a record.
    pub fn renew_inheritance(&self, heirs: Heirs) {
        self.inner.lock().share.as_ref().inspect(|share| share.bequeath(heirs));
    }

    /// What to look for, if a spawned program may hold it.
    pub fn inheritance(&self) -> Option<Inheritance> {
        let inner = self.inner.lock();
        Inheritance::of(inner.share.as_ref()?, Identity::Set { fd: *inner.descriptors.first()? })
    }

    /// A set that can get no record never counts as private.
    fn with_record(&self, sharing: &Sharing) -> Guard<'_, Inner> {
        let mut inner = self.inner.lock();
        if inner.share.is_none() && !inner.descriptors.is_empty() {
            inner.share = sharing.record();
            inner.share.iter_mut().filter(|_| !sharing.parent_is_leaving()).for_each(Share::join);
            self.shared.store(true, SeqCst);
        }
        inner
    }

    /// A descriptor that still names it, or else -1.
    pub(crate) fn fd(&self) -> RawFd {
        self.inner.lock().descriptors.iter().copied().find(|&fd| Self::is_marked(fd)).unwrap_or(-1)
    }

    /// A tracked socket is joining it.
    #[inline]
    pub(crate) fn note_socket(&self) {
        if self.history.load(Relaxed) & HAS_SOCKETS == 0 {
            self.history.fetch_or(HAS_SOCKETS, SeqCst);
        }
    }

    /// Shunt begins to serve an entry, whose socket is in `stack`.
    #[inline]
    pub(crate) fn serve(&'static self, stack: u8) -> Served {
        let is_new_stack = self.stacks.load(SeqCst) & 1 << stack == 0;
        if is_new_stack {
            self.stacks.fetch_or(1 << stack, SeqCst);
        }
        if self.served.fetch_add(1, SeqCst) == 0 || is_new_stack {
            self.plain_waits.store(0, Relaxed);
            self.wake();
        }
        Served(self)
    }

    /// A member is about to be adopted, so the next waits must be Shunt's. Returns whether an
    /// earlier one is still in the kernel.
    pub(crate) fn recall_waiters(&self) -> bool {
        self.plain_waits.store(0, SeqCst);
        self.has_kernel_waiters()
    }

    #[inline]
    pub(crate) fn has_kernel_waiters(&self) -> bool {
        self.kernel_waiters.load(SeqCst) != 0
    }

    /// Whether only this process waits on it, and only through Shunt.
    #[inline]
    pub(crate) fn is_private(&self) -> bool {
        self.is_unshared_or(Share::is_sole_user)
    }

    /// Whether it is not private, for any other reason than heirs that can wait.
    pub(crate) fn is_needed_elsewhere(&self) -> bool {
        !self.is_unshared_or(|share| !share.is_needed_elsewhere())
    }

    #[inline]
    fn is_unshared_or(&self, test: impl FnOnce(&Share) -> bool) -> bool {
        !self.exposed.load(SeqCst)
            && (!self.shared.load(SeqCst) || self.inner.lock().share.as_ref().is_some_and(test))
    }

    #[inline]
    pub(crate) fn has_sleepers(&self) -> bool {
        self.has_sleepers.load(SeqCst)
    }

    #[inline]
    pub(crate) fn wake(&self) {
        if self.has_sleepers() {
            self.inner.lock().sleepers.iter().for_each(|sleeper| sleeper.wake());
        }
    }
}

fn epoll_wait(fd: RawFd, events: &mut [MaybeUninit<epoll_event>], millis: usize) -> Result<usize> {
    let arguments = [fd as usize, events.as_mut_ptr() as usize, events.len(), millis, 0, 0];
    // SAFETY: the kernel writes at most that many events.
    unsafe { raw::syscall(libc::SYS_epoll_pwait, arguments) }
}

impl SetHold {
    /// Forgets the parent's part in the set, in a forked child.
    pub fn reset_after_fork(&mut self) {
        let set = self.set;
        self.inner.sleepers.clear();
        self.inner.share.iter_mut().for_each(Share::reset_after_fork);
        set.inner.forget_waiters();
        set.tripwire.forget();
        set.stacks.store(0, SeqCst);
        set.kernel_waiters.store(0, SeqCst);
        set.has_sleepers.store(false, SeqCst);
        set.history.fetch_or(UNCLAIMED, SeqCst);
        set.counters.set(None);
    }
}
