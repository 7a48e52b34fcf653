//! A software ConnectX, as strict as a card.
//!
//! A [`Card`] sees only what a card sees: queue memory, doorbell records, the doorbell page,
//! registered regions and flow rules. It decodes them with its own code, since sharing the driver's
//! layouts would hide a wrong offset. Whatever it refuses is recorded as a [`Violation`].
//!
//! It has no thread. Its owner steps it:
//!
//! | When | Call |
//! |---|---|
//! | After each write to a send register | [`Card::after_doorbell`] |
//! | Before reading a completion queue that looks empty | [`Card::before_poll`] |
//! | After arming a completion queue, before sleeping on [`Card::wake_fd`] | [`Card::before_sleep`] |
//! | Every few milliseconds | [`Card::maintain`] |
//!
//! These are never inlined, so that a profiler can leave the model's cost out.

mod bytes;
mod card;
mod commands;
mod config;
mod cq;
mod doorbell;
mod error;
mod fabric;
mod fault;
mod flow;
mod memory;
mod pacer;
mod packet;
mod port;
mod qp;
mod receive;
mod regions;
mod send;
mod steering;
mod strides;
mod wake;
mod wire;
mod wqe;

pub use card::{Card, Counters, Event, Objects};
pub use config::Config;
pub use cq::CqLayout;
pub use error::{Error, Violation};
pub use fabric::{Address, Connection, Route};
pub use fault::{Execution, Fault};
pub use port::{Arrival, CableError, Departure, Digest, InterfacePort, MemoryPort, Port};
pub use qp::{Attachment, Halves, QpKind, QpLayout, QpRequest, QpState};
pub use regions::Access;
pub use steering::{Match, Rule, RuleId, Vlan};
pub use strides::StridingLayout;
