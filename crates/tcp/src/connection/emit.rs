//! Building one segment, giving it to the caller, and accounting for it.

use super::Connection;
use crate::info::Tally;
use crate::outgoing::sack_option_len;
use crate::reassembly::MAX_BLOCKS;
use crate::segment::flag;
use crate::{Outgoing, Seq, SeqRange};

/// The device has no room. What was not sent is still owed.
pub(super) struct DeviceFull;

/// Takes a segment, or returns false if the device is full.
pub(super) type Emit<'a> = &'a mut dyn FnMut(&Outgoing) -> bool;

impl Connection {
    #[inline(always)]
    pub(super) fn bare_segment(&self, now: u64, seq: Seq) -> Outgoing<'static> {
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

    pub(super) fn data_segment(&self, now: u64, range: SeqRange) -> Outgoing<'static> {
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
    pub(super) fn send(
        &mut self,
        now: u64,
        segment: Outgoing,
        emit: Emit,
    ) -> Result<u32, DeviceFull> {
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
    pub(super) fn header_sent(&mut self, window_end: Seq) {
        self.receiver.advertised(window_end);
        self.acks.ack_sent();
    }

    #[inline]
    pub(super) fn payload_sent(&mut self, now: u64, len: u32, segments: u32) {
        self.sender.last_data = now;
        self.acks.data_sent(now);
        self.totals.bytes_sent.tally(len);
        self.totals.segs_out.tally(segments);
        self.totals.data_segs_out.tally(segments);
    }
}
