//! Pairing the two copies of a datagram that both a ring and the kernel deliver.
//!
//! Whichever copy reaches the socket first leaves a note, and the other is dropped when it meets
//! that note. A note has a fingerprint of the datagram, and the stamps that the kernel's copy can
//! have, which tell apart datagrams with the same bytes.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;

use shunt_ring::Ip;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How much of a payload its fingerprint covers.
pub(super) const FINGERPRINTED: usize = 32;
/// In nanoseconds, as all times here. No copy takes longer than this from the wire to the socket.
pub(super) const LONGEST_LAG: u64 = 100_000_000;
/// Two readings of one stamp differ by less. `SO_TIMESTAMP` rounds to a microsecond.
const ROUNDING: u64 = 1_500;
/// The worst error in converting a card's stamp to the system's time.
pub(super) const CLOCK_ERROR: u64 = 200_000;
/// Bounds the work of one call.
const MOST_AT_ONCE: usize = 64;

/// The same in every process, since notes can pass to another.
#[inline(always)]
pub(super) fn fingerprint(source: (Ip, u16), group: Ip, len: usize, payload: &[u8]) -> u64 {
    let start = &payload[..payload.len().min(FINGERPRINTED)];
    foldhash::fast::FixedState::default().hash_one((source.0, group, source.1, len as u16, start))
}

/// When a ring's copy arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stamp {
    /// The very stamp that the kernel's copy has.
    Kernel(u64),
    /// By a card's clock. The kernel stamps its copy later, after an interrupt.
    Card(u64),
    /// The device has no clock, and this is when it was polled.
    Polled(u64),
}

impl Stamp {
    pub(super) fn nanos(self) -> u64 {
        let (Self::Kernel(nanos) | Self::Card(nanos) | Self::Polled(nanos)) = self;
        nanos
    }

    /// It did not arrive before this.
    pub(super) fn earliest(self) -> u64 {
        self.nanos().saturating_sub(match self {
            Self::Kernel(_) => 0,
            Self::Card(_) => CLOCK_ERROR,
            Self::Polled(_) => LONGEST_LAG,
        })
    }

    /// Nor after this.
    pub(super) fn latest(self) -> u64 {
        self.nanos() + if matches!(self, Self::Card(_)) { CLOCK_ERROR } else { 0 }
    }
}

/// One copy of a datagram, which waits for the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Note {
    fingerprint: u64,
    stamp: u64,
    /// The range in which the kernel's copy was stamped.
    earliest: u64,
    latest: u64,
}

impl Note {
    /// Of a ring's copy. If its sender `repeats` these bytes, no earlier datagram may pass for it.
    pub(super) fn of_ring(fingerprint: u64, stamp: Stamp, repeats: bool) -> Self {
        let nanos = stamp.nanos();
        let rounded = nanos.saturating_sub(ROUNDING);
        let (earliest, latest) = match stamp {
            Stamp::Kernel(_) => (rounded, nanos + ROUNDING),
            Stamp::Card(_) if repeats => (rounded, nanos + LONGEST_LAG),
            Stamp::Card(_) | Stamp::Polled(_) => (stamp.earliest(), nanos + LONGEST_LAG),
        };
        Self { fingerprint, stamp: nanos, earliest, latest }
    }

    pub(super) fn of_kernel(fingerprint: u64, stamp: u64) -> Self {
        Self { fingerprint, stamp, earliest: stamp, latest: stamp }
    }

    /// The kernel's copy, if there is one, was stamped by `time`.
    pub(super) fn no_later_than(self, time: u64) -> Self {
        Self { latest: self.latest.min(time + ROUNDING), ..self }
    }

    fn fits(&self, other: &Self) -> bool {
        self.earliest <= other.latest && other.earliest <= self.latest
    }
}

/// The copies that one path has delivered and the other has not.
#[derive(Debug, Default)]
pub(super) struct Notes {
    /// Merged datagrams share a stamp, so a note can stand for several.
    counts: BTreeMap<Note, u32>,
    /// In the order in which they were made. Some have been used since.
    ages: VecDeque<Note>,
    /// No copy that was stamped outside this range fits any of them.
    span: (u64, u64),
}

impl Notes {
    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub(super) fn add(&mut self, note: Note) {
        let (earliest, latest) = if self.is_empty() { (u64::MAX, 0) } else { self.span };
        self.span = (earliest.min(note.earliest), latest.max(note.latest));
        *self.counts.entry(note).or_default() += 1;
        self.ages.push_back(note);
    }

