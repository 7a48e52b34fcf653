//! Retransmission, persist, keepalive and user timeouts.

use shunt_tcp::{Keepalive, Options, Snapshot, Stall};

use crate::peer::{Bench, MS, MSS, RTO, RTT, ack, nodelay, plain, spans};
use crate::wire::Packet;

const PROBE: [(u32, u32); 1] = [(u32::MAX, 0)];
const KEEPALIVE: Option<Keepalive> =
    Some(Keepalive { idle: 5000 * MS, interval: 1000 * MS, probes: 2 });

fn without_sack() -> Snapshot {
    Snapshot { sack: false, ..plain() }
}

fn closed_window(up_to: u32) -> Packet {
    Packet { window: 0, ..ack(up_to) }
}

/// RFC 6298 §2.
#[test]
fn the_first_sample_replaces_the_one_second_default() {
    let mut bench = Bench::new(Snapshot { srtt: 0, ..plain() }, nodelay());
    assert_eq!(bench.info().rto, 1_000_000);
    bench.write(1);
    bench.now += 300 * MS;

    bench.feed(ack(1));

    let info = bench.info();
    assert_eq!((info.rtt, info.rttvar, info.rto), (300_000, 150_000, 900_000));
}

#[test]
fn requests_and_responses_keep_the_estimate_current() {
    let mut bench = Bench::established();

    for sent in 1..=400 {
        bench.write(1);
        bench.now += 50;
        bench.feed(ack(sent));
    }

    assert!(bench.info().rtt < 100 && bench.info().min_rtt == 50, "{:?}", bench.info());
}

#[test]
fn the_second_timeout_in_a_row_asks_for_the_kernel() {
    let mut bench = Bench::with_flight(without_sack(), 3);
    assert_eq!(bench.expire(), (RTO - RTT, None));
    assert_eq!(spans(&bench.sent()), [(0, MSS)]);

    assert_eq!(bench.expire(), (2 * RTO, Some(Stall::Retransmissions)));
}

#[test]
fn a_path_that_has_lately_lost_a_segment_gets_five_timeouts() {
    for (pause, expected) in [(0, 5), (31_000 * MS, 2)] {
        let mut bench = Bench::with_flight(without_sack(), 1);
        bench.expire();
        bench.sent();
        bench.feed(ack(MSS));
        bench.now += pause;
        bench.write(MSS);

        let stalled_at = (1..10).find(|_| (bench.expire().1, bench.sent()).0.is_some());

        assert_eq!(stalled_at, Some(expected));
    }
}

/// RFC 6298 §3: without timestamps a retransmission gives no sample.
#[test]
fn progress_between_timeouts_starts_the_count_again() {
    let mut bench = Bench::with_flight(without_sack(), 3);
    bench.expire();
    bench.sent();

    assert_eq!(spans(&bench.answer_to(ack(MSS))), [(MSS, MSS), (2 * MSS, MSS)]);
    assert_eq!(bench.expire(), (RTO, None));
}

#[test]
fn data_that_the_kernel_left_in_flight_is_retransmitted() {
    let end = shunt_tcp::Seq(1500);
    let mut bench = Bench::new(Snapshot { snd_nxt: end, write_end: end, ..plain() }, nodelay());

    bench.expire();

    assert_eq!(spans(&bench.sent()), [(MSS, 500)]);
}

#[test]
fn a_closed_window_is_probed_for_as_long_as_the_peer_answers() {
    let mut bench = Bench::new(Snapshot { snd_wnd: 0, ..plain() }, nodelay());
    assert_eq!(bench.write(10), []);

    for probe in 0..40 {
        assert_eq!(bench.expire(), ((RTO << probe).min(120_000 * MS), None));
        assert_eq!(spans(&bench.sent()), PROBE);
        assert_eq!(bench.answer_to(closed_window(0)), []);
    }

    assert_eq!(spans(&bench.answer_to(ack(0))), [(0, 10)]);
    assert_eq!(bench.engine.deadline(), Some(bench.now + RTO));
}

#[test]
fn fifteen_unanswered_window_probes_time_out() {
    let mut bench = Bench::new(Snapshot { snd_wnd: 0, ..plain() }, nodelay());
    bench.write(10);

    assert_eq!((0..20).position(|_| bench.expire().1 == Some(Stall::TimedOut)), Some(15));
}

#[test]
fn a_peer_that_takes_back_its_window_but_answers_is_not_stalled() {
    let mut bench = Bench::with_flight(without_sack(), 2);

    for _ in 0..5 {
        assert_eq!(bench.answer_to(closed_window(MSS)), []);
        assert_eq!(bench.expire().1, None);
        assert_eq!(spans(&bench.sent()), [(MSS, MSS)]);
        bench.now += RTT;
    }
}

#[test]
fn the_user_timeout_runs_from_the_first_retransmission_or_probe() {
    for snd_wnd in [0, 5000] {
        let options = Options { user_timeout: Some(300 * MS), ..nodelay() };
        let mut bench = Bench::new(Snapshot { snd_wnd, ..without_sack() }, options);
        bench.write(10);
        assert_eq!(bench.expire(), (RTO, None));
        bench.sent();

        assert_eq!(bench.expire(), (300 * MS, Some(Stall::TimedOut)));
    }
}

#[test]
fn keepalive_probes_a_silent_peer_and_then_gives_up() {
    let mut bench = Bench::new(plain(), Options { keepalive: KEEPALIVE, ..nodelay() });

    for wait in [5000 * MS, 1000 * MS] {
        assert_eq!(bench.expire(), (wait, None));
        assert_eq!(spans(&bench.sent()), PROBE);
    }

    assert_eq!(bench.expire(), (1000 * MS, Some(Stall::TimedOut)));
}

#[test]
fn an_answer_puts_keepalive_back_to_idle() {
    let mut bench = Bench::new(plain(), Options { keepalive: KEEPALIVE, ..nodelay() });
    bench.expire();
    bench.sent();

    bench.feed(ack(0));

    assert_eq!((bench.expire(), bench.sent()), ((1000 * MS, None), vec![]));
    assert_eq!((bench.expire(), bench.info().probes), ((4000 * MS, None), 1));
    bench.engine.set_options(&nodelay());
    assert_eq!(bench.engine.deadline(), None);
}

#[test]
fn the_user_timeout_replaces_the_count_of_keepalive_probes() {
    let options = Options { keepalive: KEEPALIVE, user_timeout: Some(10_000 * MS), ..nodelay() };
    let mut bench = Bench::new(plain(), options);

    assert_eq!((0..20).position(|_| bench.expire().1 == Some(Stall::TimedOut)), Some(5));
}
