//! Changes of user, capabilities and namespace, after which a hand-back might no longer be possible.

use std::ffi::{c_char, c_int, c_void};

use libc::uid_t;
use shunt_runtime::{Confinement, UserChange};

use crate::enter::inside;
use crate::{PROCESS, next};

const UNCHANGED: uid_t = uid_t::MAX;

/// Runs `change` with every socket on the kernel and no thread of Shunt's alive.
pub(crate) fn while_paused(change: impl FnOnce() -> c_int) -> c_int {
    let paused = inside(|_| PROCESS.pause()).is_some();
    let result = change();
    if paused {
        inside(|_| PROCESS.resume());
    }
    result
}

pub(crate) fn change_user(effective: uid_t, change: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: it takes no arguments and cannot fail.
    let current = unsafe { libc::geteuid() };
    if current == 0 && (effective == 0 || effective == UNCHANGED) {
        return change();
    }
    while_paused(|| {
        inside(|_| PROCESS.stacks().secure_unread_datagrams());
        let begun = inside(|_| UserChange::begin(&PROCESS, effective));
        let result = change();
        if let Some(begun) = begun {
            inside(|_| begun.finish());
        }
        result
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn setuid(user: uid_t) -> c_int {
    // SAFETY: libc gets the caller's argument untouched.
    change_user(user, || unsafe { next::setuid(user) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn seteuid(effective: uid_t) -> c_int {
    // SAFETY: libc gets the caller's argument untouched.
    change_user(effective, || unsafe { next::seteuid(effective) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn setreuid(real: uid_t, effective: uid_t) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    change_user(effective, || unsafe { next::setreuid(real, effective) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    change_user(effective, || unsafe { next::setresuid(real, effective, saved) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn chroot(path: *const c_char) -> c_int {
    inside(|_| {
        PROCESS.stacks().secure_unread_datagrams();
        Confinement::of(&PROCESS).before_chroot();
    });
    // SAFETY: libc gets the caller's argument untouched.
    unsafe { next::chroot(path) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn capset(header: *mut c_void, data: *const c_void) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    while_paused(|| unsafe { next::capset(header, data) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn setns(fd: c_int, kind: c_int) -> c_int {
    // SAFETY: libc gets the caller's arguments untouched.
    while_paused(|| unsafe { next::setns(fd, kind) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn unshare(flags: c_int) -> c_int {
    if flags & libc::CLONE_FILES != 0 {
        inside(|_| PROCESS.before_splitting_table());
    }
    // SAFETY: libc gets the caller's argument untouched.
    while_paused(|| unsafe { next::unshare(flags) })
}
