//! Calls that a socket's [allowance](shunt_runtime::Allowance) sends straight to libc.

use std::ffi::c_int;

use libc::pollfd;
use shunt_runtime::{AllowedCall, Direction};
use shunt_sys::Unobserved;

use crate::enter::from_c;
use crate::{DESCRIPTORS, PROCESS, thread};

/// `is_plain` says whether the call needs nothing of Shunt but to be counted.
#[inline(always)]
fn begin(fd: c_int, is_plain: impl FnOnce() -> bool) -> Option<AllowedCall<'static>> {
    DESCRIPTORS.begin_allowed_call(fd, || {
        !thread::current().is_unusual() && !Unobserved::is_needed() && is_plain()
    })
}

/// Runs `count` with signal handlers deferred.
#[inline(always)]
fn uninterrupted(count: impl FnOnce()) {
    let thread = thread::current();
    thread.enter();
    count();
    thread.leave();
}

/// Makes a send or a receive by calling `kernel`, if that is allowed.
#[inline(always)]
pub(crate) fn transfer(
    fd: c_int,
    direction: Direction,
    is_plain: impl FnOnce() -> bool,
    kernel: impl FnOnce() -> isize,
) -> Option<isize> {
    let call = begin(fd, is_plain)?;
    let returned = kernel();
    let result = from_c(returned);
    uninterrupted(|| call.end_transfer(direction, result));
    Some(returned)
}

/// Makes a `poll` by calling `kernel`, if only one of its entries is tracked and that allows it.
#[inline(always)]
pub fn poll(entries: &[pollfd], kernel: impl FnOnce() -> c_int) -> Option<c_int> {
    let mut tracked = entries.iter().map(|it| it.fd).filter(|&fd| DESCRIPTORS.is_tracked(fd));
    let call = begin(tracked.next()?, || tracked.next().is_none())?;
    let returned = kernel();
    uninterrupted(|| PROCESS.end_allowed_poll(call, usize::try_from(returned).ok()));
    Some(returned)
}
