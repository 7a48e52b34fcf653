//! Recognising bulk traffic by the sizes of a socket's calls to the kernel.

use shunt_settings::DeviceChoice;

use crate::Direction;

/// In KiB. Calls this long gain more from the kernel's merged frames than from `xdp`.
const BULK_FOR_XDP: u8 = 8;
/// `packet` copies a long frame three times on its way in, where the kernel copies it once. That
/// outweighs the rest once a read takes more than one merged frame.
const BULK_FOR_PACKET: u8 = 65;
/// `packet` copies a message once more than the kernel on its way out. A stream hides that behind
/// the receiver's work, but a message that awaits an answer is late by the whole copy.
const LONG_MESSAGE: u8 = 129;
/// Sends count as answered if there was a receive within this many calls.
const CALLS_PER_ANSWER: u8 = 16;

/// The KiB in the longest recent call each way, less one for each call since. An average would be
/// hidden by the short replies to long requests.
#[derive(Debug, Default)]
pub(crate) struct CallSizes {
    received: u8,
    sent: u8,
    /// Counts down from [`CALLS_PER_ANSWER`] with each send since the last receive.
    answer: u8,
}

impl CallSizes {
    #[inline]
    pub(crate) fn note(&mut self, direction: Direction, len: usize) {
        (self.received, self.sent) = (self.received.saturating_sub(1), self.sent.saturating_sub(1));
        let is_send = direction == Direction::Send;
        self.answer = if is_send { self.answer.saturating_sub(1) } else { CALLS_PER_ANSWER };
        let longest = if is_send { &mut self.sent } else { &mut self.received };
        *longest = u8::try_from(len / 1024).unwrap_or(u8::MAX).max(*longest);
    }

    pub(crate) fn are_bulk_for(&self, device: DeviceChoice) -> bool {
        match device {
            DeviceChoice::Xdp => self.received.max(self.sent) >= BULK_FOR_XDP,
            DeviceChoice::Packet => {
                self.received >= BULK_FOR_PACKET || self.sent >= LONG_MESSAGE && self.answer != 0
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use DeviceChoice::{Mlx5, Packet, Xdp};

    use super::*;

    #[test]
    fn long_requests_are_bulk_despite_short_replies_until_they_stop() {
        let mut sizes = CallSizes::default();
        for (len, is_bulk_for_packet) in [(16 << 10, false), (64 << 10, false), (240 << 10, true)] {
            sizes.note(Direction::Receive, len);
            sizes.note(Direction::Receive, 40);
            sizes.note(Direction::Send, 5);
            let verdicts = [Xdp, Packet, Mlx5].map(|it| sizes.are_bulk_for(it));
            assert_eq!(verdicts, [true, is_bulk_for_packet, false]);
        }

        (0..240).for_each(|_| sizes.note(Direction::Receive, 100));

        assert!(!sizes.are_bulk_for(Xdp) && !sizes.are_bulk_for(Packet));
    }

    #[test]
    fn long_sends_are_bulk_for_packet_only_while_they_are_answered() {
        let mut sizes = CallSizes::default();
        sizes.note(Direction::Send, 256 << 10);
        sizes.note(Direction::Receive, 5);
        assert!(sizes.are_bulk_for(Packet));

        (0..CALLS_PER_ANSWER).for_each(|_| sizes.note(Direction::Send, 256 << 10));

        assert!(!sizes.are_bulk_for(Packet));
    }
}
