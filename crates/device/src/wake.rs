//! One descriptor to sleep on for several.

use std::os::fd::BorrowedFd;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use shunt_sys::{Errno, HiddenFd, Result};

/// An epoll set that is readable while any of `sources` is.
pub fn any_of<'a>(sources: impl IntoIterator<Item = BorrowedFd<'a>>) -> Result<HiddenFd> {
    let set = HiddenFd::new(epoll::create(CreateFlags::CLOEXEC)?)?;
    sources.into_iter().try_for_each(|source| add(&set, source)).map(|()| set)
}

/// Adds a source to such a set, unless it is there already.
pub fn add(set: &HiddenFd, source: BorrowedFd<'_>) -> Result<()> {
    match epoll::add(set, source, EventData::new_u64(0), EventFlags::IN) {
        Err(Errno::EXIST) => Ok(()),
        added => added,
    }
}
