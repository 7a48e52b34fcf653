//! The stats file: its counters and its capture ring, as another process reads them.

#![allow(unused, unreachable_pub, reason = "only parts of the included files are needed")]

extern crate shunt_loom as std;

#[path = "../../../crates/stats/src/capture.rs"]
mod capture;
#[path = "../../../crates/stats/src/cell.rs"]
mod cell;
#[path = "../../../crates/stats/src/detour.rs"]
mod detour;
#[path = "../../../crates/stats/src/directory.rs"]
mod directory;
#[path = "../../../crates/stats/src/host_rules.rs"]
mod host_rules;
#[path = "../../../crates/stats/src/layout.rs"]
mod layout;
#[path = "../../../crates/stats/src/publisher.rs"]
mod publisher;
#[path = "../../../crates/stats/src/reader.rs"]
mod reader;
#[path = "../../../crates/stats/src/reason.rs"]
mod reason;
#[path = "../../../crates/stats/src/record.rs"]
mod record;
#[path = "../../../crates/stats/src/shared.rs"]
mod shared;

use std::cell::Cell;
use std::mem::offset_of;
use std::model;
use std::sync::{Arc, Mutex};

// The included files expect these names at the crate's root.
use {capture::*, cell::*, layout::*, publisher::*, reader::*, reason::*, record::*};

/// Both ends of a file that is already unlinked.
struct Ends {
    publisher: Publisher,
    reader: Reader,
}

impl Ends {
    fn new() -> Self {
        let publisher = Publisher::create(Some("/dev/shm".as_ref())).unwrap();
        let reader = Reader::open(publisher.path().unwrap(), None).unwrap();
        publisher.remove();
        Self { publisher, reader }
    }

    fn base(&self) -> *const u8 {
        let process = std::ptr::from_ref(self.publisher.process()).cast::<u8>();
        process.wrapping_sub(offset_of!(Header, process))
    }

    fn header(&self) -> &Header {
        // SAFETY: the publisher's mapping starts with the header.
        unsafe { &*self.base().cast() }
    }
}

#[test]
fn a_closing_socket_is_counted_exactly_once() {
    model::check(4, Ends::new, |ends| {
        let (socket, header) = (ends.publisher.socket(), ends.header());
        socket.tx_bytes.set(5);
        header.closed.tx_bytes.set(0);
        let shared = [&header.sequence, &header.used[Socket::INDEX], &header.closed.tx_bytes];
        for word in shared.into_iter().chain([&socket.tx_bytes, socket.serial()]) {
            // SAFETY: the publisher outlives the search.
            unsafe { model::watch(word) };
        }
        let closer = Cell::new(Some(model::spawn(move || drop(socket))));
        // The first try and its check race with the close. Later ones would only repeat them.
        let reads_since_table = Cell::new(None);
        let closer = std::rc::Rc::new(closer);
        let awaited = closer.clone();
        model::watch_file(ends.base(), move |offset| {
            let is_table = offset == Socket::OFFSET as u64;
            let reads = reads_since_table.get().map(|reads| reads + 1).or(is_table.then_some(0));
            reads_since_table.set(reads);
            if reads == Some(2) {
                awaited.take().map(|closer| closer.join());
            }
        });

        let snapshot = ends.reader.since_start().unwrap();

        closer.take().map(|closer| closer.join());
        assert_eq!(snapshot.totals.tx_bytes.get(), 5);
    });
}

#[test]
fn frames_from_two_threads_are_captured_whole_and_once() {
    /// A stamp, four words of label and one of frame.
    const ENTRY_LEN: usize = 48;
    let prepare = || {
        let ends = &*Box::leak(Box::new(Ends::new()));
        (ends, Mutex::new(Tap::start(&ends.reader).unwrap()))
    };
    model::check(2, prepare, |fixture| {
        let (ends, mut tap) = (fixture.0, fixture.1.lock().unwrap());
        let control = &ends.header().capture;
        let head = control.head.get() as usize;
        assert!(head + 2 * ENTRY_LEN <= CAPTURE_LEN, "a second lap would start differently");
        // SAFETY: the words are in the mapping, which is leaked.
        unsafe {
            for offset in [0, ENTRY_LEN - 8, ENTRY_LEN, 2 * ENTRY_LEN - 8] {
                model::watch(ends.base().add(CAPTURE + head + offset).cast::<u64>());
            }
            model::watch(&control.head);
        }
        model::watch_file(ends.base(), |_| ());
        let frames = [[1; 8], [2; 8]];
        let writers = frames.map(|frame| {
            model::spawn(move || ends.publisher.capture().record(Direction::In, "", &[&frame]))
        });

        let mut packets = tap.take().unwrap();

        writers.into_iter().for_each(|writer| writer.join().unwrap());
        packets.extend(tap.take().unwrap());
        packets.sort_by(|one, other| one.bytes.cmp(&other.bytes));
        assert!(packets.iter().map(|packet| &packet.bytes).eq(&frames));
    });
}
