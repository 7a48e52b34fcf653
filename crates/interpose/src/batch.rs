//! Sending and receiving a batch of messages, with the kernel's rules for one that ends early.

use std::ffi::{c_int, c_uint};
use std::ops::Range;
use std::time::Duration;

use libc::{mmsghdr, msghdr, timespec};
use shunt_runtime::{Batch, Direction, KernelCall, MSG_DUMMY, SendRequest, SocketHandle, Ticket};
use shunt_sys::{Clock, Errno, probe};

use crate::data::{export_passed_descriptors, is_internet_socket, transmit};
use crate::enter::{errno, fail, finish, from_c, inside_cancellable, set_errno};
use crate::{DESCRIPTORS, PROCESS, next, sanitizers, wait};

/// The kernel sends at most this many messages in a call (`UIO_MAXIOV`).
const LONGEST_BATCH: c_uint = 1024;

/// The most messages that are received in one hold of the lock.
const LONGEST_STEP: usize = 64;
/// A step takes less time than this, so a longer timeout need not be looked at within one.
const STEP_TIME: Duration = Duration::from_millis(1);

/// Gives the front of a batch to `work` under the socket's lock. Returns how many messages it did,
/// which also holds after a panic.
#[inline(always)]
fn step<'a>(
    fd: c_int,
    mut batch: Batch<'a>,
    work: impl FnOnce(&mut SocketHandle<'_>, &mut Batch<'a>),
) -> usize {
    if DESCRIPTORS.is_tracked(fd) {
        inside_cancellable(fd, |_| {
            PROCESS.stacks().find(fd).map(|mut socket| work(&mut socket.handle(), &mut batch))
        });
    }
    batch.done()
}

/// Sends the first messages under one doorbell, until one would block or needs the kernel.
#[inline(never)]
unsafe fn send_step(fd: c_int, messages: *mut mmsghdr, count: usize, flags: c_int) -> usize {
    sanitizers::release();
    // SAFETY: the caller vouches for the messages.
    step(fd, unsafe { Batch::new(messages, count, flags) }, |it, batch| it.send_batch(batch))
}

/// Receives the datagrams that are at hand.
#[inline(never)]
unsafe fn receive_step(fd: c_int, messages: *mut mmsghdr, count: usize, flags: c_int) -> usize {
    let (count, flags) = (count.min(LONGEST_STEP), flags & !libc::MSG_WAITFORONE);
    // SAFETY: the caller vouches for the messages.
    let batch = unsafe { Batch::new(messages, count, flags) };
    let received = step(fd, batch, |it, batch| it.receive_batch(batch));
    sanitizers::acquire();
    received
}

/// Who runs a batch.
enum Path {
    Kernel(Option<Ticket>),
    Shunt,
}

fn choose_path(fd: c_int) -> Path {
    if !DESCRIPTORS.is_tracked(fd) {
        return Path::Kernel(None);
    }
    match inside_cancellable(fd, |thread| PROCESS.enter_kernel_unless_adopted(thread, fd)) {
        Some(Ok(())) => Path::Shunt,
        Some(Err(ticket)) => Path::Kernel(ticket),
        None => Path::Kernel(None),
    }
}

/// What the kernel did with a batch: its bytes, or its error, and its message count.
unsafe fn tally(messages: *const mmsghdr, result: c_int) -> (shunt_sys::Result<usize>, u32) {
    // SAFETY: the kernel has just filled in that many messages.
    let bytes =
        |count| (0..count).map(|index| unsafe { (*messages.add(index)).msg_len as usize }).sum();
    (from_c(result as isize).map(bytes), result.max(0) as u32)
}

/// Serves `sendmmsg`.
///
/// # Safety
/// As for sendmmsg(2).
#[inline(always)]
pub unsafe fn send(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
    // SAFETY: the caller vouches for the messages, and libc gets them untouched.
    unsafe {
        let most = count.min(LONGEST_BATCH) as usize;
        let sent = send_step(fd, messages, most, flags);
        if sent != 0 && sent == most {
            return sent as c_int;
        }
        let readable = probe::readable_count(messages, most);
        if readable == 0 {
            return next::sendmmsg(fd, messages, count, flags);
        }
        let batch = std::slice::from_raw_parts_mut(messages, readable);
        batch.iter().for_each(|message| export_passed_descriptors(fd, &message.msg_hdr));
        // The kernel would ignore the flag, and really send.
        let is_dummy =
            flags & MSG_DUMMY != 0 && (DESCRIPTORS.is_tracked(fd) || is_internet_socket(fd));
        let is_ours = is_dummy || sent != 0;
        let Path::Kernel(ticket) = (if is_ours { Path::Shunt } else { choose_path(fd) }) else {
            return send_each(fd, batch, sent, flags);
        };
        let sent = next::sendmmsg(fd, messages, count, flags);
        if let Some(ticket) = ticket {
            let (result, messages) = tally(messages, sent);
            finish(ticket, KernelCall::Transfer { direction: Direction::Send, result, messages });
        }
        sent
    }
}

