//! What the watcher process does.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::process::{self, Resource};
use shunt_sys::{Errno, Result, Transient, raw};

use super::channel::{self, Deadline, Header, Message};
use super::{CHANNEL_FD, PASSED_FD, signals};
use crate::kernel::{self, Repair};
use crate::record::Phase;
use crate::{Handover, Stream, Vault, resume};

/// Descriptors that the watcher keeps for its own use.
const RESERVED_FDS: u64 = 32;
/// How long a dying program may take to close its own anchors. One that execs never ends.
const EXIT_PATIENCE: Duration = Duration::from_millis(250);

/// The body of a process that [`Watcher::spawn`](crate::Watcher::spawn) started. It needs no
/// arguments, environment or Rust start-up code.
///
/// Returns the exit status: 0, or 1 if it could not start or had to reset a connection. Exit at
/// once: that is what closes the sockets, so that none lingers, as in the program's own death.
pub fn watch() -> i32 {
    let channel = raw::program_fd(CHANNEL_FD);
    let mut holdings = match Holdings::set_up(channel) {
        Ok(holdings) => holdings,
        Err(error) => {
            let _ = answer(channel, channel::UNABLE, error.raw_os_error() as u64);
            return 1;
        }
    };
    let limit = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    // A program that has died already is noticed below.
    let capacity = limit.saturating_sub(RESERVED_FDS).min(u32::MAX.into());
    let _ = answer(channel, channel::READY, u64::from(std::process::id()) << 32 | capacity);
    loop {
        match channel::receive(channel, Deadline::NEVER) {
            Ok(message) => holdings.handle(channel, message),
            Err(Errno::PIPE) => break,
            // The program lives, so its connections are not for taking.
            Err(_) => return 1,
        }
    }
    let resets = holdings.hand_back_all();
    if !holdings.remove_at_end.is_empty() {
        let _ = rustix::fs::unlink(&holdings.remove_at_end[..]);
    }
    std::mem::forget(holdings.sockets);
    i32::from(resets != 0)
}

fn answer(channel: BorrowedFd<'_>, kind: u64, value: u64) -> Result<()> {
    channel::send(channel, Header { kind, value }, &[], &[], Deadline::NEVER)
}

/// What the watcher holds for its program.
struct Holdings {
    /// Its pidfd.
    program: Option<Transient>,
    program_vault: Transient,
    /// For checked copies of the program's streams.
    own_vault: Vault,
    handover: Handover,
    /// Named only at the start, while the program still has the watcher's privileges.
    remove_at_end: Vec<u8>,
    anchors: BTreeMap<u64, Vec<Transient>>,
    /// By the offsets of their records.
    sockets: BTreeMap<u64, Transient>,
}

impl Holdings {
    fn set_up(channel: BorrowedFd<'_>) -> Result<Self> {
        signals::reset_dispositions()?;
        // SAFETY: the descriptor served only to start this process.
        let _ = unsafe { raw::close(PASSED_FD) };
        process::chdir(c"/")?;
        rustix::thread::set_name(c"shunt-watcher")?;
        let hello = channel::receive(channel, Deadline::NEVER)?;
        let mut fds = hello.fds.into_iter();
        let (channel::HELLO, Some(program_vault)) = (hello.header.kind, fds.next()) else {
            return Err(Errno::PROTO);
        };
        Ok(Self {
            program: fds.next(),
            program_vault,
            own_vault: Vault::new()?,
            handover: Handover::open()?,
            remove_at_end: hello.payload,
            anchors: BTreeMap::new(),
            sockets: BTreeMap::new(),
        })
    }

