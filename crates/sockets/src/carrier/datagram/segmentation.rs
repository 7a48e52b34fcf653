//! Sending one message as several datagrams, as `UDP_SEGMENT` asks.

use shunt_device::{Doorbell, MOST_DATAGRAM_SEGMENTS, Payload, SendError};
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

    /// Queues all the datagrams or none, and returns how many it has had to drop nevertheless.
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
        let queued = send_together(self.len.div_ceil(step), ring, |ring, index| {
            let part = Payload::part_of(payload, index * step..self.len.min((index + 1) * step));
            let frame = headers.datagrams(part, if step == size { 0 } else { self.size });
            stamper.send(ring, &frame, Doorbell::Later)
        })?;
        Ok(self.len.saturating_sub(queued * step).div_ceil(size))
    }
}

/// Has `send` queue each of a message's frames, or else none. Returns how many it has queued, which is
/// fewer only if the device has failed meanwhile. `TooLong` means that its queue is too short for them.
pub(super) fn send_together(
    frames: usize,
    ring: &mut Ring,
    mut send: impl FnMut(&mut Ring, usize) -> Result<(), SendError>,
) -> Result<usize, SendError> {
    let depth = ring.device().capabilities().send_depth;
    if frames > depth.max(1) {
        return Err(SendError::TooLong);
    } else if frames > 1 && ring.device().unsent().count() + frames > depth {
        return Err(SendError::Full);
    }
    let mut deadline = None;
    for index in 0..frames {
        while let Err(error) = send(ring, index) {
            let now = Clock::exact();
            if index == 0 {
                return Err(error);
            } else if error != SendError::Full || now > *deadline.get_or_insert(now + LONGEST_WAIT)
            {
                return Ok(index);
            }
            ring.device().flush();
        }
    }
    Ok(frames)
}
