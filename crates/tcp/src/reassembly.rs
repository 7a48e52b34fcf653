//! Which bytes have arrived beyond a gap, and the SACK blocks that say so (RFC 2018, RFC 2883).

use crate::{Seq, SeqRange};

/// Bounds the memory and time that scattered one-byte segments can cost.
const MAX_RANGES: usize = 1024;
pub(crate) const MAX_BLOCKS: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct Reassembly {
    /// In order, neither overlapping nor touching, and all after `rcv_nxt`.
    ranges: Vec<SeqRange>,
    /// A byte from each of the ranges that changed last, newest first.
    recent: [Seq; MAX_BLOCKS],
    /// Bytes received twice, to be reported once.
    pub(crate) duplicate: Option<SeqRange>,
}

impl Reassembly {
    #[inline]
    pub(crate) fn ranges(&self) -> &[SeqRange] {
        &self.ranges
    }

    /// The indices of the ranges that overlap or touch `range`.
    fn neighbours(&self, range: SeqRange) -> std::ops::Range<usize> {
        let first = self.ranges.partition_point(|held| held.end < range.start);
        first..first + self.ranges[first..].partition_point(|held| held.start <= range.end)
    }

    fn holding(&self, byte: Seq) -> Option<SeqRange> {
        let held = *self.ranges.get(self.ranges.partition_point(|held| held.end <= byte))?;
        held.covers(SeqRange { start: byte, end: byte + 1 }).then_some(held)
    }

    /// Takes from both ends of `range` what is already held, and notes the first of its bytes that
    /// are held, at an end or between them, as a duplicate (RFC 2883 §4.2).
    pub(crate) fn trim(&mut self, mut range: SeqRange) -> SeqRange {
        if let Some(held) = self.holding(range.start) {
            let end = held.end.earlier(range.end);
            self.duplicate = Some(SeqRange { start: range.start, end });
            self.promote(held);
            range.start = end;
        }
        let next = self.ranges.get(self.ranges.partition_point(|held| held.end <= range.start));
        if let Some(held) = next.filter(|held| held.start < range.end && !range.is_empty()) {
            let end = held.end.earlier(range.end);
            self.duplicate.get_or_insert(SeqRange { start: held.start, end });
        }
        if let Some(held) = self.holding(range.end - 1).filter(|_| !range.is_empty()) {
            range.end = held.start;
        }
        range
    }

    /// Makes sure that `range` can be inserted.
    pub(crate) fn make_room(&mut self, range: SeqRange) -> bool {
        !self.neighbours(range).is_empty()
            || self.ranges.len() < MAX_RANGES && self.ranges.try_reserve(1).is_ok()
    }

    pub(crate) fn insert(&mut self, mut range: SeqRange) {
        let neighbours = self.neighbours(range);
        let index = neighbours.start;
        for held in self.ranges.drain(neighbours) {
            range.start = range.start.earlier(held.start);
            range.end = range.end.later(held.end);
        }
        self.ranges.insert(index, range);
        self.promote(range);
    }

    /// Makes `range` the first to be reported.
    fn promote(&mut self, range: SeqRange) {
        let inside = |&byte: &Seq| byte - range.start < range.len();
        let replaced = self.recent.iter().position(inside).unwrap_or(MAX_BLOCKS - 1);
        self.recent[..=replaced].rotate_right(1);
        self.recent[0] = range.start;
    }

    /// Removes the ranges that in-order bytes up to `end` reach. Returns the new end.
    pub(crate) fn advance(&mut self, end: Seq) -> Seq {
        let reached = self.ranges.partition_point(|held| held.start <= end);
        self.ranges.drain(..reached).next_back().map_or(end, |held| held.end.later(end))
    }

    /// Fills `blocks` with the duplicate, the newest ranges, then the oldest. Returns how many.
    pub(crate) fn report(&self, blocks: &mut [SeqRange]) -> usize {
        let mut count = 0;
        if let (Some(duplicate), Some(first)) = (self.duplicate, blocks.first_mut()) {
            *first = duplicate;
            count = 1;
        }
        let first_plain = count;
        let newest = self.recent.iter().filter_map(|&byte| self.holding(byte));
        for range in newest.chain(self.ranges.iter().copied()) {
            if count == blocks.len() {
                break;
            }
            if !blocks[first_plain..count].contains(&range) {
                blocks[count] = range;
                count += 1;
            }
        }
        count
    }
}
