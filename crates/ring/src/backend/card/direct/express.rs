//! The short ways: a small frame sent in one step, and a frame looked at while it stays in place.

use std::ptr::NonNull;

use shunt_device::BufferPool;
use shunt_mlx5::wqe::DataSegment;
use shunt_qp_mgr::{PacketOptions, Tracking};
use shunt_sys::prefetch;

use super::DirectQueues;
use crate::backend::card::vlan;

impl DirectQueues {
    /// Posts a short frame and rings the doorbell. Returns false if it must take the general way.
    #[inline(always)]
    pub(crate) fn send_now(&mut self, headers: &[u8], payload: &[u8]) -> bool {
        let sent = self.is_quick(headers, payload)
            && (self.send.send_inline_quickly(headers, payload)
                || self.send_inline(headers, payload));
        if sent {
            self.counters.doorbells += 1;
        }
        sent
    }

    /// For the WQE that asks for a completion, and the first of a lap.
    #[cold]
    #[inline(never)]
    fn send_inline(&mut self, headers: &[u8], payload: &[u8]) -> bool {
        let options = PacketOptions { checksums: true, dummy: false };
        let tracking = Tracking { mark: self.buffers.send.mark(), signal: false };
        self.send.post_inline(headers, [payload, &[]], options, tracking).is_ok()
            && self.send.ring()
    }

    #[inline(always)]
    pub(super) fn is_quick(&self, headers: &[u8], payload: &[u8]) -> bool {
        headers.len() + payload.len() < self.quick_below.into()
    }

    /// Whether a frame has arrived with this many still before it.
    #[inline(always)]
    pub(crate) fn has_arrived(&self, ahead: u32) -> bool {
        self.received.peek(ahead).is_some()
    }

    /// When the next frame arrived, on the card's clock.
    #[inline(always)]
    pub(crate) fn next_ticks(&self) -> u64 {
        self.received.peek(0).map_or(0, |completion| completion.timestamp())
    }

    /// The next frame and its flow tag, if it is an Ethernet frame that the card vouches for.
    /// One with a VLAN tag loses its first four bytes in the tag's place.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<(&[u8], u32)> {
        let start = self.next_buffer();
        prefetch(start.as_ptr());
        let completion = self.received.peek(0)?;
        if completion.error().is_some() || !completion.checksums_verified() || self.peers.is_some()
        {
            return None;
        }
        let len = (completion.byte_count() as usize).min(self.buffers.receive.size());
        // SAFETY: the card is done with the buffer, and gets it back only after this borrow ends.
        let bytes = unsafe { NonNull::slice_from_raw_parts(start, len).as_ref() };
        Some((vlan::past_tag(bytes), completion.flow_tag()))
    }

    /// Moves past the frame that [`peek`](Self::peek) gave.
    #[inline(always)]
    pub(crate) fn skip(&mut self) {
        self.received.skip();
        self.receive.complete();
        self.counters.receive_completions += 1;
        if self.receive.outstanding() < self.refill_below {
            self.post_receives();
        }
    }

    pub(crate) fn receive_buffers(&self) -> &BufferPool {
        &self.buffers.receive
    }

    /// Takes the next frame's buffer out of the ring, and returns its address and its key.
    ///
    /// # Safety
    /// That frame has arrived. The spare is as long as the ring's own buffers, is registered under
    /// `key` for as long as the ring is used, and has no other user.
    pub(crate) unsafe fn exchange(&mut self, spare: usize, key: u32) -> (usize, u32) {
        let (old, len) = (self.receive.next_buffer(), self.buffers.receive.size() as u32);
        // SAFETY: the caller vouches for both.
        unsafe { self.receive.replace_next_buffer(DataSegment::new(spare as u64, len, key)) };
        old
    }
}
