//! Which copy of a multicast datagram a socket gets: the ring's, or the kernel's.
//!
//! The kernel gets a steered group too, for the host's other members, and a socket filter drops this
//! socket's copy. A ring's rule and the filter cannot change at one instant, so for a while both
//! paths deliver, and [`Notes`] pair the copies. Nothing waits, and the kernel's queue is never
//! searched.
//!
//! ```text
//!            rule added           filter attached       filter detached     rule removed
//!   kernel ──────────────▶ both ─────────────────▶ ring ───────────────▶ both ──────────▶ kernel
//! ```
//!
//! The filter must not drop a datagram that missed the rule and is still on its way through the
//! kernel. So it takes a sender once one of its datagrams has come by both paths, and a whole group
//! once its rule is older than any such datagram can be, or while nobody sends at all.
//!
//! This module makes no system call and reads no clock. Times are nanoseconds of `CLOCK_REALTIME`.

use shunt_device::Delivery;
use shunt_ring::Ip;

use super::filter::{GroupKey, Selector, Source};
use super::overlap::{CLOCK_ERROR, LONGEST_LAG, Note, Notes, Stamp};
use crate::HashMap;

/// As many as a classic filter holds if they are IPv4 groups.
const MOST_SELECTORS: usize = 2000;
/// A filter this short is rebuilt for each sender. A longer one takes them in batches, because the
/// kernel compiles the whole of it each time.
const SHORT_FILTER: usize = 16;
const BATCH_INTERVAL: u64 = LONGEST_LAG / 2;
const CLEARING_INTERVAL: u64 = 10_000_000_000;
/// After this long without a datagram, none is on its way.
const SILENCE: u64 = LONGEST_LAG / 5;
/// More of a ring's latest datagrams than the kernel can be behind by.
const REMEMBERED: usize = 256;

/// A ring's copy of a datagram.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sighting {
    pub(super) fingerprint: u64,
    /// As in [`shunt_device::Received`], and the ring whose card counts the ticks.
    pub(super) system_time: u64,
    pub(super) hardware_time: u64,
    pub(super) slot: usize,
}

/// How far a group, or one of its senders, has come on its way to the ring.
#[derive(Clone, Copy, Debug)]
struct Switch {
    /// The ring delivers what has arrived since this time.
    since: u64,
    /// The kernel is known to be done with the datagrams that missed the rule.
    confirmed: bool,
    /// When the filter began to drop the kernel's copies.
    filtered: Option<u64>,
}

impl Switch {
    fn new(since: u64) -> Self {
        Self { since, confirmed: false, filtered: None }
    }
}

#[derive(Debug)]
struct Group {
    slot: usize,
    delivery: Delivery,
    /// Set if the ring delivers every sender. Otherwise a firewall or a source filter may tell them
    /// apart, and it delivers only those that the kernel has.
    whole: Option<Switch>,
    sources: HashMap<Source, Switch>,
    /// Set while the group goes back to the kernel: when the filter stopped dropping its copies.
    unfiltered: Option<u64>,
}

impl Group {
    /// The switch that decides on a sender's datagrams.
    fn switch(&self, source: Source) -> Option<Switch> {
        self.sources.get(&source).copied().or(self.whole)
    }

    fn switches(&mut self) -> impl Iterator<Item = (Option<Source>, &mut Switch)> {
        let sources = self.sources.iter_mut().map(|(&source, switch)| (Some(source), switch));
        self.whole.iter_mut().map(|whole| (None, whole)).chain(sources)
    }
}

