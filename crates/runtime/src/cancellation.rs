//! `pthread_cancel`, which must never unwind a thread that is inside Shunt.
//!
//! The canceller first makes the thread leave Shunt. The thread then waits outside until glibc has
//! the request, so that deferred and asynchronous cancellation both take effect there.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::nap;
use crate::process::Process;
use crate::thread::Thread;

const ENABLE: i32 = 0;
const DISABLE: i32 = 1;
/// How long either thread waits for the other.
const PATIENCE: Duration = Duration::from_secs(1);

impl Process {
    /// Runs `cancel`, which cancels `target`, at a moment when that is safe.
    pub fn cancel<T>(&self, target: &Thread, cancel: impl FnOnce() -> T) -> T {
        if std::ptr::eq(target, (self.current_thread)()) {
            target.set_cancelled(true);
            return cancel();
        }
        self.cancellers.fetch_add(1, SeqCst);
        target.refuses_cancellation.store(false, SeqCst);
        target.set_cancelled(true);
        target.waker.get().inspect(|waker| waker.wake());
        nap::until(PATIENCE, || !target.is_inside() || target.refuses_cancellation.load(SeqCst));
        let result = cancel();
        self.cancellers.fetch_sub(1, SeqCst);
        result
    }

    /// Returns whether the caller must call `pthread_testcancel`. It says so only once, because
    /// the thread's clean-up handlers may wait on sockets too.
    pub fn take_cancellation(&self, thread: &Thread) -> bool {
        let due = thread.must_cancel();
        if due {
            nap::until(PATIENCE, || self.cancellers.load(SeqCst) == 0);
            thread.set_cancelled(false);
        }
        due
    }
}

impl Thread {
    #[inline]
    pub(crate) fn must_cancel(&self) -> bool {
        self.is_cancelled() && self.accepts_cancellation()
    }

    #[cold]
    fn accepts_cancellation(&self) -> bool {
        let state = set_state(DISABLE);
        set_state(state);
        self.refuses_cancellation.store(state != ENABLE, SeqCst);
        state == ENABLE
    }
}

/// Runs `work`, which may reach one of libc's cancellation points.
pub(crate) fn uncancellable<T>(work: impl FnOnce() -> T) -> T {
    let state = set_state(DISABLE);
    let result = work();
    set_state(state);
    result
}

/// Returns the previous state.
fn set_state(state: i32) -> i32 {
    unsafe extern "C-unwind" {
        fn pthread_setcancelstate(state: i32, previous: *mut i32) -> i32;
    }
    let mut previous = DISABLE;
    // SAFETY: the pointer is to a local. It acts only on an asynchronous cancellation, and none is
    // pending while a thread that accepts one is inside Shunt.
    unsafe { pthread_setcancelstate(state, &mut previous) };
    previous
}
