//! A TCP connection whose peer runs under Shunt on this host, so that its bytes go through shared memory.
//!
//! Its kernel socket stays live, and serves every option. Each direction moves between its ring and the
//! kernel by itself, as [`shunt_local`] describes, so a send that the ring does not suit is simply the
//! kernel's. The ring never holds more than the kernel would accept, so it never makes a sender block.
//!
//! To hand the socket back, both writers must take back what is unread. The socket is *leaving* while
//! the peer has yet to do that, and the program may read on from the ring meanwhile.

mod adoption;
mod capture;
mod peers;
mod policy;
mod receive;
mod send;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use shunt_local::{Address, End, ReaderState};
use shunt_stats::{Direction, Reason};
use shunt_sys::ProgramFd;
use shunt_sys::raw::program_fd;

pub(crate) use self::adoption::{Effect, effect_of, is_on_this_host};
use self::capture::Recorder;
pub(crate) use self::peers::Peers;
pub(crate) use self::policy::Evidence;
use self::receive::Incoming;
use self::send::Outgoing;
use super::Context;
use crate::readiness::{FAILED, READABLE, SHUT_DOWN, WRITABLE, kernel_events};
use crate::socket::Socket;
use crate::{Progress, RecvRequest, SECOND, SendRequest};

/// What `shunt stats` and `shunt dump` call its interface.
const INTERFACE: &str = "local";
const URGENT: u32 = libc::EPOLLPRI as u32;
/// All that a TCP socket can report.
const ALL_EVENTS: u32 = READABLE | WRITABLE | FAILED | SHUT_DOWN | URGENT;
/// How long the peer may take to adopt its end.
const PEER_TIMEOUT: u64 = 2 * SECOND;
/// With more than this many of its messages in the kernel between two visits, and fewer in the rings,
/// the kernel alone would be faster.
const MANY_DETOURS: u64 = 256;
/// A loss shows when the kernel sends again, which is up to so many visits after the message.
const LOSS_VISITS: u8 = 4;
const UNORDERED: &str = "reset a connection whose sender wrote both through libc and past it, so that \
                         the order of its bytes was lost; set SHUNT_LOCAL=off for that program";

pub(crate) struct LocalConnection {
    end: End,
    outgoing: Outgoing,
    incoming: Incoming,
    recorder: Recorder,
    peer: Address,
    /// One of its socket's descriptors, for asking about readiness.
    fd: ProgramFd,
    /// It has `TCP_INQ`.
    pub(crate) reports_unread: bool,
    /// While it is leaving: until when the peer may return the unread bytes.
    return_deadline: Option<u64>,
    /// The edition of the host's rules that it has passed.
    edition: u32,
    /// It has asked the peer to ring for the next bytes.
    is_armed: bool,
    /// It is among the connections that each poll looks at.
    pub(crate) is_polled: bool,
    /// The process that empties its rings after a crash.
    watcher: i32,
    adopted_at: u64,
    /// How many more visits look for losses.
    loss_visits: u8,
    /// The messages that the rings and the kernel had carried at the last visit.
    visited: [u64; 2],
    /// The messages that the rings had sent and received when `TCP_INFO` was last told.
    reported: [u64; 2],
}

impl LocalConnection {
    /// What `poll` would report.
    #[inline(never)]
    pub(crate) fn readiness(&mut self) -> u32 {
        let is_readable = self.incoming.look(self.end.reader()).is_pending();
        let mut events = WRITABLE;
        if self.incoming.kernel_has_input || !self.outgoing.uses_ring() {
            events = kernel_events(self.fd, ALL_EVENTS);
            self.incoming.kernel_has_input = events & READABLE != 0;
        }
        events | if is_readable { READABLE } else { 0 }
    }

    /// Whether the peer has written to the ring since this was last asked.
    #[inline(always)]
    pub(crate) fn has_news(&mut self) -> bool {
        self.end.reader().has_news()
    }

    /// Has the peer ring for any bytes that the next look does not show, or else stop ringing.
    #[inline]
    pub(crate) fn set_armed(&mut self, is_armed: bool) {
        if is_armed {
            self.end.reader().sleep();
        } else if self.is_armed {
            self.end.reader().poll();
        }
        self.is_armed = is_armed;
    }

