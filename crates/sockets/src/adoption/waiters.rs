//! Whether something that Shunt cannot see waits for a socket.
//!
//! A thread in a raw `epoll_wait` or `poll` is never woken for an adopted socket. So:
//!
//! - A non-blocking socket needs evidence of how it is waited for: an entry in an epoll set that
//!   is waited on through libc, a `poll` through libc, or spinning.
//! - Unless it has such an entry, a socket must be in no epoll set that was made out of sight.
//! - A program can change its ways. The audit notices data that stays unread, and the socket goes
//!   back for good if a thread turns out to be waiting for it in the kernel.

use std::cell::Cell;
use std::mem;

use shunt_stats::Reason;
use shunt_sys::{Clock, Errno};

use super::candidacy::first_delay;
use super::spin::{SpinDetector, Usage};
use crate::interest::{FAILED, READABLE};
use crate::socket::Socket;
use crate::survey::{Membership, Question, Sightings};
use crate::{Direction, MILLISECOND, NEVER, Occasion, Progress, SocketId, Stack, Transfer};

/// What is known of how the program waits for one socket.
#[derive(Debug, Default)]
pub(crate) struct Waiters {
    polling: Cell<Polling>,
    spin: Cell<SpinDetector>,
    /// Its calls can change no verdict, so those that would block need not be followed.
    settled: Cell<bool>,
    /// Until this time, only new evidence is a reason to try an adoption again.
    doubted_until: u64,
    census: Census,
    /// It was adopted as it was named, before the program had shown how it uses it.
    provisional: bool,
    /// `O_NONBLOCK` was set out of sight, so a call that waits in Shunt should never have waited.
    unblocked_unseen: bool,
    /// The audits in a row that have found data unread, and how many receives there had been.
    stall: (u32, u64),
}

/// Whether the socket is waited for with libc's `poll` or `select`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Polling {
    #[default]
    Unseen,
    Seen,
    /// A call would have blocked since. If it succeeds with no `poll` first, it waited elsewhere.
    Due(Direction),
}

/// How far the question has got whether the socket is in an unseen epoll set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Census {
    #[default]
    Unasked,
    AskedAt(u64),
    Cleared,
}

impl Waiters {
    /// The program is about to wait for it through libc.
    #[inline]
    pub(super) fn note_poll(&mut self) {
        self.polling.set(Polling::Seen);
    }

    pub(super) fn note_adoption(&mut self, occasion: Occasion) {
        (self.provisional, self.census) = (occasion == Occasion::Named, Census::Unasked);
        (self.unblocked_unseen, self.stall) = (false, (0, 0));
    }

    /// An adoption has been refused for want of evidence.
    pub(super) fn note_doubt(&mut self, now: u64) {
        self.doubted_until = now + MILLISECOND;
    }

    fn follow_spin(&self, step: impl FnOnce(&mut SpinDetector)) {
        let mut detector = self.spin.get();
        step(&mut detector);
        self.spin.set(detector);
    }
}

impl Socket {
    /// Whether it is non-blocking, with no evidence of how it is waited for. If so, its calls are
    /// followed from now on.
    pub(crate) fn may_have_unseen_waiter(&self) -> bool {
        let waiters = &self.candidacy.waiters;
        let in_doubt = !self.has_evidence()
            && (self.nonblocking || waiters.provisional && self.is_nonblocking_in_kernel());
        if in_doubt {
            waiters.settled.set(false);
        }
        in_doubt
    }

    /// Whether an adoption would only be refused again, as one was a moment ago.
    pub(super) fn is_still_doubted(&self, now: u64) -> bool {
        now < self.candidacy.waiters.doubted_until && !self.has_evidence()
    }

    fn has_evidence(&self) -> bool {
        let waiters = &self.candidacy.waiters;
        self.is_in_seen_set()
            || waiters.polling.get() != Polling::Unseen
            || waiters.spin.get().is_convinced()
    }

    fn is_in_seen_set(&self) -> bool {
        self.interests.iter().any(|interest| interest.set.is_waited_on())
    }

    /// Fails until it is known to be in no unseen epoll set.
    pub(super) fn check_census(&mut self) -> Result<(), Reason> {
        let seen = self.is_in_seen_set();
        let census = &mut self.candidacy.waiters.census;
        match *census {
            Census::Cleared => return Ok(()),
            _ if seen => return Ok(()),
            Census::Unasked => *census = Census::AskedAt(Clock::exact()),
            Census::AskedAt(_) => {}
        }
        Err(Reason::UnseenWaiter)
    }

    /// What the host must answer before it can be adopted.
    pub(super) fn census_question(&self, occasion: Occasion) -> Option<Question> {
        let Census::AskedAt(since) = self.candidacy.waiters.census else { return None };
        Some(Question { file: self.file, since, is_unused: occasion == Occasion::Named })
    }

    /// A call on either path would have blocked.
    #[inline]
    pub(crate) fn note_would_block(&self, direction: Direction) {
        if !self.candidacy.waiters.settled.get() {
            self.follow_failure(direction);
        }
    }

    #[cold]
    fn follow_failure(&self, direction: Direction) {
        let waiters = &self.candidacy.waiters;
        let is_ineligible = self.is_barred() || self.candidacy.not_before == NEVER;
        let is_accepted = self.is_adopted() && (!self.nonblocking || self.has_evidence());
        if is_ineligible || is_accepted || self.is_in_seen_set() {
            return waiters.settled.set(true);
        }
        if waiters.polling.get() == Polling::Seen {
            waiters.polling.set(Polling::Due(direction));
        }
        waiters.follow_spin(|detector| detector.fail(direction, Usage::now));
    }

