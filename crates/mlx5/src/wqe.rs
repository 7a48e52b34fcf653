//! The segments of a work queue entry (WQE), as in rdma-core's `mlx5dv.h`.

use core::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes};

/// The unit in which a WQE's length is counted (DS).
pub const SEGMENT: usize = 16;
/// The unit in which a send queue is allotted (WQEBB).
pub const BLOCK: usize = 64;
/// The most segments that a control segment can count.
pub const MAX_SEGMENTS: usize = 63;
/// The bits of a WQE counter that the card sees.
pub const COUNTER_MASK: u32 = 0xffff;
/// The most entries in a work queue, so that its counter tells a full queue from an empty one.
pub const LARGEST_QUEUE: u32 = 1 << 15;
/// The inline header that satisfies every card: Ethernet, with room for a VLAN tag.
pub const MIN_INLINE_HEADER: usize = 18;

/// The unit in which Shunt has a striding receive queue allot its memory to frames.
pub const STRIDE: usize = 128;
/// The strides in each of its WQEs: the fewest that every card allows.
pub const STRIDES_PER_WQE: u32 = 512;

/// What a send WQE asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    /// Nothing; the card skips the WQE, whatever its length.
    Nop = 0x00,
    /// An RDMA WRITE.
    Write = 0x08,
    /// An RDMA WRITE that also completes a receive, with an immediate.
    WriteWithImmediate = 0x09,
    /// One packet or message.
    Send = 0x0a,
    /// A message with an immediate.
    SendWithImmediate = 0x0b,
    /// A TCP payload that the card cuts into segments.
    Segment = 0x0e,
    /// An RDMA READ.
    Read = 0x10,
    /// Several packets, each of which is one data segment or one inline segment.
    MultiPacket = 0x29,
}

/// Starts every send WQE (`mlx5_wqe_ctrl_seg`).
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct ControlSegment {
    /// A modifier (8 bits), counter (16) and opcode (8).
    operation: U32,
    /// Queue number (24 bits) and segments (8).
    queue: U32,
    flags: U32,
    immediate: U32,
}

impl ControlSegment {
    /// The offset of the immediate, which [`new`](Self::new) leaves 0.
    pub const IMMEDIATE: usize = offset_of!(Self, immediate);

    const WANT_COMPLETION: u32 = 0x08;

    /// The head of a WQE of `segments`, this one included, whose first block is number `counter`.
    #[inline(always)]
    pub fn new(opcode: Opcode, counter: u16, queue: u32, segments: usize, signal: bool) -> Self {
        Self {
            operation: U32::new(u32::from(counter) << 8 | opcode as u32),
            queue: U32::new(queue << 8 | segments as u32),
            flags: U32::new(if signal { Self::WANT_COMPLETION } else { 0 }),
            immediate: U32::ZERO,
        }
    }

    /// Replaces the counter and the number of segments.
    #[inline(always)]
    pub fn place(&mut self, counter: u16, segments: usize) {
        self.operation.as_mut_bytes()[1..3].copy_from_slice(&counter.to_be_bytes());
        self.queue.as_mut_bytes()[3] = segments as u8;
    }
}

/// The fixed part of an Ethernet segment (`mlx5_wqe_eth_seg`). The inline header follows directly.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct EthernetSegment {
    parser_offsets: U32,
    checksum_flags: u8,
    parser_flags: u8,
    segment_size: U16,
    metadata: U32,
    inline_header_len: U16,
}

impl EthernetSegment {
    const IP_AND_TRANSPORT_CHECKSUMS: u8 = 0x40 | 0x80;

    /// `segment_size` is 0 except with [`Opcode::Segment`].
    #[inline(always)]
    pub fn new(checksums: bool, segment_size: u16, inline_header_len: u16) -> Self {
        Self {
            parser_offsets: U32::ZERO,
            checksum_flags: if checksums { Self::IP_AND_TRANSPORT_CHECKSUMS } else { 0 },
            parser_flags: 0,
            segment_size: U16::new(segment_size),
            metadata: U32::ZERO,
            inline_header_len: U16::new(inline_header_len),
        }
    }

