//! One end of a connection: its two rings, and the ways from each of them to the kernel.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use libc::{SO_SNDBUF, SOL_SOCKET, SOL_TCP, TCP_NOTSENT_LOWAT};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::mm::{Advice, madvise};
use rustix::thread::nanosleep;
use shunt_sys::{Clock, Errno, Result, option, raw};

use crate::replay::replay;
use crate::ring::{CAPACITY, Reader, ReaderState, Writer};
use crate::segment::{Segment, Side};
use crate::tcp::{self, Info, accepted, reset};

/// How long the kernel may refuse the bytes of a take-back, or the watcher be busy with one, in
/// microseconds.
const TIMEOUT: u64 = 5_000_000;

/// Bytes that a program has given its kernel socket past Shunt, while the ring was in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strays {
    /// The ring was empty, so their place in the stream is certain.
    InOrder,
    /// Nothing shows whether they come before the ring's bytes or after. The connection has been reset.
    Unordered,
}

/// Why a take-back has not gone as usual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    /// The program has written past Shunt.
    Strays(Strays),
    /// The kernel has kept refusing the bytes. The connection has been reset, so the peer finds no gap.
    Refused(Errno),
}

/// Keeps a program and its watcher from taking back one ring at once. It is a record lock on the
/// socket, which the peer cannot touch, and which ends with its holder.
struct Turn<'a>(BorrowedFd<'a>);

impl<'a> Turn<'a> {
    fn take(socket: BorrowedFd<'a>) -> Result<Self> {
        fcntl_lock(socket, FlockOperation::NonBlockingLockExclusive).map(|()| Self(socket))
    }

    fn wait_for(socket: BorrowedFd<'a>) -> Option<Self> {
        let deadline = Clock::exact() + TIMEOUT;
        loop {
            match Self::take(socket) {
                Err(Errno::AGAIN) if Clock::exact() < deadline => _ = nanosleep(&tcp::RETRY_PAUSE),
                taken => return taken.ok(),
            }
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = fcntl_lock(self.0, FlockOperation::NonBlockingUnlock);
    }
}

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

    /// Starts to use the ring to the peer, unless the kernel has yet to deliver some bytes. Returns how
    /// many may be unread in it, so that `socket` could take them all at once.
    pub fn resume(&mut self, socket: BorrowedFd<'_>) -> Option<usize> {
        (raw::ioctl_int(socket, raw::Query::SendQueue) == Ok(0)).then_some(())?;
        let info = Some(Info::of(socket)).filter(Info::may_send)?;
        self.writer.note_accepted(info.acknowledged());
        info.handshake_len().inspect(|&len| self.writer.note_handshake(len));
        // Half of a send buffer is for the kernel's own records.
        let room = (option::get(socket, SOL_SOCKET, SO_SNDBUF).ok()? as usize / 2).min(CAPACITY);
        let limits_unsent = option::get(socket, SOL_TCP, TCP_NOTSENT_LOWAT).is_ok_and(|it| it > 0);
        Some(if limits_unsent { room.min(info.peer_window()) } else { room })
    }

    /// Whether the peer's kernel might refuse some of the bytes that are unread in the ring to it. A
    /// reset would lose those, so they must not pass for acknowledged.
    pub fn exceeds_peer_window(&self, socket: BorrowedFd<'_>) -> bool {
        let unread = self.writer.unread();
        unread != 0 && unread > Info::of(socket).peer_window()
    }

    /// Ends what [`resume`](Self::resume) began. It gives `socket` what the peer has not read, and
    /// returns how much that was.
    pub fn give_back(&mut self, socket: BorrowedFd<'_>) -> Result<usize, Mishap> {
        let _turn = (!self.writer.is_empty()).then(|| Turn::wait_for(socket));
        self.return_unread(socket, |_| {})
    }

    /// As [`give_back`](Self::give_back), on behalf of a program that has died or does not run.
    pub fn give_back_for_program(&mut self, socket: BorrowedFd<'_>) {
        let turn = Turn::take(socket);
        self.writer.recover();
        if !matches!(turn, Err(Errno::AGAIN)) && !self.writer.is_empty() {
            // After a mishap the program learns of the reset from its socket.
            let _ = self.return_unread(socket, Writer::seize);
        }
    }

