//! The checks that come before a segment is believed, and the answers to one that fails them.

use super::Connection;
use crate::segment::flag;
use crate::{DropCause, HandBack, MILLISECOND, Segment, SeqRange};

/// `tcp_invalid_ratelimit`: two confused ends must not keep each other busy.
const REPLY_INTERVAL: u64 = 500 * MILLISECOND;
/// `TCP_PAWS_WINDOW`: segments of neighbouring ticks may swap places.
const TOLERATED_LAG: u32 = 1;

impl Connection {
    /// The checks of Linux's `tcp_validate_incoming` and `tcp_ack`, in their order.
    pub(super) fn validate(
        &mut self,
        now: u64,
        segment: &Segment,
    ) -> Result<Option<HandBack>, DropCause> {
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

    pub(super) fn timestamp_lag(&self, now: u64, segment: &Segment) -> u32 {
        match (&self.clock, segment.stamp) {
            (Some(clock), Some(stamp)) => clock.lag(stamp.value, now),
            _ => 0,
        }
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
