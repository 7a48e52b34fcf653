//! A publisher and a reader, joined by a real file.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use shunt_stats::*;

struct Scratch(PathBuf);

impl Scratch {
    fn new(name: &str) -> Self {
        let path = Path::new("/dev/shm").join(format!("stats-test-{}-{name}", std::process::id()));
        std::fs::create_dir(&path).unwrap();
        Self(path)
    }

    fn publish(&self) -> (Publisher, Reader) {
        let publisher = Publisher::create(Some(&self.0)).unwrap();
        let reader = Reader::open(publisher.path().unwrap(), None).unwrap();
        (publisher, reader)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.0).unwrap();
    }
}

#[test]
fn the_file_is_private_small_and_goes_with_its_last_user() {
    let scratch = Scratch::new("life");
    let (publisher, reader) = scratch.publish();
    let (path, socket) = (publisher.path().unwrap().to_owned(), publisher.socket());
    let file = path.metadata().unwrap();
    assert_eq!(file.mode() & 0o777, 0o600);
    assert!(file.blocks() * 512 <= 512 << 10);
    publisher.give_to(65534);
    assert_eq!(path.metadata().unwrap().uid(), 65534, "this test needs root");

    drop(publisher);
    assert!(path.exists() && reader.is_live());
    drop(socket);
    assert!(!path.exists() && !reader.is_live());
}

#[test]
fn totals_outlive_sockets_and_a_reused_slot_starts_clean() {
    let scratch = Scratch::new("totals");
    let (publisher, reader) = scratch.publish();
    publisher.log_closed_sockets(&scratch.0.join("closed")).unwrap();
    let first = publisher.socket();
    first.local.set("[::ffff:10.0.0.1]:80".parse().ok());
    first.tx_packets.add(5);
    first.reason.set(None);
    assert!(reader.since_start().unwrap().sockets[0].accelerated());
    drop(first);
    let second = publisher.socket();
    second.tx_packets.add(2);

    let Snapshot { sockets, totals, .. } = reader.since_start().unwrap();
    assert_eq!((sockets.len(), sockets[0].tx_packets.get(), totals.tx_packets.get()), (1, 2, 7));
    assert_eq!(
        (sockets[0].local.get(), sockets[0].reason.get()),
        (None, Some(Reason::NotConnected))
    );
    let log = std::fs::read_to_string(scratch.0.join("closed")).unwrap();
    assert!(log.contains(" local=10.0.0.1:80 tx_packets=5 ") && log.lines().count() == 1, "{log}");
}

#[test]
fn zeroing_moves_a_baseline_and_spares_gauges_and_newer_sockets() {
    let scratch = Scratch::new("zero");
    let (publisher, reader) = scratch.publish();
    let (kept, closed) = (publisher.socket(), publisher.socket());
    kept.rx_bytes.add(100);
    kept.rtt_us.set(9);
    closed.rx_bytes.add(50);
    reader.zero().unwrap();
    drop(closed);
    let newer = publisher.socket();
    newer.fd.set(1);
    newer.rx_bytes.add(60);
    kept.rx_bytes.add(1);

    let Snapshot { sockets, totals, .. } = reader.since_zero().unwrap();
    let seen = [&sockets[0].rx_bytes, &sockets[0].rtt_us, &sockets[1].rx_bytes, &totals.rx_bytes];
    assert_eq!(seen.map(Counter::get), [1, 9, 60, 61]);
    assert_eq!(reader.since_start().unwrap().totals.rx_bytes.get(), 211);
}

#[test]
fn sockets_beyond_the_table_still_count_in_the_totals() {
    let scratch = Scratch::new("many");
    let (publisher, reader) = scratch.publish();
    let sockets: Vec<_> = (0..65_540).map(|_| publisher.socket()).collect();
    sockets.iter().for_each(|socket| socket.tx_packets.add(1));
    let snapshot = reader.since_start().unwrap();
    assert_eq!((snapshot.sockets.len(), snapshot.totals.tx_packets.get()), (65_536, 65_540));
}

#[test]
fn counting_works_without_a_file() {
    for directory in [None, Some(Path::new("/proc/absent"))] {
        let publisher = Publisher::create(directory).unwrap();
        let ring = publisher.ring();
        ring.doorbells.add(3);
        assert_eq!((publisher.path(), ring.doorbells.get()), (None, 3));
    }
}

