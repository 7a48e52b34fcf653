//! Why an adopted UDP socket's messages go through the kernel, for each direction.

use shunt_stats::Reason;

use crate::Direction;
use crate::socket::{Culprit, Socket};

/// Why one message goes through the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cause {
    pub(super) reason: Reason,
    culprit: Option<Culprit>,
}

impl Cause {
    /// The kernel has not sent to the datagram's address yet.
    pub(super) const NEW_DESTINATION: Self =
        Self { reason: Reason::WarmingUp, culprit: Some(Culprit::Named("a new destination")) };
    /// The message has more datagrams than its device's queue can take at once.
    pub(super) const SHORT_QUEUE: Self =
        Self { reason: Reason::NoResources, culprit: Some(Culprit::Named("SHUNT_SEND_QUEUE")) };
}

impl From<Reason> for Cause {
    fn from(reason: Reason) -> Self {
        Self { reason, culprit: None }
    }
}

impl From<Culprit> for Cause {
    fn from(culprit: Culprit) -> Self {
        Self { reason: Reason::UnusualCall, culprit: Some(culprit) }
    }
}

/// The causes that the socket's counters show.
#[derive(Debug, Default)]
pub(super) struct Detours([Option<Cause>; 2]);

impl Detours {
    /// A message goes through the kernel. Returns whether its cause differs from the last one's.
    pub(super) fn note(&mut self, direction: Direction, cause: Cause, socket: &Socket) -> bool {
        let is_new = self.0[direction as usize].replace(cause) != Some(cause);
        if is_new {
            let name = cause.culprit.map(|culprit| culprit.to_string()).unwrap_or_default();
            socket.counters.detour(direction).note(cause.reason, &name);
        }
        is_new
    }
}
