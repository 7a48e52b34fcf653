//! What to send, and in which order: reports of gaps, probes, retransmissions, new data, an ACK.

use super::Connection;
use super::emit::{DeviceFull, Emit};
use super::timers::Probe;
use crate::chronograph::Limit;
use crate::flight::Fate;
use crate::info::Tally;
use crate::recovery::LossProbe;
use crate::segment::flag;
use crate::sender::More;
use crate::{CongestionState, MILLISECOND, NEVER, Outgoing, Seq, SeqRange};

/// The longest that `TCP_CORK` or `MSG_MORE` holds data, as tcp(7) promises.
const CORK_CEILING: u64 = 200 * MILLISECOND;

impl Connection {
    /// Whether [`transmit`](Self::transmit) has anything to consider.
    #[inline]
    pub fn wants_transmit(&self) -> bool {
        self.may_send | self.acks.due
    }

    /// Gives `emit` each segment that should leave now. If `emit` returns false, that segment
    /// counts as not sent, and [`wants_transmit`](Self::wants_transmit) stays true.
    #[inline(always)]
    pub fn transmit(&mut self, now: u64, mut emit: impl FnMut(&Outgoing) -> bool) {
        let len = self.sender.unsent();
        if self.sender.more != More::No || !self.small_segment_may_leave(now, len) {
            return self.transmit_in_general(now, &mut emit);
        }
        self.send_small(now, len, emit);
    }

    #[inline(never)]
    fn transmit_in_general(&mut self, now: u64, emit: Emit) {
        self.may_send = self.send_all(now, emit).is_err();
        self.note_limit(now);
        self.predict();
    }

    /// Tells the chronograph what holds the sender back now.
    pub(super) fn note_limit(&mut self, now: u64) {
        let unsent = self.sender.unsent();
        let limit = if self.sender.room_from(self.sender.nxt) < unsent.min(self.mss) {
            Limit::ReceiveWindow
        } else if unsent == 0 && self.sender.queued() >= self.sender.buffer {
            Limit::SendBuffer
        } else {
            Limit::Other
        };
        let timed_out = self.recovery.state == CongestionState::Loss;
        self.chronograph.note(now, limit, unsent > 0 && self.flight.is_empty(), timed_out);
    }

    fn send_all(&mut self, now: u64, emit: Emit) -> Result<(), DeviceFull> {
        while self.acks.bare > 0 {
            self.send(now, self.bare_segment(now, self.acceptable_seq()), emit)?;
            self.acks.bare -= 1;
        }
        if let Some(probe) = self.probe_due {
            self.send_probe(now, probe, emit)?;
            self.probe_due = None;
        }
        self.retransmit_lost(now, emit)?;
        self.send_unsent(now, emit)?;
        if self.acks.due {
            self.send(now, self.bare_segment(now, self.acceptable_seq()), emit)?;
        }
        Ok(())
    }

    /// `snd_nxt`, unless the peer has shrunk its window and would refuse that.
    fn acceptable_seq(&self) -> Seq {
        let edge = self.sender.una + self.sender.window;
        let rounding = 1 << self.sender.scale;
        if self.sender.nxt.beyond(edge) < rounding { self.sender.nxt } else { edge }
    }

    fn send_probe(&mut self, now: u64, probe: Probe, emit: Emit) -> Result<(), DeviceFull> {
        let sendable = self.sender.unsent_in_record().min(self.mss);
        let room = self.sender.room_from(self.sender.nxt);
        match probe {
            Probe::TailLoss if self.flight.is_empty() || self.recovery.is_repairing() => {}
            Probe::TailLoss => {
                let fresh = (1..=room).contains(&sendable) && self.flight.make_room();
                if fresh {
                    self.send_new(now, sendable, emit)?;
                } else if let Some((index, range)) = self.flight.last_segment(self.mss) {
                    self.resend(now, index, range, emit)?;
                }
                self.counters.tail_loss_probes += 1;
                self.recovery.probe =
                    Some(LossProbe { end: self.sender.nxt, retransmission: !fresh });
                self.restart_retransmission_timer(now);
            }
            // The window is open, though too little to have been worth using until now.
            Probe::Window if sendable.min(room) > 0 && self.flight.make_room() => {
                self.send_new(now, sendable.min(room), emit)?;
            }
            // An old sequence number makes the peer answer.
            Probe::Window | Probe::Keepalive => {
                self.send(now, self.bare_segment(now, self.sender.una - 1), emit)?;
            }
        }
        Ok(())
    }

    /// The most payload that the congestion window and the device allow in one transmission.
    fn burst_limit(&self) -> u32 {
        let segments = self.congestion.cwnd().saturating_sub(self.in_flight());
        // Two transmissions per window keep acknowledgements coming if one is lost.
        let offloaded =
            (self.options.segmentation_limit / self.mss).min(self.congestion.cwnd() / 2);
        segments.min(offloaded.max(1)) * self.mss
    }

