//! Keeping track as the program opens, copies, passes on and closes descriptors.

use std::os::fd::{AsFd, RawFd};
use std::time::Duration;

use libc::epoll_event;
use rustix::io::fcntl_getfd;
use rustix::process::{Pid, test_kill_process};
use shunt_sockets::{
    EpollSet, Occasion, Origin, RuleChanges, SendRequest, SocketHandle, Transport,
};
use shunt_stats::Reason;
use shunt_sys::raw::{self, program_fd};
use shunt_sys::{Errno, Pause, Result, hidden};

use super::Process;
use super::fork::Frozen;
use crate::adoption::Adopter;
use crate::cancellation::uncancellable;
use crate::descriptors::Place;
use crate::inheritance::{arrivals, hand_back_timeout, heir};
use crate::stacks::Locked;
use crate::status::{open_descriptors, thread_count};
use crate::thread::Thread;
use crate::{sets, sleep};

const SEND_TIMEOUT: Duration = Duration::from_millis(500);
const WATCHER_EXIT_TIMEOUT: Duration = Duration::from_millis(500);

impl Process {
    /// `socket` has returned `fd`.
    pub fn socket_created(&'static self, fd: RawFd, domain: i32, kind: i32, protocol: i32) {
        self.forget_stale(fd);
        if let Some(transport) = Transport::of(domain, kind, protocol) {
            self.inheritances.note_own_socket();
            self.track(fd, transport, Origin::Created);
        }
    }

    /// `accept` on `listener` has returned `fd`.
    pub fn accepted(&'static self, thread: &Thread, listener: RawFd, fd: RawFd) {
        self.forget_stale(fd);
        let inheritance = match self.stacks.lock(listener) {
            Some(mut listener) => listener.handle().child(),
            None if self.is_retired() => None,
            // The listener was inherited or passed in, but its connections are this process's alone.
            None => Transport::ask(program_fd(fd).as_fd()).zip(Some(Origin::Accepted(None, None))),
        };
        if let Some((transport, origin)) = inheritance {
            self.inheritances.note_own_socket();
            self.track(fd, transport, origin);
            Adopter::new(self, thread).adopt_if_due(fd, Occasion::Named);
        }
    }

    /// `bind` or `connect` has given `fd` new addresses.
    pub fn renamed(&'static self, thread: &Thread, fd: RawFd) {
        let port = self.stacks.lock(fd).and_then(|mut socket| socket.handle().renamed());
        if let Some(port) = port {
            self.stacks.each_udp_socket(|mut socket| socket.reconsider_port(port));
        }
        Adopter::new(self, thread).adopt_if_due(fd, Occasion::Named);
    }

    /// The program has just started. Tracks the sockets that it inherited; if it has many descriptors,
    /// each only at its first use.
    pub fn take_up_inherited(&'static self) {
        let take_up = |fd| arrivals::take_up(self, fd, Reason::Inherited);
        if self.host().has_parked_datagrams() {
            let is_parked =
                |&fd: &_| self.host().parked_transport(program_fd(fd).as_fd()).is_some();
            open_descriptors().filter(is_parked).for_each(take_up);
            self.host().sweep_parked_datagrams();
        }
        heir::find_loans(self.descriptors).into_iter().for_each(take_up);
    }

    /// The program is about to use `fd`. If it was inherited on loan, this waits for it and tracks it.
    #[inline]
    pub fn take_up_loan(&'static self, fd: RawFd) {
        if self.descriptors.is_loan(fd) {
            self.settle_loan(fd);
            arrivals::take_up(self, fd, Reason::Inherited);
        }
    }

    /// Whether any descriptor may have been inherited on loan.
    pub fn has_loans(&self) -> bool {
        self.descriptors.all().any(|fd| self.descriptors.is_loan(fd))
    }

    /// If `fd` was inherited on loan, waits until its owner has handed it back.
    #[inline]
    pub fn settle_loan(&self, fd: RawFd) {
        heir::settle(self.descriptors, fd);
    }

    /// The same for every descriptor, because the program may use them without libc.
    pub fn settle_loans(&self) {
        self.descriptors.all().for_each(|fd| self.settle_loan(fd));
    }

    /// `fd` has come with `SCM_RIGHTS`.
    pub fn take_up_passed(&'static self, fd: RawFd) {
        arrivals::take_up(self, fd, Reason::Passed);
    }

