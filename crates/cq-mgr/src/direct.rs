//! An mlx5 completion queue, read directly from its memory.
//!
//! The card owns an entry until its ownership byte says otherwise, and owns it again once
//! [`Completions::release`] has published that it was read. A queue that overruns is lost for
//! good, so its user sizes it for every WQE that may be outstanding and releases before posting more.
//! The index carries on when a queue pair is reset.

use std::ptr::NonNull;

use shunt_mlx5::cqe::{Cqe, INDEX_MASK, LARGEST_QUEUE};
use shunt_mlx5::doorbell::{ArmRegister, Record};
use shunt_mlx5::{BadGeometry, barrier};
use shunt_verbs::Result;

use crate::{Completion, Completions, Failure};

/// Where a completion queue lies, as its creator reports.
#[derive(Clone, Copy, Debug)]
pub struct CompletionMemory {
    /// The first entry.
    pub ring: NonNull<u8>,
    /// The number of entries.
    pub entries: u32,
    /// An entry's size: 64 or 128.
    pub entry_size: u32,
    /// The doorbell record's two words.
    pub record: NonNull<u32>,
    /// The doorbell page (UAR).
    pub page: NonNull<u8>,
    /// The queue's number.
    pub number: u32,
}

/// The reading end of a completion queue.
#[derive(Debug)]
pub struct CompletionQueue {
    /// The first entry's fields, which in a 128-byte entry are its second half.
    first: NonNull<u8>,
    entries: u32,
    entry_size: u32,
    consumed: u32,
    /// The entry that `consumed` names, and the lap that it is in. They are kept ready because a
    /// queue is looked at far more often than it moves.
    next: NonNull<u8>,
    is_odd_lap: bool,
    /// The last entry's fields.
    last: NonNull<u8>,
    consumed_record: Record,
    arm_record: Record,
    arm_register: ArmRegister,
    number: u32,
    events: u32,
}

// SAFETY: the queue is its memory's only user in the process, and is tied to no thread.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    /// Takes over a queue that nobody has read yet.
    ///
    /// # Safety
    /// `memory` describes a real queue, which stays mapped while this is used. Nothing else touches
    /// it but the card.
    pub unsafe fn new(memory: CompletionMemory) -> std::result::Result<Self, BadGeometry> {
        if !memory.entries.is_power_of_two() || memory.entries > LARGEST_QUEUE {
            return Err(BadGeometry("completion queue size"));
        }
        if !matches!(memory.entry_size, 64 | 128) {
            return Err(BadGeometry("completion entry size"));
        }
        // SAFETY: the caller vouches for the ring, the record and the page.
        unsafe {
            let first = memory.ring.add(memory.entry_size as usize - size_of::<Cqe>());
            Ok(Self {
                first,
                next: first,
                is_odd_lap: false,
                last: first.add((memory.entries as usize - 1) * memory.entry_size as usize),
                entries: memory.entries,
                entry_size: memory.entry_size,
                consumed: 0,
                consumed_record: Record::new(memory.record, Record::CONSUMED),
                arm_record: Record::new(memory.record, Record::ARM),
                arm_register: ArmRegister::new(memory.page),
                number: memory.number,
                events: 0,
            })
        }
    }

    /// The entry that has `ahead` others before it, left in place, if the card has written it.
    #[inline(always)]
    pub fn peek(&self, ahead: u32) -> Option<&Cqe> {
        let entry = self.written(ahead)?;
        barrier::from_device();
        // SAFETY: the card leaves the entry alone until `release`, which ends this borrow.
        Some(unsafe { entry.as_ref() })
    }

    /// The next entry, if the card has written it.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<&Cqe> {
        let entry = self.written(0)?;
        self.skip();
        barrier::from_device();
        // SAFETY: the card leaves the entry alone until `release`, which ends this borrow.
        Some(unsafe { entry.as_ref() })
    }

    /// The entry after the next one, and whether it is in an odd lap.
    #[inline(always)]
    fn second(&self) -> (NonNull<u8>, bool) {
        if self.next == self.last {
            shunt_sys::cold_path();
            return (self.first, !self.is_odd_lap);
        }
        // SAFETY: only the last entry has none after it.
        (unsafe { self.next.add(self.entry_size as usize) }, self.is_odd_lap)
    }

    #[inline(always)]
    fn written(&self, ahead: u32) -> Option<NonNull<Cqe>> {
        let (entry, is_odd_lap) = match ahead {
            0 => (self.next, self.is_odd_lap),
            1 => self.second(),
            _ => {
                let index = self.consumed.wrapping_add(ahead);
                let offset = (index & (self.entries - 1)) * self.entry_size;
                // SAFETY: the index is masked to the ring.
                (unsafe { self.first.add(offset as usize) }, index & self.entries != 0)
            }
        };
        // SAFETY: the entry is in the ring. The card may be writing, hence the volatile read.
        let ownership = unsafe { entry.add(Cqe::OWNERSHIP_BYTE).read_volatile() };
        Cqe::is_ready(ownership, is_odd_lap).then_some(entry.cast())
    }
}

impl Completions for CompletionQueue {
    #[inline(always)]
    fn front(&mut self) -> Result<Option<Completion>> {
        let Some(entry) = self.peek(0) else { return Ok(None) };
        Ok(Some(Completion {
            id: entry.wqe_counter().into(),
            failure: entry.error().map(Failure::Direct),
            len: entry.byte_count(),
            checksums_verified: entry.checksums_verified(),
            tag: entry.flow_tag(),
            ticks: entry.timestamp(),
        }))
    }

    #[inline(always)]
    fn may_have_second(&self) -> bool {
        self.written(1).is_some()
    }

    #[inline(always)]
    fn skip(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
        (self.next, self.is_odd_lap) = self.second();
    }

    #[inline]
    fn release(&mut self) {
        barrier::before_reuse();
        self.consumed_record.store(self.consumed & INDEX_MASK);
    }

    fn arm(&mut self, events_read: u32) -> Result<bool> {
        self.events = self.events.wrapping_add(events_read);
        if self.peek(0).is_none() {
            self.arm_register.arm(&mut self.arm_record, self.number, self.events, self.consumed);
        }
        Ok(self.peek(0).is_none())
    }

    #[inline]
    fn was_full(&mut self, posted: u32) -> bool {
        posted.checked_sub(1).is_some_and(|last| self.peek(last).is_some())
    }
}
