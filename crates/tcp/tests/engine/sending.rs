//! Which of the written bytes leave, when, and in what shape.

use shunt_tcp::{BufferLimit, Options, Seq, Snapshot, Timestamps};

use crate::peer::{Bench, MS, MSS, RTO, RTT, ack, data, nodelay, plain, spans, stamped};
use crate::wire::{ACK, PSH, Packet};

#[test]
fn only_the_last_segment_of_a_write_is_pushed() {
    let sent = Bench::established().write(2500);

    assert_eq!(spans(&sent), [(0, MSS), (MSS, MSS), (2000, 500)]);
    assert_eq!(sent.iter().map(|it| it.flags).collect::<Vec<_>>(), [ACK, ACK, ACK | PSH]);
}

#[test]
fn the_fast_path_does_what_the_general_path_does() {
    let mut bench = Bench::new(Snapshot { ecn: true, ..stamped() }, nodelay());
    let general = bench.write(64);
    let general_wait = bench.engine.deadline().unwrap() - bench.now;
    bench.now += RTT;
    assert!(bench.feed(ack(64)).write_space);
    assert_eq!(bench.engine.deadline(), None);

    let fast = bench.write(64);

    assert_eq!(fast, [Packet { seq: 64, stamp: Some((5010, 0)), ..general[0].clone() }]);
    assert_eq!(bench.engine.deadline(), Some(bench.now + general_wait));
    let totals = bench.info().totals;
    assert_eq!((totals.bytes_sent, totals.bytes_acked, totals.data_segs_out), (128, 64, 2));
}

#[test]
fn small_segments_stop_at_either_window() {
    for (snd_wnd, sent) in [(60_000, 10), (45, 4)] {
        let mut bench = Bench::new(Snapshot { snd_wnd, ..plain() }, nodelay());

        assert_eq!((0..20).flat_map(|_| bench.write(10)).count(), sent);
    }
}

#[test]
fn nagle_holds_a_small_segment_only_behind_another_small_one() {
    let mut bench = Bench::new(plain(), Options::default());
    assert_eq!(spans(&bench.write(1100)), [(0, MSS), (MSS, 100)]);

    assert_eq!(bench.write(10), []);
    assert_eq!(bench.write(10), []);
    assert_eq!(bench.answer_to(ack(MSS)), []);

    assert_eq!(spans(&bench.answer_to(ack(1100))), [(1100, 20)]);
}

#[test]
fn setting_nodelay_releases_what_nagle_held() {
    let mut bench = Bench::new(plain(), Options::default());
    bench.write(10);
    bench.write(10);

    bench.engine.set_options(&nodelay());

    assert_eq!(spans(&bench.sent()), [(10, 10)]);
}

#[test]
fn a_cork_passes_full_segments_and_holds_the_rest_until_removed() {
    let mut bench = Bench::new(plain(), Options { cork: true, ..nodelay() });
    assert_eq!(bench.write(600), []);
    assert_eq!(spans(&bench.write(600)), [(0, MSS)]);

    bench.engine.set_options(&nodelay());

    assert_eq!(spans(&bench.sent()), [(MSS, 200)]);
}

#[test]
fn more_is_awaited_for_200_ms_at_most() {
    let mut bench = Bench::established();
    bench.engine.written(10, true);
    assert_eq!(bench.sent(), []);
    assert_eq!(spans(&bench.write(5)), [(0, 15)]);
    bench.feed(ack(15));

    bench.engine.written(10, true);
    assert_eq!(bench.sent(), []);
    bench.now += 150 * MS;
    bench.engine.written(10, true);
    assert_eq!(bench.sent(), []);

    assert_eq!(bench.expire(), (50 * MS, None));
    assert_eq!(spans(&bench.sent()), [(15, 20)]);
}

#[test]
fn more_is_awaited_only_until_an_acknowledgement() {
    let mut bench = Bench::established();
    bench.engine.written(MSS as usize + 10, true);
    assert_eq!(spans(&bench.sent()), [(0, MSS)]);

    assert!(bench.answer_to(data(0, 5)).iter().all(|packet| packet.len == 0));

    assert_eq!(spans(&bench.answer_to(Packet { seq: 5, ..ack(MSS) })), [(MSS, 10)]);
}

