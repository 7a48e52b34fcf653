//! Sending and receiving a batch of messages, with the kernel's rules for one that ends early.

use std::ffi::{c_int, c_uint};
use std::time::Duration;

use libc::{mmsghdr, msghdr, timespec};
use shunt_runtime::{Direction, KernelCall, MSG_DUMMY, SendRequest, Ticket};
use shunt_sys::{Clock, Errno, probe};

use crate::data::{export_passed_descriptors, is_internet_socket, transmit};
use crate::enter::{errno, fail, finish, from_c, inside_cancellable, set_errno};
use crate::{DESCRIPTORS, PROCESS, next, sanitizers, wait};

/// The kernel sends at most this many messages in a call (`UIO_MAXIOV`).
const LONGEST_BATCH: c_uint = 1024;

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
        let readable = probe::readable_count(messages, count.min(LONGEST_BATCH) as usize);
        if readable == 0 {
            return next::sendmmsg(fd, messages, count, flags);
        }
        let batch = std::slice::from_raw_parts_mut(messages, readable);
        batch.iter().for_each(|message| export_passed_descriptors(fd, &message.msg_hdr));
        // The kernel would ignore the flag, and really send.
        let is_dummy =
            flags & MSG_DUMMY != 0 && (DESCRIPTORS.is_tracked(fd) || is_internet_socket(fd));
        let Path::Kernel(ticket) = (if is_dummy { Path::Shunt } else { choose_path(fd) }) else {
            return send_each(fd, batch, flags);
        };
        let sent = next::sendmmsg(fd, messages, count, flags);
        if let Some(ticket) = ticket {
            let (result, messages) = tally(messages, sent);
            finish(ticket, KernelCall::Transfer { direction: Direction::Send, result, messages });
        }
        sent
    }
}

unsafe fn send_each(fd: c_int, batch: &mut [mmsghdr], flags: c_int) -> c_int {
    let (mut sent, saved_errno) = (0, errno());
    sanitizers::release();
    while sent < batch.len() {
        let mut offered = 0_usize;
        let rest = batch[sent..].iter_mut().map(|message| {
            offered += 1;
            // SAFETY: the caller vouches for each message.
            (unsafe { SendRequest::from_message(&message.msg_hdr, flags) }, &mut message.msg_len)
        });
        sent += inside_cancellable(fd, |_| PROCESS.send_batch(fd, rest))
            // After a panic, all before the one in hand have been queued.
            .unwrap_or(offered.saturating_sub(1));
        // The fast path stopped short of this message, which may block or need the kernel.
        let Some(message) = batch.get_mut(sent) else { break };
        // Of a message's own flags, the kernel heeds only this one.
        let flags = flags | message.msg_hdr.msg_flags & libc::MSG_EOR;
        // SAFETY: the caller vouches for the message, which libc gets untouched.
        let (whole, len) = unsafe {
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
        let Path::Kernel(ticket) = (if is_filtered { Path::Shunt } else { choose_path(fd) }) else {
            let timeout = limit.zip(timeout.as_mut());
            return receive_each(messages, count as usize, flags, timeout, receive_one);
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

unsafe fn receive_each(
    messages: *mut mmsghdr,
    count: usize,
    batch_flags: c_int,
    mut timeout: Option<(Duration, &mut timespec)>,
    receive_one: impl Fn(*mut msghdr, c_int, bool) -> isize,
) -> c_int {
    let (mut received, saved_errno) = (0, errno());
    let started = if timeout.is_some() { Clock::exact() } else { 0 };
    let mut flags = batch_flags & !libc::MSG_WAITFORONE;
    while received < count {
        // SAFETY: the caller vouches for `count` messages.
        unsafe {
            if !probe::can_write(messages.wrapping_add(received), 1) {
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
        if batch_flags & libc::MSG_WAITFORONE != 0 {
            flags |= libc::MSG_DONTWAIT;
        }
        // As in the kernel, the timeout is looked at only after an arrival.
        if let Some((limit, left)) = &mut timeout {
            let remaining = wait::time_left(*limit, started);
            **left = wait::to_timespec(remaining);
            if remaining.is_zero() {
                break;
            }
        }
    }
    set_errno(saved_errno);
    received as c_int
}
