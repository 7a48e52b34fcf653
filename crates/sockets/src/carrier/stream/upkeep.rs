//! Looking after an adopted connection: its path, its gauges and its memory.

use std::mem;

use shunt_device::FlowKey;
use shunt_ring::Ring;
use shunt_stats::Reason;
use shunt_tcp::{Outcome, Seq, Snapshot};

use super::activity::{Activity, Position};
use super::{Connection, Ending};
use crate::carrier::Context;
use crate::network::{Path, Permit};
use crate::review::{Claims, Finding, Subject};
use crate::rings::Rings;
use crate::socket::Socket;
use crate::socket::drops::kernel_drops;
use crate::{MILLISECOND, NEVER, SECOND, SocketId};

const LATE_SEGMENT_DELAY: u64 = 2 * MILLISECOND;
/// A connection that has been idle for this long gives back the memory that its rings grew to.
const IDLE: u64 = SECOND;
/// A longer keepalive timer is no more exact than a second in the kernel either.
const SHORT_KEEPALIVE: u64 = 10 * SECOND;
/// A router's advice may quote a byte that was acknowledged before Shunt read the advice.
const ADVICE_LAG: u32 = 1 << 20;

/// What only hand-back and the service thread look at.
pub(super) struct Upkeep {
    pub(super) flow: FlowKey,
    permit: Permit,
    path: Path,
    /// The ends of what had been acknowledged and sent at the last routine review.
    reviewed: (Seq, Seq),
    /// Its kernel socket has been closed from outside.
    pub(super) is_destroyed: bool,
    /// The watcher that guards it.
    watcher: i32,
    /// When to look for a segment that landed in the kernel as the socket froze.
    pub(super) late_segment_at: u64,
    /// What the frozen socket had dropped by then. Any more came by a way that is not steered.
    kernel_drops: Option<u32>,
    activity: Activity,
    /// Segments that could not be parsed, and are not yet counted.
    pub(super) malformed: u64,
    /// The engine's totals when they were last counted.
    refused: u64,
    retransmissions: u32,
}

impl Upkeep {
    /// For a connection that was frozen at `now`.
    pub(super) fn new(
        flow: FlowKey,
        (permit, path): (Permit, Path),
        watcher: i32,
        snapshot: &Snapshot,
        now: u64,
    ) -> Self {
        let (written, received) = (snapshot.write_end, snapshot.rcv_nxt);
        let position = Position { acknowledged: snapshot.snd_una, written, received };
        Self {
            flow,
            permit,
            path,
            reviewed: (snapshot.snd_una, snapshot.snd_nxt),
            is_destroyed: false,
            watcher,
            late_segment_at: now + LATE_SEGMENT_DELAY,
            kernel_drops: None,
            activity: Activity::new(position, now),
            malformed: 0,
            refused: 0,
            retransmissions: snapshot.totals.total_retrans,
        }
    }
}

/// A check that returns a reason has found that the connection should be handed back.
impl Connection {
    pub(crate) fn offer_claim(&mut self, claims: &mut Claims<'_>, rings: &mut Rings) {
        let Upkeep { flow, permit, path, reviewed, .. } = &mut self.upkeep;
        let Some(ring) = rings.ring(self.slot) else { return };
        let (acknowledged, sent) = (self.engine.snd_una(), self.engine.snd_nxt());
        let subject = Subject::Connection {
            is_cut_off: self.is_cut_off,
            has_progressed: reviewed.0 != acknowledged,
        };
        claims.offer(subject, (permit, Some(path)), ring, |ring| {
            let has_sent = mem::replace(reviewed, (acknowledged, sent)).1 != sent;
            ring.take_activity(flow) | has_sent | (acknowledged != sent)
        });
    }

    /// The hop limit that its packets have unless the program has chosen one.
    pub(crate) fn route_hop_limit(&self) -> u8 {
        self.upkeep.path.hop.route.hop_limit
    }

    /// Acts on what a review has found.
    pub(crate) fn settle(
        &mut self,
        finding: &Finding,
        socket: &Socket,
        cx: &Context,
    ) -> Option<Reason> {
        // This matters only if the hand-back is refused.
        self.is_cut_off = matches!(finding, Finding::Forbidden(..) | Finding::Unreachable);
        match finding {
            Finding::Cleared => None,
            Finding::Unreachable => Some(Reason::PathChanged),
            &Finding::Moved(mac) => {
                self.headers.redirect(mac);
                self.upkeep.path.hop.mac = mac;
                None
            }
            &Finding::Lapsed(reason) => Some(reason),
            Finding::Forbidden(objection, _) => Some(cx.network.publish(socket, objection)),
            // RFC 5927 §4.1: only who has seen a segment can quote its sequence number.
            Finding::Advised(advice) => {
                let oldest = self.engine.snd_una() - ADVICE_LAG;
                (advice.seq - oldest <= self.engine.snd_nxt() - oldest)
                    .then_some(Reason::PathChanged)
            }
        }
    }

