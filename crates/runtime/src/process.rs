//! The process's state, and finding a descriptor's socket in it.

use std::ffi::{CStr, OsStr};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use shunt_settings::Settings;
use shunt_sockets::{EpollSet, Host, OwnedElsewhere, STACK_LIMIT, SocketId, Stack, Waker};
use shunt_sys::{Guard, Lock, StaticRef};

use crate::descriptors::{Descriptors, Place};
use crate::extra::RingDescriptor;
use crate::inheritances::Inheritances;
use crate::service::Service;
use crate::thread::{Caller, Thread};

/// `shunt run` sets this to its own process ID, which the program keeps. That program says at once
/// if there is no device, and changes the value so that its descendants do not say it again.
const LAUNCHED: &str = "SHUNT_INTERNAL_LAUNCHED";
const TOLD: &str = "told";

/// Everything that Shunt keeps for one process.
pub struct Process {
    pub(crate) descriptors: &'static Descriptors,
    pub(crate) current_thread: fn() -> &'static Thread,
    pub(crate) pid: AtomicI32,
    /// Set once Shunt may make no more system calls of its own.
    pub(crate) retired: AtomicBool,
    /// Calls of `pthread_cancel` under way.
    pub(crate) cancellers: AtomicU32,
    pub(crate) host: StaticRef<Host>,
    stacks: [StaticRef<Lock<Stack>>; STACK_LIMIT],
    pub(crate) registry: Lock<Registry>,
    pub(crate) service: Service,
    pub(crate) loans: Inheritances,
}

/// What is handed out and taken back off the hot path.
pub(crate) struct Registry {
    pub(crate) sets: Vec<&'static EpollSet>,
    pub(crate) idle_sets: Vec<&'static EpollSet>,
    pub(crate) wakers: Vec<&'static Waker>,
    pub(crate) idle_wakers: Vec<&'static Waker>,
    pub(crate) stacks_assigned: usize,
    pub(crate) ring_descriptor: Option<RingDescriptor>,
}

/// A socket, with its stack locked.
pub struct Locked<'a> {
    /// The stack.
    pub stack: Guard<'a, Stack>,
    /// The socket.
    pub id: SocketId,
}

impl Process {
    /// A process that has done nothing yet.
    pub const fn new(
        descriptors: &'static Descriptors,
        current_thread: fn() -> &'static Thread,
    ) -> Self {
        Self {
            descriptors,
            current_thread,
            pid: AtomicI32::new(0),
            retired: AtomicBool::new(false),
            cancellers: AtomicU32::new(0),
            host: StaticRef::new(),
            stacks: [const { StaticRef::new() }; STACK_LIMIT],
            registry: Lock::new(Registry {
                sets: Vec::new(),
                idle_sets: Vec::new(),
                wakers: Vec::new(),
                idle_wakers: Vec::new(),
                stacks_assigned: 0,
                ring_descriptor: None,
            }),
            service: Service::new(),
            loans: Inheritances::new(),
        }
    }

    /// Reads the settings. Returns false if they forbid running without a device, and there is none.
    pub fn start(&'static self, library: Option<&CStr>) -> bool {
        let host = self.host();
        if let Ok(traps) = std::env::var("SHUNT_TEST_PANIC") {
            shunt_sys::panics::arm(&traps);
        }
        if let Some(path) =
            library.and_then(|path| std::path::absolute(OsStr::from_bytes(path.to_bytes())).ok())
        {
            host.set_library(path);
        }
        if host.settings().strict {
            return host.prove_device();
        }
        match std::env::var(LAUNCHED) {
            Ok(value) if value == TOLD => host.stay_quiet_about_devices(),
            Ok(pid) if pid == own_pid().to_string() && host.probe_devices() => {
                shunt_sys::environment::replace(c"SHUNT_INTERNAL_LAUNCHED=told");
            }
            _ => {}
        }
        true
    }

    /// Who is calling on `thread`.
    pub fn caller(&self, thread: &Thread) -> Caller {
        if self.descriptors.is_wiped() {
            return Caller::BareChild;
        }
        thread.caller(|| self.is_current())
    }

