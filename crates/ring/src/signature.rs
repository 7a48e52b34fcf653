//! Recognising a flow's ordinary packets by one masked comparison, in place of parsing them.

use std::net::IpAddr;

use shunt_device::{ETHERNET_HEADER_LEN, FlowKey, Protocol, Received};
use shunt_sys::{Lanes, equal_under_mask};

use crate::Packet;
use crate::headers::TransportStart;
use crate::packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, UDP_HEADER_LEN};

/// The comparison starts at the ethertype, and ends with Ethernet's shortest frame.
const START: usize = 12;
const SHORTEST_FRAME: usize = 60;
const IP: usize = ETHERNET_HEADER_LEN;

/// Where the IP header has its length. As an enum, it needs no bounds check.
#[derive(Clone, Copy, Debug)]
#[repr(usize)]
enum LengthField {
    Ipv4 = IP + 2,
    Ipv6 = IP + 4,
}

/// What a flow's packets have in common if they are whole, have no IP option or extension header,
/// and carry no congestion mark.
#[derive(Clone, Debug)]
pub(crate) struct Signature {
    pattern: [Lanes; 3],
    mask: [Lanes; 3],
    length_at: LengthField,
    /// How much of the IP header that field counts.
    counted_header: u32,
    transport_at: TransportStart,
    protocol: Protocol,
}

impl Signature {
    pub(crate) fn of(flow: &FlowKey) -> Self {
        let (ipv6, protocol) = (flow.local.0.is_ipv6(), flow.protocol);
        let (length_at, counted_header, transport_at) = match ipv6 {
            true => (LengthField::Ipv6, 0, TransportStart::Ipv6),
            false => (LengthField::Ipv4, 20, TransportStart::Ipv4),
        };
        let (pattern, mask) = Default::default();
        let mut signature =
            Self { pattern, mask, length_at, counted_header, transport_at, protocol };
        // Both include the low ECN bit, which a congestion mark sets.
        let (source, destination, ports) = if ipv6 {
            signature.expect(START, &ETHERTYPE_IPV6);
            signature.expect_bits(IP, &[0x60, 0], &[0xf0, 0x10]);
            signature.expect(IP + 6, &[protocol as u8]);
            (IP + 8, IP + 24, IP + 40)
        } else {
            signature.expect(START, &ETHERTYPE_IPV4);
            signature.expect_bits(IP, &[0x45, 0], &[0xff, 0x01]);
            signature.expect_bits(IP + 6, &[0, 0], &[0x3f, 0xff]);
            signature.expect(IP + 9, &[protocol as u8]);
            (IP + 12, IP + 16, IP + 20)
        };
        signature.expect_end(flow.local, destination, ports + 2);
        flow.remote.inspect(|&remote| signature.expect_end(remote, source, ports));
        signature
    }

    fn expect_end(&mut self, (address, port): (IpAddr, u16), address_at: usize, port_at: usize) {
        match address {
            IpAddr::V4(address) => self.expect(address_at, &address.octets()),
            IpAddr::V6(address) => self.expect(address_at, &address.octets()),
        }
        self.expect(port_at, &port.to_be_bytes());
    }

    fn expect(&mut self, at: usize, bytes: &[u8]) {
        self.expect_bits(at, bytes, &[0xff; 16][..bytes.len()]);
    }

    fn expect_bits(&mut self, at: usize, bytes: &[u8], mask: &[u8]) {
        for (at, (&byte, &bits)) in (at - START..).zip(bytes.iter().zip(mask)) {
            (self.pattern[at / 16].0[at % 16], self.mask[at / 16].0[at % 16]) = (byte, bits);
        }
    }

    /// The packet in `frame`, if it is one of these and its lengths are exact.
    #[inline(always)]
    pub(crate) fn recognise<'a>(&self, frame: Received<'a>) -> Option<Packet<'a>> {
        let head = frame.bytes.first_chunk::<SHORTEST_FRAME>()?;
        if !equal_under_mask(head.last_chunk()?, &self.pattern, &self.mask) {
            return None;
        }
        let length = u16::from_be_bytes(*head[self.length_at as usize..].first_chunk()?);
        // A length that is less than the header's wraps to one that no frame has.
        let transport_len = u32::from(length).wrapping_sub(self.counted_header) as usize;
        let whole = frame.bytes.get(..self.transport_at as usize + transport_len)?;
        let (ip, transport) = (&whole[IP..], &whole[self.transport_at as usize..]);
        let (header, _) = transport.split_first_chunk::<UDP_HEADER_LEN>()?;
        let exact = self.protocol == Protocol::Tcp
            || usize::from(u16::from_be_bytes([header[4], header[5]])) == transport.len();
        exact.then_some(Packet {
            ip,
            transport,
            protocol: self.protocol,
            frame,
            ipv6: self.transport_at == TransportStart::Ipv6,
            is_congested: false,
        })
    }
}