    pub(crate) fn track(&'static self, fd: RawFd, transport: Transport, origin: Origin) {
        if !self.descriptors.has_room_for(fd) || self.is_retired() {
            return;
        }
        let host = self.host();
        // Under inetd, a warning on standard error would go into the connection.
        if fd > libc::STDERR_FILENO {
            host.probe_devices();
        }
        let mut stack = self.stacks.open(0, host).lock();
        let Some(id) = stack.open(fd, transport, origin) else { return };
        let must_opt_in = origin == Origin::Created && host.settings().vma_options.opt_in;
        let preference = self.current_thread().preference().or(must_opt_in.then_some(false));
        if let Some((accelerated, mut socket)) = preference.zip(stack.socket(id).view()) {
            socket.prefer(accelerated);
        }
        self.descriptors.put_socket(fd, Place { stack: 0, id });
        self.inheritances.share_if_spawning(host, fd, stack.socket(id));
    }

    /// `epoll_create` has returned `fd`.
    pub fn set_created(&self, fd: RawFd) {
        self.forget_stale(fd);
        if self.descriptors.has_room_for(fd) && !self.is_retired() && EpollSet::mark(fd).is_ok() {
            self.sets.open(fd);
        }
    }

    /// Serves `epoll_ctl` for a tracked `fd`. `kernel` makes the call as the program did.
    pub fn change_set(
        &'static self,
        thread: &Thread,
        set_fd: RawFd,
        operation: i32,
        fd: RawFd,
        event: Option<epoll_event>,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        self.take_up_loan(fd);
        let set = self.descriptors.set(set_fd).inspect(|set| sets::claim(set, &self.stacks));
        let is_one_shot = event.is_some_and(|it| it.events & libc::EPOLLONESHOT as u32 != 0);
        if operation == libc::EPOLL_CTL_MOD && is_one_shot {
            Adopter::new(self, thread).adopt_if_due(fd, Occasion::Rearming);
        }
        if let Some(mut socket) = self.stacks.lock(fd) {
            return socket.handle().change_interest(set, operation, fd, event, kernel);
        }
        if let Some(inner) = self.descriptors.set(fd).filter(|_| operation == libc::EPOLL_CTL_ADD) {
            sets::expose(inner, &self.stacks);
        }
        kernel()
    }

    /// Leaves the socket or epoll set behind `fd` to the kernel for good, because it is getting a
    /// user that Shunt cannot see, such as stdio or another program.
    pub fn export(&self, fd: RawFd, reason: Reason) {
        // What that user sends must not overtake the datagrams that are still on a ring.
        sleep::until(SEND_TIMEOUT, || {
            self.stacks.find(fd).is_none_or(|mut it| !it.handle().has_unsent_datagrams())
        });
        let vacate = |mut socket: SocketHandle<'_>| socket.vacate_rings_to_call(reason);
        if let Some(mut socket) = self.lock_after_changes(|| self.stacks.lock(fd), vacate) {
            let _pause = Pause::begin();
            socket.handle().disable(reason);
            self.let_go(socket);
        } else if let Some(set) = self.descriptors.set(fd) {
            sets::expose(set, &self.stacks);
        } else {
            self.settle_loan(fd);
        }
    }

