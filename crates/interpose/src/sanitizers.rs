//! Living in a program that was built with AddressSanitizer or ThreadSanitizer.
//!
//! A runtime that is linked statically (clang) intercepts each call before Shunt sees it. A shared
//! one (gcc) comes after Shunt, and so misses the calls that Shunt serves.

use std::ffi::{CStr, c_void};
use std::ops::ControlFlow;

use once_cell::race::OnceBox;
use shunt_sys::{Switch, Unobserved, raw};

use crate::elf;

/// The functions through which the compiler's code touches Shunt's memory.
const MEMORY_FUNCTIONS: [&CStr; 6] =
    [c"memcpy", c"memmove", c"memset", c"memcmp", c"bcmp", c"strlen"];

/// The functions that turn off and on again the checks for leaks, racing reads and racing writes.
const CHECKS: [[&CStr; 2]; 3] = [
    [c"__lsan_disable", c"__lsan_enable"],
    [c"AnnotateIgnoreReadsBegin", c"AnnotateIgnoreReadsEnd"],
    [c"AnnotateIgnoreWritesBegin", c"AnnotateIgnoreWritesEnd"],
];

/// ThreadSanitizer's functions for saying that one thread's work happens before another's.
struct Annotations {
    release: unsafe extern "C" fn(*const c_void),
    acquire: unsafe extern "C" fn(*const c_void),
}

static ANNOTATIONS: OnceBox<Annotations> = OnceBox::new();

/// Looks for a sanitizer's runtime, and adapts to it.
///
/// # Safety
/// No thread has entered Shunt and not left.
pub unsafe fn start() {
    // SAFETY: the name is a C string, and nothing new is loaded.
    let libc = unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    // A static runtime may export nothing but its interceptors, so they are what shows it.
    let is_intercepted = find(libc::RTLD_DEFAULT, c"memcpy") != find(libc, c"memcpy");
    if !is_intercepted {
        return;
    }
    let switches = CHECKS.into_iter().filter_map(|[off, on]| {
        let addresses = [find(libc::RTLD_DEFAULT, off)?, find(libc::RTLD_DEFAULT, on)?];
        // SAFETY: each has this type, or takes no arguments, which both ABIs then ignore.
        Some(addresses.map(|it| unsafe { std::mem::transmute::<usize, Switch>(it) }))
    });
    // SAFETY: they count their calls for each thread, and the program has not started.
    unsafe { Unobserved::set_checks(switches.collect()) };
    // AddressSanitizer's shared runtime checks the program's buffers when Shunt copies them.
    if find(libc::RTLD_NEXT, c"__asan_init").is_none() {
        bypass_memory_interceptors(libc);
    }
    let annotations = [c"__tsan_release", c"__tsan_acquire"].map(|it| find(libc::RTLD_NEXT, it));
    if let [Some(release), Some(acquire)] = annotations {
        type Annotation = unsafe extern "C" fn(*const c_void);
        // SAFETY: both functions have this type (sanitizer/tsan_interface.h).
        let [release, acquire] =
            [release, acquire].map(|it| unsafe { std::mem::transmute::<usize, Annotation>(it) });
        ANNOTATIONS.get_or_init(|| Box::new(Annotations { release, acquire }));
    }
}

/// Whether ThreadSanitizer misses the calls that Shunt serves, and must be told of them.
#[inline(always)]
pub fn is_annotating() -> bool {
    ANNOTATIONS.get().is_some()
}

/// What this thread has done happens before each later [`acquire`], as a send or an `epoll_ctl`
/// does before the receive or the event that it leads to.
#[inline(always)]
pub fn release() {
    if is_annotating() {
        annotate(|annotations| annotations.release);
    }
}

/// See [`release`].
#[inline(always)]
pub fn acquire() {
    if is_annotating() {
        annotate(|annotations| annotations.acquire);
    }
}

#[cold]
#[inline(never)]
fn annotate(choose: fn(&Annotations) -> unsafe extern "C" fn(*const c_void)) {
    if let Some(annotations) = ANNOTATIONS.get() {
        // SAFETY: the address only names the event. The sanitizer too has one for all sockets.
        unsafe { choose(annotations)(std::ptr::from_ref(annotations).cast()) }
    }
}

/// Binds this library's calls of [`MEMORY_FUNCTIONS`] to libc. ThreadSanitizer cannot see Shunt's
/// locks, so its own versions would report each copy that two threads make in turn as a race.
fn bypass_memory_interceptors(libc: *mut c_void) -> Option<()> {
    let mut table = None;
    elf::each_object(|object| {
        table = object.segment_at(start as *const () as usize).and(object.relocated_span());
        if table.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    let table = table?;
    let bindings =
        MEMORY_FUNCTIONS.map(|name| find(libc::RTLD_DEFAULT, name).zip(find(libc, name)));

    // SAFETY: it only reads the auxiliary vector.
    let page = unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize;
    // The loader leaves a last, partial page writable.
    let (first, end) = (table.start & !(page - 1), table.end & !(page - 1));
    // SAFETY: the pages stay readable.
    let protect = |access: i32| unsafe {
        raw::syscall(libc::SYS_mprotect, [first, end - first, access as usize]).ok()
    };
    protect(libc::PROT_READ | libc::PROT_WRITE)?;
    let words = table.start.next_multiple_of(size_of::<usize>())..table.end;
    for word in words.step_by(size_of::<usize>()).map(|address| address as *mut usize) {
        // SAFETY: the word is writable for now, and each function replaces one of the same type.
        unsafe {
            if let Some((_, own)) = bindings.iter().flatten().find(|(bound, _)| *bound == *word) {
                word.write_volatile(*own);
            }
        }
    }
    protect(libc::PROT_READ).map(drop)
}

/// The address of a function. Leaves no error for the program's `dlerror`.
fn find(scope: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the name is a C string, and the scope is a handle or one of the two special ones.
    let address = unsafe { libc::dlsym(scope, name.as_ptr()) };
    if address.is_null() {
        // SAFETY: it takes no arguments.
        unsafe { libc::dlerror() };
    }
    Some(address as usize).filter(|&address| address != 0)
}
