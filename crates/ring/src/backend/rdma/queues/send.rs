//! From a frame to a work request in the batch.

use std::ptr::NonNull;

use shunt_device::{Frame, SendError, checksum};
use shunt_verbs::ffi::{
    IBV_SEND_INLINE, IBV_SEND_IP_CSUM, IBV_SEND_SIGNALED, IBV_WR_SEND, IBV_WR_TSO,
};

use super::{BATCH, LONGEST_INLINE, Scratch, VerbsQueues, piece, wrap};
use crate::backend::card::ipoib::Destination;
use crate::backend::card::{Plan, Queues, vlan};

impl VerbsQueues {
    /// Sends a frame, or a part of one for which [`Self::send_in_parts`] has found room.
    pub(super) fn send_whole_or_part(
        &mut self,
        frame: &Frame<'_>,
        is_part: bool,
    ) -> Result<(), SendError> {
        // In a chain, libmlx5 skips as much of a payload to be cut as it inlined of the send before.
        if self.batched == BATCH || frame.segment_size != 0 {
            self.flush();
        }
        if !self.open {
            return Err(SendError::Down);
        }
        let mss = self.plan.admit(frame)?;
        if mss != 0 && !frame.dummy && wrap::is_near(&self.objects.queue_pair) {
            return self.send_in_parts(frame, is_part);
        }
        self.add_to_batch(frame, mss)
    }

    /// Adds a frame that [`Plan::admit`] has passed to the batch, which has room for it.
    fn add_to_batch(&mut self, frame: &Frame<'_>, mss: u16) -> Result<(), SendError> {
        if self.outstanding_sends() >= self.plan.sends {
            return Err(SendError::Full);
        }
        let before = self.buffers.send.mark();
        self.prepare(frame, mss)?;
        if frame.dummy {
            self.buffers.send.release_since(before);
            return Ok(());
        }
        self.sends = self.sends.wrapping_add(1);
        let id = u64::from(self.sends) << 32 | u64::from(self.buffers.send.mark());
        self.scratch.requests[self.batched].wr_id = id;
        self.batched += 1;
        self.counters.send_wqes += 1;
        if self.sends.wrapping_sub(self.signalled) >= self.plan.signal_interval() {
            self.signal_last();
        }
        Ok(())
    }

    /// Sends the first segment of a long frame by itself, for the reason that [`wrap`] gives.
    fn send_in_parts(&mut self, frame: &Frame<'_>, is_part: bool) -> Result<(), SendError> {
        // Room for all that it may become. A refusal after the first part would send that twice.
        let has_room = self.outstanding_sends() + wrap::MOST_PARTS <= self.plan.sends
            && self.buffers.send.free() >= self.buffers.send.count() / 2;
        if !is_part && !has_room {
            return Err(SendError::Full);
        }
        let mut rooms = [[0; Plan::LONGEST_HEADERS]; 2];
        wrap::split(frame, &mut rooms)
            .iter()
            .try_for_each(|part| self.send_whole_or_part(part, true))
    }

    /// Writes the next request of the batch.
    fn prepare(&mut self, frame: &Frame<'_>, mss: u16) -> Result<(), SendError> {
        let Scratch { requests, pieces, bytes, .. } = &mut *self.scratch;
        let (request, bytes) = (&mut requests[self.batched], &mut bytes[self.batched]);
        (request.opcode, request.send_flags) = (IBV_WR_SEND, 0);

        let (mut copy, mut room) = ([0; Plan::LONGEST_HEADERS], [0; Plan::LONGEST_HEADERS]);
        let headers = &mut copy[..frame.headers.len()];
        headers.copy_from_slice(frame.headers);
        // Verbs promises the offload for IPv4 only, except as a part of segmentation.
        if mss != 0 || self.offloads_checksums && !frame.ipv6 {
            request.send_flags |= IBV_SEND_IP_CSUM;
        } else if !checksum::finish_frame(frame, headers) {
            return Err(SendError::TooLong);
        }
        let mut headers = match (&self.peers, self.plan.features.vlan) {
            (Some(peers), _) => {
                let (Destination { peer, handle, .. }, headers) =
                    peers.address(headers).ok_or(SendError::Down)?;
                request.ah = handle.as_ptr();
                (request.remote_qpn, request.remote_qkey) = (peer.queue_pair, peer.queue_key);
                headers
            }
            (None, Some(id)) => vlan::tag(headers, id, &mut room),
            (None, None) => headers,
        };
        if mss != 0 {
            bytes[..headers.len()].copy_from_slice(headers);
            request.opcode = IBV_WR_TSO;
            (request.hdr, request.hdr_sz) = (bytes.as_mut_ptr().cast(), headers.len() as u16);
            request.mss = mss;
            headers = &[];
        }

        let len = headers.len() + frame.payload_len();
        let mut rest = if mss == 0 && len <= self.plan.inline_limit.min(LONGEST_INLINE) {
            request.send_flags |= IBV_SEND_INLINE;
            &mut bytes[..len]
        } else {
            let start = self.buffers.send.take(len).ok_or(SendError::Full)?;
            // SAFETY: the buffers just taken hold `len` bytes, and the card is done with them.
            unsafe { NonNull::slice_from_raw_parts(start, len).as_mut() }
        };
        pieces[self.batched] = piece(rest.as_ptr(), len, self.buffers.key);
        for part in [headers, frame.payload[0], frame.payload[1]] {
            let (place, after) = rest.split_at_mut(part.len());
            place.copy_from_slice(part);
            rest = after;
        }
        Ok(())
    }

    /// Signals the batch's last send. Its completion carries the count of sends and the mark.
    pub(super) fn signal_last(&mut self) {
        if let Some(request) = self.scratch.requests[..self.batched].last_mut() {
            (self.signalled, self.signalled_mark) = (self.sends, self.buffers.send.mark());
            request.send_flags |= IBV_SEND_SIGNALED;
        }
    }
}
