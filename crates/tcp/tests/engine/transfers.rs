//! Whole transfers between two engines.

use shunt_tcp::{Algorithm, BufferLimit, Options, Snapshot, Timestamps};

use crate::link::{Conditions, Link, Random};
use crate::peer::MS;

fn modern() -> Snapshot {
    Snapshot {
        mss: 1460,
        snd_wscale: 7,
        rcv_wscale: 7,
        sack: true,
        timestamps: Some(Timestamps { value: u32::MAX - 300, microseconds: false }),
        ..Snapshot::default()
    }
}

fn clean(delay: u64) -> Conditions {
    Conditions { delay, largest_write: 100_000, ..Conditions::default() }
}

fn buffers(size: u32, locked: bool) -> Options {
    let limit = BufferLimit { size, locked, max: 2 << 20 };
    Options { send_buffer: limit, receive_buffer: limit, ..Options::default() }
}

#[test]
fn every_byte_arrives_in_order_whatever_the_options_and_the_link() {
    for seed in 0..384 {
        let has = |bit: u32| seed >> bit & 1 == 1;
        let mut random = Random(seed);
        let mut pick = |choices: &[u64]| choices[random.below(choices.len() as u64) as usize];
        let scale = if has(0) { 7 } else { 0 };
        let snapshot = Snapshot {
            mss: pick(&[536, 1460, 8960]) as u16,
            snd_wscale: scale,
            rcv_wscale: scale,
            sack: has(1),
            ecn: has(2),
            timestamps: has(3)
                .then(|| Timestamps { value: !300, microseconds: pick(&[0, 1]) == 1 }),
            ..Snapshot::default()
        };
        let options = Options {
            nodelay: has(4),
            congestion: [Algorithm::Cubic, Algorithm::Reno, Algorithm::Bbr][seed as usize / 2 % 3],
            segmentation_limit: if has(6) { 65_000 } else { 0 },
            cork: pick(&[0, 0, 0, 1]) == 1,
            ..buffers(pick(&[4608, 131_072, 131_072]) as u32, pick(&[0, 1]) == 1)
        };
        let conditions = Conditions {
            delay: pick(&[10, 500, 20 * MS]),
            loss: pick(&[0, 10, 50, 150]),
            reordering: pick(&[0, 20, 200]),
            duplication: pick(&[0, 50]),
            marking: pick(&[0, 30]),
            device_full: pick(&[0, 100]),
            replacement: pick(&[0, 0, 5]),
            largest_write: pick(&[300, 100_000]),
            read_pause: pick(&[0, 0, 5 * MS, 700 * MS]),
        };
        println!("seed {seed}: {conditions:?}");

        Link::new(snapshot, options, conditions, seed)
            .transfer([200_000, pick(&[0, 90_000]) as usize]);
    }
}

#[test]
fn a_clean_long_link_is_filled_by_growing_both_buffers() {
    let mut link = Link::new(modern(), buffers(131_072, false), clean(10 * MS), 1);

    link.transfer([10_000_000, 0]);

    assert_eq!(link.ends[0].engine.info(link.now).totals.total_retrans, 0);
    assert_eq!(link.ends[0].engine.send_buffer(), 2 << 20);
    assert_eq!(link.ends[1].engine.receive_buffer(), 2 << 20);
    assert!(link.now < 25 * 20 * MS, "{} round trips", link.now / (20 * MS));
}

#[test]
fn locked_buffers_stay_as_they_are() {
    let mut link = Link::new(modern(), buffers(131_072, true), clean(10 * MS), 1);

    link.transfer([1_000_000, 0]);

    assert_eq!(link.ends[0].engine.send_buffer(), 131_072);
    assert_eq!(link.ends[1].engine.receive_buffer(), 131_072);
}

#[test]
fn a_slow_reader_closes_the_window_without_growing_its_buffer_or_losing_anything() {
    let conditions = Conditions { read_pause: 700 * MS, ..clean(50) };
    let mut link = Link::new(modern(), buffers(131_072, false), conditions, 1);

    link.transfer([500_000, 0]);

    assert!(link.ends[0].engine.counters().window_probes > 0);
    assert_eq!(link.ends[0].engine.info(link.now).totals.total_retrans, 0);
    assert_eq!(link.ends[1].engine.receive_buffer(), 131_072);
}

/// Mathis's formula gives Reno 1.22/√p = 12 segments per round trip.
#[test]
fn one_percent_loss_is_repaired_with_little_waste_and_few_timeouts() {
    for sack in [true, false] {
        let conditions = Conditions { loss: 10, ..clean(10 * MS) };
        let mut link = Link::new(Snapshot { sack, ..modern() }, Options::default(), conditions, 1);

        link.transfer([5000 * 1448, 0]);

        let sender = &link.ends[0].engine;
        let (resent, counters) = (sender.info(link.now).totals.total_retrans, sender.counters());
        let round_trips = link.now / (20 * MS);
        // Without SACK, a timeout sends again what may have arrived.
        let excused = 5 + 10 * counters.rto_expiries as u32;
        assert!(
            resent <= link.lost + excused,
            "{resent} resent for {} lost: {counters:?}",
            link.lost
        );
        assert!(counters.rto_expiries < 4, "{counters:?}");
        assert!(round_trips < 5000 / 10, "{round_trips} round trips");
    }
}

#[test]
fn bbr_is_not_slowed_by_stray_losses() {
    for loss in [10, 50] {
        let [cubic, bbr] = [Algorithm::Cubic, Algorithm::Bbr].map(|congestion| {
            let options = Options { congestion, ..buffers(131_072, false) };
            let mut link = Link::new(modern(), options, Conditions { loss, ..clean(10 * MS) }, 1);
            link.transfer([3000 * 1448, 0]);
            link.now / (20 * MS)
        });

        assert!(5 * bbr < cubic, "{bbr} round trips against {cubic}, with {loss} in 1,000 lost");
    }
}
