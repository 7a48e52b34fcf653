//! The general way to send: any frame that [`Plan::admit`] has passed, inline or by pointers.

use std::ptr::NonNull;

use shunt_device::{Frame, MemoryKey, SendError};
use shunt_mlx5::wqe::DataSegment;
use shunt_qp_mgr::{IpoibPayload, PostError, SendQueue, Tracking};

use super::{DirectQueues, options, pointer};
use crate::backend::card::{Plan, vlan};

impl DirectQueues {
    #[inline(always)]
    pub(super) fn send_ethernet(
        &mut self,
        frame: &Frame<'_>,
        segment_size: u16,
    ) -> Result<(), SendError> {
        let mut room;
        let headers = match self.plan.features.vlan {
            Some(id) => {
                room = [0; Plan::LONGEST_HEADERS];
                vlan::tag(frame.headers, id, &mut room)
            }
            None => frame.headers,
        };
        if segment_size == 0 && headers.len() + frame.payload_len() <= self.plan.inline_limit {
            let tracking = Tracking { mark: self.buffers.send.mark(), signal: false };
            let outcome = self.send.post_inline(headers, frame.payload, options(frame), tracking);
            return outcome.map_err(refusal);
        }
        self.send_pointers(frame, |queue, pieces, tracking| {
            queue.post_gather(headers, &pieces, segment_size, options(frame), tracking)
        })
    }

    #[inline(never)]
    pub(super) fn send_ipoib(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        let mut room = [0; Plan::LONGEST_HEADERS];
        let headers = &mut room[..frame.headers.len()];
        headers.copy_from_slice(frame.headers);
        let addressed = self.peers.as_ref().and_then(|peers| peers.address(headers));
        let (destination, headers) = addressed.ok_or(SendError::Down)?;
        let to = destination.vector.ok_or(SendError::Down)?;
        let post = |queue: &mut SendQueue, payload, tracking| {
            queue.post_ipoib(&to, headers, payload, options(frame), tracking)
        };
        if headers.len() + frame.payload_len() <= self.plan.inline_limit {
            let tracking = Tracking { mark: self.buffers.send.mark(), signal: false };
            return post(&mut self.send, IpoibPayload::Inline(frame.payload), tracking)
                .map_err(refusal);
        }
        self.send_pointers(frame, |queue, pieces, tracking| {
            post(queue, IpoibPayload::Pointers(pieces), tracking)
        })
    }

    /// Has `post` point the card at the payload: where it lies if it has a key, or else at a copy.
    #[inline(always)]
    fn send_pointers(
        &mut self,
        frame: &Frame<'_>,
        post: impl FnOnce(&mut SendQueue, [DataSegment; 2], Tracking) -> Result<(), PostError>,
    ) -> Result<(), SendError> {
        let before = self.buffers.send.mark();
        let pieces = match frame.key {
            None if frame.payload_len() != 0 => [self.copy_payload(frame)?, pointer(&0, 0, 0)],
            key => {
                let MemoryKey(key) = key.unwrap_or(MemoryKey(0));
                frame.payload.map(|piece| pointer(piece.as_ptr(), piece.len(), key))
            }
        };
        // Long payloads use up the buffers well before the count of sends asks for a completion.
        let mark = self.buffers.send.mark();
        let signal = mark.wrapping_sub(self.signalled_mark) >= self.buffers.send.count() / 4;
        let outcome = post(&mut self.send, pieces, Tracking { mark, signal });
        match outcome {
            Ok(()) if signal => self.signalled_mark = mark,
            Ok(()) => {}
            Err(_) => self.buffers.send.release_since(before),
        }
        outcome.map_err(refusal)
    }

    #[inline]
    fn copy_payload(&mut self, frame: &Frame<'_>) -> Result<DataSegment, SendError> {
        let len = frame.payload_len();
        let start = self.buffers.send.take(len).ok_or(SendError::Full)?;
        // SAFETY: the buffers just taken hold `len` bytes, and the card is done with them.
        let buffer = unsafe { NonNull::slice_from_raw_parts(start, len).as_mut() };
        let (first, second) = buffer.split_at_mut(frame.payload[0].len());
        first.copy_from_slice(frame.payload[0]);
        if !second.is_empty() {
            second.copy_from_slice(frame.payload[1]);
        }
        Ok(pointer(start.as_ptr(), len, self.buffers.key))
    }
}

#[inline(always)]
fn refusal(error: PostError) -> SendError {
    match error {
        PostError::Full => SendError::Full,
        PostError::BadSize => SendError::TooLong,
    }
}
