//! The process that hands a program's connections back when the program dies.

mod channel;
mod local;
mod orphans;
mod process;
mod sandbox;
mod signals;
mod spawn;
mod standby;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use rustix::thread::CapabilitySet;
use shunt_local::{Address, Side};
use shunt_sys::{Errno, HiddenFd, Result, Transient};
use zerocopy::{FromBytes, IntoBytes};

use channel::{Deadline, Header, Take, Verdict};
pub use process::watch;

use crate::record::Phase;
use crate::{Heartbeat, Origin, Outlook, SharedArena, Stream};

const CHANNEL_FD: RawFd = 3;
/// The number that [`Command::passed`] has in the watcher.
pub const PASSED_FD: RawFd = 4;
/// How long a watcher may take to start, or to make room in its channel.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon the watcher must start a hand-back, so that it finishes well within
/// [`RESPONSE_TIMEOUT`].
const START_TIMEOUT: Duration = Duration::from_secs(2);

/// What the watcher does if the kernel refuses its hand-back too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Persistence {
    /// It leaves the connection to the program.
    TryOnce,
    /// It keeps the connection, and goes on trying for as long as Linux keeps an orphan.
    KeepTrying,
}

/// An executable.
#[derive(Clone, Copy, Debug)]
pub enum Program<'a> {
    /// By an open descriptor.
    Fd(BorrowedFd<'a>),
    /// By its path.
    Path(&'a CStr),
}

/// How to start a process that calls [`watch`].
#[derive(Clone, Copy, Debug)]
pub struct Command<'a> {
    /// What to execute.
    pub program: Program<'a>,
    /// Its arguments, from the zeroth on.
    pub argv: &'a [&'a CStr],
    /// A descriptor that it finds at [`PASSED_FD`].
    pub passed: Option<BorrowedFd<'a>>,
    /// The absolute path of a file that it removes when it ends.
    pub remove_at_end: Option<&'a CStr>,
}

impl Command<'_> {
    /// Starts it as a dispatcher, with the socket that a [`shunt_netdev::Launcher`] was given.
    pub fn spawn_dispatcher(&self, socket: BorrowedFd<'_>) -> Result<()> {
        spawn::detached(self, socket, CapabilitySet::BPF).map(drop)
    }
}

/// The program's end of its watcher. Dropping it, or an exec, counts as the program's death.
#[derive(Debug)]
pub struct Watcher {
    channel: HiddenFd,
    pid: Pid,
    /// How many descriptors the watcher can hold. The program keeps the count, because it does not
    /// wait for an answer after sending one.
    capacity: usize,
    is_sandboxed: bool,
    /// Without that it serves only connections to peers on this host.
    can_rebuild: bool,
    guarded: BTreeSet<u64>,
    keep_alive_counts: BTreeMap<u64, usize>,
    serial: u64,
    /// The serial number of the latest release, until it or a later request is answered.
    unanswered: Option<u64>,
}

