//! Many processes on one interface, at a cost for each packet that does not depend on their number.
//!
//! A ring of a process's own has a filter and a tc program that run on every packet. So only the
//! first few processes get such a ring. The others **lease** a small one from the **dispatcher**, a
//! process that there is one of for each interface and user. Its rings form a fanout group, and one
//! look-up in one map chooses the ring for a packet.
//!
//! - The kernel renumbers a group when a member leaves. So the dispatcher holds every ring for as
//!   long as it lives, and lends it again when a lease has ended.
//! - A lease is a Unix connection. It ends when its last copy closes, even after `SIGKILL`, and the
//!   dispatcher then removes the rules that are left.
//! - If the dispatcher dies, its tc program goes with it, and the kernel sees every packet again.
//! - Users share no map, and each end of a lease proves that it has `CAP_NET_ADMIN`.

mod board;
mod greeting;
mod lease;
mod name;
mod pool;
mod programs;
mod server;

pub use self::lease::Launcher;
pub(super) use self::lease::Lease;
pub(super) use self::name::claim_own_ring;
pub use self::server::dispatch;

/// The most members of a group. The first takes the frames that have no rule, and is never lent.
const MOST_RINGS: usize = 4096;
/// The rules that all of a group's rings have between them.
const MOST_RULES: u32 = 65_536;
/// A slot holds a short request. A longer frame waits in the socket, and takes a `recv`.
const SLOT_LEN: usize = 512;
/// Two slots for each connection that a lessee may have.
const RING_LEN: usize = 64 << 10;
