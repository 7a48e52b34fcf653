//! Giving a connection back to the kernel.

use shunt_handover::{Failure, Outlook, Progress};
use shunt_ring::Packet;
use shunt_stats::Reason;
use shunt_sys::option;
use shunt_tcp::{BufferLimit, Options};

use super::Connection;
use super::history::Reading;
use crate::carrier::Context;
use crate::kernel::Missed;
use crate::lifecycle::Event;
use crate::socket::Socket;
use crate::timer_queue::TimerQueue;
use crate::{NEVER, SocketId};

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

/// How the first half of a hand-back went.
pub(crate) struct Restored {
    result: Result<(), Failure>,
    outlook: Outlook,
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
            self.departure.as_mut().filter(|it| it.late.len() < MOST_LATE_PACKETS)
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

    /// Publishes the buffer sizes and the peer's state. A rebuilt socket tolerates stale values.
    pub(super) fn publish_estimates(&mut self) {
        let Self { engine, stream, .. } = self;
        stream.set_grown_buffers(engine.send_buffer(), engine.receive_buffer());
        stream.set_peer_state(engine.snapshot(0).max_window, engine.timestamp_echo());
    }

    fn ending(&self) -> Ending {
        self.departure.as_ref().map_or(Ending::Nothing, |departure| departure.ending)
    }

    pub(super) fn has_fin(&self) -> bool {
        self.ending() == Ending::Fin
    }

    /// Whether the connection has failed with nothing left to read, so only its error remains.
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

    /// Notes a `shutdown` that was made without libc, or an `ss -K`. The frozen socket's own FIN or
    /// reset has an old sequence number, so the peer ignores it.
    pub(crate) fn note_unseen_shutdown(&mut self, socket: &Socket) {
        const TCP_FIN_WAIT1: u8 = 4;
        const TCP_CLOSE: u8 = 7;
        let (fd, is_leaving, mut state) =
            (socket.fd(), socket.lifecycle().leaving().is_some(), [0]);
        match option::get_bytes(fd, libc::SOL_TCP, libc::TCP_INFO, &mut state).map(|_| state) {
            Ok([TCP_FIN_WAIT1]) => self.shut_down_later(libc::SHUT_WR),
            // Until late segments have been collected, the peer's reset may have closed it. A refused
            // hand-back can leave it closed too.
            Ok([TCP_CLOSE]) if !is_leaving => {
                self.upkeep.is_destroyed = self.upkeep.late_segment_at == NEVER;
            }
            _ => {}
        }
    }

    /// The first half of a hand-back: rebuilds the connection in its socket, and stops steering it.
    /// The caller then empties the rings, and calls [`resume`](Self::resume).
    ///
    /// `None` means that the kernel has refused it, and the engine carries on.
    pub(crate) fn restore(
        &mut self,
        socket: &mut Socket,
        reason: Reason,
        on_refusal: OnRefusal,
        cx: &mut Context,
    ) -> Option<Restored> {
        if reason == Reason::PathChanged {
            self.stream.note_moved();
        }
        let reason = if self.stream.is_shut_down() { Reason::Closing } else { reason };
        self.pass_on_stamps(socket, cx);
        let (ring, kernel, now) = (cx.rings.ring(self.slot)?, cx.network.kernel(), cx.clock.now());
        ring.device().flush();
        self.deregister(ring);
        self.publish_gauges(&socket.counters, ring, now);
        self.publish_state(reason, now);
        let outlook = match (self.ending(), reason) {
            (Ending::TimedOut, _) => Outlook::TimesOut,
            (_, Reason::Closing) => Outlook::Closes,
            _ => Outlook::GoesOn,
        };
        let may_be_asked = reason != Reason::Exiting && on_refusal == OnRefusal::Postpone;
        let before = may_be_asked.then(|| Reading::take(self, socket.fd(), now)).flatten();
        let result = kernel.restore(socket.fd(), &mut self.stream, outlook);
        let may_postpone = on_refusal == OnRefusal::Postpone && !self.is_spent();
        match result {
            Ok(()) => {
                socket.history.note_rebuilt(socket.descriptors.fd(), before);
                let held = self.engine.out_of_order().iter();
                held.for_each(|&held| kernel.replay(socket.fd(), &self.stream, Missed::Held(held)));
                // A reset counts only at the exact position, so no later segment may come first.
                if self.ending() == Ending::Reset {
                    kernel.replay(socket.fd(), &self.stream, Missed::Reset(self.engine.rcv_nxt()));
                }
            }
            Err(failure) if may_postpone && !failure.is_final() => {
                if socket.lifecycle().leaving().is_none() {
                    let remote = self.upkeep.flow.remote;
                    tracing::debug!("keeping the connection to {remote:?}: {failure}");
                }
                socket.apply(Event::HandBackRefused(reason), now);
                return None;
            }
            Err(_) => {}
        }
        self.departure.get_or_insert_with(|| Departure::new(reason, Ending::Nothing));
        ring.unsteer(&self.upkeep.flow, socket.id().0);
        // Usually the rule outlives the hand-back by a moment, and its segments are replayed. But the
        // process may be ending, or a new rule could get the handle that the watcher has freed.
        if reason == Reason::Exiting || self.stream.is_taken() || cx.host.is_winding_down() {
            cx.rings.rule_changes(&[(self.upkeep.flow, self.slot)]).run_in_place(cx.host);
        }
        cx.rings.note_departure(self.slot, self.upkeep.flow, socket.id());
        Some(Restored { result, outlook })
    }

    /// The second half: shows the kernel how the connection ended and what has come since, and lets
    /// it run again. Returns the reason to show.
    pub(crate) fn resume(
        mut self: Box<Self>,
        socket: &Socket,
        restored: Restored,
        cx: &mut Context,
    ) -> Reason {
        let (fd, flow, is_spent) = (socket.fd(), self.upkeep.flow, self.is_spent());
        cx.rings.ring(self.slot).into_iter().for_each(|ring| ring.forget(&flow, socket.id().0));
        let departure =
            self.departure.take().unwrap_or(Departure::new(Reason::InternalError, Ending::Nothing));
        let (Departure { mut reason, ending, late }, kernel) = (*departure, cx.network.kernel());
        let resumed = restored.result.and_then(|()| {
            let fin = (ending == Ending::Fin).then(|| Missed::Fin(self.engine.rcv_nxt()));
            let missed = fin.into_iter().chain(late.iter().map(|packet| Missed::Packet(packet)));
            missed.for_each(|missed| kernel.replay(fd, &self.stream, missed));
            kernel.resume(fd, &self.stream)
        });
        if let Err(failure) = resumed {
            let remote = flow.remote;
            if is_spent {
                kernel.reset(fd, &self.stream);
            } else if failure.is_final()
                || kernel.delegate(fd, &mut self.stream, restored.outlook).is_err()
            {
                tracing::error!("resetting the connection to {remote:?}: {failure}");
                kernel.reset(fd, &self.stream);
            } else {
                tracing::debug!("leaving the connection to {remote:?} to the watcher: {failure}");
            }
            reason = if reason == Reason::Closing { reason } else { Reason::HandBackFailed };
        }
        cx.timers.add_returned(self.stream);
        reason
    }
}
