//! Shared memory between two cards, which carries the flows that the far one steers.
//!
//! A sender claims a slot with one compare-and-swap on a word that the receiver also changes when
//! it withdraws a flow or goes to sleep. So the receiver knows exactly which frames came before a
//! withdrawal, and no wake-up is lost. While both ends spin, neither makes a system call.

mod file;
mod lane;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

pub use file::CableError;
use file::End;
use lane::{SLEEPING, SLOTS};
use shunt_sys::Clock;

use super::{Arrival, Departure, Digest};
use crate::flow::Flow;

/// How long frames lie unread before the sender asks whether the far end still lives.
const LIVENESS_CHECK_MICROS: u64 = 1000;
/// How long a far end that lives but does not read may hold the sender up.
const STALL_LIMIT_MICROS: u64 = 1_000_000;

/// What became of a frame.
pub(super) enum Sent {
    Yes,
    NoRoom,
    NotSteered,
}

#[derive(Debug)]
pub(super) struct Cable {
    end: End,
    /// The sequence number of the next frame to receive.
    next: u32,
    /// How far the far end is known to have read, and since when it has left more unread.
    far_consumed: u32,
    stalled_since: Option<u64>,
}

impl Cable {
    pub(super) fn join(path: &Path) -> Result<Self, CableError> {
        let end = End::take(path)?;
        let next = end.incoming().consumed.0.load(Acquire);
        let far_consumed = end.outgoing().consumed.0.load(Acquire);
        Ok(Self { end, next, far_consumed, stalled_since: None })
    }

    #[inline]
    pub(super) fn send(&mut self, frame: &Departure<'_>) -> Sent {
        let Some((flow, packet_flags)) = frame.flow else { return Sent::NotSteered };
        let fingerprint = flow.fingerprint();
        loop {
            let lane = self.end.outgoing();
            let state = lane.state.0.load(Acquire);
            if !lane.steers(fingerprint) && !lane.steers(flow.with_any_source().fingerprint()) {
                return Sent::NotSteered;
            }
            let sequence = state as u32;
            if sequence.wrapping_sub(self.far_consumed) >= SLOTS {
                if self.far_end_advanced() {
                    continue;
                }
                // A receiver that has stopped loses frames, as it would on a wire.
                return if self.stalled_for() > STALL_LIMIT_MICROS {
                    Sent::Yes
                } else {
                    Sent::NoRoom
                };
            }
            let claimed =
                state & !(SLEEPING | u64::from(u32::MAX)) | u64::from(sequence.wrapping_add(1));
            if lane.state.0.compare_exchange(state, claimed, SeqCst, Relaxed).is_ok() {
                lane.write(sequence, frame.bytes, Digest { fingerprint, packet_flags });
                if state & SLEEPING != 0 {
                    // If the FIFO is full, its reader is being woken anyway.
                    let _ = rustix::io::write(&self.end.far_bell, &[0]);
                }
                return Sent::Yes;
            }
        }
    }

    /// The next frame. If its sender died while writing it, it is empty and matches no rule.
    #[inline]
    pub(super) fn arrival(&self) -> Option<Arrival<'_>> {
        let (bytes, digest) = self.end.incoming().read(self.next)?;
        Some(Arrival {
            bytes,
            trusted: false,
            can_wait: true,
            system_time: 0,
            digest: Some(digest),
        })
    }

    #[inline]
    pub(super) fn consume(&mut self) {
        self.next = self.next.wrapping_add(1);
        self.end.incoming().consumed.0.store(self.next, Release);
    }

    pub(super) fn announce(&self, flow: Flow) {
        self.end.incoming().announce(flow);
    }

    /// Stops the far end sending `flow` this way, and gives `keep` all that it had sent by then.
    pub(super) fn withdraw(&mut self, flow: Flow, mut keep: impl FnMut(Arrival<'_>)) {
        let unread = self.end.incoming().withdraw(flow).wrapping_sub(self.next).min(SLOTS);
        let deadline = Clock::exact() + STALL_LIMIT_MICROS;
        for _ in 0..unread {
            // The sender may be between claiming the last slot and filling it.
            while self.arrival().is_none() {
                if Clock::exact() > deadline {
                    return;
                }
                self.seal_if_abandoned();
                rustix::thread::sched_yield();
            }
            self.arrival().into_iter().for_each(&mut keep);
            self.consume();
        }
    }

    pub(super) fn arm(&mut self) -> bool {
        let _ = rustix::io::read(&self.end.own_bell, &mut [0; 256]);
        let empty = self.end.incoming().state.0.fetch_or(SLEEPING, SeqCst) as u32 == self.next;
        if !empty && self.arrival().is_none() {
            self.seal_if_abandoned();
        }
        empty
    }

    pub(super) fn wake_fd(&self) -> BorrowedFd<'_> {
        self.end.own_bell.as_fd()
    }

    /// If the far end has gone, forgets its flows and gives `resend` the frames that it left unread.
    pub(super) fn maintain(&mut self, mut resend: impl FnMut(&[u8])) {
        self.far_end_advanced();
        if self.end.outgoing().claimed() == self.far_consumed
            || self.stalled_for() < LIVENESS_CHECK_MICROS
        {
            return;
        }
        let lane = self.end.outgoing();
        self.end.if_alone(|| {
            let (claimed, consumed) = (lane.withdraw_all(), lane.consumed.0.load(Acquire));
            let unread = 0..claimed.wrapping_sub(consumed).min(SLOTS);
            let frames = unread.filter_map(|offset| lane.read(consumed.wrapping_add(offset)));
            frames.for_each(|(frame, _)| resend(frame));
            lane.consumed.0.store(claimed, Release);
        });
    }

    fn far_end_advanced(&mut self) -> bool {
        let consumed = self.end.outgoing().consumed.0.load(Acquire);
        let advanced = std::mem::replace(&mut self.far_consumed, consumed) != consumed;
        if advanced {
            self.stalled_since = None;
        }
        advanced
    }

    fn stalled_for(&mut self) -> u64 {
        let now = Clock::exact();
        now - *self.stalled_since.get_or_insert(now)
    }

    #[cold]
    fn seal_if_abandoned(&self) {
        self.end.if_alone(|| self.end.incoming().seal());
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.end.incoming().withdraw_all();
    }
}
