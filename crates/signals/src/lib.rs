//! The program's signal handlers, and the signals that end the process.
//!
//! Every handler is wrapped. A signal that arrives while its thread is inside Shunt is queued again
//! and blocked until the thread leaves, as if Shunt were the kernel. So a handler may call socket
//! functions or jump away, and a spinning wait knows when to fail with `EINTR`.

mod alternate_stack;
mod default_action;
mod fatal;

use std::ffi::{c_int, c_long, c_void};
use std::mem::{transmute, zeroed};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use libc::{SA_SIGINFO, SIG_DFL, SIG_ERR, SIG_IGN, sighandler_t, siginfo_t};
use shunt_interpose::{PROCESS, next, thread};
use shunt_runtime::Caller;
use shunt_sys::{keeping_errno, probe};

pub use self::alternate_stack::{create_thread, sigaltstack};
use self::default_action::Action;
pub use self::default_action::follow_rings;
pub use self::fatal::{before_abort, block_if_dying, reset_after_fork};

const LAST_SIGNAL: usize = 64;
const SIG_HOLD: sighandler_t = 2;
/// Set in a [`HANDLERS`] entry if the program asked for `SA_SIGINFO`. No user address has this bit.
const WANTS_INFO: usize = 1 << 63;
/// Set in the same way for `SA_RESETHAND`.
const ONE_SHOT: usize = 1 << 62;
const ADDRESS: usize = !(WANTS_INFO | ONE_SHOT);
/// The signals that an instruction can raise.
const FAULTS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// The program's handler for each signal.
static HANDLERS: [AtomicUsize; LAST_SIGNAL + 1] = [const { AtomicUsize::new(0) }; LAST_SIGNAL + 1];

type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// Gives the main thread its hidden stack, and installs the handlers that every process has.
pub fn start() {
    alternate_stack::AlternateStack::start();
    default_action::intercept_probe_faults();
}

unsafe extern "C-unwind" fn trampoline(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid signal, record and context. A one-argument handler ignores
    // the other two registers.
    unsafe {
        if matches!(signal, libc::SIGSEGV | libc::SIGBUS)
            && probe::recover(&*info, &mut *context.cast())
        {
            return keeping_errno(|| _ = undo_reset(signal));
        }
        if thread::current().defers_signals() && signal != libc::SIGABRT && !is_fault(&*info) {
            return defer(signal, &*info, &mut *context.cast());
        }
        let entry = HANDLERS[signal as usize].load(Acquire);
        if entry & ONE_SHOT != 0 {
            action_changed(signal);
        }
        transmute::<usize, Handler>(entry & ADDRESS)(signal, info, context);
        if signal == libc::SIGABRT
            && let Some(info) = info.as_ref()
        {
            fatal::prepare_for_abort(info);
        }
    }
}

/// Whether the interrupted instruction itself raised the signal, so that it cannot wait.
fn is_fault(info: &siginfo_t) -> bool {
    info.si_code > 0 && FAULTS.contains(&info.si_signo)
}

/// Whether the signal is the one that `abort` raises, which cannot wait either.
fn is_abort(info: &siginfo_t) -> bool {
    // SAFETY: a signal from `tgkill` names its sender.
    (info.si_signo, info.si_code) == (libc::SIGABRT, libc::SI_TKILL)
        && unsafe { info.si_pid() } as u32 == std::process::id()
}

/// The signal's action may have become the default one, which Shunt stands in for.
fn action_changed(signal: c_int) {
    if default_action::is_wanted(signal) && PROCESS.is_current() {
        default_action::intercept(signal);
    }
}

fn defer(signal: c_int, info: &siginfo_t, context: &mut libc::ucontext_t) {
    keeping_errno(|| {
        let flags = undo_reset(signal);
        // SAFETY: the set is in the kernel's frame.
        unsafe { libc::sigaddset(&mut context.uc_sigmask, signal) };
        thread::current().defer(info, flags & libc::SA_RESTART != 0);
    });
}

/// Puts back a one-shot handler that the kernel has reset although it has not run. Returns its flags.
fn undo_reset(signal: c_int) -> c_int {
    // SAFETY: all zeros is a valid action, and each pointer is to it.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        next::sigaction(signal, ptr::null(), &mut action);
        if action.sa_flags & libc::SA_RESETHAND != 0 && action.sa_sigaction == SIG_DFL {
            action.sa_sigaction = trampoline as Handler as usize;
            next::sigaction(signal, &action, ptr::null_mut());
        }
        action.sa_flags
    }
}

