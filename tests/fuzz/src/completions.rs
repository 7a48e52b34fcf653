//! Completion entries (CQEs) from a card that may write anything, and the send queue they free.

use std::collections::VecDeque;
use std::ptr::NonNull;

use shunt_cq_mgr::{CompletionMemory, CompletionQueue, Completions};
use shunt_device::Doorbell;
use shunt_mlx5::cqe::Cqe;
use shunt_mlx5::wqe::Opcode;
use shunt_qp_mgr::{SendMemory, SendPolicy, SendQueue, Tracking};

use crate::input::Input;

const ENTRIES: usize = 16;
const BLOCKS: usize = 32;
const COMPLETION_RECORD: usize = 0;
const SEND_RECORD: usize = 64;
const PAGE: usize = 128;
const REGISTER: usize = 256;
const COMPLETIONS: usize = 1024;
const SENDS: usize = COMPLETIONS + ENTRIES * 128;
/// The end of the queues. The memory after it must stay untouched.
const END: usize = SENDS + BLOCKS * 64;
const FRESH: u8 = 0xf0;

#[repr(align(64))]
struct Bytes([u8; END + 1024]);

/// A WQE that the card has yet to complete.
struct Posted {
    counter: u16,
    mark: u32,
    signalled: bool,
    bytes: Vec<u8>,
}

/// The card's side, with offsets of its own.
struct Card {
    memory: NonNull<u8>,
    entry_size: usize,
    written: usize,
    unread: VecDeque<[u8; 64]>,
    posted: VecDeque<Posted>,
    /// Blocks that the queue has filled.
    head: usize,
}

/// Each entry is read once, in order and as written. Whatever it says, a WQE's blocks and buffers
/// are freed only by a completion that covers it.
pub fn completions(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    let mut bytes = Box::new(Bytes([FRESH; size_of::<Bytes>()]));
    bytes.0[..COMPLETIONS].fill(0);
    let mut card = Card {
        memory: NonNull::from(&mut bytes.0).cast(),
        entry_size: input.pick(&[64, 128]),
        written: 0,
        unread: VecDeque::new(),
        posted: VecDeque::new(),
        head: 0,
    };
    let (mut completions, mut sends) = card.queues(input);
    let (mut mark, mut freed) = (0, 0);
    while input.remains() {
        match input.below(8) {
            0..2 => {
                mark += 1;
                card.post(&mut sends, mark, input);
            }
            2..4 => card.complete(input),
            4 => {
                completions.release();
                assert_eq!(card.word(COMPLETION_RECORD), card.written - card.unread.len());
            }
            5 => assert_eq!(completions.arm(input.any()).unwrap(), card.unread.is_empty()),
            _ => {
                let (entry, written) = (completions.poll(), card.unread.pop_front());
                assert_eq!(entry.is_some(), written.is_some());
                let Some((entry, written)) = entry.zip(written) else { continue };
                check_fields(entry, &written);
                let counter = entry.wqe_counter();
                let mark = sends.complete(counter);
                assert_eq!(mark, card.retire(counter));
                freed += usize::from(mark.is_some());
            }
        }
        assert_eq!(sends.is_idle(), card.posted.is_empty());
    }
    card.retire_first(card.posted.len());
    assert!(bytes.0[END..].iter().all(|byte| *byte == FRESH));
    freed > 0
}

fn check_fields(entry: &Cqe, bytes: &[u8; 64]) {
    let number = |at: usize, len: usize| {
        bytes[at..at + len].iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
    };
    let opcode = bytes[63] >> 4;
    assert_eq!(u64::from(entry.wqe_counter()), number(60, 2));
    let syndrome = entry.error().map(|error| (error.vendor, error.cause));
    assert_eq!(syndrome, matches!(opcode, 13 | 14).then_some((bytes[54], bytes[55])));
    if let Some(error) = entry.error() {
        return assert!(error.to_string().contains(&format!("{:#04x}", bytes[55])));
    }
    assert_eq!(u64::from(entry.byte_count()), number(44, 4));
    assert_eq!(u64::from(entry.flow_tag()), number(57, 3));
    assert_eq!(entry.timestamp(), number(48, 8));
    assert_eq!(entry.checksums_verified(), bytes[28] & 6 == 6);
    assert_eq!(entry.immediate().map(u64::from), matches!(opcode, 1 | 3).then(|| number(36, 4)));
}

