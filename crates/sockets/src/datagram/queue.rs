//! The datagrams that a socket has received from the rings and the program has yet to read.

use std::collections::VecDeque;

use shunt_ring::Ip;

/// What a datagram is charged beyond its bytes, so that empty ones are bounded too.
const OVERHEAD: usize = 256;

/// All that is known of a datagram but its bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    pub(super) source: Ip,
    pub(super) destination: Ip,
    /// When the device had it, in nanoseconds of `CLOCK_REALTIME`; 0 if it does not say.
    pub(super) system_time: u64,
    /// When Shunt had it, in microseconds of `CLOCK_MONOTONIC`.
    pub(super) polled_at: u64,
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

    #[inline]
    pub(super) fn pop(&mut self) {
        if let Some(arrival) = self.arrivals.pop_front() {
            self.payloads.drain(..usize::from(arrival.len));
        }
    }

    /// Removes the first datagram after `skip` others that is from `source` and holds `payload`.
    pub(super) fn remove_copy(&mut self, skip: usize, source: (Ip, u16), payload: &[u8]) {
        let mut start = 0;
        for (index, arrival) in self.arrivals.iter().enumerate() {
            let range = start..start + usize::from(arrival.len);
            if index >= skip
                && (arrival.source, arrival.source_port) == source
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
