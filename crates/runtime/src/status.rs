//! What `/proc` says of a process.

use std::fmt::Display;
use std::os::fd::{AsFd, RawFd};

use rustix::fs::OFlags;
use shunt_sys::{Errno, Result, Transient, file};

/// Fields are numbered as in proc_pid_stat(5).
const STATE: usize = 3;
const FLAGS: usize = 9;
const THREADS: usize = 20;
const START_TIME: usize = 22;
const MAPPED_BYTES: usize = 23;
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
        let mut line = [0; 512];
        let len = rustix::io::pread(file, &mut line, 0)?;
        Self::parse(&String::from_utf8_lossy(&line[..len])).ok_or(Errno::INVAL)
    }

    fn parse(line: &str) -> Option<Self> {
        // The name before these fields may hold anything, brackets included.
        let fields = line.rsplit_once(") ")?.1;
        let field = |index: usize| fields.split(' ').nth(index - STATE);
        let number = |index| field(index)?.parse::<u64>().ok();
        Some(Self {
            main_thread_ended: field(STATE)? == "Z",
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
        let line = "7 (a) R 1 (b) Z 1 7 7 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 3 0 5512 1 2";
        let status = Status::parse(line).unwrap();
        assert_eq!((status.main_thread_ended, status.threads), (true, 3));
        assert_eq!((status.in_kernel, status.started, status.mapped_bytes), (false, 5512, 1));
        assert_eq!(Status::parse("7 (cut short) S 1"), None);
    }
}
