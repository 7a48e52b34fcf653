//! Safe owners of rdma-core objects.
//!
//! libibverbs and libmlx5 are loaded when a [`Context`] is first opened, so a host without them
//! still runs Shunt. Each owner keeps alive what its object rests on, and destroys it when dropped.
//! A forked child must neither use nor drop its parent's owners: the kernel's objects are shared.
//! Calls into rdma-core may change `errno`.

mod address;
mod channel;
mod clock;
mod completion;
mod context;
mod device_memory;
pub mod devx;
mod drops;
mod error;
pub mod ffi;
mod flow;
mod foreign;
mod library;
mod mappings;
mod matcher;
mod memory;
mod owned;
mod port;
mod query;
mod queue_pair;
mod reliable;
mod striding;
mod subnet;

pub use address::{AddressHandle, GlobalPath, Path};
pub use channel::CompletionChannel;
pub use clock::{CardClock, Reading, TICK_BITS};
pub use completion::{CompletionQueue, Moderation};
pub use context::Context;
pub use device_memory::DeviceMemory;
pub use drops::DropCount;
pub use error::{Error, Result};
pub use flow::{Flow, FlowRule, LinkMatch};
pub use foreign::destroy_flow;
pub use mappings::keep_mappings_from_children;
pub use memory::{MemoryRegion, PeerAccess, ProtectionDomain};
pub use port::{Gid, Port, Sysfs};
pub use query::{Event, Limits, PortStatus, TickRate};
pub use queue_pair::{QueuePair, QueueSizes, State, Transport};
pub use reliable::{Mtu, Peering};
pub use striding::StridingQueue;
pub use subnet::{PathQuery, SubnetPath};
