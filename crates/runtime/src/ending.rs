//! What a dying process can still ask of Shunt. Nothing here takes a lock or allocates.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shunt_handover::Fate;

use crate::nap;
use crate::process::{Process, own_pid};

const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// Several times what a hand-back takes.
const PATIENCE_PER_SOCKET: Duration = Duration::from_millis(1);

impl Process {
    /// Whether the caller is the process that this state describes, and not a child with a copy.
    pub fn is_current(&self) -> bool {
        own_pid() == self.pid.load(Relaxed)
    }

    /// Whether Shunt has left the process, and may make no system call of its own.
    pub fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }

    /// Whether the calling process may have an adopted socket.
    pub fn has_rings(&self) -> bool {
        self.service.is_running() && self.is_current()
    }

    /// How long the end of the process may wait for its sockets to be handed back.
    pub fn hand_back_patience(&self) -> Duration {
        LEAST_PATIENCE + PATIENCE_PER_SOCKET * self.descriptors.tracked(0, u32::MAX).count() as u32
    }

    /// Has the watcher give the kernel every connection, and waits a bounded time for that.
    pub fn leave_to_watcher(&self, fate: Fate) {
        if let Some(heartbeat) = self.host.get().and_then(|host| host.heartbeat()) {
            let request = heartbeat.request(fate);
            nap::until(self.hand_back_patience(), || heartbeat.has_answered(request));
        }
    }
}
