//! Memory that a socket lends to the program, with a message in it, until the program frees it.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use shunt_device::Kept;

use crate::HashMap;

/// The room for one message, which any datagram fits.
pub const LONGEST_LOAN: usize = 1 << 16;
/// Messages lie back to back in a block, each on its own cache lines.
const BLOCK_LEN: usize = 4 * LONGEST_LOAN;
const ALIGNMENT: usize = 64;
const MOST_BLOCKS: usize = 64;

/// The memory is held by a raw pointer, because the program and the kernel use it with no lock.
struct Block {
    memory: NonNull<[MaybeUninit<u8>]>,
    used: usize,
    loans: u32,
    /// A receive call is filling the room after `used`.
    reserved: bool,
}

// SAFETY: a block owns its memory, which belongs to no thread.
unsafe impl Send for Block {}

impl Block {
    fn new() -> Self {
        let memory = NonNull::from(Box::leak(Box::new_uninit_slice(BLOCK_LEN)));
        Self { memory, used: 0, loans: 0, reserved: false }
    }

    fn room(&self) -> *mut u8 {
        self.memory.as_ptr().cast::<u8>().wrapping_add(self.used)
    }

    fn rewind_if_idle(&mut self) {
        if self.loans == 0 && !self.reserved {
            self.used = 0;
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A call that is blocked on a closed socket may still write there.
        if !self.reserved {
            // SAFETY: it came from `Box::leak`, and a socket's loans end when it closes.
            drop(unsafe { Box::from_raw(self.memory.as_ptr()) });
        }
    }
}

/// One socket's loans. Each is known by its address.
#[derive(Default)]
pub struct LentBuffers {
    blocks: Vec<Block>,
    block_of: HashMap<usize, usize>,
    /// The messages that lie in a card's buffers.
    in_place: HashMap<usize, Kept>,
    /// Those that were lent there before they were received.
    shared: HashMap<usize, Arc<Kept>>,
}

impl LentBuffers {
    /// [`LONGEST_LOAN`] bytes to receive into, unless too much is on loan.
    pub fn reserve(&mut self) -> Option<*mut u8> {
        let has_room = |block: &Block| !block.reserved && block.used + LONGEST_LOAN <= BLOCK_LEN;
        let index = self.blocks.iter().position(has_room).unwrap_or(self.blocks.len());
        if index == self.blocks.len() && index < MOST_BLOCKS {
            self.blocks.push(Block::new());
        }
        let block = self.blocks.get_mut(index)?;
        block.reserved = true;
        Some(block.room())
    }

    /// Ends a reservation, and lends its first `len` bytes if that is given.
    pub fn settle(&mut self, room: *mut u8, len: Option<usize>) {
        let is_it = |block: &Block| block.reserved && block.room() == room;
        let Some(index) = self.blocks.iter().position(is_it) else { return };
        let block = &mut self.blocks[index];
        block.reserved = false;
        if let Some(len) = len {
            block.used += len.clamp(1, LONGEST_LOAN).next_multiple_of(ALIGNMENT);
            block.loans += 1;
            self.block_of.insert(room.addr(), index);
        }
        block.rewind_if_idle();
    }

    pub(super) fn keep(&mut self, address: *mut u8, buffer: Kept) {
        self.in_place.insert(address.addr(), buffer);
    }

    pub(super) fn share(&mut self, address: *mut u8, buffer: Arc<Kept>) {
        self.shared.insert(address.addr(), buffer);
    }

    /// Takes over the loan of a card's buffer, which may then outlast the socket.
    pub fn detach(&mut self, address: *mut u8) -> Option<Kept> {
        self.in_place.remove(&address.addr())
    }

    /// Ends a loan. Returns false if there is none at `address`.
    pub fn free(&mut self, address: *mut u8) -> bool {
        let Some(index) = self.block_of.remove(&address.addr()) else {
            return self.detach(address).is_some() || self.shared.remove(&address.addr()).is_some();
        };
        self.blocks[index].loans -= 1;
        self.blocks[index].rewind_if_idle();
        true
    }

    pub(super) fn count(&self) -> usize {
        self.block_of.len() + self.in_place.len() + self.shared.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lend(loans: &mut LentBuffers, len: usize) -> Option<*mut u8> {
        loans.reserve().inspect(|&room| loans.settle(room, Some(len)))
    }

    #[test]
    fn loans_are_bounded_and_come_back() {
        let mut loans = LentBuffers::default();
        let lent: Vec<_> = std::iter::from_fn(|| lend(&mut loans, LONGEST_LOAN)).collect();
        assert_eq!(lent.len() * LONGEST_LOAN, 16 << 20);
        assert!(lent.iter().all(|&loan| loans.free(loan)));
        assert!(!loans.free(lent[0]));
        assert_eq!(lend(&mut loans, 0), Some(lent[0]));
    }

    proptest! {
        #[test]
        fn no_two_loans_or_reservations_overlap(
            steps in prop::collection::vec((0..3, prop_oneof![0..100_usize, 0..=LONGEST_LOAN]), 0..100),
        ) {
            let (mut loans, mut reserved, mut lent) = (LentBuffers::default(), Vec::new(), Vec::new());
            for (action, number) in steps {
                match action {
                    0 => reserved.extend(loans.reserve()),
                    1 if !reserved.is_empty() => {
                        let room = reserved.remove(number % reserved.len());
                        loans.settle(room, Some(number));
                        lent.push((room, number.max(1)));
                    }
                    _ if !lent.is_empty() => prop_assert!(loans.free(lent.remove(number % lent.len()).0)),
                    _ => {}
                }
                let mut all: Vec<_> = reserved.iter().map(|&room| (room, LONGEST_LOAN)).chain(lent.clone()).collect();
                all.sort();
                prop_assert!(all.windows(2).all(|pair| pair[0].0.addr() + pair[0].1 <= pair[1].0.addr()));
            }
            reserved.into_iter().for_each(|room| loans.settle(room, None));
        }
    }
}
