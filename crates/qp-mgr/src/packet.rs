//! Raw-packet WQEs, laid out as libmlx5 lays them out.

use shunt_mlx5::wqe::{
    DataSegment, EthernetSegment, InlineSegment, MIN_INLINE_HEADER, Opcode, SEGMENT,
};
use zerocopy::IntoBytes;

use crate::{PostError, SendQueue, Tracking};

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
    #[inline(always)]
    pub fn post_inline(
        &mut self,
        headers: &[u8],
        payload: [&[u8]; 2],
        options: PacketOptions,
        tracking: Tracking,
    ) -> Result<(), PostError> {
        let Some((link, rest @ [_, ..])) = headers.split_first_chunk::<MIN_INLINE_HEADER>() else {
            return Err(PostError::BadSize);
        };
        let data_len = rest.len().saturating_add(payload[0].len() + payload[1].len());
        let body_len = data_len.saturating_add(INLINE_OVERHEAD + MIN_INLINE_HEADER);
        let ethernet = EthernetSegment::new(options.checksums, 0, MIN_INLINE_HEADER as u16);
        self.post(
            options.opcode(Opcode::Send),
            body_len,
            tracking,
            #[inline(always)]
            |body| {
                // SAFETY: `body` has `body_len` bytes, the sum of these pieces.
                unsafe {
                    let to = append(body.as_mut_ptr(), ethernet.as_bytes());
                    let to = append(to, link);
                    let to = append(to, InlineSegment::new(data_len as u32).as_bytes());
                    let to = append_short(to, rest);
                    let to = append_short(to, payload[0]);
                    if !payload[1].is_empty() {
                        append(to, payload[1]);
                    }
                }
            },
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
                let to = append(body.as_mut_ptr(), ethernet.as_bytes());
                // The segment's last two bytes, which stay zero if there are no headers.
                append(to, &[0; 2]);
                append_short(to, headers);
                let mut to = body.as_mut_ptr().add(ethernet_len);
                for piece in pieces {
                    to = append(to, piece.as_bytes());
                }
            }
        })
    }
}

/// What an inline WQE holds beside its control segment and its frame.
const INLINE_OVERHEAD: usize = size_of::<EthernetSegment>() + size_of::<InlineSegment>();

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

/// As [`append`], but a usual header or message takes two overlapping moves in place of a call.
///
/// # Safety
/// As for [`append`].
#[inline(always)]
unsafe fn append_short(to: *mut u8, bytes: &[u8]) -> *mut u8 {
    let len = bytes.len();
    // SAFETY: each arm writes within `len` bytes of `to`.
    unsafe {
        let both_ends = |width: usize| {
            append(to, &bytes[..width]);
            append(to.add(len - width), &bytes[len - width..])
        };
        match len {
            33..=64 => both_ends(32),
            16..=32 => both_ends(16),
            _ => append(to, bytes),
        }
    }
}
