//! A protection domain, and the registered memory and address handles in it.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::error::{created, destroyed};
use crate::ffi::*;
use crate::{Context, Result};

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

/// The way to one InfiniBand port on the local subnet.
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
unsafe impl Send for AddressHandle {}

impl ProtectionDomain {
    /// Makes an empty domain.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { (context.verbs.ibv_alloc_pd)(context.raw.as_ptr()) };
        let raw = created("allocate a protection domain", raw)?;
        Ok(Arc::new(Self { raw, context: Arc::clone(context) }))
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
        let register = domain.context.verbs.ibv_reg_mr;
        let access = if writable { IBV_ACCESS_LOCAL_WRITE } else { 0 };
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
        let mut path =
            ibv_ah_attr { dlid: lid, sl: service_level, port_num: port, ..Default::default() };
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
