//! One end of a connection: its two rings, and the way from the ring that it writes to the kernel.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use libc::{SO_SNDBUF, SOL_SOCKET, SOL_TCP, TCP_NOTSENT_LOWAT};
use rustix::mm::{Advice, madvise};
use rustix::net::{self, SendAncillaryBuffer, SendFlags};
use rustix::thread::{Timespec, nanosleep};
use shunt_sys::{Clock, Errno, Result, option, raw};

use crate::ring::{CAPACITY, Reader, Writer};
use crate::segment::{Segment, Side};

/// How long the kernel may refuse bytes for which its socket had room, in microseconds. It does that
/// only for want of memory.
const TIMEOUT: u64 = 5_000_000;
const RETRY_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// The start of `struct tcp_info` (linux/tcp.h), whose first byte is the state, and its counts' offsets.
type TcpInfo = [u8; 216];
const BYTES_ACKED: usize = 120;
const BYTES_RECEIVED: usize = 128;
const BYTES_SENT: usize = 200;
const BYTES_RETRANSMITTED: usize = 208;
/// The states in which the peer may still send: established, FIN-WAIT-1 and FIN-WAIT-2.
const AWAITING_FIN: [u8; 3] = [1, 4, 5];
/// The states in which this end may: established and CLOSE-WAIT.
const ABLE_TO_SEND: [u8; 2] = [1, 8];

/// One end's view of the memory. Dropping it tells the peer nothing.
#[derive(Debug)]
pub struct End {
    writer: Writer,
    reader: Reader,
    _segment: Segment,
}

impl End {
    /// The peer does not write until this end's reader [polls](Reader::poll).
    pub fn new(segment: Segment, side: Side) -> Self {
        // SAFETY: the rings are only lent out, and the segment lives as long as they do.
        let [out, incoming] = unsafe { segment.rings(side) };
        Self { writer: Writer::new(out), reader: Reader::new(incoming), _segment: segment }
    }

    /// The ring to the peer.
    #[inline(always)]
    pub fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    /// The ring from the peer.
    #[inline(always)]
    pub fn reader(&mut self) -> &mut Reader {
        &mut self.reader
    }

    /// How many bytes may be unread in the ring, so that `socket` could take them all at once. `None`
    /// while the kernel has yet to deliver some, because the ring must not be written then.
    pub fn limit(socket: BorrowedFd<'_>) -> Option<usize> {
        (raw::ioctl_int(socket, raw::Query::SendQueue) == Ok(0)).then_some(())?;
        // Half of a send buffer is for the kernel's own records.
        Some((option::get(socket, SOL_SOCKET, SO_SNDBUF).ok()? as usize / 2).min(CAPACITY))
    }

    /// Gives `socket` what the peer has not read, and returns how much that was. If the kernel keeps
    /// refusing, the connection is reset, so that the peer never finds a gap in the stream.
    pub fn give_back(&mut self, socket: BorrowedFd<'_>) -> Result<usize> {
        if !self.writer.is_empty() {
            // After a reset, or a `shutdown` that bypassed libc, the ring is the bytes' only way.
            if !ABLE_TO_SEND.contains(&tcp_info(socket)[0]) {
                return Ok(0);
            }
            handshake_len(socket).inspect(|&len| self.writer.note_handshake(len));
        }
        let mut pieces = self.writer.take_back(|| accepted(socket)).map(IoSlice::new);
        let len = pieces[0].len() + pieces[1].len();
        let sent = if len == 0 { Ok(()) } else { send_all(socket, &mut pieces) };
        let sent = sent.inspect_err(|_| reset(socket));
        self.writer.finish_take_back();
        sent.map(|()| len)
    }

    /// As [`give_back`](Self::give_back), on behalf of a process that has died.
    pub fn give_back_after_death(&mut self, socket: BorrowedFd<'_>) -> Result<usize> {
        self.writer.recover();
        self.give_back(socket)
    }

