//! Sending one message as several datagrams, as `UDP_SEGMENT` asks.

use shunt_device::{Doorbell, MOST_DATAGRAM_SEGMENTS, SendError};
use shunt_ring::{Headers, Ring, UDP_HEADER_LEN};
use shunt_sys::Clock;

use super::destinations::Fast;
use crate::MILLISECOND;
use crate::timestamping::Stamper;

/// Newer kernels take twice as many datagrams in one message.
const MOST_SEGMENTS: usize = 2 * MOST_DATAGRAM_SEGMENTS;
/// How long a message waits, under the lock, for a queue that is shorter than itself.
const LONGEST_WAIT: u64 = 2 * MILLISECOND;

/// How a message is divided.
#[derive(Clone, Copy, Debug)]
pub(super) struct Division {
    pub(super) len: usize,
    /// The size of each datagram but the last, or 0 if the message stays whole.
    pub(super) size: u16,
}

impl Division {
    #[inline]
    pub(super) fn count(self) -> usize {
        if self.size == 0 { 1 } else { self.len.div_ceil(self.size.into()).max(1) }
    }

    /// Whether it depends on the kernel's version that so many datagrams are allowed.
    #[inline]
    pub(super) fn is_long(self) -> bool {
        self.count() > MOST_DATAGRAM_SEGMENTS
    }

    /// Whether the kernel would send it without an error, and without fragments.
    #[inline]
    pub(super) fn fits(self, fast: &Fast) -> bool {
        let longest = if self.size == 0 { self.len } else { self.size.into() };
        longest <= fast.longest_payload
            && self.count() <= MOST_SEGMENTS
            && self.len + fast.headers.ip_len() + UDP_HEADER_LEN <= u16::MAX.into()
    }

    /// Queues all the datagrams or none, and returns how many it has had to drop nevertheless,
    /// because the device has failed meanwhile. `TooLong` means that its queue is too short for them.
    pub(super) fn send(
        self,
        payload: [&[u8]; 2],
        headers: &mut Headers,
        ring: &mut Ring,
        stamper: &mut Stamper,
    ) -> Result<usize, SendError> {
        let (able, size) = (ring.device().capabilities(), usize::from(self.size));
        let together = if able.segments_datagrams { able.segmentation_limit / size } else { 1 };
        let step = size * together.clamp(1, MOST_DATAGRAM_SEGMENTS);
        let frames = self.len.div_ceil(step);
        if frames > able.send_depth.max(1) {
            return Err(SendError::TooLong);
        } else if frames > 1 {
            let unsent = ring.device().unsent().count();
            if unsent + frames > able.send_depth {
                return Err(SendError::Full);
            }
        }
        let mut deadline = None;
        for start in (0..self.len).step_by(step) {
            let part = slice(payload, start, self.len.min(start + step));
            let frame = headers.datagrams(part, if step == size { 0 } else { self.size });
            while let Err(error) = stamper.send(ring, &frame, Doorbell::Later) {
                let now = Clock::exact();
                if start == 0 {
                    return Err(error);
                } else if error != SendError::Full
                    || now > *deadline.get_or_insert(now + LONGEST_WAIT)
                {
                    return Ok((self.len - start).div_ceil(size));
                }
                ring.device().flush();
            }
        }
        Ok(0)
    }
}

/// The bytes from `start` to `end` of two pieces.
fn slice([first, second]: [&[u8]; 2], start: usize, end: usize) -> [&[u8]; 2] {
    let seam = first.len();
    [&first[start.min(seam)..end.min(seam)], &second[start.max(seam) - seam..end.max(seam) - seam]]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_may_span_both_pieces() {
        let whole = b"abcdefg";
        for (start, end) in (0..=7).flat_map(|start| (start..=7).map(move |end| (start, end))) {
            assert_eq!(slice([&whole[..3], &whole[3..]], start, end).concat(), whole[start..end]);
        }
    }
}
