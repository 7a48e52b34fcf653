//! An atomic `Option<&'static T>`.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

/// A reference that threads read without a lock. Unlike a once-cell, it can be cleared, and all
/// zeros is `None`, so it can lie in memory that the kernel zeroes.
#[derive(Debug)]
pub struct StaticRef<T: 'static>(AtomicPtr<T>);

impl<T: Sync> StaticRef<T> {
    /// Refers to nothing.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The reference.
    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null, or came from a `&'static T`.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Replaces the reference.
    #[inline]
    pub fn set(&self, value: Option<&'static T>) {
        self.0.store(value.map_or(ptr::null(), ptr::from_ref).cast_mut(), SeqCst);
    }

    /// Keeps `value` for the rest of the process, and refers to it.
    pub fn install(&self, value: T) -> &'static T {
        let value = &*Box::leak(Box::new(value));
        self.set(Some(value));
        value
    }
}

impl<T: Sync> Default for StaticRef<T> {
    fn default() -> Self {
        Self::new()
    }
}
