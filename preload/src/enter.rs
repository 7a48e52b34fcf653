//! Crossing between the program and Shunt: signals, cancellation, panics and `errno`.

use std::cell::Cell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use shunt_runtime::{Caller, Direction, KernelCall, Locked, Outcome, Reason, Thread, Ticket};
use shunt_sys::{Errno, Result};

use crate::{DESCRIPTORS, PROCESS, next, thread};

/// Runs Shunt's code. `None` means that the call is libc's to make after all.
#[inline(always)]
pub(crate) fn inside<T>(work: impl FnOnce(&Thread) -> T) -> Option<T> {
    let thread = thread::current();
    if thread.is_unusual() && PROCESS.caller(thread) != Caller::Program {
        return None;
    }
    guarded(thread, work)
}

/// As [`inside`], for a call that uses `fd` and so concerns the parent of a `vfork` child.
#[inline(always)]
pub(crate) fn inside_for<T>(fd: c_int, work: impl FnOnce(&Thread) -> T) -> Option<T> {
    let thread = thread::current();
    if thread.is_unusual() && !admit(thread, fd) {
        return None;
    }
    guarded(thread, work)
}

/// As [`inside_for`], at a cancellation point.
#[inline(always)]
pub(crate) fn inside_cancellable<T>(fd: c_int, work: impl FnOnce(&Thread) -> T) -> Option<T> {
    let thread = thread::current();
    if thread.is_unusual() {
        if !admit(thread, fd) {
            return None;
        }
        if PROCESS.take_cancellation(thread) {
            // SAFETY: no frame between here and the program has anything to drop.
            unsafe { next::pthread_testcancel() };
        }
    }
    guarded(thread, work)
}

#[cold]
fn admit(thread: &Thread, fd: c_int) -> bool {
    inside_vfork_child(|| PROCESS.export_from_vfork_child(fd));
    PROCESS.caller(thread) == Caller::Program
}

/// Runs Shunt's code only if the caller is a `vfork` child.
pub(crate) fn inside_vfork_child(work: impl FnOnce()) {
    let thread = thread::current();
    if PROCESS.caller(thread) == Caller::VforkChild {
        guarded(thread, |_| work());
    }
}

#[inline(always)]
fn guarded<T>(thread: &Thread, work: impl FnOnce(&Thread) -> T) -> Option<T> {
    // SAFETY: the location is this thread's, always valid, and never borrowed by anyone else.
    let errno = unsafe { &*libc::__errno_location().cast::<Cell<c_int>>() };
    let saved_errno = errno.get();
    thread.enter();
    let result = catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || work(thread),
    ))
    .map_err(recover)
    .ok();
    errno.set(saved_errno);
    thread.leave();
    result
}

#[cold]
fn recover(panic: Box<dyn std::any::Any + Send>) {
    drop(panic);
    // A second panic leaves the sockets to the watcher.
    let _ = catch_unwind(AssertUnwindSafe(|| PROCESS.stop_accelerating(Reason::InternalError)));
}

/// Runs a short call on a tracked socket under its lock; `None` if `fd` is not one.
#[inline(always)]
pub(crate) fn on_socket<T>(fd: c_int, work: impl FnOnce(&mut Locked<'_>) -> T) -> Option<T> {
    if !DESCRIPTORS.is_tracked(fd) {
        return None;
    }
    inside_for(fd, |_| PROCESS.lock(fd).map(|mut socket| work(&mut socket))).flatten()
}

/// Hands `fd` back and keeps it on the kernel while `call`, which may block, runs there.
pub(crate) fn on_kernel<T>(fd: c_int, reason: Reason, call: impl FnOnce() -> T) -> T {
    let ticket = on_socket(fd, |socket| socket.stack.enter_kernel_for(socket.id, reason));
    let result = call();
    if let Some(ticket) = ticket {
        finish(ticket, KernelCall::Other);
    }
    result
}

/// Completes a data call: retries it after a handler, or makes it in the kernel if that is its path.
#[inline(always)]
pub(crate) fn settle(
    mut attempt: impl FnMut() -> Option<Outcome>,
    kernel: impl FnOnce() -> isize,
    direction: Direction,
) -> isize {
    loop {
        match attempt() {
            Some(Outcome::Done(result)) => return to_c(result),
            Some(Outcome::Restart) => {}
            Some(Outcome::Kernel(ticket)) => {
                let result = kernel();
                finish(
                    ticket,
                    KernelCall::Transfer { direction, result: from_c(result), messages: 1 },
                );
                return result;
            }
            Some(Outcome::Untracked) | None => return kernel(),
        }
    }
}

#[inline(never)]
pub(crate) fn finish(ticket: Ticket, call: KernelCall) {
    inside(|thread| PROCESS.leave_kernel(thread, ticket, call));
}

/// A result in libc's convention.
#[inline(always)]
pub(crate) fn to_c(result: Result<usize>) -> isize {
    result.map_or_else(fail, |count| count as isize)
}

/// The result of a libc call that has just returned.
#[inline(always)]
pub(crate) fn from_c(result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(errno().clamp(1, 4095)))
}

#[inline(always)]
pub(crate) fn fail(error: Errno) -> isize {
    set_errno(error.raw_os_error());
    -1
}

#[inline(always)]
pub(crate) fn errno() -> c_int {
    // SAFETY: the location is this thread's, and always valid.
    unsafe { *libc::__errno_location() }
}

#[inline(always)]
pub(crate) fn set_errno(value: c_int) {
    // SAFETY: the location is this thread's, and always valid.
    unsafe { *libc::__errno_location() = value }
}
