//! Choosing between the ring and the kernel for each message that is sent.

use std::os::fd::BorrowedFd;

use shunt_local::{End, ReaderState, Writer};

use crate::socket::Socket;
use crate::{MILLISECOND, NEVER, Progress, SECOND, SendRequest};

/// The reader is shown this much at a time, so that it copies while the writer does.
const CHUNK: usize = 32 << 10;
/// How long a send waits for room in the ring, in microseconds. A reader that keeps up needs less.
const ROOM_WAIT: u64 = 200;
/// A steady sender never lets the kernel's queue empty. So after this many sends it is held for a moment.
const SENDS_BEFORE_HOLD: u32 = 4;
const LONGEST_HOLD: u64 = MILLISECOND;
const FIRST_HOLD_PAUSE: u64 = 10 * MILLISECOND;
/// The kernel carries one message this often. If the host's policy drops that, the ring stays unused.
const PROBE_INTERVAL: u64 = 900 * MILLISECOND;

pub(super) struct Outgoing {
    /// The most bytes that may be unread in the ring. It is 0 while the kernel carries them.
    limit: usize,
    probe_at: u64,
    /// When the send that is waiting gives up.
    deadline: Option<u64>,
    /// Sends in a row that have found the kernel still delivering.
    busy_sends: u32,
    /// When a sender may next be held, and the pause after that if it is in vain.
    hold_at: u64,
    hold_pause: u64,
    /// The bytes that `TCP_INFO` does not know of. Taking some back can make this negative.
    total: u64,
}

impl Outgoing {
    pub(super) fn new(is_probed: bool, now: u64) -> Self {
        let (probe_at, hold_pause) =
            (if is_probed { now + PROBE_INTERVAL } else { NEVER }, FIRST_HOLD_PAUSE);
        Self { limit: 0, probe_at, deadline: None, busy_sends: 0, hold_at: 0, hold_pause, total: 0 }
    }

    #[inline(always)]
    pub(super) fn uses_ring(&self) -> bool {
        self.limit != 0
    }

    /// Finds room in the ring for `len` bytes, or else says how the call goes on.
    #[inline(always)]
    pub(super) fn reserve(
        &mut self,
        writer: &mut Writer,
        len: usize,
        socket: &Socket,
        now: u64,
    ) -> Result<(), Progress> {
        if !(self.uses_ring() && now < self.probe_at && writer.reserve(len, self.limit)) {
            self.make_room(writer, len, socket, now)?;
        }
        self.deadline = None;
        Ok(())
    }

    #[cold]
    fn make_room(
        &mut self,
        writer: &mut Writer,
        len: usize,
        socket: &Socket,
        now: u64,
    ) -> Result<(), Progress> {
        if now >= self.probe_at && len != 0 {
            self.probe_at = now + PROBE_INTERVAL;
            return Err(Progress::Kernel);
        } else if !may_resume(writer, socket) && !self.uses_ring() {
            return Err(Progress::Kernel);
        }
        self.resume(writer, socket);
        if !self.uses_ring() {
            Err(self.hold(now))
        } else if writer.reserve(len, self.limit) {
            Ok(())
        } else if len <= self.limit {
            Err(self.wait(now, ROOM_WAIT))
        } else {
            Err(Progress::Kernel)
        }
    }

    fn hold(&mut self, now: u64) -> Progress {
        self.busy_sends = self.busy_sends.saturating_add(1);
        if self.busy_sends < SENDS_BEFORE_HOLD || now < self.hold_at {
            return Progress::Kernel;
        }
        let progress = self.wait(now, LONGEST_HOLD);
        if progress == Progress::Kernel {
            (self.hold_at, self.hold_pause) =
                (now + self.hold_pause, SECOND.min(2 * self.hold_pause));
        }
        progress
    }

    fn wait(&mut self, now: u64, longest: u64) -> Progress {
        if now < *self.deadline.get_or_insert(now + longest) {
            Progress::Again
        } else {
            Progress::Kernel
        }
    }

    /// Goes back to the ring, if the kernel has delivered everything.
    pub(super) fn resume(&mut self, writer: &Writer, socket: &Socket) {
        if !self.uses_ring()
            && may_resume(writer, socket)
            && let Some(limit) = End::limit(socket.fd())
        {
            (self.limit, self.busy_sends, self.hold_pause) = (limit, 0, FIRST_HOLD_PAUSE);
        }
    }

    /// Writes all of `request`, for which there is room. `ring` wakes the reader, and says whether it
    /// could. Returns false if the reader may never see the bytes.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        writer: &mut Writer,
        request: &mut SendRequest<'_>,
        ring: impl Fn() -> bool,
    ) -> bool {
        let mut is_heard = true;
        self.total = self.total.wrapping_add(request.len() as u64);
        while request.pieces.remaining != 0 {
            let mut left = request.len().min(CHUNK);
            while left != 0 {
                let piece = request.take(left);
                writer.put(piece);
                left -= piece.len();
            }
            is_heard &= match writer.publish() {
                ReaderState::Polling => true,
                ReaderState::Asleep => ring(),
                ReaderState::Absent | ReaderState::Left => false,
            };
        }
        is_heard
    }

    pub(super) fn give_way(&mut self, end: &mut End, fd: BorrowedFd<'_>) {
        self.deadline = None;
        if std::mem::take(&mut self.limit) != 0 {
            match end.give_back(fd) {
                Ok(len) => self.total = self.total.wrapping_sub(len as u64),
                Err(error) => {
                    tracing::error!("reset a connection whose bytes the kernel refused: {error}")
                }
            }
        }
    }

    pub(super) fn take_total(&mut self) -> u64 {
        std::mem::take(&mut self.total)
    }
}

/// A thread that is in the kernel may be about to add to the socket's queue.
fn may_resume(writer: &Writer, socket: &Socket) -> bool {
    matches!(writer.reader(), ReaderState::Polling | ReaderState::Asleep)
        && !socket.is_in_kernel_call()
}
