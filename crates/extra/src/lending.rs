//! `recvfrom_zcopy` and `free_packets`: receiving into memory that the socket lends.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use libc::{iovec, sockaddr, socklen_t};
use shunt_interpose::data::data_call;
use shunt_interpose::enter::{fail, from_c, to_c};
use shunt_interpose::next;
use shunt_sockets::{Borrower, LONGEST_LOAN, RecvRequest};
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

/// Lends the [`LONGEST_LOAN`] bytes that `receive` is given, up to the length that it returns.
/// `None` if `fd` can lend nothing.
pub(crate) fn lend(
    fd: c_int,
    receive: impl FnOnce(*mut u8) -> isize,
) -> Option<Result<(*mut u8, usize)>> {
    let room = with_loans(fd, |loans, _| loans.reserve())??;
    let result = from_c(receive(room));
    with_loans(fd, |loans, _| loans.settle(room, result.ok()));
    Some(result.map(|len| (room, len)))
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
    let mut in_place = None;
    let receive = |room: *mut u8| {
        let room = room.cast();
        if has_callbacks() && is_filtered(fd) {
            // SAFETY: the room is that long, and the caller vouches for the address.
            return unsafe { recvfrom(fd, room, LONGEST_LOAN, lending, from, from_len) };
        }
        // SAFETY: likewise.
        let request =
            unsafe { RecvRequest::new(room, LONGEST_LOAN, lending).with_source(from, from_len) };
        let lent = &Cell::new(None);
        // SAFETY: likewise.
        let kernel = || unsafe { next::recvfrom(fd, room, LONGEST_LOAN, lending, from, from_len) };
        let result = data_call(fd, || Borrower { request, lent }, kernel);
        in_place = lent.get().map(|bytes| (bytes.as_ptr().cast(), bytes.len()));
        // A failure leaves the room unused.
        if in_place.is_some() { -1 } else { result }
    };
    let copied = lend(fd, receive);
    let (loan, received) = match in_place.map(Ok).or(copied) {
        Some(Ok((loan, 0))) if is_stream => {
            free(fd, loan);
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
