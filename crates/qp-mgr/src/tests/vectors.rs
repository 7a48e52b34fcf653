//! Bytes that libmlx5 44 wrote for the same requests; `..` is a byte that it left unwritten.
//!
//! The source is a buffer at 0x10000000 with key 0x3034, whose byte i is i.

use shunt_device::Doorbell;
use shunt_mlx5::wqe::{DataSegment, Opcode, RemoteSegment};

use super::*;
use crate::{PacketOptions, Payload, ReceiveMemory, ReceiveQueue, Reliable, Tracking};

const CHECKSUMS: PacketOptions = PacketOptions { checksums: true, dummy: false };
const SIGNALLED: Tracking = Tracking { mark: 0, signal: true };
const INLINE_AFTER_FIRST_WORD: &str = "00010606 00000000 00000000
    00000000 00000000 00000000 00120001  02030405 06070809 0a0b0c0d 0e0f1011
    8000002a 12131415 16171819 1a1b1c1d  1e1f2021 22232425 26272829 2a2b2c2d
    2e2f3031 32333435 36373839 3a3b....";

fn source(len: u8) -> Vec<u8> {
    (0..len).collect()
}

fn piece(offset: u64, len: u32) -> DataSegment {
    DataSegment::new(0x1000_0000 + offset, len, 0x3034)
}

#[track_caller]
fn assert_bytes(actual: &[u8], vector: &str) {
    let expected: String = vector.split_whitespace().collect();
    let digits = |(index, byte): (usize, &u8)| match &expected[2 * index..][..2] {
        ".." => "..".to_owned(),
        _ => format!("{byte:02x}"),
    };
    let actual: String = actual[..expected.len() / 2].iter().enumerate().map(digits).collect();
    assert_eq!(actual, expected);
}

/// An idle queue whose next WQE starts at `counter`.
fn queue_at(counter: u16) -> (Memory, SendQueue) {
    let memory = Memory::new();
    let mut queue = memory.send_queue(4, true);
    for first in 0..counter {
        queue.post(Opcode::Nop, 0, SIGNALLED, |_| ()).unwrap();
        queue.ring();
        queue.complete(first).unwrap();
    }
    (memory, queue)
}

#[test]
fn pointer_send_with_18_bytes_inline() {
    let (memory, mut queue) = queue_at(0);
    queue.post_gather(&source(18), &[piece(18, 42)], 0, CHECKSUMS, SIGNALLED).unwrap();
    queue.ring();
    assert_bytes(
        &memory.wqe(0, 1),
        "0000000a 00010604 00000008 00000000  00000000 c0000000 00000000 00120001
         02030405 06070809 0a0b0c0d 0e0f1011  0000002a 00003034 00000000 10000012",
    );
    assert_eq!(memory.record(1), 1);
}

#[test]
fn pointer_send_with_nothing_inline_and_an_empty_piece_left_out() {
    let (memory, mut queue) = queue_at(0);
    queue.post_gather(&[], &[piece(0, 0), piece(0, 60)], 0, CHECKSUMS, SIGNALLED).unwrap();
    assert_bytes(
        &memory.wqe(0, 1),
        "0000000a 00010603 00000008 00000000  00000000 c0000000 00000000 00000000
         0000003c 00003034 00000000 10000000",
    );
}

#[test]
fn inline_send_however_its_bytes_are_divided_and_across_the_end_of_the_ring() {
    let frame = source(60);
    for (counter, first_word) in [(1, "0000010a"), (15, "00000f0a")] {
        for (headers, middle) in [(42, 60), (42, 50), (19, 19), (54, 54), (60, 60), (20, 58)] {
            let (memory, mut queue) = queue_at(counter);
            let last = middle.max(55);
            let pieces = [&frame[headers..middle], &frame[middle..last], &[], &frame[last..]];
            let payload = pieces[..].into();
            let options = PacketOptions::default();
            queue.post_inline(&frame[..headers], payload, options, Tracking::default()).unwrap();
            queue.ring();
            let vector = format!("{first_word} {INLINE_AFTER_FIRST_WORD}");
            assert_bytes(&memory.wqe(counter, 2), &vector);
            assert_bytes(&memory.read(REGISTER + BLUEFLAME, 128), &vector);
            assert_eq!(memory.record(1), u32::from(counter) + 2);
        }
    }
}

#[test]
fn inline_send_by_the_fast_path() {
    let ((memory, mut queue), frame) = (queue_at(1), source(60));
    assert!(queue.post_inline_fast(
        &frame[..42],
        frame[42..].into(),
        PacketOptions::default(),
        Doorbell::Later
    ));
    assert_bytes(&memory.wqe(1, 2), &format!("0000010a {INLINE_AFTER_FIRST_WORD}"));
}

