//! What the watcher process does.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::process::{self, Resource};
use shunt_sys::{Errno, Result, Transient, raw};
use zerocopy::{FromBytes, IntoBytes};

use super::channel::{self, Deadline, Header, Message, Take, Verdict};
use super::local::LocalEnds;
use super::orphans::{self, Orphan, Orphans};
use super::standby::{Held, Standby};
use super::{CHANNEL_FD, PASSED_FD, sandbox, signals};
use crate::kernel::{self, Repair};
use crate::record::ReplayRoute;
use crate::{Handover, Outlook, SharedArena, Stream, resume};

/// Descriptors that the watcher keeps for its own use.
const RESERVED_FDS: u64 = 32;
/// How long to wait for a dying program to close its own keep-alive descriptors. The wait needs a
/// limit, because a program that execs does not exit.
const EXIT_TIMEOUT: Duration = Duration::from_millis(250);

/// The body of a process that [`Watcher::spawn`](crate::Watcher::spawn) started. It needs no
/// arguments, environment or Rust start-up code. A dispatcher has the same body, and knows itself by
/// its socket.
///
/// Returns the exit status: 0, or 1 if it could not start or had to reset a connection. The caller
/// must exit at once. Exiting closes the sockets without honouring `SO_LINGER`, as the program's
/// own death would have.
pub fn watch() -> i32 {
    let channel = raw::program_fd(CHANNEL_FD);
    let channel = channel.as_fd();
    if let Some(dispatch) = shunt_netdev::dispatch(channel) {
        if detach(c"shunt-dispatch").is_ok() {
            dispatch();
        }
        // SAFETY: nothing uses the socket any more. Its address must be free before the slow exit.
        let _ = unsafe { raw::close(CHANNEL_FD) };
        return 0;
    }
    let mut state = match WatcherState::set_up(channel) {
        Ok(state) => state,
        Err(error) => {
            let _ = answer(channel, channel::UNABLE, error.raw_os_error() as u64);
            return 1;
        }
    };
    let limit = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    // A program that has died already is noticed below.
    let capacity = limit.saturating_sub(RESERVED_FDS).min(u32::MAX.into());
    let ready =
        Header { kind: channel::READY, value: u64::from(std::process::id()) << 32 | capacity };
    let abilities = [sandbox::is_present(), state.handover.is_some()].map(u8::from);
    let _ = channel::send(channel, ready, &abilities, &[], Deadline::NEVER);
    loop {
        let deadline = state.orphans.next_try().min(state.standby.deadline());
        let deadline = deadline.min(state.local_ends.deadline());
        match channel::receive(channel, deadline) {
            Ok(message) => state.handle(channel, message),
            Err(Errno::TIMEDOUT) => state.check_program(),
            Err(Errno::PIPE) => break,
            // The program is still alive, so its connections must be left alone.
            Err(_) => return 1,
        }
        state.retry_orphans();
    }
    let (returned, unknown) = state.tidy_up();
    if !state.remove_at_end.is_empty() {
        let _ = rustix::fs::unlink(&state.remove_at_end[..]);
    }
    if state.orphans.is_empty() {
        std::mem::forget(returned);
    } else {
        returned.into_iter().for_each(orphans::close_without_linger);
    }
    while !state.orphans.is_empty() {
        state.orphans.next_try().sleep();
        state.retry_orphans();
    }
    i32::from(unknown + state.orphans.resets() != 0)
}

/// Lets go of what the process has inherited, and names it.
fn detach(name: &CStr) -> Result<()> {
    signals::reset_dispositions()?;
    // SAFETY: the descriptor served only to start this process.
    let _ = unsafe { raw::close(PASSED_FD) };
    process::chdir(c"/")?;
    rustix::thread::set_name(name)
}

fn answer(channel: BorrowedFd<'_>, kind: u64, value: u64) -> Result<()> {
    channel::send(channel, Header { kind, value }, &[], &[], Deadline::NEVER)
}

/// What the watcher holds for its program.
struct WatcherState {
    /// The program's pidfd.
    program: Option<Transient>,
    program_arena: Transient,
    /// Holds validated copies of the program's streams.
    own_arena: SharedArena,
    /// `None` without the privileges to rebuild a connection.
    handover: Option<Handover>,
    local_ends: LocalEnds,
    /// The file to remove at exit. It is accepted only at start-up, while the program still has the
    /// watcher's privileges.
    remove_at_end: Vec<u8>,
    keep_alive_fds: BTreeMap<u64, Vec<Transient>>,
    /// The guarded sockets, keyed by their records' offsets or as [`channel::FILTERED`] describes.
    sockets: BTreeMap<u64, Transient>,
    orphans: Orphans,
    standby: Standby,
}

