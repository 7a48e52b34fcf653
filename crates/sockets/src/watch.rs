//! The process's watcher, and the memory that it shares with it.

mod standby;

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use shunt_device::Device;
use shunt_handover::{
    Command, Origin, Outlook, PASSED_FD, Persistence, Program, SharedArena, Stream, Watcher,
};
use shunt_stats::Reason;
use shunt_sys::{Errno, HiddenFd, Result};

use crate::Host;
use crate::rings::RingSlot;

#[cfg(target_arch = "x86_64")]
const LOADER: &CStr = c"/lib64/ld-linux-x86-64.so.2";
#[cfg(target_arch = "aarch64")]
const LOADER: &CStr = c"/lib/ld-linux-aarch64.so.1";
/// A stopped watcher must not stop the program for good.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Watch {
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

    fn open_library(&mut self) -> Result<()> {
        if self.library_file.is_none() {
            let file = rustix::fs::open(
                self.library.as_ref().ok_or(Errno::NOENT)?,
                OFlags::RDONLY | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            self.library_file = Some(HiddenFd::new(file)?);
        }
        Ok(())
    }

    fn start(&mut self, remove_at_end: Option<&CStr>) -> Result<()> {
        self.open_library()?;
        let shared_arena = self.shared_arena.take().map_or_else(SharedArena::new, Ok)?;
        let library =
            CString::new(format!("/proc/self/fd/{PASSED_FD}")).map_err(|_| Errno::INVAL)?;
        let passed = self.library_file.as_ref().map(AsFd::as_fd);
        let command = Command {
            program: Program::Path(LOADER),
            argv: &[c"shunt-watcher", &library],
            passed,
            remove_at_end,
        };
        let watcher = Watcher::spawn(&command, &shared_arena);
        self.shared_arena = Some(shared_arena);
        self.watcher = Some(watcher?);
        Ok(())
    }
}

impl Host {
    /// Tells it where `libshunt.so` is.
    pub fn set_library(&self, path: PathBuf) {
        self.state.lock().watch.library = Some(path);
    }

    /// Opens the library now, since another user may not be able to reach it.
    pub fn hold_library_open(&self) {
        // A failure shows when the watcher is needed.
        let _ = self.state.lock().watch.open_library();
    }

    /// Lets the watcher end. No socket may be adopted.
    pub fn dismiss_watcher(&self) {
        if let Some(watcher) = self.state.lock().watch.watcher.take() {
            watcher.dismiss();
        }
    }

    pub(crate) fn start_watcher(&self) -> Result<()> {
        let counters = self
            .publisher()
            .and_then(|publisher| CString::new(publisher.path()?.as_os_str().as_bytes()).ok());
        let watch = &mut self.state.lock().watch;
        if watch.watcher.is_some() { Ok(()) } else { watch.start(counters.as_deref()) }
    }

    /// The watcher's process ID, or 0.
    pub fn watcher_pid(&self) -> i32 {
        self.state
            .lock()
            .watch
            .watcher
            .as_ref()
            .map_or(0, |watcher| watcher.pid().as_raw_nonzero().get())
    }

    /// As [`watcher_pid`](Self::watcher_pid), after checking that it still runs.
    pub(crate) fn live_watcher_pid(&self) -> i32 {
        if self.state.lock().watch.watcher.take_if(|watcher| !watcher.alive()).is_some() {
            tracing::warn!(
                "the watcher has died, so connections return to the kernel until another runs"
            );
        }
        self.watcher_pid()
    }

    pub(crate) fn is_short_of_buffers(&self) -> bool {
        self.state.lock().watch.shared_arena.as_ref().is_some_and(SharedArena::is_short)
    }

    /// A stream for `fd`, of which the watcher now knows, as it does of `port`'s flow rules.
    pub(crate) fn guard(
        &self,
        fd: BorrowedFd<'_>,
        origin: Origin,
        port: &mut RingSlot,
    ) -> Result<Stream, Reason> {
        self.start_watcher().map_err(|error| {
            self.report(format!(
                "cannot start the watcher that TCP needs ({error}); it needs /proc, and \
                 libshunt.so where it may be executed"
            ));
            Reason::NoWatcher
        })?;
        let watch = &mut self.state.lock().watch;
        let (Some(shared_arena), Some(watcher)) = (&watch.shared_arena, &mut watch.watcher) else {
            return Err(Reason::NoWatcher);
        };
        let reason = |error| match error {
            Errno::PIPE => Reason::NoWatcher,
            Errno::ACCESS => Reason::Seccomp,
            _ => Reason::NoResources,
        };
        watcher.check_can_hand_back(fd, origin).map_err(reason)?;
        let pid = watcher.pid().as_raw_nonzero().get();
        if port.watcher != pid {
            watcher
                .hold_keep_alives(port.keep_alive_id(), &port.ring.device().keep_alive_fds())
                .map_err(reason)?;
            port.watcher = pid;
        }
        let stream =
            shared_arena.check_room().and_then(|()| shared_arena.stream()).map_err(reason)?;
        watcher.guard(&stream, fd).map_err(reason).map(|()| stream)
    }

    /// Has the watcher do a hand-back that has failed in this process.
    pub(crate) fn delegate(
        &self,
        stream: &mut Stream,
        fd: BorrowedFd<'_>,
        outlook: Outlook,
        persistence: Persistence,
    ) -> Result<()> {
        if persistence == Persistence::KeepTrying && self.live_watcher_pid() == 0 {
            self.start_watcher()?;
        }
        let watch = &mut self.state.lock().watch;
        watch.watcher.as_mut().ok_or(Errno::PIPE)?.take(stream, fd, outlook, persistence)
    }

    /// Returns once the watcher no longer holds the streams' sockets open.
    pub(crate) fn release(&self, streams: &[Stream]) {
        if let Some(Err(error)) = self
            .state
            .lock()
            .watch
            .watcher
            .as_mut()
            .map(|watcher| watcher.release_all(streams, RELEASE_PATIENCE))
        {
            tracing::warn!("the watcher does not answer, so a closed socket may linger: {error}");
        }
    }

    /// Has the watcher take the filter off a UDP socket if this process dies. Returns its ID.
    pub(crate) fn guard_filter(&self, inode: u64, fd: BorrowedFd<'_>) -> Option<i32> {
        let watch = &mut self.state.lock().watch;
        let watcher = watch.watcher.as_mut()?;
        watcher.guard_filter(inode, fd).ok().map(|()| watcher.pid().as_raw_nonzero().get())
    }

    /// Returns once the watcher no longer holds that socket open.
    pub(crate) fn release_filter(&self, inode: u64) {
        if let Some(watcher) = &mut self.state.lock().watch.watcher {
            // A watcher that is late closes it when it runs again.
            let _ = watcher.release_filter(inode, RELEASE_PATIENCE);
        }
    }

    /// The watcher's copy of a connection's socket, for a program that closed its own unseen.
    pub fn fetch_socket(&self, stream: &Stream) -> Result<HiddenFd> {
        let watch = &mut self.state.lock().watch;
        let watcher = watch.watcher.as_mut().ok_or(Errno::PIPE)?;
        HiddenFd::duplicate(watcher.fetch(stream, RELEASE_PATIENCE)?.as_fd())
    }

    pub(crate) fn release_keep_alives(&self, port: &RingSlot) {
        if let Some(watcher) =
            self.state.lock().watch.watcher.as_mut().filter(|_| port.watcher != 0)
        {
            // A watcher that is gone holds nothing.
            let _ = watcher.drop_keep_alives(port.keep_alive_id());
        }
    }
}
