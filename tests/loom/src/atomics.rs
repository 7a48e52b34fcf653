//! `std`'s atomic interface over [`memory`](crate::memory).

use std::sync::atomic::Ordering;

use zerocopy::{FromBytes, IntoBytes};

use crate::memory::{self, Place};

/// As in `std`.
#[track_caller]
pub fn fence(order: Ordering) {
    memory::fence(order);
}

/// Modelled as a real fence. The watcher reads a dead thread's memory as a signal handler on that
/// thread would, and a compiler fence is enough for that.
#[track_caller]
pub fn compiler_fence(order: Ordering) {
    memory::fence(order);
}

macro_rules! atomic {
    ($($name:ident($int:ty),)*) => {$(
        /// As in `std`.
        #[derive(Debug, Default, FromBytes, IntoBytes)]
        #[repr(transparent)]
        pub struct $name(std::sync::atomic::$name);

        impl From<$int> for $name {
            fn from(value: $int) -> Self {
                Self::new(value)
            }
        }

        #[expect(missing_docs, clippy::missing_safety_doc, reason = "they are `std`'s")]
        impl $name {
            pub const fn new(value: $int) -> Self {
                Self(std::sync::atomic::$name::new(value))
            }

            pub unsafe fn from_ptr<'a>(pointer: *mut $int) -> &'a Self {
                // SAFETY: the layouts are the same, and the caller vouches for the rest.
                unsafe { &*pointer.cast() }
            }

            pub fn get_mut(&mut self) -> &mut $int {
                self.0.get_mut()
            }

            pub fn into_inner(self) -> $int {
                self.0.into_inner()
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $int {
                match Place::modelled(self) {
                    Some(place) => place.load(order) as $int,
                    None => self.0.load(order),
                }
            }

            #[track_caller]
            pub fn store(&self, value: $int, order: Ordering) {
                match Place::modelled(self) {
                    Some(place) => place.store(value as u64, order),
                    None => self.0.store(value, order),
                }
            }

            #[track_caller]
            pub fn fetch_update(
                &self,
                set: Ordering,
                fetch: Ordering,
                mut change: impl FnMut($int) -> Option<$int>,
            ) -> Result<$int, $int> {
                let Some(place) = Place::modelled(self) else {
                    return self.0.fetch_update(set, fetch, change);
                };
                let old = place.update(set, fetch, |old| Some(change(old as $int)? as u64));
                old.map(|old| old as $int).map_err(|old| old as $int)
            }

            #[track_caller]
            pub fn compare_exchange(
                &self,
                expected: $int,
                new: $int,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$int, $int> {
                self.fetch_update(success, failure, |old| (old == expected).then_some(new))
            }

            #[track_caller]
            pub fn swap(&self, value: $int, order: Ordering) -> $int {
                self.apply(order, |_| value)
            }

            #[track_caller]
            pub fn fetch_add(&self, value: $int, order: Ordering) -> $int {
                self.apply(order, |old| old.wrapping_add(value))
            }

            #[track_caller]
            pub fn fetch_max(&self, value: $int, order: Ordering) -> $int {
                self.apply(order, |old| old.max(value))
            }

            #[track_caller]
            pub fn fetch_sub(&self, value: $int, order: Ordering) -> $int {
                self.apply(order, |old| old.wrapping_sub(value))
            }

            #[track_caller]
            pub fn fetch_or(&self, value: $int, order: Ordering) -> $int {
                self.apply(order, |old| old | value)
            }

            #[track_caller]
            fn apply(&self, order: Ordering, change: impl Fn($int) -> $int) -> $int {
                self.fetch_update(order, Ordering::Relaxed, |old| Some(change(old))).unwrap()
            }
        }
    )*};
}

atomic! {
    AtomicI32(i32),
    AtomicU32(u32),
    AtomicU64(u64),
}
