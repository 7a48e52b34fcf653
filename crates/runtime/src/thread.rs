//! What Shunt knows about one thread, including the signals that wait for it to leave Shunt.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU8, AtomicU32, AtomicU64, compiler_fence};
use std::time::Duration;

use shunt_sockets::Waker;
use shunt_sys::{Errno, Result, StaticRef, raw, signal};

use crate::adoption::Placement;
use crate::cancellation::CancelState;
use crate::wait::WaitHistory;

const CANCELLED: u8 = 4;
/// The longest sleep of a thread that nothing can wake.
pub(crate) const UNWAKEABLE_SLEEP: Duration = Duration::from_millis(1);

/// Who is calling one of Shunt's symbols.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The program.
    Program,
    /// Shunt itself, or a library that it called.
    Shunt,
    /// A child that shares the program's memory but has its own descriptors.
    VforkChild,
    /// A child for which no fork handler ran, as after `_Fork` or a raw `clone`.
    BareChild,
}

/// A child that will run on this thread's state without Shunt having set it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildKind {
    /// See [`Caller::VforkChild`].
    Vfork = 1,
    /// See [`Caller::BareChild`].
    Bare = 2,
}

/// One thread's state. All zeros is its initial value. It is atomic for the sake of signal handlers.
#[derive(Debug)]
pub struct Thread {
    inside: AtomicBool,
    /// Shunt started it, so its pauses are not the program's.
    is_shunts: AtomicBool,
    /// The bits of each expected [`ChildKind`], and [`CANCELLED`], so one load tests all.
    notices: AtomicU8,
    /// The thread has seen a cancellation request, and has cancellation disabled.
    refuses_cancellation: AtomicBool,
    /// Signals that are pending and blocked only because they arrived inside Shunt.
    deferred: AtomicU64,
    /// The signals whose handlers lacked `SA_RESTART` when they were last deferred.
    interrupting: AtomicU64,
    /// The mask that a `ppoll`-like call puts back once the handlers have run.
    saved_mask: AtomicU64,
    has_saved_mask: AtomicBool,
    /// The timeout that the kernel reads when this thread sleeps. A signal zeroes it, which closes
    /// the race with going to sleep at no cost in system calls.
    timeout: [AtomicI64; 2],
    /// What wakes the thread, while it sleeps.
    waker: StaticRef<Waker>,
    /// Whether its new sockets stay on the kernel (1) or are accelerated (2), if it has chosen.
    preference: AtomicU8,
    /// The timed sleeps that it has begun through libc.
    naps: AtomicU32,
    placement: Placement,
    history: WaitHistory,
    /// How the call in progress reached Shunt, where another preloaded library shares its symbols.
    pub route: AtomicU8,
}

impl Thread {
    /// Whether the caller may be Shunt itself or a child, or has been cancelled.
    #[inline(always)]
    pub fn is_unusual(&self) -> bool {
        self.is_inside() | (self.notices.load(Relaxed) != 0)
    }

    /// Whether the thread is running Shunt's code.
    #[inline(always)]
    pub fn is_inside(&self) -> bool {
        self.inside.load(Relaxed)
    }

    /// It is about to sleep for a time, and to wait for nothing else.
    pub fn note_nap(&self) {
        self.naps.store(self.naps().wrapping_add(1), Relaxed);
    }

    pub(crate) fn naps(&self) -> u32 {
        self.naps.load(Relaxed)
    }

    /// Whether a handler must wait: the thread is inside, or earlier ones are still deferred.
    pub fn defers_signals(&self) -> bool {
        self.is_inside() || self.is_interrupted()
    }

    /// Defers signal handlers until [`leave`](Self::leave).
    #[inline(always)]
    pub fn enter(&self) {
        self.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
    }

    /// Runs the signal handlers that were deferred, which may jump away and never return.
    #[inline(always)]
    pub fn leave(&self) {
        compiler_fence(SeqCst);
        // Later signals go on waiting behind the deferred ones: see `defers_signals`.
        self.inside.store(false, Relaxed);
        compiler_fence(SeqCst);
        if self.is_interrupted() {
            self.deliver();
        }
    }

    #[cold]
    fn deliver(&self) {
        self.enter();
        let mask = signal::set_mask(signal::ALL) & !self.deferred.swap(0, Relaxed);
        let saved = self.has_saved_mask.swap(false, Relaxed).then(|| self.saved_mask.load(Relaxed));
        self.inside.store(false, Relaxed);
        signal::set_mask(mask);
        saved.map(signal::set_mask);
    }

    /// Queues a signal again for when the thread leaves. The caller, a signal handler, also blocks
    /// it in the interrupted context.
    pub fn defer(&self, info: &libc::siginfo_t, restarts: bool) {
        let bit = signal::bit(info.si_signo);
        signal::block(bit);
        self.deferred.fetch_or(bit, Relaxed);
        if restarts {
            self.interrupting.fetch_and(!bit, Relaxed);
        } else {
            self.interrupting.fetch_or(bit, Relaxed);
        }
        self.timeout.iter().for_each(|part| part.store(0, Relaxed));
        signal::requeue(info);
    }

    /// Notes that Shunt, or a library that it called, has started the thread.
    pub fn mark_as_shunts(&self) {
        self.is_shunts.store(true, Relaxed);
    }