/// Goes on after the first `sent` messages.
unsafe fn send_each(fd: c_int, batch: &mut [mmsghdr], mut sent: usize, flags: c_int) -> c_int {
    let saved_errno = errno();
    // The last step stopped short of this message, which may block or need the kernel.
    while let Some(message) = batch.get_mut(sent) {
        // Of a message's own flags, the kernel heeds only this one.
        let own_flags = message.msg_hdr.msg_flags & libc::MSG_EOR;
        // SAFETY: the caller vouches for the message, which libc gets untouched.
        let (whole, len) = unsafe {
            let flags = flags | own_flags;
            let request =
                SendRequest::from_message(&message.msg_hdr, flags).following_others(sent > 0);
            (request.len(), transmit(fd, || request, || next::sendmsg(fd, &message.msg_hdr, flags)))
        };
        if len < 0 && sent == 0 {
            return -1;
        } else if len < 0 {
            break;
        }
        message.msg_len = len as c_uint;
        sent += 1;
        if (len as usize) < whole {
            break;
        }
        let rest = &mut batch[sent..];
        // SAFETY: the caller vouches for the messages.
        sent += unsafe { send_step(fd, rest.as_mut_ptr(), rest.len(), flags) };
    }
    set_errno(saved_errno);
    sent as c_int
}

/// Serves `recvmmsg`. `receive_one` makes a `recvmsg` with the given header and flags, and is told
/// whether it follows others. If the socket `is_filtered`, every message must go through that.
///
/// # Safety
/// As for recvmmsg(2).
#[inline(always)]
pub unsafe fn receive(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
    is_filtered: bool,
    receive_one: impl Fn(*mut msghdr, c_int, bool) -> isize,
) -> c_int {
    // SAFETY: the caller vouches for the messages and the timeout, and libc gets them untouched.
    unsafe {
        let limit = wait::read_timeout(timeout);
        let (Ok(limit), false) = (limit, messages.is_null() || count == 0) else {
            return next::recvmmsg(fd, messages, count, flags, timeout);
        };
        let started = if limit.is_some() { Clock::exact() } else { 0 };
        let has_steps = !is_filtered && limit.is_none_or(|limit| limit >= STEP_TIME);
        let step = |done: usize| match count as usize - done {
            left @ 1.. if has_steps => receive_step(fd, messages.add(done), left, flags),
            _ => 0,
        };
        let received = step(0);
        let is_ours = is_filtered || received != 0;
        let Path::Kernel(ticket) = (if is_ours { Path::Shunt } else { choose_path(fd) }) else {
            let timeout = limit.zip(timeout.as_mut()).map(|(limit, left)| (limit, started, left));
            let messages = (messages, received..count as usize);
            return receive_each(messages, flags, timeout, (receive_one, step));
        };
        let received = next::recvmmsg(fd, messages, count, flags, timeout);
        if let Some(ticket) = ticket {
            let (result, messages) = tally(messages, received);
            finish(
                ticket.counting(Direction::receives_traffic(flags)),
                KernelCall::Transfer { direction: Direction::Receive, result, messages },
            );
        }
        received
    }
}

/// Receives the messages in `left`. Each that a `step` stops short of goes through `receive_one`.
/// A timeout is its length, its start, and where to say what remains of it.
#[inline(always)]
unsafe fn receive_each(
    (messages, left): (*mut mmsghdr, Range<usize>),
    batch_flags: c_int,
    mut timeout: Option<(Duration, u64, &mut timespec)>,
    (receive_one, step): (impl Fn(*mut msghdr, c_int, bool) -> isize, impl Fn(usize) -> usize),
) -> c_int {
    let (mut received, saved_errno) = (left.start, errno());
    let mut flags = batch_flags & !libc::MSG_WAITFORONE;
    loop {
        if received != 0 && batch_flags & libc::MSG_WAITFORONE != 0 {
            flags |= libc::MSG_DONTWAIT;
        }
        // As in the kernel, the timeout is looked at only after an arrival.
        if let Some((limit, started, rest)) = timeout.as_mut().filter(|_| received != 0) {
            let remaining = wait::time_left(*limit, *started);
            **rest = wait::to_timespec(remaining);
            if remaining.is_zero() {
                break;
            }
        }
        // SAFETY: the caller vouches for the messages.
        unsafe {
            if received == left.end || !probe::can_write(messages.wrapping_add(received), 1) {
                if received == 0 {
                    return fail(Errno::FAULT) as c_int;
                }
                break;
            }
            let header = &raw mut (*messages.add(received)).msg_hdr;
            match receive_one(header, flags, received > 0) {
                ..0 if received == 0 => return -1,
                ..0 => break,
                len => (*messages.add(received)).msg_len = len as c_uint,
            }
        }
        received += 1;
        if timeout.as_ref().is_none_or(|it| !wait::time_left(it.0, it.1).is_zero()) {
            received += step(received);
        }
    }
    set_errno(saved_errno);
    received as c_int
}
