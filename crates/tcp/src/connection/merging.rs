//! Taking consecutive segments as one, as Linux's GRO does.
//!
//! The segments of a burst differ only in their sequence numbers. So each is compared with the
//! header that the connection expects, and the connection's state changes once for all of them.

use super::Connection;
use crate::Seq;
use crate::info::Tally;
use crate::segment::{HEADER_LEN, TIMESTAMP_LEN, TIMESTAMP_PREFIX, flag};

/// The PSH flag, among the header's third and fourth words.
const PUSH: u64 = u64::from_ne_bytes([0, 0, 0, 0, 0, flag::PSH as u8, 0, 0]);

/// Segments in order that bring data, and say nothing new about what was sent.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// The acknowledgement, the header's length, the flags with PSH, and the window, as on the wire.
    expected: u64,
    /// The oldest timestamp that is acceptable, if the connection has them.
    oldest_stamp: Option<Seq>,
    /// Where the latest segment starts and ends.
    latest: Seq,
    end: Seq,
    room: usize,
    segments: u32,
}

impl Run {
    /// The payload of a segment, if that continues the run and fits its room.
    #[inline(always)]
    pub fn payload_of<'a>(&self, segment: &'a [u8]) -> Option<&'a [u8]> {
        let word = |bytes: &[u8]| bytes.first_chunk().map(|it| Seq(u32::from_be_bytes(*it)));
        let (header, mut payload) = segment.split_first_chunk::<HEADER_LEN>()?;
        if let Some(oldest) = self.oldest_stamp {
            let (option, rest) = payload.split_first_chunk::<TIMESTAMP_LEN>()?;
            (option[..4] == TIMESTAMP_PREFIX && word(&option[4..])? >= oldest).then_some(())?;
            payload = rest;
        }
        let is_next = word(&header[4..])? == self.end
            && u64::from_ne_bytes(*header[8..].first_chunk()?) | PUSH == self.expected
            && (1..=self.room).contains(&payload.len());
        is_next.then_some(payload)
    }

    /// The caller has kept the `len` bytes that [`payload_of`](Self::payload_of) gave it.
    #[inline(always)]
    pub fn extend(&mut self, len: usize) {
        (self.latest, self.end) = (self.end, self.end + len as u32);
        self.room -= len;
        self.segments += 1;
    }

    /// Where the next segment's payload belongs.
    #[inline(always)]
    pub fn end(&self) -> Seq {
        self.end
    }

    /// How many segments it has.
    #[inline(always)]
    pub fn segments(&self) -> usize {
        self.segments as usize
    }
}

impl Connection {
    /// An empty run of up to `room` bytes, if header prediction applies. The first segment after an
    /// acknowledgement cannot be part of one, because its timestamp must be echoed.
    #[inline]
    pub fn begin_run(&self, room: usize) -> Option<Run> {
        let (sender, receiver) = (&self.sender, &self.receiver);
        let window = (sender.window >> sender.scale) as u16;
        if !self.predictable
            || receiver.wup == receiver.nxt
            || sender.scaled(window) != sender.window
        {
            return None;
        }
        let header_len = HEADER_LEN + if self.clock.is_some() { TIMESTAMP_LEN } else { 0 };
        let flags = (header_len as u16 / 4) << 12 | flag::ACK | flag::PSH;
        let words = u64::from(sender.una.0) << 32 | u64::from(flags) << 16 | u64::from(window);
        Some(Run {
            expected: words.to_be(),
            oldest_stamp: self.clock.as_ref().map(|clock| Seq(clock.recent())),
            latest: receiver.nxt,
            end: receiver.nxt,
            room: room.min(receiver.window() as usize),
            segments: 0,
        })
    }

    /// Takes in a run that has segments, and returns its length. Nothing may have changed the
    /// connection since it began.
    #[inline]
    pub fn receive_run(&mut self, now: u64, run: &Run) -> usize {
        let len = run.end - self.receiver.nxt;
        self.totals.segs_in.tally(run.segments);
        self.totals.data_segs_in.tally(run.segments);
        self.timers.last_heard = now;
        self.sender.wl1 = run.latest;
        self.acks.data_received(now, self.rtt.rto(), run.segments.min(u8::MAX.into()) as u8);
        self.advance_receiver(run.end);
        len as usize
    }
}
