//! A hidden alternate signal stack for each thread, so that a stack overflow can be caught too.
//!
//! Only a thread itself can install one, so each gets it as it starts. It takes no memory until a
//! signal uses it, and gives way to any stack that the program installs.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use libc::{SS_DISABLE, pthread_key_t, stack_t};
use shunt_sys::{Mapping, Result, raw};

use crate::PROCESS;
use crate::enter::to_c;

/// Far more than Shunt needs, because the program's handlers with `SA_ONSTACK` run on it too.
const SIZE: usize = 256 << 10;
const DISABLED: stack_t = stack_t { ss_sp: ptr::null_mut(), ss_flags: SS_DISABLE, ss_size: 0 };

/// Holds each thread's stack, and frees it when the thread ends.
static KEY: OnceLock<pthread_key_t> = OnceLock::new();

/// A stack that no thread has installed yet. It is one pointer, to fit in a thread-specific key.
pub(crate) struct AlternateStack(NonNull<c_void>);

impl AlternateStack {
    /// Gives the main thread its stack, and lets later threads have theirs.
    pub(crate) fn start() {
        let mut key = 0;
        // SAFETY: the destructor is a function of this library, which is never unloaded.
        if unsafe { libc::pthread_key_create(&mut key, Some(at_thread_exit)) } == 0
            && KEY.set(key).is_ok()
            && let Some(stack) = Self::new()
        {
            stack.install();
        }
    }

    /// `None` if the thread has to do without.
    pub(crate) fn new() -> Option<Self> {
        KEY.get().filter(|_| !PROCESS.is_retired())?;
        let stack = ManuallyDrop::new(Mapping::stack(SIZE).ok()?);
        Some(Self(stack.memory().cast()))
    }

    /// Room for a value at the top of the stack, until it is installed.
    pub(crate) fn scratch<T>(&self) -> *mut T {
        self.0.as_ptr().wrapping_byte_add(SIZE).cast::<T>().wrapping_sub(1)
    }

    /// Makes it the calling thread's for the rest of that thread's life.
    pub(crate) fn install(self) {
        let Some(&key) = KEY.get() else { return };
        // SAFETY: the key is valid, and its destructor takes over the mapping.
        if unsafe { libc::pthread_setspecific(key, self.0.as_ptr()) } == 0 {
            std::mem::forget(self);
            enable_unless_replaced();
        }
    }
}

impl Drop for AlternateStack {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and no thread has it installed.
        let _ = unsafe { raw::syscall(libc::SYS_munmap, [self.0.addr().get(), SIZE]) };
    }
}

unsafe extern "C" fn at_thread_exit(start: *mut c_void) {
    // A seccomp filter may forbid these calls, and a thread that exits in a handler is on the stack.
    let is_unused = !PROCESS.is_retired()
        && exchange(None).is_ok_and(|it| it.ss_sp != start || exchange(Some(&DISABLED)).is_ok());
    if is_unused {
        drop(NonNull::new(start).map(AlternateStack));
    }
}

/// The start of the calling thread's hidden stack.
fn own_stack() -> Option<*mut c_void> {
    // SAFETY: the key is valid.
    Some(unsafe { libc::pthread_getspecific(*KEY.get()?) }).filter(|start| !start.is_null())
}

fn enable_unless_replaced() {
    if let Some(start) = own_stack()
        && exchange(None).is_ok_and(|current| current.ss_flags & SS_DISABLE != 0)
    {
        let _ = exchange(Some(&stack_t { ss_sp: start, ss_flags: 0, ss_size: SIZE }));
    }
}

/// Installs `stack`, if there is one, and returns the previous one.
fn exchange(stack: Option<&stack_t>) -> Result<stack_t> {
    let mut previous = DISABLED;
    let arguments = [stack.map_or(0, |it| ptr::from_ref(it) as usize), &raw mut previous as usize];
    // SAFETY: the kernel reads one record and writes the other, and the stack is unused memory.
    unsafe { raw::syscall(libc::SYS_sigaltstack, arguments) }.map(|_| previous)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sigaltstack(
    stack: *const stack_t,
    previous: *mut stack_t,
) -> c_int {
    // SAFETY: the kernel gets the caller's arguments untouched, and has checked them if it succeeds.
    unsafe {
        let result = raw::syscall(libc::SYS_sigaltstack, [stack as usize, previous as usize]);
        if result.is_ok() {
            if let Some(previous) = previous.as_mut().filter(|it| Some(it.ss_sp) == own_stack()) {
                *previous = DISABLED;
            }
            if !stack.is_null() {
                enable_unless_replaced();
            }
        }
        to_c(result) as c_int
    }
}
