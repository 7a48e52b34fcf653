//! Sending: frames are gathered, then given to the kernel in one system call.
//!
//! A lone frame goes by `sendto`, which is faster than a mapped send ring.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{SendFlags, send};
use shunt_device::{Doorbell, ETHERNET_HEADER_LEN, Frame, Payload, Protocol, SendError, checksum};
use shunt_sys::{Errno, raw};
use zerocopy::{FromZeros, IntoBytes};

use super::socket::{Offloads, PacketSocket};
use crate::error::Step;
use crate::{Config, OpenError};

/// The largest TCP payload that fits one IP packet whatever its headers.
pub(crate) const SEGMENTATION_LIMIT: usize = 65_535 - 40 - 60;
const SLOT_LEN: usize = 2048;
/// Bounds the bytes that wait in the qdisc and the driver. The kernel doubles it.
const SEND_BUFFER: i32 = 1 << 20;
/// The kernel's `UIO_MAXIOV`.
const MOST_PIECES: usize = 1024;
const TCP_FLAGS: usize = 13;
const TCP_CWR: u8 = 0x80;

/// `struct iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Piece {
    address: usize,
    len: usize,
}

impl From<&[u8]> for Piece {
    fn from(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as usize, len: bytes.len() }
    }
}

/// `struct mmsghdr`.
#[derive(Clone, Copy, Debug, FromZeros)]
#[repr(C)]
struct Message {
    name: [usize; 2],
    pieces: usize,
    piece_count: usize,
    control_flags_and_result: [usize; 4],
}

const _: () = assert!(size_of::<Message>() == size_of::<libc::mmsghdr>());

#[derive(Debug)]
struct Slot {
    len: usize,
    bytes: [u8; SLOT_LEN],
}

/// How frames reach the driver.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    /// Through the qdisc, always.
    Queued,
    /// Past the qdisc.
    Direct,
    /// Through the qdisc, because the driver was busy or cannot segment.
    QueuedForNow,
}

#[derive(Debug)]
pub(super) struct Sender {
    /// Those in `first..end` wait to be sent.
    slots: Box<[Slot]>,
    first: usize,
    end: usize,
    pieces: Vec<Piece>,
    messages: Box<[Message]>,
    mtu: usize,
    path: Path,
    /// Set when the kernel refuses a frame, which may mean that the link is down.
    pub(super) was_refused: bool,
    /// How many frames had been sent or refused, once the kernel last found one too long.
    too_long_at: u64,
    pub(super) queued: u64,
    pub(super) sent: u64,
    pub(super) refused: u64,
    pub(super) system_calls: u64,
    pub(super) full: u64,
}

impl Sender {
    pub(super) fn new(socket: &PacketSocket, config: &Config) -> Result<Self, OpenError> {
        socket.set_buffer(libc::SO_SNDBUFFORCE, libc::SO_SNDBUF, SEND_BUFFER)?;
        socket
            .set(libc::PACKET_QDISC_BYPASS, config.bypass_qdisc.into())
            .step("bypass the qdisc")?;
        let count = config.send_slots;
        Ok(Self {
            slots: (0..count).map(|_| Slot { len: 0, bytes: [0; SLOT_LEN] }).collect(),
            first: 0,
            end: 0,
            pieces: Vec::with_capacity(count + MOST_PIECES),
            messages: vec![Message::new_zeroed(); count].into(),
            mtu: config.mtu,
            path: if config.bypass_qdisc { Path::Direct } else { Path::Queued },
            was_refused: false,
            too_long_at: 0,
            queued: 0,
            sent: 0,
            refused: 0,
            system_calls: 0,
            full: 0,
        })
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        socket: &PacketSocket,
        frame: &Frame<'_>,
        doorbell: Doorbell,
    ) -> Result<(), SendError> {
        let offloads = self.offloads(frame).ok_or(SendError::TooLong)?;
        // No driver cuts fragments, so the kernel would drop the frame on the direct path.
        if frame.wants_fragments {
            self.leave_direct_path(socket);
        }
        if self.end == self.slots.len() {
            self.make_room(socket)?;
        }
        let slot = &mut self.slots[self.end];
        let (prefix, rest) = slot.bytes.split_at_mut(Offloads::LEN);
        let (headers, rest) =
            rest.split_at_mut_checked(frame.headers.len()).ok_or(SendError::TooLong)?;
        prefix.copy_from_slice(offloads.as_bytes());
        headers.copy_from_slice(frame.headers);
        if !checksum::start_frame(frame, headers) {
            return Err(SendError::TooLong);
        }
        if frame.dummy {
            return Ok(());
        }
        slot.len = Offloads::LEN + headers.len();
        let Some(payload) = rest.get_mut(..frame.payload.len()) else {
            return self.send_uncopied(socket, frame.payload).and_then(|()| self.outcome(frame));
        };
        frame.payload.copy_to(payload);
        slot.len += payload.len();
        self.end += 1;
        self.queued += 1;
        if doorbell == Doorbell::Now {
            self.flush(socket);
        }
        self.outcome(frame)
    }

