//! One device queue on one interface.

mod backend;

pub use backend::{Backend, DeviceKind, IpoibPeer, OpenError};
