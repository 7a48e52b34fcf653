//! The control messages that come with a connection's bytes.

use std::os::fd::BorrowedFd;

use libc::SOL_TCP;
use shunt_sys::{option, raw};

use super::Connection;
use crate::RecvRequest;
use crate::readiness::{SHUT_DOWN, kernel_events};
use crate::socket::Socket;

/// What a TCP socket has asked to be told by each `recvmsg`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reports {
    /// `TCP_INQ`: how many bytes are left to read.
    unread: bool,
}

impl Reports {
    #[inline(always)]
    pub(crate) fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// Ends a receive that has succeeded. `connection` is `None` if it has just been handed back.
    #[cold]
    pub(crate) fn put(
        self,
        request: &mut RecvRequest<'_>,
        connection: Option<&Connection>,
        fd: BorrowedFd<'_>,
    ) {
        request.put_details(0, |controls| {
            if self.unread {
                let unread = connection.map_or_else(|| kernel_unread(fd), Connection::left_to_read);
                controls.add(SOL_TCP, libc::TCP_CM_INQ, &unread.to_ne_bytes());
            }
        });
    }
}

/// A FIN counts as one byte, so that the program goes on to read the end of the stream.
fn kernel_unread(fd: BorrowedFd<'_>) -> i32 {
    let has_fin = kernel_events(fd, SHUT_DOWN) & SHUT_DOWN != 0;
    raw::ioctl_int(fd, raw::Query::Unread).unwrap_or(0) + i32::from(has_fin)
}

impl Connection {
    /// Reads which reports the socket wants. The fast path makes none.
    pub(super) fn follow_reports(&mut self, socket: &mut Socket) {
        let unread = option::get(socket.fd(), SOL_TCP, libc::TCP_INQ).is_ok_and(|on| on != 0);
        socket.options.reports = Reports { unread };
        self.engine.forbid_prediction(!socket.options.reports.is_empty());
    }

    fn left_to_read(&self) -> i32 {
        self.unread() as i32 + i32::from(self.has_fin())
    }
}
