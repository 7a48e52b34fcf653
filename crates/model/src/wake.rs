//! The descriptor that a driver sleeps on.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use shunt_sys::{HiddenFd, Result};

/// Readable when the card has raised an event, and when its port needs it stepped.
#[derive(Debug)]
pub(crate) struct Wake {
    set: HiddenFd,
    signal: HiddenFd,
    raised: bool,
}

impl Wake {
    pub(crate) fn new(sources: &[BorrowedFd<'_>]) -> Result<Self> {
        let set = HiddenFd::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        let signal = HiddenFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?;
        let wake = Self { set, signal, raised: false };
        sources.iter().chain([&wake.signal.as_fd()]).try_for_each(|source| wake.add(*source))?;
        Ok(wake)
    }

    pub(crate) fn add(&self, source: BorrowedFd<'_>) -> Result<()> {
        epoll::add(&self.set, source, EventData::new_u64(0), EventFlags::IN)
    }

    #[cold]
    pub(crate) fn raise(&mut self) {
        if !std::mem::replace(&mut self.raised, true) {
            // The counter never exceeds one, so this cannot fail.
            let _ = rustix::io::write(&self.signal, &1_u64.to_ne_bytes());
        }
    }

    pub(crate) fn lower(&mut self) {
        if std::mem::take(&mut self.raised) {
            let _ = rustix::io::read(&self.signal, &mut [0; 8]);
        }
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}
