//! The descriptors that name a socket.
//!
//! The program may close one without libc, and the number may then name another file. So it is
//! checked when libc gives it out again, before each adoption and hand-back, and at each audit.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use shunt_sys::HiddenFd;
use shunt_sys::raw::{ProgramFd, program_fd};
use smallvec::SmallVec;

/// What tells one socket from every other open file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FileId {
    pub(crate) device: u64,
    pub(crate) inode: u64,
}

impl FileId {
    /// That of the file behind `fd`, or zeros if it is closed.
    pub(crate) fn of(fd: RawFd) -> Self {
        let status = rustix::fs::fstat(program_fd(fd));
        status.map(|it| Self { device: it.st_dev, inode: it.st_ino }).unwrap_or_default()
    }
}

pub(crate) struct Descriptors {
    numbers: SmallVec<[RawFd; 2]>,
    /// The first of those, or a number that is never open.
    first: ProgramFd,
    /// The file that each descriptor must still name.
    file: FileId,
    /// Calls blocked on the socket, which keep it open after its last descriptor closes.
    pins: u32,
    /// Shunt's own descriptor, for a socket that outlives the program's last.
    spare: Option<HiddenFd>,
    /// A descriptor was closed without libc, and the rest of that `close` has yet to be done.
    pub(crate) has_unseen_close: bool,
}

impl Descriptors {
    pub(super) fn new(fd: RawFd) -> Self {
        let (numbers, first, file) = ([fd].into_iter().collect(), program_fd(fd), FileId::of(fd));
        Self { numbers, first, file, pins: 0, spare: None, has_unseen_close: false }
    }

    /// A descriptor for the kernel's socket.
    #[inline]
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        match &self.spare {
            Some(spare) if self.numbers.is_empty() => spare.as_fd(),
            _ => self.first.as_fd(),
        }
    }

    pub(crate) fn numbers(&self) -> &[RawFd] {
        &self.numbers
    }

    pub(crate) fn file(&self) -> FileId {
        self.file
    }

    pub(crate) fn add(&mut self, fd: RawFd) {
        self.numbers.push(fd);
        self.first = program_fd(self.numbers[0]);
    }

    pub(crate) fn remove(&mut self, fd: RawFd) {
        self.numbers.retain(|other| *other != fd);
        self.first = program_fd(self.numbers.first().map_or(-1, AsRawFd::as_raw_fd));
    }

    /// Those that the program has closed without libc.
    pub(crate) fn stale(&self) -> SmallVec<[RawFd; 2]> {
        self.numbers.iter().copied().filter(|&fd| FileId::of(fd) != self.file).collect()
    }

    #[inline]
    pub(crate) fn pin(&mut self) {
        self.pins += 1;
    }

    #[inline]
    pub(crate) fn unpin(&mut self) {
        self.pins -= 1;
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.pins != 0
    }

    /// Whether neither a descriptor nor a call keeps the socket open.
    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.pins == 0 && self.numbers.is_empty()
    }

    /// Keeps the socket open past its last descriptor. Returns false if descriptors have run out.
    pub(crate) fn keep_open(&mut self) -> bool {
        self.spare = self.spare.take().or_else(|| HiddenFd::duplicate(self.fd()).ok());
        self.spare.is_some()
    }

    pub(crate) fn set_spare(&mut self, spare: Option<HiddenFd>) {
        self.spare = spare;
    }

    /// Whether Shunt can still reach the kernel's socket.
    pub(crate) fn is_reachable(&self) -> bool {
        !self.numbers.is_empty() || self.spare.is_some()
    }

    /// The blocked calls and the spare descriptor are the parent's.
    pub(super) fn reset_after_fork(&mut self) {
        std::mem::forget(self.spare.take());
        self.pins = 0;
    }
}
