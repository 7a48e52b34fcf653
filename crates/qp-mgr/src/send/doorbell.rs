//! Telling the card about posted WQEs: first the doorbell record, then the register.

use std::ptr::NonNull;

use shunt_mlx5::barrier;
use shunt_mlx5::wqe::COUNTER_MASK;

use super::SendQueue;

impl SendQueue {
    /// Tells the card about every WQE posted since the last call. Returns whether there was any.
    #[inline(always)]
    pub fn ring(&mut self) -> bool {
        let blocks = self.publish();
        if blocks == 0 {
            return false;
        }
        if blocks == self.last_blocks {
            self.announce_alone(self.last, blocks);
        } else {
            self.register.ring(head_of(self.last));
        }
        true
    }

    /// Writes to the register for the only new WQE, which lies at `wqe` in one piece.
    #[inline(always)]
    pub(super) fn announce_alone(&mut self, wqe: NonNull<u8>, blocks: u32) {
        if blocks <= self.blueflame_blocks {
            // SAFETY: the WQE is whole and aligned, and short enough.
            unsafe { self.register.push(wqe, blocks as usize) };
        } else {
            self.register.ring(head_of(wqe));
        }
    }

    /// As [`ring`](Self::ring), for a register that is mapped uncached.
    #[inline]
    pub fn ring_uncached(&mut self) -> bool {
        let any = self.publish() != 0;
        if any {
            self.register.ring_uncached(head_of(self.last));
        }
        any
    }

    /// Brings the doorbell record up to date, and returns how many blocks are new to the card.
    #[inline(always)]
    fn publish(&mut self) -> u32 {
        let blocks = self.head.wrapping_sub(self.rung);
        if blocks != 0 {
            self.rung = self.head;
            self.store_record(self.head);
        }
        blocks
    }

    #[inline(always)]
    pub(super) fn store_record(&mut self, head: u32) {
        barrier::to_device();
        self.record.store(head & COUNTER_MASK);
    }
}

/// The first 8 bytes of one of the queue's WQEs.
#[inline(always)]
fn head_of(wqe: NonNull<u8>) -> u64 {
    // SAFETY: a WQE is aligned and longer than 8 bytes.
    unsafe { wqe.cast().read() }
}