    /// If the peer and its watcher were both killed in the middle of a take-back, makes the bytes that
    /// the kernel did not get readable again. Call it once `socket` has ended or `has_failed`.
    pub fn outlive_peer(&mut self, socket: BorrowedFd<'_>, has_failed: bool) {
        // A writer that lives finishes its take-back before its socket ends, so that is asked first.
        let (info, unread) = (tcp_info(socket), self.reader.look());
        if !unread.is_returning() || AWAITING_FIN.contains(&info[0]) {
            return;
        }
        // The FIN counts as a byte. A reset may lose bytes, as in Linux.
        let received = count_at(&info, BYTES_RECEIVED).saturating_sub(1);
        let returned = self.reader.count_returned(&unread, received).filter(|_| !has_failed);
        if returned.is_none() && !has_failed {
            reset(socket);
        }
        self.reader.cut_take_back(&unread, returned.unwrap_or(unread.pending_len()));
    }

    /// Frees all but the first page of the ring to the peer, if that is empty.
    pub fn trim(&mut self) {
        if let Some((start, len)) = self.writer.take_spare_pages(rustix::param::page_size()) {
            // SAFETY: the pages are this mapping's, hold nothing, and read as zeros afterwards.
            let _ = unsafe { madvise(start.cast(), len, Advice::LinuxRemove) };
        }
    }
}

/// Ends a connection so that both programs get `ECONNRESET`.
pub fn reset(socket: BorrowedFd<'_>) {
    let _ = net::connect_unspec(socket);
}

fn count_at(info: &TcpInfo, offset: usize) -> u64 {
    info[offset..].first_chunk().map_or(0, |bytes| u64::from_ne_bytes(*bytes))
}

/// Linux counts the SYN as an acknowledged byte at the end that connected. That shows only while
/// nothing is queued.
fn handshake_len(socket: BorrowedFd<'_>) -> Option<u64> {
    (raw::ioctl_int(socket, raw::Query::SendQueue) == Ok(0)).then_some(())?;
    let info = tcp_info(socket);
    let data = count_at(&info, BYTES_SENT).checked_sub(count_at(&info, BYTES_RETRANSMITTED))?;
    count_at(&info, BYTES_ACKED).checked_sub(data).filter(|&len| len <= 1)
}

fn tcp_info(socket: BorrowedFd<'_>) -> TcpInfo {
    let mut info = [0; size_of::<TcpInfo>()];
    let _ = option::get_bytes(socket, SOL_TCP, libc::TCP_INFO, &mut info);
    info
}

/// A count that grows by one for each byte that `socket` accepts.
pub fn accepted(socket: BorrowedFd<'_>) -> u64 {
    let acknowledged = || count_at(&tcp_info(socket), BYTES_ACKED);
    loop {
        let (before, queued) = (acknowledged(), raw::ioctl_int(socket, raw::Query::SendQueue));
        // Only so many bytes are queued, so acknowledgements cannot keep coming.
        if acknowledged() == before {
            return before + queued.unwrap_or(0) as u64;
        }
    }
}

fn send_all(socket: BorrowedFd<'_>, mut pieces: &mut [IoSlice<'_>]) -> Result<()> {
    const TCP_CLOSE: u8 = 7;
    let (deadline, mut low_water) = (Clock::exact() + TIMEOUT, None);
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let result = loop {
        // After a reset nobody wants the bytes, and a send would use up the program's error.
        if pieces.is_empty() || tcp_info(socket)[0] == TCP_CLOSE {
            break Ok(());
        }
        match net::sendmsg(socket, pieces, &mut SendAncillaryBuffer::default(), flags) {
            Ok(len) => IoSlice::advance_slices(&mut pieces, len),
            // `net.ipv4.tcp_notsent_lowat` can make a socket refuse bytes for which it has room.
            Err(Errno::AGAIN) if low_water.is_none() => {
                low_water = Some(option::get(socket, SOL_TCP, TCP_NOTSENT_LOWAT).unwrap_or(0));
                let _ = option::set(socket, SOL_TCP, TCP_NOTSENT_LOWAT, i32::MAX);
            }
            Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS) if Clock::exact() < deadline => {
                let _ = nanosleep(&RETRY_PAUSE);
            }
            Err(Errno::CONNRESET | Errno::TIMEDOUT) => break Ok(()),
            Err(Errno::PIPE) if tcp_info(socket)[0] == TCP_CLOSE => break Ok(()),
            Err(error) => break Err(error),
        }
    };
    low_water.inspect(|&value| _ = option::set(socket, SOL_TCP, TCP_NOTSENT_LOWAT, value));
    result
}
