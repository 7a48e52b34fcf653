//! The capabilities that Shunt needs, and using those that were kept past a change of user.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use shunt_stats::Reason;

/// Without these nothing is adopted.
pub const ESSENTIAL_CAPABILITIES: CapabilitySet =
    CapabilitySet::NET_RAW.union(CapabilitySet::NET_ADMIN);

/// Also: steering on `packet` and `xdp`, handing back a low port, and locking a card's memory.
pub const NEEDED_CAPABILITIES: CapabilitySet = ESSENTIAL_CAPABILITIES
    .union(CapabilitySet::BPF)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::IPC_LOCK);

/// Makes kept capabilities effective in this thread while it lives, so the program never has them.
pub struct Raised(Option<CapabilitySets>);

impl Drop for Raised {
    fn drop(&mut self) {
        if let Some(before) = self.0 {
            let _ = set_capabilities(None, before);
        }
    }
}

/// What the process has done with its privileges.
#[derive(Default)]
pub(crate) struct Privileges {
    gave_up_root: AtomicBool,
    kept_capabilities: AtomicBool,
}

impl Privileges {
    pub(crate) fn note_user(&self, user: u32) {
        self.gave_up_root.store(user != 0, Relaxed);
    }

    pub(crate) fn note_kept(&self) {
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

    /// Fails, with advice for the user, if the thread could adopt nothing.
    pub(crate) fn check(&self) -> Result<(), (Reason, String)> {
        let _raised = self.raise();
        if capabilities(None).is_ok_and(|held| held.effective.contains(ESSENTIAL_CAPABILITIES)) {
            Ok(())
        } else if self.gave_up_root.load(Relaxed) {
            let problem =
                "the program gave up root; set SHUNT_KEEP_CAPABILITIES=1 to keep what Shunt needs";
            Err((Reason::DroppedPrivileges, problem.into()))
        } else {
            let problem = "the process lacks CAP_NET_RAW or CAP_NET_ADMIN; run it as root, or give it both and CAP_BPF as ambient capabilities";
            Err((Reason::NoPrivilege, problem.into()))
        }
    }
}
