//! The flows that a socket has taken from the kernel, and giving them back.

use shunt_device::FlowKey;
use shunt_ring::{Ip, Packet, Recognised, UDP_HEADER_LEN};
use shunt_sys::realtime_nanos;

use super::filter;
use super::queue::Arrival;
use crate::interest::READABLE;
use crate::sleep::kernel_events;
use crate::{SocketId, Stack};

/// One flow that is steered to the socket.
#[derive(Clone, Debug)]
pub(super) struct Flow {
    pub(super) key: FlowKey,
    pub(super) port: usize,
    pub(super) interface: u32,
    /// For a group: each source that the kernel has delivered.
    pub(super) sources: Vec<Source>,
    /// It is a group that the kernel gets too, so a filter must drop what the ring delivers.
    pub(super) shared: bool,
}

/// A sender to a group. The ring delivers its datagrams up to a length, and the kernel the rest.
///
/// A filter cannot tell a whole datagram from one that came in fragments, which no ring sees. So
/// the ring delivers only lengths that are known to come whole.
#[derive(Clone, Copy, Debug)]
pub(super) struct Source {
    pub(super) ip: Ip,
    /// Set where a firewall may tell the sender's ports apart.
    pub(super) port: Option<u16>,
    /// The address that would answer it.
    pub(super) reply_from: Ip,
    /// The longest payload that the ring delivers. It delivers none until the filter has the source.
    pub(super) longest: Option<usize>,
    /// What that will be once the filter is rebuilt.
    pub(super) longest_planned: usize,
    pub(super) longest_seen: usize,
}

impl Source {
    #[inline]
    pub(super) fn is(&self, ip: Ip, port: u16) -> bool {
        self.ip == ip && self.port.is_none_or(|own| own == port)
    }

    pub(super) fn awaits_filter(&self) -> bool {
        self.longest != Some(self.longest_planned)
    }
}

impl Flow {
    #[inline]
    pub(super) fn is_for(&self, group: Ip, port: usize) -> bool {
        self.port == port && Ip::from(self.key.local.0) == group
    }

    pub(super) fn drop_plan(&mut self) {
        self.sources.retain_mut(|source| {
            source.longest.inspect(|&longest| source.longest_planned = longest).is_some()
        });
    }
}

/// What a group's filter sees of a datagram, its length aside.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ends {
    source: (Ip, u16),
    destination: Ip,
    has_plain_header: bool,
}

impl From<&Packet<'_>> for Ends {
    #[inline]
    fn from(packet: &Packet<'_>) -> Self {
        let (source, destination) = ((packet.source, packet.source_port), packet.destination);
        Self { source, destination, has_plain_header: packet.has_plain_header() }
    }
}

impl From<&Recognised<'_>> for Ends {
    #[inline(always)]
    fn from(packet: &Recognised<'_>) -> Self {
        let source = (packet.source(), packet.source_port());
        Self { source, destination: packet.destination(), has_plain_header: true }
    }
}

#[derive(Debug, Default)]
pub(super) struct Steering {
    pub(super) has_groups: bool,
    /// The kernel's queue holds datagrams from before a flow was steered.
    pub(super) kernel_is_older: bool,
    /// When a flow was last given back, in nanoseconds of `CLOCK_REALTIME`.
    pub(super) released_at: u64,
    /// It holds datagrams from before this time, when the kernel accepted what it may now refuse.
    pub(super) doubtful_before: Option<u64>,
    pub(super) flows: Vec<Flow>,
    /// The kernel's datagrams that pass before the next look at one, and between two looks.
    pub(super) until_look: u32,
    pub(super) pause: u32,
    /// The datagrams that the kernel has delivered for want of a newer filter.
    pub(super) missed: usize,
}

impl Steering {
    /// Whether the ring delivers `packet`. Merged datagrams are judged later, one by one.
    #[inline]
    pub(super) fn accepts(&mut self, packet: &Packet<'_>, port: usize) -> bool {
        packet.frame.segment_size != 0
            || self.takes(packet.into(), port, packet.transport.len() - UDP_HEADER_LEN)
    }

