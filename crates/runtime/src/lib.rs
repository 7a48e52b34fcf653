//! One process under Shunt: its descriptor table, its waits, the service thread, fork and exec.
//!
//! [`Process`] owns the parts, and orders the steps of whatever concerns several of them.
//!
//! - Calls run between [`Thread::enter`] and [`Thread::leave`], so no signal handler interrupts one,
//!   and a wait returns to its caller before a handler runs.
//! - A descriptor's table entry changes only under the lock of the stack that holds its socket.
//! - Locks are taken in this order: the service thread's, the process's, the table of epoll sets,
//!   the wakers, the table of stacks, stacks by index, then one lock inside an epoll set or the host.

mod adoption;
mod alternate_stack;
mod cancellation;
mod capabilities;
mod descriptors;
mod inheritance;
mod io_uring;
pub mod log;
mod open_files;
mod process;
mod service;
mod sets;
mod sleep;
mod stacks;
mod status;
mod thread;
mod transfer;
mod wait;
mod wakers;
mod walk;

pub use cancellation::{CancelState, Cancellers};
pub use capabilities::UserChange;
pub use descriptors::Descriptors;
pub use inheritance::{Inheritable, Program};
pub use io_uring::{IoUrings, Liburing, Parameters};
pub use process::{Extension, Forking, Process};
pub use service::{Confinement, RealTime};
pub use shunt_handover::{Fate, watch};
pub use shunt_sockets::{
    ANY_COUNT, Addressee, Allowance, AllowedCall, Batch, Direction, FastPath, FileRange,
    KernelCall, MSG_DUMMY, RecvRequest, RuleChanges, SendRequest, SocketHandle, Ticket, Transfer,
    WITH_CONTROLS,
};
pub use shunt_stats::Reason;
pub use stacks::{Locked, Stacks};
pub use thread::{Caller, ChildKind, Thread};
pub use transfer::Outcome;
pub use wait::{FdSets, Poll, SetWait, WaitLimits, Waited, Waiter};
pub use walk::each_socket_in;
