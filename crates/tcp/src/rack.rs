//! Loss detection by time: a segment is lost once a later one has been delivered and a round trip
//! and a reordering allowance have passed (RFC 8985 §6).

use crate::flight::{Fate, Flight, Record, SendOrder};
use crate::rtt::Rtt;

/// RFC 5681's `DupThresh`.
pub(crate) const DUPLICATE_THRESHOLD: u32 = 3;
/// Recoveries for which a widened allowance is kept.
const WIDENING_LIFETIME: u8 = 16;

#[derive(Debug, Default)]
pub(crate) struct Rack {
    /// The most recently sent of the delivered segments.
    newest: Option<SendOrder>,
    /// That segment's round trip.
    rtt: u64,
    pub(crate) reordering_seen: bool,
    /// Quarters of a round trip added to the allowance.
    widenings: u8,
    widening_life: u8,
    widened_at: u64,
}

impl Rack {
    pub(crate) fn delivered(&mut self, record: &Record, now: u64, rtt: &Rtt) {
        let elapsed = now.saturating_sub(record.sent_at);
        // Too quick for the retransmission: it was the original that arrived.
        if record.ambiguous && elapsed < rtt.minimum().min(rtt.smoothed()) {
            return;
        }
        if !self.overtook(record) {
            self.newest = Some(record.order());
            self.rtt = elapsed;
        }
    }

    /// Whether something sent after `record` has been delivered.
    fn overtook(&self, record: &Record) -> bool {
        self.newest > Some(record.order())
    }

    /// Widens the allowance after a needless retransmission, at most once per round trip.
    pub(crate) fn widen(&mut self, now: u64, rtt: &Rtt) {
        if now >= self.widened_at + rtt.smoothed() {
            self.widenings = self.widenings.saturating_add(1);
            self.widening_life = WIDENING_LIFETIME;
            self.widened_at = now;
        }
    }

    pub(crate) fn recovery_ended(&mut self) {
        self.widening_life = self.widening_life.saturating_sub(1);
        if self.widening_life == 0 {
            self.widenings = 0;
        }
    }

    fn allowance(&self, flight: &Flight, rtt: &Rtt, recovering: bool) -> u64 {
        let plain_loss = recovering || flight.count(Fate::Sacked) >= DUPLICATE_THRESHOLD;
        if plain_loss && !self.reordering_seen {
            return 0;
        }
        (rtt.minimum() * (1 + u64::from(self.widenings)) / 4).min(rtt.smoothed())
    }

    /// Marks what is lost. Returns when to look again, if some verdict has to wait.
    pub(crate) fn detect_loss(
        &self,
        flight: &mut Flight,
        now: u64,
        rtt: &Rtt,
        recovering: bool,
    ) -> Option<u64> {
        let wait = self.rtt + self.allowance(flight, rtt, recovering);
        let mut look_again = None;
        flight.judge(|record| match record.fate {
            Fate::Sacked | Fate::Lost => Some(record.fate),
            // Everything after a first transmission was sent later still.
            _ if !self.overtook(record) => record.ambiguous.then_some(record.fate),
            _ if now >= record.sent_at + wait => Some(Fate::Lost),
            _ => {
                look_again = look_again.max(Some(record.sent_at + wait));
                Some(record.fate)
            }
        });
        look_again
    }
}
