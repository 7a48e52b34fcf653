//! Finishing in the kernel a blocked call that began in Shunt. `None` means "wait on".
//!
//! A call that has moved bytes reports those, and leaves an error for the next call to find.

use std::os::fd::BorrowedFd;

use shunt_sys::{Errno, Result, raw};

use crate::readiness::{FAILED, SHUT_DOWN, kernel_events};
use crate::socket::Socket;
use crate::{RecvRequest, SendRequest, Transfer};

/// Whether a receive from the kernel would find no data, and use up the socket's error.
fn error_is_next(fd: BorrowedFd<'_>) -> bool {
    kernel_events(fd, 0) & FAILED != 0 && raw::ioctl_int(fd, raw::Query::Unread) == Ok(0)
}

/// Whether urgent data is next. A receive that has moved bytes stops there.
fn is_at_mark(fd: BorrowedFd<'_>) -> bool {
    raw::ioctl_int(fd, raw::Query::AtMark) == Ok(1)
}

fn finish_read(fd: BorrowedFd<'_>, request: &mut RecvRequest<'_>) -> Option<Result<usize>> {
    loop {
        let moved = request.transferred();
        if (moved != 0 || request.follows_others) && error_is_next(fd) {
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
            return finish_read(fd, self);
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
    pub(crate) fn finish_on_kernel(&mut self, fd: BorrowedFd<'_>) -> Option<Result<usize>> {
        loop {
            let moved = self.transferred();
            if moved != 0 && (self.is_empty() || kernel_events(fd, 0) & FAILED != 0) {
                return Some(Ok(moved));
            }
            match self.send_to_kernel(fd, if moved == 0 { 0 } else { libc::MSG_NOSIGNAL }) {
                Ok(len @ 1..) => self.pieces.skip(len),
                Err(Errno::AGAIN) => return None,
                ended => return Some(if moved == 0 { ended } else { Ok(moved) }),
            }
        }
    }
}
