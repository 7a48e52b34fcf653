//! Counters and packet capture in shared memory: the [`Publisher`] inside a program, and the
//! [`Reader`] that the `shunt` command uses.
//!
//! Counting takes no lock and no system call. Neither side trusts the file: the publisher keeps
//! every index in private memory, and the reader copies with `pread` and never maps it. The
//! publisher holds a `flock` on the file while it lives, so an unlocked file belongs to a dead
//! process.

mod capture;
mod cell;
mod detour;
mod directory;
mod discovery;
mod host_rules;
mod layout;
mod publisher;
mod reader;
mod reason;
mod record;
mod shared;

pub use capture::{Capture, Direction, Packet, Tap};
pub use cell::{Address, Counter, ReasonCell, Text};
pub use detour::Detour;
pub use discovery::{discover, mapped_by, maps_counters};
pub use host_rules::HostRules;
pub use publisher::Publisher;
pub use reader::{ReadError, Reader, Snapshot};
pub use reason::Reason;
pub use record::{Call, Field, Group, Kind, Multiplexer, Process, Record, Ring, Socket};
pub use shared::Slot;
