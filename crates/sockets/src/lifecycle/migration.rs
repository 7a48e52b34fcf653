//! Which ring a socket belongs on: the program's choice, and with a ring for each thread, when
//! a socket moves to the ring of its waiter.

use super::MOST_DOUBLINGS;
use crate::SECOND;

/// Checks in a row that must find the same other thread waiting, and never the socket's own.
const VOTES: u8 = 3;

/// Whose ring one socket uses, whatever `SHUNT_RINGS` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingChoice {
    /// The one that the process shares.
    Interface,
    /// That of the thread that adopts it.
    Thread,
    /// One of its own, which it has yet to be given.
    Socket,
    /// That of this stack, which it has been given as its own.
    Stack(u8),
    /// The one for all the sockets with this number.
    User(u32),
}

/// Which stack's thread has been waiting for a socket.
#[derive(Debug, Default)]
pub(crate) struct Migration {
    towards: u8,
    votes: u8,
    /// Each move doubles the stay before the next, so two threads cannot keep moving it.
    moves: u8,
    stays_until: u64,
}

impl Migration {
    /// Counts a wait by the thread of stack `waiter`, for a socket in stack `home`. Returns whether
    /// it was a vote for moving.
    pub(crate) fn vote(&mut self, waiter: u8, home: u8, now: u64) -> bool {
        if waiter == home || now < self.stays_until {
            self.votes = 0;
            return false;
        }
        self.votes = if self.towards == waiter { (self.votes + 1).min(VOTES) } else { 1 };
        self.towards = waiter;
        if self.votes == VOTES {
            self.stays_until = now + (SECOND << self.moves);
            self.moves = (self.moves + 1).min(MOST_DOUBLINGS);
        }
        true
    }

    /// The stack that has won the vote.
    pub(crate) fn destination(&self) -> Option<u8> {
        (self.votes == VOTES).then_some(self.towards)
    }
}
