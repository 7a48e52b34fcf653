//! The single-producer, single-consumer rings that an `AF_XDP` socket shares with the kernel.

use std::marker::PhantomData;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::mm::MapFlags;
use shunt_sys::{Mapping, Result, option};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// A socket's rings, in the order of `struct xdp_mmap_offsets`.
#[derive(Clone, Copy)]
pub(super) enum Role {
    /// Frames that arrived.
    Receive,
    /// Frames to send.
    Send,
    /// Buffers for frames to arrive in.
    Fill,
    /// Buffers whose frames have left.
    Completion,
}

/// `struct xdp_ring_offset`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
struct Offsets {
    producer: usize,
    consumer: usize,
    entries: usize,
    flags: usize,
}

const _: () = assert!(size_of::<Offsets>() == size_of::<libc::xdp_ring_offset>());

#[derive(Debug)]
struct Ring<T> {
    memory: Mapping,
    offsets: Offsets,
    mask: u32,
    /// This side's index, which runs freely.
    next: u32,
    entry: PhantomData<T>,
}

impl<T> Ring<T> {
    fn new(socket: impl AsFd, role: Role, len: usize) -> Result<Self> {
        let (name, page) = match role {
            Role::Receive => (libc::XDP_RX_RING, libc::XDP_PGOFF_RX_RING as u64),
            Role::Send => (libc::XDP_TX_RING, libc::XDP_PGOFF_TX_RING as u64),
            Role::Fill => (libc::XDP_UMEM_FILL_RING, libc::XDP_UMEM_PGOFF_FILL_RING),
            Role::Completion => {
                (libc::XDP_UMEM_COMPLETION_RING, libc::XDP_UMEM_PGOFF_COMPLETION_RING)
            }
        };
        // The kernel refuses a length that is no power of two.
        option::set(&socket, libc::SOL_XDP, name, len as i32)?;
        let mut all = [Offsets::new_zeroed(); 4];
        option::get_bytes(&socket, libc::SOL_XDP, libc::XDP_MMAP_OFFSETS, all.as_mut_bytes())?;
        let offsets = all[role as usize];
        let memory = Mapping::shared(
            socket,
            page,
            offsets.entries + len * size_of::<T>(),
            MapFlags::POPULATE,
        )?;
        Ok(Self { memory, offsets, mask: len as u32 - 1, next: 0, entry: PhantomData })
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: every caller passes the kernel's offset of an aligned word in the mapping.
        unsafe { AtomicU32::from_ptr(self.memory.as_ptr().add(offset).cast()) }
    }

    /// This side's entry.
    #[inline]
    fn entry(&self) -> *mut T {
        let entries = self.memory.as_ptr().wrapping_add(self.offsets.entries).cast::<T>();
        entries.wrapping_add((self.next & self.mask) as usize)
    }
}

/// A ring that the kernel reads. It has an entry for each buffer that can be in it, so never fills.
#[derive(Debug)]
pub(super) struct Producer<T>(Ring<T>);

impl<T> Producer<T> {
    pub(super) fn new(socket: impl AsFd, role: Role, len: usize) -> Result<Self> {
        Ring::new(socket, role, len).map(Self)
    }

    #[inline]
    pub(super) fn push(&mut self, entry: T) {
        // SAFETY: the entry lies in the mapping.
        unsafe { self.0.entry().write(entry) };
        self.0.next = self.0.next.wrapping_add(1);
        // Release: the kernel sees the entry, and its frame, before the index.
        self.0.word(self.0.offsets.producer).store(self.0.next, Release);
    }

    /// How many entries the kernel has yet to take.
    #[inline]
    pub(super) fn waiting(&self) -> u32 {
        self.0.next.wrapping_sub(self.0.word(self.0.offsets.consumer).load(Relaxed))
    }

    /// Whether the kernel will not look at the ring until a system call tells it to.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        self.0.word(self.0.offsets.flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }
}

/// A ring that the kernel writes.
#[derive(Debug)]
pub(super) struct Consumer<T>(Ring<T>);

impl<T: FromBytes> Consumer<T> {
    pub(super) fn new(socket: impl AsFd, role: Role, len: usize) -> Result<Self> {
        Ring::new(socket, role, len).map(Self)
    }

    #[inline]
    pub(super) fn waiting(&self) -> u32 {
        // Acquire: the kernel writes an entry, and its frame, before the index.
        self.0.word(self.0.offsets.producer).load(Acquire).wrapping_sub(self.0.next)
    }

    #[inline]
    pub(super) fn peek(&self) -> Option<T> {
        // SAFETY: the entry lies in the mapping, and any bytes make a `T`.
        (self.waiting() != 0).then(|| unsafe { self.0.entry().read() })
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<T> {
        let entry = self.peek()?;
        self.0.next = self.0.next.wrapping_add(1);
        // Release: the entry has been read before the kernel may overwrite it.
        self.0.word(self.0.offsets.consumer).store(self.0.next, Release);
        Some(entry)
    }
}
