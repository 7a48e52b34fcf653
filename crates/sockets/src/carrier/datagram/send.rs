//! Sending datagrams on a ring.

use shunt_device::{Doorbell, Frame, SendError};
use shunt_ring::Ring;
use shunt_settings::FullRing;
use shunt_stats::Reason;

use super::destinations::{Fast, Trial};
use super::detours::Cause;
use super::message::Message;
use super::{Datagram, resolution};
use crate::carrier::Context;
use crate::rings::Rings;
use crate::socket::{Culprit, Socket};
use crate::timestamping::{self, Request, Stamper};
use crate::{Batch, Direction, MILLISECOND, Progress, SendRequest};

/// A card that works needs microseconds for its latest frames. So a datagram that must follow them
/// through the kernel keeps trying for this long, before it blocks or fails. Linux would accept
/// it, and many programs drop a datagram that fails, so this outlasts a driver's preempted thread.
const BRIEF_WAIT: u64 = 10 * MILLISECOND;

impl Datagram {
    /// Sends one whole datagram to a destination that is ready for it, or else changes nothing.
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
        let (fast, _) = self.destinations.recent(request.to, request.control)?;
        fast.used = true;
        send_plain(
            &SendRequest { control: &[], ..*request },
            fast,
            rings.ring(fast.slot)?,
            doorbell,
        )
    }

    /// As [`send_predicted`](Self::send_predicted), for the front of a batch. The caller rings the
    /// doorbell. Consecutive datagrams to one destination share its look-up.
    #[inline(never)]
    pub(crate) fn send_batch_predicted(
        &mut self,
        socket: &mut Socket,
        batch: &mut Batch<'_>,
        rings: &mut Rings,
    ) {
        while !self.corked
            && !self.has_error()
            && let Some(to) = batch.next_addressee()
            && let Some((fast, spelling)) = self.destinations.recent(to, &[])
            && let Some(ring) = rings.ring(fast.slot)
        {
            fast.used = true;
            let before = batch.done();
            batch.send_each(
                spelling,
                #[inline(always)]
                |request| {
                    let len = send_plain(&request, fast, ring, Doorbell::Later)?;
                    socket.count(Direction::Send, Ok(len));
                    Some(len)
                },
            );
            if batch.done() == before {
                break;
            }
        }
    }

    /// The same for the messages at the front of a batch that have control messages.
    #[inline(never)]
    pub(crate) fn send_batch_with_controls(
        &mut self,
        socket: &mut Socket,
        batch: &mut Batch<'_>,
        rings: &mut Rings,
    ) {
        batch.send_each_with_controls(
            #[inline(always)]
            |request| {
                let len = self.send_predicted(&request, Doorbell::Later, rings)?;
                socket.count(Direction::Send, Ok(len));
                Some(len)
            },
        );
    }

    /// Sends any datagram, or leaves it to the kernel once the socket's earlier ones have left.
    pub(crate) fn send(
        &mut self,
        socket: &mut Socket,
        request: &mut SendRequest<'_>,
        doorbell: Doorbell,
        cx: &mut Context,
    ) -> Progress {
        self.destinations.take_trial();
        let cause = match self.send_on_ring(socket, request, doorbell, cx) {
            Ok(progress) => return progress,
            Err(cause) => cause,
        };
        // A batch offers this message again, and that is the attempt that counts.
        if doorbell == Doorbell::Later {
            return Progress::Kernel;
        }
        let progress = match wait_for_earlier_sends(socket, request, cx) {
            Some(waited) if waited < BRIEF_WAIT => Progress::Again,
            // If the kernel has its epoll entries, nothing would announce that it is writable again.
            Some(_) if socket.subscribers.is_served() => stall(socket, request, cx),
            _ => {
                self.corked = request.has(libc::MSG_MORE);
                if !self.is_draining()
                    && self.detours.note(Direction::Send, cause, socket)
                    && self.obstacle.reason() == Reason::WarmingUp
                {
                    self.note_refusal(socket, cause.reason.into());
                }
                return Progress::Kernel;
            }
        };
        self.destinations.take_trial();
        progress
    }

    /// Fails if no ring can take the datagram.
    fn send_on_ring(
        &mut self,
        socket: &mut Socket,
        request: &mut SendRequest<'_>,
        doorbell: Doorbell,
        cx: &mut Context,
    ) -> Result<Progress, Cause> {
        if request.is_unusual() || request.to.is_invalid() {
            return Err(request.culprit().into());
        } else if self.corked || request.has(libc::MSG_MORE) {
            return Err(Culprit::Flags(libc::MSG_MORE).into());
        } else if self.has_error() || self.is_draining() {
            return Err(Reason::PendingError.into());
        }
        let Message { key, division, stamping, is_plain } = Message::read(request, &self.options)?;
        let (index, len) = (self.destinations.index_of(key), request.len());
        if self.destinations.prepare(index, &mut cx.clock) {
            self.look_up(index, socket, cx);
        }
        let fast = self.destinations.fast(index, is_plain.then_some(request))?;
        let is_fragmented = !division.fits(fast);
        // Linux never fragments segments, and only it can stamp a datagram in fragments.
        if is_fragmented
            && (division.size != 0
                || stamping.stamps_datagram()
                || !fast.may_fragment(len, socket, cx))
        {
            return Err(Reason::Fragmented.into());
        }
        let (ring, payload) = (
            cx.rings.ring(fast.slot).ok_or(Reason::DeviceFailed)?,
            gather(request, &mut self.scratch),
        );
        fast.used = true;
        let (mut stamper, slot) = (Stamper::default(), fast.slot);
        let mut keys = socket
            .timestamping
            .as_mut()
            .filter(|_| stamping.stamps_datagram())
            .map(|it| &mut it.keys);
        stamper
            .requests
            .extend(keys.as_ref().map(|keys| Request { flags: stamping, key: keys.next() }));
        let sent = if is_fragmented {
            fast.send_fragments(payload, ring, doorbell)
        } else if division.count() == 1 {
            stamper.send(ring, &fast.headers.datagram(payload), doorbell)
        } else {
            let dropped = division.send(payload, &mut fast.headers, ring, &mut stamper);
            if doorbell == Doorbell::Now {
                ring.device().flush();
            }
            dropped.map(|count| socket.counters.drops_send_full.add(count as u64))
        };
        match sent {
            Ok(()) => {
                keys.iter_mut().for_each(|keys| keys.advance());
                timestamping::post(socket, &mut stamper, slot, cx);
                return Ok(socket.done(Direction::Send, Ok(len)));
            }
            Err(SendError::Full) if doorbell == Doorbell::Now => {}
            Err(SendError::TooLong) => return Err(Cause::SHORT_QUEUE),
            Err(_) => return Err(Reason::DeviceFailed.into()),
        }
        let may_wait = !socket.options.nonblocking && !request.has(libc::MSG_DONTWAIT);
        if !may_wait && cx.host.settings().vma_options.full_ring == FullRing::Discard {
            ring.device().flush();
            socket.counters.drops_send_full.add(1);
            return Ok(Progress::Done(Ok(len)));
        }
        cx.rings.fence_half(socket.id(), slot, cx.clock.now());
        Ok(stall(socket, request, cx))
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
    pub(crate) fn follow_call(&mut self, socket: &Socket, trial: Option<Trial>) -> bool {
        if self.has_kernel_events() {
            self.recheck_kernel(socket.fd());
        }
        trial.inspect(|&trial| self.destinations.approve(trial, socket));
        self.options.local.port == 0
    }

    /// A frame like the one that `request` would make, and its ring's slot, if it would go by a ring.
    pub(crate) fn dummy<'a, 'call: 'a>(
        &'a mut self,
        request: &mut SendRequest<'call>,
    ) -> Option<(usize, Frame<'a>)> {
        let message = Message::read(request, &self.options).ok()?;
        let index = self.destinations.find(&message.key)?;
        let fast = self.destinations.fast(index, message.is_plain.then_some(request)).ok()?;
        Some((fast.slot, fast.headers.datagram([request.take(fast.longest_payload), &[]])))
    }
}

