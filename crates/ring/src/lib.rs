//! A [`Ring`]: one device queue on one interface, its flow table, and the packet formats.
//!
//! # Invariants
//! - A packet reaches its owner only after its lengths, checksums and source have been checked.
//! - A flow tag is a hint. The headers always decide.
//! - Nothing that the device took from the kernel is lost for want of an owner: it is passed on as
//!   a stray, for the caller to replay.
//! - A shared flow gets every datagram that comes by Ethernet multicast, fragmented or not.

mod address;
mod commands;
mod demux;
mod flows;
mod fragmentation;
mod groups;
mod headers;
mod packet;
mod reassembly;
mod region;
mod ring;
mod signature;
#[cfg(test)]
mod tests;

pub use address::Ip;
pub use commands::{CommandQueue, RuleState};
pub use demux::{Fate, Polled, Receiver};
pub use fragmentation::{Fragments, Uncut};
pub use headers::{Envelope, Headers};
pub use packet::{Flaw, Packet, UDP_HEADER_LEN};
pub use region::Region;
pub use ring::Ring;
pub use shunt_backend::{Backend, IpoibPeer};