impl Watcher {
    /// Starts a watcher for `shared_arena`, in the calling thread's namespaces and with its network
    /// capabilities, and waits until it is ready.
    ///
    /// The watcher is not the program's child, unless the program is process 1, which inherits all
    /// orphans.
    pub fn spawn(command: &Command<'_>, shared_arena: &SharedArena) -> Result<Self> {
        let (ours, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let theirs = Transient::from(theirs);
        let ours = HiddenFd::new(ours)?;
        // Valgrind lacks this call. After a crash the watcher then waits a fixed time instead.
        let this_process = pidfd_open(getpid(), PidfdFlags::empty()).map(Transient::from).ok();

        let deadline = Deadline::after(RESPONSE_TIMEOUT);
        let hello = Header { kind: channel::HELLO, value: 0 };
        let path = command.remove_at_end.map_or(&[][..], CStr::to_bytes);
        let fds: Vec<_> = [shared_arena.file()]
            .into_iter()
            .chain(this_process.as_ref().map(AsFd::as_fd))
            .collect();
        channel::send(ours.as_fd(), hello, path, &fds, deadline)?;
        let pid = spawn::detached(command, theirs.as_fd(), CapabilitySet::NET_BIND_SERVICE)?;
        drop((theirs, this_process));

        let answer = channel::receive(ours.as_fd(), deadline)?;
        match answer.header {
            Header { kind: channel::READY, value } => Ok(Self {
                channel: ours,
                pid: pid.or(Pid::from_raw((value >> 32) as i32 & i32::MAX)).ok_or(Errno::PROTO)?,
                capacity: value as u32 as usize,
                is_sandboxed: answer.payload.first() == Some(&1),
                can_rebuild: answer.payload.get(1) == Some(&1),
                guarded: BTreeSet::new(),
                keep_alive_counts: BTreeMap::new(),
                serial: 0,
                unanswered: None,
            }),
            Header { kind: channel::UNABLE, value: error @ 1..4096 } => {
                Err(Errno::from_raw_os_error(error as i32))
            }
            _ => Err(Errno::PROTO),
        }
    }

    /// Ends the watcher of a program that lives on. It leaves [`Command::remove_at_end`] alone.
    pub fn dismiss(self) {
        // If the watcher has already died, it removes no file either, so the error does not matter.
        let _ = self.tell(Header { kind: channel::DISMISS, value: 0 }, &[]);
    }

    /// The watcher's process id.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Whether the watcher still runs. Costs one system call.
    pub fn alive(&self) -> bool {
        let hung_up = Deadline::after(Duration::ZERO).wait(self.channel.as_fd(), PollFlags::RDHUP);
        hung_up.is_err()
    }

    /// Has the watcher hold the descriptors that keep a device's steering alive, so that the
    /// kernel sees no segment before its socket is rebuilt. Replaces those held under `id`.
    pub fn hold_keep_alives(&mut self, id: u64, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.check_room(fds.len())?;
        self.tell(Header { kind: channel::KEEP_ALIVE_FDS, value: id }, fds)?;
        match fds.len() {
            0 => self.keep_alive_counts.remove(&id),
            count => self.keep_alive_counts.insert(id, count),
        };
        Ok(())
    }

    /// Has the watcher close the keep-alive descriptors held under `id`, without waiting for it.
    pub fn drop_keep_alives(&mut self, id: u64) -> Result<()> {
        self.hold_keep_alives(id, &[])
    }

    /// Gives the watcher a duplicate of the socket that `stream` is about to freeze. Does not wait
    /// for an answer. `EMFILE` means that the watcher is full, `EPIPE` that it is gone.
    pub fn guard(&mut self, stream: &Stream, fd: BorrowedFd<'_>) -> Result<()> {
        self.can_rebuild.then_some(()).ok_or(Errno::PERM)?;
        self.hold(stream.record_offset(), fd)
    }

    /// As [`guard`](Self::guard), for a UDP socket. If the program dies, the watcher only removes
    /// the socket's filter.
    pub fn guard_filter(&mut self, inode: u64, fd: BorrowedFd<'_>) -> Result<()> {
        self.hold(channel::FILTERED | inode, fd)
    }

    /// As [`guard`](Self::guard), for `side` of a connection that shares the memory in `file` with
    /// `peer`. If the program dies, the watcher has both rings emptied into the kernel. It also
    /// answers the peer while `heartbeat` is silent.
    pub fn guard_local(
        &mut self,
        (inode, fd): (u64, BorrowedFd<'_>),
        file: BorrowedFd<'_>,
        side: Side,
        peer: Address,
        heartbeat: &Heartbeat,
    ) -> Result<()> {
        self.check_room(1)?;
        let header = Header { kind: channel::GUARD_LOCAL, value: channel::LOCAL | inode };
        let terms = local::Terms {
            peer,
            is_host: (side == Side::Host).into(),
            heartbeat: heartbeat.offset(),
        };
        let deadline = Deadline::after(RESPONSE_TIMEOUT);
        channel::send(self.channel.as_fd(), header, terms.as_bytes(), &[fd, file], deadline)?;
        self.guarded.insert(header.value);
        Ok(())
    }

    fn hold(&mut self, key: u64, fd: BorrowedFd<'_>) -> Result<()> {
        self.check_room(1)?;
        self.tell(Header { kind: channel::GUARD, value: key }, &[fd])?;
        self.guarded.insert(key);
        Ok(())
    }

    /// Gives `EACCES` if the watcher was started in a sandbox that would not let it hand the socket
    /// back. It costs nothing where there is no sandbox.
    pub fn check_can_hand_back(&mut self, fd: BorrowedFd<'_>, origin: Origin) -> Result<()> {
        if !self.is_sandboxed {
            return Ok(());
        }
        self.ask(channel::CHECK, &[(origin == Origin::Accepted).into()], fd).map(drop)
    }

    /// Has the watcher do a hand-back that has failed here, in place of restoring and resuming.
    /// After success the stream no longer holds the connection.
    pub fn take(
        &mut self,
        stream: &mut Stream,
        fd: BorrowedFd<'_>,
        outlook: Outlook,
        persistence: Persistence,
    ) -> Result<()> {
        // The watcher works on a copy of the stream, so this record would not show what a failed
        // attempt changed in the socket.
        match (stream.phase(), persistence) {
            (Phase::Frozen, Persistence::TryOnce) => return Err(Errno::AGAIN),
            (Phase::Parked, Persistence::TryOnce) => stream.enter(Phase::Rebuilding),
            _ => {}
        }
        let take = Take {
            record: stream.record_offset(),
            start_by: Deadline::after(START_TIMEOUT),
            outlook: outlook as u32,
            persists: (persistence == Persistence::KeepTrying).into(),
        };
        let verdict = self.ask(channel::TAKE, take.as_bytes(), fd)?;
        stream.saved_mut().can_replay = verdict.replay_route as u8;
        stream.enter(Phase::Idle);
        Ok(())
    }

    fn ask(&mut self, kind: u64, payload: &[u8], socket: BorrowedFd<'_>) -> Result<Verdict> {
        let answer = self.exchange(
            [kind, channel::VERDICT],
            payload,
            &[socket],
            Deadline::after(RESPONSE_TIMEOUT),
        )?;
        match Verdict::read_from_bytes(&answer).map_err(|_| Errno::PROTO)? {
            Verdict { error: error @ 1..4096, .. } => Err(Errno::from_raw_os_error(error as i32)),
            verdict => Ok(verdict),
        }
    }

    /// A new descriptor for the socket that `stream` guards, for a program that has lost its own.
    pub fn fetch(&mut self, stream: &Stream, timeout: Duration) -> Result<Transient> {
        self.fetch_key(stream.record_offset(), timeout)
    }

    /// The same for a socket that [`guard_local`](Self::guard_local) was given.
    pub fn fetch_local(&mut self, inode: u64, timeout: Duration) -> Result<Transient> {
        self.fetch_key(channel::LOCAL | inode, timeout)
    }

    fn fetch_key(&mut self, value: u64, timeout: Duration) -> Result<Transient> {
        let (fd, deadline) = (self.channel.as_fd(), Deadline::after(timeout));
        channel::send(fd, Header { kind: channel::FETCH, value }, &[], &[], deadline)?;
        loop {
            let mut answer = channel::receive(fd, deadline)?;
            if answer.header == (Header { kind: channel::FETCHED, value }) {
                self.unanswered = None;
                return answer.fds.pop().ok_or(Errno::MFILE);
            }
        }
    }

    /// Has the watcher close its duplicates of the streams' sockets, without waiting for that. The
    /// streams are then safe to drop.
    pub fn release<'a>(&mut self, streams: impl IntoIterator<Item = &'a Stream>) -> Result<()> {
        self.release_keys(streams.into_iter().map(Stream::record_offset).collect())
    }

    /// Undoes [`guard_filter`](Self::guard_filter), as [`release`](Self::release) would.
    pub fn release_filter(&mut self, inode: u64) -> Result<()> {
        self.release_keys(vec![channel::FILTERED | inode])
    }

    /// The same for [`guard_local`](Self::guard_local).
    pub fn release_local(&mut self, inode: u64) -> Result<()> {
        self.release_keys(vec![channel::LOCAL | inode])
    }

    fn release_keys(&mut self, mut records: Vec<u64>) -> Result<()> {
        records.retain(|record| self.guarded.remove(record));
        for batch in records.as_bytes().chunks(channel::LONGEST_PAYLOAD) {
            // Earlier answers must not fill the channel.
            let _ = self.await_release(Duration::ZERO);
            self.serial += 1;
            let header = Header { kind: channel::RELEASE, value: self.serial };
            let deadline = Deadline::after(RESPONSE_TIMEOUT);
            match channel::send(self.channel.as_fd(), header, batch, &[], deadline) {
                Err(Errno::PIPE | Errno::CONNRESET) => break,
                sent => self.unanswered = sent.map(|()| Some(self.serial))?,
            }
        }
        Ok(())
    }

    /// Returns once the watcher has closed all that it was told to, or has died.
    pub fn await_release(&mut self, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        while let Some(value) = self.unanswered {
            match channel::receive(self.channel.as_fd(), deadline) {
                Err(Errno::TIMEDOUT) => return Err(Errno::TIMEDOUT),
                Ok(answer) if answer.header != (Header { kind: channel::RELEASED, value }) => {}
                _ => self.unanswered = None,
            }
        }
        Ok(())
    }

    /// Sends a request with the next serial number, and returns the payload of its answer.
    fn exchange(
        &mut self,
        [request, answer]: [u64; 2],
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<Vec<u8>> {
        self.serial += 1;
        let (fd, value) = (self.channel.as_fd(), self.serial);
        channel::send(fd, Header { kind: request, value }, payload, fds, deadline)?;
        // Answers to requests that timed out may come first.
        loop {
            let message = channel::receive(fd, deadline)?;
            if message.header == (Header { kind: answer, value }) {
                self.unanswered = None;
                return Ok(message.payload);
            }
        }
    }

    fn check_room(&self, more: usize) -> Result<()> {
        let held = self.guarded.len() + self.keep_alive_counts.values().sum::<usize>();
        if held + more > self.capacity { Err(Errno::MFILE) } else { Ok(()) }
    }

    fn tell(&self, header: Header, fds: &[BorrowedFd<'_>]) -> Result<()> {
        channel::send(self.channel.as_fd(), header, &[], fds, Deadline::after(RESPONSE_TIMEOUT))
    }
}
