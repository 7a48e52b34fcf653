//! Linux's `TCP_INFO` and `TCP_REPAIR` interfaces (`linux/tcp.h`).

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::net::SocketAddrAny;
use shunt_sys::{Errno, Result, option, raw};
use shunt_tcp::{Seq, Totals};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub(crate) const SO_COOKIE: i32 = 57;
pub(crate) const SO_ZEROCOPY: i32 = 60;
pub(crate) const SO_BINDTOIFINDEX: i32 = 62;
pub(crate) const SO_BUF_LOCK: i32 = 72;
pub(crate) const IP_LOCAL_PORT_RANGE: i32 = 51;
pub(crate) const TCP_TX_DELAY: i32 = 37;
pub(crate) const TCP_RTO_MIN_US: i32 = 45;
pub(crate) const TCP_DELACK_MAX_US: i32 = 46;

/// Bits of `SO_BUF_LOCK`.
pub(crate) const SEND_BUFFER_LOCKED: i32 = 1;
pub(crate) const RECEIVE_BUFFER_LOCKED: i32 = 2;

/// Values of [`Info::state`].
pub(crate) const ESTABLISHED: u8 = 1;
pub(crate) const CLOSE: u8 = 7;
pub(crate) const CLOSE_WAIT: u8 = 8;
/// No state of Linux's: the socket was closed from outside, as by `ss -K`.
pub(crate) const DESTROYED: u8 = u8::MAX;

/// Bits of [`Info::options`].
pub(crate) const TIMESTAMPS: u8 = 1;
pub(crate) const SACK: u8 = 2;
pub(crate) const ECN: u8 = 8;
pub(crate) const MICROSECOND_TIMESTAMPS: u8 = 64;

/// `struct tcp_info`. Fields that an older kernel lacks read as 0.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Info {
    pub(crate) state: u8,
    _timers: [u8; 4],
    pub(crate) options: u8,
    /// The peer's window scale in the low four bits, and ours in the high four.
    pub(crate) scales: u8,
    _flags: u8,
    _timeouts: [u32; 2],
    pub(crate) mss: u32,
    _queues_and_times: [u32; 10],
    pub(crate) path_mtu: u32,
    _receive_threshold: u32,
    pub(crate) rtt_micros: u32,
    pub(crate) rtt_variance_micros: u32,
    pub(crate) slow_start_threshold: u32,
    pub(crate) congestion_window: u32,
    _estimates: [u32; 4],
    retransmitted_segments: u32,
    _pacing_rate: u64,
    pub(crate) max_pacing_rate: u64,
    bytes_acknowledged: u64,
    pub(crate) bytes_received: u64,
    segments_out: u32,
    segments_in: u32,
    _unsent: u32,
    pub(crate) min_rtt_micros: u32,
    data_segments_in: u32,
    data_segments_out: u32,
    _delivery_rate_and_times: [u64; 4],
    delivered: u32,
    _delivered_marked: u32,
    bytes_sent: u64,
    bytes_retransmitted: u64,
    duplicates_reported: u32,
    reorderings: u32,
    segments_out_of_order: u32,
    _windows_and_counters: [u32; 12],
    ecn_mode: u32,
}

const _: () = {
    assert!(std::mem::offset_of!(Info, path_mtu) == 60);
    assert!(std::mem::offset_of!(Info, bytes_received) == 128);
    assert!(std::mem::offset_of!(Info, ecn_mode) == 276);
};

impl Info {
    pub(crate) fn of(fd: BorrowedFd<'_>) -> Result<Self> {
        get(fd, SOL_TCP, libc::TCP_INFO)
    }

    pub(crate) fn totals(&self) -> Totals {
        Totals {
            bytes_sent: self.bytes_sent,
            bytes_retrans: self.bytes_retransmitted,
            bytes_acked: self.bytes_acknowledged,
            bytes_received: self.bytes_received,
            segs_out: self.segments_out,
            segs_in: self.segments_in,
            data_segs_out: self.data_segments_out,
            data_segs_in: self.data_segments_in,
            total_retrans: self.retransmitted_segments,
            delivered: self.delivered,
            dsack_dups: self.duplicates_reported,
            reord_seen: self.reorderings,
            rcv_ooopack: self.segments_out_of_order,
        }
    }

