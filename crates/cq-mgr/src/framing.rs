//! Rewrites a received buffer in place, so that the layers above see only untagged Ethernet.

use shunt_device::{ETHERNET_HEADER_LEN, VLAN_TAG_LEN, VLAN_TYPE};

const ETHER_TYPE_AT: usize = 12;
/// An IPoIB buffer starts with 40 bytes for a global route header, and then IPoIB's own four.
const IPOIB_ETHER_TYPE_AT: usize = 40;
const IPOIB_FRAME_AT: usize = IPOIB_ETHER_TYPE_AT + 4 - ETHERNET_HEADER_LEN;

/// The link's kind, and whether the next frame has been rewritten already. They share a byte, so
/// that one test passes a plain Ethernet frame.
#[derive(Debug)]
pub(crate) struct Framing(u8);

impl Framing {
    const IPOIB: u8 = 1;
    const REWRITTEN: u8 = 2;

    pub(crate) fn new(ipoib: bool) -> Self {
        Self(if ipoib { Self::IPOIB } else { 0 })
    }

    /// The frame in `buffer`. Calling it again for the same buffer gives the same frame.
    #[inline(always)]
    pub(crate) fn frame<'a>(&mut self, buffer: &'a mut [u8]) -> &'a [u8] {
        // Even outside a VLAN a frame may have a tag, which carries its priority.
        let is_tagged = buffer.len() >= ETHER_TYPE_AT + VLAN_TAG_LEN
            && buffer[ETHER_TYPE_AT..][..2] == VLAN_TYPE;
        if self.0 == 0 && !is_tagged { buffer } else { self.rewrite(buffer) }
    }

    /// Notes that the next call is for another buffer.
    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.0 &= Self::IPOIB;
    }

    #[cold]
    #[inline(never)]
    fn rewrite<'a>(&mut self, buffer: &'a mut [u8]) -> &'a [u8] {
        let is_first_look = self.0 & Self::REWRITTEN == 0;
        self.0 |= Self::REWRITTEN;
        if self.0 & Self::IPOIB == 0 {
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
