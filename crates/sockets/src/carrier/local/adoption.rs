//! Which connections can go through shared memory, and adopting one.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use libc::{SOL_SOCKET, SOL_TCP};
use shunt_local::{Agreement, Refusal};
use shunt_stats::Reason;
use shunt_sys::option;
use shunt_sys::raw::program_fd;

use super::{
    ALL_EVENTS, Evidence, INTERFACE, Incoming, LocalConnection, Outgoing, Recorder, message_counts,
    segment_counts,
};
use crate::carrier::Context;
use crate::carrier::stream::obstacle_of;
use crate::lifecycle::Obstacle;
use crate::socket::options::{OptionName, is_timeout};
use crate::socket::{Culprit, Socket};

/// The options that only the kernel's own path honours, each with its usual value.
const UNSERVED: [(OptionName, i32); 6] = [
    ((SOL_SOCKET, libc::SO_RCVLOWAT), 1),
    ((SOL_SOCKET, libc::SO_MAX_PACING_RATE), -1),
    ((SOL_SOCKET, libc::SO_TIMESTAMP), 0),
    ((SOL_SOCKET, libc::SO_TIMESTAMPNS), 0),
    ((SOL_SOCKET, libc::SO_TIMESTAMPING), 0),
    ((SOL_TCP, libc::TCP_CORK), 0),
];

/// What setting an option means for the rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Nothing,
    /// The kernel may then accept fewer bytes than the ring holds.
    Room,
    Unserved,
}

pub(crate) fn effect_of(option: OptionName) -> Effect {
    use libc::*;
    match option {
        _ if is_timeout(option) => Effect::Nothing,
        (SOL_SOCKET, SO_SNDBUF | SO_SNDBUFFORCE) | (SOL_TCP, TCP_NOTSENT_LOWAT) => Effect::Room,
        (SOL_SOCKET, SO_KEEPALIVE | SO_LINGER | SO_PRIORITY | SO_BUSY_POLL | SO_OOBINLINE)
        | (
            SOL_SOCKET,
            SO_RCVBUF | SO_RCVBUFFORCE | SO_REUSEADDR | SO_REUSEPORT | SO_INCOMING_CPU,
        )
        | (SOL_TCP, TCP_NODELAY | TCP_QUICKACK | TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT)
        | (SOL_TCP, TCP_USER_TIMEOUT | TCP_CONGESTION | TCP_LINGER2)
        | (SOL_IP, IP_TOS | IP_TTL)
        | (SOL_IPV6, IPV6_TCLASS | IPV6_UNICAST_HOPS) => Effect::Nothing,
        _ => Effect::Unserved,
    }
}

/// Whether a connection's addresses alone show that it does not leave the host.
pub(crate) fn is_on_this_host(local: Option<SocketAddr>, remote: Option<SocketAddr>) -> bool {
    let [local, remote] = [local, remote].map(|end| end.map(|it| it.ip().to_canonical()));
    remote.is_some() && local == remote
        || [local, remote].iter().flatten().any(|it| it.is_loopback())
}

fn obstacle_to_meeting(refusal: Refusal) -> Obstacle {
    tracing::debug!(%refusal, "no shared memory");
    Obstacle::Lasting(match refusal {
        Refusal::NoPeer => Reason::Loopback,
        Refusal::Unproven | Refusal::Incompatible => Reason::PeerRefused,
        Refusal::Left => Reason::PeerLeft,
        Refusal::System(_) => Reason::NoResources,
    })
}

fn check_options(socket: &Socket) -> Result<(), Obstacle> {
    let is_changed = |&((level, name), usual): &_| {
        option::get(socket.fd(), level, name).is_ok_and(|value| value != usual)
    };
    if let Some((option, _)) = UNSERVED.into_iter().find(is_changed) {
        return Err(socket.blame(Reason::SocketOption, Culprit::Option(option)).into());
    }
    shunt_handover::check_plain(socket.fd()).map_err(|refusal| {
        if let shunt_handover::Refusal::Uses(feature) = refusal {
            socket.blame(Reason::SocketOption, Culprit::Named(feature));
        }
        obstacle_of(refusal)
    })
}

