//! Writing to descriptor 2 only while it is the program's standard error.
//!
//! A program that closes it may get the number back for a data file. Shunt keeps no copy of the
//! original, which would hold a pipe open, but remembers which file it was.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{AtFlags, FileType, OFlags, StatxFlags};
use shunt_sockets::poll_now;
use shunt_sys::Transient;

const NONE: u64 = 0;

pub(super) struct StandardError {
    /// The [`identity`] of the file that the program started with, which it may put back.
    original: AtomicU64,
    /// That of the file to which it has last redirected its messages.
    redirected: AtomicU64,
}

impl StandardError {
    pub(super) const fn new() -> Self {
        Self { original: AtomicU64::new(NONE), redirected: AtomicU64::new(NONE) }
    }

    /// Notes what is on descriptor 2 as the program starts.
    pub(super) fn start(&self) {
        self.original.store(identity(descriptor()).unwrap_or(NONE), Relaxed);
    }

    /// Takes whatever is on descriptor 2 now as standard error too.
    pub(super) fn accept(&self) {
        self.redirected.store(identity(descriptor()).unwrap_or(NONE), Relaxed);
    }

    /// As [`accept`](Self::accept), if it is a terminal or a file that is open only for appending,
    /// which is how a daemon opens its log. Anything else may hold the program's data.
    pub(super) fn accept_if_log(&self) {
        let fd = descriptor();
        let is_file = rustix::fs::fstat(fd)
            .is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::RegularFile);
        let only_appends = rustix::fs::fcntl_getfl(fd)
            .is_ok_and(|flags| flags.contains(OFlags::WRONLY | OFlags::APPEND));
        if is_file && only_appends || is_terminal(fd) {
            self.accept();
        }
    }

    /// Writes `line`, or drops it if descriptor 2 is now some other file.
    pub(super) fn write(&self, line: &[u8]) {
        let accepted = [&self.original, &self.redirected].map(|it| it.load(Relaxed));
        let is_accepted = |fd| identity(fd).is_some_and(|it| accepted.contains(&it));
        // Closing a copy of some other file would release the program's locks on it.
        if !is_accepted(descriptor()) {
            return;
        }
        // Another thread can replace descriptor 2 between the check and the write, but not a copy.
        let copy = Transient::duplicate(descriptor());
        let fd = copy.as_ref().map_or(descriptor(), AsFd::as_fd);
        if is_accepted(fd) && !is_broken(fd) {
            let _ = super::write_within_limit(fd, line);
        }
    }
}

fn descriptor() -> BorrowedFd<'static> {
    rustix::stdio::stderr()
}

fn is_terminal(fd: BorrowedFd<'_>) -> bool {
    let mut modes = std::mem::MaybeUninit::<libc::termios>::uninit();
    let arguments = [fd.as_raw_fd() as usize, libc::TCGETS as usize, modes.as_mut_ptr() as usize];
    // SAFETY: the kernel's `termios` is no larger than libc's.
    unsafe { shunt_sys::raw::syscall(libc::SYS_ioctl, arguments) }.is_ok()
}

/// Whether it is a pipe or a socket whose reader has gone. A write would raise `SIGPIPE`.
fn is_broken(fd: BorrowedFd<'_>) -> bool {
    let mut entry = [libc::pollfd { fd: fd.as_raw_fd(), events: 0, revents: 0 }];
    poll_now(&mut entry).is_ok_and(|ready| ready != 0)
}

/// A number that tells files apart. The time of birth covers an inode that has been used again.
fn identity(fd: BorrowedFd<'_>) -> Option<u64> {
    let status = rustix::fs::fstat(fd).ok()?;
    let birth = rustix::fs::statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::BTIME)
        .map(|extended| (extended.stx_btime.tv_sec, extended.stx_btime.tv_nsec));
    let mut hasher = DefaultHasher::new();
    (status.st_dev, status.st_ino, birth.ok()).hash(&mut hasher);
    Some(hasher.finish()).filter(|&identity| identity != NONE)
}
