//! What the card understands of a frame: headers, checksums and segmentation.

use std::net::IpAddr;

use shunt_device::{FlowKey, Protocol};

use crate::bytes::{array, be16, be32, put};
use crate::flow::Flow;
use crate::wqe::Ethernet;

pub(crate) const ETHERNET_HEADER: usize = 14;
pub(crate) const VLAN_TYPE: u16 = 0x8100;
const IPV4_TYPE: u16 = 0x0800;
const IPV6_TYPE: u16 = 0x86dd;
const IPV6_FRAGMENT: u8 = 44;
/// Hop-by-hop options, routing and destination options.
const IPV6_EXTENSIONS: [u8; 3] = [0, 43, 60];
const TCP_FIN_PSH: u8 = 0x09;
const TCP_CWR: u8 = 0x80;

/// The frame's VLAN identifier, if it is tagged.
#[inline]
pub(crate) fn vlan(frame: &[u8]) -> Option<u16> {
    (be16(frame, 12) == VLAN_TYPE).then(|| be16(frame, 14) & 0xfff)
}

/// Where the parts of an IP packet lie in its frame. Every offset is within that frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet {
    ipv6: bool,
    fragment: bool,
    /// Set if a whole TCP or UDP header follows the IP header.
    pub(crate) protocol: Option<Protocol>,
    network: usize,
    transport: usize,
    pub(crate) payload: usize,
    /// The end of the IP packet, before any padding.
    pub(crate) end: usize,
}

impl Packet {
    /// Parses an Ethernet frame.
    #[inline(always)]
    pub(crate) fn parse(frame: &[u8]) -> Option<Self> {
        let network = ETHERNET_HEADER + if vlan(frame).is_some() { 4 } else { 0 };
        Self::parse_ip(frame, be16(frame, network - 2), network)
    }

    /// Parses the packet that starts at `network`.
    #[inline(always)]
    pub(crate) fn parse_ip(frame: &[u8], ether_type: u16, network: usize) -> Option<Self> {
        let ip = frame.get(network..).filter(|ip| ip.len() >= 20)?;
        let (ipv6, header_len, len, next, fragment) = match (ether_type, ip[0] >> 4) {
            (IPV4_TYPE, 4) => {
                let header_len = usize::from(ip[0] & 15) * 4;
                (false, header_len, usize::from(be16(ip, 2)), ip[9], be16(ip, 6) & 0x3fff != 0)
            }
            (IPV6_TYPE, 6) => {
                let (mut header_len, mut next) = (40, ip[6]);
                while IPV6_EXTENSIONS.contains(&next) && header_len < ip.len() {
                    let [following, words] = array(ip, header_len);
                    (header_len, next) = (header_len + (usize::from(words) + 1) * 8, following);
                }
                (true, header_len, usize::from(be16(ip, 4)) + 40, next, next == IPV6_FRAGMENT)
            }
            _ => return None,
        };
        if header_len < 20 || header_len > ip.len() {
            return None;
        }
        // A length field is zero, or stale, in a packet that is still to be cut.
        let len = if (header_len + 1..=ip.len()).contains(&len) { len } else { ip.len() };
        let segment = &ip[header_len..len];
        let (protocol, transport_len) = match next {
            _ if fragment => (None, 0),
            6 => (Some(Protocol::Tcp), usize::from(be16(segment, 12) >> 12).max(5) * 4),
            17 => (Some(Protocol::Udp), 8),
            _ => (None, 0),
        };
        let transport = network + header_len;
        Some(Self {
            ipv6,
            fragment,
            protocol: protocol.filter(|_| transport_len <= segment.len()),
            network,
            transport,
            payload: transport + transport_len.min(segment.len()),
            end: network + len,
        })
    }

    #[inline]
    pub(crate) fn is_untagged(&self) -> bool {
        self.network == ETHERNET_HEADER
    }

    /// Whether a TCP segment has CWR.
    pub(crate) fn reduces_window(&self, frame: &[u8]) -> bool {
        frame[self.transport + 13] & TCP_CWR != 0
    }

    /// The length of the IP and transport headers.
    pub(crate) fn headers_len(&self) -> usize {
        self.payload - self.network
    }

    /// The flow, as the frame's receiver would name it.
    #[inline(always)]
    pub(crate) fn flow(&self, frame: &[u8]) -> Option<Flow> {
        let (protocol, at, ports) = (self.protocol?, self.network, array(frame, self.transport));
        Some(if self.ipv6 {
            Flow::ipv6(protocol, [array(frame, at + 8), array(frame, at + 24)], ports)
        } else {
            Flow::ipv4(protocol, [array(frame, at + 12), array(frame, at + 16)], ports)
        })
    }

    /// The flow that stands for every packet to its multicast group, if it was sent to one.
    #[inline]
    pub(crate) fn group(&self, frame: &[u8]) -> Option<Flow> {
        if frame[0] & 1 == 0 || frame.starts_with(&[0xff; 6]) {
            return None;
        }
        let destination = match self.ipv6 {
            true => IpAddr::from(array::<16>(frame, self.network + 24)),
            false => IpAddr::from(array::<4>(frame, self.network + 16)),
        };
        destination.is_multicast().then(|| FlowKey::group(destination).into())
    }

