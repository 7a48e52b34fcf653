//! Header prediction: one small segment out, and the expected segment in.
//!
//! These steps apply only while [`Connection::predict`] has found nothing unusual. `transmit` and
//! `handle_segment` take them too, and a test checks that either entry leaves the same state.

use super::Connection;
use crate::flight::Fate;
use crate::info::Tally;
use crate::segment::flag;
use crate::sender::More;
use crate::{NEVER, Outgoing, Segment, SeqRange};

/// Sending.
impl Connection {
    /// Whether `len` more bytes would fit the send buffer, and leave at once as one small segment.
    #[inline(always)]
    pub fn may_send_predicted(&self, now: u64, len: usize) -> bool {
        usually(len < self.mss as usize)
            && usually(self.sender.unsent() == 0)
            && usually(self.sender.queued() + len as u32 <= self.sender.buffer)
            && self.small_segment_may_leave(now, len as u32)
    }

    /// As [`written`](Self::written) and then [`transmit`](Self::transmit), straight after
    /// [`may_send_predicted`](Self::may_send_predicted) has agreed. Returns what `emit` did. Of the
    /// deadlines, it moves none forward but [`send_deadline`](Self::send_deadline).
    #[inline(always)]
    pub fn send_predicted(
        &mut self,
        now: u64,
        len: usize,
        emit: impl FnOnce(&Outgoing) -> bool,
    ) -> bool {
        self.sender.write_end += len as u32;
        self.sender.more = More::No;
        let sent = self.send_small(now, len as u32, emit);
        if !sent {
            self.may_send = true;
        }
        sent
    }

    /// When the retransmission timer, or what stands in for it, next needs a look.
    #[inline(always)]
    pub fn send_deadline(&self) -> u64 {
        self.timers.sender
    }

    #[inline(always)]
    pub(super) fn small_segment_may_leave(&self, now: u64, len: u32) -> bool {
        usually(self.predictable)
            && usually(self.flight.has_room())
            && usually(len != 0)
            && usually(len < self.mss)
            && usually(!self.options.cork)
            && if usually(self.flight.is_empty()) {
                usually(len <= self.sender.window)
                    && usually(now <= self.sender.last_data + self.rtt.rto())
            } else {
                usually(self.options.nodelay)
                    && usually(len <= self.sender.room_from(self.sender.nxt))
                    && usually(self.flight.count(Fate::InFlight) < self.congestion.cwnd())
            }
    }

    /// Sends all that is unsent, which is `len` bytes and [may leave](Self::small_segment_may_leave).
    #[inline(always)]
    pub(super) fn send_small(
        &mut self,
        now: u64,
        len: u32,
        emit: impl FnOnce(&Outgoing) -> bool,
    ) -> bool {
        let seq = self.sender.nxt;
        let mut segment = self.bare_segment(now, seq);
        segment.len = len as usize;
        segment.flags |= flag::PSH;
        segment.ect = self.ecn;
        if !usually(emit(&segment)) {
            return false;
        }
        let range = SeqRange { start: seq, end: seq + len };
        if usually(self.flight.is_empty()) {
            self.flight.restart(range, now);
            self.chronograph.start_flight(now);
            self.congestion.skip_idle(now.saturating_sub(self.sender.last_data));
            self.congestion.note_use(1, range.end);
            self.time_lone_segment(now);
        } else {
            self.flight.push(range, 1, now, false);
            self.congestion.note_use(self.flight.count(Fate::InFlight), range.end);
            self.time_new_data(now, false);
        }
        self.sender.nxt = seq + len;
        self.sender.small_end = seq + len;
        self.may_send = false;
        self.header_sent(segment.window_end);
        self.payload_sent(now, len, 1);
        true
    }
}

