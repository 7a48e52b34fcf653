//! The service thread's loop. Times are in microseconds.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use rustix::param::page_size;
use shunt_handover::Heartbeat;
use shunt_sockets::{Loopback, Reviewer, STACK_LIMIT, SleepList, Waker};
use shunt_sys::{Clock, HiddenFd, Unobserved, raw};

use super::{Service, audit};
use crate::inheritance::Recalls;
use crate::process::Process;
use crate::status::Status;

/// The thread polls a stack that the program has not polled for a tick.
const SHORTEST_TICK: u64 = 1_000;
const IDLE_TICK: u64 = 25_000;
const IDLE_AFTER: u64 = 1_000_000;
/// Processes that lease rings on one interface stretch their ticks by this much for each of them, so
/// that together they wake no more often than two would.
const PAUSE_PER_LESSEE: u64 = 3_000;
/// With a longer pause, a change of policy would take over a second to be followed.
const LONGEST_PAUSE: u64 = 450_000;
/// Between the steps of a sweep, this is long enough for a thread that waits for the lock to wake.
const SWEEP_PAUSE: Duration = Duration::from_micros(100);
/// Opening a ring takes about 40 KiB of the thread's stack. No page is larger than this.
const DEEPEST_CALLS: usize = 64 << 10;

/// Something to do at most once in `PERIOD`, and when it was last done.
#[derive(Default)]
struct Interval<const PERIOD: u64>(u64);

impl<const PERIOD: u64> Interval<PERIOD> {
    fn restart_if_due(&mut self, now: u64) -> bool {
        (now - self.0 >= PERIOD).then(|| self.0 = now).is_some()
    }
}

/// A pass over every socket, in steps between which the stack's lock is free.
#[derive(Default)]
struct Sweep {
    /// The stacks still to be finished, as a mask, and the position in the first of them.
    remaining: u64,
    position: usize,
    /// How many streams the watcher had taken when the pass began.
    taken: u32,
}

impl Sweep {
    /// `step` takes a stack and a position, and returns the next position unless it has finished
    /// that stack. Returns whether the pass is over.
    fn advance(&mut self, mut step: impl FnMut(u8, usize) -> Option<usize>) -> bool {
        while self.remaining != 0 {
            let next = step(self.remaining.trailing_zeros() as u8, self.position);
            self.position = next.unwrap_or(0);
            if next.is_some() {
                return false;
            }
            self.remaining &= self.remaining - 1;
        }
        true
    }
}

#[derive(Default)]
pub(super) struct Worker {
    last_traffic: u64,
    hand_back_requests: u32,
    inspection: Interval<100_000>,
    recalls: Recalls,
    audits: u32,
    sweep: Sweep,
    /// The process has closed all its rings, because the kernel is faster for its sockets.
    is_resting: bool,
    /// Set once the process has a ring.
    reviewer: Option<Box<Reviewer>>,
    loopback: Loopback,
    loopback_check: Interval<500_000>,
}

impl Worker {
    /// `status` is the process's file in `/proc`.
    pub(super) fn run(
        mut self,
        process: &'static Process,
        service: &Service,
        waker: &'static Waker,
        status: Option<HiddenFd>,
    ) {
        let (host, mut exit_check) = (process.host(), Interval::<1_000_000>::default());
        let thread = process.current_thread();
        thread.enter();
        let _unobserved = Unobserved::begin();
        service.scheduling.take_place(&host.settings().service_cpus);
        let mut is_new = true;
        while !service.stopping.load(Acquire) {
            host.heartbeat().inspect(|heartbeat| heartbeat.beat());
            let mut list = SleepList::new(waker);
            let round = AssertUnwindSafe(|| {
                let _working = service.hold();
                service.confinement.prepare(host, std::mem::take(&mut is_new));
                self.run_round(process, status.as_ref(), &mut list);
            });
            if let Err(panic) = catch_unwind(round) {
                process.recover(panic);
                return;
            }
            if exit_check.restart_if_due(Clock::exact()) && status.as_ref().is_some_and(is_alone) {
                return process.before_exit();
            }
            let timeout = list.longest();
            let _ = thread.sleep(list.entries(), timeout);
            list.count_interrupts(host);
            list.consume_wake_up();
            self.reviewer.iter_mut().for_each(|reviewer| reviewer.note_wake_up(&mut list));
        }
        // Its descriptors may close only while no other thread moves one.
        let _working = service.hold();
        (self.reviewer, self.loopback) = Default::default();
    }

    /// Returns whether the interface of a ring has changed.
    fn review(&mut self, process: &'static Process, list: &mut SleepList) -> bool {
        if self.reviewer.is_none() {
            self.reviewer = process.host().namespace().take_reviewer();
            // It comes with the first ring, whose opening goes much deeper than the usual rounds.
            self.reviewer.iter().for_each(|_| discard_unused_stack());
        }
        let Some(reviewer) = &mut self.reviewer else { return false };
        let has_link_changed = reviewer.run(&|index| process.stacks().get(index), Clock::exact());
        reviewer.watch_during(list);
        if reviewer.has_work() {
            list.limit(SWEEP_PAUSE);
        }
        has_link_changed
    }

