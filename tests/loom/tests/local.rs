//! The ring between two programs on one host: switching to the kernel and back, leaving and waking.

#![allow(unused, unreachable_pub, reason = "only parts of the included files are needed")]

extern crate shunt_loom as std;

#[path = "../../../crates/local/src/ring.rs"]
mod ring;

use std::model;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ring::{CAPACITY, Control, Memory, Reader, ReaderState, Writer};

/// The kernel's queue, whose calls are atomic. It holds up to eight bytes that are not zero.
#[derive(Default)]
struct Kernel(AtomicU64);

/// Stands for the last message's bytes, whose plain copy loom cannot see.
type Payload = Arc<AtomicU64>;

impl Kernel {
    fn send(&self, bytes: &[u8]) {
        for &byte in bytes {
            let _ = self.0.fetch_update(SeqCst, SeqCst, |queue| Some(queue << 8 | u64::from(byte)));
        }
    }

    fn receive(&self) -> impl Iterator<Item = u8> {
        self.0.swap(0, SeqCst).to_be_bytes().into_iter().filter(|&byte| byte != 0)
    }
}

struct Shared {
    control: Box<Control>,
    bytes: Vec<u8>,
    kernel: Arc<Kernel>,
}

impl Shared {
    fn new() -> (Self, Writer, Reader) {
        let (control, bytes, kernel) = (Box::default(), vec![0; CAPACITY], Arc::default());
        let mut shared = Self { control, bytes, kernel };
        let bytes = NonNull::new(shared.bytes.as_mut_ptr()).unwrap();
        // SAFETY: each model keeps this value until its threads have ended.
        let memory = unsafe { Memory::new(NonNull::from(&*shared.control), bytes) };
        let (writer, mut reader) = (Writer::new(memory), Reader::new(memory));
        reader.poll();
        model::watch_all_atomics();
        (shared, writer, reader)
    }
}

fn write(writer: &mut Writer, bytes: &[u8]) -> ReaderState {
    assert!(writer.reserve(bytes.len(), CAPACITY));
    writer.put(bytes);
    writer.publish()
}

fn give_back(writer: &mut Writer, kernel: &Kernel) {
    writer.take_back(0).into_iter().for_each(|piece| kernel.send(piece));
    writer.finish_take_back();
}

/// Reads what the kernel has if that comes first, and then one byte of the ring's.
fn read(reader: &mut Reader, kernel: &Kernel, got: &mut Vec<u8>) {
    let unread = reader.look();
    if unread.is_empty() || unread.is_fenced() {
        got.extend(kernel.receive());
    }
    let copy = reader.bytes(&unread, 1).concat();
    if reader.consume(&unread, 1) {
        got.extend(copy);
    }
}

#[test]
fn switching_to_the_kernel_and_back_keeps_every_byte_in_its_place() {
    model::check(
        0,
        || (),
        |_| {
            let (shared, mut writer, mut reader) = Shared::new();
            let (kernel, mut got) = (Arc::clone(&shared.kernel), Vec::new());
            let payload = Payload::default();
            let written = Arc::clone(&payload);
            let sender = model::spawn(move || {
                write(&mut writer, &[1, 2]);
                give_back(&mut writer, &kernel);
                kernel.send(&[3]);
                written.store(4, Relaxed);
                write(&mut writer, &[4]);
            });

            (0..2).for_each(|_| read(&mut reader, &shared.kernel, &mut got));
            assert!(!got.contains(&4) || payload.load(Relaxed) == 4, "a byte was read too early");
            sender.join().unwrap();
            (0..2).for_each(|_| read(&mut reader, &shared.kernel, &mut got));

            assert_eq!(got, [1, 2, 3, 4]);
            model::stop_watching();
        },
    );
}

/// Unless the reader sees the byte after it has said `announce`, the writer must hear of `state`.
fn race(announce: fn(&mut Reader), state: ReaderState) {
    let (shared, mut writer, mut reader) = Shared::new();
    let sender = model::spawn(move || write(&mut writer, &[1]));

    announce(&mut reader);
    let is_seen = reader.look().is_pending();

    let heard = sender.join().unwrap();
    assert!(is_seen || heard == state, "nobody will look after the byte");
    model::stop_watching();
}

#[test]
fn a_reader_never_sleeps_through_a_byte() {
    model::check(2, || (), |_| race(Reader::sleep, ReaderState::Asleep));
}

#[test]
fn a_reader_never_leaves_a_byte_behind() {
    model::check(2, || (), |_| race(Reader::leave, ReaderState::Left));
}
