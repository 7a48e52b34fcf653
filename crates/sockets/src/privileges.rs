//! The capabilities that Shunt needs, and using those that were kept past a change of user.

use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::Host;

/// Without these nothing is adopted.
pub(crate) const ESSENTIAL_CAPABILITIES: CapabilitySet =
    CapabilitySet::NET_RAW.union(CapabilitySet::NET_ADMIN);

/// Also: steering on `packet` and `xdp`, handing back a low port, and locking a card's memory.
pub const NEEDED_CAPABILITIES: CapabilitySet = ESSENTIAL_CAPABILITIES
    .union(CapabilitySet::BPF)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::IPC_LOCK);

/// Makes kept capabilities effective in this thread while it lives, so the program never has them.
pub(crate) struct Raised(Option<CapabilitySets>);

impl Drop for Raised {
    fn drop(&mut self) {
        if let Some(before) = self.0 {
            let _ = set_capabilities(None, before);
        }
    }
}

impl Host {
    /// The process has given up root, but has the needed capabilities in its permitted set.
    pub fn use_kept_capabilities(&self) {
        self.kept_capabilities.store(true, Relaxed);
    }

    pub(crate) fn raise(&self) -> Raised {
        let before =
            self.kept_capabilities.load(Relaxed).then(|| capabilities(None).ok()).flatten();
        Raised(before.filter(|&before| {
            let effective = before.effective | before.permitted & NEEDED_CAPABILITIES;
            effective != before.effective
                && set_capabilities(None, CapabilitySets { effective, ..before }).is_ok()
        }))
    }
}