    /// Whether the peer has asked for bytes that the program has yet to give back.
    pub fn owes_peer(&mut self) -> bool {
        self.writer.recover();
        self.writer.reader() == ReaderState::Left && !self.writer.is_empty()
    }

    fn return_unread(
        &mut self,
        socket: BorrowedFd<'_>,
        prepare: impl FnOnce(&mut Writer),
    ) -> Result<usize, Mishap> {
        // After a reset, or a `shutdown` that bypassed libc, the ring is the bytes' only way.
        if !Info::of(socket).may_send() {
            return Ok(0);
        }
        let before = accepted(socket);
        let has_strays = self.writer.is_bypassed(before);
        if has_strays && !self.writer.is_empty() {
            // The ring stays as it is, so that the peer does not take the strays for the next bytes.
            reset(socket);
            return Err(Mishap::Strays(Strays::Unordered));
        }
        prepare(&mut self.writer);
        let mut pieces = self.writer.take_back(before).map(IoSlice::new);
        let len = pieces[0].len() + pieces[1].len();
        let sent = if len == 0 { Ok(()) } else { tcp::send_all(socket, &mut pieces, TIMEOUT) };
        let sent = sent.inspect_err(|_| reset(socket));
        self.writer.finish_take_back();
        self.writer.note_accepted(before + len as u64);
        sent.map_err(Mishap::Refused)?;
        if has_strays { Err(Mishap::Strays(Strays::InOrder)) } else { Ok(len) }
    }

    /// Whether the peer's program wrote any of the bytes past Shunt that `socket` has just given out.
    pub fn find_strays(&mut self, socket: BorrowedFd<'_>) -> Option<Strays> {
        let unread = self.reader.look();
        if !unread.is_pending() {
            return (!unread.is_fenced() && !unread.is_returning()).then_some(Strays::InOrder);
        }
        self.reader.is_overtaken(Info::of(socket).received()).then(|| {
            reset(socket);
            Strays::Unordered
        })
    }

    /// Whether the ring from the peer has bytes that can no longer reach `socket` by its connection. That
    /// means that the peer has died together with its watcher.
    pub fn is_stranded(&mut self, socket: BorrowedFd<'_>) -> bool {
        // A writer that lives finishes its take-back before its socket ends, so that is asked first.
        let (info, unread) = (Info::of(socket), self.reader.look());
        if info.may_receive() || !unread.is_pending() {
            return false;
        } else if unread.is_returning() {
            // They died in the middle of a take-back. What the kernel did not get is readable again,
            // unless that is in doubt. A reset may lose bytes, as in Linux.
            let returned = self.reader.count_returned(&unread, info.received());
            let has_failed = tcp::has_error(socket);
            let returned = returned.filter(|_| !has_failed);
            if returned.is_none() && !has_failed {
                reset(socket);
            }
            self.reader.cut_take_back(&unread, returned.unwrap_or(unread.pending_len()));
        }
        self.reader.look().is_pending()
    }

    /// Whether the peer's end has closed with bytes unread in its ring, and without a word. Linux would
    /// have reset the connection. It could also be a `shutdown` that has bypassed libc.
    pub fn is_deserted(&mut self, socket: BorrowedFd<'_>) -> bool {
        !self.writer.is_empty()
            && self.writer.reader() != ReaderState::Left
            && Info::of(socket).has_only_fin()
    }

    /// Puts the bytes of a peer that has gone into `socket`, and after them its FIN or, if it `resets`, a
    /// reset. Nobody may be reading the socket. If this fails, the connection is reset.
    pub fn replay(&mut self, socket: BorrowedFd<'_>, resets: bool) -> Result<()> {
        let unread = self.reader.look();
        let replayed = match self.reader.is_overtaken(Info::of(socket).received()) {
            true => Err(Errno::CONNRESET),
            false => replay(socket, self.reader.bytes(&unread, CAPACITY), resets),
        };
        self.reader.consume(&unread, CAPACITY);
        self.writer.finish_take_back();
        replayed.inspect_err(|_| reset(socket))
    }

    /// Frees all but the first page of the ring to the peer, if that is empty.
    pub fn trim(&mut self) {
        if let Some((start, len)) = self.writer.take_spare_pages(rustix::param::page_size()) {
            // SAFETY: the pages are this mapping's, hold nothing, and read as zeros afterwards.
            let _ = unsafe { madvise(start.cast(), len, Advice::LinuxRemove) };
        }
    }
}