    /// For one frame, whose first [`MIN_INLINE_HEADER`] bytes follow.
    #[inline(always)]
    pub fn with_min_header(checksums: bool) -> Self {
        Self::new(checksums, 0, MIN_INLINE_HEADER as u16)
    }
}

/// Says where an unreliable datagram goes (`mlx5_wqe_av`).
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct AddressVector {
    queue_key: U32,
    reserved: U32,
    queue_pair: U32,
    path: [u8; 36],
}

impl AddressVector {
    /// Marks the vector as the long form, which is the only one that cards take.
    const EXTENDED: u32 = 1 << 31;

    /// To a queue pair at the end of the path that an address handle's `vector` describes.
    pub fn new(vector: [u8; 48], queue_pair: u32, queue_key: u32) -> Self {
        let [_, _, _, _, _, _, _, _, _, _, _, _, path @ ..] = vector;
        Self {
            queue_key: U32::new(queue_key),
            reserved: U32::ZERO,
            queue_pair: U32::new(Self::EXTENDED | queue_pair),
            path,
        }
    }
}

/// Names the peer's memory in an RDMA WRITE or READ (`mlx5_wqe_raddr_seg`).
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct RemoteSegment {
    address: U64,
    memory_key: U32,
    reserved: U32,
}

impl RemoteSegment {
    /// The memory from `address` on.
    #[inline(always)]
    pub fn new(address: u64, memory_key: u32) -> Self {
        Self { address: U64::new(address), memory_key: U32::new(memory_key), reserved: U32::ZERO }
    }
}

/// Points the card at registered memory (`mlx5_wqe_data_seg`).
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct DataSegment {
    len: U32,
    memory_key: U32,
    address: U64,
}

impl DataSegment {
    /// Ends a receive WQE that has room for more segments.
    pub const END: Self = Self::new(0, 0, Self::INVALID_KEY);

    const INVALID_KEY: u32 = 0x100;

    /// `len` bytes at `address`. A length of 0 means 2 GiB to the card: never post one.
    #[inline(always)]
    pub const fn new(address: u64, len: u32, memory_key: u32) -> Self {
        Self { len: U32::new(len), memory_key: U32::new(memory_key), address: U64::new(address) }
    }

    /// The same length at another address.
    #[inline(always)]
    pub fn moved_to(&self, address: u64, memory_key: u32) -> Self {
        Self::new(address, self.len.get(), memory_key)
    }

    /// Where the memory starts.
    #[inline(always)]
    pub fn address(&self) -> u64 {
        self.address.get()
    }

    /// The key under which it is registered.
    #[inline(always)]
    pub fn memory_key(&self) -> u32 {
        self.memory_key.get()
    }

    /// Whether the length is 0.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == U32::ZERO
    }
}

/// Announces data inside the WQE (`mlx5_wqe_inl_data_seg`). The bytes follow directly.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct InlineSegment(U32);

impl InlineSegment {
    /// Distinguishes it from a [`DataSegment`], whose length lies in the same place.
    const INLINE: u32 = 1 << 31;

    /// Announces `len` bytes.
    #[inline(always)]
    pub fn new(len: u32) -> Self {
        Self(U32::new(Self::INLINE | len))
    }
}

const _: () = {
    assert!(size_of::<ControlSegment>() == SEGMENT);
    assert!(offset_of!(ControlSegment, flags) == 8);
    assert!(ControlSegment::IMMEDIATE == 12);
    assert!(size_of::<AddressVector>() == 3 * SEGMENT);
    assert!(offset_of!(AddressVector, queue_pair) == 8);
    assert!(size_of::<RemoteSegment>() == SEGMENT);
    assert!(offset_of!(RemoteSegment, memory_key) == 8);
    assert!(size_of::<EthernetSegment>() == 14);
    assert!(offset_of!(EthernetSegment, checksum_flags) == 4);
    assert!(offset_of!(EthernetSegment, segment_size) == 6);
    assert!(offset_of!(EthernetSegment, inline_header_len) == 12);
    assert!(size_of::<DataSegment>() == SEGMENT);
    assert!(offset_of!(DataSegment, memory_key) == 4);
    assert!(offset_of!(DataSegment, address) == 8);
};
