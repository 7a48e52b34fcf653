//! Work that waits until no frame is being read, or until its time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;

use shunt_device::{Device, Health, Protocol};
use shunt_handover::Stream;
use shunt_netlink::Policy;
use shunt_stats::Reason;

use crate::socket::Path;
use crate::{MILLISECOND, NEVER, SocketId, Stack};

const MAINTENANCE_INTERVAL: u64 = 5 * MILLISECOND;
const TIMERS_PER_SOCKET: usize = 4;
const SPARE_TIMERS: usize = 256;

/// A packet for the kernel.
pub(crate) struct Stray {
    pub(crate) packet: Vec<u8>,
    pub(crate) segment_size: u16,
    pub(crate) port: usize,
}

#[derive(Default)]
pub(crate) struct TimerQueue {
    /// No later than anything below but maintenance is due, so that one comparison settles the usual case.
    due: u64,
    /// Connections with something to send.
    output: Vec<SocketId>,
    spare_output: Vec<SocketId>,
    hand_backs: Vec<(SocketId, Reason)>,
    strays: Vec<Stray>,
    /// Of connections that are back in the kernel. The watcher lets go of them in one exchange.
    returned: Vec<Stream>,
    /// A timer that is put off stays here until its old time, when its socket sets it anew.
    timers: BinaryHeap<Reverse<(u64, SocketId)>>,
    maintenance: u64,
    /// A call has waited in vain for the kernel to take a connection, so until then no other does.
    pub(crate) no_waiting_until: u64,
}

impl TimerQueue {
    #[inline(always)]
    pub(crate) fn is_due(&self, now: u64) -> bool {
        self.is_pressing(now) || now >= self.maintenance
    }

    /// Whether more than the devices' maintenance is due.
    #[inline(always)]
    pub(crate) fn is_pressing(&self, now: u64) -> bool {
        now >= self.due
    }

    #[inline]
    pub(crate) fn add_output(&mut self, id: SocketId) {
        self.output.push(id);
        self.due = 0;
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(crate) fn add_hand_back(&mut self, id: SocketId, reason: Reason) {
        self.hand_backs.push((id, reason));
        self.due = 0;
    }

    pub(crate) fn add_stray(&mut self, stray: Stray) {
        self.strays.push(stray);
        self.due = 0;
    }

    pub(crate) fn add_returned(&mut self, stream: Stream) {
        self.returned.push(stream);
        self.due = 0;
    }

    pub(crate) fn add_timer(&mut self, id: SocketId, at: u64) {
        self.timers.push(Reverse((at, id)));
        self.due = self.due.min(at);
    }

    pub(crate) fn next_timer(&self) -> u64 {
        self.timers.peek().map_or(NEVER, |Reverse((at, _))| *at)
    }

    fn take_expired(&mut self, now: u64) -> Option<(u64, SocketId)> {
        (self.next_timer() <= now).then(|| self.timers.pop())?.map(|Reverse(timer)| timer)
    }
}

impl Stray {
    fn is_tcp(&self) -> bool {
        let protocol_at = if self.packet.first().is_some_and(|it| it >> 4 == 4) { 9 } else { 6 };
        self.packet.get(protocol_at) == Some(&(Protocol::Tcp as u8))
    }
}

impl Stack {
    /// Drops the timers that have been replaced, once they far outnumber the rest. A keepalive
    /// timer is set anew after each exchange, and each old one would stay for hours.
    pub(crate) fn prune_timers(&mut self) {
        if self.timers.timers.len() > TIMERS_PER_SOCKET * self.sockets.ids().len() + SPARE_TIMERS {
            let current = self.sockets.ids().filter_map(|id| match &self.sockets.get(id)?.path {
                Path::Stream(connection) => {
                    Some(connection.timers().map(move |at| Reverse((at, id))))
                }
                _ => None,
            });
            self.timers.timers = current.flatten().collect();
        }
    }

    /// Does all that is due.
    #[inline(never)]
    pub(crate) fn run_pending(&mut self) {
        if self.host.has_taken_streams() {
            self.release_taken();
        }
        let now = self.clock.now();
        // Bounded, since a timer that cannot be served yet comes back already expired.
        for _ in 0..self.timers.timers.len() {
            let Some((at, id)) = self.timers.take_expired(now) else { break };
            self.expire(id, at, now);
        }
        if now >= self.timers.maintenance {
            self.timers.maintenance = now + MAINTENANCE_INTERVAL;
            self.maintain_devices(false);
        }
        self.send_output(now);
        // A hand-back drains the rings, which can lead to more of everything.
        while let Some((id, reason)) = self.timers.hand_backs.pop() {
            self.try_hand_back(id, reason);
            self.send_output(now);
        }
        if !self.timers.returned.is_empty() {
            self.host.release(&mem::take(&mut self.timers.returned));
        }
        if !self.timers.strays.is_empty() {
            self.replay_strays();
        }
        let timers = &mut self.timers;
        timers.due = if timers.has_output() { 0 } else { timers.next_timer() };
    }

    /// Sends for every waiting connection, under one doorbell for each ring.
    fn send_output(&mut self, now: u64) {
        if !self.timers.has_output() {
            return;
        }
        let spare = mem::take(&mut self.timers.spare_output);
        let mut waiting = mem::replace(&mut self.timers.output, spare);
        waiting.drain(..).for_each(|id| self.transmit_waiting(id, now));
        self.timers.spare_output = waiting;
        self.ports.iter_mut().flatten().for_each(|port| port.ring.flush());
    }

    #[cold]
    fn replay_strays(&mut self) {
        for mut stray in mem::take(&mut self.timers.strays) {
            let interface =
                Self::port(&mut self.ports, stray.port).map_or(0, |port| port.ring.link().index);
            let Some(network) = &self.network else { continue };
            // A firewall that rejected the segment would reset its sender, who will send it again.
            let is_safe =
                network.policy == Policy::default() || network.handover.replay_has_worked();
            if is_safe || !stray.is_tcp() {
                network.replay.send_merged(&mut stray.packet, stray.segment_size.into(), interface);
            }
        }
    }

    /// Lets each device tidy up. One that is out of service loses its sockets at the next upkeep.
    pub(crate) fn maintain_devices(&mut self, thorough: bool) {
        for port in self.ports.iter_mut().flatten() {
            let health = port.ring.device().maintain(thorough);
            port.device_up = health == Health::Up;
            port.condemned |= health == Health::Failed;
            if thorough {
                port.ring.publish_counters();
            }
        }
        if thorough {
            self.close_drained_rings();
        }
    }
}
