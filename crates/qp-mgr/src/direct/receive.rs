//! An mlx5 receive queue.

use std::ptr::NonNull;

use shunt_cq_mgr::ReceiveSlots;
use shunt_device::Buffer;
use shunt_mlx5::doorbell::Record;
use shunt_mlx5::wqe::{COUNTER_MASK, DataSegment, LARGEST_QUEUE, SEGMENT};
use shunt_mlx5::{BadGeometry, barrier};

/// Where a receive queue lies, as its creator reports.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveMemory {
    /// The first WQE.
    pub ring: NonNull<u8>,
    /// The number of WQEs.
    pub entries: u32,
    /// A WQE's size.
    pub stride: u32,
    /// The queue pair's doorbell record, both words.
    pub record: NonNull<u32>,
}

/// The posting end of a receive queue.
///
/// WQEs complete in order, so each slot keeps its buffer, and posting it again is only a
/// matter of raising the count in the doorbell record.
#[derive(Debug)]
pub struct ReceiveQueue {
    ring: NonNull<u8>,
    stride: usize,
    entries: u32,
    /// WQE counters, which wrap.
    posted: u32,
    completed: u32,
    record: Record,
}

// SAFETY: the queue is its memory's only user in the process, and is tied to no thread.
unsafe impl Send for ReceiveQueue {}

impl ReceiveQueue {
    /// Takes over an empty queue and points each slot at `buffer(slot)`. Posts nothing.
    ///
    /// # Safety
    /// `memory` describes a real queue, which stays mapped while this is used. Nothing else touches
    /// it but the card.
    /// The card may write to each buffer from when it is posted until it completes.
    pub unsafe fn new(
        memory: ReceiveMemory,
        mut buffer: impl FnMut(u32) -> DataSegment,
    ) -> Result<Self, BadGeometry> {
        let (ring, entries, stride) = (memory.ring, memory.entries, memory.stride as usize);
        if !entries.is_power_of_two() || entries > LARGEST_QUEUE {
            return Err(BadGeometry("receive queue size"));
        }
        if !stride.is_power_of_two() || stride < SEGMENT {
            return Err(BadGeometry("receive descriptor size"));
        }
        for slot in 0..entries {
            // SAFETY: the slot is in the ring, and holds two segments if it is longer than one.
            unsafe {
                let wqe = ring.add(slot as usize * stride).cast::<DataSegment>();
                wqe.write(buffer(slot));
                if stride > SEGMENT {
                    wqe.add(1).write(DataSegment::END);
                }
            }
        }
        // SAFETY: the caller vouches for the record.
        let record = unsafe { Record::new(memory.record, Record::RECEIVE) };
        Ok(Self { ring, stride, entries, posted: 0, completed: 0, record })
    }

    /// Gives the card every slot that it does not have; their buffers must be out of use.
    ///
    /// Call it only from the RTR state on: libmlx5 overwrites the record on the way there.
    #[inline]
    pub fn refill(&mut self) {
        self.posted = self.completed.wrapping_add(self.entries);
        barrier::before_reuse();
        self.record.store(self.posted & COUNTER_MASK);
    }

    /// The slot that completes next.
    #[inline(always)]
    pub fn next_slot(&self) -> u32 {
        self.completed & (self.entries - 1)
    }

    #[inline(always)]
    fn wqe(&self, counter: u32) -> NonNull<DataSegment> {
        // SAFETY: the slot is in the ring.
        unsafe { self.ring.add((counter & (self.entries - 1)) as usize * self.stride).cast() }
    }
}

impl ReceiveSlots for ReceiveQueue {
    const CAN_REPLACE: bool = true;

    #[inline(always)]
    fn next_buffer(&self) -> Buffer {
        // SAFETY: the WQE starts with a data segment, which only this queue writes.
        let segment = unsafe { self.wqe(self.completed).as_ref() };
        Buffer { address: segment.address() as usize, key: segment.memory_key() }
    }

    unsafe fn replace(&mut self, back: u32, spare: Buffer) {
        // SAFETY: the card does not read the WQE again until a refill.
        let segment = unsafe { self.wqe(self.completed.wrapping_sub(back)).as_mut() };
        *segment = segment.moved_to(spare.address as u64, spare.key);
    }

    #[inline(always)]
    fn complete(&mut self, _slots: u32) {
        self.completed = self.completed.wrapping_add(1);
    }

    #[inline(always)]
    fn outstanding(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }

    #[inline]
    fn post_all(&mut self) -> shunt_verbs::Result<()> {
        self.refill();
        Ok(())
    }

    fn reset(&mut self) {
        (self.posted, self.completed) = (0, 0);
    }
}
