//! Starting and cancelling threads.

use std::ffi::{c_int, c_void};

use libc::{pthread_attr_t, pthread_t};
use shunt_runtime::{Caller, ChildKind, Thread};

use crate::next::Routine;
use crate::{PROCESS, next, thread};

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pthread_create(
    id: *mut pthread_t,
    attributes: *const pthread_attr_t,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    shunt_interpose::go::before_starting_thread(routine as usize);
    // SAFETY: libc gets the caller's arguments, or a routine that passes them on.
    unsafe {
        let create = |routine, argument| next::pthread_create(id, attributes, routine, argument);
        match PROCESS.caller(thread::current()) {
            Caller::Program => shunt_signals::create_thread((routine, argument), create),
            // Such a child has none of Shunt's mappings, so none of its threads may enter Shunt.
            Caller::BareChild => {
                let keep_out = |thread: &Thread| thread.expect_child(ChildKind::Bare);
                thread::create_prepared(keep_out, (routine, argument), create)
            }
            Caller::Shunt => {
                thread::create_prepared(Thread::mark_as_shunts, (routine, argument), create)
            }
            Caller::VforkChild => create(routine, argument),
        }
    }
}

/// glibc interrupts only its own system calls, so a thread that waits in Shunt must be told.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pthread_cancel(target: pthread_t) -> c_int {
    // SAFETY: the caller vouches for the thread, which cannot end of this request before it is made.
    unsafe {
        let cancel = || next::pthread_cancel(target);
        if target == 0 {
            return cancel();
        }
        PROCESS.cancellers().cancel(thread::current(), thread::of(target), cancel)
    }
}
