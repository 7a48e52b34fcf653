//! System calls that rustix lacks, made without libc.

use std::arch::asm;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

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

/// The number of a descriptor that no Rust value owns, such as one of the program's.
///
/// It promises nothing about what the number refers to: the program may close or reuse it at any
/// time. It lends a [`BorrowedFd`] only for as long as it is itself borrowed, for a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProgramFd(RawFd);

/// Names one of the program's descriptors. A negative number gives `EBADF` in every call.
#[inline]
pub fn program_fd(fd: RawFd) -> ProgramFd {
    ProgramFd(if fd < 0 { RawFd::MAX } else { fd })
}

impl AsFd for ProgramFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is not -1, and it is only ever passed to the kernel, which checks it.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

impl AsRawFd for ProgramFd {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

/// The `fcntl` command that sets a file's [`io_signal`].
pub const F_SETSIG: i32 = 10;
/// The one that reads it.
pub const F_GETSIG: i32 = 11;

/// The signal that a file would send under `O_ASYNC`. A new file has 0, which means `SIGIO`.
pub fn io_signal(fd: impl AsFd) -> Result<i32> {
    // SAFETY: it takes no pointer.
    unsafe { syscall(libc::SYS_fcntl, [fd.as_fd().as_raw_fd() as usize, F_GETSIG as usize]) }
        .map(|it| it as i32)
}

/// Sets the [`io_signal`], for every process that has the file.
pub fn set_io_signal(fd: impl AsFd, signal: i32) -> Result<()> {
    let arguments = [fd.as_fd().as_raw_fd() as usize, F_SETSIG as usize, signal as usize];
    // SAFETY: it takes no pointer.
    unsafe { syscall(libc::SYS_fcntl, arguments) }.map(drop)
}

/// The `ioctl` that says whether urgent data is next.
pub const SIOCATMARK: libc::c_ulong = 0x8905;

/// The socket `ioctl`s that change nothing and write one integer.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub enum Query {
    /// `SIOCINQ`: bytes that are received and not yet read.
    Unread = libc::FIONREAD,
    /// `SIOCOUTQ`: bytes in the send queue, sent or not.
    SendQueue = libc::TIOCOUTQ,
    /// `SIOCOUTQNSD`: bytes in the send queue that are not yet sent.
    Unsent = libc::SIOCOUTQNSD,
    /// `SIOCATMARK`: 1 if urgent data is next.
    AtMark = SIOCATMARK,
}

/// Asks a socket for one integer.
pub fn ioctl_int(fd: impl AsFd, query: Query) -> Result<i32> {
    let mut result = 0_i32;
    let arguments = [fd.as_fd().as_raw_fd() as usize, query as usize, &raw mut result as usize];
    // SAFETY: for each of these requests the kernel writes one integer.
    unsafe { syscall(libc::SYS_ioctl, arguments) }.map(|_| result)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn a_query_reads_one_integer_and_a_negative_number_is_no_descriptor() {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        sender.send(b"hello").unwrap();
        assert_eq!(ioctl_int(program_fd(receiver.as_raw_fd()), Query::Unread), Ok(5));
        assert_eq!(ioctl_int(program_fd(-1), Query::Unread), Err(Errno::BADF));
    }
}
