//! No order of calls, snapshot or segment breaks the engine's invariants or makes it panic.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shunt_tcp::{Connection, Keepalive, Options, Segment, Seq, Snapshot, Timestamps};

use crate::wire::{ACK, ECE, Packet};

#[derive(Clone, Debug)]
enum Step {
    /// Its numbers are offsets from the connection's own, so that most get past the first checks.
    Nearby(Packet),
    Bytes(Vec<u8>),
    Write(usize, bool),
    Read(usize),
    Elsewhere(usize),
    Transmit(usize),
    Wait(u64),
    Expire,
    SetOptions(Options),
}

fn offset() -> impl Strategy<Value = u32> {
    prop_oneof![
        6 => Just(0),
        6 => (0..12u32).prop_map(|segments| segments * 500),
        3 => (-3000..9000i32).prop_map(|offset| offset as u32),
        1 => (0..2000u32).prop_map(|offset| (1 << 31) - 1000 + offset),
        1 => any::<u32>(),
    ]
}

fn packet() -> impl Strategy<Value = Packet> {
    let flags = prop_oneof![8 => Just(ACK), 1 => Just(ACK | ECE), 2 => any::<u8>()];
    let len = prop_oneof![Just(0), 0..3000u32];
    let window = prop_oneof![4 => Just(30_000), 1 => Just(0), 1 => any::<u16>()];
    let options = (any::<Option<(u32, u32)>>(), vec((offset(), offset()), 0..3));
    (offset(), offset(), len, flags, window, options, any::<bool>()).prop_map(
        |(seq, ack, len, flags, window, (stamp, sack), marked)| Packet {
            seq,
            ack,
            len,
            flags,
            window,
            stamp,
            sack,
            marked,
            ..Packet::default()
        },
    )
}

fn options() -> impl Strategy<Value = Options> {
    any::<([bool; 3], [Option<u32>; 4], Option<u64>, Option<(u64, u64, u32)>)>().prop_map(
        |([nodelay, cork, locked], [clamp, lowat, buffer, limit], user_timeout, keepalive)| {
            let mut options = Options {
                nodelay,
                cork,
                keepalive: keepalive.map(|(idle, interval, probes)| Keepalive {
                    idle,
                    interval,
                    probes,
                }),
                user_timeout,
                window_clamp: clamp,
                notsent_lowat: lowat,
                segmentation_limit: limit.unwrap_or(0),
                ..Options::default()
            };
            options.receive_buffer.locked = locked;
            options.receive_buffer.size = buffer.map_or(131_072, |size| size >> (size % 32));
            options
        },
    )
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        16 => packet().prop_map(Step::Nearby),
        1 => vec(any::<u8>(), 0..80).prop_map(Step::Bytes),
        4 => (0..9000usize, any::<bool>()).prop_map(|(len, more)| Step::Write(len, more)),
        2 => (0..9000usize).prop_map(Step::Read),
        1 => (0..900usize).prop_map(Step::Elsewhere),
        10 => (0..20usize).prop_map(Step::Transmit),
        3 => (0..30_000u64).prop_map(Step::Wait),
        2 => Just(Step::Expire),
        1 => options().prop_map(Step::SetOptions),
    ]
}

fn snapshot() -> impl Strategy<Value = Snapshot> {
    let mss = prop_oneof![4 => Just(500), 1 => 0..600u16, 1 => any::<u16>()];
    let numbers = (any::<[u32; 2]>(), proptest::array::uniform10(offset()), mss);
    (numbers, any::<([bool; 2], [u8; 2], Option<(u32, bool)>)>()).prop_map(
        |(([ours, theirs], offsets, mss), ([sack, ecn], [snd_wscale, rcv_wscale], clock))| {
            Snapshot {
                snd_una: Seq(ours),
                snd_nxt: Seq(ours) + offsets[0],
                write_end: Seq(ours) + offsets[1],
                snd_wnd: offsets[2],
                read_seq: Seq(theirs) - offsets[3],
                rcv_nxt: Seq(theirs),
                rcv_wup: Seq(theirs) - offsets[4],
                rcv_wnd: offsets[5],
                mss,
                snd_wscale: snd_wscale % 17,
                rcv_wscale: rcv_wscale % 17,
                sack,
                ecn,
                timestamps: clock.map(|(value, microseconds)| Timestamps { value, microseconds }),
                srtt: offsets[6],
                rttvar: offsets[7],
                cwnd: offsets[8],
                ssthresh: offsets[9],
                ..Snapshot::default()
            }
        },
    )
}

fn feed(engine: &mut Connection, now: u64, bytes: &[u8], marked: bool) {
    let Some(segment) = Segment::parse(bytes, marked) else { return };
    let (next, edge) = (engine.rcv_nxt(), engine.window_edge());
    engine.handle_segment(now, &segment, |seq, bytes, in_order| {
        assert!(u64::from(seq - next) + bytes.len() as u64 <= u64::from(edge - next));
        assert_eq!((in_order, bytes.is_empty()), (seq == next, false));
        bytes.len() % 16 != 3
    });
}

fn take(engine: &mut Connection, now: &mut u64, step: Step) {
    let (una, write_end) = (engine.snd_una(), engine.write_end());
    match step {
        Step::Nearby(mut packet) => {
            packet.seq = (engine.rcv_nxt() + packet.seq).0;
            packet.ack = (una + packet.ack).0;
            for block in &mut packet.sack {
                *block = ((una + block.0).0, (una + block.0 + block.1).0);
            }
            feed(engine, *now, &packet.encode(), packet.marked);
        }
        Step::Bytes(bytes) => feed(engine, *now, &bytes, false),
        Step::Write(len, more) => engine.written(len, more),
        Step::Read(len) => engine.consumed(len),
        Step::Elsewhere(len) => _ = engine.received_elsewhere(len),
        Step::Transmit(mut room) => engine.transmit(*now, |outgoing| {
            let packet = Packet::decode(outgoing);
            assert!(packet.len == 0 || outgoing.seq - una + packet.len <= write_end - una);
            room.checked_sub(1).inspect(|left| room = *left).is_some()
        }),
        Step::Wait(time) => *now += time,
        Step::Expire => {
            *now = engine.deadline().unwrap_or(0).clamp(*now, *now + (1 << 32));
            engine.handle_timeout(*now);
            assert!(engine.deadline().is_none_or(|next| next > *now));
        }
        Step::SetOptions(options) => engine.set_options(&options),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_invariants_hold(snapshot in snapshot(), options in options(), steps in vec(step(), 0..150)) {
        let mut now = 0;
        let mut engine = Connection::new(&snapshot, &options, now);
        for step in steps {
            let edge = engine.window_edge();

            take(&mut engine, &mut now, step);

            prop_assert!(edge <= engine.window_edge() && engine.rcv_nxt() <= engine.window_edge());
            let mut end = engine.rcv_nxt();
            for range in engine.out_of_order() {
                prop_assert!(end < range.start && range.start < range.end);
                end = range.end;
            }
            prop_assert!(end <= engine.window_edge());
            let outstanding = engine.snd_una() != engine.snd_nxt();
            prop_assert_eq!(engine.info(now).unacked > 0, outstanding);
            let waiting = engine.deadline().is_some() || engine.wants_transmit();
            prop_assert!(waiting || engine.snd_una() == engine.write_end());
        }
    }
}