#[test]
fn an_acknowledgement_releases_neither_a_cork_nor_part_of_a_call() {
    let mut corked = Bench::new(plain(), Options { cork: true, ..nodelay() });
    corked.engine.written(MSS as usize + 10, true);
    let mut in_part = Bench::established();
    in_part.engine.written_in_part(MSS as usize + 10);

    for mut bench in [corked, in_part] {
        assert_eq!(spans(&bench.sent()), [(0, MSS)]);
        assert_eq!(bench.answer_to(ack(MSS)), []);
    }
}

#[test]
fn a_record_under_a_cork_leaves_alone_once_bytes_follow_it() {
    let mut bench = Bench::new(plain(), Options { cork: true, ..nodelay() });
    assert_eq!(bench.write(100), []);
    bench.engine.end_record();

    assert_eq!(spans(&bench.write(50)), [(0, 100)]);
    assert_eq!(bench.write(50), []);
}

#[test]
fn records_behind_a_closed_window_keep_their_ends() {
    let mut bench = Bench::new(Snapshot { snd_wnd: 0, ..plain() }, nodelay());
    for len in [100, MSS + 200, 300] {
        assert_eq!(bench.write(len), []);
        bench.engine.end_record();
    }

    let sent = bench.answer_to(ack(0));

    assert_eq!(spans(&sent), [(0, 100), (100, MSS), (MSS + 100, 200), (MSS + 300, 300)]);
}

#[test]
fn busy_time_covers_flights_and_waits_for_the_window_but_not_idleness() {
    let mut bench = Bench::established();
    bench.write(10);
    bench.now += 3 * MS;
    assert_eq!(bench.info().times.busy, 3 * MS);
    bench.answer_to(Packet { window: 0, ..ack(10) });
    bench.now += 50 * MS;

    bench.write(10);
    bench.now += 20 * MS;
    assert_eq!(spans(&bench.answer_to(ack(10))), [(10, 10)]);
    bench.now += 4 * MS;
    bench.answer_to(ack(20));
    bench.now += 50 * MS;

    let times = bench.info().times;
    assert_eq!((times.busy, times.rwnd_limited, times.sndbuf_limited), (27 * MS, 20 * MS, 0));
}

#[test]
fn the_time_behind_a_full_send_buffer_is_counted() {
    let send_buffer = shunt_tcp::BufferLimit { size: 2 * MSS, locked: true, max: 0 };
    let mut bench = Bench::new(plain(), Options { send_buffer, ..nodelay() });
    bench.write(2 * MSS);
    bench.now += 7 * MS;
    bench.answer_to(ack(2 * MSS));
    bench.now += 50 * MS;

    assert_eq!(bench.info().times.sndbuf_limited, 7 * MS);
}

#[test]
fn timeouts_in_a_row_are_timed_as_one_recovery() {
    let mut bench = Bench::new(Snapshot { sack: false, ..plain() }, nodelay());
    bench.write(10);
    bench.expire();
    bench.sent();
    let (wait, _) = bench.expire();
    bench.sent();
    bench.answer_to(ack(10));
    bench.now += 50 * MS;

    let times = bench.info().times;
    assert_eq!((times.rto_recoveries, times.rto_recovery), (1, wait));
}

/// RFC 9293 §3.8.6.2.1.
#[test]
fn a_sliver_of_window_is_used_only_after_a_timeout() {
    let mut bench = Bench::new(Snapshot { snd_wnd: 300, max_window: 60_000, ..plain() }, nodelay());
    assert_eq!(bench.write(2 * MSS), []);

    assert_eq!(bench.expire(), (RTO, None));

    assert_eq!(spans(&bench.sent()), [(0, 300)]);
}

#[test]
fn a_peer_whose_whole_window_is_under_a_segment_is_not_kept_waiting() {
    let mut bench = Bench::new(Snapshot { snd_wnd: 300, ..plain() }, nodelay());

    assert_eq!(spans(&bench.write(2 * MSS)), [(0, 300)]);
}

