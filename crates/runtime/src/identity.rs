//! Changes of user, capabilities and namespace.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{geteuid, getuid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, get_keep_capabilities, set_capabilities,
    set_keep_capabilities,
};
use shunt_sockets::NEEDED_CAPABILITIES;
use shunt_stats::Reason;

use crate::cancellation::uncancellable;
use crate::nap;
use crate::process::Process;
use crate::status::thread_count;

/// Remembers that Shunt, and not the program, asked the kernel to keep capabilities.
#[derive(Clone, Copy, Debug)]
pub struct Keeping(());

impl Process {
    /// Puts every socket on the kernel, closes the rings and ends Shunt's thread and watcher.
    pub fn pause(&self) {
        let Some(host) = self.host.get().filter(|_| !self.retired.load(Relaxed)) else { return };
        host.pause();
        self.stacks().for_each(|stack| stack.lock().hand_back_all(Reason::Namespace));
        uncancellable(|| {
            self.service.stop();
            self.await_paced_sends();
            self.stacks().for_each(|stack| stack.lock().close_network());
        });
        self.loans.withdraw_request();
        host.dismiss_watcher();
    }

    /// Allows adoption again, with whatever the process now may do.
    pub fn resume(&self) {
        if let Some(host) = self.host.get().filter(|_| !self.retired.load(Relaxed)) {
            host.resume();
        }
    }

    /// The process is about to change its user or its root, and may then be unable to open the
    /// file in which another holder of a UDP socket leaves it the unread datagrams.
    pub fn secure_unread_datagrams(&self) {
        for fd in self.descriptors.tracked(0, u32::MAX) {
            while let Some(owner) = self.find(fd).and_then(|mut it| it.stack.secure_parked(it.id)) {
                self.await_hand_back(fd, owner);
            }
        }
    }

    /// Arranges for capabilities to survive the change, if the user wants that.
    pub fn before_user_change(&'static self, user: u32) -> Option<Keeping> {
        let host = self.host();
        host.before_user_change(user);
        if !host.settings().keep_capabilities || get_keep_capabilities() != Ok(false) {
            return None;
        }
        // Capabilities belong to threads, and only a thread itself can keep or trim its own.
        // A thread that has just been joined lingers in the count for a moment.
        let alone =
            nap::until(Duration::from_millis(10), || thread_count().is_none_or(|count| count == 1));
        if !alone {
            tracing::warn!(
                "SHUNT_KEEP_CAPABILITIES has no effect: the program started threads before it changed user"
            );
            return None;
        }
        host.hold_library_open();
        set_keep_capabilities(true).ok().map(Keeping)
    }

    /// Trims what was kept to what Shunt needs. None of it is effective while the program runs.
    pub fn after_user_change(&'static self, _: Keeping) {
        let _ = set_keep_capabilities(false);
        let Ok(held) = capabilities(None) else { return };
        if geteuid().is_root() {
            return;
        }
        // With root as its real or saved user, the program still has every capability to return to.
        if !getuid().is_root() && saved_user() != 0 {
            let permitted = held.permitted & NEEDED_CAPABILITIES;
            let kept = CapabilitySets {
                effective: CapabilitySet::empty(),
                permitted,
                inheritable: held.inheritable,
            };
            if let Err(error) = set_capabilities(None, kept) {
                tracing::error!(
                    "the process keeps all its capabilities, because trimming them failed: {error}"
                );
            }
        }
        self.host().use_kept_capabilities();
    }
}

fn saved_user() -> u32 {
    let [mut real, mut effective, mut saved] = [0; 3];
    // SAFETY: each pointer is to a local.
    unsafe { libc::getresuid(&mut real, &mut effective, &mut saved) };
    saved
}
