//! Adopting a socket onto the stack that the ring policy gives it.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shunt_settings::RingPolicy;
use shunt_sockets::{Adoption, Occasion, STACK_LIMIT};
use shunt_sys::{Clock, raw};

use crate::alternate_stack::on_alternate_stack;
use crate::cancellation::uncancellable;
use crate::descriptors::Place;
use crate::process::{Locked, Process};
use crate::thread::Thread;
use crate::wait::Condition;

/// Microseconds that a bulk sender is held, at most, for the kernel to finish sending.
const LONGEST_HOLD: u64 = 20_000;
/// Microseconds that it is held while the kernel makes no progress.
const LONGEST_STALL: u64 = 2_000;
const HOLD_NAP: Duration = Duration::from_micros(20);
/// The least microseconds between a thread's looks for sockets that belong on its ring.
const MIGRATION_INTERVAL: u64 = 100_000;

impl Process {
    /// With a ring for each thread: now and then, tells the sockets of a wait who waits for them.
    #[inline(never)]
    pub(crate) fn check_migration(
        &'static self,
        thread: &Thread,
        now: u64,
        condition: &impl Condition,
    ) {
        let (host, (waits, checked_at)) = (self.host(), &thread.migration_check);
        let Some(due) = host.settings().vma_options.waits_per_migration_check else { return };
        let count = waits.load(Relaxed).saturating_add(1);
        waits.store(count, Relaxed);
        let too_soon = now.saturating_sub(checked_at.load(Relaxed)) < MIGRATION_INTERVAL;
        if count < due || too_soon || condition.stacks() == 0 {
            return;
        }
        waits.store(0, Relaxed);
        checked_at.store(now, Relaxed);
        let home = self.home_for(thread, 0);
        // Its own stack's sockets need to hear from it only if a stranger has asked for one.
        let stacks = condition.stacks() & !(1 << home) | host.take_contested(1 << home);
        for stack in self.stacks_in(stacks) {
            uncancellable(|| {
                on_alternate_stack(|| {
                    let mut stack = stack.lock();
                    for id in condition.sockets(&stack) {
                        stack.note_waiter(id, home);
                    }
                })
            });
        }
    }

    /// Adopts the socket behind `fd` if its time has come. Returns whether it is adopted.
    #[cold]
    pub(crate) fn adopt_if_due(
        &'static self,
        thread: &Thread,
        fd: RawFd,
        mut occasion: Occasion,
    ) -> bool {
        let Some(mut socket) = self.lock(fd) else { return false };
        if !socket.stack.is_due(socket.id, occasion) {
            return socket.stack.is_adopted(socket.id);
        }
        let (current, destination) = (socket.place(), socket.stack.destination(socket.id));
        drop(socket);
        let home = destination.unwrap_or_else(|| self.home_for(thread, current.stack));
        if home != current.stack {
            self.migrate(fd, current, home);
        }
        loop {
            let adopt = |mut socket: Locked<'_>| {
                let adoption = socket.stack.adopt(socket.id, occasion);
                self.request_search(&socket);
                adoption
            };
            match uncancellable(|| on_alternate_stack(|| self.lock(fd).map(adopt))) {
                Some(Adoption::HoldWrites) => {
                    hold_writes(thread, fd);
                    occasion = Occasion::AfterHold;
                }
                Some(Adoption::Ask(question)) => {
                    let (is_tracked, end) =
                        (|fd| self.descriptors.is_tracked(fd), self.descriptors.end());
                    let answer =
                        on_alternate_stack(|| self.host().answer(question, is_tracked, end));
                    let accepts =
                        |mut it: Locked<'_>| it.stack.take_census_answer(it.id, question, answer);
                    if !self.lock(fd).is_some_and(accepts) {
                        return false;
                    }
                }
                adoption => return adoption == Some(Adoption::Adopted),
            }
        }
    }

    fn home_for(&'static self, thread: &Thread, current: u8) -> u8 {
        let settings = self.host().settings();
        let assign = || {
            let mut registry = self.registry.lock();
            registry.stacks_assigned += 1;
            ((registry.stacks_assigned - 1) % (settings.ring_limit as usize).clamp(1, STACK_LIMIT))
                as u8
        };
        match settings.rings {
            RingPolicy::Interface => 0,
            RingPolicy::Socket if current != 0 => current,
            RingPolicy::Socket => assign(),
            RingPolicy::Thread => {
                if thread.stack.load(Relaxed) == 0 {
                    thread.stack.store(assign() + 1, Relaxed);
                }
                thread.stack.load(Relaxed) - 1
            }
        }
    }

    /// Moves a socket that is on the kernel, if nobody is using it.
    fn migrate(&'static self, fd: RawFd, from: Place, to: u8) {
        let (source, target) = (self.open_stack(from.stack), self.open_stack(to));
        let (mut source, mut target) = if from.stack < to {
            (source.lock(), target.lock())
        } else {
            let target = target.lock();
            (source.lock(), target)
        };
        if self.descriptors.socket(fd) == Some(from)
            && let Some(id) = source.migrate(from.id, &mut target)
        {
            target
                .descriptors(id)
                .for_each(|fd| self.descriptors.put_socket(fd, Place { stack: to, id }));
        }
    }
}

/// Waits briefly for the kernel's send queue to empty, which under a bulk sender it never does.
fn hold_writes(thread: &Thread, fd: RawFd) {
    let started = Clock::exact();
    let (mut least, mut progressed) = (i32::MAX, started);
    while let Ok(queued @ 1..) = raw::ioctl_int(raw::program_fd(fd), raw::Query::SendQueue) {
        let now = Clock::exact();
        if queued < least {
            (least, progressed) = (queued, now);
        }
        if now - started > LONGEST_HOLD || now - progressed > LONGEST_STALL {
            return;
        }
        if thread.sleep(&mut [], Some(HOLD_NAP)).is_err() {
            return;
        }
    }
}
