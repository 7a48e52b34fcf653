use std::ptr::NonNull;

use shunt_mlx5::cqe::Cqe;

use super::*;

const ENTRIES: u32 = 8;
const RECORD: usize = 1024;
const PAGE: usize = 2048;

/// The card's side of a queue, with offsets of its own.
struct Card {
    memory: NonNull<u8>,
    entry_size: usize,
    written: u32,
}

impl Card {
    fn new(entry_size: u32) -> (Self, CompletionQueue) {
        let memory = NonNull::from(vec![0xf0f0_f0f0_f0f0_f0f0u64; 512].leak()).cast::<u8>();
        // SAFETY: all three parts lie in the leaked allocation.
        let queue = unsafe {
            CompletionQueue::new(CompletionMemory {
                ring: memory,
                entries: ENTRIES,
                entry_size,
                record: memory.add(RECORD).cast(),
                page: memory.add(PAGE),
                number: 4,
            })
        };
        (Self { memory, entry_size: entry_size as usize, written: 0 }, queue.unwrap())
    }

    fn complete(&mut self, opcode: u8, fields: &[(usize, &[u8])]) {
        let mut entry = [0; 64];
        for (offset, bytes) in fields {
            entry[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        entry[63] = opcode << 4 | (self.written / ENTRIES % 2) as u8;
        let end = (self.written % ENTRIES + 1) as usize * self.entry_size;
        // SAFETY: the entry lies in the ring.
        unsafe { self.memory.add(end - 64).cast().write(entry) };
        self.written += 1;
    }

    fn read(&self, offset: usize) -> u64 {
        // SAFETY: tests pass offsets within the allocation.
        u64::from_be_bytes(unsafe { self.memory.add(offset).cast().read() })
    }
}

#[test]
fn each_entry_is_read_once_in_every_lap_at_both_sizes() {
    for entry_size in [64, 128] {
        let (mut card, mut queue) = Card::new(entry_size);
        for counter in 0..5 * ENTRIES as u16 {
            assert!(queue.poll().is_none());
            card.complete(0, &[(60, &counter.to_be_bytes())]);
            assert_eq!(queue.poll().unwrap().wqe_counter(), counter);
            queue.release();
            assert_eq!(card.read(RECORD) >> 32, u64::from(counter) + 1);
        }
    }
}

#[test]
fn a_peek_leaves_entries_in_place_and_sees_across_the_rings_end() {
    let (mut card, mut queue) = Card::new(64);
    let peek = |queue: &CompletionQueue, ahead| queue.peek(ahead).map(Cqe::wqe_counter);
    card.complete(0, &[]);
    for counter in 1..3 * ENTRIES as u16 {
        assert_eq!([peek(&queue, 0), peek(&queue, 1)], [Some(counter - 1), None]);
        card.complete(0, &[(60, &counter.to_be_bytes())]);
        assert_eq!([peek(&queue, 0), peek(&queue, 1)], [Some(counter - 1), Some(counter)]);
        queue.skip();
    }
}

#[test]
fn a_receive_entry_yields_its_fields() {
    let (mut card, mut queue) = Card::new(64);
    let tag = [0xff, 0x12, 0x34, 0x56];
    card.complete(2, &[(28, &[7]), (46, &[5, 0xea]), (54, &[1, 2]), (56, &tag)]);
    card.complete(2, &[(28, &[3])]);

    let entry = queue.poll().unwrap();
    assert_eq!((entry.error(), entry.byte_count(), entry.timestamp()), (None, 1514, 0x102));
    assert_eq!((entry.flow_tag(), entry.checksums_verified()), (0x12_3456, true));
    assert!(!queue.poll().unwrap().checksums_verified());
}

#[test]
fn an_error_entry_yields_its_syndrome() {
    let (mut card, mut queue) = Card::new(64);
    for opcode in [13, 14] {
        card.complete(opcode, &[(54, &[0x51, 0x04])]);
        assert_eq!(queue.poll().unwrap().error(), Some(Syndrome { cause: 4, vendor: 0x51 }));
    }
}

/// The first request is what libmlx5 44 wrote in the same state.
#[test]
fn arming_writes_the_record_and_the_register_and_counts_events() {
    let (mut card, mut queue) = Card::new(64);
    for _ in 0..16 {
        card.complete(2, &[]);
        assert!(!queue.arm(0).unwrap(), "an entry is waiting");
        queue.poll().unwrap();
        queue.release();
    }
    assert!(queue.arm(0).unwrap());
    assert_eq!(card.read(RECORD), 0x0000_0010_0000_0010);
    assert_eq!(card.read(PAGE + 0x20), 0x0000_0010_0000_0004);

    assert!(queue.arm(5).unwrap());
    assert_eq!(card.read(PAGE + 0x20), 0x1000_0010_0000_0004);
}
