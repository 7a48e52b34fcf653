//! What the host's policy would do to the steady packets of a flow. Accelerated packets skip the
//! kernel, so a flow may be accelerated only if every one of them would pass unchanged.
//!
//! A [`Reader`] translates nftables, iptables, tc and IPsec into one form, and publishes it as a
//! [`Policy`]. A [`Judge`] runs that for a packet of which only the flow's own bits are known.
//! Where a match could go either way it follows both, and the flow passes if every path accepts it.
//!
//! # Invariants
//! - A match that is not understood could go either way. A statement that is not understood is an
//!   objection for the flows that can reach it.
//! - Reading changes no verdict: it never switches tracking on, and as root it creates no legacy table.
//! - Large sets are never copied. The kernel is asked about one key at a time.

#![deny(unsafe_code)]

mod bits;
#[allow(unsafe_code)]
mod bpf;
mod cgroup;
mod fields;
mod flow;
mod hooks;
mod interfaces;
mod ipsec;
mod ipset;
mod judge;
mod kept_file;
mod nftables;
mod policy;
mod questions;
mod reader;
mod routes;
mod rules;
mod subscription;
mod tc;
mod xtables;

pub use flow::{Direction, Flow, Objection, ObjectionKind, Tracking};
pub use judge::Judge;
pub use policy::Policy;
pub use reader::Reader;
