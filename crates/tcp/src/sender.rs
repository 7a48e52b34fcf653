//! The send sequence space and the peer's window.

use std::collections::VecDeque;

use crate::{MAX_SCALE, MAX_WINDOW, Seq, SeqRange, Snapshot};

/// More than Linux's largest default send buffer holds. Further records may share segments.
const MAX_RECORD_ENDS: usize = 8192;

/// Whether the last write's partial segment waits for more bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum More {
    No,
    /// The write had `MSG_MORE`. As in Linux, the next acknowledgement ends the wait.
    Hinted,
    /// The rest of the same call is about to be written.
    Certain,
}

#[derive(Debug)]
pub(crate) struct Sender {
    pub(crate) una: Seq,
    pub(crate) nxt: Seq,
    pub(crate) write_end: Seq,
    pub(crate) window: u32,
    pub(crate) wl1: Seq,
    pub(crate) max_window: u32,
    pub(crate) scale: u8,
    pub(crate) buffer: u32,
    pub(crate) more: More,
    /// Where unsent writes with `MSG_EOR` end, in order. No new segment spans such a point.
    record_ends: VecDeque<Seq>,
    /// Bytes before this point leave even in a small segment.
    pub(crate) push_until: Option<Seq>,
    /// The end of the last segment that was not full.
    pub(crate) small_end: Seq,
    /// When payload last left.
    pub(crate) last_data: u64,
}

impl Sender {
    pub(crate) fn new(snapshot: &Snapshot, now: u64) -> Self {
        let una = snapshot.snd_una;
        let nxt = una + snapshot.snd_nxt.beyond(una).min(MAX_WINDOW);
        Sender {
            una,
            nxt,
            write_end: (una + snapshot.write_end.beyond(una).min(MAX_WINDOW)).later(nxt),
            window: snapshot.snd_wnd.min(MAX_WINDOW),
            wl1: snapshot.snd_wl1,
            max_window: snapshot.max_window.max(snapshot.snd_wnd).min(MAX_WINDOW),
            scale: snapshot.snd_wscale.min(MAX_SCALE),
            buffer: 0,
            more: More::No,
            record_ends: VecDeque::new(),
            push_until: None,
            small_end: una,
            last_data: now,
        }
    }

    #[inline]
    pub(crate) fn outstanding(&self) -> SeqRange {
        SeqRange { start: self.una, end: self.nxt }
    }

    #[inline]
    pub(crate) fn queued(&self) -> u32 {
        self.write_end - self.una
    }

    #[inline]
    pub(crate) fn unsent(&self) -> u32 {
        self.write_end - self.nxt
    }

    /// The unsent bytes that may share segments: those up to the end of the first record.
    pub(crate) fn unsent_in_record(&self) -> u32 {
        self.record_ends.front().map_or(self.unsent(), |&end| end - self.nxt)
    }

    pub(crate) fn has_record_ends(&self) -> bool {
        !self.record_ends.is_empty()
    }

    /// Ends a record at the last byte written, unless that has left.
    pub(crate) fn end_record(&mut self) {
        if self.unsent() > 0
            && self.record_ends.back() != Some(&self.write_end)
            && self.record_ends.len() < MAX_RECORD_ENDS
            && self.record_ends.try_reserve(1).is_ok()
        {
            self.record_ends.push_back(self.write_end);
        }
    }

    /// New bytes up to `end` have left.
    pub(crate) fn advance(&mut self, end: Seq) {
        self.nxt = end;
        self.push_until.take_if(|until| *until <= end);
        if self.record_ends.front() == Some(&end) {
            self.record_ends.pop_front();
        }
    }

    /// How many bytes from `seq` on the peer's window admits.
    #[inline]
    pub(crate) fn room_from(&self, seq: Seq) -> u32 {
        self.window.saturating_sub(seq - self.una)
    }

    /// Minshall's form of Nagle's algorithm waits only for a small segment.
    #[inline]
    pub(crate) fn small_segment_in_flight(&self) -> bool {
        self.nxt - self.small_end < self.nxt - self.una
    }

    #[inline]
    pub(crate) fn scaled(&self, field: u16) -> u32 {
        u32::from(field) << self.scale
    }

    /// Whether a segment's window is newer than the one in use (RFC 9293 §3.10.7.4).
    pub(crate) fn is_window_news(&self, seq: Seq, ack: Seq, field: u16) -> bool {
        let window = self.scaled(field);
        ack > self.una || seq > self.wl1 || seq == self.wl1 && (window > self.window || window == 0)
    }

    #[inline]
    pub(crate) fn set_window(&mut self, seq: Seq, field: u16) {
        self.wl1 = seq;
        self.window = self.scaled(field);
        self.max_window = self.max_window.max(self.window);
    }
}
