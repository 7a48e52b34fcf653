//! What a stack asks of Linux that takes privileges or a real network.
//!
//! These calls are cold, so they go through a trait object, and unit tests put a fake in its place.
//! Ordinary calls on the program's own descriptors, which any user may make, are made directly.

mod icmp;
mod linux;
mod loopback;
mod namespace;
mod observer;
mod privileges;
mod replay;
mod watch;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use shunt_device::FlowKey;
use shunt_handover::{Failure, LateSegment, Outlook, Refusal, SocketInfo, Stream};
use shunt_netlink::{Change, Entry, IpoibAddress, Link, Mac, Route, RouteKind, RouteQuery};
use shunt_policy::{Direction, Flow, Objection, Tracking};
use shunt_ring::{Backend, IpoibPeer};
use shunt_stats::Reason;
use shunt_sys::Result;
use shunt_tcp::{Options, Seq, SeqRange, Snapshot};

pub(crate) use self::icmp::Advice;
pub(crate) use self::linux::Linux;
pub(crate) use self::loopback::LOOPBACK;
pub use self::loopback::Loopback;
pub use self::namespace::Namespace;
pub(crate) use self::privileges::Privileges;
pub use self::privileges::{ESSENTIAL_CAPABILITIES, NEEDED_CAPABILITIES, Raised};
pub(crate) use self::replay::{Replay, namespace_of};
pub use self::watch::Watch;
use crate::SleepList;
use crate::rings::RingSlot;
use crate::socket::Socket;

/// A device, and why it is not the one that was wanted.
pub(crate) type Chosen = (Backend, Option<String>);

/// What a rebuilt socket is shown before it runs again.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Missed<'a> {
    /// Bytes that the engine held behind a gap.
    Held(SeqRange),
    Fin(Seq),
    Reset(Seq),
    /// An IP packet that arrived after the engine had stopped.
    Packet(&'a [u8]),
}

/// The gist of the host's policy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outline {
    /// No flow can meet an objection.
    pub(crate) is_empty: bool,
    /// Connection tracking is on.
    pub(crate) tracks: bool,
    pub(crate) has_firewall: bool,
}

/// How the [reviewer](crate::Reviewer) hears of changes, and keeps the kernel's tables alive. These
/// calls can wait for the kernel's locks, so no stack's lock is held.
pub(crate) trait Observer: Send {
    /// Has `sleep` end when there is something to take.
    fn watch_during(&self, sleep: &mut SleepList);
    fn take_changes(&mut self, report: &mut dyn FnMut(Change));
    fn take_advice(&mut self, report: &mut dyn FnMut(Advice));
    /// Gives the kernel advice again, for a connection that has been handed back.
    fn repeat(&mut self, advice: &Advice);
    /// Publishes the host's policy anew if verdicts may have changed, and says whether they may.
    fn follow_policy(&mut self, is_thorough: bool) -> bool;
    /// Has the kernel check a neighbour, as it would if it sent to it, unless an Ethernet address
    /// is `confirmed` to work. Returns the kernel's address for it, if that has come to light.
    fn use_neighbour(
        &mut self,
        interface: u32,
        address: IpAddr,
        confirmed: Option<Mac>,
    ) -> Option<Mac>;
    /// Renews a flow's tracking entry, as one of its packets would.
    fn keep_tracked(&mut self, flow: &Flow, entry: &Entry);
    fn untrack(&mut self, flow: &Flow);
}

