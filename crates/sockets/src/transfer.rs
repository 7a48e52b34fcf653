//! The data calls, and the choice of their path.

use std::time::Duration;

use shunt_device::Protocol;
use shunt_stats::Reason;
use shunt_sys::{Errno, Result};

use crate::interest::{FAILED, READABLE, WRITABLE};
use crate::send_request::MSG_DUMMY;
use crate::sleep::kernel_events;
use crate::socket::{Path, Socket};
use crate::{AtOnce, RecvRequest, SendRequest, SocketId, Stack};

const SHUT_DOWN: u32 = libc::POLLRDHUP as u32;

/// Which way a call moves data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the program.
    Receive,
    /// From it.
    Send,
}

impl Direction {
    /// The events that let a blocked call go on.
    pub fn events(self) -> u32 {
        if self == Self::Receive { READABLE } else { WRITABLE }
    }

    /// Whether a receive with `flags` takes traffic, which a peek and the error queue do not.
    #[inline(always)]
    pub fn receives_traffic(flags: i32) -> bool {
        flags & (libc::MSG_PEEK | libc::MSG_ERRQUEUE) == 0
    }
}

/// How far one attempt at a call got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The call is over, and counted.
    Done(Result<usize>),
    /// It has to wait.
    Blocked,
    /// It is the kernel's to make.
    Kernel,
}

/// A call that moves data, and can be attempted until it is done.
pub trait Transfer {
    /// Which way.
    const DIRECTION: Direction;

    /// As [`attempt`](Self::attempt) in the commonest cases, by the fewest instructions, and
    /// leaving `errno` alone.
    fn at_once(&mut self, _stack: &mut Stack, _id: SocketId) -> AtOnce {
        AtOnce::Declined
    }

    /// Does what [`at_once`](Self::at_once) has left of an attempt.
    #[inline(always)]
    fn follow_up(&mut self, stack: &mut Stack, id: SocketId, at_once: AtOnce) -> Progress {
        match at_once {
            AtOnce::Done(len) => Progress::Done(Ok(len)),
            AtOnce::Empty => self.found_empty(stack, id),
            AtOnce::Declined => self.attempt(stack, id),
        }
    }

    /// The attempt, given that there is nothing to receive.
    fn found_empty(&mut self, stack: &mut Stack, id: SocketId) -> Progress {
        self.attempt(stack, id)
    }

    /// Goes as far as the fast path can without waiting.
    fn attempt(&mut self, stack: &mut Stack, id: SocketId) -> Progress;

    /// Goes as far as the kernel can without waiting, for a blocked call whose socket was handed
    /// back. `None` means that it has to wait on.
    fn attempt_on_kernel(&mut self, stack: &mut Stack, id: SocketId) -> Option<Result<usize>>;

    /// The attempt, for a call that the kernel could make only by losing something.
    fn attempt_in_place_of_kernel(&mut self, _stack: &mut Stack, _id: SocketId) -> Progress {
        Progress::Kernel
    }

    /// The bytes moved so far.
    fn transferred(&self) -> usize;

    /// Whether it is a later message of a batch, which a signal ends whatever `SA_RESTART` says.
    fn follows_others(&self) -> bool {
        false
    }

    /// Whether its bytes count as traffic.
    fn is_traffic(&self) -> bool {
        true
    }
}

impl Transfer for RecvRequest<'_> {
    const DIRECTION: Direction = Direction::Receive;

    #[inline(always)]
    fn at_once(&mut self, stack: &mut Stack, id: SocketId) -> AtOnce {
        stack.receive_at_once(id, self).unwrap_or(AtOnce::Declined)
    }

    #[inline(always)]
    fn found_empty(&mut self, stack: &mut Stack, id: SocketId) -> Progress {
        stack.found_empty(id, self)
    }

    #[inline(always)]
    fn attempt(&mut self, stack: &mut Stack, id: SocketId) -> Progress {
        match stack.sockets.get(id).map(|socket| &socket.path) {
            Some(Path::Kernel) | None => Progress::Kernel,
            Some(_) if self.is_unusual() => stack.receive_unusual(id, self),
            Some(Path::Stream(_)) => stack.receive_stream(id, self),
            Some(Path::Datagram(_)) => stack.receive_datagram(id, self),
        }
    }

    #[cold]
    fn attempt_on_kernel(&mut self, stack: &mut Stack, id: SocketId) -> Option<Result<usize>> {
        let socket = stack.sockets.get(id)?;
        let result = match socket.transport.protocol {
            Protocol::Tcp => crate::stream::finish_receive(socket.fd(), self)?,
            Protocol::Udp if self.follows_others && kernel_events(socket.fd(), 0) & FAILED != 0 => {
                Err(Errno::AGAIN)
            }
            Protocol::Udp => match self.receive_from_kernel(socket.fd()) {
                // Only a blocking receive is told that a datagram socket is shut down.
                Err(Errno::AGAIN) if self.has(libc::MSG_DONTWAIT) => return None,
                Err(Errno::AGAIN) if kernel_events(socket.fd(), SHUT_DOWN) & SHUT_DOWN != 0 => {
                    self.put_no_details();
                    Ok(0)
                }
                Err(Errno::AGAIN) => return None,
                result => result,
            },
        };
        socket.count_kernel(Direction::Receive, result, self.is_traffic().into());
        Some(result)
    }

    fn attempt_in_place_of_kernel(&mut self, stack: &mut Stack, id: SocketId) -> Progress {
        if self.follows_others && !self.is_unusual() {
            stack.continue_batch(id, self)
        } else {
            Progress::Kernel
        }
    }

    #[inline(always)]
    fn transferred(&self) -> usize {
        self.pieces.done + self.peeked
    }

    fn follows_others(&self) -> bool {
        self.follows_others
    }

    #[inline(always)]
    fn is_traffic(&self) -> bool {
        Direction::receives_traffic(self.flags)
    }
}

