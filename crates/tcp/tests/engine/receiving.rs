//! Payload: trimming, reassembly, SACK reports, the window, and the end of the stream.

use shunt_tcp::{BufferLimit, DropCause, HandBack, Options, Segment, Seq, Snapshot};

use crate::peer::{Bench, MS, MSS, ack, data, nodelay, plain, stamped};
use crate::wire::{ACK, FIN, Packet};

fn with_window(window: u32, rcv_wscale: u8) -> Bench {
    let receive_buffer = BufferLimit { size: 2 * window, locked: true, max: 0 };
    let snapshot = Snapshot { rcv_wnd: window, rcv_wscale, ..plain() };
    Bench::new(snapshot, Options { receive_buffer, ..nodelay() })
}

fn fin(seq: u32, len: u32) -> Packet {
    Packet { flags: ACK | FIN, ..data(seq, len) }
}

#[test]
fn only_new_bytes_inside_the_window_are_stored() {
    let mut bench = with_window(4000, 0);

    for (seq, len) in [(0, 100), (50, 100), (3900, 500), (1000, 100), (1050, 100), (950, 100)] {
        bench.feed(data(seq, len));
    }

    let out_of_order =
        [(3900, 100, false), (1000, 100, false), (1100, 50, false), (950, 50, false)];
    assert_eq!(bench.stored[..2], [(0, 100, true), (100, 50, true)]);
    assert_eq!(bench.stored[2..], out_of_order);
}

#[test]
fn filling_a_gap_makes_what_follows_readable() {
    let mut bench = Bench::established();
    assert!(!bench.feed(data(100, 100)).readable);

    assert!(bench.feed(data(0, 100)).readable);

    assert_eq!((bench.engine.readable(), bench.engine.out_of_order()), (200, &[][..]));
    assert_eq!(bench.sent()[0].ack, 200);
}

/// RFC 2018 §4.
#[test]
fn the_newest_ranges_are_reported_first() {
    for (snapshot, room) in [(plain(), 4), (stamped(), 3)] {
        let mut bench = Bench::new(snapshot, nodelay());
        for seq in [100, 500, 300, 900, 700] {
            bench.feed(data(seq, 10));
        }

        let report = bench.answer_to(data(310, 10));

        assert_eq!(report[0].sack, [(300, 320), (700, 710), (900, 910), (500, 510)][..room]);
    }
}

/// RFC 2883 §4.
#[test]
fn a_duplicate_is_reported_once_before_the_range_that_holds_it() {
    let mut bench = Bench::established();
    bench.answer_to(data(0, 100));
    assert_eq!(bench.answer_to(data(0, 50))[0].sack, [(0, 50)]);
    bench.answer_to(data(200, 100));

    assert_eq!(bench.feed(data(220, 10)).dropped, Some(DropCause::DuplicateData));

    assert_eq!(bench.sent()[0].sack, [(220, 230), (200, 300)]);
    assert_eq!(bench.write(1)[0].sack, [(200, 300)]);
    assert_eq!(bench.write(MSS)[0].sack, []);
}

/// RFC 2883 §4.2.
#[test]
fn held_bytes_in_the_middle_of_a_segment_are_reported_as_a_duplicate() {
    let mut bench = Bench::established();
    bench.answer_to(data(100, 100));
    bench.answer_to(data(500, 50));

    assert_eq!(bench.answer_to(data(400, 300))[0].sack, [(500, 550), (400, 700), (100, 200)]);

    let filled = &bench.answer_to(data(0, 450))[0];
    assert_eq!((filled.ack, &filled.sack[..]), (700, &[(100, 200)][..]));
}

#[test]
fn a_peer_without_sack_gets_a_bare_duplicate_ack_for_each_segment_of_a_batch() {
    let mut bench = Bench::new(Snapshot { sack: false, ..plain() }, nodelay());
    for index in 1..=3 {
        bench.feed(data(index * MSS, MSS));
    }

    let sent = bench.write(10);

    assert_eq!(sent.iter().map(|it| it.len).collect::<Vec<_>>(), [0, 0, 0, 10]);
    assert!(sent.iter().all(|it| it.ack == 0 && it.sack.is_empty() && it.window == sent[0].window));
}

#[test]
fn scattered_bytes_fill_a_bounded_list_and_do_not_block_progress() {
    let mut bench = Bench::established();
    for index in 1..=1024 {
        assert_eq!(bench.feed(data(4 * index, 1)).dropped, None);
    }

    assert_eq!(bench.feed(data(9000, 1)).dropped, Some(DropCause::TooManyGaps));
    assert_eq!(bench.feed(data(9, 1)).dropped, None);
    assert!(bench.feed(data(0, 1)).readable);
    assert_eq!(bench.engine.out_of_order().len(), 1024);
}

