//! What a program publishes for its watcher, at every instant at which it could die.

#![allow(unused, unreachable_pub, reason = "only parts of the included files are needed")]

extern crate shunt_loom as std;

#[path = "../../../crates/handover/src/arena.rs"]
mod arena;
#[path = "../../../crates/handover/src/record.rs"]
mod record;
#[path = "../../../crates/handover/src/ring.rs"]
mod ring;
#[path = "../../../crates/handover/src/shared_arena.rs"]
mod shared_arena;
#[path = "../../../crates/handover/src/stamp_requests.rs"]
mod stamp_requests;
#[path = "../../../crates/handover/src/stream.rs"]
mod stream;

use std::model;
use std::sync::atomic::Ordering::Acquire;

use record::{Live, Phase};
use ring::ByteRing;
use shared_arena::SharedArena;
use shunt_tcp::Seq;
use stream::{Progress, Stream};

const FULL: usize = ByteRing::SMALLEST;
const WORD: usize = 8;

fn pattern(start: usize, len: usize) -> Vec<u8> {
    (start..start + len).map(|index| (index % 251) as u8).collect()
}

/// A frozen stream whose send ring is full.
fn full_stream(shared_arena: &SharedArena) -> Stream {
    let mut stream = shared_arena.stream().unwrap();
    stream.send_ring_mut().write(Seq(0), &pattern(0, FULL));
    stream.publish_written(Seq(FULL as u32));
    stream.saved_mut().cookie = 1;
    stream.enter(Phase::Frozen);
    stream
}

/// An acknowledgement makes room, a write wraps into it, and the ring then grows and moves.
fn go_on(stream: &mut Stream) {
    stream.publish_acknowledged(Seq(WORD as u32), 0);
    stream.send_ring_mut().write(Seq(FULL as u32), &pattern(FULL, WORD));
    stream.publish_written(Seq((FULL + WORD) as u32));
    stream.reserve_send(2 * FULL).unwrap();
}

#[test]
fn the_watcher_finds_the_right_bytes_whenever_the_program_dies() {
    let prepare = || [(); 2].map(|()| SharedArena::new().unwrap());
    model::check(3, prepare, |shared_arenas| {
        let [programs, watchers] = &**shared_arenas;
        // The same steps lead to the same addresses.
        let mut rehearsal = full_stream(programs);
        go_on(&mut rehearsal);
        let moved = rehearsal.send_ring().slices(Seq(FULL as u32), WORD)[0].as_ptr().cast::<u64>();
        drop(rehearsal);
        let mut stream = full_stream(programs);
        let wrapped = stream.send_ring().memory().as_ptr().cast::<u64>().cast_const();
        let record = std::ptr::from_ref(stream.saved()).cast::<Live>();
        // SAFETY: the live part of a record comes just before the saved one.
        let live = unsafe { &*record.sub(1) };
        let written = (&raw const live.written).cast::<u32>();
        let wide =
            [&live.acknowledged, &live.send_ring].map(|word| std::ptr::from_ref(word).cast());
        let words = [wide[0], wide[1], wrapped, moved];
        // SAFETY: the shared arena outlives the search.
        unsafe {
            model::watch(written);
            words.into_iter().for_each(|word| model::watch(word));
        }
        let program = model::spawn(move || {
            go_on(&mut stream);
            stream
        });

        // Two equal readings are what a death at one instant leaves behind.
        let read = || (model::load(written, Acquire), words.map(|it| model::load(it, Acquire)));
        let (remains, again) = (read(), read());

        let stream = program.join().unwrap();
        if remains == again {
            model::overwrite(written, remains.0);
            words.into_iter().zip(remains.1).for_each(|(it, value)| model::overwrite(it, value));
            model::stop_watching();
            let copy = watchers.import(programs.file(), stream.record_offset(), 1);
            let copy = copy.unwrap().unwrap();
            let (start, len) = (copy.progress().acknowledged, copy.progress().queued());
            assert!(copy.send_ring().slices(start, len).concat() == pattern(start.0 as usize, len));
        }
        model::stop_watching();
    });
}
