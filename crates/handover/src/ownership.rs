//! Who may work on a frozen socket: the program, or its watcher while the program is stopped.
//!
//! ```text
//!           offer ─▶            watcher claims ─▶           watcher is done ─▶
//! Program             Offered                      Taking                       Taken
//!        ◀─ withdraw            ◀─ watcher gives up
//! ```
//!
//! A program that resumes does not know at first that the watcher has taken the connection, and
//! keeps reading, writing and even sending from its stream. That is safe: the byte streams are the
//! same whether the kernel or the engine carries them, and only the program reads or writes them.
//! So hand-back only has to [update the socket](crate::Handover::catch_up) with what the program
//! has done since.

use std::sync::atomic::Ordering::SeqCst;

use rustix::thread::{Timespec, nanosleep};
use shunt_tcp::Seq;

use crate::Stream;
use crate::record::Live;

const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000 };
/// The watcher rebuilds a socket in about a millisecond. After two seconds, assume that it was
/// killed.
const MAX_POLLS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ownership {
    /// The watcher leaves the socket alone.
    Program,
    /// The watcher may take the socket if the program stops.
    Offered,
    /// The watcher is rebuilding the socket.
    Taking,
    /// The kernel runs the connection, and has been given the program's bytes up to `written`.
    Taken { written: Seq },
}

impl Ownership {
    fn encode(self) -> u64 {
        match self {
            Self::Program => 0,
            Self::Offered => 1,
            Self::Taking => 2,
            Self::Taken { written } => u64::from(written.0) << 32 | 3,
        }
    }

    pub(crate) fn of(live: &Live) -> Self {
        let word = live.ownership.load(SeqCst);
        match word as u32 {
            1 => Self::Offered,
            2 => Self::Taking,
            3 => Self::Taken { written: Seq((word >> 32) as u32) },
            _ => Self::Program,
        }
    }

    /// Moves the record from this state to `next`. Returns false if it was in another state.
    pub(crate) fn change_to(self, next: Self, live: &Live) -> bool {
        live.ownership.compare_exchange(self.encode(), next.encode(), SeqCst, SeqCst).is_ok()
    }
}

impl Stream {
    /// Lets the watcher give the connection to the kernel if the program is stopped.
    pub fn offer(&self) {
        Ownership::Program.change_to(Ownership::Offered, self.live());
    }

    /// Stops the watcher from taking the socket until the next [`offer`](Self::offer). Returns
    /// false if the watcher has already taken it.
    pub fn withdraw(&self) -> bool {
        let mut polls = 0;
        loop {
            match Ownership::of(self.live()) {
                Ownership::Program => return true,
                Ownership::Taken { .. } => return false,
                Ownership::Taking if polls < MAX_POLLS => {
                    polls += 1;
                    let _ = nanosleep(&POLL_INTERVAL);
                }
                ownership if ownership.change_to(Ownership::Program, self.live()) => return true,
                Ownership::Offered | Ownership::Taking => {}
            }
        }
    }

    /// Whether the watcher has given the kernel the bytes before `end`.
    pub fn has_given(&self, end: Seq) -> bool {
        matches!(Ownership::of(self.live()), Ownership::Taken { written } if end.beyond(written) == 0)
    }

    /// Whether the watcher has given the connection to the kernel. The engine then receives no more
    /// segments, so a hand-back must follow soon.
    pub fn is_taken(&self) -> bool {
        matches!(Ownership::of(self.live()), Ownership::Taken { .. })
    }
}
