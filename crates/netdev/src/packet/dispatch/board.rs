//! The counts that a dispatcher and its lessees share in memory.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;

use rustix::mm::MapFlags;
use shunt_sys::Mapping;

use super::MOST_RINGS;
use crate::OpenError;
use crate::bpf::{Map, MapKind};
use crate::error::Step;

#[repr(C)]
pub(super) struct Counts {
    /// How many rings are lent.
    pub(super) leases: AtomicU32,
    /// No fewer than the rules that each ring has. Most leases end with none, and then the
    /// dispatcher need not search the map.
    pub(super) rules: [AtomicU32; MOST_RINGS],
}

#[derive(Debug)]
pub(super) struct Board(Mapping);

impl Board {
    /// The memory. Unlike a file, a BPF array cannot be cut short under those who have mapped it.
    pub(super) fn create() -> Result<Map, OpenError> {
        Map::new::<u32, Counts>(MapKind::MappableArray, 1)
            .privileged_step("create a BPF map", "CAP_BPF")
    }

    pub(super) fn map(memory: impl AsFd) -> Result<Self, OpenError> {
        let mapping = Mapping::shared(memory, 0, size_of::<Counts>(), MapFlags::empty());
        mapping.map(Self).step("map a BPF array")
    }

    pub(super) fn counts(&self) -> &Counts {
        // SAFETY: the mapping starts on a page, has this type's size, and holds only atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
