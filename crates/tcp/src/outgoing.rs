//! A segment to send.

use crate::segment::{HEADER_LEN, Stamp, TIMESTAMP_LEN, TIMESTAMP_PREFIX, kind};
use crate::{Seq, SeqRange};

/// A segment for the caller to build: a header, then `len` bytes of the stream from `seq`.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    /// The sequence number of the first byte.
    pub seq: Seq,
    /// The length of the payload.
    pub len: usize,
    /// The payload per segment if the device must cut this one up, or else zero.
    pub segment_size: u16,
    /// Whether the IP header must carry ECT(0).
    pub ect: bool,
    /// One past the highest byte that the peer may send once it has this segment.
    pub window_end: Seq,
    pub(crate) ack: Seq,
    pub(crate) flags: u16,
    pub(crate) window: u16,
    pub(crate) stamp: Option<Stamp>,
    pub(crate) sack: &'a [SeqRange],
}

impl Outgoing<'_> {
    /// The length of the TCP header with its options.
    #[inline]
    pub fn header_len(&self) -> usize {
        self.sack_offset() + sack_option_len(self.sack.len())
    }

    /// Writes the header from byte 4 on, leaving the ports alone and the checksum zero.
    /// Returns the length of the whole header.
    #[inline(always)]
    pub fn write_header(&self, out: &mut [u8; 60]) -> usize {
        let len = self.header_len();
        let control = (len as u32) << 26 | u32::from(self.flags) << 16 | u32::from(self.window);
        out[4..8].copy_from_slice(&self.seq.0.to_be_bytes());
        out[8..12].copy_from_slice(&self.ack.0.to_be_bytes());
        out[12..16].copy_from_slice(&control.to_be_bytes());
        out[16..20].fill(0);
        if let Some(stamp) = self.stamp {
            out[20..24].copy_from_slice(&TIMESTAMP_PREFIX);
            out[24..28].copy_from_slice(&stamp.value.to_be_bytes());
            out[28..32].copy_from_slice(&stamp.echo.to_be_bytes());
        }
        if !self.sack.is_empty() {
            write_sack(self.sack, &mut out[self.sack_offset()..]);
        }
        len
    }

    #[inline]
    fn sack_offset(&self) -> usize {
        HEADER_LEN + if self.stamp.is_some() { TIMESTAMP_LEN } else { 0 }
    }
}

/// The padded length of a SACK option.
#[inline]
pub(crate) fn sack_option_len(blocks: usize) -> usize {
    if blocks == 0 { 0 } else { 4 + 8 * blocks }
}

#[cold]
fn write_sack(blocks: &[SeqRange], out: &mut [u8]) {
    out[..4].copy_from_slice(&[kind::NOP, kind::NOP, kind::SACK, 2 + 8 * blocks.len() as u8]);
    for (block, out) in blocks.iter().zip(out[4..].chunks_exact_mut(8)) {
        out[..4].copy_from_slice(&block.start.0.to_be_bytes());
        out[4..].copy_from_slice(&block.end.0.to_be_bytes());
    }
}
