//! What `/proc` says of a process.

use std::fmt::Display;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, RawFd};

use rustix::fs::OFlags;
use shunt_sys::{Errno, Result, Transient, file};

/// Fields are numbered as in proc_pid_stat(5).
const STATE: usize = 3;
const FLAGS: usize = 9;
const THREADS: usize = 20;
const START_TIME: usize = 22;
const MAPPED_BYTES: usize = 23;
/// The process ID and the name in its brackets are never longer. A kernel thread's name has 63 bytes.
const LONGEST_START: usize = 80;
const PF_KTHREAD: u64 = 0x0020_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    pub(crate) main_thread_ended: bool,
    pub(crate) threads: u64,
    /// It is one of the kernel's own threads.
    pub(crate) in_kernel: bool,
    /// In clock ticks since boot.
    pub(crate) started: u64,
    pub(crate) mapped_bytes: u64,
}

/// Opens the `stat` file of `process`, which is a process ID or `self`.
pub(crate) fn open(process: impl Display) -> Result<Transient> {
    file::open(format!("/proc/{process}/stat"), OFlags::empty())
}

/// How many threads this process has.
pub(crate) fn thread_count() -> Option<u64> {
    Status::of("self").ok().map(|status| status.threads)
}

/// The descriptors that this process has open.
pub(crate) fn open_descriptors() -> impl Iterator<Item = RawFd> {
    file::list("/proc/self/fd").into_iter().flatten().flat_map(|name| name.parse())
}

impl Status {
    pub(crate) fn of(process: impl Display) -> Result<Self> {
        Self::read(open(process)?)
    }

    /// Reads an open file afresh.
    pub(crate) fn read(file: impl AsFd) -> Result<Self> {
        let mut room = [MaybeUninit::uninit(); 512];
        let (line, _) = rustix::io::pread(file, &mut room, 0)?;
        Self::parse(line).ok_or(Errno::INVAL)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        // The name before these fields may hold anything, brackets included.
        let name_end = line.iter().take(LONGEST_START).rposition(|&byte| byte == b')')?;
        let mut rest = line.get(name_end + 2..)?.split(|&byte| byte == b' ');
        let fields: [_; MAPPED_BYTES + 1 - STATE] = std::array::from_fn(|_| rest.next());
        let field = |index: usize| fields[index - STATE];
        let number = |index| str::from_utf8(field(index)?).ok()?.parse::<u64>().ok();
        Some(Self {
            main_thread_ended: field(STATE)? == b"Z",
            threads: number(THREADS)?,
            in_kernel: number(FLAGS)? & PF_KTHREAD != 0,
            started: number(START_TIME)?,
            mapped_bytes: number(MAPPED_BYTES)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_looks_like_fields_is_passed_over() {
        let line = b"7 (a) R 1 (b) Z 1 7 7 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 3 0 5512 1 2";
        let status = Status::parse(line).unwrap();
        assert_eq!((status.main_thread_ended, status.threads), (true, 3));
        assert_eq!((status.in_kernel, status.started, status.mapped_bytes), (false, 5512, 1));
        assert_eq!(Status::parse(b"7 (cut short) S 1"), None);
    }
}
