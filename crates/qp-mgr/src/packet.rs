//! Raw-packet WQEs, laid out as libmlx5 lays them out.

use std::ops::RangeInclusive;

use shunt_mlx5::wqe::{
    DataSegment, EthernetSegment, InlineSegment, MIN_INLINE_HEADER, Opcode, SEGMENT,
};
use shunt_sys::copy_short;
use zerocopy::IntoBytes;

use crate::{PostError, SendQueue, Tracking};

/// From UDP over IPv4 to TCP over IPv6 with every option.
const USUAL_HEADERS: RangeInclusive<usize> = 42..=114;
const LONGEST_QUICK_FRAME: usize = 512;

/// How the card treats one frame.
#[derive(Clone, Copy, Debug, Default)]
pub struct PacketOptions {
    /// The card fills in the IP and transport checksums.
    pub checksums: bool,
    /// The WQE is written as usual but marked as a NOP, so nothing is sent.
    pub dummy: bool,
}

impl PacketOptions {
    #[inline(always)]
    pub(crate) fn opcode(self, unless_dummy: Opcode) -> Opcode {
        if self.dummy { Opcode::Nop } else { unless_dummy }
    }
}

impl SendQueue {
    /// Posts a frame that is copied whole into the WQE. `headers` holds more than 18 bytes.
    #[inline]
    pub fn post_inline(
        &mut self,
        headers: &[u8],
        payload: [&[u8]; 2],
        options: PacketOptions,
        tracking: Tracking,
    ) -> Result<(), PostError> {
        let frame = InlineFrame::new(headers, payload, options).ok_or(PostError::BadSize)?;
        self.post(options.opcode(Opcode::Send), frame.body_len(), tracking, |body| {
            frame.write(body)
        })
    }

    /// As [`post_inline`](Self::post_inline), through [`post_quickly`](Self::post_quickly).
    #[inline(always)]
    pub fn post_inline_quickly(
        &mut self,
        headers: &[u8],
        payload: &[u8],
        options: PacketOptions,
    ) -> bool {
        let Some(frame) = InlineFrame::short(headers, payload, options) else { return false };
        self.post_quickly(
            options.opcode(Opcode::Send),
            frame.body_len(),
            #[inline(always)]
            |body| frame.write(body),
        )
    }

    /// As [`post_inline_quickly`](Self::post_inline_quickly), with checksums, and then
    /// [`ring`](Self::ring). It also refuses while other WQEs wait for the doorbell.
    #[inline(always)]
    pub fn send_inline_quickly(&mut self, headers: &[u8], payload: &[u8]) -> bool {
        let options = PacketOptions { checksums: true, dummy: false };
        let Some(frame) = InlineFrame::short(headers, payload, options) else { return false };
        self.send_quickly(
            frame.body_len(),
            #[inline(always)]
            |body| frame.write_bytes(body),
        )
    }

    /// Posts `headers`, copied into the WQE, and then what `pieces` point at. Empty pieces are left
    /// out. With a `segment_size`, the card repeats the headers before each such part of the rest.
    ///
    /// Some cards demand 18 bytes of `headers`. The pieces are the card's until a completion.
    #[inline]
    pub fn post_gather(
        &mut self,
        headers: &[u8],
        pieces: &[DataSegment],
        segment_size: u16,
        options: PacketOptions,
        tracking: Tracking,
    ) -> Result<(), PostError> {
        let pieces = pieces.iter().filter(|piece| !piece.is_empty());
        let ethernet_len = (size_of::<EthernetSegment>() + headers.len()).next_multiple_of(SEGMENT);
        let body_len = ethernet_len + pieces.clone().count() * SEGMENT;
        let ethernet = EthernetSegment::new(options.checksums, segment_size, headers.len() as u16);
        let opcode = if segment_size == 0 { Opcode::Send } else { Opcode::Segment };
        self.post(options.opcode(opcode), body_len, tracking, |body| {
            // SAFETY: `body` has `ethernet_len` bytes for the first two, and a segment per piece.
            unsafe {
                append_short(append_ethernet(body.as_mut_ptr(), ethernet), headers);
                let mut to = body.as_mut_ptr().add(ethernet_len);
                for piece in pieces {
                    to = append(to, piece.as_bytes());
                }
            }
        })
    }
}

