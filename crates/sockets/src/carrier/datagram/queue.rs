//! The datagrams that a socket has received from the rings and the program has yet to read.

use std::collections::VecDeque;
use std::mem;

use shunt_ring::Ip;
use shunt_sys::copy_any;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a datagram is charged beyond its bytes, so that empty ones are bounded too. The kernel
/// charges more, so whatever would fit its buffer fits here.
const OVERHEAD: usize = 256;
const SMALLEST_CHUNK: usize = 128;
/// With the heap's header it fills whole granules, and leaves no gap for each release to visit.
const LARGEST_CHUNK: usize = (128 << 10) - 256;

/// All that is known of a datagram but its bytes. In a record, they follow it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Arrival {
    pub(super) source: Ip,
    pub(super) destination: Ip,
    /// When the device had it, in nanoseconds of `CLOCK_REALTIME`; 0 if it does not say.
    pub(super) system_time: u64,
    /// When Shunt had it, in microseconds of `CLOCK_MONOTONIC`; 0 if that is during this call.
    pub(super) polled_at: u64,
    /// In its card's ticks; 0 if there are none, or its ring has closed.
    pub(super) hardware_time: u64,
    pub(super) interface: u32,
    pub(super) len: u16,
    pub(super) source_port: u16,
    /// The ring that it came by.
    pub(super) slot: u16,
    pub(super) hop_limit: u8,
    pub(super) traffic_class: u8,
    /// If not 0, it is several datagrams of this size, merged for `UDP_GRO`.
    pub(super) segment_size: u16,
    pub(super) padding: [u8; 6],
    /// How many datagrams Shunt had dropped when this one was queued.
    pub(super) drops: u32,
}

impl Arrival {
    /// The record that `bytes` start with.
    #[inline(always)]
    pub(super) fn read_record(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (arrival, rest) = Self::read_from_prefix(bytes).ok()?;
        Some((arrival, rest.get(..arrival.len.into())?))
    }

    #[inline]
    pub(super) fn record_len(&self) -> usize {
        size_of::<Self>() + usize::from(self.len)
    }
}

/// Records in a list of chunks, so that no push has to move a backlog to a larger buffer.
///
/// A reader that keeps up uses the same chunks again and again, and nothing is allocated.
#[derive(Debug, Default)]
pub(super) struct Queue {
    /// The chunks before the last. Most sockets never have any.
    earlier: VecDeque<Vec<u8>>,
    last: Vec<u8>,
    /// Where the first record starts in the first chunk.
    start: usize,
    spare: Vec<u8>,
    len: usize,
    bytes: usize,
}

impl Queue {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether it holds less than `limit`. As in the kernel, one datagram may then overshoot.
    #[inline]
    pub(super) fn has_room(&self, limit: usize) -> bool {
        self.bytes + OVERHEAD * self.len < limit
    }

    /// `payload` is as long as `arrival` says.
    #[inline(always)]
    pub(super) fn push(&mut self, arrival: &Arrival, payload: &[u8]) {
        let needed = size_of::<Arrival>() + payload.len();
        if self.last.capacity() - self.last.len() < needed {
            self.add_chunk(needed);
        }
        // SAFETY: the chunk has room for both parts, which fill all that is added to its length.
        unsafe {
            let end = self.last.as_mut_ptr().add(self.last.len());
            end.cast::<Arrival>().write_unaligned(*arrival);
            copy_any(payload, end.add(size_of::<Arrival>()));
            self.last.set_len(self.last.len() + needed);
        }
        (self.len, self.bytes) = (self.len + 1, self.bytes + payload.len());
    }

    #[cold]
    fn add_chunk(&mut self, needed: usize) {
        let (mut chunk, last) = (mem::take(&mut self.spare), self.last.capacity());
        chunk.reserve_exact((2 * last).clamp(SMALLEST_CHUNK, LARGEST_CHUNK).max(needed));
        let full = mem::replace(&mut self.last, chunk);
        if !self.is_empty() {
            self.earlier.push_back(full);
        }
    }

    #[inline(always)]
    fn first_chunk(&self) -> &[u8] {
        self.earlier.front().unwrap_or(&self.last)
    }

    #[inline(always)]
    pub(super) fn front(&self) -> Option<(Arrival, &[u8])> {
        Arrival::read_record(self.first_chunk().get(self.start..)?)
    }

    #[inline]
    pub(super) fn pop(&mut self) {
        if let Some((arrival, _)) = self.front() {
            self.pop_known(&arrival);
        }
    }

