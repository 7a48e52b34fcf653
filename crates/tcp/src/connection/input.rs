//! A segment arrives: header prediction, and the checks that come before anything is believed.

use super::Connection;
use crate::flight::Fate;
use crate::info::Tally;
use crate::segment::flag;
use crate::{DropCause, HandBack, MILLISECOND, NEVER, Outcome, Segment, Seq, SeqRange};

/// `tcp_invalid_ratelimit`: two confused ends must not keep each other busy.
const REPLY_INTERVAL: u64 = 500 * MILLISECOND;
/// `TCP_PAWS_WINDOW`: segments of neighbouring ticks may swap places.
const TOLERATED_LAG: u32 = 1;

impl Connection {
    /// Takes in one segment.
    ///
    /// `store` is given new payload that fits the window: its position, its bytes, and whether it
    /// starts at [`rcv_nxt`](Self::rcv_nxt). It returns false if it has no memory for them. Bytes
    /// stored out of order become readable when the gap before them is filled.
    #[inline]
    pub fn handle_segment(
        &mut self,
        now: u64,
        segment: &Segment,
        store: impl FnOnce(Seq, &[u8], bool) -> bool,
    ) -> Outcome {
        self.totals.segs_in.tally(1);
        let mut outcome = Outcome::default();
        if !self.is_predicted(segment) {
            // The copy keeps the caller's segment in registers on the predicted path.
            let segment = *segment;
            let Some(new) = self.admit(now, &segment, &mut outcome) else { return outcome };
            let bytes =
                &segment.payload[(new.start - segment.seq) as usize..][..new.len() as usize];
            let stored = store(new.start, bytes, new.start == self.receiver.nxt);
            return self.finish_payload(now, &segment, stored.then_some(new), outcome);
        }

        outcome.write_space = self.take_predicted_header(now, segment);
        if !segment.payload.is_empty() {
            if store(segment.seq, segment.payload, true) {
                self.take_predicted_payload(now, segment);
                outcome.readable = true;
            } else {
                self.discard(DropCause::NoMemory, &mut outcome);
            }
        }
        outcome
    }

    /// As [`handle_segment`](Self::handle_segment) and then [`consumed`](Self::consumed), if the
    /// segment is the expected one and nothing is unread: the caller gives the program its
    /// payload. Otherwise it does nothing, and returns false.
    #[inline(always)]
    pub fn read_through(&mut self, now: u64, segment: &Segment) -> bool {
        if segment.payload.is_empty() || self.readable() != 0 || !self.is_predicted(segment) {
            return false;
        }
        self.totals.segs_in.tally(1);
        self.take_predicted_header(now, segment);
        self.take_predicted_payload(now, segment);
        self.consumed(segment.payload.len());
        true
    }

