//! The program's side: what the library calls to publish its counters.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use rustix::fs::{Mode, OFlags, Uid};
use shunt_sys::{HiddenFd, Result};

use crate::capture::Capture;
use crate::directory;
use crate::layout::{MAGIC, VERSION};
use crate::record::{Group, Multiplexer, Process, Ring, Socket};
use crate::shared::{Shared, Slot};

/// One process's counters. Clones share them; the file goes when the last clone and slot do.
///
/// A forked child inherits neither the mapping nor the file, so it needs a publisher of its own.
#[derive(Clone, Debug)]
pub struct Publisher {
    shared: Arc<Shared>,
}

impl Publisher {
    /// Publishes in a new file in `directory`. If that fails it uses a memfd, which readers find
    /// through `/proc`. Without a directory the counters still work, but nobody can read them.
    /// Fails only if address space runs out.
    pub fn create(directory: Option<&Path>) -> Result<Self> {
        let pid = rustix::process::getpid().as_raw_pid().unsigned_abs();
        let shared = match directory.and_then(|directory| Shared::readable(directory, pid).ok()) {
            Some(shared) => shared,
            None => Shared::private()?,
        };
        let header = shared.header();
        header.pid.set(pid.into());
        header.version.set(VERSION);
        header.process.program.set(&program_name());
        fence(Release);
        header.magic.set(MAGIC);
        Ok(Self { shared: Arc::new(shared) })
    }

    /// The file, if there is one.
    pub fn path(&self) -> Option<&Path> {
        self.shared.path.as_deref()
    }

    /// Sets the line that says why no device is in use.
    pub fn set_status(&self, status: &str) {
        self.shared.set_status(status);
    }

    /// Removes the file before exit or exec. The counters stay usable.
    pub fn remove(&self) {
        self.shared.remove();
    }

    /// Makes `uid` the file's owner. A process calls this just before it gives up root for good,
    /// so that it can still remove the file.
    pub fn give_to(&self, uid: u32) {
        if let Some(file) = self.shared.file.as_ref().filter(|_| uid != u32::MAX) {
            let _ = rustix::fs::fchown(file, Some(Uid::from_raw(uid)), None);
        }
    }

    /// From now on, appends a line of counters to `path` for each socket whose slot is dropped.
    pub fn log_closed_sockets(&self, path: &Path) -> Result<()> {
        let flags = directory::UNTRUSTED | OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND;
        let file = HiddenFd::new(rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?)?;
        self.shared.log_closed_sockets(file);
        Ok(())
    }

    /// The process's own record.
    #[inline]
    pub fn process(&self) -> &Process {
        &self.shared.header().process
    }

    /// The record of `select`, or else of `poll`.
    #[inline]
    pub fn poll_or_select(&self, select: bool) -> &Multiplexer {
        &self.shared.header().multiplexers[usize::from(select)]
    }

    /// The record of the process's `index`th epoll set, if there is room for it.
    #[inline]
    pub fn epoll_set(&self, index: usize) -> Option<&Multiplexer> {
        self.shared.header().multiplexers[2..].get(index)
    }

    /// Allocates a socket's record, with the reason `not_connected`. Dropping it adds its totals to
    /// the process's.
    pub fn socket(&self) -> Slot<Socket> {
        self.shared.socket_slot()
    }

    /// A ring's record.
    pub fn ring(&self) -> Slot<Ring> {
        self.shared.slot()
    }

    /// A multicast membership's record.
    pub fn group(&self) -> Slot<Group> {
        self.shared.slot()
    }

    /// Borrows a slot's record for the publisher's lifetime. The reference stays valid after the
    /// slot is dropped, but then refers to the slot's next user.
    pub fn record_in<T>(&self, slot: &Slot<T>) -> Option<&T> {
        self.shared.record_in(slot)
    }

    /// A handle that records packets for `shunt dump`.
    pub fn capture(&self) -> Capture {
        Capture::new(Arc::clone(&self.shared))
    }
}

/// The kernel's name for the process, which for a script is the script's.
fn program_name() -> String {
    shunt_sys::file::read_text("/proc/self/comm").unwrap_or_default()
}
