//! Work that concerns all of a stack's sockets: the service thread's, and the network's changes.

use rustix::thread::{Timespec, nanosleep};
use shunt_settings::Profile;
use shunt_stats::Reason;
use shunt_sys::Clock;
use smallvec::SmallVec;

use super::local::LocalHandle;
use super::poll::HAND_BACKS;
use super::table::Entry;
use super::{NewRule, Stack};
use crate::carrier::Carrier;
use crate::carrier::stream::OnRefusal;
use crate::network::Doubts;
use crate::review::{Claim, Claims, Cursor, Finding, LinkState, News, Scope};
use crate::{OpenedRing, RuleChanges, SECOND, SleepList, SocketId};

/// Sockets visited in one inspection, so that it holds the lock briefly however many there are.
const VISITS: usize = 128;
/// What one step of a sweep may look at. A look takes tens of nanoseconds.
const LOOKS: usize = 1024;
/// An inspection or a step of a sweep stops once it has held the lock for this many microseconds.
const LONGEST_HOLD: u64 = 100;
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
        if !self.cx.network.is_watching() {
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

    /// Acts on the slow work that the service thread has done for it.
    pub fn install_ring(&mut self, opened: OpenedRing) {
        let _raised = self.cx.host.raise();
        let is_of_commands = opened.is_of_commands();
        self.cx.rings.install(opened, &self.cx.network);
        self.drop_retired_rings();
        self.resume_postponed();
        if is_of_commands {
            // The kernel is waiting for what a rule has taken since its connection was handed back.
            self.cx.timers.hasten_maintenance(0);
            let now = self.cx.clock.now();
            self.take_all(now, None);
        }
    }

    /// Steers a few of the flows that had found their ring still opening.
    pub(super) fn resume_postponed(&mut self) {
        let now = self.cx.clock.now();
        while self.cx.rings.has_resumable() {
            if !self.cx.timers.may_take_step(now) {
                return self.cx.timers.hasten_maintenance(self.cx.timers.next_step());
            }
            let (_raised, Some(id)) = (self.cx.host.raise(), self.cx.rings.take_resumable()) else {
                return;
            };
            self.socket(id)
                .with_datagram(|it, socket, cx| it.steering().steer_postponed(socket, cx));
        }
    }

    /// Frees the rings that have closed, once no queued datagram needs their clocks.
    pub(super) fn drop_retired_rings(&mut self) {
        while let Some((slot, mut retired)) = self.cx.rings.take_retired() {
            self.for_each_udp(|socket| {
                let device = &mut **retired.ring.device();
                socket.with_datagram(|it, _, _| it.date_datagrams_from(slot, device));
            });
            self.cx.rings.dispose_of(retired);
        }
    }

    /// How many processes lease rings beside this stack, or `None` if it has no ring.
    pub fn lessees(&mut self) -> Option<usize> {
        let has_ring = self.cx.rings.iter().next().is_some();
        has_ring.then(|| self.cx.rings.lessees())
    }

    /// Checks the devices and some of the sockets. Called about ten times a second.
    pub fn inspect(&mut self) {
        if self.cx.rings.len() == 0 {
            return;
        }
        let _raised = self.cx.host.raise();
        self.cx.rings.maintain(true);
        let (count, now) = (self.ids().len(), self.cx.clock.now());
        self.cx.timers.prune(count, |id| {
            let timers = match self.sockets.get(id).map(|entry| &entry.carrier) {
                Some(Carrier::Stream(it)) => Some(it.timers()),
                _ => None,
            };
            timers.into_iter().flatten()
        });
        let deadline = Clock::exact() + LONGEST_HOLD;
        for _ in (0..count.min(VISITS)).take_while(|&it| it == 0 || Clock::exact() < deadline) {
            self.next_visit = (self.next_visit + 1) % count as u32;
            let mut socket = self.socket(SocketId(self.next_visit));
            socket.check_stream(|it, socket, cx| it.visit(socket, now, cx));
            socket.release(|it, socket, cx| it.visit(socket, cx));
            socket.release(|it, socket, cx| it.note_kernel_events(socket, 0, cx));
            socket.review_draining();
        }
        self.run_pending();
        if self.shuns_rings() && !self.has_adopted_udp() {
            self.cx.rings.close_idle_taps();
            self.drop_retired_rings();
        }
    }

    /// Whether a connection is still [waiting](super::SocketHandle::awaits_peer) for a peer on this host.
    pub fn awaits_peers(&mut self) -> bool {
        let deadline = Clock::exact() + LONGEST_HOLD;
        while let Some(&id) = self.cx.local.recalled.first() {
            if self.socket(id).awaits_peer() || Clock::exact() >= deadline {
                return true;
            }
            self.cx.local.recalled.remove(&id);
        }
        false
    }

    /// Whether it has left sockets to the kernel as the faster path, and wanted no ring since.
    pub fn shuns_rings(&mut self) -> bool {
        self.cx.local.is_empty() && self.cx.rings.are_shunned(self.cx.clock.now())
    }

    /// Such a socket may send on a ring without having a flow there.
    fn has_adopted_udp(&self) -> bool {
        let next = |id: &SocketId| self.next_udp(SocketId(id.0 + 1));
        std::iter::successors(self.next_udp(SocketId(0)), next).any(|id| self.is_adopted(id))
    }

    /// Has UDP senders look up again the destinations that the latest announcements concern.
    /// `has_joined` says that this process has just joined or left a group.
    pub(super) fn follow_announcements(&mut self, has_joined: bool) {
        let rings = &mut self.cx.rings;
        let is_too_small = |interface, mtu| {
            rings.iter().any(|(_, ring)| ring.link().index == interface && ring.link().mtu > mtu)
        };
        let (ids, only_groups) = match self.cx.network.take_doubts(has_joined, is_too_small) {
            Doubts::GroupsOf(ids) => (ids, true),
            Doubts::All => (self.ids().collect(), false),
        };
        for id in ids {
            self.socket(id).with_datagram(|it, _, _| it.doubt_destinations(only_groups));
        }
    }

    pub(crate) fn ring_interfaces(&mut self) -> Vec<u32> {
        let mut interfaces: Vec<_> = self.cx.rings.iter().map(|it| it.1.link().index).collect();
        interfaces.sort_unstable();
        interfaces.dedup();
        interfaces
    }

    /// Acts on announcements, given the `states` of the interfaces that they concern. It adds to
    /// `scope` what its flows must be reviewed for.
    pub(crate) fn follow(&mut self, news: &News, states: &[LinkState], scope: &mut Scope) {
        self.cx.network.follow(news, scope);
        self.cx.rings.follow(news, states, &mut self.cx.network);
        for state in states {
            self.cx.kernel().forget_links();
            scope.add_interface(state.interface);
        }
    }

    /// Offers the flows from `cursor` on, until `claims` is full. Returns whether none is left.
    pub(crate) fn collect_claims(&mut self, cursor: &mut Cursor, claims: &mut Claims<'_>) -> bool {
        while (cursor.socket as usize) < self.ids().len() {
            let (id, rings) = (SocketId(cursor.socket), &mut self.cx.rings);
            let entry = self.sockets.get_mut(id);
            claims.begin_socket(id, entry.as_ref().map_or(0, |entry| entry.generation));
            let has_offered_all = match entry {
                _ if claims.is_full() => false,
                Some(Entry { carrier: Carrier::Stream(it), .. }) => {
                    it.offer_claim(claims, rings);
                    true
                }
                Some(Entry { carrier: Carrier::Datagram(it), socket, .. }) => {
                    it.offer_claims(socket, cursor, claims, rings)
                }
                _ => true,
            };
            if !has_offered_all {
                return false;
            }
            *cursor = Cursor::at(id.0 + 1);
        }
        true
    }

    /// Acts on the findings about one socket. Returns whether it has handed a connection back.
    pub(crate) fn settle(
        &mut self,
        (id, generation): (SocketId, u32),
        findings: &[(Claim, Finding)],
    ) -> bool {
        let Some(entry) = self.sockets.get(id).filter(|it| it.generation == generation) else {
            return false;
        };
        let was_connection = entry.is_stream(|_| true);
        if findings
            .iter()
            .any(|it| matches!(it.1, Finding::Lapsed(Reason::PathChanged) | Finding::Unreachable))
        {
            self.cx.kernel().forget_links();
        }
        let mut socket = self.socket(id);
        for (_, finding) in findings {
            socket.check_stream(|it, socket, cx| it.settle(finding, socket, cx));
        }
        socket.release(|it, socket, cx| it.revoke(findings, socket, cx));
        socket.with_datagram(|it, socket, cx| it.publish_findings(findings, socket, cx));
        self.run_pending();
        was_connection && !self.is_adopted(id)
    }

    /// One step of a sweep, which starts at 0. It hands back the connections that are quiet, and
    /// takes sockets off rings that cannot serve them. Returns where the next step starts, unless
    /// the sweep is over. The caller frees the lock in between.
    pub fn sweep_from(&mut self, mut next: usize) -> Option<usize> {
        if self.cx.rings.len() == 0 && self.cx.local.is_empty() {
            return None;
        }
        let (now, host) = (self.cx.clock.now(), self.cx.host);
        let (settings, deadline) = (host.settings(), Clock::exact() + LONGEST_HOLD);
        let keeps_all =
            settings.profile == Profile::Latency || settings.vma_options.keeps_quiet_connections;
        let (watcher, is_short) = {
            let mut watch = host.watch();
            (watch.live_pid(), watch.is_short_of_buffers())
        };
        let is_troubled = self.cx.rings.any_is_troubled(watcher);
        let has_local_peers = !self.cx.local.is_empty();
        if has_local_peers {
            // Without a new reading the last one stands.
            let _ = self.cx.local.refresh_rules(host);
        }
        let end = self.ids().len().min(next + LOOKS);
        while next < end {
            let id = SocketId(next as u32);
            let has_worked = has_local_peers && LocalHandle { stack: self, id }.visit(watcher, now);
            let (mut socket, mut has_worked) = (self.socket(id), is_troubled || has_worked);
            socket.check_stream(|it, socket, cx| {
                // A hand-back that the kernel has refused is tried again at its own pace.
                let life = socket.lifecycle();
                let stays = keeps_all || life.is_immediate() || life.leaving().is_some();
                let sampled = it
                    .sample(now)
                    .or_else(|| (!stays).then(|| it.check_quiet(socket.id(), now, cx))?);
                let starved = (is_short && it.stream().is_starved()).then_some(Reason::NoResources);
                let crowded =
                    || (!stays && host.is_crowded(socket, now)).then_some(Reason::Crowded);
                it.check_support(watcher, cx)
                    .or(starved)
                    .or(sampled)
                    .or_else(crowded)
                    .inspect(|_| has_worked = true)
            });
            if is_troubled {
                socket.release(|it, socket, cx| it.leave_faulty_rings(socket, cx));
            }
            next += 1;
            if has_worked && Clock::exact() >= deadline {
                break;
            }
        }
        let is_over = next >= self.ids().len();
        if is_over && is_troubled {
            let _raised = host.raise();
            self.cx.rings.close_condemned(watcher);
            self.drop_retired_rings();
        }
        self.run_pending();
        (!is_over).then_some(next)
    }

    /// Lets go of a few of the connections that the watcher gave to the kernel while the process
    /// was stopped. The program's first call then finds what came meanwhile. A sweep does the rest.
    #[cold]
    pub(super) fn release_taken(&mut self) {
        let (count, mut left) = (self.ids().len(), HAND_BACKS);
        for _ in 0..count.min(LOOKS) {
            let id = SocketId(self.next_taken);
            self.next_taken = (id.0 + 1) % count as u32;
            if self.sockets.get(id).is_some_and(|it| it.is_stream(|stream| stream.is_taken())) {
                self.socket(id).try_hand_back(Reason::Stopped);
                left -= 1;
            }
            if left == 0 {
                break;
            }
        }
    }

    /// A thread that shares its core with threads that only compute is about to sleep. Returns
    /// whether each socket must now [leave the crowd](super::SocketHandle::leave_crowd).
    pub fn note_starved_sleeper(&mut self) -> bool {
        self.cx.rings.sleepers().note_starved(self.cx.clock.now())
    }

    /// As [`note_starved_sleeper`](Self::note_starved_sleeper), for such a thread that one of the
    /// kernel's descriptors has woken from a wait for several.
    pub fn note_starved_relay(&mut self) -> bool {
        let frames = self.cx.rings.iter().map(|(_, it)| it.counters().rx_packets.get()).sum();
        self.cx.rings.sleepers().note_relay(self.cx.clock.now(), frames)
    }

    /// Gives sockets to the kernel now. If it refuses a connection, and `reason` cannot wait, this
    /// keeps trying for a while and then leaves the connection to the watcher.
    pub(super) fn hand_back_each(
        &mut self,
        ids: impl IntoIterator<Item = SocketId>,
        reason: Reason,
    ) {
        let is_refused = |stack: &mut Self, id| {
            LocalHandle { stack, id }.recall();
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
        // The service thread may not get to replay what a connection's rule took before it went.
        if self.cx.rings.dispatch_commands() || reason == Reason::Exiting {
            self.drain_rings();
        }
        self.run_pending();
    }

    /// Whether the service thread has yet to open some interface's first ring.
    pub fn is_opening_ring(&self) -> bool {
        self.cx.rings.is_opening()
    }

    /// The commands that make `rule`.
    pub fn rule_changes(&mut self, rule: NewRule) -> RuleChanges {
        self.cx.rings.rule_changes(&[(rule.flow, rule.slot)])
    }

    /// Unless its connection has been adopted, removes `rule` and gives the kernel what it has taken.
    pub fn withdraw(&mut self, NewRule { id, flow, slot }: NewRule) {
        self.cx.rings.withdraw(slot, &flow, id);
        self.take_early_frames(id);
        self.run_pending();
    }
}
