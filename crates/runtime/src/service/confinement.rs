//! Starting the service thread and the watcher before the program makes that impossible.
//!
//! A limit on processes forbids both. A `chroot` hides `/proc`, the devices and the loader, so the
//! service thread stays outside it, and so does a watcher that the thread starts.
//!
//! A change of user ends both. To start them outside again takes a descriptor for the old root, which
//! is kept only with `SHUNT_KEEP_CAPABILITIES`, and only until the program has given up root. They
//! then shut themselves out of all but the system's files, so that they are no way out of the `chroot`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, chdir, chroot, fchdir, getrlimit};
use rustix::thread::{CapabilitySet, UnshareFlags, capabilities, set_capabilities, unshare_unsafe};
use shunt_sockets::Host;
use shunt_sys::landlock::{Access, Ruleset};
use shunt_sys::{HiddenFd, Lock, Result};

use crate::capabilities::{drop_chroot_capability, may_return_to_root};
use crate::process::Process;

/// As long as the watcher may take to start.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// What the service thread and the watcher read: libraries, rdma-core's settings, and the kernel's.
const READABLE: [&str; 9] = [
    "/usr",
    "/lib",
    "/lib64",
    "/opt",
    "/proc",
    "/sys",
    "/etc/ld.so.cache",
    "/etc/ld.so.preload",
    "/etc/libibverbs.d",
];
/// What they write, apart from the folder of the counters.
const WRITABLE: [&str; 2] = ["/dev/null", "/dev/infiniband"];

pub(super) struct State {
    /// The root from before the program's `chroot`. It is locked only while the service thread is
    /// held or working, so a forked child finds it free.
    old_root: Lock<Option<HiddenFd>>,
    expects_chroot: AtomicBool,
    /// A thread of the program's waits for the service thread to [prepare](Self::prepare).
    is_awaited: AtomicBool,
}

impl State {
    pub(super) const fn new() -> Self {
        let [expects_chroot, is_awaited] = [const { AtomicBool::new(false) }; 2];
        Self { old_root: Lock::new(None), expects_chroot, is_awaited }
    }

    pub(super) fn reset_after_fork(&self) {
        std::mem::forget(self.old_root.lock().take());
        self.is_awaited.store(false, SeqCst);
    }

    /// The service thread calls this in each round. `is_new` in its first.
    pub(super) fn prepare(&self, host: &Host, is_new: bool) {
        let is_awaited = self.is_awaited.load(SeqCst);
        if (is_awaited || is_new)
            && self.expects_chroot.load(SeqCst)
            && let Err(error) = self.step_outside(host)
        {
            tracing::warn!("the service thread cannot stay outside the chroot: {error}");
        }
        if is_awaited {
            drop_chroot_capability();
            // A failure shows when a connection needs the watcher.
            let _ = host.start_watcher();
            self.is_awaited.store(false, SeqCst);
        }
    }

    fn step_outside(&self, host: &Host) -> Result<()> {
        // SAFETY: the thread gets its own root and directory, and keeps sharing its descriptors.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        if let Some(root) = &*self.old_root.lock() {
            let mut sets = capabilities(None)?;
            sets.effective |= sets.permitted & CapabilitySet::SYS_CHROOT;
            set_capabilities(None, sets)?;
            fchdir(root)?;
            chroot(c".")?;
            if !may_return_to_root()
                && let Err(error) = keep_to_system_files(host)
            {
                tracing::warn!(
                    "without Landlock ({error}), Shunt's thread can reach this user's files outside the chroot"
                );
            }
        }
        // Staying in the program's directory would keep that file system busy.
        chdir(c"/")
    }
}

/// Limits the calling thread, and the processes that it starts, to the files that Shunt needs.
fn keep_to_system_files(host: &Host) -> Result<()> {
    let rules = Ruleset::new()?;
    READABLE.iter().try_for_each(|path| rules.allow(path, Access::Read))?;
    WRITABLE.iter().try_for_each(|path| rules.allow(path, Access::Write))?;
    host.settings().stats_dir.iter().try_for_each(|path| rules.allow(path, Access::Write))?;
    host.watch().library_file().map_or(Ok(()), |file| rules.allow_open(file, Access::Read))?;
    rules.enforce()
}

/// The steps by which a program confines itself.
#[derive(Clone, Copy)]
pub struct Confinement(&'static Process);

impl Confinement {
    /// Those of `process`.
    pub fn of(process: &'static Process) -> Self {
        Self(process)
    }

    fn state(self) -> &'static State {
        &self.0.service().confinement
    }

    fn could_accelerate(self) -> bool {
        !self.0.is_retired() && self.0.host().could_accelerate()
    }

    /// The program is about to call `chroot`.
    pub fn before_chroot(self) {
        if !self.could_accelerate() {
            return;
        }
        self.state().expects_chroot.store(true, SeqCst);
        if self.0.host().settings().keep_capabilities && !self.has_old_root() {
            let _service = self.0.service().hold();
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let root = rustix::fs::open(c"/", flags, Mode::empty()).and_then(HiddenFd::new);
            *self.state().old_root.lock() = root.ok();
        }
        self.start_helpers();
    }

    /// The program is about to set its limit on processes.
    pub fn before_process_limit(self, limit: u64) {
        let is_lower = limit < getrlimit(Resource::Nproc).current.unwrap_or(u64::MAX);
        let could_meet_peers = || !self.0.is_retired() && self.0.host().could_meet_peers();
        if is_lower
            && !self.0.descriptors().is_unused()
            && (self.could_accelerate() || could_meet_peers())
        {
            self.start_helpers();
        }
    }

    pub(crate) fn has_old_root(self) -> bool {
        let _service = self.0.service().hold();
        self.state().old_root.lock().is_some()
    }

    /// The program has given up root for good, so it must not find a way out of its `chroot`.
    pub(crate) fn close_old_root(self) {
        let _service = self.0.service().hold();
        *self.state().old_root.lock() = None;
    }

    /// Returns once the service thread and the watcher run, if they can.
    pub(crate) fn start_helpers(self) {
        let is_awaited = &self.state().is_awaited;
        is_awaited.store(true, SeqCst);
        let stack = self.0.stacks().open(0, self.0.host()).lock();
        let runs = self.0.wake_service();
        drop(stack);
        if runs {
            crate::sleep::until(START_TIMEOUT, || !is_awaited.load(SeqCst));
        }
    }
}