    /// The same, given what [`front`](Self::front) has just returned.
    #[inline(always)]
    pub(super) fn pop_known(&mut self, arrival: &Arrival) {
        (self.len, self.bytes) = (self.len - 1, self.bytes - usize::from(arrival.len));
        self.start += arrival.record_len();
        if self.is_empty() {
            self.last.clear();
            self.start = 0;
        } else if self.start == self.first_chunk().len() {
            self.retire_first_chunk();
        }
    }

    #[cold]
    fn retire_first_chunk(&mut self) {
        (self.spare, self.start) = (self.earlier.pop_front().unwrap_or_default(), 0);
        self.spare.clear();
    }

    /// Lets `change` correct the first `count` records, but for their lengths.
    pub(super) fn amend(&mut self, mut count: usize, mut change: impl FnMut(&mut Arrival)) {
        let mut at = self.start;
        for chunk in self.earlier.iter_mut().chain([&mut self.last]) {
            while let Some((mut arrival, _)) = Arrival::read_record(&chunk[at..]) {
                if count == 0 {
                    return;
                }
                change(&mut arrival);
                chunk[at..][..size_of::<Arrival>()].copy_from_slice(arrival.as_bytes());
                (at, count) = (at + arrival.record_len(), count - 1);
            }
            at = 0;
        }
    }

    /// All the records, in pieces.
    pub(super) fn records(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [self.start].into_iter().chain(std::iter::repeat(0));
        let chunks = self.earlier.iter().chain([&self.last]);
        chunks.zip(starts).map(|(chunk, start)| &chunk[start..])
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;

    pub(crate) fn arrival(source_port: u16, len: usize) -> Arrival {
        Arrival {
            source: Ip::v4([10, 0, 0, 2]),
            destination: Ip::v4([239, 1, 2, 3]),
            system_time: 5_000,
            len: len as u16,
            source_port,
            hop_limit: 7,
            traffic_class: 0x28,
            ..Arrival::default()
        }
    }

    fn take(queue: &mut Queue) -> Option<(u16, Vec<u8>)> {
        let front = queue.front().map(|(arrival, payload)| (arrival.source_port, payload.to_vec()));
        queue.pop();
        front
    }

    #[test]
    fn empty_datagrams_fill_it_too() {
        let mut queue = Queue::default();
        while queue.has_room(4 * OVERHEAD) {
            queue.push(&arrival(1, 0), &[]);
        }
        assert_eq!(queue.len(), 4);
        queue.pop();
        assert!(queue.has_room(4 * OVERHEAD));
    }

    #[test]
    fn a_backlog_gives_its_memory_back_as_it_is_read() {
        let mut queue = Queue::default();
        (0..10_000).for_each(|_| queue.push(&arrival(1, 1000), &[0; 1000]));
        (0..10_000).for_each(|_| queue.pop());
        let kept: usize =
            queue.earlier.iter().chain([&queue.last, &queue.spare]).map(Vec::capacity).sum();
        assert_eq!(kept, 2 * LARGEST_CHUNK);
    }

    proptest! {
        #[test]
        fn it_behaves_as_a_list_of_datagrams(
            steps in prop::collection::vec((0..5, 0..3_u8, prop::sample::select(&[0, 37, 1400, 65_507][..]), 0..4_usize), 0..200),
        ) {
            let (mut queue, mut list) = (Queue::default(), VecDeque::<(u16, Vec<u8>)>::new());
            for (action, byte, len, count) in steps {
                match action {
                    0 | 1 => prop_assert_eq!(take(&mut queue), list.pop_front()),
                    2 => {
                        queue.amend(count, |arrival| arrival.source_port += 1);
                        list.iter_mut().take(count).for_each(|(port, _)| *port += 1);
                    }
                    _ => {
                        queue.push(&arrival(0, len), &vec![byte; len]);
                        list.push_back((0, vec![byte; len]));
                    }
                }
                let bytes = list.iter().map(|(_, payload)| payload.len()).sum::<usize>();
                prop_assert_eq!((queue.len(), queue.bytes()), (list.len(), bytes));
                let stored = queue.records().map(<[u8]>::len).sum::<usize>();
                prop_assert_eq!(stored, bytes + list.len() * size_of::<Arrival>());
            }
            prop_assert_eq!(std::iter::from_fn(|| take(&mut queue)).collect::<VecDeque<_>>(), list);
        }
    }
}
