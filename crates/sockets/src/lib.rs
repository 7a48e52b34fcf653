//! What a TCP or UDP socket does, and when it is adopted or handed back.
//!
//! A [`Stack`] holds sockets and one ring for each interface that they use, under its caller's lock.
//!
//! - Every socket is a real kernel socket. An adopted one is in no kernel epoll set.
//! - No method waits for the network: one that would says so, and the caller waits.
//! - Nothing is sent or handed back while a received frame is being read. Such work goes on the
//!   timer queue, which is settled before the method returns.
//! - A socket is adopted only when everything that its hand-back needs is at hand.
//!
//! | Word | Meaning |
//! |---|---|
//! | bar | Leave a socket to the kernel for good |
//! | port | A stack's place for one ring. UDP and TCP ports have the type `u16`. |
//! | kernel side | What the kernel still gets for a stack: announcements, and datagrams not steered |
//! | share, claim | A socket's record in memory that forked processes share; counting oneself there |
//! | [`Inheritance`] | A socket that a spawned program may hold. The extra API's loans are buffers. |
//! | start afresh | Forget, in a forked child, whatever is the parent's |

mod address;
mod adoption;
mod batch;
mod cmsg;
mod control;
mod counting;
mod datagram;
mod device_probe;
mod epoll_set;
mod express;
mod extra;
mod host;
mod inheritance;
mod interest;
mod iov_cursor;
mod network;
mod poll;
mod privileges;
mod recv_request;
mod replay;
mod rings;
mod send_request;
mod share;
mod sleep;
mod socket;
mod stack;
mod stream;
mod ticket;
mod timer_queue;
mod transfer;
mod upkeep;
mod watch;

pub use address::Addressee;
pub use adoption::{Adoption, Occasion};
pub use epoll_set::{EpollSet, SetHold};
pub use express::AtOnce;
pub use extra::{Attachment, Borrower, Details, Extra, LONGEST_LOAN, LentBuffers};
pub use host::{Host, HostHold, STACK_LIMIT};
pub use inheritance::{Identity, Inheritance};
pub use privileges::NEEDED_CAPABILITIES;
pub use recv_request::RecvRequest;
pub use rings::OpenedRing;
pub use send_request::{MSG_DUMMY, SendRequest};
pub use share::{OwnedElsewhere, Sharing};
pub use sleep::{SleepList, Waker, poll_now};
pub use socket::{Origin, SocketId, Transport};
pub use stack::Stack;
pub use stream::FileRange;
pub use ticket::{KernelCall, Ticket};
pub use transfer::{Direction, Progress, Transfer};

type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

/// Times and spans are microseconds of `CLOCK_MONOTONIC`.
const MILLISECOND: u64 = 1_000;
const SECOND: u64 = 1_000_000;
const NEVER: u64 = u64::MAX;
