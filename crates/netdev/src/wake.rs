//! One descriptor to sleep on for several sockets.

use std::os::fd::BorrowedFd;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use shunt_sys::{Errno, HiddenFd};

use crate::OpenError;
use crate::error::Step;

/// A descriptor that is readable while any of `sockets` is.
pub(crate) fn any_of<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
) -> Result<HiddenFd, OpenError> {
    let set =
        epoll::create(CreateFlags::CLOEXEC).and_then(HiddenFd::new).step("create an epoll set")?;
    for socket in sockets {
        add(&set, socket)?;
    }
    Ok(set)
}

/// Adds a socket to what [`any_of`] returned, unless it is there.
pub(crate) fn add(set: &HiddenFd, socket: BorrowedFd<'_>) -> Result<(), OpenError> {
    match epoll::add(set, socket, EventData::new_u64(0), EventFlags::IN) {
        Err(Errno::EXIST) => Ok(()),
        added => added.step("watch a socket"),
    }
}
