//! The pool of wakers, of which a thread holds one while it sleeps.

use std::time::Duration;

use shunt_sockets::Waker;

use crate::nap;
use crate::process::Process;

/// How long sleeping threads are given to wake.
const ROUSING_PATIENCE: Duration = Duration::from_secs(1);

impl Process {
    pub(crate) fn take_waker(&self) -> &'static Waker {
        let mut registry = self.registry.lock();
        let idle = registry.idle_wakers.pop();
        idle.or_else(|| Waker::open().inspect(|waker| registry.wakers.push(waker)))
            .unwrap_or(Waker::inert())
    }

    /// Has every sleeping thread look up anew what it sleeps on. The caller holds no lock.
    pub(crate) fn rouse_sleepers(&self) {
        let mut wakers = self.registry.lock().wakers.clone();
        wakers.extend(self.service.running_waker());
        wakers.iter().for_each(|waker| waker.wake());
        nap::until(ROUSING_PATIENCE, || {
            let idle = &self.registry.lock().idle_wakers;
            wakers.retain(|&waker| {
                waker.is_signalled() && !idle.iter().any(|&other| std::ptr::eq(other, waker))
            });
            wakers.is_empty()
        });
    }

    pub(crate) fn return_waker(&self, waker: &'static Waker) {
        if !std::ptr::eq(waker, Waker::inert()) {
            self.registry.lock().idle_wakers.push(waker);
        }
    }
}
