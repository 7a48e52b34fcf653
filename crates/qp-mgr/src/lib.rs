//! The send and receive queues of an mlx5 queue pair, written directly in their memory.
//!
//! A queue never overwrites a WQE that the card may still read: when it is full it says so. Neither
//! reads completions; its user passes on what `shunt-cq-mgr` finds. [`SendQueue::post`] serves any
//! transport, and the WQEs of raw packets, IPoIB and reliable connections are built on it.

mod ipoib;
mod packet;
mod receive;
mod reliable;
mod send;

pub use ipoib::IpoibPayload;
pub use packet::PacketOptions;
pub use receive::{ReceiveMemory, ReceiveQueue};
pub use reliable::{Payload, Reliable};
pub use send::{PostError, SendMemory, SendPolicy, SendQueue, Tracking};

#[cfg(test)]
mod tests;
