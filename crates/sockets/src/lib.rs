//! What a TCP or UDP socket does, and when it is adopted or handed back.
//!
//! A [`Stack`] holds sockets and one ring for each interface that they use, under its caller's lock.
//! A [`SocketHandle`] serves the calls on one of them.
//!
//! - Every socket is a real kernel socket. An adopted one is in no kernel epoll set.
//! - A call that would wait for the network says so, and the caller waits. Only three things wait
//!   under the lock: a full device, a hand-back that the kernel refuses, and a paced ring's last frames.
//! - Nothing is sent or handed back while a received frame is being read. Such work goes on the
//!   timer queue, which is run before the method returns.
//! - A socket is adopted only when everything that its hand-back needs is at hand.
//!
//! | Module | Its one job |
//! |---|---|
//! | `stack` | The socket table, the poll loop, and the handle that joins the parts below |
//! | `lifecycle` | When a socket is adopted: a pure state machine |
//! | `carrier` | Moving an adopted socket's data, for TCP and for UDP |
//! | `socket` | What a socket has on either path: descriptors, options and counters |
//! | `request`, `transfer` | A call's arguments, and how far it has come |
//! | `timestamping` | Send timestamps, and the error queue that they are read from |
//! | `readiness` | epoll entries, ready lists and sleeping threads |
//! | `rings`, `network`, `timer_queue` | A stack's rings, its view of the network, and its pending work |
//! | `review` | Checking, off the lock, that each flow's route, next hop and verdict still hold |
//! | `kernel` | What is asked of Linux, as a trait and its real implementation |
//! | `share`, `waiters` | Other processes that hold a socket; waits that bypass libc |
//! | `host` | What a process's stacks have in common |

mod carrier;
mod extra;
mod host;
mod kernel;
mod lifecycle;
mod network;
mod readiness;
mod request;
mod review;
mod rings;
mod share;
mod socket;
mod stack;
mod timer_queue;
mod timestamping;
mod transfer;
mod waiters;

pub use extra::{
    Attachment, Borrower, Details, Extra, LONGEST_LOAN, LentBuffers, Purpose, SocketView,
};
pub use host::{Host, HostHold, Look, STACK_LIMIT, UnseenRing};
pub use kernel::{ESSENTIAL_CAPABILITIES, Loopback, NEEDED_CAPABILITIES, Namespace, Raised, Watch};
pub use lifecycle::{Occasion, RingChoice};
pub use readiness::{EpollSet, SetHold, SleepList, Waker, kernel_events, poll_now};
pub use request::{
    ANY_COUNT, Addressee, Batch, FileRange, MSG_DUMMY, RecvRequest, SendRequest, WITH_CONTROLS,
};
pub use review::Reviewer;
pub use rings::{OpenedRing, RuleChanges};
pub use share::{Arrival, Heirs, Identity, Inheritance, OwnedElsewhere, Sharing};
pub use socket::{Allowance, AllowedCall, Origin, SocketId, Transport};
pub use stack::{Adoption, KernelCall, NewRule, SocketHandle, Stack, Ticket};
pub use transfer::{Direction, FastPath, Progress, Transfer};
pub use waiters::{Census, Membership, Question, Sightings, observe_naps};

type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

/// Times and spans are microseconds of `CLOCK_MONOTONIC`.
const MILLISECOND: u64 = 1_000;
const SECOND: u64 = 1_000_000;
const NEVER: u64 = u64::MAX;