    /// Fails if the kernel has just refused this datagram for its length. An MTU is lowered some
    /// time before that is announced, and the kernel's own socket can still send it in fragments.
    #[inline]
    fn outcome(&self, frame: &Frame<'_>) -> Result<(), SendError> {
        // A last fragment may be short enough, where the one before it was not.
        let is_refused = self.too_long_at != 0
            && self.too_long_at + u64::from(frame.is_fragment) >= self.queued
            && frame.protocol == Protocol::Udp;
        if is_refused { Err(SendError::TooLong) } else { Ok(()) }
    }

    /// Sends what waits. Frames that the socket buffer has no room for stay for the next call.
    #[inline]
    pub(super) fn flush(&mut self, socket: &PacketSocket) {
        if self.end != 0 {
            self.transmit(socket, Payload::default());
        }
    }

    /// Flushes, and numbers the frames that the kernel has not taken.
    pub(super) fn unsent(&mut self, socket: &PacketSocket) -> Range<u64> {
        self.flush(socket);
        self.queued - self.waiting() as u64..self.queued
    }

    /// Bypasses the qdisc again once nothing waits there that a frame could overtake.
    pub(super) fn retry_direct_path(&mut self, socket: &PacketSocket) {
        if self.path == Path::QueuedForNow
            && raw::ioctl_int(socket.as_fd(), raw::Query::SendQueue) == Ok(0)
            && socket.set(libc::PACKET_QDISC_BYPASS, 1).is_ok()
        {
            self.path = Path::Direct;
        }
    }

