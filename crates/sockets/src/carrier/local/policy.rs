//! Whether the host's policy lets a connection's bytes go past loopback.
//!
//! The rules are judged as for any other flow, as far as the process may read them. What an unreadable
//! rule does shows in the packets that the kernel still carries, because loopback itself loses few.

use std::net::SocketAddr;
use std::sync::Arc;

use shunt_device::Protocol;
use shunt_policy::{Flow, Policy};
use shunt_stats::Reason;

use crate::kernel::{LOOPBACK, Linux};
use crate::lifecycle::Obstacle;
use crate::network::{BOTH_WAYS, Verdict, flow_of, reason_for};
use crate::socket::Socket;
use crate::{Direction, Host, SECOND};

/// A connection stays on the kernel until it has lost nothing for this long.
const QUIET_TIME: u64 = SECOND;

/// What a connection's kernel socket has shown so far, on either path.
#[derive(Default)]
pub(crate) struct Evidence {
    /// How many more bytes it had accepted than Shunt had counted, at the last look. It wraps.
    uncounted: u32,
    losses: u32,
    suspect_until: u64,
}

impl Evidence {
    /// Whether the program may have written to `socket` past Shunt since the last look.
    pub(super) fn shows_raw_writes(socket: &mut Socket) -> bool {
        let counted = socket.counters.kernel_tx_bytes.get();
        let uncounted = shunt_local::accepted(socket.fd()).wrapping_sub(counted) as u32;
        // The SYN counts as a byte.
        let before = std::mem::replace(&mut socket.evidence.uncounted, uncounted);
        uncounted != before && (before, uncounted) != (0, 1)
    }

    /// Fails if something has lately dropped one of the packets of `socket`.
    pub(super) fn check_losses(socket: &mut Socket, now: u64) -> Result<(), Reason> {
        let (losses, evidence) = (shunt_local::losses(socket.fd()) as u32, &mut socket.evidence);
        if losses > evidence.losses {
            (evidence.losses, evidence.suspect_until) = (losses, now + QUIET_TIME);
        }
        if now >= evidence.suspect_until {
            return Ok(());
        }
        Err(blame(socket, Reason::HostPolicy, "a rule that drops some of its packets"))
    }
}

fn blame(socket: &Socket, reason: Reason, rule: &str) -> Reason {
    for direction in [Direction::Send, Direction::Receive] {
        socket.counters.detour(direction).note(reason, rule);
    }
    reason
}

/// A stack's copy of the rules.
#[derive(Default)]
pub(super) struct Rules {
    reading: Option<(Arc<Policy>, Box<Linux>)>,
    /// Counts the readings, so that a connection is judged once by each.
    pub(super) edition: u32,
}

impl Rules {
    /// Takes up the service thread's latest reading, or else asks for one.
    pub(super) fn refresh(&mut self, host: &'static Host) -> Result<(), Obstacle> {
        let latest = host.namespace().loopback_policy.clone();
        let Some(Ok(policy)) = latest else {
            host.request_loopback_policy()?;
            return Err(
                latest.map_or(Obstacle::Peer(Reason::Meeting), |_| Reason::NoResources.into())
            );
        };
        if self.reading.as_ref().is_none_or(|(known, _)| !Arc::ptr_eq(known, &policy)) {
            let kernel = Box::new(Linux::judging_by(host, policy.clone()));
            (self.reading, self.edition) = (Some((policy, kernel)), self.edition.wrapping_add(1));
        }
        Ok(())
    }

    /// Whether no connection can meet an objection.
    pub(super) fn are_empty(&self) -> bool {
        self.reading.as_ref().is_none_or(|(policy, _)| policy.is_empty())
    }

    /// Judges the packets of both ends, because the other's owner may be unable to read the rules.
    pub(super) fn judge(
        &mut self,
        socket: &Socket,
        ([local, remote], peer_owner): ([SocketAddr; 2], u32),
        host: &Host,
    ) -> Result<(), Reason> {
        let Some((_, kernel)) = &mut self.reading else { return Ok(()) };
        let flow = |ends| flow_of(socket.fd(), Protocol::Tcp, ends, LOOPBACK);
        let option = |level, name| shunt_sys::option::get(socket.fd(), level, name).unwrap_or(0);
        let tos = match local.ip().to_canonical().is_ipv4() {
            true => option(libc::SOL_IP, libc::IP_TOS),
            false => option(libc::SOL_IPV6, libc::IPV6_TCLASS),
        };
        let mark = option(libc::SOL_SOCKET, libc::SO_MARK) as u32;
        let own = Flow { mark, tos: tos as u8, ..flow((local, Some(remote))) };
        let peers = Flow { uid: peer_owner, ..flow((remote, Some(local))) };
        let _raised = host.raise();
        [own, peers].iter().try_for_each(|flow| {
            let objection = Verdict::on(flow, BOTH_WAYS, &mut **kernel, host.settings()).objection;
            objection.map_or(Ok(()), |it| Err(blame(socket, reason_for(&it), &it.rule)))
        })
    }
}
