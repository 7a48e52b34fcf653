//! A received segment (RFC 9293 §3.1).

use crate::{Seq, SeqRange};

pub(crate) const HEADER_LEN: usize = 20;

/// The header's flag bits and, above them, facts found while parsing, so that one comparison
/// recognises an ordinary segment.
pub(crate) mod flag {
    pub(crate) const FIN: u16 = 0x01;
    pub(crate) const SYN: u16 = 0x02;
    pub(crate) const RST: u16 = 0x04;
    pub(crate) const PSH: u16 = 0x08;
    pub(crate) const ACK: u16 = 0x10;
    pub(crate) const URG: u16 = 0x20;
    pub(crate) const ECE: u16 = 0x40;
    pub(crate) const CWR: u16 = 0x80;
    pub(crate) const CONGESTION_EXPERIENCED: u16 = 0x100;
    pub(crate) const HAS_SACK: u16 = 0x200;
    pub(crate) const SIGNED: u16 = 0x400;
}

/// Option kinds.
pub(crate) mod kind {
    pub(crate) const END: u8 = 0;
    pub(crate) const NOP: u8 = 1;
    pub(crate) const SACK: u8 = 5;
    pub(crate) const TIMESTAMP: u8 = 8;
    pub(crate) const MD5: u8 = 19;
    pub(crate) const AUTHENTICATION: u8 = 29;
}

/// How nearly every stack lays out the timestamp option (RFC 7323, appendix A).
pub(crate) const TIMESTAMP_PREFIX: [u8; 4] = [kind::NOP, kind::NOP, kind::TIMESTAMP, 10];
pub(crate) const TIMESTAMP_LEN: usize = 12;
/// The byte that holds the header's length, in the two usual layouts.
const WITHOUT_OPTIONS: u8 = (HEADER_LEN as u8 / 4) << 4;
const WITH_TIMESTAMP: u8 = ((HEADER_LEN + TIMESTAMP_LEN) as u8 / 4) << 4;

/// The two fields of the timestamp option.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp {
    pub(crate) value: u32,
    pub(crate) echo: u32,
}

/// A parsed segment that borrows its payload. The caller has verified the checksum.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub(crate) seq: Seq,
    pub(crate) ack: Seq,
    pub(crate) flags: u16,
    pub(crate) window: u16,
    pub(crate) stamp: Option<Stamp>,
    sack: &'a [u8],
    pub(crate) payload: &'a [u8],
}

impl<'a> Segment<'a> {
    /// Parses a TCP header and its payload. `congestion_experienced` is the IP header's CE mark.
    /// Returns `None` if the header is cut short or its length is impossible.
    #[inline]
    pub fn parse(bytes: &'a [u8], congestion_experienced: bool) -> Option<Self> {
        let mark = if congestion_experienced { flag::CONGESTION_EXPERIENCED } else { 0 };
        Self::parse_with(bytes, mark, |options| Some(parse_options(options)))
    }

    /// As [`parse`](Self::parse), for an unmarked segment with no option but the usual timestamp.
    #[inline(always)]
    pub fn parse_plain(bytes: &'a [u8]) -> Option<Self> {
        Self::parse_with(bytes, 0, |_| None)
    }

    #[inline(always)]
    fn parse_with(
        bytes: &'a [u8],
        mark: u16,
        unusual_options: impl FnOnce(&'a [u8]) -> Option<(Option<Stamp>, &'a [u8], u16)>,
    ) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_LEN>()?;
        let (payload, (stamp, sack, found)) = if header[12] == WITH_TIMESTAMP
            && let Some((options, payload)) = rest.split_first_chunk::<TIMESTAMP_LEN>()
            && options[..4] == TIMESTAMP_PREFIX
        {
            (payload, (Some(stamp(&options[4..])), &[][..], 0))
        } else if header[12] == WITHOUT_OPTIONS {
            (rest, (None, &[][..], 0))
        } else {
            let options_len = (usize::from(header[12] >> 4) * 4).checked_sub(HEADER_LEN)?;
            let (options, payload) = rest.split_at_checked(options_len)?;
            (payload, unusual_options(options)?)
        };
        Some(Segment {
            seq: Seq(word(header, 4)),
            ack: Seq(word(header, 8)),
            flags: u16::from(header[13]) | mark | found,
            window: u16::from_be_bytes([header[14], header[15]]),
            stamp,
            sack,
            payload,
        })
    }

    /// The sequence number of the first byte.
    #[inline]
    pub fn seq(&self) -> Seq {
        self.seq
    }

    /// The bytes after the header.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    #[inline]
    pub(crate) fn has(&self, any_of: u16) -> bool {
        self.flags & any_of != 0
    }

    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.payload.len().min(crate::MAX_WINDOW as usize) as u32
    }

    /// One past the last sequence number, counting SYN and FIN.
    pub(crate) fn end(&self) -> Seq {
        self.seq + self.len() + u32::from(self.has(flag::SYN)) + u32::from(self.has(flag::FIN))
    }

    pub(crate) fn sack_blocks(&self) -> impl Iterator<Item = SeqRange> {
        let block = |bytes| SeqRange { start: Seq(word(bytes, 0)), end: Seq(word(bytes, 4)) };
        self.sack.chunks_exact(8).map(block)
    }
}

/// The big-endian word at `offset`, which every caller has checked to be in range.
#[inline(always)]
fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes([bytes[offset], bytes[offset + 1], bytes[offset + 2], bytes[offset + 3]])
}

#[inline(always)]
fn stamp(body: &[u8]) -> Stamp {
    Stamp { value: word(body, 0), echo: word(body, 4) }
}

/// Returns the timestamp, the SACK blocks and flags for what was found. As in Linux, a malformed
/// option ends the list but does not condemn the segment.
#[cold]
fn parse_options(mut options: &[u8]) -> (Option<Stamp>, &[u8], u16) {
    let (mut timestamp, mut sack, mut found) = (None, &[][..], 0);
    loop {
        match *options {
            [kind::NOP, ..] => options = &options[1..],
            [] | [_] | [kind::END, ..] => break,
            [kind, len, ..] => {
                let Some(body) = options.get(2..len.into()) else { break };
                match kind {
                    kind::TIMESTAMP if body.len() == 8 => timestamp = Some(stamp(body)),
                    kind::SACK if body.len() % 8 == 0 => {
                        sack = body;
                        found |= flag::HAS_SACK;
                    }
                    kind::MD5 if body.len() == 16 => found |= flag::SIGNED,
                    kind::AUTHENTICATION if body.len() > 2 => found |= flag::SIGNED,
                    _ => {}
                }
                options = &options[len.into()..];
            }
        }
    }
    (timestamp, sack, found)
}
