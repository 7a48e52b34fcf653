//! The scoreboard: one record for each transmission that is not cumulatively acknowledged.
//!
//! The records are in order and cover `snd_una..snd_nxt` without gaps. Neighbours that are both
//! selectively acknowledged are merged, so a walk from the front passes few besides the holes.

use std::collections::VecDeque;

use crate::{Seq, SeqRange};

/// New data waits at this many records. Splitting adds at most one per segment in flight.
const MAX_RECORDS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    InFlight,
    Sacked,
    /// Thought lost, and waiting to be sent again.
    Lost,
    /// Thought lost, and sent again.
    Resent,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub(crate) range: SeqRange,
    pub(crate) sent_at: u64,
    /// Retransmissions before this transmission. It orders those that share a `sent_at`.
    generation: u16,
    pub(crate) segments: u32,
    pub(crate) fate: Fate,
    /// Whether an acknowledgement could be for an earlier transmission than `sent_at`.
    pub(crate) ambiguous: bool,
}

/// Compares as transmissions left: the greater was sent later.
pub(crate) type SendOrder = (u64, u16, Seq);

impl Record {
    pub(crate) fn order(&self) -> SendOrder {
        (self.sent_at, self.generation, self.range.end)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Flight {
    records: VecDeque<Record>,
    /// Segments, indexed by [`Fate`].
    segments: [u32; 4],
    /// The end of the highest selectively acknowledged record, while there is one.
    sacked_end: Seq,
    generation: u16,
}

impl Flight {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    #[inline]
    pub(crate) fn count(&self, fate: Fate) -> u32 {
        self.segments[fate as usize]
    }

    pub(crate) fn outstanding(&self) -> u32 {
        self.segments.iter().sum()
    }

    /// Segments thought lost, whether sent again or not.
    pub(crate) fn lost(&self) -> u32 {
        self.count(Fate::Lost) + self.count(Fate::Resent)
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<&Record> {
        self.records.front()
    }

    pub(crate) fn highest_sacked(&self) -> Option<Seq> {
        (self.count(Fate::Sacked) > 0).then_some(self.sacked_end)
    }

    /// Whether a record can be added without allocating.
    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.records.len() < self.records.capacity()
    }

    /// Makes room for a record of new data, unless there are too many or memory is short.
    pub(crate) fn make_room(&mut self) -> bool {
        self.records.len() < MAX_RECORDS && self.records.try_reserve(1).is_ok()
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, range: SeqRange, segments: u32, now: u64, ambiguous: bool) {
        let (fate, generation) = (Fate::InFlight, self.generation);
        self.records.push_back(Record {
            range,
            sent_at: now,
            generation,
            segments,
            fate,
            ambiguous,
        });
        self.segments[fate as usize] += segments;
    }

    /// As [`push`](Self::push) of one segment, sent once, when it is empty and has room.
    #[inline(never)]
    pub(crate) fn restart(&mut self, range: SeqRange, now: u64) {
        // Knowing that the record goes first, and fits, the compiler reduces the push to its stores.
        // Inlined at the end of the send path, it would be left as a general call.
        self.records.clear();
        if self.has_room() {
            self.push(range, 1, now, false);
        }
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.records.clear();
        self.segments = [0; 4];
    }

    /// Removes everything before `ack`, showing each removed part to `acked`.
    pub(crate) fn acknowledge(&mut self, ack: Seq, mss: u32, mut acked: impl FnMut(&Record)) {
        while let Some(first) = self.records.front_mut().filter(|first| first.range.start < ack) {
            let mut part = *first;
            if first.range.end <= ack {
                self.records.pop_front();
            } else {
                first.range.start = ack;
                first.segments = first.range.len().div_ceil(mss).min(first.segments);
                part.range.end = ack;
                part.segments -= first.segments;
            }
            self.segments[part.fate as usize] -= part.segments;
            acked(&part);
        }
    }

    /// Marks the whole segments inside `block`, showing each newly marked record to `sacked`.
    pub(crate) fn sack(&mut self, block: SeqRange, mss: u32, mut sacked: impl FnMut(&Record)) {
        let mut index = self.records.partition_point(|record| record.range.end <= block.start);
        while let Some(&Record { range, fate, .. }) = self.records.get(index) {
            if range.start >= block.end {
                break;
            }
            if fate != Fate::Sacked {
                if range.start < block.start {
                    self.split(index, (block.start - range.start).next_multiple_of(mss), mss);
                } else if range.end <= block.end
                    || self.split(index, (block.end - range.start) / mss * mss, mss)
                {
                    sacked(&self.records[index]);
                    let end = self.records[index].range.end;
                    self.sacked_end = self.highest_sacked().map_or(end, |it| it.later(end));
                    self.set_fate(index, Fate::Sacked);
                    index = self.merge_sacked(index);
                }
            }
            index += 1;
        }
    }

    /// Merges a record with its selectively acknowledged neighbours. Returns its new index.
    fn merge_sacked(&mut self, index: usize) -> usize {
        let is_sacked = |record: &Record| record.fate == Fate::Sacked;
        if self.records.get(index + 1).is_some_and(is_sacked) {
            self.absorb_next(index);
        }
        if index > 0 && is_sacked(&self.records[index - 1]) {
            self.absorb_next(index - 1);
            return index - 1;
        }
        index
    }

    /// Joins a record and the next, which has the same fate.
    fn absorb_next(&mut self, index: usize) {
        if let Some(next) = self.records.remove(index + 1) {
            self.records[index].range.end = next.range.end;
            self.records[index].segments += next.segments;
        }
    }

    /// Cuts a record after `len` bytes, if that is inside it and there is memory.
    fn split(&mut self, index: usize, len: u32, mss: u32) -> bool {
        let whole = self.records[index];
        if len == 0 || len >= whole.range.len() || self.records.try_reserve(1).is_err() {
            return false;
        }
        let cut = whole.range.start + len;
        self.records[index].range.end = cut;
        let range = SeqRange { start: cut, end: whole.range.end };
        self.records.insert(index + 1, Record { range, segments: 0, ..whole });
        self.recount(index, mss);
        self.recount(index + 1, mss);
        true
    }

    fn recount(&mut self, index: usize, mss: u32) {
        let record = &mut self.records[index];
        let total = &mut self.segments[record.fate as usize];
        *total -= record.segments;
        record.segments = record.range.len().div_ceil(mss);
        *total += record.segments;
    }

    fn set_fate(&mut self, index: usize, fate: Fate) {
        let record = &mut self.records[index];
        self.segments[record.fate as usize] -= record.segments;
        self.segments[fate as usize] += record.segments;
        record.fate = fate;
    }

    /// Asks `verdict` about each record in order, until it returns `None`.
    pub(crate) fn judge(&mut self, mut verdict: impl FnMut(&Record) -> Option<Fate>) {
        for index in 0..self.records.len() {
            let Some(fate) = verdict(&self.records[index]) else { break };
            self.set_fate(index, fate);
        }
    }

    /// Marks the first segment lost, unless it already was.
    pub(crate) fn lose_first(&mut self, mss: u32) {
        if self.first().is_some_and(|first| first.fate == Fate::InFlight) {
            self.split(0, mss, mss);
            self.set_fate(0, Fate::Lost);
        }
    }

    /// The first record that waits to be sent again, with small ones after it joined on.
    pub(crate) fn next_lost(&mut self, mss: u32) -> Option<(usize, SeqRange)> {
        if self.count(Fate::Lost) == 0 {
            return None;
        }
        let index = self.records.iter().position(|record| record.fate == Fate::Lost)?;
        let start = self.records[index].range.start;
        let fits = |next: &Record| next.fate == Fate::Lost && next.range.end - start <= mss;
        while self.records.get(index + 1).is_some_and(fits) {
            self.absorb_next(index);
            self.recount(index, mss);
        }
        Some((index, self.records[index].range))
    }

    /// Cuts a record down to at most `len` bytes. Fails only for want of memory.
    pub(crate) fn limit(&mut self, index: usize, len: u32, mss: u32) -> bool {
        self.records[index].range.len() <= len || self.split(index, len, mss)
    }

    /// Gives the last segment a record of its own, and returns it.
    pub(crate) fn last_segment(&mut self, mss: u32) -> Option<(usize, SeqRange)> {
        let len = self.records.back()?.range.len();
        self.split(self.records.len() - 1, (len - 1) / mss * mss, mss);
        let last = self.records.back().filter(|last| last.range.len() <= mss)?;
        Some((self.records.len() - 1, last.range))
    }

    pub(crate) fn resent(&mut self, index: usize, now: u64) {
        let record = &mut self.records[index];
        self.generation = self.generation.wrapping_add(1);
        record.generation = self.generation;
        record.sent_at = now;
        record.ambiguous = true;
        if record.fate == Fate::Lost {
            self.set_fate(index, Fate::Resent);
        }
    }
}
