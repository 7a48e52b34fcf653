//! The libc symbols through which rdma-core reaches the kernel.
//!
//! This library is the last to be preloaded, so it passes other calls straight to the kernel. That
//! avoids `dlsym`, which cannot be called from an allocator's first `mmap`.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::os::fd::IntoRawFd;

use shunt_sys::{Errno, Result, raw};

use crate::mailbox::Mailbox;
use crate::request::Request;

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;
const NETLINK_RDMA: c_int = 20;
const UVERBS_MAJOR: u32 = 231;
const FIRST_MINOR: u32 = 192;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn flush() {
        Mailbox::all().for_each(Mailbox::flush);
    }
    flush
};

/// # Safety
/// As for open(2).
#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    let arguments = [libc::AT_FDCWD as usize, path as usize, flags as usize, mode as usize];
    // SAFETY: the caller's promise.
    c_result(match unsafe { device_number(path) } {
        Some(device) => Mailbox::open(device).map(|fd| fd.into_raw_fd() as usize),
        // SAFETY: the caller's arguments, untouched.
        None => unsafe { raw::syscall(libc::SYS_openat, arguments) },
    }) as c_int
}

/// # Safety
/// As for stat(2).
#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller's promise; the kernel has checked `status` if the call succeeds.
    c_result(unsafe {
        let device = device_number(path);
        let path = if device.is_some() { c"/".as_ptr() } else { path };
        let arguments = [libc::AT_FDCWD as usize, path as usize, status as usize, 0];
        raw::syscall(libc::SYS_newfstatat, arguments)
            .inspect(|_| device.into_iter().for_each(|device| disguise(&mut *status, device)))
    }) as c_int
}

/// # Safety
/// As for fstat(2).
#[unsafe(no_mangle)]
unsafe extern "C" fn fstat(fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: the same contract.
    unsafe { status_of(fd, status) }
}

/// The older form of `fstat`, which some sanitizers' runtimes call.
///
/// # Safety
/// As for fstat(2).
#[unsafe(no_mangle)]
unsafe extern "C" fn __fxstat(_version: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: the same contract.
    unsafe { status_of(fd, status) }
}

/// # Safety
/// As for fstat(2).
unsafe fn status_of(fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller's arguments, untouched.
    let result = unsafe { raw::syscall(libc::SYS_fstat, [fd as usize, status as usize]) };
    c_result(result.inspect(|_| {
        // SAFETY: the kernel has just filled it.
        let status = unsafe { &mut *status };
        if let Some(mailbox) = Mailbox::of_file(status.st_mode, status.st_ino) {
            disguise(status, mailbox.device());
        }
    })) as c_int
}

/// # Safety
/// As for ioctl(2), and the pointers within a verbs command are valid.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, command: c_ulong, argument: *mut c_void) -> c_int {
    let mailbox = if command as u32 == RDMA_VERBS_IOCTL { Mailbox::of(fd) } else { None };
    // SAFETY: the caller's promise.
    c_result(unsafe {
        match mailbox {
            Some(mailbox) => {
                Request::new(argument).and_then(|it| mailbox.submit(fd, it)).map(|()| 0)
            }
            None => {
                raw::syscall(libc::SYS_ioctl, [fd as usize, command as usize, argument as usize])
            }
        }
    }) as c_int
}

/// # Safety
/// As for mmap(2).
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    address: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: libc::off_t,
) -> *mut c_void {
    let arguments =
        [address as usize, len, protection as usize, flags as usize, fd as usize, offset as usize];
    // SAFETY: the caller's arguments, untouched.
    c_result(match unsafe { raw::syscall(libc::SYS_mmap, arguments) } {
        // `mmap` gives this error for a socket, so the descriptor may be one of the stand-in's.
        Err(Errno::NODEV) => {
            Mailbox::of(fd).ok_or(Errno::NODEV).and_then(|mailbox| mailbox.map(offset as u64, len))
        }
        result => result,
    }) as *mut c_void
}

/// libibverbs reads sysfs only if the kernel has no RDMA netlink.
#[unsafe(no_mangle)]
extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    c_result(if (domain, protocol) == (libc::AF_NETLINK, NETLINK_RDMA) {
        Err(Errno::PROTONOSUPPORT)
    } else {
        // SAFETY: the call takes no pointer.
        unsafe {
            raw::syscall(libc::SYS_socket, [domain as usize, kind as usize, protocol as usize])
        }
    }) as c_int
}

/// # Safety
/// `path` is null or a C string.
unsafe fn device_number(path: *const c_char) -> Option<u32> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    let number = path.to_bytes().strip_prefix(b"/dev/infiniband/uverbs")?;
    str::from_utf8(number).ok()?.parse::<u8>().ok().map(u32::from)
}

fn disguise(status: &mut libc::stat, device: u32) {
    status.st_mode = libc::S_IFCHR | 0o666;
    status.st_rdev = libc::makedev(UVERBS_MAJOR, FIRST_MINOR + device);
}

fn c_result(result: Result<usize>) -> isize {
    result.map_or_else(
        |errno| {
            // SAFETY: this is the calling thread's own `errno`.
            unsafe { *libc::__errno_location() = errno.raw_os_error() };
            -1
        },
        |value| value as isize,
    )
}
