//! The `verbs` data path, which posts batches of work requests through the NIC's driver library.
//!
//! Verbs has no NOP with which to reclaim an idle queue. So inline TCP segments, which hold no
//! buffer, are signalled one in N. A batch has its last send signalled if it holds buffers, is paced,
//! or has a datagram, which the kernel's next one must not overtake.

mod receive;
mod wrap;

use std::ops::Range;
use std::sync::Arc;

use shunt_cq_mgr::VerbsCompletions;
use shunt_device::{Frame, Protocol, SendError, checksum};
use shunt_verbs::ffi::{
    IBV_SEND_INLINE, IBV_SEND_IP_CSUM, IBV_SEND_SIGNALED, IBV_WR_SEND, IBV_WR_TSO, ibv_send_wr,
    ibv_sge,
};
use shunt_verbs::{CompletionQueue, QueuePair};

use self::receive::VerbsSlots;
use crate::data_path::take_buffer;
use crate::link::Destination;
use crate::{Buffers, DataPath, Outbound, Parts, Plan};

/// The most requests in one call.
const BATCH: usize = 16;
const LONGEST_INLINE: usize = 1024;

/// The requests that are not posted yet, and what they point at.
struct Batch {
    requests: [ibv_send_wr; BATCH],
    pieces: [ibv_sge; BATCH],
    /// An inline frame, or the headers of a frame that the card is to cut into segments.
    bytes: [[u8; LONGEST_INLINE]; BATCH],
    len: usize,
    has_datagram: bool,
}

// SAFETY: the pointers in it lead to the queue's own memory, which moves between threads with it.
unsafe impl Send for Batch {}

/// Turns frames into verbs work requests.
pub struct Verbs {
    queue_pair: Arc<QueuePair>,
    batch: Box<Batch>,
    /// Counts of sends, which wrap: all, up to the last signalled one, and completed.
    sends: u32,
    signalled: u32,
    completed: u32,
    /// The send buffers' mark at the last signalled send.
    signalled_mark: u32,
    posted: u64,
    offloads_checksums: bool,
    error: Option<shunt_verbs::Error>,
}

impl Verbs {
    /// Takes over a new queue pair, and its completion queues for sends and for receives.
    pub(crate) fn parts(
        queue_pair: Arc<QueuePair>,
        completions: [Arc<CompletionQueue>; 2],
        buffers: Buffers,
        offloads_checksums: bool,
    ) -> Parts<Self> {
        let [sent, received] = completions.map(VerbsCompletions::new);
        let slots = VerbsSlots::new(&queue_pair, &buffers);
        let (requests, pieces) = Default::default();
        let bytes = [[0; LONGEST_INLINE]; BATCH];
        let batch = Batch { requests, pieces, bytes, len: 0, has_datagram: false };
        let path = Self {
            queue_pair,
            batch: Box::new(batch),
            sends: 0,
            signalled: 0,
            completed: 0,
            signalled_mark: 0,
            posted: 0,
            offloads_checksums,
            error: None,
        };
        Parts { path, sent, slots, received, buffers }
    }

    fn outstanding(&self) -> u32 {
        self.sends.wrapping_sub(self.completed)
    }

    /// Posts a frame, or a part of one for which there is known to be room.
    fn post_part(
        &mut self,
        frame: &Frame<'_>,
        is_part: bool,
        out: &mut Outbound,
    ) -> Result<(), SendError> {
        // A segmented send starts a batch. Later in one, libmlx5 skips as many bytes of its payload
        // as it inlined of the send before.
        if self.batch.len == BATCH || frame.segment_size != 0 {
            self.ring(out);
        }
        if self.error.is_some() {
            return Err(SendError::Down);
        }
        let mss = out.plan.admit(frame)?;
        let must_split = mss != 0 && !frame.dummy && wrap::is_near(&self.queue_pair);
        // All the parts need room, because a retry after a refusal would send the first one twice.
        let requests = if must_split && !is_part { wrap::MOST_PARTS } else { 1 };
        if self.outstanding() + requests > out.plan.sends
            || requests > 1 && out.buffers.free() < out.buffers.count() / 2
        {
            return Err(SendError::Full);
        }
        if must_split {
            let mut rooms = [[0; Plan::LONGEST_HEADERS]; 2];
            let parts = wrap::split(frame, &mut rooms).ok_or(SendError::TooLong)?;
            return parts.iter().try_for_each(|part| self.post_part(part, true, out));
        }
        let before = out.buffers.mark();
        self.write_request(frame, mss, out)?;
        if frame.dummy {
            out.buffers.release_since(before);
            return Ok(());
        }
        (self.sends, self.posted) = (self.sends.wrapping_add(1), self.posted + 1);
        let id = u64::from(self.sends) << 32 | u64::from(out.buffers.mark());
        self.batch.requests[self.batch.len].wr_id = id;
        self.batch.len += 1;
        self.batch.has_datagram |= frame.protocol == Protocol::Udp;
        if self.sends.wrapping_sub(self.signalled) >= out.plan.signal_interval() {
            self.signal(out);
        }
        Ok(())
    }

