//! Finishing in the kernel a blocked call that began in Shunt. `None` means "wait on".
//!
//! A call that has moved bytes reports those, and leaves an error for the next call to find.

use std::os::fd::BorrowedFd;

use shunt_sys::{Errno, Result, raw};
use zerocopy::IntoBytes;

use crate::readiness::{FAILED, SHUT_DOWN, kernel_events};
use crate::socket::Socket;
use crate::{RecvRequest, SendRequest, Transfer};

/// The words of a control message that asks for no send timestamp: a 64-bit length, its kind and flags.
const NO_STAMPS: [u32; 5] = [20, 0, libc::SOL_SOCKET as u32, libc::SO_TIMESTAMPING as u32, 0];

/// Whether a connection has failed. Unread send timestamps give `POLLERR` too, and are no failure.
fn has_failed(socket: &Socket) -> bool {
    let signs = if socket.timestamping.is_some() { libc::POLLHUP as u32 } else { FAILED };
    kernel_events(socket.fd(), 0) & signs != 0
}

/// Whether a receive from the kernel would find no data, and use up the socket's error.
fn error_is_next(socket: &Socket) -> bool {
    has_failed(socket) && raw::ioctl_int(socket.fd(), raw::Query::Unread) == Ok(0)
}

/// Whether urgent data is next. A receive that has moved bytes stops there.
fn is_at_mark(fd: BorrowedFd<'_>) -> bool {
    raw::ioctl_int(fd, raw::Query::AtMark) == Ok(1)
}

fn finish_read(socket: &Socket, request: &mut RecvRequest<'_>) -> Option<Result<usize>> {
    let (fd, moved) = (socket.fd(), request.transferred());
    // Linux ends these two waits without using up the socket's error.
    if !request.follows_others {
        if socket.history.was_disconnected() {
            return Some(if moved == 0 { Err(Errno::PIPE) } else { Ok(moved) });
        } else if moved + request.pieces.remaining == 0 && error_is_next(socket) {
            request.put_no_details();
            return Some(Ok(0));
        }
    }
    loop {
        let moved = request.transferred();
        if (moved != 0 || request.follows_others) && error_is_next(socket) {
            return Some(if moved == 0 { Err(Errno::AGAIN) } else { Ok(moved) });
        }
        if request.pieces.done != 0 && is_at_mark(fd) {
            return Some(Ok(moved));
        }
        match request.receive_from_kernel(fd) {
            Ok(len @ 1..) if request.has(libc::MSG_PEEK) => {
                request.peeked = len;
                let urgent = if is_at_mark(fd) { 0 } else { libc::POLLPRI };
                let cannot_grow = kernel_events(fd, (libc::POLLRDHUP | urgent) as u32) != 0;
                return (len >= request.goal || cannot_grow).then_some(Ok(len));
            }
            Ok(len @ 1..) if moved + len < request.goal => request.pieces.skip(len),
            Ok(len) => return Some(Ok(moved + len)),
            Err(Errno::AGAIN) => return None,
            Err(error) => return Some(if moved == 0 { Err(error) } else { Ok(moved) }),
        }
    }
}

impl RecvRequest<'_> {
    pub(crate) fn finish_on_kernel(&mut self, socket: &mut Socket) -> Option<Result<usize>> {
        let fd = socket.descriptors.fd();
        if socket.transport().is_tcp() {
            return finish_read(socket, self);
        } else if self.follows_others && kernel_events(fd, 0) & FAILED != 0 {
            return Some(Err(Errno::AGAIN));
        }
        match self.receive_from_kernel(fd) {
            // Only a blocking receive is told that a datagram socket is shut down.
            Err(Errno::AGAIN) if self.has(libc::MSG_DONTWAIT) => None,
            Err(Errno::AGAIN) => (kernel_events(fd, SHUT_DOWN) & SHUT_DOWN != 0).then(|| {
                self.put_no_details();
                Ok(0)
            }),
            result => Some(result.inspect(|&len| {
                socket.drops.correct(self, Some(&socket.counters));
                socket.warm_up(crate::Direction::Receive, self.is_traffic().into(), len);
            })),
        }
    }
}

impl SendRequest<'_> {
    pub(crate) fn finish_on_kernel(&mut self, socket: &Socket) -> Option<Result<usize>> {
        loop {
            let moved = self.transferred();
            if moved != 0 && (self.is_empty() || has_failed(socket)) {
                return Some(Ok(moved));
            }
            let (mut part, mut len) = (*self, self.len());
            part.flags |= if moved == 0 { 0 } else { libc::MSG_NOSIGNAL };
            // The kernel would stamp the end of each part, but only the call's last byte is due one.
            if socket.timestamping.is_some() && len > 1 {
                part.flags = part.flags & !libc::MSG_EOR | libc::MSG_MORE;
                (part.control, len) = (NO_STAMPS.as_bytes(), len - 1);
            }
            match part.send_to_kernel(socket.fd(), len) {
                Ok(len @ 1..) => self.pieces.skip(len),
                Err(Errno::AGAIN) => return None,
                ended => return Some(if moved == 0 { ended } else { Ok(moved) }),
            }
        }
    }
}
