//! Checking a received frame, and finding its addresses and its transport header.

mod options;

use shunt_device::checksum::{self, IPV6_EXTENSIONS};
use shunt_device::{Checksum, ETHERNET_HEADER_LEN, Protocol, Received, VLAN_TYPE, vlan_id};

use crate::Ip;

pub(crate) const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
pub(crate) const ETHERTYPE_IPV6: [u8; 2] = [0x86, 0xdd];
pub(crate) const IPV6_FRAGMENT: u8 = 44;
pub(crate) const IPV6_FRAGMENT_HEADER_LEN: usize = 8;
/// The length of a UDP header.
pub const UDP_HEADER_LEN: usize = 8;

/// A sound TCP segment or UDP datagram. Its addresses are read only if they are asked for.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The whole IP packet, without the link's padding.
    pub ip: &'a [u8],
    /// The transport header and payload; at least eight bytes.
    pub transport: &'a [u8],
    /// The transport protocol.
    pub protocol: Protocol,
    /// The frame that carried it.
    pub frame: Received<'a>,
    pub(crate) ipv6: bool,
    pub(crate) is_congested: bool,
}

/// Why a frame is not a [`Packet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw<'a> {
    /// Its lengths or options are wrong.
    Malformed,
    /// It is neither TCP nor UDP, or it is another VLAN's. A rule for a multicast group lets in
    /// both: IGMP and MLD queries, and the group's packets on any VLAN.
    OtherProtocol,
    /// A checksum is wrong.
    Checksum,
    /// It is an IP fragment: one that the ring has asked for, or a first one that a card has steered.
    Fragment(&'a [u8]),
}

/// The fields that the two IP headers have in common.
struct Network<'a> {
    ip: &'a [u8],
    header_len: usize,
    protocol: u8,
    ipv6: bool,
}

