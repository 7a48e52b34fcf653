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

    /// Whether it is a multicast address of either version.
    #[inline(always)]
    pub fn is_multicast(self) -> bool {
        if self.is_v4() { self.v4_octets()[0] >> 4 == 0xe } else { self.octets()[0] == 0xff }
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

/// An interface's addresses.
#[derive(Debug, Default)]
pub(crate) struct OwnAddresses {
    all: Vec<IpAddr>,
    /// Most interfaces have one, which then needs no loop. It is 0 if there is none.
    first_v4: u32,
    other_v4: Vec<u32>,
}

impl OwnAddresses {
    pub(crate) fn new(all: &[IpAddr]) -> Self {
        let mut v4 = all
            .iter()
            .filter_map(|it| if let IpAddr::V4(it) = it { Some(it.to_bits()) } else { None });
        Self { all: all.into(), first_v4: v4.next().unwrap_or(0), other_v4: v4.collect() }
    }

    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        self.all.contains(&address.to_canonical())
    }

    /// Whether Linux would refuse a packet from `source` on this interface.
    #[inline(always)]
    pub(crate) fn is_martian(&self, source: Ip) -> bool {
        if !source.is_v4() {
            let source = source.canonical();
            return source.is_multicast() || source.is_loopback();
        }
        self.is_martian_v4(source.v4_octets())
    }

    /// The same for an IPv4 address.
    #[inline(always)]
    #[expect(clippy::manual_contains, reason = "`contains` is unrolled for long lists")]
    pub(crate) fn is_martian_v4(&self, source: [u8; 4]) -> bool {
        let source = u32::from_be_bytes(source);
        // Most sources are cleared by their first byte.
        if matches!(source >> 24, 1..=126 | 128..=223) && self.other_v4.is_empty() {
            return source == self.first_v4;
        }
        shunt_sys::cold_path();
        matches!(source, 0 | u32::MAX)
            || matches!(source >> 24, 127 | 224..240)
            || source == self.first_v4
            || self.other_v4.iter().any(|&own| own == source)
    }
}
