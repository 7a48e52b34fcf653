//! The WQEs of raw packets and of IPoIB datagrams, laid out as libmlx5 lays them out.

use std::ops::RangeInclusive;

use shunt_device::{Doorbell, Payload};
use shunt_mlx5::wqe::{
    AddressVector, DataSegment, EthernetSegment, InlineSegment, MIN_INLINE_HEADER, Opcode, SEGMENT,
};
use shunt_sys::copy_short;
use zerocopy::IntoBytes;

use crate::{PostError, SendQueue, Tracking};

/// The lengths of headers, from UDP over IPv4 to TCP over IPv6 with every option.
const USUAL_HEADERS: RangeInclusive<usize> = 42..=114;
const LONGEST_FAST_FRAME: usize = 512;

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
    fn opcode(self, unless_dummy: Opcode) -> Opcode {
        if self.dummy { Opcode::Nop } else { unless_dummy }
    }
}

impl SendQueue {
    /// Posts a frame that is copied whole into the WQE. `headers` holds more than 18 bytes.
    #[inline]
    pub fn post_inline(
        &mut self,
        headers: &[u8],
        payload: Payload<'_>,
        options: PacketOptions,
        tracking: Tracking,
    ) -> Result<(), PostError> {
        let frame = InlineFrame::new(headers, payload, options).ok_or(PostError::BadSize)?;
        let opcode = options.opcode(Opcode::Send);
        self.post(opcode, frame.body_len(), tracking, |body| frame.write(body))
    }

    /// As [`post_inline`](Self::post_inline), by way of [`post_fast`](Self::post_fast).
    #[inline(always)]
    pub fn post_inline_fast(
        &mut self,
        headers: &[u8],
        payload: Payload<'_>,
        options: PacketOptions,
        doorbell: Doorbell,
    ) -> bool {
        // Knowing this much about the lengths lets the compiler drop the copies' rarer cases.
        USUAL_HEADERS.contains(&headers.len())
            && headers.len() + payload.len() <= LONGEST_FAST_FRAME
            && match InlineFrame::new(headers, payload, options) {
                None => false,
                Some(frame) => self.post_fast(
                    options.opcode(Opcode::Send),
                    frame.body_len(),
                    doorbell,
                    #[inline(always)]
                    |body| frame.write(body),
                ),
            }
    }

    /// Copies a frame into a multi-packet WQE, by way of [`add_entry`](Self::add_entry).
    #[inline(always)]
    pub(super) fn add_inline(&mut self, headers: &[u8], payload: Payload<'_>) -> bool {
        let len = headers.len() + payload.len();
        USUAL_HEADERS.contains(&headers.len())
            && len <= LONGEST_FAST_FRAME
            && self.add_entry(
                size_of::<InlineSegment>() + len,
                // SAFETY: `entry` is as long as these pieces together.
                #[inline(always)]
                |entry| unsafe {
                    let to = append(entry.as_mut_ptr(), InlineSegment::new(len as u32).as_bytes());
                    let mut to = append_short(to, headers);
                    payload.for_each(
                        #[inline(always)]
                        |piece| to = append_short(to, piece),
                    );
                },
            )
    }

    /// Posts `headers`, copied into the WQE, and then what `pieces` point at. Empty pieces are left
    /// out. With a `segment_size`, the card repeats the headers before each such part of the rest.
    ///
    /// Some cards demand 18 bytes of `headers`. The pieces are the card's until a completion.
    #[inline(always)]
    pub fn post_gather(
        &mut self,
        headers: &[u8],
        pieces: &[DataSegment],
        segment_size: u16,
        options: PacketOptions,
        tracking: Tracking,
    ) -> Result<(), PostError> {
        let pieces = pieces.iter().filter(|piece| !piece.is_empty());
        let body_len = ethernet_len(headers) + pieces.clone().count() * SEGMENT;
        let ethernet = EthernetSegment::new(options.checksums, segment_size, headers.len() as u16);
        let opcode = if segment_size == 0 { Opcode::Send } else { Opcode::Segment };
        self.post(
            options.opcode(opcode),
            body_len,
            tracking,
            // SAFETY: `body` has the length that was computed from these headers and pieces.
            #[inline(always)]
            |body| unsafe { write_gather(body, ethernet, headers, pieces) },
        )
    }

