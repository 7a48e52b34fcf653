//! A zero-copy receive: the card's own buffer if the message is next on its ring, or else a copy.

use std::ptr::NonNull;

use shunt_ring::{Kept, Offered};
use shunt_sys::{Result, keeping_errno};

use crate::socket::Path;
use crate::{AtOnce, Direction, Progress, RecvRequest, SocketId, Stack, Transfer};

/// A message in a card's buffer.
pub(crate) type InPlace = (NonNull<[u8]>, Kept);

/// A receive that uses its request's room only if it has to.
#[derive(Debug)]
pub struct Borrower<'a> {
    /// Where a copy goes, and the sender in any case.
    pub request: RecvRequest<'a>,
    /// Where the message lies, if it was lent in place.
    pub lent: Option<*mut u8>,
}

impl Transfer for Borrower<'_> {
    const DIRECTION: Direction = Direction::Receive;

    fn at_once(&mut self, stack: &mut Stack, id: SocketId) -> AtOnce {
        keeping_errno(|| stack.lend_in_place(id, self)).unwrap_or(AtOnce::Declined)
    }

    fn found_empty(&mut self, stack: &mut Stack, id: SocketId) -> Progress {
        self.request.found_empty(stack, id)
    }

    fn attempt(&mut self, stack: &mut Stack, id: SocketId) -> Progress {
        self.request.attempt(stack, id)
    }

    fn attempt_on_kernel(&mut self, stack: &mut Stack, id: SocketId) -> Option<Result<usize>> {
        self.request.attempt_on_kernel(stack, id)
    }

    fn transferred(&self) -> usize {
        self.request.transferred()
    }

    fn is_traffic(&self) -> bool {
        self.request.is_traffic()
    }
}

impl Stack {
    fn lend_in_place(&mut self, id: SocketId, borrower: &mut Borrower<'_>) -> Option<AtOnce> {
        let (request, now) = (&mut borrower.request, self.clock.now());
        request.plain_room()?;
        let socket = self.sockets.get_mut(id).filter(|_| !self.tripwire.tripped())?;
        let offered = match &mut socket.path {
            Path::Datagram(datagram) => {
                let ring = &mut Self::port(&mut self.ports, datagram.recent_port)?.ring;
                datagram.lend(id, request, ring, &self.tripwire)
            }
            Path::Stream(connection) => {
                let ring = &mut Self::port(&mut self.ports, connection.port)?.ring;
                connection.lend(id, request, now, ring, &mut self.timers)
            }
            Path::Kernel => return None,
        };
        let sole_ring = self.ports.len() == 1;
        let at_once = match offered {
            Offered::Taken((bytes, kept)) => {
                socket.count_accelerated(Direction::Receive, Ok(bytes.len()));
                let loans = &mut socket.extra.get_or_insert_default().loans;
                loans.keep(*borrower.lent.insert(bytes.as_ptr().cast()), kept);
                socket.counters.zero_copy_buffers.set(loans.count() as u64);
                socket.counters.zero_copy_receives.add(1);
                AtOnce::Done(bytes.len())
            }
            Offered::Nothing if sole_ring && !self.timers.is_due(now) => AtOnce::Empty,
            Offered::Nothing | Offered::Left => return None,
        };
        if sole_ring {
            self.note_poll(now);
        } else {
            self.poll();
        }
        if at_once != AtOnce::Empty && self.timers.is_pressing(now) {
            self.run_pending();
        }
        Some(at_once)
    }
}
