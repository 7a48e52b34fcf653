//! When to acknowledge (RFC 9293 §3.8.6.3), with Linux's two modes: quick ACKs while the peer may
//! be in slow start, and none of their own while replies can carry them.

use crate::{MILLISECOND, NEVER};

/// `TCP_DELACK_MIN`.
pub(crate) const DELAY: u64 = 40 * MILLISECOND;
/// `TCP_MAX_QUICKACKS`.
const QUICK_ACKS: u8 = 16;

#[derive(Debug)]
pub(crate) struct DelayedAck {
    /// An acknowledgement must leave with the next transmission.
    pub(crate) due: bool,
    /// Acknowledgements that must travel without data: duplicate ACKs and SACK reports.
    pub(crate) bare: u8,
    pub(crate) deadline: u64,
    /// When payload last arrived.
    pub(crate) last_data: u64,
    /// The program answers what it receives, so acknowledgements can wait for the answer.
    pub(crate) ping_pong: bool,
    /// Until when sending counts as answering.
    answer_by: u64,
    quick: u8,
    unacknowledged_segments: u8,
}

impl DelayedAck {
    pub(crate) fn new(now: u64, pending: bool) -> Self {
        DelayedAck {
            due: false,
            bare: 0,
            deadline: if pending { now + DELAY } else { NEVER },
            last_data: now,
            ping_pong: false,
            answer_by: 0,
            quick: QUICK_ACKS,
            unacknowledged_segments: pending.into(),
        }
    }

    #[inline(always)]
    pub(crate) fn data_received(&mut self, now: u64, rto: u64, segments: u8) {
        // After a pause the peer starts slowly again.
        if now > self.last_data + rto {
            self.quick = QUICK_ACKS;
        }
        self.last_data = now;
        self.answer_by = now + DELAY;
        self.deadline = self.deadline.min(now + DELAY);
        self.unacknowledged_segments = self.unacknowledged_segments.saturating_add(segments);
        if !self.ping_pong && self.quick > 0 {
            self.due = true;
        }
    }

    #[inline]
    pub(crate) fn data_sent(&mut self, now: u64) {
        self.ping_pong |= now < self.answer_by;
    }

    #[inline]
    pub(crate) fn ack_sent(&mut self) {
        if self.quick != 0 && self.unacknowledged_segments != 0 {
            self.quick -= 1;
        }
        self.due = false;
        self.deadline = NEVER;
        self.unacknowledged_segments = 0;
    }

    /// The program has read everything. A peer that uses Nagle's algorithm may be waiting.
    #[inline]
    pub(crate) fn drained(&mut self) {
        if self.unacknowledged_segments > u8::from(self.ping_pong) {
            self.due = true;
        }
    }

    /// Acknowledges now and for a while, because the peer is recovering from something.
    pub(crate) fn hurry(&mut self) {
        self.due = true;
        self.ping_pong = false;
        self.quick = QUICK_ACKS;
    }

    pub(crate) fn expire(&mut self) {
        self.due = true;
        self.ping_pong = false;
        self.deadline = NEVER;
    }

    /// `TCP_QUICKACK`.
    pub(crate) fn set_quick(&mut self, quick: bool) {
        self.ping_pong = !quick;
        self.due |= quick && self.unacknowledged_segments > 0;
    }
}
