//! Header prediction, against a twin that takes the slow path.

use shunt_tcp::{Options, Segment, Snapshot};

use crate::link::Random;
use crate::peer::{Bench, MS, MSS, data, nodelay, plain, stamped};
use crate::wire::{FIN, Packet, RST};

/// As [`Bench::write`], by prediction if the engine agrees. Returns whether it did.
fn write(bench: &mut Bench, len: u32, device_has_room: bool) -> (Vec<Packet>, bool) {
    if !bench.engine.may_send_predicted(bench.now, len as usize) {
        return (bench.write(len), false);
    }
    let mut packets = Vec::new();
    let sent = bench.engine.send_predicted(bench.now, len as usize, |outgoing| {
        packets.extend(device_has_room.then(|| Packet::decode(outgoing)));
        device_has_room
    });
    assert_eq!(sent, device_has_room);
    packets.extend(bench.sent());
    (packets, true)
}

/// Feeds a packet and reads all that there is, by prediction if the engine agrees.
fn receive(bench: &mut Bench, packet: &Packet, may_predict: bool) -> (Vec<Packet>, bool) {
    let bytes = packet.encode();
    let segment = Segment::parse_plain(&bytes).unwrap();
    let predicted = may_predict && bench.engine.receive_predicted(bench.now, &segment);
    if !predicted {
        bench.feed(packet.clone());
        let unread = bench.engine.readable();
        if unread != 0 {
            bench.engine.consumed(unread);
        }
    }
    (bench.sent(), predicted)
}

#[test]
fn it_leaves_the_same_packets_and_the_same_state() {
    let (mut writes, mut reads) = (0, 0);
    for seed in 0..200 {
        let mut random = Random(seed);
        let snapshot = Snapshot { ecn: seed & 4 != 0, ..[plain(), stamped()][seed as usize & 1] };
        let options = if seed & 2 == 0 { nodelay() } else { Options::default() };
        let [mut fast, mut twin] = [(); 2].map(|()| Bench::new(snapshot, options));
        for step in 0..60 {
            fast.now += [10, MS, 50 * MS][random.below(3) as usize];
            twin.now = fast.now;
            let len = [1, 64, 64, MSS - 1, MSS][random.below(5) as usize];
            if random.chance(500) {
                let (packets, predicted) = write(&mut fast, len, random.chance(900));
                assert_eq!(packets, twin.write(len), "seed {seed}, step {step}");
                writes += u32::from(predicted);
            } else {
                let engine = &twin.engine;
                let ack = if random.chance(850) { engine.snd_nxt() } else { engine.snd_una() }.0;
                let seq = engine.rcv_nxt().0 + if random.chance(20) { len } else { 0 };
                let stamp = snapshot.timestamps.map(|_| (1 + step, 0));
                let packet = Packet { ack, stamp, ..data(seq, len) };
                let (packets, predicted) = receive(&mut fast, &packet, true);
                assert_eq!(packets, receive(&mut twin, &packet, false).0, "seed {seed}");
                reads += u32::from(predicted);
            }
            let states = [&fast, &twin].map(|bench| format!("{:?}", bench.engine));
            assert_eq!(states[0], states[1], "seed {seed}, step {step}");
        }
    }
    assert!(writes > 1000 && reads > 1000, "only {writes} writes and {reads} reads were predicted");
}

/// Feeds the packets at the front that make a run of up to `room` bytes, and returns how many.
fn feed_run(bench: &mut Bench, packets: &[Packet], room: usize) -> usize {
    let Some(mut run) = bench.engine.begin_run(room) else { return 0 };
    for packet in packets {
        let Some(len) = run.payload_of(&packet.encode()).map(<[u8]>::len) else { break };
        assert_eq!((run.end().0, len), (packet.seq, packet.len as usize));
        run.extend(len);
    }
    if run.segments() != 0 {
        bench.engine.receive_run(bench.now, &run);
    }
    run.segments()
}

fn burst(snapshot: Snapshot) -> Vec<Packet> {
    let stamp = snapshot.timestamps.map(|_| (9, 0));
    (0..6).map(|index| Packet { stamp, ..data(index * MSS, MSS) }).collect()
}

#[test]
fn a_run_leaves_the_same_state_as_its_segments_one_by_one() {
    for snapshot in [plain(), stamped()] {
        let [mut merged, mut twin] = [(); 2].map(|()| Bench::new(snapshot, nodelay()));
        let packets = burst(snapshot);
        assert_eq!(feed_run(&mut merged, &packets, usize::MAX), 0, "its timestamp is to be echoed");

        merged.feed(packets[0].clone());
        assert_eq!(feed_run(&mut merged, &packets[1..], usize::MAX), 5);

        packets.into_iter().for_each(|packet| _ = twin.feed(packet));
        assert_eq!(format!("{:?}", merged.engine), format!("{:?}", twin.engine));
    }
}

#[test]
fn a_run_ends_at_a_segment_that_says_more_or_does_not_fit() {
    let changes: [fn(&mut Packet); 10] = [
        |it| it.seq += 1,
        |it| it.ack += 1,
        |it| it.window -= 1,
        |it| it.flags |= FIN,
        |it| it.flags |= RST,
        |it| it.len = 0,
        |it| it.len += 1,
        |it| it.stamp = Some((8, 0)),
        |it| it.stamp = None,
        |it| it.sack = vec![(10, 20)],
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let (mut bench, mut packets) = (Bench::new(stamped(), nodelay()), burst(stamped()));
        change(&mut packets[3]);
        bench.feed(packets[0].clone());
        assert_eq!(feed_run(&mut bench, &packets[1..], 3 * MSS as usize), 2, "change {index}");
    }
}

#[test]
fn a_run_stays_within_the_window() {
    let snapshot = Snapshot { rcv_wnd: 4 * MSS - 1, ..plain() };
    let (mut bench, packets) = (Bench::new(snapshot, nodelay()), burst(snapshot));
    bench.feed(packets[0].clone());
    assert_eq!(feed_run(&mut bench, &packets[1..], usize::MAX), 2);
}

#[test]
fn a_segment_with_other_options_is_not_plain() {
    let packet = Packet { sack: vec![(10, 20)], ..data(0, 5) };
    assert!(Segment::parse_plain(&packet.encode()).is_none());
}
