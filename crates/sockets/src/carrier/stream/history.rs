//! What a TCP socket carries from one adoption to the next.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use libc::{SOL_IPV6, SOL_TCP};
use shunt_sys::{option, raw};

use super::Connection;
use crate::socket::options::{OptionName, add_to, number, put};

/// Where `struct tcp_info` (linux/tcp.h) has running totals, which a disconnect sets to zero.
const TOTALS: [Range<usize>; 19] = [
    100..104, // total_retrans
    120..128, // bytes_acked
    128..136, // bytes_received
    136..140, // segs_out
    140..144, // segs_in
    152..156, // data_segs_in
    156..160, // data_segs_out
    168..176, // busy_time
    176..184, // rwnd_limited
    184..192, // sndbuf_limited
    192..196, // delivered
    200..208, // bytes_sent
    208..216, // bytes_retrans
    216..220, // dsack_dups
    220..224, // reord_seen
    224..228, // rcv_ooopack
    240..242, // total_rto
    242..244, // total_rto_recoveries
    244..248, // total_rto_time
];
/// Where those start that count bytes sent, bytes received, segments sent and segments received.
const CARRIED: [&[usize]; 4] = [&[120, 200], &[128], &[136, 156], &[140, 152]];
const SEND_MSS: Range<usize> = 16..20;
const TIMESTAMPS_LEN: u64 = 12;

/// The start of a `struct tcp_info`, as far as its last total.
type TcpInfo = [u8; 248];

/// What `getsockopt` gave just before a hand-back.
pub(super) struct Reading {
    info: TcpInfo,
    ipv6_only: Option<i32>,
}

impl Reading {
    /// What `getsockopt` gives now, before the corrections for earlier hand-backs.
    pub(super) fn take(connection: &Connection, fd: BorrowedFd<'_>, now: u64) -> Option<Self> {
        let mut info = read_tcp_info(fd)?;
        connection.correct((SOL_TCP, libc::TCP_INFO), &mut info, now);
        // The segment size to keep is the one that `TCP_MAXSEG` gives.
        put(&mut info, SEND_MSS.start, &connection.stream.max_segment().to_ne_bytes());
        Some(Self { info, ipv6_only: option::get(fd, SOL_IPV6, libc::IPV6_V6ONLY).ok() })
    }
}

fn read_tcp_info(fd: BorrowedFd<'_>) -> Option<TcpInfo> {
    let mut info = [0; size_of::<TcpInfo>()];
    option::get_bytes(fd, SOL_TCP, libc::TCP_INFO, &mut info).ok().map(|_| info)
}

/// What a TCP socket remembers of its earlier adoptions, and of the attempts at them.
#[derive(Default)]
pub(crate) struct History {
    /// Its route led to an open ring when it was last looked up.
    is_routed: bool,
    was_disconnected: bool,
    corrections: Option<Box<Corrections>>,
}

/// What a rebuilt socket has forgotten, and `getsockopt` must still report.
#[derive(Default)]
struct Corrections {
    /// What to add to each of [`TOTALS`].
    totals: [u64; TOTALS.len()],
    /// `IPV6_V6ONLY` before the first hand-back, whose `bind` may turn it on.
    ipv6_only: Option<i32>,
    /// What to add to `TCP_MAXSEG`. A rebuilt socket's reading allows for timestamps even if it
    /// sends none, although its segments have the right size.
    segment_shortfall: u64,
}

impl History {
    pub(crate) fn note_route(&mut self, leads_to_ring: bool) {
        self.is_routed = leads_to_ring;
    }

    /// The cheapest test of an adoption, and the one that fails most. It is skipped until the route
    /// is known to lead to a ring, so that a sender is never held for nothing.
    pub(crate) fn is_busy(&self, fd: BorrowedFd<'_>) -> bool {
        self.is_routed && raw::ioctl_int(fd, raw::Query::SendQueue) != Ok(0)
    }

    /// A disconnect sets the totals to zero.
    pub(crate) fn note_disconnect(&mut self) {
        (self.corrections, self.was_disconnected) = (None, true);
    }

    /// Whether the program has disconnected it since its last hand-back.
    pub(crate) fn was_disconnected(&self) -> bool {
        self.was_disconnected
    }

    /// Notes what a socket that has just been rebuilt lacks of `before`.
    pub(super) fn note_rebuilt(&mut self, fd: BorrowedFd<'_>, before: Option<Reading>) {
        (self.is_routed, self.was_disconnected) = (false, false);
        let Some(Reading { info: before, ipv6_only }) = before else { return };
        let new = || Box::new(Corrections { ipv6_only, ..Corrections::default() });
        let it = self.corrections.get_or_insert_with(new);
        let Some(after) = read_tcp_info(fd) else { return };
        let segment_size = number(&before[SEND_MSS]) + it.segment_shortfall;
        let shortfall = segment_size.wrapping_sub(number(&after[SEND_MSS]));
        it.segment_shortfall = if shortfall == TIMESTAMPS_LEN { shortfall } else { 0 };
        for (total, place) in it.totals.iter_mut().zip(TOTALS) {
            let lost = number(&before[place.clone()]).wrapping_sub(number(&after[place]));
            *total = total.wrapping_add(lost);
        }
    }

    /// Counts what has been sent and received past the kernel's live socket.
    pub(crate) fn add_carried(&mut self, bytes: [u64; 2], segments: [u64; 2]) {
        let totals = &mut self.corrections.get_or_insert_default().totals;
        for (amount, starts) in bytes.into_iter().chain(segments).zip(CARRIED) {
            for (total, _) in
                totals.iter_mut().zip(TOTALS).filter(|it| starts.contains(&it.1.start))
            {
                *total = total.wrapping_add(amount);
            }
        }
    }

    /// Corrects the value that `getsockopt` is about to return.
    pub(crate) fn correct(&self, (level, name): OptionName, value: &mut [u8]) {
        let Some(it) = &self.corrections else { return };
        match (level, name, it.ipv6_only) {
            (SOL_TCP, libc::TCP_INFO, _) => {
                for (total, place) in it.totals.iter().zip(TOTALS) {
                    let Some(field) = value.get_mut(place) else { return };
                    add_to(field, *total);
                }
            }
            (SOL_TCP, libc::TCP_MAXSEG, _) => add_to(value, it.segment_shortfall),
            (SOL_IPV6, libc::IPV6_V6ONLY, Some(on)) => put(value, 0, &on.to_ne_bytes()),
            _ => {}
        }
    }
}
