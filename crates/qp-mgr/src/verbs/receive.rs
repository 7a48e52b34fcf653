//! A receive queue that is posted to through libibverbs.

use std::sync::Arc;

use shunt_cq_mgr::ReceiveSlots;
use shunt_device::Buffer;
use shunt_verbs::ffi::{ibv_recv_wr, ibv_sge};
use shunt_verbs::{QueuePair, Result};

use super::BATCH;
use crate::Buffers;

/// Receives complete in order, so request number `n` always has buffer `n`, counted in a circle.
pub struct VerbsSlots {
    queue_pair: Arc<QueuePair>,
    first: Buffer,
    size: usize,
    count: u32,
    /// Counts of receives, which wrap.
    posted: u32,
    completed: u32,
}

impl VerbsSlots {
    pub(super) fn new(queue_pair: &Arc<QueuePair>, Buffers { receive, key, .. }: &Buffers) -> Self {
        let first = Buffer { address: receive.buffer(0).as_ptr().expose_provenance(), key: *key };
        let (size, count) = (receive.size(), receive.count());
        Self { queue_pair: Arc::clone(queue_pair), first, size, count, posted: 0, completed: 0 }
    }

    fn address(&self, number: u32) -> usize {
        self.first.address + (number & (self.count - 1)) as usize * self.size
    }
}

impl ReceiveSlots for VerbsSlots {
    fn next_buffer(&self) -> Buffer {
        Buffer { address: self.address(self.completed), ..self.first }
    }

    fn complete(&mut self, _slots: u32) {
        self.completed = self.completed.wrapping_add(1);
    }

    fn outstanding(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }

    fn post_all(&mut self) -> Result<()> {
        while self.outstanding() < self.count {
            let count = BATCH.min((self.count - self.outstanding()) as usize);
            let mut pieces = [ibv_sge::default(); BATCH];
            let mut requests = [ibv_recv_wr::default(); BATCH];
            for (request, piece) in requests[..count].iter_mut().zip(&mut pieces) {
                let addr = self.address(self.posted) as u64;
                *piece = ibv_sge { addr, length: self.size as u32, lkey: self.first.key };
                (request.wr_id, request.sg_list, request.num_sge) = (self.posted.into(), piece, 1);
                self.posted = self.posted.wrapping_add(1);
            }
            // SAFETY: these buffers' frames have been consumed, so nothing else uses them.
            unsafe { self.queue_pair.post_receives(&mut requests[..count]) }?;
        }
        Ok(())
    }

    fn reset(&mut self) {
        (self.posted, self.completed) = (0, 0);
    }
}
