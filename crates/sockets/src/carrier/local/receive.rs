//! Reading the kernel's bytes and the ring's in the order in which they were sent.

use std::os::fd::BorrowedFd;

use shunt_local::{End, Reader, Strays, Unread};
use shunt_stats::Reason;
use shunt_sys::{option, raw};

use super::URGENT;
use crate::network::Network;
use crate::readiness::kernel_events;
use crate::{MILLISECOND, RecvRequest};

/// A read starts again when the writer takes its bytes back. A peer must not make it do so for ever.
const MOST_PASSES: usize = 4;
/// How long a call that may not block waits for the peer to finish a take-back.
const RETURN_TIMEOUT: u64 = 20 * MILLISECOND;

#[derive(Default)]
pub(super) struct Incoming {
    /// The kernel's socket may have bytes.
    pub(super) kernel_has_input: bool,
    /// The peer's program has written past Shunt.
    pub(super) has_strays: bool,
    /// The ring's bytes have no place in the stream any more.
    pub(super) is_spoilt: bool,
    /// How many bytes the kernel's socket is known to have room for.
    room: usize,
    /// When waiting for the take-back that is under way ends.
    deadline: Option<u64>,
    /// The bytes that `TCP_INFO` does not know of.
    total: u64,
}

fn kernel_unread(fd: BorrowedFd<'_>) -> usize {
    raw::ioctl_int(fd, raw::Query::Unread).unwrap_or(0) as usize
}

impl Incoming {
    pub(super) fn new() -> Self {
        Self { kernel_has_input: true, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn look(&mut self, reader: &mut Reader) -> Unread {
        let unread = reader.look();
        if reader.has_missed(&unread) {
            // The kernel's event may have come just after the caller's poll.
            self.kernel_has_input = true;
        }
        unread
    }

    /// Returns how many of the bytes came by the kernel, or why only the kernel can go on.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        end: &mut End,
        request: &mut RecvRequest<'_>,
        (fd, network): (BorrowedFd<'_>, &Network),
    ) -> Result<usize, Reason> {
        let (start, is_peek, mut from_kernel) = (request.pieces, request.has(libc::MSG_PEEK), 0);
        for _ in 0..MOST_PASSES {
            if is_peek {
                (request.pieces, from_kernel) = (start, 0);
            }
            let unread = self.look(end.reader());
            // An event since the caller's poll may stand for bytes that were written before the ring's.
            if self.kernel_has_input
                || !unread.is_empty() && (unread.is_fenced() || network.has_events())
            {
                from_kernel += self.read_kernel(end, request, fd)?;
            }
            if self.read_ring(end.reader(), &unread, request) {
                break;
            }
        }
        if is_peek {
            (request.peeked, request.pieces) = (request.pieces.done - start.done, start);
        }
        Ok(from_kernel)
    }

    /// If `request` has room afterwards, it has had all that the kernel's socket held.
    #[cold]
    fn read_kernel(
        &mut self,
        end: &mut End,
        request: &mut RecvRequest<'_>,
        fd: BorrowedFd<'_>,
    ) -> Result<usize, Reason> {
        // A receive stops at urgent data, and would seem to have emptied the socket.
        if kernel_events(fd, URGENT) & URGENT != 0 {
            return Err(Reason::UrgentData);
        }
        // With nothing there, a receive could use up the socket's error.
        self.kernel_has_input = kernel_unread(fd) != 0;
        if !self.kernel_has_input || request.pieces.remaining == 0 {
            return Ok(0);
        }
        let len = request.receive_from_kernel(fd).map_err(|_| Reason::UnusualCall)?;
        match end.find_strays(fd) {
            Some(Strays::Unordered) => {
                tracing::error!("{}", super::UNORDERED);
                self.is_spoilt = true;
                return Err(Reason::RawCalls);
            }
            Some(Strays::InOrder) => self.has_strays = true,
            None => {}
        }
        request.pieces.skip(len);
        self.deadline = None;
        self.kernel_has_input = request.pieces.remaining == 0 || request.has(libc::MSG_PEEK);
        // No answer will carry the acknowledgement that the sender waits for. An even value sends it
        // now, and leaves later ones delayed.
        let _ = option::set(fd, libc::SOL_TCP, libc::TCP_QUICKACK, 2);
        Ok(len)
    }

    /// Returns false, and gives `request` nothing, if the writer has taken the bytes back.
    #[inline(always)]
    fn read_ring(
        &mut self,
        reader: &mut Reader,
        unread: &Unread,
        request: &mut RecvRequest<'_>,
    ) -> bool {
        let (before, len) = (request.pieces, unread.len().min(request.pieces.remaining));
        if len == 0 {
            return true;
        } else if request.has(libc::MSG_TRUNC) {
            request.pieces.skip(len);
        } else {
            reader.bytes(unread, len).into_iter().for_each(|piece| request.put(piece));
        }
        let is_peek = request.has(libc::MSG_PEEK);
        let is_valid = if is_peek { reader.confirm(unread) } else { reader.consume(unread, len) };
        if !is_valid {
            request.pieces = before;
        } else if !is_peek {
            self.total += len as u64;
        }
        is_valid
    }

    /// The bytes that a read would get, even if the writer gave them to the kernel first.
    pub(super) fn count(&mut self, reader: &mut Reader, fd: BorrowedFd<'_>) -> usize {
        let count = self.count_everywhere(reader, fd);
        if count > self.room {
            self.room = shunt_local::make_room(fd, count.next_power_of_two()).unwrap_or(count);
        }
        if count > self.room { self.room.max(kernel_unread(fd)) } else { count }
    }

    fn count_everywhere(&mut self, reader: &mut Reader, fd: BorrowedFd<'_>) -> usize {
        let unread = self.look(reader);
        let in_kernel = kernel_unread(fd);
        if !unread.is_returning() && reader.confirm(&unread) {
            return in_kernel + unread.len();
        }
        // Some bytes may be in both places, and too high a count would be the worse mistake.
        in_kernel.max(unread.pending_len())
    }

    pub(super) fn awaits_return(&mut self, reader: &mut Reader, now: u64) -> bool {
        let unread = self.look(reader);
        (unread.is_returning() || self.kernel_has_input)
            && now < *self.deadline.get_or_insert(now + RETURN_TIMEOUT)
    }

    pub(super) fn take_total(&mut self) -> u64 {
        std::mem::take(&mut self.total)
    }
}
