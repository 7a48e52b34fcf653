//! Segments as bytes, encoded and decoded without the engine's help.

use shunt_tcp::{Outgoing, Segment};

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const PSH: u8 = 0x08;
pub(crate) const ACK: u8 = 0x10;
pub(crate) const URG: u8 = 0x20;
pub(crate) const ECE: u8 = 0x40;
pub(crate) const CWR: u8 = 0x80;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Packet {
    pub(crate) seq: u32,
    pub(crate) ack: u32,
    pub(crate) len: u32,
    pub(crate) flags: u8,
    pub(crate) window: u16,
    pub(crate) stamp: Option<(u32, u32)>,
    pub(crate) sack: Vec<(u32, u32)>,
    pub(crate) other_options: Vec<u8>,
    /// ECT on the way out, CE on the way in.
    pub(crate) marked: bool,
    pub(crate) segment_size: u16,
}

/// The byte that every stream in these tests has at `seq`.
pub(crate) fn byte_at(seq: u32) -> u8 {
    (seq.wrapping_mul(0x9e37_79b1) >> 24) as u8
}

impl Packet {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![0; 4];
        bytes.extend([self.seq, self.ack].map(u32::to_be_bytes).concat());
        bytes.extend([0, self.flags]);
        bytes.extend(self.window.to_be_bytes());
        bytes.extend([0; 4]);
        if let Some((value, echo)) = self.stamp {
            bytes.extend([0x0101_080a, value, echo].map(u32::to_be_bytes).concat());
        }
        if !self.sack.is_empty() {
            bytes.extend([1, 1, 5, 2 + 8 * self.sack.len() as u8]);
            for &(start, end) in &self.sack {
                bytes.extend([start, end].map(u32::to_be_bytes).concat());
            }
        }
        bytes.extend(&self.other_options);
        bytes[12] = (bytes.len() as u8 / 4) << 4;
        bytes.extend((0..self.len).map(|offset| byte_at(self.seq.wrapping_add(offset))));
        bytes
    }

    pub(crate) fn decode(outgoing: &Outgoing) -> Packet {
        let mut header = [0xee; 60];
        let len = outgoing.write_header(&mut header);
        let word = |at: usize| u32::from_be_bytes(header[at..at + 4].try_into().unwrap());
        assert_eq!(word(0), 0xeeee_eeee, "the ports are the caller's");
        assert_eq!(word(16), 0, "the checksum and urgent pointer are zero");
        assert_eq!((usize::from(header[12]), outgoing.header_len()), (len << 2, len));
        let stamp = (len > 20 && word(20) == 0x0101_080a).then(|| (word(24), word(28)));
        let sack_at = if stamp.is_some() { 32 } else { 20 };
        if len > sack_at {
            assert_eq!(word(sack_at), 0x0101_0500 + (len - sack_at - 2) as u32);
        }
        Packet {
            seq: word(4),
            ack: word(8),
            len: outgoing.len as u32,
            flags: header[13],
            window: word(12) as u16,
            stamp,
            sack: (sack_at + 4..len).step_by(8).map(|at| (word(at), word(at + 4))).collect(),
            other_options: Vec::new(),
            marked: outgoing.ect,
            segment_size: outgoing.segment_size,
        }
    }
}

#[test]
fn impossible_header_lengths_do_not_parse() {
    let mut bytes = Packet { len: 8, ..Packet::default() }.encode();
    assert!(Segment::parse(&bytes[..19], false).is_none());
    for (words, payload) in [(4, None), (5, Some(8)), (7, Some(0)), (8, None)] {
        bytes[12] = words << 4;
        assert_eq!(Segment::parse(&bytes, false).map(|it| it.payload().len()), payload);
    }
}
