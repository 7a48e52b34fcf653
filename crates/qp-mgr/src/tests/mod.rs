//! The queues on plain memory, which the tests read as a card would.

mod ring;
mod vectors;

use std::ptr::NonNull;

use crate::{SendMemory, SendPolicy, SendQueue};

const RECORD: usize = 0;
const REGISTER: usize = 64;
const BLUEFLAME: usize = 256;
const RING: usize = 1024;
const BLOCKS: usize = 16;
/// What memory holds until it is written.
const UNWRITTEN: u8 = 0xee;

#[repr(align(64))]
struct Bytes([u8; RING + BLOCKS * 64]);

struct Memory(NonNull<u8>);

impl Memory {
    fn new() -> Self {
        let bytes = Box::leak(Box::new(Bytes([UNWRITTEN; size_of::<Bytes>()])));
        Self(NonNull::from(&mut bytes.0).cast())
    }

    fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < size_of::<Bytes>());
        // SAFETY: just checked.
        unsafe { self.0.add(offset) }
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: `at` checks each offset.
        (offset..offset + len).map(|offset| unsafe { self.at(offset).read() }).collect()
    }

    fn record(&self, word: usize) -> u32 {
        u32::from_be_bytes(self.read(RECORD + 4 * word, 4).try_into().unwrap())
    }

    /// The blocks from number `first` on, with the wrap undone.
    fn wqe(&self, first: u16, blocks: usize) -> Vec<u8> {
        let offset = |index| RING + (usize::from(first) + index) % BLOCKS * 64;
        (0..blocks).flat_map(|index| self.read(offset(index), 64)).collect()
    }

    fn send_queue(&self, signal_every: u32, blueflame: bool) -> SendQueue {
        let memory = SendMemory {
            ring: self.at(RING),
            blocks: BLOCKS as u32,
            record: self.at(RECORD).cast(),
            register: self.at(REGISTER),
            blueflame_size: BLUEFLAME as u32,
            number: 0x106,
        };
        let policy =
            SendPolicy { multi_packet: false, signal_every, blueflame, completion_entries: 64 };
        // SAFETY: the memory is leaked, and the parts do not overlap.
        unsafe { SendQueue::new(memory, policy) }.unwrap()
    }
}
