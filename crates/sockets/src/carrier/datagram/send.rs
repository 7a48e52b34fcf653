//! Sending datagrams on a ring.

use shunt_device::{Doorbell, Frame, SendError};
use shunt_ring::Ring;
use shunt_settings::FullRing;
use shunt_sys::{Clock, Errno};

use super::ancillary::Overrides;
use super::destinations::{Key, Trial};
use super::{Datagram, resolution};
use crate::carrier::Context;
use crate::rings::Rings;
use crate::socket::Socket;
use crate::{Direction, MILLISECOND, Progress, SendRequest};

/// How long a sender waits for a full device before the kernel gets its datagram.
const FULL_DEVICE_TIMEOUT: u64 = 20 * MILLISECOND;

impl Datagram {
    /// Sends a plain datagram to where the last one went, or else changes nothing.
    #[inline(always)]
    pub(crate) fn send_predicted(
        &mut self,
        request: &SendRequest<'_>,
        doorbell: Doorbell,
        rings: &mut Rings,
    ) -> Option<usize> {
        if self.corked || self.has_error() {
            return None;
        }
        let fast = self.destinations.recent(request.to)?;
        let payload = request.plain(fast.longest_payload as u16)?;
        fast.used = true;
        let sent = rings.ring(fast.slot)?.send(&fast.headers.datagram(payload), doorbell);
        sent.ok().map(|()| request.len())
    }

    /// Sends any datagram. `None` leaves it to the kernel.
    pub(crate) fn send(
        &mut self,
        socket: &mut Socket,
        request: &mut SendRequest<'_>,
        doorbell: Doorbell,
        cx: &mut Context,
    ) -> Option<Progress> {
        let (more, is_alone) = (request.has(libc::MSG_MORE), doorbell == Doorbell::Now);
        self.destinations.take_trial();
        // A batch offers this message again before the kernel gets it.
        let corked = if is_alone { std::mem::replace(&mut self.corked, more) } else { self.corked };
        let is_unusual = more || request.is_unusual() || request.to.is_invalid();
        if corked || is_unusual || self.has_error() || self.is_draining() {
            return None;
        }
        let key = Key { name: request.to.name()?, overrides: Overrides::parse(request.control)? };
        let (index, len) = (self.destinations.index_of(key), request.len());
        if self.destinations.prepare(index, &mut cx.clock) {
            self.look_up(index, socket, cx);
        }
        let fast = self.destinations.fast(index).filter(|fast| len <= fast.longest_payload)?;
        let (ring, payload) = (cx.rings.ring(fast.slot)?, gather(request, &mut self.scratch));
        fast.used = true;
        let frame = fast.headers.datagram(payload);
        let may_wait = !socket.options.nonblocking && !request.has(libc::MSG_DONTWAIT);
        let when_full =
            if may_wait { FullRing::Wait } else { cx.host.settings().vma_options.full_ring };
        let mut sent = ring.send(&frame, doorbell);
        if sent == Err(SendError::Full) && when_full == FullRing::Wait {
            sent = wait_and_send(ring, &frame, doorbell);
        }
        if sent.is_err() {
            ring.device().flush();
        }
        match (sent, when_full) {
            (Ok(()), _) => Some(socket.done(Direction::Send, Ok(len))),
            (Err(SendError::Full), FullRing::Refuse) if is_alone => {
                Some(socket.done(Direction::Send, Err(Errno::AGAIN)))
            }
            // A batch offers this message again, and that is the failure that counts.
            (Err(SendError::Full), FullRing::Refuse) => Some(Progress::Done(Err(Errno::AGAIN))),
            (Err(SendError::Full), FullRing::Discard) => {
                socket.counters.drops_send_full.add(1);
                Some(Progress::Done(Ok(len)))
            }
            (Err(_), _) => None,
        }
    }

    #[cold]
    fn look_up(&mut self, index: usize, socket: &Socket, cx: &mut Context) {
        let _raised = cx.host.raise();
        let found = resolution::look_up(self.destinations.key(index), socket, &self.options, cx);
        let obstacle = found.as_ref().err().copied();
        self.destinations.resolve(index, found, cx.clock.now());
        obstacle.inspect(|&obstacle| self.note_refusal(socket, obstacle));
    }

    /// Looks the destinations up again, after a change that may concern them.
    pub(crate) fn refresh_destinations(&mut self, socket: &Socket, cx: &mut Context) {
        for index in self.destinations.invalidate() {
            self.look_up(index, socket, cx);
        }
    }

    /// Set if the send that the kernel is about to make is the first to its destination.
    pub(crate) fn take_trial(&mut self) -> Option<Trial> {
        self.destinations.take_trial()
    }

    /// The kernel has made a call on the socket, in which the send on `trial`, if any, succeeded.
    /// Returns whether the socket lacked a port, which its first send gives it.
    pub(crate) fn follow_call(&mut self, socket: &Socket, trial: Option<Trial>, now: u64) -> bool {
        if self.has_kernel_events() {
            self.recheck_kernel(socket.fd());
        }
        trial.inspect(|&trial| self.destinations.approve(trial, now));
        self.options.local.port == 0
    }

    /// A frame like the one that `request` would make, and its ring's slot, if it would go by a ring.
    pub(crate) fn dummy<'a, 'call: 'a>(
        &'a mut self,
        request: &mut SendRequest<'call>,
    ) -> Option<(usize, Frame<'a>)> {
        let index = self.destinations.find(&Key { name: request.to.name()?, ..Key::default() })?;
        let fast = self.destinations.fast(index)?;
        Some((fast.slot, fast.headers.datagram([request.take(fast.longest_payload), &[]])))
    }
}

/// The whole message in two pieces at most, joined in `scratch` if it has more. The request keeps
/// its position, since the kernel may yet have to send it.
fn gather<'a, 'call: 'a>(
    request: &mut SendRequest<'call>,
    scratch: &'a mut Vec<u8>,
) -> [&'a [u8]; 2] {
    let (start, len) = (request.pieces, request.len());
    let mut payload = [request.take(len), request.take(len)];
    if !request.is_empty() {
        scratch.clear();
        payload.iter().for_each(|piece| scratch.extend_from_slice(piece));
        while !request.is_empty() {
            scratch.extend_from_slice(request.take(len));
        }
        payload = [scratch, &[]];
    }
    request.pieces = start;
    payload
}

/// A device drains by itself, and the kernel would block here too, so this waits where it is.
fn wait_and_send(ring: &mut Ring, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
    let (deadline, mut sent) = (Clock::exact() + FULL_DEVICE_TIMEOUT, Err(SendError::Full));
    while sent == Err(SendError::Full) && Clock::exact() < deadline {
        ring.device().flush();
        ring.device().maintain(false);
        sent = ring.send(frame, doorbell);
    }
    sent
}
