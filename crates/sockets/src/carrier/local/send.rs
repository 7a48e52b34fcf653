//! Choosing between the ring and the kernel for each message that is sent.

use std::os::fd::BorrowedFd;

use shunt_local::{End, Mishap, ReaderState, Strays, Writer};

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
/// The kernel carries a few messages this often, so that a rule which Shunt cannot read meets them. A
/// probe is long enough to exceed the burst that a rate limit usually allows.
const PROBE_INTERVAL: u64 = 900 * MILLISECOND;
const LONGEST_PROBE: u64 = 2 * MILLISECOND;
const MOST_PROBE_SENDS: u32 = 64;

#[derive(Default)]
pub(super) struct Outgoing {
    /// The most bytes that may be unread in the ring. It is 0 while the kernel carries them.
    limit: usize,
    /// When the next probe is due, or when the one began that has had `probe_sends` so far.
    probe_at: u64,
    probe_sends: u32,
    /// The program has written to the socket past Shunt.
    pub(super) has_strays: bool,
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
        Self { probe_at, hold_pause, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn uses_ring(&self) -> bool {
        self.limit != 0
    }

    /// Finds room in the ring for `len` bytes, or else says how the call goes on.
    #[inline(always)]
    pub(super) fn reserve(
        &mut self,
        end: &mut End,
        len: usize,
        socket: &Socket,
        now: u64,
    ) -> Result<(), Progress> {
        if !(self.uses_ring() && now < self.probe_at && end.writer().reserve(len, self.limit)) {
            self.make_room(end, len, socket, now)?;
        }
        self.deadline = None;
        Ok(())
    }

    #[cold]
    fn make_room(
        &mut self,
        end: &mut End,
        len: usize,
        socket: &Socket,
        now: u64,
    ) -> Result<(), Progress> {
        if len != 0 && self.probes(now) || !self.uses_ring() && !self.may_resume(end, socket) {
            return Err(Progress::Kernel);
        }
        self.resume(end, socket);
        if !self.uses_ring() {
            Err(self.hold(now))
        } else if end.writer().reserve(len, self.limit) {
            Ok(())
        } else if len <= self.limit {
            Err(self.wait(now, ROOM_WAIT))
        } else {
            Err(Progress::Kernel)
        }
    }

    /// Whether the send that is being made is part of a probe.
    fn probes(&mut self, now: u64) -> bool {
        if self.probe_sends != 0
            && (self.probe_sends == MOST_PROBE_SENDS || now >= self.probe_at + LONGEST_PROBE)
        {
            (self.probe_at, self.probe_sends) = (self.probe_at + PROBE_INTERVAL, 0);
        }
        if now < self.probe_at {
            return false;
        } else if self.probe_sends == 0 {
            self.probe_at = now;
        }
        self.probe_sends += 1;
        true
    }

    /// A thread that is in the kernel may be about to add to the socket's queue.
    fn may_resume(&self, end: &mut End, socket: &Socket) -> bool {
        matches!(end.writer().reader(), ReaderState::Polling | ReaderState::Asleep)
            && self.probe_sends == 0
            && !self.has_strays
            && !socket.is_in_kernel_call()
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
    pub(super) fn resume(&mut self, end: &mut End, socket: &Socket) {
        if !self.uses_ring()
            && self.may_resume(end, socket)
            && let Some(limit) = end.resume(socket.fd())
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
                Err(Mishap::Strays(strays)) => {
                    self.has_strays = true;
                    if strays == Strays::Unordered {
                        tracing::error!("{}", super::UNORDERED);
                    }
                }
                Err(Mishap::Refused(error)) => {
                    tracing::error!("reset a connection whose bytes the kernel refused: {error}")
                }
            }
        }
    }

    pub(super) fn take_total(&mut self) -> u64 {
        std::mem::take(&mut self.total)
    }
}
