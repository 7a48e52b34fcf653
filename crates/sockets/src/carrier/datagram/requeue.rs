//! Sending unread datagrams round again, to a reader that takes them from the kernel alone.
//!
//! It is the last resort. Such a datagram meets the firewall again, gets a new timestamp, and may
//! be overtaken by a new one.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shunt_device::{ETHERNET_HEADER_LEN, Protocol};
use shunt_ring::{Envelope, Headers};
use shunt_sys::{option, realtime_nanos};

use super::Datagram;
use super::merge::system_nanos;
use super::queue::Arrival;
use super::table::others_on_port;
use crate::carrier::Context;

/// A flow that has paused for long enough is unlikely to go on during a replay. That is the shortest
/// pause, and this much more for each datagram, up to the longest. All are in nanoseconds.
const SHORTEST_PAUSE: u64 = 2_000_000;
const PAUSE_PER_DATAGRAM: u64 = 1_000_000;
const LONGEST_PAUSE: u64 = 100_000_000;

/// What a replay must not spoil. If it would, the datagrams stay where they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keep {
    /// Their order, and all that the program is told about them.
    Everything,
    Order,
    /// This is their last chance.
    Nothing,
}

/// Replays a draining socket's datagrams, as far as they reach that socket and no other.
pub(super) fn requeue(datagram: &mut Datagram, fd: BorrowedFd<'_>, keep: Keep, cx: &mut Context) {
    let _raised = cx.host.raise();
    let Datagram { draining: Some(draining), queue, options, .. } = datagram else { return };
    draining.refill(queue);
    let Some((count, last)) = draining.count_and_last(queue) else { return };
    let port = options.local.port;
    let would_show = keep == Keep::Everything && options.wanted.shows_replay(last.destination);
    if would_show || keep != Keep::Nothing && !is_pausing(fd, count, &last) {
        return;
    }
    let Some(others) = others_on_port(fd, port) else { return };
    loop {
        draining.claim(queue);
        let Some((arrival, payload)) = queue.front() else { return };
        let (to, before) = (arrival.destination.canonical(), queued_bytes(fd));
        if others.iter().any(|&other: &IpAddr| other == to || other.is_unspecified()) {
            return draining.unclaim(&arrival);
        }
        let packet = &mut packet_of(&arrival, port, payload);
        cx.kernel().inject(packet, arrival.segment_size.into(), arrival.interface);
        // The kernel delivers within the call, if it ever will.
        if queued_bytes(fd) == before {
            return draining.unclaim(&arrival);
        }
        queue.pop();
        draining.refill(queue);
    }
}

/// Waits to see whether the pause after the `last` of `count` datagrams is long enough.
fn is_pausing(fd: BorrowedFd<'_>, count: u64, last: &Arrival) -> bool {
    let pause = (SHORTEST_PAUSE + count * PAUSE_PER_DATAGRAM).min(LONGEST_PAUSE);
    let rest = pause.saturating_sub(realtime_nanos().saturating_sub(system_nanos(last)));
    let timeout = Timespec { tv_sec: 0, tv_nsec: rest as i64 };
    let _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout));
    queued_bytes(fd) == 0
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
