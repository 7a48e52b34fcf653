//! Finding the connections that the kernel should have, or has already, among any number of sockets.

use shunt_settings::Profile;
use shunt_stats::Reason;

use crate::rings::Urgency;
use crate::socket::Path;
use crate::{SocketId, Stack};

/// What one step may do. A look takes tens of nanoseconds, and a hand-back tens of microseconds.
const LOOKS: usize = 1024;
const HAND_BACKS: usize = 16;

fn reason_to_leave(stack: &mut Stack, id: SocketId, now: u64) -> Option<Reason> {
    let (settings, socket) = (stack.host.settings(), stack.sockets.get_mut(id)?);
    let Path::Stream(connection) = &mut socket.path else { return None };
    let reason = connection.sample(now)?;
    let stays_when_quiet = socket.candidacy.urgency() == Urgency::Now
        || settings.profile == Profile::Latency
        || settings.vma_options.keeps_quiet_connections;
    (reason != Reason::Quiet || !stays_when_quiet).then_some(reason)
}

impl Stack {
    /// One step of a pass over all sockets, which starts at 0. Returns where the next step starts,
    /// unless the pass is over. The caller frees the lock in between.
    pub fn sweep_from(&mut self, mut next: usize) -> Option<usize> {
        let (count, now, mut hand_backs) = (self.sockets.ids().len(), self.clock.now(), 0);
        let end = count.min(next + LOOKS);
        while next < end && hand_backs < HAND_BACKS {
            let id = SocketId(next as u32);
            if let Some(reason) = reason_to_leave(self, id, now) {
                self.try_hand_back(id, reason);
                hand_backs += 1;
            }
            next += 1;
        }
        if hand_backs != 0 {
            self.run_pending();
        }
        (next < count).then_some(next)
    }

    /// Lets go of a few of the connections that the watcher gave to the kernel while the process
    /// was stopped. The program's first call then finds what came meanwhile. A sweep does the rest.
    #[cold]
    pub(crate) fn release_taken(&mut self) {
        let is_taken = |&id: &SocketId| {
            let path = self.sockets.get(id).map(|socket| &socket.path);
            matches!(path, Some(Path::Stream(connection)) if connection.is_taken())
        };
        let taken: Vec<_> = self.sockets.ids().filter(is_taken).take(HAND_BACKS).collect();
        taken.into_iter().for_each(|id| self.try_hand_back(id, Reason::Stopped));
    }
}
