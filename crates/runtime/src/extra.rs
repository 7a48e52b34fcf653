//! The parts of libvma's extra API that concern the whole process.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::epoll;
use shunt_sockets::{SleepList, Waker, poll_now};
use shunt_sys::{Errno, HiddenFd, Result, raw};

use crate::process::Process;
use crate::thread::Thread;

/// What a program sleeps on: an epoll set of the rings, of the kernel's side of each socket that
/// asked, and of a waker for what another thread takes from the rings.
pub(crate) struct RingDescriptor {
    set: HiddenFd,
    waker: &'static Waker,
    /// SocketXtreme's epoll set, which is an ordinary descriptor, as libvma's own are.
    completion_set: Option<RawFd>,
    backlog: Backlog,
}

/// The sockets that may have a completion, in turn, with their epoll events.
#[derive(Debug, Default)]
pub struct Backlog {
    turns: VecDeque<RawFd>,
    /// By descriptor; 0 for one that is not waiting.
    events: Vec<u32>,
}

impl Backlog {
    /// Adds to a socket's events, which are not 0. It gets a turn unless it has one.
    pub fn add(&mut self, fd: RawFd, events: u32) {
        let index = fd as usize;
        self.events.resize(self.events.len().max(index + 1), 0);
        if self.events[index] == 0 {
            self.turns.push_back(fd);
        }
        self.events[index] |= events;
    }

    /// The socket whose turn it is.
    pub fn take(&mut self) -> Option<(RawFd, u32)> {
        self.turns.pop_front().map(|fd| (fd, std::mem::take(&mut self.events[fd as usize])))
    }

    /// How many sockets wait.
    pub fn waiting(&self) -> usize {
        self.turns.len()
    }
}

impl RingDescriptor {
    fn open() -> Result<Self> {
        let set = HiddenFd::shown(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
        let descriptor = Self {
            set,
            waker: Waker::open().ok_or(Errno::MFILE)?,
            completion_set: None,
            backlog: Backlog::default(),
        };
        descriptor.watch(SleepList::new(descriptor.waker).entries()[0].fd)?;
        // Until it is first armed, it says that there may be something to read.
        descriptor.waker.wake();
        Ok(descriptor)
    }

    fn watch(&self, fd: RawFd) -> Result<()> {
        match epoll::add(
            &self.set,
            raw::program_fd(fd),
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN,
        ) {
            Err(Errno::EXIST) => Ok(()),
            result => result,
        }
    }
}

impl Thread {
    /// Chooses whether the sockets that this thread makes from now on are accelerated.
    pub fn prefer(&self, accelerated: bool) {
        self.preference.store(1 + u8::from(accelerated), Relaxed);
    }

    pub(crate) fn preference(&self) -> Option<bool> {
        self.preference.load(Relaxed).checked_sub(1).map(|accelerated| accelerated != 0)
    }
}

impl Process {
    /// Puts a rule before all others, for sockets that are bound or connected from now on.
    pub fn add_rule(&'static self, line: &str) -> Result<()> {
        self.host().with_rules(|rules| rules.add(line)).map_err(|error| {
            tracing::warn!("add_conf_rule: {error}");
            Errno::INVAL
        })
    }

    /// The descriptor that turns readable when the socket `fd` may have something to read.
    pub fn ring_descriptor(&self, fd: RawFd) -> Result<RawFd> {
        // Claiming the socket may wait for another process, so it comes before any lock.
        self.lock(fd).ok_or(Errno::INVAL)?;
        let mut registry = self.registry.lock();
        let ring = match &mut registry.ring_descriptor {
            Some(ring) => ring,
            none => none.insert(RingDescriptor::open()?),
        };
        let mut socket = self.find(fd).ok_or(Errno::INVAL)?;
        ring.watch(fd)?;
        socket.stack.subscribe(socket.id, ring.waker);
        ring.waker.wake();
        Ok(ring.set.as_raw_fd())
    }

    /// Whether `VMA_SOCKETXTREME` is on.
    pub fn offers_completions(&'static self) -> bool {
        self.host().settings().vma_options.completions
    }

    /// The epoll set behind the completions of the ring descriptor `fd`.
    pub fn completion_set(&'static self, fd: RawFd) -> Result<RawFd> {
        let mut registry = self.registry.lock();
        let ring = registry.ring_descriptor.as_mut().filter(|ring| ring.set.as_raw_fd() == fd);
        let slot = &mut ring.ok_or(Errno::BADFD)?.completion_set;
        if let Some(set) = *slot {
            return Ok(set);
        }
        let set = *slot.insert(epoll::create(epoll::CreateFlags::CLOEXEC)?.into_raw_fd());
        drop(registry);
        self.set_created(set);
        Ok(set)
    }

    /// Runs `work` on the sockets that may have a completion.
    pub fn with_backlog<T>(&self, work: impl FnOnce(&mut Backlog) -> T) -> Option<T> {
        self.registry.lock().ring_descriptor.as_mut().map(|ring| work(&mut ring.backlog))
    }

    /// Readies the ring descriptor for a sleep. Returns false if there is something to read first.
    pub fn arm_ring_descriptor(&self, fd: RawFd) -> Result<bool> {
        let registry = self.registry.lock();
        let ring = registry
            .ring_descriptor
            .as_ref()
            .filter(|ring| ring.set.as_raw_fd() == fd)
            .ok_or(Errno::BADFD)?;
        let mut sleep = SleepList::new(ring.waker);
        // With this one entry, the call fails only for a signal, which leaves the waker as it is.
        let _ = poll_now(sleep.entries());
        sleep.consume_wake_up();
        let mut quiet = ring.backlog.turns.is_empty();
        for stack in self.stacks() {
            let (mut stack, listed) = (stack.lock(), sleep.entries().len());
            quiet &= stack.arm_for(ring.waker, &mut sleep);
            quiet &= sleep.entries()[listed..].iter().all(|entry| ring.watch(entry.fd).is_ok());
        }
        quiet &= sleep.longest() != Some(Duration::ZERO);
        if !quiet {
            // Another thread may be asleep on the descriptor.
            ring.waker.wake();
        }
        Ok(quiet)
    }

    /// The socket with a receive callback that `set` reports as `data`, and its events there.
    pub fn screened_member(&self, set: RawFd, data: u64) -> Option<(RawFd, u32)> {
        let set = self.descriptors.set(set)?;
        // Most programs use the descriptor as the data.
        let guess = self
            .find(data as RawFd)
            .and_then(|socket| socket.stack.screened_as(socket.id, set, data));
        guess.or_else(|| self.stacks().find_map(|stack| stack.lock().find_screened(set, data)))
    }

    /// A line about each socket, or only about `fd`.
    pub fn describe(&self, fd: Option<RawFd>) -> Vec<String> {
        self.stacks().flat_map(|stack| stack.lock().describe(fd).collect::<Vec<_>>()).collect()
    }
}