/// Receiving.
impl Connection {
    /// As [`handle_segment`](Self::handle_segment) and then [`consumed`](Self::consumed), if the
    /// segment is the expected one and nothing is unread: the caller gives the program its
    /// payload. Otherwise it does nothing, and returns false. Of the deadlines, it moves none forward
    /// but [`ack_deadline`](Self::ack_deadline).
    #[inline(always)]
    pub fn receive_predicted(&mut self, now: u64, segment: &Segment) -> bool {
        if !self.may_receive_predicted(segment) {
            return false;
        }
        self.totals.segs_in.tally(1);
        self.take_predicted_header(now, segment);
        self.take_predicted_payload(now, segment);
        self.consumed(segment.payload.len());
        true
    }

    /// When a delayed acknowledgement must leave.
    #[inline(always)]
    pub fn ack_deadline(&self) -> u64 {
        self.acks.deadline
    }

    #[inline(always)]
    fn may_receive_predicted(&self, segment: &Segment) -> bool {
        !segment.payload.is_empty() && self.readable() == 0 && self.is_predicted(segment)
    }

    /// Whether the segment can be left for [`receive_predicted`](Self::receive_predicted): it makes
    /// the connection readable, and neither a writer nor unsent data waits for its acknowledgement.
    #[inline(always)]
    pub fn may_leave_for_reader(&self, segment: &Segment) -> bool {
        self.may_receive_predicted(segment)
            && segment.payload.len() >= self.options.receive_lowat as usize
            && self.sender.unsent() == 0
            && self.sender.queued() <= self.sender.buffer / 2
    }

    /// Whether the segment is the next in order, acknowledges everything and says nothing else.
    #[inline(always)]
    pub(super) fn is_predicted(&self, segment: &Segment) -> bool {
        self.predictable
            && segment.flags & !flag::PSH == flag::ACK
            && segment.seq == self.receiver.nxt
            && segment.ack == self.sender.nxt
            && segment.payload.len() <= self.receiver.window() as usize
            && self
                .clock
                .as_ref()
                .zip(segment.stamp)
                .is_none_or(|(clock, stamp)| clock.is_current(stamp.value))
            && (!segment.payload.is_empty() || segment.ack != self.sender.una)
    }

    /// Returns whether it acknowledged anything.
    #[inline(always)]
    pub(super) fn take_predicted_header(&mut self, now: u64, segment: &Segment) -> bool {
        if let (Some(clock), Some(stamp)) = (&mut self.clock, segment.stamp)
            && segment.seq == self.receiver.wup
        {
            clock.remember(stamp.value, now);
        }
        self.timers.last_heard = now;
        self.sender.set_window(segment.seq, segment.window);
        self.may_send |= self.sender.unsent() > 0;
        self.acknowledge_everything(now)
    }

    #[inline(always)]
    pub(super) fn take_predicted_payload(&mut self, now: u64, segment: &Segment) {
        self.note_payload(now, segment.len(), segment.stamp);
        self.advance_receiver(segment.seq + segment.len());
    }

    /// The predicted acknowledgement. Returns whether anything was outstanding.
    #[inline(always)]
    fn acknowledge_everything(&mut self, now: u64) -> bool {
        if self.flight.is_empty() {
            return false;
        }
        self.totals.bytes_acked.tally(self.sender.outstanding().len());
        self.totals.delivered.tally(self.flight.count(Fate::InFlight));
        self.sender.una = self.sender.nxt;
        self.timers.sender = NEVER;
        if self.congestion.in_use() || !self.rtt.skips(now.wrapping_sub(self.sender.last_data)) {
            self.learn_from_flight(now);
        }
        self.flight.clear();
        self.chronograph.end_flight(now);
        true
    }

    #[inline(never)]
    fn learn_from_flight(&mut self, now: u64) {
        let Some(first) = self.flight.first() else { return };
        let sample = now.saturating_sub(first.sent_at);
        self.rtt.sample(sample, now, self.sender.una, self.sender.nxt);
        if self.congestion.in_use() {
            self.open_window(now, self.flight.count(Fate::InFlight), Some(sample));
        }
    }
}

/// Tells the compiler which way a test goes. Without it, the end of a long row of tests counts as
/// seldom reached, and is compiled for size.
#[inline(always)]
fn usually(holds: bool) -> bool {
    #[cold]
    fn seldom() {}
    if !holds {
        seldom();
    }
    holds
}
