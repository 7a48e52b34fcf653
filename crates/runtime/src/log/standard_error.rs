//! Writing to descriptor 2 only while it is the program's standard error.
//!
//! A program that closes it may get the number back for a data file. Shunt keeps no copy of the
//! original, which would hold a pipe open, but remembers which file it was.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::IsTerminal;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{AtFlags, FileType, OFlags, StatxFlags, fcntl_getfl, fstat};
use shunt_sockets::kernel_events;
use shunt_sys::{Transient, keeping_errno};

const NONE: u64 = 0;
const STDERR: BorrowedFd<'_> = rustix::stdio::stderr();

/// The [`identity`] of the file that the program started with, which it may put back.
static ORIGINAL: AtomicU64 = AtomicU64::new(NONE);
/// That of the file to which it has last redirected its messages.
static REDIRECTED: AtomicU64 = AtomicU64::new(NONE);

/// Notes what is on descriptor 2 as the program starts.
pub(super) fn start() {
    ORIGINAL.store(identity(STDERR).unwrap_or(NONE), Relaxed);
}

/// The program has given its `stderr` stream another file with `freopen`.
pub fn reopened() {
    REDIRECTED.store(identity(STDERR).unwrap_or(NONE), Relaxed);
}

/// The program has put another file on descriptor 2 with `dup2`. That counts only for a terminal or
/// a file that is open just for appending, as a daemon's log is. Any other may hold its data.
pub fn replaced() {
    let is_file = fstat(STDERR).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file());
    let appends = fcntl_getfl(STDERR).is_ok_and(|it| it.contains(OFlags::WRONLY | OFlags::APPEND));
    if is_file && appends || keeping_errno(|| STDERR.is_terminal()) {
        reopened();
    }
}

/// Writes `line`, or drops it if descriptor 2 is now some other file.
pub(super) fn write(line: &[u8]) {
    let accepted = [&ORIGINAL, &REDIRECTED].map(|it| it.load(Relaxed));
    let is_accepted = |fd| identity(fd).is_some_and(|it| accepted.contains(&it));
    // Closing a copy of some other file would release the program's locks on it.
    if !is_accepted(STDERR) {
        return;
    }
    // Another thread can replace descriptor 2 between the check and the write, but not a copy.
    let copy = Transient::duplicate(STDERR);
    let fd = copy.as_ref().map_or(STDERR, AsFd::as_fd);
    if is_accepted(fd) && !is_broken(fd) {
        let _ = super::write_within_limit(fd, line);
    }
}

/// Whether it is a pipe or a socket whose reader has gone. A write would raise `SIGPIPE`.
fn is_broken(fd: BorrowedFd<'_>) -> bool {
    kernel_events(fd, 0) != 0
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
