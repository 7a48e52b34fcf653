//! `pthread_cancel`, which must never unwind a thread that is inside Shunt.
//!
//! The canceller first makes the thread leave Shunt. The thread then waits outside until glibc has
//! the request, so that deferred and asynchronous cancellation both take effect there.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::sleep;
use crate::thread::Thread;

/// How long either thread waits for the other.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Counts the calls of `pthread_cancel` that are under way.
pub struct Cancellers(AtomicU32);

impl Cancellers {
    pub(crate) const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// Runs `cancel`, by which `caller` cancels `target`, at a moment when that is safe.
    pub fn cancel<T>(&self, caller: &Thread, target: &Thread, cancel: impl FnOnce() -> T) -> T {
        if std::ptr::eq(target, caller) {
            target.request_cancellation();
            return cancel();
        }
        self.0.fetch_add(1, SeqCst);
        target.request_cancellation();
        sleep::until(TIMEOUT, || target.is_safe_to_cancel());
        let result = cancel();
        self.0.fetch_sub(1, SeqCst);
        result
    }

    /// Returns whether `thread` must call `pthread_testcancel`. It says so only once, because
    /// the thread's clean-up handlers may wait on sockets too.
    pub fn take_request(&self, thread: &Thread) -> bool {
        let due = thread.must_cancel();
        if due {
            sleep::until(TIMEOUT, || self.0.load(SeqCst) == 0);
            thread.clear_cancellation();
        }
        due
    }

    pub(crate) fn reset_after_fork(&self) {
        self.0.store(0, SeqCst);
    }
}

/// Whether a thread can be cancelled, as `pthread_setcancelstate` has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CancelState(i32);

impl CancelState {
    /// `PTHREAD_CANCEL_DISABLE`.
    pub const DISABLED: Self = Self(1);

    /// Makes it the calling thread's state, and returns the previous one.
    pub fn set(self) -> Self {
        unsafe extern "C-unwind" {
            fn pthread_setcancelstate(state: i32, previous: *mut i32) -> i32;
        }
        let mut previous = Self::DISABLED;
        // SAFETY: the pointer is to a local. It acts only on an asynchronous cancellation, and none
        // is pending while a thread that accepts one is inside Shunt.
        unsafe { pthread_setcancelstate(self.0, &mut previous.0) };
        previous
    }
}

/// Runs `work`, which may reach one of libc's cancellation points.
pub(crate) fn uncancellable<T>(work: impl FnOnce() -> T) -> T {
    let state = CancelState::DISABLED.set();
    let result = work();
    state.set();
    result
}
