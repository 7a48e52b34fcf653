//! Writing to descriptor 2 only while it is the program's standard error.
//!
//! A program that closes it may get the number back for a data file. Shunt keeps no copy of the
//! original, which would hold a pipe open, but remembers which file it was.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{AtFlags, FileType, OFlags, StatxFlags};
use shunt_sys::{HiddenFd, raw};

const NONE: u64 = 0;

pub(super) struct StandardError {
    /// The [`identity`] of the file that may be written to, or [`NONE`].
    accepted: AtomicU64,
}

impl StandardError {
    pub(super) const fn new() -> Self {
        Self { accepted: AtomicU64::new(NONE) }
    }

    /// Takes whatever is on descriptor 2 now as standard error.
    pub(super) fn accept(&self) {
        self.accepted.store(identity(descriptor()).unwrap_or(NONE), Relaxed);
    }

    /// As [`accept`](Self::accept), if it is a terminal or a file that is open only for appending,
    /// which is how a daemon opens its log. Anything else may hold the program's data.
    pub(super) fn accept_if_log(&self) {
        let fd = descriptor();
        let is_file = rustix::fs::fstat(fd)
            .is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::RegularFile);
        let only_appends = rustix::fs::fcntl_getfl(fd)
            .is_ok_and(|flags| flags.contains(OFlags::WRONLY | OFlags::APPEND));
        if is_file && only_appends || raw::ioctl_int(fd, libc::TCGETS).is_ok() {
            self.accept();
        }
    }

    /// Writes `line`, or drops it if descriptor 2 is now some other file.
    pub(super) fn write(&self, line: &[u8]) {
        let is_accepted = |fd| identity(fd).is_some_and(|it| it == self.accepted.load(Relaxed));
        // Closing a copy of some other file would release the program's locks on it.
        if !is_accepted(descriptor()) {
            return;
        }
        // Another thread can replace descriptor 2 between the check and the write, but not a copy.
        let copy = HiddenFd::duplicate(descriptor());
        let fd = copy.as_ref().map_or(descriptor(), AsFd::as_fd);
        if is_accepted(fd) {
            let _ = rustix::io::write(fd, line);
        }
    }
}

fn descriptor() -> BorrowedFd<'static> {
    raw::program_fd(libc::STDERR_FILENO)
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
