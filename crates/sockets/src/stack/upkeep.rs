//! Work that concerns all of a stack's sockets: the service thread's, and the network's changes.

use rustix::thread::{Timespec, nanosleep};
use shunt_settings::Profile;
use shunt_stats::Reason;
use shunt_sys::Clock;
use smallvec::SmallVec;

use super::Stack;
use super::table::Entry;
use crate::carrier::Carrier;
use crate::carrier::stream::OnRefusal;
use crate::{OpenedRing, SECOND, SleepList, SocketId};

/// Sockets visited in one inspection, so that it holds the lock briefly however many there are.
const VISITS: usize = 128;
/// What one step of a sweep may do. A look takes tens of nanoseconds, and a hand-back tens of µs.
const LOOKS: usize = 1024;
const HAND_BACKS: usize = 16;
/// How long a call waits for the kernel to accept a connection that the call cannot do without.
const HAND_BACK_TIMEOUT: u64 = 5 * SECOND;
const RETRY_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

impl Entry {
    fn is_stream(&self, test: impl Fn(&shunt_handover::Stream) -> bool) -> bool {
        matches!(&self.carrier, Carrier::Stream(connection) if test(connection.stream()))
    }
}

impl Stack {
    /// Polls for a program that is busy elsewhere, and has `sleep` end when there is more to do.
    /// Returns whether anything had arrived.
    pub fn poll_for_program(&mut self, sleep: &mut SleepList) -> bool {
        if !self.cx.network.is_open() {
            return false;
        }
        let received =
            self.cx.rings.iter().map(|(slot, it)| (slot, it.counters().rx_packets.get()));
        let (before, now): (SmallVec<[_; 4]>, _) = (received.collect(), self.cx.clock.now());
        let arrived = self.take_all(now, None);
        self.polls.by_service = true;
        for (slot, before) in before {
            let Some(counters) = self.cx.rings.ring(slot).map(|it| it.counters()) else { continue };
            counters.drained_max_packets.raise(counters.rx_packets.get().saturating_sub(before));
        }
        if !self.cx.rings.sleepers().has_leader() {
            self.watch_during(sleep);
        }
        arrived
    }

    /// Puts a newly opened ring, or path, to work.
    pub fn install_ring(&mut self, opened: OpenedRing) {
        let _raised = self.cx.host.raise();
        self.cx.rings.install(opened, &mut self.cx.network);
        self.drop_retired_rings();
        self.for_each_datagram(|it, socket, cx| it.steering().steer_postponed(socket, cx));
    }

    /// Frees the rings that have closed, once no queued datagram needs their clocks.
    pub(super) fn drop_retired_rings(&mut self) {
        while let Some((slot, mut retired)) = self.cx.rings.take_retired() {
            let datagrams = self.sockets.iter_mut().filter_map(|entry| entry.carrier.datagram());
            datagrams.for_each(|it| it.date_datagrams_from(slot, &mut **retired.ring.device()));
            let _raised = self.cx.host.raise();
            drop(retired);
        }
    }

    /// Checks devices, the watcher and some of the sockets. Called about ten times a second.
    pub fn inspect(&mut self) {
        if self.cx.rings.len() == 0 {
            return;
        }
        let _raised = self.cx.host.raise();
        self.cx.rings.maintain(true);
        let watcher = self.cx.host.watch().live_pid();
        if self.cx.rings.any_is_troubled(watcher) {
            self.evacuate(watcher);
        }
        if self.cx.host.watch().is_short_of_buffers() {
            let is_starved = |entry: &Entry| entry.is_stream(|stream| stream.is_starved());
            self.for_each(is_starved, |socket| socket.try_hand_back(Reason::NoResources));
        }
        let (count, now) = (self.ids().len(), self.cx.clock.now());
        let timers = self.sockets.iter().filter_map(|entry| match &entry.carrier {
            Carrier::Stream(it) => Some(it.timers().map(|at| (at, entry.socket.id()))),
            _ => None,
        });
        self.cx.timers.prune(count, timers.flatten());
        for _ in 0..count.min(VISITS) {
            self.next_visit = (self.next_visit + 1) % count as u32;
            let mut socket = self.socket(SocketId(self.next_visit));
            socket.check_stream(|it, socket, cx| it.visit(socket, now, cx));
            socket.release(|it, socket, cx| it.visit(socket, now, cx));
            socket.release(|it, socket, cx| it.note_kernel_events(socket, 0, cx));
            socket.review_draining();
        }
        self.run_pending();
    }