/// Sends a datagram that is plain and fits one packet, if the ring has room.
#[inline(always)]
fn send_plain(
    request: &SendRequest<'_>,
    fast: &mut Fast,
    ring: &mut Ring,
    doorbell: Doorbell,
) -> Option<usize> {
    let payload = request.plain(fast.longest_payload as u16)?;
    ring.send(&fast.headers.datagram(payload), doorbell).ok().map(|()| request.len())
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

/// For how long the datagrams that the socket sent before this call have been waited for, unless they
/// have left. Those that other threads send meanwhile do not count, or the wait might never end.
fn wait_for_earlier_sends(
    socket: &mut Socket,
    request: &mut SendRequest<'_>,
    cx: &mut Context,
) -> Option<u64> {
    let since = match request.fenced_at {
        Some(_) => cx.rings.fenced_since(socket.id(), &mut cx.clock),
        None => socket.fence_sends(cx),
    }?;
    let now = cx.clock.now();
    (since <= *request.fenced_at.get_or_insert(now)).then_some(now - since)
}

/// Blocks or fails a send that waits for the socket's fence. The socket is unwritable until then.
fn stall(socket: &mut Socket, request: &SendRequest<'_>, cx: &mut Context) -> Progress {
    if !std::mem::replace(&mut socket.is_send_blocked, true) {
        // A thread that is asleep on the rings has to look at the fence now and then.
        cx.rings.sleepers().wake_leader();
        cx.timers.hasten_maintenance(0);
    }
    socket.stalled(Direction::Send, 0, request.flags)
}
