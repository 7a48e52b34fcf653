//! A signal that ends the process: the sockets are handed back, and then it takes its course.
//!
//! In a container the watcher dies with the program, so this cannot wait until afterwards.
//!
//! | The signal finds its thread | Who hands back |
//! |---|---|
//! | Outside Shunt | That thread, in the handler |
//! | Inside Shunt | The same, once it has left: the signal is deferred like any other |
//! | Inside Shunt, and is its own fault | The watcher, because the thread may hold any lock |
//!
//! A timer bounds the first two. When it expires, the watcher does the rest.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, zeroed};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use libc::{siginfo_t, ucontext_t};
use shunt_interpose::enter::contained;
use shunt_interpose::wait::to_timespec;
use shunt_interpose::{PROCESS, thread};
use shunt_runtime::Fate;
use shunt_sys::signal::{self, bit};
use shunt_sys::{Result, keeping_errno, probe, raw};

use super::default_action::{self, Action};
use super::{is_abort, is_fault};

/// The first fatal signal. The process ends by it, whatever its other threads do meanwhile.
struct Death {
    /// The thread that got it, or 0.
    thread: AtomicI32,
    cause: UnsafeCell<MaybeUninit<siginfo_t>>,
}

// SAFETY: only the thread that has put its ID in `thread` touches `cause`.
unsafe impl Sync for Death {}

static DEATH: Death =
    Death { thread: AtomicI32::new(0), cause: UnsafeCell::new(MaybeUninit::uninit()) };

/// What [`Death::begin`] found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// This thread ends the process, and its timer runs.
    Timed,
    /// This thread ends the process, but no timer could be had, so it must wait for nothing.
    Untimed,
    /// Another thread ends the process.
    Bystander,
}

impl Death {
    fn begin(&self, cause: &siginfo_t) -> Role {
        let this_thread = thread_id();
        match self.thread.compare_exchange(0, this_thread, SeqCst, SeqCst) {
            Ok(_) => {
                // SAFETY: this thread has just claimed the cell.
                unsafe { (*self.cause.get()).write(*cause) };
                let timer = start_timer(timer_signal(cause), PROCESS.hand_back_timeout());
                if timer.is_ok() { Role::Timed } else { Role::Untimed }
            }
            Err(first) if first == this_thread => Role::Timed,
            Err(_) => Role::Bystander,
        }
    }

    /// The signal, for the thread that got it.
    fn own_cause(&self) -> Option<siginfo_t> {
        // SAFETY: that thread wrote the cell with every signal blocked.
        (self.thread.load(SeqCst) == thread_id())
            .then(|| unsafe { (*self.cause.get()).assume_init() })
    }
}

/// Never returns if another thread is ending the process, whose exit status must not change.
pub fn block_if_dying() {
    let dying = DEATH.thread.load(SeqCst);
    if dying != 0 && dying != thread_id() && PROCESS.is_current() {
        await_death();
    }
}

/// Forgets, in a forked child, a fatal signal that the parent has had.
pub fn reset_after_fork() {
    DEATH.thread.store(0, SeqCst);
}

/// The hidden handler. Every signal is blocked while it runs.
pub(super) unsafe extern "C" fn on_signal(_: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid record and context.
    let (info, context) = unsafe { (&*info, &mut *context.cast::<ucontext_t>()) };
    if !probe::recover(info, context) {
        keeping_errno(|| handle(info, context));
    }
}

fn handle(info: &siginfo_t, context: &mut ucontext_t) {
    if std::process::id() == 1 && !is_fault(info) {
        return prepare_for_abort(info);
    }
    if !PROCESS.has_rings() {
        return take_default_action(info, context);
    }
    let (thread, role) = (thread::current(), DEATH.begin(info));
    let timer = DEATH.own_cause().map_or(0, |cause| bit(timer_signal(&cause)));
    if thread.defers_signals() && !is_fault(info) && !is_abort(info) && role != Role::Untimed {
        *mask_of(context) = (*mask_of(context) | bit(info.si_signo)) & !timer;
        return thread.defer(info, false);
    }
    match role {
        Role::Bystander => await_death(),
        Role::Timed if !thread.is_inside() => {
            signal::set_mask(!timer);
            thread.enter();
            if contained(|| PROCESS.before_exit()).is_none() {
                PROCESS.leave_to_watcher(Fate::Ends);
            }
            signal::set_mask(signal::ALL);
        }
        Role::Timed | Role::Untimed => PROCESS.leave_to_watcher(Fate::Ends),
    }
    take_default_action(info, context);
    // If another thread has mended the fault meanwhile, the timer still ends the process.
    *mask_of(context) = !(timer | bit(info.si_signo));
}

