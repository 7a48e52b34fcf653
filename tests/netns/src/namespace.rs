//! Making and entering network namespaces.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::shell;

/// Moves this thread to a new network namespace, in which only loopback is up.
pub fn isolate() {
    // SAFETY: only unsharing the descriptor table is hazardous, and this keeps it.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }
        .expect("this test needs root, to make a network namespace");
    shell("ip link set lo up");
}

/// A network namespace, which lasts at least as long as this value.
#[derive(Debug)]
pub struct Namespace(File);

impl Namespace {
    /// Makes a namespace as [`isolate`] does, and leaves this thread where it is.
    pub fn create() -> Self {
        let home = Self::current();
        isolate();
        let made = Self::current();
        home.enter();
        made
    }

    /// The namespace that this thread is in.
    pub fn current() -> Self {
        Self(File::open("/proc/thread-self/ns/net").unwrap())
    }

    /// A path that names it, for the `netns` argument of `ip link`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Moves this thread into it.
    pub fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    /// Calls `work` inside it. Sockets that `work` opens stay there.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let home = Self::current();
        self.enter();
        let result = work();
        home.enter();
        result
    }
}
