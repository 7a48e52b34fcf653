//! Which number a hidden descriptor gets.
//!
//! The best numbers lie above the soft `RLIMIT_NOFILE`, where the program can never get one, and
//! above `FD_SETSIZE`, so that they take none that `select` could use if the limit is raised. They
//! are otherwise kept low, because the kernel's table grows to hold the highest and each `fork` copies it.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Transient;
use crate::{Errno, Result, helper};

const FIRST_AFTER_STDIO: RawFd = 3;
const SELECT_LIMIT: RawFd = libc::FD_SETSIZE as RawFd;
/// The end of the smallest table that reaches beyond `select`'s numbers.
const CEILING: RawFd = 2 * SELECT_LIMIT;
/// Enough numbers for most processes.
const ROOM: RawFd = 64;
/// Above a higher soft limit, the table would take megabytes and add milliseconds to a `fork`.
const HIGHEST_LIMIT_TO_EXCEED: RawFd = 1 << 16;

unsafe extern "C" {
    /// glibc keeps this true until the process starts a second thread.
    safe static __libc_single_threaded: AtomicBool;
}

/// The process's `RLIMIT_NOFILE`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    soft: RawFd,
    hard: RawFd,
}

impl Limits {
    pub(super) fn current() -> Self {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let number = |limit: Option<u64>| limit.and_then(|it| it.try_into().ok());
        Self {
            soft: number(current).unwrap_or(RawFd::MAX),
            hard: number(maximum).unwrap_or(RawFd::MAX),
        }
    }

    fn has_room_above(self) -> bool {
        self.soft < self.hard && self.soft <= HIGHEST_LIMIT_TO_EXCEED
    }

    /// How much the number `fd` is in the program's way. Less is better.
    fn harm(self, fd: RawFd) -> u8 {
        if fd >= self.soft { 0 } else { 1 + u8::from(fd < SELECT_LIMIT) }
    }

    /// A copy of `fd` at the best number that is free.
    pub(super) fn place(self, fd: BorrowedFd<'_>) -> Result<Transient> {
        self.place_above(fd).or_else(|_| self.place_below(fd, CEILING))
    }

    /// As [`place`](Self::place), and closes `fd`, whose number the program may be about to need.
    pub(super) fn move_away(self, fd: Transient) -> Result<Transient> {
        if !self.has_room_above() || __libc_single_threaded.load(Relaxed) {
            return self.place(fd.as_fd());
        }
        // Going above the limit takes a helper process, which is slow to start. So a first move
        // frees the low number.
        let Ok(below) = self.place_below(fd.as_fd(), CEILING) else {
            return self.place_above(fd.as_fd());
        };
        drop(fd);
        Ok(self.place_above(below.as_fd()).unwrap_or(below))
    }

    /// A copy of `fd`, if a number that does less harm than its own is free.
    pub(super) fn improve(self, fd: RawFd) -> Option<Transient> {
        let least_harm = if self.has_room_above() { 0 } else { self.harm(self.soft - 1) };
        if self.harm(fd) <= least_harm {
            return None;
        }
        let copy = self.place(crate::raw::program_fd(fd).as_fd()).ok();
        copy.filter(|copy| self.harm(copy.0) < self.harm(fd))
    }

    /// A copy of `fd` that the program can put in an `fd_set`.
    pub(super) fn place_for_select(self, fd: BorrowedFd<'_>) -> Result<Transient> {
        self.place_below(fd, SELECT_LIMIT)
    }

    /// Copies `fd` to a number near `ceiling`, reaching lower only when nothing above is free.
    fn place_below(self, fd: BorrowedFd<'_>, ceiling: RawFd) -> Result<Transient> {
        let top = self.soft.min(ceiling);
        let mut room = ROOM.min(top / 4).max(1);
        if top > SELECT_LIMIT {
            room = room.min(top - SELECT_LIMIT);
        }
        loop {
            let from = (top - room).max(FIRST_AFTER_STDIO);
            match duplicate(fd, from) {
                Err(Errno::MFILE) if from > FIRST_AFTER_STDIO => room *= 2,
                result => return result,
            }
        }
    }

    /// Copies `fd` to a number above the soft limit, which has to be raised for that one call.
    fn place_above(self, fd: BorrowedFd<'_>) -> Result<Transient> {
        if !self.has_room_above() {
            return Err(Errno::MFILE);
        }
        let lowest = self.soft.max(FIRST_AFTER_STDIO);
        let preferred = lowest.max(self.hard.min(CEILING) - ROOM);
        let copy = || {
            self.set_soft(self.hard)?;
            duplicate(fd, preferred).or_else(|_| duplicate(fd, lowest))
        };
        if __libc_single_threaded.load(Relaxed) {
            let copy = copy();
            let _ = self.set_soft(self.soft);
            return copy;
        }
        // Another thread would see the raised limit, or pass it on to a child. A helper has limits
        // of its own.
        // SAFETY: the work consists of system calls that are made without libc.
        unsafe { helper::run_sharing_descriptors(&copy) }?
    }

    fn set_soft(self, soft: RawFd) -> Result<()> {
        let limits = Rlimit { current: Some(soft as u64), maximum: Some(self.hard as u64) };
        setrlimit(Resource::Nofile, limits)
    }
}

fn duplicate(fd: BorrowedFd<'_>, from: RawFd) -> Result<Transient> {
    rustix::io::fcntl_dupfd_cloexec(fd, from).map(Transient::from)
}
