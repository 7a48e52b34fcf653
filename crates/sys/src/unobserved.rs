//! Turning a sanitizer's checks off while Shunt calls C libraries.
//!
//! A sanitizer sees what rdma-core allocates and touches, but neither the pointers in Shunt's heap
//! nor Shunt's locks. It would report leaks and races that are not there, and fail the program.

use std::ffi::{c_char, c_int};
use std::marker::PhantomData;

use once_cell::race::OnceBox;

/// A function of a sanitizer's runtime. Those that take arguments take a file's name and a line.
pub type Switch = unsafe extern "C" fn(*const c_char, c_int);

/// For each check, the functions that turn it off and on again for the calling thread.
static CHECKS: OnceBox<Vec<[Switch; 2]>> = OnceBox::new();

/// While this lives, its thread's allocations are not leaks, and its accesses are not races.
#[derive(Debug)]
pub struct Unobserved(PhantomData<*const ()>);

impl Unobserved {
    /// Names the functions that turn each check off and on.
    ///
    /// # Safety
    /// They may be called in pairs at any time, and no value of this type exists yet.
    pub unsafe fn set_checks(checks: Vec<[Switch; 2]>) {
        if !checks.is_empty() {
            CHECKS.get_or_init(|| Box::new(checks));
        }
    }

    /// Whether the program has a sanitizer with such checks.
    #[inline(always)]
    pub fn is_needed() -> bool {
        CHECKS.get().is_some()
    }

    /// Turns the checks off, if there are any.
    #[inline(always)]
    pub fn begin() -> Option<Self> {
        Self::is_needed().then(|| {
            switch(0);
            Self(PhantomData)
        })
    }
}

impl Drop for Unobserved {
    fn drop(&mut self) {
        switch(1);
    }
}

#[cold]
#[inline(never)]
fn switch(position: usize) {
    for check in CHECKS.get().into_iter().flatten() {
        // SAFETY: the contract of `set_checks`.
        unsafe { check[position](c"shunt".as_ptr(), 0) };
    }
}
