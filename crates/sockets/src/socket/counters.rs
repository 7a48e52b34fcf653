//! A socket's record in the published counters.

use std::ops::Deref;
use std::ptr::NonNull;

use shunt_stats::{Detour, Slot, Socket as Record};
use shunt_sys::{Errno, Result};

use super::allowance::{Allowance, Tenure};
use crate::Direction;

/// In a forked child a socket has no record of its own until it is used there.
pub(crate) struct Counters {
    /// The slot's record, or else the spare one.
    record: NonNull<Record>,
    /// Before the slot, because it must drop first.
    tenure: Option<Tenure>,
    slot: Option<Slot<Record>>,
    spare: &'static Record,
}

// SAFETY: the pointer stands for a reference to atomic cells.
unsafe impl Send for Counters {}

impl Counters {
    pub(super) fn new(spare: &'static Record) -> Self {
        Self { record: spare.into(), tenure: None, slot: None, spare }
    }

    pub(super) fn is_published(&self) -> bool {
        self.slot.is_some()
    }

    pub(super) fn replace(&mut self, slot: Option<Slot<Record>>) -> Option<Slot<Record>> {
        self.tenure = None;
        self.record = slot.as_deref().unwrap_or(self.spare).into();
        std::mem::replace(&mut self.slot, slot)
    }

    /// Renews `allowance`. Fails if it is another socket's, or this one has another.
    pub(super) fn allow(&mut self, allowance: &'static Allowance) -> bool {
        if self.tenure.is_none() && self.is_published() {
            // SAFETY: the host keeps its publisher for good, and a forked child calls `replace`.
            self.tenure = unsafe { Tenure::begin(allowance, self.record) };
        }
        self.tenure.as_ref().filter(|it| it.is_of(allowance)).map(Tenure::renew).is_some()
    }

    /// Has every later call take the lock. Returns whether one is under way that did not.
    #[inline]
    pub(crate) fn withdraw_allowance(&self) -> bool {
        self.tenure.as_ref().is_some_and(Tenure::withdraw)
    }

    /// The messages that Shunt has carried, both ways together.
    pub(crate) fn accelerated_messages(&self) -> u64 {
        self.tx_packets.get().wrapping_add(self.rx_packets.get())
    }

    /// The same on both paths.
    pub(super) fn messages(&self) -> u64 {
        let kernel = self.kernel_tx_packets.get().wrapping_add(self.kernel_rx_packets.get());
        kernel.wrapping_add(self.accelerated_messages())
    }

    /// Where to note why messages in `direction` go through the kernel.
    pub(crate) fn detour(&self, direction: Direction) -> &Detour {
        detour(self, direction)
    }
}

fn detour(record: &Record, direction: Direction) -> &Detour {
    match direction {
        Direction::Send => &record.tx_detour,
        Direction::Receive => &record.rx_detour,
    }
}

/// Counts a call. The failures of calls through the kernel count here too.
#[inline(always)]
pub(super) fn count(it: &Record, direction: Direction, result: Result<usize>) {
    let (packets, bytes, eagains, errors) = match direction {
        Direction::Send => (&it.tx_packets, &it.tx_bytes, &it.tx_eagains, &it.tx_errors),
        Direction::Receive => (&it.rx_packets, &it.rx_bytes, &it.rx_eagains, &it.rx_errors),
    };
    match result {
        Ok(len) => _ = (packets.add(1), bytes.add(len as u64)),
        Err(Errno::AGAIN) => eagains.add(1),
        Err(_) => errors.add(1),
    }
}

/// Counts a call through the kernel. Other threads may count theirs meanwhile, without the lock.
#[inline(always)]
pub(super) fn count_kernel(
    it: &Record,
    direction: Direction,
    result: Result<usize>,
    messages: u32,
) {
    let (packets, bytes, accelerated) = match direction {
        Direction::Send => (&it.kernel_tx_packets, &it.kernel_tx_bytes, &it.tx_packets),
        Direction::Receive => (&it.kernel_rx_packets, &it.kernel_rx_bytes, &it.rx_packets),
    };
    if result.is_ok() && it.accelerated() {
        detour(it, direction).count(messages, accelerated.get());
    }
    match (result, direction) {
        (Ok(len), _) => _ = (packets.add_shared(messages.into()), bytes.add_shared(len as u64)),
        (Err(Errno::AGAIN), Direction::Send) => it.kernel_tx_eagains.add(1),
        (Err(_), Direction::Send) => it.kernel_tx_errors.add(1),
        (Err(Errno::AGAIN), Direction::Receive) => it.kernel_rx_eagains.add(1),
        (Err(_), Direction::Receive) => it.kernel_rx_errors.add(1),
    }
}

impl Deref for Counters {
    type Target = Record;

    #[inline(always)]
    fn deref(&self) -> &Record {
        // SAFETY: a slot's record lies in a mapping, which the slot keeps alive.
        unsafe { self.record.as_ref() }
    }
}
