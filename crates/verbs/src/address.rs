//! Paths to other ports, and the handles that name them in a work request.

use std::net::Ipv6Addr;
use std::sync::Arc;

use crate::error::created;
use crate::ffi::*;
use crate::owned::Owned;
use crate::{ProtectionDomain, Result};

/// The path from a local port to a peer's.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// The local port, counted from 1.
    pub port: u8,
    /// The peer's LID; 0 on RoCE.
    pub lid: u16,
    /// Always present on RoCE.
    pub global: Option<GlobalPath>,
}

/// The part of a [`Path`] that routers read.
#[derive(Clone, Copy, Debug)]
pub struct GlobalPath {
    /// The peer's GID.
    pub gid: Ipv6Addr,
    /// The local GID's place in its table.
    pub source_index: u8,
}

impl GlobalPath {
    /// How many routers a packet may cross.
    pub const HOP_LIMIT: u8 = 64;
}

impl Path {
    pub(crate) fn attributes(&self) -> ibv_ah_attr {
        let local = ibv_ah_attr { dlid: self.lid, port_num: self.port, ..Default::default() };
        self.global.map_or(local, |global| ibv_ah_attr {
            dgid: global.gid.octets(),
            sgid_index: global.source_index,
            hop_limit: GlobalPath::HOP_LIMIT,
            is_global: 1,
            ..local
        })
    }
}

/// An address handle, which names one remote port in a work request.
#[derive(Debug)]
pub struct AddressHandle {
    raw: Owned<ibv_ah>,
    domain: Arc<ProtectionDomain>,
}

impl AddressHandle {
    /// A handle for the path from the local `port` to the port with this LID.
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
        let mut layout = mlx5dv_ah::default();
        let request =
            mlx5dv_obj { ah_in: self.as_ptr(), ah_out: &mut layout, ..Default::default() };
        // SAFETY: the handle and `layout` are live, and libmlx5 points `av` into the handle.
        unsafe {
            self.domain.context.expose("read an address handle", MLX5DV_OBJ_AH, request)?;
            Ok(layout.av.read())
        }
    }

    fn create(domain: &Arc<ProtectionDomain>, mut path: ibv_ah_attr) -> Result<Self> {
        let verbs = &domain.context.verbs;
        // SAFETY: the domain is live, and the handle is new.
        let raw = unsafe {
            let raw = (verbs.ibv_create_ah)(domain.raw.as_ptr(), &mut path);
            let raw = created("create an address handle", raw)?;
            Owned::new(raw, verbs.ibv_destroy_ah, "destroy an address handle")
        };
        Ok(Self { raw, domain: Arc::clone(domain) })
    }

    /// The raw handle for a work request, which must complete before this is dropped.
    pub fn as_ptr(&self) -> *mut ibv_ah {
        self.raw.as_ptr()
    }
}
