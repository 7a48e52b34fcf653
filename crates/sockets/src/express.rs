//! The short way of a data call, which either ends the call or changes nothing.
//!
//! It is inlined whole, so that the call's description and the packet stay in registers. Whatever
//! it calls that is not Shunt's own runs under [`keeping_errno`].

use std::sync::atomic::Ordering::Relaxed;

use shunt_ring::Offered;
use shunt_sys::keeping_errno;

use crate::socket::Path;
use crate::{Direction, Inbox, Outbox, Progress, SocketId, Stack};

/// How long the other rings may wait while one socket's frames keep coming, in microseconds.
const OTHER_RINGS_PATIENCE: u64 = 100;

/// How the short way ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtOnce {
    /// The call is over and counted, having moved this many bytes.
    Done(usize),
    /// There is nothing to receive, and nothing else for a poll to do.
    Empty,
    /// The call needs the general way.
    Declined,
}

impl Stack {
    #[inline(always)]
    pub(crate) fn send_at_once(&mut self, id: SocketId, outbox: &Outbox<'_>) -> Option<usize> {
        let socket = self.sockets.get_mut(id)?;
        let (len, left) = match &mut socket.path {
            Path::Datagram(datagram) if !self.tripwire.tripped() => {
                (datagram.send_at_once(outbox, &mut self.ports)?, true)
            }
            Path::Stream(connection) => {
                let (bytes, now) = (outbox.plain()?, self.clock.now());
                let ring = &mut Self::port(&mut self.ports, connection.port)?.ring;
                // A reset may be waiting, which this call would have to report.
                if now - self.polled_at >= self.stale_poll
                    && (self.tripwire.tripped() || !ring.is_known_empty())
                {
                    return None;
                }
                (bytes.len(), connection.send_at_once(id, bytes, now, ring, &mut self.agenda)?)
            }
            Path::Datagram(_) | Path::Kernel => return None,
        };
        socket.count_accelerated(Direction::Send, Ok(len));
        if !left {
            self.poll_aside();
        }
        Some(len)
    }

    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        id: SocketId,
        inbox: &mut Inbox<'_>,
    ) -> Option<AtOnce> {
        let socket = self.sockets.get_mut(id)?;
        let (offered, now) = match &mut socket.path {
            Path::Datagram(datagram) => {
                let ring = &mut Self::port(&mut self.ports, datagram.recent_port)?.ring;
                match datagram.receive_at_once(id, inbox, ring, &self.tripwire) {
                    Offered::Left => return None,
                    offered => (offered, self.clock.now()),
                }
            }
            Path::Stream(connection) if !self.tripwire.tripped() => {
                let ring = &mut Self::port(&mut self.ports, connection.port)?.ring;
                if !ring.can_offer() {
                    return None;
                }
                let now = self.clock.now();
                (connection.receive_at_once(id, inbox, now, ring, &mut self.agenda), now)
            }
            Path::Stream(_) | Path::Kernel => return None,
        };
        let sole_ring = self.ports.len() == 1;
        match offered {
            Offered::Taken(len) => {
                socket.count_accelerated(Direction::Receive, Ok(len));
                if sole_ring {
                    self.note_poll(now);
                } else if now - self.polled_at >= OTHER_RINGS_PATIENCE {
                    self.poll_aside();
                }
                // The devices' housekeeping is left to a call that has no data.
                if self.agenda.is_pressing(now) {
                    self.settle_aside();
                }
                Some(AtOnce::Done(len))
            }
            Offered::Nothing
                if sole_ring && !self.agenda.is_due(now) && !self.tripwire.tripped() =>
            {
                self.note_poll(now);
                Some(AtOnce::Empty)
            }
            Offered::Nothing | Offered::Left => None,
        }
    }

    /// What [`AtOnce::Empty`] means for a receive.
    #[inline(always)]
    pub(crate) fn found_empty(&self, id: SocketId, dont_wait: bool) -> Progress {
        self.sockets
            .get(id)
            .map_or(Progress::Kernel, |socket| socket.stalled(Direction::Receive, 0, dont_wait))
    }

    /// The program has read all that a socket held. If the service thread fetched that, it must
    /// leave the next frame alone, or it would stay in the program's way for good.
    #[inline(always)]
    pub(crate) fn note_caught_up(&mut self) {
        if std::mem::take(&mut self.stood_in) {
            self.attended.store(self.clock.now(), Relaxed);
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_aside(&mut self) {
        keeping_errno(|| self.poll());
    }

    #[cold]
    #[inline(never)]
    fn settle_aside(&mut self) {
        keeping_errno(|| self.settle());
    }
}
