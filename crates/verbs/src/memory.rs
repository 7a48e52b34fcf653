//! A protection domain, and the registered memory and address handles in it.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::error::{created, destroyed, provided, status};
use crate::ffi::*;
use crate::{Context, Path, Result};

/// The scope within which memory keys and address handles are valid.
#[derive(Debug)]
pub struct ProtectionDomain {
    pub(crate) raw: NonNull<ibv_pd>,
    pub(crate) context: Arc<Context>,
}

/// Memory that the card may use, pinned until this is dropped.
#[derive(Debug)]
pub struct MemoryRegion {
    raw: NonNull<ibv_mr>,
    domain: Arc<ProtectionDomain>,
}

/// What the peers of a domain's queue pairs may do with a region.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerAccess {
    /// RDMA READ.
    pub read: bool,
    /// RDMA WRITE.
    pub write: bool,
}

/// The way to one port.
#[derive(Debug)]
pub struct AddressHandle {
    raw: NonNull<ibv_ah>,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs locks its objects itself, and ties none to a thread.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}
// SAFETY: as above.
unsafe impl Send for AddressHandle {}

impl ProtectionDomain {
    /// Makes an empty domain.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { (context.verbs.ibv_alloc_pd)(context.raw.as_ptr()) };
        let raw = created("allocate a protection domain", raw)?;
        Ok(Arc::new(Self { raw, context: Arc::clone(context) }))
    }

    /// The number by which an mlx5 card's firmware knows it.
    pub fn number(&self) -> Result<u32> {
        const ACTION: &str = "number a protection domain";
        let mlx5 = provided(ACTION, self.context.mlx5.as_ref())?;
        let mut layout = mlx5dv_pd::default();
        let mut request =
            mlx5dv_obj { pd_in: self.raw.as_ptr(), pd_out: &mut layout, ..Default::default() };
        // SAFETY: the domain is live, and libmlx5 reads only the part of the request that is named.
        status(ACTION, unsafe { (mlx5.mlx5dv_init_obj)(&mut request, MLX5DV_OBJ_PD) })?;
        Ok(layout.pdn)
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: every object in the domain held it alive, so none is left.
        let outcome = unsafe { (self.context.verbs.ibv_dealloc_pd)(self.raw.as_ptr()) };
        destroyed("free a protection domain", outcome);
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
        let read = if peers.read { IBV_ACCESS_REMOTE_READ } else { 0 };
        let write = if peers.write { IBV_ACCESS_REMOTE_WRITE } else { 0 };
        // SAFETY: the same contract.
        unsafe { Self::register(domain, memory, IBV_ACCESS_LOCAL_WRITE | read | write) }
    }

    /// # Safety
    /// As for [`new`](Self::new).
    unsafe fn register(
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        access: c_int,
    ) -> Result<Self> {
        let register = domain.context.verbs.ibv_reg_mr;
        // SAFETY: the domain is live, and the caller vouches for the memory.
        let raw =
            unsafe { register(domain.raw.as_ptr(), memory.as_ptr().cast(), memory.len(), access) };
        Ok(Self { raw: created("register memory", raw)?, domain: Arc::clone(domain) })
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

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is live, and is not used again.
        let outcome = unsafe { (self.domain.context.verbs.ibv_dereg_mr)(self.raw.as_ptr()) };
        destroyed("deregister memory", outcome);
    }
}

impl AddressHandle {
    /// The way from the local `port` to the port with this LID.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        port: u8,
        lid: u16,
        service_level: u8,
    ) -> Result<Self> {
        let path = Path { port, lid, global: None };
        Self::create(domain, ibv_ah_attr { sl: service_level, ..path.attributes() })
    }

    /// The MAC address that an mlx5 RoCE port sends to along `path`: the peer's, or a router's.
    /// The kernel looks it up, and may wait for an answer from the network.
    pub fn next_hop(domain: &Arc<ProtectionDomain>, path: &Path) -> Result<[u8; 6]> {
        Ok(Self::create(domain, path.attributes())?.expose()?.rmac)
    }

    /// The path as an mlx5 card's WQEs carry it.
    pub fn vector(&self) -> Result<[u8; 48]> {
        // SAFETY: the structure is nothing but bytes.
        self.expose().map(|vector| unsafe { std::mem::transmute(vector) })
    }

    fn expose(&self) -> Result<mlx5_wqe_av> {
        const ACTION: &str = "read an address handle";
        let mlx5 = provided(ACTION, self.domain.context.mlx5.as_ref())?;
        let mut layout = mlx5dv_ah::default();
        let mut request =
            mlx5dv_obj { ah_in: self.as_ptr(), ah_out: &mut layout, ..Default::default() };
        // SAFETY: the handle is live, and libmlx5 points `av` into it.
        unsafe {
            status(ACTION, (mlx5.mlx5dv_init_obj)(&mut request, MLX5DV_OBJ_AH))?;
            Ok(layout.av.read())
        }
    }

    fn create(domain: &Arc<ProtectionDomain>, mut path: ibv_ah_attr) -> Result<Self> {
        // SAFETY: the domain is live.
        let raw = unsafe { (domain.context.verbs.ibv_create_ah)(domain.raw.as_ptr(), &mut path) };
        Ok(Self { raw: created("create an address handle", raw)?, domain: Arc::clone(domain) })
    }

    /// For a work request, which must complete before this is dropped.
    pub fn as_ptr(&self) -> *mut ibv_ah {
        self.raw.as_ptr()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        let outcome = unsafe { (self.domain.context.verbs.ibv_destroy_ah)(self.raw.as_ptr()) };
        destroyed("destroy an address handle", outcome);
    }
}
