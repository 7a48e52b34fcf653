//! A data call, and how far an attempt at it can get.

use shunt_ring::Fate;
use shunt_sys::{Errno, Result};

use crate::carrier::Sink;
use crate::readiness::{READABLE, WRITABLE};
use crate::request::{Controls, Name};
use crate::stack::Reader;
use crate::{RecvRequest, SendRequest, SocketHandle};

/// Which way a call moves data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the program.
    Receive,
    /// From it.
    Send,
}

impl Direction {
    /// The events that let a blocked call go on.
    pub fn events(self) -> u32 {
        if self == Self::Receive { READABLE } else { WRITABLE }
    }

    /// Whether a receive with `flags` takes traffic, which a peek and the error queue do not.
    #[inline(always)]
    pub fn receives_traffic(flags: i32) -> bool {
        flags & (libc::MSG_PEEK | libc::MSG_ERRQUEUE) == 0
    }
}

/// How the fast path ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FastPath {
    /// The call is over and counted, having moved this many bytes.
    Done(usize),
    /// A stream's reader has this many bytes in its buffers, and wants more.
    Partial(usize),
    /// There is nothing to receive, and nothing else for a poll to do.
    Empty,
    /// As `Empty`, for a call that may not wait. Its `EAGAIN` is counted.
    WouldBlock,
    /// The call goes on by the slow path.
    Declined,
}

/// How far one attempt at a call got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The call is over, and counted.
    Done(Result<usize>),
    /// It has to wait.
    Blocked,
    /// A device needs a moment. The caller frees the lock and tries again, even if it may not block.
    Again,
    /// It is the kernel's to make.
    Kernel,
}

/// A call that moves data, and can be attempted until it is done.
pub trait Transfer {
    /// Which way.
    const DIRECTION: Direction;
    /// Whether `pthread_cancel` acts in it.
    const IS_CANCELLATION_POINT: bool = true;

    /// Does the commonest cases by the fewest instructions. It leaves `errno` alone.
    fn fast_path(&self, _socket: &mut SocketHandle<'_>) -> FastPath {
        FastPath::Declined
    }

    /// The same for a call that has begun to wait, which a later `O_NONBLOCK` does not end.
    #[inline(always)]
    fn fast_path_while_waiting(&self, socket: &mut SocketHandle<'_>) -> FastPath {
        self.fast_path(socket)
    }

    /// Makes the attempt that follows a [`fast_path`](Self::fast_path) which is not done.
    #[inline(always)]
    fn follow_up(&mut self, socket: &mut SocketHandle<'_>, _fast: FastPath) -> Progress {
        self.attempt(socket)
    }

    /// Goes as far as Shunt can without waiting.
    fn attempt(&mut self, socket: &mut SocketHandle<'_>) -> Progress;

    /// Goes as far as the kernel can without waiting, for a blocked call whose socket was handed
    /// back. `None` means that it has to wait on.
    fn attempt_on_kernel(&mut self, socket: &mut SocketHandle<'_>) -> Option<Result<usize>>;

    /// The attempt, for a call that the kernel could make only by losing something.
    fn attempt_in_place_of_kernel(&mut self, _socket: &mut SocketHandle<'_>) -> Progress {
        Progress::Kernel
    }

    /// The bytes moved so far.
    fn transferred(&self) -> usize;

    /// Whether it is a later message of a batch, which a signal ends whatever `SA_RESTART` says.
    fn follows_others(&self) -> bool {
        false
    }

    /// Whether its bytes count as traffic.
    fn is_traffic(&self) -> bool {
        true
    }

    /// Whether an [allowance](crate::Allowance) may send it to the kernel, and count it as a message.
    fn is_allowable(&self) -> bool {
        false
    }
}

impl Sink for RecvRequest<'_> {
    #[inline(always)]
    fn room(&mut self) -> Option<usize> {
        self.plain_room()
    }

    #[inline(always)]
    fn take(&mut self, payload: &[u8], source: impl FnOnce() -> Option<Name>) -> Fate {
        self.put_source(source);
        self.put_details(0, |_| {});
        self.put(payload);
        Fate::Consume
    }
}

impl Reader for RecvRequest<'_> {
    const COPIES: bool = true;

    #[inline(always)]
    fn taken(&self) -> usize {
        self.pieces.done
    }

    /// A call with room to spare gets all that has arrived.
    #[inline(always)]
    fn wants_more(
        &self,
        taken: usize,
        low_water: usize,
        is_more_waiting: impl FnOnce() -> bool,
    ) -> bool {
        taken != self.pieces.done + self.pieces.remaining
            && (taken < low_water || self.has(libc::MSG_WAITALL) || is_more_waiting())
    }
}

