//! Finding the epoll sets that were made without libc, and their members.
//!
//! Most processes have none, which a short look at their untracked descriptors shows. Where there is
//! one, a single reading of its members answers for every socket that had asked by then.

use std::collections::{BTreeSet, HashSet};
use std::os::fd::RawFd;

use rustix::fs::{OFlags, fcntl_getfl, readlinkat_raw};
use shunt_sys::{Clock, Lock, file, hidden, raw};

use super::Sightings;
use crate::socket::FileId;

/// One step of the search passes this many numbers at most, and asks the kernel about fewer.
const STEP_NUMBERS: usize = 4096;
const STEP_PROBES: usize = 256;
/// The kernel gives out the lowest free number, so this many closed ones in a row end the search.
const CLOSED_RUN: u32 = 64;
/// Readings of `/proc` take at most this fraction of the time.
const REST_FACTOR: u64 = 50;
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

/// What the process knows of the waits that it makes without libc.
#[derive(Default)]
pub struct Census(Lock<Findings>);

#[derive(Default)]
pub(crate) struct Findings {
    search: Search,
    members: HashSet<FileId>,
    read_at: u64,
    next_reading: u64,
    /// A thread has been caught waiting for an adopted socket.
    had_unseen_waiter: bool,
    next_sighting: u64,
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

impl Census {
    /// Answers `question`, given which descriptors Shunt tracks, all below `tracked_end`. It may read
    /// `/proc` for some time, so the caller holds no lock.
    pub fn answer(
        &self,
        question: Question,
        is_tracked: impl Fn(RawFd) -> bool,
        tracked_end: RawFd,
    ) -> Membership {
        let mut search = self.0.lock().search.clone();
        search.step(is_tracked, tracked_end);
        let (sets, now) = (search.sets.clone(), Clock::exact());
        let mut found = self.0.lock();
        found.search = search;
        if question.is_unused && (found.had_unseen_waiter || !sets.is_empty()) {
            return Membership::TooEarly;
        } else if sets.is_empty() {
            return Membership::None;
        } else if found.read_at < question.since {
            if now < found.next_reading {
                return Membership::UnknownUntil(found.next_reading);
            }
            drop(found);
            let members = sets.into_iter().flat_map(members_of).collect();
            found = self.0.lock();
            (found.members, found.read_at, found.next_reading) = (members, now, rest_after(now));
        }
        if found.members.contains(&question.file) { Membership::Member } else { Membership::None }
    }

    /// Whether enough time has passed since the last [`sight_waiters`](Self::sight_waiters).
    pub fn may_sight_waiters(&self) -> bool {
        Clock::exact() >= self.0.lock().next_sighting
    }

    /// Looks at what each thread is waiting for. The caller holds no stack's lock.
    pub fn sight_waiters(&self) -> Sightings {
        let (started, unseen_sets) = (Clock::exact(), self.0.lock().search.sets.clone());
        let sightings = Sightings::take(unseen_sets);
        self.0.lock().next_sighting = rest_after(started);
        sightings
    }

    /// A thread was waiting in the kernel for an adopted socket, so none is adopted unused again.
    pub fn note_unseen_waiter(&self) {
        self.0.lock().had_unseen_waiter = true;
    }

    /// The lock that a `fork` must hold.
    pub(crate) fn state(&self) -> &Lock<Findings> {
        &self.0
    }
}

/// When the next reading of `/proc` may begin, after one that began at `started`.
fn rest_after(started: u64) -> u64 {
    started + REST_FACTOR * (Clock::exact() - started)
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
