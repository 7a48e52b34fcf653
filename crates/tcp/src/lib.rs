//! The TCP engine for an established connection.
//!
//! A [`Connection`] continues from a [`Snapshot`] of a kernel socket and follows Linux's rules.
//! Whatever ends a connection (FIN, RST, a dead peer) is reported, and left to the kernel.
//!
//! # Invariants
//! - There is no I/O and no clock. Every time and duration is a `u64` of microseconds, and the
//!   caller's clock is monotonic.
//! - The engine tracks sequence numbers only. The caller keeps the bytes from
//!   [`Connection::snd_una`] to [`Connection::write_end`], and from [`Connection::read_seq`] to
//!   [`Connection::window_edge`].
//! - The window's edge never moves left, and advances no further than the receive buffer's size
//!   past the next unread byte.
//! - No segment makes the engine panic, and its two lists (transmissions in flight, ranges received
//!   out of order) are bounded. Nothing else allocates.

#![forbid(unsafe_code)]

mod bbr;
mod chronograph;
mod congestion;
mod connection;
mod cubic;
mod delayed_ack;
mod flight;
mod info;
mod options;
mod outcome;
mod outgoing;
mod rack;
mod reassembly;
mod receiver;
mod recovery;
mod rtt;
mod segment;
mod sender;
mod seq;
mod snapshot;
mod timestamps;

pub use connection::{Connection, Run};
pub use info::{CongestionState, Counters, Info, Times, Totals};
pub use options::{Algorithm, BufferLimit, Keepalive, Options};
pub use outcome::{DropCause, HandBack, Outcome, Stall};
pub use outgoing::Outgoing;
pub use segment::Segment;
pub use seq::{Seq, SeqRange};
pub use snapshot::{Snapshot, Timestamps};

const MILLISECOND: u64 = 1_000;
const SECOND: u64 = 1_000_000;
/// The expiry time of a timer that is not running.
const NEVER: u64 = u64::MAX;
/// No window or queue is longer, so that sequence comparisons stay unambiguous (RFC 7323 §2.3).
const MAX_WINDOW: u32 = 1 << 30;
/// The largest window scale (RFC 7323 §2.3).
const MAX_SCALE: u8 = 14;
