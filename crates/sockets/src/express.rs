//! The short way of a data call, which either ends the call or changes nothing.
//!
//! It is inlined whole, so that the call's description and the packet stay in registers. Whatever
//! it calls that is not Shunt's own runs under [`keeping_errno`].

use std::sync::atomic::Ordering::Relaxed;

use shunt_ring::Offered;
use shunt_sys::keeping_errno;
use shunt_sys::panics::{having_moved, trap};

use crate::socket::Path;
use crate::{Direction, Progress, RecvRequest, SendRequest, SocketId, Stack};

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

/// What became of a message on the short way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Written {
    /// It has left.
    Sent,
    /// It was taken, and the timer queue has yet to learn of its timer, or that the device refused it.
    Unplanned,
    /// Nothing was done.
    No,
}

impl Stack {
    #[inline(always)]
    pub(crate) fn send_at_once(
        &mut self,
        id: SocketId,
        request: &SendRequest<'_>,
    ) -> Option<usize> {
        let socket = self.sockets.get_mut(id)?;
        match &mut socket.path {
            Path::Datagram(datagram) if !self.tripwire.tripped() => {
                let len = datagram.send_at_once(request, &mut self.ports)?;
                socket.count_accelerated(Direction::Send, Ok(len));
                Some(len)
            }
            Path::Stream(connection) => {
                let (bytes, now) = (request.plain(u16::MAX)?, self.clock.now());
                let sole_ring = self.ports.len() == 1;
                let ring = &mut Self::port(&mut self.ports, connection.port)?.ring;
                // A reset may be waiting, which this call would have to report.
                if now - self.polled_at >= self.send_poll_interval {
                    let quiet = !self.tripwire.tripped() && !self.timers.is_pressing(now);
                    if !(sole_ring && quiet && ring.is_known_empty()) {
                        return None;
                    }
                    self.polled_at = now;
                    self.published_poll_time.store(now, Relaxed);
                }
                match connection.send_at_once(bytes, now, ring) {
                    Written::Sent => socket.count_accelerated(Direction::Send, Ok(bytes.len())),
                    Written::Unplanned => self.plan_written(id, bytes.len()),
                    Written::No => return None,
                }
                Some(bytes.len())
            }
            Path::Datagram(_) | Path::Kernel => None,
        }
    }

    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
    ) -> Option<AtOnce> {
        let socket = self.sockets.get_mut(id)?;
        let (len, now) = match &mut socket.path {
            Path::Datagram(datagram) => {
                let ring = &mut Self::port(&mut self.ports, datagram.recent_port)?.ring;
                match datagram.receive_at_once(id, request, ring, &self.tripwire) {
                    Offered::Taken(len) => (len, self.clock.now()),
                    Offered::Nothing => {
                        let now = self.clock.now();
                        return self.find_nothing_else(now);
                    }
                    Offered::Left => return None,
                }
            }
            Path::Stream(connection) if !self.tripwire.tripped() => {
                let ring = &mut Self::port(&mut self.ports, connection.port)?.ring;
                if !ring.can_offer() {
                    return None;
                }
                let now = self.clock.now();
                match connection.receive_at_once(id, request, now, ring, &mut self.timers) {
                    Offered::Taken(len) => (len, now),
                    Offered::Nothing => return self.find_nothing_else(now),
                    Offered::Left => return None,
                }
            }
            Path::Stream(_) | Path::Kernel => return None,
        };
        socket.count_accelerated(Direction::Receive, Ok(len));
        if self.ports.len() == 1 {
            self.note_poll(now);
        } else if now - self.polled_at >= OTHER_RINGS_PATIENCE {
            self.poll_aside(len);
        }
        // The devices' housekeeping is left to a call that has no data.
        if self.timers.is_pressing(now) {
            self.settle_aside(len);
        }
        Some(AtOnce::Done(len))
    }

    /// Counts the look at an empty ring as a poll, if a poll would do no more.
    #[inline(always)]
    fn find_nothing_else(&mut self, now: u64) -> Option<AtOnce> {
        (self.ports.len() == 1 && !self.timers.is_due(now) && !self.tripwire.tripped()).then(|| {
            self.note_poll(now);
            AtOnce::Empty
        })
    }

    /// What [`AtOnce::Empty`] means for a receive.
    #[inline(always)]
    pub(crate) fn found_empty(&self, id: SocketId, request: &mut RecvRequest<'_>) -> Progress {
        let Some(socket) = self.sockets.get(id) else { return Progress::Kernel };
        if let Path::Stream(connection) = &socket.path {
            connection.set_goal(request);
        }
        socket.stalled(Direction::Receive, 0, request.has(libc::MSG_DONTWAIT))
    }

    /// The program has read all that a socket held. If the service thread fetched that, it must
    /// leave the next frame alone, or it would stay in the program's way for good.
    #[inline(always)]
    pub(crate) fn note_caught_up(&mut self) {
        if std::mem::take(&mut self.service_polled) {
            self.published_poll_time.store(self.clock.now(), Relaxed);
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_aside(&mut self, moved: usize) {
        having_moved(moved, || keeping_errno(|| self.poll()));
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn settle_aside(&mut self, moved: usize) {
        having_moved(moved, || {
            trap("aside");
            keeping_errno(|| self.run_pending());
        });
    }
}
