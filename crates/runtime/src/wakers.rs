//! The pool of wakers, of which a thread holds one while it sleeps.

use std::ptr;
use std::time::Duration;

use shunt_sockets::Waker;
use shunt_sys::{Guard, Lock};

/// How long sleeping threads are given to wake.
const WAKE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Wakers(Lock<Pool>);

#[derive(Default)]
pub(crate) struct Pool {
    all: Vec<&'static Waker>,
    idle: Vec<&'static Waker>,
}

impl Wakers {
    pub(crate) const fn new() -> Self {
        Self(Lock::new(Pool { all: Vec::new(), idle: Vec::new() }))
    }

    /// Keeps wakers from being opened.
    pub(crate) fn lock(&self) -> Guard<'_, Pool> {
        self.0.lock()
    }

    /// An idle waker, a new one or, if no descriptor can be opened, one that wakes nobody.
    pub(crate) fn take(&self) -> &'static Waker {
        let mut pool = self.lock();
        let waker = pool.idle.pop().or_else(|| Waker::open().inspect(|waker| pool.all.push(waker)));
        waker.unwrap_or(Waker::inert())
    }

    pub(crate) fn put_back(&self, waker: &'static Waker) {
        if !ptr::eq(waker, Waker::inert()) {
            self.lock().idle.push(waker);
        }
    }

    /// Wakes every sleeping thread, and `other`, and waits for them. The caller holds no lock.
    pub(crate) fn wake_all(&self, other: Option<&'static Waker>) {
        let mut wakers = self.lock().all.clone();
        wakers.extend(other);
        wakers.iter().for_each(|waker| waker.wake());
        crate::sleep::until(WAKE_TIMEOUT, || {
            let idle = &self.lock().idle;
            wakers.retain(|&it| it.is_signalled() && !idle.iter().any(|&idle| ptr::eq(idle, it)));
            wakers.is_empty()
        });
    }
}