    /// A shared group's rule takes everything. This keeps just what the filter drops.
    pub(super) fn takes(&mut self, ends: Ends, port: usize, len: usize) -> bool {
        let Some(flow) =
            self.flows.iter_mut().find(|flow| flow.shared && flow.is_for(ends.destination, port))
        else {
            return true;
        };
        let source = flow.sources.iter_mut().find(|source| source.is(ends.source.0, ends.source.1));
        source.filter(|_| ends.has_plain_header).is_some_and(|source| {
            source.longest_seen = source.longest_seen.max(len);
            Some(len) <= source.longest
        })
    }

    pub(super) fn reply_from(&self, arrival: &Arrival) -> Ip {
        let flow =
            self.flows.iter().find(|flow| flow.is_for(arrival.destination, arrival.port.into()));
        let sources = flow.map_or(&[][..], |flow| &flow.sources);
        let source = sources.iter().find(|source| source.ip == arrival.source).or(sources.first());
        source.map_or(arrival.destination, |source| source.reply_from)
    }

    pub(super) fn note_kernel_is_empty(&mut self) {
        (self.kernel_is_older, self.doubtful_before) = (false, None);
    }
}

impl Stack {
    /// The kernel may now refuse what it accepted, so the datagrams that it holds prove nothing.
    pub(super) fn doubt_backlog(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        if let Some(datagram) = socket.datagram() {
            datagram.steering.doubtful_before =
                (kernel_events(fd, READABLE) & READABLE != 0).then(realtime_nanos);
        }
    }

    /// Gives the kernel the flows that `chosen` picks. What they brought stays in the queue.
    pub(super) fn unsteer(&mut self, id: SocketId, chosen: impl Fn(&Flow) -> bool) {
        let Some(datagram) = self.datagram(id) else { return };
        let (leaving, mut staying): (Vec<_>, Vec<_>) =
            datagram.steering.flows.iter().cloned().partition(chosen);
        if leaving.is_empty() {
            return;
        }
        let _raised = self.host.raise();
        let release = |stack: &mut Self| {
            for flow in &leaving {
                if let Some(port) = Self::port(&mut stack.ports, flow.port) {
                    port.ring.unsteer(&flow.key, id.0);
                }
            }
            stack.drain_rings();
            for flow in &leaving {
                if let Some(port) = Self::port(&mut stack.ports, flow.port) {
                    port.ring.forget(&flow.key, id.0);
                }
            }
        };
        if leaving.iter().any(|flow| flow.shared) {
            self.with_both_delivering(id, |stack, fd| {
                filter::shrink(fd, &mut staying);
                release(stack);
            });
        } else {
            release(self);
        }
        if let Some(datagram) = self.datagram(id) {
            let has_groups = staying.iter().any(|flow| flow.key.local.0.is_multicast());
            datagram.steering = Steering {
                has_groups,
                flows: staying,
                released_at: realtime_nanos(),
                until_look: 0,
                pause: 0,
                ..datagram.steering
            };
        }
        self.settle();
    }

    /// Gives up the flows whose ring or address is gone.
    pub(crate) fn unsteer_stale(&mut self, id: SocketId) {
        let Some(flows) = self.datagram(id).map(|datagram| datagram.steering.flows.clone()) else {
            return;
        };
        let is_stale = |flow: &Flow| {
            let address = flow.key.local.0;
            Self::port(&mut self.ports, flow.port).is_none_or(|port| !port.is_serviceable())
                || !(address.is_multicast()
                    || self
                        .network
                        .as_mut()
                        .is_some_and(|network| network.is_own_address(address, flow.interface)))
        };
        let stale: Vec<_> =
            flows.into_iter().filter(is_stale).map(|flow| (flow.key, flow.port)).collect();
        self.unsteer(id, |flow| stale.contains(&(flow.key, flow.port)));
    }

    /// Another socket now has `port` too, and the kernel may choose it for flows that were steered.
    pub fn reconsider_port(&mut self, port: u16) {
        let now = realtime_nanos();
        for id in self.sockets.ids() {
            if self.datagram(id).is_some_and(|datagram| datagram.options.local.port() == port) {
                self.unsteer(id, |flow| !flow.key.local.0.is_multicast());
                // Asking which of them have a backlog would be a system call for each pair.
                if let Some(datagram) = self.datagram(id) {
                    datagram.steering.doubtful_before = Some(now);
                }
            }
        }
    }
}
