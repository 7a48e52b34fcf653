//! Moves a live TCP connection out of a kernel socket and back into it, even after a crash.
//!
//! The caller owns steering and the engine, and calls this crate in steps:
//!
//! | Adopting | Handing back |
//! |---|---|
//! | [`Handover::inspect`] | [`Handover::restore`] |
//! | [`SharedArena::stream`], [`Watcher::guard`] | [`Handover::replay_held`] |
//! | *steer the flow* | *unsteer the flow* |
//! | [`freeze`] | [`Handover::replay`] what the device still has |
//! | [`collect_late_segment`], a moment later | [`Handover::resume`], [`Watcher::release`] |
//!
//! # Invariants
//! - At every instant either the socket or its [`Stream`] holds the whole connection, and the
//!   stream's record says which. So [`watch`] can finish whatever a dead program had begun.
//! - A frozen socket drops every segment, sends none, and fails every read and write.
//! - If the kernel refuses a step of hand-back, the connection survives: the socket stays frozen,
//!   and every step can be repeated.
//! - Nothing blocks on a socket, raises a signal or changes a descriptor's flags.
//!
//! # What a hand-back keeps
//! Hand-back disconnects the socket and connects it again in repair mode. ECN, the timestamp clock,
//! the minimum round-trip time and most options survive that. Hand-back restores the MSS, window
//! scales, SACK, windows, buffer sizes and their locks, the window clamp and the timer bounds.
//! These are reset: `TCP_INFO`'s totals, the congestion state, the SACK scoreboard and an automatic
//! flow label. `IPV6_V6ONLY` reads 1 on a connection that was accepted over IPv6.

mod arena;
mod catch_up;
mod eligibility;
mod error;
mod freeze;
mod heartbeat;
mod inject;
mod inspect;
mod kernel;
mod late_segment;
mod limits;
mod mark;
mod ownership;
mod reconnect;
mod record;
mod refill;
mod replay;
mod restore;
mod resume;
mod ring;
mod settings;
mod shared_arena;
mod stamp_requests;
mod stream;
mod timestamps;
mod watcher;

use std::net::Ipv4Addr;

use rustix::thread::{CapabilitySet, capabilities};
use shunt_netlink::{Conntrack, Netlink};
use shunt_sys::Errno;

pub use eligibility::check_plain;
pub use error::{Failure, Refusal};
pub use freeze::{Origin, freeze};
pub use heartbeat::{Fate, Heartbeat, Request};
pub use inject::Injector;
pub use inspect::{SocketInfo, automatic_flow_label};
pub use late_segment::{LateSegment, collect_late_segment};
pub use mark::is_frozen;
pub use restore::Outlook;
pub use ring::ByteRing;
pub use shared_arena::SharedArena;
pub use stamp_requests::StampRequest;
pub use stream::{BoolOption, Progress, Stream};
pub use watcher::{Command, PASSED_FD, Persistence, Program, Watcher, watch};

type Result<T, E = Errno> = std::result::Result<T, E>;

/// The raw and netlink sockets that hand-back needs in one network namespace. They are opened
/// before any adoption, so that a hand-back cannot fail for lack of them.
pub struct Handover {
    injector: Injector,
    replay_probe: replay::ReplayProbe,
    netlink: Netlink,
    conntrack: Conntrack,
    limits: limits::Limits,
    /// `SO_NETNS_COOKIE`.
    namespace: u64,
}

impl Handover {
    /// Opens it in the calling thread's namespace. Without `CAP_NET_ADMIN` and `CAP_NET_RAW` it
    /// gives `EPERM`; before Linux 5.14, `ENOPROTOOPT`.
    pub fn open() -> Result<Self> {
        let held = capabilities(None)?.effective;
        if !held.contains(CapabilitySet::NET_ADMIN) {
            return Err(Errno::PERM);
        }
        let injector = Injector::open()?;
        let socket = injector.socket(Ipv4Addr::UNSPECIFIED.into())?;
        let namespace = kernel::get(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE)?;
        let limits = limits::Limits::read(socket);
        let (netlink, conntrack) = (Netlink::open()?, Conntrack::open()?);
        Ok(Self {
            injector,
            replay_probe: replay::ReplayProbe::default(),
            netlink,
            conntrack,
            limits,
            namespace,
        })
    }
}