#[test]
fn dead_files_are_removed_and_planted_ones_do_no_harm() {
    let scratch = Scratch::new("planted");
    let name = |tag: &str| scratch.0.join(format!("shunt-1-{tag}.stats"));
    let victim = scratch.0.join("victim");
    std::fs::write(&victim, "precious").unwrap();
    std::fs::write(name("dead"), "nobody holds this file's lock").unwrap();
    std::os::unix::fs::symlink(&victim, name("a")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, name("b"), rustix::fs::Mode::RWXU).unwrap();

    let (publisher, _) = scratch.publish();
    publisher.process().program.set("planted");

    let found = discover(&scratch.0, Some(std::process::id()));
    assert!(found.iter().flatten().any(|reader| reader.program().is_ok_and(|it| it == "planted")));
    assert!(!name("dead").exists() && publisher.path().unwrap().exists());
    assert!(Reader::open(&name("a"), None).is_err() && Reader::open(&name("b"), None).is_err());
    assert_eq!(std::fs::read_to_string(victim).unwrap(), "precious");
}

#[test]
fn a_scribbled_file_hurts_neither_side() {
    let scratch = Scratch::new("corrupt");
    let (publisher, reader) = scratch.publish();
    let path = publisher.path().unwrap();
    let file = std::fs::File::options().write(true).open(path).unwrap();

    file.write_all_at(&[0xff; 4096], 16).unwrap();
    assert!(matches!(reader.since_zero(), Err(ReadError::Corrupt(_))));
    publisher.capture().record(Direction::In, "eth0", &[&[1; 64]]);
    publisher.socket().tx_bytes.add(1);
    file.write_all_at(&[99], 8).unwrap();
    assert!(matches!(Reader::open(path, None), Err(ReadError::Version(_, 99))));
    file.write_all_at(b"garbage!", 0).unwrap();
    assert!(matches!(Reader::open(path, None), Err(ReadError::Corrupt(_))));
}

#[test]
fn text_is_cut_between_characters_and_cannot_steer_a_terminal() {
    let ring = Publisher::create(None).unwrap().ring();
    ring.device.set("\x1b[2J\n\u{9b}\u{202e}abcdeé");
    assert_eq!(ring.device.get(), "?[2J???abcde");
}

#[test]
fn a_capture_keeps_each_thread_s_frames_whole_and_in_order_as_the_ring_wraps() {
    let scratch = Scratch::new("capture");
    let (publisher, reader) = scratch.publish();
    let capture = publisher.capture();
    assert!(!capture.wanted());
    let mut tap = shunt_stats::Tap::start(&reader).unwrap();
    let frame = |number: usize| vec![number as u8; 1000 + number % 9000];
    let mut packets = Vec::new();
    for round in 0..8 {
        std::thread::scope(|scope| {
            for interface in ["a", "b"] {
                let capture = &capture;
                scope.spawn(move || {
                    for frame in (round * 300..).take(300).map(frame) {
                        capture.record(
                            Direction::Out,
                            interface,
                            &[&frame[..42], &[], &frame[42..]],
                        );
                    }
                });
            }
            packets.extend(tap.take().unwrap());
        });
        packets.extend(tap.take().unwrap());
    }

    for interface in ["a", "b"] {
        let frames =
            packets.iter().filter(|it| it.interface == interface).map(|it| it.bytes.clone());
        assert!(frames.eq((0..2400).map(frame)));
    }
    assert_eq!(tap.dropped().unwrap(), 0);
    drop(tap);
    assert!(!capture.wanted());
}

#[test]
fn a_capture_that_nobody_reads_drops_frames_and_then_turns_itself_off() {
    let scratch = Scratch::new("full");
    let (publisher, reader) = scratch.publish();
    let (capture, mut tap) = (publisher.capture(), shunt_stats::Tap::start(&reader).unwrap());
    let offered = (0..100_000)
        .take_while(|_| capture.wanted())
        .map(|_| capture.record(Direction::In, "a", &[&[7; 1500]]))
        .count();

    assert!(!capture.wanted());
    assert_eq!(tap.take().unwrap().len() + tap.dropped().unwrap() as usize, offered);
    assert!(capture.wanted(), "the reader was only slow");
}
