//! Adopting a socket onto the stack that the ring policy gives it.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use shunt_settings::RingPolicy;
use shunt_sockets::{Adoption, Occasion, RingChoice, Stack};
use shunt_sys::{Clock, Lock, raw};

use crate::alternate_stack::on_alternate_stack;
use crate::cancellation::uncancellable;
use crate::io_uring::IoUrings;
use crate::process::Process;
use crate::sleep;
use crate::thread::Thread;
use crate::wait::Condition;

/// Microseconds that a bulk sender is held, at most, for the kernel to finish sending.
const LONGEST_HOLD: u64 = 20_000;
/// Microseconds that it is held while the kernel makes no progress.
const LONGEST_STALL: u64 = 2_000;
const HOLD_INTERVAL: Duration = Duration::from_micros(20);
/// How long a socket that is to be adopted at once waits for the service thread to open its ring.
const LONGEST_OPENING: Duration = Duration::from_secs(5);
/// The least microseconds between a thread's checks for sockets that belong on its ring.
const MIGRATION_INTERVAL: u64 = 100_000;

/// A thread's own stack, where each thread has a ring. All zeros is a new thread's.
#[derive(Debug, Default)]
pub(crate) struct Placement {
    /// One more than the stack's index, once the thread has one.
    stack: AtomicU8,
    /// The thread's waits since it last checked for sockets on other stacks, and when that was.
    waits: AtomicU32,
    checked_at: AtomicU64,
}

impl Placement {
    /// Counts a wait, and returns whether a check is due. One that `can_check` is taken as done.
    fn count_wait(&self, now: u64, waits_per_check: u32, can_check: bool) -> bool {
        let waits = self.waits.load(Relaxed).saturating_add(1);
        let rested = now.saturating_sub(self.checked_at.load(Relaxed)) >= MIGRATION_INTERVAL;
        let is_due = waits >= waits_per_check && rested && can_check;
        self.waits.store(if is_due { 0 } else { waits }, Relaxed);
        if is_due {
            self.checked_at.store(now, Relaxed);
        }
        is_due
    }
}

/// A thread that adopts sockets. It does the steps that must not run under a stack's lock.
#[derive(Clone, Copy)]
pub(crate) struct Adopter<'a> {
    process: &'static Process,
    thread: &'a Thread,
}

impl<'a> Adopter<'a> {
    #[inline(always)]
    pub(crate) fn new(process: &'static Process, thread: &'a Thread) -> Self {
        Self { process, thread }
    }

    /// Adopts the socket behind `fd` if its time has come. Returns whether it is adopted.
    #[cold]
    pub(crate) fn adopt_if_due(self, fd: RawFd, occasion: Occasion) -> bool {
        let (process, stacks) = (self.process, self.process.stacks());
        let Some(mut socket) = stacks.lock(fd) else { return false };
        if !socket.handle().is_due(occasion) {
            return socket.handle().is_adopted();
        }
        let (current, destination) = (socket.place(), socket.handle().destination());
        let (is_immediate, choice) =
            (socket.handle().is_immediate(), socket.handle().ring_choice());
        drop(socket);
        IoUrings::of(process, self.thread).inspect(|rings| rings.look_for_unseen(is_immediate));
        let home = destination.unwrap_or_else(|| self.choose_stack(current.stack, choice));
        if choice == Some(RingChoice::Socket)
            && let Some(mut socket) = stacks.lock(fd)
        {
            socket.handle().choose_ring(RingChoice::Stack(home));
        }
        if home != current.stack {
            stacks.migrate(fd, current, home, process.host());
        }
        self.adopt(fd, occasion)
    }

    fn adopt(self, fd: RawFd, mut occasion: Occasion) -> bool {
        let mut has_awaited_ring = false;
        loop {
            match self.attempt(fd, occasion) {
                Some((Adoption::HoldWrites, _)) => {
                    self.hold_writes(fd);
                    occasion = Occasion::AfterHold;
                }
                Some((Adoption::Ask(question), _)) => {
                    let (host, table) = (self.process.host(), self.process.descriptors());
                    let is_known = |fd| table.is_tracked(fd) && !table.is_loan(fd);
                    let ask = || host.census().answer(question, is_known, table.end());
                    let answer = on_alternate_stack(ask);
                    let Some(mut socket) = self.process.stacks().lock(fd) else { return false };
                    if !socket.handle().take_census_answer(question, answer) {
                        return false;
                    }
                }
                Some((Adoption::AwaitRing, stack)) if !has_awaited_ring => {
                    has_awaited_ring = true;
                    sleep::until(LONGEST_OPENING, || !stack.lock().is_opening_ring());
                }
                adoption => return matches!(adoption, Some((Adoption::Adopted, _))),
            }
        }
    }