    /// The kernel has carried a message.
    #[inline]
    pub(crate) fn note_kernel_success(&self, direction: Direction) {
        let waiters = &self.candidacy.waiters;
        if !waiters.settled.get() {
            if waiters.polling.get() == Polling::Due(direction) {
                waiters.polling.set(Polling::Unseen);
            }
            waiters.follow_spin(|detector| detector.succeed(direction, Usage::now));
        }
    }

    /// Whether data has stayed unread, with no attempt to read it, for long enough to ask why.
    /// That is asked less often the longer it lasts.
    fn audit_stall(&mut self) -> bool {
        let counters = &self.counters;
        let receives = counters.rx_packets.get()
            + counters.kernel_rx_packets.get()
            + counters.rx_eagains.get();
        let has_unread = self.readiness().is_some_and(|events| events & READABLE != 0);
        let Waiters { stall: (audits, before), provisional, .. } = &mut self.candidacy.waiters;
        let was_read = mem::replace(before, receives) != receives;
        *audits = if !has_unread {
            0
        } else if was_read {
            1
        } else {
            audits.saturating_add(1)
        };
        audits.is_power_of_two() && (*audits > 1 || *provisional && receives == 0)
    }
}

impl Stack {
    /// Takes the host's answer to what [`Adoption::Ask`](crate::Adoption::Ask) has asked. Returns
    /// whether the adoption can go on.
    pub fn take_census_answer(
        &mut self,
        id: SocketId,
        question: Question,
        answer: Membership,
    ) -> bool {
        let now = self.clock.now();
        let is_asker =
            |it: &&mut Socket| it.file == question.file && it.candidacy.not_before != NEVER;
        let Some(Socket { candidacy, .. }) = self.sockets.get_mut(id).filter(is_asker) else {
            return false;
        };
        match answer {
            Membership::None => candidacy.waiters.census = Census::Cleared,
            Membership::TooEarly => candidacy.waiters.census = Census::Unasked,
            Membership::UnknownUntil(time) => candidacy.not_before = time,
            Membership::Member => {
                candidacy.waiters.census = Census::Unasked;
                candidacy.back_off(first_delay(self.host).max(MILLISECOND), now);
            }
        }
        answer == Membership::None
    }

    /// A call is about to wait. If it is the socket's first, checks that the socket still blocks.
    #[inline]
    pub(crate) fn before_first_wait(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(id).filter(|it| it.candidacy.waiters.provisional)
        {
            socket.candidacy.waiters.provisional = false;
            self.audit_blocking(id);
        }
    }

    /// What becomes of a waiting call whose socket no longer blocks. It waits on, as in the kernel,
    /// unless the socket had stopped blocking before the call began.
    #[cold]
    pub(crate) fn after_unblocking(
        &self,
        id: SocketId,
        transfer: &impl Transfer,
        progress: Progress,
    ) -> Progress {
        let unseen = self.sockets.get(id).is_some_and(|it| it.candidacy.waiters.unblocked_unseen);
        match (progress, transfer.transferred()) {
            (Progress::Blocked | Progress::Kernel, 0) if unseen => {
                Progress::Done(Err(Errno::AGAIN))
            }
            (Progress::Blocked | Progress::Kernel, moved) if unseen => Progress::Done(Ok(moved)),
            _ => progress,
        }
    }

    /// Notices an `O_NONBLOCK` that was set without libc, as async-io sets it.
    #[cold]
    fn audit_blocking(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id).filter(|socket| socket.is_adopted()) else {
            return;
        };
        if !socket.nonblocking && socket.is_nonblocking_in_kernel() {
            socket.read_blocking();
            socket.candidacy.waiters.unblocked_unseen = true;
            socket.candidacy.waiters.polling.take();
            socket.notify_sleepers(FAILED);
            self.hand_back(id, Reason::UnseenWaiter);
        }
    }

    /// The number of slots for [`audit`](Self::audit) to go through.
    pub fn slot_count(&self) -> u32 {
        self.sockets.ids().len() as u32
    }

    /// Looks for what the program may have done to an adopted socket without libc. Returns whether
    /// a thread may be waiting for it in the kernel.
    pub fn audit(&mut self, id: SocketId) -> bool {
        let concerned = |socket: &Socket| socket.is_adopted() || socket.has_lost_descriptor;
        if !self.sockets.get(id).is_some_and(concerned) || !self.catch_up_with_closes(id) {
            return false;
        }
        self.audit_blocking(id);
        self.sockets.get_mut(id).is_some_and(Socket::audit_stall)
    }

    /// Leaves the socket to the kernel if `sightings` show a waiter for it, and says whether they do.
    pub fn yield_to_waiter(&mut self, id: SocketId, sightings: &Sightings) -> bool {
        // A thread that polls it through Shunt, while it is adopted, holds a ticket.
        let is_suspect = |socket: &&Socket| socket.is_adopted() && socket.candidacy.in_kernel == 0;
        let Some(socket) = self.sockets.get(id).filter(is_suspect) else { return false };
        let mut sets = socket.interests.iter().flat_map(|interest| interest.set.descriptors());
        let is_awaited = sightings.members.contains(&socket.file)
            || socket.descriptors.iter().any(|fd| sightings.polled.contains(fd))
            || sets.any(|fd| sightings.sets.contains(&fd));
        if is_awaited {
            self.bar(id, Reason::UnseenWaiter);
        }
        is_awaited
    }
}
