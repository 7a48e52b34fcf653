//! The pointer to an rdma-core object, which destroys the object when it is dropped.

use std::ffi::c_int;
use std::ops::Deref;
use std::ptr::NonNull;

use crate::error::destroyed;

type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// Fields drop in order, so this is declared before those that keep alive what the object rests on.
#[derive(Debug)]
pub(crate) struct Owned<T> {
    raw: NonNull<T>,
    destroy: Destroy<T>,
    action: &'static str,
}

// SAFETY: libibverbs and libmlx5 lock their objects themselves, and tie none to a thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// `action` names the call of `destroy` in the log, if that call fails.
    ///
    /// # Safety
    /// The object is live and has no other owner, and `destroy` is its destructor. Every object
    /// that rests on it holds this owner alive.
    pub(crate) unsafe fn new(raw: NonNull<T>, destroy: Destroy<T>, action: &'static str) -> Self {
        Self { raw, destroy, action }
    }
}

impl<T> Deref for Owned<T> {
    type Target = NonNull<T>;

    fn deref(&self) -> &NonNull<T> {
        &self.raw
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the constructor's contract, and the object is not used again.
        destroyed(self.action, unsafe { (self.destroy)(self.raw.as_ptr()) });
    }
}
