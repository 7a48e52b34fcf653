//! What an acknowledgement means: what was delivered, what was lost, and how much may be sent.

use super::Connection;
use crate::flight::{Fate, Record};
use crate::info::Tally;
use crate::rack::DUPLICATE_THRESHOLD;
use crate::segment::flag;
use crate::{Algorithm, CongestionState, Segment, SeqRange};

/// What one acknowledgement revealed.
#[derive(Default)]
struct News {
    /// `snd_una` moved.
    advanced: bool,
    /// It repeats the last one and has no other purpose (RFC 5681 §2).
    duplicate_ack: bool,
    /// It reports bytes received twice (RFC 2883).
    duplicate_sack: bool,
    /// Segments newly known to have arrived.
    delivered: u32,
    /// When the oldest of those left, among those sent only once.
    oldest_sent: Option<u64>,
    /// Some of those were sent more than once.
    ambiguous: bool,
    /// One of those had been overtaken.
    reordered: bool,
}

impl News {
    fn note(&mut self, record: &Record, overtaken: bool) {
        self.delivered += record.segments;
        if record.ambiguous {
            self.ambiguous = true;
        } else {
            self.reordered |= overtaken;
            self.oldest_sent.get_or_insert(record.sent_at);
        }
    }
}

impl Connection {
    /// Handles the acknowledgement in a valid segment. Returns whether `snd_una` moved.
    pub(super) fn handle_acknowledgement(&mut self, now: u64, segment: &Segment) -> bool {
        let mut news = News { advanced: segment.ack > self.sender.una, ..News::default() };
        self.timers.last_heard = now;
        self.timers.unanswered_probes = 0;
        if segment.ack >= self.sender.una {
            news.duplicate_ack = !news.advanced
                && segment.end() == segment.seq
                && self.sender.scaled(segment.window) == self.sender.window;
            if self.sender.is_window_news(segment.seq, segment.ack, segment.window) {
                self.sender.set_window(segment.seq, segment.window);
            }
        }
        let highest_sacked = self.flight.highest_sacked();
        let overtaken = |record: &Record| highest_sacked.is_some_and(|end| record.range.end < end);
        if news.advanced {
            self.totals.bytes_acked.tally(segment.ack - self.sender.una);
            self.sender.una = segment.ack;
            self.flight.acknowledge(segment.ack, self.mss, |record| {
                if record.fate != Fate::Sacked {
                    news.note(record, overtaken(record));
                    self.rack.delivered(record, now, &self.rtt);
                }
            });
            if self.flight.is_empty() {
                self.chronograph.end_flight(now);
            }
        }
        if self.sack {
            news.duplicate_sack = self.take_duplicate_sack(now, segment);
            let outstanding = self.sender.outstanding();
            for block in segment.sack_blocks().filter(|&block| outstanding.covers(block)) {
                self.flight.sack(block, self.mss, |record| {
                    news.note(record, overtaken(record));
                    self.rack.delivered(record, now, &self.rtt);
                });
            }
        } else {
            self.count_duplicate_acks(&mut news);
        }
        self.respond(now, segment, &news);
        // Linux does not look at its send queue for a segment that only brings data.
        if news.advanced || segment.payload.is_empty() {
            self.expect_no_more();
        }
        self.note_limit(now);
        self.may_send |= self.sender.unsent() > 0 || self.flight.count(Fate::Lost) > 0;
        news.advanced
    }

    /// RFC 2883 §5: the first block is a duplicate if it is below the ACK or inside the second.
    fn take_duplicate_sack(&mut self, now: u64, segment: &Segment) -> bool {
        let mut blocks = segment.sack_blocks();
        let Some(first) = blocks.next() else { return false };
        let start = self.sender.una - self.sender.max_window;
        let is_duplicate = (first.start < segment.ack
            || blocks.next().is_some_and(|second| second.covers(first)))
            && SeqRange { start, end: self.sender.nxt }.covers(first)
            && !first.is_empty();
        if is_duplicate {
            let segments = first.len().div_ceil(self.mss);
            self.totals.dsack_dups.tally(segments);
            self.recovery.note_duplicate(first, segments);
            // A needless probe says nothing about reordering.
            if self.recovery.probe.is_none_or(|probe| probe.end != first.end) {
                self.rack.widen(now, &self.rtt);
            }
        }
        is_duplicate
    }

    /// Without SACK, each duplicate ACK stands for some segment after the first (RFC 6582).
    fn count_duplicate_acks(&mut self, news: &mut News) {
        let before = self.recovery.duplicate_acks;
        let counted = if news.advanced {
            let already_counted = before.min(news.delivered.saturating_sub(1));
            news.delivered -= already_counted;
            if self.recovery.is_repairing() { before - already_counted } else { 0 }
        } else {
            before + u32::from(news.duplicate_ack)
        };
        self.recovery.duplicate_acks = counted.min(self.flight.outstanding().saturating_sub(1));
        news.delivered += self.recovery.duplicate_acks.saturating_sub(before);
    }