    /// The flow of a UDP datagram's first fragment, which is the only one with ports.
    #[cold]
    pub(crate) fn first_fragment_flow(&self, frame: &[u8]) -> Option<Flow> {
        let Self { network, transport, .. } = *self;
        let (next, offset, transport) = match self.ipv6 {
            true => (*frame.get(transport)?, be16(frame, transport + 2) >> 3, transport + 8),
            false => (frame[network + 9], be16(frame, network + 6) & 0x1fff, transport),
        };
        let is_first = self.fragment && offset == 0 && next == Protocol::Udp as u8;
        Self { protocol: is_first.then_some(Protocol::Udp), transport, ..*self }.flow(frame)
    }

    /// Fills in the checksums that a WQE asks for.
    #[inline]
    pub(crate) fn fill_checksums(&self, frame: &mut [u8], wqe: &Ethernet<'_>) {
        if wqe.ip_checksum {
            self.fill_ip_checksum(frame);
        }
        if wqe.transport_checksum {
            self.fill_transport_checksum(frame);
        }
    }

    #[inline]
    fn fill_ip_checksum(&self, frame: &mut [u8]) {
        if !self.ipv6 {
            let header = sum(&frame[self.network..self.transport]);
            let checksum = !fold(header + cancel(frame, self.network + 10));
            put(frame, self.network + 10, checksum.to_ne_bytes());
        }
    }

    #[inline]
    pub(crate) fn fill_transport_checksum(&self, frame: &mut [u8]) {
        let Some(protocol) = self.protocol else { return };
        let field = self.transport + if protocol == Protocol::Tcp { 16 } else { 6 };
        let checksum = match !fold(self.transport_sum(frame, protocol) + cancel(frame, field)) {
            // RFC 768: zero means that there is no checksum.
            0 if protocol == Protocol::Udp => 0xffff,
            checksum => checksum,
        };
        put(frame, field, checksum.to_ne_bytes());
    }

    /// Bytes 28 and 29 of the frame's CQE. `trusted` skips the arithmetic.
    #[inline(always)]
    pub(crate) fn completion_flags(&self, frame: &[u8], trusted: bool) -> [u8; 2] {
        let ip_ok =
            trusted || self.ipv6 || fold(sum(&frame[self.network..self.transport])) == 0xffff;
        let transport_ok = self.protocol.is_some_and(|protocol| {
            let absent =
                protocol == Protocol::Udp && !self.ipv6 && be16(frame, self.transport + 6) == 0;
            trusted || absent || fold(self.transport_sum(frame, protocol)) == 0xffff
        });
        let options = !self.ipv6 && self.transport - self.network > 20;
        let transport = match self.protocol {
            None => 0,
            Some(Protocol::Tcp) => 1,
            Some(Protocol::Udp) => 2,
        };
        [
            1 | u8::from(ip_ok) << 1 | u8::from(transport_ok) << 2,
            u8::from(options) << 1
                | if self.ipv6 { 1 << 2 } else { 2 << 2 }
                | transport << 4
                | u8::from(self.fragment) << 7,
        ]
    }

    /// How many frames the payload makes when cut into pieces of `size`.
    pub(crate) fn segment_count(&self, size: usize) -> usize {
        (self.end - self.payload).div_ceil(size).max(1)
    }

    /// Builds frame `number` of those in `into`, with its checksums.
    pub(crate) fn cut(&self, frame: &[u8], size: usize, number: usize, into: &mut Vec<u8>) -> Self {
        let start = (self.payload + number * size).min(self.end);
        let end = (start + size).min(self.end);
        into.clear();
        into.extend_from_slice(&frame[..self.payload]);
        into.extend_from_slice(&frame[start..end]);
        let piece = Self { end: into.len(), ..*self };
        if self.ipv6 {
            put(into, self.network + 4, ((piece.end - self.network - 40) as u16).to_be_bytes());
        } else {
            let id = be16(frame, self.network + 4).wrapping_add(number as u16);
            put(into, self.network + 2, ((piece.end - self.network) as u16).to_be_bytes());
            put(into, self.network + 4, id.to_be_bytes());
        }
        if self.protocol == Some(Protocol::Tcp) {
            let sequence = be32(frame, self.transport + 4).wrapping_add((number * size) as u32);
            put(into, self.transport + 4, sequence.to_be_bytes());
            let not_last = if end < self.end { TCP_FIN_PSH } else { 0 };
            into[self.transport + 13] &= !(not_last | if number > 0 { TCP_CWR } else { 0 });
        } else {
            put(into, self.transport + 4, ((piece.end - self.transport) as u16).to_be_bytes());
        }
        piece.fill_ip_checksum(into);
        piece.fill_transport_checksum(into);
        piece
    }

    #[inline(always)]
    fn transport_sum(&self, frame: &[u8], protocol: Protocol) -> u64 {
        let addresses = if self.ipv6 {
            sum(&array::<32>(frame, self.network + 8))
        } else {
            sum(&array::<8>(frame, self.network + 12))
        };
        let segment = &frame[self.transport..self.end];
        let rest = (protocol as u16).to_be() as u64 + (segment.len() as u16).to_be() as u64;
        addresses + rest + sum(segment)
    }
}

/// RFC 1071's sum, unfolded and in the processor's byte order.
#[inline(always)]
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let last = match *rest {
        [a] => [a, 0, 0, 0],
        [a, b] => [a, b, 0, 0],
        [a, b, c] => [a, b, c, 0],
        _ => [0; 4],
    };
    let value = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
    words.iter().map(value).fold(value(&last), u64::wrapping_add)
}

/// What to add to a sum to take out the 16-bit field at `offset`.
#[inline]
fn cancel(frame: &[u8], offset: usize) -> u64 {
    (!u16::from_ne_bytes(array(frame, offset))).into()
}

#[inline]
fn fold(sum: u64) -> u16 {
    let sum = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
}
