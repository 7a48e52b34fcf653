//! Decoding work queue entries.

use crate::Violation;
use crate::bytes::{array, be16, be32, be64};
use crate::regions::Pointer;

/// A basic block (WQEBB): the unit of the send queue and its counter.
pub(crate) const BLOCK: usize = 64;
/// A data segment (DS): the unit of a WQE's size.
pub(crate) const SEGMENT: usize = 16;
/// The most segments in a send WQE.
pub(crate) const MOST_SEGMENTS: usize = 63;
/// The key that ends a receive WQE's list early.
pub(crate) const TERMINATOR_KEY: u32 = 0x100;
const INLINE: u32 = 1 << 31;

pub(crate) mod opcode {
    pub(crate) const NOP: u8 = 0x00;
    pub(crate) const WRITE: u8 = 0x08;
    pub(crate) const WRITE_WITH_IMMEDIATE: u8 = 0x09;
    pub(crate) const SEND: u8 = 0x0a;
    pub(crate) const SEND_WITH_IMMEDIATE: u8 = 0x0b;
    pub(crate) const LSO: u8 = 0x0e;
    pub(crate) const READ: u8 = 0x10;
    pub(crate) const MULTI_PACKET: u8 = 0x29;
}

/// The first 8 bytes of a control segment, which are also the doorbell.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Control {
    pub(crate) modifier: u8,
    pub(crate) index: u16,
    pub(crate) opcode: u8,
    pub(crate) queue: u32,
    pub(crate) segments: usize,
}

impl Control {
    #[inline]
    pub(crate) fn decode(word: u64) -> Self {
        Self {
            modifier: (word >> 56) as u8,
            index: (word >> 40) as u16,
            opcode: (word >> 32) as u8,
            queue: word as u32 >> 8,
            segments: usize::from(word as u8),
        }
    }

    /// The blocks that the WQE takes; one if its size is nonsense.
    #[inline]
    pub(crate) fn blocks(self) -> u16 {
        if (1..=MOST_SEGMENTS).contains(&self.segments) {
            self.segments.div_ceil(BLOCK / SEGMENT) as u16
        } else {
            1
        }
    }
}

/// A send WQE whose control segment is in order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wqe<'a> {
    pub(crate) opcode: u8,
    pub(crate) signalled: bool,
    pub(crate) solicited: bool,
    pub(crate) immediate: u32,
    /// The segments after the control segment.
    pub(crate) body: &'a [u8],
}

impl<'a> Wqe<'a> {
    #[inline]
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, Violation> {
        const SIGNALLED: u8 = 0x08;
        const SOLICITED: u8 = 0x02;
        const FENCES: u8 = 0xe0;
        const KNOWN_FLAGS: u8 = FENCES | SIGNALLED | SOLICITED;
        let control = Control::decode(be64(bytes, 0));
        let [signature, reserved @ .., flags] = array::<4>(bytes, 8);
        if control.modifier != 0 {
            return Err(Violation::Opcode);
        }
        if signature != 0 || reserved != [0; 2] || flags & !KNOWN_FLAGS != 0 {
            return Err(Violation::Reserved);
        }
        let body = bytes.get(SEGMENT..).ok_or(Violation::Size)?;
        Ok(Self {
            opcode: control.opcode,
            signalled: flags & SIGNALLED != 0,
            solicited: flags & SOLICITED != 0,
            immediate: be32(bytes, 12),
            body,
        })
    }
}

/// An Ethernet segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ethernet<'a> {
    pub(crate) ip_checksum: bool,
    pub(crate) transport_checksum: bool,
    pub(crate) mss: usize,
    pub(crate) header: &'a [u8],
    /// The data segments that follow.
    pub(crate) data: Data<'a>,
}

impl<'a> Ethernet<'a> {
    #[inline(always)]
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, Violation> {
        const HEADER_AT: usize = 14;
        const IP_CHECKSUM: u16 = 0x4000;
        const TRANSPORT_CHECKSUM: u16 = 0x8000;
        let end = HEADER_AT + usize::from(be16(bytes, 12));
        let (segment, data) =
            bytes.split_at_checked(end.next_multiple_of(SEGMENT)).ok_or(Violation::Size)?;
        let flags = be16(segment, 4);
        if be32(segment, 0) | be32(segment, 8) != 0
            || flags & !(IP_CHECKSUM | TRANSPORT_CHECKSUM) != 0
        {
            return Err(Violation::Reserved);
        }
        Ok(Self {
            ip_checksum: flags & IP_CHECKSUM != 0,
            transport_checksum: flags & TRANSPORT_CHECKSUM != 0,
            mss: usize::from(be16(segment, 6)),
            header: &segment[HEADER_AT..end],
            data: Data(data),
        })
    }
}

/// What a data segment contributes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Piece<'a> {
    Inline(&'a [u8]),
    Pointer(Pointer),
}

/// A run of data segments.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Data<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for Data<'a> {
    type Item = Result<Piece<'a>, Violation>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let bytes = std::mem::take(&mut self.0);
        let (first, rest) = bytes.split_at_checked(SEGMENT)?;
        let count = be32(first, 0);
        if count & INLINE == 0 {
            self.0 = rest;
            return Some(Ok(Piece::Pointer(pointer(first))));
        }
        let end = 4 + (count & !INLINE) as usize;
        let Some(rest) = bytes.get(end.next_multiple_of(SEGMENT)..) else {
            return Some(Err(Violation::Size));
        };
        self.0 = rest;
        Some(Ok(Piece::Inline(&bytes[4..end])))
    }
}

/// Decodes a pointer segment.
#[inline]
pub(crate) fn pointer(segment: &[u8]) -> Pointer {
    let len = match be32(segment, 0) {
        0 => 1 << 31,
        len => len as usize,
    };
    Pointer { len, key: be32(segment, 4), address: be64(segment, 8) }
}
