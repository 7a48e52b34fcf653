//! The control messages that come with a connection's bytes, and its send timestamps.

use std::os::fd::BorrowedFd;

use libc::SOL_TCP;
use shunt_sys::{option, raw};

use super::Connection;
use crate::carrier::Context;
use crate::carrier::datagram::Wanted;
use crate::readiness::{SHUT_DOWN, kernel_events};
use crate::socket::Socket;
use crate::socket::options::OptionName;
use crate::timestamping::flags::NUMBERED_FROM_WRITE;
use crate::timestamping::{self, FirstByte, Flags, Keys};
use crate::{RecvRequest, Transfer};

/// What a TCP socket has asked to be told by each `recvmsg`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reports {
    /// `TCP_INQ`: how many bytes are left to read.
    unread: bool,
    pub(super) stamps: Wanted,
}

/// Whether the option says what a connection reports. Its frozen socket can store it.
pub(crate) fn asks_for_reports(option: OptionName) -> bool {
    use libc::*;
    matches!(
        option,
        (SOL_SOCKET, SO_TIMESTAMP | SO_TIMESTAMPNS | SO_TIMESTAMPING) | (SOL_TCP, TCP_INQ)
    )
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
        cx: &mut Context,
    ) {
        let has_bytes = request.transferred() != 0;
        request.put_details(0, |controls| {
            if has_bytes && !self.stamps.is_empty() {
                // Linux too gives queued bytes the time of the latest segment that has joined them.
                let arrival =
                    connection.and_then(|it| Some((it.stamps.as_ref()?.arrival, it.slot)));
                let ((mut system, ticks), slot) = arrival.unwrap_or_default();
                if system == 0 && self.stamps.system_stamp() {
                    system = timestamping::system_nanos(ticks, slot, cx);
                }
                let ticks = if self.stamps.hardware_stamp() { ticks } else { 0 };
                self.stamps.fill_stamps(
                    controls,
                    system,
                    timestamping::hardware_nanos(ticks, slot, cx),
                );
            }
            if self.unread {
                let unread = connection.map_or_else(|| kernel_unread(fd), Connection::left_to_read);
                controls.add(SOL_TCP, libc::TCP_CM_INQ, &unread.to_ne_bytes());
            }
        });
    }
}

/// A FIN counts as one byte, so that the program goes on to read the end of the stream.
pub(crate) fn kernel_unread(fd: BorrowedFd<'_>) -> i32 {
    let has_fin = kernel_events(fd, SHUT_DOWN) & SHUT_DOWN != 0;
    raw::ioctl_int(fd, raw::Query::Unread).unwrap_or(0) + i32::from(has_fin)
}

impl Connection {
    /// Reads which reports the socket wants. The fast path makes none.
    pub(crate) fn follow_reports(&mut self, socket: &mut Socket) {
        let unread = option::get(socket.fd(), SOL_TCP, libc::TCP_INQ).is_ok_and(|on| on != 0);
        let mut stamps = Wanted::read_stamps(socket.fd());
        // The kernel would have a segment's time only if some other socket had asked for that.
        if !socket
            .timestamping
            .as_ref()
            .is_some_and(|it| it.flags().has(libc::SOF_TIMESTAMPING_RX_SOFTWARE))
            && !stamps.without_software_stamp().system_stamp()
        {
            stamps = stamps.without_software_stamp();
        }
        socket.options.reports = Reports { unread, stamps };
        let has_stamps = self.follow_stamps(socket);
        self.engine.forbid_prediction(unread || has_stamps);
    }

    fn left_to_read(&self) -> i32 {
        self.unread() as i32 + i32::from(self.has_fin())
    }

    /// Follows the socket's timestamp options. Returns whether it has ever had any.
    pub(super) fn follow_stamps(&mut self, socket: &mut Socket) -> bool {
        if socket.timestamping.is_none() && socket.options.reports.stamps.is_empty() {
            return self.stamps.is_some();
        }
        let acknowledged = self.acknowledged_bytes();
        let stamps = self.stamps.get_or_insert_default();
        if let Some(it) = &mut socket.timestamping {
            stamps.flags = it.flags();
            if let Some(first) = &mut it.keys.first_byte {
                stamps.first_byte = match *first {
                    FirstByte::After(count) => {
                        self.engine.snd_una() - acknowledged.wrapping_sub(count) as u32
                    }
                    FirstByte::At(seq) => seq,
                };
                *first = FirstByte::At(stamps.first_byte);
            }
        }
        true
    }

    fn acknowledged_bytes(&self) -> u64 {
        self.engine.info(0).totals.bytes_acked
    }

    /// The numbering that starts now, because the program has set `flags`.
    pub(crate) fn restart_keys(&self, fd: BorrowedFd<'_>, flags: Flags) -> Keys {
        let skipped = if flags.has(NUMBERED_FROM_WRITE) { self.queued() as u32 } else { 0 };
        let count = self.acknowledged_bytes() + u64::from(skipped);
        Keys::of_adopted_connection(fd, self.engine.snd_una() + skipped, count)
    }

    /// Whether a write may have these control messages.
    #[inline(always)]
    pub(crate) fn serves(&self, control: &[u8]) -> bool {
        control.is_empty()
            || self
                .stamps
                .as_ref()
                .is_some_and(|it| it.flags != Flags::default() && it.flags_with(control).is_some())
    }

    /// Moves the stamps that have been made to the socket's error queue.
    #[inline(always)]
    pub(crate) fn post_stamps(&mut self, socket: &mut Socket, cx: &mut Context) {
        if let Some(stamps) = &mut self.stamps {
            timestamping::post(socket, &mut stamps.stamper, self.slot, cx);
        }
    }

    /// Prepares for the kernel to make the stamps that are still owed.
    pub(super) fn pass_on_stamps(&mut self, socket: &mut Socket, cx: &mut Context) {
        self.post_stamps(socket, cx);
        let may_be_blocked = socket.descriptors.is_pinned() && !socket.options.nonblocking;
        if let Some(stamps) = self.stamps.as_mut().filter(|_| may_be_blocked) {
            stamps.unmark_unfinished(&mut self.stream);
        }
    }
}
