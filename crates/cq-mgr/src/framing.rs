//! Rewrites a received buffer in place, so that the layers above see only untagged Ethernet.

use shunt_device::{ETHERNET_HEADER_LEN, VLAN_TAG_LEN, VLAN_TYPE, vlan_id};

const ETHER_TYPE_AT: usize = 12;
/// An IPoIB buffer starts with 40 bytes for a global route header, and then IPoIB's own four.
const IPOIB_ETHER_TYPE_AT: usize = 40;
const IPOIB_FRAME_AT: usize = IPOIB_ETHER_TYPE_AT + 4 - ETHERNET_HEADER_LEN;

/// How a link's frames lie in their buffers.
#[derive(Debug)]
pub struct Framing {
    /// The link's kind, and whether the next frame has been rewritten already. They share a byte,
    /// so that one test passes a plain Ethernet frame.
    flags: u8,
    vlan: u16,
}

impl Framing {
    /// IP over InfiniBand.
    pub const IPOIB: Self = Self { flags: Self::IS_IPOIB, vlan: 0 };
    const IS_IPOIB: u8 = 1;
    const REWRITTEN: u8 = 2;

    /// Ethernet, on the VLAN with this id or with 0 on none. Another VLAN's frames keep their tags.
    pub fn ethernet(vlan: u16) -> Self {
        Self { flags: 0, vlan }
    }

    /// The frame in `buffer`. Calling it again for the same buffer gives the same frame.
    #[inline(always)]
    pub(crate) fn frame<'a>(&mut self, buffer: &'a mut [u8]) -> &'a [u8] {
        // Even outside a VLAN a frame may have a tag, which carries its priority.
        let is_tagged = buffer.len() >= ETHER_TYPE_AT + VLAN_TAG_LEN
            && buffer[ETHER_TYPE_AT..][..2] == VLAN_TYPE;
        if self.flags == 0 && !is_tagged { buffer } else { self.rewrite(buffer) }
    }

    /// Notes that the next call is for another buffer.
    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.flags &= Self::IS_IPOIB;
    }

    #[cold]
    #[inline(never)]
    fn rewrite<'a>(&mut self, buffer: &'a mut [u8]) -> &'a [u8] {
        let (is_first_look, is_ipoib) =
            (self.flags & Self::REWRITTEN == 0, self.flags & Self::IS_IPOIB != 0);
        // A rule that names no VLAN may bring the frames of any.
        if is_first_look
            && !is_ipoib
            && vlan_id([buffer[ETHER_TYPE_AT + 2], buffer[ETHER_TYPE_AT + 3]]) != self.vlan
        {
            return buffer;
        }
        self.flags |= Self::REWRITTEN;
        if !is_ipoib {
            if is_first_look {
                buffer.copy_within(..ETHER_TYPE_AT, VLAN_TAG_LEN);
            }
            return &buffer[VLAN_TAG_LEN..];
        }
        if buffer.len() < IPOIB_FRAME_AT + ETHERNET_HEADER_LEN {
            return &[];
        }
        if is_first_look {
            let ether_type = IPOIB_ETHER_TYPE_AT..IPOIB_ETHER_TYPE_AT + 2;
            buffer.copy_within(ether_type, IPOIB_FRAME_AT + ETHER_TYPE_AT);
            buffer[IPOIB_FRAME_AT..][..ETHER_TYPE_AT].fill(0);
        }
        &buffer[IPOIB_FRAME_AT..]
    }
}
