//! Sending and receiving: the fast path, the wait if it blocks, or the way to the kernel.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use shunt_sockets::{
    Direction, FastPath, KernelCall, Occasion, Progress, SleepList, SocketHandle, Stack, Ticket,
    Transfer, Waker,
};
use shunt_sys::panics::{Panic, resume_having_moved};
use shunt_sys::{Errno, Lock, Result, keeping_errno};

use crate::adoption::Adopter;
use crate::descriptors::Place;
use crate::process::Process;
use crate::stacks::Locked;
use crate::thread::Thread;
use crate::wait::{Check, Condition, Stop, Waiter};

/// How a data call goes on.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// It is over.
    Done(Result<usize>),
    /// The call is made again, after any signal handlers or cancellation that are pending.
    Restart,
    /// The kernel makes it; report to [`Process::leave_kernel`] afterwards.
    Kernel(Ticket),
    /// The descriptor is not a socket of Shunt's.
    Untracked,
}

/// A call of its own tells the compiler that every test on the way to a socket usually passes.
/// Otherwise it takes the fast path for a rare one, and does not inline it.
#[cold]
#[inline(never)]
fn note_not_found(outcome: &mut Outcome, is_retry: bool) {
    *outcome = if is_retry { Outcome::Untracked } else { Outcome::Restart };
}

impl Process {
    /// Sends or receives on `fd`, and leaves `errno` alone. Returns `Done` or `WouldBlock` if the
    /// fast path ends so, or else sets `outcome`. Only a retry waits for the stack's lock.
    ///
    /// `fast_path` is that of the `request`. The slow path makes the request anew, so that the fast
    /// one need not keep its parts.
    #[inline(always)]
    pub fn transfer<T: Transfer>(
        &'static self,
        thread: &Thread,
        fd: RawFd,
        (fast_path, request): (impl FnOnce(&mut SocketHandle<'_>) -> FastPath, impl FnOnce() -> T),
        is_retry: bool,
        outcome: &mut Outcome,
    ) -> FastPath {
        let found = if is_retry { self.stacks().find(fd) } else { self.stacks().find_if_free(fd) };
        let Some(mut socket) = found else {
            note_not_found(outcome, is_retry);
            return FastPath::Declined;
        };
        let slow_outcome = &mut *outcome;
        let moved = catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            move || {
                let fast = fast_path(&mut socket.handle());
                if let FastPath::Done(len) = fast {
                    return FastPath::Done(len);
                }
                if fast == FastPath::WouldBlock {
                    return FastPath::WouldBlock;
                }
                *slow_outcome = self.slow_path(thread, fd, socket, &mut request(), fast);
                FastPath::Declined
            },
        ));
        moved.unwrap_or_else(|panic| {
            *outcome = self.after_panic(panic);
            FastPath::Declined
        })
    }

    /// A call that had moved bytes ends short, as after a signal. Any other is the kernel's.
    #[cold]
    fn after_panic(&self, panic: Panic) -> Outcome {
        keeping_errno(|| self.recover(panic))
            .map_or(Outcome::Untracked, |len| Outcome::Done(Ok(len)))
    }

    #[cold]
    #[inline(never)]
    fn slow_path<T: Transfer>(
        &'static self,
        thread: &Thread,
        fd: RawFd,
        mut socket: Locked<'static>,
        transfer: &mut T,
        fast: FastPath,
    ) -> Outcome {
        let go_on = AssertUnwindSafe(
            #[inline(always)]
            || match transfer.follow_up(&mut socket.handle(), fast) {
                Progress::Done(result) => Outcome::Done(result),
                Progress::Blocked => self.block(thread, socket, transfer),
                Progress::Again => self.try_again(thread, fd, socket, transfer),
                Progress::Kernel => self.adopt_or_leave_to_kernel(thread, fd, socket, transfer),
            },
        );
        keeping_errno(|| catch_unwind(go_on))
            .unwrap_or_else(|panic| resume_having_moved(transfer.transferred(), panic))
    }

