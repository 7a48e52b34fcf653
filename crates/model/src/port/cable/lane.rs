//! One direction of a cable, as it lies in shared memory.
//!
//! The far end is not trusted with this process's memory: every index and length is bounded.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::config::{FRAME_OVERHEAD, LARGEST_MTU};
use crate::flow::Flow;
use crate::port::Digest;

pub(super) const SLOTS: u32 = 512;
const BUCKETS: usize = 4096;
/// The frame's bytes that share a cache line with the stamp.
const FIRST_LINE: usize = 48;

/// In `state`: the receiver wants to be woken.
pub(super) const SLEEPING: u64 = 1 << 32;
/// In `state`: counts withdrawals, so that a claim based on an older table fails.
const GENERATION: u64 = 1 << 33;
const STAMPED: u64 = 1 << 31;
const LEN_BITS: u32 = 14;

/// Keeps a value away from its neighbours' cache lines, and from the lines prefetched with them.
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub(super) T);

#[repr(C, align(128))]
struct Slot {
    /// The frame's sequence number, flags and length. It is written last.
    stamp: AtomicU64,
    fingerprint: AtomicU64,
    frame: UnsafeCell<[u8; LARGEST_MTU + FRAME_OVERHEAD]>,
}

impl Slot {
    /// Prefetches the two cache lines after the stamp's, so that a short frame costs one miss and
    /// not two.
    #[inline]
    fn prefetch(&self) {
        for line in [1, 2] {
            shunt_sys::prefetch(std::ptr::from_ref(self).cast::<u8>().wrapping_add(line * 64));
        }
    }
}

#[repr(C)]
pub(super) struct Lane {
    /// How many slots the sender has claimed, in the low 32 bits.
    pub(super) state: Apart<AtomicU64>,
    /// How many the receiver has finished with.
    pub(super) consumed: Apart<AtomicU32>,
    /// Fingerprints of the flows that the receiver steers; 0 is vacant.
    flows: [[AtomicU64; 8]; BUCKETS],
    slots: [Slot; SLOTS as usize],
}

impl Lane {
    #[inline]
    pub(super) fn claimed(&self) -> u32 {
        self.state.0.load(Acquire) as u32
    }

    #[inline]
    pub(super) fn steers(&self, fingerprint: u64) -> bool {
        self.bucket(fingerprint).iter().any(|entry| entry.load(Relaxed) == fingerprint)
    }

    /// Adds a flow. If its bucket is full, the flow stays on the kernel interface.
    pub(super) fn announce(&self, flow: Flow) {
        let fingerprint = flow.fingerprint();
        if let Some(vacant) = self.bucket(fingerprint).iter().find(|entry| entry.load(Relaxed) == 0)
        {
            vacant.store(fingerprint, Release);
        }
    }

    /// Removes a flow, and returns the count of slots claimed while it was there.
    pub(super) fn withdraw(&self, flow: Flow) -> u32 {
        let fingerprint = flow.fingerprint();
        if let Some(entry) =
            self.bucket(fingerprint).iter().find(|entry| entry.load(Relaxed) == fingerprint)
        {
            entry.store(0, Relaxed);
        }
        self.state.0.fetch_add(GENERATION, SeqCst) as u32
    }

    /// Removes every flow, and returns the count of slots claimed.
    pub(super) fn withdraw_all(&self) -> u32 {
        let in_use = self.flows.as_flattened().iter().filter(|entry| entry.load(Relaxed) != 0);
        in_use.for_each(|entry| entry.store(0, Relaxed));
        self.state.0.fetch_add(GENERATION, SeqCst) as u32
    }

    /// Fills a claimed slot.
    #[inline]
    pub(super) fn write(&self, sequence: u32, frame: &[u8], digest: Digest) {
        let slot = self.slot(sequence);
        let len = frame.len().min(size_of_val(&slot.frame));
        let start = slot.frame.get().cast::<u8>();
        // SAFETY: the claim gives this end the slot, and `len` fits it.
        unsafe {
            match frame[..len].split_first_chunk::<FIRST_LINE>() {
                // The receiver spins on the first line, so that is written last and all at once.
                Some((first, rest)) => {
                    start.add(FIRST_LINE).copy_from_nonoverlapping(rest.as_ptr(), rest.len());
                    start.cast::<[u8; FIRST_LINE]>().write(*first);
                }
                None => start.copy_from_nonoverlapping(frame.as_ptr(), len),
            }
        }
        slot.fingerprint.store(digest.fingerprint, Relaxed);
        let flags = STAMPED | u64::from(u16::from_le_bytes(digest.packet_flags)) << LEN_BITS;
        slot.stamp.store(u64::from(sequence) << 32 | flags | len as u64, Release);
        // The next slot is on another page. Touching it now keeps a TLB miss off the next frame.
        self.slot(sequence.wrapping_add(1)).prefetch();
    }

    /// The frame with this sequence number, once it is written.
    #[inline]
    pub(super) fn read(&self, sequence: u32) -> Option<(&[u8], Digest)> {
        let slot = self.slot(sequence);
        slot.prefetch();
        let stamp = slot.stamp.load(Acquire);
        if stamp >> 31 != u64::from(sequence) << 1 | 1 {
            return None;
        }
        // SAFETY: the sender leaves a stamped slot alone until it is consumed.
        let frame = unsafe { &*slot.frame.get() };
        let packet_flags = ((stamp >> LEN_BITS) as u16).to_le_bytes();
        let digest = Digest { fingerprint: slot.fingerprint.load(Relaxed), packet_flags };
        Some((frame.get(..stamp as usize % (1 << LEN_BITS)).unwrap_or(&[]), digest))
    }

    /// Writes an empty frame in the slot that a sender had claimed when it died.
    pub(super) fn seal(&self) {
        let last = self.claimed().wrapping_sub(1);
        if self.read(last).is_none() {
            self.write(last, &[], Digest { fingerprint: 0, packet_flags: [0; 2] });
        }
    }

    #[inline]
    fn slot(&self, sequence: u32) -> &Slot {
        &self.slots[(sequence % SLOTS) as usize]
    }

    #[inline]
    fn bucket(&self, fingerprint: u64) -> &[AtomicU64; 8] {
        &self.flows[(fingerprint >> 32) as usize % BUCKETS]
    }
}
