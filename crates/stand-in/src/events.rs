//! Event descriptors: a completion channel, or a context's asynchronous events.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use shunt_sys::{HiddenFd, Result, Transient};
use zerocopy::IntoBytes;

/// The writing end of a pipe. Each event starts with the library's handle for the object concerned.
pub(crate) struct EventPipe {
    pub(crate) inode: u64,
    writer: HiddenFd,
    /// How many 64-bit words an event has.
    words: usize,
    posted: BTreeMap<u64, u32>,
}

impl EventPipe {
    pub(crate) fn new(writer: HiddenFd, words: usize) -> Result<Self> {
        rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        let inode = rustix::fs::fstat(&writer)?.st_ino;
        Ok(Self { inode, writer, words, posted: BTreeMap::new() })
    }

    pub(crate) fn post(&mut self, subject: u64, kind: u32) {
        if rustix::io::write(&self.writer, [subject, kind.into()][..self.words].as_bytes()).is_ok()
        {
            *self.posted.entry(subject).or_default() += 1;
        }
    }

    /// Removes the subject's unread events, and says how many the program has read.
    /// libibverbs waits for that many acknowledgements before it destroys the object.
    pub(crate) fn retract(&mut self, subject: u64) -> u32 {
        let Some(mut read) = self.posted.remove(&subject) else { return 0 };
        let path = format!("/proc/thread-self/fd/{}", self.writer.as_raw_fd());
        let reader = rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK, Mode::empty());
        let Ok(reader) = reader.map(Transient::from) else { return read };
        let mut unread = vec![0_u64; 1 << 14];
        let len = rustix::io::read(&reader, unread.as_mut_bytes()).unwrap_or(0);
        unread.truncate(len / 8);
        for event in unread.chunks(self.words) {
            if event[0] == subject {
                read = read.saturating_sub(1);
            } else {
                let _ = rustix::io::write(&self.writer, event.as_bytes());
            }
        }
        read
    }

    /// Whether the program still holds the other end.
    pub(crate) fn is_open(&self) -> bool {
        let mut fds = [PollFd::new(&self.writer, PollFlags::empty())];
        poll(&mut fds, Some(&Timespec::default())) == Ok(0)
    }
}