impl WatcherState {
    fn set_up(channel: BorrowedFd<'_>) -> Result<Self> {
        detach(c"shunt-watcher")?;
        let hello = channel::receive(channel, Deadline::NEVER)?;
        let mut fds = hello.fds.into_iter();
        let (channel::HELLO, Some(program_arena)) = (hello.header.kind, fds.next()) else {
            return Err(Errno::PROTO);
        };
        Ok(Self {
            program: fds.next(),
            program_arena,
            own_arena: SharedArena::new()?,
            handover: match Handover::open() {
                Err(Errno::PERM) => None,
                opened => Some(opened?),
            },
            local_ends: LocalEnds::default(),
            remove_at_end: hello.payload,
            keep_alive_fds: BTreeMap::new(),
            sockets: BTreeMap::new(),
            orphans: Orphans::new(),
            standby: Standby::default(),
        })
    }

    fn retry_orphans(&mut self) {
        self.handover.iter_mut().for_each(|handover| self.orphans.retry(handover));
    }

    fn check_program(&mut self) {
        self.local_ends.tick(&self.sockets, self.program_arena.as_fd());
        let Some(handover) = &mut self.handover else { return };
        self.standby.tick(Held {
            program: self.program.as_ref(),
            program_arena: self.program_arena.as_fd(),
            own_arena: &self.own_arena,
            handover,
            keep_alive_fds: &self.keep_alive_fds,
            sockets: &self.sockets,
        });
    }

    fn handle(&mut self, channel: BorrowedFd<'_>, mut message: Message) {
        let Header { kind, value } = message.header;
        match kind {
            channel::KEEP_ALIVE_FDS if message.fds.is_empty() => {
                drop(self.keep_alive_fds.remove(&value))
            }
            channel::KEEP_ALIVE_FDS => drop(self.keep_alive_fds.insert(value, message.fds)),
            channel::DISMISS => self.remove_at_end.clear(),
            channel::GUARD => self.sockets.extend(message.fds.pop().map(|fd| (value, fd))),
            channel::GUARD_LOCAL => {
                if let Ok([socket, file]) = <[_; 2]>::try_from(message.fds) {
                    self.sockets.insert(value, socket);
                    self.local_ends.add(value, file, &message.payload);
                }
            }
            channel::FETCH => {
                let fds: Vec<_> = self.sockets.get(&value).map(AsFd::as_fd).into_iter().collect();
                let header = Header { kind: channel::FETCHED, value };
                let _ = channel::send(channel, header, &[], &fds, Deadline::NEVER);
            }
            channel::OFFER => self.standby.add_offer(value, &message.payload),
            channel::RELEASE => {
                for &record in message.payload.as_chunks().0 {
                    self.sockets.remove(&u64::from_ne_bytes(record));
                    self.local_ends.remove(u64::from_ne_bytes(record));
                }
                let _ = answer(channel, channel::RELEASED, value);
            }
            channel::TAKE | channel::CHECK => {
                let outcome = message.fds.pop().ok_or(Errno::MFILE).and_then(|socket| match kind {
                    channel::TAKE => self.take(socket, &message.payload),
                    _ => sandbox::check(socket.as_fd(), message.payload == [1]).map(|()| 0),
                });
                let verdict = Verdict {
                    error: outcome.err().map_or(0, |error| error.raw_os_error() as u32),
                    replay_route: outcome.unwrap_or(0).into(),
                };
                let header = Header { kind: channel::VERDICT, value };
                let _ = channel::send(channel, header, verdict.as_bytes(), &[], Deadline::NEVER);
            }
            _ => {}
        }
    }

    /// Hands a connection back for the living program. Returns its [`ReplayRoute`].
    fn take(&mut self, socket: Transient, request: &[u8]) -> Result<u8> {
        let take = Take::read_from_bytes(request).map_err(|_| Errno::PROTO)?;
        if take.start_by.has_passed() {
            return Err(Errno::TIMEDOUT);
        }
        let outlook = [Outlook::Closes, Outlook::TimesOut]
            .into_iter()
            .find(|&outlook| outlook as u32 == take.outlook)
            .unwrap_or(Outlook::GoesOn);
        let stream = self.import(socket.as_fd(), take.record)?.ok_or(Errno::INVAL)?;
        let mut orphan = Orphan::new(socket, stream, outlook);
        let handover = self.handover.as_mut().ok_or(Errno::PERM)?;
        let replay_route = match orphan.hand_back(handover) {
            Ok(()) => orphan.replay_route(),
            Err(failure) if take.persists == 0 => return Err(failure.error),
            Err(failure) => {
                self.orphans.add(orphan, failure, handover);
                ReplayRoute::None as u8
            }
        };
        // The program's record is stale now, and must not be used if the program dies.
        self.sockets.remove(&take.record);
        Ok(replay_route)
    }

