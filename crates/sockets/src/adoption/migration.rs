//! With a ring for each thread, moving a socket to the ring of the thread that waits for it.

use std::sync::atomic::Ordering::Relaxed;

use shunt_stats::Reason;

use super::candidacy::MOST_DOUBLINGS;
use crate::{Host, SECOND, SocketId, Stack};

/// Looks in a row that must find the same stranger waiting, and never the socket's own thread.
const VOTES: u8 = 3;

/// Where a socket is wanted.
#[derive(Debug, Default)]
pub(super) struct Pull {
    towards: u8,
    votes: u8,
    /// Each move doubles the stay before the next, so that two threads cannot toss it about.
    moves: u8,
    stays_until: u64,
}

impl Host {
    /// The stacks whose sockets another stack's thread has waited for since this was last asked.
    pub fn take_contested(&self, stacks: u64) -> u64 {
        self.contested.fetch_and(!stacks, Relaxed) & stacks
    }
}

impl Stack {
    /// The thread whose stack is `home` waits for the socket.
    pub fn note_waiter(&mut self, id: SocketId, home: u8) {
        let now = self.clock.now();
        let Some(socket) = self.sockets.get_mut(id) else { return };
        if !socket.is_adopted() {
            return;
        }
        let pull = &mut socket.candidacy.pull;
        if home == self.index || now < pull.stays_until {
            pull.votes = 0;
            return;
        }
        self.host.contested.fetch_or(1 << self.index, Relaxed);
        pull.votes = if pull.towards == home { (pull.votes + 1).min(VOTES) } else { 1 };
        pull.towards = home;
        if pull.votes == VOTES {
            pull.stays_until = now + (SECOND << pull.moves);
            pull.moves = (pull.moves + 1).min(MOST_DOUBLINGS);
            self.try_hand_back(id, Reason::Migrating);
            self.run_pending();
        }
    }

    /// The stack that the socket left its ring for.
    pub fn destination(&self, id: SocketId) -> Option<u8> {
        let pull = &self.sockets.get(id)?.candidacy.pull;
        (pull.votes == VOTES).then_some(pull.towards)
    }
}
