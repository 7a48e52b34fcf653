//! Checking a received frame, and finding its addresses and its transport header.

mod options;

use shunt_device::checksum::{self, IPV6_EXTENSIONS};
use shunt_device::{Checksum, ETHERNET_HEADER_LEN, Protocol, Received};

use crate::Ip;

pub(crate) const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
pub(crate) const ETHERTYPE_IPV6: [u8; 2] = [0x86, 0xdd];
const ETHERTYPE_VLAN: [u8; 2] = [0x81, 0x00];
const IPV6_FRAGMENT: u8 = 44;
/// The length of a UDP header.
pub const UDP_HEADER_LEN: usize = 8;

/// A sound TCP segment or UDP datagram.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The whole IP packet, without the link's padding.
    pub ip: &'a [u8],
    /// The transport header and payload; at least eight bytes.
    pub transport: &'a [u8],
    /// Where it came from.
    pub source: Ip,
    /// Where it was sent.
    pub destination: Ip,
    /// The port that it came from.
    pub source_port: u16,
    /// The port that it was sent to.
    pub destination_port: u16,
    /// The transport protocol.
    pub protocol: Protocol,
    /// The frame that carried it.
    pub frame: &'a Received<'a>,
}

/// Why a frame is not a [`Packet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw<'a> {
    /// Its lengths or options are wrong.
    Malformed,
    /// It is neither TCP nor UDP. A rule for a multicast group lets in IGMP and MLD queries.
    OtherProtocol,
    /// A checksum is wrong.
    Checksum,
    /// It is an IP fragment: one of a shared group's, or a first one that a card has steered.
    Fragment(&'a [u8]),
}

/// The fields that the two IP headers have in common.
struct Network<'a> {
    ip: &'a [u8],
    header_len: usize,
    protocol: u8,
    source: Ip,
    destination: Ip,
}

impl<'a> Packet<'a> {
    /// Checks a frame's lengths and, unless the device has, its checksums.
    #[inline(always)]
    pub fn parse(frame: &'a Received<'a>) -> Result<Self, Flaw<'a>> {
        let (ethernet, rest) =
            frame.bytes.split_first_chunk::<ETHERNET_HEADER_LEN>().ok_or(Flaw::Malformed)?;
        let network = match [ethernet[12], ethernet[13]] {
            ETHERTYPE_IPV4 => ipv4(rest),
            ethertype => other_network(ethertype, rest),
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
        Ok(Self {
            ip: network.ip,
            transport,
            source: network.source,
            destination: network.destination,
            source_port: u16::from_be_bytes([header[0], header[1]]),
            destination_port: u16::from_be_bytes([header[2], header[3]]),
            protocol,
            frame,
        })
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
        self.ip.get(if self.source.is_v4() { 8 } else { 7 }).copied().unwrap_or(0)
    }
}

#[inline(always)]
fn ipv4(bytes: &[u8]) -> Result<Network<'_>, Flaw<'_>> {
    const FRAGMENT_BITS: u16 = 0x3fff;
    let header = bytes.first_chunk::<20>().ok_or(Flaw::Malformed)?;
    let ip = bytes
        .get(..usize::from(u16::from_be_bytes([header[2], header[3]])))
        .ok_or(Flaw::Malformed)?;
    if header[0] != 0x45 && !options::ipv4_header_is_sound(ip) {
        return Err(Flaw::Malformed);
    }
    if u16::from_be_bytes([header[6], header[7]]) & FRAGMENT_BITS != 0 {
        return Err(Flaw::Fragment(ip));
    }
    let address = |at: usize| Ip::v4([header[at], header[at + 1], header[at + 2], header[at + 3]]);
    let header_len = usize::from(header[0] & 0x0f) * 4;
    Ok(Network {
        ip,
        header_len,
        protocol: header[9],
        source: address(12),
        destination: address(16),
    })
}

#[inline(never)]
fn other_network(ethertype: [u8; 2], bytes: &[u8]) -> Result<Network<'_>, Flaw<'_>> {
    match (ethertype, bytes) {
        (ETHERTYPE_IPV6, _) => ipv6(bytes),
        // A device strips its own VLAN's tag, so this one can only carry a priority.
        (ETHERTYPE_VLAN, [_, _, 0x08, 0x00, inner @ ..]) => ipv4(inner),
        (ETHERTYPE_VLAN, [_, _, 0x86, 0xdd, inner @ ..]) => ipv6(inner),
        _ => Err(Flaw::Malformed),
    }
}

#[inline]
fn ipv6(bytes: &[u8]) -> Result<Network<'_>, Flaw<'_>> {
    const HEADER_LEN: usize = 40;
    let header = bytes
        .first_chunk::<HEADER_LEN>()
        .filter(|header| header[0] >> 4 == 6)
        .ok_or(Flaw::Malformed)?;
    let ip = bytes
        .get(..HEADER_LEN + usize::from(u16::from_be_bytes([header[4], header[5]])))
        .ok_or(Flaw::Malformed)?;
    let (mut protocol, mut header_len) = (header[6], HEADER_LEN);
    if IPV6_EXTENSIONS.contains(&protocol) {
        (protocol, header_len) =
            options::skip_extensions(ip, protocol, header_len).ok_or(Flaw::Malformed)?;
    }
    if protocol == IPV6_FRAGMENT {
        return Err(Flaw::Fragment(ip));
    }
    let address = |at: usize| Ip::v6(std::array::from_fn(|index| header[at + index]));
    let (source, destination) = (address(8), address(24));
    // A mapped address on the wire would pass for an IPv4 peer.
    if source.is_v4() || destination.is_v4() {
        return Err(Flaw::Malformed);
    }
    Ok(Network { ip, header_len, protocol, source, destination })
}
