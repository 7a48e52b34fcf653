//! A socket that has come from another process, over `exec` or with `SCM_RIGHTS`.
//!
//! Its holders share no record, so it counts as inherited by every process until a search of `/proc`
//! finds that none holds it. No search shows a copy that is still on its way to a process. So each
//! receiver sets the socket's modification time, which Linux does not use, and the others notice.

use std::os::fd::BorrowedFd;

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, fstat, futimens};
use rustix::process::geteuid;

use super::Heirs;

/// Any process may hold the socket.
const ANY_PROCESS: u64 = 0;
/// The same, but this process's user made it. So init and other users' processes are taken not to hold
/// it, if their descriptors cannot be read.
pub(super) const ANY_OF_OWN_USER: u64 = 1;

/// The socket as it was when the latest receiver got it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    modified: (i64, u64),
    is_own_users: bool,
}

impl Arrival {
    /// Tells the socket's other holders that this process has it too.
    pub fn announce(fd: BorrowedFd<'_>) -> Option<Self> {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        futimens(fd, &Timestamps { last_access: now, last_modification: now }).ok()?;
        Self::latest(fd)
    }

    pub(crate) fn latest(fd: BorrowedFd<'_>) -> Option<Self> {
        let status = fstat(fd).ok()?;
        let is_own_users = status.st_uid == geteuid().as_raw();
        Some(Self { modified: (status.st_mtime, status.st_mtime_nsec), is_own_users })
    }

    /// The processes that may hold the socket.
    pub(crate) fn heirs(self) -> Heirs {
        let since = if self.is_own_users { ANY_OF_OWN_USER } else { ANY_PROCESS };
        Heirs { since, can_wait: false }
    }
}
