//! Symbols that only tell Shunt of a call and then jump to libc with the stack untouched: the
//! variadic ones, `vfork`, and those that take a socket out of Shunt's sight.

use std::ffi::{c_int, c_long, c_void};

use shunt_runtime::{ChildKind, Inheritable, Program, RealTime, Reason};
use shunt_sys::probe;

use crate::enter::{inside, inside_for, inside_vfork_child};
use crate::next::Symbol;
use crate::{DESCRIPTORS, PROCESS, thread};

/// Exports further names for functions in scope.
macro_rules! aliases {
    ($($alias:ident = $function:ident),* $(,)?) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $alias() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("jmp {}@PLT", sym $function);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("b {}", sym $function);
        }
    )*};
}
pub(crate) use aliases;

/// Calls `$before`, which returns where to go, with every argument register preserved.
#[cfg(target_arch = "x86_64")]
macro_rules! call_then_jump {
    ($before:path) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "sub rsp, 184",
            ".cfi_adjust_cfa_offset 184",
            ".irp n, 0,1,2,3,4,5,6,7", "movups [rsp + 16 * \\n], xmm\\n", ".endr",
            "mov [rsp + 128], rdi", "mov [rsp + 136], rsi", "mov [rsp + 144], rdx", "mov [rsp + 152], rcx",
            "mov [rsp + 160], r8", "mov [rsp + 168], r9", "mov [rsp + 176], rax",
            "call {}",
            "mov r11, rax",
            ".irp n, 0,1,2,3,4,5,6,7", "movups xmm\\n, [rsp + 16 * \\n]", ".endr",
            "mov rdi, [rsp + 128]", "mov rsi, [rsp + 136]", "mov rdx, [rsp + 144]", "mov rcx, [rsp + 152]",
            "mov r8, [rsp + 160]", "mov r9, [rsp + 168]", "mov rax, [rsp + 176]",
            "add rsp, 184",
            ".cfi_adjust_cfa_offset -184",
            "jmp r11",
            ".cfi_endproc",
            sym $before,
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! call_then_jump {
    ($before:path) => {
        std::arch::naked_asm!(
            "stp x29, x30, [sp, #-208]!",
            "mov x29, sp",
            "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]", "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
            "stp q0, q1, [sp, #80]", "stp q2, q3, [sp, #112]", "stp q4, q5, [sp, #144]", "stp q6, q7, [sp, #176]",
            "bl {}",
            "mov x16, x0",
            "ldp x0, x1, [sp, #16]", "ldp x2, x3, [sp, #32]", "ldp x4, x5, [sp, #48]", "ldp x6, x7, [sp, #64]",
            "ldp q0, q1, [sp, #80]", "ldp q2, q3, [sp, #112]", "ldp q4, q5, [sp, #144]", "ldp q6, q7, [sp, #176]",
            "ldp x29, x30, [sp], #208",
            "br x16",
            sym $before,
        )
    };
}

macro_rules! hooks {
    ($($hook:ident: $($name:ident)+;)*) => {
        $($(
            #[allow(non_snake_case, reason = "libc's name")]
            mod $name {
                use super::*;

                pub(super) static NEXT: Symbol = Symbol::new(concat!(stringify!($name), "\0"));

                extern "C" fn before(first: usize, second: usize, third: usize) -> *mut c_void {
                    $hook([first, second, third]);
                    NEXT.address()
                }

                #[unsafe(naked)]
                #[unsafe(no_mangle)]
                pub unsafe extern "C" fn $name() {
                    call_then_jump!(before)
                }
            }
        )+)*

        /// As [`crate::next::resolve_all`].
        pub(crate) fn resolve_all() {
            $($($name::NEXT.address();)+)*
        }
    };
}

hooks! {
    before_execv: execv execl;
    before_execvp: execvp execlp;
    before_execve: execve;
    before_execvpe: execvpe;
    before_other_exec: execle fexecve execveat;
    before_spawn_action: posix_spawn_file_actions_adddup2;
    before_vfork: vfork __vfork;
    before_clone: clone __clone;
    before_bare_fork: _Fork;
    before_stdio: fdopen dprintf vdprintf __dprintf_chk __vdprintf_chk;
    before_aio: aio_read aio_write aio_read64 aio_write64;
    before_aio_list: lio_listio lio_listio64;
    before_source_filter: setsourcefilter setipv4sourcefilter;
    before_prctl: prctl;
    before_nap: sleep usleep nanosleep clock_nanosleep thrd_sleep;
    before_policy: sched_setscheduler pthread_setschedparam;
    before_priority_attribute: pthread_attr_setschedparam;
    before_abort: abort __assert_fail;
}

/// The first three arguments of the hooked call.
type Arguments = [usize; 3];

fn before_execv([path, ..]: Arguments) {
    before_exec(Program::at(path as _));
}

fn before_execvp([name, ..]: Arguments) {
    before_exec(Program::at(name as _).searching_path(true));
}

pub(crate) fn before_execve([path, _, environment]: Arguments) {
    before_exec(Program::at(path as _).with_environment(environment as _));
}

fn before_execvpe([name, _, environment]: Arguments) {
    before_exec(Program::at(name as _).searching_path(true).with_environment(environment as _));
}

/// The file or the environment is not among the first three arguments.
pub(crate) fn before_other_exec(_: Arguments) {
    before_exec(Program::UNKNOWN);
}

fn before_exec(program: Program) {
    inside(|_| PROCESS.before_exec(program));
    inside_vfork_child(|| {
        Inheritable::of(&PROCESS).renew_in_vfork_child(program);
        PROCESS.launch(program);
    });
}

fn before_nap(_: Arguments) {
    thread::current().note_nap();
}

/// Nearly always, a thread sets its own policy.
pub(crate) fn before_policy([_, _, parameters]: Arguments) {
    before_priority(parameters, RealTime::Caller);
}

fn before_priority_attribute([_, parameters, _]: Arguments) {
    before_priority(parameters, RealTime::NewThread);
}

/// Only a real-time policy has a priority other than 0.
fn before_priority(parameters: usize, thread: fn(u32) -> RealTime) {
    inside(|_| {
        // SAFETY: a `sched_param` starts with the priority, and any bits are a valid one.
        let priority = unsafe { probe::read(parameters as *const u32) };
        PROCESS.before_real_time(thread(priority.unwrap_or(0)));
    });
}

fn before_abort(_: Arguments) {
    shunt_signals::before_abort();
}

fn before_spawn_action([_, fd, _]: Arguments) {
    export(fd as c_int, Reason::Inherited);
}

fn before_vfork(_: Arguments) {
    inside(|_| Inheritable::of(&PROCESS).share_with_vfork_child());
    thread::current().expect_child(ChildKind::Vfork);
}

fn before_clone([_, _, flags]: Arguments) {
    before_clone_with(flags as c_int);
}

pub(crate) fn before_clone_with(flags: c_int) {
    const VFORK: c_int = libc::CLONE_VM | libc::CLONE_VFORK;
    if flags & VFORK == VFORK {
        before_vfork([0; 3]);
    } else if flags & libc::CLONE_THREAD == 0 {
        before_bare_fork([0; 3]);
    }
}

/// No fork handler runs in this child, so it gets every socket as a plain kernel socket.
pub(crate) fn before_bare_fork(_: Arguments) {
    inside(|_| PROCESS.export_all(Reason::Inherited));
    thread::current().expect_child(ChildKind::Bare);
}

fn before_stdio([fd, ..]: Arguments) {
    export(fd as c_int, Reason::Stdio);
}

/// glibc sets the option without passing through `setsockopt`.
fn before_source_filter([fd, ..]: Arguments) {
    crate::enter::on_socket(fd as c_int, |mut socket| socket.blame_call("setsourcefilter"));
    export(fd as c_int, Reason::UnusualCall);
}

fn before_aio([request, ..]: Arguments) {
    // SAFETY: the caller vouches for its control block.
    if let Some(request) = unsafe { (request as *const libc::aiocb).as_ref() } {
        export(request.aio_fildes, Reason::AsyncIo);
    }
}

fn before_aio_list([_, list, count]: Arguments) {
    for index in 0..(count as c_int).max(0) as usize {
        // SAFETY: the caller vouches for `count` pointers.
        before_aio([unsafe { *(list as *const usize).add(index) }, 0, 0]);
    }
}

/// libaio enters the kernel through `syscall()`. Linux stops at a pointer that it cannot read.
pub(crate) unsafe fn before_io_submit(requests: *const *const libc::iocb, count: c_long) {
    // SAFETY: any bytes are a valid pointer and a valid request.
    let read = |index| unsafe { probe::read(probe::read(requests.wrapping_add(index))?) };
    if !DESCRIPTORS.is_unused() {
        for request in (0..count.max(0) as usize).map_while(read) {
            export(request.aio_fildes as c_int, Reason::AsyncIo);
        }
    }
}

pub(crate) fn before_prctl([option, mode, program]: Arguments) {
    // Programs probe for seccomp with a null filter, which installs nothing.
    if option as c_int == libc::PR_SET_SECCOMP
        && (mode == libc::SECCOMP_MODE_STRICT as usize || program != 0)
    {
        inside(|_| PROCESS.retire(Reason::Seccomp));
    }
}

fn export(fd: c_int, reason: Reason) {
    if DESCRIPTORS.is_tracked(fd) {
        inside_for(fd, |_| PROCESS.export(fd, reason));
    }
}
