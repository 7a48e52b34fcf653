//! Starts the watcher so that the program sees no child and gets no SIGCHLD.
//!
//! An intermediate clone has no exit signal, so only a `wait` with `__WCLONE` finds it. It clones
//! the watcher and exits, so init becomes the watcher's parent. Both clones share the program's
//! memory until they exit or exec, so they run on stacks of their own and touch neither the heap
//! nor thread locals.

use std::convert::Infallible;
use std::ffi::{CStr, c_char};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Pid, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet};
use shunt_sys::helper::{clone, exit, reap};
use shunt_sys::{Errno, Mapping, Result, raw, signal};

use super::{CHANNEL_FD, Command, PASSED_FD, Program};

const STACK_LEN: usize = 64 * 1024;
const PROGRAM_FD: RawFd = 5;
const FIRST_UNUSED_FD: RawFd = 6;
/// The default of `fs.nr_open`.
const MOST_DESCRIPTORS: u64 = 1 << 20;

struct Plan<'a> {
    command: &'a Command<'a>,
    argv: Vec<*const c_char>,
    channel: BorrowedFd<'a>,
    capabilities: CapabilitySet,
    watcher_stack: Mapping,
    pid: AtomicI32,
    error: AtomicI32,
}

/// Runs `command` with `channel` at [`CHANNEL_FD`] and every signal blocked. Returns its
/// process ID, which is unknown under Valgrind, where these clones do not share memory. It gets
/// `capability` as well as those for networking.
pub(super) fn detached(
    command: &Command<'_>,
    channel: BorrowedFd<'_>,
    capability: CapabilitySet,
) -> Result<Option<Pid>> {
    let plan = Plan {
        command,
        argv: command.argv.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect(),
        channel,
        capabilities: CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | capability,
        watcher_stack: Mapping::shared_with_children(STACK_LEN)?,
        pid: AtomicI32::new(0),
        error: AtomicI32::new(0),
    };
    let stack = Mapping::shared_with_children(STACK_LEN)?;

    // A subreaper would inherit the watcher in place of init.
    let subreaper = process::child_subreaper()?;
    let mask = signal::try_set_mask(signal::ALL)?;
    if subreaper.is_some() {
        let _ = process::set_child_subreaper(None);
    }
    // SAFETY: the stack is unused, and the function keeps to the module's rules.
    let cloned = unsafe { clone(0, &stack, start_watcher_and_exit, &plan) };
    if let Ok(pid) = cloned {
        reap(pid);
    }
    if subreaper.is_some() {
        let _ = process::set_child_subreaper(subreaper);
    }
    signal::try_set_mask(mask)?;

    cloned?;
    match plan.error.load(Relaxed) {
        0 => Ok(Pid::from_raw(plan.pid.load(Relaxed))),
        error => Err(Errno::from_raw_os_error(error)),
    }
}

extern "C" fn start_watcher_and_exit(plan: &Plan<'_>) -> ! {
    // SAFETY: the stack is unused, and the function keeps to the module's rules.
    match unsafe { clone(libc::SIGCHLD, &plan.watcher_stack, become_watcher, plan) } {
        Ok(pid) => plan.pid.store(pid as i32, Relaxed),
        Err(error) => plan.error.store(error.raw_os_error(), Relaxed),
    }
    exit()
}

extern "C" fn become_watcher(plan: &Plan<'_>) -> ! {
    let Err(error) = execute(plan);
    plan.error.store(error.raw_os_error(), Relaxed);
    exit()
}

fn execute(plan: &Plan<'_>) -> Result<Infallible> {
    process::setsid()?;
    raise_descriptor_limit();
    pass_capabilities(plan.capabilities)?;
    let (program, directory, path, flags): (_, _, &CStr, _) = match plan.command.program {
        Program::Fd(fd) => (Some(fd), PROGRAM_FD, c"", libc::AT_EMPTY_PATH),
        Program::Path(path) => (None, libc::AT_FDCWD, path, 0),
    };
    keep_only([
        (Some(plan.channel), CHANNEL_FD, 0),
        (plan.command.passed, PASSED_FD, 0),
        (program, PROGRAM_FD, libc::O_CLOEXEC),
    ])?;
    let environment = [ptr::null::<c_char>()];
    let arguments = [
        directory as usize,
        path.as_ptr() as usize,
        plan.argv.as_ptr() as usize,
        environment.as_ptr() as usize,
        flags as usize,
    ];
    // SAFETY: the path and both lists end with null.
    unsafe { raw::syscall(libc::SYS_execveat, arguments) }?;
    Err(Errno::NOEXEC)
}

/// Leaves `/dev/null` as stdio and each descriptor at its number with its flags, and nothing else.
fn keep_only(kept: [(Option<BorrowedFd<'_>>, RawFd, i32); 3]) -> Result<()> {
    // Move the descriptors above the targets first, because one's current number may be another's
    // target.
    let mut sources = [None; 3];
    for (source, (fd, ..)) in sources.iter_mut().zip(kept) {
        if let Some(fd) = fd {
            *source = Some(rustix::io::fcntl_dupfd_cloexec(fd, FIRST_UNUSED_FD)?.into_raw_fd());
        }
    }
    close_range(0, FIRST_UNUSED_FD - 1)?;
    let null = rustix::fs::open(c"/dev/null", OFlags::RDWR, Mode::empty())?.into_raw_fd();
    duplicate(null, libc::STDOUT_FILENO, 0)?;
    duplicate(null, libc::STDERR_FILENO, 0)?;
    for (source, (_, target, flags)) in sources.into_iter().zip(kept) {
        if let Some(source) = source {
            duplicate(source, target, flags)?;
        }
    }
    close_range(FIRST_UNUSED_FD, RawFd::MAX)
}

fn duplicate(source: impl AsRawFd, target: RawFd, flags: i32) -> Result<()> {
    let arguments = [source.as_raw_fd() as usize, target as usize, flags as usize];
    // SAFETY: this clone has its own descriptor table, which no Rust value relies on.
    unsafe { raw::syscall(libc::SYS_dup3, arguments) }.map(drop)
}

fn close_range(first: RawFd, last: RawFd) -> Result<()> {
    // SAFETY: as in `duplicate`.
    unsafe { raw::syscall(libc::SYS_close_range, [first as usize, last as usize, 0]) }.map(drop)
}

/// Raises the limit as far as the kernel allows. The watcher reports the limit that it gets.
fn raise_descriptor_limit() {
    let hard = process::getrlimit(Resource::Nofile).maximum;
    let raise = |to| process::setrlimit(Resource::Nofile, Rlimit { current: to, maximum: to });
    let _ = raise(hard.max(Some(MOST_DESCRIPTORS))).or_else(|_| raise(hard));
}

/// Without root, only ambient capabilities survive an exec.
fn pass_capabilities(wanted: CapabilitySet) -> Result<()> {
    let mut sets = thread::capabilities(None)?;
    let passed = sets.permitted & wanted;
    sets.inheritable = passed;
    // Errors are ignored: root does not need ambient capabilities, and any other watcher reports
    // what it lacks.
    if thread::set_capabilities(None, sets).is_ok() {
        for capability in passed {
            let _ = thread::configure_capability_in_ambient_set(capability, true);
        }
    }
    Ok(())
}