impl<'a> Packet<'a> {
    /// Checks a frame's lengths and, unless the device has, its checksums.
    #[inline(always)]
    pub fn parse(frame: &Received<'a>) -> Result<Self, Flaw<'a>> {
        let (ethernet, rest) =
            frame.bytes.split_first_chunk::<ETHERNET_HEADER_LEN>().ok_or(Flaw::Malformed)?;
        let is_merged = frame.segment_size != 0;
        let network = match [ethernet[12], ethernet[13]] {
            ETHERTYPE_IPV4 => ipv4(rest, is_merged),
            ethertype => other_network(ethertype, rest, is_merged),
        }?;
        let mut transport = network.ip.get(network.header_len..).ok_or(Flaw::Malformed)?;
        let header = *transport.first_chunk::<UDP_HEADER_LEN>().ok_or(Flaw::Malformed)?;
        let protocol = if network.protocol == Protocol::Tcp as u8 {
            Protocol::Tcp
        } else if network.protocol == Protocol::Udp as u8 {
            let len = usize::from(u16::from_be_bytes([header[4], header[5]]));
            if len != transport.len() {
                transport = transport
                    .get(..len)
                    .filter(|_| len >= UDP_HEADER_LEN)
                    .ok_or(Flaw::Malformed)?;
            }
            Protocol::Udp
        } else {
            return Err(Flaw::OtherProtocol);
        };
        if frame.checksum == Checksum::Unverified && !checksum::verify(network.ip) {
            return Err(Flaw::Checksum);
        }
        let Network { ip, ipv6, .. } = network;
        let packet = Self { ip, transport, protocol, frame: *frame, ipv6, is_congested: false };
        if packet.has_mapped_address() {
            return Err(Flaw::Malformed);
        }
        Ok(Self { is_congested: packet.traffic_class() & 0b11 == 0b11, ..packet })
    }

    /// Where it came from.
    #[inline(always)]
    pub fn source(&self) -> Ip {
        self.address(12, 8)
    }

    /// Where it was sent.
    #[inline(always)]
    pub fn destination(&self) -> Ip {
        self.address(16, 24)
    }

    #[inline(always)]
    fn address(&self, ipv4_at: usize, ipv6_at: usize) -> Ip {
        if self.ipv6 { Ip::v6(field(self.ip, ipv6_at)) } else { Ip::v4(field(self.ip, ipv4_at)) }
    }

    /// Whether it is an IPv6 packet with an address that would pass for an IPv4 one.
    #[inline(always)]
    pub(crate) fn has_mapped_address(&self) -> bool {
        self.ipv6 && (self.source().is_v4() || self.destination().is_v4())
    }

    /// The port that it came from.
    #[inline(always)]
    pub fn source_port(&self) -> u16 {
        u16::from_be_bytes(field(self.transport, 0))
    }

    /// The port that it was sent to.
    #[inline(always)]
    pub fn destination_port(&self) -> u16 {
        u16::from_be_bytes(field(self.transport, 2))
    }

    /// Whether a router has given it ECN's congestion mark.
    #[inline(always)]
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    /// The TOS or traffic class, with its ECN bits.
    #[inline]
    pub fn traffic_class(&self) -> u8 {
        match *self.ip {
            [0x40..0x50, class, ..] => class,
            [high, low, ..] => high << 4 | low >> 4,
            _ => 0,
        }
    }

    /// Whether it has neither IP options nor extension headers.
    #[inline]
    pub fn has_plain_header(&self) -> bool {
        match *self.ip {
            [first @ 0x40..0x50, ..] => first == 0x45,
            _ => self.ip.get(6) == Some(&(self.protocol as u8)),
        }
    }

    /// The TTL or hop limit.
    #[inline]
    pub fn hop_limit(&self) -> u8 {
        self.ip.get(if self.ipv6 { 7 } else { 8 }).copied().unwrap_or(0)
    }
}

/// The bytes of a header's field. The header's length has been checked.
#[inline(always)]
fn field<const N: usize>(header: &[u8], at: usize) -> [u8; N] {
    header.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

#[inline(always)]
fn ipv4(bytes: &[u8], is_merged: bool) -> Result<Network<'_>, Flaw<'_>> {
    const FRAGMENT_BITS: u16 = 0x3fff;
    let header = bytes.first_chunk::<20>().ok_or(Flaw::Malformed)?;
    let len = stated_len([header[2], header[3]], bytes.len(), is_merged);
    let ip = bytes.get(..len).ok_or(Flaw::Malformed)?;
    if header[0] != 0x45 && !options::ipv4_header_is_sound(ip) {
        return Err(Flaw::Malformed);
    }
    if u16::from_be_bytes([header[6], header[7]]) & FRAGMENT_BITS != 0 {
        return Err(Flaw::Fragment(ip));
    }
    let header_len = usize::from(header[0] & 0x0f) * 4;
    Ok(Network { ip, header_len, protocol: header[9], ipv6: false })
}

/// The value of an IP length field that counts at most `available` bytes. The kernel writes 0 there
/// if it has merged more segments than the field can count (BIG TCP).
#[inline(always)]
fn stated_len(field: [u8; 2], available: usize, is_merged: bool) -> usize {
    match u16::from_be_bytes(field) {
        0 if is_merged && available > u16::MAX.into() => available,
        len => len.into(),
    }
}

#[inline(never)]
fn other_network(
    ethertype: [u8; 2],
    bytes: &[u8],
    is_merged: bool,
) -> Result<Network<'_>, Flaw<'_>> {
    match (ethertype, bytes) {
        (ETHERTYPE_IPV6, _) => ipv6(bytes, is_merged),
        // A device strips its own VLAN's tag, so one that is left may only carry a priority.
        (VLAN_TYPE, &[high, low, ..]) if vlan_id([high, low]) != 0 => Err(Flaw::OtherProtocol),
        (VLAN_TYPE, [_, _, 0x08, 0x00, inner @ ..]) => ipv4(inner, is_merged),
        (VLAN_TYPE, [_, _, 0x86, 0xdd, inner @ ..]) => ipv6(inner, is_merged),
        _ => Err(Flaw::Malformed),
    }
}

#[inline]
fn ipv6(bytes: &[u8], is_merged: bool) -> Result<Network<'_>, Flaw<'_>> {
    const HEADER_LEN: usize = 40;
    let Some(header @ [0x60..0x70, ..]) = bytes.first_chunk::<HEADER_LEN>() else {
        return Err(Flaw::Malformed);
    };
    let payload_len = stated_len([header[4], header[5]], bytes.len() - HEADER_LEN, is_merged);
    let ip = bytes.get(..HEADER_LEN + payload_len).ok_or(Flaw::Malformed)?;
    let (mut protocol, mut header_len) = (header[6], HEADER_LEN);
    if IPV6_EXTENSIONS.contains(&protocol) {
        (protocol, header_len) =
            options::skip_extensions(ip, protocol, header_len).ok_or(Flaw::Malformed)?;
    }
    if protocol == IPV6_FRAGMENT {
        return Err(Flaw::Fragment(ip));
    }
    Ok(Network { ip, header_len, protocol, ipv6: true })
}
