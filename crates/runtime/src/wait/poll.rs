//! `poll`, over adopted sockets and the kernel's descriptors together.

use std::sync::atomic::Ordering::Relaxed;

use libc::pollfd;
use shunt_sockets::{KernelCall, SleepList, SocketHandle, Ticket, Waker, poll_now};
use shunt_stats::{Call, Multiplexer};
use shunt_sys::{Errno, Result};
use smallvec::SmallVec;

use super::{Check, Condition, WaitLimits, Waited, Waiter};
use crate::descriptors::Place;
use crate::process::Process;
use crate::thread::Thread;

/// Reported whether asked for or not.
const ALWAYS_REPORTED: i16 = libc::POLLERR | libc::POLLHUP;

/// One call of `poll`, or of `select` in that form.
pub struct Poll<'a> {
    process: &'static Process,
    entries: &'a mut [pollfd],
    /// `poll` or `select`.
    call: Call,
    stacks: u64,
    /// Each adopted socket's entry, and its place.
    adopted: SmallVec<[(usize, Place); 8]>,
    /// The other entries, and where each belongs.
    kernel: SmallVec<[pollfd; 8]>,
    kernel_indices: SmallVec<[usize; 8]>,
    /// Those of them whose error queue has entries that the kernel does not know of.
    failed: SmallVec<[usize; 2]>,
    /// Keep the sockets among them from being adopted while the kernel polls them.
    tickets: SmallVec<[Ticket; 4]>,
    /// The sockets that know of this thread's sleep.
    enlisted: SmallVec<[Place; 8]>,
}