    fn respond(&mut self, now: u64, segment: &Segment, news: &News) {
        self.totals.delivered.tally(news.delivered);
        if news.ambiguous {
            self.timers.loss_repaired(now);
        }
        if news.reordered {
            self.totals.reord_seen.tally(1);
            self.rack.reordering_seen = true;
        }
        let sample = self.round_trip(now, segment, news);
        if let Some(sample) = sample {
            self.rtt.sample(sample, now, self.sender.una, self.sender.nxt);
        }
        if news.advanced {
            self.timers.progress();
            self.recovery.note_progress(segment.stamp.map(|stamp| stamp.echo));
        }
        self.settle_loss_probe(segment, news);
        let congested = self.ecn && segment.has(flag::ECE);
        if congested {
            self.recovery.forbid_undo();
        }
        self.try_to_end_episode();
        if congested && !self.recovery.in_episode() {
            self.enter(CongestionState::WindowReduced);
        }

        let lost_before = self.flight.count(Fate::Lost);
        let look_again = self.detect_loss(now, news.advanced);
        if !self.recovery.is_reducing() {
            let in_order = news.advanced || self.rack.reordering_seen;
            if self.congestion.in_use() && in_order && news.delivered > 0 {
                self.open_window(now, news.delivered, sample);
            }
        } else if news.delivered > 0 {
            let progressing = news.advanced && self.flight.count(Fate::Lost) <= lost_before;
            let modelled = self.congestion.algorithm == Algorithm::Bbr;
            if self.congestion.model_path(&self.totals, now, &self.rtt) {
                // Under steady loss one recovery follows another, and the window grows in them.
                self.tune_send_buffer();
            }
            self.pace_reduction(news.delivered, progressing || modelled);
        }
        self.congestion.expire_use(self.sender.una);
        self.update_retransmission_timer(now, news.advanced, look_again);
    }

    /// Karn's rule: a retransmission can be timed only by its timestamp.
    fn round_trip(&self, now: u64, segment: &Segment, news: &News) -> Option<u64> {
        match news.oldest_sent {
            Some(sent_at) if !news.ambiguous => Some(now.saturating_sub(sent_at)),
            _ if news.advanced && news.ambiguous => {
                self.clock.as_ref()?.round_trip(segment.stamp?.echo, now)
            }
            _ => None,
        }
    }

    /// RFC 8985 §7.4: unless the peer got the probe's bytes twice, the probe repaired a loss.
    fn settle_loss_probe(&mut self, segment: &Segment, news: &News) {
        let Some(probe) = self.recovery.probe.filter(|probe| segment.ack >= probe.end) else {
            return;
        };
        let bare_duplicate = news.duplicate_ack && !segment.has(flag::HAS_SACK);
        if !probe.retransmission || news.duplicate_sack || bare_duplicate {
            self.recovery.probe = None;
        } else if segment.ack > probe.end {
            self.enter(CongestionState::WindowReduced);
            self.recovery.finish(&mut self.congestion);
        }
    }

    fn try_to_end_episode(&mut self) {
        if self.recovery.try_undo(&mut self.congestion) {
            self.counters.undone_recoveries += 1;
            self.flight.judge(|record| match record.fate {
                Fate::Sacked => Some(Fate::Sacked),
                _ => Some(Fate::InFlight),
            });
        }
        let ended = match self.recovery.state {
            // The segment with CWR lies beyond the end, and the peer repeats ECE until it has it.
            CongestionState::WindowReduced => self.sender.una > self.recovery.end,
            _ => self.recovery.is_repairing() && self.sender.una >= self.recovery.end,
        };
        if ended {
            self.recovery.finish(&mut self.congestion);
            self.rack.recovery_ended();
        }
    }

    /// Marks losses and begins a recovery for them. Returns when to look again, if need be.
    pub(super) fn detect_loss(&mut self, now: u64, advanced: bool) -> Option<u64> {
        let repairing = self.recovery.is_repairing();
        let mut look_again = None;
        if self.sack {
            look_again = self.rack.detect_loss(&mut self.flight, now, &self.rtt, repairing);
        } else if repairing && advanced
            // RFC 6582 §4: duplicates at the end of a recovery echo its own retransmissions.
            || self.recovery.duplicate_acks >= DUPLICATE_THRESHOLD
                && self.sender.una != self.recovery.end
        {
            self.flight.lose_first(self.mss);
        }
        if !repairing && self.flight.lost() > 0 {
            self.counters.fast_recoveries += 1;
            self.enter(CongestionState::Recovery);
        } else if !self.recovery.in_episode() {
            let ordered = self.flight.count(Fate::Sacked) + self.recovery.duplicate_acks == 0;
            self.recovery.state =
                if ordered { CongestionState::Open } else { CongestionState::Disorder };
        }
        look_again
    }

    pub(super) fn enter(&mut self, state: CongestionState) {
        self.recovery.enter(state, &mut self.congestion, self.sender.outstanding());
    }

    pub(super) fn pace_reduction(&mut self, delivered: u32, progressing: bool) {
        let in_flight = self.in_flight();
        self.recovery.pace_reduction(&mut self.congestion, in_flight, delivered, progressing);
    }

    /// Grows a congestion window that is in use, and the send buffer with it.
    pub(super) fn open_window(&mut self, now: u64, delivered: u32, sample: Option<u64>) {
        if let Some(sample) = sample {
            self.congestion.watch_delay(sample, &self.rtt, (self.sender.una, self.sender.nxt));
        }
        self.congestion.model_path(&self.totals, now, &self.rtt);
        self.congestion.grow(delivered, now, &self.rtt);
        self.congestion.expire_use(self.sender.una);
        self.tune_send_buffer();
    }
}