    fn retransmit_lost(&mut self, now: u64, emit: Emit) -> Result<(), DeviceFull> {
        while let Some((index, lost)) = self.flight.next_lost(self.mss) {
            let mut room = self.sender.room_from(lost.start);
            if index == 0 {
                // In a window that has shrunk, the first segment serves as the probe.
                room = room.max(self.mss);
            }
            let limit = self.burst_limit().min(room);
            let len = if lost.len() <= limit { lost.len() } else { limit / self.mss * self.mss };
            if len == 0 || !self.flight.limit(index, len, self.mss) {
                break;
            }
            self.resend(now, index, SeqRange { start: lost.start, end: lost.start + len }, emit)?;
            let stamp = self.clock.as_ref().map(|clock| clock.value(now));
            self.recovery.note_retransmission(len.div_ceil(self.mss), stamp);
            self.congestion.note_use(self.in_flight(), self.sender.nxt);
            if index == 0 {
                self.time_retransmitted_head(now);
            }
        }
        Ok(())
    }

    fn resend(
        &mut self,
        now: u64,
        index: usize,
        range: SeqRange,
        emit: Emit,
    ) -> Result<(), DeviceFull> {
        let segments = self.send(now, self.data_segment(now, range), emit)?;
        self.flight.resent(index, now);
        self.totals.total_retrans.tally(segments);
        self.totals.bytes_retrans.tally(range.len());
        Ok(())
    }

    fn send_unsent(&mut self, now: u64, emit: Emit) -> Result<(), DeviceFull> {
        if self.sender.unsent() == 0 {
            return Ok(());
        }
        if self.flight.is_empty() && self.next_len().is_some() {
            self.end_idle_period(now);
        }
        while let Some(len) = self.next_len().filter(|_| self.flight.make_room()) {
            self.send_new(now, len, emit)?;
        }
        let unsent = self.sender.unsent();
        if unsent > 0 && self.in_flight() >= self.congestion.cwnd() {
            self.congestion.note_use(self.congestion.cwnd(), self.sender.nxt);
        }
        if (1..self.mss).contains(&unsent) && self.is_corked() && !self.record_is_followed() {
            self.timers.cork = self.timers.cork.min(now + CORK_CEILING);
        } else if unsent > 0 && self.flight.is_empty() {
            self.start_persist_timer(now);
        }
        Ok(())
    }

    fn end_idle_period(&mut self, now: u64) {
        let idle = now.saturating_sub(std::mem::replace(&mut self.sender.last_data, now));
        self.congestion.skip_idle(idle);
        if idle > self.rtt.rto() && self.options.slow_start_after_idle {
            self.congestion.restart(idle, self.rtt.rto());
        }
    }

    fn is_corked(&self) -> bool {
        (self.options.cork || self.sender.more != More::No) && self.sender.push_until.is_none()
    }

    /// Whether bytes follow the first unsent record, whose last segment therefore cannot grow.
    fn record_is_followed(&self) -> bool {
        self.sender.unsent_in_record() < self.sender.unsent()
    }

    /// How much new data to send next, if any.
    fn next_len(&self) -> Option<u32> {
        let unsent = self.sender.unsent_in_record();
        let len = unsent.min(self.sender.room_from(self.sender.nxt)).min(self.burst_limit());
        let whole_segments = len / self.mss * self.mss;
        let send_remainder = if len == unsent {
            let nagle = !self.options.nodelay && self.sender.small_segment_in_flight();
            self.sender.push_until.is_some()
                || self.record_is_followed()
                || !(nagle || self.is_corked())
        } else {
            // RFC 9293 §3.8.6.2.1: only a peer with a tiny buffer gets a segment cut to its window.
            whole_segments == 0 && len >= self.sender.max_window / 2
        };
        Some(if send_remainder { len } else { whole_segments }).filter(|&len| len > 0)
    }

    fn send_new(&mut self, now: u64, len: u32, emit: Emit) -> Result<(), DeviceFull> {
        let announces = self.ecn && self.recovery.announce_reduction;
        // A card may repeat CWR in every segment that it cuts, so that flag goes alone.
        let len = if announces { len.min(self.mss) } else { len };
        let range = SeqRange { start: self.sender.nxt, end: self.sender.nxt + len };
        let mut segment = Outgoing { ect: self.ecn, ..self.data_segment(now, range) };
        if announces {
            segment.flags |= flag::CWR;
        }
        let segments = self.send(now, segment, emit)?;
        let was_empty = self.flight.is_empty();
        self.recovery.announce_reduction = false;
        self.flight.push(range, segments, now, false);
        self.sender.advance(range.end);
        if was_empty {
            self.chronograph.start_flight(now);
        }
        if len < segments * self.mss {
            self.sender.small_end = range.end;
        }
        self.timers.cork = NEVER;
        self.congestion.note_use(self.flight.count(Fate::InFlight), range.end);
        self.time_new_data(now, was_empty);
        Ok(())
    }
}