impl Poll<'_> {
    /// Serves a `poll` of adopted sockets in one stack, if it has a result without waiting. It leaves
    /// `errno` alone.
    #[inline(always)]
    pub fn fast_path(waiter: Waiter<'_>, entries: &mut [pollfd], may_wait: bool) -> Option<usize> {
        Self::fast_path_as(Call::Poll, waiter, entries, may_wait)
    }

    #[inline(always)]
    pub(super) fn fast_path_as(
        call: Call,
        Waiter { process, thread }: Waiter<'_>,
        entries: &mut [pollfd],
        may_wait: bool,
    ) -> Option<usize> {
        if thread.history().polls_widely.load(Relaxed) {
            return None;
        }
        let index = process.descriptors().socket(entries.first()?.fd)?.stack;
        let mut stack = process.stacks().get(index)?.lock_if_free()?;
        stack.poll_for_readiness();
        let mut count = 0;
        for entry in entries {
            let ready = match process.descriptors().socket(entry.fd) {
                Some(place) if place.stack == index => {
                    stack.socket(place.id).poll(entry.events as u32)?
                }
                _ if entry.fd < 0 => 0,
                _ => return None,
            };
            entry.revents = ready as i16 & (entry.events | ALWAYS_REPORTED);
            count += usize::from(counts(entry, call));
        }
        drop(stack);
        (count != 0 || !may_wait).then_some(())?;
        counters_of(process, call).inspect(|it| it.count(call, Some(count)));
        Some(count)
    }

    /// Serves `poll`.
    pub fn run(waiter: Waiter<'_>, entries: &mut [pollfd], limits: WaitLimits) -> Waited {
        Self::run_as(Call::Poll, waiter, entries, limits)
    }

    pub(super) fn run_as(
        call: Call,
        waiter: Waiter<'_>,
        entries: &mut [pollfd],
        limits: WaitLimits,
    ) -> Waited {
        let Waiter { process, thread } = waiter;
        let mut poll = Poll {
            process,
            entries,
            call,
            stacks: 0,
            adopted: SmallVec::new(),
            kernel: SmallVec::new(),
            kernel_indices: SmallVec::new(),
            failed: SmallVec::new(),
            tickets: SmallVec::new(),
            enlisted: SmallVec::new(),
        };
        (0..poll.entries.len()).for_each(|index| poll.classify(index));
        let is_wide = !poll.kernel.is_empty() || !poll.stacks.is_power_of_two();
        thread.history().polls_widely.store(is_wide, Relaxed);
        let (mut limits, is_all_on_kernel) = (limits, poll.stacks == 0 && poll.failed.is_empty());
        let direct = if is_all_on_kernel { poll.directly(waiter, &mut limits) } else { None };
        let waited = match direct.or_else(|| poll.check_first(thread)) {
            Some(result) => Waited::Done(result),
            None => waiter.wait_for_readiness(limits, &mut poll),
        };
        let counters = poll.counters();
        for ticket in poll.tickets {
            process.leave_kernel(thread, ticket, KernelCall::Other);
        }
        waited.counted(counters, call)
    }

    fn classify(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        entry.revents = 0;
        if let Some(mut socket) = self.process.stacks().lock(entry.fd) {
            if socket.handle().seen_waiting() {
                self.stacks |= 1 << socket.stack.index();
                return self.adopted.push((index, socket.place()));
            }
            self.tickets.push(socket.handle().enter_kernel());
            self.failed.extend(socket.handle().holds_errors().then_some(self.kernel.len()));
        } else if let Some(set) = self.process.descriptors().set(entry.fd) {
            crate::sets::expose(set, self.process.stacks());
        }
        if entry.fd >= 0 {
            self.kernel.push(*entry);
            self.kernel_indices.push(index);
        }
    }

    #[inline(never)]
    fn directly(&mut self, waiter: Waiter<'_>, limits: &mut WaitLimits) -> Option<Result<usize>> {
        waiter.wait_directly(limits, |slice| {
            let slept = waiter.thread.sleep(&mut self.kernel, Some(slice));
            if !matches!(slept, Ok(1..)) {
                return Some(slept);
            }
            self.take_kernel_results(slept).ok().and_then(|()| self.result())
        })
    }

    fn result(&self) -> Option<Result<usize>> {
        let ready = self.entries.iter().filter(|entry| counts(entry, self.call)).count();
        (ready > 0).then_some(Ok(ready))
    }

    /// With libvma's `SELECT_SKIP_OS`, some calls skip the kernel if an adopted socket is ready.
    #[inline]
    fn check_first(&mut self, thread: &Thread) -> Option<Result<usize>> {
        let skipped = thread.history().kernel_skips.load(Relaxed);
        if skipped < self.process.host().settings().vma_options.kernel_skips
            && let Some(result) = self.check(Check::Memory)
        {
            thread.history().kernel_skips.store(skipped + 1, Relaxed);
            return Some(result);
        }
        thread.history().kernel_skips.store(0, Relaxed);
        self.check(Check::Complete)
    }

    /// Fills in the adopted sockets' results. Returns whether any had to be classified again.
    fn check_adopted(&mut self, check: Check) -> bool {
        let mut departed = SmallVec::<[usize; 4]>::new();
        for stack in self.process.stacks().among(self.stacks) {
            let Some(mut stack) = check.lock(stack) else { continue };
            stack.poll_for_readiness();
            self.adopted.retain(|&mut (index, place)| {
                if place.stack != stack.index() {
                    return true;
                }
                let entry = &mut self.entries[index];
                let unchanged = self.process.descriptors().socket(entry.fd) == Some(place);
                match unchanged.then(|| stack.socket(place.id).readiness()).flatten() {
                    Some(ready) => entry.revents = ready as i16 & (entry.events | ALWAYS_REPORTED),
                    None => departed.push(index),
                }
                departed.last() != Some(&index)
            });
        }
        departed.iter().for_each(|&index| self.classify(index));
        !departed.is_empty()
    }

    fn check_kernel(&mut self) -> Result<()> {
        let polled = poll_now(&mut self.kernel);
        self.take_kernel_results(polled)
    }

    fn take_kernel_results(&mut self, polled: Result<usize>) -> Result<()> {
        match polled {
            Ok(0) | Err(Errno::INTR) => {}
            Ok(ready) => _ = self.counters().inspect(|it| it.kernel_ready.add(ready as u64)),
            Err(error) => return Err(error),
        }
        self.failed.iter().for_each(|&place| self.kernel[place].revents |= libc::POLLERR);
        for (polled, &index) in self.kernel.iter_mut().zip(&self.kernel_indices) {
            self.entries[index].revents = polled.revents;
            if polled.revents != 0 && !counts(polled, self.call) {
                // It would end every sleep at once, for a result that `select` does not report.
                polled.fd = -1;
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn counters_of(process: &'static Process, call: Call) -> Option<&'static Multiplexer> {
    Some(process.host().published()?.poll_or_select(matches!(call, Call::Select)))
}

/// Whether a result ends the wait. `select` has a hang-up or an error only for some of its sets.
#[inline(always)]
fn counts(entry: &pollfd, call: Call) -> bool {
    entry.revents != 0 && (matches!(call, Call::Poll) || super::select::is_reported(entry))
}

impl Condition for Poll<'_> {
    const MULTIPLEXES: bool = true;

    #[inline]
    fn counters(&self) -> Option<&'static Multiplexer> {
        counters_of(self.process, self.call)
    }

    fn each_socket(&self, stack: u8, mut visit: impl FnMut(SocketHandle<'_>)) {
        let fds = self.adopted.iter().filter(|(_, place)| place.stack == stack);
        let fds: Vec<_> = fds.map(|&(index, _)| self.entries[index].fd).collect();
        self.process.stacks().each_of(&fds, |_, socket| visit(socket));
    }

    fn stacks(&self) -> u64 {
        self.stacks
    }

    fn check(&mut self, mut check: Check) -> Option<Result<usize>> {
        while self.check_adopted(check) {
            check = Check::Complete;
        }
        if check != Check::Memory
            && !self.kernel.is_empty()
            && let Err(error) = self.check_kernel()
        {
            return Some(Err(error));
        }
        self.result()
    }

    fn enlist(&mut self, waker: &'static Waker, sleep: &mut SleepList) {
        for &(index, place) in &self.adopted {
            let events = (self.entries[index].events | ALWAYS_REPORTED) as u16 as u32;
            if let Some(stack) = self.process.stacks().get(place.stack) {
                // The socket may have gone back to the kernel since it was classified.
                stack.lock().socket(place.id).enlist(waker, events, Some(sleep));
            }
        }
        self.kernel.iter().for_each(|entry| sleep.watch(entry.fd, entry.events));
        self.enlisted = self.adopted.iter().map(|&(_, place)| place).collect();
    }

    fn delist(&mut self, waker: &'static Waker) {
        for place in self.enlisted.drain(..) {
            if let Some(stack) = self.process.stacks().get(place.stack) {
                stack.lock().socket(place.id).delist(waker);
            }
        }
    }
}
