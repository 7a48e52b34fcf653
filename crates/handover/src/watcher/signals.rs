//! Signal dispositions, set without libc.

use shunt_sys::{Result, raw, signal};

const LAST_SIGNAL: i32 = 64;
/// Signals that a terminal or a service manager sends to a whole process group. The watcher must
/// outlive them.
const SURVIVED: [i32; 5] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGPIPE];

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
    signal::try_set_mask(0).map(drop)
}
