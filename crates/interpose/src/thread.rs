//! Each thread's state, in initial-exec thread-local storage.
//!
//! Rust's `thread_local!` calls `__tls_get_addr` in a shared library, which costs a dozen
//! instructions, may allocate, and gives no way to reach another thread's copy.

use std::arch::{asm, global_asm};
use std::ffi::{c_int, c_void};

use shunt_runtime::Thread;

use crate::next::Routine;

type Start = (fn(&Thread), Routine, *mut c_void);

global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".balign {align}",
    ".globl shunt_thread",
    ".hidden shunt_thread",
    ".type shunt_thread, %tls_object",
    "shunt_thread:",
    ".zero {size}",
    ".popsection",
    align = const align_of::<Thread>(),
    size = const size_of::<Thread>(),
);

/// The calling thread's state. The reference must not leave this thread.
#[inline(always)]
pub fn current() -> &'static Thread {
    let state: *const Thread;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: adds the variable's offset to the thread pointer.
    unsafe {
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + shunt_thread@GOTTPOFF]",
            out(reg) state, options(pure, nomem, nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: adds the variable's offset to the thread pointer.
    unsafe {
        asm!(
            "mrs {0}, tpidr_el0",
            "adrp {1}, :gottprel:shunt_thread",
            "ldr {1}, [{1}, :gottprel_lo12:shunt_thread]",
            "add {0}, {0}, {1}",
            out(reg) state, out(reg) _, options(pure, nomem, nostack),
        );
    }
    // SAFETY: the storage starts as zeros, which is a valid `Thread`, and lives as long as the thread.
    unsafe { &*state }
}

/// Another thread's state.
///
/// # Safety
/// `thread` is a valid thread ID, and stays one while the reference is used.
pub unsafe fn of<'a>(thread: libc::pthread_t) -> &'a Thread {
    // SAFETY: initial-exec storage lies at the same distance from every thread's control block.
    unsafe {
        let distance =
            (std::ptr::from_ref(current()) as usize).wrapping_sub(libc::pthread_self() as usize);
        &*((thread as usize).wrapping_add(distance) as *const Thread)
    }
}

/// Has `create` start a thread whose state `prepare` sets up, before its routine runs.
///
/// # Safety
/// `create` runs the routine that it is given once if it returns 0, and otherwise never.
pub unsafe fn create_prepared(
    prepare: fn(&Thread),
    (routine, argument): (Routine, *mut c_void),
    create: impl FnOnce(Routine, *mut c_void) -> c_int,
) -> c_int {
    // SAFETY: either the new thread or this one frees the block. It is from libc's heap because
    // Shunt's may be locked for good, in a child for which no fork handler ran.
    unsafe {
        let start = libc::malloc(size_of::<Start>());
        if start.is_null() {
            return libc::EAGAIN;
        }
        start.cast::<Start>().write((prepare, routine, argument));
        let result = create(start_prepared, start);
        if result != 0 {
            libc::free(start);
        }
        result
    }
}

unsafe extern "C-unwind" fn start_prepared(start: *mut c_void) -> *mut c_void {
    // SAFETY: `create_prepared` filled the block in, and gave it up to this thread.
    unsafe {
        let (prepare, routine, argument) = start.cast::<Start>().read();
        prepare(current());
        libc::free(start);
        routine(argument)
    }
}
