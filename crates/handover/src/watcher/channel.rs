//! The messages between a program and its watcher, on a Unix sequenced-packet socket.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use shunt_sys::{Clock, Errno, Result, Transient};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The most descriptors in one message (`SCM_MAX_FD`).
const MOST_FDS: usize = 253;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MOST_FDS));
/// The longest payload, which is also the longest path.
pub(super) const LONGEST_PAYLOAD: usize = 4096;

/// Carries the shared arena and the program's pidfd; the payload is a file to remove at the end.
pub(super) const HELLO: u64 = 1;
/// Answers `HELLO`. The value's high half is the watcher's process ID, and its low half is how many
/// descriptors it can hold. The payload's bytes say whether it is in a sandbox, and whether it has the
/// privileges to rebuild a connection.
pub(super) const READY: u64 = 2;
/// Answers `HELLO` if the watcher cannot start. The value is an error number.
pub(super) const UNABLE: u64 = 3;
/// Carries a device's keep-alive descriptors, if any. They replace those held under the ID in the
/// value.
pub(super) const KEEP_ALIVE_FDS: u64 = 4;
/// Carries a socket; the value is its record's offset in the shared arena.
pub(super) const GUARD: u64 = 5;
/// Not a message kind. ORed with a UDP socket's inode number, it stands in place of a record's
/// offset.
pub(super) const FILTERED: u64 = 1 << 63;
/// The same for a connection to a peer on this host.
pub(super) const LOCAL: u64 = 1 << 62;
/// The payload lists records whose sockets to close; the value is a serial number.
pub(super) const RELEASE: u64 = 6;
/// Answers `RELEASE` with its serial number.
pub(super) const RELEASED: u64 = 7;
/// The program continues without a watcher, so the watcher must not remove its file.
pub(super) const DISMISS: u64 = 8;
/// Asks for a duplicate of the socket whose record the value names.
pub(super) const FETCH: u64 = 9;
/// Answers `FETCH` with its value, and carries the socket if the watcher has it.
pub(super) const FETCHED: u64 = 10;
/// Carries a socket to hand back; the payload is a [`Take`], and the value a serial number.
pub(super) const TAKE: u64 = 11;
/// Carries a socket, and asks whether the watcher's sandbox lets it be rebuilt. The payload's byte
/// says whether that needs `bind`, and the value is a serial number.
pub(super) const CHECK: u64 = 12;
/// Answers `TAKE` or `CHECK` with its serial number; the payload is a [`Verdict`].
pub(super) const VERDICT: u64 = 13;
/// The payload is an `Offer` for the stream whose record's offset is the value.
pub(super) const OFFER: u64 = 14;
/// As `GUARD`, and also carries the memory that the socket shares with its peer. The payload is `Terms`.
pub(super) const GUARD_LOCAL: u64 = 15;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Take {
    pub(super) record: u64,
    /// The watcher ignores the request after this time, because the program has stopped waiting for
    /// it.
    pub(super) start_by: Deadline,
    pub(super) outlook: u32,
    /// Whether to keep the connection and go on trying after a failure.
    pub(super) persists: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Verdict {
    /// An error number, or 0.
    pub(super) error: u32,
    /// The record's `ReplayRoute`, which is `None` unless the socket is the kernel's now.
    pub(super) replay_route: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) kind: u64,
    pub(super) value: u64,
}

pub(super) struct Message {
    pub(super) header: Header,
    pub(super) payload: Vec<u8>,
    pub(super) fds: Vec<Transient>,
}

/// A time on `CLOCK_MONOTONIC`, in microseconds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct Deadline(u64);

impl Deadline {
    pub(super) const NEVER: Self = Self(u64::MAX);

    pub(super) fn after(wait: std::time::Duration) -> Self {
        Self(Clock::exact().saturating_add(wait.as_micros().try_into().unwrap_or(u64::MAX)))
    }

    pub(super) fn has_passed(self) -> bool {
        self != Self::NEVER && Clock::exact() >= self.0
    }

    pub(super) fn sleep(self) {
        std::thread::sleep(std::time::Duration::from_micros(self.0.saturating_sub(Clock::exact())));
    }

    /// Sleeps until `fd` has one of `events`, or else gives `ETIMEDOUT`.
    pub(super) fn wait(self, fd: BorrowedFd<'_>, events: PollFlags) -> Result<()> {
        loop {
            let left = self.0.saturating_sub(Clock::exact());
            let left = Timespec {
                tv_sec: (left / 1_000_000) as _,
                tv_nsec: (left % 1_000_000 * 1000) as _,
            };
            match poll(&mut [PollFd::from_borrowed_fd(fd, events)], Some(&left)) {
                Ok(0) => return Err(Errno::TIMEDOUT),
                Err(Errno::INTR) => {}
                ready => return ready.map(drop),
            }
        }
    }
}

pub(super) fn send(
    channel: BorrowedFd<'_>,
    header: Header,
    payload: &[u8],
    fds: &[BorrowedFd<'_>],
    deadline: Deadline,
) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let fits = fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds));
    if !fits || payload.len() > LONGEST_PAYLOAD {
        return Err(Errno::MSGSIZE);
    }
    let parts = [IoSlice::new(header.as_bytes()), IoSlice::new(payload)];
    loop {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match net::sendmsg(channel, &parts, &mut control, flags) {
            Err(Errno::AGAIN) => deadline.wait(channel, PollFlags::OUT)?,
            sent => return sent.map(drop),
        }
    }
}

/// The next message, or `EPIPE` once the other end is closed and all its messages are read.
pub(super) fn receive(channel: BorrowedFd<'_>, deadline: Deadline) -> Result<Message> {
    let (mut header, mut payload) = (Header::new_zeroed(), [0; LONGEST_PAYLOAD]);
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let len = loop {
        deadline.wait(channel, PollFlags::IN)?;
        let mut parts = [IoSliceMut::new(header.as_mut_bytes()), IoSliceMut::new(&mut payload)];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        match net::recvmsg(channel, &mut parts, &mut control, flags) {
            // If the other end closed with replies unread, `ECONNRESET` comes before its last
            // messages, which are still readable.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => {}
            received => break received?.bytes,
        }
    };
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights.map(Transient::from));
        }
    }
    let payload_len = len.checked_sub(size_of::<Header>()).ok_or(Errno::PIPE)?;
    Ok(Message { header, payload: payload[..payload_len].to_vec(), fds })
}
