//! Frames on their way to and from a device.

use crate::{Payload, Protocol, SendError};

/// An Ethernet header's length. Frames are untagged: VLAN tags are the device's business.
pub const ETHERNET_HEADER_LEN: usize = 14;
/// The length of an 802.1Q tag, which follows the two addresses.
pub const VLAN_TAG_LEN: usize = 4;
/// The first two bytes of such a tag.
pub const VLAN_TYPE: [u8; 2] = [0x81, 0x00];

/// The VLAN in the last two bytes of a tag; 0 if the tag only carries a priority.
#[inline]
pub fn vlan_id(control: [u8; 2]) -> u16 {
    u16::from_be_bytes(control) & 0x0fff
}

/// Names memory that a device may read in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryKey(pub u32);

/// A TCP or UDP frame to send. The device fills in both checksums, whose fields hold zero, unless it
/// is a fragment.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// Ethernet, IP (no options or extension headers) and transport headers; 42 to 114 bytes.
    /// A fragment may have IPv6's fragment header, and only the first has a transport header.
    pub headers: &'a [u8],
    /// The payload. With a `segment_size` it has at most two pieces.
    pub payload: Payload<'a>,
    /// The transport protocol.
    pub protocol: Protocol,
    /// Set if the payload lies in registered memory, where the device may read it later.
    /// Without it the payload is copied before `send` returns.
    pub key: Option<MemoryKey>,
    /// If not 0, the device cuts the payload into segments or datagrams of this size.
    /// The length fields then count the whole payload.
    pub segment_size: u16,
    /// It is an IP fragment, whose checksums are filled in already.
    pub is_fragment: bool,
    /// The pieces that `segment_size` asks for are IPv4 fragments, and it counts the UDP header too.
    /// Only a device that [cuts fragments](crate::Capabilities::cuts_fragments) takes such a frame.
    pub wants_fragments: bool,
    /// Runs the send path to warm it, and puts nothing on the wire.
    pub dummy: bool,
}

impl<'a> Frame<'a> {
    /// One whole packet, whose payload is not in registered memory.
    #[inline(always)]
    pub fn new(headers: &'a [u8], payload: Payload<'a>, protocol: Protocol) -> Self {
        let (key, segment_size, is_fragment, wants_fragments, dummy) = Default::default();
        Self { headers, payload, protocol, key, segment_size, is_fragment, wants_fragments, dummy }
    }

    /// The length of headers and payload together.
    #[inline(always)]
    pub fn total_len(&self) -> usize {
        self.headers.len() + self.payload.len()
    }

    /// The size of the segments that the payload must be cut into, or 0 if the frame leaves whole.
    /// It fails unless that is within a device's MTU, and its limit for the frame's protocol.
    #[inline(always)]
    pub fn cut_size(&self, mtu: usize, segmentation_limit: usize) -> Result<u16, SendError> {
        let (len, size) = (self.payload.len(), usize::from(self.segment_size));
        let cut = size != 0 && len > size;
        let fits = self.headers.len() + if cut { size } else { len } <= ETHERNET_HEADER_LEN + mtu;
        match (fits, cut) {
            (true, false) => Ok(0),
            (true, true) if len <= segmentation_limit => Ok(self.segment_size),
            _ => Err(SendError::TooLong),
        }
    }

    /// Whether the IP header is IPv6's.
    #[inline]
    pub fn is_ipv6(&self) -> bool {
        self.headers[ETHERNET_HEADER_LEN] >> 4 == 6
    }

    /// Where the TCP or UDP header starts.
    #[inline]
    pub fn transport_offset(&self) -> usize {
        ETHERNET_HEADER_LEN + if self.is_ipv6() { 40 } else { 20 }
    }
}

/// A frame that arrived, and is still in the device's buffer.
pub type Received<'a> = ReceivedFrame<&'a [u8]>;

/// A frame that arrived, with what the device knows about it.
#[derive(Clone, Copy, Debug)]
pub struct ReceivedFrame<Bytes> {
    /// The frame from its Ethernet header on. Offloads can make it longer than the MTU.
    pub bytes: Bytes,
    /// What is known of its checksums.
    pub checksum: Checksum,
    /// The tag of the rule that matched, or 0. A hint: check the headers.
    pub tag: u32,
    /// If not 0, offloads merged several segments or datagrams of this payload size.
    pub segment_size: u16,
    /// When it arrived, in nanoseconds of `CLOCK_REALTIME`; 0 if the device cannot say.
    pub system_time: u64,
    /// When it arrived, in the card's ticks; 0 if the device has no clock.
    pub hardware_time: u64,
}

impl<Bytes> ReceivedFrame<Bytes> {
    /// The same details, for other bytes.
    #[inline(always)]
    pub fn with_bytes<Other>(&self, bytes: Other) -> ReceivedFrame<Other> {
        let Self { checksum, tag, segment_size, system_time, hardware_time, .. } = *self;
        ReceivedFrame { bytes, checksum, tag, segment_size, system_time, hardware_time }
    }
}

/// What a device knows of a received frame's checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// They are right, or the frame never crossed a wire and its transport checksum is unfinished.
    Trusted,
    /// Software must check them.
    Unverified,
}
