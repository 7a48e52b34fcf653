//! Noticing an io_uring that was made without libc, as a statically linked liburing makes it.
//!
//! Shunt cannot read its submissions, so it might use an adopted socket at any time. Linux does not
//! announce a new ring, but the process's mappings show it. Reading them takes long, so the service
//! thread does it whenever their size changes, and a call only if an adoption cannot wait for that.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;

use shunt_stats::Reason;
use shunt_sys::Clock;
use shunt_sys::io_uring::Mapped;

use crate::{Host, SECOND};

/// Why the mappings are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    /// The service thread has found that they cover this many bytes.
    Routine(u64),
    /// A socket is about to be adopted after its warm-up.
    Adopting,
    /// The same for a socket without a warm-up, which a new ring may be about to use.
    Urgent,
}

impl Look {
    /// How long a reading that `took` so long serves.
    fn rest(self, took: u64) -> u64 {
        match self {
            Self::Routine(_) => 200 * took,
            Self::Adopting => (400 * took).max(SECOND / 4),
            Self::Urgent => 20 * took,
        }
    }
}

#[derive(Default)]
pub(super) struct IoUrings {
    /// The inodes of those that Shunt follows, by the descriptors that they were made with.
    seen: BTreeMap<RawFd, u64>,
    /// When the last reading was last known to hold, and how long it took.
    last_reading: Option<(u64, u64)>,
    /// The size of the mappings at the service thread's last reading.
    size: u64,
    /// Another ring that the last reading showed, by its inode.
    unseen: Option<(u64, UnseenRing)>,
}

impl IoUrings {
    fn needs_reading(&mut self, look: Look, now: u64) -> bool {
        let Some((at, took)) = &mut self.last_reading else { return true };
        if look == Look::Routine(self.size) && !matches!(self.unseen, Some((_, UnseenRing::New))) {
            *at = now;
            return false;
        }
        now >= *at + look.rest(*took)
    }

    fn note_reading(&mut self, look: Look, mappings: &[Mapped], (at, took): (u64, u64)) {
        self.last_reading = Some((at, took));
        if let Look::Routine(size) = look {
            self.size = size;
        }
        let seen: BTreeSet<_> = self.seen.values().collect();
        let unseen = mappings.iter().map(|it| it.inode).filter(|it| !seen.contains(it)).min();
        let is_lasting = unseen == self.unseen.map(|(inode, _)| inode);
        let age = if is_lasting { UnseenRing::Lasting } else { UnseenRing::New };
        self.unseen = unseen.map(|inode| (inode, age));
    }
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
        look: Look,
        mappings: impl FnOnce() -> Vec<Mapped>,
    ) -> Option<UnseenRing> {
        let now = Clock::exact();
        let is_due = self.state.lock().io_urings.needs_reading(look, now);
        let mappings = is_due.then(mappings);
        let rings = &mut self.state.lock().io_urings;
        if let Some(mappings) = &mappings {
            rings.note_reading(look, mappings, (now, Clock::exact() - now));
        }
        // Only the caller that has found a new ring acts on it.
        let age = rings.unseen.map(|(_, age)| age);
        age.filter(|&age| mappings.is_some() || age == UnseenRing::Lasting)
    }

    /// Fails if the last reading showed a ring that Shunt does not follow.
    pub(crate) fn check_no_io_uring(&self) -> Result<(), Reason> {
        self.state.lock().io_urings.unseen.map_or(Ok(()), |_| Err(Reason::AsyncIo))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOOK: u64 = 300;
    const TICK: u64 = SECOND / 10;

    fn read_at_start(mappings: &[Mapped]) -> IoUrings {
        let mut rings = IoUrings::default();
        assert!(rings.needs_reading(Look::Adopting, 0));
        rings.note_reading(Look::Routine(4096), mappings, (0, TOOK));
        rings
    }

    #[test]
    fn the_service_thread_spares_adoptions_the_reading() {
        let mut rings = read_at_start(&[]);

        for now in (1..20).map(|ticks| ticks * TICK) {
            assert!(!rings.needs_reading(Look::Adopting, now));
            assert!(!rings.needs_reading(Look::Routine(4096), now));
        }

        assert!(rings.needs_reading(Look::Urgent, 20 * TICK));
        assert!(rings.needs_reading(Look::Routine(8192), 20 * TICK));
        assert!(rings.needs_reading(Look::Adopting, 22 * TICK));
    }

    #[test]
    fn a_new_ring_is_looked_at_once_more() {
        let ring = [Mapped { address: 0, offset: 0, inode: 7 }];
        let mut rings = read_at_start(&ring);
        assert_eq!(rings.unseen, Some((7, UnseenRing::New)));

        assert!(rings.needs_reading(Look::Routine(4096), TICK));
        rings.note_reading(Look::Routine(4096), &ring, (TICK, TOOK));

        assert_eq!(rings.unseen, Some((7, UnseenRing::Lasting)));
        assert!(!rings.needs_reading(Look::Routine(4096), 2 * TICK));
    }
}
