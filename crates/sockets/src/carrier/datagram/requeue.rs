//! Sending unread datagrams round again, to a reader that takes them from the kernel alone.
//!
//! It is the last resort. Such a datagram meets the firewall again, gets a new timestamp, and may
//! be overtaken by a new one. A replay joins the end of the kernel's queue, so the datagrams that are
//! there already go round too, each in its turn.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recv};
use rustix::thread::nanosleep;
use shunt_device::{ETHERNET_HEADER_LEN, Protocol};
use shunt_ring::{Envelope, Headers};
use shunt_sys::{Clock, option, realtime_nanos};

use super::merge::{date, system_nanos};
use super::peek::peek_with_destination;
use super::queue::Arrival;
use super::table::others_on_port;
use super::{Datagram, Options};
use crate::carrier::Context;

/// A flow that has paused for long enough is unlikely to go on during a replay. That is the shortest
/// pause, and this much more for each datagram, up to the longest. All are in nanoseconds.
const SHORTEST_PAUSE: u64 = 2_000_000;
const PAUSE_PER_DATAGRAM: u64 = 1_000_000;
const LONGEST_PAUSE: u64 = 100_000_000;
/// A queue that is not empty cannot be polled for more, so it is looked at this often.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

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
    let (_raised, backlog) = (cx.host.raise(), queued_bytes(fd));
    let takes_turns = backlog != 0 && can_go_round(datagram, backlog);
    let Datagram { draining: Some(draining), queue, options, .. } = datagram else { return };
    draining.refill(queue);
    let Some((count, last)) = draining.count_and_last(queue) else { return };
    let would_show = keep == Keep::Everything && options.wanted.shows_replay(last.destination);
    let is_pausing = || match takes_turns {
        true => stays_as_it_is(fd, backlog, pause_for(count)),
        false => stays_empty(fd, pause_for(count), &last),
    };
    if would_show || keep != Keep::Nothing && !is_pausing() {
        return;
    }
    let Some(others) = others_on_port(fd, options.local.port) else { return };
    let (replay, began) = (Replay { fd, options, others }, realtime_nanos());
    loop {
        draining.claim(queue);
        let Some((mut arrival, payload)) = queue.front() else { break };
        date(&mut arrival, &mut cx.rings);
        let is_next = !takes_turns
            || replay.send_kernels(system_nanos(&arrival).min(began), &last, cx).is_some()
            || keep == Keep::Nothing;
        if !is_next || replay.send(&arrival, payload, cx).is_none() {
            return draining.unclaim(&arrival);
        }
        queue.pop();
        draining.refill(queue);
    }
    takes_turns.then(|| replay.send_kernels(began, &last, cx));
}

/// Whether the `backlog` bytes in the kernel's queue have room to go round, and would come back
/// unchanged. A group's may be second copies, and a peek would consume a pending error.
fn can_go_round(datagram: &mut Datagram, backlog: i32) -> bool {
    datagram.options.wanted.is_empty()
        && !datagram.has_error()
        && (backlog as usize) < datagram.options.receive_buffer / 2
        && datagram.steering.groups().is_none()
}

/// Sends datagrams to one socket.
struct Replay<'a> {
    fd: BorrowedFd<'a>,
    options: &'a Options,
    /// The addresses at which other sockets have its port.
    others: Vec<IpAddr>,
}

impl Replay<'_> {
    /// Fails unless the datagram has reached the socket.
    fn send(&self, arrival: &Arrival, payload: &[u8], cx: &mut Context) -> Option<()> {
        let (to, before) = (arrival.destination.canonical(), queued_bytes(self.fd));
        if self.others.iter().any(|&other| other == to || other.is_unspecified()) {
            return None;
        }
        let packet = &mut packet_of(arrival, self.options.local.port, payload);
        cx.kernel().inject(packet, arrival.segment_size.into(), arrival.interface);
        // The kernel delivers within the call, if it ever will.
        (queued_bytes(self.fd) != before).then_some(())
    }

    /// Moves the kernel's datagrams that came before `time` to the end of its queue. What a peek
    /// does not tell of them is taken from `like`.
    fn send_kernels(&self, time: u64, like: &Arrival, cx: &mut Context) -> Option<()> {
        loop {
            let peeked = peek_with_destination(self.fd, self.options).ok()?;
            if peeked.system_time? >= time {
                return Some(());
            }
            let mut payload = vec![0; peeked.len];
            recv(self.fd, &mut payload[..], RecvFlags::PEEK | RecvFlags::DONTWAIT).ok()?;
            let arrival = Arrival {
                source: peeked.source.ip,
                source_port: peeked.source.port,
                destination: peeked.destination?.into(),
                interface: peeked.interface.unwrap_or(like.interface),
                segment_size: 0,
                ..*like
            };
            // The original goes only once its copy is there, so a refusal loses nothing.
            self.send(&arrival, &payload, cx)?;
            recv(self.fd, &mut [0_u8; 0], RecvFlags::DONTWAIT).ok()?;
        }
    }
}

fn pause_for(count: u64) -> u64 {
    (SHORTEST_PAUSE + count * PAUSE_PER_DATAGRAM).min(LONGEST_PAUSE)
}

/// Waits to see whether the kernel's queue stays empty for `pause` after the `last` datagram.
fn stays_empty(fd: BorrowedFd<'_>, pause: u64, last: &Arrival) -> bool {
    let rest = pause.saturating_sub(realtime_nanos().saturating_sub(system_nanos(last)));
    let timeout = Timespec { tv_sec: 0, tv_nsec: rest as i64 };
    let _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout));
    queued_bytes(fd) == 0
}

/// Waits to see whether a queue of `backlog` bytes is neither read nor added to for `pause`.
fn stays_as_it_is(fd: BorrowedFd<'_>, backlog: i32, pause: u64) -> bool {
    let end = Clock::exact() + pause / 1000;
    while queued_bytes(fd) == backlog && Clock::exact() < end {
        let _ = nanosleep(&NAP);
    }
    queued_bytes(fd) == backlog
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
