//! A zero-copy receive: the device's own buffer if the message is next on its ring, or else a copy.

use std::cell::Cell;
use std::ptr::NonNull;

use shunt_device::Kept;
use shunt_ring::Fate;
use shunt_sys::Result;

use super::in_place::{Discarder, Waiter};
use crate::carrier::Sink;
use crate::request::Name;
use crate::socket::Socket;
use crate::stack::Reader;
use crate::{Direction, FastPath, Progress, RecvRequest, SocketHandle, Transfer};

/// What a [`Borrower`] does with a message that is next on its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It takes the message, and borrows its buffer.
    Receive,
    /// It borrows the buffer, and leaves the message. Its request has `MSG_PEEK`.
    Peek,
    /// It drops the message. Its request has `MSG_TRUNC`.
    Discard,
}

/// A receive that uses its request's room only if it has to.
#[derive(Clone, Copy, Debug)]
pub struct Borrower<'a> {
    /// Where a copy goes, and the sender in any case.
    pub request: RecvRequest<'a>,
    /// What becomes of the message.
    pub purpose: Purpose,
    /// Where the message lies, if it was lent in place.
    pub lent: &'a Cell<Option<NonNull<[u8]>>>,
}

impl Sink for Borrower<'_> {
    fn room(&mut self) -> Option<usize> {
        self.request.room()
    }

    fn take(&mut self, payload: &[u8], source: impl FnOnce() -> Option<Name>) -> Fate {
        self.request.put_source(source);
        self.lent.set(Some(payload.into()));
        Fate::Keep
    }
}

impl Reader for Borrower<'_> {
    const BORROWS: bool = true;

    fn taken(&self) -> usize {
        self.lent.get().map_or(0, NonNull::len)
    }

    fn wants_more(&self, _: usize, _: usize, _: impl FnOnce() -> bool) -> bool {
        false
    }

    fn keep(&mut self, buffer: Kept, socket: &mut Socket) {
        let loans = &mut socket.extra.get_or_insert_default().loans;
        if let Some(bytes) = self.lent.get() {
            loans.keep(bytes.as_ptr().cast(), buffer);
        }
        socket.counters.zero_copy_buffers.set(loans.count() as u64);
        socket.counters.zero_copy_receives.add(1);
    }
}

impl Transfer for Borrower<'_> {
    const DIRECTION: Direction = Direction::Receive;

    fn fast_path(&self, socket: &mut SocketHandle<'_>) -> FastPath {
        // Bytes that have been copied already must be followed by more copies.
        let fast = match self.purpose {
            _ if self.transferred() != 0 => None,
            Purpose::Receive => socket.receive_fast(self, |_| false),
            Purpose::Peek => socket.receive_fast(&Waiter, |_| false).or_else(|| {
                self.lent.set(socket.reborrow().view()?.peek_in_place(self.request));
                self.lent.get().map(|bytes| FastPath::Done(bytes.len()))
            }),
            Purpose::Discard => {
                socket.receive_fast(&Discarder::default(), |_| false).inspect(|fast| {
                    let is_done = matches!(fast, FastPath::Done(_));
                    socket.get().inspect(|it| it.counters.zero_copy_receives.add(is_done.into()));
                })
            }
        };
        fast.unwrap_or(FastPath::Declined)
    }

    fn follow_up(&mut self, socket: &mut SocketHandle<'_>, fast: FastPath) -> Progress {
        self.request.follow_up(socket, fast)
    }

    fn attempt(&mut self, socket: &mut SocketHandle<'_>) -> Progress {
        self.request.attempt(socket)
    }

    fn attempt_on_kernel(&mut self, socket: &mut SocketHandle<'_>) -> Option<Result<usize>> {
        self.request.attempt_on_kernel(socket)
    }

    fn transferred(&self) -> usize {
        self.request.transferred()
    }

    fn is_traffic(&self) -> bool {
        self.request.is_traffic()
    }
}