/// A frame to be written as an Ethernet segment with its first 18 bytes, and an inline segment.
#[derive(Clone, Copy)]
struct InlineFrame<'a> {
    start: &'a [u8; MIN_INLINE_HEADER],
    other_headers: &'a [u8],
    payload: [&'a [u8]; 2],
    checksums: bool,
}

impl<'a> InlineFrame<'a> {
    #[inline(always)]
    fn new(headers: &'a [u8], payload: [&'a [u8]; 2], options: PacketOptions) -> Option<Self> {
        let (start, other_headers) = headers.split_first_chunk()?;
        let checksums = options.checksums;
        (!other_headers.is_empty()).then_some(Self { start, other_headers, payload, checksums })
    }

    /// Knowing this much of the lengths spares the copies their rarer cases.
    #[inline(always)]
    fn short(headers: &'a [u8], payload: &'a [u8], options: PacketOptions) -> Option<Self> {
        if !(USUAL_HEADERS.contains(&headers.len())
            && headers.len() + payload.len() <= LONGEST_QUICK_FRAME)
        {
            return None;
        }
        Self::new(headers, [payload, &[]], options)
    }

    /// No sum of slices' lengths overflows: a 64-bit address space is far from full.
    #[inline(always)]
    fn data_len(&self) -> usize {
        self.other_headers.len() + self.payload[0].len() + self.payload[1].len()
    }

    #[inline(always)]
    fn body_len(&self) -> usize {
        size_of::<EthernetSegment>()
            + MIN_INLINE_HEADER
            + size_of::<InlineSegment>()
            + self.data_len()
    }

    #[inline(always)]
    fn write(&self, body: &mut [u8]) {
        let Some(body) = body.get_mut(..self.body_len()) else { return };
        let ethernet = EthernetSegment::with_min_header(self.checksums);
        // SAFETY: `body` is longer than a segment.
        unsafe { append_ethernet(body.as_mut_ptr(), ethernet) };
        self.write_bytes(body);
    }

    /// As [`write`](Self::write), if the fixed part of the Ethernet segment is in place.
    #[inline(always)]
    fn write_bytes(&self, body: &mut [u8]) {
        let Some(body) = body.get_mut(..self.body_len()) else { return };
        // SAFETY: `body` is as long as these pieces together.
        unsafe {
            let to = body.as_mut_ptr().add(size_of::<EthernetSegment>());
            let to = append(to, self.start);
            let to = append(to, InlineSegment::new(self.data_len() as u32).as_bytes());
            let to = append_short(to, self.other_headers);
            let to = append_short(to, self.payload[0]);
            append_short(to, self.payload[1]);
        }
    }
}

/// Copies `bytes` to `to` and returns where they end.
///
/// # Safety
/// `to` is writable for that many bytes, apart from `bytes`.
#[inline(always)]
unsafe fn append(to: *mut u8, bytes: &[u8]) -> *mut u8 {
    // SAFETY: this function's contract.
    unsafe {
        to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        to.add(bytes.len())
    }
}

/// Writes a whole segment, in one move, and returns where its inline header starts.
///
/// # Safety
/// `to` is writable for a segment.
#[inline(always)]
unsafe fn append_ethernet(to: *mut u8, ethernet: EthernetSegment) -> *mut u8 {
    let mut segment = [0; SEGMENT];
    segment[..size_of::<EthernetSegment>()].copy_from_slice(ethernet.as_bytes());
    // SAFETY: this function's contract.
    unsafe {
        append(to, &segment);
        to.add(size_of::<EthernetSegment>())
    }
}

/// As [`append`], for few bytes.
///
/// # Safety
/// As for [`append`].
#[inline(always)]
unsafe fn append_short(to: *mut u8, bytes: &[u8]) -> *mut u8 {
    // SAFETY: this function's contract.
    unsafe {
        copy_short(bytes, to);
        to.add(bytes.len())
    }
}