    pub(crate) fn is_shunts(&self) -> bool {
        self.is_shunts.load(Relaxed)
    }

    /// Notes that the next call may come from a child.
    pub fn expect_child(&self, kind: ChildKind) {
        // The bits add up, so that the `vfork` child of a bare child still counts as bare.
        self.notices.fetch_or(kind as u8, Relaxed);
    }

    pub(crate) fn caller(&self, is_own_process: impl FnOnce() -> bool) -> Caller {
        match self.notices.load(Relaxed) & !CANCELLED {
            _ if self.is_inside() => Caller::Shunt,
            0 => Caller::Program,
            _ if is_own_process() => {
                self.notices.fetch_and(CANCELLED, Relaxed);
                Caller::Program
            }
            kind if kind == ChildKind::Vfork as u8 => Caller::VforkChild,
            _ => Caller::BareChild,
        }
    }

    /// Chooses whether the sockets that this thread makes from now on are accelerated.
    pub fn prefer(&self, accelerated: bool) {
        self.preference.store(1 + u8::from(accelerated), Relaxed);
    }

    pub(crate) fn preference(&self) -> Option<bool> {
        self.preference.load(Relaxed).checked_sub(1).map(|accelerated| accelerated != 0)
    }

    pub(crate) fn placement(&self) -> &Placement {
        &self.placement
    }

    #[inline(always)]
    pub(crate) fn history(&self) -> &WaitHistory {
        &self.history
    }

    pub(crate) fn set_waker(&self, waker: Option<&'static Waker>) {
        self.waker.set(waker);
    }

    /// Asks the thread to leave Shunt, so that it can be cancelled.
    pub(crate) fn request_cancellation(&self) {
        self.refuses_cancellation.store(false, SeqCst);
        self.notices.fetch_or(CANCELLED, SeqCst);
        self.waker.get().inspect(|waker| waker.wake());
    }

    pub(crate) fn clear_cancellation(&self) {
        self.notices.fetch_and(!CANCELLED, SeqCst);
    }

    pub(crate) fn is_safe_to_cancel(&self) -> bool {
        !self.is_inside() || self.refuses_cancellation.load(SeqCst)
    }

    #[inline]
    pub(crate) fn must_cancel(&self) -> bool {
        self.notices.load(SeqCst) & CANCELLED != 0 && self.accepts_cancellation()
    }

    #[cold]
    fn accepts_cancellation(&self) -> bool {
        let state = CancelState::DISABLED.set();
        state.set();
        self.refuses_cancellation.store(state == CancelState::DISABLED, SeqCst);
        state != CancelState::DISABLED
    }

    #[inline(always)]
    pub(crate) fn is_interrupted(&self) -> bool {
        self.deferred.load(Relaxed) != 0
    }

    pub(crate) fn may_restart(&self) -> bool {
        self.deferred.load(Relaxed) & self.interrupting.load(Relaxed) == 0
    }

    /// Runs a wait under a temporary signal mask. If `interrupted` by its result, the handlers run
    /// under that mask too, as they do in the kernel.
    pub(crate) fn with_mask<T>(
        &self,
        mask: u64,
        wait: impl FnOnce() -> T,
        interrupted: impl FnOnce(&T) -> bool,
    ) -> T {
        let original = signal::set_mask(signal::ALL) & !self.deferred.swap(0, Relaxed);
        signal::set_mask(mask);
        let result = catch_unwind(AssertUnwindSafe(wait));
        if result.as_ref().is_ok_and(interrupted) && self.is_interrupted() {
            self.saved_mask.store(original, Relaxed);
            self.has_saved_mask.store(true, Relaxed);
        } else {
            signal::set_mask(original);
            self.deferred.fetch_and(!original, Relaxed);
        }
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Sleeps in `ppoll`, but not past a deferred signal. It may end early, with any count but 0.
    pub(crate) fn sleep(
        &self,
        entries: &mut [libc::pollfd],
        timeout: Option<Duration>,
    ) -> Result<usize> {
        match self.ppoll(entries, timeout) {
            // A sandbox has lowered RLIMIT_NOFILE to less than the number of entries.
            Err(Errno::INVAL) => {
                let short =
                    timeout.map_or(UNWAKEABLE_SLEEP, |timeout| timeout.min(UNWAKEABLE_SLEEP));
                self.ppoll(&mut [], Some(short)).map(|_| 1)
            }
            result => result,
        }
    }

    fn ppoll(&self, entries: &mut [libc::pollfd], timeout: Option<Duration>) -> Result<usize> {
        // Even a sleep without a limit needs a timeout for a signal to zero.
        let timeout = timeout.unwrap_or(Duration::MAX);
        self.timeout[0].store(timeout.as_secs().min(i64::MAX as u64) as i64, Relaxed);
        self.timeout[1].store(timeout.subsec_nanos().into(), Relaxed);
        compiler_fence(SeqCst);
        if self.is_interrupted() {
            return Err(Errno::INTR);
        }
        let arguments =
            [entries.as_mut_ptr() as usize, entries.len(), self.timeout.as_ptr() as usize, 0, 0];
        // SAFETY: the kernel writes only to the entries and the timeout, which is laid out as a `timespec`.
        unsafe { raw::syscall(libc::SYS_ppoll, arguments) }
    }
}