    fn run_round(
        &mut self,
        process: &'static Process,
        status: Option<&HiddenFd>,
        list: &mut SleepList,
    ) {
        let (host, stacks) = (process.host(), process.stacks());
        // Opening a ring can take long, so each round opens one at most.
        let mut has_link_changed = false;
        if let Some((index, opened)) = host.open_wanted_ring() {
            if std::mem::take(&mut self.is_resting) {
                host.set_least_service_pause(0);
            }
            has_link_changed = opened.calls_for_sweep();
            stacks.get(index).inspect(|stack| stack.lock().install_ring(opened));
            list.limit(Duration::ZERO);
        }
        has_link_changed |= self.review(process, list);
        let requests = host.hand_back_requests();
        if std::mem::replace(&mut self.hand_back_requests, requests) != requests {
            self.recalls.note_request();
        }
        if self.recalls.advance(process) {
            list.limit(SWEEP_PAUSE);
        }
        let inspecting = self.inspection.restart_if_due(Clock::exact());
        if inspecting {
            host.counters().into_iter().for_each(crate::log::follow_requests);
            self.audits = self.audits.wrapping_add(1);
            audit::run(process, self.audits);
            if let Some(Ok(status)) = status.filter(|_| !self.is_resting).map(Status::read) {
                crate::io_uring::watch_for_unseen(process, status.mapped_bytes);
            }
        }
        let tick = host.settings().service_interval.as_micros() as u64;
        let (tick, now, mut existing) = (tick.clamp(SHORTEST_TICK, IDLE_TICK), Clock::exact(), 0);
        let (least_pause, mut fewest_lessees) = (host.least_service_pause(), None);
        let mut shuns_rings = false;
        for index in 0..STACK_LIMIT as u8 {
            let Some(stack) = stacks.get(index) else { continue };
            existing |= 1 << index;
            let since_poll = now.saturating_sub(host.last_polled(index));
            let neglected = since_poll >= tick;
            if !neglected {
                list.limit(Duration::from_micros(
                    (tick - since_poll).max(SHORTEST_TICK).max(least_pause),
                ));
                self.last_traffic = now;
            }
            if neglected || inspecting {
                let mut stack = stack.lock_in_turn();
                if inspecting {
                    stack.inspect();
                    shuns_rings |= stack.shuns_rings();
                    fewest_lessees = fewest_lessees.into_iter().chain(stack.lessees()).min();
                }
                if neglected && stack.poll_for_program(list) {
                    self.last_traffic = now;
                }
            }
        }
        if host.take_loopback_request()
            || self.loopback.is_open() && self.loopback_check.restart_if_due(now)
        {
            self.loopback.follow(host);
        }
        if inspecting {
            let pause = fewest_lessees.unwrap_or(0) as u64 * PAUSE_PER_LESSEE;
            self.is_resting = shuns_rings && fewest_lessees.is_none();
            let pause = if self.is_resting { LONGEST_PAUSE } else { pause };
            host.set_least_service_pause(pause.min(LONGEST_PAUSE));
        }
        if self.sweep.remaining == 0 && (inspecting || has_link_changed || host.has_taken_streams())
        {
            let taken = host.heartbeat().map_or(0, Heartbeat::taken);
            self.sweep = Sweep { remaining: existing, position: 0, taken };
        }
        if !self
            .sweep
            .advance(|index, position| stacks.get(index)?.lock_in_turn().sweep_from(position))
        {
            list.limit(SWEEP_PAUSE);
        } else if let Some(heartbeat) = host.heartbeat() {
            heartbeat.note_released(self.sweep.taken);
        }
        let is_idle = now - self.last_traffic >= IDLE_AFTER;
        list.limit(Duration::from_micros(least_pause.max(if is_idle { IDLE_TICK } else { tick })));
    }
}

/// Gives back the pages of the calling thread's stack that only deeper calls have used.
#[inline(never)]
fn discard_unused_stack() {
    let (mut unused, page) = (MaybeUninit::<[u8; DEEPEST_CALLS]>::uninit(), page_size());
    let start = unused.as_mut_ptr().expose_provenance();
    let (first, end) = (start.next_multiple_of(page), (start + DEEPEST_CALLS) / page * page);
    // SAFETY: the pages lie inside the array, which holds nothing. Locked pages stay.
    let _ = unsafe {
        raw::syscall(libc::SYS_madvise, [first, end - first, libc::MADV_DONTNEED as usize])
    };
}

/// After `pthread_exit` in `main`, a process ends with its last thread, so this one must not stay.
fn is_alone(status: &HiddenFd) -> bool {
    Status::read(status).is_ok_and(|status| status.main_thread_ended && status.threads == 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_counts_from_when_it_was_last_due() {
        let mut interval = Interval::<10>::default();
        let due = [9, 15, 24, 25].map(|now| interval.restart_if_due(now));
        assert_eq!(due, [false, true, false, true]);
    }

    #[test]
    fn a_sweep_pauses_within_a_stack_and_resumes_where_it_stopped() {
        let (mut sweep, mut steps) = (Sweep { remaining: 0b101, ..Sweep::default() }, Vec::new());
        let mut step = |stack, position| {
            steps.push((stack, position));
            (position == 0).then_some(64)
        };

        let over = [(); 4].map(|()| sweep.advance(&mut step));

        assert_eq!(over, [false, false, true, true]);
        assert_eq!(steps, [(0, 0), (0, 64), (2, 0), (2, 64)]);
    }
}
