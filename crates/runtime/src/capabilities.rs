//! Keeping the capabilities that Shunt needs when the program changes user, and across an `exec`.

use std::time::Duration;

use rustix::process::{geteuid, getuid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, capability_is_in_ambient_set,
    configure_capability_in_ambient_set, get_keep_capabilities, set_capabilities,
    set_keep_capabilities,
};
use shunt_sockets::{ESSENTIAL_CAPABILITIES, Host, NEEDED_CAPABILITIES};

use crate::inheritance::Program;
use crate::process::Process;
use crate::service::Confinement;
use crate::status::thread_count;

/// Tells a new program that its ambient capabilities come from Shunt, and not from its administrator.
/// It is only inheritable, which grants nothing, and every container has it to give.
const MARK: CapabilitySet = CapabilitySet::KILL;

/// A change of user that is under way.
#[derive(Clone, Copy)]
pub struct UserChange {
    process: &'static Process,
    /// Shunt, and not the program, has asked the kernel to keep capabilities.
    keeps_capabilities: bool,
}

impl UserChange {
    /// Arranges for capabilities to survive a change to `user`, if the settings ask for that.
    pub fn begin(process: &'static Process, user: u32) -> Self {
        let host = process.host();
        host.before_user_change(user);
        let is_wanted = host.settings().keep_capabilities && get_keep_capabilities() == Ok(false);
        Self { process, keeps_capabilities: is_wanted && keep_capabilities(host) }
    }

    /// Trims what was kept to what Shunt needs. None of it is effective while the program runs.
    pub fn finish(self) {
        let confinement = Confinement::of(self.process);
        let is_jailed = confinement.has_old_root();
        if self.keeps_capabilities {
            let _ = set_keep_capabilities(false);
            if !geteuid().is_root() {
                self.process.host().use_kept_capabilities();
            }
        } else if !is_jailed {
            return;
        }
        if may_return_to_root() {
            return;
        }
        if self.keeps_capabilities {
            let way_out =
                if is_jailed { CapabilitySet::SYS_CHROOT } else { CapabilitySet::empty() };
            trim_to(NEEDED_CAPABILITIES | way_out);
            if is_jailed {
                confinement.start_helpers();
                drop_chroot_capability();
            }
        }
        confinement.close_old_root();
    }
}

fn keep_capabilities(host: &Host) -> bool {
    // Capabilities belong to threads, and only a thread itself can keep or trim its own.
    // A thread that has just been joined lingers in the count for a moment.
    let is_alone = || thread_count().is_none_or(|count| count == 1);
    if !crate::sleep::until(Duration::from_millis(10), is_alone) {
        tracing::warn!(
            "SHUNT_KEEP_CAPABILITIES has no effect: the program started threads before it changed user"
        );
        return false;
    }
    // A failure shows when the watcher is needed.
    let _ = host.watch().open_library();
    set_keep_capabilities(true).is_ok()
}

fn trim_to(kept: CapabilitySet) {
    let trimmed = capabilities(None).and_then(|sets| {
        let sets = CapabilitySets {
            effective: CapabilitySet::empty(),
            permitted: sets.permitted & kept,
            // The mark could not be set later.
            inheritable: sets.inheritable | sets.permitted & MARK,
        };
        let unmarked = CapabilitySets { inheritable: sets.inheritable - MARK, ..sets };
        set_capabilities(None, sets).or_else(|_| set_capabilities(None, unmarked))
    });
    if let Err(error) = trimmed {
        tracing::error!(
            "the process keeps all its capabilities, because trimming them failed: {error}"
        );
    }
}

/// Takes from the calling thread what it kept in order to start the service thread outside a `chroot`.
pub(crate) fn drop_chroot_capability() {
    let dropped = capabilities(None).and_then(|mut sets| {
        sets.effective -= CapabilitySet::SYS_CHROOT;
        sets.permitted -= CapabilitySet::SYS_CHROOT;
        if may_return_to_root() { Ok(()) } else { set_capabilities(None, sets) }
    });
    if let Err(error) = dropped {
        tracing::error!("the process keeps CAP_SYS_CHROOT, because dropping it failed: {error}");
    }
}

