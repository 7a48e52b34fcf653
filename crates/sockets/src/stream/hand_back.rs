//! Giving a connection back to the kernel.

use std::mem;

use shunt_handover::{Failure, Outlook, Persistence, Progress};
use shunt_ring::Packet;
use shunt_stats::Reason;
use shunt_tcp::{BufferLimit, Options};

use super::{Carryover, Connection};
use crate::socket::Path;
use crate::timer_queue::TimerQueue;
use crate::{SocketId, Stack};

/// More packets than this, behind one that ends the connection, are dropped.
const MOST_LATE_PACKETS: usize = 4096;

/// What the kernel is shown once it has the connection again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Nothing,
    Fin,
    Reset,
    TimedOut,
}

/// What becomes of a connection if the kernel refuses to take it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnRefusal {
    /// The engine carries on, and the service thread tries again.
    Postpone,
    /// The engine stops, and the watcher tries again.
    LeaveToWatcher,
}

/// A connection on its way back to the kernel. The engine sees no more packets.
pub(super) struct Departure {
    reason: Reason,
    ending: Ending,
    /// The IP packets that have come since, for the kernel.
    late: Vec<Vec<u8>>,
}

impl Departure {
    fn new(reason: Reason, ending: Ending) -> Box<Self> {
        Box::new(Self { reason, ending, late: Vec::new() })
    }
}

impl Connection {
    #[cold]
    pub(super) fn keep_for_kernel(&mut self, packet: &Packet<'_>) {
        if let Some(departure) =
            self.departure.as_mut().filter(|departure| departure.late.len() < MOST_LATE_PACKETS)
        {
            departure.late.push(packet.ip.to_vec());
        }
    }

    #[cold]
    pub(super) fn depart(
        &mut self,
        id: SocketId,
        reason: Reason,
        ending: Ending,
        timers: &mut TimerQueue,
    ) {
        self.departure.get_or_insert_with(|| Departure::new(reason, ending));
        timers.add_hand_back(id, reason);
    }

    /// Writes to shared memory all that the kernel's connection is rebuilt from.
    fn publish_state(&mut self, reason: Reason, now: u64) {
        let Self { engine, stream, .. } = self;
        let mut progress = Progress::from(&engine.snapshot(now));
        if reason == Reason::InternalError {
            // A panic may have come between an act and the engine's note of it.
            let published = stream.progress();
            progress.written = progress.written.later(published.written);
            progress.sent = progress.sent.later(published.sent);
            progress.read = progress.read.later(published.read);
        }
        stream.publish_all(&progress);
        self.publish_estimates();
        match self.ending() {
            Ending::Fin => self.stream.note_fin(),
            Ending::Reset => self.stream.note_reset(),
            Ending::Nothing | Ending::TimedOut => {}
        }
    }

    /// Publishes what a rebuilt socket is better for knowing, but can bear to be slightly stale.
    pub(super) fn publish_estimates(&mut self) {
        let Self { engine, stream, .. } = self;
        stream.set_grown_buffers(engine.send_buffer(), engine.receive_buffer());
        stream.set_peer_state(engine.snapshot(0).max_window, engine.timestamp_echo());
    }

    fn ending(&self) -> Ending {
        self.departure.as_ref().map_or(Ending::Nothing, |departure| departure.ending)
    }

    fn outlook(&self, reason: Reason) -> Outlook {
        match (self.ending(), reason) {
            (Ending::TimedOut, _) => Outlook::TimesOut,
            (_, Reason::Closing) => Outlook::Closes,
            _ => Outlook::GoesOn,
        }
    }

    /// Whether it has ended and has nothing left to read, so that an error is all there is to give.
    fn is_spent(&self) -> bool {
        matches!(self.ending(), Ending::Reset | Ending::TimedOut) && self.engine.readable() == 0
    }

    /// Notes a `shutdown` for the hand-back to carry out. Until then a send finds no room.
    pub(crate) fn shut_down_later(&mut self, how: i32) {
        self.stream.shut_down(how != libc::SHUT_WR, how != libc::SHUT_RD);
        if how != libc::SHUT_RD {
            let send_buffer = BufferLimit { size: 0, locked: true, max: 0 };
            self.engine.set_options(&Options { send_buffer, ..*self.engine.options() });
        }
    }
}

