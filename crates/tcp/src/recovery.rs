//! How the sender answers congestion: the states of a recovery, proportional rate reduction
//! (RFC 6937), and undoing a recovery that proves needless (RFC 3522, RFC 3708).

use crate::congestion::{Congestion, Saved};
use crate::{CongestionState, Seq, SeqRange};

#[derive(Debug)]
pub(crate) struct Recovery {
    pub(crate) state: CongestionState,
    /// `snd_nxt` when the episode began. Its acknowledgement ends the episode.
    pub(crate) end: Seq,
    /// Duplicate ACKs from a peer without SACK. Each stands for one delivered segment.
    pub(crate) duplicate_acks: u32,
    /// Whether the next new data must carry CWR.
    pub(crate) announce_reduction: bool,
    pub(crate) probe: Option<LossProbe>,
    window_before: u32,
    delivered: u32,
    sent: u32,
    undo: Option<Undo>,
}

/// A tail loss probe whose result is not yet known (RFC 8985 §7.4).
#[derive(Clone, Copy, Debug)]
pub(crate) struct LossProbe {
    pub(crate) end: Seq,
    pub(crate) retransmission: bool,
}

#[derive(Debug)]
struct Undo {
    saved: Saved,
    /// `snd_una` when the episode began.
    start: Seq,
    /// Retransmitted segments that the peer has not reported as duplicates.
    not_duplicated: u32,
    retransmitted: bool,
    /// The timestamp of the first retransmission, until an acknowledgement has been tested on it.
    first_stamp: Option<u32>,
    needless: bool,
}

impl Recovery {
    pub(crate) fn new(snd_una: Seq) -> Self {
        Recovery {
            state: CongestionState::Open,
            end: snd_una - 1,
            duplicate_acks: 0,
            announce_reduction: false,
            probe: None,
            window_before: 1,
            delivered: 0,
            sent: 0,
            undo: None,
        }
    }

    /// Whether lost segments are being repaired.
    pub(crate) fn is_repairing(&self) -> bool {
        matches!(self.state, CongestionState::Recovery | CongestionState::Loss)
    }

    /// Whether the window is on its way down to the threshold.
    pub(crate) fn is_reducing(&self) -> bool {
        matches!(self.state, CongestionState::WindowReduced | CongestionState::Recovery)
    }

    pub(crate) fn in_episode(&self) -> bool {
        self.is_repairing() || self.is_reducing()
    }

    /// Enters `state`. The threshold falls once per episode, however the episode develops.
    pub(crate) fn enter(
        &mut self,
        state: CongestionState,
        congestion: &mut Congestion,
        outstanding: SeqRange,
    ) {
        if !self.in_episode() {
            self.undo = (state != CongestionState::WindowReduced).then(|| Undo {
                saved: congestion.save(),
                start: outstanding.start,
                not_duplicated: self.probe.is_some_and(|probe| probe.retransmission).into(),
                retransmitted: false,
                first_stamp: None,
                needless: false,
            });
            self.window_before = congestion.cwnd();
            self.delivered = 0;
            self.sent = 0;
            self.announce_reduction = true;
            congestion.reduce_threshold();
        }
        self.state = state;
        self.end = outstanding.end;
        self.probe = None;
    }

    pub(crate) fn finish(&mut self, congestion: &mut Congestion) {
        if self.is_reducing() {
            congestion.set_cwnd(congestion.ssthresh());
        }
        self.state = CongestionState::Open;
        self.duplicate_acks = 0;
    }

    /// Sets the window so that sending keeps in proportion to delivery.
    pub(crate) fn pace_reduction(
        &mut self,
        congestion: &mut Congestion,
        in_flight: u32,
        delivered: u32,
        progressing: bool,
    ) {
        self.delivered = self.delivered.saturating_add(delivered);
        let target = congestion.ssthresh();
        let allowed = if in_flight > target {
            let share = u64::from(target) * u64::from(self.delivered);
            let share = share.div_ceil(self.window_before.into());
            u32::try_from(share).unwrap_or(u32::MAX).saturating_sub(self.sent)
        } else {
            let owed = self.delivered.saturating_sub(self.sent).max(delivered);
            owed.saturating_add(progressing.into()).min(target - in_flight)
        };
        // The first retransmission leaves at once.
        congestion.set_cwnd(in_flight.saturating_add(allowed.max((self.sent == 0).into())));
    }

    pub(crate) fn note_sent(&mut self, segments: u32) {
        self.sent = self.sent.saturating_add(segments);
    }

    pub(crate) fn note_retransmission(&mut self, segments: u32, stamp: Option<u32>) {
        if let Some(undo) = &mut self.undo {
            undo.not_duplicated = undo.not_duplicated.saturating_add(segments);
            if !std::mem::replace(&mut undo.retransmitted, true) {
                undo.first_stamp = stamp;
            }
        }
    }

    /// The peer received `range` twice.
    pub(crate) fn note_duplicate(&mut self, range: SeqRange, segments: u32) {
        if let Some(undo) = self.undo.as_mut().filter(|undo| range.end > undo.start) {
            undo.not_duplicated = undo.not_duplicated.saturating_sub(segments);
            undo.needless |= undo.retransmitted && undo.not_duplicated == 0;
        }
    }

    /// The first hole was filled by a segment with timestamp `echo`. If that is older than the
    /// retransmission, the original was only late.
    pub(crate) fn note_progress(&mut self, echo: Option<u32>) {
        if let Some(undo) = &mut self.undo {
            let stamps = echo.filter(|&echo| echo != 0).zip(undo.first_stamp.take());
            undo.needless |= stamps.is_some_and(|(echo, first)| Seq(echo) < Seq(first));
        }
    }

    /// The congestion was real, whatever happened to the segments.
    pub(crate) fn forbid_undo(&mut self) {
        self.undo = None;
    }

    /// Restores the window if the last episode has proved needless.
    pub(crate) fn try_undo(&mut self, congestion: &mut Congestion) -> bool {
        let Some(undo) = self.undo.take_if(|undo| undo.needless) else { return false };
        congestion.restore(undo.saved);
        self.state = CongestionState::Open;
        true
    }
}
