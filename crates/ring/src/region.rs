//! Memory that a device reads in place.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use shunt_device::{Commands, MemoryKey};

const NO_KEY: u64 = u64::MAX;

/// Memory that is registered, or is about to be. It stays in place until the device is done with it.
pub struct Region {
    memory: NonNull<[u8]>,
    key: AtomicU64,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: a region never reads or writes the memory, and only passes its address on.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// # Safety
    /// The memory stays mapped, and is put to no other use, while `owner` lives.
    pub unsafe fn new(memory: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Self {
        Self { memory, key: AtomicU64::new(NO_KEY), _owner: Box::new(owner) }
    }

    /// What frames name it by. Without a key their payloads are copied.
    #[inline(always)]
    pub fn key(&self) -> Option<MemoryKey> {
        self.key.load(Acquire).try_into().ok().map(MemoryKey)
    }

    pub(crate) fn register(&self, device: &mut dyn Commands) {
        // SAFETY: the ring keeps the region, and so its owner, until it is deregistered.
        let key = unsafe { device.register(self.memory) };
        self.key.store(key.map_or(NO_KEY, |key| key.0.into()), Release);
    }

    pub(crate) fn deregister(&self, device: &mut dyn Commands) {
        self.key().into_iter().for_each(|key| device.deregister(key));
    }
}
