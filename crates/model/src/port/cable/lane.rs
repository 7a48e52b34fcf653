//! One direction of a cable, as it lies in shared memory.
//!
//! The far end is not trusted with this process's memory: every index and length is bounded.

use std::cell::UnsafeCell;
use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use shunt_device::FlowKey;

use crate::config::{FRAME_OVERHEAD, LARGEST_MTU};

pub(super) const SLOTS: u32 = 512;
const BUCKETS: usize = 4096;
/// The frame's bytes that share a cache line with the stamp.
const FIRST_LINE: usize = 56;

/// In `state`: the receiver wants to be woken.
pub(super) const SLEEPING: u64 = 1 << 32;
/// In `state`: counts withdrawals, so that a claim based on an older table fails.
const GENERATION: u64 = 1 << 33;
const STAMPED: u64 = 1 << 31;
const CHECKSUMMED: u64 = 1 << 30;

/// Keeps a value away from its neighbours' cache lines, and from the lines prefetched with them.
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub(super) T);

#[repr(C, align(128))]
struct Slot {
    /// The frame's sequence number, flags and length. It is written last.
    stamp: AtomicU64,
    frame: UnsafeCell<[u8; LARGEST_MTU + FRAME_OVERHEAD]>,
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
    pub(super) fn steers(&self, flow: &FlowKey) -> bool {
        let print = fingerprint(flow);
        self.bucket(print).iter().any(|entry| entry.load(Relaxed) == print)
    }

    /// Adds a flow. One that finds its bucket full keeps to the interface.
    pub(super) fn announce(&self, flow: &FlowKey) {
        let print = fingerprint(flow);
        if let Some(vacant) = self.bucket(print).iter().find(|entry| entry.load(Relaxed) == 0) {
            vacant.store(print, Release);
        }
    }

    /// Removes a flow, and returns the count of slots claimed while it was there.
    pub(super) fn withdraw(&self, flow: &FlowKey) -> u32 {
        let print = fingerprint(flow);
        if let Some(entry) = self.bucket(print).iter().find(|entry| entry.load(Relaxed) == print) {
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
    pub(super) fn write(&self, sequence: u32, frame: &[u8], checksummed: bool) {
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
        let flags = STAMPED | if checksummed { CHECKSUMMED } else { 0 };
        slot.stamp.store(u64::from(sequence) << 32 | flags | len as u64, Release);
    }

    /// The frame with this sequence number and whether it is checksummed, once it is written.
    #[inline]
    pub(super) fn read(&self, sequence: u32) -> Option<(&[u8], bool)> {
        let slot = self.slot(sequence);
        let stamp = slot.stamp.load(Acquire);
        if stamp >> 31 != u64::from(sequence) << 1 | 1 {
            return None;
        }
        // SAFETY: the sender leaves a stamped slot alone until it is consumed.
        let frame = unsafe { &*slot.frame.get() };
        Some((frame.get(..usize::from(stamp as u16)).unwrap_or(&[]), stamp & CHECKSUMMED != 0))
    }

    /// Fills, with nothing, the slot that a sender had claimed when it died.
    pub(super) fn seal(&self) {
        let last = self.claimed().wrapping_sub(1);
        if self.read(last).is_none() {
            self.write(last, &[], false);
        }
    }

    #[inline]
    fn slot(&self, sequence: u32) -> &Slot {
        &self.slots[(sequence % SLOTS) as usize]
    }

    #[inline]
    fn bucket(&self, print: u64) -> &[AtomicU64; 8] {
        &self.flows[(print >> 32) as usize % BUCKETS]
    }
}

/// A 64-bit hash that is the same in every process, and never 0.
#[inline]
fn fingerprint(flow: &FlowKey) -> u64 {
    let mix = |hash: u64, word: u64| {
        let product = u128::from(hash ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    };
    let mix_endpoint = |hash, (address, port): (IpAddr, u16)| match address {
        IpAddr::V4(address) => mix(hash, u64::from(address.to_bits()) << 16 | u64::from(port)),
        IpAddr::V6(address) => {
            let bits = address.to_bits();
            mix(mix(mix(hash, (bits >> 64) as u64), bits as u64), port.into())
        }
    };
    let local = mix_endpoint(mix(0, flow.protocol as u64), flow.local);
    flow.remote.map_or(local, |remote| mix_endpoint(local, remote)) | 1
}
