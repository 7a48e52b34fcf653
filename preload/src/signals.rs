//! Installing signal handlers and alternate signal stacks.

use std::ffi::c_int;

use libc::{sighandler_t, stack_t};
use shunt_signals::install_then_wrap;

use crate::enter::to_c;
use crate::next;

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sigaction(
    signal: c_int,
    action: *const libc::sigaction,
    previous: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { shunt_signals::sigaction(signal, action, previous) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: libc gets the caller's arguments untouched.
    install_then_wrap(signal, handler, || unsafe { next::signal(signal, handler) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: libc gets the caller's arguments untouched.
    install_then_wrap(signal, handler, || unsafe { next::sysv_signal(signal, handler) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: libc gets the caller's arguments untouched.
    install_then_wrap(signal, handler, || unsafe { next::sigset(signal, handler) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sigaltstack(
    stack: *const stack_t,
    previous: *mut stack_t,
) -> c_int {
    // SAFETY: the same contract.
    to_c(unsafe { shunt_signals::sigaltstack(stack, previous) }) as c_int
}

crate::hooks::aliases! { __sigaction = sigaction, bsd_signal = signal, ssignal = signal, __sysv_signal = sysv_signal }
