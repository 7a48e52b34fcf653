//! Reading one IP fragment's headers (RFC 791 §3.1, RFC 8200 §4.5).

use shunt_device::checksum::{self, IPV6_EXTENSIONS};
use shunt_device::{ETHERNET_HEADER_LEN, Protocol};

use crate::Ip;
use crate::packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, IPV6_FRAGMENT_HEADER_LEN, UDP_HEADER_LEN};

const IPV6_HEADER_LEN: usize = 40;
/// Every fragment but the last holds a multiple of this many bytes.
const UNIT: usize = 8;
const UDP: u8 = Protocol::Udp as u8;

/// What the fragments of one datagram have in common.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) identification: u32,
    pub(super) source: Ip,
    pub(super) destination: Ip,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Fragment<'a> {
    pub(super) key: Key,
    /// Where `payload` lies in the datagram's.
    pub(super) offset: usize,
    pub(super) is_last: bool,
    pub(super) payload: &'a [u8],
    /// The two ECN bits.
    pub(super) ecn: u8,
    /// The IP headers that every fragment repeats.
    headers: &'a [u8],
    /// Where in `headers` the next protocol is named, and the one that follows them once joined.
    protocol_at: usize,
    protocol: u8,
}

/// Where a packet that [`Flaw::Fragment`](crate::Flaw::Fragment) holds was sent.
pub(crate) fn destination(ip: &[u8]) -> Option<Ip> {
    Some(if ip.first()? >> 4 == 4 { Ip::v4(field(ip, 16)?) } else { Ip::v6(field(ip, 24)?) })
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

impl<'a> Fragment<'a> {
    /// Reads a packet that [`Flaw::Fragment`](crate::Flaw::Fragment) holds. Returns `None` if it is
    /// no part of a UDP datagram, or if Linux would drop it and keep the datagram's other parts.
    pub(super) fn parse(ip: &'a [u8]) -> Option<Self> {
        if ip.first()? >> 4 == 4 { Self::ipv4(ip) } else { Self::ipv6(ip) }
    }

    fn ipv4(ip: &'a [u8]) -> Option<Self> {
        const MORE: u16 = 0x2000;
        const PROTOCOL_AT: usize = 9;
        let header = field::<20>(ip, 0)?;
        let (headers, payload) = ip.split_at_checked(usize::from(header[0] & 0x0f) * 4)?;
        let place = u16::from_be_bytes(field(ip, 6)?);
        let is_last = place & MORE == 0;
        let key = Key {
            identification: u16::from_be_bytes(field(ip, 4)?).into(),
            source: Ip::v4(field(ip, 12)?),
            destination: destination(ip)?,
        };
        (header[PROTOCOL_AT] == UDP && checksum::verify_ip_header(ip)).then(|| Self {
            key,
            offset: usize::from(place & (MORE - 1)) * UNIT,
            is_last,
            payload: if is_last { payload } else { &payload[..payload.len() / UNIT * UNIT] },
            ecn: header[1] & 3,
            headers,
            protocol_at: PROTOCOL_AT,
            protocol: UDP,
        })
    }

    fn ipv6(ip: &'a [u8]) -> Option<Self> {
        let (mut protocol_at, mut len) = (6, IPV6_HEADER_LEN);
        while IPV6_EXTENSIONS.contains(ip.get(protocol_at)?) {
            (protocol_at, len) = (len, len + 8 * (usize::from(*ip.get(len + 1)?) + 1));
        }
        let (headers, rest) = ip.split_at_checked(len)?;
        let (&[protocol, _, high, low, identification @ ..], payload) =
            rest.split_first_chunk::<IPV6_FRAGMENT_HEADER_LEN>()?;
        let (offset, is_last) = (usize::from(u16::from_be_bytes([high, low & !7])), low & 1 == 0);
        let key = Key {
            identification: u32::from_be_bytes(identification),
            source: Ip::v6(field(ip, 8)?),
            destination: destination(ip)?,
        };
        let is_sound = (is_last || payload.len() % UNIT == 0)
            && offset + payload.len() <= u16::MAX.into()
            && (offset != 0 || payload.len() >= UDP_HEADER_LEN)
            && !key.source.is_v4();
        let ecn = ip[1] >> 4 & 3;
        let fragment = Self { key, offset, is_last, payload, ecn, headers, protocol_at, protocol };
        is_sound.then_some(fragment)
    }

    /// The Ethernet and IP headers of the datagram that this fragment starts, but for its length.
    pub(super) fn frame_headers(&self) -> Vec<u8> {
        let ethertype = if self.key.source.is_v4() { ETHERTYPE_IPV4 } else { ETHERTYPE_IPV6 };
        let mut headers = [&[0; ETHERNET_HEADER_LEN - 2][..], &ethertype, self.headers].concat();
        headers[ETHERNET_HEADER_LEN + self.protocol_at] = self.protocol;
        headers
    }
}

/// Makes the headers of a joined packet fit it. Returns `None` if it is too long for them.
pub(super) fn finish(ip: &mut [u8], is_congested: bool) -> Option<()> {
    const DONT_FRAGMENT: u8 = 0x40;
    let mark = if is_congested { 3 } else { 0 };
    if ip[0] >> 4 == 4 {
        let len = u16::try_from(ip.len()).ok()?;
        ip[2..4].copy_from_slice(&len.to_be_bytes());
        (ip[1], ip[6], ip[7]) = (ip[1] | mark, ip[6] & DONT_FRAGMENT, 0);
        checksum::finish_ipv4_header(ip);
    } else {
        let len = u16::try_from(ip.len() - IPV6_HEADER_LEN).ok()?;
        ip[4..6].copy_from_slice(&len.to_be_bytes());
        ip[1] |= mark << 4;
    }
    Some(())
}
