//! Calls that go to the kernel without the stack's lock.
//!
//! Threads on several cores pay more for the lock's cache line than for all else that Shunt does in
//! such a call. So a connection that will stay on the kernel for a while is allowed a number of calls
//! that only count themselves. The call after those takes the lock, and may renew the allowance.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use shunt_stats::Socket as Record;
use shunt_sys::Result;

use super::counters;
use crate::Direction;

/// The calls in one allowance. An adoption that falls due is late by no more than this.
pub(super) const CALLS: u64 = 64;

/// The state has three fields: the calls that are left, those under way, and the owner's generation.
const LEFT: u64 = 0xff;
const ONE_UNDER_WAY: u64 = 1 << 8;
const UNDER_WAY: u64 = ONE_GENERATION - ONE_UNDER_WAY;
const ONE_GENERATION: u64 = 1 << 32;

/// One descriptor's allowance. All zeros is one that no socket owns.
#[derive(Debug, Default)]
#[repr(align(64))] // Each has a cache line to itself.
pub struct Allowance {
    state: AtomicU64,
    /// The owner's counters, or null.
    record: AtomicPtr<Record>,
}

impl Allowance {
    /// One that no socket owns.
    pub const fn new() -> Self {
        Self { state: AtomicU64::new(0), record: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Uses up a call, if one is left. The socket is not adopted until that call has ended.
    #[inline(always)]
    pub fn begin(&self) -> Option<AllowedCall<'_>> {
        let take = |state| {
            (state & LEFT != 0 && state & UNDER_WAY != UNDER_WAY).then(|| state - 1 + ONE_UNDER_WAY)
        };
        let state = self.state.fetch_update(AcqRel, Relaxed, take).ok()?;
        Some(AllowedCall { allowance: self, generation: state / ONE_GENERATION })
    }
}

/// A call that an [`Allowance`] has let into the kernel.
#[derive(Clone, Copy, Debug)]
pub struct AllowedCall<'a> {
    allowance: &'a Allowance,
    generation: u64,
}

impl<'a> AllowedCall<'a> {
    /// Ends a call that moves no data.
    #[inline(always)]
    pub fn end(self) {
        self.leave();
    }

    /// Ends a send or a receive, and counts it. Signal handlers must be deferred, since one could fork.
    #[inline(always)]
    pub fn end_transfer(self, direction: Direction, result: Result<usize>) {
        // The end of a stream is no message.
        let Some(record) = self.leave().filter(|_| result != Ok(0)) else { return };
        if result.is_err() {
            counters::count(record, direction, result);
        }
        counters::count_kernel(record, direction, result, 1);
    }

    /// Returns the socket's counters, unless it has closed.
    #[inline(always)]
    fn leave(self) -> Option<&'a Record> {
        let record = self.allowance.record.load(Acquire);
        let give_back =
            |state| (state / ONE_GENERATION == self.generation).then(|| state - ONE_UNDER_WAY);
        self.allowance.state.fetch_update(AcqRel, Relaxed, give_back).ok()?;
        // SAFETY: as `Tenure::begin` requires. If another thread closes the socket at this moment,
        // the count goes to a slot that is free or has its next user.
        unsafe { record.as_ref() }
    }
}

/// A socket's ownership of an allowance. Dropping it forgets the calls that are under way.
#[derive(Debug)]
pub(super) struct Tenure(&'static Allowance);

impl Tenure {
    /// Fails if another socket owns the allowance.
    ///
    /// # Safety
    /// `record` stays mapped for the rest of the process. A forked child drops the tenure.
    pub(super) unsafe fn begin(
        allowance: &'static Allowance,
        record: NonNull<Record>,
    ) -> Option<Self> {
        let free = ptr::null_mut();
        allowance.record.compare_exchange(free, record.as_ptr(), AcqRel, Relaxed).ok()?;
        let tenure = Self(allowance);
        // No call has generation 0, which is what the child of a raw fork finds.
        tenure.start_generation();
        Some(tenure)
    }

    pub(super) fn is_of(&self, allowance: &Allowance) -> bool {
        ptr::eq(self.0, allowance)
    }

    pub(super) fn renew(&self) {
        let _ = self.0.state.fetch_update(AcqRel, Relaxed, |state| Some(state & !LEFT | CALLS));
    }

    /// Lets no more calls begin. Returns whether any is under way.
    pub(super) fn withdraw(&self) -> bool {
        self.0.state.fetch_and(!LEFT, AcqRel) & UNDER_WAY != 0
    }

    fn start_generation(&self) {
        let next = (self.0.state.load(Relaxed) | UNDER_WAY | LEFT).wrapping_add(1);
        self.0.state.swap(next.max(ONE_GENERATION), AcqRel);
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        self.start_generation();
        self.0.record.swap(ptr::null_mut(), AcqRel);
    }
}

#[cfg(test)]
mod tests {
    use shunt_sys::Errno;
    use zerocopy::FromZeros;

    use super::*;

    fn own(allowance: &'static Allowance) -> Option<(Tenure, &'static Record)> {
        let record = &*Box::leak(Box::new(Record::new_zeroed()));
        // SAFETY: the record is never freed.
        let tenure = unsafe { Tenure::begin(allowance, record.into()) }?;
        tenure.renew();
        Some((tenure, record))
    }

    #[test]
    fn threads_share_the_calls_and_count_each_one() {
        let allowance = &*Box::leak(Box::default());
        let (_tenure, record) = own(allowance).unwrap();
        allowance.begin().unwrap().end_transfer(Direction::Receive, Err(Errno::AGAIN));
        allowance.begin().unwrap().end_transfer(Direction::Receive, Ok(0));

        let calls = || std::iter::from_fn(|| allowance.begin());
        let send = || calls().for_each(|call| call.end_transfer(Direction::Send, Ok(10)));
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(send))));

        let sent = [&record.kernel_tx_packets, &record.kernel_tx_bytes].map(|it| it.get());
        assert_eq!(sent, [CALLS - 2, 10 * (CALLS - 2)]);
        assert_eq!([record.kernel_rx_eagains.get(), record.kernel_rx_packets.get()], [1, 0]);
    }

    #[test]
    fn a_withdrawal_stops_new_calls_and_tells_of_those_under_way() {
        let allowance = &*Box::leak(Box::default());
        let (tenure, _) = own(allowance).unwrap();
        let call = allowance.begin().unwrap();

        assert!(tenure.withdraw() && allowance.begin().is_none());
        call.end();
        assert!(!tenure.withdraw());
    }

    #[test]
    fn a_call_that_outlives_its_socket_means_nothing_to_the_next() {
        let allowance = &*Box::leak(Box::default());
        let (closed, _) = own(allowance).unwrap();
        let call = allowance.begin().unwrap();
        assert!(own(allowance).is_none());

        drop(closed);
        let (next, record) = own(allowance).unwrap();
        call.end_transfer(Direction::Receive, Ok(10));

        assert_eq!((next.withdraw(), record.kernel_rx_packets.get()), (false, 0));
    }
}
