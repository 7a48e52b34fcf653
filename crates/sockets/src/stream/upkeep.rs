//! Looking after an adopted connection: its path, its gauges and its memory.

mod activity;

use std::mem;
use std::os::fd::BorrowedFd;

use shunt_device::FlowKey;
use shunt_netlink::{Route, RouteQuery};
use shunt_stats::Reason;
use shunt_sys::option;
use shunt_tcp::{Outcome, Snapshot};

use self::activity::{Activity, Position};
use super::{Connection, Ending};
use crate::network::Neighbour;
use crate::socket::Path;
use crate::timer_queue::TimerQueue;
use crate::{MILLISECOND, NEVER, SECOND, SocketId, Stack};

const LATE_SEGMENT_DELAY: u64 = 2 * MILLISECOND;
/// A connection that has been still for this long gives back the memory that its rings grew to.
const IDLE: u64 = SECOND;

/// What only hand-back and the service thread look at.
pub(super) struct Upkeep {
    pub(super) flow: FlowKey,
    query: RouteQuery,
    route: Route,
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
    /// A hand-back that has to wait for a route.
    pub(super) postponed: Option<Reason>,
}

impl Upkeep {
    /// For a connection that was frozen at `now`.
    pub(super) fn new(
        flow: FlowKey,
        query: RouteQuery,
        route: Route,
        snapshot: &Snapshot,
        now: u64,
    ) -> Self {
        let (written, received) = (snapshot.write_end, snapshot.rcv_nxt);
        let position = Position { acknowledged: snapshot.snd_una, written, received };
        Self {
            flow,
            query,
            route,
            late_segment_at: now + LATE_SEGMENT_DELAY,
            kernel_drops: None,
            activity: Activity::new(position, now),
            visited_at: now,
            malformed: 0,
            refused: 0,
            retransmissions: snapshot.totals.total_retrans,
            postponed: None,
        }
    }

    pub(super) fn neighbour(&self) -> Neighbour {
        (self.route.interface, self.route.next_hop)
    }
}

impl Stack {
    /// Whether the kernel would still send the connection's packets the same way.
    pub(crate) fn stream_path_holds(&mut self, id: SocketId) -> bool {
        let Some(Path::Stream(connection)) = self.sockets.get(id).map(|socket| &socket.path) else {
            return true;
        };
        let Upkeep { query, route, .. } = &connection.upkeep;
        self.is_serviceable(connection.port)
            && self.network.as_mut().is_some_and(|network| network.route(query) == Ok(*route))
    }

    /// The service thread's look at a connection.
    pub(crate) fn visit_stream(&mut self, id: SocketId, now: u64) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Path::Stream(connection) = &mut socket.path else { return };
        let resent = connection.publish_gauges(&socket.counters, now);
        if let Some(port) = Self::port(&mut self.ports, connection.port) {
            port.ring.counters().retransmissions.add(resent);
        }
        connection.publish_estimates();
        if connection.sample(now) == Some(Reason::Stopped) {
            return;
        }
        let (upkeep, engine) = (&mut connection.upkeep, &connection.engine);
        let moved_at = upkeep.activity.moved_at();
        if mem::replace(&mut upkeep.visited_at, now) < moved_at
            && let Some(network) = &mut self.network
        {
            network.keep_fresh(upkeep.neighbour(), now);
        }
        let is_bypassed = upkeep.kernel_drops.is_some_and(|before| kernel_drops(fd) != before);
        if let Some(reason) = upkeep.postponed.or(is_bypassed.then_some(Reason::PathChanged)) {
            self.try_hand_back(id, reason);
        } else if now - moved_at > IDLE
            && let Some(port) = Self::port(&mut self.ports, connection.port)
        {
            // A ring that cannot shrink only keeps its memory.
            if engine.out_of_order().is_empty() {
                let _ = connection.stream.shrink_receive();
            }
            if engine.snd_una() == engine.write_end() {
                connection.deregister(&mut port.ring);
                let _ = connection.stream.shrink_send();
            }
        }
    }
}

impl Connection {
    /// Notes how far it has come, and returns a reason for which the kernel could have it.
    pub(crate) fn sample(&mut self, now: u64) -> Option<Reason> {
        let Self { engine, upkeep, .. } = self;
        let (written, received) = (engine.write_end(), engine.rcv_nxt());
        upkeep.activity.sample(Position { acknowledged: engine.snd_una(), written, received }, now);
        // A hand-back that the kernel has refused is tried again at its own pace.
        let is_quiet = upkeep.activity.is_quiet_or_stuck(now) && upkeep.postponed.is_none();
        if self.is_taken() { Some(Reason::Stopped) } else { is_quiet.then_some(Reason::Quiet) }
    }

    /// Whether the watcher has given it to the kernel.
    pub(crate) fn is_taken(&self) -> bool {
        self.stream.is_taken()
    }

    /// Takes in a segment that landed in the kernel as the socket froze. Returns the events gained.
    pub(super) fn collect_late_segment(
        &mut self,
        id: SocketId,
        fd: BorrowedFd<'_>,
        timers: &mut TimerQueue,
    ) -> u32 {
        (self.upkeep.late_segment_at, self.upkeep.kernel_drops) = (NEVER, Some(kernel_drops(fd)));
        if !self.stream.withdraw() {
            return 0;
        }
        let late_segment = shunt_handover::collect_late_segment(fd, &mut self.stream);
        self.stream.offer();
        if late_segment.is_err() || late_segment.is_ok_and(|late_segment| late_segment.ended) {
            self.depart(id, Reason::Closing, Ending::Nothing, timers);
        }
        let outcome = match late_segment {
            Ok(late_segment) if late_segment.len != 0 => {
                self.engine.received_elsewhere(late_segment.len)
            }
            _ => Outcome::default(),
        };
        self.absorb(id, outcome, timers)
    }

    /// Returns the segments that were sent again since the last time.
    pub(super) fn publish_gauges(&mut self, counters: &shunt_stats::Socket, now: u64) -> u64 {
        let info = self.engine.info(now);
        counters.rtt_us.set(info.rtt.into());
        counters.cwnd_bytes.set(u64::from(info.snd_cwnd) * u64::from(info.snd_mss));
        counters.tx_queue_bytes.set(self.queued() as u64);
        counters.rx_queue_bytes.set(self.engine.readable() as u64);
        counters.rx_queue_max_bytes.raise(self.engine.readable() as u64);
        counters.rx_queue_limit_bytes.set(self.engine.receive_buffer().into());
        let (refused, upkeep) = (self.engine.counters().dropped, &mut self.upkeep);
        let newly_refused = refused - mem::replace(&mut upkeep.refused, refused);
        counters.drops_refused.add(newly_refused + mem::take(&mut upkeep.malformed));
        let total = info.totals.total_retrans;
        let resent =
            total.wrapping_sub(mem::replace(&mut self.upkeep.retransmissions, total)).into();
        counters.retransmissions.add(resent);
        resent
    }
}

/// How many segments the socket has dropped: `SK_MEMINFO_DROPS` of `SO_MEMINFO`.
fn kernel_drops(fd: BorrowedFd<'_>) -> u32 {
    let mut words = [0; (libc::SK_MEMINFO_DROPS as usize + 1) * size_of::<u32>()];
    let read = option::get_bytes(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, &mut words);
    read.ok().and(words.last_chunk().copied()).map_or(0, u32::from_ne_bytes)
}
