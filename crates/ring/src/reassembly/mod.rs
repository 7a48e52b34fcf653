//! Joining the fragments of UDP datagrams, by Linux's rules and its default limits.

mod fragment;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;

use shunt_device::ETHERNET_HEADER_LEN;

pub(crate) use self::fragment::destination;
use self::fragment::{Fragment, Key};
use crate::Ip;

const SECOND: u64 = 1_000_000_000;
/// `ipfrag_time` and `ip6frag_time`.
const IPV4_TIMEOUT: u64 = 30 * SECOND;
const IPV6_TIMEOUT: u64 = 60 * SECOND;
/// `ipfrag_max_dist`. IPv4's identification soon wraps, so a datagram is given up once its source
/// has sent this many fragments of others.
const MOST_IN_BETWEEN: u32 = 64;
/// `ipfrag_high_thresh`.
const MOST_MEMORY: usize = 4 << 20;
/// What an incomplete datagram is charged beside its bytes. It bounds their number, and so a search.
const OVERHEAD: usize = 2048;

/// Sets of ECN code points, with a bit for each.
const NOT_ECN_CAPABLE: u8 = 1 << 0;
const CONGESTED: u8 = 1 << 3;

/// The datagrams that are incomplete, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Reassembly {
    partials: VecDeque<Partial>,
}

impl Reassembly {
    /// Takes a fragment that arrived at `now`, in nanoseconds. If it completes a datagram, returns
    /// that as a frame whose Ethernet addresses are zero and whose UDP checksum is not yet checked.
    pub(crate) fn add(&mut self, ip: &[u8], now: u64) -> Option<Vec<u8>> {
        let fragment = Fragment::parse(ip)?;
        // RFC 6946: a fragment that is a whole datagram has nothing to do with any other.
        if fragment.offset == 0 && fragment.is_last {
            let mut whole = Partial::new(fragment.key, now);
            return whole.insert(&fragment).and_then(|()| whole.join());
        }
        self.partials.retain_mut(|partial| partial.outlives(&fragment.key, now));
        let known = self.partials.iter().rposition(|partial| partial.key == fragment.key);
        let index = known.unwrap_or_else(|| {
            self.partials.push_back(Partial::new(fragment.key, now));
            self.partials.len() - 1
        });
        let partial = &mut self.partials[index];
        if partial.insert(&fragment).is_none() {
            self.partials.remove(index);
        } else if partial.is_complete() {
            return self.partials.remove(index)?.join();
        }
        let mut memory = self.memory();
        while memory > MOST_MEMORY {
            memory -= self.partials.pop_front()?.memory();
        }
        None
    }

    /// Whether this is a later fragment of a datagram whose first one has not come.
    pub(crate) fn lacks_start_of(&self, ip: &[u8]) -> bool {
        Fragment::parse(ip).is_some_and(|Fragment { key, offset, .. }| {
            offset != 0
                && !self.partials.iter().rev().any(|it| it.key == key && !it.headers.is_empty())
        })
    }

    /// Drops what has arrived for a group.
    pub(crate) fn forget(&mut self, group: Ip) {
        self.partials.retain(|partial| partial.key.destination != group);
    }

    fn memory(&self) -> usize {
        self.partials.iter().map(Partial::memory).sum()
    }
}

/// What has arrived of one datagram.
#[derive(Debug, Default)]
struct Partial {
    key: Key,
    started: u64,
    /// How many fragments of other datagrams its source has sent since this one's latest.
    in_between: u32,
    /// Empty until the first fragment arrives.
    headers: Vec<u8>,
    /// It reaches to the furthest fragment's end.
    payload: Vec<u8>,
    /// The parts of `payload` that have arrived, in order, and their total length.
    runs: Vec<Range<usize>>,
    arrived: usize,
    has_last: bool,
    /// The ECN code points that its fragments had.
    code_points: u8,
}

impl Partial {
    fn new(key: Key, started: u64) -> Self {
        Self { key, started, ..Self::default() }
    }

    /// Notes that a fragment with `key` has arrived, and says whether this is still worth keeping.
    fn outlives(&mut self, key: &Key, now: u64) -> bool {
        let is_ipv4 = self.key.source.is_v4();
        if is_ipv4 && key.source == self.key.source {
            self.in_between = if *key == self.key { 0 } else { self.in_between + 1 };
        }
        let timeout = if is_ipv4 { IPV4_TIMEOUT } else { IPV6_TIMEOUT };
        self.in_between < MOST_IN_BETWEEN && now.saturating_sub(self.started) < timeout
    }

    /// Returns `None` if the fragment contradicts the others, which condemns them all (RFC 5722).
    fn insert(&mut self, fragment: &Fragment<'_>) -> Option<()> {
        let (start, end) = (fragment.offset, fragment.offset + fragment.payload.len());
        let len = self.payload.len();
        if start == end || fragment.is_last && end < len || self.has_last && end > len {
            return None;
        }
        self.has_last |= fragment.is_last;
        let place = self.runs.partition_point(|run| run.end <= start);
        let is_furthest = place == self.runs.len();
        match self.runs.get(place) {
            // A repeated fragment is dropped alone.
            Some(run) if run.start <= start && end <= run.end => return Some(()),
            Some(run) if run.start < end => return None,
            _ => {}
        }
        match self.runs.last_mut() {
            Some(last) if is_furthest && last.end == start => last.end = end,
            _ => self.runs.insert(place, start..end),
        }
        if start >= len {
            self.payload.resize(start, 0);
            self.payload.extend_from_slice(fragment.payload);
        } else {
            self.payload.resize(len.max(end), 0);
            self.payload[start..end].copy_from_slice(fragment.payload);
        }
        self.arrived += end - start;
        self.code_points |= 1 << fragment.ecn;
        if start == 0 {
            self.headers = fragment.frame_headers();
        }
        Some(())
    }

    fn is_complete(&self) -> bool {
        self.has_last && self.arrived == self.payload.len()
    }

    fn join(self) -> Option<Vec<u8>> {
        // RFC 3168 §5.3: either all the fragments are ECN-capable, or none is.
        if self.code_points & NOT_ECN_CAPABLE != 0 && self.code_points != NOT_ECN_CAPABLE {
            return None;
        }
        let mut frame = [self.headers, self.payload].concat();
        fragment::finish(frame.get_mut(ETHERNET_HEADER_LEN..)?, self.code_points & CONGESTED != 0)?;
        Some(frame)
    }

    fn memory(&self) -> usize {
        OVERHEAD + self.headers.len() + self.payload.capacity() + size_of_val(&self.runs[..])
    }
}
