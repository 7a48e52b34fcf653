//! Recognising a flow's ordinary packets by one masked comparison, in place of parsing them.

use std::net::IpAddr;

use shunt_device::{ETHERNET_HEADER_LEN, FlowKey, Protocol, Received};

use crate::Packet;
use crate::packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, UDP_HEADER_LEN};

/// The comparison starts at the ethertype, and ends with Ethernet's shortest frame.
const START: usize = 12;
const SHORTEST_FRAME: usize = 60;
const LEN: usize = SHORTEST_FRAME - START;
const IP: usize = ETHERNET_HEADER_LEN;

/// Aligned, so that vector instructions can take it straight from memory.
#[derive(Clone, Copy, Debug)]
#[repr(align(16))]
struct Bits([u8; LEN]);

/// What a flow's packets have in common if they are whole, have no IP option or extension header,
/// and carry no congestion mark.
#[derive(Clone, Debug)]
pub(crate) struct Signature {
    pattern: Bits,
    mask: Bits,
    ipv6: bool,
    protocol: Protocol,
}

impl Signature {
    pub(crate) fn of(flow: &FlowKey) -> Self {
        let (ipv6, protocol) = (flow.local.0.is_ipv6(), flow.protocol);
        let mut signature = Self { pattern: Bits([0; LEN]), mask: Bits([0; LEN]), ipv6, protocol };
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
        self.pattern.0[at - START..][..bytes.len()].copy_from_slice(bytes);
        self.mask.0[at - START..][..mask.len()].copy_from_slice(mask);
    }

    /// The packet in `frame`, if it is one of these and its lengths are exact.
    #[inline(always)]
    pub(crate) fn recognise<'a>(&self, frame: Received<'a>) -> Option<Packet<'a>> {
        let head = frame.bytes.first_chunk::<SHORTEST_FRAME>()?;
        let differences: [u8; 16] = std::array::from_fn(|lane| {
            let at = |at: usize| (head[START + at] ^ self.pattern.0[at]) & self.mask.0[at];
            at(lane) | at(lane + 16) | at(lane + 32)
        });
        if differences != [0; 16] {
            return None;
        }
        let field = |at: usize| usize::from(u16::from_be_bytes([head[at], head[at + 1]]));
        let (header_len, len) =
            if self.ipv6 { (40, 40 + field(IP + 4)) } else { (20, field(IP + 2)) };
        let ip = frame.bytes.get(IP..IP + len)?;
        let transport = ip.get(header_len..)?;
        let (header, _) = transport.split_first_chunk::<UDP_HEADER_LEN>()?;
        let exact = self.protocol == Protocol::Tcp
            || usize::from(u16::from_be_bytes([header[4], header[5]])) == transport.len();
        exact.then_some(Packet {
            ip,
            transport,
            protocol: self.protocol,
            frame,
            ipv6: self.ipv6,
            is_congested: false,
        })
    }
}
