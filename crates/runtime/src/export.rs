//! Giving sockets up to holders that Shunt cannot see: other programs, stdio, the end of this one.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shunt_sockets::SendRequest;
use shunt_stats::Reason;
use shunt_sys::keeping_errno;
use shunt_sys::panics::{self, Panic};

use crate::alternate_stack::on_alternate_stack;
use crate::nap;
use crate::process::Process;

/// How long a `vfork` child waits for its parent's hand-back.
pub(crate) const VFORK_PATIENCE: Duration = Duration::from_secs(5);

impl Process {
    /// Leaves the socket or epoll set behind `fd` to the kernel for good.
    pub fn export(&self, fd: RawFd, reason: Reason) {
        if let Some(mut socket) = self.lock(fd) {
            socket.stack.disable(socket.id, reason);
        } else if let Some(set) = self.descriptors.set(fd) {
            self.expose(set);
        }
    }

    /// Exports everything.
    pub fn export_all(&self, reason: Reason) {
        self.descriptors.tracked(0, u32::MAX).for_each(|fd| self.export(fd, reason));
    }

    /// Exports what `message` passes with `SCM_RIGHTS`.
    pub fn export_passed(&self, message: &SendRequest<'_>) {
        message.passed_descriptors().for_each(|fd| self.export(fd, Reason::Passed));
    }

    /// Exports on behalf of a `vfork` child. Its descriptors are no longer its parent's, so the
    /// parent's service thread does the work.
    pub fn export_from_vfork_child(&self, fd: RawFd) {
        nap::until(VFORK_PATIENCE, || {
            self.find(fd).is_none_or(|mut socket| socket.stack.request_export(socket.id))
        });
    }

    /// The process is about to replace its program, though that may yet fail.
    pub fn before_exec(&'static self) {
        self.lend_to_successor();
        self.release_all();
    }

    /// The process is about to end.
    pub fn before_exit(&self) {
        if let Some(host) = self.host.get() {
            host.stop(Reason::Exiting);
        }
        // The caller may be a signal handler on a small alternate stack.
        if self.has_rings() {
            on_alternate_stack(|| self.release_all())
        } else {
            self.release_all()
        }
    }

    /// `daemon` has returned, in the new process or, having failed, in the old.
    pub fn after_daemon(&self, replaced_stdio: bool) {
        if let Some(host) = self.host.get() {
            host.restart_after(Reason::Exiting);
        }
        if replaced_stdio {
            self.descriptors.tracked(0, libc::STDERR_FILENO as u32).for_each(|fd| self.closing(fd));
        }
    }

    fn release_all(&self) {
        let Some(host) = self.host.get().filter(|_| !self.retired.load(Relaxed)) else { return };
        self.stacks().for_each(|stack| stack.lock().hand_back_all(Reason::Exiting));
        self.await_paced_sends();
        self.stacks().for_each(|stack| stack.lock().release_all());
        self.registry.lock().sets.iter().for_each(|set| set.release_all());
        host.unpublish();
    }

    /// Lets paced backlogs leave, with no lock held meanwhile, so that other threads carry on.
    pub(crate) fn await_paced_sends(&self) {
        for stack in self.stacks() {
            let longest = stack.lock().paced_wait();
            nap::until(longest, || stack.lock().paced_wait().is_zero());
        }
    }

    /// Hands every socket back, and adopts none again.
    pub fn stop_accelerating(&self, reason: Reason) {
        if let Some(host) = self.host.get() {
            host.stop(reason);
            self.stacks().for_each(|stack| stack.lock().hand_back_all(reason));
        }
    }

    /// Hands every socket back after a panic. Returns the bytes that its call had moved, if any.
    #[cold]
    pub fn recover(&self, panic: Panic) -> Option<usize> {
        // A hand-back can be taken up again from any point. A socket for which it keeps failing
        // stays as it is, and is the watcher's in the end.
        const TRIES: usize = 3;
        let moved = panics::take_moved();
        drop(panic);
        let stop =
            || catch_unwind(AssertUnwindSafe(|| self.stop_accelerating(Reason::InternalError)));
        keeping_errno(|| (0..TRIES).any(|_| stop().is_ok()));
        moved
    }

    /// Leaves the process altogether: from now on Shunt makes no system call of its own.
    pub fn retire(&self, reason: Reason) {
        self.stop_accelerating(reason);
        self.export_all(reason);
        self.pause();
        self.retired.store(true, Relaxed);
        self.descriptors.tracked(0, u32::MAX).for_each(|fd| self.closing(fd));
        if let Some(host) = self.host.get() {
            host.set_status(reason.sentence());
        }
    }
}
