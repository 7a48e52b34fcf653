//! libc's `syscall()`, through which programs reach the same calls by number.

use std::ffi::{c_int, c_long};

use libc::{sigset_t, timespec};
use shunt_interpose::creation;
use shunt_sys::{Clock, probe};

use crate::{
    batches, descriptors, epoll, hooks, identity, io_uring, next, numbers, options, poll, process,
    receive, select, send, signals, sockets, vectors, wait,
};

/// Variadic in C. On both supported ABIs the words arrive where named arguments would.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // SAFETY: the caller vouches for the arguments, which libc gets untouched.
    unsafe {
        if number == libc::SYS_futex {
            return next::syscall(number, a, b, c, d, e, f);
        }
        dispatch(number, [a, b, c, d, e, f])
    }
}

#[inline(never)]
unsafe fn dispatch(number: c_long, arguments: [usize; 6]) -> c_long {
    let [a, b, c, d, e, f] = arguments;
    macro_rules! call {
        ($function:path: $($argument:ident)*) => { $function($($argument as _),*) as c_long };
    }
    // SAFETY: the caller vouches for the arguments, and each function takes its system call's.
    unsafe {
        let kernel = || next::syscall(number, a, b, c, d, e, f);
        let kernel_int = || kernel() as c_int;
        match number {
            libc::SYS_read => call!(receive::read: a b c),
            libc::SYS_readv => call!(vectors::readv: a b c),
            libc::SYS_preadv2 => call!(vectors::preadv2: a b c d f),
            libc::SYS_recvfrom => call!(receive::recvfrom: a b c d e f),
            libc::SYS_recvmsg => call!(receive::recvmsg: a b c),
            libc::SYS_recvmmsg => call!(batches::recvmmsg: a b c d e),
            libc::SYS_write => call!(send::write: a b c),
            libc::SYS_writev => call!(vectors::writev: a b c),
            libc::SYS_pwritev2 => call!(vectors::pwritev2: a b c d f),
            libc::SYS_sendto => call!(send::sendto: a b c d e f),
            libc::SYS_sendmsg => call!(send::sendmsg: a b c),
            libc::SYS_sendmmsg => call!(batches::sendmmsg: a b c d),
            SYS_SENDFILE => call!(send::sendfile: a b c d),
            libc::SYS_splice => call!(send::splice: a b c d e f),
            libc::SYS_socket => call!(sockets::socket: a b c),
            libc::SYS_bind => call!(sockets::bind: a b c),
            libc::SYS_listen => call!(sockets::listen: a b),
            libc::SYS_accept => call!(sockets::accept: a b c),
            libc::SYS_accept4 => call!(sockets::accept4: a b c d),
            libc::SYS_connect => call!(sockets::connect: a b c),
            libc::SYS_shutdown => call!(sockets::shutdown: a b),
            libc::SYS_getsockname => call!(sockets::getsockname: a b c),
            libc::SYS_getpeername => call!(sockets::getpeername: a b c),
            libc::SYS_getsockopt => call!(options::getsockopt: a b c d e),
            libc::SYS_setsockopt => call!(options::setsockopt: a b c d e),
            libc::SYS_fcntl => call!(options::fcntl: a b c),
            libc::SYS_ioctl => call!(options::ioctl: a b c),
            libc::SYS_close => call!(descriptors::close: a),
            libc::SYS_close_range => call!(descriptors::close_range: a b c),
            libc::SYS_dup => call!(descriptors::dup: a),
            libc::SYS_dup3 => call!(descriptors::dup3: a b c),
            libc::SYS_pidfd_getfd => call!(descriptors::pidfd_getfd: a b c),
            libc::SYS_epoll_create1 => call!(epoll::epoll_create1: a),
            libc::SYS_epoll_ctl => call!(epoll::epoll_ctl: a b c d),
            libc::SYS_epoll_pwait if fits(e, f) => call!(epoll::epoll_pwait: a b c d e),
            libc::SYS_epoll_pwait2 if fits(e, f) => call!(epoll::epoll_pwait2: a b c d e),
            libc::SYS_ppoll if fits(d, e) => counting_down(c, || call!(poll::ppoll: a b c d)),
            libc::SYS_pselect6 => {
                match wait::optional(f as *const [usize; 2]).map(Option::unwrap_or_default) {
                    Ok([mask, size]) if fits(mask, size) => {
                        let mask = mask as *const sigset_t;
                        counting_down(e, || call!(select::pselect: a b c d e mask))
                    }
                    _ => kernel(),
                }
            }
            #[cfg(target_arch = "x86_64")]
            libc::SYS_dup2 => call!(descriptors::dup2: a b),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => call!(poll::poll: a b c),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => call!(select::select: a b c d e),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_create => call!(epoll::epoll_create: a),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => call!(epoll::epoll_wait: a b c d),
            libc::SYS_prlimit64 => call!(numbers::prlimit: a b c d),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_setrlimit => call!(numbers::setrlimit: a b),
            libc::SYS_setuid => identity::change_user(a as _, kernel_int).into(),
            libc::SYS_setreuid | libc::SYS_setresuid => {
                identity::change_user(b as _, kernel_int).into()
            }
            libc::SYS_capset | libc::SYS_setns => identity::while_paused(kernel_int).into(),
            libc::SYS_chroot => call!(identity::chroot: a),
            libc::SYS_unshare => call!(identity::unshare: a),
            libc::SYS_rt_sigaction => call!(shunt_signals::rt_sigaction: a b c d),
            libc::SYS_sigaltstack => call!(signals::sigaltstack: a b),
            _ => {
                take_note(number, arguments);
                let result = kernel();
                creation::after_syscall(number, arguments, result);
                if number == libc::SYS_io_uring_setup {
                    io_uring::after_setup(arguments, result);
                }
                result
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
const SYS_SENDFILE: c_long = libc::SYS_sendfile;
#[cfg(target_arch = "aarch64")]
const SYS_SENDFILE: c_long = 71;

/// Prepares for a call that the kernel then makes unchanged.
unsafe fn take_note(number: c_long, arguments @ [a, b, c, ..]: [usize; 6]) {
    match number {
        libc::SYS_execve => hooks::before_execve([a, b, c]),
        libc::SYS_execveat => hooks::before_other_exec([a, b, c]),
        libc::SYS_exit_group => process::end(),
        libc::SYS_sched_setscheduler => hooks::before_policy([a, b, c]),
        libc::SYS_prctl => hooks::before_prctl([a, b, c]),
        libc::SYS_seccomp if a as u32 <= libc::SECCOMP_SET_MODE_FILTER => {
            // `prctl` numbers the same two modes from 1.
            hooks::before_prctl([libc::PR_SET_SECCOMP as usize, a + 1, c]);
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork => hooks::before_bare_fork([a, b, c]),
        libc::SYS_clone => hooks::before_clone_with(a as c_int),
        libc::SYS_clone3 => {
            // SAFETY: any bytes are valid flags, with which `struct clone_args` starts.
            if let Some(flags) = unsafe { probe::read(a as *const u64) } {
                hooks::before_clone_with(flags as c_int);
            }
        }
        libc::SYS_io_uring_enter => io_uring::before_enter(arguments),
        libc::SYS_io_uring_register => io_uring::before_register(arguments),
        // SAFETY: the caller vouches for the requests.
        libc::SYS_io_submit => unsafe { hooks::before_io_submit(c as *const _, b as c_long) },
        _ => {}
    }
}

/// Whether the kernel would accept a signal mask of this size.
fn fits(mask: usize, size: usize) -> bool {
    mask == 0 || size == size_of::<u64>()
}

/// Unlike their libc wrappers, the system calls leave the time that remains in `timeout`.
unsafe fn counting_down(timeout: usize, call: impl FnOnce() -> c_long) -> c_long {
    let (timeout, started) = (timeout as *mut timespec, Clock::exact());
    let result = call();
    // SAFETY: the caller vouches for the timeout.
    unsafe {
        if let Ok(Some(limit)) = wait::read_timeout(timeout)
            && !limit.is_zero()
            && probe::can_write(timeout, 1)
        {
            *timeout = wait::to_timespec(wait::time_left(limit, started));
        }
    }
    result
}
