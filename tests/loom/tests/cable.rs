//! The cable between two model cards: frames, withdrawals and wake-ups.

#![allow(unused, unreachable_pub, reason = "only parts of the included files are needed")]

extern crate rustix as real_rustix;
extern crate self as rustix;
extern crate self as shunt_sys;
extern crate shunt_loom as std;
extern crate shunt_sys as real_sys;

#[path = "../../../crates/model/src/port/cable/mod.rs"]
mod cable;
#[path = "../../../crates/model/src/config.rs"]
mod config;
#[path = "../../../crates/model/src/flow.rs"]
mod flow;

use std::cell::Cell;
use std::model;
use std::sync::{Arc, Mutex};

use cable::{Cable, Sent};
use flow::Flow;
use real_rustix::{fs, io, mm};
use real_sys::{Errno, HiddenFd, prefetch, raw};
use shunt_device::Protocol;

use crate as port;

mod thread {
    pub(crate) use std::model::yield_now as sched_yield;
}

/// A clock that stands still, so that no timeout of the cable expires.
struct Clock;

impl Clock {
    fn exact() -> u64 {
        0
    }
}

/// Words are known by their addresses, so a cable's second end gets the mapping of its first.
#[derive(Debug)]
struct Mapping(&'static real_sys::Mapping);

impl Mapping {
    fn shared(file: &HiddenFd, at: u64, len: usize, flags: mm::MapFlags) -> Result<Self, Errno> {
        thread_local!(static FIRST: Cell<Option<&'static real_sys::Mapping>> = Cell::default());
        if let Some(first) = FIRST.take() {
            return Ok(Self(first));
        }
        let first = Box::leak(Box::new(real_sys::Mapping::shared(file, at, len, flags)?));
        FIRST.set(Some(first));
        Ok(Self(first))
    }

    fn as_ptr(&self) -> *mut u8 {
        self.0.as_ptr()
    }
}

// Minimal versions of the types that the cable's source imports from the rest of its crate.

#[derive(Clone, Copy)]
struct Digest {
    fingerprint: u64,
    packet_flags: [u8; 2],
}

struct Departure<'a> {
    bytes: &'a [u8],
    flow: Option<(Flow, [u8; 2])>,
}

struct Arrival<'a> {
    bytes: &'a [u8],
    trusted: bool,
    can_wait: bool,
    system_time: u64,
    digest: Option<Digest>,
}

type Ends = [Mutex<Cable>; 2];

/// The sender and the receiver, on files that are already unlinked.
fn ends() -> Ends {
    let name = format!("shunt-cable-{}-{:?}", std::process::id(), std::thread::current().id());
    let folder = std::path::Path::new("/dev/shm").join(name);
    std::fs::create_dir_all(&folder).unwrap();
    let ends = [(); 2].map(|()| Mutex::new(Cable::join(&folder.join("cable")).unwrap()));
    std::fs::remove_dir_all(folder).unwrap();
    ends
}

fn send(ends: &Ends, flow: Flow) -> bool {
    let frame = Departure { bytes: b"frame", flow: Some((flow, [0; 2])) };
    matches!(ends[0].lock().unwrap().send(&frame), Sent::Yes)
}

fn was_rung(receiver: &Cable) -> bool {
    io::read(receiver.wake_fd(), &mut [0; 256]).is_ok()
}

/// Steers a flow that no slot has held before, on an empty cable whose receiver is awake.
fn start(ends: &Ends) -> Flow {
    static FLOWS: Mutex<u32> = Mutex::new(0);
    let mut receiver = ends[1].lock().unwrap();
    let [first, flow] = [(); 2].map(|()| {
        let mut count = FLOWS.lock().unwrap();
        *count += 1;
        let flow = Flow::ipv4(Protocol::Udp, [count.to_be_bytes(); 2], [0; 4]);
        receiver.announce(flow);
        flow
    });
    assert!(send(ends, first));
    receiver.withdraw(first, |_| ());
    was_rung(&receiver);
    ends[0].lock().unwrap().maintain(|_| ());
    model::watch_all_atomics();
    flow
}

/// The fingerprint is written with the frame's bytes, and stands in for them.
fn assert_whole(arrival: &Arrival, flow: Flow) {
    assert_eq!(arrival.digest.unwrap().fingerprint, flow.fingerprint());
}

#[test]
fn a_frame_is_either_refused_or_delivered_by_the_withdrawal() {
    model::check(4, ends, |ends| {
        let (flow, far) = (start(ends), Arc::clone(ends));
        let sender = model::spawn(move || send(&far, flow));
        let (mut receiver, mut kept) = (ends[1].lock().unwrap(), false);

        receiver.withdraw(flow, |arrival| {
            assert_whole(&arrival, flow);
            kept = true;
        });

        assert_eq!(sender.join().unwrap(), kept);
    });
}

#[test]
fn a_receiver_that_sleeps_is_woken() {
    model::check(2, ends, |ends| {
        let (flow, far) = (start(ends), Arc::clone(ends));
        let sender = model::spawn(move || send(&far, flow));
        let mut receiver = ends[1].lock().unwrap();

        receiver.arrival().inspect(|arrival| assert_whole(arrival, flow));
        let sleeps = receiver.arm();

        assert!(sender.join().unwrap());
        assert_eq!(was_rung(&receiver), sleeps);
        model::stop_watching();
        receiver.withdraw(flow, |_| ());
    });
}
