//! An mlx5 striding receive queue. The card packs frames into each WQE's strides, in order.

use shunt_cq_mgr::ReceiveSlots;
use shunt_device::{Buffer, BufferPool};
use shunt_mlx5::doorbell::Record;
use shunt_mlx5::wqe::{COUNTER_MASK, DataSegment, SEGMENT, STRIDE, STRIDES_PER_WQE};
use shunt_mlx5::{BadGeometry, barrier};

use super::{ReceiveMemory, pointer};

/// The posting end of a striding queue. A WQE is posted again once all its strides are consumed.
#[derive(Debug)]
pub struct StridingSlots {
    first: Buffer,
    strides: u32,
    /// Counts of strides, which wrap.
    posted: u32,
    completed: u32,
    record: Record,
}

// SAFETY: the queue is its memory's only user in the process, and is tied to no thread.
unsafe impl Send for StridingSlots {}

impl StridingSlots {
    /// Takes over an empty queue and points its WQEs at `strides`. Posts nothing.
    ///
    /// # Safety
    /// As for [`ReceiveQueue::new`](super::ReceiveQueue::new).
    pub(super) unsafe fn new(
        memory: ReceiveMemory,
        strides: &BufferPool,
        key: u32,
    ) -> Result<Self, BadGeometry> {
        if memory.stride as usize != 2 * SEGMENT
            || memory.entries * STRIDES_PER_WQE != strides.count()
        {
            return Err(BadGeometry("striding queue size"));
        }
        for index in 0..memory.entries {
            let start = strides.buffer(index * STRIDES_PER_WQE).as_ptr();
            // The first segment would link the WQEs of a list, and this queue is a circle.
            let wqe =
                [DataSegment::new(0, 0, 0), pointer(start, STRIDES_PER_WQE as usize * STRIDE, key)];
            // SAFETY: the WQE is in the ring.
            unsafe { memory.ring.cast::<[DataSegment; 2]>().add(index as usize).write(wqe) };
        }
        Ok(Self {
            first: Buffer { address: strides.buffer(0).as_ptr().expose_provenance(), key },
            strides: strides.count(),
            posted: 0,
            completed: 0,
            // SAFETY: the caller vouches for the record.
            record: unsafe { Record::new(memory.record, Record::RECEIVE) },
        })
    }
}

impl ReceiveSlots for StridingSlots {
    const STRIDES: u32 = STRIDES_PER_WQE;

    fn next_buffer(&self) -> Buffer {
        let offset = (self.completed & (self.strides - 1)) as usize * STRIDE;
        Buffer { address: self.first.address + offset, ..self.first }
    }

    fn complete(&mut self, slots: u32) {
        self.completed = self.completed.wrapping_add(slots.min(self.left_in_wqe()));
    }

    fn left_in_wqe(&self) -> u32 {
        STRIDES_PER_WQE - self.completed % STRIDES_PER_WQE
    }

    fn outstanding(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }

    fn post_all(&mut self) -> shunt_verbs::Result<()> {
        self.posted = (self.completed & !(STRIDES_PER_WQE - 1)).wrapping_add(self.strides);
        barrier::before_reuse();
        self.record.store((self.posted / STRIDES_PER_WQE) & COUNTER_MASK);
        Ok(())
    }

    fn reset(&mut self) {
        (self.posted, self.completed) = (0, 0);
    }
}
