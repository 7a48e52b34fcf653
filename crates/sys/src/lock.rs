//! A mutex that is one word of state, so a forked child can simply release it.

use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::{Timespec, futex, nanosleep};

use crate::Pause;

const FREE: u32 = 0;
const HELD: u32 = 1;
const HELD_WITH_SLEEPERS: u32 = 2;
/// A few microseconds: longer than a holder on another core takes over one packet.
const SPINS: u32 = 200;
/// A waiter gets about 10 ms to wake and take its turn. One that is stopped must not hold others up.
const NAPS: u32 = 150;
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000 };

/// A mutex without poisoning, whose [`try_lock`](Self::try_lock) lets waiting threads go first.
#[derive(Debug, Default)]
#[repr(C)] // The value is near the state, so one base register reaches both.
pub struct Lock<T> {
    state: AtomicU32,
    waiting: AtomicU32,
    /// How many waits have ended.
    served: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the state word admits one thread at a time to the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    /// A free lock around `value`.
    pub const fn new(value: T) -> Self {
        Self {
            state: AtomicU32::new(FREE),
            waiting: AtomicU32::new(0),
            served: AtomicU32::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        if !self.take() {
            self.wait();
        }
        Guard { lock: self }
    }

    /// Waits for the lock, behind the threads that are waiting already. Long work takes it this way
    /// for each step, because [`lock`](Self::lock) would have it back before a sleeper has woken.
    pub fn lock_in_turn(&self) -> Guard<'_, T> {
        self.let_waiters_in();
        self.lock()
    }

    /// Returns once the threads that are waiting now have had the lock. The caller must not hold it.
    pub fn let_waiters_in(&self) {
        let (served, ahead) = (self.served.load(Relaxed), self.waiting.load(Relaxed));
        for attempt in 0..SPINS + NAPS {
            if !self.is_awaited() || self.served.load(Relaxed).wrapping_sub(served) >= ahead {
                break;
            }
            if attempt < SPINS { spin_loop() } else { _ = nanosleep(&NAP) }
        }
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    /// Takes the lock only if it is free, ahead of any thread that waits for it.
    #[inline(always)]
    pub fn lock_if_free(&self) -> Option<Guard<'_, T>> {
        self.take().then(|| Guard { lock: self })
    }

    /// Takes the lock only if it is free and nobody waits for it, so a poller starves no one.
    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let idle = self.waiting.load(Relaxed) | self.state.load(Relaxed) == 0;
        if idle { self.lock_if_free() } else { None }
    }

    /// Forgets the threads that were waiting, in a forked child where they no longer exist.
    pub fn forget_waiters(&self) {
        self.waiting.store(0, Relaxed);
    }

    #[inline]
    fn take(&self) -> bool {
        self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn wait(&self) {
        let _pause = Pause::begin();
        self.waiting.fetch_add(1, Relaxed);
        let taken = (0..SPINS).any(|_| {
            spin_loop();
            self.state.load(Relaxed) == FREE && self.take()
        });
        while !taken && self.state.swap(HELD_WITH_SLEEPERS, Acquire) != FREE {
            let _ = futex::wait(&self.state, futex::Flags::PRIVATE, HELD_WITH_SLEEPERS, None);
        }
        self.waiting.fetch_sub(1, Relaxed);
        self.served.fetch_add(1, Relaxed);
    }

    #[cold]
    fn wake(&self) {
        let _ = futex::wake(&self.state, futex::Flags::PRIVATE, 1);
    }
}

/// Holds a [`Lock`] until it drops.
///
/// Threads can share a guard only if they can share its value:
///
/// ```compile_fail,E0277
/// fn share(_: &impl Sync) {}
/// share(&shunt_sys::Lock::new(std::cell::Cell::new(0)).lock());
/// ```
#[derive(Debug)]
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
}

// SAFETY: a shared guard gives only `&T`. The automatic bound would be `T: Send`, which is too weak.
unsafe impl<T: Sync> Sync for Guard<'_, T> {}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.lock.state.swap(FREE, Release) == HELD_WITH_SLEEPERS {
            self.lock.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contending_threads_lose_no_update() {
        let count = Lock::new(0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..20_000).for_each(|_| *count.lock() += 1));
            }
        });
        assert_eq!(*count.lock(), 80_000);
    }

    #[test]
    fn work_in_steps_lets_a_sleeping_waiter_in() {
        let is_served = Lock::new(false);
        let mut step = is_served.lock();
        std::thread::scope(|scope| {
            scope.spawn(|| *is_served.lock() = true);
            while is_served.state.load(Relaxed) != HELD_WITH_SLEEPERS {
                std::thread::yield_now();
            }
            // Each turn lasts about 10 ms, and a busy machine may not run the waiter within one.
            for _ in 0..1000 {
                drop(step);
                step = is_served.lock_in_turn();
            }
            assert!(*step);
            drop(step);
        });
    }

    #[test]
    fn a_failed_try_leaves_the_holder_in_place() {
        let lock = Lock::new(());
        let held = lock.lock();
        assert!(lock.try_lock().is_none() && lock.try_lock().is_none());
        drop(held);
        assert!(lock.try_lock().is_some());
    }
}
