//! What the kernel's TCP socket says of itself, and giving it bytes that it must not refuse.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use libc::{SO_RCVBUF, SO_RCVLOWAT, SOL_SOCKET, SOL_TCP, TCP_NOTSENT_LOWAT};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, SendAncillaryBuffer, SendFlags, sockopt};
use rustix::thread::{Timespec, nanosleep};
use shunt_sys::{Clock, Errno, Result, option, raw};

pub(crate) const RETRY_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// The offsets of counts in `struct tcp_info` (linux/tcp.h), whose first byte is the state.
const RETRANSMISSIONS: usize = 100;
const BYTES_ACKED: usize = 120;
const BYTES_RECEIVED: usize = 128;
const DATA_SEGMENTS_SENT: usize = 156;
const BYTES_SENT: usize = 200;
const BYTES_RETRANSMITTED: usize = 208;
const NEEDLESS_RETRANSMISSIONS: usize = 216;
const REORDERINGS: usize = 220;
const PEER_WINDOW: usize = 228;

/// A bulk stream at full speed resends a segment now and then, for no fault of any rule's.
const SEGMENTS_PER_FREE_LOSS: u32 = 4096;

const ESTABLISHED: u8 = 1;
const FIN_WAIT_1: u8 = 4;
const FIN_WAIT_2: u8 = 5;
const CLOSE: u8 = 7;
const CLOSE_WAIT: u8 = 8;

/// One reading of `TCP_INFO`.
pub(crate) struct Info([u8; 232]);

impl Info {
    pub(crate) fn of(socket: BorrowedFd<'_>) -> Self {
        let mut info = Self([0; 232]);
        let _ = option::get_bytes(socket, SOL_TCP, libc::TCP_INFO, &mut info.0);
        info
    }

    fn bytes(&self, offset: usize) -> u64 {
        self.0[offset..].first_chunk().map_or(0, |bytes| u64::from_ne_bytes(*bytes))
    }

    fn segments(&self, offset: usize) -> u32 {
        self.0[offset..].first_chunk().map_or(0, |bytes| u32::from_ne_bytes(*bytes))
    }

    pub(crate) fn may_receive(&self) -> bool {
        matches!(self.0[0], ESTABLISHED | FIN_WAIT_1 | FIN_WAIT_2)
    }

    pub(crate) fn may_send(&self) -> bool {
        matches!(self.0[0], ESTABLISHED | CLOSE_WAIT)
    }

    /// Whether the peer's FIN is all that has happened to the connection.
    pub(crate) fn has_only_fin(&self) -> bool {
        self.0[0] == CLOSE_WAIT
    }

    fn is_closed(&self) -> bool {
        self.0[0] == CLOSE
    }

    /// How many more bytes the peer's kernel has promised to take.
    pub(crate) fn peer_window(&self) -> usize {
        self.segments(PEER_WINDOW) as usize
    }

    pub(crate) fn acknowledged(&self) -> u64 {
        self.bytes(BYTES_ACKED)
    }

    /// The data that has arrived. Linux counts a FIN as a byte, so after a reset this is one too few.
    pub(crate) fn received(&self) -> u64 {
        self.bytes(BYTES_RECEIVED).saturating_sub((!self.may_receive()).into())
    }

    /// The data that the kernel has tried to send, apart from retransmissions.
    fn sent(&self) -> u64 {
        self.bytes(BYTES_SENT).saturating_sub(self.bytes(BYTES_RETRANSMITTED))
    }

    /// Linux counts the SYN as an acknowledged byte at the end that connected. That shows only while
    /// nothing is queued.
    pub(crate) fn handshake_len(&self) -> Option<u64> {
        self.acknowledged().checked_sub(self.sent()).filter(|&len| len <= 1)
    }
}

/// A count that grows by one for each byte that `socket` accepts.
pub fn accepted(socket: BorrowedFd<'_>) -> u64 {
    let acknowledged = || Info::of(socket).acknowledged();
    loop {
        let (before, queued) = (acknowledged(), raw::ioctl_int(socket, raw::Query::SendQueue));
        // Only so many bytes are queued, so acknowledgements cannot keep coming.
        if acknowledged() == before {
            return before + queued.unwrap_or(0) as u64;
        }
    }
}

/// A count that reaches a new height when a packet of `socket`'s is dropped.
pub fn losses(socket: BorrowedFd<'_>) -> u64 {
    let info = Info::of(socket);
    // Loopback reorders the packets of a sender that moves between cores, and TCP then resends a few.
    let needless =
        info.segments(NEEDLESS_RETRANSMISSIONS).saturating_add(info.segments(REORDERINGS));
    let free = info.segments(DATA_SEGMENTS_SENT) / SEGMENTS_PER_FREE_LOSS;
    let resent = info.segments(RETRANSMISSIONS).saturating_sub(needless).saturating_sub(free);
    // A packet that is dropped on its way out counts as sent twice, and not as a retransmission.
    u64::from(resent) + info.sent().saturating_sub(accepted(socket))
}

/// Has the kernel grow the receive buffer of `socket` to hold `len` bytes, unless the program has chosen
/// its size. Returns about how many it holds.
pub fn make_room(socket: BorrowedFd<'_>, len: usize) -> Result<usize> {
    // Raising this for a moment does that, and unlike `SO_RCVBUF` leaves the buffer free to grow.
    let least = option::get(socket, SOL_SOCKET, SO_RCVLOWAT)?;
    for least in [len as i32, least] {
        option::set(socket, SOL_SOCKET, SO_RCVLOWAT, least)?;
    }
    option::get(socket, SOL_SOCKET, SO_RCVBUF).map(|size| (size - size / 32) as usize)
}

/// Whether the next call on `socket` may fail. Asking does not use the error up.
pub(crate) fn has_error(socket: BorrowedFd<'_>) -> bool {
    let mut entry = [PollFd::new(&socket, PollFlags::empty())];
    poll(&mut entry, Some(&Timespec::default())).is_ok()
        && entry[0].revents().contains(PollFlags::ERR)
}

/// Ends a connection so that both programs get `ECONNRESET`.
pub(crate) fn reset(socket: BorrowedFd<'_>) {
    let _ = net::connect_unspec(socket);
}

/// Has the last `close` of `socket` reset its connection, as Linux does if bytes are unread.
pub fn reset_at_close(socket: BorrowedFd<'_>) {
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}

/// Sends bytes for which `socket` has room. The kernel refuses them only for want of memory, and may do
/// so for `timeout` microseconds.
pub(crate) fn send_all(
    socket: BorrowedFd<'_>,
    mut pieces: &mut [IoSlice<'_>],
    timeout: u64,
) -> Result<()> {
    let (deadline, mut low_water) = (Clock::exact() + timeout, None);
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let result = loop {
        // After a reset nobody wants the bytes, and a send would use up the program's error.
        if pieces.is_empty() || Info::of(socket).is_closed() {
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
            Err(Errno::PIPE) if Info::of(socket).is_closed() => break Ok(()),
            Err(error) => break Err(error),
        }
    };
    low_water.inspect(|&value| _ = option::set(socket, SOL_TCP, TCP_NOTSENT_LOWAT, value));
    result
}
