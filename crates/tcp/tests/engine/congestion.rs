//! How the congestion window grows and shrinks.

use shunt_tcp::{Algorithm, Options, Snapshot};

use crate::peer::{Bench, MS, MSS, RTO, RTT, ack, nodelay, plain, sack};
use crate::wire::{ACK, CWR, ECE, Packet};

fn bulk(congestion: Algorithm, cwnd: u32, ssthresh: u32) -> Bench {
    let snapshot =
        Snapshot { cwnd, ssthresh, ecn: true, snd_wscale: 10, snd_wnd: 1 << 25, ..plain() };
    Bench::new(snapshot, Options { congestion, ..nodelay() })
}

/// Keeps the window full while each segment in flight is acknowledged. Returns the new window.
fn round(bench: &mut Bench, rtt: u64, flags: u8) -> u32 {
    bench.write((1 << 24) - bench.info().notsent_bytes);
    bench.now += rtt;
    let (start, end) = (bench.engine.snd_una().0, bench.engine.snd_nxt().0);
    for up_to in (start + MSS..=end).step_by(MSS as usize) {
        bench.answer_to(Packet { flags, ..ack(up_to) });
    }
    bench.info().snd_cwnd
}

#[test]
fn reno_doubles_to_the_threshold_and_then_adds_one() {
    let mut bench = bulk(Algorithm::Reno, 10, 40);

    assert_eq!([(); 4].map(|()| round(&mut bench, RTT, ACK)), [20, 40, 41, 42]);
}

#[test]
fn without_congestion_control_neither_a_mark_nor_a_timeout_holds_the_sender_back() {
    let mut bench = bulk(Algorithm::Unlimited, 10, 40);
    let window = bench.info().snd_cwnd;

    bench.write(100 * MSS);
    assert_eq!(bench.info().notsent_bytes, 0);
    bench.answer_to(Packet { flags: ACK | ECE, ..ack(MSS) });
    bench.expire();
    assert_eq!(bench.sent().len(), 1, "the tail loss probe");
    bench.expire();

    assert_eq!(bench.sent().len(), 99);
    assert_eq!(bench.info().snd_cwnd, window);
}

#[test]
fn a_window_that_is_not_used_does_not_grow() {
    let mut bench = Bench::established();

    for sent in 1..100 {
        bench.write(2 * MSS);
        bench.feed(ack(sent * 2 * MSS));
    }

    assert_eq!(bench.info().snd_cwnd, 10);
}

/// RFC 9438 §4.2: from 700, K = ∛(300 / 0.4) is 9.1 s.
#[test]
fn cubic_lingers_at_the_window_where_it_met_congestion() {
    let mut bench = bulk(Algorithm::Cubic, 1000, 1000);
    round(&mut bench, 100 * MS, ACK | ECE);
    assert_eq!(bench.info().snd_ssthresh, 700);

    let windows: Vec<_> = (0..150).map(|_| round(&mut bench, 100 * MS, ACK)).collect();

    for (round, expected) in [(30, 909), (60, 988), (91, 1000), (149, 1078)] {
        assert!(windows[round].abs_diff(expected) < 15, "round {round}: {}", windows[round]);
    }
}

#[test]
fn cubic_leaves_slow_start_when_the_delay_grows() {
    let mut bench = bulk(Algorithm::Cubic, 10, 0);
    assert_eq!([(); 2].map(|()| round(&mut bench, RTT, ACK)), [20, 40]);

    assert!(round(&mut bench, 2 * RTT, ACK) < 60);
}

/// RFC 3168 §6.1.2.
#[test]
fn ece_reduces_the_window_once_per_round_and_is_confirmed_once() {
    let mut bench = bulk(Algorithm::Reno, 20, 20);
    assert!(bench.write(100 * MSS).iter().all(|it| it.marked));

    let echo = |up_to| Packet { flags: ACK | ECE, ..ack(up_to * MSS) };
    let sent: Vec<_> = (1..=20).flat_map(|up_to| bench.answer_to(echo(up_to))).collect();

    assert_eq!((sent.len(), bench.info().snd_ssthresh), (10, 10));
    assert_eq!(sent[0].flags, ACK | CWR);
    assert!(sent[1..].iter().all(|it| it.flags == ACK));
}

#[test]
fn cwr_is_never_in_a_segment_that_the_device_cuts() {
    let snapshot = Snapshot { cwnd: 40, ecn: true, snd_wscale: 10, snd_wnd: 1 << 25, ..plain() };
    let mut bench = Bench::new(snapshot, Options { segmentation_limit: 8500, ..nodelay() });
    bench.write(8 * MSS);
    bench.answer_to(Packet { flags: ACK | ECE, ..ack(8 * MSS) });

    let sent = bench.write(8 * MSS);

    assert_eq!((sent[0].flags & CWR, sent[0].segment_size), (CWR, 0));
    assert!(sent[1..].iter().all(|it| it.flags & CWR == 0));
}

/// RFC 3168 §6.1.5.
#[test]
fn a_retransmission_is_not_ecn_capable() {
    let mut bench = Bench::with_flight(Snapshot { ecn: true, ..plain() }, 4);

    assert!(!bench.answer_to(sack(0, &[(MSS, 4 * MSS)]))[0].marked);
}

/// RFC 2861.
#[test]
fn the_window_halves_for_each_timeout_spent_idle() {
    for (slow_start_after_idle, idle, cwnd) in
        [(true, RTO, 48), (true, 2 * RTO + 1, 12), (true, 99 * RTO, 10), (false, 99 * RTO, 48)]
    {
        let options = Options { slow_start_after_idle, ..nodelay() };
        let mut bench = Bench::new(Snapshot { cwnd: 48, ..plain() }, options);
        bench.now += idle;

        assert_eq!(bench.write(50 * MSS).len(), cwnd);
    }
}
