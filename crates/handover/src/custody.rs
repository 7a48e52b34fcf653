//! Who may work on a frozen socket: the program, or its watcher while the program is stopped.
//!
//! ```text
//!           offer ─▶            watcher claims ─▶           watcher is done ─▶
//! Program             Offered                      Taking                       Taken
//!        ◀─ withdraw            ◀─ watcher gives up
//! ```
//!
//! A program that resumes knows nothing of this at first, and goes on reading, writing and even
//! sending from its stream. That is safe. The peer's bytes and the program's are the same whoever
//! carries them, and only the program reads or writes. So hand-back merely has to
//! [catch the socket up](crate::Handover::catch_up) with what the program has done since.

use std::sync::atomic::Ordering::SeqCst;

use rustix::thread::{Timespec, nanosleep};
use shunt_tcp::Seq;

use crate::Stream;
use crate::record::Live;

const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000 };
/// A watcher needs a millisecond for a socket. One that takes seconds has been killed.
const MOST_NAPS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Custody {
    /// The watcher leaves the socket alone.
    Program,
    /// The watcher may take it.
    Offered,
    /// The watcher is rebuilding it.
    Taking,
    /// The kernel runs the connection, and has been given the program's bytes up to `written`.
    Taken { written: Seq },
}

impl Custody {
    fn encode(self) -> u64 {
        match self {
            Self::Program => 0,
            Self::Offered => 1,
            Self::Taking => 2,
            Self::Taken { written } => u64::from(written.0) << 32 | 3,
        }
    }

    pub(crate) fn of(live: &Live) -> Self {
        let word = live.custody.load(SeqCst);
        match word as u32 {
            1 => Self::Offered,
            2 => Self::Taking,
            3 => Self::Taken { written: Seq((word >> 32) as u32) },
            _ => Self::Program,
        }
    }

    /// Returns false if the record's custody is no longer this one.
    pub(crate) fn change_to(self, next: Self, live: &Live) -> bool {
        live.custody.compare_exchange(self.encode(), next.encode(), SeqCst, SeqCst).is_ok()
    }
}

impl Stream {
    /// Lets the watcher give the connection to the kernel if the program is stopped.
    pub fn offer(&self) {
        Custody::Program.change_to(Custody::Offered, self.live());
    }

    /// Keeps the watcher off the socket, until the next [`offer`](Self::offer). Returns false if
    /// it is too late for that.
    pub fn withdraw(&self) -> bool {
        let mut naps = 0;
        loop {
            match Custody::of(self.live()) {
                Custody::Program => return true,
                Custody::Taken { .. } => return false,
                Custody::Taking if naps < MOST_NAPS => {
                    naps += 1;
                    let _ = nanosleep(&NAP);
                }
                custody if custody.change_to(Custody::Program, self.live()) => return true,
                Custody::Offered | Custody::Taking => {}
            }
        }
    }

    /// Whether the watcher has given the connection to the kernel. The engine then hears nothing
    /// more, so a hand-back must follow soon.
    pub fn is_taken(&self) -> bool {
        matches!(Custody::of(self.live()), Custody::Taken { .. })
    }
}