/// With root as any of its users, the program still has every capability to return to.
pub(crate) fn may_return_to_root() -> bool {
    let [mut real, mut effective, mut saved] = [0; 3];
    // SAFETY: each pointer is to a local.
    unsafe { libc::getresuid(&mut real, &mut effective, &mut saved) };
    [real, effective, saved].contains(&0)
}

/// Carries kept capabilities across an `exec`, as launchers such as `runuser` and `setpriv` make.
///
/// Only ambient capabilities survive that. They are raised only for a program that loads Shunt, which
/// lowers them again before that program starts.
pub(crate) struct AmbientCapabilities;

impl AmbientCapabilities {
    /// The calling thread is about to start `program`.
    pub(crate) fn offer(process: &'static Process, program: Program) {
        let host = process.host();
        if !host.settings().keep_capabilities {
            return;
        }
        Self::withdraw(host);
        let Ok(sets) = capabilities(None) else { return };
        let offered = sets.permitted & NEEDED_CAPABILITIES;
        // SAFETY: it only reads the auxiliary vector.
        let is_setuid = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        // Anyone can give a setuid program the setting. And a launcher that has chosen capabilities
        // for its program keeps its say.
        if is_setuid
            || getuid().is_root()
            || geteuid().is_root()
            || !(sets.inheritable - MARK).is_empty()
            || !offered.contains(ESSENTIAL_CAPABILITIES)
            || !process.inheritances().will_load_shunt(program)
        {
            return;
        }
        let raised = set_capabilities(None, CapabilitySets { inheritable: offered | MARK, ..sets })
            .and_then(|()| {
                offered.iter().try_for_each(|it| configure_capability_in_ambient_set(it, true))
            });
        if let Err(error) = raised {
            // Leaving the inheritable set also takes a capability out of the ambient one.
            let _ = set_capabilities(None, sets);
            tracing::warn!("SHUNT_KEEP_CAPABILITIES: cannot pass capabilities on: {error}");
        }
    }

    /// Undoes an offer, once the program has started or has failed to.
    pub(crate) fn withdraw(host: &Host) {
        if host.settings().keep_capabilities
            && let Some((sets, _)) = Self::offered()
        {
            let _ = set_capabilities(None, CapabilitySets { inheritable: MARK, ..sets });
        }
    }

    /// This program is starting. What Shunt has offered it becomes merely permitted, or without the
    /// setting is dropped.
    pub(crate) fn take_over(host: &Host) {
        let Some((mut sets, offered)) = Self::offered() else { return };
        (sets.effective, sets.inheritable) = (sets.effective - offered, MARK);
        if host.settings().keep_capabilities {
            host.use_kept_capabilities();
        } else {
            (sets.permitted, sets.inheritable) = (sets.permitted - offered, CapabilitySet::empty());
        }
        if let Err(error) = set_capabilities(None, sets) {
            tracing::error!(
                "the program has Shunt's capabilities, because lowering them failed: {error}"
            );
        }
    }

    /// The thread's capabilities and the offer among them, if there is one.
    fn offered() -> Option<(CapabilitySets, CapabilitySet)> {
        let sets = capabilities(None).ok().filter(|sets| sets.inheritable.contains(MARK))?;
        let offered = sets.inheritable - MARK;
        let is_ambient = |capability| capability_is_in_ambient_set(capability) == Ok(true);
        let is_offer = offered.contains(ESSENTIAL_CAPABILITIES)
            && NEEDED_CAPABILITIES.contains(offered)
            && offered.iter().all(is_ambient)
            && !is_ambient(MARK);
        is_offer.then_some((sets, offered))
    }
}
