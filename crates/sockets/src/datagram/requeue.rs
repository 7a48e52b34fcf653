//! Sending unread datagrams round again, to a reader that takes them from the kernel alone.
//!
//! It is the last resort. Such a datagram meets the firewall again, gets a new timestamp, and may
//! be overtaken by a new one.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use rustix::thread::{Timespec, nanosleep};
use shunt_device::{ETHERNET_HEADER_LEN, Protocol};
use shunt_ring::{Envelope, Headers};
use shunt_sys::{option, realtime_nanos};

use super::Datagram;
use super::order::system_nanos;
use super::queue::Arrival;
use super::table::others_on_port;
use crate::replay::Replay;

/// A flow that has paused for this many nanoseconds is unlikely to go on during a replay.
const PAUSE: u64 = 2_000_000;

/// Replays a draining socket's datagrams, as far as they reach that socket and no other. Unless it
/// is the `last_chance`, none is replayed if the program could tell.
pub(super) fn requeue(
    datagram: &mut Datagram,
    fd: BorrowedFd<'_>,
    replay: &Replay,
    last_chance: bool,
) {
    let Datagram { draining: Some(draining), queue, options, .. } = datagram else { return };
    draining.refill(queue);
    let (Some(last), port) = (draining.last(queue), options.local.port()) else { return };
    if !last_chance {
        let rest = PAUSE.saturating_sub(realtime_nanos().saturating_sub(system_nanos(&last)));
        if options.wanted.shows_replay(last.destination) || queued_bytes(fd) != 0 {
            return;
        }
        let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: rest as i64 });
        if queued_bytes(fd) != 0 {
            return;
        }
    }
    let Some(others) = others_on_port(fd, port) else { return };
    loop {
        draining.claim(queue);
        let Some((arrival, payload)) = queue.front() else { return };
        let (to, before) = (arrival.destination.canonical(), queued_bytes(fd));
        if others.iter().any(|&other: &IpAddr| other == to || other.is_unspecified()) {
            return draining.unclaim(&arrival);
        }
        replay.send(&mut packet_of(&arrival, port, payload), arrival.interface);
        // The kernel delivers within the call, if it ever will.
        if queued_bytes(fd) == before {
            return draining.unclaim(&arrival);
        }
        queue.pop();
        draining.refill(queue);
    }
}

/// What the kernel charges the socket for its queue: `SK_MEMINFO_RMEM_ALLOC` of `SO_MEMINFO`.
fn queued_bytes(fd: BorrowedFd<'_>) -> i32 {
    option::get(fd, libc::SOL_SOCKET, libc::SO_MEMINFO).unwrap_or(0)
}

fn packet_of(arrival: &Arrival, port: u16, payload: &[u8]) -> Vec<u8> {
    let envelope = Envelope {
        protocol: Protocol::Udp,
        source: (arrival.source.canonical(), arrival.source_port).into(),
        destination: (arrival.destination.canonical(), port).into(),
        hop_limit: arrival.hop_limit,
        traffic_class: arrival.traffic_class,
        flow_label: 0,
        dont_fragment: false,
    };
    let mut headers = Headers::new(&envelope, [0; 6], [0; 6], 0);
    [&headers.datagram([payload, &[]]).headers[ETHERNET_HEADER_LEN..], payload].concat()
}
