//! Freezing: copies a connection's state out of its socket, and stops the socket from sending or
//! receiving.
//!
//! Unread bytes are peeked at, not consumed, so the socket keeps the whole connection and a freeze
//! can be undone until its last step. Those bytes stay in the socket, unused, until hand-back.

use std::io::IoSliceMut;
use std::os::fd::BorrowedFd;

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::net::{self, RecvAncillaryBuffer, RecvFlags};
use shunt_sys::{Errno, option};
use shunt_tcp::{Seq, Snapshot};

use crate::eligibility::{self, Memory};
use crate::kernel::{self, Info, Queue, Repair, Windows};
use crate::record::{Phase, Saved};
use crate::{BoolOption, Progress, Refusal, Result, SocketInfo, Stream, mark, resume, timestamps};

/// The value of `tcpi_snd_ssthresh` before any loss.
const NO_THRESHOLD: u32 = 0x7fff_ffff;

/// Which end opened a connection. A firewall may treat the two directions differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The peer.
    Accepted,
    /// This host.
    Connected,
}

/// Moves the connection in `fd` into the blank `stream`. Its flow must be steered already, and
/// nobody may be in a call on the socket. After a refusal the socket is as it was.
///
/// The snapshot's timestamp is that of `now`, in microseconds of `CLOCK_MONOTONIC`: start the
/// engine with the same value, and hold its clock until [`Stream::timestamps_held_until`].
pub fn freeze(
    fd: BorrowedFd<'_>,
    socket_info: &SocketInfo,
    origin: Origin,
    stream: &mut Stream,
    now: u64,
) -> Result<Snapshot, Refusal> {
    if stream.phase() != Phase::Idle {
        return Err(Errno::INVAL.into());
    }
    for flag in BoolOption::ALL {
        stream.set_bool_option(flag, flag.get(fd)?);
    }
    stream.set_grown_buffers(0, 0);
    let saved = stream.saved_mut();
    saved.cookie = kernel::get(fd, SOL_SOCKET, kernel::SO_COOKIE)?;
    (saved.local, saved.remote) = (socket_info.local.into(), socket_info.remote.into());
    saved.bound_device = socket_info.bound_device.unwrap_or(0) as i32;
    saved.initiated_here = (origin == Origin::Connected).into();

    stream.enter(Phase::Freezing);
    let snapshot = silence(fd, stream).and_then(|()| copy_out(fd, stream, now));
    match snapshot {
        Ok(_) => stream.enter(Phase::Frozen),
        // Thawing only undoes steps that have just succeeded, so a failure here leaves nothing more
        // to undo.
        Err(_) => drop(resume::thaw(fd, stream)),
    }
    snapshot
}

fn silence(fd: BorrowedFd<'_>, stream: &mut Stream) -> Result<(), Refusal> {
    mark::set(fd)?;
    kernel::attach_drop_filter(fd)?;
    let unread = kernel::unread(fd)?;
    if eligibility::has_urgent_data(fd, unread)? {
        return Err(Refusal::UrgentData);
    }
    // Out-of-order bytes cannot be copied out. The peer would retransmit them, but slowly.
    let memory = Memory::of(fd)?;
    stream.saved_mut().drops = memory.drops;
    if unread == 0 && memory.received != 0 {
        return Err(Refusal::Receiving);
    }
    if stream.bool_option(BoolOption::KeepAlive) {
        BoolOption::KeepAlive.set(fd, false)?;
    }
    // Send any delayed ACK now, before the socket's state goes stale. With an even value, Linux
    // goes on delaying later ACKs.
    option::set(fd, SOL_TCP, libc::TCP_QUICKACK, 2)?;
    Ok(kernel::repair(fd, Repair::On)?)
}

