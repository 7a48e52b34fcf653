//! The start of the process, `fork`, and its end.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use shunt_heap::{Heap, Pool};
use shunt_interpose::sanitizers;
use shunt_runtime::{Caller, ChildKind, Fate, Forking};
use shunt_sys::{Guard, Lock, Pause};

use crate::enter::{contained, inside};
use crate::{PROCESS, creation, hooks, next, thread};

#[global_allocator]
static HEAP: Heap = Heap::new();

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = start;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = end;

/// What the forking thread holds between the fork handlers.
static FORK: Lock<Option<(Forking, Guard<'static, Pool>)>> = Lock::new(None);

unsafe extern "C" {
    fn __cxa_at_quick_exit(function: extern "C" fn(), library: *mut c_void) -> c_int;
}

extern "C" fn start() {
    // SAFETY: the program has not started.
    unsafe { sanitizers::start() };
    next::resolve_all(creation::next::LINKS);
    hooks::resolve_all();
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe {
        libc::pthread_atfork(
            Some(before_fork),
            Some(after_fork_in_parent),
            Some(after_fork_in_child),
        );
        // `quick_exit` runs no destructor, and ends with an `_exit` of libc's own.
        __cxa_at_quick_exit(end, std::ptr::null_mut());
    }
    shunt_signals::start();
    Pause::observe(&((|micros| PROCESS.count_pause(micros)) as fn(u64)));
    let on_rings = &(shunt_signals::follow_rings as fn(bool));
    if inside(|_| PROCESS.start(library_path(), on_rings)) == Some(false) {
        // SAFETY: the user asked for this with SHUNT_STRICT, and the program has not started.
        unsafe { next::_exit(1) }
    }
    inside(|_| PROCESS.take_up_inherited());
    shunt_interpose::raw_calls::settle_loans();
}

fn library_path() -> Option<&'static CStr> {
    // SAFETY: `dladdr` fills in the zeroed record, whose name lives as long as the library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let known = libc::dladdr(start as *const _, &mut found) != 0 && !found.dli_fname.is_null();
        known.then(|| CStr::from_ptr(found.dli_fname))
    }
}

pub(crate) extern "C" fn end() {
    shunt_signals::block_if_dying();
    // The program's handler for a fault inside Shunt may exit while its thread holds any lock.
    if inside(|_| PROCESS.before_exit()).is_none() && PROCESS.has_rings() {
        PROCESS.leave_to_watcher(Fate::Ends);
    }
    shunt_signals::block_if_dying();
}

extern "C" fn before_fork() {
    let thread = thread::current();
    if PROCESS.caller(thread) == Caller::Program {
        thread.enter();
        match contained(|| Forking::begin(&PROCESS)) {
            Some(forking) => *FORK.lock() = Some((forking, HEAP.freeze())),
            None => {
                thread.expect_child(ChildKind::Bare);
                thread.leave();
            }
        }
    }
}

fn after_fork(resume: impl FnOnce(Forking)) {
    let held = FORK.lock().take();
    if let Some((forking, heap)) = held {
        drop(heap);
        // A child that is half set up has nothing to hand back, and must keep out of Shunt.
        if catch_unwind(AssertUnwindSafe(|| resume(forking))).is_err() {
            thread::current().expect_child(ChildKind::Bare);
        }
        thread::current().leave();
    }
}

extern "C" fn after_fork_in_parent() {
    after_fork(drop);
}

extern "C" fn after_fork_in_child() {
    shunt_signals::reset_after_fork();
    after_fork(Forking::finish_in_child);
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn _exit(status: c_int) {
    end();
    // SAFETY: libc gets the caller's argument untouched.
    unsafe { next::_exit(status) }
}

/// glibc ends the first process with an `_exit` of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn daemon(keep_directory: c_int, keep_stdio: c_int) -> c_int {
    end();
    // SAFETY: libc gets the caller's arguments untouched.
    let result = unsafe { next::daemon(keep_directory, keep_stdio) };
    inside(|_| PROCESS.after_daemon(result == 0 && keep_stdio == 0));
    result
}

/// AddressSanitizer's shared runtime refuses to start after another library, in case that replaces
/// `malloc`. Shunt does not.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

hooks::aliases! { _Exit = _exit }
