//! SocketXtreme: messages, new connections and other events, as one list of completions.
//!
//! It is built on the calls that a program would make: an edge-triggered epoll set says which
//! sockets have events, and each stays in a backlog until a receive finds it empty.

use std::alloc::{self, Layout};
use std::ffi::{c_int, c_uint};
use std::mem::{MaybeUninit, zeroed};
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use libc::{
    EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT, EPOLLRDHUP, epoll_event, sockaddr_in, socklen_t,
};
use shunt_device::Kept;
use shunt_interpose::enter::{errno, from_c, inside, set_errno};
use shunt_sockets::kernel_events;
use shunt_sys::{Errno, Result};

use crate::lending::{Place, receive};
use crate::ring::RingDescriptor;
use crate::socket::{with_loans, with_state};
use crate::{answer, calls};

const PACKET: u64 = 1 << 32;
const ACCEPTED: u64 = 1 << 33;
const BATCH: usize = 64;
/// A buffer's length has 16 bits.
const LONGEST: usize = u16::MAX as usize;

/// A socket's part in SocketXtreme.
#[derive(Default)]
pub(crate) struct Membership {
    /// Its events come as completions.
    joined: bool,
    /// A completion has reported the end of its stream.
    ended: bool,
}

/// `vma_buff_t`, followed by its count of references and then by its payload, unless that
/// is in a card's buffer.
#[repr(C)]
pub(crate) struct Buffer {
    next: *mut Buffer,
    payload: *mut u8,
    len: u16,
    references: AtomicI32,
    /// The program may change `len`.
    room: usize,
    kept: Option<Kept>,
}

/// `vma_packet_desc_t`.
#[repr(C)]
pub(crate) struct Packet {
    buffer_count: usize,
    len: u16,
    buffers: *mut Buffer,
    hardware_time: libc::timespec,
}

/// `vma_completion_t`.
#[repr(C)]
pub(crate) struct Completion {
    packet: Packet,
    events: u64,
    user_data: u64,
    source: sockaddr_in,
    listener: c_int,
}

const _: () = assert!(size_of::<Packet>() == 40 && size_of::<Completion>() == 80);

fn layout(room: usize) -> Layout {
    Layout::from_size_align(size_of::<Buffer>() + room, align_of::<Buffer>())
        .unwrap_or(Layout::new::<Buffer>())
}

/// Has the socket's events come as completions from now on.
pub(crate) fn enrol(fd: c_int) -> Result<()> {
    let ring = inside(|_| RingDescriptor::subscribe(fd)).ok_or(Errno::INVAL)??;
    let set = inside(|_| RingDescriptor::completion_set(ring)).ok_or(Errno::INVAL)??;
    if with_state(fd, |state, _| std::mem::replace(&mut state.membership.joined, true))
        == Some(false)
    {
        let events = (EPOLLIN | EPOLLOUT | EPOLLRDHUP | libc::EPOLLET) as u32;
        let mut event = epoll_event { events, u64: fd as u64 };
        // SAFETY: the event is a local.
        from_c(unsafe { calls::epoll_ctl(set, libc::EPOLL_CTL_ADD, fd, &mut event) } as isize)?;
    }
    Ok(())
}

pub(crate) unsafe extern "C-unwind" fn poll(
    ring: c_int,
    completions: *mut Completion,
    room: c_uint,
    _flags: c_int,
) -> c_int {
    let set = match inside(|_| RingDescriptor::completion_set(ring)) {
        Some(Ok(set)) if !completions.is_null() => set,
        failed => return answer(failed.and_then(Result::err).map(Err)),
    };
    let (saved_errno, mut count) = (errno(), 0);
    let mut events = [MaybeUninit::<epoll_event>::uninit(); BATCH];
    // SAFETY: the array has that much room.
    let ready = unsafe { calls::epoll_wait(set, events.as_mut_ptr().cast(), BATCH as c_int, 0) };
    // SAFETY: the call has filled in that many.
    let reported =
        events[..ready.max(0) as usize].iter().map(|event| unsafe { event.assume_init() });
    let waiting = inside(|_| {
        RingDescriptor::with_backlog(|backlog| {
            reported.for_each(|event| backlog.add(event.u64 as c_int, event.events));
            backlog.waiting()
        })
    });
    // Sockets take turns, and the call ends once each has had one in which it had nothing.
    let mut active = waiting.flatten().unwrap_or(0);
    while count < room && active != 0 {
        let next = inside(|_| RingDescriptor::with_backlog(|backlog| backlog.take()));
        let Some((fd, events)) = next.flatten().flatten() else { break };
        let (completion, again) = complete(fd, events as c_int);
        if again == 0 {
            active -= 1;
        } else {
            inside(|_| RingDescriptor::with_backlog(|backlog| backlog.add(fd, again as u32)));
        }
        if let Some(completion) = completion {
            // SAFETY: the caller vouches for `room` completions.
            unsafe { completions.add(count as usize).write(completion) };
            count += 1;
        }
    }
    set_errno(saved_errno);
    count as c_int
}

