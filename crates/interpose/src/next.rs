//! The functions that Shunt's symbols hide: usually libc's.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libc::{
    FILE, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pollfd, pthread_t,
    sighandler_t, sigset_t, sockaddr, socklen_t, timespec, timeval, uid_t,
};

use crate::chain::Link;
use crate::{creation, elf, libc_table};

/// A thread's start routine.
pub type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

/// Exports a symbol that jumps to libc if the test holds, and else to a function of the same type.
/// That function is never inlined, so a descriptor that is not Shunt's pays for nothing but the test.
#[macro_export]
macro_rules! gate {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty, libc if $test:expr, else $other:ident) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            #[inline(never)]
            unsafe extern "C-unwind" fn apart($($argument: $type),*) -> $result {
                // SAFETY: the same contract.
                unsafe { $other($($argument),*) }
            }
            // SAFETY: the caller vouches for the arguments, which go on untouched.
            unsafe { if $test { $crate::next::$name($($argument),*) } else { apart($($argument),*) } }
        }
    };
}
pub use gate;

/// A function's address, found on first use.
pub struct Symbol {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    /// A function that has not been looked up yet.
    pub const fn new(name_with_nul: &'static str) -> Self {
        Self::with_fallback(name_with_nul, ptr::null_mut())
    }

    /// `fallback` is its address until it has been resolved.
    pub const fn with_fallback(name_with_nul: &'static str, fallback: *mut c_void) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else {
            panic!("not a C string")
        };
        Self { name, address: AtomicPtr::new(fallback) }
    }

    pub(crate) fn name(&self) -> &'static CStr {
        self.name
    }

    /// Its address, or its fallback.
    #[inline(always)]
    pub fn current(&self) -> *mut c_void {
        self.address.load(Relaxed)
    }

    pub(crate) fn set_address(&self, address: *mut c_void) {
        self.address.store(address, Relaxed);
    }

    /// Its address, looked up if need be.
    #[inline(always)]
    pub fn address(&self) -> *mut c_void {
        let address = self.current();
        if address.is_null() { self.resolve() } else { address }
    }

    /// Looks it up. A function that is missing fails with `ENOSYS`.
    #[cold]
    pub fn resolve(&self) -> *mut c_void {
        extern "C" fn missing() -> isize {
            crate::enter::fail(shunt_sys::Errno::NOSYS)
        }
        let saved_errno = crate::enter::errno();
        let mut found = libc_table::next_definition(self.name)
            // SAFETY: the name is a C string.
            .unwrap_or_else(|| unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) });
        // `RTLD_NEXT` misses what `dlopen` loaded, and what came before this library.
        if found.is_null() {
            let mut libraries = elf::others_defining(self.name).into_iter();
            found = libraries.find_map(|it| self.find_in(&it)).unwrap_or(found);
        }
        crate::enter::set_errno(saved_errno);
        let address = if found.is_null() { missing as *mut c_void } else { found };
        self.set_address(address);
        address
    }

    /// `None` unless `library` is loaded and has it. Leaves no error for the program's `dlerror`.
    fn find_in(&self, library: &CStr) -> Option<*mut c_void> {
        // SAFETY: both names are C strings, and nothing new is loaded.
        unsafe {
            let loaded = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let found =
                if loaded.is_null() { loaded } else { libc::dlsym(loaded, self.name.as_ptr()) };
            libc::dlerror();
            (!found.is_null()).then_some(found)
        }
    }
}

