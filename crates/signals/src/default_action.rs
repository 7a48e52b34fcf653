//! The hidden handler that stands in for each default action that would end the process.
//!
//! It is installed only while the process has rings, except for the two signals that a probe of
//! the program's memory raises. Whenever the program asks for such a signal's action, it is shown
//! the default one, with the flags and the mask that it had.

use std::ffi::{c_int, c_ulong, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::{SIG_DFL, sighandler_t, siginfo_t};
use shunt_sys::{Result, raw};

use super::{FAULTS, LAST_SIGNAL, fatal};

/// These cannot be caught, or by default do nothing or only stop the process. glibc uses 32 and 33.
const LEFT_ALONE: [c_int; 11] = {
    use libc::{SIGCHLD, SIGCONT, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    [SIGKILL, SIGSTOP, SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH, 32, 33]
};

const PROBE_FAULTS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];

static HAS_RINGS: AtomicBool = AtomicBool::new(false);
/// The flags, the restorer and the mask of each default action that has been replaced.
static REPLACED: [[AtomicU64; 3]; LAST_SIGNAL + 1] =
    [const { [const { AtomicU64::new(0) }; 3] }; LAST_SIGNAL + 1];

/// The kernel's `struct sigaction`. Unlike libc's, it can be put back exactly as it was.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Action {
    pub(super) handler: sighandler_t,
    flags: c_ulong,
    restorer: usize,
    mask: u64,
}

impl Action {
    /// Runs `handler` with `flags` besides `SA_SIGINFO`, and with every signal blocked.
    pub(super) fn calling(
        handler: unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void),
        flags: c_int,
    ) -> Self {
        const SA_RESTORER: c_int = 0x0400_0000;
        // The kernel leaves these out of a mask, and the action must compare equal when read back.
        let unblockable = 1 << (libc::SIGKILL - 1) | 1 << (libc::SIGSTOP - 1);
        Self {
            handler: handler as sighandler_t,
            flags: (flags | libc::SA_SIGINFO | SA_RESTORER) as c_ulong,
            restorer: return_from_handler as *const () as usize,
            mask: !unblockable,
        }
    }

    fn hidden() -> Self {
        Self::calling(fatal::on_signal, libc::SA_ONSTACK | libc::SA_RESTART)
    }

    /// Installs it, and returns the action that it replaces.
    pub(super) fn install(&self, signal: c_int) -> Result<Self> {
        exchange(signal, self)
    }

    /// The action as the program must see it.
    pub(super) fn visible(self, signal: c_int) -> Self {
        replaced_by(self.handler, signal).unwrap_or(self)
    }
}

#[unsafe(naked)]
unsafe extern "C" fn return_from_handler() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("mov rax, {}", "syscall", const libc::SYS_rt_sigreturn);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("mov x8, {}", "svc 0", const libc::SYS_rt_sigreturn);
}

fn exchange(signal: c_int, action: *const Action) -> Result<Action> {
    let mut previous = Action::default();
    let arguments =
        [signal as usize, action as usize, &raw mut previous as usize, size_of::<u64>()];
    // SAFETY: the kernel reads one action, unless it is null, and writes the other.
    unsafe { raw::syscall(libc::SYS_rt_sigaction, arguments) }.map(|_| previous)
}

/// Installs `wanted` in place of `expected`. If another thread has just installed something else,
/// that is put back, since the kernel has no compare-and-swap for actions.
fn replace(signal: c_int, mut expected: Action, mut wanted: Action) {
    while let Ok(found) = wanted.install(signal)
        && found != expected
    {
        (expected, wanted) = (wanted, found);
    }
}

/// The default action that `handler` stands in for, if it is the hidden one.
fn replaced_by(handler: sighandler_t, signal: c_int) -> Option<Action> {
    let saved = REPLACED.get(signal as usize).filter(|_| handler == Action::hidden().handler)?;
    let [flags, restorer, mask] = saved.each_ref().map(|word| word.load(Relaxed));
    Some(Action { handler: SIG_DFL, flags, restorer: restorer as usize, mask })
}

/// Process 1 gets no signal whose action is the default, unless its own fault raises it. A handler
/// would interrupt its calls, so it has one only for faults and for `abort`.
fn can_end_process(signal: c_int) -> bool {
    (1..=LAST_SIGNAL as c_int).contains(&signal)
        && !LEFT_ALONE.contains(&signal)
        && (FAULTS.contains(&signal) || signal == libc::SIGABRT || std::process::id() != 1)
}

/// Whether the signal needs the hidden handler at present, if its action is the default one.
pub(super) fn is_wanted(signal: c_int) -> bool {
    PROBE_FAULTS.contains(&signal) || (HAS_RINGS.load(SeqCst) && can_end_process(signal))
}

/// Installs the hidden handlers that every process has.
pub(crate) fn intercept_probe_faults() {
    PROBE_FAULTS.into_iter().for_each(intercept);
}

/// Installs the hidden handlers that a process with rings needs, or removes them.
pub fn follow_rings(has_rings: bool) {
    if HAS_RINGS.swap(has_rings, SeqCst) != has_rings {
        for signal in 1..=LAST_SIGNAL as c_int {
            if is_wanted(signal) { intercept(signal) } else { release(signal) }
        }
    }
}

/// Installs the hidden handler, if the signal's action is now the default one.
pub(super) fn intercept(signal: c_int) {
    if let Ok(action @ Action { handler: SIG_DFL, .. }) = exchange(signal, ptr::null()) {
        let words = [action.flags, action.restorer as u64, action.mask];
        for (saved, word) in REPLACED[signal as usize].iter().zip(words) {
            saved.store(word, Relaxed);
        }
        replace(signal, action, Action::hidden());
    }
}

pub(super) fn is_ignored(signal: c_int) -> bool {
    exchange(signal, ptr::null()).is_ok_and(|action| action.handler == libc::SIG_IGN)
}

fn release(signal: c_int) {
    if let Ok(action) = exchange(signal, ptr::null())
        && let Some(default) = replaced_by(action.handler, signal)
    {
        replace(signal, action, default);
    }
}

/// Turns libc's record of the hidden handler into that of the default action.
pub(super) fn hide(signal: c_int, action: &mut libc::sigaction) {
    if let Some(default) = replaced_by(action.sa_sigaction, signal) {
        (action.sa_sigaction, action.sa_flags) = (SIG_DFL, default.flags as c_int);
        // SAFETY: a set starts with the kernel's word, and a null restorer is `None`.
        unsafe {
            (&raw mut action.sa_mask).cast::<u64>().write(default.mask);
            (&raw mut action.sa_restorer).cast::<usize>().write(default.restorer);
        }
    }
}

/// The handler as the program must see it.
pub(super) fn visible_handler(handler: sighandler_t) -> sighandler_t {
    if handler == Action::hidden().handler { SIG_DFL } else { handler }
}
