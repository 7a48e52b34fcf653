//! The one way in for every call that sends or receives.

use std::ffi::c_int;

use shunt_runtime::{Direction, KernelCall, Outcome, Transfer};
use shunt_sys::Unobserved;

use crate::enter::{admit, finish, from_c, to_c};
use crate::{PROCESS, sanitizers, thread};

/// Makes a data call on `fd`, and returns its result in libc's convention. `kernel` makes the call
/// as the program did, if that turns out to be its path.
#[inline(always)]
pub fn data_call<T: Transfer>(fd: c_int, request: &mut T, kernel: impl FnOnce() -> isize) -> isize {
    // Telling a sanitizer of the call is left to `complete`.
    match if Unobserved::is_needed() { Outcome::Restart } else { attempt(fd, request, false) } {
        Outcome::Done(Ok(len)) => len as isize,
        outcome => complete(outcome, fd, request, kernel),
    }
}

#[inline(always)]
fn attempt<T: Transfer>(fd: c_int, request: &mut T, has_sanitizer: bool) -> Outcome {
    let thread = thread::current();
    if thread.is_unusual() && !admit(thread, fd, T::IS_CANCELLATION_POINT) {
        return Outcome::Untracked;
    }
    thread.enter();
    let unobserved = has_sanitizer.then(Unobserved::begin);
    let outcome = PROCESS.transfer(thread, fd, request);
    drop(unobserved);
    thread.leave();
    outcome
}

#[inline(never)]
fn attempt_again<T: Transfer>(fd: c_int, request: &mut T) -> Outcome {
    if T::DIRECTION == Direction::Send {
        sanitizers::release();
    }
    let outcome = attempt(fd, request, true);
    if T::DIRECTION == Direction::Receive {
        sanitizers::acquire();
    }
    outcome
}

/// Reports an error, tries again after a signal handler, or makes the call in the kernel.
#[cold]
#[inline(never)]
fn complete<T: Transfer>(
    mut outcome: Outcome,
    fd: c_int,
    request: &mut T,
    kernel: impl FnOnce() -> isize,
) -> isize {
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