    fn handle(&mut self, channel: BorrowedFd<'_>, mut message: Message) {
        let Header { kind, value } = message.header;
        match kind {
            channel::ANCHORS if message.fds.is_empty() => drop(self.anchors.remove(&value)),
            channel::ANCHORS => drop(self.anchors.insert(value, message.fds)),
            channel::DISMISS => self.remove_at_end.clear(),
            channel::GUARD => self.sockets.extend(message.fds.pop().map(|fd| (value, fd))),
            channel::FETCH => {
                let fds: Vec<_> = self.sockets.get(&value).map(AsFd::as_fd).into_iter().collect();
                let header = Header { kind: channel::FETCHED, value };
                let _ = channel::send(channel, header, &[], &fds, Deadline::NEVER);
            }
            channel::RELEASE => {
                for &record in message.payload.as_chunks().0 {
                    self.sockets.remove(&u64::from_ne_bytes(record));
                }
                let _ = answer(channel, channel::RELEASED, value);
            }
            _ => {}
        }
    }

    /// Returns how many connections it had to reset.
    fn hand_back_all(&mut self) -> usize {
        let (mut restored, mut unknown, mut resets) = (Vec::new(), Vec::new(), 0);
        for (&record, socket) in &self.sockets {
            let (fd, foreign) = (socket.as_fd(), self.program_vault.as_fd());
            let imported = kernel::get(fd, libc::SOL_SOCKET, kernel::SO_COOKIE)
                .and_then(|cookie| self.own_vault.import(foreign, record, cookie));
            match imported {
                Ok(Some(mut stream)) => match restore(&mut self.handover, fd, &mut stream) {
                    true => restored.push((record, fd, stream)),
                    false => resets += 1,
                },
                Ok(None) => {}
                Err(_) => unknown.push(fd),
            }
        }

        if !restored.is_empty() && !self.anchors.is_empty() {
            self.await_program_exit();
        }
        self.anchors.clear();

        let mut aborting = Vec::new();
        for (record, fd, stream) in restored {
            if stream.phase() == Phase::Restored && self.handover.resume(fd, &stream).is_err() {
                self.handover.reset(fd, &stream);
                resets += 1;
            } else if closes_with_reset(fd) {
                aborting.push((record, stream));
            }
        }
        // Nothing is known of these connections, so the sockets' own stale resets must do.
        for fd in unknown.into_iter().filter(|&fd| is_in_repair(fd)) {
            let _ = kernel::detach_drop_filter(fd).and(kernel::repair(fd, Repair::OffSilently));
            resume::abort(fd);
            resets += 1;
        }
        for (record, stream) in aborting {
            self.sockets.remove(&record);
            self.handover.solicit_reset(&stream);
        }
        resets
    }

    /// Steering ends with the last copy of an anchor, and the program may close its own copies
    /// after its channel.
    fn await_program_exit(&self) {
        match &self.program {
            Some(pidfd) => _ = Deadline::after(EXIT_PATIENCE).wait(pidfd.as_fd(), PollFlags::IN),
            None => std::thread::sleep(EXIT_PATIENCE),
        }
    }
}

/// Whether closing the socket resets the peer. Such a close never lingers.
fn closes_with_reset(fd: BorrowedFd<'_>) -> bool {
    kernel::unread(fd).is_ok_and(|unread| unread != 0)
        || rustix::net::sockopt::socket_linger(fd) == Ok(Some(Duration::ZERO))
}

/// Brings a socket to where only resuming can be left. `false` if it had to be reset.
fn restore(handover: &mut Handover, fd: BorrowedFd<'_>, stream: &mut Stream) -> bool {
    let restored = match stream.phase() {
        Phase::Idle | Phase::Restored => true,
        Phase::Freezing => resume::thaw(fd, stream).is_ok(),
        Phase::Frozen | Phase::Rebuilding => handover.restore(fd, stream).is_ok(),
    };
    if !restored {
        handover.reset(fd, stream);
    }
    restored
}

fn is_in_repair(fd: BorrowedFd<'_>) -> bool {
    shunt_sys::option::get(fd, libc::SOL_TCP, libc::TCP_REPAIR).is_ok_and(|on| on != 0)
}
