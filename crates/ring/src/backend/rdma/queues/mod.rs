//! The `verbs` data path: batches of work requests, through the NIC's own driver library.
//!
//! Verbs has no NOP with which to reclaim an idle queue. So inline sends, which hold nothing, are
//! signalled one in N, and a batch that holds buffers or is paced has its last send signalled.

mod send;
mod wrap;

use std::fmt::Display;
use std::ops::Range;
use std::ptr::NonNull;

use shunt_device::{Checksum, Counters, Frame, Received, SendError};
use shunt_verbs::ffi::{
    IBV_WC_IP_CSUM_OK, IBV_WC_SUCCESS, ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_wc,
};

use super::Objects;
use crate::backend::card::ipoib::{self, Peers};
use crate::backend::card::{Buffers, Plan, Queues, vlan};

/// The most requests or completions in one call.
const BATCH: usize = 16;
const LONGEST_INLINE: usize = 1024;

/// What requests point at until they are posted, and completions until they are handled.
struct Scratch {
    requests: [ibv_send_wr; BATCH],
    pieces: [ibv_sge; BATCH],
    /// An inline frame, or the headers of one to be cut into segments.
    bytes: [[u8; LONGEST_INLINE]; BATCH],
    arrivals: [ibv_wc; BATCH],
    ticks: [u64; BATCH],
}

// SAFETY: the pointers in it lead to the queues' own memory, which moves between threads with it.
unsafe impl Send for Scratch {}

pub(crate) struct VerbsQueues {
    objects: Objects,
    pub(crate) peers: Option<Peers>,
    buffers: Buffers,
    scratch: Box<Scratch>,
    /// Sends in `scratch` that are not posted yet.
    batched: usize,
    /// The arrivals in `scratch` that are not handed out yet.
    unread: Range<usize>,
    /// Counts of sends, which wrap: all, up to the last signalled one, and completed.
    sends: u32,
    signalled: u32,
    completed: u32,
    /// The send buffers' mark at the last signalled send.
    signalled_mark: u32,
    /// Counts of receives, which wrap.
    posted: u32,
    consumed: u32,
    /// The receives that have completed since a poll last took all there were.
    backlog: u32,
    was_full: bool,
    open: bool,
    paced: bool,
    offloads_checksums: bool,
    fault: Option<String>,
    counters: Counters,
    plan: Plan,
}

impl VerbsQueues {
    pub(super) fn new(
        objects: Objects,
        buffers: Buffers,
        plan: &Plan,
        offloads_checksums: bool,
        peers: Option<Peers>,
    ) -> Self {
        Self {
            objects,
            peers,
            buffers,
            scratch: Box::new(Scratch {
                requests: Default::default(),
                pieces: Default::default(),
                bytes: [[0; LONGEST_INLINE]; BATCH],
                arrivals: Default::default(),
                ticks: [0; BATCH],
            }),
            batched: 0,
            unread: 0..0,
            sends: 0,
            signalled: 0,
            completed: 0,
            signalled_mark: 0,
            posted: 0,
            consumed: 0,
            backlog: 0,
            was_full: false,
            open: false,
            paced: false,
            offloads_checksums,
            fault: None,
            counters: Counters::default(),
            plan: *plan,
        }
    }

    fn outstanding_sends(&self) -> u32 {
        self.sends.wrapping_sub(self.completed)
    }

    fn outstanding_receives(&self) -> u32 {
        self.posted.wrapping_sub(self.consumed)
    }

    #[cold]
    fn note_error(&mut self, error: impl Display) {
        self.fault.get_or_insert_with(|| error.to_string());
        self.open = false;
    }

    /// Returns whether the completion is a good one.
    #[inline]
    fn check(&mut self, queue: &str, completion: &ibv_wc) -> bool {
        let ibv_wc { status, vendor_err, .. } = *completion;
        if status != IBV_WC_SUCCESS {
            self.counters.error_completions += 1;
            self.note_error(format_args!("a {queue} failed: status {status}, vendor {vendor_err}"));
        }
        status == IBV_WC_SUCCESS
    }
}

impl Queues for VerbsQueues {
    const GATHERS: bool = false;

