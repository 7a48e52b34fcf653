//! A protection domain, and the registered memory in it.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::error::created;
use crate::ffi::*;
use crate::owned::Owned;
use crate::{Context, Result};

/// The scope within which memory keys and address handles are valid.
#[derive(Debug)]
pub struct ProtectionDomain {
    pub(crate) raw: Owned<ibv_pd>,
    pub(crate) context: Arc<Context>,
}

/// Memory that the card may use, pinned until this is dropped.
#[derive(Debug)]
pub struct MemoryRegion {
    raw: Owned<ibv_mr>,
    _domain: Arc<ProtectionDomain>,
}

/// What the peers of a domain's queue pairs may do with a region.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerAccess {
    /// RDMA READ.
    pub read: bool,
    /// RDMA WRITE.
    pub write: bool,
}

impl PeerAccess {
    /// The flags of a region that the card may also write.
    pub(crate) fn flags(self) -> c_int {
        let read = if self.read { IBV_ACCESS_REMOTE_READ } else { 0 };
        let write = if self.write { IBV_ACCESS_REMOTE_WRITE } else { 0 };
        IBV_ACCESS_LOCAL_WRITE | read | write
    }
}

impl ProtectionDomain {
    /// Makes an empty domain.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { (context.verbs.ibv_alloc_pd)(context.raw.as_ptr()) };
        let raw = created("allocate a protection domain", raw)?;
        let destroy = context.verbs.ibv_dealloc_pd;
        // SAFETY: the domain is new, and every object in it holds it alive.
        let raw = unsafe { Owned::new(raw, destroy, "free a protection domain") };
        Ok(Arc::new(Self { raw, context: Arc::clone(context) }))
    }

    /// The number by which an mlx5 card's firmware knows it.
    pub fn number(&self) -> Result<u32> {
        let mut layout = mlx5dv_pd::default();
        let request =
            mlx5dv_obj { pd_in: self.raw.as_ptr(), pd_out: &mut layout, ..Default::default() };
        // SAFETY: the domain is live, and so is `layout`.
        unsafe { self.context.expose("number a protection domain", MLX5DV_OBJ_PD, request) }?;
        Ok(layout.pdn)
    }
}

impl MemoryRegion {
    /// Lets the card read `memory`, and write it if `writable`. No peer gets access.
    ///
    /// # Safety
    /// The memory stays mapped until this is dropped. It shares no page with anything that a forked
    /// child needs, since on older kernels the child does not inherit it.
    pub unsafe fn new(
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        writable: bool,
    ) -> Result<Self> {
        // SAFETY: the same contract.
        unsafe { Self::register(domain, memory, if writable { IBV_ACCESS_LOCAL_WRITE } else { 0 }) }
    }

    /// Lets the card read and write `memory`, and peers do what `peers` says.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn shared(
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        peers: PeerAccess,
    ) -> Result<Self> {
        // SAFETY: the same contract.
        unsafe { Self::register(domain, memory, peers.flags()) }
    }

    /// # Safety
    /// As for [`new`](Self::new).
    unsafe fn register(
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        access: c_int,
    ) -> Result<Self> {
        let (verbs, start) = (&domain.context.verbs, memory.as_ptr().cast());
        // SAFETY: the domain is live, the caller vouches for the memory, and the region is new.
        let raw = unsafe {
            let raw = (verbs.ibv_reg_mr)(domain.raw.as_ptr(), start, memory.len(), access);
            Owned::new(created("register memory", raw)?, verbs.ibv_dereg_mr, "deregister memory")
        };
        Ok(Self { raw, _domain: Arc::clone(domain) })
    }

    /// The key that names this memory in a work request.
    pub fn key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { self.raw.as_ref().lkey }
    }

    /// The key that names it in a peer's work request.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { self.raw.as_ref().rkey }
    }
}
