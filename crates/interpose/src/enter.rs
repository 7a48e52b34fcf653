//! Crossing between the program and Shunt: signals, cancellation, panics and `errno`.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use shunt_runtime::{
    Caller, Direction, KernelCall, Reason, RuleChanges, SocketHandle, Thread, Ticket,
};
use shunt_sys::panics::Panic;
use shunt_sys::{Errno, Pause, Result, Unobserved, hidden, keeping_errno};

pub use crate::sanitizers;
use crate::{DESCRIPTORS, PROCESS, next, thread};

/// The kernel's `MAX_ERRNO`.
const LAST_ERRNO: c_int = 4095;

/// Whether a call on `fd` can go straight to libc: it is surely neither tracked nor Shunt's own.
#[inline(always)]
pub fn is_plain(fd: c_int) -> bool {
    !DESCRIPTORS.is_tracked(fd) && !hidden::may_contain(fd)
}

/// Whether `fd` is Shunt's own, and so must look closed to this caller.
#[inline(always)]
pub fn is_hidden(fd: c_int) -> bool {
    hidden::contains(fd) && inside(|_| ()).is_some()
}

/// The number to give libc for `fd`. One of Shunt's own becomes one that is never open, so the
/// call fails as it would have without Shunt.
#[inline(always)]
pub fn visible(fd: c_int) -> c_int {
    if is_hidden(fd) { c_int::MAX } else { fd }
}

/// Runs Shunt's code. `None` means that the call is libc's to make after all.
#[inline(always)]
pub fn inside<T>(work: impl FnOnce(&Thread) -> T) -> Option<T> {
    let thread = thread::current();
    if (thread.is_unusual() || DESCRIPTORS.is_wiped()) && PROCESS.caller(thread) != Caller::Program
    {
        return None;
    }
    guarded(thread, work)
}

/// As [`inside`], for a call that uses `fd` and so concerns the parent of a `vfork` child.
#[inline(always)]
pub fn inside_for<T>(fd: c_int, work: impl FnOnce(&Thread) -> T) -> Option<T> {
    let thread = thread::current();
    if thread.is_unusual() && !admit(thread, fd, false) {
        return None;
    }
    guarded(thread, work)
}

/// As [`inside_for`], at a cancellation point.
#[inline(always)]
pub fn inside_cancellable<T>(fd: c_int, work: impl FnOnce(&Thread) -> T) -> Option<T> {
    let thread = thread::current();
    if thread.is_unusual() && !admit(thread, fd, true) {
        return None;
    }
    guarded(thread, work)
}

/// Whether the caller is the program. For a `vfork` child, it first leaves `fd` to the kernel.
#[cold]
pub(crate) fn admit(thread: &Thread, fd: c_int, is_cancellation_point: bool) -> bool {
    inside_vfork_child(|| PROCESS.export_from_vfork_child(fd));
    let is_program = PROCESS.caller(thread) == Caller::Program;
    if is_program && is_cancellation_point && PROCESS.cancellers().take_request(thread) {
        // SAFETY: no frame between here and the program has anything to drop.
        unsafe { next::pthread_testcancel() };
    }
    is_program
}

/// Runs Shunt's code only if the caller is a `vfork` child.
pub fn inside_vfork_child(work: impl FnOnce()) {
    let thread = thread::current();
    if PROCESS.caller(thread) == Caller::VforkChild {
        guarded(thread, |_| work());
    }
}

#[inline(always)]
fn guarded<T>(thread: &Thread, work: impl FnOnce(&Thread) -> T) -> Option<T> {
    thread.enter();
    let unobserved = Unobserved::begin();
    let result = keeping_errno(
        #[inline(always)]
        || {
            contained(
                #[inline(always)]
                || work(thread),
            )
        },
    );
    drop(unobserved);
    thread.leave();
    result
}

/// `None` after a panic.
#[inline(always)]
pub fn contained<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(recover).ok()
}

