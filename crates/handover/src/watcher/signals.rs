//! Signal masks and dispositions, set without libc.

use shunt_sys::{Result, raw};

/// The mask that blocks every signal.
pub(super) const ALL: u64 = !0;
const LAST_SIGNAL: i32 = 64;
/// What a terminal or a service manager sends to a program and everything around it.
const SURVIVED: [i32; 5] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGPIPE];

/// Sets the calling thread's mask and returns the old one.
pub(super) fn set_mask(mask: u64) -> Result<u64> {
    let mut old = 0_u64;
    let arguments = [
        libc::SIG_SETMASK as usize,
        &raw const mask as usize,
        &raw mut old as usize,
        size_of::<u64>(),
    ];
    // SAFETY: the kernel reads one mask and writes the other.
    unsafe { raw::syscall(libc::SYS_rt_sigprocmask, arguments) }.map(|_| old)
}

/// Gives the process a watcher's dispositions, whatever it inherited, and unblocks everything.
pub(super) fn reset_dispositions() -> Result<()> {
    for signal in (1..=LAST_SIGNAL).filter(|&s| s != libc::SIGKILL && s != libc::SIGSTOP) {
        let handler = if SURVIVED.contains(&signal) { libc::SIG_IGN } else { libc::SIG_DFL };
        // The kernel's `struct sigaction`: handler, flags, restorer and mask.
        let action = [handler, 0, 0, 0];
        let arguments = [signal as usize, action.as_ptr() as usize, 0, size_of::<u64>()];
        // SAFETY: the kernel only reads the action, which names no function.
        unsafe { raw::syscall(libc::SYS_rt_sigaction, arguments) }?;
    }
    set_mask(0).map(drop)
}
