//! The Internet checksum (RFC 1071) of IPv4 headers, TCP segments and UDP datagrams.
//!
//! A *packet* starts at its IP header. No function here panics, whatever the bytes.

use std::ops::Range;

use crate::{ETHERNET_HEADER_LEN, Frame, Payload, Protocol};

const IPV4_HEADER_LEN: usize = 20;
const IPV4_CHECKSUM: usize = 10;
const IPV4_ADDRESSES: Range<usize> = 12..20;
/// In the word that also has the flags: "more fragments", and the offset.
const IPV4_FRAGMENT_BITS: usize = 0x3fff;
const IPV6_HEADER_LEN: usize = 40;
const IPV6_ADDRESSES: Range<usize> = 8..40;
const TCP: u8 = Protocol::Tcp as u8;
const TCP_HEADER_LEN: usize = 20;
const UDP: u8 = Protocol::Udp as u8;
const UDP_HEADER_LEN: usize = 8;

/// Hop-by-hop options, routing and destination options: the IPv6 headers that only need skipping.
pub const IPV6_EXTENSIONS: [u8; 3] = [0, 43, 60];

/// A running ones' complement sum. It is kept in native byte order, which RFC 1071 §2(B) allows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(u64);

impl Sum {
    /// The sum of `bytes`, which start at an even offset of what is being summed.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        // Adding 32-bit words in 64 bits needs no carries, so the compiler makes vector code of it.
        let (words, rest) = bytes.as_chunks::<4>();
        let add = |sum: u64, word: &[u8; 4]| sum.wrapping_add(u32::from_ne_bytes(*word).into());
        let last = match *rest {
            [a] => [a, 0, 0, 0],
            [a, b] => [a, b, 0, 0],
            [a, b, c] => [a, b, c, 0],
            _ => [0; 4],
        };
        Self(add(words.iter().fold(0, add), &last))
    }

    /// The sum of `pieces`, joined.
    #[inline]
    fn of_pieces(payload: Payload<'_>) -> Self {
        let (mut total, mut is_odd) = (Self(0), false);
        payload.for_each(|piece| {
            let sum = Self::of(piece);
            // A piece that starts at an odd offset has its bytes in the other halves of the words.
            let swapped = || Self(u16::from_ne_bytes(sum.fold()).swap_bytes().into());
            total = total.plus(if is_odd { swapped() } else { sum });
            is_odd ^= piece.len() % 2 == 1;
        });
        total
    }

    /// Both sums together.
    #[inline]
    #[must_use]
    fn plus(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }

    /// The sum in 16 bits, as on the wire.
    #[inline]
    pub fn fold(self) -> [u8; 2] {
        let (half, carry) = (self.0 as u32).overflowing_add((self.0 >> 32) as u32);
        let half = half + u32::from(carry);
        let (quarter, carry) = (half as u16).overflowing_add((half >> 16) as u16);
        (quarter + u16::from(carry)).to_ne_bytes()
    }

    /// The checksum field that makes this sum right.
    #[inline]
    pub fn checksum(self) -> [u8; 2] {
        (!u16::from_ne_bytes(self.fold())).to_ne_bytes()
    }

    #[inline]
    fn is_right(self) -> bool {
        self.fold() == [0xff; 2]
    }
}

/// Where the checksum lies in a TCP or UDP header.
#[inline]
pub const fn field_offset(protocol: Protocol) -> usize {
    match protocol {
        Protocol::Tcp => 16,
        Protocol::Udp => 6,
    }
}

/// Fills in both checksums of `frame` in `headers`, which starts with a copy of its headers.
///
/// Returns false if the headers are too short to hold them.
#[inline]
pub fn finish_frame(frame: &Frame<'_>, headers: &mut [u8]) -> bool {
    write_frame(frame, headers, |pseudo_header, transport_header| {
        let sum = pseudo_header.plus(Sum::of(transport_header)).plus(Sum::of_pieces(frame.payload));
        transport_checksum(frame.protocol, sum)
    })
}

/// Like [`finish_frame`], but leaves the transport checksum for the kernel or a card to finish:
/// its field gets the sum of the pseudo-header.
#[inline]
pub fn start_frame(frame: &Frame<'_>, headers: &mut [u8]) -> bool {
    write_frame(frame, headers, |pseudo_header, _| pseudo_header.fold())
}

/// Computes a packet's checksums anew, whatever their fields hold.
///
/// Returns false if it is not a whole TCP or UDP packet; it then gets only an IPv4 header checksum.
pub fn finish_packet(packet: &mut [u8]) -> bool {
    finish_ipv4_header(packet);
    let Some(transport) = Transport::find(packet) else { return false };
    packet[transport.field()].fill(0);
    let checksum = transport_checksum(transport.protocol, transport.sum(packet));
    packet[transport.field()].copy_from_slice(&checksum);
    true
}

/// Computes the header checksum of an IPv4 packet anew. Returns false if it is no such packet.
pub fn finish_ipv4_header(packet: &mut [u8]) -> bool {
    let Some(len) = ipv4_header(packet).map(<[u8]>::len) else { return false };
    packet[IPV4_CHECKSUM..][..2].fill(0);
    let checksum = Sum::of(&packet[..len]).checksum();
    packet[IPV4_CHECKSUM..][..2].copy_from_slice(&checksum);
    true
}

