//! The short way to post: an unsignalled WQE, in one piece, into room that is known to be free.
//!
//! Each step either posts what [`SendQueue::post`] would have, or posts nothing.

use std::ptr::NonNull;

use shunt_mlx5::wqe::{ControlSegment, EthernetSegment, Opcode, SEGMENT};

use super::{LONGEST_BODY, SendQueue, blocks_for, segments_for};

/// How every unsignalled inline frame's WQE starts. Copying it is quicker than composing it.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub(super) struct Preamble {
    control: ControlSegment,
    ethernet: EthernetSegment,
    /// Where the frame starts.
    _inline: [u8; 2],
}

impl Preamble {
    pub(super) fn new(queue: u32) -> Self {
        Self {
            control: ControlSegment::new(Opcode::Send, 0, queue, 0, false),
            ethernet: EthernetSegment::with_min_header(true),
            _inline: [0; 2],
        }
    }
}

impl SendQueue {
    /// As [`post`](Self::post) in the usual case: unsignalled, in one piece, and with room known to
    /// be free. In any other it does nothing and returns false. It makes no call.
    #[inline(always)]
    pub fn post_quickly(
        &mut self,
        opcode: Opcode,
        body_len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if !self.take_straight(body_len) {
            return false;
        }
        self.write(self.block(self.head), opcode, body_len, false, fill);
        true
    }

    /// As [`post_quickly`](Self::post_quickly) and then [`ring`](Self::ring), unless other WQEs
    /// wait for the doorbell. The WQE starts with the [`Preamble`], whose end `fill` finds in place.
    #[inline(always)]
    pub(crate) fn send_quickly(&mut self, body_len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let first = self.head;
        if first != self.rung || !self.take_straight(body_len) {
            return false;
        }
        let (place, blocks) = (self.block(first), blocks_for(body_len));
        let head = first.wrapping_add(blocks);
        (self.head, self.rung) = (head, head);
        // SAFETY: the blocks are free, in a row and aligned, and one holds a preamble.
        fill(unsafe {
            place.cast().write(self.preamble);
            place.cast::<Preamble>().as_mut().control.place(first as u16, segments_for(body_len));
            NonNull::slice_from_raw_parts(place.add(SEGMENT), body_len).as_mut()
        });
        self.store_record(head);
        self.announce_alone(place, blocks);
        true
    }

    /// Reserves blocks in a row for an unsignalled WQE, if that is possible.
    ///
    /// Each count is lowered first and put right if need be, which takes two instructions.
    #[inline(always)]
    fn take_straight(&mut self, body_len: usize) -> bool {
        if body_len > LONGEST_BODY {
            return false;
        }
        let too_few;
        (self.straight, too_few) = self.straight.overflowing_sub(blocks_for(body_len));
        if too_few {
            self.forget_straight(0);
            return false;
        }
        self.until_signal -= 1;
        if self.until_signal == 0 {
            self.forget_straight(1);
            return false;
        }
        true
    }

    /// Leaves the next WQE to [`post`](Self::post), and gives back `unposted` turns to signal.
    #[cold]
    #[inline(never)]
    fn forget_straight(&mut self, unposted: u32) {
        self.straight = 0;
        self.until_signal += unposted;
    }
}
