//! The calling thread's signals. A mask is the kernel's: one word, with signal 1 in the lowest bit.

use crate::{Result, raw};

/// The mask that blocks every signal.
pub const ALL: u64 = u64::MAX;

/// The mask that holds only `signal`.
pub const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Sets the thread's mask, and returns the previous one.
pub fn set_mask(mask: u64) -> u64 {
    change_mask(libc::SIG_SETMASK, mask).unwrap_or(0)
}

/// As [`set_mask`], for a caller that must not go on if a seccomp filter refuses the call.
pub fn try_set_mask(mask: u64) -> Result<u64> {
    change_mask(libc::SIG_SETMASK, mask)
}

/// Adds `mask` to the thread's mask.
pub fn block(mask: u64) {
    let _ = change_mask(libc::SIG_BLOCK, mask);
}

/// Makes a signal pending for the thread again, with its record unchanged.
pub fn requeue(info: &libc::siginfo_t) {
    let ids = [rustix::process::getpid(), rustix::thread::gettid()];
    let [process, thread] = ids.map(|id| id.as_raw_nonzero().get() as usize);
    let arguments = [process, thread, info.si_signo as usize, std::ptr::from_ref(info) as usize];
    // SAFETY: the kernel only reads the record.
    let _ = unsafe { raw::syscall(libc::SYS_rt_tgsigqueueinfo, arguments) };
}

fn change_mask(how: i32, mask: u64) -> Result<u64> {
    let mut old = 0_u64;
    let arguments =
        [how as usize, &raw const mask as usize, &raw mut old as usize, size_of::<u64>()];
    // SAFETY: the kernel reads one mask and writes the other.
    unsafe { raw::syscall(libc::SYS_rt_sigprocmask, arguments) }.map(|_| old)
}