#[test]
fn payload_that_cannot_be_stored_is_as_good_as_lost() {
    for packet in [data(0, 10), data(20, 10), fin(0, 10)] {
        let mut bench = Bench::established();
        let bytes = packet.encode();
        let segment = Segment::parse(&bytes, false).unwrap();

        let outcome = bench.engine.handle_segment(bench.now, &segment, |_, _, _| false);

        assert_eq!((outcome.dropped, outcome.hand_back), (Some(DropCause::NoMemory), None));
        assert_eq!((bench.engine.rcv_nxt(), bench.engine.out_of_order()), (Seq(0), &[][..]));
    }
}

/// RFC 9293 §3.8.6.2.2.
#[test]
fn a_closed_window_opens_by_a_whole_segment() {
    let mut bench = with_window(4000, 0);
    assert_eq!(bench.answer_to(data(0, 4000))[0].window, 0);
    assert_eq!(bench.feed(data(4000, 1)).dropped, Some(DropCause::ZeroWindow));
    assert_eq!(bench.sent()[0].window, 0);

    assert_eq!(bench.read(MSS - 1), []);
    assert_eq!(bench.read(1)[0].window, 1000);
    assert_eq!(bench.read(500), []);
    assert_eq!(bench.read(500)[0].window, 2000);
}

#[test]
fn a_smaller_buffer_does_not_take_back_the_window() {
    let mut bench = with_window(40_000, 0);
    let receive_buffer = BufferLimit { size: 4000, locked: true, max: 0 };
    bench.engine.set_options(&Options { receive_buffer, ..nodelay() });

    assert_eq!(bench.answer_to(data(0, 3000))[0].window, 37_000);
}

#[test]
fn rounding_to_the_scale_cannot_push_the_edge_past_the_buffer() {
    let mut bench = with_window(1024, 7);

    for seq in 0..3000 {
        bench.feed(data(seq, 1));
        bench.engine.quick_ack(true);
        bench.sent();
    }

    assert_eq!(bench.engine.readable(), 2048);
}

#[test]
fn the_window_obeys_the_clamp() {
    let options = Options { window_clamp: Some(5000), ..nodelay() };
    let mut bench = Bench::new(Snapshot { rcv_wnd: 1000, ..plain() }, options);

    assert_eq!(bench.write(1)[0].window, 5000);
}

#[test]
fn lowat_delays_readiness_unless_the_window_cannot_meet_it() {
    let mut bench = with_window(4000, 0);
    bench.engine.set_options(&Options { receive_lowat: 100, ..*bench.engine.options() });
    bench.feed(data(0, 99));
    assert!(!bench.engine.read_ready());
    bench.feed(data(99, 1));
    assert!(bench.engine.read_ready());

    bench.engine.set_options(&Options { receive_lowat: 9000, ..*bench.engine.options() });
    assert!(!bench.engine.read_ready());
    bench.feed(data(100, 3500));
    assert!(bench.engine.read_ready());
}

#[test]
fn a_fin_gives_up_its_payload_and_ack_but_stays_unacknowledged() {
    let mut bench = Bench::with_flight(plain(), 1);

    let outcome = bench.feed(Packet { ack: MSS, ..fin(0, 10) });

    assert_eq!(outcome.hand_back, Some(HandBack::Fin));
    assert!(outcome.readable && outcome.write_space);
    assert_eq!(bench.sent()[0].ack, 10);
}

#[test]
fn an_early_fin_waits_for_the_bytes_before_it() {
    for len in [0, 10] {
        let mut bench = Bench::established();
        assert_eq!(bench.feed(fin(20, len)).hand_back, None);
        assert_eq!(bench.feed(data(0, 10)).hand_back, None);

        assert_eq!(bench.feed(data(10, 100)).hand_back, Some(HandBack::Fin));
        assert_eq!(bench.engine.rcv_nxt(), Seq(20 + len));
    }
}

#[test]
fn a_fin_counts_at_the_windows_edge_but_not_beyond() {
    let mut bench = with_window(4000, 0);

    assert_eq!(bench.feed(fin(0, 4001)).hand_back, None);
    assert_eq!(bench.feed(fin(4000, 0)).hand_back, Some(HandBack::Fin));
}

#[test]
fn bytes_that_the_kernel_took_join_the_stream() {
    let mut bench = Bench::established();
    bench.answer_to(fin(100, 50));

    let outcome = bench.engine.received_elsewhere(100);

    assert_eq!((outcome.hand_back, bench.engine.readable()), (Some(HandBack::Fin), 150));
    assert_eq!(bench.answer_to(ack(0))[0].ack, 150);
}

#[test]
fn a_backlog_that_is_read_at_once_grows_the_buffer() {
    let mut bench = Bench::established();
    bench.now += 1000 * MS;
    (0..60).for_each(|segment| _ = bench.answer_to(data(segment * MSS, MSS)));
    bench.read(40 * MSS);
    assert_eq!(bench.engine.receive_buffer(), 131_072, "so little in a second is slow");
    (60..80).for_each(|segment| _ = bench.answer_to(data(segment * MSS, MSS)));

    bench.read(40 * MSS);

    assert_eq!(bench.engine.receive_buffer(), 8 * 40 * MSS);
}
