//! Looking after an adopted connection: its path, its gauges and its memory.

use std::mem;
use std::os::fd::BorrowedFd;

use shunt_device::FlowKey;
use shunt_netlink::RouteQuery;
use shunt_ring::Ring;
use shunt_stats::Reason;
use shunt_sys::option;
use shunt_tcp::{Outcome, Snapshot};

use super::activity::{Activity, Position};
use super::{Connection, Ending};
use crate::carrier::Context;
use crate::network::News;
use crate::rings::Hop;
use crate::socket::Socket;
use crate::{MILLISECOND, NEVER, SECOND};

const LATE_SEGMENT_DELAY: u64 = 2 * MILLISECOND;
/// A connection that has been idle for this long gives back the memory that its rings grew to.
const IDLE: u64 = SECOND;

/// What only hand-back and the service thread look at.
pub(super) struct Upkeep {
    pub(super) flow: FlowKey,
    query: RouteQuery,
    hop: Hop,
    /// The watcher that guards it.
    watcher: i32,
    /// When to look for a segment that landed in the kernel as the socket froze.
    pub(super) late_segment_at: u64,
    /// What the frozen socket had dropped by then. Any more came by a way that is not steered.
    kernel_drops: Option<u32>,
    activity: Activity,
    visited_at: u64,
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
        (query, hop): (RouteQuery, Hop),
        watcher: i32,
        snapshot: &Snapshot,
        now: u64,
    ) -> Self {
        let (written, received) = (snapshot.write_end, snapshot.rcv_nxt);
        let position = Position { acknowledged: snapshot.snd_una, written, received };
        Self {
            flow,
            query,
            hop,
            watcher,
            late_segment_at: now + LATE_SEGMENT_DELAY,
            kernel_drops: None,
            activity: Activity::new(position, now),
            visited_at: now,
            malformed: 0,
            refused: 0,
            retransmissions: snapshot.totals.total_retrans,
        }
    }
}

/// A check that returns a reason has found that the connection should be handed back.
impl Connection {
    /// Follows the kernel's announcements.
    pub(crate) fn follow(&mut self, news: &News, cx: &mut Context) -> Option<Reason> {
        let Upkeep { query, hop, .. } = &self.upkeep;
        let moved = news.moved.iter().filter(|(neighbour, _)| *neighbour == hop.neighbour());
        moved.for_each(|&(_, mac)| self.headers.redirect(mac));
        let mut holds =
            || cx.rings.is_serviceable(self.slot) && cx.network.route(query) == Ok(hop.route);
        (news.firewall || news.paths && !holds()).then_some(Reason::PathChanged)
    }

    /// Checks that the connection's ring works, and that `watcher` still guards the connection.
    pub(crate) fn check_support(&self, watcher: i32, cx: &Context) -> Option<Reason> {
        let has_failed = (!cx.rings.is_serviceable(self.slot)).then_some(Reason::DeviceFailed);
        (self.upkeep.watcher != watcher).then_some(Reason::NoWatcher).or(has_failed)
    }

    /// Samples the sequence numbers, to see whether the connection is quiet or stuck.
    pub(crate) fn sample(&mut self, now: u64) -> Option<Reason> {
        let Self { engine, upkeep, .. } = self;
        let (written, received) = (engine.write_end(), engine.rcv_nxt());
        upkeep.activity.sample(Position { acknowledged: engine.snd_una(), written, received }, now);
        let quiet = upkeep.activity.is_quiet_or_stuck(now).then_some(Reason::Quiet);
        self.stream.is_taken().then_some(Reason::Stopped).or(quiet)
    }

    /// Publishes gauges, refreshes the neighbour and shrinks idle buffers, for the service thread.
    pub(crate) fn visit(&mut self, socket: &Socket, now: u64, cx: &mut Context) -> Option<Reason> {
        let ring = cx.rings.ring(self.slot)?;
        self.publish_gauges(&socket.counters, ring, now);
        self.publish_estimates();
        if self.sample(now) == Some(Reason::Stopped) {
            return None;
        }
        let moved_at = self.upkeep.activity.moved_at();
        if mem::replace(&mut self.upkeep.visited_at, now) < moved_at {
            cx.network.keep_fresh(self.upkeep.hop.neighbour(), now);
        }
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

/// How many segments the socket has dropped: `SK_MEMINFO_DROPS` of `SO_MEMINFO`.
fn kernel_drops(fd: BorrowedFd<'_>) -> u32 {
    let mut words = [0; (libc::SK_MEMINFO_DROPS as usize + 1) * size_of::<u32>()];
    let read = option::get_bytes(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, &mut words);
    read.ok().and(words.last_chunk().copied()).map_or(0, u32::from_ne_bytes)
}