    /// Checks that the connection's ring works, and that `watcher` still guards the connection.
    pub(crate) fn check_support(&self, watcher: i32, cx: &Context) -> Option<Reason> {
        let has_no_watcher = (self.upkeep.watcher != watcher).then_some(Reason::NoWatcher);
        let is_destroyed = self.upkeep.is_destroyed.then_some(Reason::Destroyed);
        is_destroyed.or(has_no_watcher).or(cx.rings.fault(self.slot))
    }

    /// Samples the sequence numbers, from which it is seen to be quiet or stuck.
    pub(crate) fn sample(&mut self, now: u64) -> Option<Reason> {
        let Self { engine, upkeep, .. } = self;
        let (written, received) = (engine.write_end(), engine.rcv_nxt());
        upkeep.activity.sample(Position { acknowledged: engine.snd_una(), written, received }, now);
        self.stream.is_taken().then_some(Reason::Stopped)
    }

    /// A hand-back starts the keepalive timer afresh, which would find a dead peer late. So a
    /// connection whose timer is short counts as quiet only once its peer has answered a probe.
    pub(crate) fn check_quiet(
        &mut self,
        id: SocketId,
        now: u64,
        cx: &mut Context,
    ) -> Option<Reason> {
        let Self { engine, upkeep: Upkeep { activity, .. }, .. } = self;
        let is_timed = engine.options().keepalive.is_some_and(|it| it.idle <= SHORT_KEEPALIVE)
            && engine.write_end() == engine.snd_una();
        if is_timed && activity.take_probe(now) {
            engine.solicit_ack();
            self.schedule(id, &mut cx.timers);
            return None;
        }
        let is_alive = !is_timed || activity.is_answered(engine.last_heard());
        (activity.is_quiet_or_stuck(now) && is_alive).then_some(Reason::Quiet)
    }

    /// Publishes gauges and shrinks idle buffers, for the service thread.
    pub(crate) fn visit(&mut self, socket: &Socket, now: u64, cx: &mut Context) -> Option<Reason> {
        let ring = cx.rings.ring(self.slot)?;
        self.publish_gauges(&socket.counters, ring, now);
        self.publish_estimates();
        if self.sample(now).is_some() {
            return None;
        }
        let moved_at = self.upkeep.activity.moved_at();
        let is_bypassed =
            self.upkeep.kernel_drops.is_some_and(|it| kernel_drops(socket.fd()) != it);
        let reason = socket.lifecycle().leaving().or(is_bypassed.then_some(Reason::PathChanged));
        if reason.is_none() && now - moved_at > IDLE {
            // A ring that cannot shrink only keeps its memory.
            if self.engine.out_of_order().is_empty() {
                let _ = self.stream.shrink_receive();
            }
            if self.queued() == 0 {
                self.deregister(ring);
                let _ = self.stream.shrink_send();
            }
        }
        reason
    }

    /// Takes in a segment that landed in the kernel as the socket froze.
    pub(super) fn collect_late_segment(&mut self, socket: &mut Socket, cx: &mut Context) {
        self.upkeep.late_segment_at = NEVER;
        self.upkeep.kernel_drops = Some(kernel_drops(socket.fd()));
        if !self.stream.withdraw() {
            return;
        }
        let late = cx.kernel().collect_late(socket.fd(), &mut self.stream);
        self.stream.offer();
        if late.is_err() || late.is_ok_and(|late| late.ended) {
            self.depart(socket.id(), Reason::Closing, Ending::Nothing, &mut cx.timers);
        }
        let outcome = match late {
            Ok(late) if late.len != 0 => self.engine.received_elsewhere(late.len),
            _ => Outcome::default(),
        };
        let gained = self.absorb(socket.id(), outcome, &mut cx.timers);
        socket.notify(gained, &mut cx.ready);
    }

    pub(super) fn publish_gauges(&mut self, counters: &shunt_stats::Socket, ring: &Ring, now: u64) {
        let info = self.engine.info(now);
        counters.rtt_us.set(info.rtt.into());
        counters.cwnd_bytes.set(u64::from(info.snd_cwnd) * u64::from(info.snd_mss));
        counters.tx_queue_bytes.set(self.queued() as u64);
        counters.rx_queue_bytes.set(self.unread() as u64);
        counters.rx_queue_max_bytes.raise(self.unread() as u64);
        counters.rx_queue_limit_bytes.set(self.engine.receive_buffer().into());
        let (refused, upkeep) = (self.engine.counters().dropped, &mut self.upkeep);
        let newly_refused = refused - mem::replace(&mut upkeep.refused, refused);
        counters.drops_refused.add(newly_refused + mem::take(&mut upkeep.malformed));
        let total = info.totals.total_retrans;
        let resent = total.wrapping_sub(mem::replace(&mut upkeep.retransmissions, total)).into();
        counters.retransmissions.add(resent);
        ring.counters().retransmissions.add(resent);
    }
}
