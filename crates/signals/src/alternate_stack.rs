//! A hidden alternate signal stack for each thread, so that a stack overflow can be caught too.
//!
//! Only a thread itself can install one, so each gets it as it starts. It takes no memory until a
//! signal uses it, and gives way to any stack that the program installs.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use libc::{SS_DISABLE, pthread_key_t, stack_t};
use shunt_interpose::PROCESS;
use shunt_interpose::next::Routine;
use shunt_sys::{Mapping, Result, raw};

/// Far more than Shunt needs, because the program's handlers with `SA_ONSTACK` run on it too.
const SIZE: usize = 256 << 10;
const DISABLED: stack_t = stack_t { ss_sp: ptr::null_mut(), ss_flags: SS_DISABLE, ss_size: 0 };

type Start = (Routine, *mut c_void);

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
    fn new() -> Option<Self> {
        KEY.get().filter(|_| !PROCESS.is_retired())?;
        let stack = ManuallyDrop::new(Mapping::stack(SIZE).ok()?);
        Some(Self(stack.memory().cast()))
    }

    /// Room for a value at the top of the stack, until it is installed.
    fn scratch<T>(&self) -> *mut T {
        self.0.as_ptr().wrapping_byte_add(SIZE).cast::<T>().wrapping_sub(1)
    }

    /// Makes it the calling thread's for the rest of that thread's life.
    fn install(self) {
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

/// Has `create` start a thread that installs a hidden stack, and then runs `start`.
///
/// # Safety
/// `create` runs the routine that it is given once if it returns 0, and otherwise never.
pub unsafe fn create_thread(
    start: Start,
    create: impl FnOnce(Routine, *mut c_void) -> c_int,
) -> c_int {
    let Some(stack) = AlternateStack::new() else { return create(start.0, start.1) };
    // The start is passed on the new stack, since a sanitizer's `free` may not run this early.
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

/// Serves `sigaltstack`, which never shows the hidden stack.
///
/// # Safety
/// As for sigaltstack(2).
pub unsafe fn sigaltstack(stack: *const stack_t, previous: *mut stack_t) -> Result<usize> {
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
        result
    }
}