    pub(crate) fn has_accurate_ecn(&self) -> bool {
        const MODE_MASK: u32 = 3;
        const ACCURATE: u32 = 2;
        self.options & ECN != 0 && self.ecn_mode & MODE_MASK == ACCURATE
    }
}

/// `struct tcp_repair_window`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Windows {
    /// The sequence number of the segment that last updated `peer`.
    pub(crate) peer_updated_by: u32,
    pub(crate) peer: u32,
    pub(crate) largest_peer: u32,
    pub(crate) own: u32,
    /// The sequence number at which our advertised window, `own`, begins (`rcv_wup`).
    pub(crate) own_start: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Repair {
    On = 1,
    /// Leaves repair mode and sends a window probe, which makes the peer send its latest ACK.
    Off = 0,
    OffSilently = -1,
}

#[derive(Clone, Copy)]
pub(crate) enum Queue {
    /// No queue is selected, so reads and writes fail.
    None,
    Receive,
    Send,
}

/// Enters or leaves repair mode. As side effects, Linux deselects the queue and overwrites
/// `SO_REUSEADDR`.
pub(crate) fn repair(fd: BorrowedFd<'_>, mode: Repair) -> Result<()> {
    option::set(fd, SOL_TCP, libc::TCP_REPAIR, mode as i32)
}

pub(crate) fn select(fd: BorrowedFd<'_>, queue: Queue) -> Result<()> {
    option::set(fd, SOL_TCP, libc::TCP_REPAIR_QUEUE, queue as i32)
}

/// The sequence number that follows the last byte in the selected queue.
pub(crate) fn queue_end(fd: BorrowedFd<'_>) -> Result<Seq> {
    get(fd, SOL_TCP, libc::TCP_QUEUE_SEQ).map(Seq)
}

pub(crate) fn unread(fd: BorrowedFd<'_>) -> Result<usize> {
    raw::ioctl_int(fd, raw::Query::Unread).map(|len| len as usize)
}

/// Bytes written and not acknowledged.
pub(crate) fn queued(fd: BorrowedFd<'_>) -> Result<usize> {
    raw::ioctl_int(fd, raw::Query::SendQueue).map(|len| len as usize)
}

/// Makes the socket drop every segment.
pub(crate) fn attach_drop_filter(fd: BorrowedFd<'_>) -> Result<()> {
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    option::attach_filter(fd, &[libc::sock_filter { code, jt: 0, jf: 0, k: 0 }])
}

pub(crate) fn detach_drop_filter(fd: BorrowedFd<'_>) -> Result<()> {
    match option::set(fd, SOL_SOCKET, libc::SO_DETACH_FILTER, 0) {
        Err(Errno::NOENT) => Ok(()),
        detached => detached,
    }
}

/// Reads an option of any plain type.
pub(crate) fn get<T: FromBytes + IntoBytes>(
    fd: BorrowedFd<'_>,
    level: i32,
    name: i32,
) -> Result<T> {
    let mut value = <T as FromZeros>::new_zeroed();
    option::get_bytes(fd, level, name, value.as_mut_bytes())?;
    Ok(value)
}

pub(crate) fn local_address(fd: BorrowedFd<'_>) -> Result<SocketAddr> {
    rustix::net::getsockname(fd)?.try_into()
}

pub(crate) fn remote_address(fd: BorrowedFd<'_>) -> Result<SocketAddr> {
    rustix::net::getpeername(fd)?.ok_or(Errno::NOTCONN).and_then(SocketAddrAny::try_into)
}

/// Polls `done` for up to a millisecond. The kernel normally handles a looped-back packet inside
/// the call that sent it, but not if RPS moves it to another core or soft interrupts are deferred.
pub(crate) fn wait_briefly_for(mut done: impl FnMut() -> bool) -> bool {
    const PAUSE: rustix::thread::Timespec =
        rustix::thread::Timespec { tv_sec: 0, tv_nsec: 100_000 };
    const MOST_PAUSES: usize = 10;
    done()
        || (0..MOST_PAUSES).any(|_| {
            let _ = rustix::thread::nanosleep(&PAUSE);
            done()
        })
}