/// Whether `packet` is a whole TCP or UDP packet whose checksums are right.
///
/// Padding after it is ignored. UDP over IPv4 may go without a checksum; over IPv6 it may not.
#[inline]
pub fn verify(packet: &[u8]) -> bool {
    let Some(transport) = Transport::find(packet) else { return false };
    if !verify_ip_header(packet) {
        return false;
    }
    if transport.protocol == Protocol::Udp && packet[transport.field()] == [0, 0] {
        return transport.addresses == IPV4_ADDRESSES;
    }
    transport.sum(packet).is_right()
}

/// Whether `packet` is IPv6, which has no header checksum, or IPv4 with a right one.
#[inline]
pub fn verify_ip_header(packet: &[u8]) -> bool {
    match packet.first_chunk::<IPV4_HEADER_LEN>() {
        Some(header @ [0x45, ..]) => Sum::of(header).is_right(),
        Some([0x60..=0x6f, ..]) => true,
        _ => ipv4_header(packet).is_some_and(|header| Sum::of(header).is_right()),
    }
}

/// Whether a packet's transport checksum field holds just the sum of its pseudo-header, as when
/// the sender left the rest to a card and no card was on the way.
#[inline]
pub fn is_unfinished(packet: &[u8]) -> bool {
    Transport::find(packet).is_some_and(|it| packet[it.field()] == it.pseudo_header(packet).fold())
}

#[inline]
fn write_frame(
    frame: &Frame<'_>,
    headers: &mut [u8],
    transport_field: impl FnOnce(Sum, &[u8]) -> [u8; 2],
) -> bool {
    if frame.is_fragment {
        return true;
    }
    let start = frame.transport_offset();
    let field = start + field_offset(frame.protocol);
    if frame.headers.len() < field + 2 || headers.len() < frame.headers.len() {
        return false;
    }
    let ip = &frame.headers[ETHERNET_HEADER_LEN..];
    let addresses = if frame.is_ipv6() {
        Sum::of(&ip[IPV6_ADDRESSES])
    } else {
        let checksum = Sum::of(&ip[..IPV4_HEADER_LEN]).checksum();
        headers[ETHERNET_HEADER_LEN + IPV4_CHECKSUM..][..2].copy_from_slice(&checksum);
        Sum::of(&ip[IPV4_ADDRESSES])
    };
    let pseudo_header = pseudo_header(addresses, frame.protocol, frame.total_len() - start);
    let value = transport_field(pseudo_header, &frame.headers[start..]);
    headers[field..][..2].copy_from_slice(&value);
    true
}

#[inline]
fn pseudo_header(addresses: Sum, protocol: Protocol, len: usize) -> Sum {
    addresses.plus(Sum(u64::from((protocol as u16).to_be()) + u64::from((len as u32).to_be())))
}

/// RFC 768: in UDP a zero means "no checksum", so all ones is sent in its place.
#[inline]
fn transport_checksum(protocol: Protocol, sum: Sum) -> [u8; 2] {
    match sum.checksum() {
        [0, 0] if protocol == Protocol::Udp => [0xff; 2],
        checksum => checksum,
    }
}

#[inline]
fn ipv4_header(packet: &[u8]) -> Option<&[u8]> {
    let first @ 0x45..=0x4f = *packet.first()? else { return None };
    packet.get(..usize::from(first & 0xf) * 4)
}

/// The parts of a packet that its transport checksum covers. All lie inside the packet.
struct Transport {
    protocol: Protocol,
    addresses: Range<usize>,
    segment: Range<usize>,
}

impl Transport {
    #[inline]
    fn find(packet: &[u8]) -> Option<Self> {
        let number_at =
            |at: usize| Some(usize::from(u16::from_be_bytes(*packet.get(at..)?.first_chunk()?)));
        let (protocol, addresses, mut segment) = if packet.first()? >> 4 == 6 {
            let (mut next, mut start) = (*packet.get(6)?, IPV6_HEADER_LEN);
            while IPV6_EXTENSIONS.contains(&next) {
                let [following, len] = *packet.get(start..)?.first_chunk()?;
                (next, start) = (following, start + (usize::from(len) + 1) * 8);
            }
            (next, IPV6_ADDRESSES, start..IPV6_HEADER_LEN + number_at(4)?)
        } else {
            let header = ipv4_header(packet)?;
            let is_fragment = number_at(6)? & IPV4_FRAGMENT_BITS != 0;
            (!is_fragment).then_some((header[9], IPV4_ADDRESSES, header.len()..number_at(2)?))?
        };
        let len = packet.get(segment.clone())?.len();
        let protocol = match protocol {
            TCP if len >= TCP_HEADER_LEN => Protocol::Tcp,
            UDP => {
                let claimed = number_at(segment.start + 4)
                    .filter(|it| (UDP_HEADER_LEN..=len).contains(it))?;
                segment.end = segment.start + claimed;
                Protocol::Udp
            }
            _ => return None,
        };
        Some(Self { protocol, addresses, segment })
    }

    #[inline]
    fn field(&self) -> Range<usize> {
        let start = self.segment.start + field_offset(self.protocol);
        start..start + 2
    }

    #[inline]
    fn pseudo_header(&self, packet: &[u8]) -> Sum {
        pseudo_header(Sum::of(&packet[self.addresses.clone()]), self.protocol, self.segment.len())
    }

    #[inline]
    fn sum(&self, packet: &[u8]) -> Sum {
        self.pseudo_header(packet).plus(Sum::of(&packet[self.segment.clone()]))
    }
}

#[cfg(test)]
mod tests;
