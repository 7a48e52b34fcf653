//! io_uring's system calls, and liburing's functions, which make those calls without libc.

use std::ffi::{c_int, c_long, c_void};

use shunt_runtime::{IoUrings, Liburing};
use shunt_sys::probe;

use crate::PROCESS;
use crate::enter::inside;
use crate::next::Symbol;

/// On both supported ABIs, the words that a caller did not pass are harmless to read and to pass on.
type Words = [usize; 6];
type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> c_int;

/// Exports functions that tell Shunt of their call, before it and after. liburing may be loaded
/// late, so each is found at its first use.
macro_rules! followed {
    ($($before:ident, $after:ident: $($name:ident)+;)*) => {$($(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_int {
            static NEXT: Symbol = Symbol::new(concat!(stringify!($name), "\0"));
            $before([a, b, c, d, e, f]);
            // SAFETY: liburing gets the caller's arguments untouched.
            let result = unsafe { std::mem::transmute::<*mut c_void, Function>(NEXT.address())(a, b, c, d, e, f) };
            $after([a, b, c, d, e, f], result.into());
            result
        }
    )+)*};
}

// Since Linux 5.11, liburing's functions that only wait submit nothing.
followed! {
    nothing_before, after_setup: io_uring_setup;
    nothing_before, after_init: io_uring_queue_init io_uring_queue_init_params io_uring_queue_init_mem;
    before_enter, nothing_after: io_uring_enter io_uring_enter2;
    before_submit, nothing_after: io_uring_submit io_uring_submit_and_get_events io_uring_submit_and_wait
        io_uring_submit_and_wait_timeout io_uring_submit_and_wait_min_timeout io_uring_submit_and_wait_reg;
    before_register, nothing_after: io_uring_register;
    before_files, nothing_after: io_uring_register_files;
    before_tagged_files, nothing_after: io_uring_register_files_tags;
    before_update, nothing_after: io_uring_register_files_update;
    before_tagged_update, nothing_after: io_uring_register_files_update_tag;
}

fn nothing_before(_: Words) {}

fn nothing_after(_: Words, _: c_long) {}

fn with_rings(work: impl FnOnce(IoUrings<'_>)) {
    inside(|thread| IoUrings::of(&PROCESS, thread).map(work));
}

fn with_liburing(ring: usize, work: impl FnOnce(IoUrings<'_>, &Liburing)) {
    // SAFETY: the structure holds only numbers.
    with_rings(|rings| _ = unsafe { probe::read(ring as *const _) }.map(|ring| work(rings, &ring)));
}

pub(crate) fn after_setup([_, parameters, ..]: Words, result: c_long) {
    // SAFETY: the structure holds only numbers.
    let read = || unsafe { probe::read(parameters as *const _) };
    if result >= 0 {
        with_rings(|rings| _ = read().map(|parameters| rings.created(result as c_int, parameters)));
    }
}

fn after_init([_, ring, ..]: Words, result: c_long) {
    if result >= 0 {
        with_liburing(ring, |rings, ring| rings.created_by_liburing(ring));
    }
}

pub(crate) fn before_enter([fd, count, _, flags, ..]: Words) {
    with_rings(|rings| rings.entering(fd as c_int, count as u32, flags as u32));
}

fn before_submit([ring, ..]: Words) {
    with_liburing(ring, |rings, ring| rings.submitting(ring));
}

pub(crate) fn before_register([fd, opcode, argument, count, ..]: Words) {
    with_rings(|rings| rings.registering(fd as c_int, opcode as u32, argument, count as u32));
}

fn registering_files(list: usize, count: usize) {
    with_rings(|rings| rings.registering_files(list as _, count as u32));
}

fn before_files([_, list, count, ..]: Words) {
    registering_files(list, count);
}

fn before_tagged_files([_, list, _, count, ..]: Words) {
    registering_files(list, count);
}

fn before_update([_, _, list, count, ..]: Words) {
    registering_files(list, count);
}

fn before_tagged_update([_, _, list, _, count, _]: Words) {
    registering_files(list, count);
}