/// Defines a function that calls the next definition of each name, and then the one after `=>`, if
/// any, with the result and the arguments. `LINKS` lists them all.
#[macro_export]
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(; $($extra:ident: $extra_type:ty),*)?) -> $result:ty $(=> $after:path)?;)*) => {
        #[expect(non_upper_case_globals, reason = "named after the functions")]
        mod links {
            use $crate::chain::Link;
            use $crate::stub;
            use $crate::next::Symbol;

            $(pub(super) static $name: Link = Link::new(
                Symbol::with_fallback(concat!(stringify!($name), "\0"), super::unresolved::$name as *mut _),
                stub!($name, enter),
                stub!($name, pass_on),
            );)*
        }

        pub(crate) static LINKS: &[&$crate::chain::Link] = &[$(&links::$name),*];

        /// These serve calls from constructors that run before this library's, so no call needs a test.
        mod unresolved {
            use super::*;

            $(
                #[allow(non_snake_case, reason = "libc's names")]
                pub(super) unsafe extern "C-unwind" fn $name($($argument: $type),* $($(, $extra: $extra_type)*)?) -> $result {
                    links::$name.symbol.resolve();
                    // SAFETY: the caller's contract. On both supported ABIs, variadic words arrive where named ones would.
                    unsafe { super::$name($($argument),* $($(, $extra)*)?) }
                }
            )*
        }

        $(
            /// The next definition of the function of this name.
            ///
            /// # Safety
            /// As for libc's.
            #[inline(always)]
            #[allow(non_snake_case, clippy::too_many_arguments, reason = "libc's names and signatures")]
            pub unsafe fn $name($($argument: $type),* $($(, $extra: $extra_type)*)?) -> $result {
                type Function = $crate::functions!(@type ($($type),*) ($($($extra_type)*)?) $result);
                // SAFETY: the symbol has this signature, and the caller meets its contract.
                unsafe {
                    let function = std::mem::transmute::<*mut std::ffi::c_void, Function>(links::$name.symbol.current());
                    $crate::functions!(@call function($($argument),* $($(, $extra)*)?) $($after)?)
                }
            }
        )*
    };
    (@type ($($type:ty),*) () $result:ty) => { unsafe extern "C-unwind" fn($($type),*) -> $result };
    (@type ($($type:ty),*) ($($variadic:ty)+) $result:ty) => { unsafe extern "C-unwind" fn($($type),*, ...) -> $result };
    (@call $function:ident $arguments:tt) => { $function $arguments };
    (@call $function:ident $arguments:tt $after:path) => {{
        let result = $function $arguments;
        $after(result, $arguments);
        result
    }};
}

/// Finds every function now, since `dlsym` is unsafe in a signal handler or a `vfork` child. Then
/// takes their places in libc's own table. `further` lists the functions that other crates define.
pub fn resolve_all(further: &[&Link]) {
    let links = [LINKS, further].concat();
    links.iter().for_each(|link| _ = link.symbol.resolve());
    libc_table::redirect(&links);
}

// Arguments after a semicolon are variadic.
functions! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int;
    fn listen(fd: c_int, backlog: c_int) -> c_int;
    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int;
    fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int;
    fn shutdown(fd: c_int, how: c_int) -> c_int;
    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int;
    fn fcntl(fd: c_int, command: c_int; argument: usize) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong; argument: usize) -> c_int => creation::after_ioctl;

    fn close(fd: c_int) -> c_int;
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int;
    fn closefrom(first: c_int) -> ();
    fn fclose(stream: *mut FILE) -> c_int;
    fn dup(fd: c_int) -> c_int;
    fn dup2(fd: c_int, target: c_int) -> c_int;
    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int;

    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    fn readv(fd: c_int, vectors: *const iovec, count: c_int) -> isize;
    fn preadv2(fd: c_int, vectors: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> isize;
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize => creation::after_recvmsg;
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int => creation::after_recvmmsg;
    fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize;
    fn writev(fd: c_int, vectors: *const iovec, count: c_int) -> isize;
    fn pwritev2(fd: c_int, vectors: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize;
    fn sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> isize;
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    fn sendfile(fd: c_int, file: c_int, offset: *mut off_t, len: usize) -> isize;
    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: usize, flags: c_uint) -> isize;
    fn __chk_fail() -> ();

    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int;
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn epoll_create(size: c_int) -> c_int;
    fn epoll_create1(flags: c_int) -> c_int;
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int;
    fn epoll_pwait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int;
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int;

    fn sigaction(signal: c_int, action: *const libc::sigaction, previous: *mut libc::sigaction) -> c_int;
    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn pthread_create(id: *mut pthread_t, attributes: *const libc::pthread_attr_t, routine: Routine, argument: *mut c_void) -> c_int;
    fn pthread_cancel(thread: pthread_t) -> c_int;
    fn pthread_testcancel() -> ();

    fn _exit(status: c_int) -> ();
    fn system(command: *const c_char) -> c_int;
    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE;
    fn wordexp(words: *const c_char, expanded: *mut c_void, flags: c_int) -> c_int;
    fn daemon(keep_directory: c_int, keep_stdio: c_int) -> c_int;
    fn setuid(user: uid_t) -> c_int;
    fn seteuid(effective: uid_t) -> c_int;
    fn setreuid(real: uid_t, effective: uid_t) -> c_int;
    fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int;
    fn chroot(path: *const c_char) -> c_int;
    fn capset(header: *mut c_void, data: *const c_void) -> c_int;
    fn setns(fd: c_int, kind: c_int) -> c_int;
    fn unshare(flags: c_int) -> c_int;
    fn freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE;
    fn syscall(number: libc::c_long; a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> libc::c_long;
}