impl Card {
    fn queues(&self, input: &mut Input) -> (CompletionQueue, SendQueue) {
        let completions = CompletionMemory {
            ring: self.at(COMPLETIONS),
            entries: ENTRIES as u32,
            entry_size: self.entry_size as u32,
            record: self.at(COMPLETION_RECORD).cast(),
            page: self.at(PAGE),
            number: 4,
        };
        let sends = SendMemory {
            ring: self.at(SENDS),
            blocks: BLOCKS as u32,
            record: self.at(SEND_RECORD).cast(),
            register: self.at(REGISTER),
            blueflame_size: 256,
            number: 5,
        };
        let policy = SendPolicy {
            multi_packet: false,
            signal_every: input.below(10) as u32,
            blueflame: input.any(),
            completion_entries: input.pick(&[16, 64]),
        };
        // SAFETY: the parts do not overlap, and the memory outlives the queues' last use.
        unsafe {
            (CompletionQueue::new(completions).unwrap(), SendQueue::new(sends, policy).unwrap())
        }
    }

    fn post(&mut self, queue: &mut SendQueue, mark: u32, input: &mut Input) {
        let len = input.pick(&[0, 48, 49, 200, 500]);
        let fill = |body: &mut [u8]| body.fill(mark as u8);
        let tracking = Tracking { mark, signal: input.one_in(4) };
        let fast = !tracking.signal && queue.post_fast(Opcode::Send, len, Doorbell::Later, fill);
        if !fast && queue.post(Opcode::Send, len, tracking, fill).is_err() {
            return;
        }
        queue.ring();
        let counter = self.head as u16;
        let bytes = self.wqe(counter, 16 + len);
        assert_eq!(bytes[1..3], counter.to_be_bytes());
        assert!(bytes[16..].iter().all(|byte| *byte == mark as u8));
        self.head += bytes.len().div_ceil(64);
        assert_eq!(self.word(SEND_RECORD + 4), self.head & 0xffff);
        self.posted.push_back(Posted { counter, mark, signalled: bytes[11] & 8 != 0, bytes });
    }

    /// Writes an entry, if the driver has released its place.
    fn complete(&mut self, input: &mut Input) {
        if self.written - self.word(COMPLETION_RECORD) == ENTRIES {
            return;
        }
        let mut entry = [0; 64];
        entry[28..60].copy_from_slice(&input.any::<[u8; 32]>());
        let due = self.posted.iter().find(|wqe| wqe.signalled).map_or(0, |wqe| wqe.counter);
        let counter = input.mostly(&[due, due, due.wrapping_add(1), self.head as u16]);
        entry[60..62].copy_from_slice(&counter.to_be_bytes());
        entry[63] = (input.below(15) << 4 | (self.written / ENTRIES % 2)) as u8;
        let end = COMPLETIONS + (self.written % ENTRIES + 1) * self.entry_size;
        // SAFETY: the entry lies in the ring.
        unsafe { self.at(end - 64).cast().write(entry) };
        self.written += 1;
        self.unread.push_back(entry);
    }

    /// The mark that a completion with this counter frees, if any.
    fn retire(&mut self, counter: u16) -> Option<u32> {
        let (index, wqe) = self.posted.iter().enumerate().find(|(_, wqe)| wqe.signalled)?;
        let mark = (wqe.counter == counter).then_some(wqe.mark)?;
        self.retire_first(index + 1);
        Some(mark)
    }

    fn retire_first(&mut self, count: usize) {
        for wqe in self.posted.drain(..count).collect::<Vec<_>>() {
            assert_eq!(self.wqe(wqe.counter, wqe.bytes.len()), wqe.bytes, "a live WQE changed");
        }
    }

    fn wqe(&self, counter: u16, len: usize) -> Vec<u8> {
        let offset = |index| SENDS + (usize::from(counter) * 64 + index) % (BLOCKS * 64);
        // SAFETY: `at` checks each offset.
        (0..len).map(|index| unsafe { self.at(offset(index)).read() }).collect()
    }

    fn word(&self, offset: usize) -> usize {
        // SAFETY: the records lie well inside the memory.
        u32::from_be_bytes(unsafe { self.at(offset).cast().read() }) as usize
    }

    fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < END);
        // SAFETY: just checked.
        unsafe { self.memory.add(offset) }
    }
}
