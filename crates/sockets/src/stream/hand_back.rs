//! Giving a connection back to the kernel.

use std::mem;

use shunt_handover::{Failure, Progress};
use shunt_ring::Packet;
use shunt_stats::Reason;

use super::Connection;
use crate::agenda::Agenda;
use crate::socket::Path;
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
        agenda: &mut Agenda,
    ) {
        self.departure.get_or_insert_with(|| Departure::new(reason, ending));
        agenda.add_hand_back(id, reason);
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
    }

    /// Publishes what a rebuilt socket is better for knowing, but can bear to be slightly stale.
    pub(super) fn publish_estimates(&mut self) {
        let Self { engine, stream, .. } = self;
        stream.set_grown_buffers(engine.send_buffer(), engine.receive_buffer());
    }
}

impl Stack {
    /// Hands a connection back, and returns the reason to show. `None` if it has to wait.
    pub(crate) fn return_stream(
        &mut self,
        id: SocketId,
        reason: Reason,
        at_any_price: bool,
    ) -> Option<Reason> {
        let socket = self.sockets.get_mut(id)?;
        let (fd, handover) = (socket.fd(), &mut self.network.as_mut()?.handover);
        let Path::Stream(connection) = &mut socket.path else { return None };
        let (port, flow) = (connection.port, connection.upkeep.flow);
        let ring = &mut Self::port(&mut self.ports, port)?.ring;
        ring.flush();
        connection.deregister(ring);
        let resent = connection.publish_gauges(&socket.counters, self.clock.now());
        ring.counters().retransmissions.add(resent);
        connection.publish_state(reason, self.clock.now());
        let Connection { engine, stream, departure, .. } = &mut **connection;
        let timed_out =
            departure.as_ref().is_some_and(|departure| departure.ending == Ending::TimedOut);
        let restored = if timed_out {
            handover.restore_timed_out(fd, stream)
        } else if reason == Reason::Closing {
            handover.restore_closing(fd, stream)
        } else {
            handover.restore(fd, stream)
        };
        match restored {
            // A replay that fails costs only the peer's retransmission.
            Ok(()) => engine
                .out_of_order()
                .iter()
                .for_each(|&held| _ = handover.replay_held(stream, held)),
            Err(failure) if failure.is_temporary() && !at_any_price => {
                connection.upkeep.postponed = Some(reason);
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
        self.resume_in_kernel(id, restored)
    }

    /// Shows the kernel how the connection ended and what came since, and lets it run again.
    fn resume_in_kernel(&mut self, id: SocketId, restored: Result<(), Failure>) -> Option<Reason> {
        let (socket, handover) = (self.sockets.get_mut(id)?, &self.network.as_ref()?.handover);
        let fd = socket.fd();
        let Path::Stream(connection) = mem::replace(&mut socket.path, Path::Kernel) else {
            return None;
        };
        let Connection { engine, stream, departure, upkeep, .. } = *connection;
        let Departure { mut reason, ending, late } = *departure?;
        let resumed = restored.and_then(|()| {
            if ending == Ending::Fin {
                let _ = handover.replay_fin(fd, &stream, engine.rcv_nxt());
            }
            late.iter().for_each(|packet| _ = handover.replay(fd, &stream, packet));
            handover.resume(fd, &stream)
        });
        if let Err(failure) = resumed {
            tracing::error!("resetting the connection to {:?}: {failure}", upkeep.flow.remote);
            handover.reset(fd, &stream);
            reason = Reason::HandBackFailed;
        }
        self.agenda.add_returned(stream);
        Some(reason)
    }
}
