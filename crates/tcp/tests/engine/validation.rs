//! Segments that must not be believed (RFC 5961, RFC 7323 §5), and those that need the kernel.

use shunt_tcp::{DropCause, HandBack, Seq, Snapshot, Totals};

use crate::peer::{Bench, MS, MSS, ack, data, nodelay, plain, sack, spans, stamped};
use crate::wire::{ACK, FIN, Packet, RST, SYN, URG};

fn flagged(flags: u8, seq: u32) -> Packet {
    Packet { flags, seq, ..ack(0) }
}

fn stamp(value: u32, packet: Packet) -> Packet {
    Packet { stamp: Some((value, 0)), ..packet }
}

#[test]
fn each_odd_segment_has_its_cause_and_its_answer() {
    let signature = [&[19, 18][..], &[0; 18]].concat();
    let cases = [
        (Packet { flags: FIN, ..data(0, 10) }, DropCause::MissingAck, 0),
        (Packet { other_options: signature, ..data(0, 10) }, DropCause::UnexpectedSignature, 0),
        (flagged(ACK, u32::MAX), DropCause::OldSequence, 1),
        (data(60_001, 10), DropCause::BeyondWindow, 1),
        (data(1 << 31, 10), DropCause::OldSequence, 1),
        (flagged(RST, u32::MAX), DropCause::OldSequence, 0),
        (flagged(RST, 60_001), DropCause::BeyondWindow, 0),
        (flagged(RST, 1), DropCause::InexactReset, 1),
        (flagged(SYN, 0), DropCause::UnexpectedSyn, 1),
        (flagged(SYN | ACK, 900_000), DropCause::UnexpectedSyn, 1),
        (Packet { ack: 1, ..data(0, 10) }, DropCause::AckOfUnsentData, 1),
        (Packet { ack: u32::MAX, ..data(0, 10) }, DropCause::AckTooOld, 1),
    ];
    for (packet, cause, answers) in cases {
        let mut bench = Bench::established();

        let outcome = bench.feed(packet);

        assert_eq!((outcome.dropped, outcome.hand_back), (Some(cause), None));
        assert_eq!(spans(&bench.sent()), vec![(0, 0); answers], "{cause:?}");
        assert_eq!((bench.engine.rcv_nxt(), bench.engine.counters().dropped), (Seq(0), 1));
    }
}

#[test]
fn an_old_ack_within_a_window_does_not_condemn_its_payload() {
    let totals = Totals { bytes_acked: 1 << 40, ..Totals::default() };
    let mut bench = Bench::new(Snapshot { snd_una: Seq(100_000), totals, ..plain() }, nodelay());

    assert!(!bench.feed(Packet { ack: 39_999, ..data(0, 10) }).readable);
    assert!(bench.feed(Packet { ack: 40_000, ..data(0, 10) }).readable);
}

#[test]
fn challenges_are_limited_to_two_a_second() {
    let mut bench = Bench::established();

    for _ in 0..100 {
        bench.answer_to(flagged(RST, 1));
        bench.now += 10 * MS;
    }

    assert_eq!((bench.engine.counters().challenge_acks, bench.info().totals.segs_out), (2, 2));
}

#[test]
fn a_reset_counts_at_the_next_byte_or_after_the_highest_one_held() {
    let mut bench = Bench::established();
    bench.feed(data(100, 10));
    bench.feed(data(200, 10));

    assert_eq!(bench.feed(flagged(RST, 110)).hand_back, None);
    assert_eq!(bench.feed(flagged(RST, 210)).hand_back, Some(HandBack::Reset));
    assert_eq!(bench.feed(flagged(RST | ACK, 0)).hand_back, Some(HandBack::Reset));
}

#[test]
fn urgent_data_is_left_whole_for_the_kernel() {
    let mut bench = Bench::established();

    let outcome = bench.feed(Packet { flags: ACK | URG, ..data(0, 10) });

    assert_eq!((outcome.hand_back, bench.engine.readable()), (Some(HandBack::Urgent), 0));
}

#[test]
fn paws_starts_from_the_first_timestamp_seen_and_spares_resets() {
    let mut bench = Bench::new(stamped(), nodelay());
    let first = 0x9000_0000;
    bench.answer_to(stamp(first, data(0, 10)));

    assert_eq!(bench.feed(stamp(first - 2, data(10, 10))).dropped, Some(DropCause::OldTimestamp));
    assert!(bench.feed(stamp(first - 1, data(10, 10))).readable);
    assert_eq!(bench.feed(stamp(first - 99, flagged(RST, 20))).hand_back, Some(HandBack::Reset));
}

#[test]
fn paws_forgets_a_timestamp_that_may_have_wrapped() {
    let mut bench = Bench::new(stamped(), nodelay());
    bench.answer_to(stamp(900, data(0, 10)));

    bench.now += 3_000_000 * MS;

    assert!(bench.feed(stamp(100, data(10, 10))).readable);
}

#[test]
fn an_overtaken_duplicate_ack_passes_paws() {
    let mut bench = Bench::with_flight(stamped(), 4);
    bench.feed(stamp(900, ack(0)));

    bench.feed(stamp(890, sack(0, &[(MSS, 2 * MSS)])));

    assert_eq!(bench.info().sacked, 1);
}

#[test]
fn a_malformed_option_is_skipped_with_those_after_it() {
    for other_options in [vec![8, 0, 19, 18], vec![1, 1, 5, 40], vec![1, 1, 1, 8], vec![0, 9, 9, 9]]
    {
        assert!(Bench::established().feed(Packet { other_options, ..data(0, 10) }).readable);
    }
}

#[test]
fn sack_blocks_that_are_backwards_unsent_or_partial_mark_nothing() {
    let mut bench = Bench::with_flight(plain(), 4);

    bench.feed(sack(0, &[(3000, 1000), (3000, 4001), (1001, 2999)]));

    assert_eq!((bench.info().sacked, bench.info().unacked), (0, 4));
}
