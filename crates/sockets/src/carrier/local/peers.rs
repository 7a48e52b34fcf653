//! What a stack's connections to peers on this host have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use shunt_local::{Address, Doorbell, Meeting, Peer, Refusal};
use shunt_netlink::Diagnostics;
use shunt_stats::Reason;

use crate::kernel::{Loopback, namespace_of};
use crate::network::Network;
use crate::socket::Socket;
use crate::{SECOND, SocketId};

/// Each meeting holds a descriptor, so there are only so many, and only for so long.
const MOST_MEETINGS: usize = 64;
const MEETING_LIFETIME: u64 = 2 * SECOND;
/// Each connection takes one of the process's mappings, of which Linux allows 65,530 by default.
const MOST_CONNECTIONS: usize = 16_384;

struct Pending {
    meeting: Meeting,
    /// The socket's number may have passed to another.
    inode: u64,
    since: u64,
}

#[derive(Default)]
pub(crate) struct Peers {
    /// The connections that each poll looks at. The others' peers ring the doorbell.
    pub(crate) polled: Vec<SocketId>,
    all: BTreeSet<SocketId>,
    meetings: BTreeMap<SocketId, Pending>,
    /// With the cookie of its namespace.
    doorbell: Option<(Doorbell, u64)>,
    diagnostics: Option<Diagnostics>,
    loopback: Option<Loopback>,
}

impl Peers {
    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Wakes a peer. Returns false if it cannot be reached.
    #[cold]
    pub(crate) fn ring(&self, peer: &Address) -> bool {
        self.doorbell.as_ref().is_some_and(|(doorbell, _)| doorbell.ring(peer).is_ok())
    }

    /// Adds the connections whose peers have rung to `rung`. Returns all of them if some rings were lost.
    pub(crate) fn answer(&self, rung: &mut impl Extend<SocketId>) -> Vec<SocketId> {
        let take = |(it, _): &(Doorbell, _)| it.take(|token| rung.extend([SocketId(token)]));
        if self.doorbell.as_ref().is_none_or(take) {
            Vec::new()
        } else {
            self.all.iter().copied().collect()
        }
    }

    pub(super) fn add(&mut self, id: SocketId) {
        self.all.insert(id);
    }

    pub(super) fn remove(&mut self, id: SocketId) {
        self.all.remove(&id);
        self.polled.retain(|&other| other != id);
    }

    /// Where the peer of `socket` can wake this stack.
    pub(super) fn address(
        &mut self,
        socket: &Socket,
        network: &mut Network,
    ) -> Result<Address, Reason> {
        if self.doorbell.is_none() {
            let doorbell = Doorbell::open().map_err(|_| Reason::NoResources)?;
            let cookie = namespace_of(doorbell.as_fd()).map_err(|_| Reason::NoResources)?;
            network.watch_doorbell(doorbell.as_fd())?;
            self.doorbell = Some((doorbell, cookie));
        }
        match &self.doorbell {
            _ if self.all.len() >= MOST_CONNECTIONS => Err(Reason::NoResources),
            Some((doorbell, cookie)) if namespace_of(socket.fd()) == Ok(*cookie) => {
                Ok(doorbell.address(socket.id().0))
            }
            _ => Err(Reason::Namespace),
        }
    }

    /// Returns whether the owner of the other end of `socket` has come to its meeting.
    pub(super) fn make_contact(
        &mut self,
        socket: &Socket,
        ends: [SocketAddr; 2],
        now: u64,
    ) -> Result<bool, Refusal> {
        let (id, inode) = (socket.id(), socket.inode());
        let own = self.meetings.remove(&id).filter(|it| it.inode == inode);
        self.meetings.retain(|_, it| now - it.since < MEETING_LIFETIME);
        let mut pending = match own {
            Some(pending) => pending,
            None if self.meetings.len() >= MOST_MEETINGS => return Ok(false),
            None => Pending { meeting: Meeting::begin(ends)?, inode, since: now },
        };
        let has_come = pending.meeting.make_contact(|| self.find(ends))?;
        if pending.meeting.is_open() && (has_come || now - pending.since < MEETING_LIFETIME) {
            self.meetings.insert(id, pending);
        }
        Ok(has_come)
    }

    /// The other end of a connection, if it is a socket of this namespace.
    pub(super) fn find(&mut self, ends: [SocketAddr; 2]) -> Result<Peer, Refusal> {
        let diagnostics = self.diagnostics.take().map_or_else(Diagnostics::open, Ok)?;
        Peer::find(self.diagnostics.insert(diagnostics), ends)
    }

    pub(super) fn is_loopback_shaped(&mut self) -> shunt_sys::Result<bool> {
        let loopback = self.loopback.take().map_or_else(Loopback::open, Ok)?;
        self.loopback.insert(loopback).is_shaped()
    }

    /// Takes the next step of the meeting of the socket `id`, whose descriptor is `fd`.
    pub(super) fn advance(
        &mut self,
        (id, fd): (SocketId, BorrowedFd<'_>),
        address: Address,
    ) -> Result<Option<shunt_local::Agreement>, Refusal> {
        let pending = self.meetings.get_mut(&id).ok_or(Refusal::Left)?;
        let result = pending.meeting.advance(fd, address);
        if !matches!(result, Ok(None)) {
            self.meetings.remove(&id);
        }
        result
    }

    /// Ends any meeting of the socket's.
    pub(crate) fn cancel_meeting(&mut self, id: SocketId) {
        self.meetings.remove(&id);
    }
}
