//! The value of `SO_TIMESTAMPING`.

use std::os::fd::BorrowedFd;

use libc::SOL_SOCKET;
use shunt_sys::option;

pub(crate) const HARDWARE: u32 = libc::SOF_TIMESTAMPING_TX_HARDWARE;
pub(crate) const SOFTWARE: u32 = libc::SOF_TIMESTAMPING_TX_SOFTWARE;
pub(crate) const SCHEDULED: u32 = libc::SOF_TIMESTAMPING_TX_SCHED;
pub(crate) const ACKNOWLEDGED: u32 = libc::SOF_TIMESTAMPING_TX_ACK;
/// No Ethernet driver makes this stamp, and nor does Shunt.
const COMPLETED: u32 = 1 << 18;
/// The flags that ask for a stamp of what is sent.
const SENDING: u32 = HARDWARE | SOFTWARE | SCHEDULED | ACKNOWLEDGED | COMPLETED;

pub(crate) const NUMBERED: u32 = libc::SOF_TIMESTAMPING_OPT_ID;
pub(crate) const NUMBERED_FROM_WRITE: u32 = 1 << 16;
pub(super) const WITHOUT_PACKET: u32 = libc::SOF_TIMESTAMPING_OPT_TSONLY;
pub(super) const WITH_IP_MESSAGES: u32 = libc::SOF_TIMESTAMPING_OPT_CMSG;
pub(super) const BOTH_CLOCKS: u32 = libc::SOF_TIMESTAMPING_OPT_TX_SWHW;
pub(super) const WITH_STATISTICS: u32 = libc::SOF_TIMESTAMPING_OPT_STATS;
pub(super) const ON_VIRTUAL_CLOCK: u32 = 1 << 15;

/// A set of `SOF_TIMESTAMPING_*` flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags(pub(crate) u32);

impl Flags {
    pub(crate) fn read(fd: BorrowedFd<'_>) -> Self {
        Self(option::get(fd, SOL_SOCKET, libc::SO_TIMESTAMPING).unwrap_or(0) as u32)
    }

    #[inline]
    pub(crate) fn has(self, any: u32) -> bool {
        self.0 & any != 0
    }

    /// Those of the flags that ask for a stamp of what is sent.
    #[inline]
    pub(crate) fn sending(self) -> u32 {
        self.0 & SENDING
    }

    /// Whether a datagram that is sent with these flags is stamped. It has no acknowledgement.
    #[inline]
    pub(crate) fn stamps_datagram(self) -> bool {
        self.has(SENDING & !ACKNOWLEDGED)
    }

    /// The flags of a send that has this control message, if it is a valid `SO_TIMESTAMPING`.
    pub(crate) fn with_message(self, (level, kind, value): (i32, i32, &[u8])) -> Option<Self> {
        let asked = u32::from_ne_bytes(value.try_into().ok()?);
        let is_valid =
            (level, kind) == (SOL_SOCKET, libc::SO_TIMESTAMPING) && asked & !SENDING == 0;
        is_valid.then_some(Self(self.0 & !SENDING | asked))
    }
}