    fn import(&self, fd: BorrowedFd<'_>, record: u64) -> Result<Option<Stream>> {
        let cookie = kernel::get(fd, libc::SOL_SOCKET, kernel::SO_COOKIE)?;
        self.own_arena.import(self.program_arena.as_fd(), record, cookie)
    }

    /// Imports a dead program's stream, waiting for the memory that its death is about to free.
    fn import_with_retries(
        &self,
        fd: BorrowedFd<'_>,
        record: u64,
        until: Deadline,
    ) -> Result<Option<Stream>> {
        loop {
            match self.import(fd, record) {
                Err(Errno::NOMEM | Errno::NOSPC) if !until.has_passed() => {
                    std::thread::sleep(orphans::SHORTEST_PAUSE)
                }
                imported => return imported,
            }
        }
    }

    /// Returns the sockets that are the kernel's again, and how many had no readable record.
    /// Those that the kernel refuses become orphans.
    fn tidy_up(&mut self) -> (Vec<Transient>, usize) {
        for socket in self.sockets.split_off(&channel::FILTERED).values() {
            let _ = kernel::detach_drop_filter(socket.as_fd());
        }
        let (local, mut handover) = (self.sockets.split_off(&channel::LOCAL), self.handover.take());
        self.local_ends.give_back(&local);
        let (mut returned, unknown) =
            handover.as_mut().map(|it| self.hand_back_all(it)).unwrap_or_default();
        self.handover = handover;
        self.local_ends.await_peers(&local);
        returned.extend(local.into_values());
        (returned, unknown)
    }

    /// That, for the frozen sockets.
    fn hand_back_all(&mut self, handover: &mut Handover) -> (Vec<Transient>, usize) {
        let (mut restored, mut unknown, mut returned) = (Vec::new(), Vec::new(), Vec::new());
        let until = Deadline::after(orphans::LIFETIME);
        for (record, socket) in std::mem::take(&mut self.sockets) {
            match self.import_with_retries(socket.as_fd(), record, until) {
                Ok(Some(stream)) => {
                    let mut orphan = Orphan::new(socket, stream, Outlook::GoesOn);
                    match orphan.restore(handover) {
                        Ok(()) => restored.push(orphan),
                        Err(failure) => self.orphans.add(orphan, failure, handover),
                    }
                }
                Err(_) if is_in_repair(socket.as_fd()) => unknown.push(socket),
                Ok(None) | Err(_) => returned.push(socket),
            }
        }

        if !restored.is_empty() && !self.keep_alive_fds.is_empty() {
            self.await_program_exit();
        }
        // A leased ring's rules would outlast its descriptors by a moment, and take the peer's answer.
        for keep_alive in self.keep_alive_fds.values().flatten() {
            for orphan in restored.iter().filter(|_| !is_socket(keep_alive.as_fd())) {
                let _ = shunt_netdev::unsteer_through(keep_alive.as_fd(), &orphan.flow());
            }
        }
        self.keep_alive_fds.clear();

        for mut orphan in restored {
            match orphan.hand_back(handover) {
                Ok(()) => returned.extend(orphan.close_if_aborting(handover)),
                Err(failure) => self.orphans.add(orphan, failure, handover),
            }
        }
        // These connections have no readable record. The best that remains is a reset with the
        // socket's own stale sequence numbers.
        for fd in unknown.iter().map(AsFd::as_fd) {
            let _ = kernel::detach_drop_filter(fd).and(kernel::repair(fd, Repair::OffSilently));
            resume::abort(fd);
        }
        (returned, unknown.len())
    }

    /// Waits for the program to exit. Steering ends only when the last copy of each keep-alive
    /// descriptor closes, and the program may close its channel before its copies.
    fn await_program_exit(&self) {
        match &self.program {
            Some(pidfd) => _ = Deadline::after(EXIT_TIMEOUT).wait(pidfd.as_fd(), PollFlags::IN),
            None => std::thread::sleep(EXIT_TIMEOUT),
        }
    }
}

/// Rules that are held by a socket end as it closes, and are slow to remove one by one.
fn is_socket(fd: BorrowedFd<'_>) -> bool {
    rustix::net::sockopt::socket_type(fd).is_ok()
}

fn is_in_repair(fd: BorrowedFd<'_>) -> bool {
    shunt_sys::option::get(fd, libc::SOL_TCP, libc::TCP_REPAIR).is_ok_and(|on| on != 0)
}
