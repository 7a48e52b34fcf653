//! Giving a ring's next frame straight to the call that is reading its socket.

use shunt_device::Kept;
use shunt_ring::{Fate, Packet, Polled, Receiver};
use shunt_sys::keeping_errno;

use crate::carrier::datagram::Datagram;
use crate::carrier::{Context, Input, Protocol, Sink};
use crate::socket::Socket;
use crate::{Batch, Direction, RecvRequest};

/// A receive call, as the fast path sees it.
pub(crate) trait Reader: Sink + Copy {
    /// Whether it keeps the frame's buffer, in place of a copy.
    const BORROWS: bool = false;
    /// Whether it takes a copy, and so can as well take what its socket has queued.
    const COPIES: bool = false;
    /// Whether it leaves every frame, and only asks if there is one.
    const TAKES_NOTHING: bool = false;

    /// The bytes that it has taken.
    fn taken(&self) -> usize;

    /// Whether, having `taken` so much, it would go on reading a stream with this `SO_RCVLOWAT`.
    fn wants_more(
        &self,
        taken: usize,
        low_water: usize,
        is_more_waiting: impl FnOnce() -> bool,
    ) -> bool;

    fn keep(&mut self, _buffer: Kept, _socket: &mut Socket) {}
}

/// Takes a ring's next frame only if it can go straight to one socket's reader.
struct Predicted<'a, P, R> {
    carrier: &'a mut P,
    socket: &'a mut Socket,
    reader: &'a mut R,
    input: Input<'a>,
}

impl<P: Protocol, R: Reader> Receiver for Predicted<'_, P, R> {
    const TAKES_ALL: bool = false;

    #[inline(always)]
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) -> Fate {
        if owner != self.socket.id().0 {
            return Fate::Leave;
        }
        self.carrier.input(self.socket, packet, self.reader, &mut self.input)
    }

    fn keep(&mut self, buffer: Kept) {
        self.reader.keep(buffer, self.socket);
    }
}

/// Returns what became of the ring's next frame, and the bytes that `reader` then has.
#[inline(always)]
pub(super) fn receive_next<R: Reader>(
    (carrier, slot): (&mut impl Protocol, usize),
    socket: &mut Socket,
    reader: &R,
    now: u64,
    cx: &mut Context,
) -> (Polled, usize) {
    let Context { rings, timers, ready, network, .. } = cx;
    let Some(ring) = rings.ring(slot) else { return (Polled::Left, 0) };
    if R::TAKES_NOTHING {
        return (if ring.device().is_empty() { Polled::Nothing } else { Polled::Left }, 0);
    } else if R::BORROWS && !keeping_errno(|| ring.device().can_keep()) {
        return (Polled::Left, 0);
    }
    let input = Input { timers, ready, network, now, slot, interface: ring.link().index };
    // Each arm has a copy of its own, so that only the second needs an address.
    let received = if ring.device().mlx5().is_some() {
        let reader = &mut { *reader };
        (ring.receive(&mut Predicted { carrier, socket, reader, input }), reader.taken())
    } else {
        let reader = &mut { *reader };
        (ring.receive_predicted(Predicted { carrier, socket, reader, input }), reader.taken())
    };
    if R::TAKES_CONTROLS {
        carrier.describe(socket, reader, cx);
    }
    received
}

/// Gives a batch's next messages the frames of a UDP socket's ring, for as long as they are its own.
#[inline(never)]
pub(super) fn receive_many<'a, R: Reader>(
    datagram: &mut Datagram,
    socket: &mut Socket,
    batch: &mut Batch<'a>,
    reader_of: impl Fn(RecvRequest<'a>) -> R,
    cx: &mut Context,
) {
    let slot = datagram.recent_slot();
    batch.receive_each(
        #[inline(always)]
        |request| {
            let (polled, len) =
                receive_next((&mut *datagram, slot), socket, &reader_of(request), 0, cx);
            (polled == Polled::Taken).then_some(())?;
            socket.count(Direction::Receive, Ok(len));
            Some(len)
        },
    );
}
