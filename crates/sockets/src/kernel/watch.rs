//! The process's watcher, and the memory that it shares with it.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use shunt_device::FlowKey;
use shunt_handover::{Command, PASSED_FD, Program, SharedArena, Stream, Watcher};
use shunt_local::Agreement;
use shunt_sys::{Clock, Errno, HiddenFd, Result};

use crate::Host;
use crate::rings::RingSlot;
use crate::socket::Socket;

#[cfg(target_arch = "x86_64")]
const LOADER: &CStr = c"/lib64/ld-linux-x86-64.so.2";
#[cfg(target_arch = "aarch64")]
const LOADER: &CStr = c"/lib/ld-linux-aarch64.so.1";

/// A stopped watcher must not stop the program for good.
const WATCHER_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest that a wait for a release keeps other threads from using the watcher.
const RELEASE_STEP: Duration = Duration::from_micros(200);

/// The watcher, once it runs, and what it takes to start one.
#[derive(Default)]
pub struct Watch {
    /// This library, which the loader runs as the watcher program.
    library: Option<PathBuf>,
    library_file: Option<HiddenFd>,
    /// It outlives any one watcher, so that no two streams ever have the same place.
    shared_arena: Option<SharedArena>,
    watcher: Option<Watcher>,
}

impl Watch {
    pub(crate) fn reset_after_fork(&mut self) {
        std::mem::forget((self.library_file.take(), self.shared_arena.take(), self.watcher.take()));
    }

    /// Records where `libshunt.so` is.
    pub fn set_library(&mut self, path: PathBuf) {
        self.library = Some(path);
    }

    /// Opens the library now, since another user may not be able to reach it.
    pub fn open_library(&mut self) -> Result<()> {
        if self.library_file.is_none() {
            let path = self.library.as_ref().ok_or(Errno::NOENT)?;
            let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
            self.library_file = Some(HiddenFd::new(file)?);
        }
        Ok(())
    }

