//! `recvfrom_zcopy` and `free_packets`: receiving into memory that the socket lends.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use libc::{iovec, sockaddr, socklen_t};
use shunt_interpose::data::data_call;
use shunt_interpose::enter::{fail, from_c, to_c};
use shunt_interpose::next;
use shunt_sockets::{Borrower, LONGEST_LOAN, Purpose, RecvRequest};
use shunt_sys::{Errno, Result};

use crate::calls::recvfrom;
use crate::socket::with_loans;
use crate::{answer, has_callbacks, is_filtered};

const MSG_VMA_ZCOPY: c_int = 0x0004_0000;
const MSG_VMA_ZCOPY_FORCE: c_int = 0x0100_0000;

/// `vma_packet_t`, without the vectors that follow it.
#[repr(C, packed)]
pub(crate) struct Packet {
    id: *mut u8,
    vectors: usize,
}

/// The start of `vma_packets_t`.
#[repr(C, packed)]
struct Packets {
    count: usize,
    first: Packet,
}

/// Where a receive has left a message.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// This many bytes are in the room that it was given.
    Room(usize),
    /// In a card's buffer, which the socket has lent.
    Card(NonNull<[u8]>),
}

/// A message on loan.
#[derive(Clone, Copy)]
pub(crate) struct Loan {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) is_in_place: bool,
}

/// A sender's address and its length, as for `recvfrom`.
pub(crate) type Sender = (*mut sockaddr, *mut socklen_t);

/// `recvfrom` without the callback, which copies to `room` only if it must.
///
/// # Safety
/// As for recvfrom(2).
pub(crate) unsafe fn borrow(
    fd: c_int,
    (room, len): (*mut u8, usize),
    (flags, purpose): (c_int, Purpose),
    (from, from_len): Sender,
) -> Result<Place> {
    let (room, lent) = (room.cast(), &Cell::new(None));
    // SAFETY: this function's contract.
    let request = unsafe { RecvRequest::new(room, len, flags).with_source(from, from_len) };
    // SAFETY: likewise.
    let kernel = || unsafe { next::recvfrom(fd, room, len, flags, from, from_len) };
    let result = from_c(data_call(fd, || Borrower { request, purpose, lent }, kernel));
    lent.get().map_or(result.map(Place::Room), |bytes| Ok(Place::Card(bytes)))
}

/// `recvfrom`, which copies to `room` only if it must, or if the socket has a callback.
///
/// # Safety
/// As for recvfrom(2).
pub(crate) unsafe fn receive(
    fd: c_int,
    room: (*mut u8, usize),
    flags: c_int,
    from: Sender,
) -> Result<Place> {
    // SAFETY: this function's contract.
    unsafe {
        if has_callbacks() && is_filtered(fd) {
            from_c(recvfrom(fd, room.0.cast(), room.1, flags, from.0, from.1)).map(Place::Room)
        } else {
            borrow(fd, room, (flags, Purpose::Receive), from)
        }
    }
}

/// Lends what `receive` gets, for which it is given [`LONGEST_LOAN`] bytes. `None` if `fd` can lend
/// nothing.
pub(crate) fn lend(
    fd: c_int,
    receive: impl FnOnce(*mut u8) -> Result<Place>,
) -> Option<Result<Loan>> {
    let room = with_loans(fd, |loans, _| loans.reserve())??;
    let result = receive(room);
    let used = if let Ok(Place::Room(len)) = result { Some(len) } else { None };
    with_loans(fd, |loans, _| loans.settle(room, used));
    Some(result.map(|place| match place {
        Place::Room(len) => Loan { start: room, len, is_in_place: false },
        Place::Card(bytes) => {
            Loan { start: bytes.as_ptr().cast(), len: bytes.len(), is_in_place: true }
        }
    }))
}

pub(crate) fn free(fd: c_int, loan: *mut u8) {
    with_loans(fd, |loans, _| loans.free(loan));
}

pub(crate) unsafe extern "C-unwind" fn recvfrom_zcopy(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    flags: *mut c_int,
    from: *mut sockaddr,
    from_len: *mut socklen_t,
) -> c_int {
    // SAFETY: the caller vouches for the flags.
    let Some(flags) = (unsafe { flags.as_mut() }).filter(|_| !buffer.is_null()) else {
        return fail(Errno::FAULT) as c_int;
    };
    *flags &= !MSG_VMA_ZCOPY;
    let (forced, plain) = (*flags & MSG_VMA_ZCOPY_FORCE != 0, *flags & !MSG_VMA_ZCOPY_FORCE);
    // SAFETY: the caller vouches for the buffer and the address.
    let copy = || unsafe {
        recvfrom(fd, buffer, len.min(c_int::MAX as usize), plain, from, from_len) as c_int
    };
    let Some(is_stream) = with_loans(fd, |_, is_stream| is_stream)
        .filter(|_| plain & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0)
    else {
        return copy();
    };
    let has_vector = len >= size_of::<Packets>() + size_of::<iovec>();
    if len < size_of::<Packets>() || (is_stream && !has_vector) {
        return fail(Errno::NOBUFS) as c_int;
    }
    // These two would apply to the loan's length, which is not the program's choice.
    let lending = plain & !(libc::MSG_WAITALL | libc::MSG_TRUNC);
    // SAFETY: the room is that long, and the caller vouches for the address.
    let lent =
        lend(fd, |room| unsafe { receive(fd, (room, LONGEST_LOAN), lending, (from, from_len)) });
    let Loan { start: loan, len: received, .. } = match lent {
        Some(Ok(Loan { start, len: 0, .. })) if is_stream => {
            free(fd, start);
            return 0;
        }
        Some(Ok(lent)) => lent,
        Some(Err(error)) => return fail(error) as c_int,
        None if forced => return fail(Errno::NOBUFS) as c_int,
        None => return copy(),
    };
    // SAFETY: the caller vouches for `len` bytes, which hold what is written.
    unsafe {
        let packets = buffer.cast::<Packets>();
        packets.write(Packets { count: 1, first: Packet { id: loan, vectors: has_vector.into() } });
        if has_vector {
            let vector = iovec { iov_base: loan.cast(), iov_len: received };
            packets.add(1).cast::<iovec>().write_unaligned(vector);
        }
    }
    *flags |= MSG_VMA_ZCOPY | if has_vector { 0 } else { libc::MSG_TRUNC };
    to_c(Ok(received)) as c_int
}

pub(crate) unsafe extern "C" fn free_packets(
    fd: c_int,
    mut packet: *const Packet,
    count: usize,
) -> c_int {
    answer(with_loans(fd, |loans, is_stream| {
        for _ in 0..count {
            // SAFETY: the caller vouches for `count` records.
            let &Packet { id, vectors } = unsafe { packet.as_ref() }.ok_or(Errno::FAULT)?;
            if !loans.free(id) {
                return Err(Errno::NOENT);
            }
            // As in libvma, only a stream's records have their vectors between them.
            let vectors = if is_stream { vectors } else { 0 };
            packet = packet.wrapping_add(1).cast::<iovec>().wrapping_add(vectors).cast();
        }
        Ok(0)
    }))
}
