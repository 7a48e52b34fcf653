//! Finding out, from `/proc`, whether another process still holds a file that it inherited.
//!
//! Only a process that started after the file was shared can have inherited it, so only those are
//! searched. Whatever cannot be seen counts as held.

use std::collections::BTreeSet;
use std::os::fd::RawFd;

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities};
use rustix::time::ClockId;
use shunt_sockets::Identity;
use shunt_sys::{Errno, file, raw};

use crate::process::own_pid;
use crate::status::Status;

/// `USER_HZ` is 100 on both supported architectures.
const MICROS_PER_TICK: u64 = 10_000;
/// A holder may fork and end during a search, so it goes on until a listing has nobody new.
const MOST_LISTINGS: usize = 16;
const LONGEST_MOUNT_TABLE: usize = 16 << 20;
const KCMP_FILE: i32 = 0;
/// Reading the links of so many descriptors takes a few milliseconds.
const MOST_IN_QUICK_SEARCH: i64 = 1024;

/// How hard a search looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effort {
    /// A younger process with many descriptors is taken to hold everything.
    Quick,
    Thorough,
}

/// A file to look for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub(crate) identity: Identity,
    /// When it was shared.
    pub(crate) since: u64,
    /// Whether init, or another user's process, counts as a holder if its descriptors cannot be read.
    pub(crate) among_other_users: bool,
}

/// The time, in the clock ticks since boot by which `/proc` dates processes.
pub(crate) fn now() -> u64 {
    super::micros(ClockId::Boottime) / MICROS_PER_TICK
}

/// Keeps the `files` that no other process holds. The process `trusted` is not searched.
pub(crate) fn retain_unheld<T>(
    files: &mut Vec<T>,
    describe: impl Fn(&T) -> Wanted,
    trusted: i32,
    effort: Effort,
) {
    let own = own_pid();
    // The `/proc` of another PID namespace would show other processes under these numbers.
    let is_complete = rustix::fs::readlink("/proc/self", Vec::new())
        .is_ok_and(|name| name.to_bytes() == own.to_string().as_bytes());
    let is_complete = is_complete && shows_everyone();
    let mut searched = BTreeSet::from([own, trusted]);
    for _ in 0..MOST_LISTINGS {
        let (Ok(names), true) = (file::list("/proc"), is_complete) else { break };
        let before = searched.len();
        for pid in names.iter().filter_map(|name| name.parse().ok()) {
            if !files.is_empty() && searched.insert(pid) {
                search(pid, files, &describe, effort);
            }
        }
        if searched.len() == before {
            return;
        }
    }
    files.clear();
}

/// With `hidepid`, `/proc` omits a child that has changed user, except to one who may trace it.
fn shows_everyone() -> bool {
    let may_trace =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::SYS_PTRACE));
    may_trace
        || file::read("/proc/self/mounts", LONGEST_MOUNT_TABLE)
            .is_ok_and(|mounts| !hides_processes(&String::from_utf8_lossy(&mounts)))
}

/// Of several mounts on `/proc`, the last is the one in use.
fn hides_processes(mounts: &str) -> bool {
    let mut on_proc = mounts.lines().filter(|line| line.split(' ').nth(1) == Some("/proc"));
    on_proc.next_back().is_some_and(|line| line.contains("hidepid="))
}

fn search<T>(pid: i32, files: &mut Vec<T>, describe: impl Fn(&T) -> Wanted, effort: Effort) {
    let status = match Status::of(pid) {
        Ok(status) => status,
        Err(Errno::NOENT | Errno::SRCH) => return,
        Err(_) => return files.clear(),
    };
    let may_have_inherited = |file: &T| status.started >= describe(file).since;
    let is_zombie = status.main_thread_ended && status.threads == 1;
    if status.in_kernel || is_zombie || !files.iter().any(may_have_inherited) {
        return;
    }
    // Without its main thread, a process shows no descriptors.
    let is_unread =
        status.main_thread_ended || effort == Effort::Quick && has_many_descriptors(pid);
    let table = if is_unread { None } else { Table::of(pid) };
    let is_others =
        || rustix::fs::stat(format!("/proc/{pid}")).is_ok_and(|it| it.st_uid != geteuid().as_raw());
    let is_foreign = table.is_none() && !is_unread && (pid == 1 || is_others());
    files.retain(|file| {
        let Wanted { identity, among_other_users, .. } = describe(file);
        !may_have_inherited(file)
            || is_foreign && !among_other_users
            || table.as_ref().is_some_and(|table| !table.holds(identity))
    });
}

