//! The data calls on an adopted socket.
//!
//! Each first tries a fast path, which predicts that the ring's next frame is the one to receive, or
//! that a message can leave at once. It is inlined whole, so that the request and the packet stay in
//! registers, and it leaves `errno` alone. The slow path polls, and uses the same carrier functions.

use std::time::Duration;

use shunt_device::{Doorbell, Frame};
use shunt_ring::Polled;
use shunt_stats::Reason;
use shunt_sys::panics::{having_moved, trap};
use shunt_sys::{Errno, Result, keeping_errno, option};

use super::SocketHandle;
use super::reader::{Reader, receive_many, receive_next};
use crate::carrier::stream::Source;
use crate::carrier::{Carrier, Sink};
use crate::readiness::SENDABLE;
use crate::socket::Socket;
use crate::stack::Stack;
use crate::stack::poll::Waiting;
use crate::stack::table::Entry;
use crate::transfer::WithControls;
use crate::{
    Batch, Direction, FastPath, Progress, RecvRequest, SendRequest, Transfer, timestamping,
};

/// How long the other rings may wait while one socket's frames keep coming, in microseconds.
const OTHER_RINGS_INTERVAL: u64 = 100;

/// The reason for handing a socket back to an unusual call with these flags.
pub(in crate::stack) fn unusual(flags: i32) -> Reason {
    if flags & libc::MSG_OOB != 0 { Reason::UrgentData } else { Reason::UnusualCall }
}

