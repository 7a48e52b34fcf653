//! A segment arrives: the order in which it is checked, its acknowledgement taken and its payload
//! stored.

use super::Connection;
use crate::info::Tally;
use crate::{DropCause, Outcome, Segment, Seq, SeqRange};

impl Connection {
    /// Takes in one segment.
    ///
    /// `store` is given new payload that fits the window: its position, its bytes, and whether it
    /// starts at [`rcv_nxt`](Self::rcv_nxt). It returns false if it has no memory for them. Bytes
    /// stored out of order become readable when the gap before them is filled.
    #[inline(always)]
    pub fn handle_segment(
        &mut self,
        now: u64,
        segment: &Segment,
        store: impl FnOnce(Seq, &[u8], bool) -> bool,
    ) -> Outcome {
        self.totals.segs_in.tally(1);
        if !self.is_predicted(segment) {
            // The copy keeps the caller's segment in registers on the predicted path.
            let (segment, mut outcome) = (*segment, Outcome::default());
            let Some(new) = self.admit(now, &segment, &mut outcome) else { return outcome };
            let bytes =
                &segment.payload[(new.start - segment.seq) as usize..][..new.len() as usize];
            let stored = store(new.start, bytes, new.start == self.receiver.nxt);
            return self.finish_payload(now, &segment, stored.then_some(new), outcome);
        }

        let write_space = self.take_predicted_header(now, segment);
        let mut outcome = Outcome { write_space, ..Outcome::default() };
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
}