    pub(super) fn slot_count(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn waiting(&self) -> usize {
        self.end - self.first
    }

    /// What the kernel or the card must do to the frame; `None` if it is too long.
    #[inline]
    fn offloads(&self, frame: &Frame<'_>) -> Option<Offloads> {
        let mut offloads = Offloads {
            segment_size: match frame.wants_fragments {
                true => frame.segment_size,
                false => frame.cut_size(self.mtu, SEGMENTATION_LIMIT).ok()?,
            },
            flags: if frame.is_fragment { 0 } else { Offloads::FINISH_CHECKSUM },
            headers_len: frame.headers.len() as u16,
            checksum_start: frame.transport_offset() as u16,
            checksum_offset: checksum::field_offset(frame.protocol) as u16,
            ..Offloads::default()
        };
        if frame.wants_fragments {
            let longest = frame.transport_offset() + usize::from(frame.segment_size);
            (longest <= ETHERNET_HEADER_LEN + self.mtu).then_some(())?;
            offloads.segmentation = Offloads::FRAGMENT_UDP;
        } else if offloads.segment_size != 0 && frame.protocol == Protocol::Udp {
            offloads.segmentation = Offloads::SEGMENT_UDP;
        } else if offloads.segment_size != 0 {
            offloads.segmentation = if frame.is_ipv6() {
                Offloads::SEGMENT_TCP_IPV6
            } else {
                Offloads::SEGMENT_TCP_IPV4
            };
            if frame.headers.get(frame.transport_offset() + TCP_FLAGS)? & TCP_CWR != 0 {
                offloads.segmentation |= Offloads::SEGMENT_ECN;
            }
        }
        Some(offloads)
    }

    #[cold]
    fn make_room(&mut self, socket: &PacketSocket) -> Result<(), SendError> {
        self.flush(socket);
        if self.end != 0 {
            self.full += 1;
            return Err(SendError::Full);
        }
        Ok(())
    }

    /// Ends the batch with the frame whose headers are in the next slot. The kernel copies
    /// `payload` straight from the caller, so this cannot wait for a flush.
    fn send_uncopied(
        &mut self,
        socket: &PacketSocket,
        payload: Payload<'_>,
    ) -> Result<(), SendError> {
        self.end += 1;
        self.transmit(socket, payload);
        if self.end == 0 {
            self.queued += 1;
            return Ok(());
        }
        self.end -= 1;
        self.full += 1;
        self.rewind_if_empty();
        Err(SendError::Full)
    }

    /// Sends the waiting slots, the last one followed by `tail`, until the socket buffer is full.
    fn transmit(&mut self, socket: &PacketSocket, tail: Payload<'_>) {
        while self.first < self.end {
            self.system_calls += 1;
            let result = match &self.slots[self.first..self.end] {
                [slot] if tail.len() == 0 => {
                    send(socket, &slot.bytes[..slot.len], SendFlags::empty()).map(|_| 1)
                }
                _ => self.send_batch(socket, tail),
            };
            match result {
                Ok(count) => {
                    self.first += count;
                    self.sent += count as u64;
                }
                Err(Errno::AGAIN) => return,
                Err(errno) => self.recover(socket, errno),
            }
        }
        self.rewind_if_empty();
    }

    fn send_batch(&mut self, socket: &PacketSocket, tail: Payload<'_>) -> Result<usize, Errno> {
        let slots = &self.slots[self.first..self.end];
        self.pieces.clear();
        self.pieces.extend(slots.iter().map(|slot| Piece::from(&slot.bytes[..slot.len])));
        tail.for_each(|piece| self.pieces.push(piece.into()));
        for (index, message) in self.messages[..slots.len()].iter_mut().enumerate() {
            let pieces = &self.pieces[index..];
            message.pieces = pieces.as_ptr() as usize;
            message.piece_count = if index + 1 == slots.len() { pieces.len() } else { 1 };
        }
        let fd = socket.as_fd().as_raw_fd() as usize;
        let arguments = [fd, self.messages.as_mut_ptr() as usize, slots.len(), 0];
        // SAFETY: the messages point at live pieces, and those at the slots and at `tail`.
        unsafe { raw::syscall(libc::SYS_sendmmsg, arguments) }
    }

    /// Deals with the kernel's refusal of the first waiting frame.
    #[cold]
    fn recover(&mut self, socket: &PacketSocket, errno: Errno) {
        // Without the qdisc, a frame is dropped if the driver is busy or cannot segment it. So the
        // frame is retried through the qdisc.
        if errno == Errno::NOBUFS && self.leave_direct_path(socket) {
            return;
        }
        self.first += 1;
        self.refused += 1;
        self.was_refused = true;
        if errno == Errno::MSGSIZE {
            self.too_long_at = self.sent + self.refused;
        }
    }

    /// Returns whether frames went past the qdisc until now, and go through it from now on.
    fn leave_direct_path(&mut self, socket: &PacketSocket) -> bool {
        let leaves = self.path == Path::Direct && socket.set(libc::PACKET_QDISC_BYPASS, 0).is_ok();
        if leaves {
            self.path = Path::QueuedForNow;
        }
        leaves
    }

    fn rewind_if_empty(&mut self) {
        if self.first == self.end {
            (self.first, self.end) = (0, 0);
        }
    }
}
