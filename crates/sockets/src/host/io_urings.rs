//! Noticing an io_uring that was made without libc, as a statically linked liburing makes it.
//!
//! Shunt cannot read its submissions, so it might use an adopted socket at any time. Linux does not
//! announce a new ring, but the process's mappings show it. They are read before an adoption.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;

use shunt_stats::Reason;
use shunt_sys::Clock;
use shunt_sys::io_uring::Mapped;

use crate::{Host, SECOND};

/// A reading serves for this many times as long as it took, and for this long at least.
const REST: (u64, u64) = (200, SECOND / 10);
/// The same for a socket without a warm-up, which a new ring may be about to use.
const URGENT_REST: (u64, u64) = (20, 0);

#[derive(Default)]
pub(super) struct IoUrings {
    /// The inodes of those that Shunt follows, by the descriptors that they were made with.
    seen: BTreeMap<RawFd, u64>,
    /// When the last reading began, and how long it took.
    last_reading: Option<(u64, u64)>,
    /// The inode of another ring that it showed.
    unseen: Option<u64>,
}

/// A ring that Shunt does not follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnseenRing {
    /// It may be one that another thread is just making through liburing.
    New,
    /// The previous reading showed it too.
    Lasting,
}

impl Host {
    /// The program has made an io_uring whose submissions Shunt reads.
    pub fn note_io_uring(&self, fd: RawFd, inode: u64) {
        self.state.lock().io_urings.seen.insert(fd, inode);
    }

    /// Looks among the process's `mappings`, unless that was done a moment ago. The caller holds no
    /// lock.
    pub fn find_unseen_io_uring(
        &self,
        is_urgent: bool,
        mappings: impl FnOnce() -> Vec<Mapped>,
    ) -> Option<UnseenRing> {
        let (now, (factor, least)) = (Clock::exact(), if is_urgent { URGENT_REST } else { REST });
        let last_reading = self.state.lock().io_urings.last_reading;
        if last_reading.is_some_and(|(at, took)| now < at + least.max(factor * took)) {
            return None;
        }
        let mappings = mappings();
        let rings = &mut self.state.lock().io_urings;
        rings.last_reading = Some((now, Clock::exact() - now));
        let seen: BTreeSet<_> = rings.seen.values().collect();
        let unseen = mappings.iter().map(|it| it.inode).filter(|it| !seen.contains(it)).min();
        let earlier = std::mem::replace(&mut rings.unseen, unseen);
        unseen.map(|_| if unseen == earlier { UnseenRing::Lasting } else { UnseenRing::New })
    }

    /// Fails if the last reading showed a ring that Shunt does not follow.
    pub(crate) fn check_no_io_uring(&self) -> Result<(), Reason> {
        self.state.lock().io_urings.unseen.map_or(Ok(()), |_| Err(Reason::AsyncIo))
    }
}
