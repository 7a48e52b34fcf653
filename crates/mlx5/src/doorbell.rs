//! Doorbell records, which the card reads from memory, and registers, which the processor writes.

use core::ptr::NonNull;

use crate::barrier;
use crate::cqe::INDEX_MASK;
use crate::wqe::BLOCK;

/// One word of a doorbell record.
#[derive(Debug)]
pub struct Record(NonNull<u32>);

impl Record {
    /// The word of a queue pair's record that counts receive WQEs.
    pub const RECEIVE: usize = 0;
    /// The word of a queue pair's record that counts send blocks.
    pub const SEND: usize = 1;
    /// The word of a completion queue's record that counts consumed entries.
    pub const CONSUMED: usize = 0;
    /// The word of a completion queue's record that holds the last request for an event.
    pub const ARM: usize = 1;

    /// # Safety
    /// `record` is two aligned words that stay mapped while this is used, and `word` is 0 or 1.
    pub unsafe fn new(record: NonNull<u32>, word: usize) -> Self {
        // SAFETY: the word lies within the record.
        Self(unsafe { record.add(word) })
    }

    /// Publishes `value` in one store.
    #[inline(always)]
    pub fn store(&mut self, value: u32) {
        // SAFETY: `new`'s contract.
        unsafe { self.0.write_volatile(value.to_be()) }
    }
}

/// A send queue's doorbell register: two halves, used in turn.
#[derive(Debug)]
pub struct SendRegister {
    base: NonNull<u8>,
    half: usize,
    offset: usize,
}

impl SendRegister {
    /// The longest WQE that [`push`](Self::push) takes, which fills any present card's buffer.
    pub const MOST_BLOCKS: usize = 4;

    /// `half` is the size of a BlueFlame buffer, or 0 if there is none.
    ///
    /// # Safety
    /// `base` is aligned to a block, and writable for `2 * half` bytes (at least 8) while it is
    /// used: by this value alone, unless `half` is 0. `half` is a whole number of blocks.
    pub unsafe fn new(base: NonNull<u8>, half: usize) -> Self {
        Self { base, half, offset: 0 }
    }

    /// Makes the card fetch WQEs, given the first 8 bytes of the last one.
    #[inline(always)]
    pub fn ring(&mut self, head: u64) {
        barrier::flush_stores();
        // SAFETY: `offset` is 0 or `half`, within `new`'s contract.
        unsafe { self.base.add(self.offset).cast::<u64>().write_volatile(head) };
        self.finish();
    }

    /// As [`ring`](Self::ring) for a register that is mapped uncached, and so needs no flush.
    #[inline(always)]
    pub fn ring_uncached(&mut self, head: u64) {
        barrier::to_device();
        // SAFETY: `new`'s contract.
        unsafe { self.base.cast::<u64>().write_volatile(head) };
    }

    /// Hands the card a whole WQE (BlueFlame), which saves it a read across the bus.
    ///
    /// # Safety
    /// `wqe` is aligned to a block and readable for `blocks`: at least one, and no more than
    /// fit a half or [`MOST_BLOCKS`](Self::MOST_BLOCKS).
    #[inline(always)]
    pub unsafe fn push(&mut self, wqe: NonNull<u8>, blocks: usize) {
        barrier::flush_stores();
        // SAFETY: both ranges are aligned and long enough, by this contract and `new`'s.
        unsafe {
            let to = self.base.add(self.offset);
            for block in 0..Self::MOST_BLOCKS {
                copy_block(wqe.add(block * BLOCK), to.add(block * BLOCK));
                if block + 1 == blocks {
                    break;
                }
            }
        }
        self.finish();
    }

    #[inline(always)]
    fn finish(&mut self) {
        barrier::flush_stores();
        self.offset ^= self.half;
    }
}

/// Copies a block to a register. The card needs whole blocks in ascending order.
///
/// # Safety
/// Both are aligned to a block and valid for one.
#[inline(always)]
unsafe fn copy_block(from: NonNull<u8>, to: NonNull<u8>) {
    #[cfg(target_arch = "x86_64")]
    for index in 0..BLOCK / 16 {
        use core::arch::x86_64::__m128i;
        // SAFETY: this function's contract.
        unsafe {
            to.cast::<__m128i>().add(index).write_volatile(from.cast::<__m128i>().add(index).read())
        };
    }
    // Arm processors combine one store of 64 bytes far more reliably than four of 16.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: this function's contract.
    unsafe {
        core::arch::asm!(
            "ld4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{from}]",
            "st4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{to}]",
            from = in(reg) from.as_ptr(),
            to = in(reg) to.as_ptr(),
            out("v0") _, out("v1") _, out("v2") _, out("v3") _,
            options(nostack, preserves_flags),
        );
    }
}

/// The register through which a completion queue asks for an event.
#[derive(Debug)]
pub struct ArmRegister(NonNull<u64>);

impl ArmRegister {
    const OFFSET: usize = 0x20;

    /// # Safety
    /// `page` is a doorbell page (UAR) that stays mapped while this is used.
    pub unsafe fn new(page: NonNull<u8>) -> Self {
        // SAFETY: the register lies within the page.
        Self(unsafe { page.add(Self::OFFSET) }.cast())
    }

    /// Asks for one event when `queue` has an entry beyond `consumed`. `events` counts those read.
    pub fn arm(&mut self, record: &mut Record, queue: u32, events: u32, consumed: u32) {
        let request = (events & 3) << 28 | consumed & INDEX_MASK;
        record.store(request);
        barrier::flush_stores();
        // SAFETY: `new`'s contract.
        unsafe { self.0.write_volatile((u64::from(request) << 32 | u64::from(queue)).to_be()) };
        barrier::flush_stores();
    }
}
