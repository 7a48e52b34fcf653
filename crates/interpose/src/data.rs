//! The one way in for every call that sends or receives.

use std::ffi::c_int;

use libc::msghdr;
use shunt_runtime::{
    Direction, FastPath, KernelCall, Outcome, SendRequest, SocketHandle, Thread, Transfer,
};
use shunt_sys::{Errno, Unobserved, option, raw};

use crate::enter::{admit, fail, finish, from_c, inside, to_c, visible};
use crate::{DESCRIPTORS, PROCESS, allowed, sanitizers, thread};

/// Makes a data call on `fd`, and returns its result in libc's convention. `request` describes the
/// call anew for each attempt. `kernel` makes it as the program did, if that turns out to be its path.
#[inline(always)]
pub fn data_call<T: Transfer>(
    fd: c_int,
    request: impl Fn() -> T + Copy,
    kernel: impl Fn() -> isize + Copy,
) -> isize {
    data_call_by(fd, fast_path_of(request), request, kernel)
}

/// The fast path of the request that `request` makes.
#[inline(always)]
pub fn fast_path_of<T: Transfer>(request: impl FnOnce() -> T) -> impl Attempt {
    #[inline(always)]
    move |socket: &mut SocketHandle<'_>| request().fast_path(socket)
}

/// One try at a call's fast path.
pub trait Attempt: FnOnce(&mut SocketHandle<'_>) -> FastPath {}

impl<F: FnOnce(&mut SocketHandle<'_>) -> FastPath> Attempt for F {}

/// As [`data_call`], for a call whose fast path can do without parts of the request.
#[inline(always)]
pub fn data_call_by<T: Transfer>(
    fd: c_int,
    fast_path: impl Attempt,
    request: impl Fn() -> T + Copy,
    kernel: impl Fn() -> isize + Copy,
) -> isize {
    let mut outcome = Outcome::Restart;
    // Telling a sanitizer of the call is left to `complete`.
    if !Unobserved::is_needed() {
        match attempt(fd, (fast_path, request), false, &mut outcome) {
            FastPath::Done(len) => return len as isize,
            FastPath::WouldBlock => return fail(Errno::AGAIN),
            _ => {}
        }
    }
    shunt_sys::cold_path();
    match outcome {
        Outcome::Done(result) => to_c(result),
        // Only these copies need addresses, so the arguments can stay in registers.
        _ => complete(outcome, fd, &{ request }, &{ kernel }),
    }
}

/// Enters Shunt for [`Process::transfer`](shunt_runtime::Process::transfer).
#[inline(always)]
fn attempt<T: Transfer>(
    fd: c_int,
    call: (impl Attempt, impl FnOnce() -> T),
    is_retry: bool,
    outcome: &mut Outcome,
) -> FastPath {
    let thread = thread::current();
    if thread.is_unusual() && !admit(thread, fd, T::IS_CANCELLATION_POINT) {
        *outcome = Outcome::Untracked;
        return FastPath::Declined;
    }
    thread.enter();
    let unobserved = is_retry.then(Unobserved::begin);
    let moved = PROCESS.transfer(thread, fd, call, is_retry, outcome);
    drop(unobserved);
    // Each arm leaves by itself, so that the usual one need not test for a result again.
    match moved {
        FastPath::Done(_) => thread.leave(),
        FastPath::WouldBlock => thread.leave(),
        _ => leave_slowly(thread),
    }
    moved
}

#[cold]
#[inline(never)]
pub(crate) fn leave_slowly(thread: &Thread) {
    thread.leave();
}

#[inline(never)]
fn attempt_again<T: Transfer>(fd: c_int, request: &dyn Fn() -> T) -> Outcome {
    if T::DIRECTION == Direction::Send {
        sanitizers::release();
    }
    let mut outcome = Outcome::Restart;
    let moved = attempt(fd, (fast_path_of(request), request), true, &mut outcome);
    if matches!(outcome, Outcome::Untracked)
        && DESCRIPTORS.is_loan(fd)
        && inside(|_| PROCESS.take_up_loan(fd)).is_some()
    {
        outcome = Outcome::Restart;
    }
    if T::DIRECTION == Direction::Receive {
        sanitizers::acquire();
    }
    match moved {
        FastPath::Done(len) => Outcome::Done(Ok(len)),
        FastPath::WouldBlock => Outcome::Done(Err(Errno::AGAIN)),
        _ => outcome,
    }
}

/// Tries again after a signal handler or a held lock, or makes the call in the kernel.
#[cold]
#[inline(never)]
fn complete<T: Transfer>(
    mut outcome: Outcome,
    fd: c_int,
    request: &dyn Fn() -> T,
    kernel: &dyn Fn() -> isize,
) -> isize {
    if matches!(outcome, Outcome::Restart)
        && let Some(returned) =
            allowed::transfer(fd, T::DIRECTION, || request().is_allowable(), kernel)
    {
        return returned;
    }
    loop {
        match outcome {
            Outcome::Done(result) => return to_c(result),
            Outcome::Restart => outcome = attempt_again(fd, request),
            Outcome::Kernel(ticket) => {
                let (direction, returned) = (T::DIRECTION, kernel());
                finish(
                    ticket,
                    KernelCall::Transfer { direction, result: from_c(returned), messages: 1 },
                );
                return returned;
            }
            Outcome::Untracked => return kernel(),
        }
    }
}

/// As [`data_call`], for a send that may be a dummy. The kernel would ignore that flag, and really
/// send, so a dummy on an Internet socket that Shunt does not track ends here.
#[inline(always)]
pub fn transmit<'a>(
    fd: c_int,
    request: impl Fn() -> SendRequest<'a> + Copy,
    kernel: impl Fn() -> isize + Copy,
) -> isize {
    transmit_by(fd, fast_path_of(request), request, kernel)
}

/// As [`transmit`], in the way of [`data_call_by`].
#[inline(always)]
pub fn transmit_by<'a>(
    fd: c_int,
    fast_path: impl Attempt,
    request: impl Fn() -> SendRequest<'a> + Copy,
    kernel: impl Fn() -> isize + Copy,
) -> isize {
    data_call_by(fd, fast_path, request, move || match request().dummy_len() {
        Some(len) if is_internet_socket(fd) => len as isize,
        _ => kernel(),
    })
}

#[cold]
pub(crate) fn is_internet_socket(fd: c_int) -> bool {
    let domain = option::get(raw::program_fd(visible(fd)), libc::SOL_SOCKET, libc::SO_DOMAIN);
    matches!(domain, Ok(libc::AF_INET | libc::AF_INET6))
}

/// Gives up the sockets that `message` passes with `SCM_RIGHTS`: their new holder is out of sight.
///
/// # Safety
/// As for sendmsg(2).
#[inline(always)]
pub unsafe fn export_passed_descriptors(fd: c_int, message: &msghdr) {
    if message.msg_controllen != 0 && (!DESCRIPTORS.is_tracked(fd) || DESCRIPTORS.is_loan(fd)) {
        // SAFETY: the caller vouches for the control messages.
        inside(|_| PROCESS.export_passed(&unsafe { SendRequest::from_message(message, 0) }));
    }
}
