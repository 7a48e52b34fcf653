//! Enhanced multi-packet WQEs: one control segment and one Ethernet segment, and then an entry for
//! each frame (`mlx5e_sq_xmit_mpwqe` in Linux).
//!
//! Frames are added to an *open* WQE at the queue's head. Whatever else is to be posted closes it
//! first, as does the doorbell. The queue counts each frame as it would a WQE of its own, so
//! completions come as often as without this.

use std::ptr::NonNull;

use shunt_mlx5::wqe::{BLOCK, EthernetSegment, MAX_SEGMENTS, Opcode, SEGMENT};
use zerocopy::IntoBytes;

use super::{SendQueue, blocks_for};

/// Linux and DPDK both stop at the last whole block that a control segment can count.
const MOST_BLOCKS: u32 = (MAX_SEGMENTS * SEGMENT / BLOCK) as u32;
/// The control segment and the Ethernet segment.
const PREFIX: usize = 2 * SEGMENT;

/// A queue's use of multi-packet WQEs.
#[derive(Debug)]
pub(super) struct MultiPacket {
    is_allowed: bool,
    has_been_used: bool,
    /// Where the open WQE's next entry goes, and how many bytes it may yet take.
    next: NonNull<u8>,
    room: usize,
    /// The queue's `straight` blocks. The open WQE has them all, so the fast path of any other fails.
    /// It is 0 if none is open.
    blocks: u32,
}

impl MultiPacket {
    pub(super) fn new(is_allowed: bool) -> Self {
        Self { is_allowed, has_been_used: false, next: NonNull::dangling(), room: 0, blocks: 0 }
    }

    /// Drops the open WQE.
    pub(super) fn reset(&mut self) {
        (self.room, self.blocks) = (0, 0);
    }
}

impl SendQueue {
    /// Whether a frame that waits for a later doorbell should be added to a
    /// multi-packet WQE. The first of a batch is not, because it may be the only one.
    #[inline(always)]
    pub fn is_batching(&self) -> bool {
        self.multi_packet.is_allowed && self.head != self.rung
    }

    /// Adds a frame whose checksums the card fills in. `fill` writes the `len` bytes of its entry.
    /// If the frame must be left to [`post`](Self::post), it returns false.
    #[inline(always)]
    pub(in crate::direct) fn add_entry(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let padded = (len + (SEGMENT - 1)) & !(SEGMENT - 1);
        if self.until_signal == 1 || padded > self.multi_packet.room && !self.open_wqe(padded) {
            return false;
        }
        self.until_signal -= 1;
        let MultiPacket { next, room, .. } = &mut self.multi_packet;
        let place = *next;
        // SAFETY: the open WQE has that much room, which the card does not own.
        fill(unsafe {
            (*next, *room) = (place.add(padded), *room - padded);
            NonNull::slice_from_raw_parts(place, len).as_mut()
        });
        true
    }

    /// After a send error, does without them if there has been any. Nothing else shows that a card
    /// refuses them. Returns whether that is a change.
    pub fn distrust_multi_packet(&mut self) -> bool {
        let MultiPacket { is_allowed, has_been_used, .. } = &mut self.multi_packet;
        *has_been_used && std::mem::take(is_allowed)
    }

    /// Opens a WQE with room for `len` bytes, unless the ring's end or its tail is too near.
    #[cold]
    #[inline(never)]
    fn open_wqe(&mut self, len: usize) -> bool {
        self.close_wqe();
        let room = (self.straight.min(MOST_BLOCKS) as usize * BLOCK).saturating_sub(PREFIX);
        if room < len {
            return false;
        }
        // SAFETY: those blocks lie in a row in the ring.
        let next = unsafe { self.block(self.head).add(PREFIX) };
        let blocks = std::mem::take(&mut self.straight);
        self.multi_packet =
            MultiPacket { has_been_used: true, next, room, blocks, ..self.multi_packet };
        true
    }

    /// Closes the open WQE, if there is one.
    #[inline(always)]
    pub(super) fn close_wqe(&mut self) {
        if self.multi_packet.blocks != 0 {
            self.write_prefix();
        }
    }

    #[inline(never)]
    fn write_prefix(&mut self) {
        let place = self.block(self.head);
        let body_len = self.multi_packet.next.addr().get() - place.addr().get() - SEGMENT;
        (self.last, self.last_blocks) = (place, blocks_for(body_len));
        self.straight = self.multi_packet.blocks - self.last_blocks;
        self.multi_packet.reset();
        let mut segment = [0; SEGMENT];
        segment[..size_of::<EthernetSegment>()]
            .copy_from_slice(EthernetSegment::new(true, 0, 0).as_bytes());
        self.write(place, Opcode::MultiPacket, body_len, false, |body| {
            body.first_chunk_mut().into_iter().for_each(|start| *start = segment)
        });
    }
}
