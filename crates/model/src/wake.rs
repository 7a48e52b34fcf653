//! The descriptor that a driver sleeps on.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{EventfdFlags, eventfd};
use shunt_device::wake;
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
        let signal = HiddenFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?;
        let set = wake::any_of(sources.iter().copied().chain([signal.as_fd()]))?;
        Ok(Self { set, signal, raised: false })
    }

    pub(crate) fn add(&self, source: BorrowedFd<'_>) -> Result<()> {
        wake::add(&self.set, source)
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
