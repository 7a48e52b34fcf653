//! Calls by which the program claims descriptor numbers: a `dup2`, or a change of its limit.

use std::ffi::{c_int, c_uint};

use libc::{pid_t, rlimit};
use shunt_runtime::Confinement;
use shunt_runtime::log::standard_error;
use shunt_sys::probe;

use crate::enter::{from_c, inside, to_c};
use crate::{PROCESS, next};

/// Makes the `dup2` or `dup3` onto `target` that `kernel` stands for.
pub(crate) fn copy_onto(target: c_int, kernel: impl Fn() -> c_int) -> c_int {
    let result = inside(|_| PROCESS.take_free_number(target, || from_c(kernel() as isize)))
        .flatten()
        .map_or_else(&kernel, |result| to_c(result) as c_int);
    if result == libc::STDERR_FILENO {
        inside(|_| standard_error::replaced());
    }
    result
}

/// Takes note of what `freopen` has returned, and passes it on.
///
/// # Safety
/// `stream` is null or valid.
pub(crate) unsafe fn reopened(stream: *mut libc::FILE) -> *mut libc::FILE {
    unsafe extern "C" {
        static stderr: *mut libc::FILE;
    }
    // SAFETY: libc defines the variable, and the caller vouches for the stream.
    if unsafe {
        !stream.is_null() && stream == stderr && libc::fileno(stream) == libc::STDERR_FILENO
    } {
        inside(|_| standard_error::reopened());
    }
    stream
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn prlimit(
    process: pid_t,
    resource: c_uint,
    new: *const rlimit,
    old: *mut rlimit,
) -> c_int {
    let (a, b, c, d) = (process as usize, resource as usize, new as usize, old as usize);
    if resource == libc::RLIMIT_NPROC && process == 0 {
        inside(|_| {
            // SAFETY: any bytes are a limit.
            if let Some(limit) = unsafe { probe::read(new) } {
                Confinement::of(&PROCESS).before_process_limit(limit.rlim_cur);
            }
        });
    }
    // SAFETY: the kernel gets the caller's arguments untouched, as from libc's function.
    let result = unsafe { next::syscall(libc::SYS_prlimit64, a, b, c, d, 0, 0) } as c_int;
    // If the process was another, nothing will turn out to need moving.
    if result == 0 && resource == libc::RLIMIT_NOFILE && !new.is_null() {
        inside(|_| PROCESS.descriptor_limit_changed());
    }
    result
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn setrlimit(resource: c_uint, new: *const rlimit) -> c_int {
    // SAFETY: the same contract. libc makes this call too.
    unsafe { prlimit(0, resource, new, std::ptr::null_mut()) }
}

crate::hooks::aliases! { setrlimit64 = setrlimit, prlimit64 = prlimit }
