//! What the process's threads are waiting for in the kernel, as `/proc` shows it.

use std::collections::{BTreeSet, HashSet};
use std::os::fd::RawFd;

use rustix::fs::OFlags;
use shunt_sys::file;

use super::census::members_of;
use crate::socket::{FileId, Socket};

/// No call can name more descriptors (`fs.nr_open`).
const MOST_DESCRIPTORS: usize = 1 << 20;
const POLL_ENTRY_LEN: usize = size_of::<libc::pollfd>();

/// What threads were waiting to read at one time.
#[derive(Debug, Default)]
pub struct Sightings {
    /// The descriptors in calls of `poll` and `select`.
    polled: HashSet<RawFd>,
    /// Those in blocked receives.
    read: HashSet<RawFd>,
    /// The epoll sets in calls of `epoll_wait`, and those that were made without libc.
    sets: BTreeSet<RawFd>,
    /// The kernel's members of those sets.
    members: HashSet<FileId>,
}

impl Sightings {
    pub(super) fn take(mut unseen_sets: BTreeSet<RawFd>) -> Self {
        let mut sightings = Self::of_threads();
        sightings.sets.append(&mut unseen_sets);
        sightings.members = sightings.sets.iter().copied().flat_map(members_of).collect();
        sightings
    }

    /// Whether some thread was waiting in the kernel for `socket`.
    pub(crate) fn show_waiter_for(&self, socket: &Socket) -> bool {
        let is_stalled = socket.waiters.audit.is_stalled((&*socket.counters).into());
        let is_named = |fd| self.polled.contains(fd) || is_stalled && self.read.contains(fd);
        let mut sets = socket.subscribers.sets().flat_map(|set| set.descriptors());
        self.members.contains(&socket.descriptors.file())
            || socket.descriptors.numbers().iter().any(is_named)
            || sets.any(|fd| self.sets.contains(&fd))
    }

    fn of_threads() -> Self {
        let mut sightings = Self::default();
        for thread in file::list("/proc/self/task").unwrap_or_default() {
            let call = file::read_text(format!("/proc/self/task/{thread}/syscall"));
            call.ok().and_then(|call| sightings.note_call(&call));
        }
        sightings
    }

    /// `call` is a system call's number in decimal, and then its arguments in hexadecimal.
    fn note_call(&mut self, call: &str) -> Option<()> {
        let mut fields = call.split(' ');
        let number: libc::c_long = fields.next()?.parse().ok()?;
        let mut argument = || usize::from_str_radix(fields.next()?.strip_prefix("0x")?, 16).ok();
        let (first, second) = (argument()?, argument()?);
        match number {
            libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => _ = self.sets.insert(first as RawFd),
            libc::SYS_read
            | libc::SYS_readv
            | libc::SYS_recvfrom
            | libc::SYS_recvmsg
            | libc::SYS_recvmmsg => _ = self.read.insert(first as RawFd),
            libc::SYS_ppoll => self.note_poll(first, second as u32)?,
            libc::SYS_pselect6 => self.note_select(first as u32, second)?,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => _ = self.sets.insert(first as RawFd),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => self.note_poll(first, second as u32)?,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => self.note_select(first as u32, second)?,
            _ => {}
        }
        Some(())
    }

    fn note_poll(&mut self, entries: usize, count: u32) -> Option<()> {
        let entries =
            read_memory(entries, (count as usize).min(MOST_DESCRIPTORS) * POLL_ENTRY_LEN)?;
        for &[a, b, c, d, low, high, ..] in entries.as_chunks::<POLL_ENTRY_LEN>().0 {
            if i16::from_ne_bytes([low, high]) & (libc::POLLIN | libc::POLLRDNORM) != 0 {
                self.polled.insert(RawFd::from_ne_bytes([a, b, c, d]));
            }
        }
        Some(())
    }

    fn note_select(&mut self, count: u32, readers: usize) -> Option<()> {
        let count = (count as usize).min(MOST_DESCRIPTORS);
        let bits = read_memory(readers, count.div_ceil(8))?;
        let is_set = |fd: &usize| bits[fd / 8] & 1 << (fd % 8) != 0;
        self.polled.extend((0..count).filter(is_set).map(|fd| fd as RawFd));
        Some(())
    }
}

/// Reads another thread's arguments, which it may free at any time.
fn read_memory(address: usize, len: usize) -> Option<Vec<u8>> {
    let memory = file::open("/proc/thread-self/mem", OFlags::empty()).ok()?;
    let mut bytes = vec![0; len];
    (rustix::io::pread(&memory, &mut bytes[..], address as u64) == Ok(len)).then_some(bytes)
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::fd::AsRawFd;
    use std::time::Duration;

    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn a_thread_in_poll_shows_only_what_it_waits_to_read() {
        let [read, other] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let mut entries = [PollFd::new(&other, PollFlags::PRI), PollFd::new(&read, PollFlags::IN)];

        let seen = std::thread::scope(|scope| {
            scope.spawn(|| poll(&mut entries, None));
            let mut looks = (0..5000).map(|_| {
                std::thread::sleep(Duration::from_millis(1));
                Sightings::of_threads().polled
            });
            let seen = looks.find(|polled| polled.contains(&read.as_raw_fd()));
            other.send_to(b"", read.local_addr().unwrap()).unwrap();
            seen
        });

        assert!(!seen.unwrap().contains(&other.as_raw_fd()));
    }
}