    #[inline(never)]
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        self.send_whole_or_part(frame, false)
    }

    #[inline(never)]
    fn flush(&mut self) -> bool {
        if self.batched == 0 {
            return false;
        }
        if self.buffers.send.mark() != self.signalled_mark || self.paced {
            self.signal_last();
        }
        let Scratch { requests, pieces, .. } = &mut *self.scratch;
        let requests = &mut requests[..std::mem::take(&mut self.batched)];
        for (request, piece) in requests.iter_mut().zip(pieces) {
            (request.sg_list, request.num_sge) = (piece, 1);
        }
        // SAFETY: inline bytes are in `scratch`, and the rest in buffers that a completion frees.
        if let Err(error) = unsafe { self.objects.queue_pair.post_sends(requests) } {
            self.note_error(error);
        }
        self.counters.doorbells += 1;
        true
    }

    fn signal(&mut self) {
        self.signal_last();
    }

    fn reap(&mut self) {
        let mut completions = [ibv_wc::default(); BATCH];
        loop {
            let count = match self.objects.sent.poll(&mut completions) {
                Ok(0) => return,
                Ok(count) => count,
                Err(error) => return self.note_error(error),
            };
            self.counters.send_completions += count as u64;
            for completion in completions.iter().take(count) {
                self.check("send", completion);
                self.completed = (completion.wr_id >> 32) as u32;
                self.buffers.send.release_before(completion.wr_id as u32);
            }
        }
    }

    fn sends_are_done(&self) -> bool {
        self.outstanding_sends() <= self.sends.wrapping_sub(self.signalled)
    }

    fn has_unsignalled_sends(&self) -> bool {
        self.sends != self.signalled
    }

    fn set_paced(&mut self, paced: bool) {
        self.paced = paced;
    }

    fn has_received(&mut self) -> bool {
        if self.unread.is_empty() {
            let Scratch { arrivals, ticks, .. } = &mut *self.scratch;
            match self.objects.received.poll_stamped(arrivals, ticks) {
                Ok(count) => {
                    self.unread = 0..count.min(BATCH);
                    let backlog = self.backlog.saturating_add(count as u32);
                    self.was_full |= backlog >= self.plan.receives / 2;
                    self.backlog = if count < BATCH { 0 } else { backlog };
                }
                Err(error) => self.note_error(error),
            }
        }
        !self.unread.is_empty()
    }

    fn has_intact_frame(&mut self) -> bool {
        self.has_received() && self.scratch.arrivals[self.unread.start].status == IBV_WC_SUCCESS
    }

    #[inline(never)]
    fn receive(&mut self) -> Option<Received<'_>> {
        if self.outstanding_receives() <= self.plan.receives - self.plan.receive_batch() {
            self.refill();
        }
        self.has_received();
        let index = self.unread.next()?;
        let completion = self.scratch.arrivals[index];
        self.consumed = self.consumed.wrapping_add(1);
        self.counters.receive_completions += 1;
        if !self.check("receive", &completion) {
            return None;
        }
        let pool = &self.buffers.receive;
        let (start, len) = (pool.buffer(completion.wr_id as u32), completion.byte_len as usize);
        // SAFETY: the card is done with the buffer, and gets it back only after this borrow ends.
        let bytes = unsafe { NonNull::slice_from_raw_parts(start, len.min(pool.size())).as_mut() };
        let verified = completion.wc_flags & IBV_WC_IP_CSUM_OK != 0;
        Some(Received {
            bytes: if self.peers.is_some() {
                ipoib::as_ethernet(bytes)
            } else {
                vlan::untag(bytes)
            },
            checksum: if verified { Checksum::Trusted } else { Checksum::Unverified },
            tag: 0,
            segment_size: 0,
            system_time: 0,
            hardware_time: self.scratch.ticks[index],
        })
    }

    fn take_was_full(&mut self) -> bool {
        std::mem::take(&mut self.was_full)
    }

    fn refill(&mut self) {
        while self.open && self.outstanding_receives() < self.plan.receives {
            let count = BATCH.min((self.plan.receives - self.outstanding_receives()) as usize);
            let mut pieces = [ibv_sge::default(); BATCH];
            let mut requests = [ibv_recv_wr::default(); BATCH];
            let pool = &self.buffers.receive;
            for (request, place) in requests[..count].iter_mut().zip(&mut pieces) {
                *place = piece(pool.buffer(self.posted).as_ptr(), pool.size(), self.buffers.key);
                (request.wr_id, request.sg_list, request.num_sge) = (self.posted.into(), place, 1);
                self.posted = self.posted.wrapping_add(1);
            }
            // SAFETY: receives complete in order, so these buffers have been handed out and are free.
            let posted = unsafe { self.objects.queue_pair.post_receives(&mut requests[..count]) };
            if let Err(error) = posted {
                self.note_error(error);
            }
        }
    }

    fn arm(&mut self, _wakeups: u32) -> bool {
        self.refill();
        if self.has_received() {
            return false;
        }
        if let Err(error) = self.objects.received.arm() {
            self.note_error(error);
        }
        !self.has_received()
    }

    fn discard_received(&mut self) -> bool {
        while self.has_received() {
            self.counters.receive_drops += u64::from(self.receive().is_some());
        }
        self.outstanding_receives() == 0
    }

    fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    fn open(&mut self) {
        (self.open, self.fault) = (true, None);
        self.refill();
    }

    fn close(&mut self) {
        self.open = false;
    }

    fn reset(&mut self) {
        self.reap();
        self.discard_received();
        (self.batched, self.sends, self.signalled, self.completed) = (0, 0, 0, 0);
        (self.posted, self.consumed) = (0, 0);
        self.signalled_mark = self.buffers.send.mark();
        self.buffers.send.release_before(self.signalled_mark);
    }

    fn counters(&self) -> Counters {
        let (free_buffers, total_buffers) =
            self.buffers.free_and_total(self.outstanding_receives());
        Counters { free_buffers, total_buffers, ..self.counters }
    }
}

fn piece(start: *const u8, len: usize, key: u32) -> ibv_sge {
    ibv_sge { addr: start.expose_provenance() as u64, length: len as u32, lkey: key }
}