/// The groups that are steered to one socket.
#[derive(Debug, Default)]
pub(super) struct Groups {
    /// Boxed, because the smallest table has four places and many sockets have one group.
    groups: HashMap<GroupKey, Box<Group>>,
    /// The interfaces that any of them has been on.
    interfaces: Vec<u32>,
    /// Every datagram that a ring brings is the socket's, and has no other copy.
    is_simple: bool,
    /// Both paths may bring what arrived before this time.
    overlap_end: u64,
    /// When [`next_filter`](Self::next_filter) may have something to add.
    next_batch: u64,
    /// How many selectors there are, and how many the filter can hold.
    selectors: usize,
    capacity: usize,
    next_clearing: u64,
    from_ring: Notes,
    from_kernel: Notes,
    /// The ring's latest datagrams. If the filter goes, their copies may yet arrive.
    recent: Vec<Sighting>,
    next_recent: usize,
}

impl Groups {
    pub(super) fn new() -> Box<Self> {
        let (next_batch, capacity) = (u64::MAX, MOST_SELECTORS);
        Box::new(Self { is_simple: true, next_batch, capacity, ..Self::default() })
    }

    /// Each group, and the ring that has it.
    pub(super) fn steered(&self) -> impl Iterator<Item = (GroupKey, usize)> {
        self.groups.iter().map(|(&key, group)| (key, group.slot))
    }

    /// Each whole group or sender that a ring delivers, and that ring.
    pub(super) fn selectors(&self) -> impl Iterator<Item = (Selector, usize)> {
        self.groups.iter().flat_map(|(&key, group)| {
            let senders = group.sources.keys().copied().map(Some);
            group
                .whole
                .map(|_| None)
                .into_iter()
                .chain(senders)
                .map(move |it| ((key, it), group.slot))
        })
    }

    pub(super) fn has(&self, key: GroupKey) -> bool {
        self.groups.contains_key(&key)
    }

    /// Whether the ring delivers this sender.
    pub(super) fn admits(&self, key: GroupKey, source: Source) -> bool {
        self.groups.get(&key).is_some_and(|group| group.switch(source).is_some())
    }

    /// The same for a datagram from the kernel, which may not say what interface it came by.
    pub(super) fn admits_any(&self, group: Ip, interface: Option<u32>, source: Source) -> bool {
        self.keys(group, interface).any(|key| self.admits(key, source))
    }

    fn keys(&self, address: Ip, interface: Option<u32>) -> impl Iterator<Item = GroupKey> {
        let interfaces =
            self.interfaces.iter().filter(move |&&it| interface.is_none_or(|own| own == it));
        let keys = interfaces.map(move |&interface| GroupKey { address, interface });
        keys.filter(|&key| self.has(key))
    }

    pub(super) fn is_full(&self) -> bool {
        self.selectors >= self.capacity
    }

    /// If the filter is full, the groups that it lists by sender, of whom some may have left for
    /// good. They are named only now and then, and should be learnt afresh.
    pub(super) fn crowded(&mut self, now: u64) -> Vec<GroupKey> {
        if !self.is_full() || now < self.next_clearing {
            return Vec::new();
        }
        self.next_clearing = now + CLEARING_INTERVAL;
        self.groups.iter().filter(|it| it.1.whole.is_none()).map(|(&key, _)| key).collect()
    }

    /// Has the ring in `slot`, which receives a group, deliver all of it or one sender from `now` on.
    pub(super) fn admit(&mut self, selector: Selector, slot: usize, delivery: Delivery, now: u64) {
        let ((key, source), sources) = (selector, HashMap::default());
        let new = Group { slot, delivery, whole: None, sources, unfiltered: None };
        let group = self.groups.entry(key).or_insert_with(|| Box::new(new));
        if !self.interfaces.contains(&key.interface) {
            self.interfaces.push(key.interface);
        }
        if group.delivery == Delivery::Exclusive {
            // The kernel has no copy, which is as if it had always been filtered out.
            group.whole = Some(Switch { filtered: Some(0), ..Switch::new(0) });
            return;
        }
        match source {
            Some(source) => drop(group.sources.insert(source, Switch::new(now))),
            None => group.whole = Some(Switch::new(now)),
        }
        (self.is_simple, self.overlap_end) = (false, u64::MAX);
        self.next_batch = self.next_batch.min(now + LONGEST_LAG);
        self.selectors += 1;
    }