impl LocalConnection {
    /// Whether the other end of a connection between two of the host's addresses is a socket here.
    pub(crate) fn has_peer(socket: &Socket, cx: &mut Context) -> bool {
        socket.local.zip(socket.remote).is_some_and(|ends| cx.local.find(ends.into()).is_ok())
    }

    /// Fails unless the peer runs under Shunt too. This comes first, because it costs the least.
    pub(crate) fn make_contact(socket: &mut Socket, cx: &mut Context) -> Result<(), Obstacle> {
        // The first meeting starts the service thread. Every system call is then dearer for good, which
        // a program that has only short connections would never earn back.
        if !cx.host.has_met_peer() && socket.is_untried(cx.clock.now()) {
            return Err(Obstacle::Peer(Reason::WarmingUp));
        }
        socket.read_remote(cx);
        let ends = socket.local.zip(socket.remote).ok_or(Obstacle::NotConnected)?;
        let has_come = cx.local.make_contact(socket, ends.into(), cx.clock.now());
        has_come.map_err(obstacle_to_meeting)?.then_some(()).ok_or(Obstacle::Peer(Reason::NoPeer))
    }

    /// Takes the next step of the meeting, and adopts the connection if that was the last.
    pub(crate) fn adopt(socket: &mut Socket, cx: &mut Context) -> Result<Box<Self>, Obstacle> {
        check_options(socket)?;
        if Evidence::shows_raw_writes(socket) {
            return Err(Obstacle::Peer(Reason::RawCalls));
        }
        let (is_policed, mut edition) = (!cx.host.settings().skip_policy, 0);
        if is_policed {
            Evidence::check_losses(socket, cx.clock.now())?;
            cx.local.refresh_rules(cx.host)?;
            cx.local.judge(socket, &mut edition, cx.host)?;
        }
        cx.host.start_watcher().map_err(|error| {
            tracing::debug!(%error, "cannot start the watcher");
            Reason::NoWatcher
        })?;
        let address = cx.local.address(socket, &mut cx.network)?;
        // The thread gives the kernel what the peer asks back while the program is busy elsewhere.
        cx.host.wake_service()?;
        let agreement = cx.local.advance((socket.id(), socket.fd()), address);
        let mut agreement =
            agreement.map_err(obstacle_to_meeting)?.ok_or(Obstacle::Peer(Reason::Meeting))?;
        let watcher = Self::take_socket(socket, &agreement, cx);
        if watcher.is_ok() {
            agreement.end.reader().poll()
        } else {
            agreement.end.reader().leave()
        }
        cx.local.ring(&agreement.peer);
        let (watcher, Agreement { end, peer, .. }, now) = (watcher?, agreement, cx.clock.now());
        cx.local.add(socket.id());
        cx.host.note_met_peer();
        // A thread that went to sleep before the stack had a doorbell does not watch it.
        cx.rings.sleepers().wake_leader();
        socket.publish_accelerated(INTERFACE);
        Ok(Box::new(Self {
            end,
            outgoing: Outgoing::new(is_policed, now),
            incoming: Incoming::new(),
            recorder: Recorder::new(cx.host.published().map(|it| it.capture())),
            peer,
            fd: program_fd(socket.fd().as_raw_fd()),
            reports_unread: option::get(socket.fd(), SOL_TCP, libc::TCP_INQ) == Ok(1),
            return_deadline: None,
            edition,
            loss_visits: 0,
            is_armed: false,
            is_polled: false,
            watcher,
            adopted_at: now,
            visited: message_counts(socket),
            reported: segment_counts(socket),
        }))
    }

    /// Has the watcher guard the socket, and the stack follow it. Returns the watcher's process ID.
    fn take_socket(
        socket: &mut Socket,
        agreement: &Agreement,
        cx: &mut Context,
    ) -> Result<i32, Obstacle> {
        let guarded = cx.host.watch().guard_local(socket, agreement, cx.host);
        let watcher = guarded.map_err(|_| Reason::NoWatcher)?;
        let taken = socket.seize(watcher).and_then(|()| {
            if cx.network.watch_socket_for(socket.id(), socket.fd(), ALL_EVENTS) {
                return Ok(watcher);
            }
            socket.relinquish();
            Err(Reason::NoResources.into())
        });
        taken.inspect_err(|_| cx.host.release(|watcher| watcher.release_local(socket.inode())))
    }
}
