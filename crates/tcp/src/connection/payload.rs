//! The payload and FIN of an acceptable segment.

use super::Connection;
use crate::info::Tally;
use crate::segment::{Stamp, flag};
use crate::{DropCause, HandBack, MAX_WINDOW, Outcome, Segment, Seq, SeqRange};

/// The most duplicate ACKs that one batch of segments earns a peer without SACK.
const MAX_DUPLICATE_ACKS: u8 = 64;

impl Connection {
    /// The caller has put `len` more bytes at [`rcv_nxt`](Self::rcv_nxt) by other means: they had
    /// reached the kernel's socket just as the engine took over.
    pub fn received_elsewhere(&mut self, len: usize) -> Outcome {
        let room = MAX_WINDOW.saturating_sub(self.receiver.unread());
        let end = self.reassembly.advance(self.receiver.nxt + len.min(room as usize) as u32);
        self.receiver.edge = self.receiver.edge.later(end);
        self.advance_receiver(end);
        self.acks.due = true;
        let hand_back = self.reached_fin();
        self.predict();
        Outcome { readable: len > 0, hand_back, ..Outcome::default() }
    }

    /// The part of the payload that is new and inside the window.
    pub(super) fn select_payload(
        &mut self,
        segment: &Segment,
        outcome: &mut Outcome,
    ) -> Option<SeqRange> {
        let end = segment.seq + segment.len();
        if self.ecn {
            self.note_congestion_marks(segment);
        }
        if segment.has(flag::FIN) && end - self.receiver.nxt <= self.receiver.window() {
            self.fin = Some(self.fin.map_or(end, |fin| fin.earlier(end)));
            if segment.payload.is_empty() && end != self.receiver.nxt {
                self.request_bare_ack();
            }
        }
        if !segment.payload.is_empty() {
            match self.trim(SeqRange { start: segment.seq, end }) {
                Ok(new) => return Some(new),
                Err(cause) => {
                    self.discard(cause, outcome);
                    self.acks.hurry();
                    self.request_bare_ack();
                }
            }
        }
        outcome.hand_back = self.reached_fin();
        None
    }

    /// RFC 3168 §6.1.3.
    fn note_congestion_marks(&mut self, segment: &Segment) {
        if segment.has(flag::CWR) {
            self.echo_congestion = false;
            // The peer's window may be down to this one segment.
            self.acks.due |= !segment.payload.is_empty();
        }
        if segment.has(flag::CONGESTION_EXPERIENCED) && !segment.payload.is_empty() {
            self.acks.due |= !self.echo_congestion;
            self.echo_congestion = true;
        }
    }

    fn trim(&mut self, mut range: SeqRange) -> Result<SeqRange, DropCause> {
        let next = self.receiver.nxt;
        if range.start < next {
            let end = range.end.earlier(next);
            self.reassembly.duplicate = Some(SeqRange { start: range.start, end });
            if range.end <= next {
                return Err(DropCause::DuplicateData);
            }
            range.start = next;
        }
        if self.receiver.window() == 0 {
            return Err(DropCause::ZeroWindow);
        }
        let room = self.fin.unwrap_or(self.receiver.edge) - next;
        let offset = range.start - next;
        if offset >= room {
            return Err(DropCause::BeyondWindow);
        }
        range.end = range.start + range.len().min(room - offset);
        let new = self.reassembly.trim(range);
        if new.is_empty() {
            Err(DropCause::DuplicateData)
        } else if new.start != next && !self.reassembly.make_room(new) {
            Err(DropCause::TooManyGaps)
        } else {
            Ok(new)
        }
    }

    /// Accounts for the bytes that the caller stored, or for its failure to.
    #[inline(never)]
    pub(super) fn finish_payload(
        &mut self,
        now: u64,
        segment: &Segment,
        stored: Option<SeqRange>,
        mut outcome: Outcome,
    ) -> Outcome {
        let Some(new) = stored else {
            self.discard(DropCause::NoMemory, &mut outcome);
            return outcome;
        };
        self.note_payload(now, new.len(), segment.stamp);
        // RFC 5681 §4.2: a segment that makes or fills a gap is acknowledged at once.
        self.acks.due |= new.len() < segment.len() || !self.reassembly.ranges().is_empty();
        if new.start == self.receiver.nxt {
            let end = self.reassembly.advance(new.end);
            self.advance_receiver(end);
            outcome.readable = true;
            outcome.hand_back = self.reached_fin();
        } else {
            self.totals.rcv_ooopack.tally(new.len().div_ceil(self.mss));
            self.reassembly.insert(new);
        }
        if !self.reassembly.ranges().is_empty() || self.reassembly.duplicate.is_some() {
            self.request_bare_ack();
        }
        self.predict();
        outcome
    }

    #[inline]
    pub(super) fn note_payload(&mut self, now: u64, len: u32, stamp: Option<Stamp>) {
        self.totals.data_segs_in.tally(1);
        self.acks.data_received(now, self.rtt.rto(), 1);
        if len >= self.mss / 2 {
            self.note_bulk_payload(now, len, stamp);
        }
    }

    fn note_bulk_payload(&mut self, now: u64, len: u32, stamp: Option<Stamp>) {
        // The device may have joined several segments into this one.
        if len > self.mss {
            let joined = (len - 1) / self.mss;
            self.totals.segs_in.tally(joined);
            self.totals.data_segs_in.tally(joined);
        }
        if let (Some(clock), Some(stamp)) = (&self.clock, stamp) {
            self.receiver.sample_rtt(stamp.echo, || clock.round_trip(stamp.echo, now));
        }
    }

    #[inline]
    pub(super) fn advance_receiver(&mut self, end: Seq) {
        self.totals.bytes_received.tally(end - self.receiver.nxt);
        self.receiver.nxt = end;
        self.acks.due |= end - self.receiver.wup > self.mss;
    }

    fn reached_fin(&mut self) -> Option<HandBack> {
        // Bytes that were held beyond a FIN show that it was not the end.
        self.fin.take_if(|fin| *fin < self.receiver.nxt);
        (self.fin == Some(self.receiver.nxt)).then_some(HandBack::Fin)
    }

    /// One SACK report covers a whole batch of segments; a peer without SACK counts the ACKs.
    pub(super) fn request_bare_ack(&mut self) {
        self.acks.due = true;
        self.acks.bare = if self.sack { 1 } else { (self.acks.bare + 1).min(MAX_DUPLICATE_ACKS) };
    }
}
