//! A card's queue pair: its send and receive queues, buffers, signalling, and its life from
//! bring-up through draining to recovery.
//!
//! A [`QueuePair`] is a [`shunt_device::Device`] made of two parts. Its [`Control`] gives the card
//! commands: [`RdmaControl`] does so through rdma-core. Its [`DataPath`] posts work: [`Direct`]
//! writes mlx5 WQEs itself, and [`Verbs`] calls the NIC's driver library. Completions are read by
//! `shunt-cq-mgr`.

mod control;
mod data_path;
mod direct;
mod error;
mod link;
mod plan;
mod queue_pair;
mod rdma;
#[cfg(test)]
mod tests;
mod verbs;

pub use control::{Control, Notice, rule_tag};
pub use data_path::{DataPath, Outbound, Parts};
pub use direct::{
    Direct, DirectMemory, PacketOptions, Payload, PostError, ReceiveMemory, ReceiveQueue, Reliable,
    SendMemory, SendPolicy, SendQueue, StridingSlots, Tracking,
};
pub use error::OpenError;
pub use link::{IpoibPeer, Link};
pub use plan::{Buffers, Features, Plan};
pub use queue_pair::QueuePair;
pub use rdma::{Attachment, Failover, RdmaControl, RdmaDevice};
pub use verbs::Verbs;
