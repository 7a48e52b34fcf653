//! Sending unread datagrams round again, to a reader that takes them from the kernel alone.
//!
//! It is the last resort. Such a datagram meets the firewall again, gets a new timestamp, and may
//! be overtaken by a new one. A replay joins the end of the kernel's queue, so the datagrams that are
//! there already go round too, each in its turn.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use libc::SOL_SOCKET;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recv};
use rustix::thread::nanosleep;
use shunt_device::{ETHERNET_HEADER_LEN, Frame, Protocol};
use shunt_ring::{Envelope, Fragments, Headers, UDP_HEADER_LEN};
use shunt_sys::{Clock, Errno, option, realtime_nanos};

use super::groups::Groups;
use super::merge::{date, system_nanos};
use super::peek::peek_with_destination;
use super::queue::Arrival;
use super::table::others_on_port;
use super::{Datagram, Options, is_group};
use crate::carrier::Context;
use crate::socket::options::set_receive_buffer;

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
    // A peek would consume a pending error.
    let takes_turns = backlog != 0 && !datagram.has_error();
    let Datagram { draining: Some(draining), queue, options, steering, .. } = datagram else {
        return;
    };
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
    let mut replay = Replay { fd, options, others, groups: steering.groups() };
    let room = takes_turns.then(|| Room::make(fd));
    let takes_turns = room.as_ref().is_some_and(|room| replay.can_go_round(backlog, room));
    if backlog != 0 && !takes_turns && keep != Keep::Nothing {
        return;
    }
    let began = realtime_nanos();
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

/// Enlarges a receive buffer for as long as it lives, because a datagram that goes round is briefly
/// in the queue twice.
struct Room<'a> {
    fd: BorrowedFd<'a>,
    size: i32,
    locks: Option<i32>,
}

impl<'a> Room<'a> {
    const SO_BUF_LOCK: i32 = 72;

    fn make(fd: BorrowedFd<'a>) -> Self {
        let locks = option::get(fd, SOL_SOCKET, Self::SO_BUF_LOCK).ok();
        let room = Self { fd, size: buffer_size(fd), locks };
        set_receive_buffer(fd, room.size.saturating_mul(4));
        room
    }

    fn is_enough_for(&self, backlog: i32) -> bool {
        backlog < buffer_size(self.fd) / 2
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        set_receive_buffer(self.fd, self.size);
        self.locks.map(|locks| option::set(self.fd, SOL_SOCKET, Self::SO_BUF_LOCK, locks));
    }
}

/// Sends datagrams to one socket.
struct Replay<'a> {
    fd: BorrowedFd<'a>,
    options: &'a Options,
    /// The addresses at which other sockets have its port.
    others: Vec<IpAddr>,
    groups: Option<&'a mut Groups>,
}

impl Replay<'_> {
    /// Whether all of the `backlog` bytes in the kernel's queue would come back unchanged.
    fn can_go_round(&self, backlog: i32, room: &Room<'_>) -> bool {
        let is_private = self.others.is_empty() && self.options.wanted.is_empty();
        room.is_enough_for(backlog) && (self.groups.is_none() || is_private)
    }

    /// Fails unless the datagram has reached the socket.
    fn send(&self, arrival: &Arrival, payload: &[u8], cx: &mut Context) -> Option<()> {
        let (to, before) = (arrival.destination.canonical(), queued_bytes(self.fd));
        if self.others.iter().any(|&other| other == to || other.is_unspecified()) {
            return None;
        }
        for mut packet in packets_of(arrival, self.options.local.port, payload) {
            cx.kernel().inject(&mut packet, arrival.segment_size.into(), arrival.interface);
        }
        // The kernel delivers within the call, if it ever will.
        (queued_bytes(self.fd) != before).then_some(())
    }

    /// Moves the kernel's datagrams that came before `time` to the end of its queue. What a peek
    /// does not tell of them, the program cannot see either, so it is taken from `like`.
    fn send_kernels(&mut self, time: u64, like: &Arrival, cx: &mut Context) -> Option<()> {
        loop {
            let peeked = match peek_with_destination(self.fd, self.options) {
                Err(Errno::AGAIN) => return Some(()),
                peeked => peeked.ok()?,
            };
            let stamp = peeked.system_time?;
            if stamp >= time {
                return Some(());
            }
            let mut payload = vec![0; peeked.len];
            recv(self.fd, &mut payload[..], RecvFlags::PEEK | RecvFlags::DONTWAIT).ok()?;
            let arrival = Arrival {
                source: peeked.source.ip,
                source_port: peeked.source.port,
                destination: peeked.destination?.into(),
                interface: peeked.interface.unwrap_or(like.interface),
                hop_limit: peeked.hop_limit.unwrap_or(like.hop_limit),
                traffic_class: peeked.traffic_class.unwrap_or(like.traffic_class),
                segment_size: peeked.segment_size.unwrap_or(0),
                ..*like
            };
            // The original goes only once its copy is there, so a refusal loses nothing.
            let copy = self.groups.as_mut().zip(peeked.kernel_copy(stamp));
            if !copy.is_some_and(|(groups, copy)| groups.is_second_from_kernel(&copy)) {
                self.send(&arrival, &payload, cx)?;
            }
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
    option::get(fd, SOL_SOCKET, libc::SO_MEMINFO).unwrap_or(0)
}

fn buffer_size(fd: BorrowedFd<'_>) -> i32 {
    option::get(fd, SOL_SOCKET, libc::SO_RCVBUF).unwrap_or(0)
}

fn packets_of(arrival: &Arrival, port: u16, payload: &[u8]) -> Vec<Vec<u8>> {
    /// A group's datagram is looped back by its own interface, whose MTU is at least this.
    const LEAST_MTU: usize = 1280;
    let envelope = Envelope {
        protocol: Protocol::Udp,
        source: (arrival.source.canonical(), arrival.source_port).into(),
        destination: (arrival.destination.canonical(), port).into(),
        hop_limit: arrival.hop_limit,
        traffic_class: arrival.traffic_class,
        flow_label: 0,
        dont_fragment: false,
    };
    // A raw socket would replace an identification of 0, differently in each fragment.
    let identification = realtime_nanos() as u32 | 1;
    let mut headers = Headers::new(&envelope, [0; 6], [0; 6], identification as u16);
    let packet = |frame: Frame<'_>| {
        let mut bytes = frame.headers[ETHERNET_HEADER_LEN..].to_vec();
        frame.payload.for_each(|piece| bytes.extend(piece));
        bytes
    };
    let fits = headers.ip_len() + UDP_HEADER_LEN + payload.len() <= LEAST_MTU;
    if fits || arrival.segment_size != 0 || !is_group(arrival.destination) {
        return vec![packet(headers.datagram([payload, &[]]))];
    }
    let mut fragments =
        Fragments::new(&mut headers, [payload, &[]], LEAST_MTU, || identification.to_ne_bytes());
    (0..fragments.count()).map(|index| packet(fragments.frame(index))).collect()
}
