//! System calls that rustix lacks, made without libc.

use std::arch::asm;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use crate::{Errno, Result};

/// Results above this are negated error numbers.
const LAST_SUCCESS: usize = -4096_isize as usize;

/// Makes system call `number` with up to six arguments.
///
/// # Safety
/// The arguments meet that call's contract, and its effects break no Rust invariant.
#[inline]
pub unsafe fn syscall<const N: usize>(
    number: libc::c_long,
    arguments: [usize; N],
) -> Result<usize> {
    const { assert!(N <= 6) };
    let a: [usize; 6] = std::array::from_fn(|i| if i < N { arguments[i] } else { 0 });
    let result: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the kernel's calling convention; the caller answers for the call itself.
    unsafe {
        asm!("syscall", inlateout("rax") number as usize => result,
            in("rdi") a[0], in("rsi") a[1], in("rdx") a[2], in("r10") a[3], in("r8") a[4], in("r9") a[5],
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the kernel's calling convention; the caller answers for the call itself.
    unsafe {
        asm!("svc 0", in("x8") number, inlateout("x0") a[0] => result,
            in("x1") a[1], in("x2") a[2], in("x3") a[3], in("x4") a[4], in("x5") a[5], options(nostack));
    }
    if result > LAST_SUCCESS { Err(Errno::from_raw_os_error(-(result as i32))) } else { Ok(result) }
}

/// Closes a descriptor that no Rust value will close again.
///
/// # Safety
/// The caller owns `fd`, and nothing uses it afterwards.
pub unsafe fn close(fd: RawFd) -> Result<()> {
    // SAFETY: the caller owns the descriptor.
    unsafe { syscall(libc::SYS_close, [fd as usize]) }.map(drop)
}

/// Names one of the program's descriptors for a system call.
///
/// No Rust value owns such a descriptor, so the worst that a stale number can do is fail.
#[inline]
pub fn program_fd(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the number is not -1, and it is only ever passed to the kernel.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

/// The `ioctl` that says whether urgent data is next.
pub const SIOCATMARK: libc::c_ulong = 0x8905;

/// Runs an `ioctl` whose result is one integer, such as `FIONREAD` or `SIOCOUTQ`.
pub fn ioctl_int(fd: BorrowedFd<'_>, request: libc::c_ulong) -> Result<i32> {
    // Room to spare, so that a request with a larger result cannot overrun the stack.
    let mut result = [0_i32; 64];
    let arguments = [fd.as_raw_fd() as usize, request as usize, result.as_mut_ptr() as usize];
    // SAFETY: the kernel writes within `result`.
    unsafe { syscall(libc::SYS_ioctl, arguments) }.map(|_| result[0])
}
