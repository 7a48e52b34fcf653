//! A block of IP addresses.

use std::net::IpAddr;

/// The addresses of one family whose first `len` bits are those of `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// Any address in the block.
    pub address: IpAddr,
    /// The length in bits.
    pub len: u8,
}

impl Prefix {
    /// The block of this address alone.
    pub fn host(address: IpAddr) -> Self {
        Self { address, len: if address.is_ipv4() { 32 } else { 128 } }
    }

    /// Whether `address` is in the block.
    pub fn contains(self, address: IpAddr) -> bool {
        let common = match (self.address, address.to_canonical()) {
            (IpAddr::V4(own), IpAddr::V4(it)) => (own.to_bits() ^ it.to_bits()).leading_zeros(),
            (IpAddr::V6(own), IpAddr::V6(it)) => (own.to_bits() ^ it.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.len.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_holds_only_its_own_block_and_family() {
        let holds = |address: &str, len, other: &str| {
            Prefix { address: address.parse().unwrap(), len }.contains(other.parse().unwrap())
        };
        assert!(holds("10.0.2.0", 23, "10.0.3.9") && !holds("10.0.2.0", 23, "10.0.4.0"));
        assert!(holds("0.0.0.0", 0, "::ffff:1.2.3.4") && !holds("::", 0, "1.2.3.4"));
        assert!(holds("fd00::1", 128, "fd00::1") && !holds("fd00::1", 128, "fd00::"));
    }
}
