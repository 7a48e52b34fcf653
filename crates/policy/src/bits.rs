//! Values of which only some bits are known, and the three-valued logic of tests on them.

use std::ops::{BitAnd, BitOr, BitXor, Not};

/// The longest value that a rule compares: an IPv6 address, or an interface's name.
pub(crate) const WIDTH: usize = 16;

/// `bytes`, cut or padded with zeros to the full width.
pub(crate) fn padded(bytes: &[u8]) -> [u8; WIDTH] {
    let (mut all, len) = ([0; WIDTH], bytes.len().min(WIDTH));
    all[..len].copy_from_slice(&bytes[..len]);
    all
}

/// A string of bytes, padded with zeros. The first byte is the most significant, so numbers compare
/// as `memcmp` would. Unknown bits are zero in `value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Bits {
    value: u128,
    unknown: u128,
}

impl Bits {
    pub(crate) const ZERO: Self = Self { value: 0, unknown: 0 };
    pub(crate) const UNKNOWN: Self = Self { value: 0, unknown: u128::MAX };

    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self::partly(bytes, &[])
    }

    /// `bytes`, except for the bits that are set in `unknown`.
    pub(crate) fn partly(bytes: &[u8], unknown: &[u8]) -> Self {
        let [value, unknown] = [bytes, unknown].map(|bytes| u128::from_be_bytes(padded(bytes)));
        Self { value: value & !unknown, unknown }
    }

    /// A 32-bit number in the host's byte order.
    pub(crate) fn number(number: Option<u32>) -> Self {
        number.map_or(Self::UNKNOWN.prefix(4), |number| Self::of(&number.to_ne_bytes()))
    }

    pub(crate) fn known(self) -> Option<[u8; WIDTH]> {
        (self.unknown == 0).then(|| self.value.to_be_bytes())
    }

    pub(crate) fn known_number(self) -> Option<u32> {
        self.prefix(4).known()?.first_chunk().copied().map(u32::from_ne_bytes)
    }

    /// The first `len` bytes.
    pub(crate) fn prefix(self, len: usize) -> Self {
        let kept = !u128::MAX.checked_shr(8 * len as u32).unwrap_or(0);
        Self { value: self.value & kept, unknown: self.unknown & kept }
    }

    /// Applies a function that only moves bits about, or clears them.
    pub(crate) fn rearranged(self, rearrange: impl Fn(&mut [u8; WIDTH])) -> Self {
        let [value, unknown] = [self.value, self.unknown].map(|bits| {
            let mut bytes = bits.to_be_bytes();
            rearrange(&mut bytes);
            u128::from_be_bytes(bytes)
        });
        Self { value, unknown }
    }

    /// Whether the value lies in an inclusive range; `None` if it may or may not.
    pub(crate) fn is_within(self, low: [u8; WIDTH], high: [u8; WIDTH]) -> Option<bool> {
        let [low, high] = [low, high].map(u128::from_be_bytes);
        let (least, most) = (self.value, self.value | self.unknown);
        if most < low || least > high || (low == high && low & !self.unknown != self.value) {
            return Some(false);
        }
        (low <= least && most <= high).then_some(true)
    }
}

impl BitAnd for Bits {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        let value = self.value & other.value;
        let possible = (self.value | self.unknown) & (other.value | other.unknown);
        Self { value, unknown: possible & !value }
    }
}

impl BitOr for Bits {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        let value = self.value | other.value;
        Self { value, unknown: (self.unknown | other.unknown) & !value }
    }
}

impl BitXor for Bits {
    type Output = Self;

    fn bitxor(self, other: Self) -> Self {
        let unknown = self.unknown | other.unknown;
        Self { value: (self.value ^ other.value) & !unknown, unknown }
    }
}

/// Whether a test holds for a flow's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Truth<'a> {
    Yes,
    No,
    /// It may hold for some. The word says what varies or is not understood, such as `limit`. There
    /// is none if the flow's wildcards are the only cause.
    Maybe(Option<&'a str>),
}

impl<'a> Truth<'a> {
    pub(crate) fn new(holds: Option<bool>, cause: Option<&'a str>) -> Self {
        holds.map_or(Self::Maybe(cause), |holds| if holds { Self::Yes } else { Self::No })
    }

    pub(crate) fn all(truths: impl Iterator<Item = Self>) -> Self {
        let mut all = Self::Yes;
        for truth in truths {
            match (truth, all) {
                (Self::No, _) => return Self::No,
                (Self::Maybe(_), Self::Yes | Self::Maybe(None)) => all = truth,
                _ => {}
            }
        }
        all
    }

    pub(crate) fn any(truths: impl Iterator<Item = Self>) -> Self {
        !Self::all(truths.map(Self::not))
    }

    pub(crate) fn inverted_if(self, inverted: bool) -> Self {
        if inverted { !self } else { self }
    }
}

impl Not for Truth<'_> {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::Yes => Self::No,
            Self::No => Self::Yes,
            maybe => maybe,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every partly known value of three bits, with the numbers that it stands for.
    fn values() -> Vec<(Bits, Vec<u8>)> {
        let pairs = (0..8u8).flat_map(|value| (0..8u8).map(move |unknown| (value, unknown)));
        let numbers = |value, unknown: u8| (0..8).filter(move |n| (n ^ value) & !unknown == 0);
        pairs.map(|(v, u)| (Bits::partly(&[v], &[u]), numbers(v, u).collect())).collect()
    }

    #[test]
    fn an_operation_allows_every_result_that_its_operands_can_give() {
        for ((a, xs), (b, ys)) in
            values().iter().flat_map(|a| values().into_iter().map(move |b| (a, b)))
        {
            for (x, y) in xs.iter().flat_map(|x| ys.iter().map(move |y| (x, y))) {
                for (bits, result) in [(*a & b, x & y), (*a | b, x | y), (*a ^ b, x ^ y)] {
                    assert_ne!(bits.is_within(padded(&[result]), padded(&[result])), Some(false));
                }
            }
        }
    }

    #[test]
    fn a_range_is_decided_only_if_every_possible_number_agrees() {
        for (bits, numbers) in values() {
            for (low, high) in (0..8).flat_map(|low| (0..8).map(move |high| (low, high))) {
                match bits.is_within(padded(&[low]), padded(&[high])) {
                    Some(is) => assert!(numbers.iter().all(|n| (low..=high).contains(n) == is)),
                    None => assert!(numbers.len() > 1),
                }
            }
        }
    }
}
