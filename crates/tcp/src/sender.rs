//! The send sequence space and the peer's window.

use crate::{MAX_SCALE, MAX_WINDOW, Seq, SeqRange, Snapshot};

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
    /// The last write had `MSG_MORE`.
    pub(crate) more: bool,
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
            more: false,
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
