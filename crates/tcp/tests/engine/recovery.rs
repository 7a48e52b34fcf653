//! Finding and repairing losses, and taking back a repair that was not needed.

use shunt_tcp::{CongestionState, Snapshot};

use crate::peer::{Bench, MS, MSS, RTO, RTT, ack, plain, sack, spans, stamped};
use crate::wire::Packet;

/// The first of ten segments has just been sent again.
fn recovering(snapshot: Snapshot) -> Bench {
    let mut bench = Bench::with_flight(snapshot, 10);
    assert_eq!(spans(&bench.answer_to(sack(0, &[(MSS, 4 * MSS)]))), [(0, MSS)]);
    assert_eq!(bench.info().ca_state, CongestionState::Recovery);
    bench
}

#[test]
fn three_sacked_segments_start_a_recovery_with_one_reduction() {
    let mut bench = recovering(plain());
    bench.now += RTT;

    bench.feed(ack(10 * MSS));

    assert_eq!((bench.info().ca_state, bench.info().snd_ssthresh), (CongestionState::Open, 7));
    assert_eq!((bench.info().totals.total_retrans, bench.engine.deadline()), (1, None));
}

/// RFC 8985 §6.2.
#[test]
fn one_sacked_segment_starts_a_recovery_after_a_quarter_round_trip() {
    let mut bench = Bench::with_flight(plain(), 2);
    assert_eq!(bench.answer_to(sack(0, &[(MSS, 2 * MSS)])), []);

    assert_eq!(bench.expire(), (RTT / 4 + 2 * MS, None));

    assert_eq!(spans(&bench.sent()), [(0, MSS)]);
}

#[test]
fn a_reordering_timer_that_runs_late_brings_no_timeout_with_it() {
    let mut bench = Bench::with_flight(plain(), 10);
    assert_eq!(bench.answer_to(sack(0, &[(MSS, 2 * MSS)])), []);
    bench.now += 10_000_000;

    for _ in 0..2 {
        bench.engine.handle_timeout(bench.now);
        assert!(bench.engine.deadline().unwrap() > bench.now);
    }

    assert_eq!(spans(&bench.sent())[0], (0, MSS));
    assert_eq!(bench.engine.counters().rto_expiries, 0);
}

#[test]
fn once_reordering_is_seen_three_sacked_segments_are_not_enough() {
    let mut bench = Bench::with_flight(plain(), 10);
    bench.feed(sack(0, &[(MSS, 2 * MSS)]));
    bench.feed(ack(2 * MSS));

    assert_eq!(bench.answer_to(sack(2 * MSS, &[(3 * MSS, 9 * MSS)])), []);
    assert_eq!(bench.info().totals.reord_seen, 1);
}

#[test]
fn a_lost_retransmission_is_found_without_a_timeout() {
    let mut bench = recovering(plain());
    bench.feed(sack(0, &[(MSS, 10 * MSS)]));
    assert_eq!(spans(&bench.write(MSS)), [(10 * MSS, MSS)]);
    bench.now += RTT;

    assert_eq!(spans(&bench.answer_to(sack(0, &[(MSS, 11 * MSS)]))), [(0, MSS)]);
    assert_eq!(bench.engine.counters().fast_recoveries, 1);
}

#[test]
fn new_data_sent_just_before_a_retransmission_does_not_condemn_it() {
    let mut bench = Bench::with_flight(plain(), 4);
    bench.write(MSS);
    assert_eq!(spans(&bench.answer_to(sack(0, &[(MSS, 4 * MSS)]))), [(0, MSS)]);
    bench.now += RTT;

    assert_eq!(bench.answer_to(sack(0, &[(MSS, 5 * MSS)])), []);
}

/// RFC 8985 §7: nothing follows a lost tail, so no duplicate ACK can reveal it.
#[test]
fn a_lost_tail_is_repaired_by_a_probe_before_the_rto() {
    let mut bench = Bench::with_flight(plain(), 5);
    bench.feed(ack(2 * MSS));

    assert_eq!(bench.expire(), (2 * RTT + 2 * MS, None));
    assert_eq!(spans(&bench.sent()), [(4 * MSS, MSS)]);
    bench.now += RTT;

    assert_eq!(bench.answer_to(sack(2 * MSS, &[(4 * MSS, 5 * MSS)]))[0].seq, 2 * MSS);
    let counters = bench.engine.counters();
    assert_eq!((counters.tail_loss_probes, counters.rto_expiries), (1, 0));
}

