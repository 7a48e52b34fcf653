//! For commands that must tidy up when they are told to stop.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static REQUESTED: AtomicBool = AtomicBool::new(false);

/// From now on, the signals that would end the command only make [`requested`] true.
pub(crate) fn catch() {
    extern "C" fn note(_signal: c_int) {
        REQUESTED.store(true, Relaxed);
    }
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGPIPE, libc::SIGQUIT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal, note as extern "C" fn(c_int) as libc::sighandler_t) };
    }
}

pub(crate) fn requested() -> bool {
    REQUESTED.load(Relaxed)
}
