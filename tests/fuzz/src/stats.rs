//! The stats file, which its publisher and its readers may each find overwritten by the other.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use shunt_stats::{Direction, Publisher, Reader, Slot, Snapshot, Socket, Tap};

use crate::input::Input;

/// What the publisher has done, and so what a reader of an undamaged file must find.
#[derive(Default)]
struct Ledger {
    sockets: Vec<Slot<Socket>>,
    bytes: u64,
    bytes_at_zero: u64,
    frames: Vec<Vec<u8>>,
    damaged: bool,
}

/// An undamaged file gives exact totals and every captured frame. A damaged one gives an error or
/// harmless text, and never leads the publisher to give two sockets one record.
pub fn stats(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    let directory = format!("/dev/shm/shunt-fuzz-{}", std::process::id());
    let publisher = Publisher::create(Some(directory.as_ref())).unwrap();
    let undamaged = exercise(&publisher, input);
    drop(publisher);
    let _ = std::fs::remove_dir(directory);
    undamaged
}

fn exercise(publisher: &Publisher, input: &mut Input) -> bool {
    let path = publisher.path().unwrap();
    let file = File::options().read(true).write(true).open(path).unwrap();
    let reader = Reader::open(path, None).unwrap();
    // Starting a capture allocates its whole ring, which takes milliseconds.
    let mut tap = input.one_in(32).then(|| shunt_stats::Tap::start(&reader).unwrap());
    let (ring, _group) = (publisher.ring(), publisher.group());
    let (mut ledger, hostile) = (Ledger::default(), input.any());
    for _ in 0..input.below(64) {
        let index = input.below(ledger.sockets.len());
        match input.below(10) {
            0 => ledger.sockets.push(publisher.socket()),
            1 if index < ledger.sockets.len() => drop(ledger.sockets.swap_remove(index)),
            2 | 3 if index < ledger.sockets.len() => {
                let amount = input.any::<u32>().into();
                ledger.sockets[index].tx_bytes.add(amount);
                ledger.bytes += amount;
            }
            4 => ring.interface.set(&String::from_utf8_lossy(input.bytes(24))),
            5 => {
                assert!(reader.zero().is_ok() || ledger.damaged);
                ledger.bytes_at_zero = ledger.bytes;
            }
            6 => {
                let pieces = [input.bytes(16), input.bytes(16)];
                publisher.capture().record(Direction::In, "wire0", &pieces);
                ledger.frames.push(pieces.concat());
            }
            7 => ledger.check(&reader, tap.as_mut()),
            8.. if hostile => {
                damage(&file, input);
                ledger.damaged = true;
            }
            _ => {}
        }
    }
    ledger.check(&reader, tap.as_mut());
    assert!(Reader::open(path, None).is_ok() || ledger.damaged);
    ledger.sockets.iter().zip(0..).for_each(|(socket, fd)| socket.fd.set(fd));
    assert!(ledger.sockets.iter().zip(0..).all(|(socket, fd)| socket.fd.get() == fd));
    !ledger.damaged
}

/// Overwrites a word near the start of one of the sparse file's parts.
fn damage(file: &File, input: &mut Input) {
    let next = |start: &u64| {
        let hole = seek(file, SeekFrom::Hole(*start)).ok()?;
        seek(file, SeekFrom::Data(hole)).ok()
    };
    let parts: Vec<u64> = std::iter::successors(Some(0), next).collect();
    let reach = input.pick(&[16, 128]);
    let offset = input.pick(&parts) + 8 * input.below(reach) as u64;
    let word = input.mostly(&[0, 1, 7, 1025, 8 << 20, 0x1b5b_324a_1b5b_324a, !0 - 7, u64::MAX]);
    file.write_all_at(&word.to_ne_bytes(), offset).unwrap();
}

impl Ledger {
    fn check(&mut self, reader: &Reader, tap: Option<&mut Tap<&Reader>>) {
        let snapshots = [reader.since_start(), reader.since_zero()];
        snapshots.iter().flatten().for_each(check_text);
        let (taken, frames) = (tap.map(Tap::take), std::mem::take(&mut self.frames));
        if self.damaged {
            return;
        }
        let [whole, recent] = snapshots.map(Result::unwrap);
        assert_eq!((whole.sockets.len(), whole.rings.len()), (self.sockets.len(), 1));
        assert_eq!(whole.totals.tx_bytes.get(), self.bytes);
        assert_eq!(recent.totals.tx_bytes.get(), self.bytes - self.bytes_at_zero);
        if let Some(packets) = taken {
            assert!(packets.unwrap().into_iter().map(|packet| packet.bytes).eq(frames));
        }
    }
}

fn check_text(snapshot: &Snapshot) {
    let mut text = snapshot.process.program.get() + &snapshot.process.status.get();
    text.extend(snapshot.sockets.iter().flat_map(|it| [it.summary(), it.interface.get()]));
    text.extend(snapshot.rings.iter().flat_map(|it| [it.interface.get(), it.device.get()]));
    text.extend(snapshot.groups.iter().map(|it| it.interface.get()));
    assert!(!text.contains(char::is_control), "{text:?}");
}