    /// Has a device make the changes that `start` asks for, with the stack's lock free. The call that
    /// follows then has none to wait for under the lock.
    pub fn change_rules(&self, fd: RawFd, start: impl FnOnce(SocketHandle<'_>) -> RuleChanges) {
        if let Some(socket) = self.stacks.find(fd) {
            self.change_rules_of(socket, start);
        }
    }

    /// As [`change_rules`](Self::change_rules), and then returns the socket that `lock` finds.
    /// Usually there are no changes, and the lock is taken only once.
    #[inline(always)]
    pub fn lock_after_changes(
        &self,
        lock: impl Fn() -> Option<Locked<'static>>,
        start: impl FnOnce(SocketHandle<'_>) -> RuleChanges,
    ) -> Option<Locked<'static>> {
        let mut socket = lock()?;
        let changes = start(socket.handle());
        if changes.is_empty() {
            return Some(socket);
        }
        self.run_changes(socket, &changes);
        lock()
    }

    fn change_rules_of(
        &self,
        mut socket: Locked<'_>,
        start: impl FnOnce(SocketHandle<'_>) -> RuleChanges,
    ) {
        let changes = start(socket.handle());
        if !changes.is_empty() {
            self.run_changes(socket, &changes);
        }
    }

    #[cold]
    fn run_changes(&self, socket: Locked<'_>, changes: &RuleChanges) {
        let Place { stack, id } = socket.place();
        drop(socket);
        if changes.awaits_peer {
            self.stacks.await_peer(Place { stack, id });
        } else if let Some(host) = self.host.get() {
            let _pause = Pause::begin();
            uncancellable(|| changes.run(host));
            self.stacks.get(stack).inspect(|stack| stack.lock().take_leftovers());
        }
    }

    /// Frees the lock, and waits until neither a device nor the watcher has a part in a socket that
    /// has been handed back.
    fn let_go(&self, socket: Locked<'_>) {
        self.change_rules_of(socket, |mut socket| socket.finish_departure());
        self.active_host().inspect(|host| host.await_releases());
    }

    /// [Exports](Self::export) everything.
    pub fn export_all(&self, reason: Reason) {
        for fd in self.descriptors.all() {
            self.stacks.let_waiters_in(fd);
            self.export(fd, reason);
        }
    }

    /// Exports what `message` passes with `SCM_RIGHTS`.
    pub fn export_passed(&self, message: &SendRequest<'_>) {
        message.passed_descriptors().for_each(|fd| self.export(fd, Reason::Passed));
    }

    /// Exports on behalf of a `vfork` child. Its descriptors are no longer its parent's, so the
    /// parent's service thread does the work.
    pub fn export_from_vfork_child(&self, fd: RawFd) {
        heir::await_loan(self.descriptors, fd);
        sleep::until(hand_back_timeout(1), || {
            self.stacks.find(fd).is_none_or(|mut socket| socket.handle().request_export())
        });
    }

    /// `copy` has become a copy of `fd`.
    pub fn duplicated(&self, fd: RawFd, copy: RawFd) {
        self.forget_stale(copy);
        self.forget_if_stale(fd);
        self.settle_loan(fd);
        if !self.descriptors.has_room_for(copy) {
            self.export(fd, Reason::NoResources);
        } else if let Some(mut socket) = self.stacks.find(fd) {
            socket.handle().add_descriptor(copy);
            self.descriptors.put_socket(copy, socket.place());
            drop(socket);
            if copy <= libc::STDERR_FILENO {
                self.export(copy, Reason::Stdio);
            }
        } else {
            self.sets.duplicate(fd, copy);
        }
    }

    /// `pidfd_getfd` has made `copy` from the `fd` of some process, which may be this one.
    pub fn fetched(&self, fd: RawFd, copy: RawFd) {
        let file = |fd| rustix::fs::fstat(program_fd(fd)).map(|it| (it.st_dev, it.st_ino));
        if fd == copy || file(fd) != file(copy) {
            self.forget_stale(copy);
        } else if self.descriptors.set(fd).is_some() {
            // All epoll sets have one inode, so the copy may or may not be of this one.
            self.forget_stale(copy);
            self.export(fd, Reason::Epoll);
        } else {
            self.duplicated(fd, copy);
        }
    }

    /// The program is about to `dup2` `fd` onto `target`.
    pub fn replacing(&self, fd: RawFd, target: RawFd) -> Result<()> {
        if hidden::contains(fd) {
            return Err(Errno::BADF);
        }
        fcntl_getfd(program_fd(fd))?;
        if hidden::contains(target) {
            Frozen::during(self, || hidden::vacate(target))?;
            self.wake_sleepers();
        }
        self.closing(target);
        Ok(())
    }

    /// Makes the program's `dup2` onto `target` by calling `kernel`, unless that would close a
    /// file of the program's, which may take long. `None` then leaves the call to the caller.
    ///
    /// Another thread may be opening one of Shunt's descriptors, which gets the lowest free number
    /// for a moment. If the `dup2` replaced that, Shunt would use and close the program's file.
    pub fn take_free_number<T>(
        &self,
        target: RawFd,
        kernel: impl FnOnce() -> Result<T>,
    ) -> Option<Result<T>> {
        if self.is_retired() || self.descriptors.is_unused() {
            return None;
        }
        let _frozen = Frozen::new(self);
        let is_free = fcntl_getfd(program_fd(target)).is_err() || hidden::contains(target);
        is_free.then(|| hidden::vacate(target).and_then(|()| kernel()))
    }

    /// The program has set its `RLIMIT_NOFILE`, so hidden descriptors may have to move.
    pub fn descriptor_limit_changed(&self) {
        let old_copies = (!self.is_retired()).then(|| Frozen::during(self, hidden::follow_limit));
        if old_copies.as_ref().is_some_and(|copies| !copies.is_empty()) {
            self.wake_sleepers();
        }
    }

    /// Has sleeping threads stop using the old numbers of descriptors that have moved. The kernel
    /// looks a sleeper's numbers up again whenever it wakes, and would find the program's files.
    fn wake_sleepers(&self) {
        self.wakers.wake_all(self.service.running_waker());
    }

    /// The program is about to close `fd`.
    pub fn closing(&self, fd: RawFd) {
        let vacate = |mut socket: SocketHandle<'_>| match socket.descriptors() == [fd] {
            true => socket.vacate_rings(),
            false => RuleChanges::default(),
        };
        if let Some(mut socket) = self.lock_after_changes(|| self.stacks.find(fd), vacate) {
            let _pause = socket.handle().is_adopted().then(Pause::begin);
            self.descriptors.clear(fd);
            socket.handle().remove_descriptor(fd);
            self.let_go(socket);
        } else if self.descriptors.is_loan(fd) {
            self.descriptors.clear_loan(fd);
        } else {
            self.close_set_if(fd, || true);
        }
    }

    fn close_set_if(&self, fd: RawFd, is_closed: impl FnOnce() -> bool) {
        let clear_counters = |set: &_| _ = self.set_counters(set).inspect(|it| it.clear());
        self.sets.close_if(fd, &self.stacks, is_closed, clear_counters);
    }

    /// Asks the kernel whether `fd` was closed without libc, and if so forgets it.
    pub fn forget_if_stale(&self, fd: RawFd) {
        if let Some(mut socket) = self.stacks.find(fd) {
            socket.handle().catch_up_with_closes();
        } else if self.descriptors.is_tracked(fd) {
            self.close_set_if(fd, || !EpollSet::is_marked(fd));
        }
    }

    /// The kernel has given out `fd` again, so whatever had that number was closed without libc.
    pub fn forget_stale(&self, fd: RawFd) {
        if self.descriptors.is_tracked(fd) || hidden::contains(fd) {
            self.check_hidden_descriptors(fd);
        }
        if let Some(mut socket) = self.stacks.find(fd) {
            socket.handle().lose_descriptor(fd);
        } else if self.descriptors.is_tracked(fd) {
            self.closing(fd);
        }
    }

    /// A raw `close_range` does not spare Shunt's descriptors, and without them it has to retire.
    #[cold]
    fn check_hidden_descriptors(&self, reused: RawFd) {
        let frozen = Frozen::new(self);
        if !hidden::disown_closed(reused) {
            return;
        }
        if let Some(watcher) = self.host.get().and_then(|host| Pid::from_raw(host.watch().pid())) {
            // The watcher takes its closed channel for the program's death, and hands the
            // connections back from shared memory, which must not change meanwhile.
            sleep::until(WATCHER_EXIT_TIMEOUT, || test_kill_process(watcher) == Err(Errno::SRCH));
        }
        drop(frozen);
        tracing::warn!(
            "running on the kernel: the program closed Shunt's descriptors without libc"
        );
        self.retire(Reason::RawCalls);
    }

    /// The calling thread is about to get a descriptor table of its own.
    pub fn before_splitting_table(&self) {
        self.pause();
        // Shunt has one table for the process, which is no longer true if there is another thread.
        if thread_count() != Some(1) {
            self.retire(Reason::UnusualCall);
        }
        self.resume();
    }

    /// Serves `close_range`, sparing Shunt's own descriptors.
    pub fn close_range(&self, first: u32, last: u32, flags: u32) -> Result<()> {
        let close = |first: u32, last: u32| {
            let arguments = [first, last, flags].map(|it| it as usize);
            // SAFETY: the program asked for this, and the range holds none of Shunt's descriptors.
            unsafe { raw::syscall(libc::SYS_close_range, arguments) }.map(drop)
        };
        if flags & libc::CLOSE_RANGE_UNSHARE != 0 {
            self.before_splitting_table();
        }
        // Asking for an empty range first shows whether this kernel has the call at all.
        close(u32::MAX, u32::MAX)?;
        let close_untracked = |mut from: u32, last: u32| {
            // Nobody may open a hidden descriptor between the list being made and being used.
            let (_frozen, range) = (Frozen::new(self), from..=last);
            let hidden = hidden::numbers().into_iter().map(|fd| fd as u32);
            for spared in hidden.filter(|fd| range.contains(fd)) {
                if from < spared {
                    close(from, spared - 1)?;
                }
                from = spared + 1;
            }
            if from <= last { close(from, last) } else { Ok(()) }
        };
        // Closing a socket takes the kernel long, so no lock is held for that. No number is closed
        // twice, because another thread may have been given it in between.
        let mut from = first;
        for fd in self.descriptors.tracked(first, last) {
            self.stacks.let_waiters_in(fd);
            self.closing(fd);
            if from < fd as u32 {
                close_untracked(from, fd as u32 - 1)?;
            }
            if !hidden::contains(fd) {
                close(fd as u32, fd as u32)?;
            }
            from = fd as u32 + 1;
        }
        if from <= last { close_untracked(from, last) } else { Ok(()) }
    }

    /// Serves `closefrom`, sparing Shunt's own descriptors.
    pub fn close_from(&self, first: RawFd) {
        if self.close_range(first as u32, u32::MAX, 0).is_err() {
            for fd in open_descriptors().filter(|&fd| fd >= first && !hidden::contains(fd)) {
                self.closing(fd);
                // SAFETY: the program asked for this.
                let _ = unsafe { raw::close(fd) };
            }
        }
    }
}
