//! Room, signalling and doorbells.

use proptest::prelude::*;
use shunt_device::Doorbell;
use shunt_mlx5::wqe::Opcode;

use super::*;
use crate::{PacketOptions, PostError, Tracking};

/// Posts a WQE of `len` bytes after its control segment, all of them the low byte of `mark`.
fn post(queue: &mut SendQueue, len: usize, mark: u32) -> Result<(), PostError> {
    let fill = |body: &mut [u8]| body.fill(mark as u8);
    if queue.post_fast(Opcode::Send, len, Doorbell::Later, fill) {
        return Ok(());
    }
    queue.post(Opcode::Send, len, Tracking { mark, signal: false }, fill)
}

#[test]
fn a_batch_rings_once_with_the_head_of_its_last_wqe() {
    let memory = Memory::new();
    let mut queue = memory.send_queue(4, true);
    post(&mut queue, 100, 1).unwrap();
    post(&mut queue, 16, 2).unwrap();
    assert_eq!(memory.read(RECORD + 4, 4), [UNWRITTEN; 4]);

    assert!(queue.ring());
    assert!(!queue.ring());

    assert_eq!(memory.record(1), 3);
    assert_eq!(memory.read(REGISTER, 8), memory.wqe(2, 1)[..8]);
    assert_eq!(memory.read(REGISTER + 8, 2 * BLUEFLAME - 8), [UNWRITTEN; 2 * BLUEFLAME - 8]);
}

#[test]
fn blueflame_is_for_a_wqe_that_fits_and_only_if_allowed() {
    for (len, allowed, copied) in [(240, true, 256), (241, true, 8), (16, false, 8)] {
        let memory = Memory::new();
        let mut queue = memory.send_queue(4, allowed);
        post(&mut queue, len, 1).unwrap();
        queue.ring();
        assert_eq!(memory.read(REGISTER, copied), memory.wqe(0, 4)[..copied]);
        assert_eq!(memory.read(REGISTER + copied, 16), [UNWRITTEN; 16]);
    }
}

#[test]
fn a_full_queue_still_has_room_for_the_nop_that_empties_it() {
    let memory = Memory::new();
    let mut queue = memory.send_queue(4, true);
    for mark in 1..=3 {
        post(&mut queue, 5 * 64 - 16, mark).unwrap();
    }
    assert_eq!(post(&mut queue, 0, 4), Err(PostError::Full));

    queue.signal(3);
    queue.signal(3);

    assert_eq!(memory.wqe(15, 1)[..12], [0, 0, 15, 0, 0, 1, 6, 1, 0, 0, 0, 8]);
    assert_eq!(queue.complete(5), None, "an unsignalled WQE that was flushed frees nothing");
    assert_eq!(queue.complete(15), Some(3));
    assert!(queue.is_idle());
    assert_eq!(queue.posted(), 4);
}

#[test]
fn impossible_sizes_are_refused() {
    let mut queue = Memory::new().send_queue(4, true);
    for len in [15 * 64, 63 * 16, usize::MAX] {
        assert_eq!(post(&mut queue, len, 0), Err(PostError::BadSize));
    }
    let options = PacketOptions::default();
    let short = queue.post_inline(&[0; 18], Default::default(), options, Tracking::default());
    assert_eq!(short, Err(PostError::BadSize));
    assert!(queue.is_idle());
}

#[test]
fn a_reset_queue_counts_from_zero() {
    let memory = Memory::new();
    let mut queue = memory.send_queue(1, true);
    post(&mut queue, 100, 1).unwrap();
    queue.ring();
    queue.reset();
    post(&mut queue, 16, 2).unwrap();
    queue.ring();
    assert_eq!((memory.record(1), queue.complete(0), queue.posted()), (1, Some(2), 2));
}

/// Reads WQEs only when asked to, and checks that each is still what was posted.
#[derive(Default)]
struct LateCard {
    counter: u16,
    executed: u32,
    freed: u32,
}

impl LateCard {
    fn execute(&mut self, memory: &Memory, queue: &mut SendQueue, wqes: usize) {
        for _ in 0..wqes {
            if u32::from(self.counter) == memory.record(1) {
                return;
            }
            let control = memory.wqe(self.counter, 1);
            assert_eq!(control[1..3], self.counter.to_be_bytes());
            let segments = usize::from(control[7]);
            if control[3] == Opcode::Send as u8 {
                self.executed += 1;
                let wqe = memory.wqe(self.counter, segments.div_ceil(4));
                assert!(wqe[16..16 * segments].iter().all(|&byte| byte == self.executed as u8));
            }
            if control[11] == 8 {
                self.freed = queue.complete(self.counter).unwrap();
                assert_eq!(self.freed, self.executed);
            }
            self.counter = self.counter.wrapping_add(segments.div_ceil(4) as u16);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, failure_persistence: None, ..Default::default() })]

    #[test]
    fn nothing_is_overwritten_or_lost_past_the_counter_wrap(
        signal_every in 1u32..8,
        steps in prop::collection::vec((1usize..24, any::<bool>(), 0usize..2), 20..60),
    ) {
        let memory = Memory::new();
        let mut queue = memory.send_queue(signal_every, true);
        queue.reset();
        let mut card = LateCard::default();
        let (mut sent, mut blocks) = (0, 0);
        for &(segments, ring, executed) in steps.iter().cycle() {
            while post(&mut queue, 16 * segments, sent + 1).is_err() {
                prop_assert!(!queue.is_idle());
                queue.signal(sent);
                queue.ring();
                card.execute(&memory, &mut queue, 1);
            }
            sent += 1;
            if ring {
                queue.ring();
            }
            card.execute(&memory, &mut queue, executed);
            blocks += (segments + 1).div_ceil(4);
            if blocks > 70_000 {
                break;
            }
        }
        queue.signal(sent);
        queue.ring();
        card.execute(&memory, &mut queue, BLOCKS);
        prop_assert!(queue.is_idle());
        prop_assert_eq!(card.freed, sent);
    }
}
