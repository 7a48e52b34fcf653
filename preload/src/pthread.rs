//! Starting and cancelling threads.

use std::ffi::{c_int, c_void};

use libc::{pthread_attr_t, pthread_t};
use shunt_runtime::{Caller, ChildKind};

use crate::signals::AlternateStack;
use crate::{PROCESS, next, thread};

pub(crate) type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
type Start = (Routine, *mut c_void);

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pthread_create(
    id: *mut pthread_t,
    attributes: *const pthread_attr_t,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    crate::go::before_starting_thread(routine as usize);
    // SAFETY: libc gets the caller's arguments, or a routine that passes them on.
    unsafe {
        let create = |routine, argument| next::pthread_create(id, attributes, routine, argument);
        match PROCESS.caller(thread::current()) {
            Caller::Program => create_with_alternate_stack((routine, argument), create),
            Caller::BareChild => create_in_bare_child((routine, argument), create),
            Caller::Shunt | Caller::VforkChild => create(routine, argument),
        }
    }
}

/// The start is passed on the new stack, since a sanitizer's `free` may not run this early.
unsafe fn create_with_alternate_stack(
    start: Start,
    create: impl FnOnce(Routine, *mut c_void) -> c_int,
) -> c_int {
    let Some(stack) = AlternateStack::new() else { return create(start.0, start.1) };
    let place = stack.scratch::<(AlternateStack, Start)>();
    // SAFETY: the place is unused, and either the new thread or this one takes the value out of it.
    unsafe {
        place.write((stack, start));
        let result = create(start_with_alternate_stack, place.cast());
        if result != 0 {
            drop(place.read());
        }
        result
    }
}

unsafe extern "C-unwind" fn start_with_alternate_stack(place: *mut c_void) -> *mut c_void {
    // SAFETY: the creator filled the place in, and gave it up to this thread.
    unsafe {
        let (stack, (routine, argument)) = place.cast::<(AlternateStack, Start)>().read();
        stack.install();
        routine(argument)
    }
}

/// A child for which no fork handler ran has none of Shunt's mappings, so its threads stay out too.
unsafe fn create_in_bare_child(
    (routine, argument): Start,
    create: impl FnOnce(Routine, *mut c_void) -> c_int,
) -> c_int {
    // SAFETY: either the new thread or this one frees the block. It is from libc's heap because
    // Shunt's may have been locked when this process was made.
    unsafe {
        let start = libc::malloc(size_of::<Start>());
        if start.is_null() {
            return libc::EAGAIN;
        }
        start.cast::<Start>().write((routine, argument));
        let result = create(start_in_bare_child, start);
        if result != 0 {
            libc::free(start);
        }
        result
    }
}

unsafe extern "C-unwind" fn start_in_bare_child(start: *mut c_void) -> *mut c_void {
    thread::current().expect_child(ChildKind::Bare);
    // SAFETY: `pthread_create` filled the block in, and gave it up to this thread.
    unsafe {
        let (routine, argument) = start.cast::<Start>().read();
        libc::free(start);
        routine(argument)
    }
}

/// glibc interrupts only its own system calls, so a thread that waits in Shunt must be told.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pthread_cancel(target: pthread_t) -> c_int {
    // SAFETY: the caller vouches for the thread, which cannot end of this request before it is made.
    unsafe {
        let cancel = || next::pthread_cancel(target);
        if target == 0 { cancel() } else { PROCESS.cancel(thread::of(target), cancel) }
    }
}
