//! What a stack tells the reviewer about its flows, and what it gets back.

use shunt_device::FlowKey;
use shunt_netlink::{LinkKind, Mac, RouteKind};
use shunt_policy::{Direction, Objection};
use shunt_ring::Ring;
use shunt_stats::Reason;

use super::Scope;
use crate::carrier::datagram::{DestinationKey, GroupKey};
use crate::kernel::Advice;
use crate::network::{BOTH_WAYS, Path, Permit};
use crate::{SECOND, SocketId};

/// What one hold of the lock may do. A look takes tens of nanoseconds.
const MOST_LOOKS: usize = 1024;
const MOST_CLAIMS: usize = 128;
/// A flow that has carried no packet for this long is idle.
const IDLE: u64 = 2 * SECOND;
/// A UDP socket with more flows than this gives the idle ones back, so reviews stay cheap.
const MANY_FLOWS: usize = 64;

/// The part of a socket that a claim is about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Subject {
    Connection {
        is_cut_off: bool,
        /// Its peer has acknowledged new bytes since the last routine pass.
        has_progressed: bool,
    },
    Destination(DestinationKey),
    Steered(FlowKey),
    Group(GroupKey),
}

impl Subject {
    pub(super) fn is_cut_off(self) -> bool {
        matches!(self, Self::Connection { is_cut_off: true, .. })
    }

    pub(super) fn directions(self) -> &'static [Direction] {
        match self {
            Self::Connection { .. } => BOTH_WAYS,
            Self::Destination(_) => &[Direction::Out],
            Self::Steered(_) | Self::Group(_) => &[Direction::In],
        }
    }
}

/// A copy of the grounds on which one flow is accelerated.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    /// The socket, and its generation.
    pub(super) owner: (SocketId, u32),
    pub(crate) subject: Subject,
    pub(super) permit: Permit,
    pub(super) path: Option<Path>,
    /// It has carried packets since the last routine pass. Only such a pass knows.
    pub(super) is_active: bool,
    pub(super) is_expendable: bool,
    /// Its path must be checked, and not only the policy.
    pub(super) is_path_in_doubt: bool,
    /// Its local address is a group, or is on its ring's interface.
    pub(super) has_address: bool,
    /// Its frames go to the Ethernet address of a neighbour.
    pub(super) has_neighbour: bool,
}

impl Claim {
    pub(crate) fn stands_for_many(&self) -> bool {
        self.permit.flow.remote_ip.is_none()
    }
}

/// How a claim has ceased to hold, or that it holds again.
#[derive(Debug)]
pub(crate) enum Finding {
    /// Its next hop has this Ethernet address now.
    Moved(Mac),
    /// The kernel must carry it until it has been learnt again.
    Lapsed(Reason),
    /// The kernel would have no address, route or next hop for it.
    Unreachable,
    /// A connection that was cut off may go on.
    Cleared,
    /// With whether connection tracking has lost its entry.
    Forbidden(Objection, bool),
    /// A router has sent this about a connection, and its frozen socket has ignored it.
    Advised(Advice),
}

/// How far a pass has come in a stack.
#[derive(Debug)]
pub(crate) struct Cursor {
    pub(crate) socket: u32,
    /// How many of that socket's destinations and steered flows are left. They are visited from the
    /// last, so that removing those behind the cursor moves none that is ahead.
    pub(crate) destinations: usize,
    pub(crate) flows: usize,
}

impl Cursor {
    pub(crate) fn at(socket: u32) -> Self {
        Self { socket, destinations: usize::MAX, flows: usize::MAX }
    }
}

impl Default for Cursor {
    fn default() -> Self {
        Self::at(0)
    }
}

/// Collects the claims that one step of a pass examines.
pub(crate) struct Claims<'a> {
    scope: &'a Scope,
    has_policy: bool,
    now: u64,
    owner: (SocketId, u32),
    has_many_flows: bool,
    looks: usize,
    list: Vec<Claim>,
}

impl<'a> Claims<'a> {
    pub(super) fn new(scope: &'a Scope, has_policy: bool, now: u64) -> Self {
        let (owner, list) = ((SocketId(0), 0), Vec::new());
        Self { scope, has_policy, now, owner, has_many_flows: false, looks: 0, list }
    }

    pub(crate) fn scope(&self) -> &Scope {
        self.scope
    }

    /// Whether the pass has the policy judge every flow.
    pub(crate) fn doubts_policy(&self) -> bool {
        self.scope.has_policy_changed || self.scope.is_routine && self.has_policy
    }

    pub(crate) fn is_full(&self) -> bool {
        self.looks >= MOST_LOOKS || self.list.len() >= MOST_CLAIMS
    }

    /// The offers that follow are this socket's.
    pub(crate) fn begin_socket(&mut self, id: SocketId, generation: u32) {
        (self.owner, self.has_many_flows) = ((id, generation), false);
        self.looks += 1;
    }

    /// The offers that follow are some of `count` flows of one kind.
    pub(crate) fn begin_flows(&mut self, count: usize) {
        self.has_many_flows = count > MANY_FLOWS;
    }

    /// Takes a claim if the pass concerns its flow. `take_activity` says whether the flow has
    /// carried packets since it was last called.
    pub(crate) fn offer(
        &mut self,
        subject: Subject,
        (permit, path): (&mut Permit, Option<&Path>),
        ring: &mut Ring,
        take_activity: impl FnOnce(&mut Ring) -> bool,
    ) {
        self.looks += 1;
        let Self { scope, now, .. } = *self;
        let is_active = scope.is_routine && take_activity(ring);
        if is_active {
            permit.used_at = now;
        }
        let is_idle = now.saturating_sub(permit.used_at) >= IDLE;
        let is_expendable = scope.is_routine && is_idle && self.has_many_flows;
        let is_path_in_doubt =
            is_active || subject.is_cut_off() || scope.touches(&permit.flow, path);
        if is_idle && scope.is_for_busy_flows
            || !(is_path_in_doubt || self.doubts_policy() || is_expendable)
        {
            return;
        }
        let local = permit.flow.local.ip();
        self.list.push(Claim {
            owner: self.owner,
            subject,
            permit: *permit,
            path: path.copied(),
            is_active,
            is_expendable,
            is_path_in_doubt,
            has_address: local.is_multicast() || ring.has_address(local),
            has_neighbour: ring.link().kind != LinkKind::Infiniband
                && path.is_some_and(|path| path.hop.route.kind == RouteKind::Unicast),
        });
    }

    pub(super) fn looks(&self) -> usize {
        self.looks
    }

    pub(super) fn into_list(self) -> Vec<Claim> {
        self.list
    }
}