    /// Whether [`accept_simply`](Self::accept_simply) would take a ring's copy.
    #[inline(always)]
    pub(super) fn would_accept_simply(&self, key: GroupKey, source: Source) -> bool {
        self.is_simple || self.overlap_end == 0 && self.admits(key, source)
    }

    /// Takes a ring's copy, unless that needs [`accept_from_ring`](Self::accept_from_ring).
    #[inline(always)]
    pub(super) fn accept_simply(&mut self, key: GroupKey, source: Source, copy: Sighting) -> bool {
        let is_its_due = self.would_accept_simply(key, source);
        if is_its_due {
            self.remember(copy);
        }
        is_its_due
    }

    #[inline(always)]
    fn remember(&mut self, copy: Sighting) {
        match self.recent.get_mut(self.next_recent % REMEMBERED) {
            Some(oldest) => *oldest = copy,
            None => self.recent.push(copy),
        }
        self.next_recent = self.next_recent.wrapping_add(1);
    }

    /// Whether a ring's copy should wait for the kernel's, which is sure to come. The kernel may
    /// still be at work on an earlier datagram that missed the rule.
    pub(super) fn awaits_kernel(
        &self,
        (key, source): (GroupKey, Source),
        copy: Sighting,
        stamp: Stamp,
        now: u64,
    ) -> bool {
        let switch = self.groups.get(&key).and_then(|group| group.switch(source));
        switch.is_some_and(|it| it.filtered.is_none() && stamp.latest() >= it.since)
            && now.abs_diff(stamp.nanos()) < SILENCE
            && self.from_kernel.find(&Note::of_ring(copy.fingerprint, stamp, false)).is_none()
    }

    /// Whether the socket gets a ring's copy, which arrived at `stamp`.
    pub(super) fn accept_from_ring(
        &mut self,
        key: GroupKey,
        source: Source,
        copy: Sighting,
        stamp: Stamp,
    ) -> bool {
        let Some(group) = self.groups.get(&key) else { return false };
        let switch = group.switch(source).filter(|switch| stamp.latest() >= switch.since);
        let Some(Switch { filtered, .. }) = switch else { return false };
        let is_released = group.unfiltered.is_some_and(|since| stamp.nanos() >= since);
        if !is_released && filtered.is_some_and(|since| stamp.earliest() > since) {
            if stamp.earliest() > self.overlap_end {
                self.end_overlap();
            }
            self.remember(copy);
            return true;
        }
        let repeats = self.recent.iter().any(|it| it.fingerprint == copy.fingerprint);
        // This copy gets a note of its own, so it is remembered only to detect repeated payloads.
        self.remember(Sighting { fingerprint: copy.fingerprint, slot: usize::MAX, ..copy });
        let mut note = Note::of_ring(copy.fingerprint, stamp, repeats);
        if let Some(since) = filtered.filter(|_| repeats && !is_released) {
            note = note.no_later_than(since);
        }
        self.from_kernel.expire(stamp.earliest());
        let is_second = self.from_kernel.cancel(&note).is_some();
        if is_second {
            self.confirm(key, source, stamp.nanos());
        } else {
            self.from_ring.add(note);
        }
        !is_second
    }

    /// A ring is first in, first out, so it holds no more of what the kernel has too.
    #[cold]
    fn end_overlap(&mut self) {
        (self.overlap_end, self.from_kernel) = (0, Notes::default());
        self.is_simple = self.groups.values().all(|group| group.whole.is_some());
    }

    /// Whether the kernel's socket may have, or may yet get, a datagram that a ring has too.
    #[inline]
    pub(super) fn overlaps(&self) -> bool {
        self.overlap_end != 0 || !self.from_ring.is_empty()
    }

    /// Whether a datagram that the kernel stamped at `stamp` may be one that a ring has too.
    pub(super) fn may_have_copy(&self, stamp: u64) -> bool {
        stamp <= self.overlap_end || self.from_ring.spans(stamp)
    }

