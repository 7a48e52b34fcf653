//! The datagrams that a socket has received from the rings and the program has yet to read.

use std::collections::VecDeque;

use shunt_ring::Ip;

/// What a datagram is charged beyond its bytes, so that empty ones are bounded too.
const OVERHEAD: usize = 256;
/// `SO_TIMESTAMP` rounds to this many nanoseconds.
const COARSEST_STAMP: u64 = 1000;

/// All that is known of a datagram but its bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    pub(super) source: Ip,
    pub(super) destination: Ip,
    /// When the device had it, in nanoseconds of `CLOCK_REALTIME`; 0 if it does not say.
    pub(super) system_time: u64,
    /// When Shunt had it, in microseconds of `CLOCK_MONOTONIC`.
    pub(super) polled_at: u64,
    /// In its card's ticks; 0 if there are none, or its ring has closed.
    pub(super) hardware_time: u64,
    pub(super) len: u16,
    pub(super) source_port: u16,
    /// The ring that it came by.
    pub(super) port: u16,
    pub(super) hop_limit: u8,
    pub(super) traffic_class: u8,
}

/// It grows to what the program lets it hold, and allocates nothing from then on.
#[derive(Debug, Default)]
pub(super) struct Queue {
    arrivals: VecDeque<Arrival>,
    payloads: VecDeque<u8>,
}

impl Queue {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.arrivals.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.payloads.len()
    }

    /// Returns false if the queue has reached `limit`. As in the kernel, one datagram may overshoot.
    #[inline]
    pub(super) fn push(&mut self, arrival: Arrival, payload: &[u8], limit: usize) -> bool {
        let has_room = self.payloads.len() + OVERHEAD * self.arrivals.len() < limit;
        if has_room {
            self.arrivals.push_back(arrival);
            self.payloads.extend(payload);
        }
        has_room
    }

    #[inline]
    pub(super) fn front(&self) -> Option<(&Arrival, [&[u8]; 2])> {
        let (arrival, (first, second)) = (self.arrivals.front()?, self.payloads.as_slices());
        let len = usize::from(arrival.len);
        Some((
            arrival,
            [&first[..len.min(first.len())], &second[..len.saturating_sub(first.len())]],
        ))
    }

    pub(super) fn front_mut(&mut self) -> Option<&mut Arrival> {
        self.arrivals.front_mut()
    }

    /// Gives the datagrams that came by `port` the system's time in place of their card's.
    pub(super) fn replace_ticks(
        &mut self,
        port: usize,
        mut convert: impl FnMut(u64) -> Option<u64>,
    ) {
        for arrival in self.arrivals.iter_mut().filter(|it| usize::from(it.port) == port) {
            let ticks = std::mem::take(&mut arrival.hardware_time);
            if arrival.system_time == 0 && ticks != 0 {
                arrival.system_time = convert(ticks).unwrap_or(0);
            }
        }
    }

    #[inline]
    pub(super) fn pop(&mut self) {
        if let Some(arrival) = self.arrivals.pop_front() {
            self.payloads.drain(..usize::from(arrival.len));
        }
    }

    /// Removes the first datagram after `skip` others that is from `source` and holds `payload`,
    /// unless it is known to be for another `destination`, or to have come at another time.
    pub(super) fn remove_copy(
        &mut self,
        skip: usize,
        source: (Ip, u16),
        destination: Option<Ip>,
        stamp: Option<u64>,
        payload: &[u8],
    ) {
        let mut start = 0;
        for (index, arrival) in self.arrivals.iter().enumerate() {
            let range = start..start + usize::from(arrival.len);
            if index >= skip
                && (arrival.source, arrival.source_port) == source
                && destination.is_none_or(|destination| destination == arrival.destination)
                && stamp.is_none_or(|stamp| {
                    arrival.system_time == 0 || arrival.system_time.abs_diff(stamp) < COARSEST_STAMP
                })
                && self.payloads.range(range.clone()).eq(payload)
            {
                self.arrivals.remove(index);
                self.payloads.drain(range);
                return;
            }
            start = range.end;
        }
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
            polled_at: 0,
            hardware_time: 0,
            len: len as u16,
            source_port,
            port: 0,
            hop_limit: 7,
            traffic_class: 0x28,
        }
    }

    fn take(queue: &mut Queue) -> Option<(u16, Vec<u8>)> {
        let front = queue.front().map(|(arrival, payload)| (arrival.source_port, payload.concat()));
        queue.pop();
        front
    }

    #[test]
    fn empty_datagrams_fill_it_too_and_one_may_overshoot() {
        let mut queue = Queue::default();
        let taken = (0..100).filter(|_| queue.push(arrival(1, 0), &[], 4 * OVERHEAD)).count();
        assert_eq!(taken, 4);
        queue.pop();
        assert!(queue.push(arrival(1, 9000), &[0; 9000], 4 * OVERHEAD));
        assert!(!queue.push(arrival(1, 0), &[], 4 * OVERHEAD));
    }

    #[test]
    fn the_same_bytes_at_another_time_or_for_another_group_are_no_copy() {
        let (mut queue, sent) = (Queue::default(), arrival(1, 4));
        queue.push(sent, b"beat", usize::MAX);
        queue.remove_copy(0, (sent.source, 1), None, Some(9_000), b"beat");
        queue.remove_copy(0, (sent.source, 1), Some(Ip::v4([239, 1, 2, 4])), None, b"beat");
        assert_eq!(queue.len(), 1);
        queue.remove_copy(0, (sent.source, 1), Some(sent.destination), Some(5_000), b"beat");
        assert!(queue.is_empty());
    }

    #[test]
    fn a_closed_rings_ticks_are_converted_once_and_no_others() {
        let mut queue = Queue::default();
        for port in [0, 1] {
            let stamped = Arrival { port, system_time: 0, hardware_time: 7, ..arrival(1, 0) };
            queue.push(stamped, &[], usize::MAX);
        }
        queue.replace_ticks(1, |ticks| Some(1000 + ticks));
        queue.replace_ticks(1, |ticks| Some(2000 + ticks));
        let times = queue.arrivals.iter().map(|it| (it.system_time, it.hardware_time));
        assert_eq!(times.collect::<Vec<_>>(), [(0, 7), (1007, 0)]);
    }

    proptest! {
        #[test]
        fn it_behaves_as_a_list_of_datagrams(
            steps in prop::collection::vec((0..4, 0..2_u16, 0..3_u8, prop::sample::select(&[0, 1, 37][..]), 0..3_usize), 0..200),
        ) {
            let (mut queue, mut list) = (Queue::default(), VecDeque::new());
            for (action, port, byte, len, skip) in steps {
                let payload: Vec<u8> = (byte..).take(len).collect();
                match action {
                    0 => prop_assert_eq!(take(&mut queue), list.pop_front()),
                    1 => {
                        queue.remove_copy(skip, (arrival(0, 0).source, port), None, None, &payload);
                        let copy = (port, payload);
                        (skip..list.len()).find(|&index| list[index] == copy).map(|index| list.remove(index));
                    }
                    _ => {
                        prop_assert!(queue.push(arrival(port, len), &payload, usize::MAX));
                        list.push_back((port, payload));
                    }
                }
                prop_assert_eq!(queue.bytes(), list.iter().map(|(_, payload)| payload.len()).sum::<usize>());
            }
            prop_assert_eq!(std::iter::from_fn(|| take(&mut queue)).collect::<VecDeque<_>>(), list);
        }
    }
}
