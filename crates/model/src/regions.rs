//! Registered memory: the only buffers that the card may touch.

use std::ptr::NonNull;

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

/// A key is a slot's index and then a byte that changes at each reuse, so a stale key fails.
#[derive(Debug, Default)]
pub(crate) struct Regions {
    slots: Vec<(u8, Option<Region>)>,
    free: Vec<usize>,
}

impl Regions {
    /// # Safety
    /// The region's memory stays valid for its access until it is removed.
    pub(crate) unsafe fn insert(&mut self, region: Region) -> u32 {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push((0x33, None));
            self.slots.len() - 1
        });
        let variant = self.slots[index].0.wrapping_add(1);
        self.slots[index] = (variant, Some(region));
        ((index + FIRST_INDEX) as u32) << 8 | u32::from(variant)
    }

    pub(crate) fn remove(&mut self, key: u32) -> Option<()> {
        let (index, _) = self.find(key)?;
        self.slots[index].1 = None;
        self.free.push(index);
        Some(())
    }

    pub(crate) fn count(&self) -> usize {
        self.slots.len() - self.free.len()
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
        Ok(region.memory.cast::<u8>().as_ptr().wrapping_add(offset))
    }

    #[inline]
    fn find(&self, key: u32) -> Option<(usize, &Region)> {
        let index = ((key >> 8) as usize).checked_sub(FIRST_INDEX)?;
        let (variant, region) = self.slots.get(index)?;
        region.as_ref().filter(|_| *variant == key as u8).map(|region| (index, region))
    }
}
