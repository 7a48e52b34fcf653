//! Reliable connections (RC) over verbs or DevX, and two things built on them: [`ping`] and
//! [`WriteRings`].
//!
//! The interface is safe. A card touches only [`Buffer`]s, whose bytes are copied in and out and
//! never lent, and a buffer is deregistered before it is unmapped: a request that outlives its
//! buffer fails. Every wait ends, with an error if the device dies or a timeout passes.
//!
//! ```no_run
//! use shunt_rdma::{Adapter, Api, PeerAccess, RingOptions, Rings, Selection, WriteRings};
//!
//! let adapter = Adapter::open(&Selection::default(), Api::Devx)?;
//! let table = adapter.buffer(4096, PeerAccess { read: true, write: true })?;
//! let rings = WriteRings::new(&adapter, &RingOptions::default())?;
//! rings.fill(Rings::One(0), table.remote(), &[0xff; 64], 64)?;
//! rings.write(Rings::One(0), table.remote().at(128), b"an entry")?;
//! rings.drain()?;
//! # Ok::<(), shunt_rdma::Error>(())
//! ```

mod adapter;
mod buffer;
mod connection;
mod devx;
mod endpoint;
mod error;
pub mod ping;
mod verbs;
mod wait;
mod write_ring;

pub use adapter::{Adapter, Api, Selection};
pub use buffer::{Buffer, DeviceBuffer, Remote, Span};
pub use connection::{Action, Connection, ReceiveSlots, Received, Request};
pub use devx::Doorbell;
pub use endpoint::{Endpoint, Fabric};
pub use error::{Error, Result};
pub use shunt_verbs::{Mtu, PeerAccess};
pub use write_ring::{RingOptions, Rings, WriteRings};
