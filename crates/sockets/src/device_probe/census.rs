//! Finding the epoll sets that were made without libc, and their members.
//!
//! Most processes have none, which a short look at their untracked descriptors shows. Where there is
//! one, a single reading of its members answers for every socket that had asked by then.

use std::collections::{BTreeSet, HashSet};
use std::os::fd::RawFd;

use rustix::fs::{OFlags, fcntl_getfl, readlinkat_raw};
use shunt_sys::{Clock, file, hidden, raw};

use crate::Host;
use crate::socket::FileId;

/// One step of the search passes this many numbers at most, and asks the kernel about fewer.
const STEP_NUMBERS: usize = 4096;
const STEP_PROBES: usize = 256;
/// The kernel gives out the lowest free number, so this many closed ones in a row end the search.
const CLOSED_RUN: u32 = 64;
/// Readings of `/proc` take at most this fraction of the time.
pub(super) const REST_FACTOR: u64 = 50;
/// Room for half a million members.
const LONGEST_FDINFO: usize = 64 << 20;

/// Asks whether a socket is in an unseen epoll set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Question {
    pub(crate) file: FileId,
    /// A reading from before this time is too old.
    pub(crate) since: u64,
    /// The socket has only just been named, so it could not have joined a set yet.
    pub(crate) is_unused: bool,
}

/// The answer to a [`Question`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    /// It is in none.
    None,
    /// It is in one.
    Member,
    /// This process waits without libc, so its use of the socket has to be seen first.
    TooEarly,
    /// The next reading is due at this time.
    UnknownUntil(u64),
}

#[derive(Default)]
pub(super) struct Census {
    search: Search,
    members: HashSet<FileId>,
    read_at: u64,
    next_reading: u64,
    /// A thread has been caught waiting for an adopted socket.
    pub(super) had_unseen_waiter: bool,
}

/// Goes round the descriptor table a step at a time.
#[derive(Clone, Default)]
struct Search {
    sets: BTreeSet<RawFd>,
    next: RawFd,
    closed_run: u32,
}

impl Search {
    fn step(&mut self, is_tracked: impl Fn(RawFd) -> bool, tracked_end: RawFd) {
        let mut probes = 0;
        for fd in (self.next..).take(STEP_NUMBERS) {
            self.next = fd + 1;
            self.sets.remove(&fd);
            if is_tracked(fd) || hidden::contains(fd) {
                continue;
            }
            let flags = fcntl_getfl(raw::program_fd(fd));
            if flags.is_ok_and(|flags| flags & OFlags::ACCMODE == OFlags::RDWR) && is_set(fd) {
                self.sets.insert(fd);
            }
            self.closed_run =
                if flags.is_ok() || fd < tracked_end { 0 } else { self.closed_run + 1 };
            if self.closed_run == CLOSED_RUN {
                self.sets.split_off(&fd);
                return (self.next, self.closed_run) = (0, 0);
            }
            probes += 1;
            if probes == STEP_PROBES {
                return;
            }
        }
    }
}

impl Host {
    /// Answers `question`, given which descriptors Shunt tracks, all below `tracked_end`. It may read
    /// `/proc` for some time, so the caller holds no lock.
    pub fn answer(
        &self,
        question: Question,
        is_tracked: impl Fn(RawFd) -> bool,
        tracked_end: RawFd,
    ) -> Membership {
        let mut search = self.state.lock().device_probe.census.search.clone();
        search.step(is_tracked, tracked_end);
        let sets = search.sets.clone();
        let now = Clock::exact();
        let mut state = self.state.lock();
        let census = &mut state.device_probe.census;
        census.search = search;
        if question.is_unused && (census.had_unseen_waiter || !sets.is_empty()) {
            return Membership::TooEarly;
        } else if sets.is_empty() {
            return Membership::None;
        } else if census.read_at < question.since {
            if now < census.next_reading {
                return Membership::UnknownUntil(census.next_reading);
            }
            drop(state);
            let members = sets.into_iter().flat_map(members_of).collect();
            let next_reading = now + REST_FACTOR * (Clock::exact() - now);
            state = self.state.lock();
            let census = &mut state.device_probe.census;
            (census.members, census.read_at, census.next_reading) = (members, now, next_reading);
        }
        let is_member = state.device_probe.census.members.contains(&question.file);
        if is_member { Membership::Member } else { Membership::None }
    }

    /// The unseen sets that have been found so far.
    pub(super) fn unseen_sets(&self) -> BTreeSet<RawFd> {
        self.state.lock().device_probe.census.search.sets.clone()
    }
}

fn is_set(fd: RawFd) -> bool {
    let mut target = [0; 32];
    let len =
        readlinkat_raw(rustix::fs::CWD, format!("/proc/thread-self/fd/{fd}"), &mut target[..]);
    len.is_ok_and(|len| &target[..len] == b"anon_inode:[eventpoll]")
}

/// The files in the epoll set `fd`; none, if it is another kind of file.
pub(super) fn members_of(fd: RawFd) -> Vec<FileId> {
    let text = file::read(format!("/proc/thread-self/fdinfo/{fd}"), LONGEST_FDINFO);
    String::from_utf8_lossy(&text.unwrap_or_default()).lines().filter_map(parse_member).collect()
}

/// A member's line ends with its inode, and its device as the kernel numbers it within itself.
fn parse_member(line: &str) -> Option<FileId> {
    const MINOR_BITS: u32 = 20;
    let (inode, device) = line.strip_prefix("tfd:")?.split_once(" ino:")?.1.split_once(" sdev:")?;
    let device = u32::from_str_radix(device.trim(), 16).ok()?;
    let device = rustix::fs::makedev(device >> MINOR_BITS, device & ((1 << MINOR_BITS) - 1));
    Some(FileId { device, inode: u64::from_str_radix(inode, 16).ok()? })
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::fd::AsRawFd;

    use rustix::event::epoll;

    use super::*;

    #[test]
    fn an_untracked_set_is_found_with_its_members() {
        let [seen, unseen] = [(); 2].map(|()| epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        epoll::add(&unseen, &socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN).unwrap();
        let mut search = Search::default();

        search.step(|fd| fd == seen.as_raw_fd(), seen.as_raw_fd() + 1);

        assert!(search.sets.contains(&unseen.as_raw_fd()));
        assert!(!search.sets.contains(&seen.as_raw_fd()));
        assert!(!search.sets.contains(&socket.as_raw_fd()));
        assert_eq!(members_of(unseen.as_raw_fd()), [FileId::of(socket.as_raw_fd())]);
    }
}
