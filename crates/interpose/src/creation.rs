//! Noticing new descriptors of kinds that Shunt does not track.
//!
//! If a call returns a number that is in Shunt's table, the program closed that number without passing
//! through Shunt. The entry must go before the program uses the new file, or its data would go to
//! the old socket's peer.

use std::ffi::{c_int, c_long};

use libc::{FILE, mmsghdr, msghdr};

use crate::enter::{inside, is_plain};
use crate::{DESCRIPTORS, PROCESS};

/// `pidfd_getfd`'s counterpart among control messages (Linux 6.5).
const SCM_PIDFD: c_int = 4;

/// `fd` is new, unless it is negative.
#[inline(always)]
pub fn created(fd: c_int) {
    #[cold]
    fn forget(fd: c_int) {
        inside(|_| PROCESS.forget_stale(fd));
    }
    if !is_plain(fd) {
        forget(fd);
    }
}

/// `result` may be a new descriptor, or any other number.
#[inline(always)]
fn perhaps_created(result: c_int) {
    #[cold]
    fn check(fd: c_int) {
        inside(|_| PROCESS.forget_if_stale(fd));
    }
    if result > 0 && DESCRIPTORS.is_tracked(result) {
        check(result);
    }
}

/// `stream` is new, unless it is null.
///
/// # Safety
/// The stream is null or valid.
pub unsafe fn stream_created(stream: *mut FILE) {
    if !stream.is_null() {
        // SAFETY: the caller vouches for the stream, which has a descriptor.
        created(unsafe { libc::fileno(stream) });
    }
}

/// A call has stored `N` new descriptors at `address`.
///
/// # Safety
/// They can be read there.
pub unsafe fn stored<const N: usize>(address: usize) {
    // SAFETY: the call has just written them.
    unsafe { (address as *const [c_int; N]).read_unaligned() }.into_iter().for_each(created);
}

/// Drivers return new descriptors from `ioctl`, as for a terminal's peer or a namespace.
#[inline(always)]
pub(crate) unsafe fn after_ioctl<A>(result: c_int, _: A) {
    perhaps_created(result);
}

#[inline(always)]
pub(crate) unsafe fn after_recvmsg(len: isize, (_, message, _): (c_int, *mut msghdr, c_int)) {
    // SAFETY: the kernel has just filled the header in.
    unsafe {
        if len >= 0 && (*message).msg_controllen != 0 {
            received(message);
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn after_recvmmsg<C, F, T>(
    count: c_int,
    (_, messages, ..): (c_int, *mut mmsghdr, C, F, T),
) {
    for index in 0..count.max(0) as usize {
        // SAFETY: the kernel has just filled in that many headers.
        unsafe { after_recvmsg(0, (0, &raw mut (*messages.add(index)).msg_hdr, 0)) };
    }
}

/// Takes note of the descriptors among a message's control data.
#[inline(never)]
unsafe fn received(message: *const msghdr) {
    // SAFETY: the kernel has just written these control messages, and their total length.
    unsafe {
        let mut control = libc::CMSG_FIRSTHDR(message);
        while !control.is_null() {
            let header = control.read_unaligned();
            if let (libc::SOL_SOCKET, libc::SCM_RIGHTS | SCM_PIDFD) =
                (header.cmsg_level, header.cmsg_type)
            {
                let data = libc::CMSG_DATA(control) as usize;
                let end = control as usize + header.cmsg_len;
                for address in (data..end).step_by(size_of::<c_int>()) {
                    let fd = (address as *const c_int).read_unaligned();
                    created(fd);
                    inside(|_| PROCESS.take_up_passed(fd));
                }
            }
            control = libc::CMSG_NXTHDR(message, control);
        }
    }
}

/// Takes note of what a call of `syscall()` has made.
///
/// # Safety
/// The call has just returned `result` for these arguments.
pub unsafe fn after_syscall(number: c_long, [a, _, _, d, ..]: [usize; 6], result: c_long) {
    // SAFETY: the kernel has just stored each pair.
    unsafe {
        match number {
            _ if result < 0 => {}
            libc::SYS_pipe2 => stored::<2>(a),
            libc::SYS_socketpair => stored::<2>(d),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_pipe => stored::<2>(a),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open
            | libc::SYS_creat
            | libc::SYS_eventfd
            | libc::SYS_signalfd
            | libc::SYS_inotify_init => created(result as c_int),
            libc::SYS_openat
            | libc::SYS_openat2
            | libc::SYS_open_by_handle_at
            | libc::SYS_memfd_create
            | libc::SYS_mq_open
            | libc::SYS_eventfd2
            | libc::SYS_timerfd_create
            | libc::SYS_signalfd4
            | libc::SYS_inotify_init1
            | libc::SYS_fanotify_init
            | libc::SYS_perf_event_open
            | libc::SYS_userfaultfd => created(result as c_int),
            // Some forms of these return a descriptor, as do many of the calls since Linux 5.1.
            libc::SYS_bpf | libc::SYS_seccomp | libc::SYS_pidfd_send_signal.. => {
                perhaps_created(result as c_int)
            }
            _ => {}
        }
    }
}