#[test]
fn the_peers_window_is_scaled_and_an_overtaken_one_is_ignored() {
    let mut bench = Bench::new(Snapshot { snd_wscale: 7, ..plain() }, nodelay());

    bench.feed(Packet { seq: 10, window: 3, ..ack(0) });
    bench.feed(Packet { seq: 0, window: 900, ..ack(0) });

    assert_eq!(bench.engine.snd_wnd(), 3 << 7);
}

#[test]
fn an_offloaded_segment_spans_many_and_is_split_by_sack() {
    let options = Options { segmentation_limit: 8500, ..nodelay() };
    let mut bench = Bench::new(Snapshot { cwnd: 40, ..plain() }, options);
    let sent = bench.write(8300);
    assert_eq!(spans(&sent), [(0, 8000), (8000, 300)]);
    assert_eq!((sent[0].segment_size, sent[1].segment_size), (1000, 0));
    bench.now += RTT;

    let repair = bench.answer_to(crate::peer::sack(2000, &[(4000, 8300)]));

    assert_eq!(spans(&repair), [(2000, 2000)]);
    assert_eq!((bench.info().sacked, bench.info().retrans), (5, 2));
}

#[test]
fn what_a_full_device_refuses_is_still_owed() {
    let mut bench = Bench::established();
    bench.engine.written(3 * MSS as usize, false);

    bench.engine.transmit(bench.now, |outgoing| outgoing.seq == Seq(0));

    assert_eq!((bench.engine.snd_nxt(), bench.info().totals.segs_out), (Seq(MSS), 1));
    assert_eq!(spans(&bench.sent()), [(MSS, MSS), (2 * MSS, MSS)]);
}

#[test]
fn writable_needs_a_third_of_the_buffer() {
    let send_buffer = BufferLimit { size: 9000, locked: true, max: 1 << 20 };
    let mut bench = Bench::new(plain(), Options { send_buffer, ..nodelay() });
    bench.write(9000);
    assert_eq!(bench.engine.send_space(), 0);

    bench.feed(ack(2000));
    assert_eq!((bench.engine.send_space(), bench.engine.writable()), (2000, false));
    bench.feed(ack(3000));
    assert_eq!((bench.engine.send_space(), bench.engine.writable()), (3000, true));
}

#[test]
fn notsent_lowat_counts_only_unsent_bytes() {
    let mut bench = Bench::new(plain(), Options { notsent_lowat: Some(4000), ..nodelay() });
    bench.write(10 * MSS);
    assert!(bench.engine.writable());

    bench.write(2000);
    assert!(!bench.engine.writable() && bench.engine.send_space() > 0);
    bench.write(2000);
    assert_eq!(bench.engine.send_space(), 0);
}

#[test]
fn timestamps_continue_from_the_kernels_clock() {
    for (microseconds, later) in [(false, 2), (true, 2999)] {
        let timestamps = Some(Timestamps { value: u32::MAX, microseconds });
        let mut bench = Bench::new(Snapshot { timestamps, ..stamped() }, nodelay());
        bench.now += 3 * MS;

        assert_eq!(bench.write(1)[0].stamp, Some((later, 0)));
        assert_eq!(bench.engine.snapshot(bench.now).timestamps.unwrap().value, later);
    }
}

#[test]
fn a_held_timestamp_clock_stands_still_and_then_runs_on() {
    let mut bench = Bench::new(stamped(), nodelay());
    bench.engine.hold_timestamps_until(bench.now + MS);

    let stamps = [0, MS, MS].map(|pause| {
        bench.now += pause;
        bench.write(1)[0].stamp.unwrap().0
    });

    assert_eq!(stamps, [5001, 5001, 5002]);
}

#[test]
fn a_snapshot_survives_the_round_trip() {
    let snapshot = Snapshot {
        snd_una: Seq(u32::MAX - 5),
        snd_nxt: Seq(100),
        write_end: Seq(900),
        snd_wl1: Seq(40),
        max_window: 70_000,
        read_seq: Seq(10),
        rcv_wup: Seq(30),
        rcv_nxt: Seq(50),
        snd_wscale: 3,
        rcv_wscale: 9,
        rttvar: 44,
        cwnd: 17,
        ssthresh: 12,
        ..stamped()
    };
    let bench = Bench::new(snapshot, nodelay());

    assert_eq!(bench.engine.snapshot(bench.now), snapshot);
}