impl Stack {
    /// Hands a connection back, and returns the reason to show. `None` if it has to wait.
    pub(crate) fn return_stream(
        &mut self,
        id: SocketId,
        reason: Reason,
        on_refusal: OnRefusal,
    ) -> Option<Reason> {
        let socket = self.sockets.get_mut(id)?;
        let (fd, handover) = (socket.fd(), &mut self.network.as_mut()?.handover);
        let Path::Stream(connection) = &mut socket.path else { return None };
        let reason = if connection.stream.is_shut_down() { Reason::Closing } else { reason };
        let (port, flow) = (connection.port, connection.upkeep.flow);
        let ring = &mut Self::port(&mut self.ports, port)?.ring;
        ring.flush();
        connection.deregister(ring);
        let resent = connection.publish_gauges(&socket.counters, self.clock.now());
        ring.counters().retransmissions.add(resent);
        connection.publish_state(reason, self.clock.now());
        let (outlook, is_spent) = (connection.outlook(reason), connection.is_spent());
        let mut totals = None;
        if !matches!((reason, on_refusal), (Reason::Exiting, _) | (_, OnRefusal::LeaveToWatcher)) {
            socket.carryover.get_or_insert_with(|| Carryover::new(fd));
            totals = connection.tcp_info(fd, self.clock.now());
        }
        let Connection { engine, stream, departure, .. } = &mut **connection;
        let restored = handover.restore_for(fd, stream, outlook).or_else(|failure| {
            // The watcher is outside any sandbox that the program has entered since it started.
            let is_done = failure.is_forbidden()
                && self.host.delegate(stream, fd, outlook, Persistence::TryOnce).is_ok();
            if is_done { Ok(()) } else { Err(failure) }
        });
        match restored {
            Ok(()) => {
                if let (Some(carryover), Some(totals)) = (&mut socket.carryover, totals) {
                    carryover.note_rebuilt(fd, &totals);
                }
                // A replay that fails costs only the peer's retransmission.
                for &held in engine.out_of_order() {
                    let _ = handover.replay_held(stream, held);
                }
            }
            Err(failure)
                if on_refusal == OnRefusal::Postpone && !failure.is_final() && !is_spent =>
            {
                if connection.upkeep.postponed.replace(reason).is_none() {
                    tracing::debug!("keeping the connection to {:?}: {failure}", flow.remote);
                }
                return None;
            }
            Err(_) => {}
        }
        let departure = departure.get_or_insert_with(|| Departure::new(reason, Ending::Nothing));
        // A reset counts only at the exact position, so no later segment may reach the kernel first.
        if restored.is_ok() && departure.ending == Ending::Reset {
            let _ = handover.replay_reset(fd, stream, engine.rcv_nxt());
        }
        ring.unsteer(&flow, id.0);
        self.drain_rings();
        Self::port(&mut self.ports, port)?.ring.forget(&flow, id.0);
        self.resume_in_kernel(id, restored, outlook)
    }

    /// Shows the kernel how the connection ended and what came since, and lets it run again.
    fn resume_in_kernel(
        &mut self,
        id: SocketId,
        restored: Result<(), Failure>,
        outlook: Outlook,
    ) -> Option<Reason> {
        let (socket, handover) = (self.sockets.get_mut(id)?, &self.network.as_ref()?.handover);
        let fd = socket.fd();
        let Path::Stream(connection) = mem::replace(&mut socket.path, Path::Kernel) else {
            return None;
        };
        let is_spent = connection.is_spent();
        let Connection { engine, mut stream, departure, upkeep, .. } = *connection;
        let Departure { mut reason, ending, late } = *departure?;
        let resumed = restored.and_then(|()| {
            if ending == Ending::Fin {
                let _ = handover.replay_fin(fd, &stream, engine.rcv_nxt());
            }
            late.iter().for_each(|packet| _ = handover.replay(fd, &stream, packet));
            handover.resume(fd, &stream)
        });
        if let Err(failure) = resumed {
            let remote = upkeep.flow.remote;
            if is_spent {
                handover.reset(fd, &stream);
            } else if failure.is_final()
                || self.host.delegate(&mut stream, fd, outlook, Persistence::KeepTrying).is_err()
            {
                tracing::error!("resetting the connection to {remote:?}: {failure}");
                handover.reset(fd, &stream);
            } else {
                tracing::debug!("leaving the connection to {remote:?} to the watcher: {failure}");
            }
            reason = if reason == Reason::Closing { reason } else { Reason::HandBackFailed };
        }
        self.timers.add_returned(stream);
        Some(reason)
    }
}
