//! The grounds on which a flow was taken from the kernel, kept so that they can be checked again.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use shunt_device::Protocol;
use shunt_netlink::RouteQuery;
use shunt_policy::Flow;

use super::Tracked;
use crate::rings::Hop;

/// The host's policy has let a flow pass.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Permit {
    pub(crate) flow: Flow,
    /// What connection tracking said then.
    pub(crate) tracked: Tracked,
    /// When a review last found that the flow had carried packets.
    pub(crate) used_at: u64,
}

/// The way by which a flow's packets leave, and the question to which that was the answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Path {
    pub(crate) query: RouteQuery,
    pub(crate) hop: Hop,
}

impl Path {
    /// The flow of the socket `fd` that takes this path.
    pub(crate) fn flow(&self, fd: BorrowedFd<'_>, protocol: Protocol) -> Flow {
        let Self { query, hop } = self;
        let local = SocketAddr::new(hop.route.source, query.source_port);
        let remote = SocketAddr::new(query.destination, query.destination_port);
        let flow = flow_of(fd, protocol, (local, Some(remote)), hop.route.interface);
        Flow { mark: query.mark, tos: query.tos, ..flow }
    }
}

/// A flow of the socket `fd`, between its local address and one remote address or any.
pub(crate) fn flow_of(
    fd: BorrowedFd<'_>,
    protocol: Protocol,
    (local, remote): (SocketAddr, Option<SocketAddr>),
    interface: u32,
) -> Flow {
    let (uid, gid) = rustix::fs::fstat(fd).map_or((0, 0), |status| (status.st_uid, status.st_gid));
    let local = SocketAddr::new(local.ip().to_canonical(), local.port());
    let (remote_ip, remote_port) = remote.map(|it| (it.ip().to_canonical(), it.port())).unzip();
    Flow { remote_ip, remote_port, uid, gid, ..Flow::new(protocol as u8, local, interface) }
}
