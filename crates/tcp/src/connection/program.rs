//! The program's side: writing, reading, readiness and options.

use super::Connection;
use crate::sender::More;
use crate::{MAX_WINDOW, NEVER, Options};

/// Linux checks `TCP_NOTSENT_LOWAT` only between buffers of about this size.
const WRITE_CHUNK: u32 = 64 * 1024;
/// What Linux's `tcp_sndbuf_expand` adds to a payload: room for headers and `skb_shared_info`.
const ALLOCATION_OVERHEAD: u32 = 640;
/// What it then adds for the `sk_buff` itself.
const SK_BUFF_LEN: u32 = 256;

impl Connection {
    /// How many bytes a write may add now.
    #[inline(always)]
    pub fn send_space(&self) -> usize {
        let free = self.sender.buffer.saturating_sub(self.sender.queued());
        let allowed = match self.options.notsent_lowat {
            None => free,
            Some(lowat) if self.sender.unsent() >= lowat.max(1) => 0,
            Some(lowat) => free.min((lowat - self.sender.unsent()).max(WRITE_CHUNK)),
        };
        allowed as usize
    }

    /// Whether `poll` reports `POLLOUT`: a third of the buffer is free, and little is unsent.
    #[inline(always)]
    pub fn writable(&self) -> bool {
        let queued = self.sender.queued();
        self.sender.buffer.saturating_sub(queued) >= (queued / 2).max(1)
            && self.options.notsent_lowat.is_none_or(|low| 2 * self.sender.unsent() < low.max(1))
    }

    /// The program put `len` bytes at [`write_end`](Self::write_end). `more` is `MSG_MORE`.
    #[inline]
    pub fn written(&mut self, len: usize, more: bool) {
        self.sender.write_end += len.min((MAX_WINDOW - self.sender.queued()) as usize) as u32;
        self.sender.more = if more { More::Hinted } else { More::No };
        self.may_send = true;
    }

    /// As [`written`](Self::written), when the rest of the same call is about to follow.
    #[inline]
    pub fn written_in_part(&mut self, len: usize) {
        self.written(len, false);
        self.sender.more = More::Certain;
    }

    /// The last write had `MSG_EOR`, so later bytes start a new segment. Calling it after
    /// [`transmit`](Self::transmit) spares the note for a record that has left at once.
    pub fn end_record(&mut self) {
        self.sender.end_record();
        self.predict();
    }

    /// Stops waiting for the bytes that `MSG_MORE` announced. Nagle's algorithm and a cork still
    /// apply. Clearing `TCP_CORK` does this even if it was not set.
    pub fn expect_no_more(&mut self) {
        if self.sender.more == More::Hinted {
            self.sender.more = More::No;
            self.may_send |= self.sender.unsent() > 0;
            if !self.options.cork {
                self.timers.cork = NEVER;
            }
        }
    }

    /// How many bytes wait at [`read_seq`](Self::read_seq).
    #[inline]
    pub fn readable(&self) -> usize {
        self.receiver.unread() as usize
    }

    /// Whether `poll` reports `POLLIN`: `SO_RCVLOWAT` is met, or the window is too small to meet it.
    #[inline(always)]
    pub fn read_ready(&self) -> bool {
        let unread = self.receiver.unread();
        unread > 0
            && (unread >= self.options.receive_lowat
                || self.receiver.window().max(self.receiver.justified_window(self.mss)) <= self.mss)
    }

    /// The program took `len` bytes from [`read_seq`](Self::read_seq).
    #[inline(always)]
    pub fn consumed(&mut self, len: usize) {
        self.receiver.read_seq += len.min(self.readable()) as u32;
        if self.receiver.tuning_is_due() {
            self.tune_receive_buffer();
        }
        if self.receiver.unread() == 0 {
            self.acks.drained();
        }
        if self.receiver.nxt - self.receiver.wup > self.mss || self.receiver.update_is_due(self.mss)
        {
            self.acks.due = true;
        }
    }

    #[cold]
    fn tune_receive_buffer(&mut self) {
        let limit = self.options.receive_buffer;
        let buffer = self.receiver.tuned_buffer(limit, self.acks.last_data, self.rtt.smoothed());
        self.receiver.resize(buffer, &self.options);
    }

    /// Keeps room for two congestion windows, at the price that Linux charges for a segment.
    pub(super) fn tune_send_buffer(&mut self) {
        let per_segment = (self.mss + ALLOCATION_OVERHEAD).next_power_of_two() + SK_BUFF_LEN;
        let wanted = 2 * u64::from(self.congestion.cwnd()) * u64::from(per_segment);
        self.sender.buffer = self.options.send_buffer.grow(self.sender.buffer, wanted);
    }

    /// `SO_SNDBUF`, as autotuning has left it.
    #[inline]
    pub fn send_buffer(&self) -> u32 {
        self.sender.buffer
    }

    /// `SO_RCVBUF`, as autotuning has left it.
    #[inline]
    pub fn receive_buffer(&self) -> u32 {
        self.receiver.buffer
    }

    /// The options as last set.
    #[inline]
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Applies changed options. Removing the cork or setting `nodelay` releases what was held.
    pub fn set_options(&mut self, options: &Options) {
        let old = std::mem::replace(&mut self.options, *options);
        if old.cork && !options.cork || options.nodelay && !old.nodelay {
            self.push();
        }
        if old.keepalive != options.keepalive {
            let first_probe = |idle| self.timers.last_heard.saturating_add(idle);
            self.timers.keepalive = options.keepalive.map_or(NEVER, |it| first_probe(it.idle));
        }
        self.congestion.algorithm = options.congestion;
        self.sender.buffer = options.send_buffer.replace(self.sender.buffer);
        let buffer = options.receive_buffer.replace(self.receiver.buffer);
        let for_lowat = 2 * u64::from(options.receive_lowat);
        self.receiver.resize(options.receive_buffer.grow(buffer, for_lowat), options);
        self.may_send |= self.sender.unsent() > 0;
    }

    /// Lets everything written so far leave, whatever holds small segments back. Setting
    /// `TCP_NODELAY` does this even if it was set already.
    pub fn push(&mut self) {
        if self.sender.unsent() > 0 {
            self.sender.push_until = Some(self.sender.write_end);
            self.may_send = true;
            self.predictable = false;
        }
    }

    /// Sets `TCP_QUICKACK`. As in Linux, later traffic changes it again.
    pub fn quick_ack(&mut self, quick: bool) {
        self.acks.set_quick(quick);
    }

    /// Reads `TCP_QUICKACK`.
    pub fn is_quick_ack(&self) -> bool {
        !self.acks.ping_pong
    }
}
