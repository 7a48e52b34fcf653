//! The calls that make descriptors of kinds that Shunt does not track.

use std::ffi::c_int;

use libc::{DIR, FILE};
use shunt_interpose::creation::{created, stored, stream_created};

/// Exports functions that pass their arguments on as words, and then run the code after `=>`.
macro_rules! makers {
    ($($($name:ident)+: $arguments:tt -> $result:ident: $type:ty => $after:expr;)*) => {
        pub(crate) mod next {
            use super::*;

            shunt_interpose::functions! {$($(
                fn $name(a: usize; b: usize, c: usize, d: usize, e: usize) -> $type;
            )+)*}
        }

        $($(
            #[unsafe(no_mangle)]
            pub unsafe extern "C-unwind" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize) -> $type {
                // SAFETY: libc gets the caller's arguments untouched, since on both supported ABIs
                // the first five are in registers. What it has just filled in can be read.
                unsafe {
                    let ($arguments, $result) = ([a, b, c, d, e], next::$name(a, b, c, d, e));
                    $after;
                    $result
                }
            }
        )+)*
    };
}

makers! {
    open open64 __open __open64 __open_2 __open64_2 openat openat64 __openat_2 __openat64_2
    creat creat64 open_by_handle_at open_tree fsopen fsmount fspick
    mkstemp mkstemp64 mkostemp mkostemp64 mkstemps mkstemps64 mkostemps mkostemps64
    memfd_create shm_open mq_open __mq_open_2 posix_openpt getpt pidfd_open
    eventfd timerfd_create signalfd inotify_init inotify_init1 fanotify_init rresvport rresvport_af:
        _ -> fd: c_int => created(fd);
    fopen fopen64 tmpfile tmpfile64 setmntent: _ -> stream: *mut FILE => stream_created(stream);
    opendir: _ -> directory: *mut DIR => if !directory.is_null() { created(libc::dirfd(directory)) };
    pipe __pipe pipe2: [pair, ..] -> result: c_int => if result == 0 { stored::<2>(pair) };
    socketpair: [_, _, _, pair, _] -> result: c_int => if result == 0 { stored::<2>(pair) };
    openpty: [master, slave, ..] -> result: c_int => if result == 0 { stored::<1>(master); stored::<1>(slave) };
    forkpty: [master, ..] -> child: c_int => if child > 0 { stored::<1>(master) };
}