    /// The kernel's queue has come as far as `stamp`.
    pub(super) fn pass(&mut self, stamp: u64) {
        self.from_ring.expire(stamp);
    }

    /// Whether the kernel's next datagram has come by a ring already. If so, it must be dropped.
    pub(super) fn is_second_from_kernel(&mut self, copy: &KernelCopy) -> bool {
        let arrival = self.from_ring.cancel(&Note::of_kernel(copy.fingerprint, copy.stamp));
        let Some(arrival) = arrival else { return false };
        if let [key] = self.keys(copy.group, copy.interface).collect::<Vec<_>>()[..] {
            self.confirm(key, copy.source, arrival);
        }
        true
    }

    /// The program has read the kernel's copy.
    pub(super) fn accept_from_kernel(&mut self, copy: &KernelCopy) {
        let is_expected = |key: GroupKey| {
            let switch = self.groups.get(&key).and_then(|group| group.switch(copy.source));
            switch.is_some_and(|switch| copy.stamp + 2 * CLOCK_ERROR >= switch.since)
        };
        if copy.stamp <= self.overlap_end && self.keys(copy.group, copy.interface).any(is_expected)
        {
            self.from_kernel.add(Note::of_kernel(copy.fingerprint, copy.stamp));
        }
    }

    /// A datagram that reached the ring at `arrival` has come by both paths.
    fn confirm(&mut self, key: GroupKey, source: Source, arrival: u64) {
        let Some(group) = self.groups.get_mut(&key) else { return };
        // A datagram from before the switch says nothing of the datagrams in between.
        let is_news = |switch: &Switch| switch.filtered.is_none() && arrival >= switch.since;
        let Some(switch) = group.switch(source).filter(is_news) else { return };
        if self.selectors < SHORT_FILTER.min(self.capacity) && !switch.confirmed {
            let added = group.sources.insert(source, Switch { confirmed: true, ..switch });
            self.selectors += usize::from(added.is_none());
            self.next_batch = 0;
        }
    }

    /// Whether some group or sender waits for the filter.
    pub(super) fn awaits_filter(&self) -> bool {
        self.next_batch != u64::MAX
    }

    /// The kernel's queue is empty, and its last datagram came `age` ago.
    pub(super) fn note_idle_kernel(&mut self, age: u64) {
        if age >= SILENCE {
            let switches = self.groups.values_mut().flat_map(|it| it.switches());
            switches.for_each(|(_, switch)| switch.confirmed = true);
            self.next_batch = 0;
        }
    }

    /// What the filter should drop, if it is time to give it more.
    pub(super) fn next_filter(&mut self, now: u64) -> Option<Vec<Selector>> {
        let is_ready = |switch: &Switch| switch.confirmed || now >= switch.since + LONGEST_LAG;
        (now >= self.next_batch).then(|| self.select(|_, switch| is_ready(switch)))
    }

    /// What the filter drops, without the groups that are `leaving`.
    pub(super) fn filter_without(&mut self, leaving: impl Fn(GroupKey) -> bool) -> Vec<Selector> {
        self.select(|key, switch| switch.filtered.is_some() && !leaving(key))
    }

    fn select(&mut self, chosen: impl Fn(GroupKey, &Switch) -> bool) -> Vec<Selector> {
        let mut selectors = Vec::new();
        for (&key, group) in self.groups.iter_mut().filter(|it| it.1.delivery == Delivery::Shared) {
            let switches = group.switches().filter(|(_, switch)| chosen(key, switch));
            selectors.extend(switches.map(|(source, _)| (key, source)));
        }
        selectors
    }

