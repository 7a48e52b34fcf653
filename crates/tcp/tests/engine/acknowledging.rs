//! When an acknowledgement travels alone, and what it echoes.

use shunt_tcp::{Seq, Snapshot};

use crate::peer::{Bench, MS, MSS, RTO, data, nodelay, plain, stamped};
use crate::wire::{ACK, CWR, ECE, Packet};

fn delaying(snapshot: Snapshot) -> Bench {
    let mut bench = Bench::new(snapshot, nodelay());
    bench.engine.quick_ack(false);
    bench
}

#[test]
fn requests_and_responses_need_no_bare_ack_after_the_first() {
    let mut bench = Bench::established();
    let mut bare = 0;

    for round in 0..5000 {
        bench.now += 20;
        bare += bench.answer_to(Packet { ack: 64 * round, ..data(64 * round, 64) }).len();
        bare += bench.read(64).len();
        assert_eq!(bench.write(64)[0].ack, 64 * (round + 1));
    }

    assert_eq!(bare, 1);
}

#[test]
fn sixteen_quick_acks_start_a_stream_and_restart_it_after_a_pause() {
    let mut bench = Bench::established();
    let acks: Vec<_> = (0..20).map(|at| bench.answer_to(data(at * MSS, MSS)).len()).collect();
    assert_eq!((&acks[..16], &acks[16..]), (&[1; 16][..], &[0, 1, 0, 1][..]));

    bench.now += RTO + 1;

    assert_eq!(bench.answer_to(data(20 * MSS, MSS)).len(), 1);
}

#[test]
fn an_unanswered_request_is_acknowledged_after_40_ms_and_ends_ping_pong() {
    let mut bench = delaying(plain());
    assert_eq!(bench.answer_to(data(0, 10)), []);
    assert_eq!(bench.read(10), []);

    assert_eq!(bench.expire(), (40 * MS, None));

    assert_eq!(bench.sent()[0].ack, 10);
    assert!(bench.engine.is_quick_ack());
    assert_eq!(bench.engine.deadline(), None);
}

#[test]
fn draining_two_small_segments_is_acknowledged() {
    let mut bench = delaying(plain());
    bench.feed(data(0, 10));
    bench.feed(data(10, 10));

    assert_eq!(bench.read(15), []);
    assert_eq!(bench.read(5)[0].ack, 20);
}

#[test]
fn quick_ack_sends_what_was_delayed() {
    let mut bench = delaying(plain());
    bench.feed(data(0, 10));

    bench.engine.quick_ack(true);

    assert_eq!(bench.sent()[0].ack, 10);
}

#[test]
fn an_ack_that_the_kernel_owed_is_sent() {
    let mut bench = Bench::new(Snapshot { rcv_nxt: Seq(10), ..plain() }, nodelay());

    bench.expire();

    assert_eq!(bench.sent()[0].ack, 10);
}

/// RFC 7323 §4.3.
#[test]
fn the_echo_is_of_the_oldest_unacknowledged_segment_in_order() {
    let mut bench = delaying(stamped());
    let mut echo = |seq, value| {
        let sent = bench.answer_to(Packet { stamp: Some((value, 0)), ..data(seq, MSS) });
        sent.first().map(|it| it.stamp.unwrap().1)
    };

    assert_eq!(echo(0, 70), None);
    assert_eq!(echo(MSS, 71), Some(70));
    assert_eq!(echo(3 * MSS, 72), Some(70));
    assert_eq!(echo(2 * MSS, 73), Some(73));
}

/// RFC 3168 §6.1.3.
#[test]
fn congestion_is_echoed_until_the_peer_confirms() {
    let mut bench = delaying(Snapshot { ecn: true, ..plain() });

    assert_eq!(bench.answer_to(Packet { marked: true, ..data(0, 10) })[0].flags, ACK | ECE);
    assert_eq!(bench.answer_to(data(10, 2 * MSS))[0].flags, ACK | ECE);
    assert_eq!(bench.answer_to(Packet { flags: ACK | CWR, ..data(2010, 10) })[0].flags, ACK);
}
