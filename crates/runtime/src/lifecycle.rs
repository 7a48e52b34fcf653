//! Descriptors coming, being copied and going.

mod audit;

use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Pid, test_kill_process};
use shunt_sockets::{EpollSet, Occasion, Origin, Transport};
use shunt_stats::Reason;
use shunt_sys::{Errno, Result, hidden, raw};

use crate::descriptors::{Place, SET_LIMIT};
use crate::nap;
use crate::process::Process;
use crate::status::thread_count;
use crate::thread::Thread;

const WATCHER_PATIENCE: Duration = Duration::from_millis(500);

impl Process {
    /// `socket` has returned `fd`.
    pub fn socket_created(&'static self, fd: RawFd, domain: i32, kind: i32, protocol: i32) {
        self.forget_stale(fd);
        if let Some(transport) = Transport::of(domain, kind, protocol) {
            self.track(fd, transport, Origin::Created);
        }
    }

    /// `accept` on `listener` has returned `fd`.
    pub fn accepted(&'static self, thread: &Thread, listener: RawFd, fd: RawFd) {
        self.forget_stale(fd);
        let inheritance = match self.lock(listener) {
            Some(listener) => Some(listener.stack.inheritance(listener.id)),
            // The listener was inherited or passed in, but its connections are this process's alone.
            None if self.retired.load(Relaxed) => None,
            None => Transport::ask(raw::program_fd(fd).as_fd())
                .map(|transport| (transport, Origin::Accepted(None))),
        };
        if let Some((transport, origin)) = inheritance {
            self.track(fd, transport, origin);
            self.adopt_if_due(thread, fd, Occasion::Named);
        }
    }

    /// `bind` or `connect` has given `fd` new addresses.
    pub fn renamed(&'static self, thread: &Thread, fd: RawFd) {
        let port = self.lock(fd).and_then(|mut socket| socket.stack.renamed(socket.id));
        if let Some(port) = port {
            self.stacks().for_each(|stack| stack.lock().reconsider_port(port));
        }
        self.adopt_if_due(thread, fd, Occasion::Named);
    }

    pub(crate) fn track(&'static self, fd: RawFd, transport: Transport, origin: Origin) {
        if self.descriptors.has_room_for(fd) && !self.retired.load(Relaxed) {
            self.host().probe_devices();
            let mut stack = self.open_stack(0).lock();
            if let Some(id) = stack.open(fd, transport, origin) {
                let must_opt_in =
                    origin == Origin::Created && self.host().settings().vma_options.opt_in;
                (self.current_thread)()
                    .preference()
                    .or(must_opt_in.then_some(false))
                    .inspect(|&accelerated| stack.prefer(id, accelerated));
                self.descriptors.put_socket(fd, Place { stack: 0, id });
            }
        }
    }

    /// `epoll_create` has returned `fd`.
    pub fn set_created(&'static self, fd: RawFd) {
        self.forget_stale(fd);
        if !self.descriptors.has_room_for(fd) || self.retired.load(Relaxed) {
            return;
        }
        if EpollSet::mark(fd).is_err() {
            return;
        }
        let mut registry = self.registry.lock();
        let index = registry.sets.len();
        let set = match registry.idle_sets.pop() {
            Some(set) => set,
            None if index < SET_LIMIT => {
                let set = self.descriptors.sets[index].install(EpollSet::new(index));
                registry.sets.push(set);
                set
            }
            None => return,
        };
        set.add_descriptor(fd);
        self.descriptors.put_set(fd, set);
    }

    /// The program is about to close `fd`.
    pub fn closing(&self, fd: RawFd) {
        if let Some(mut socket) = self.find(fd) {
            self.descriptors.clear(fd);
            socket.stack.remove_descriptor(socket.id, fd);
        } else {
            self.forget_set_if(fd, || true);
        }
    }

    /// Stops tracking the set behind `fd`. `is_closed` is asked while the number cannot be tracked anew.
    fn forget_set_if(&self, fd: RawFd, is_closed: impl FnOnce() -> bool) {
        let mut registry = self.registry.lock();
        let Some(set) = self.descriptors.set(fd).filter(|_| is_closed()) else { return };
        self.descriptors.clear(fd);
        // With the stacks locked, none of them is using the number that is about to close.
        let mut stacks: Vec<_> = self.stacks().map(|stack| stack.lock()).collect();
        if set.remove_descriptor(fd) {
            stacks.iter_mut().for_each(|stack| stack.forget_set(set));
            set.reset();
            self.set_counters(set).inspect(|counters| counters.clear());
            registry.idle_sets.push(set);
        }
    }

    /// The kernel has given out `fd` again, so whatever had that number was closed out of sight.
    pub fn forget_stale(&self, fd: RawFd) {
        if self.descriptors.is_tracked(fd) || hidden::contains(fd) {
            self.check_own_descriptors(fd);
        }
        if let Some(mut socket) = self.find(fd) {
            socket.stack.lose_descriptor(socket.id, fd);
        } else if self.descriptors.is_tracked(fd) {
            self.closing(fd);
        }
    }

