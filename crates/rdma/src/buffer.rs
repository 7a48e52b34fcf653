//! Registered memory.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::mm::MapFlags;
use shunt_mlx5::wqe::{DataSegment, RemoteSegment};
use shunt_sys::Mapping;
use shunt_verbs::{DeviceMemory, MemoryRegion, PeerAccess, ProtectionDomain};

use crate::error::within;
use crate::{Error, Result};

/// A zeroed, page-aligned memory region that is registered with one adapter.
///
/// Bytes that are read while a request writes them may be old or new.
#[derive(Debug)]
pub struct Buffer {
    /// Declared first, so that the region is deregistered before the pages are unmapped.
    region: MemoryRegion,
    pages: Mapping,
}

/// Memory on the card itself, for peers to write and read.
#[derive(Debug)]
pub struct DeviceBuffer(DeviceMemory);

/// A part of a [`Buffer`]: where a request's data comes from, or goes.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub(crate) start: NonNull<u8>,
    pub(crate) len: u32,
    pub(crate) key: u32,
    buffer: PhantomData<&'a Buffer>,
}

/// An address in a peer's memory, and the key that the peer's card checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address in the peer's process.
    pub address: u64,
    /// The key of the peer's buffer.
    pub key: u32,
}

impl Buffer {
    /// The longest message that a ConnectX carries.
    const LONGEST: u64 = 1 << 30;

    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        len: usize,
        peers: PeerAccess,
    ) -> Result<Self> {
        within("a buffer's length", len as u64, Self::LONGEST)?;
        let pages = Mapping::anonymous(len, MapFlags::empty())
            .map_err(shunt_verbs::Error::during("map a buffer"))?;
        // SAFETY: the pages hold nothing else, and outlast the region.
        let region = unsafe { MemoryRegion::shared(domain, pages.memory(), peers) }?;
        Ok(Self { region, pages })
    }

    /// The address and key with which a peer reaches the first byte.
    pub fn remote(&self) -> Remote {
        let address = self.pages.as_ptr().expose_provenance() as u64;
        Remote { address, key: self.region.remote_key() }
    }

    /// The `len` bytes at `offset`.
    pub fn span(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        let size = self.pages.len();
        if offset.checked_add(len).is_none_or(|end| end > size) {
            let message = format!("{len} bytes at {offset} are not within a buffer of {size}");
            return Err(Error::Invalid(message));
        }
        // SAFETY: the offset was just checked.
        let start = unsafe { self.pages.memory().cast::<u8>().add(offset) };
        Ok(Span { start, len: len as u32, key: self.region.key(), buffer: PhantomData })
    }

    /// Copies `bytes` in at `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.span(offset, bytes.len())?.start.as_ptr();
        // SAFETY: the range is in the buffer, to which there is never a reference.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// Fills `bytes` from `offset` on.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.span(offset, bytes.len())?.copy_to(bytes);
        Ok(())
    }
}

impl DeviceBuffer {
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        len: usize,
        most: usize,
        peers: PeerAccess,
    ) -> Result<Self> {
        if len > most {
            return Err(Error::Invalid(format!(
                "{len} bytes of device memory are needed, and the card has {most}"
            )));
        }
        let mut memory = DeviceMemory::new(domain, len, peers)?;
        memory.write(0, &vec![0; memory.size()]);
        Ok(Self(memory))
    }

    /// The address and key with which a peer reaches the first byte.
    pub fn remote(&self) -> Remote {
        Remote { address: 0, key: self.0.remote_key() }
    }

    /// A copy of all of it.
    pub fn contents(&self) -> Vec<u8> {
        self.0.contents()
    }
}

impl Span<'_> {
    /// Copies the bytes to the start of `room` and returns them, if they fit.
    pub(crate) fn copy_to(self, room: &mut [u8]) -> Option<&[u8]> {
        let room = room.get_mut(..self.len as usize)?;
        // SAFETY: the span is in a borrowed buffer, to which there is never a reference.
        unsafe { self.start.as_ptr().copy_to_nonoverlapping(room.as_mut_ptr(), room.len()) };
        Some(room)
    }

    pub(crate) fn address(self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    pub(crate) fn segment(self) -> DataSegment {
        DataSegment::new(self.address(), self.len, self.key)
    }
}

impl Remote {
    /// The place `offset` bytes further on.
    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }

    pub(crate) fn segment(self) -> RemoteSegment {
        RemoteSegment::new(self.address, self.key)
    }
}
