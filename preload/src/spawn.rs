//! Starting another program from within libc, whose child Shunt never sees.

use std::ffi::{c_char, c_int, c_void};

use libc::FILE;
use shunt_interpose::creation;
use shunt_runtime::Program;

use crate::enter::inside;
use crate::next::Symbol;
use crate::{PROCESS, next};

fn spawning<T>(program: Program, spawn: impl FnOnce() -> T) -> T {
    let begun = inside(|_| PROCESS.before_spawn(program)).is_some();
    let result = spawn();
    if begun {
        PROCESS.after_spawn();
    }
    result
}

/// The `posix_spawn` family. Older releases of glibc lack half of it, so each is found at first use.
macro_rules! spawners {
    ($searches_path:literal: $($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(
            child: *mut c_int,
            program: *const c_char,
            actions: *const c_void,
            attributes: *const c_void,
            arguments: *const *const c_char,
            environment: *const *const c_char,
        ) -> c_int {
            static NEXT: Symbol = Symbol::new(concat!(stringify!($name), "\0"));
            let spawned = Program::at(program)
                .with_environment(environment)
                .searching_path($searches_path)
                .changing_directory(!actions.is_null());
            // SAFETY: the symbol has this signature, and gets the caller's arguments untouched.
            let result = spawning(spawned, || unsafe {
                let next = std::mem::transmute::<*mut c_void, Spawner>(NEXT.address());
                next(child, program, actions, attributes, arguments, environment)
            });
            // These return the error number; only a missing symbol gives -1.
            if result == -1 { libc::ENOSYS } else { result }
        }
    )+};
}

type Spawner = unsafe extern "C-unwind" fn(
    *mut c_int,
    *const c_char,
    *const c_void,
    *const c_void,
    *const *const c_char,
    *const *const c_char,
) -> c_int;

spawners!(false: posix_spawn pidfd_spawn);
spawners!(true: posix_spawnp pidfd_spawnp);

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn system(command: *const c_char) -> c_int {
    // SAFETY: libc gets the caller's argument untouched.
    spawning(Program::SHELL, || unsafe { next::system(command) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
    // SAFETY: libc gets the caller's arguments untouched, and the stream is its answer.
    unsafe {
        let stream = spawning(Program::SHELL, || next::popen(command, mode));
        creation::stream_created(stream);
        stream
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn wordexp(
    words: *const c_char,
    expanded: *mut c_void,
    flags: c_int,
) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    spawning(Program::SHELL, || unsafe { next::wordexp(words, expanded, flags) })
}