#[test]
fn posting_and_ringing_in_one_step_writes_what_two_steps_do() {
    let [(one, mut fused), (two, mut plain)] = [1, 1].map(queue_at);
    let mut fast = 0;
    for step in 0..400 {
        let (frame, headers) = (source(114 + (step * 7 % 140) as u8), [42, 54, 66, 114][step % 4]);
        let (headers, payload) = frame.split_at(headers);
        let in_two_steps = |queue: &mut SendQueue| {
            queue.post_inline(headers, payload.into(), CHECKSUMS, Tracking::default()).unwrap();
            queue.ring();
        };
        in_two_steps(&mut plain);
        if fused.post_inline_fast(headers, payload.into(), CHECKSUMS, Doorbell::Now) {
            fast += 1;
        } else {
            in_two_steps(&mut fused);
        }
        assert_eq!(one.read(0, REGISTER + 2 * BLUEFLAME), two.read(0, REGISTER + 2 * BLUEFLAME));
        assert_eq!(fused.posted(), plain.posted());
        if step % 3 == 2 {
            let nop = two.record(1) as u16;
            for queue in [&mut fused, &mut plain] {
                queue.signal(0);
                queue.ring();
                queue.complete(nop).unwrap();
            }
        }
    }
    assert!(fast > 100, "only {fast} went in one step");
}

#[test]
fn no_wqe_is_pushed_past_one_that_waits_for_the_doorbell() {
    let ((_memory, mut queue), frame) = (queue_at(1), source(60));
    assert!(queue.post_inline_fast(&frame[..42], frame[42..].into(), CHECKSUMS, Doorbell::Later));
    assert!(!queue.post_inline_fast(&frame[..42], frame[42..].into(), CHECKSUMS, Doorbell::Now));
}

#[test]
fn segmented_send() {
    let (memory, mut queue) = queue_at(3);
    queue.post_gather(&source(54), &[piece(256, 4000)], 1460, CHECKSUMS, SIGNALLED).unwrap();
    queue.ring();
    assert_bytes(
        &memory.wqe(3, 2),
        "0000030e 00010607 00000008 00000000  00000000 c00005b4 00000000 00360001
         02030405 06070809 0a0b0c0d 0e0f1011  12131415 16171819 1a1b1c1d 1e1f2021
         22232425 26272829 2a2b2c2d 2e2f3031  32333435 ........ ........ ........
         00000fa0 00003034 00000000 10000100",
    );
    assert_eq!(memory.record(1), 5);
}

#[test]
fn dummy_send_differs_only_in_its_opcode() {
    let (memory, mut queue) = queue_at(1);
    let options = PacketOptions { checksums: false, dummy: true };
    queue.post_inline(&source(60), Default::default(), options, Tracking::default()).unwrap();
    assert_bytes(&memory.wqe(1, 2), &format!("00000100 {INLINE_AFTER_FIRST_WORD}"));
}

#[test]
fn receive_with_room_for_two_pieces_ends_its_list() {
    let memory = Memory::new();
    let record = memory.at(RECORD).cast();
    let ring = ReceiveMemory { ring: memory.at(RING), entries: 1, stride: 32, record };
    // SAFETY: the memory is leaked, and no card writes to the buffer.
    let mut queue = unsafe { ReceiveQueue::new(ring, |_| piece(4096, 2048)) }.unwrap();
    assert_eq!(memory.read(RECORD, 4), [UNWRITTEN; 4], "nothing is posted before RTR");
    queue.refill();
    assert_bytes(
        &memory.read(RING, 32),
        "00000800 00003034 00000000 10001000  00000000 00000100 00000000 00000000",
    );
    assert_eq!(memory.record(0), 1);
}

#[test]
fn reliable_write_with_an_immediate_and_inline_send() {
    let (memory, mut queue) = queue_at(0);
    let to = RemoteSegment::new(0x1122_3344_5566_7788, 0xabcd);
    let write = Reliable::Write(to, Some(0x0102_0304));
    queue.post_reliable(write, Payload::Pointer(piece(0, 256)), SIGNALLED).unwrap();
    queue.post_reliable(Reliable::Send(None), Payload::Inline(&source(8)), SIGNALLED).unwrap();
    queue.ring_uncached();

    assert_bytes(
        &memory.wqe(0, 1),
        "00000009 00010603 00000008 01020304  11223344 55667788 0000abcd 00000000
         00000100 00003034 00000000 10000000",
    );
    let send = "0000010a 00010602 00000008 00000000  80000008 00010203 04050607";
    assert_bytes(&memory.wqe(1, 1), send);
    assert_bytes(&memory.read(REGISTER, 12), "0000010a 00010602 eeeeeeee");
    assert_eq!(memory.record(1), 2);
}

#[test]
fn an_immediate_reaches_both_the_ring_and_blueflame_when_its_wqe_wraps() {
    let (memory, mut queue) = queue_at(15);
    queue.post_reliable(Reliable::Send(Some(7)), Payload::Inline(&source(92)), SIGNALLED).unwrap();
    queue.ring();

    let start = "00000f0b 00010607 00000008 00000007  8000005c 00010203";
    assert_bytes(&memory.wqe(15, 2), start);
    assert_bytes(&memory.read(REGISTER + BLUEFLAME, 64), start);
}
