//! Completion queues: polling, arming, and returning the buffers that the card has finished with.
//!
//! [`Receiver`] turns receive completions into frames and posts their buffers again, and [`Reaper`]
//! frees the buffers of completed sends. Each works on any [`Completions`]: an mlx5 queue that is
//! read directly ([`CompletionQueue`]), or one that libibverbs polls ([`VerbsCompletions`]).

mod direct;
mod framing;
mod reaper;
mod receiver;
#[cfg(test)]
mod tests;
mod verbs;

use std::fmt::Display;

pub use direct::{CompletionMemory, CompletionQueue};
pub use framing::Framing;
pub use reaper::Reaper;
pub use receiver::{ReceiveSlots, Receiver};
use shunt_mlx5::cqe::Syndrome;
use shunt_verbs::Result;
pub use verbs::VerbsCompletions;

/// The reading end of a completion queue. Only calls into libibverbs can fail.
pub trait Completions: Send + 'static {
    /// The oldest entry, which stays in place.
    fn front(&mut self) -> Result<Option<Completion>>;
    /// Whether the card may have written an entry after the oldest.
    fn may_have_second(&self) -> bool {
        true
    }
    /// Moves past the entry that [`front`](Self::front) has shown.
    fn skip(&mut self);
    /// Lets the card reuse every entry skipped so far.
    fn release(&mut self) {}
    /// Asks for one event at the next entry, given how many events were read since the last call.
    /// Returns false if an entry is waiting already, so the caller must not sleep.
    fn arm(&mut self, events_read: u32) -> Result<bool>;
    /// Whether the card seems to have used up all of the `posted` receive buffers.
    fn was_full(&mut self, posted: u32) -> bool;
}

/// What the card reports about one work request. `ticks` holds for any success, and the three
/// fields before it for a good receive.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    /// Which send it was: the WQE's counter on mlx5, or the work request's id.
    pub id: u64,
    failure: Option<Failure>,
    len: u32,
    checksums_verified: bool,
    tag: u32,
    ticks: u64,
}

/// Why a work request failed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    Direct(Syndrome),
    #[error("status {status}, vendor {vendor}")]
    Verbs { status: u32, vendor: u32 },
}

impl Failure {
    /// Whether a receive queue stops after it. After any other error, such as a frame that is too
    /// long, the card goes on (`cqe_syndrome_needs_recover` in Linux).
    fn stops_receiving(self) -> bool {
        // A bad descriptor, a bad key and a flush have the same numbers in both forms.
        match self {
            Self::Direct(Syndrome { cause, .. }) => matches!(cause, 2 | 4 | 5),
            Self::Verbs { status, .. } => matches!(status, 2 | 4 | 5),
        }
    }
}

/// What has been read from a completion queue.
#[derive(Debug, Default)]
pub struct Tally {
    /// All entries.
    pub completions: u64,
    /// The entries that reported an error.
    pub errors: u64,
    /// The frames that were drained unread, or that the card could not deliver.
    pub discarded: u64,
    /// The first error since the queue pair came up.
    pub fault: Option<String>,
}

impl Tally {
    /// Allocating may set `errno`, which the fast path must leave alone.
    #[cold]
    fn note_fault(&mut self, fault: impl Display) {
        shunt_sys::keeping_errno(|| _ = self.fault.get_or_insert_with(|| fault.to_string()));
    }

    #[cold]
    fn note_failure(&mut self, request: &str, failure: Failure) {
        self.errors += 1;
        self.note_fault(format_args!("a {request} failed: {failure}"));
    }
}