    /// Returns whether it acknowledged anything.
    #[inline(always)]
    fn take_predicted_header(&mut self, now: u64, segment: &Segment) -> bool {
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
    fn take_predicted_payload(&mut self, now: u64, segment: &Segment) {
        self.note_payload(now, segment.len(), segment.stamp);
        self.advance_receiver(segment.seq + segment.len());
    }

    /// Whether the segment is the next in order, acknowledges everything and says nothing else.
    #[inline(always)]
    fn is_predicted(&self, segment: &Segment) -> bool {
        self.calm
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

    fn timestamp_lag(&self, now: u64, segment: &Segment) -> u32 {
        match (&self.clock, segment.stamp) {
            (Some(clock), Some(stamp)) => clock.lag(stamp.value, now),
            _ => 0,
        }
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

    /// Does all that comes before storing payload. Returns the bytes to store, if any.
    #[inline(never)]
    fn admit(&mut self, now: u64, segment: &Segment, outcome: &mut Outcome) -> Option<SeqRange> {
        let new = match self.validate(now, segment) {
            Err(cause) => {
                self.discard(cause, outcome);
                None
            }
            Ok(Some(reason)) => {
                outcome.hand_back = Some(reason);
                None
            }
            Ok(None) => {
                if segment.seq <= self.receiver.wup
                    && self.timestamp_lag(now, segment) == 0
                    && let (Some(clock), Some(stamp)) = (&mut self.clock, segment.stamp)
                {
                    clock.remember(stamp.value, now);
                }
                outcome.write_space = self.handle_acknowledgement(now, segment);
                self.select_payload(segment, outcome)
            }
        };
        self.predict();
        new
    }

    #[inline]
    pub(super) fn discard(&mut self, cause: DropCause, outcome: &mut Outcome) {
        self.counters.dropped += 1;
        outcome.dropped = Some(cause);
    }

    /// The checks of Linux's `tcp_validate_incoming` and `tcp_ack`, in their order.
    fn validate(&mut self, now: u64, segment: &Segment) -> Result<Option<HandBack>, DropCause> {
        if segment.has(flag::SIGNED) {
            return Err(DropCause::UnexpectedSignature);
        }
        if !segment.has(flag::ACK | flag::RST | flag::SYN) {
            return Err(DropCause::MissingAck);
        }
        if segment.has(flag::RST) {
            self.check_sequence(segment)?;
            // A peer that resets after a loss does so from the end of what it sent.
            let highest = self.reassembly.ranges().last().filter(|_| self.sack);
            if segment.seq == self.receiver.nxt || highest.is_some_and(|it| it.end == segment.seq) {
                return Ok(Some(HandBack::Reset));
            }
            return Err(self.challenge(now, DropCause::InexactReset));
        }
        if segment.has(flag::SYN) {
            return Err(self.challenge(now, DropCause::UnexpectedSyn));
        }
        if let Err(cause) = self.check_timestamp(now, segment).and(self.check_sequence(segment)) {
            self.answer_unacceptable(now, segment, cause);
            return Err(cause);
        }
        let oldest = u64::from(self.sender.max_window).min(self.totals.bytes_acked) as u32;
        if segment.ack - self.sender.una > self.sender.outstanding().len() {
            if segment.ack > self.sender.nxt {
                return Err(self.challenge(now, DropCause::AckOfUnsentData));
            }
            if self.sender.una - segment.ack > oldest {
                return Err(self.challenge(now, DropCause::AckTooOld));
            }
        }
        Ok(segment.has(flag::URG).then_some(HandBack::Urgent))
    }

    fn check_timestamp(&self, now: u64, segment: &Segment) -> Result<(), DropCause> {
        let lag = self.timestamp_lag(now, segment);
        // A duplicate ACK that was overtaken changes nothing, and its SACK blocks are still news.
        let overtaken_duplicate = || {
            segment.end() == segment.seq
                && segment.seq == self.receiver.nxt
                && segment.ack == self.sender.una
                && !self.sender.is_window_news(segment.seq, segment.ack, segment.window)
                && u64::from(lag) <= self.rtt.rto() * 6 / 5 / MILLISECOND
        };
        if lag <= TOLERATED_LAG || overtaken_duplicate() {
            return Ok(());
        }
        Err(DropCause::OldTimestamp)
    }

    fn check_sequence(&self, segment: &Segment) -> Result<(), DropCause> {
        if segment.end() < self.receiver.wup {
            Err(DropCause::OldSequence)
        } else if segment.seq > self.receiver.edge {
            Err(DropCause::BeyondWindow)
        } else {
            Ok(())
        }
    }

    /// Tells the peer where the connection stands. This also answers its probes.
    fn answer_unacceptable(&mut self, now: u64, segment: &Segment, cause: DropCause) {
        let is_old = segment.seq < self.receiver.nxt;
        if segment.end() == segment.seq {
            if !(is_old && cause == DropCause::OldTimestamp) {
                self.reply_within_limit(now);
            }
            return;
        }
        if is_old {
            let end = segment.end().earlier(self.receiver.nxt);
            self.reassembly.duplicate = Some(SeqRange { start: segment.seq, end });
            self.acks.hurry();
        }
        self.request_bare_ack();
    }

    /// RFC 5961: a genuine peer answers this acknowledgement with something acceptable.
    fn challenge(&mut self, now: u64, cause: DropCause) -> DropCause {
        self.counters.challenge_acks += u64::from(self.reply_within_limit(now));
        cause
    }

    fn reply_within_limit(&mut self, now: u64) -> bool {
        let allowed = now >= self.timers.next_reply;
        if allowed {
            self.timers.next_reply = now + REPLY_INTERVAL;
            self.acks.due = true;
        }
        allowed
    }
}
