//! What to send, and in which order: reports of gaps, probes, retransmissions, new data, an ACK.

use super::Connection;
use super::timers::Probe;
use crate::flight::Fate;
use crate::info::Tally;
use crate::outgoing::sack_option_len;
use crate::reassembly::MAX_BLOCKS;
use crate::recovery::LossProbe;
use crate::segment::flag;
use crate::{MILLISECOND, NEVER, Outgoing, Seq, SeqRange};

/// The longest that `TCP_CORK` or `MSG_MORE` holds data, as tcp(7) promises.
const CORK_CEILING: u64 = 200 * MILLISECOND;

/// The device has no room. What was not sent is still owed.
struct DeviceFull;

type Emit<'a> = &'a mut dyn FnMut(&Outgoing) -> bool;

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
        if self.sender.more || !self.small_segment_may_leave(now, len) {
            return self.transmit_in_general(now, &mut emit);
        }
        self.send_small(now, len, emit);
    }

    /// Whether `len` more bytes would fit the send buffer, and leave at once as one small segment.
    #[inline(always)]
    pub fn may_write_through(&self, now: u64, len: usize) -> bool {
        usually(len < self.mss as usize)
            && usually(self.sender.unsent() == 0)
            && usually(self.sender.queued() + len as u32 <= self.sender.buffer)
            && self.small_segment_may_leave(now, len as u32)
    }

    /// As [`written`](Self::written) and then [`transmit`](Self::transmit), straight after
    /// [`may_write_through`](Self::may_write_through) has agreed. Returns what `emit` did. Of the
    /// deadlines, it moves none forward but [`send_deadline`](Self::send_deadline).
    #[inline(always)]
    pub fn write_through(
        &mut self,
        now: u64,
        len: usize,
        emit: impl FnOnce(&Outgoing) -> bool,
    ) -> bool {
        self.sender.write_end += len as u32;
        self.sender.more = false;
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
    fn small_segment_may_leave(&self, now: u64, len: u32) -> bool {
        usually(self.calm)
            && usually(self.flight.has_room())
            && usually(len != 0)
            && usually(len < self.mss)
            && usually(!self.options.cork)
            && if self.flight.is_empty() {
                usually(len <= self.sender.window)
                    && usually(now <= self.sender.last_data + self.rtt.rto())
            } else {
                self.options.nodelay
                    && len <= self.sender.room_from(self.sender.nxt)
                    && self.flight.count(Fate::InFlight) < self.congestion.cwnd()
            }
    }

    /// Sends all that is unsent, which is `len` bytes and [may leave](Self::small_segment_may_leave).
    #[inline(always)]
    fn send_small(&mut self, now: u64, len: u32, emit: impl FnOnce(&Outgoing) -> bool) -> bool {
        let seq = self.sender.nxt;
        let mut segment = self.bare_segment(now, seq);
        segment.len = len as usize;
        segment.flags |= flag::PSH;
        segment.ect = self.ecn;
        if !emit(&segment) {
            return false;
        }
        let range = SeqRange { start: seq, end: seq + len };
        if self.flight.is_empty() {
            self.flight.restart(range, now);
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

    #[inline(never)]
    fn transmit_in_general(&mut self, now: u64, emit: Emit) {
        self.may_send = self.send_all(now, emit).is_err();
        self.predict();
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
        let sendable = self.sender.unsent().min(self.mss);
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
        if (1..self.mss).contains(&unsent) && self.is_corked() {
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
        (self.options.cork || self.sender.more) && self.sender.push_until.is_none()
    }

    /// How much new data to send next, if any.
    fn next_len(&self) -> Option<u32> {
        let unsent = self.sender.unsent();
        let len = unsent.min(self.sender.room_from(self.sender.nxt)).min(self.burst_limit());
        let whole_segments = len / self.mss * self.mss;
        let send_remainder = if len == unsent {
            let nagle = !self.options.nodelay && self.sender.small_segment_in_flight();
            self.sender.push_until.is_some() || !(nagle || self.is_corked())
        } else {
            // RFC 9293 §3.8.6.2.1: only a peer with a tiny buffer gets a segment cut to its window.
            whole_segments == 0 && len >= self.sender.max_window / 2
        };
        Some(if send_remainder { len } else { whole_segments }).filter(|&len| len > 0)
    }

    fn send_new(&mut self, now: u64, len: u32, emit: Emit) -> Result<(), DeviceFull> {
        let range = SeqRange { start: self.sender.nxt, end: self.sender.nxt + len };
        let mut segment = Outgoing { ect: self.ecn, ..self.data_segment(now, range) };
        if self.ecn && self.recovery.announce_reduction {
            segment.flags |= flag::CWR;
        }
        let segments = self.send(now, segment, emit)?;
        let was_empty = self.flight.is_empty();
        self.recovery.announce_reduction = false;
        self.flight.push(range, segments, now, false);
        self.sender.nxt = range.end;
        self.sender.push_until.take_if(|end| *end <= range.end);
        if len < segments * self.mss {
            self.sender.small_end = range.end;
        }
        self.timers.cork = NEVER;
        self.congestion.note_use(self.flight.count(Fate::InFlight), range.end);
        self.time_new_data(now, was_empty);
        Ok(())
    }

    #[inline(always)]
    fn bare_segment(&self, now: u64, seq: Seq) -> Outgoing<'static> {
        let (window, window_end) = self.receiver.offer(self.mss);
        Outgoing {
            seq,
            len: 0,
            segment_size: 0,
            ect: false,
            ack: self.receiver.nxt,
            flags: flag::ACK,
            window,
            window_end,
            stamp: self.clock.as_ref().map(|clock| clock.stamp(now)),
            sack: &[],
        }
    }

    fn data_segment(&self, now: u64, range: SeqRange) -> Outgoing<'static> {
        let mut segment = self.bare_segment(now, range.start);
        segment.len = range.len() as usize;
        if range.len() > self.mss {
            segment.segment_size = self.mss as u16;
        }
        if range.end == self.sender.write_end || range.len() != self.mss {
            segment.flags |= flag::PSH;
        }
        segment
    }

    /// Adds what the receiving side has to say, and emits. Returns the segments on the wire.
    fn send(&mut self, now: u64, segment: Outgoing, emit: Emit) -> Result<u32, DeviceFull> {
        let mut blocks = [SeqRange::default(); MAX_BLOCKS];
        // Beside a timestamp there is room for one block fewer.
        let blocks = &mut blocks[usize::from(self.clock.is_some())..];
        let mut count = 0;
        if self.sack && (self.reassembly.duplicate.is_some() || !self.out_of_order().is_empty()) {
            count = self.reassembly.report(blocks);
            // Full segments keep their size; the bare ACK before them made the report.
            if segment.len + sack_option_len(count) > self.mss as usize {
                count = 0;
            }
        }
        let sack = &blocks[..count];
        let flags = segment.flags | if self.echo_congestion { flag::ECE } else { 0 };
        if !emit(&Outgoing { flags, sack, ..segment }) {
            return Err(DeviceFull);
        }
        self.reassembly.duplicate = None;
        self.header_sent(segment.window_end);
        let len = segment.len as u32;
        let segments = len.div_ceil(self.mss);
        if len == 0 {
            self.totals.segs_out.tally(1);
        } else {
            self.payload_sent(now, len, segments);
            self.recovery.note_sent(segments);
        }
        Ok(segments)
    }

    #[inline(always)]
    fn header_sent(&mut self, window_end: Seq) {
        self.receiver.advertised(window_end);
        self.acks.ack_sent();
    }

    #[inline]
    fn payload_sent(&mut self, now: u64, len: u32, segments: u32) {
        self.sender.last_data = now;
        self.acks.data_sent(now);
        self.totals.bytes_sent.tally(len);
        self.totals.segs_out.tally(segments);
        self.totals.data_segs_out.tally(segments);
    }
}