    #[cold]
    fn adopt_or_leave_to_kernel<T: Transfer>(
        &'static self,
        thread: &Thread,
        fd: RawFd,
        mut socket: Locked<'static>,
        transfer: &mut T,
    ) -> Outcome {
        let occasion =
            if T::DIRECTION == Direction::Send { Occasion::Sending } else { Occasion::Receiving };
        if transfer.transferred() > 0 {
            return self.block(thread, socket, transfer);
        }
        if socket.handle().is_unclaimed() || socket.handle().is_due(occasion) {
            drop(socket);
            let adopted = Adopter::new(self, thread).adopt_if_due(fd, occasion);
            let Some(found) = self.stacks().lock(fd) else { return Outcome::Untracked };
            socket = found;
            if adopted || socket.handle().is_adopted() {
                match transfer.attempt(&mut socket.handle()) {
                    Progress::Done(result) => return Outcome::Done(result),
                    Progress::Again => return self.try_again(thread, fd, socket, transfer),
                    Progress::Kernel if transfer.transferred() == 0 => {}
                    Progress::Blocked | Progress::Kernel => {
                        return self.block(thread, socket, transfer);
                    }
                }
            }
        }
        match transfer.attempt_in_place_of_kernel(&mut socket.handle()) {
            Progress::Done(result) => Outcome::Done(result),
            Progress::Blocked => self.block(thread, socket, transfer),
            Progress::Again => self.try_again(thread, fd, socket, transfer),
            Progress::Kernel => {
                self.descriptors()
                    .allow(fd, |it| transfer.is_allowable() && socket.handle().allow(it));
                Outcome::Kernel(socket.handle().enter_kernel().counting(transfer.is_traffic()))
            }
        }
    }

    /// Repeats a send for the moment that a device needs, with the lock free in between.
    #[cold]
    fn try_again<T: Transfer>(
        &'static self,
        thread: &Thread,
        fd: RawFd,
        mut socket: Locked<'static>,
        transfer: &mut T,
    ) -> Outcome {
        loop {
            drop(socket);
            rustix::thread::sched_yield();
            let Some(found) = self.stacks().lock(fd) else { return Outcome::Untracked };
            socket = found;
            match transfer.attempt(&mut socket.handle()) {
                Progress::Done(result) => return Outcome::Done(result),
                Progress::Blocked => return self.block(thread, socket, transfer),
                Progress::Kernel => return Outcome::Kernel(socket.handle().enter_kernel()),
                Progress::Again => {}
            }
        }
    }