/// A receive of datagrams that has room for control messages. Its fast path is compiled apart, so that the
/// others' stays small.
#[derive(Clone, Copy)]
pub(crate) struct WithControls<'a>(pub(crate) RecvRequest<'a>);

impl Sink for WithControls<'_> {
    const TAKES_CONTROLS: bool = true;

    #[inline(always)]
    fn room(&mut self) -> Option<usize> {
        self.0.room()
    }

    #[inline(always)]
    fn take(&mut self, payload: &[u8], source: impl FnOnce() -> Option<Name>) -> Fate {
        self.0.take(payload, source)
    }

    #[inline(always)]
    fn put_controls(&mut self, fill: impl FnOnce(&mut Controls<'_>)) {
        self.0.put_details(0, fill);
    }
}

impl Reader for WithControls<'_> {
    const COPIES: bool = true;

    #[inline(always)]
    fn taken(&self) -> usize {
        self.0.taken()
    }

    #[inline(always)]
    fn wants_more(
        &self,
        taken: usize,
        low_water: usize,
        is_more_waiting: impl FnOnce() -> bool,
    ) -> bool {
        self.0.wants_more(taken, low_water, is_more_waiting)
    }
}

impl Transfer for RecvRequest<'_> {
    const DIRECTION: Direction = Direction::Receive;

    #[inline(always)]
    fn fast_path(&self, socket: &mut SocketHandle<'_>) -> FastPath {
        socket.receive_fast(self, |it| self.must_fail(it)).unwrap_or(FastPath::Declined)
    }

    #[inline(always)]
    fn fast_path_while_waiting(&self, socket: &mut SocketHandle<'_>) -> FastPath {
        #[inline(never)]
        fn with_controls(request: RecvRequest<'_>, mut socket: SocketHandle<'_>) -> FastPath {
            socket.receive_fast(&WithControls(request), |_| false).unwrap_or(FastPath::Declined)
        }
        if self.has_control_room() && socket.is_udp() {
            return with_controls(*self, socket.reborrow());
        }
        socket.receive_fast(self, |_| false).unwrap_or(FastPath::Declined)
    }

    #[inline(always)]
    fn follow_up(&mut self, socket: &mut SocketHandle<'_>, fast: FastPath) -> Progress {
        match fast {
            FastPath::Empty => return socket.found_empty(self),
            FastPath::WouldBlock => return Progress::Done(Err(Errno::AGAIN)),
            FastPath::Partial(len) => self.pieces.skip(len - self.pieces.done),
            FastPath::Done(_) | FastPath::Declined => {}
        }
        socket.receive(self)
    }

    #[inline(always)]
    fn attempt(&mut self, socket: &mut SocketHandle<'_>) -> Progress {
        socket.receive(self)
    }

    #[cold]
    fn attempt_on_kernel(&mut self, socket: &mut SocketHandle<'_>) -> Option<Result<usize>> {
        let socket = socket.get()?;
        let result = self.finish_on_kernel(socket)?;
        socket.count_kernel(Direction::Receive, result, self.is_traffic().into());
        Some(result)
    }

    fn attempt_in_place_of_kernel(&mut self, socket: &mut SocketHandle<'_>) -> Progress {
        if (self.follows_others || socket.corrects_receives()) && !self.is_unusual() {
            socket.receive_from_kernel(self)
        } else {
            Progress::Kernel
        }
    }

    #[inline(always)]
    fn transferred(&self) -> usize {
        self.pieces.done + self.peeked
    }

    fn follows_others(&self) -> bool {
        self.follows_others
    }

    #[inline(always)]
    fn is_traffic(&self) -> bool {
        Direction::receives_traffic(self.flags)
    }

    #[inline(always)]
    fn is_allowable(&self) -> bool {
        self.is_traffic() && !self.follows_others
    }
}

impl Transfer for SendRequest<'_> {
    const DIRECTION: Direction = Direction::Send;

    #[inline(always)]
    fn fast_path(&self, socket: &mut SocketHandle<'_>) -> FastPath {
        socket.send_fast(self).map_or(FastPath::Declined, FastPath::Done)
    }

    #[inline(always)]
    fn attempt(&mut self, socket: &mut SocketHandle<'_>) -> Progress {
        socket.send(self)
    }

    #[cold]
    fn attempt_on_kernel(&mut self, socket: &mut SocketHandle<'_>) -> Option<Result<usize>> {
        let socket = socket.get()?;
        let result = self.finish_on_kernel(socket)?;
        socket.count_kernel(Direction::Send, result, 1);
        Some(result)
    }

    #[inline(always)]
    fn transferred(&self) -> usize {
        self.pieces.done
    }

    fn follows_others(&self) -> bool {
        self.follows_others
    }

    #[inline(always)]
    fn is_allowable(&self) -> bool {
        !self.has(crate::MSG_DUMMY) && !self.follows_others
    }
}