/// If `abort` survives its first `SIGABRT`, libc ends the process in a way that Shunt cannot see.
/// The signal may also have come from `raise`, so the process must be able to go on.
pub(super) fn prepare_for_abort(info: &siginfo_t) {
    if is_abort(info) && PROCESS.has_rings() {
        PROCESS.leave_to_watcher(Fate::MayGoOn);
    }
}

/// The program is about to `abort`. If it ignores `SIGABRT`, no handler will run before its end.
pub fn before_abort() {
    if PROCESS.has_rings() && default_action::is_ignored(libc::SIGABRT) {
        PROCESS.leave_to_watcher(Fate::MayGoOn);
    }
}

/// Has the signal end the process as the handler returns, so that a core dump shows the registers
/// and the record that it would have shown without Shunt.
fn take_default_action(info: &siginfo_t, context: &mut ucontext_t) {
    let _ = Action::default().install(info.si_signo);
    // Raised by the instruction again, a fault also gets its line in the kernel's log.
    if recurs(info) {
        return;
    }
    // No other handler may run first. A call such as `ppoll` would also block the signal again.
    *mask_of(context) = !bit(info.si_signo);
    signal::requeue(info);
    // Process 1 ignores the queued signal, and dies only when its fault recurs. On x86 a
    // breakpoint does not recur, so this raises another.
    #[cfg(target_arch = "x86_64")]
    if info.si_signo == libc::SIGTRAP && std::process::id() == 1 {
        // SAFETY: the trap ends the process.
        unsafe { std::arch::asm!("int3") };
    }
}

/// The timer's handler: the thread has failed to leave Shunt, or to finish handing back.
unsafe extern "C" fn on_timeout(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
    const SHELL_STATUS_BASE: usize = 128;
    let Some(cause) = DEATH.own_cause() else { return };
    PROCESS.leave_to_watcher(Fate::Ends);
    let _ = Action::default().install(cause.si_signo);
    signal::requeue(&cause);
    signal::set_mask(!bit(cause.si_signo));
    // Only process 1 gets this far.
    // SAFETY: the process ends.
    let _ = unsafe {
        raw::syscall(libc::SYS_exit_group, [SHELL_STATUS_BASE + cause.si_signo as usize])
    };
}

/// Whether the instruction that raised the signal will run again, and raise it again.
fn recurs(info: &siginfo_t) -> bool {
    use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV};
    // Higher codes include faults that are reported after the event.
    const LAST_PRECISE_CODE: c_int = 3;
    matches!(info.si_signo, SIGSEGV | SIGBUS | SIGILL | SIGFPE)
        && (1..=LAST_PRECISE_CODE).contains(&info.si_code)
}

/// A signal that Linux never sends. The process is ending, so replacing its action does no harm.
fn timer_signal(cause: &siginfo_t) -> c_int {
    if cause.si_signo == libc::SIGSTKFLT { libc::SIGPWR } else { libc::SIGSTKFLT }
}

/// Has [`on_timeout`] run on this thread after `delay`.
fn start_timer(signal: c_int, delay: Duration) -> Result<()> {
    // Without `SA_ONSTACK`, which would overwrite the frame of a handler that has switched stacks.
    Action::calling(on_timeout, 0).install(signal)?;
    // SAFETY: zeros are a valid event and setting, and the kernel writes only the timer's ID.
    unsafe {
        let (mut event, mut setting) = (zeroed::<libc::sigevent>(), zeroed::<libc::itimerspec>());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, signal);
        event.sigev_notify_thread_id = thread_id();
        setting.it_value = to_timespec(delay);
        let (clock, mut timer) = (libc::CLOCK_MONOTONIC as usize, 0_i32);
        let arguments = [clock, &raw const event as usize, &raw mut timer as usize];
        raw::syscall(libc::SYS_timer_create, arguments)?;
        let arguments = [timer as usize, 0, &raw const setting as usize, 0];
        raw::syscall(libc::SYS_timer_settime, arguments).map(drop)
    }
}

fn await_death() -> ! {
    signal::set_mask(signal::ALL);
    loop {
        // SAFETY: with no entry and no timeout, the call only sleeps.
        let _ = unsafe { raw::syscall(libc::SYS_ppoll, [0; 5]) };
    }
}

/// The mask that the thread gets when the handler returns.
fn mask_of(context: &mut ucontext_t) -> &mut u64 {
    // SAFETY: a set starts with the kernel's word, which is all that the kernel reads of it.
    unsafe { &mut *(&raw mut context.uc_sigmask).cast() }
}

fn thread_id() -> c_int {
    // SAFETY: the call has no argument and cannot fail.
    unsafe { raw::syscall(libc::SYS_gettid, []) }.map_or(0, |id| id as c_int)
}
