//! Short-lived processes that share the program's memory, but that the program cannot see.
//!
//! A helper has no exit signal, so only a wait that asks for clones finds it. It runs on a stack of
//! its own, and must touch neither the heap nor thread locals.

use std::arch::asm;
use std::cell::Cell;
use std::ptr;

use crate::{Errno, Mapping, Result, raw, signal};

const STACK_LEN: usize = 32 * 1024;

/// Runs `work` in a helper that also shares the descriptor table, and waits for its result.
///
/// # Safety
/// `work` keeps to the module's rules.
pub(crate) unsafe fn run_sharing_descriptors<T>(work: &dyn Fn() -> T) -> Result<T> {
    struct Job<'a, T> {
        work: &'a dyn Fn() -> T,
        result: Cell<Option<T>>,
    }
    extern "C" fn run<T>(job: &Job<'_, T>) -> ! {
        job.result.set(Some((job.work)()));
        exit()
    }

    if children_enter_another_pid_namespace() {
        return Err(Errno::PERM);
    }
    let stack = Mapping::stack(STACK_LEN + rustix::param::page_size())?;
    let job = Job { work, result: Cell::new(None) };
    let mask = signal::try_set_mask(signal::ALL)?;
    // SAFETY: the stack is unused, signals are blocked, and the caller vouches for the work.
    let cloned = unsafe { clone(libc::CLONE_FILES | libc::CLONE_UNTRACED, &stack, run, &job) };
    if let Ok(pid) = cloned {
        reap(pid);
    }
    signal::set_mask(mask);
    cloned.and_then(|_| job.result.take().ok_or(Errno::CHILD))
}

/// Whether a helper could become a new PID namespace's first process, whose exit would end it.
fn children_enter_another_pid_namespace() -> bool {
    let namespace = |path| rustix::fs::stat(path).map(|status| status.st_ino).ok();
    namespace(c"/proc/thread-self/ns/pid") != namespace(c"/proc/thread-self/ns/pid_for_children")
}

/// Waits for the end of a helper that has no exit signal.
pub fn reap(pid: usize) {
    // SAFETY: no status or usage is asked for.
    let _ = unsafe { raw::syscall(libc::SYS_wait4, [pid, 0, libc::__WCLONE as usize, 0]) };
}

/// Ends the calling helper.
pub fn exit() -> ! {
    loop {
        // SAFETY: this ends only the calling clone.
        let _ = unsafe { raw::syscall(libc::SYS_exit, [127]) };
    }
}

/// Runs `body` in a new process that shares this memory, and waits until it exits or execs.
///
/// # Safety
/// Nothing else uses `stack`, signals are blocked, and `body` keeps to the module's rules.
pub unsafe fn clone<T>(
    flags: i32,
    stack: &Mapping,
    body: extern "C" fn(&T) -> !,
    argument: &T,
) -> Result<usize> {
    let flags = (flags | libc::CLONE_VM | libc::CLONE_VFORK) as usize;
    let top = stack.as_ptr().wrapping_add(stack.len());
    let result: isize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the child leaves for `body` on its own stack and never comes back to this frame.
    unsafe {
        asm!("syscall", "test rax, rax", "jnz 2f", "xor ebp, ebp", "mov rdi, r13", "call r12", "2:",
            inlateout("rax") libc::SYS_clone as isize => result, in("rdi") flags, in("rsi") top,
            in("r12") body, in("r13") ptr::from_ref(argument), lateout("rcx") _, lateout("r11") _);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the child leaves for `body` on its own stack and never comes back to this frame.
    unsafe {
        asm!("svc 0", "cbnz x0, 2f", "mov x29, xzr", "mov x0, x10", "blr x9", "2:",
            in("x8") libc::SYS_clone, inlateout("x0") flags => result, in("x1") top,
            in("x9") body, in("x10") ptr::from_ref(argument));
    }
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result as i32))
}