#[cold]
fn recover(panic: Panic) -> Option<usize> {
    PROCESS.recover(panic)
}

/// Runs a short call on a tracked socket under its lock; `None` if `fd` is not one.
#[inline(always)]
pub fn on_socket<T>(fd: c_int, work: impl FnOnce(SocketHandle<'_>) -> T) -> Option<T> {
    on_socket_after(fd, |_| RuleChanges::default(), work)
}

/// As [`on_socket`], once a slow device has removed the rules that `start` says must be gone.
#[inline(always)]
pub fn on_socket_after<T>(
    fd: c_int,
    start: impl FnOnce(SocketHandle<'_>) -> RuleChanges,
    work: impl FnOnce(SocketHandle<'_>) -> T,
) -> Option<T> {
    if !DESCRIPTORS.is_tracked(fd) {
        return None;
    }
    inside_for(fd, |_| {
        let mut socket = PROCESS.lock_after_changes(|| PROCESS.stacks().lock(fd), start)?;
        let _pause = socket.handle().is_adopted().then(Pause::begin);
        Some(work(socket.handle()))
    })
    .flatten()
}

/// Lets a slow device make the changes to its rules that `start` asks for.
pub fn change_rules(fd: c_int, start: impl FnOnce(SocketHandle<'_>) -> RuleChanges) {
    if DESCRIPTORS.is_tracked(fd) {
        inside_for(fd, |_| PROCESS.change_rules(fd, start));
    }
}

/// Hands `fd` back and keeps it on the kernel while `call`, which may block, runs there.
pub fn on_kernel<T>(fd: c_int, reason: Reason, call: impl FnOnce() -> T) -> T {
    on_kernel_as(fd, reason, call, |_| KernelCall::Other)
}

/// As [`on_kernel`], for a call that returns how many bytes it has spliced.
pub fn splice_on_kernel(fd: c_int, direction: Direction, call: impl FnOnce() -> isize) -> isize {
    on_kernel_as(fd, Reason::Splice, call, |&moved| match usize::try_from(moved) {
        Ok(len) => KernelCall::Transfer { direction, result: Ok(len), messages: 1 },
        // The error may be the other descriptor's.
        Err(_) => KernelCall::Other,
    })
}

fn on_kernel_as<T>(
    fd: c_int,
    reason: Reason,
    call: impl FnOnce() -> T,
    describe: impl FnOnce(&T) -> KernelCall,
) -> T {
    let vacate = |mut socket: SocketHandle<'_>| socket.vacate_rings_to_call(reason);
    let ticket = on_socket_after(fd, vacate, |mut socket| {
        socket.hand_back(reason);
        socket.enter_kernel()
    });
    let result = call();
    if let Some(ticket) = ticket {
        finish(ticket, describe(&result));
    }
    result
}

/// Reports the end of a call that the kernel has made.
#[inline(never)]
pub fn finish(ticket: Ticket, call: KernelCall) {
    inside(|thread| PROCESS.leave_kernel(thread, ticket, call));
}

/// A result in libc's convention.
#[inline(always)]
pub fn to_c(result: Result<usize>) -> isize {
    result.map_or_else(fail, |count| count as isize)
}

/// The result of a libc call that has just returned.
#[inline(always)]
pub fn from_c(result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(errno().clamp(1, LAST_ERRNO)))
}

/// Fails in libc's convention.
#[inline(always)]
pub fn fail(error: Errno) -> isize {
    set_errno(error.raw_os_error());
    -1
}

/// The calling thread's `errno`.
#[inline(always)]
pub fn errno() -> c_int {
    // SAFETY: the location is this thread's, and always valid.
    unsafe { *libc::__errno_location() }
}

/// Sets the calling thread's `errno`.
#[inline(always)]
pub fn set_errno(value: c_int) {
    // SAFETY: the location is this thread's, and always valid.
    unsafe { *libc::__errno_location() = value }
}