fn entry(signal: c_int) -> Option<&'static AtomicUsize> {
    HANDLERS.get(usize::try_from(signal).ok()?)
}

/// A `vfork` child shares the table with its parent, and is about to exec: it goes unwrapped.
fn may_wrap(handler: sighandler_t) -> bool {
    ![SIG_DFL, SIG_IGN, SIG_ERR, SIG_HOLD, trampoline as Handler as usize].contains(&handler)
        && PROCESS.caller(thread::current()) != Caller::VforkChild
}

/// Serves `sigaction`.
///
/// # Safety
/// As for sigaction(2).
pub unsafe fn sigaction(
    signal: c_int,
    action: *const libc::sigaction,
    previous: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the caller vouches for both pointers, and libc gets them or a local copy.
    unsafe {
        let Some(entry) = entry(signal) else { return next::sigaction(signal, action, previous) };
        let mut replaced = entry.load(Acquire);
        let wrapped =
            action.as_ref().filter(|action| may_wrap(action.sa_sigaction)).map(|action| {
                let wants_info = if action.sa_flags & SA_SIGINFO != 0 { WANTS_INFO } else { 0 };
                let one_shot = if action.sa_flags & libc::SA_RESETHAND != 0 { ONE_SHOT } else { 0 };
                replaced = entry.swap(action.sa_sigaction | wants_info | one_shot, AcqRel);
                libc::sigaction {
                    sa_sigaction: trampoline as Handler as usize,
                    sa_flags: action.sa_flags | SA_SIGINFO,
                    ..*action
                }
            });
        let is_default = action.as_ref().is_some_and(|action| action.sa_sigaction == SIG_DFL);
        let result =
            next::sigaction(signal, wrapped.as_ref().map_or(action, ptr::from_ref), previous);
        if let Some(previous) = previous.as_mut().filter(|_| result == 0) {
            default_action::hide(signal, previous);
            unwrap(previous, replaced);
        }
        if is_default {
            action_changed(signal);
        }
        result
    }
}

/// The system call, made through `syscall()`. A handler that it installs is not wrapped.
///
/// # Safety
/// As for rt_sigaction(2).
pub unsafe fn rt_sigaction(
    signal: c_int,
    action: usize,
    previous: usize,
    mask_size: usize,
) -> c_long {
    // SAFETY: libc gets the caller's arguments untouched, and has checked them if it succeeds.
    unsafe {
        let number = libc::SYS_rt_sigaction;
        let result = next::syscall(number, signal as usize, action, previous, mask_size, 0, 0);
        let previous = previous as *mut Action;
        if result == 0 && !previous.is_null() {
            previous.write_unaligned(previous.read_unaligned().visible(signal));
        }
        if result == 0 && action != 0 {
            action_changed(signal);
        }
        result
    }
}

/// Turns the kernel's record of an action back into the program's, given its [`HANDLERS`] entry.
fn unwrap(action: &mut libc::sigaction, entry: usize) {
    let wrapped = action.sa_sigaction == trampoline as Handler as usize;
    // A one-shot handler leaves its flags behind.
    let spent =
        action.sa_sigaction == SIG_DFL && action.sa_flags & libc::SA_RESETHAND != 0 && entry != 0;
    if wrapped {
        action.sa_sigaction = entry & ADDRESS;
    }
    if (wrapped || spent) && entry & WANTS_INFO == 0 {
        action.sa_flags &= !SA_SIGINFO;
    }
}

/// Lets one of libc's older functions install a handler its own way, then wraps the result.
pub fn install_then_wrap(
    signal: c_int,
    handler: sighandler_t,
    install: impl FnOnce() -> sighandler_t,
) -> sighandler_t {
    let replaced = entry(signal).map_or(0, |entry| entry.load(Acquire) & ADDRESS);
    let previous = default_action::visible_handler(install());
    if handler == SIG_DFL {
        action_changed(signal);
    }
    if previous != SIG_ERR && may_wrap(handler) {
        // SAFETY: all zeros is a valid action, and both pointers are to it.
        unsafe {
            let mut action = zeroed();
            next::sigaction(signal, ptr::null(), &mut action);
            sigaction(signal, &action, ptr::null_mut());
        }
    }
    if previous == trampoline as Handler as usize { replaced } else { previous }
}
