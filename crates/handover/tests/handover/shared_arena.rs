//! Shared memory, without any socket.

use shunt_handover::{ByteRing, SharedArena, Stream};
use shunt_sys::Errno;
use shunt_tcp::Seq;

use crate::traffic::{Dice, KB, MB, assert_pattern, pattern};

/// Sequence numbers and ring indices both wrap just after this.
const START: Seq = Seq(u32::MAX - 700);

#[test]
fn a_growing_ring_keeps_bytes_that_came_out_of_order() {
    let mut stream = SharedArena::new().unwrap().stream().unwrap();
    stream.publish_read(START);
    stream.publish_received(START + 100);
    stream.receive_ring_mut().write(START, &pattern(0..100));
    stream.receive_ring_mut().write(START + 600, &pattern(600..2048));
    for capacity in [3000, 64 * KB, 9 * MB] {
        stream.reserve_receive(capacity).unwrap();
        let ring = stream.receive_ring();
        assert_eq!(ring.capacity(), capacity.next_power_of_two());
        assert_pattern(&ring.slices(START, 100).concat(), 0);
        assert_pattern(&ring.slices(START + 600, 1448).concat(), 600);
        assert!(ring.memory().addr().get().is_multiple_of(ring.capacity().min(4 * KB)));
    }
}

#[test]
fn a_ring_shrinks_only_when_empty_and_refuses_absurd_sizes() {
    let shared_arena = SharedArena::new().unwrap();
    let mut stream = shared_arena.stream().unwrap();
    stream.reserve_send(MB).unwrap();
    stream.send_ring_mut().write(Seq(0), &pattern(0..2 * MB));
    stream.publish_written(Seq(MB as u32));
    stream.shrink_send().unwrap();
    assert_eq!(stream.reserve_send(usize::MAX), Err(Errno::NOMEM));
    assert!(stream.send_ring().slices(Seq(0), usize::MAX).concat() == pattern(0..MB));

    stream.publish_acknowledged(Seq(MB as u32), 0);
    stream.shrink_send().unwrap();
    assert_eq!(stream.send_ring().capacity(), ByteRing::SMALLEST);
    assert!(shared_arena.resident().unwrap() < MB as u64 / 4);
}

#[test]
fn bytes_that_bypass_the_ring_never_count_as_unread() {
    let stream = SharedArena::new().unwrap().stream().unwrap();
    stream.publish_read(Seq(500));
    assert_eq!((stream.progress().received, stream.progress().unread()), (Seq(500), 0));
}

#[test]
fn idle_streams_cost_under_6_kb_and_released_ones_nothing() {
    let shared_arena = SharedArena::new().unwrap();
    let mut streams: Vec<Stream> = (0..2000).map(|_| shared_arena.stream().unwrap()).collect();
    for stream in &mut streams {
        stream.send_ring_mut().write(START, &[1; 2048]);
        stream.receive_ring_mut().write(START, &[2; 2048]);
    }
    assert!((2000 * 4096..2000 * 6000).contains(&shared_arena.resident().unwrap()));
    drop(streams);
    assert_eq!(shared_arena.resident(), Ok(0));
}

#[test]
fn streams_never_share_memory() {
    let (shared_arena, mut dice) = (SharedArena::new().unwrap(), Dice(3));
    let mut streams: Vec<(Stream, Vec<u8>)> = Vec::new();
    for mark in 0..2000 {
        let (mut stream, len) = (shared_arena.stream().unwrap(), 1 << dice.below(17));
        let bytes = pattern(mark..mark + len);
        stream.reserve_send(len).unwrap();
        stream.send_ring_mut().write(START, &bytes);
        streams.push((stream, bytes));
        if streams.len() > 100 {
            let (stream, bytes) = streams.swap_remove(dice.below(100));
            assert!(stream.send_ring().slices(START, bytes.len()).concat() == bytes);
        }
    }
}