impl SocketHandle<'_> {
    /// `SO_RCVTIMEO` or `SO_SNDTIMEO`, while it is adopted.
    #[inline]
    pub fn timeout(&mut self, direction: Direction) -> Option<Duration> {
        self.get()?.options.timeouts[direction as usize]
    }

    /// Counts a call that ended while it was waiting.
    pub fn count(&mut self, direction: Direction, result: Result<usize>) {
        self.get().into_iter().for_each(|socket| socket.count(direction, result));
    }

    /// Counts a blocked receive that has ended while spinning, or else is about to sleep.
    #[inline]
    pub fn count_poll(&mut self, hit: bool) {
        if let Some(Socket { counters, .. }) = self.get() {
            if hit { &counters.poll_hits } else { &counters.poll_misses }.add(1);
        }
    }

    /// Goes on with a call that has begun to wait, which a later `O_NONBLOCK` does not end.
    #[inline(always)]
    pub fn resume(&mut self, transfer: &mut impl Transfer) -> Progress {
        let fast = transfer.fast_path_while_waiting(self);
        if let FastPath::Done(len) = fast {
            return Progress::Done(Ok(len));
        }
        let nonblocking = self.get().is_some_and(|it| std::mem::take(&mut it.options.nonblocking));
        let progress = transfer.follow_up(self, fast);
        let Some(Socket { options, .. }) = self.get().filter(|_| nonblocking) else {
            return progress;
        };
        options.nonblocking = true;
        // If it had stopped blocking before the call began, the call should never have waited.
        match (progress, transfer.transferred()) {
            (Progress::Done(_), _) => progress,
            _ if !options.unblocked_unseen => progress,
            (_, 0) => Progress::Done(Err(Errno::AGAIN)),
            (_, moved) => Progress::Done(Ok(moved)),
        }
    }

    /// Gives `reader` what the socket has queued, or else the next frame of its ring. If there is
    /// none, `must_fail` says whether that ends the call.
    #[inline(always)]
    pub(crate) fn receive_fast<R: Reader>(
        &mut self,
        reader: &R,
        must_fail: impl FnOnce(&Socket) -> bool,
    ) -> Option<FastPath> {
        let Stack { sockets, cx, polls, .. } = self.stack;
        let Entry { carrier, socket, .. } = sockets.get_mut(self.id)?;
        { *reader }.room()?;
        let ((polled, len), now) = match carrier {
            Carrier::Datagram(datagram) if !datagram.has_queued() => {
                let slot = datagram.recent_slot();
                // A datagram that skips the queue needs no time, so the clock is read afterwards.
                match receive_next((&mut **datagram, slot), socket, reader, 0, cx) {
                    (Polled::Left, _) => return None,
                    (Polled::Nothing, _)
                        if datagram.has_kernel_events() || cx.network.has_events() =>
                    {
                        return None;
                    }
                    received => (received, cx.clock.now()),
                }
            }
            Carrier::Datagram(datagram) if R::COPIES => {
                // The registers go to the calls that take a frame, which have more to do.
                shunt_sys::cold_path();
                let len = datagram.take_queued(socket, &mut { *reader }, cx)?;
                socket.count(Direction::Receive, Ok(len));
                if !datagram.has_queued() {
                    self.stack.note_caught_up();
                }
                return Some(FastPath::Done(len));
            }
            Carrier::Stream(connection) if !R::TAKES_CONTROLS => {
                let connection = &mut **connection;
                if connection.unread() != 0 {
                    shunt_sys::cold_path();
                    return if R::COPIES { self.receive_unread(reader) } else { None };
                }
                (!cx.network.has_events()).then_some(())?;
                let (slot, low_water, now) =
                    (connection.slot(), connection.low_water(), cx.clock.now());
                if R::BORROWS && low_water > 1 {
                    return None;
                }
                let (polled, len) = receive_next((&mut *connection, slot), socket, reader, now, cx);
                if polled == Polled::Taken
                    && reader.wants_more(
                        len,
                        connection.low_water(),
                        #[inline(always)]
                        || {
                            let Some(ring) = cx.rings.ring(slot) else { return false };
                            !ring.device().is_empty()
                        },
                    )
                {
                    cx.ready.forget_announcement();
                    return Some(FastPath::Partial(len));
                }
                ((polled, len), now)
            }
            _ => return None,
        };
        if polled != Polled::Taken {
            // The look at an empty ring counts as a poll, if a poll would do no more.
            if polled != Polled::Nothing || cx.rings.len() != 1 || cx.timers.is_overdue(now) {
                return None;
            }
            polls.note(now);
            cx.ready.forget_announcement();
            if !must_fail(socket) {
                return Some(FastPath::Empty);
            }
            socket.count(Direction::Receive, Err(Errno::AGAIN));
            return Some(FastPath::WouldBlock);
        }
        socket.count(Direction::Receive, Ok(len));
        self.finish_fast_receive(len, now);
        Some(FastPath::Done(len))
    }

    /// Gives `reader` the bytes that a connection holds, if a poll could add nothing that it wants.
    #[inline(always)]
    fn receive_unread(&mut self, reader: &impl Reader) -> Option<FastPath> {
        let Stack { sockets, cx, polls, .. } = self.stack;
        let Entry { carrier, socket, .. } = sockets.get_mut(self.id)?;
        let (connection, mut sink) = (carrier.stream()?, *reader);
        let len = connection.unread().min(sink.room()?);
        let may_have_more = std::convert::identity(
            #[inline(always)]
            || {
                let (now, is_sole_ring) = (cx.clock.now(), cx.rings.len() == 1);
                let is_idle = is_sole_ring
                    && !cx.has_work(now)
                    && match cx.rings.ring(connection.slot()) {
                        Some(ring) => ring.device().is_empty(),
                        None => false,
                    };
                if is_idle {
                    polls.note(now);
                }
                !is_idle
            },
        );
        if !socket.options.reports.is_empty()
            || reader.wants_more(reader.taken() + len, connection.low_water(), may_have_more)
        {
            return None;
        }
        connection.read_unwrapped(socket.id(), &mut sink, len, &mut cx.timers)?;
        socket.count(Direction::Receive, Ok(sink.taken()));
        if connection.unread() == 0 {
            self.stack.note_caught_up();
        }
        if self.stack.cx.timers.has_output() {
            self.reborrow().run_pending_after(sink.taken());
        }
        Some(FastPath::Done(sink.taken()))
    }

    /// Does what a poll would have done, for a call that has taken `len` bytes without one.
    #[inline(always)]
    fn finish_fast_receive(&mut self, len: usize, now: u64) {
        self.stack.cx.ready.forget_announcement();
        if self.stack.cx.rings.len() == 1 {
            self.stack.polls.note(now);
        } else if self.stack.polls.age(now) >= OTHER_RINGS_INTERVAL {
            self.reborrow().poll_after(len);
        }
        // The devices' maintenance is left to a call that has no data.
        if self.stack.cx.timers.is_pressing(now) {
            self.reborrow().run_pending_after(len);
        }
    }

    /// Fills a batch from a UDP socket's queue and then from its ring, as far as the fast path goes.
    pub fn receive_batch(&mut self, batch: &mut Batch<'_>) {
        let Some((Carrier::Datagram(datagram), socket, cx)) = self.parts() else { return };
        if datagram.is_draining() || datagram.has_kernel_events() {
            return;
        }
        let had_queued = datagram.has_queued();
        if had_queued {
            batch.receive_each(|mut request| {
                request.room().filter(|_| datagram.has_queued() && !cx.network.has_events())?;
                let progress = datagram.receive_queued(socket, &mut request, cx);
                if let Progress::Done(result) = progress { result.ok() } else { None }
            });
        }
        let (queued, is_caught_up) = (batch.done(), !datagram.has_queued());
        match datagram.wants_controls() {
            false => receive_many(datagram, socket, batch, |request| request, cx),
            true => receive_many(datagram, socket, batch, WithControls, cx),
        }
        if batch.done() != queued {
            let now = cx.clock.now();
            self.finish_fast_receive(0, now);
        } else if had_queued && is_caught_up {
            self.stack.note_caught_up();
        }
    }

    /// What [`FastPath::Empty`] means for a receive.
    #[inline(always)]
    pub(crate) fn found_empty(&mut self, request: &mut RecvRequest<'_>) -> Progress {
        let Some((carrier, socket, _)) = self.parts() else { return Progress::Kernel };
        carrier.stream().inspect(|connection| request.set_goal(connection.low_water()));
        socket.stalled(Direction::Receive, request.transferred(), request.flags)
    }

    /// Polls after a call that has moved `len` bytes for good.
    #[cold]
    #[inline(never)]
    fn poll_after(self, len: usize) {
        having_moved(len, || keeping_errno(|| self.stack.poll()));
    }

    #[cold]
    #[inline(never)]
    fn run_pending_after(self, len: usize) {
        having_moved(len, || {
            trap("aside");
            keeping_errno(|| self.stack.run_pending());
        });
    }

    /// The slow path of a receive.
    #[inline(always)]
    pub(crate) fn receive(&mut self, request: &mut RecvRequest<'_>) -> Progress {
        match self.parts().map(|it| it.0) {
            Some(Carrier::Kernel) if request.has(libc::MSG_ERRQUEUE) => self.receive_error(request),
            Some(Carrier::Kernel) | None => Progress::Kernel,
            Some(_) if request.is_unusual() => self.receive_unusual(request),
            Some(Carrier::Stream(connection)) => {
                request.set_goal(connection.low_water());
                if connection.unread() < request.pieces.remaining.max(1) {
                    self.stack.poll_for(Some(&mut Waiting {
                        id: self.id,
                        request,
                        is_stream: true,
                        is_served: false,
                    }));
                }
                self.read_stream(request)
            }
            Some(Carrier::Local(_)) => self.local().receive(request),
            Some(Carrier::Datagram(datagram)) if datagram.is_draining() => {
                self.receive_draining(request)
            }
            Some(Carrier::Datagram(datagram)) => {
                if !datagram.has_queued() || self.stack.cx.network.has_events() {
                    let mut waiting =
                        Waiting { id: self.id, request, is_stream: false, is_served: false };
                    self.stack.poll_for(Some(&mut waiting));
                    if let (true, Some(socket)) = (waiting.is_served, self.get()) {
                        return socket.done(Direction::Receive, Ok(request.transferred()));
                    }
                }
                self.read_datagram(request)
            }
        }
    }

    /// Reads what a connection holds. The poll before this may have handed it back.
    #[inline(always)]
    fn read_stream(&mut self, request: &mut RecvRequest<'_>) -> Progress {
        let Some((carrier, socket, cx)) = self.parts() else { return Progress::Kernel };
        let has_no_room = request.pieces.remaining + request.pieces.done == 0;
        let available = carrier.stream().map_or(0, |connection| connection.unread());
        if let Some(connection) = carrier.stream().filter(|_| available != 0) {
            connection.read(socket.id(), request, &mut cx.timers);
        }
        let moved = request.transferred();
        let may_wait = !socket.options.nonblocking && !request.has(libc::MSG_DONTWAIT);
        let progress =
            if moved >= request.goal || has_no_room && available != 0 || moved != 0 && !may_wait {
                socket.received(request, moved)
            } else if carrier.is_kernel() && moved == 0 {
                return Progress::Kernel;
            } else {
                socket.stalled(Direction::Receive, moved, request.flags)
            };
        // A call that waits on can end short at any time, by a timeout, a signal or a reset.
        if moved != 0 || matches!(progress, Progress::Done(Ok(_))) {
            request.put_no_details();
            if !socket.options.reports.is_empty() {
                socket.options.reports.put(request, carrier.stream().as_deref(), socket.fd(), cx);
            }
        }
        if moved >= available {
            self.stack.note_caught_up();
        }
        if self.stack.cx.timers.has_output() {
            self.stack.run_pending();
        }
        progress
    }

    /// Receives what is in a UDP socket's queue, or in the kernel's.
    #[inline(always)]
    fn read_datagram(&mut self, request: &mut RecvRequest<'_>) -> Progress {
        let Some((Carrier::Datagram(datagram), socket, cx)) = self.parts() else {
            return Progress::Kernel;
        };
        if datagram.has_kernel_events() {
            return self.reborrow().receive_from_either(request);
        } else if !datagram.has_queued() {
            return socket.stalled(Direction::Receive, 0, request.flags);
        }
        let progress = datagram.receive_queued(socket, request, cx);
        if !datagram.has_queued() {
            self.stack.note_caught_up();
        }
        progress
    }

    /// The kernel's socket has a datagram or an error, and the rings may have an older datagram.
    pub(super) fn poll_for_older_datagram(&mut self) {
        if !self.stack.poll_until_queued(self.id) {
            self.with_datagram(|it, _, cx| it.catch_up(&mut cx.rings));
            self.stack.poll_until_queued(self.id);
        }
        self.claim_early_frames();
    }

    /// Receives the older of the kernel's next datagram and the rings'.
    #[cold]
    fn receive_from_either(&mut self, request: &mut RecvRequest<'_>) -> Progress {
        self.poll_for_older_datagram();
        let Some((Carrier::Datagram(datagram), socket, cx)) = self.parts() else {
            return Progress::Kernel;
        };
        if request.follows_others && datagram.has_error() {
            return Progress::Done(Err(Errno::AGAIN));
        }
        let from_kernel = datagram.receive_from_kernel(socket, request, cx);
        let progress = from_kernel
            .map_or_else(|| datagram.receive_queued(socket, request, cx), Progress::Done);
        datagram.recheck_kernel(socket.fd());
        datagram.drop_second_copies_quietly(socket.fd());
        self.stack.drop_retired_rings();
        self.stack.sort_staged(None);
        self.release(|it, socket, cx| it.extend_filter(socket, cx));
        self.check_datagram(|it, _, _| from_kernel.and_then(|_| it.note_kernel_message()));
        progress
    }

    #[cold]
    fn receive_draining(&mut self, request: &mut RecvRequest<'_>) -> Progress {
        self.stack.poll();
        self.review_draining();
        let progress = self.read_datagram(request);
        self.review_draining();
        progress
    }

    /// Leaves a call to the kernel, unless the socket is then draining. UDP ignores the flags that
    /// Shunt does not know, and a datagram that faults is gone.
    #[cold]
    fn receive_unusual(&mut self, request: &mut RecvRequest<'_>) -> Progress {
        if request.has(libc::MSG_ERRQUEUE) {
            return self.receive_error(request);
        }
        self.hand_back_for(unusual(request.flags), request.culprit());
        if self.with_datagram(|_, _, _| ()).is_none() {
            return if self.awaits_peer() { Progress::Again } else { Progress::Kernel };
        } else if !request.pieces.is_invalid() {
            return self.receive_draining(request);
        }
        let (pieces, flags) = (request.pieces, request.flags);
        let Some((valid, faults)) = pieces.valid_start() else { return Progress::Kernel };
        (request.pieces, request.flags) = (valid, flags | libc::MSG_TRUNC);
        let progress = self.receive_draining(request);
        (request.pieces, request.flags) = (pieces, flags);
        match progress {
            Progress::Done(Ok(len)) if faults && len > valid.remaining => {
                Progress::Done(Err(Errno::FAULT))
            }
            Progress::Done(_) => progress,
            _ => Progress::Kernel,
        }
    }

    /// Receives from the kernel without blocking there. A later message of a batch would use up an
    /// error that is the next call's to report, and a count of drops may have to be corrected.
    #[cold]
    pub(crate) fn receive_from_kernel(&mut self, request: &mut RecvRequest<'_>) -> Progress {
        let Some(socket) = self.get() else { return Progress::Kernel };
        socket.read_blocking();
        if socket.transport().is_tcp() {
            let low_water = option::get(socket.fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT);
            request.set_goal(low_water.map_or(1, |bytes| bytes as usize));
        }
        if socket.options.nonblocking {
            request.flags |= libc::MSG_DONTWAIT;
        }
        let result = match (request.finish_on_kernel(socket), request.transferred()) {
            (Some(result), _) => result,
            (None, _) if !request.has(libc::MSG_DONTWAIT) => return Progress::Blocked,
            (None, 0) => Err(Errno::AGAIN),
            (None, moved) => Ok(moved),
        };
        socket.count_kernel(Direction::Receive, result, request.is_traffic().into());
        Progress::Done(result)
    }

    /// Sends a message that needs no look-up and no poll, or else changes nothing.
    #[inline(always)]
    pub(crate) fn send_fast(&mut self, request: &SendRequest<'_>) -> Option<usize> {
        let Stack { sockets, cx, polls, send_poll_interval, .. } = self.stack;
        let Entry { carrier, socket, .. } = sockets.get_mut(self.id)?;
        match carrier {
            Carrier::Datagram(datagram) if !cx.network.has_events() => {
                let len = datagram.send_predicted(request, Doorbell::Now, &mut cx.rings)?;
                socket.count(Direction::Send, Ok(len));
                Some(len)
            }
            Carrier::Stream(connection) => {
                if !request.to.is_absent() {
                    shunt_sys::cold_path();
                    (!request.to.is_invalid()).then_some(())?;
                }
                let (payload, now) = (request.plain(u16::MAX)?, cx.clock.now());
                let is_sole_ring = cx.rings.len() == 1;
                let ring = cx.rings.ring(connection.slot())?;
                // A reset may be waiting, which this call would have to report.
                if polls.age(now) >= *send_poll_interval {
                    let is_idle =
                        is_sole_ring && !cx.network.has_events() && !cx.timers.is_pressing(now);
                    (is_idle && ring.device().is_empty()).then(|| polls.note(now))?;
                }
                let (len, needs_scheduling) =
                    (request.len(), connection.write_predicted(payload, now, ring)?);
                socket.count(Direction::Send, Ok(len));
                if needs_scheduling {
                    self.reborrow().schedule_after(len);
                }
                Some(len)
            }
            _ => None,
        }
    }

    #[cold]
    #[inline(never)]
    fn schedule_after(mut self, len: usize) {
        self.with_stream(|it, socket, cx| it.schedule(socket.id(), &mut cx.timers));
        if self.stack.cx.timers.has_output() {
            self.run_pending_after(len);
        }
    }

    /// The slow path of a send.
    #[inline(always)]
    pub(crate) fn send(&mut self, request: &mut SendRequest<'_>) -> Progress {
        match self.parts().map(|it| it.0) {
            Some(_) if request.has(crate::MSG_DUMMY) => self.send_dummy(request),
            Some(Carrier::Stream(connection))
                if request.is_unusual() | request.to.is_invalid()
                    || !connection.serves(request.control) =>
            {
                self.hand_back_for(unusual(request.flags), request.culprit());
                Progress::Kernel
            }
            Some(Carrier::Stream(_)) => self.write_stream(request),
            Some(Carrier::Local(_)) => self.local().send(request),
            Some(Carrier::Datagram(_)) => self.send_datagram(request, Doorbell::Now),
            Some(Carrier::Kernel) | None => {
                self.expect_kernel_send(request);
                Progress::Kernel
            }
        }
    }

    #[inline(always)]
    pub(crate) fn write_stream(&mut self, source: &mut impl Source) -> Progress {
        let mut polled =
            self.stack.polls.age(self.stack.cx.clock.now()) >= self.stack.send_poll_interval;
        if polled {
            self.stack.poll();
        }
        loop {
            let Some((carrier, socket, cx)) = self.parts() else { return Progress::Kernel };
            let (moved, flags) = (source.transferred(), source.flags());
            let Some(connection) = carrier.stream() else {
                return if moved == 0 {
                    Progress::Kernel
                } else {
                    socket.stalled(Direction::Send, moved, flags)
                };
            };
            let Some(ring) = cx.rings.ring(connection.slot()) else { return Progress::Kernel };
            let written = connection.write(source, cx.clock.latest(), ring);
            connection.schedule(socket.id(), &mut cx.timers);
            connection.post_stamps(socket, cx);
            let result = match written {
                Err(error) if moved == 0 => Err(error),
                Err(_) => Ok(moved),
                Ok(len) if source.remaining() == 0 => Ok(moved + len),
                Ok(0) if polled => {
                    connection.note_full();
                    return socket.stalled(Direction::Send, moved, flags);
                }
                Ok(_) => {
                    self.stack.poll();
                    polled = true;
                    continue;
                }
            };
            let progress = socket.done(Direction::Send, result);
            if connection.is_holding() && !polled {
                self.stack.poll();
            }
            return progress;
        }
    }

    #[inline(never)]
    fn send_datagram(&mut self, request: &mut SendRequest<'_>, doorbell: Doorbell) -> Progress {
        if self.stack.cx.network.has_events() {
            self.stack.take_kernel_events();
        }
        let Some((carrier, socket, cx)) = self.parts() else { return Progress::Kernel };
        let Some(datagram) = carrier.datagram() else { return Progress::Kernel };
        let progress = datagram.send(socket, request, doorbell, cx);
        if progress == Progress::Blocked {
            // A thread that waits may be the one that watches the rings for all the others.
            self.stack.poll();
        } else if progress == Progress::Kernel && doorbell == Doorbell::Now {
            self.expect_kernel_send(request);
        }
        progress
    }

    /// The frames that its sends waited for have left.
    pub(in crate::stack) fn note_unfenced(&mut self) {
        let Some((_, socket, cx)) = self.parts() else { return };
        if std::mem::take(&mut socket.is_send_blocked) {
            socket.notify(SENDABLE, &mut cx.ready);
        }
        timestamping::collect(socket, cx);
        self.review_draining();
    }

    /// Whether some of the datagrams that it has sent have yet to leave a ring.
    pub fn has_unsent_datagrams(&mut self) -> bool {
        self.with_datagram(|_, socket, cx| socket.fence_sends(cx)).flatten().is_some()
    }

    /// Whether it is a UDP socket, whose messages go whole or not at all.
    pub fn is_udp(&self) -> bool {
        self.is(|socket| !socket.transport().is_tcp())
    }

    /// Sends from the front of a batch, under one doorbell, until a message would block or needs
    /// the kernel.
    pub fn send_batch(&mut self, batch: &mut Batch<'_>) {
        while let Some((Carrier::Datagram(datagram), socket, cx)) = self.parts() {
            if !cx.network.has_events() {
                datagram.send_batch_predicted(socket, batch, &mut cx.rings);
                if batch.has_controls() {
                    datagram.send_batch_with_controls(socket, batch, &mut cx.rings);
                }
            }
            let is_sent = batch.send_one(|mut request| {
                let progress = self.send_datagram(&mut request, Doorbell::Later);
                if let Progress::Done(result) = progress { result.ok() } else { None }
            });
            if !is_sent {
                break;
            }
        }
        self.stack.cx.rings.flush();
    }

    /// Runs as much of the send path as is open to the socket, and sends nothing.
    #[cold]
    fn send_dummy(&mut self, request: &mut SendRequest<'_>) -> Progress {
        let (len, Some((carrier, socket, cx))) = (request.len(), self.parts()) else {
            return Progress::Kernel;
        };
        if request.pieces.is_invalid() {
            return Progress::Done(Err(Errno::FAULT));
        }
        socket.counters.dummy_sends.add(1);
        let warmed = match carrier {
            Carrier::Stream(connection) => Some(connection.dummy(request)),
            Carrier::Datagram(datagram) => datagram.dummy(request),
            Carrier::Kernel | Carrier::Local(_) => None,
        };
        if let Some((slot, frame)) = warmed
            && let Some(ring) = cx.rings.ring(slot)
        {
            let _ = ring.send(&Frame { dummy: true, ..frame }, Doorbell::Now);
        }
        Progress::Done(Ok(len))
    }
}
