//! Memory on an mlx5 card itself, which the card reads without crossing the bus.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::error::{created, provided};
use crate::ffi::*;
use crate::owned::Owned;
use crate::{PeerAccess, ProtectionDomain, Result};

/// Registered device memory. Work requests name its bytes by their offsets.
#[derive(Debug)]
pub struct DeviceMemory {
    region: Owned<ibv_mr>,
    _memory: Owned<ibv_dm>,
    words: NonNull<[u64]>,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: the mapping is tied to no thread, and only `&mut self` writes to it.
unsafe impl Send for DeviceMemory {}
// SAFETY: as above.
unsafe impl Sync for DeviceMemory {}

impl DeviceMemory {
    /// The card takes only whole, aligned words of this size from the processor.
    pub const WORD: usize = size_of::<u64>();

    /// Allocates at least `len` bytes, whose contents are unknown. All processes share the card's
    /// memory, so a refusal is usual.
    pub fn new(domain: &Arc<ProtectionDomain>, len: usize, peers: PeerAccess) -> Result<Self> {
        const ACTION: &str = "allocate device memory";
        const UNIT: usize = 64;
        let (context, length) = (&domain.context, len.next_multiple_of(UNIT));
        let all = provided(ACTION, context.extended())?;
        let (free, register) = (provided(ACTION, all.free_dm)?, provided(ACTION, all.reg_dm_mr)?);
        let (mut request, mut layout) =
            (ibv_alloc_dm_attr { length, ..Default::default() }, mlx5dv_dm::default());
        // SAFETY: the domain is live, both objects are new, and the region is destroyed first.
        unsafe {
            let raw = provided(ACTION, all.alloc_dm)?(context.raw.as_ptr(), &mut request);
            let memory = Owned::new(created(ACTION, raw)?, free, "free device memory");
            let object =
                mlx5dv_obj { dm_in: memory.as_ptr(), dm_out: &mut layout, ..Default::default() };
            context.expose("map device memory", MLX5DV_OBJ_DM, object)?;
            let start = created("map device memory", layout.buf)?.cast();
            let access = IBV_ACCESS_ZERO_BASED | peers.flags();
            let raw = register(domain.raw.as_ptr(), memory.as_ptr(), 0, length, access);
            let raw = created("register device memory", raw)?;
            Ok(Self {
                region: Owned::new(raw, context.verbs.ibv_dereg_mr, "deregister device memory"),
                _memory: memory,
                words: NonNull::slice_from_raw_parts(start, length / Self::WORD),
                _domain: Arc::clone(domain),
            })
        }
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.words.len() * Self::WORD
    }

    /// The key that names it in a work request.
    pub fn key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { self.region.as_ref().lkey }
    }

    /// The key that names it in a peer's work request.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { self.region.as_ref().rkey }
    }

    /// Copies `bytes` in from word number `first` on, as far as they fit, and pads the last word.
    /// The card has them before any later store.
    pub fn write(&mut self, first: usize, bytes: &[u8]) {
        let (whole, rest) = bytes.as_chunks::<{ Self::WORD }>();
        let mut last = [0; Self::WORD];
        last[..rest.len()].copy_from_slice(rest);
        let words = whole.iter().chain((!rest.is_empty()).then_some(&last));
        for (index, word) in (first..self.words.len()).zip(words) {
            // SAFETY: the index is within the mapping.
            unsafe {
                self.words.cast::<u64>().add(index).write_volatile(u64::from_ne_bytes(*word))
            };
        }
        // The mapping combines writes.
        shunt_mlx5::barrier::flush_stores();
    }

    /// A copy of all of it.
    pub fn contents(&self) -> Vec<u8> {
        // SAFETY: each index is within the mapping.
        let word = |index| unsafe { self.words.cast::<u64>().add(index).read_volatile() };
        (0..self.words.len()).flat_map(|index| word(index).to_ne_bytes()).collect()
    }
}
