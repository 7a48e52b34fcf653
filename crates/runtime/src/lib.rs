//! One process under Shunt: its descriptor table, its waits, the service thread, fork and exec.
//!
//! - Every method of [`Process`] runs between [`Thread::enter`] and [`Thread::leave`], so no signal
//!   handler interrupts it, and a wait returns to its caller before a handler runs.
//! - A descriptor's table entry changes only under the lock of the stack that holds its socket.
//! - Locks are taken in this order: service gate, registry, stacks by index, then any one of the
//!   locks inside an epoll set or the host.

mod adoption;
mod alternate_stack;
mod cancellation;
mod descriptors;
mod ending;
mod epoll;
mod export;
mod extra;
mod fork;
mod holders;
mod identity;
mod inheritances;
mod lifecycle;
mod log;
mod nap;
mod numbers;
mod poll;
mod process;
mod select;
mod service;
mod status;
mod thread;
mod transfer;
mod wait;
mod wakers;
mod yielding;

pub use descriptors::Descriptors;
pub use extra::Backlog;
pub use fork::Forking;
pub use identity::Keeping;
pub use process::{Locked, Process};
pub use select::FdSets;
pub use shunt_handover::{Fate, watch};
pub use shunt_sockets::{
    Addressee, Borrower, Direction, Extra, FileRange, KernelCall, LONGEST_LOAN, MSG_DUMMY,
    RecvRequest, SendRequest, Ticket, poll_now,
};
pub use shunt_stats::Reason;
pub use thread::{Caller, ChildKind, Thread, queue_signal, set_signal_mask};
pub use transfer::Outcome;
pub use wait::{WaitLimits, Waited};
