//! What a rebuilt socket has forgotten, and `getsockopt` must still report.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use libc::{SOL_IPV6, SOL_TCP};
use shunt_sys::option;

use super::Connection;
use crate::control::{add_to, number, put};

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
const SEND_MSS: Range<usize> = 16..20;
const TIMESTAMPS_LEN: u64 = 12;

/// The start of a `struct tcp_info`, as far as its last total.
pub(super) type TcpInfo = [u8; 248];

fn read_tcp_info(fd: BorrowedFd<'_>) -> Option<TcpInfo> {
    let mut info = [0; size_of::<TcpInfo>()];
    option::get_bytes(fd, SOL_TCP, libc::TCP_INFO, &mut info).ok().map(|_| info)
}

impl Connection {
    /// What `TCP_INFO` gives now, before the corrections for earlier hand-backs.
    pub(super) fn tcp_info(&self, fd: BorrowedFd<'_>, now: u64) -> Option<TcpInfo> {
        let mut info = read_tcp_info(fd)?;
        self.correct(SOL_TCP, libc::TCP_INFO, &mut info, now);
        // The segment size is the one that `TCP_MAXSEG` gives.
        put(&mut info, SEND_MSS.start, &self.stream.max_segment().to_ne_bytes());
        Some(info)
    }
}

/// The corrections that a socket's hand-backs have made necessary.
pub(crate) struct Carryover {
    /// What to add to each of [`TOTALS`].
    totals: [u64; TOTALS.len()],
    /// `IPV6_V6ONLY` before the first hand-back, whose `bind` may turn it on.
    ipv6_only: Option<i32>,
    /// What to add to `TCP_MAXSEG`. A rebuilt socket's reading allows for timestamps even if it
    /// sends none, although its segments have the right size.
    segment_shortfall: u64,
}

impl Carryover {
    /// For a socket that has not been rebuilt yet.
    pub(super) fn new(fd: BorrowedFd<'_>) -> Box<Self> {
        let ipv6_only = option::get(fd, SOL_IPV6, libc::IPV6_V6ONLY).ok();
        Box::new(Self { totals: [0; TOTALS.len()], ipv6_only, segment_shortfall: 0 })
    }

    /// Notes what a socket that has just been rebuilt lacks of `before`.
    pub(super) fn note_rebuilt(&mut self, fd: BorrowedFd<'_>, before: &TcpInfo) {
        let Some(after) = read_tcp_info(fd) else { return };
        let segment_size = number(&before[SEND_MSS]) + self.segment_shortfall;
        let shortfall = segment_size.wrapping_sub(number(&after[SEND_MSS]));
        self.segment_shortfall = if shortfall == TIMESTAMPS_LEN { shortfall } else { 0 };
        for (total, place) in self.totals.iter_mut().zip(TOTALS) {
            let lost = number(&before[place.clone()]).wrapping_sub(number(&after[place]));
            *total = total.wrapping_add(lost);
        }
    }

    /// Corrects the value that `getsockopt` is about to return.
    pub(crate) fn correct(&self, level: i32, name: i32, value: &mut [u8]) {
        match (level, name, self.ipv6_only) {
            (SOL_TCP, libc::TCP_INFO, _) => {
                for (total, place) in self.totals.iter().zip(TOTALS) {
                    let Some(field) = value.get_mut(place) else { return };
                    add_to(field, *total);
                }
            }
            (SOL_TCP, libc::TCP_MAXSEG, _) => add_to(value, self.segment_shortfall),
            (SOL_IPV6, libc::IPV6_V6ONLY, Some(on)) => put(value, 0, &on.to_ne_bytes()),
            _ => {}
        }
    }
}