/// From Linux 6.2, the size of the folder is their count. Before that it is 0.
fn has_many_descriptors(pid: i32) -> bool {
    rustix::fs::stat(format!("/proc/{pid}/fd")).is_ok_and(|it| it.st_size > MOST_IN_QUICK_SEARCH)
}

/// One process's sockets and epoll sets.
struct Table {
    pid: i32,
    socket_inodes: BTreeSet<u64>,
    sets: BTreeSet<RawFd>,
}

impl Table {
    /// Reads it twice, since a descriptor that moves meanwhile can slip past one reading.
    fn of(pid: i32) -> Option<Self> {
        let mut table = Self { pid, socket_inodes: BTreeSet::new(), sets: BTreeSet::new() };
        match table.read().and_then(|()| table.read()) {
            Ok(()) | Err(Errno::NOENT | Errno::SRCH) => Some(table),
            Err(_) => None,
        }
    }

    fn read(&mut self) -> Result<(), Errno> {
        let directory = format!("/proc/{}/fd", self.pid);
        for fd in file::list(&directory)?.iter().filter_map(|name| name.parse::<RawFd>().ok()) {
            let target = match rustix::fs::readlink(format!("{directory}/{fd}"), Vec::new()) {
                Err(Errno::NOENT) => continue,
                target => target?,
            };
            let target = target.to_string_lossy();
            let inode = target.strip_prefix("socket:[").and_then(|rest| rest.strip_suffix(']'));
            self.socket_inodes.extend(inode.and_then(|inode| inode.parse::<u64>().ok()));
            if target == "anon_inode:[eventpoll]" {
                self.sets.insert(fd);
            }
        }
        Ok(())
    }

    fn holds(&self, file: Identity) -> bool {
        match file {
            Identity::Socket { inode } => self.socket_inodes.contains(&inode),
            Identity::Set { fd } => self.sets.iter().any(|&theirs| {
                let arguments = [own_pid(), self.pid, KCMP_FILE, fd, theirs].map(|it| it as usize);
                // SAFETY: it takes no pointer and changes nothing.
                !matches!(unsafe { raw::syscall(libc::SYS_kcmp, arguments) }, Ok(1..))
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::fd::{AsRawFd, OwnedFd};
    use std::process::{Command, Stdio};

    use rustix::event::epoll;

    use super::*;

    /// Whether a child holds `file`, as one shared at `since`, if its standard output is `given`.
    fn child_holds(file: Identity, since: u64, given: &OwnedFd) -> bool {
        let mut command = Command::new("cat");
        let mut child =
            command.stdin(Stdio::piped()).stdout(given.try_clone().unwrap()).spawn().unwrap();
        let mut files = vec![Wanted { identity: file, since, among_other_users: true }];
        search(child.id() as i32, &mut files, |&file| file, Effort::Quick);
        child.wait().unwrap();
        files.is_empty()
    }

    #[test]
    fn only_a_younger_process_with_that_very_socket_holds_it() {
        let [shared, other] =
            [(); 2].map(|()| OwnedFd::from(UdpSocket::bind("127.0.0.1:0").unwrap()));
        let file = Identity::Socket { inode: rustix::fs::fstat(&shared).unwrap().st_ino };
        assert!(child_holds(file, now(), &shared));
        assert!(!child_holds(file, now(), &other));
        assert!(!child_holds(file, u64::MAX, &shared));
    }

    #[test]
    fn the_topmost_mount_says_whether_processes_are_hidden() {
        let plain = "proc /proc proc rw,relatime 0 0\nproc /mnt proc rw,hidepid=invisible 0 0\n";
        let hiding = "proc /proc proc rw,relatime,hidepid=invisible 0 0\n";
        assert!(hides_processes(&[plain, hiding].concat()));
        assert!(!hides_processes(&[hiding, plain].concat()));
    }

    #[test]
    fn a_child_with_the_epoll_set_holds_it() {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let socket = OwnedFd::from(UdpSocket::bind("127.0.0.1:0").unwrap());
        let file = Identity::Set { fd: set.as_raw_fd() };
        assert!(child_holds(file, now(), &set));
        assert!(!child_holds(file, now(), &socket));
    }
}
