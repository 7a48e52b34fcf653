//! Registered memory: the only buffers that the card may touch.

use std::cell::Cell;
use std::ptr::NonNull;

use slab::Slab;

use crate::Violation;

/// Keeps keys clear of 0 and of 0x100, which ends a receive WQE's list.
const FIRST_INDEX: usize = 0x30;

/// What may be done to a region besides reading it locally. The bits are those of `ibv_access_flags`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access(pub u32);

impl Access {
    /// Only sending from it.
    pub const READ_ONLY: Self = Self(0);
    /// Receiving into it.
    pub const LOCAL_WRITE: Self = Self(1);
    /// A peer's RDMA WRITE.
    pub const REMOTE_WRITE: Self = Self(2);
    /// A peer's RDMA READ.
    pub const REMOTE_READ: Self = Self(4);

    pub(crate) fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

/// A range of registered memory, as a WQE names it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pointer {
    pub(crate) len: usize,
    pub(crate) key: u32,
    pub(crate) address: u64,
}

impl Pointer {
    /// What is left after up to `skip` bytes, which are taken off `skip`.
    #[inline]
    pub(crate) fn after(self, skip: &mut usize) -> Self {
        let skipped = self.len.min(*skip);
        *skip -= skipped;
        Self { len: self.len - skipped, address: self.address.wrapping_add(skipped as u64), ..self }
    }
}

#[derive(Debug)]
pub(crate) struct Region {
    pub(crate) memory: NonNull<[u8]>,
    /// The address by which WQEs know the first byte.
    pub(crate) address: u64,
    pub(crate) domain: u32,
    pub(crate) access: Access,
}

// SAFETY: registered memory belongs to no thread.
unsafe impl Send for Region {}

/// A key is a slot's index and then a byte that changes at each registration, so a stale key fails.
#[derive(Debug, Default)]
pub(crate) struct Regions {
    slots: Slab<(u8, Region)>,
    registrations: u8,
    pub(crate) zero_based_accesses: Cell<u64>,
}

impl Regions {
    /// # Safety
    /// The region's memory stays valid for its access until it is removed.
    pub(crate) unsafe fn insert(&mut self, region: Region) -> u32 {
        self.registrations = self.registrations.wrapping_add(1);
        let variant = self.registrations.wrapping_add(0x33);
        let index = self.slots.insert((variant, region));
        ((index + FIRST_INDEX) as u32) << 8 | u32::from(variant)
    }

    pub(crate) fn remove(&mut self, key: u32) -> Option<()> {
        let (index, _) = self.find(key)?;
        self.slots.try_remove(index).map(drop)
    }

    pub(crate) fn count(&self) -> usize {
        self.slots.len()
    }

    /// Appends the bytes behind `source` to `into`, which may not grow beyond `limit`.
    #[inline]
    pub(crate) fn read(
        &self,
        (domain, access): (u32, Access),
        source: Pointer,
        into: &mut Vec<u8>,
        limit: usize,
    ) -> Result<(), Violation> {
        let start = self.resolve(domain, access, source)?;
        if into.len() + source.len > limit {
            return Err(Violation::Length);
        }
        // SAFETY: the range lies within a registered region.
        into.extend_from_slice(unsafe { std::slice::from_raw_parts(start, source.len) });
        Ok(())
    }

    /// Copies as much of `bytes` to `target` as it holds, and says how much that was.
    #[inline]
    pub(crate) fn write(
        &self,
        (domain, access): (u32, Access),
        target: Pointer,
        bytes: &[u8],
    ) -> Result<usize, Violation> {
        let start = self.resolve(domain, access, target)?;
        let len = bytes.len().min(target.len);
        // SAFETY: the range lies within a region that was registered as writable.
        unsafe { start.copy_from(bytes.as_ptr(), len) };
        Ok(len)
    }

    #[inline]
    pub(crate) fn resolve(
        &self,
        domain: u32,
        access: Access,
        pointer: Pointer,
    ) -> Result<*mut u8, Violation> {
        let region = self.find(pointer.key).map(|(_, region)| region);
        let region = region.filter(|region| region.domain == domain).ok_or(Violation::Key)?;
        let offset = pointer.address.wrapping_sub(region.address) as usize;
        if offset.checked_add(pointer.len).is_none_or(|end| end > region.memory.len()) {
            return Err(Violation::Bounds);
        }
        if !region.access.allows(access) {
            return Err(Violation::Access);
        }
        self.zero_based_accesses.update(|count| count + u64::from(region.address == 0));
        Ok(region.memory.cast::<u8>().as_ptr().wrapping_add(offset))
    }

    #[inline]
    fn find(&self, key: u32) -> Option<(usize, &Region)> {
        let index = ((key >> 8) as usize).checked_sub(FIRST_INDEX)?;
        let (variant, region) = self.slots.get(index)?;
        (*variant == key as u8).then_some((index, region))
    }
}
