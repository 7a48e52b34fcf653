//! Traffic that goes through the kernel in one direction of a socket.

use zerocopy::{FromBytes, IntoBytes};

use crate::cell::{Counter, ReasonCell, Text};
use crate::reason::Reason;

/// A direction is the kernel's once this many messages in a row have gone that way. A few are
/// normal, such as the first datagram to each new address.
const LONG_RUN: u64 = 8;

/// Why a socket's sends, or its receives, go through the kernel.
///
/// An adopted UDP socket chooses a path for each message, so its two directions can differ. Only
/// the kernel's path writes here, so that the fast path pays nothing.
#[derive(Clone, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Detour {
    reason: ReasonCell,
    cause: Text<28>,
    /// The direction's count of accelerated messages when the kernel last carried one.
    accelerated_then: Counter,
    /// The kernel's messages since the last accelerated one.
    run: Counter,
}

impl Detour {
    /// Records why a message, or the whole socket, takes the kernel's path. `cause` is the name of
    /// the option, flag or call, such as `MSG_MORE`, or is empty.
    pub fn note(&self, reason: Reason, cause: &str) {
        self.reason.set(reason);
        self.cause.set(cause);
    }

    /// Counts `messages` that the kernel carried for an adopted socket, when Shunt had carried
    /// `accelerated` in this direction.
    pub fn count(&self, messages: u32, accelerated: u64) {
        self.catch_up(accelerated);
        self.run.add(messages.into());
    }

    /// Forgets the kernel's messages, when the socket is adopted anew.
    pub fn end_run(&self) {
        self.run.set(0);
    }

    /// Ends the run if Shunt has carried a message since. A reader does this to its copy too.
    pub(crate) fn catch_up(&self, accelerated: u64) {
        if self.accelerated_then.get() != accelerated {
            self.accelerated_then.set(accelerated);
            self.end_run();
        }
    }

    /// Whether the direction's traffic goes through the kernel now, in a reader's copy.
    pub fn is_taken(&self) -> bool {
        let has_never_bypassed = self.is_lasting() && self.accelerated_then.get() == 0;
        self.run.get() >= if has_never_bypassed { 1 } else { LONG_RUN }
    }

    /// Whether a reason has been noted that does not pass by itself.
    pub fn is_lasting(&self) -> bool {
        !matches!(self.reason(), None | Some(Reason::WarmingUp | Reason::Opening | Reason::Busy))
    }

    /// The reason that was noted last.
    pub fn reason(&self) -> Option<Reason> {
        self.reason.get()
    }

    /// The option, flag or call that was noted with it.
    pub fn cause(&self) -> Option<String> {
        Some(self.cause.get()).filter(|cause| !cause.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_run_of_the_kernel_s_messages_is_a_detour_until_shunt_carries_one() {
        let detour = Detour::new_zeroed();
        detour.note(Reason::UnusualCall, "MSG_MORE");
        (0..100).for_each(|accelerated| detour.count(1, accelerated));
        assert!(!detour.is_taken());

        detour.count(LONG_RUN as u32, 100);
        detour.catch_up(100);
        assert!(detour.is_taken());

        detour.catch_up(101);
        assert_eq!((detour.is_taken(), detour.cause()), (false, Some("MSG_MORE".into())));
    }

    #[test]
    fn one_refused_message_is_enough_if_none_was_ever_accelerated() {
        for (reason, is_taken) in [(Reason::WarmingUp, false), (Reason::Loopback, true)] {
            let detour = Detour::new_zeroed();
            detour.note(reason, "");
            detour.count(1, 0);
            assert_eq!(detour.is_taken(), is_taken);
        }
    }
}
