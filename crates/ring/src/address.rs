//! One representation for IPv4 and IPv6 addresses that compares in two instructions.

use std::net::{IpAddr, Ipv6Addr};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const MAPPED_PREFIX: u128 = 0xffff << 80;

/// An IPv6 address, or an IPv4 one in its mapped form, in wire order. The default is `::`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub struct Ip(u128);

impl Ip {
    /// From the four bytes of an IPv4 address.
    #[inline]
    pub fn v4(octets: [u8; 4]) -> Self {
        Self(u128::from(u32::from_le_bytes(octets)) << 96 | MAPPED_PREFIX)
    }

    /// From the sixteen bytes of an IPv6 address.
    #[inline]
    pub fn v6(octets: [u8; 16]) -> Self {
        Self(u128::from_le_bytes(octets))
    }

    /// The IPv6 or IPv4-mapped bytes.
    #[inline]
    pub fn octets(self) -> [u8; 16] {
        self.0.to_le_bytes()
    }

    /// The last four bytes, which are the whole of an IPv4 address.
    #[inline]
    pub fn v4_octets(self) -> [u8; 4] {
        ((self.0 >> 96) as u32).to_le_bytes()
    }

    /// Whether it is an IPv4 address.
    #[inline]
    pub fn is_v4(self) -> bool {
        self.0 << 32 == MAPPED_PREFIX << 32
    }

    /// The address as the wire has it: never mapped.
    #[inline]
    pub fn canonical(self) -> IpAddr {
        Ipv6Addr::from(self.octets()).to_canonical()
    }
}

impl From<IpAddr> for Ip {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::v4(address.octets()),
            IpAddr::V6(address) => Self::v6(address.octets()),
        }
    }
}

/// The sources that Linux refuses on arrival.
#[inline(always)]
#[expect(clippy::manual_contains, reason = "`contains` is not inlined")]
pub(crate) fn is_martian(source: Ip, own_addresses: &[Ip]) -> bool {
    if !source.is_v4() {
        let source = source.canonical();
        return source.is_multicast() || source.is_loopback();
    }
    matches!(source.v4_octets(), [0, 0, 0, 0] | [127 | 224..240, ..] | [255, 255, 255, 255])
        || own_addresses.iter().any(
            #[inline(always)]
            |own| *own == source,
        )
}