impl Transfer for SendRequest<'_> {
    const DIRECTION: Direction = Direction::Send;

    #[inline(always)]
    fn at_once(&mut self, stack: &mut Stack, id: SocketId) -> AtOnce {
        stack.send_at_once(id, self).map_or(AtOnce::Declined, AtOnce::Done)
    }

    #[inline(always)]
    fn attempt(&mut self, stack: &mut Stack, id: SocketId) -> Progress {
        match stack.sockets.get(id).map(|socket| &socket.path) {
            Some(_) if self.has(MSG_DUMMY) => stack.send_dummy(id, self),
            Some(Path::Stream(_)) => stack.send_stream(id, self),
            Some(Path::Datagram(_)) => stack.send_datagram(id, self, true),
            Some(Path::Kernel) | None => Progress::Kernel,
        }
    }

    #[cold]
    fn attempt_on_kernel(&mut self, stack: &mut Stack, id: SocketId) -> Option<Result<usize>> {
        let socket = stack.sockets.get(id)?;
        let result = crate::stream::finish_send(socket.fd(), self)?;
        socket.count_kernel(Direction::Send, result, 1);
        Some(result)
    }

    #[inline(always)]
    fn transferred(&self) -> usize {
        self.pieces.done
    }

    fn follows_others(&self) -> bool {
        self.follows_others
    }
}

impl Socket {
    /// Ends a call on the fast path.
    #[inline(always)]
    pub(crate) fn done(&self, direction: Direction, result: Result<usize>) -> Progress {
        self.count_accelerated(direction, result);
        Progress::Done(result)
    }

    /// Ends a receive on the fast path that may have been a peek.
    #[inline(always)]
    pub(crate) fn received(&self, request: &RecvRequest<'_>, len: usize) -> Progress {
        if request.is_traffic() {
            self.count_accelerated(Direction::Receive, Ok(len));
        }
        Progress::Done(Ok(len))
    }

    /// A call can go no further now, having moved `moved` bytes.
    #[inline(always)]
    pub(crate) fn stalled(&self, direction: Direction, moved: usize, dont_wait: bool) -> Progress {
        if self.nonblocking | dont_wait {
            self.done(direction, if moved == 0 { Err(Errno::AGAIN) } else { Ok(moved) })
        } else {
            Progress::Blocked
        }
    }
}

impl Stack {
    /// `SO_RCVTIMEO` or `SO_SNDTIMEO` of an adopted socket.
    #[inline]
    pub fn timeout(&self, id: SocketId, direction: Direction) -> Option<Duration> {
        self.sockets.get(id)?.timeouts[direction as usize]
    }

    /// Goes on with a call that has begun to wait, which a later `O_NONBLOCK` does not end.
    #[inline(always)]
    pub fn resume(&mut self, id: SocketId, transfer: &mut impl Transfer) -> Progress {
        let at_once = transfer.at_once(self, id);
        if let AtOnce::Done(len) = at_once {
            return Progress::Done(Ok(len));
        }
        let nonblocking = self.replace_nonblocking(id, false);
        let progress = transfer.follow_up(self, id, at_once);
        if nonblocking {
            self.replace_nonblocking(id, true);
            return self.after_unblocking(id, transfer, progress);
        }
        progress
    }

    #[inline(always)]
    fn replace_nonblocking(&mut self, id: SocketId, nonblocking: bool) -> bool {
        let socket = self.sockets.get_mut(id);
        socket.is_some_and(|socket| std::mem::replace(&mut socket.nonblocking, nonblocking))
    }

    #[cold]
    fn receive_unusual(&mut self, id: SocketId, request: &mut RecvRequest<'_>) -> Progress {
        // The error queue is the kernel's anyway, and reading it never blocks.
        if !request.has(libc::MSG_ERRQUEUE) {
            self.hand_back(
                id,
                if request.has(libc::MSG_OOB) { Reason::UrgentData } else { Reason::UnusualCall },
            );
            if self.sockets.get(id).is_some_and(Socket::is_draining) {
                return self.receive_unusual_datagram(id, request);
            }
        }
        Progress::Kernel
    }

    /// Runs as much of the send path as is open to the socket, and sends nothing.
    #[cold]
    fn send_dummy(&mut self, id: SocketId, request: &mut SendRequest<'_>) -> Progress {
        let len = request.len();
        if request.pieces.is_invalid() {
            return Progress::Done(Err(Errno::FAULT));
        }
        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        socket.counters.dummy_sends.add(1);
        let warmed = match &mut socket.path {
            Path::Stream(connection) => Some(connection.dummy(request)),
            Path::Datagram(datagram) => datagram.dummy(request),
            Path::Kernel => None,
        };
        if let Some((port, frame)) = warmed
            && let Some(port) = Self::port(&mut self.ports, port)
            && port.ring.send(&shunt_device::Frame { dummy: true, ..frame }).is_ok()
        {
            port.ring.flush();
        }
        Progress::Done(Ok(len))
    }
}
