//! What a stack's connections to peers on this host have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use shunt_local::{Address, Doorbell, Meeting, Peer, Refusal};
use shunt_netlink::Diagnostics;
use shunt_stats::Reason;

use super::policy::Rules;
use crate::kernel::namespace_of;
use crate::lifecycle::Obstacle;
use crate::network::Network;
use crate::socket::Socket;
use crate::{Host, MILLISECOND, SECOND, SocketId};

/// Each meeting holds a descriptor, so there are only so many, and only for so long.
const MOST_MEETINGS: usize = 64;
const MEETING_LIFETIME: u64 = 2 * SECOND;
/// Each connection takes one of the process's mappings, of which Linux allows 65,530 by default.
const MOST_CONNECTIONS: usize = 16_384;
/// How long a peer or its watcher may take to return unread bytes to the kernel. After one has failed to,
/// the others get less for a while, so that a peer that never answers cannot hold up a server.
const RETURN_TIMEOUT: u64 = SECOND;
const SHORT_RETURN_TIMEOUT: u64 = 10 * MILLISECOND;
const SHORT_TIMEOUTS_LAST: u64 = 20 * SECOND;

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
    /// Those whose unread bytes are needed in the kernel.
    pub(crate) recalled: BTreeSet<SocketId>,
    short_timeouts_until: u64,
    meetings: BTreeMap<SocketId, Pending>,
    /// With the cookie of its namespace.
    doorbell: Option<(Doorbell, u64)>,
    diagnostics: Option<Diagnostics>,
    rules: Rules,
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
        self.recalled.remove(&id);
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

    /// Until when a peer that is asked now may return its bytes.
    pub(super) fn return_deadline(&self, now: u64) -> u64 {
        now + if now < self.short_timeouts_until { SHORT_RETURN_TIMEOUT } else { RETURN_TIMEOUT }
    }

    /// A peer has missed its `deadline`.
    pub(super) fn note_overdue(&mut self, deadline: u64) {
        if deadline >= self.short_timeouts_until {
            self.short_timeouts_until = deadline + SHORT_TIMEOUTS_LAST;
        }
    }

    pub(crate) fn refresh_rules(&mut self, host: &'static Host) -> Result<(), Obstacle> {
        if host.settings().skip_policy { Ok(()) } else { self.rules.refresh(host) }
    }

    /// Judges `socket`, unless it has passed this `edition` of the rules. Returns whether that took work.
    pub(super) fn judge(
        &mut self,
        socket: &Socket,
        edition: &mut u32,
        host: &Host,
    ) -> Result<bool, Reason> {
        if std::mem::replace(edition, self.rules.edition) == *edition || self.rules.are_empty() {
            return Ok(false);
        }
        let ends = socket.local.zip(socket.remote).ok_or(Reason::NotConnected)?.into();
        let peer = self.find(ends).map_err(|_| Reason::PeerLeft)?;
        self.rules.judge(socket, (ends, peer.owner), host).map(|()| true)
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
