//! A payload that lies in several places in memory.

use std::ops::Range;

/// The bytes that follow a frame's headers, in fewer than 1024 pieces. Any piece may be empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Payload<'a> {
    /// The first two are held by value, so that the usual payload stays in registers.
    pair: [&'a [u8]; 2],
    rest: &'a [&'a [u8]],
    len: usize,
}

impl<'a> Payload<'a> {
    /// The bytes in `range` of two pieces.
    #[inline]
    pub fn part_of([first, second]: [&'a [u8]; 2], Range { start, end }: Range<usize>) -> Self {
        let seam = first.len();
        let back = &second[start.max(seam) - seam..end.max(seam) - seam];
        Self::from([&first[start.min(seam)..end.min(seam)], back])
    }

    /// The total length.
    #[inline(always)]
    #[expect(clippy::len_without_is_empty, reason = "callers need the length anyway")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Both pieces, if there are no more than two.
    #[inline(always)]
    pub fn as_pair(&self) -> Option<[&'a [u8]; 2]> {
        self.rest.is_empty().then_some(self.pair)
    }

    /// Visits the pieces in order. Unlike an iterator, it folds away for one piece or two.
    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(&'a [u8])) {
        visit(self.pair[0]);
        if !self.pair[1].is_empty() {
            visit(self.pair[1]);
        }
        for &piece in self.rest {
            visit(piece);
        }
    }

    /// Copies the pieces end to end into `to`, which is at least [`len`](Self::len) bytes long.
    #[inline(always)]
    pub fn copy_to(&self, mut to: &mut [u8]) {
        self.for_each(
            #[inline(always)]
            |piece| {
                if let Some(place) = to.split_off_mut(..piece.len()) {
                    place.copy_from_slice(piece);
                }
            },
        );
    }
}

impl<'a> From<[&'a [u8]; 2]> for Payload<'a> {
    #[inline(always)]
    fn from(pair: [&'a [u8]; 2]) -> Self {
        Self { pair, rest: &[], len: pair[0].len() + pair[1].len() }
    }
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self::from([bytes, &[]])
    }
}

impl<'a> From<&'a [&'a [u8]]> for Payload<'a> {
    #[inline(always)]
    fn from(pieces: &'a [&'a [u8]]) -> Self {
        match *pieces {
            [] => Self::default(),
            [only] => Self::from(only),
            [first, second, ref rest @ ..] => {
                Self { pair: [first, second], rest, len: pieces.iter().map(|it| it.len()).sum() }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_may_span_both_pieces() {
        let whole = b"abcdefg";
        for range in (0..=7).flat_map(|start| (start..=7).map(move |end| start..end)) {
            let part = Payload::part_of([&whole[..3], &whole[3..]], range.clone());
            assert_eq!(part.as_pair().unwrap().concat(), whole[range]);
        }
    }
}
