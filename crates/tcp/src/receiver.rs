//! The receive sequence space: the window to offer, and the size of the buffer behind it.

use crate::{BufferLimit, MAX_SCALE, MAX_WINDOW, MILLISECOND, Options, Seq, Snapshot};

#[derive(Debug)]
pub(crate) struct Receiver {
    pub(crate) read_seq: Seq,
    pub(crate) nxt: Seq,
    /// The last acknowledgement sent.
    pub(crate) wup: Seq,
    /// One past the highest byte that the peer was ever invited to send.
    pub(crate) edge: Seq,
    pub(crate) scale: u8,
    pub(crate) buffer: u32,
    /// The largest window to offer: a multiple of the scale, within the capacity.
    pub(crate) clamp: u32,
    /// The round trip as timestamp echoes show it, or zero.
    pub(crate) rtt: u64,
    last_echo: u32,
    /// Where and when the current measurement of the reader's pace began.
    measured_from: (Seq, u64),
}

impl Receiver {
    pub(crate) fn new(snapshot: &Snapshot, now: u64) -> Self {
        let nxt = snapshot.rcv_nxt;
        let read_seq = nxt - nxt.beyond(snapshot.read_seq).min(MAX_WINDOW);
        let wup = nxt - nxt.beyond(snapshot.rcv_wup).min(MAX_WINDOW);
        Receiver {
            read_seq,
            nxt,
            wup,
            edge: (wup + snapshot.rcv_wnd.min(MAX_WINDOW)).later(nxt),
            scale: snapshot.rcv_wscale.min(MAX_SCALE),
            buffer: 0,
            clamp: 0,
            rtt: 0,
            last_echo: 0,
            measured_from: (read_seq, now),
        }
    }

    pub(crate) fn resize(&mut self, buffer: u32, options: &Options) {
        self.buffer = buffer;
        let unit = 1 << self.scale;
        let wanted = options.window_clamp.unwrap_or(u32::MAX).min(self.capacity());
        self.clamp = wanted.clamp(unit, u32::from(u16::MAX) << self.scale) / unit * unit;
    }

    /// The part of the buffer that is offered to the peer. The kernel needs the other half for its
    /// overhead when it takes the connection back.
    #[inline]
    fn capacity(&self) -> u32 {
        (self.buffer / 2).max(1 << self.scale)
    }

    #[inline]
    pub(crate) fn unread(&self) -> u32 {
        self.nxt - self.read_seq
    }

    /// What is left of the window already offered.
    #[inline]
    pub(crate) fn window(&self) -> u32 {
        self.edge - self.nxt
    }

    /// The window that free space justifies. A sliver counts as none (RFC 9293 §3.8.6.2.2).
    #[inline(always)]
    pub(crate) fn justified_window(&self, mss: u32) -> u32 {
        if self.unread() == 0 {
            return self.clamp;
        }
        let capacity = self.capacity();
        let free = capacity.saturating_sub(self.unread());
        if free < capacity / 2 && free < mss.max(capacity / 16) {
            return 0;
        }
        free.min(self.clamp) >> self.scale << self.scale
    }

    /// The header's window field, and where the edge is once that has been sent.
    #[inline(always)]
    pub(crate) fn offer(&self, mss: u32) -> (u16, Seq) {
        let justified = self.justified_window(mss);
        if justified >= self.window() {
            ((justified >> self.scale) as u16, self.nxt + justified)
        } else {
            let field = self.held_field();
            (field, self.nxt + self.window().max(u32::from(field) << self.scale))
        }
    }

    /// The field that keeps the edge where it is. Rounding up to the scale lets the edge creep, so
    /// at the buffer's end it rounds down; bytes up to the edge are still taken (RFC 7323 §2.4).
    fn held_field(&self) -> u16 {
        let up = self.window().div_ceil(1 << self.scale);
        let fits = self.unread().saturating_add(up << self.scale) <= self.buffer;
        let field = if fits { up } else { self.window() >> self.scale };
        field.min(u16::MAX.into()) as u16
    }

    #[inline]
    pub(crate) fn advertised(&mut self, edge: Seq) {
        (self.wup, self.edge) = (self.nxt, edge);
    }

    /// Whether reading has at least doubled a window that was getting small.
    #[inline]
    pub(crate) fn update_is_due(&self, mss: u32) -> bool {
        self.window() <= self.clamp / 2 && self.justified_window(mss) >= (2 * self.window()).max(1)
    }

    /// Takes the first sample of the round trip that each echoed timestamp gives.
    pub(crate) fn sample_rtt(&mut self, echo: u32, rtt: impl FnOnce() -> Option<u64>) {
        if std::mem::replace(&mut self.last_echo, echo) != echo
            && let Some(rtt) = rtt()
        {
            // A pause at the sender lengthens a sample, but nothing shortens one.
            self.rtt = if self.rtt == 0 { rtt } else { rtt.min((7 * self.rtt + rtt) / 8) };
        }
    }

    #[inline]
    pub(crate) fn tuning_is_due(&self) -> bool {
        self.read_seq - self.measured_from.0 > self.buffer / 4
    }

    /// The buffer that lets the sender double its rate twice before the next measurement.
    pub(crate) fn tuned_buffer(&mut self, limit: BufferLimit, now: u64, sender_rtt: u64) -> u32 {
        // Timestamps cannot time a round trip within their own tick. Taking it for a whole one lets
        // a backlog build that no cache holds; a quarter still lets the sender keep its rate.
        let rtt = if self.rtt > MILLISECOND { self.rtt } else { sender_rtt.max(MILLISECOND / 4) };
        let (from, since) = self.measured_from;
        let elapsed = now.saturating_sub(since);
        if elapsed < MILLISECOND && rtt <= MILLISECOND {
            return self.buffer;
        }
        // A backlog that is read at once counts in full. `now` is when data last came, so waiting
        // for the round trip to end would charge it with the pause in which the window was closed.
        let read_per_round_trip = u64::from(self.read_seq - from) * rtt / elapsed.max(rtt);
        if elapsed >= rtt {
            self.measured_from = (self.read_seq, now);
        }
        let window = 4 * read_per_round_trip;
        // Only half of the buffer is offered as window.
        limit.grow(self.buffer, 2 * window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buffer_follows_a_round_trip_that_is_shorter_than_a_timestamps_tick() {
        let buffer_at_a_megabyte_a_tick = |by_timestamps, sender_rtt| {
            let mut receiver = Receiver::new(&Snapshot::default(), 0);
            (receiver.rtt, receiver.read_seq) = (by_timestamps, receiver.read_seq + 1_000_000);
            let limit = BufferLimit { size: 0, locked: false, max: 32 << 20 };
            receiver.tuned_buffer(limit, MILLISECOND, sender_rtt)
        };

        assert_eq!(buffer_at_a_megabyte_a_tick(MILLISECOND, 20), 2_000_000);
        assert_eq!(buffer_at_a_megabyte_a_tick(0, 500), 4_000_000);
        assert_eq!(buffer_at_a_megabyte_a_tick(MILLISECOND, MILLISECOND), 8_000_000);
    }
}