/// One stack's view of the kernel.
pub(crate) trait Kernel: Send {
    /// Connects to the calling thread's network namespace.
    fn open(&mut self) -> Result<(), Reason>;
    /// Gets what judging a flow and handing it back need. The process must have a ring.
    fn equip(&mut self) -> Result<(), Reason>;
    fn close(&mut self);
    /// Whether the socket belongs to the namespace that is open.
    fn is_home_of(&self, fd: BorrowedFd<'_>) -> bool;
    /// Subscribes to changes of links. The descriptor is readable while there are some to take.
    fn follow_links(&mut self) -> Result<BorrowedFd<'_>>;
    /// Adds joins and leaves to that subscription.
    fn follow_memberships(&mut self) -> Result<()>;
    fn take_changes(&mut self, report: &mut dyn FnMut(Change));

    /// Takes the policy that was last published, and forgets what its sets held.
    fn reread_policy(&mut self);
    fn policy(&self) -> Outline;
    fn tracking(
        &mut self,
        protocol: u8,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<Option<Entry>>;
    fn judge(
        &mut self,
        flow: &Flow,
        direction: Direction,
        tracking: Tracking,
    ) -> Result<(), Objection>;

    /// The interfaces on which a device is worth trying.
    fn usable_links(&self) -> Result<Vec<Link>, Reason>;
    /// Opens a device that can hold about `backlog` bytes of datagrams.
    fn open_device(&self, link: &Link, backlog: usize) -> Result<Chosen, Reason>;
    fn link(&mut self, interface: u32) -> Result<Link>;

    fn addresses(&mut self, interface: u32) -> Vec<IpAddr>;
    fn route(&mut self, query: &RouteQuery) -> Result<Route>;
    fn route_kind(&mut self, address: IpAddr, interface: Option<u32>) -> Result<RouteKind>;
    /// Has later routes follow any change in an interface's MTU or hop limit.
    fn forget_links(&mut self);
    fn neighbour(&mut self, interface: u32, address: IpAddr) -> Option<Mac>;
    fn ipoib_neighbour(&mut self, interface: u32, address: IpAddr) -> Option<IpoibAddress>;

    /// Asks the subnet for the path to the next hop of `route`, and waits.
    fn ipoib_peer(&self, route: &Route, hardware: &IpoibAddress) -> std::io::Result<IpoibPeer>;
    fn local_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr>;
    fn peer_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr>;
    /// The inode of the socket that would now get a datagram of this flow.
    fn udp_receiver(&mut self, from: SocketAddr, to: SocketAddr, interface: u32) -> Option<u64>;
    /// Delivers an IP packet as if it had arrived on `interface`. If `segment_size` is not 0, the
    /// packet holds several payloads of that size.
    fn inject(&mut self, packet: &mut [u8], segment_size: usize, interface: u32);
    /// Whether an injected segment has been seen to pass the firewall.
    fn injection_works(&self) -> bool;

    /// Checks that a connection could be adopted and handed back.
    fn inspect(&mut self, fd: BorrowedFd<'_>) -> Result<SocketInfo, Refusal>;
    /// A blank stream for `socket`. The watcher now knows of it, and of `slot`'s flow rules.
    fn guard(&mut self, socket: &Socket, slot: &mut RingSlot) -> Result<Stream, Reason>;
    /// Moves a connection, whose `flow` is steered to `slot`, out of its socket and into `stream`.
    /// Returns its state and the time of that.
    fn freeze(
        &mut self,
        socket: &Socket,
        info: &SocketInfo,
        stream: &mut Stream,
        steered: (&FlowKey, &mut RingSlot),
    ) -> Result<(Snapshot, u64), Refusal>;
    /// Moves what has landed in a socket since it froze into its stream.
    fn collect_late(&mut self, fd: BorrowedFd<'_>, stream: &mut Stream) -> Result<LateSegment>;
    /// The engine's options, as a frozen socket stores them.
    fn stored_options(&self, fd: BorrowedFd<'_>, stream: &Stream) -> Option<Options>;
    /// Rebuilds the connection in its socket, which stays silent until [`resume`](Self::resume).
    fn restore(
        &mut self,
        fd: BorrowedFd<'_>,
        stream: &mut Stream,
        outlook: Outlook,
    ) -> Result<(), Failure>;
    /// A replay that fails costs only the peer's retransmission.
    fn replay(&mut self, fd: BorrowedFd<'_>, stream: &Stream, missed: Missed<'_>);
    fn resume(&mut self, fd: BorrowedFd<'_>, stream: &Stream) -> Result<(), Failure>;
    /// Has the watcher go on trying a hand-back that has failed.
    fn delegate(&mut self, fd: BorrowedFd<'_>, stream: &mut Stream, outlook: Outlook)
    -> Result<()>;
    fn reset(&mut self, fd: BorrowedFd<'_>, stream: &Stream);

    /// Has the watcher close its copies of the streams' sockets, without waiting for that.
    fn release(&mut self, streams: &[Stream]);
}
