//! Whether something that Shunt cannot see waits for a socket.
//!
//! A thread in a raw `epoll_wait` or `poll` is never woken for an adopted socket. So:
//!
//! - A non-blocking socket needs evidence of how it is waited for: an entry in an epoll set that
//!   is waited on through libc, a `poll` through libc, spinning, or reading between timed sleeps.
//! - Unless it has such an entry, a socket must be in no epoll set that was made without libc.
//!
//! A program can change its ways after an adoption, which the [`Audit`] looks for.

mod audit;
mod census;
mod naps;
mod sightings;
mod spin;

use shunt_sys::Clock;

pub(crate) use self::audit::Audit;
pub(crate) use self::census::Findings;
pub use self::census::{Census, Membership, Question};
use self::naps::NapDetector;
pub use self::naps::observe_naps;
pub use self::sightings::Sightings;
use self::spin::{SpinDetector, Usage};
use crate::socket::FileId;
use crate::{Direction, MILLISECOND};

/// What is known of how the program waits for one socket.
#[derive(Debug, Default)]
pub(crate) struct Waiters {
    polling: Polling,
    spin: SpinDetector,
    naps: NapDetector,
    /// Its calls can change no verdict, so those that would block need not be followed.
    pub(crate) is_settled: bool,
    /// It has been kept from a ring for want of evidence, so even its successful reads are followed.
    is_in_doubt: bool,
    /// Until this time, only new evidence is a reason to try an adoption again.
    doubted_until: u64,
    census: Inquiry,
    pub(crate) audit: Audit,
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

/// Whether the [`Census`] has been asked about the socket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Inquiry {
    #[default]
    Unasked,
    AskedAt(u64),
    Cleared,
}

impl Waiters {
    /// The program is about to wait for it through libc.
    #[inline]
    pub(crate) fn note_poll(&mut self) {
        self.polling = Polling::Seen;
    }

    pub(crate) fn is_polled(&self) -> bool {
        self.polling != Polling::Unseen
    }

    /// Whether the program is known to poll it through libc, or to try again unprompted.
    pub(crate) fn has_evidence(&self) -> bool {
        self.is_polled() || self.spin.is_convinced() || self.naps.is_convinced()
    }

    /// Whether it is read between timed sleeps, by a reader who has no cause to wait for data.
    pub(crate) fn is_never_awaited(&self) -> bool {
        self.naps.always_finds_data()
    }

    /// Evidence is wanted, so its calls are followed from now on.
    pub(crate) fn seek_evidence(&mut self) {
        (self.is_settled, self.is_in_doubt) = (false, true);
    }

    /// Starts a new audit. The census must be asked again before the next adoption.
    pub(crate) fn note_adoption(&mut self, audit: Audit) {
        (self.census, self.audit) = (Inquiry::Unasked, audit);
    }

    /// An adoption has been refused for want of evidence.
    pub(crate) fn note_doubt(&mut self, now: u64) {
        self.doubted_until = now + MILLISECOND;
    }

    /// Whether an adoption would only be refused again, as one was a moment ago.
    pub(crate) fn is_still_doubted(&self, now: u64) -> bool {
        now < self.doubted_until && !self.has_evidence()
    }

    /// Whether the census has found it in no unseen epoll set. If not, a question is now open.
    pub(crate) fn ask_census(&mut self) -> bool {
        if self.census == Inquiry::Unasked {
            self.census = Inquiry::AskedAt(Clock::exact());
        }
        self.census == Inquiry::Cleared
    }

    /// What the census must answer before the socket can be adopted.
    pub(crate) fn question(&self, file: FileId, is_unused: bool) -> Option<Question> {
        let Inquiry::AskedAt(since) = self.census else { return None };
        Some(Question { file, since, is_unused })
    }

    pub(crate) fn take_answer(&mut self, answer: Membership) {
        match answer {
            Membership::None => self.census = Inquiry::Cleared,
            Membership::TooEarly | Membership::Member => self.census = Inquiry::Unasked,
            Membership::UnknownUntil(_) => {}
        }
    }

    /// A call on either path would have blocked.
    pub(crate) fn note_failure(&mut self, direction: Direction) {
        if self.polling == Polling::Seen {
            self.polling = Polling::Due(direction);
        }
        self.spin.fail(direction, Usage::now);
        self.note_call(direction, true);
    }

    fn note_call(&mut self, direction: Direction, has_failed: bool) {
        if direction == Direction::Receive && !self.spin.is_convinced() {
            self.naps.read(has_failed, naps::count(), Usage::now);
        }
    }

    /// The kernel has carried a message.
    #[inline]
    pub(crate) fn note_kernel_success(&mut self, direction: Direction) {
        if !self.is_settled {
            if self.polling == Polling::Due(direction) {
                self.polling = Polling::Unseen;
            }
            self.spin.succeed(direction, Usage::now);
            if self.is_in_doubt {
                self.note_call(direction, false);
            }
        }
    }
}