    /// Gives `request` what has arrived, and returns how much of that came by the kernel.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        request: &mut RecvRequest<'_>,
        socket: &Socket,
        cx: &Context,
    ) -> Result<usize, Reason> {
        let before = request.pieces;
        let read = self.incoming.read(&mut self.end, request, (socket.fd(), &cx.network));
        if self.recorder.is_wanted() && !request.has(libc::MSG_TRUNC) {
            self.recorder.record(Direction::In, socket, before, request.pieces.done - before.done);
        }
        read
    }

    /// The answer to an `ioctl`, unless the kernel has it.
    pub(crate) fn query(&mut self, request: libc::c_ulong, socket: &Socket) -> Option<i32> {
        let asks_of_output = matches!(request, libc::TIOCOUTQ | libc::SIOCOUTQNSD);
        if asks_of_output && self.end.exceeds_peer_window(socket.fd()) {
            self.give_way(socket);
        }
        (request == libc::FIONREAD).then(|| self.unread(socket.fd()) as i32)
    }

    /// The answer to `FIONREAD`.
    pub(crate) fn unread(&mut self, fd: BorrowedFd<'_>) -> usize {
        self.incoming.count(self.end.reader(), fd)
    }

    /// What `TCP_INQ` reports after a read.
    pub(crate) fn left_to_read(&mut self, fd: BorrowedFd<'_>) -> i32 {
        let in_ring = self.incoming.look(self.end.reader()).len() as i32;
        let asks_kernel = self.incoming.kernel_has_input || self.is_leaving();
        in_ring + if asks_kernel { super::stream::kernel_unread(fd) } else { 0 }
    }

    /// Whether some bytes are neither in the program nor in its kernel socket.
    fn has_pending(&mut self) -> bool {
        !self.incoming.is_spoilt && self.end.reader().look().is_pending()
    }

    /// Whether the peer is giving the kernel bytes that were readable a moment ago, and may soon be done.
    pub(crate) fn awaits_return(&mut self, now: u64) -> bool {
        self.incoming.awaits_return(self.end.reader(), now)
    }

    /// Sends a whole message through the ring, or none of it. Also says why it must now be handed back.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        socket: &mut Socket,
        request: &mut SendRequest<'_>,
        cx: &mut Context,
    ) -> (Progress, Option<Reason>) {
        let (len, now) = (request.len(), cx.clock.latest());
        if self.end.writer().reader() == ReaderState::Left {
            return (Progress::Kernel, Some(Reason::PeerLeft));
        } else if self.is_leaving() || request.has(libc::MSG_MORE) {
            return (Progress::Kernel, None);
        } else if let Err(progress) = self.outgoing.reserve(&mut self.end, len, socket, now) {
            return (progress, None);
        }
        if self.recorder.is_wanted() {
            self.recorder.record(Direction::Out, socket, request.pieces, len);
        }
        let is_heard =
            self.outgoing.write(self.end.writer(), request, || cx.local.ring(&self.peer));
        let progress = socket.done(crate::Direction::Send, Ok(len));
        (progress, (!is_heard).then_some(Reason::PeerLeft))
    }

    /// Lets the kernel carry the next bytes that the program sends.
    pub(crate) fn give_way(&mut self, socket: &Socket) {
        // Without a descriptor, the peer can still read the bytes where they are.
        if socket.descriptors.is_reachable() {
            self.outgoing.give_way(&mut self.end, socket.fd());
        }
    }

    /// Acts on what the peer has said, and returns any reason for handing the socket back.
    pub(crate) fn follow_peer(&mut self, socket: &Socket) -> Option<Reason> {
        if self.is_leaving() {
            return socket.lifecycle().leaving();
        } else if self.has_strays() {
            return Some(Reason::RawCalls);
        }
        self.outgoing.resume(&mut self.end, socket);
        (self.end.writer().reader() == ReaderState::Left).then_some(Reason::PeerLeft)
    }

    /// Its kernel socket has had an event. Returns any reason for handing the socket back.
    pub(crate) fn follow_kernel(
        &mut self,
        socket: &mut Socket,
        cx: &mut Context,
    ) -> Option<Reason> {
        // The event itself may be that of an earlier socket with this number.
        let events = kernel_events(socket.fd(), ALL_EVENTS);
        self.incoming.kernel_has_input |= events & READABLE != 0;
        if events & SHUT_DOWN != 0 {
            // This also ends a take-back that a dead peer has left half done.
            self.end.is_stranded(socket.fd());
        }
        socket.notify(events, &mut cx.ready);
        match events {
            _ if events & (FAILED | SHUT_DOWN) != 0 => Some(Reason::Closing),
            _ if events & URGENT != 0 => Some(Reason::UrgentData),
            _ => self.follow_peer(socket),
        }
    }

    fn has_strays(&self) -> bool {
        self.outgoing.has_strays || self.incoming.has_strays
    }

    /// The socket has lost a descriptor. Returns the events to watch the next one for.
    pub(crate) fn follow_descriptors(&mut self, socket: &Socket) -> u32 {
        self.fd = program_fd(socket.fd().as_raw_fd());
        ALL_EVENTS
    }

    /// The service thread's check, about ten times a second. Returns whether the connection has been
    /// idle since the last, or else why it should be handed back.
    pub(crate) fn visit(
        &mut self,
        socket: &mut Socket,
        (watcher, now): (i32, u64),
        cx: &Context,
    ) -> Result<bool, Reason> {
        let counts = message_counts(socket);
        let before = std::mem::replace(&mut self.visited, counts);
        let [by_ring, by_kernel] = [0, 1].map(|path| counts[path].wrapping_sub(before[path]));
        let is_absent = self.end.writer().reader() == ReaderState::Absent;
        if watcher != self.watcher {
            return Err(Reason::NoWatcher);
        } else if is_absent && now - self.adopted_at > PEER_TIMEOUT {
            return Err(Reason::PeerLeft);
        } else if by_kernel > by_ring.max(MANY_DETOURS) {
            return Err(Reason::Busy);
        } else if by_kernel != 0 && !cx.host.settings().skip_policy {
            self.loss_visits = LOSS_VISITS;
        }
        if self.loss_visits != 0 {
            self.loss_visits -= 1;
            Evidence::check_losses(socket, now)?;
        }
        if by_ring == 0 {
            self.end.trim();
        }
        Ok(by_ring == 0)
    }

    /// Judges it again if the host's rules have changed. Returns whether that took work.
    pub(crate) fn follow_rules(
        &mut self,
        socket: &Socket,
        cx: &mut Context,
    ) -> Result<bool, Reason> {
        cx.local.judge(socket, &mut self.edition, cx.host)
    }

    #[inline(always)]
    pub(crate) fn is_leaving(&self) -> bool {
        self.return_deadline.is_some()
    }

    /// Takes the next step of a hand-back. Returns whether the kernel can have the socket now.
    pub(crate) fn leave(&mut self, socket: &Socket, cx: &mut Context) -> bool {
        let (fd, now) = (socket.fd(), cx.clock.now());
        if !self.is_leaving() {
            self.return_deadline = Some(cx.local.return_deadline(now));
            if self.end.is_deserted(fd) && !Self::has_peer(socket, cx) {
                self.end.is_stranded(fd);
                return self.replay(fd, true);
            }
            self.give_way(socket);
            self.end.reader().leave();
            cx.local.ring(&self.peer);
        }
        if !self.has_pending() {
            true
        } else if !cx.local.recalled.contains(&socket.id()) {
            false
        } else if self.end.is_stranded(fd) {
            self.replay(fd, false)
        } else {
            // The bytes of a peer that is overdue reach the kernel when it runs again.
            !self.has_pending() || self.is_overdue(now, cx)
        }
    }

    fn replay(&mut self, fd: BorrowedFd<'_>, resets: bool) -> bool {
        if let Err(error) = self.end.replay(fd, resets) {
            tracing::error!("reset a connection whose peer was killed with its watcher: {error}");
        }
        true
    }

    fn is_overdue(&self, now: u64, cx: &mut Context) -> bool {
        let missed = self.return_deadline.filter(|&deadline| now >= deadline);
        missed.inspect(|&deadline| cx.local.note_overdue(deadline)).is_some()
    }

    /// Whether it is leaving, and the peer may yet return the unread bytes in time.
    pub(crate) fn awaits_peer(&mut self, socket: &Socket, cx: &mut Context) -> bool {
        self.is_leaving()
            && self.has_pending()
            && !self.end.is_stranded(socket.fd())
            && !self.is_overdue(cx.clock.now(), cx)
    }

    /// Its connection is about to end, so the unread bytes are of no more use.
    pub(crate) fn discard_unread(&mut self) -> bool {
        let has_unread = self.has_pending();
        self.incoming.is_spoilt = true;
        has_unread
    }

    /// Adds what the rings have carried to the totals that `TCP_INFO` reports.
    pub(crate) fn report_totals(&mut self, socket: &mut Socket) {
        let counts = segment_counts(socket);
        let before = std::mem::replace(&mut self.reported, counts);
        let bytes = [self.outgoing.take_total(), self.incoming.take_total()];
        socket.history.add_carried(bytes, [0, 1].map(|way| counts[way].wrapping_sub(before[way])));
    }

    /// Leaves the socket to the kernel.
    pub(crate) fn finish(mut self, socket: &mut Socket, cx: &mut Context) {
        self.report_totals(socket);
        if self.has_strays() {
            socket.disable(Reason::RawCalls);
        } else if !socket.descriptors.is_closed() {
            // The bytes that were taken back have gone to the kernel uncounted.
            Evidence::shows_raw_writes(socket);
        }
        cx.network.unwatch_socket(self.fd.as_fd());
        cx.local.remove(socket.id());
        cx.host.release(|watcher| watcher.release_local(socket.inode()));
    }
}

fn segment_counts(socket: &Socket) -> [u64; 2] {
    [socket.counters.tx_packets.get(), socket.counters.rx_packets.get()]
}

fn message_counts(socket: &Socket) -> [u64; 2] {
    let counters = &socket.counters;
    let by_kernel = counters.kernel_tx_packets.get().wrapping_add(counters.kernel_rx_packets.get());
    [counters.accelerated_messages(), by_kernel]
}