    /// Tries to adopt. If the device has to make a rule first, that is done with the lock free.
    fn attempt(self, fd: RawFd, occasion: Occasion) -> Option<(Adoption, &'static Lock<Stack>)> {
        let (process, stacks) = (self.process, self.process.stacks());
        let once = || {
            let mut socket = stacks.lock(fd)?;
            let adoption = socket.handle().adopt(occasion);
            if socket.handle().awaits_heirs() && process.inheritances().request_search() {
                process.wake_service();
            }
            Some((adoption, stacks.get(socket.stack.index())?))
        };
        let with_rule = || {
            let first = once();
            let Some((Adoption::MakeRule(rule), stack)) = first else { return first };
            let changes = stack.lock().rule_changes(rule);
            changes.run(process.host());
            let second = once();
            stack.lock().withdraw(rule);
            // The route has changed in between, so a later call starts again.
            if let Some((Adoption::MakeRule(other), stack)) = second {
                stack.lock().withdraw(other);
            }
            second
        };
        uncancellable(|| on_alternate_stack(with_rule))
    }

    /// With a ring for each thread: now and then, tells a wait's sockets which stack is this
    /// thread's, so that they can move there.
    #[inline(never)]
    pub(crate) fn check_migration(self, now: u64, condition: &impl Condition) {
        let host = self.process.host();
        let Some(waits) = host.settings().vma_options.waits_per_migration_check else { return };
        if !self.thread.placement().count_wait(now, waits, condition.stacks() != 0) {
            return;
        }
        let home = self.choose_stack(0, None);
        // Sockets that are on its stack already need telling only if another thread wants one.
        let stacks = condition.stacks() & !(1 << home) | host.take_contested(1 << home);
        for index in crate::stacks::indices(stacks) {
            let tell = || condition.each_socket(index, |mut socket| socket.note_waiter(home));
            uncancellable(|| on_alternate_stack(tell));
        }
    }

    fn choose_stack(self, current: u8, choice: Option<RingChoice>) -> u8 {
        let (settings, own) = (self.process.host().settings(), &self.thread.placement().stack);
        // By default all other sockets share the first stack, so one that asks for its own is kept off it.
        let first = usize::from(settings.rings == RingPolicy::Interface && settings.ring_limit > 1);
        let among = first..settings.ring_limit as usize;
        let assign = || self.process.stacks().assign(among.clone());
        let by_default = match settings.rings {
            RingPolicy::Interface => RingChoice::Interface,
            RingPolicy::Socket if current != 0 => RingChoice::Stack(current),
            RingPolicy::Socket => RingChoice::Socket,
            RingPolicy::Thread => RingChoice::Thread,
        };
        match choice.unwrap_or(by_default) {
            RingChoice::Interface => 0,
            RingChoice::Stack(index) => index,
            RingChoice::Socket => assign(),
            RingChoice::User(id) => self.process.stacks().assign_to(id, among.clone()),
            RingChoice::Thread => {
                if own.load(Relaxed) == 0 {
                    own.store(assign() + 1, Relaxed);
                }
                own.load(Relaxed) - 1
            }
        }
    }

    /// Waits briefly for the kernel's send queue to empty, which under a bulk sender it never does.
    fn hold_writes(self, fd: RawFd) {
        let started = Clock::exact();
        let (mut least, mut progressed) = (i32::MAX, started);
        while let Ok(queued @ 1..) = raw::ioctl_int(raw::program_fd(fd), raw::Query::SendQueue) {
            let now = Clock::exact();
            if queued < least {
                (least, progressed) = (queued, now);
            }
            let is_over = now - started > LONGEST_HOLD || now - progressed > LONGEST_STALL;
            if is_over || self.thread.sleep(&mut [], Some(HOLD_INTERVAL)).is_err() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_migration_check_needs_enough_waits_and_enough_time() {
        let placement = Placement::default();
        let three_waits = |now| [(); 3].map(|()| placement.count_wait(now, 3, true));

        assert_eq!(three_waits(MIGRATION_INTERVAL), [false, false, true]);
        assert_eq!(three_waits(2 * MIGRATION_INTERVAL - 1), [false; 3]);
        assert!(!placement.count_wait(2 * MIGRATION_INTERVAL, 3, false));
        assert_eq!(three_waits(2 * MIGRATION_INTERVAL), [true, false, false]);
    }
}
