//! The service thread's search for what the program has done without libc: a `close`, a change of
//! `O_NONBLOCK`, or a wait for an adopted socket.

use shunt_sockets::{SocketId, Stack};
use shunt_sys::Lock;

use crate::process::Process;
use crate::walk;

/// Each of a stack's sockets is looked at within this many audits, which is under a second.
const ROUNDS: u32 = 8;
/// An audit looks at this many at least, so that in most processes it looks at all.
const LEAST_SHARE: u32 = 256;

/// The items, of `count`, that the audit with this serial number looks at.
fn share(count: u32, serial: u32) -> std::ops::Range<u32> {
    let len = count.div_ceil(ROUNDS).max(LEAST_SHARE);
    let start = serial % count.div_ceil(len).max(1) * len;
    start..(start + len).min(count)
}

/// Audits the share with this serial number. It is called about ten times a second.
pub(super) fn run(process: &'static Process, serial: u32) {
    let (host, descriptors) = (process.host(), process.descriptors());
    let sets = share(descriptors.sets().count() as u32, serial);
    for set in descriptors.sets().skip(sets.start as usize).take(sets.len()) {
        set.descriptors().into_iter().for_each(|fd| process.forget_if_stale(fd));
    }
    let stalled: Vec<_> = process.stacks().iter().flat_map(|it| audit_stack(it, serial)).collect();
    if !stalled.is_empty() && host.census().may_sight_waiters() {
        let sightings = host.census().sight_waiters();
        for (stack, id) in stalled {
            if stack.lock_in_turn().socket(id).yield_to_waiter(&sightings) {
                host.census().note_unseen_waiter();
            }
        }
    }
}

/// Returns the sockets whose data stays unread.
fn audit_stack(stack: &Lock<Stack>, serial: u32) -> Vec<(&Lock<Stack>, SocketId)> {
    let (mut slots, mut stalled) = (share(stack.lock().ids().len() as u32, serial), Vec::new());
    while walk::step(stack, |locked| {
        let Some(id) = slots.next().map(SocketId) else { return false };
        stalled.extend(locked.socket(id).audit().then_some((stack, id)));
        true
    }) {}
    stalled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_eight_audits_in_a_row_look_at_everything() {
        for count in [0, 1, LEAST_SHARE, LEAST_SHARE + 1, 10_001] {
            let mut seen: Vec<_> =
                (7..7 + ROUNDS).flat_map(|serial| share(count, serial)).collect();
            seen.sort_unstable();
            seen.dedup();
            assert_eq!(seen, Vec::from_iter(0..count));
        }
    }
}
