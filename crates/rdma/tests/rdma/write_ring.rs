use std::time::Duration;

use shunt_rdma::{Api, Buffer, Error, Remote, RingOptions, Rings, WriteRings};

use crate::card::{OPEN, PATIENCE, control, counter, open, with_card};

const FIRST: Rings = Rings::One(0);

fn options(rings: usize, signal_every: u32) -> RingOptions {
    RingOptions { rings, signal_every, largest_send: 256, doorbell: None, timeout: PATIENCE }
}

fn contents(buffer: &Buffer, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    buffer.read(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn an_update_is_a_write_and_a_read_and_a_table_goes_in_chunks() {
    with_card(|| {
        let adapter = open(Api::Devx);
        let target = adapter.buffer(4096, OPEN).unwrap();
        let rings = WriteRings::new(&adapter, &options(3, 16)).unwrap();
        let (to, entry) = (target.remote(), Vec::from_iter(0..100));
        let mut served = 0;
        let mut requests = |posted: shunt_rdma::Result<()>| {
            posted.and(rings.drain()).unwrap();
            let before = std::mem::replace(&mut served, counter(&adapter, "requests_served"));
            served - before
        };

        assert_eq!(requests(rings.write(FIRST, to, &[1; 8])), 2);
        assert_eq!(requests(rings.write(FIRST, to, &[2; 513])), 3 * 2);
        assert_eq!(requests(rings.write(Rings::All, to, &[3; 8])), 3 * 2);
        assert_eq!(requests(rings.fill(FIRST, to.at(10), &entry, 5)), 3 * 2, "two entries a chunk");
        assert_eq!(requests(rings.write(FIRST, to, &[]).and(rings.fill(FIRST, to, &entry, 0))), 0);
        let expected = [&[3; 8][..], &[2; 2], &entry.repeat(5), &[2; 3], &[0]].concat();
        assert_eq!(contents(&target, expected.len()), expected);
        assert!(matches!(rings.write(Rings::One(3), to, &[1]), Err(Error::Invalid(_))));
    });
}

#[test]
fn a_stalled_ring_takes_twice_its_threshold_and_keeps_every_staged_update() {
    with_card(|| {
        let adapter = open(Api::Devx);
        for threshold in [1, 2, 7, 8] {
            let target = adapter.buffer(4096, OPEN).unwrap();
            let update = |rings: &WriteRings, index: u8| {
                rings.write(FIRST, target.remote().at(usize::from(index) * 200), &[index + 1; 200])
            };
            let patient = options(1, threshold.into());
            let hasty = RingOptions { timeout: Duration::from_millis(10), ..patient };
            let [hasty, patient] =
                [hasty, patient].map(|it| WriteRings::new(&adapter, &it).unwrap());
            control(&adapter, "hold");
            let taken = (0..20).take_while(|&index| update(&hasty, index).is_ok()).count();
            assert_eq!(taken, usize::from(threshold), "updates of two WQEs each");
            assert!(matches!(hasty.drain(), Err(Error::Timeout(..))));
            drop(hasty);

            (0..threshold).for_each(|index| update(&patient, index).unwrap());
            control(&adapter, "hold=0 late=5");
            (threshold..20).for_each(|index| update(&patient, index).unwrap());
            patient.drain().unwrap();
            let expected = Vec::from_iter((1..=20).flat_map(|value| [value; 200]));
            assert_eq!(contents(&target, 4000), expected);
        }
    });
}

#[test]
fn a_bad_key_fails_its_ring_for_good_and_spares_the_others() {
    with_card(|| {
        let adapter = open(Api::Devx);
        let target = adapter.buffer(64, OPEN).unwrap();
        let rings = WriteRings::new(&adapter, &options(2, 16)).unwrap();
        let good = target.remote();
        rings.write(FIRST, Remote { key: !good.key, ..good }, b"lost").unwrap();
        rings.write(Rings::One(1), good, b"kept").unwrap();

        let error = rings.drain().unwrap_err();
        assert!(error.to_string().contains("remote access error"), "{error}");
        assert_eq!(rings.write(FIRST, good, b"late"), Err(error));
        assert_eq!(contents(&target, 4), b"kept");
    });
}

#[test]
fn a_fatal_device_ends_the_wait_on_every_ring() {
    with_card(|| {
        let adapter = open(Api::Devx);
        let target = adapter.buffer(64, OPEN).unwrap();
        let rings = WriteRings::new(&adapter, &options(2, 4)).unwrap();
        let (rings, to) = (&rings, target.remote());
        control(&adapter, "hold");
        std::thread::scope(|scope| {
            let writers = [0, 1, 0, 1].map(|ring| {
                scope
                    .spawn(move || (0..9).try_for_each(|_| rings.write(Rings::One(ring), to, b"x")))
            });
            control(&adapter, "fatal");
            writers.into_iter().for_each(|it| assert_eq!(it.join().unwrap(), Err(Error::Fatal)));
        });
        assert_eq!(rings.drain(), Err(Error::Fatal));
    });
}
