//! The descriptor on which a program sleeps until a ring may have something for it.
//!
//! It is an epoll set. It holds the rings, the kernel's side of each socket that asked, and a waker
//! for what another thread takes from the rings. A process has one, whatever its number of rings.

use std::os::fd::{AsFd, AsRawFd, IntoRawFd, RawFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags};
use shunt_device::wake;
use shunt_interpose::PROCESS;
use shunt_sockets::{SleepList, Waker, poll_now};
use shunt_sys::{Errno, HiddenFd, Result, raw};

use crate::backlog::Backlog;

/// The process's extension. Its functions must be called inside Shunt.
pub(crate) struct RingDescriptor {
    set: HiddenFd,
    waker: &'static Waker,
    /// SocketXtreme's epoll set, which is an ordinary descriptor, as libvma's own are.
    completion_set: Option<RawFd>,
    backlog: Backlog,
}

impl RingDescriptor {
    /// Returns the descriptor, which from now on turns readable for the socket `fd` too.
    pub(crate) fn subscribe(fd: RawFd) -> Result<RawFd> {
        // Claiming the socket may wait for another process, so it comes before any lock.
        PROCESS.stacks().lock(fd).ok_or(Errno::INVAL)?;
        let mut extension = PROCESS.extension();
        let ring = match &mut *extension {
            Some(ring) => ring,
            none => none.insert(Box::new(Self::open()?)),
        };
        let ring: &Self = ring.downcast_ref().ok_or(Errno::INVAL)?;
        let mut socket = PROCESS.stacks().find(fd).ok_or(Errno::INVAL)?;
        ring.watch(fd)?;
        socket.handle().view().into_iter().for_each(|mut it| it.subscribe(ring.waker));
        ring.waker.wake();
        Ok(ring.set.as_raw_fd())
    }

    /// The epoll set behind the completions of the ring descriptor `fd`.
    pub(crate) fn completion_set(fd: RawFd) -> Result<RawFd> {
        let mut created = None;
        let set = Self::with(fd, |ring| {
            if ring.completion_set.is_none() {
                created = Some(epoll::create(CreateFlags::CLOEXEC)?.into_raw_fd());
                ring.completion_set = created;
            }
            ring.completion_set.ok_or(Errno::BADFD)
        });
        created.inspect(|&set| PROCESS.set_created(set));
        set
    }

    pub(crate) fn with_backlog<T>(work: impl FnOnce(&mut Backlog) -> T) -> Option<T> {
        Some(work(&mut PROCESS.extension().as_mut()?.downcast_mut::<Self>()?.backlog))
    }

    /// Readies the ring descriptor `fd` for a sleep. Returns false if there is something to read.
    pub(crate) fn arm(fd: RawFd) -> Result<bool> {
        Self::with(fd, |ring| {
            let mut sleep = SleepList::new(ring.waker);
            // With this one entry, the call fails only for a signal, which leaves the waker as it is.
            let _ = poll_now(sleep.entries());
            sleep.consume_wake_up();
            let mut quiet = ring.backlog.waiting() == 0;
            for stack in PROCESS.stacks().iter() {
                let mut is_subscribed = false;
                shunt_runtime::each_socket_in(stack, |mut socket| {
                    let has_input = socket.has_input_for(ring.waker);
                    is_subscribed |= has_input.is_some();
                    quiet &= has_input != Some(true);
                });
                if is_subscribed {
                    let (mut stack, listed) = (stack.lock(), sleep.entries().len());
                    stack.arm(&mut sleep);
                    quiet &= sleep.entries()[listed..].iter().all(|it| ring.watch(it.fd).is_ok());
                }
            }
            // Whatever has come since its socket was visited has woken the waker.
            quiet &= !ring.waker.is_signalled();
            quiet &= sleep.longest() != Some(Duration::ZERO);
            if !quiet {
                // Another thread may be asleep on the descriptor.
                ring.waker.wake();
            }
            Ok(quiet)
        })
    }

    fn with<T>(fd: RawFd, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut extension = PROCESS.extension();
        let ring = extension.as_mut().and_then(|ring| ring.downcast_mut::<Self>());
        work(ring.filter(|ring| ring.set.as_raw_fd() == fd).ok_or(Errno::BADFD)?)
    }

    fn open() -> Result<Self> {
        let set = HiddenFd::shown(epoll::create(CreateFlags::CLOEXEC)?)?;
        let waker = Waker::open().ok_or(Errno::MFILE)?;
        let ring = Self { set, waker, completion_set: None, backlog: Backlog::default() };
        ring.watch(SleepList::new(waker).entries()[0].fd)?;
        // Until it is first armed, it says that there may be something to read.
        waker.wake();
        Ok(ring)
    }

    fn watch(&self, fd: RawFd) -> Result<()> {
        wake::add(&self.set, raw::program_fd(fd).as_fd())
    }
}
