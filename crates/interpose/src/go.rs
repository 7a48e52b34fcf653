//! Recognising Go, which makes its system calls without libc, on any socket that C code gives it.

use std::ops::ControlFlow;

use shunt_runtime::Reason;

use crate::PROCESS;
use crate::elf::{self, Object};
use crate::enter::inside;

/// Leaves every socket to the kernel if the thread that is about to run `routine` is Go's.
///
/// Go's runtime starts threads through libc before it runs any Go code, whether it is the program,
/// an archive within it, or a library that is loaded later.
pub fn before_starting_thread(routine: usize) {
    inside(|_| {
        // A child would inherit the loader's lock in the state that it had at the `fork`.
        let no_fork = PROCESS.extension();
        let is_go = is_in_go_object(routine);
        drop(no_fork);
        if is_go {
            PROCESS.stop_accelerating(Reason::RawCalls);
            PROCESS
                .end_if_strict("the program runs Go code, which makes system calls without libc");
        }
    });
}

fn is_in_go_object(address: usize) -> bool {
    let mut found = false;
    elf::each_object(|object| {
        if object.segment_at(address).is_none() {
            return ControlFlow::Continue(());
        }
        found = is_go(&object);
        ControlFlow::Break(())
    });
    found
}

/// A build can omit either sign: the note with its build ID, or the runtime's entry from C.
fn is_go(object: &Object) -> bool {
    object.has_note(c"Go")
        || object.symbols().is_some_and(|table| table.definitions(c"crosscall2").next().is_some())
}