    /// Takes sockets off rings that cannot serve them, and closes the rings that never will again.
    fn evacuate(&mut self, watcher: i32) {
        for id in self.ids() {
            let mut socket = self.socket(id);
            socket.check_stream(|it, _, cx| it.check_support(watcher, cx));
            socket.with_datagram(|it, socket, cx| it.refresh_destinations(socket, cx));
            socket.release(|it, socket, cx| it.steering().release_stale(socket, cx));
        }
        self.cx.rings.close_condemned(watcher, &mut self.cx.network);
        self.drop_retired_rings();
    }

    /// Acts on what the kernel has announced.
    pub(super) fn follow_changes(&mut self) {
        let _raised = self.cx.host.raise();
        let mut news = self.cx.network.take_news();
        self.cx.rings.follow(&mut news, &mut self.cx.network);
        if !(news.paths || news.firewall || news.membership) && news.moved.is_empty() {
            return;
        }
        for id in self.ids() {
            let mut socket = self.socket(id);
            socket.check_stream(|it, _, cx| it.follow(&news, cx));
            socket.release(|it, socket, cx| {
                if news.firewall {
                    return it.relearn(socket, cx);
                }
                it.refresh_destinations(socket, cx);
                news.paths.then(|| it.steering().release_stale(socket, cx))?
            });
        }
        self.run_pending();
    }

    /// One step of a search for quiet connections, which starts at 0. Returns where the next step
    /// starts, unless the search is over. The caller frees the lock in between.
    pub fn sweep_from(&mut self, mut next: usize) -> Option<usize> {
        let (now, settings) = (self.cx.clock.now(), self.cx.host.settings());
        let keeps_all =
            settings.profile == Profile::Latency || settings.vma_options.keeps_quiet_connections;
        let (end, mut hand_backs) = (self.ids().len().min(next + LOOKS), 0);
        while next < end && hand_backs < HAND_BACKS {
            self.socket(SocketId(next as u32)).check_stream(|it, socket, _| {
                // A hand-back that the kernel has refused is tried again at its own pace.
                let life = socket.lifecycle();
                let stays = keeps_all || life.is_immediate() || life.leaving().is_some();
                let reason = it.sample(now).filter(|&reason| reason != Reason::Quiet || !stays);
                reason.inspect(|_| hand_backs += 1)
            });
            next += 1;
        }
        if hand_backs != 0 {
            self.run_pending();
        }
        (next < self.ids().len()).then_some(next)
    }

    /// Lets go of a few of the connections that the watcher gave to the kernel while the process
    /// was stopped. The program's first call then finds what came meanwhile. A sweep does the rest.
    #[cold]
    pub(super) fn release_taken(&mut self) {
        let taken = self.sockets.iter().filter(|entry| entry.is_stream(|stream| stream.is_taken()));
        let taken: Vec<_> = taken.map(|entry| entry.socket.id()).take(HAND_BACKS).collect();
        taken.into_iter().for_each(|id| self.socket(id).try_hand_back(Reason::Stopped));
    }

    /// A thread that shares its core with threads that only compute is about to sleep.
    pub fn note_starved_sleeper(&mut self) {
        if self.cx.rings.sleepers().note_starved(self.cx.clock.now()) {
            // All go, because one that stayed would still be preempted with the stack's lock held.
            // Members of epoll sets stay, since one sleep can serve many of them.
            let suffers = |Entry { socket, .. }: &Entry| {
                socket.subscribers.sets().len() == 0 && !socket.lifecycle().is_immediate()
            };
            self.for_each(suffers, |socket| socket.try_hand_back(Reason::Crowded));
            self.run_pending();
        }
    }

    /// Gives sockets to the kernel now. If it refuses a connection, and `reason` cannot wait, this
    /// keeps trying for a while and then leaves the connection to the watcher.
    pub(super) fn hand_back_each(
        &mut self,
        ids: impl IntoIterator<Item = SocketId>,
        reason: Reason,
    ) {
        let is_refused = |stack: &mut Self, id| {
            stack.socket(id).try_hand_back(reason);
            stack.sockets.get(id).is_some_and(|entry| entry.is_stream(|_| true))
        };
        let mut refused: Vec<_> = ids.into_iter().filter(|&id| is_refused(self, id)).collect();
        if !refused.is_empty() && !matches!(reason, Reason::Shared | Reason::Exiting) {
            // One call may come here for each of many sockets, and must not wait for each.
            let has_just_waited = Clock::exact() < self.no_waiting_until;
            let until = Clock::exact() + if has_just_waited { 0 } else { HAND_BACK_TIMEOUT };
            while !refused.is_empty() && Clock::exact() < until {
                // libc's sleeps are cancellation points.
                let _ = nanosleep(&RETRY_PAUSE);
                refused.retain(|&id| is_refused(self, id));
            }
            for id in refused {
                self.socket(id).give_up(reason, OnRefusal::LeaveToWatcher);
                self.no_waiting_until = Clock::exact() + SECOND;
            }
        }
        self.run_pending();
    }
}