    /// The filter has dropped `selectors` since `now`.
    pub(super) fn filter_grew(&mut self, selectors: &[Selector], now: u64) {
        for &(key, source) in selectors {
            let Some(group) = self.groups.get_mut(&key) else { continue };
            let switch = match source {
                Some(source) => group.sources.get_mut(&source),
                None => group.whole.as_mut(),
            };
            switch.into_iter().for_each(|switch| _ = switch.filtered.get_or_insert(now));
        }
        for group in self.groups.values_mut() {
            if group.whole.is_some_and(|whole| whole.filtered.is_some()) {
                group.sources.clear();
            }
        }
        self.take_stock(now);
    }

    /// The kernel has refused a filter for `refused` selectors. Returns the groups that wait for it,
    /// which must go back to the kernel. Half as many may try again.
    pub(super) fn filter_refused(&mut self, refused: usize) -> Vec<GroupKey> {
        self.capacity = self.filter_without(|_| false).len().midpoint(refused);
        let waiting = self.select(|_, switch| switch.filtered.is_none());
        waiting.into_iter().map(|(key, _)| key).collect()
    }

    /// The filter has kept the copies of the groups that are `leaving` since `now`.
    pub(super) fn filter_shrank(&mut self, leaving: impl Fn(GroupKey) -> bool, now: u64) {
        for (&key, group) in &mut self.groups {
            if leaving(key) && group.delivery == Delivery::Shared {
                group.unfiltered = Some(now);
                (self.is_simple, self.overlap_end) = (false, u64::MAX);
            }
        }
    }

    /// The rules of the groups that are `leaving` were gone by `now`, and the rings are drained.
    pub(super) fn remove(
        &mut self,
        leaving: impl Fn(GroupKey) -> bool,
        now: u64,
        mut stamp_of: impl FnMut(&Sighting) -> Option<Stamp>,
    ) {
        let had_filter = self.groups.values().any(|group| group.unfiltered.is_some());
        self.groups.retain(|&key, _| !leaving(key));
        self.take_stock(now);
        if !had_filter {
            return;
        }
        let mut counts = HashMap::<u64, usize>::default();
        self.recent.iter().for_each(|copy| *counts.entry(copy.fingerprint).or_default() += 1);
        for copy in self.recent.iter().filter(|copy| copy.slot != usize::MAX) {
            let stamp = stamp_of(copy).unwrap_or(Stamp::Polled(now));
            // Nearly all of these have no other copy. So if a sender repeats its bytes, only the
            // same stamp shows that a datagram is not simply its next.
            let repeats = counts[&copy.fingerprint] > 1;
            if stamp.nanos() + LONGEST_LAG > now && !(repeats && stamp == Stamp::Polled(now)) {
                let note = Note::of_ring(copy.fingerprint, stamp, repeats);
                self.from_ring.add(note.no_later_than(if repeats { stamp.nanos() } else { now }));
            }
        }
    }

    /// Works out again what follows from the switches, after a change of filter at `now`.
    fn take_stock(&mut self, now: u64) {
        self.selectors = self.select(|_, _| true).len();
        let switches = self.groups.values_mut().flat_map(|it| it.switches());
        let waiting = switches.filter(|(_, switch)| switch.filtered.is_none());
        let oldest = waiting.map(|(_, switch)| switch.since).min();
        self.next_batch =
            oldest.map_or(u64::MAX, |it| (it + LONGEST_LAG).max(now + BATCH_INTERVAL));
        if self.groups.is_empty() {
            self.end_overlap();
        } else if self.overlap_end != 0 {
            self.overlap_end = oldest.map_or(now, |_| u64::MAX);
        }
    }

    /// The ring's copies whose other copy the kernel may still have.
    pub(super) fn notes(&mut self) -> &mut Notes {
        &mut self.from_ring
    }
}

/// The kernel's copy of a datagram.
#[derive(Clone, Debug)]
pub(super) struct KernelCopy {
    pub(super) group: Ip,
    pub(super) interface: Option<u32>,
    pub(super) source: Source,
    pub(super) fingerprint: u64,
    pub(super) stamp: u64,
}

#[cfg(test)]
mod tests;