    /// As [`post_gather`](Self::post_gather), for one piece that is not empty, by way of
    /// [`post_fast`](Self::post_fast).
    #[inline(always)]
    pub fn post_gather_fast(
        &mut self,
        headers: &[u8],
        piece: DataSegment,
        options: PacketOptions,
        doorbell: Doorbell,
    ) -> bool {
        let ethernet = EthernetSegment::new(options.checksums, 0, headers.len() as u16);
        USUAL_HEADERS.contains(&headers.len())
            && self.post_fast(
                options.opcode(Opcode::Send),
                ethernet_len(headers) + SEGMENT,
                doorbell,
                // SAFETY: `body` has room for these headers and one piece.
                #[inline(always)]
                |body| unsafe { write_gather(body, ethernet, headers, [&piece]) },
            )
    }

    /// Posts an IPoIB datagram. `headers` start with IPoIB's, and are copied into the WQE. They are
    /// followed by `inline`, which is copied too, or else by what `pieces` point at. A
    /// `segment_size` is as for [`post_gather`](Self::post_gather).
    #[inline(never)]
    pub(super) fn post_ipoib(
        &mut self,
        to: &AddressVector,
        (headers, segment_size): (&[u8], u16),
        (inline, pieces): (Payload<'_>, &[DataSegment]),
        options: PacketOptions,
        tracking: Tracking,
    ) -> Result<(), PostError> {
        const ZEROS: [u8; SEGMENT] = [0; SEGMENT];
        let opcode = if segment_size == 0 { Opcode::Send } else { Opcode::Segment };
        let ethernet = EthernetSegment::new(options.checksums, segment_size, headers.len() as u16);
        let padding = (size_of::<EthernetSegment>() + headers.len()).wrapping_neg() % SEGMENT;
        let announcement = InlineSegment::new(inline.len() as u32);
        let data = if inline.len() == 0 { pieces.as_bytes() } else { announcement.as_bytes() };
        let parts = [to.as_bytes(), &ZEROS, ethernet.as_bytes(), headers, &ZEROS[..padding], data];
        self.post_parts(options.opcode(opcode), &parts, inline, tracking)
    }
}

/// The body of an inline WQE: an Ethernet segment with the frame's first 18 bytes, and then an
/// inline segment with the rest.
#[derive(Clone, Copy)]
struct InlineFrame<'a> {
    start: &'a [u8; MIN_INLINE_HEADER],
    other_headers: &'a [u8],
    payload: Payload<'a>,
    /// The whole frame's length.
    len: usize,
    checksums: bool,
}

impl<'a> InlineFrame<'a> {
    #[inline(always)]
    fn new(headers: &'a [u8], payload: Payload<'a>, options: PacketOptions) -> Option<Self> {
        let (start, other_headers) = headers.split_first_chunk()?;
        let (len, checksums) = (headers.len() + payload.len(), options.checksums);
        let frame = Self { start, other_headers, payload, len, checksums };
        (!other_headers.is_empty()).then_some(frame)
    }

    #[inline(always)]
    fn body_len(&self) -> usize {
        size_of::<EthernetSegment>() + size_of::<InlineSegment>() + self.len
    }

    #[inline(always)]
    fn write(&self, body: &mut [u8]) {
        let Some(body) = body.get_mut(..self.body_len()) else { return };
        let ethernet = EthernetSegment::with_min_header(self.checksums);
        // SAFETY: `body` is as long as these pieces together.
        unsafe {
            let to = append(append_ethernet(body.as_mut_ptr(), ethernet), self.start);
            let to =
                append(to, InlineSegment::new((self.len - MIN_INLINE_HEADER) as u32).as_bytes());
            let mut to = append_short(to, self.other_headers);
            self.payload.for_each(
                #[inline(always)]
                |piece| to = append_short(to, piece),
            );
        }
    }
}

/// The length of an Ethernet segment with `headers` inline.
#[inline(always)]
fn ethernet_len(headers: &[u8]) -> usize {
    (size_of::<EthernetSegment>() + headers.len() + (SEGMENT - 1)) & !(SEGMENT - 1)
}

/// Writes the body of a WQE that points at its payload.
///
/// # Safety
/// `body` has [`ethernet_len`] bytes, and then a segment for each piece.
#[inline(always)]
unsafe fn write_gather<'a>(
    body: &mut [u8],
    ethernet: EthernetSegment,
    headers: &[u8],
    pieces: impl IntoIterator<Item = &'a DataSegment>,
) {
    // SAFETY: this function's contract.
    unsafe {
        append_short(append_ethernet(body.as_mut_ptr(), ethernet), headers);
        let mut to = body.as_mut_ptr().add(ethernet_len(headers));
        for piece in pieces {
            to = append(to, piece.as_bytes());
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
