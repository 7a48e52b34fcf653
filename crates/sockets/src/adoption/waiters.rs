//! Whether something that Shunt cannot see waits for a socket.
//!
//! A thread in a raw `epoll_wait` or `poll` is never woken for an adopted socket. So:
//!
//! - A non-blocking socket needs evidence of how it is waited for: an entry in an epoll set that
//!   is waited on through libc, a `poll` through libc, or spinning.
//! - Unless it has such an entry, a socket must be in no epoll set that was made out of sight.
//!
//! A program can change its ways afterwards, which is the [audit](super::audit)'s concern.

use std::cell::Cell;

use shunt_stats::Reason;
use shunt_sys::Clock;

use super::candidacy::first_delay;
use super::spin::{SpinDetector, Usage};
use crate::device_probe::{Membership, Question};
use crate::socket::Socket;
use crate::{Direction, MILLISECOND, NEVER, Occasion, SocketId, Stack};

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

    /// The next adoption must ask again.
    pub(super) fn note_adoption(&mut self) {
        self.census = Census::Unasked;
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
            && (self.nonblocking
                || self.candidacy.audit.is_provisional() && self.is_nonblocking_in_kernel());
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
        self.is_in_seen_set()
            || self.is_polled()
            || self.candidacy.waiters.spin.get().is_convinced()
    }

    /// Whether spinning is all that is known of how it is waited for.
    pub(super) fn is_only_spun_on(&self) -> bool {
        self.nonblocking && !self.is_in_seen_set() && !self.is_polled()
    }

    fn is_polled(&self) -> bool {
        self.candidacy.waiters.polling.get() != Polling::Unseen
    }

    pub(super) fn is_in_seen_set(&self) -> bool {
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
        let is_ineligible = self.is_disabled() || self.candidacy.not_before == NEVER;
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
}