#[test]
fn a_probe_prefers_new_data() {
    let mut bench = Bench::with_flight(plain(), 10);
    assert_eq!(bench.write(2 * MSS), []);

    bench.expire();

    assert_eq!(spans(&bench.sent()), [(10 * MSS, MSS)]);
}

/// RFC 8985 §7.4.
#[test]
fn a_probe_costs_window_only_if_it_repaired_a_loss() {
    for (blocks, cwnd) in [(&[][..], 7), (&[(MSS, 2 * MSS)][..], 10)] {
        let mut bench = Bench::with_flight(plain(), 2);
        bench.expire();
        bench.sent();
        bench.feed(sack(2 * MSS, blocks));
        bench.write(10);

        bench.feed(ack(2 * MSS + 10));

        assert_eq!(bench.info().snd_cwnd, cwnd);
    }
}

/// RFC 3708.
#[test]
fn a_duplicate_sack_undoes_a_finished_recovery() {
    let mut bench = recovering(plain());
    bench.feed(ack(10 * MSS));

    bench.feed(sack(10 * MSS, &[(0, MSS)]));

    assert_eq!((bench.info().snd_cwnd, bench.engine.counters().undone_recoveries), (10, 1));
}

/// RFC 3522.
#[test]
fn an_echo_older_than_the_retransmission_undoes_the_recovery() {
    for (echo, undone) in [(5000, 1), (5010, 0), (0, 0)] {
        let mut bench = recovering(stamped());

        bench.feed(Packet { stamp: Some((1, echo)), ..ack(4 * MSS) });

        assert_eq!(bench.engine.counters().undone_recoveries, undone);
    }
}

#[test]
fn a_needless_timeout_does_not_resend_the_whole_window() {
    let mut bench = Bench::with_flight(Snapshot { sack: false, ..stamped() }, 10);
    bench.expire();
    assert_eq!(spans(&bench.sent()), [(0, MSS)]);

    assert_eq!(bench.answer_to(Packet { stamp: Some((1, 5000)), ..ack(2 * MSS) }), []);
    assert_eq!(bench.info().ca_state, CongestionState::Open);
}

/// RFC 6582.
#[test]
fn without_sack_duplicate_acks_and_partial_acks_repair_the_holes() {
    let mut bench = Bench::with_flight(Snapshot { sack: false, ..plain() }, 10);
    assert_eq!(bench.answer_to(ack(0)), []);
    assert_eq!(bench.answer_to(ack(0)), []);

    assert_eq!(spans(&bench.answer_to(ack(0))), [(0, MSS)]);
    for _ in 0..5 {
        assert_eq!(bench.answer_to(ack(0)), []);
    }
    assert_eq!(spans(&bench.answer_to(ack(5 * MSS))), [(5 * MSS, MSS)]);

    bench.feed(ack(10 * MSS));
    assert_eq!((bench.info().ca_state, bench.info().snd_ssthresh), (CongestionState::Open, 7));
}

#[test]
fn small_lost_segments_are_sent_again_as_one() {
    let mut bench = Bench::with_flight(Snapshot { sack: false, ..plain() }, 0);
    for _ in 0..5 {
        bench.write(10);
    }

    assert_eq!(bench.expire(), (RTO, None));

    assert_eq!(spans(&bench.sent()), [(0, 50)]);
}

/// RFC 2018 §8.
#[test]
fn data_that_the_peer_reported_and_discarded_is_sent_again() {
    let mut bench = Bench::with_flight(plain(), 2);
    bench.feed(sack(0, &[(MSS, 2 * MSS)]));
    bench.feed(ack(MSS));

    bench.expire();

    assert_eq!(spans(&bench.sent()), [(MSS, MSS)]);
}