/// The socket's next completion, and those of its events that are still to be served.
fn complete(fd: c_int, events: c_int) -> (Option<Completion>, c_int) {
    let member = with_state(fd, |state, is_stream| {
        (state.membership.joined && !state.membership.ended).then_some((state.user_data, is_stream))
    });
    let Some((user_data, is_stream)) = member.flatten() else { return (None, 0) };
    // SAFETY: all zeros is a valid completion.
    let mut completion: Completion = unsafe { zeroed() };
    completion.user_data = user_data.unwrap_or(fd as u64);
    let rest = events & !EPOLLOUT;
    // A socket that is not connected yet polls as hung up and writable.
    let writable = if is_stream && events & EPOLLHUP == 0 { events & EPOLLOUT } else { 0 };
    let ending = |events| {
        with_state(fd, |state, _| state.membership.ended = true);
        ((EPOLLIN | events) as u64, 0)
    };
    let (found, again) = if is_stream && events & EPOLLERR != 0 {
        // A receive would take the error, which the program asks for with SO_ERROR.
        ending(events & (EPOLLERR | EPOLLHUP | EPOLLRDHUP))
    } else if events & (EPOLLIN | EPOLLERR) == 0 {
        (0, 0)
    } else {
        match take_message(fd, is_stream, &mut completion) {
            Ok(0) if is_stream => ending(EPOLLRDHUP | events & EPOLLHUP),
            Ok(_) => (PACKET, rest),
            Err(Errno::AGAIN) => (0, 0),
            Err(Errno::NOTCONN) if accept(fd, &mut completion) => (ACCEPTED, rest),
            Err(Errno::NOTCONN) => (0, 0),
            Err(_) if is_stream => ending(EPOLLERR | EPOLLHUP),
            Err(_) => (EPOLLERR as u64, 0),
        }
    };
    completion.events = found | writable as u64;
    ((completion.events != 0).then_some(completion), again)
}

fn take_message(fd: c_int, is_stream: bool, completion: &mut Completion) -> Result<usize> {
    // SAFETY: the layout is not empty.
    let block = inside(|_| unsafe { alloc::alloc(layout(LONGEST)) }).filter(|it| !it.is_null());
    let block = block.ok_or(Errno::NOMEM)?;
    let (source, mut source_len) =
        (&raw mut completion.source, size_of::<sockaddr_in>() as socklen_t);
    // SAFETY: the payload has that much room, and the address has `source_len`.
    let place = unsafe {
        let room = (block.add(size_of::<Buffer>()), LONGEST);
        receive(fd, room, libc::MSG_DONTWAIT, (source.cast(), &raw mut source_len))
    };
    let mut in_place = None;
    let received = place.and_then(|place| match place {
        Place::Room(len) => Ok(len),
        Place::Card(bytes) => {
            let start = bytes.as_ptr().cast::<u8>();
            // The loan has ended if another thread has closed the socket since.
            let kept = with_loans(fd, |loans, _| loans.detach(start)).flatten();
            in_place = Some((start, kept.ok_or(Errno::AGAIN)?));
            Ok(bytes.len())
        }
    });
    let Some(len) = received.ok().filter(|&len| len != 0 || !is_stream) else {
        // SAFETY: it was allocated just now, with this layout.
        inside(|_| unsafe { alloc::dealloc(block, layout(LONGEST)) });
        return received;
    };
    let (start, kept) = in_place.unzip();
    let copied = if kept.is_some() { 0 } else { len };
    // SAFETY: likewise; if it cannot shrink, it stays as it is.
    let shrunk =
        inside(|_| unsafe { alloc::realloc(block, layout(LONGEST), layout(copied).size()) });
    let (block, room) =
        shrunk.filter(|it| !it.is_null()).map_or((block, LONGEST), |it| (it, copied));
    let buffer = block.cast::<Buffer>();
    let payload = start.unwrap_or(block.wrapping_add(size_of::<Buffer>()));
    let (next, references) = (ptr::null_mut(), AtomicI32::new(1));
    // SAFETY: the block starts with room for this.
    unsafe { buffer.write(Buffer { next, payload, len: len as u16, references, room, kept }) };
    (completion.packet.buffer_count, completion.packet.len) = (1, len as u16);
    completion.packet.buffers = buffer;
    Ok(len)
}

fn accept(listener: c_int, completion: &mut Completion) -> bool {
    // The listener may be one that blocks.
    if kernel_events(listener, EPOLLIN as u32) & EPOLLIN as u32 == 0 {
        return false;
    }
    let (source, mut len) = (&raw mut completion.source, size_of::<sockaddr_in>() as socklen_t);
    // SAFETY: the address has that much room.
    let fd = unsafe { calls::accept(listener, source.cast(), &mut len) };
    (completion.user_data, completion.listener) = (fd as u64, listener);
    fd >= 0 && enrol(fd).inspect_err(|error| tracing::warn!("SocketXtreme: {error}")).is_ok()
}

pub(crate) unsafe extern "C" fn free_packets(packets: *const Packet, count: c_int) -> c_int {
    let freed = |index: usize| {
        // SAFETY: the caller vouches for `count` packets, and for their buffers.
        unsafe { free_buffer((*packets.add(index)).buffers) >= 0 }
    };
    answer((!packets.is_null() && (0..count.max(0) as usize).all(freed)).then_some(Ok(0)))
}

pub(crate) unsafe extern "C" fn hold_buffer(buffer: *mut Buffer) -> c_int {
    // SAFETY: the caller vouches for the buffer.
    let buffer = unsafe { buffer.as_ref() };
    answer(buffer.map(|buffer| Ok(buffer.references.fetch_add(1, Relaxed) as usize + 1)))
}

pub(crate) unsafe extern "C" fn free_buffer(buffer: *mut Buffer) -> c_int {
    // SAFETY: the caller vouches for the buffer.
    let Some(held) = (unsafe { buffer.as_ref() }) else { return answer(None) };
    let (room, left) = (held.room, held.references.fetch_sub(1, AcqRel) - 1);
    if left == 0 {
        // SAFETY: that was the last reference, and the block has this layout.
        inside(|_| unsafe {
            buffer.drop_in_place();
            alloc::dealloc(buffer.cast(), layout(room));
        });
    }
    left
}
