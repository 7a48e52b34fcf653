//! Sequence numbers and their wrapping arithmetic.

use std::cmp::Ordering;
use std::ops::{Add, AddAssign, Sub};

/// A position in a byte stream. Comparisons hold between positions less than 2 GiB apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Seq(pub u32);

impl Seq {
    /// Whichever of the two comes last.
    #[inline]
    pub fn later(self, other: Seq) -> Seq {
        if self < other { other } else { self }
    }

    /// Whichever of the two comes first.
    #[inline]
    pub fn earlier(self, other: Seq) -> Seq {
        if other < self { other } else { self }
    }

    /// How far this is past `other`, or zero if it is not.
    #[inline]
    pub fn beyond(self, other: Seq) -> u32 {
        ((self - other) as i32).max(0) as u32
    }
}

impl PartialOrd for Seq {
    #[inline]
    fn partial_cmp(&self, other: &Seq) -> Option<Ordering> {
        Some(((*self - *other) as i32).cmp(&0))
    }
}

impl Add<u32> for Seq {
    type Output = Seq;

    #[inline]
    fn add(self, len: u32) -> Seq {
        Seq(self.0.wrapping_add(len))
    }
}

impl AddAssign<u32> for Seq {
    #[inline]
    fn add_assign(&mut self, len: u32) {
        *self = *self + len;
    }
}

impl Sub<u32> for Seq {
    type Output = Seq;

    #[inline]
    fn sub(self, len: u32) -> Seq {
        Seq(self.0.wrapping_sub(len))
    }
}

impl Sub for Seq {
    type Output = u32;

    #[inline]
    fn sub(self, earlier: Seq) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }
}

/// The bytes from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SeqRange {
    /// The first byte.
    pub start: Seq,
    /// One past the last byte.
    pub end: Seq,
}

impl SeqRange {
    /// The number of bytes.
    #[inline]
    pub fn len(self) -> u32 {
        self.end - self.start
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// Whether `inner` lies wholly inside. Unlike `<`, this is exact for any four numbers.
    pub(crate) fn covers(self, inner: SeqRange) -> bool {
        let (from, to) = (inner.start - self.start, inner.end - self.start);
        from <= to && to <= self.len()
    }
}