fn copy_out(fd: BorrowedFd<'_>, stream: &mut Stream, now: u64) -> Result<Snapshot, Refusal> {
    if kernel::queued(fd)? != 0 {
        return Err(Refusal::SendQueueBusy);
    }
    kernel::select(fd, Queue::Send)?;
    let written = kernel::queue_end(fd)?;

    kernel::select(fd, Queue::Receive)?;
    let received = kernel::queue_end(fd)?;
    let unread = kernel::unread(fd)?;
    let read = received - unread as u32;
    if peek(fd, stream, read, unread)? != unread {
        return Err(Refusal::UrgentData);
    }
    let windows: Windows = kernel::get(fd, SOL_TCP, libc::TCP_REPAIR_WINDOW)?;
    let info = Info::of(fd)?;
    if info.state != kernel::ESTABLISHED {
        return Err(Refusal::NotEstablished);
    }
    if kernel::queue_end(fd)? != received {
        return Err(Refusal::Receiving);
    }
    kernel::select(fd, Queue::None)?;

    let progress = Progress {
        acknowledged: written,
        sent: written,
        written,
        peer_window: windows.peer,
        read,
        received,
        window_end: Seq(windows.own_start) + windows.own,
    };
    stream.publish_all(&progress);
    let saved = stream.saved_mut();
    (saved.kernel_read, saved.kernel_received) = (read.0, received.0);
    saved.largest_peer_window = windows.largest_peer;
    save_negotiation(fd, &info, saved)?;
    Ok(snapshot(&progress, &windows, &info, saved, now))
}

fn peek(fd: BorrowedFd<'_>, stream: &mut Stream, read: Seq, unread: usize) -> Result<usize> {
    if unread == 0 {
        return Ok(0);
    }
    stream.reserve_receive(unread)?;
    let mut parts = stream.receive_ring_mut().slices_mut(read, unread).map(IoSliceMut::new);
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    Ok(net::recvmsg(fd, &mut parts, &mut RecvAncillaryBuffer::default(), flags)?.bytes)
}

fn save_negotiation(fd: BorrowedFd<'_>, info: &Info, saved: &mut Saved) -> Result<()> {
    saved.bytes_received = info.bytes_received;
    saved.last_state = info.state;
    saved.negotiated = info.options;
    (saved.send_scale, saved.receive_scale) = (info.scales & 0xf, info.scales >> 4);
    saved.mss = info.mss;
    // In repair mode this option reports the limit that the handshake set.
    saved.mss_clamp = kernel::get(fd, SOL_TCP, libc::TCP_MAXSEG)?;
    saved.min_rtt_micros = if info.min_rtt_micros == u32::MAX { 0 } else { info.min_rtt_micros };
    timestamps::save(fd, info, saved)
}

fn snapshot(
    progress: &Progress,
    windows: &Windows,
    info: &Info,
    saved: &Saved,
    now: u64,
) -> Snapshot {
    const TCP_HEADER_LEN: u32 = 20;
    let ip_header_len = if saved.local.wire_ip().is_ipv4() { 20 } else { 40 };
    let mss = saved.mss_clamp.min(info.path_mtu.saturating_sub(ip_header_len + TCP_HEADER_LEN));
    Snapshot {
        snd_una: progress.acknowledged,
        snd_nxt: progress.sent,
        write_end: progress.written,
        snd_wnd: windows.peer,
        snd_wl1: Seq(windows.peer_updated_by),
        max_window: windows.largest_peer,
        read_seq: progress.read,
        rcv_nxt: progress.received,
        rcv_wup: Seq(windows.own_start),
        rcv_wnd: windows.own,
        mss: mss.try_into().unwrap_or(u16::MAX),
        snd_wscale: saved.send_scale,
        rcv_wscale: saved.receive_scale,
        sack: info.options & kernel::SACK != 0,
        ecn: info.options & kernel::ECN != 0,
        timestamps: timestamps::at(saved, now),
        srtt: info.rtt_micros,
        rttvar: info.rtt_variance_micros,
        cwnd: info.congestion_window,
        ssthresh: if info.slow_start_threshold >= NO_THRESHOLD {
            0
        } else {
            info.slow_start_threshold
        },
        totals: info.totals(),
    }
}
