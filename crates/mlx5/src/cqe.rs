//! A completion queue entry (CQE), as `mlx5_cqe64` and `mlx5_err_cqe` in rdma-core's `mlx5dv.h`.

use core::fmt;
use core::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};

/// The bits of a completion queue's consumer index that the card sees.
pub const INDEX_MASK: u32 = 0x00ff_ffff;
/// The most entries in a completion queue, so that its index tells a full queue from an empty one.
pub const LARGEST_QUEUE: u32 = 1 << 23;

/// A 64-byte entry, or the second half of a 128-byte one.
#[derive(Debug)]
#[repr(C)]
pub struct Cqe {
    _hashes: [u8; 28],
    verified: u8,
    _header_types: [u8; 7],
    immediate: U32,
    _application: [u8; 4],
    byte_count: U32,
    /// In an error entry, the last byte is the syndrome and the one before it the vendor's.
    timestamp: U64,
    queue_or_tag: U32,
    wqe_counter: U16,
    _signature: u8,
    opcode_and_owner: u8,
}

const _: () = {
    assert!(size_of::<Cqe>() == 64);
    assert!(offset_of!(Cqe, verified) == 28);
    assert!(offset_of!(Cqe, immediate) == 36);
    assert!(offset_of!(Cqe, byte_count) == 44);
    assert!(offset_of!(Cqe, timestamp) == 48);
    assert!(offset_of!(Cqe, queue_or_tag) == 56);
    assert!(offset_of!(Cqe, wqe_counter) == 60);
    assert!(Cqe::OWNERSHIP_BYTE == 63);
};

impl Cqe {
    /// The offset of the byte that the card writes last.
    pub const OWNERSHIP_BYTE: usize = offset_of!(Cqe, opcode_and_owner);

    /// That byte in an entry that the card has never written.
    pub const FRESH: u8 = Self::NEVER_WRITTEN << 4;

    const WRITTEN_WITH_IMMEDIATE: u8 = 1;
    const RECEIVED_WITH_IMMEDIATE: u8 = 3;
    const SEND_ERROR: u8 = 13;
    const NEVER_WRITTEN: u8 = 15;
    const IP_AND_TRANSPORT_VERIFIED: u8 = 0x02 | 0x04;
    const FLOW_TAG_MASK: u32 = 0x00ff_ffff;

    /// Whether an entry with this ownership byte was written in the current lap of its ring.
    #[inline(always)]
    pub fn is_ready(ownership_byte: u8, odd_lap: bool) -> bool {
        ownership_byte & 1 == u8::from(odd_lap) && ownership_byte >> 4 != Self::NEVER_WRITTEN
    }

    /// Why the WQE failed, if it did. Of the other fields only the counter then holds.
    #[inline(always)]
    pub fn error(&self) -> Option<Syndrome> {
        // Send and receive errors are the two highest opcodes that the card writes.
        let [.., vendor, cause] = self.timestamp.to_bytes();
        (self.opcode_and_owner >> 4 >= Self::SEND_ERROR).then_some(Syndrome { cause, vendor })
    }

    /// The completed WQE's counter; for a send, that of its first block.
    #[inline(always)]
    pub fn wqe_counter(&self) -> u16 {
        self.wqe_counter.get()
    }

    /// The received length.
    #[inline(always)]
    pub fn byte_count(&self) -> u32 {
        self.byte_count.get()
    }

    /// The immediate that came with a message or an RDMA WRITE, if any did.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        let opcode = self.opcode_and_owner >> 4;
        matches!(opcode, Self::WRITTEN_WITH_IMMEDIATE | Self::RECEIVED_WITH_IMMEDIATE)
            .then(|| self.immediate.get())
    }

    /// Whether the card found both checksums right. If not, it may not have looked.
    #[inline(always)]
    pub fn checksums_verified(&self) -> bool {
        self.verified & Self::IP_AND_TRANSPORT_VERIFIED == Self::IP_AND_TRANSPORT_VERIFIED
    }

    /// The tag of the rule that steered a raw packet, or 0.
    #[inline(always)]
    pub fn flow_tag(&self) -> u32 {
        self.queue_or_tag.get() & Self::FLOW_TAG_MASK
    }

    /// The card's tick counter at completion.
    #[inline(always)]
    pub fn timestamp(&self) -> u64 {
        self.timestamp.get()
    }
}

/// What the byte count of a striding queue's entry holds (`mpwrq_cqe_bc` in Linux).
#[derive(Clone, Copy, Debug)]
pub struct StridingCount(pub u32);

impl StridingCount {
    /// The frame's length, or `None` for a filler, which only uses up the rest of a WQE.
    #[inline(always)]
    pub fn frame_len(self) -> Option<usize> {
        (self.0 >> 31 == 0).then_some(usize::from(self.0 as u16))
    }

    /// How many strides were used. DPDK reads fewer bits of this field than Linux does.
    #[inline(always)]
    pub fn strides(self) -> u32 {
        self.0 >> 16 & 0x3fff
    }
}

/// Why a WQE failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome {
    /// The documented cause.
    pub cause: u8,
    /// Detail for the vendor's support.
    pub vendor: u8,
}

impl fmt::Display for Syndrome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.cause {
            0x01 => "wrong length",
            0x02 => "malformed descriptor",
            0x04 => "bad memory key or range",
            0x05 => "flushed after an earlier error",
            0x10 => "bad response",
            0x11 => "local access error",
            0x12 => "remote invalid request error",
            0x13 => "remote access error",
            0x14 => "remote operation error",
            0x15 => "transport retry counter exceeded",
            0x16 => "RNR retry counter exceeded",
            _ => "device error",
        };
        write!(f, "{name} (syndrome {:#04x}, vendor {:#04x})", self.cause, self.vendor)
    }
}
