//! Sockets and epoll sets that have crossed a `fork`, or that a spawned program may have inherited.

mod arrival;
mod crowd;
mod holders;
mod inheritance;
mod record;
pub(crate) mod terms;

use std::sync::atomic::Ordering::SeqCst;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{Timespec, nanosleep};
use shunt_stats::Reason;
use shunt_sys::{Errno, Transient};

pub use self::arrival::Arrival;
pub(crate) use self::crowd::RunQueue;
pub(crate) use self::holders::Holders;
pub use self::inheritance::{Heirs, Identity, Inheritance};
pub(crate) use self::record::{Family, Share};
use crate::Host;
use crate::readiness::kernel_events;

const OWNER_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

/// A socket that another process has adopted, and has been asked to hand back.
#[derive(Debug)]
pub struct OwnedElsewhere(Share);

impl OwnedElsewhere {
    /// Returns once the owner, or after its death its watcher, has handed the socket back. The
    /// first holder to learn of such a death gets `true`.
    pub fn await_hand_back(self) -> bool {
        let record = self.0.record();
        while let owner @ 1.. = record.owner.load(SeqCst) {
            if has_ended(owner)
                && has_ended(record.watcher.load(SeqCst))
                && record.owner.compare_exchange(owner, 0, SeqCst, SeqCst).is_ok()
            {
                return true;
            }
            // libc's sleeps are cancellation points.
            let _ = nanosleep(&OWNER_NAP);
        }
        false
    }
}

/// A zombie has ended too.
fn has_ended(pid: i32) -> bool {
    match Pid::from_raw(pid).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Some(Ok(process)) => kernel_events(Transient::from(process), libc::POLLIN as u32) != 0,
        Some(Err(error)) => error == Errno::SRCH,
        None => true,
    }
}

/// Hands out records for one `fork` or one spawn.
pub struct Sharing {
    host: &'static Host,
}

impl Sharing {
    /// Maps nothing until a record is needed.
    pub fn new(host: &'static Host) -> Self {
        Self { host }
    }

    /// The parent is about to exit, so it is nobody's fellow user.
    pub(crate) fn parent_is_leaving(&self) -> bool {
        self.host.stopped() == Some(Reason::Exiting)
    }

    pub(crate) fn record(&self) -> Option<Share> {
        self.host.family()?.record()
    }
}