    #[inline]
    pub(crate) fn host(&'static self) -> &'static Host {
        self.host.get().unwrap_or_else(|| self.make_host())
    }

    #[cold]
    fn make_host(&'static self) -> &'static Host {
        let _registry = self.registry.lock();
        self.host.get().unwrap_or_else(|| {
            self.pid.store(own_pid(), Relaxed);
            let parsed = Settings::parse(std::env::vars_os());
            crate::log::start(&parsed.settings);
            parsed.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            self.host.install(Host::new(
                parsed.settings,
                Box::new(move || self.wake_service()),
                Box::new(move |fd| self.descriptors.clear(fd)),
            ))
        })
    }

    /// The stack at `index`, made if need be. The caller holds no lock.
    pub(crate) fn open_stack(&'static self, index: u8) -> &'static Lock<Stack> {
        self.stack(index).unwrap_or_else(|| {
            let host = self.host();
            let _registry = self.registry.lock();
            self.stack(index).unwrap_or_else(|| {
                self.stacks[usize::from(index)].install(Lock::new(Stack::new(index, host)))
            })
        })
    }

    #[inline(always)]
    pub(crate) fn stack(&self, index: u8) -> Option<&'static Lock<Stack>> {
        self.stacks[usize::from(index) % STACK_LIMIT].get()
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = &'static Lock<Stack>> {
        self.stacks.iter().filter_map(StaticRef::get)
    }

    /// The stacks that exist, as a mask.
    pub(crate) fn stacks_in_use(&self) -> u64 {
        (0..)
            .zip(&self.stacks)
            .map(|(index, stack)| u64::from(stack.get().is_some()) << index)
            .sum()
    }

    /// The stacks whose bits are set in `mask`.
    #[inline(always)]
    pub(crate) fn stacks_in(&self, mut mask: u64) -> impl Iterator<Item = &'static Lock<Stack>> {
        std::iter::from_fn(move || {
            let index = (mask != 0).then(|| mask.trailing_zeros())?;
            mask &= mask - 1;
            self.stack(index as u8)
        })
    }

    /// Locks the socket behind `fd`, without counting that as a use of it.
    #[inline(always)]
    pub(crate) fn find(&self, fd: RawFd) -> Option<Locked<'static>> {
        loop {
            let entry = self.descriptors.entry(fd);
            let place = entry.socket()?;
            let stack = self.stack(place.stack)?.lock();
            if self.descriptors.entry(fd) == entry {
                return Some(Locked { stack, id: place.id });
            }
        }
    }

    /// As [`find`](Self::find), but it gives up rather than wait or look again.
    #[inline(always)]
    pub(crate) fn find_free(&self, fd: RawFd) -> Option<Locked<'static>> {
        let descriptors = self.descriptors;
        let entry = descriptors.entry(fd);
        let place = entry.socket()?;
        let stack = self.stack(place.stack)?.lock_if_free()?;
        (descriptors.entry(fd) == entry).then_some(Locked { stack, id: place.id })
    }

    /// Locks the socket behind `fd` in order to use it, first taking it from any other process
    /// that has it adopted.
    #[inline]
    pub fn lock(&self, fd: RawFd) -> Option<Locked<'static>> {
        loop {
            let mut socket = self.find(fd)?;
            let Some(owned_elsewhere) = socket.stack.claim(socket.id) else { return Some(socket) };
            drop(socket);
            self.await_hand_back(fd, owned_elsewhere);
        }
    }

    #[cold]
    pub(crate) fn await_hand_back(&self, fd: RawFd, socket: OwnedElsewhere) {
        let owner_died = socket.await_hand_back();
        if owner_died && let Some(socket) = self.find(fd) {
            socket.stack.restore_interests(socket.id);
        }
    }
}

impl Locked<'_> {
    pub(crate) fn place(&self) -> Place {
        Place { stack: self.stack.index(), id: self.id }
    }
}

pub(crate) fn own_pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}
