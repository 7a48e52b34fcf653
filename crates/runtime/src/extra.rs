//! The parts of libvma's extra API that concern the whole process.

use std::os::fd::{AsRawFd, RawFd};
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
}

impl RingDescriptor {
    fn open() -> Result<Self> {
        let set = HiddenFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
        let descriptor = Self { set, waker: Waker::open().ok_or(Errno::MFILE)? };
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
        let mut quiet = true;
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
