//! Recognising bulk traffic by the sizes of a socket's calls to the kernel.

use crate::Direction;

/// In KiB. Calls this long gain more from the kernel's merged frames than from `xdp`.
const BULK_FOR_XDP: u8 = 8;
/// `packet` copies a long frame three times on its way in, where the kernel copies it once. That
/// outweighs the rest once a read takes more than one merged frame.
const BULK_FOR_PACKET: u8 = 65;

/// The KiB in the longest recent call each way, less one for each call since. An average would be
/// hidden by the short replies to long requests.
#[derive(Debug, Default)]
pub(crate) struct CallSizes {
    received: u8,
    sent: u8,
}

impl CallSizes {
    pub(crate) fn note(&mut self, direction: Direction, len: usize) {
        (self.received, self.sent) = (self.received.saturating_sub(1), self.sent.saturating_sub(1));
        let longest =
            if direction == Direction::Send { &mut self.sent } else { &mut self.received };
        *longest = u8::try_from(len / 1024).unwrap_or(u8::MAX).max(*longest);
    }

    pub(crate) fn are_bulk_for_xdp(&self) -> bool {
        self.received.max(self.sent) >= BULK_FOR_XDP
    }

    pub(crate) fn are_bulk_for_packet(&self) -> bool {
        self.received >= BULK_FOR_PACKET
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_requests_are_bulk_despite_short_replies_until_they_stop() {
        let mut sizes = CallSizes::default();
        for (len, is_bulk_for_packet) in [(16 << 10, false), (64 << 10, false), (240 << 10, true)] {
            sizes.note(Direction::Receive, len);
            sizes.note(Direction::Receive, 40);
            sizes.note(Direction::Send, 5);
            assert!(sizes.are_bulk_for_xdp());
            assert_eq!(sizes.are_bulk_for_packet(), is_bulk_for_packet);
        }

        (0..240).for_each(|_| sizes.note(Direction::Receive, 100));

        assert!(!sizes.are_bulk_for_xdp() && !sizes.are_bulk_for_packet());
    }
}