    #[inline(never)]
    fn block<T: Transfer>(
        &'static self,
        thread: &Thread,
        mut socket: Locked<'static>,
        transfer: &mut T,
    ) -> Outcome {
        let (place, timeout) = (socket.place(), socket.handle().timeout(T::DIRECTION));
        let Some(stack) = self.stacks().get(place.stack) else { return Outcome::Untracked };
        socket.handle().pin();
        drop(socket);

        let polling = T::DIRECTION == Direction::Receive;
        let mut blocked = Blocked { stack, place, transfer, polling, sequel: None };
        let waited = catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || Waiter::new(self, thread).wait(timeout, &mut blocked),
        ));
        let waited = waited.unwrap_or_else(|panic| {
            // A pinned socket would stay open after the program has closed it.
            stack.lock().socket(place.id).unpin();
            resume_unwind(panic)
        });
        let stop = match waited {
            Ok(result) => return blocked.sequel.unwrap_or(Outcome::Done(result)),
            Err(stop) => stop,
        };
        let mut stack = stack.lock();
        let may_restart = timeout.is_none() && !transfer.follows_others();
        let outcome = match (stop, transfer.transferred()) {
            (_, count @ 1..) => Outcome::Done(Ok(count)),
            (Stop::TimedOut, _) => Outcome::Done(Err(Errno::AGAIN)),
            (Stop::Cancelled, _) => Outcome::Restart,
            (Stop::Interrupted, _) if may_restart && thread.may_restart() => Outcome::Restart,
            (Stop::Interrupted, _) => Outcome::Done(Err(Errno::INTR)),
            (Stop::Failed(error), _) => Outcome::Done(Err(error)),
        };
        if let Outcome::Done(result) = outcome
            && (result.is_err() || transfer.is_traffic())
        {
            stack.socket(place.id).count(T::DIRECTION, result);
        }
        stack.socket(place.id).unpin();
        outcome
    }

    /// Starts a batch: `Ok` if Shunt must see each message, or else the ticket for the kernel's call.
    pub fn enter_kernel_unless_adopted(
        &'static self,
        thread: &Thread,
        fd: RawFd,
    ) -> Result<(), Option<Ticket>> {
        Adopter::new(self, thread).adopt_if_due(fd, Occasion::Receiving);
        let mut socket = self.stacks().lock(fd).ok_or(None)?;
        let mut socket = socket.handle();
        if socket.follows_messages() { Ok(()) } else { Err(Some(socket.enter_kernel())) }
    }

    /// The kernel has finished the call that `ticket` was given for.
    #[inline(always)]
    pub fn leave_kernel(&'static self, thread: &Thread, ticket: Ticket, call: KernelCall) {
        let (stack, id) = ticket.place();
        let fd =
            self.stacks().get(stack).and_then(|it| it.lock().socket(id).leave_kernel(ticket, call));
        if let (Some(fd), KernelCall::Connected { .. }) = (fd, call) {
            self.renamed(thread, fd);
        }
    }
}

/// A call that waits for its socket, which stays pinned until the call is done.
struct Blocked<'a, T> {
    stack: &'static Lock<Stack>,
    place: Place,
    transfer: &'a mut T,
    /// It is a receive that has not gone to sleep yet.
    polling: bool,
    /// How a send of a datagram goes on, if the wait is over but the call is not.
    sequel: Option<Outcome>,
}

impl<T: Transfer> Condition for Blocked<'_, T> {
    fn stacks(&self) -> u64 {
        1 << self.place.stack
    }

    fn each_socket(&self, stack: u8, mut visit: impl FnMut(SocketHandle<'_>)) {
        if stack == self.place.stack {
            visit(self.stack.lock().socket(self.place.id));
        }
    }

    #[inline]
    fn check(&mut self, check: Check) -> Option<Result<usize>> {
        let mut stack = check.lock(self.stack)?;
        let result = match stack.socket(self.place.id).resume(self.transfer) {
            Progress::Done(result) => result,
            Progress::Blocked => return None,
            Progress::Again => {
                self.sequel = Some(Outcome::Restart);
                Ok(0)
            }
            Progress::Kernel
                if T::DIRECTION == Direction::Send && stack.socket(self.place.id).is_udp() =>
            {
                self.sequel = Some(Outcome::Kernel(stack.socket(self.place.id).enter_kernel()));
                Ok(0)
            }
            Progress::Kernel => {
                self.transfer.attempt_on_kernel(&mut stack.socket(self.place.id))?
            }
        };
        if self.polling {
            stack.socket(self.place.id).count_poll(true);
        }
        stack.socket(self.place.id).unpin();
        Some(result)
    }

    fn enlist(&mut self, waker: &'static Waker, sleep: &mut SleepList) {
        let mut stack = self.stack.lock();
        if std::mem::take(&mut self.polling) {
            stack.socket(self.place.id).count_poll(false);
        }
        stack.socket(self.place.id).enlist(waker, T::DIRECTION.events(), Some(sleep));
    }

    fn delist(&mut self, waker: &'static Waker) {
        self.stack.lock().socket(self.place.id).delist(waker);
    }
}