    /// The library, once it has been opened.
    pub fn library_file(&self) -> Option<BorrowedFd<'_>> {
        self.library_file.as_ref().map(AsFd::as_fd)
    }

    /// Starts the watcher, unless it runs.
    pub(crate) fn start(&mut self, remove_at_end: Option<&CStr>) -> Result<()> {
        if self.watcher.is_some() {
            return Ok(());
        }
        self.open_library()?;
        let arena = self.shared_arena.take().map_or_else(SharedArena::new, Ok)?;
        let arena = self.shared_arena.insert(arena);
        let path = library_path()?;
        let (program, argv) = (Program::Path(LOADER), &[c"shunt-watcher", &path]);
        let passed = self.library_file.as_ref().map(AsFd::as_fd);
        self.watcher =
            Some(Watcher::spawn(&Command { program, argv, passed, remove_at_end }, arena)?);
        Ok(())
    }

    /// Starts this library as the dispatcher that listens on `socket`.
    pub(super) fn start_dispatcher(&mut self, socket: BorrowedFd<'_>) -> Result<()> {
        self.open_library()?;
        let (program, argv) = (Program::Path(LOADER), &[c"shunt-dispatcher", &library_path()?]);
        let passed = self.library_file.as_ref().map(AsFd::as_fd);
        Command { program, argv, passed, remove_at_end: None }.spawn_dispatcher(socket)
    }

    /// Lets the watcher end. No socket may be adopted.
    pub fn dismiss(&mut self) {
        self.watcher.take().into_iter().for_each(Watcher::dismiss);
    }

    /// The watcher's process ID, or 0.
    pub fn pid(&self) -> i32 {
        self.watcher.as_ref().map_or(0, |watcher| watcher.pid().as_raw_nonzero().get())
    }

    /// As [`pid`](Self::pid), after checking that it still runs.
    pub(crate) fn live_pid(&mut self) -> i32 {
        if self.watcher.take_if(|watcher| !watcher.alive()).is_some() {
            tracing::warn!(
                "the watcher has died, so connections return to the kernel until another runs"
            );
        }
        self.pid()
    }

    pub(super) fn watcher(&mut self) -> Result<&mut Watcher> {
        self.watcher.as_mut().ok_or(Errno::PIPE)
    }

    pub(crate) fn is_short_of_buffers(&self) -> bool {
        self.shared_arena.as_ref().is_some_and(SharedArena::is_short)
    }

    pub(super) fn guard(&mut self, socket: &Socket, slot: &mut RingSlot) -> Result<Stream> {
        let pid = self.pid();
        let (arena, watcher) =
            self.shared_arena.as_ref().zip(self.watcher.as_mut()).ok_or(Errno::PIPE)?;
        watcher.check_can_hand_back(socket.fd(), socket.opening())?;
        if slot.watcher != pid {
            watcher.hold_keep_alives(slot.id(), &slot.ring.device().keep_alive_fds())?;
            slot.watcher = pid;
        }
        let stream = arena.check_room().and_then(|()| arena.stream())?;
        watcher.guard(&stream, socket.fd()).map(|()| stream)
    }

    /// Lets the watcher give the kernel a newly frozen connection if the process is stopped.
    pub(super) fn offer(
        &self,
        stream: &Stream,
        flow: &FlowKey,
        slot: &mut RingSlot,
        host: &Host,
    ) -> Result<()> {
        let (arena, watcher) =
            self.shared_arena.as_ref().zip(self.watcher.as_ref()).ok_or(Errno::PIPE)?;
        let (id, device) = (slot.id(), &*slot.ring.device());
        let rules = device.rule_handles(flow).into_iter().filter_map(|(holder, handle)| {
            let fds = device.keep_alive_fds();
            Some((fds.iter().position(|fd| fd.as_raw_fd() == holder.as_raw_fd())?, handle))
        });
        watcher.offer(stream, host.start_heartbeat(arena)?, id, rules)
    }

    /// The watcher's copy of a connection's socket, for a program that closed its own unseen.
    pub(crate) fn fetch_socket(&mut self, stream: &Stream) -> Result<HiddenFd> {
        HiddenFd::duplicate(self.watcher()?.fetch(stream, WATCHER_TIMEOUT)?.as_fd())
    }

    /// The same for a connection to a peer on this host.
    pub(crate) fn fetch_local(&mut self, inode: u64) -> Result<HiddenFd> {
        HiddenFd::duplicate(self.watcher()?.fetch_local(inode, WATCHER_TIMEOUT)?.as_fd())
    }

    /// Has the watcher empty such a connection's rings if this process dies. Returns its ID.
    pub(crate) fn guard_local(
        &mut self,
        socket: &Socket,
        Agreement { side, file, peer, .. }: &Agreement,
        host: &Host,
    ) -> Result<i32> {
        let heartbeat = host.start_heartbeat(self.shared_arena.as_ref().ok_or(Errno::PIPE)?)?;
        let own = (socket.inode(), socket.fd());
        let guarded = self.watcher()?.guard_local(own, file.as_fd(), *side, *peer, heartbeat);
        guarded.map(|()| self.live_pid()).inspect_err(|_| _ = self.live_pid())
    }

    /// Has the watcher take the filter off a UDP socket if this process dies. Returns its ID.
    pub(crate) fn guard_filter(&mut self, fd: BorrowedFd<'_>, inode: u64) -> Result<i32> {
        self.watcher()?.guard_filter(inode, fd).map(|()| self.pid())
    }

    /// `slot` is closing, so the watcher must not keep its flow rules alive.
    pub(crate) fn release_ring(&mut self, slot: &RingSlot) {
        if let Some(watcher) = self.watcher.as_mut().filter(|_| slot.watcher != 0) {
            // A watcher that is gone holds nothing.
            let _ = watcher.drop_keep_alives(slot.id());
        }
    }
}

/// Where the loader finds this library in a process that it has been passed to.
fn library_path() -> Result<CString> {
    CString::new(format!("/proc/self/fd/{PASSED_FD}")).map_err(|_| Errno::INVAL)
}

impl Host {
    /// Has the watcher let go of some sockets. Only a `close` [waits](Self::await_releases) for that.
    pub(crate) fn release(&self, tell: impl FnOnce(&mut Watcher) -> Result<()>) {
        let mut watch = self.watch();
        if let Ok(Err(error)) = watch.watcher().map(tell) {
            tracing::warn!("the watcher does not listen, so a closed socket may linger: {error}");
        }
        self.release_deadline().store(Clock::exact() + WATCHER_TIMEOUT.as_micros() as u64, Relaxed);
    }

    /// Returns once the watcher holds no socket that has been handed back, so that the program's
    /// `close` is the last. The caller holds no lock.
    pub fn await_releases(&self) {
        while let deadline @ 1.. = self.release_deadline().load(Relaxed) {
            let mut watch = self.watch_in_turn();
            let is_over = watch.watcher().map_or(true, |it| it.await_release(RELEASE_STEP).is_ok());
            let is_late = !is_over && Clock::exact() >= deadline;
            if is_late {
                tracing::warn!("the watcher does not answer, so a closed socket may linger");
            }
            if is_over || is_late {
                self.release_deadline().store(0, Relaxed);
            }
        }
    }
}