    /// Whether a copy with this stamp could fit one.
    pub(super) fn spans(&self, stamp: u64) -> bool {
        !self.is_empty() && (self.span.0..=self.span.1).contains(&stamp)
    }

    /// The note of `copy`'s other copy, if there is one: that with its stamp, or else the oldest.
    pub(super) fn find(&self, copy: &Note) -> Option<Note> {
        let within = |distance: u64| {
            let bound = |stamp, fill| Note { stamp, earliest: fill, latest: fill, ..*copy };
            let first = bound(copy.stamp.saturating_sub(distance), 0);
            let notes = self.counts.range(first..=bound(copy.stamp + distance, u64::MAX));
            notes.map(|(note, _)| *note).take(MOST_AT_ONCE).find(|note| note.fits(copy))
        };
        within(ROUNDING).or_else(|| within(LONGEST_LAG))
    }

    /// Uses that note up, and returns its stamp.
    pub(super) fn cancel(&mut self, copy: &Note) -> Option<u64> {
        let note = self.find(copy)?;
        if let Some(count @ 2..) = self.counts.remove(&note) {
            self.counts.insert(note, count - 1);
        }
        self.expire(0);
        Some(note.stamp)
    }

    /// Forgets some of those that the other path, having come as far as `stamp`, has passed by.
    pub(super) fn expire(&mut self, stamp: u64) {
        for _ in 0..MOST_AT_ONCE {
            // An empty map keeps a node.
            let Some(oldest) = self.ages.front() else { return *self = Self::default() };
            if oldest.latest + LONGEST_LAG >= stamp && self.counts.contains_key(oldest) {
                return;
            }
            self.counts.remove(oldest);
            self.ages.pop_front();
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Note> {
        self.counts.iter().flat_map(|(&note, &count)| std::iter::repeat_n(note, count as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 1_000_000_000;
    const MICROSECOND: u64 = 1_000;

    fn ring_notes(stamps: &[Stamp], repeats: bool) -> Notes {
        let mut notes = Notes::default();
        stamps.iter().for_each(|&stamp| notes.add(Note::of_ring(7, stamp, repeats)));
        notes
    }

    #[test]
    fn with_the_kernels_stamp_only_that_very_datagram_is_a_copy() {
        let mut notes = ring_notes(&[Stamp::Kernel(NOW)], false);

        assert!(notes.cancel(&Note::of_kernel(7, NOW + 5 * MICROSECOND)).is_none());
        assert!(notes.cancel(&Note::of_kernel(7, NOW - 5 * MICROSECOND)).is_none());
        assert!(notes.cancel(&Note::of_kernel(8, NOW)).is_none());
        assert!(notes.cancel(&Note::of_kernel(7, NOW - 999)).is_some());
        assert!(notes.cancel(&Note::of_kernel(7, NOW)).is_none());
    }

    #[test]
    fn a_cards_copy_pairs_with_one_that_the_kernel_stamped_much_later_but_not_with_a_backlog() {
        let mut notes = ring_notes(&[Stamp::Card(NOW)], false);

        assert!(notes.cancel(&Note::of_kernel(7, NOW - 2 * CLOCK_ERROR)).is_none());
        assert!(notes.cancel(&Note::of_kernel(7, NOW + 20_000 * MICROSECOND)).is_some());
    }

    #[test]
    fn equal_datagrams_are_paired_one_for_one_whichever_path_is_first() {
        let arrivals = [0, 0, 10, 20].map(|micros| NOW + micros * MICROSECOND);
        let (mut ring, mut kernel) =
            (ring_notes(&arrivals.map(Stamp::Card), true), Notes::default());
        let lagging = |arrival| Note::of_kernel(7, arrival + 35 * MICROSECOND);
        arrivals.into_iter().for_each(|arrival| kernel.add(lagging(arrival)));

        for arrival in arrivals {
            assert!(ring.cancel(&lagging(arrival)).is_some());
            assert!(kernel.cancel(&Note::of_ring(7, Stamp::Card(arrival), true)).is_some());
        }
        assert!(ring.is_empty() && kernel.is_empty());
    }

    #[test]
    fn notes_without_a_partner_expire_once_the_other_path_has_passed_them() {
        let mut notes = ring_notes(&[Stamp::Kernel(NOW)], false);

        notes.expire(NOW + LONGEST_LAG);
        assert!(notes.spans(NOW));

        notes.expire(NOW + 2 * LONGEST_LAG);
        assert!(notes.is_empty() && notes.ages.is_empty());
    }
}
