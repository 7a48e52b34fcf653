//! Keeping the capabilities that Shunt needs when the program changes user.

use std::time::Duration;

use rustix::process::{geteuid, getuid};
use rustix::thread::{
    CapabilitySet, capabilities, get_keep_capabilities, set_capabilities, set_keep_capabilities,
};
use shunt_sockets::{Host, NEEDED_CAPABILITIES};

use crate::status::thread_count;

/// Shows that Shunt, and not the program, asked the kernel to keep capabilities.
#[derive(Clone, Copy)]
pub struct KeptCapabilities(&'static Host);

impl KeptCapabilities {
    /// Arranges for capabilities to survive a change to `user`, if the settings ask for that.
    pub fn before_user_change(host: &'static Host, user: u32) -> Option<Self> {
        host.before_user_change(user);
        if !host.settings().keep_capabilities || get_keep_capabilities() != Ok(false) {
            return None;
        }
        // Capabilities belong to threads, and only a thread itself can keep or trim its own.
        // A thread that has just been joined lingers in the count for a moment.
        let is_alone = || thread_count().is_none_or(|count| count == 1);
        if !crate::sleep::until(Duration::from_millis(10), is_alone) {
            tracing::warn!(
                "SHUNT_KEEP_CAPABILITIES has no effect: the program started threads before it changed user"
            );
            return None;
        }
        // A failure shows when the watcher is needed.
        let _ = host.watch().open_library();
        set_keep_capabilities(true).ok().map(|()| Self(host))
    }

    /// Trims what was kept to what Shunt needs. None of it is effective while the program runs.
    pub fn after_user_change(self) {
        let _ = set_keep_capabilities(false);
        let (Ok(mut kept), false) = (capabilities(None), geteuid().is_root()) else { return };
        // With root as its real or saved user, the program still has every capability to return to.
        if !getuid().is_root() && saved_user() != 0 {
            kept.effective = CapabilitySet::empty();
            kept.permitted &= NEEDED_CAPABILITIES;
            if let Err(error) = set_capabilities(None, kept) {
                tracing::error!(
                    "the process keeps all its capabilities, because trimming them failed: {error}"
                );
            }
        }
        self.0.use_kept_capabilities();
    }
}

fn saved_user() -> u32 {
    let [mut real, mut effective, mut saved] = [0; 3];
    // SAFETY: each pointer is to a local.
    unsafe { libc::getresuid(&mut real, &mut effective, &mut saved) };
    saved
}
