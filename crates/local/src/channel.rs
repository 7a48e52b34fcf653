//! The Unix sockets of a meeting, over which anybody may send descriptors.
//!
//! Closing a descriptor can block for as long as its sender likes: a socket may linger, and a file may
//! have to be flushed to a FUSE server. So can closing a Unix socket that has one queued. Therefore each
//! message is peeked at first, and all that is not plainly harmless is closed by a thread of its own.

use std::io::{IoSlice, IoSliceMut};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, AtFlags, OFlags, StatxFlags};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType, sockopt,
};
use shunt_sys::{Errno, HiddenFd, Result, Transient, signal};

use crate::Refusal;

/// The most callers that wait at a listener.
pub(crate) const BACKLOG: i32 = 4;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const LONGEST_MESSAGE: usize = 64;
/// While so many threads are still closing, no further socket is opened.
const MOST_CLOSERS: usize = 64;
const CLOSER_STACK: usize = 128 << 10;
/// Signals 32 and 33, which glibc needs every thread to take.
const GLIBC_SIGNALS: u64 = 0b11 << 31;

static CLOSERS: AtomicUsize = AtomicUsize::new(0);

/// If there can be no thread, the descriptor stays open.
fn close_in_thread(file: Transient) {
    let file = ManuallyDrop::new(file);
    let close = move || {
        drop(ManuallyDrop::into_inner(file));
        CLOSERS.fetch_sub(1, Relaxed);
    };
    CLOSERS.fetch_add(1, Relaxed);
    // The thread inherits this mask, and so never runs a handler of the program's.
    let mask = signal::set_mask(signal::ALL & !GLIBC_SIGNALS);
    let _ = std::thread::Builder::new().name("shunt".into()).stack_size(CLOSER_STACK).spawn(close);
    signal::set_mask(mask);
}

/// The device and the inode of a file, even if that is on a file system whose server never answers.
pub(crate) fn identify(file: BorrowedFd<'_>) -> Option<((u32, u32), u64)> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = fs::statx(file, c"", flags, StatxFlags::INO).ok()?;
    Some(((status.stx_dev_major, status.stx_dev_minor), status.stx_ino))
}

fn open_socket() -> Result<OwnedFd> {
    (CLOSERS.load(Relaxed) < MOST_CLOSERS).then_some(()).ok_or(Errno::BUSY)?;
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// A socket whose closing never blocks.
#[derive(Debug)]
struct Guarded {
    /// `None` only as it is dropped.
    fd: Option<HiddenFd>,
    /// Empties its queue, into which nothing can come any more. Returns whether that has worked.
    empty: fn(BorrowedFd<'_>) -> bool,
}

impl Guarded {
    fn new(fd: Transient, empty: fn(BorrowedFd<'_>) -> bool) -> Result<Self> {
        let hidden = HiddenFd::duplicate(&fd);
        if hidden.is_err() && !(net::shutdown(&fd, Shutdown::Read).is_ok() && empty(fd.as_fd())) {
            close_in_thread(fd);
        }
        hidden.map(|fd| Self { fd: Some(fd), empty })
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().map_or(fs::ABS, AsFd::as_fd)
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if net::shutdown(self.fd(), Shutdown::Read).is_ok() && (self.empty)(self.fd()) {
            return;
        }
        match (Transient::duplicate(self.fd()), self.fd.take()) {
            (Ok(last), hidden) => {
                drop(hidden);
                close_in_thread(last);
            }
            (Err(_), hidden) => std::mem::forget(hidden),
        }
    }
}

/// Where a host waits for its guest.
#[derive(Debug)]
pub(crate) struct Listener(Guarded);

impl Listener {
    pub(crate) fn open(place: &SocketAddrUnix) -> Result<Self> {
        let empty = |fd: BorrowedFd<'_>| {
            let mut errors = (0..=BACKLOG + 1).filter_map(|_| Channel::accept(fd).err());
            matches!(errors.next(), Some(Errno::AGAIN | Errno::INVAL))
        };
        let listener = Guarded::new(open_socket()?.into(), empty)?;
        net::bind(listener.fd(), place)?;
        net::listen(listener.fd(), BACKLOG).map(|()| Self(listener))
    }

    pub(crate) fn accept(&self) -> Result<Channel> {
        Channel::accept(self.0.fd())
    }
}

/// A connection to a process that may be anybody's.
#[derive(Debug)]
pub(crate) struct Channel(Guarded);

impl Channel {
    pub(crate) fn connect(place: &SocketAddrUnix) -> Result<Self> {
        let socket = Transient::from(open_socket()?);
        net::connect(&socket, place)?;
        Guarded::new(socket, Self::empty).map(Self)
    }

    fn accept(listener: BorrowedFd<'_>) -> Result<Self> {
        Guarded::new(net::accept_with(listener, FLAGS)?.into(), Self::empty).map(Self)
    }

    /// An honest peer has sent one message at most.
    fn empty(fd: BorrowedFd<'_>) -> bool {
        // An error would hide the messages behind it.
        let _ = (sockopt::socket_error(fd), receive(fd));
        // With this option even an empty message has ancillary data, so it differs from the end.
        let (control, flags) = (&mut RecvAncillaryBuffer::default(), RecvFlags::PEEK);
        sockopt::set_socket_passcred(fd, true).is_ok()
            && net::recvmsg(fd, &mut [], control, flags).map_or_else(
                |error| error == Errno::AGAIN,
                |peeked| !peeked.flags.contains(ReturnFlags::CTRUNC),
            )
    }

    pub(crate) fn send(&self, message: &[u8], files: &[BorrowedFd<'_>]) -> Result<(), Refusal> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(files));
        match net::sendmsg(self, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL) {
            Err(Errno::PIPE | Errno::CONNRESET) => Err(Refusal::Left),
            sent => Ok(sent.map(drop)?),
        }
    }

    /// The next message, if there is one. Its files are paths to sockets, or memory.
    pub(crate) fn receive(&self) -> Result<Option<Message>, Refusal> {
        receive(self.as_fd())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd()
    }
}

pub(crate) struct Message {
    pub(crate) bytes: Vec<u8>,
    pub(crate) files: Vec<Transient>,
}

fn is_harmless(file: BorrowedFd<'_>, socket: BorrowedFd<'_>) -> bool {
    let device = |fd| identify(fd).map(|(device, _)| device);
    let is_path = fs::fcntl_getfl(file).is_ok_and(|flags| flags.contains(OFlags::PATH));
    is_path && device(file).is_some_and(|it| device(socket) == Some(it))
        || fs::fcntl_get_seals(file).is_ok()
}

fn receive(channel: BorrowedFd<'_>) -> Result<Option<Message>, Refusal> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [0; LONGEST_MESSAGE]);
    let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    let peeked =
        match net::recvmsg(channel, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
            Err(Errno::AGAIN) => return Ok(None),
            Err(Errno::CONNRESET) => return Err(Refusal::Left),
            peeked => peeked?,
        };
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights.map(Transient::from));
        }
    }
    if peeked.flags.contains(ReturnFlags::CTRUNC)
        || !files.iter().all(|file| is_harmless(file.as_fd(), channel))
    {
        files.into_iter().for_each(close_in_thread);
        return Err(Refusal::Unproven);
    } else if peeked.bytes == 0 {
        return Err(Refusal::Left);
    }
    // If the peer has just closed, the message stays queued behind that error, which does no harm.
    let _ = net::recv(channel, &mut [0; 1], RecvFlags::empty());
    Ok(Some(Message { bytes: bytes[..peeked.bytes].to_vec(), files }))
}