    /// Writes the next request of the batch.
    fn write_request(
        &mut self,
        frame: &Frame<'_>,
        mss: u16,
        out: &mut Outbound,
    ) -> Result<(), SendError> {
        let Batch { requests, pieces, bytes, len: index, .. } = &mut *self.batch;
        let (request, bytes) = (&mut requests[*index], &mut bytes[*index]);
        (request.opcode, request.send_flags) = (IBV_WR_SEND, 0);

        let (mut copy, mut room) = ([0; Plan::LONGEST_HEADERS], None);
        let headers = &mut copy[..frame.headers.len()];
        headers.copy_from_slice(frame.headers);
        // Verbs promises the offload for IPv4 only, except as a part of segmentation.
        if mss != 0 || self.offloads_checksums && !frame.is_ipv6() && !frame.is_fragment {
            request.send_flags |= IBV_SEND_IP_CSUM;
        } else if !checksum::finish_frame(frame, headers) {
            return Err(SendError::TooLong);
        }
        let (mut headers, peer) =
            out.link.encapsulate(headers, &mut room).ok_or(SendError::Down)?;
        if let Some(Destination { peer, handle, .. }) = peer {
            request.ah = handle.as_ptr();
            (request.remote_qpn, request.remote_qkey) = (peer.queue_pair, peer.queue_key);
        }
        if mss != 0 {
            bytes[..headers.len()].copy_from_slice(headers);
            (request.hdr, request.hdr_sz) = (bytes.as_mut_ptr().cast(), headers.len() as u16);
            (request.opcode, request.mss) = (IBV_WR_TSO, mss);
            headers = &[];
        }

        let len = headers.len() + frame.payload.len();
        let place = if mss == 0 && len <= out.plan.inline_limit.min(LONGEST_INLINE) {
            request.send_flags |= IBV_SEND_INLINE;
            &mut bytes[..len]
        } else {
            take_buffer(&mut out.buffers, len)?
        };
        place[..headers.len()].copy_from_slice(headers);
        frame.payload.copy_to(&mut place[headers.len()..]);
        let addr = place.as_ptr().expose_provenance() as u64;
        pieces[*index] = ibv_sge { addr, length: len as u32, lkey: out.key };
        Ok(())
    }
}

impl DataPath for Verbs {
    type Completions = VerbsCompletions;
    type Slots = VerbsSlots;

    fn post(&mut self, frame: &Frame<'_>, out: &mut Outbound) -> Result<(), SendError> {
        self.post_part(frame, false, out)
    }

    fn ring(&mut self, out: &mut Outbound) {
        if self.batch.len == 0 {
            return;
        }
        let has_datagram = std::mem::take(&mut self.batch.has_datagram);
        if has_datagram || out.buffers.mark() != self.signalled_mark || out.pacing.is_some() {
            self.signal(out);
        }
        let Batch { requests, pieces, len, .. } = &mut *self.batch;
        let requests = &mut requests[..std::mem::take(len)];
        for (request, piece) in requests.iter_mut().zip(pieces) {
            (request.sg_list, request.num_sge) = (piece, 1);
        }
        // SAFETY: inline bytes are in the batch, and the rest in buffers that a completion frees.
        if let Err(error) = unsafe { self.queue_pair.post_sends(requests) } {
            self.error.get_or_insert(error);
        }
        out.doorbells += 1;
    }

    fn signal(&mut self, out: &Outbound) {
        if let Some(request) = self.batch.requests[..self.batch.len].last_mut() {
            (self.signalled, self.signalled_mark) = (self.sends, out.buffers.mark());
            request.send_flags |= IBV_SEND_SIGNALED;
        }
    }

    /// A request's id is the count of sends and the buffers' mark.
    fn retire(&mut self, id: u64) -> Option<u32> {
        self.completed = (id >> 32) as u32;
        Some(id as u32)
    }

    fn incomplete(&self) -> Range<u64> {
        let unsignalled = self.sends.wrapping_sub(self.signalled);
        self.posted - u64::from(self.outstanding())..self.posted - u64::from(unsignalled)
    }

    fn posted(&self) -> u64 {
        self.posted
    }

    fn reset(&mut self, out: &Outbound) {
        (self.batch.len, self.sends, self.signalled, self.completed) = (0, 0, 0, 0);
        (self.signalled_mark, self.error) = (out.buffers.mark(), None);
    }

    fn fault(&self) -> Option<String> {
        self.error.as_ref().map(ToString::to_string)
    }
}
