//! The service thread's work on a stack.

mod sweep;

use shunt_stats::Reason;
use smallvec::SmallVec;

use crate::rings::RingSlot;
use crate::socket::Path;
use crate::{SleepList, SocketId, Stack};

/// Sockets looked at in one inspection, so that it holds the lock briefly however many there are.
const VISITS: usize = 128;

impl Stack {
    /// Polls for a program that is busy elsewhere, and has `sleep` end when there is more to do.
    /// Returns whether anything had arrived.
    pub fn poll_for_program(&mut self, sleep: &mut SleepList) -> bool {
        if self.network.is_none() {
            return false;
        }
        let now = self.clock.now();
        let received = |port: &RingSlot| port.ring.counters().rx_packets.get();
        let before: SmallVec<[_; 4]> =
            self.ports.iter().map(|it| it.as_deref().map(received)).collect();
        let arrived = self.take_all(now, None);
        self.service_polled = true;
        for (port, before) in self.ports.iter().zip(before) {
            if let (Some(port), Some(before)) = (port, before) {
                port.ring
                    .counters()
                    .drained_max_packets
                    .raise(received(port).saturating_sub(before));
            }
        }
        if !self.sleepers.has_leader() {
            self.watch_rings(sleep);
        }
        arrived
    }

    /// Checks devices, the watcher and some of the sockets. Called about ten times a second.
    pub fn inspect(&mut self) {
        if self.ports.is_empty() {
            return;
        }
        let _raised = self.host.raise();
        self.maintain_devices(true);
        let watcher = self.host.live_watcher_pid();
        let troubled = |port: &RingSlot| {
            !port.is_serviceable() || (port.watcher != 0 && port.watcher != watcher)
        };
        if self.ports.iter().flatten().any(|port| troubled(port)) {
            self.evacuate(watcher);
        }
        if self.host.is_short_of_buffers() {
            self.hand_back_starved();
        }
        self.prune_timers();
        let (count, now) = (self.sockets.ids().len(), self.clock.now());
        for _ in 0..count.min(VISITS) {
            self.next_visit = (self.next_visit + 1) % count as u32;
            let id = SocketId(self.next_visit);
            match self.sockets.get(id).map(|socket| &socket.path) {
                Some(Path::Stream(_)) => self.visit_stream(id, now),
                Some(Path::Datagram(_)) => self.visit_datagram(id, now),
                _ => {}
            }
        }
        self.run_pending();
    }

    fn hand_back_starved(&mut self) {
        for id in self.sockets.ids() {
            if let Some(Path::Stream(connection)) = self.sockets.get(id).map(|socket| &socket.path)
                && connection.is_starved()
            {
                self.try_hand_back(id, Reason::NoResources);
            }
        }
    }

    /// Takes sockets off rings that cannot serve them, and closes the rings that never will again.
    fn evacuate(&mut self, watcher: i32) {
        for id in self.sockets.ids() {
            match self.sockets.get(id).map(|socket| &socket.path) {
                Some(Path::Stream(connection)) if connection.watcher != watcher => {
                    self.try_hand_back(id, Reason::NoWatcher)
                }
                Some(Path::Stream(connection)) if !self.is_serviceable(connection.port) => {
                    self.try_hand_back(id, Reason::DeviceFailed);
                }
                Some(Path::Datagram(_)) => {
                    self.refresh_destinations(id);
                    self.unsteer_stale(id);
                }
                _ => {}
            }
        }
        self.ports
            .iter_mut()
            .flatten()
            .filter(|port| port.watcher != watcher)
            .for_each(|port| port.watcher = 0);
        self.close_ports(|port| port.condemned && port.ring.is_unused());
    }
}
