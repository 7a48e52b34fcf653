//! Sending payloads from the card's own memory, which spares the card a read across the bus.

use std::collections::VecDeque;

use shunt_device::BufferPool;
use shunt_mlx5::wqe::DataSegment;
use shunt_verbs::DeviceMemory;

/// Device memory, used as a circle. Each payload in it is the copy of one in a send buffer, and its
/// place is free again when that buffer is. So it needs no completions of its own.
pub(crate) struct DeviceRing {
    memory: DeviceMemory,
    /// Running totals of bytes: taken, freed, and taken when a completion was last asked for.
    taken: usize,
    freed: usize,
    signalled: usize,
    /// For each payload, oldest first: the send buffers' mark and `taken`, both just after it.
    payloads: VecDeque<(u32, usize)>,
}

impl DeviceRing {
    /// `sends` is the number of send buffers.
    pub(crate) fn new(memory: DeviceMemory, sends: u32) -> Self {
        let payloads = VecDeque::with_capacity(sends as usize);
        Self { memory, taken: 0, freed: 0, signalled: 0, payloads }
    }

    /// Copies in `payload`, which is in the latest of `buffers`, if there is room.
    #[inline(never)]
    pub(crate) fn copy(&mut self, payload: &[u8], buffers: &BufferPool) -> Option<DataSegment> {
        while let Some(&(_, end)) =
            self.payloads.front().filter(|(mark, _)| buffers.is_released(*mark))
        {
            self.freed = end;
            self.payloads.pop_front();
        }
        let (size, len) = (self.memory.size(), payload.len().next_multiple_of(DeviceMemory::WORD));
        // A payload cannot wrap, so it also takes the bytes that it skips.
        let start = if self.taken % size + len > size {
            self.taken.next_multiple_of(size)
        } else {
            self.taken
        };
        if self.payloads.is_empty() {
            self.freed = start;
        }
        if start + len - self.freed > size || self.payloads.len() == self.payloads.capacity() {
            self.taken = self.taken.max(self.freed);
            return None;
        }
        self.taken = start + len;
        self.payloads.push_back((buffers.mark(), self.taken));
        self.memory.write(start % size / DeviceMemory::WORD, payload);
        Some(DataSegment::new((start % size) as u64, payload.len() as u32, self.memory.key()))
    }

    /// Whether the latest send should ask for a completion, which one in each quarter of a lap does.
    pub(crate) fn take_signal(&mut self) -> bool {
        let is_due = self.taken - self.signalled >= self.memory.size() / 4;
        if is_due {
            self.signalled = self.taken;
        }
        is_due
    }

    /// Whether it is time to read completions.
    pub(crate) fn is_low(&self) -> bool {
        self.taken - self.freed >= self.memory.size() / 4
    }
}