    /// A raw `close_range` does not spare Shunt's descriptors, and without them it has to retire.
    #[cold]
    fn check_own_descriptors(&self, reused: RawFd) {
        let has_lost_any = self.with_own_descriptors_still(|| {
            let has_lost_any = hidden::disown_closed(reused);
            if has_lost_any
                && let Some(watcher) =
                    self.host.get().and_then(|host| Pid::from_raw(host.watcher_pid()))
            {
                // It has taken its closed channel for the program's death, and is handing the
                // connections back from memory that must stay as it is meanwhile.
                nap::until(WATCHER_PATIENCE, || test_kill_process(watcher) == Err(Errno::SRCH));
            }
            has_lost_any
        });
        if has_lost_any {
            tracing::warn!(
                "running on the kernel: the program closed Shunt's descriptors without libc"
            );
            self.retire(Reason::RawCalls);
        }
    }

    /// Asks the kernel whether `fd` was closed out of sight, and if so forgets it.
    pub fn forget_if_stale(&self, fd: RawFd) {
        if let Some(mut socket) = self.find(fd) {
            socket.stack.catch_up_with_closes(socket.id);
        } else if self.descriptors.is_tracked(fd) {
            self.forget_set_if(fd, || !EpollSet::is_marked(fd));
        }
    }

    /// Runs `work` while no thread can `fork`.
    pub fn without_forking<T>(&self, work: impl FnOnce() -> T) -> T {
        let _registry = self.registry.lock();
        work()
    }

    /// `copy` has become a copy of `fd`.
    pub fn duplicated(&self, fd: RawFd, copy: RawFd) {
        self.forget_stale(copy);
        self.forget_if_stale(fd);
        if !self.descriptors.has_room_for(copy) {
            self.export(fd, Reason::NoResources);
        } else if let Some(mut socket) = self.find(fd) {
            socket.stack.add_descriptor(socket.id, copy);
            self.descriptors.put_socket(copy, socket.place());
            drop(socket);
            if copy <= libc::STDERR_FILENO {
                self.export(copy, Reason::Stdio);
            }
        } else {
            let _registry = self.registry.lock();
            if let Some(set) = self.descriptors.set(fd) {
                set.add_descriptor(copy);
                self.descriptors.put_set(copy, set);
            }
        }
    }

    /// `pidfd_getfd` has made `copy` from the `fd` of some process, which may be this one.
    pub fn fetched(&self, fd: RawFd, copy: RawFd) {
        let file = |fd| rustix::fs::fstat(raw::program_fd(fd)).map(|it| (it.st_dev, it.st_ino));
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
        rustix::io::fcntl_getfd(raw::program_fd(fd))?;
        if hidden::contains(target) {
            self.vacate(target)?;
            // The kernel looks a sleeper's descriptors up again each time that it wakes.
            self.rouse_sleepers();
        }
        self.closing(target);
        Ok(())
    }

    fn vacate(&self, fd: RawFd) -> Result<()> {
        self.with_own_descriptors_still(|| hidden::vacate(fd))
    }

    /// The calling thread is about to get a descriptor table of its own.
    pub fn before_splitting_table(&self) {
        // Shunt has one table for the process, which is no longer true if there is another thread.
        self.pause();
        if thread_count() != Some(1) {
            self.retire(Reason::UnusualCall);
        }
        self.resume();
    }

    /// Serves `close_range`, sparing Shunt's own descriptors.
    pub fn close_range(&self, first: u32, last: u32, flags: u32) -> Result<()> {
        let close = |first: u32, last: u32| {
            // SAFETY: the program asked for this, and the range holds none of Shunt's descriptors.
            unsafe {
                raw::syscall(libc::SYS_close_range, [first as usize, last as usize, flags as usize])
            }
        };
        if flags & libc::CLOSE_RANGE_UNSHARE != 0 {
            self.before_splitting_table();
        }
        // Asking for an empty range first shows whether this kernel has the call at all.
        close(u32::MAX, u32::MAX)?;
        self.descriptors.tracked(first, last).for_each(|fd| self.closing(fd));
        // Nobody may open a hidden descriptor between the list being made and being used.
        let _gate = self.service.gate.lock();
        let _registry = self.registry.lock();
        let _stacks: Vec<_> = self.stacks().map(|stack| stack.lock()).collect();
        let mut from = first;
        for spared in hidden::numbers()
            .into_iter()
            .map(|fd| fd as u32)
            .filter(|fd| (first..=last).contains(fd))
        {
            if from < spared {
                close(from, spared - 1)?;
            }
            from = spared + 1;
        }
        if from <= last { close(from, last).map(drop) } else { Ok(()) }
    }

    /// Serves `closefrom`, sparing Shunt's own descriptors.
    pub fn close_from(&self, first: RawFd) {
        if self.close_range(first as u32, u32::MAX, 0).is_ok() {
            return;
        }
        let open = shunt_sys::file::list("/proc/self/fd").unwrap_or_default();
        for fd in open
            .iter()
            .filter_map(|name| name.parse().ok())
            .filter(|&fd| fd >= first && !hidden::contains(fd))
        {
            self.closing(fd);
            // SAFETY: the program asked for this.
            let _ = unsafe { raw::close(fd) };
        }
    }
}
