//! A flow's identity, in a form that is quick to read from a frame and to look up.

use std::net::IpAddr;

use shunt_device::{FlowKey, Protocol};

const IPV6: u64 = 1 << 40;
const ANY_SOURCE: u64 = 1 << 41;

/// Addresses and ports keep the order of their bytes on the wire. The default is no flow at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Flow {
    source: [u64; 2],
    destination: [u64; 2],
    /// The source port in the lowest 16 bits, then the destination port, the protocol and flags.
    rest: u64,
}

impl Flow {
    #[inline]
    pub(crate) fn ipv4(protocol: Protocol, addresses: [[u8; 4]; 2], ports: [u8; 4]) -> Self {
        let [source, destination] =
            addresses.map(|address| [u32::from_le_bytes(address).into(), 0]);
        let rest = (protocol as u64) << 32 | u64::from(u32::from_le_bytes(ports));
        Self { source, destination, rest }
    }

    #[inline]
    pub(crate) fn ipv6(protocol: Protocol, addresses: [[u8; 16]; 2], ports: [u8; 4]) -> Self {
        let [source, destination] = addresses
            .map(u128::from_le_bytes)
            .map(|address| [address as u64, (address >> 64) as u64]);
        let rest = IPV6 | (protocol as u64) << 32 | u64::from(u32::from_le_bytes(ports));
        Self { source, destination, rest }
    }

    #[inline]
    pub(crate) fn with_any_source(self) -> Self {
        Self { source: [0; 2], rest: self.rest & !0xffff | ANY_SOURCE, ..self }
    }

    /// A 64-bit hash that is the same in every process, and never 0.
    #[inline(always)]
    pub(crate) fn fingerprint(self) -> u64 {
        let mix = |hash: u64, word: u64| {
            let product = u128::from(hash ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        };
        let ([a, b], [c, d]) = (self.source, self.destination);
        let start = mix(0, self.rest);
        1 | if self.rest & IPV6 == 0 {
            mix(start, a << 32 | c)
        } else {
            [a, b, c, d].into_iter().fold(start, mix)
        }
    }
}

impl From<FlowKey> for Flow {
    fn from(FlowKey { protocol, local, remote }: FlowKey) -> Self {
        let source = remote.unwrap_or(local);
        let ports = (u32::from(source.1) << 16 | u32::from(local.1)).to_be_bytes();
        let widen = |address| match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let flow = match (source.0, local.0) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                Self::ipv4(protocol, [from.octets(), to.octets()], ports)
            }
            (from, to) => Self::ipv6(protocol, [widen(from), widen(to)], ports),
        };
        if remote.is_some() { flow } else { flow.with_any_source() }
    }
}
