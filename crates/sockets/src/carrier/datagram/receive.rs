//! Taking datagrams from the rings: to a waiting call, or by way of the socket's queue.

use shunt_netlink::RouteQuery;
use shunt_ring::{Fate, Ip, Packet, UDP_HEADER_LEN};
use shunt_sys::keeping_errno;
use shunt_sys::panics::having_moved;

use super::ancillary;
use super::filter::GroupKey;
use super::groups::Sighting;
use super::merge::{date, system_nanos};
use super::overlap::{Stamp, fingerprint};
use super::queue::Arrival;
use super::steering::stamp_of;
use super::{Datagram, is_group};
use crate::carrier::{Context, Input, Protocol, Sink};
use crate::kernel::Kernel;
use crate::readiness::READABLE;
use crate::request::Name;
use crate::socket::Socket;
use crate::socket::drops::own_drops;
use crate::socket::options::LastStamp;
use crate::{Details, Direction, Progress, RecvRequest, timestamping};

const MOST_REPLY_ADDRESSES: usize = 4096;

impl Arrival {
    #[inline(always)]
    fn of(packet: &Packet<'_>, len: usize, input: &Input<'_>) -> Self {
        Self {
            source: packet.source(),
            destination: packet.destination(),
            system_time: packet.frame.system_time,
            polled_at: input.now,
            hardware_time: packet.frame.hardware_time,
            interface: input.interface,
            len: len as u16,
            source_port: packet.source_port(),
            slot: input.slot as u16,
            hop_limit: packet.hop_limit(),
            traffic_class: packet.traffic_class(),
            segment_size: 0,
            padding: [0; 6],
            drops: 0,
        }
    }

    /// The datagram's group, its sender, and what tells it from that sender's other datagrams.
    #[inline(always)]
    fn sighting(&self, payload: &[u8]) -> (GroupKey, (Ip, u16), Sighting) {
        let (address, source) = (self.destination, (self.source, self.source_port));
        let copy = Sighting {
            fingerprint: fingerprint(source, address, payload.len(), payload),
            system_time: self.system_time,
            hardware_time: self.hardware_time,
            slot: self.slot.into(),
        };
        (GroupKey { address, interface: self.interface }, source, copy)
    }
}

impl Protocol for Datagram {
    #[inline(always)]
    fn input<S: Sink>(
        &mut self,
        socket: &mut Socket,
        packet: &Packet<'_>,
        sink: &mut S,
        input: &mut Input<'_>,
    ) -> Fate {
        let payload = packet.transport.get(UDP_HEADER_LEN..).unwrap_or_default();
        // The kernel may have merged several datagrams of this size.
        let size =
            Some(packet.frame.segment_size.into()).filter(|it| (1..payload.len()).contains(it));
        if S::MAY_QUEUE {
            self.recent_slot = input.slot;
        }
        // The queue is skipped if nothing is ahead on either path, and the sink takes all that is wanted.
        if sink.room().is_some_and(|room| payload.len() <= room)
            && size.is_none()
            && self.awaits_a_ring()
            && (!self.wants_controls() || S::TAKES_CONTROLS)
            && !input.network.has_events()
            && (self.steering.groups().is_none()
                || self.accept_sole_copy(&Arrival::of(packet, payload.len(), input), payload))
        {
            let (scope, family) = (input.interface, self.options.local.family);
            let fate = sink.take(
                payload,
                #[inline(always)]
                || Some(Name { ip: packet.source(), scope, port: packet.source_port(), family }),
            );
            if !S::TAKES_CONTROLS || !self.wants_controls() {
                return fate;
            } else if self.has_controls_in_headers(packet) {
                let (wanted, place) = (self.options.wanted, (scope, packet.destination()));
                sink.put_controls(
                    #[inline(always)]
                    |controls| wanted.fill_for_packet(controls, packet, place),
                );
            } else {
                let arrival = Arrival::of(packet, payload.len(), input);
                self.undescribed = Some(Arrival { drops: own_drops(&socket.counters), ..arrival });
            }
            return fate;
        }
        match size {
            _ if !S::MAY_QUEUE => return Fate::Leave,
            None if self.steering.groups().is_none() => {
                let arrival = Arrival::of(packet, payload.len(), input);
                let gained = self.enqueue(&arrival, payload, &socket.counters);
                socket.notify_of_frame(gained, input.ready);
            }
            // Only this copy needs an address, so the packet can stay in registers.
            _ => self.queue_datagrams(socket, &{ *packet }, (payload, size), input),
        }
        Fate::Consume
    }

    #[inline(always)]
    fn describe(&mut self, socket: &mut Socket, sink: &(impl Sink + Copy), cx: &mut Context) {
        if self.undescribed.is_some() {
            self.put_controls(socket, &mut { *sink }, cx);
        }
    }

    #[inline(always)]
    fn may_leave_for_reader(&mut self, packet: &Packet<'_>, interface: u32) -> bool {
        // A frame that has no time of its own gets that of the poll which takes it.
        if !self.awaits_a_ring() || !self.options.wanted.is_in_headers() {
            return false;
        }
        let Some(groups) = self.steering.groups() else { return true };
        let key = GroupKey { address: packet.destination(), interface };
        !is_group(key.address)
            || groups.would_accept_simply(key, (packet.source(), packet.source_port()))
    }
}

impl Datagram {
    /// The slot of the ring that is likeliest to bring its next datagram.
    #[inline(always)]
    pub(crate) fn recent_slot(&self) -> usize {
        self.recent_slot
    }

    #[inline(always)]
    pub(crate) fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether the next datagram from a ring may go straight to a reader.
    #[inline(always)]
    fn awaits_a_ring(&self) -> bool {
        self.queue.is_empty() && self.kernel_events == 0
    }

    #[inline(always)]
    pub(crate) fn wants_controls(&self) -> bool {
        !self.options.wanted.is_empty()
    }

    /// Whether a datagram's control messages can be made while its frame is being read.
    #[inline(always)]
    fn has_controls_in_headers(&self, packet: &Packet<'_>) -> bool {
        self.options.wanted.is_in_headers() && !is_group(packet.destination())
    }

    /// Accepts a datagram of which the kernel has no copy, unless another is staged before it.
    #[inline(always)]
    fn accept_sole_copy(&mut self, arrival: &Arrival, payload: &[u8]) -> bool {
        let Some(groups) = self.steering.groups() else { return true };
        self.staged.is_empty()
            && (!is_group(arrival.destination) || {
                let (key, source, copy) = arrival.sighting(payload);
                groups.accept_simply(key, source, copy)
            })
    }

    /// Queues a packet's payload, which may be several datagrams of one `size`.
    #[inline(never)]
    fn queue_datagrams(
        &mut self,
        socket: &mut Socket,
        packet: &Packet<'_>,
        (payload, size): (&[u8], Option<usize>),
        input: &mut Input<'_>,
    ) {
        match size.filter(|_| !self.options.wanted.merging()) {
            None => self.queue_datagram(socket, packet, (payload, size.unwrap_or(0) as u16), input),
            Some(size) => payload
                .chunks(size)
                .for_each(|it| self.queue_datagram(socket, packet, (it, 0), input)),
        }
    }

    /// A datagram that the kernel may have too is only staged. Deciding on it takes its card's
    /// clock, which cannot be read while its frame is.
    #[inline(always)]
    fn queue_datagram(
        &mut self,
        socket: &mut Socket,
        packet: &Packet<'_>,
        (payload, segment_size): (&[u8], u16),
        input: &mut Input<'_>,
    ) {
        let arrival = Arrival { segment_size, ..Arrival::of(packet, payload.len(), input) };
        if self.accept_sole_copy(&arrival, payload) {
            let gained = self.enqueue(&arrival, payload, &socket.counters);
            return socket.notify_of_frame(gained, input.ready);
        }
        if self.staged.is_empty() {
            input.timers.add_staged(socket.id());
        }
        self.staged.push(&arrival, payload);
    }

    /// Returns the events that the socket gains.
    #[inline(always)]
    fn enqueue(
        &mut self,
        arrival: &Arrival,
        payload: &[u8],
        counters: &shunt_stats::Socket,
    ) -> u32 {
        if !self.queue.has_room(self.options.receive_buffer) {
            counters.drops_buffer_full.add(1);
            counters.rx_dropped_bytes.add(payload.len() as u64);
            return 0;
        }
        self.queue.push(&Arrival { drops: own_drops(counters), ..*arrival }, payload);
        counters.rx_queue_max_bytes.raise(self.queue.bytes() as u64);
        counters.rx_queue_max_packets.raise(self.queue.len() as u64);
        READABLE
    }

    /// Queues the staged datagrams that are not second copies. If `may_wait` gives the present
    /// time, some may stay to wait for the kernel's copy.
    pub(crate) fn sort_staged(
        &mut self,
        socket: &mut Socket,
        may_wait: Option<u64>,
        cx: &mut Context,
    ) {
        let (mut staged, limit) = (std::mem::take(&mut self.staged), self.options.receive_buffer);
        let mut gained = 0;
        while let Some((arrival, payload)) = staged.front() {
            // One that finds no room leaves no note, so the kernel's copy can stand in for it.
            let is_in_doubt = is_group(arrival.destination) && self.queue.has_room(limit);
            let mut is_first = true;
            if let Some(groups) = self.steering.groups().filter(|_| is_in_doubt) {
                let (key, source, copy) = arrival.sighting(payload);
                let stamp = cx.rings.ring(copy.slot).and_then(|ring| stamp_of(&copy, ring));
                let stamp = stamp.unwrap_or_else(|| Stamp::Polled(system_nanos(&arrival)));
                let waits = |now| groups.awaits_kernel((key, source), copy, stamp, now);
                if may_wait.is_some_and(waits) && staged.has_room(limit) {
                    break;
                }
                is_first = groups.accept_from_ring(key, source, copy, stamp);
            }
            if is_first {
                gained |= self.enqueue(&arrival, payload, &socket.counters);
            }
            staged.pop();
        }
        if !staged.is_empty() {
            self.staged = staged;
            cx.timers.add_staged(socket.id());
        }
        socket.notify(gained, &mut cx.ready);
    }

    #[inline(never)]
    fn put_controls(&mut self, socket: &mut Socket, sink: &mut impl Sink, cx: &mut Context) {
        let Some(arrival) = self.undescribed.take() else { return };
        let len = arrival.len.into();
        let facts = having_moved(
            len,
            #[inline(always)]
            || {
                keeping_errno(
                    #[inline(always)]
                    || self.ancillary_facts(&arrival, socket, cx),
                )
            },
        );
        sink.put_controls(
            #[inline(always)]
            |controls| self.options.wanted.fill(controls, &arrival, &facts),
        );
    }

    /// Gives `sink` the first datagram in the queue, if it fits and the kernel has nothing older.
    #[inline(always)]
    pub(crate) fn take_queued<S: Sink + Copy>(
        &mut self,
        socket: &mut Socket,
        sink: &mut S,
        cx: &mut Context,
    ) -> Option<usize> {
        if self.has_kernel_events()
            || self.is_draining()
            || cx.network.has_events()
            || self.wants_controls() && !S::TAKES_CONTROLS
        {
            return None;
        }
        let (arrival, payload) = self.queue.front()?;
        let (len, family) = (payload.len(), self.options.local.family);
        (len <= sink.room()?).then_some(())?;
        let Arrival { source: ip, interface: scope, source_port: port, .. } = arrival;
        sink.take(
            payload,
            #[inline(always)]
            || Some(Name { ip, scope, port, family }),
        );
        self.queue.pop_known(&arrival);
        if S::TAKES_CONTROLS && self.wants_controls() {
            self.undescribed = Some(arrival);
            self.describe(socket, sink, cx);
        }
        Some(len)
    }

    /// Gives `request` the first datagram in the queue.
    #[inline(never)]
    pub(crate) fn receive_queued(
        &mut self,
        socket: &mut Socket,
        request: &mut RecvRequest<'_>,
        cx: &mut Context,
    ) -> Progress {
        let is_peek = request.has(libc::MSG_PEEK);
        if let Some(draining) = self.draining.as_mut().filter(|_| !is_peek) {
            draining.claim(&mut self.queue);
        }
        let front = (!self.options.wanted.is_empty()).then(|| self.queue.front()).flatten();
        let facts = front.map(|it| it.0).map(|arrival| self.ancillary_facts(&arrival, socket, cx));
        let Some((arrival, payload)) = self.queue.front() else {
            return socket.stalled(Direction::Receive, 0, request.flags);
        };
        let Arrival { source: ip, interface: scope, source_port: port, .. } = arrival;
        let source = Name { ip, scope, port, family: self.options.local.family };
        let len = request.put_datagram(payload, source, |controls| {
            facts.inspect(|facts| self.options.wanted.fill(controls, &arrival, facts));
        });
        if !is_peek {
            self.queue.pop_known(&arrival);
        }
        socket.received(request, len)
    }

    /// What a datagram's control messages need to know, beyond its headers.
    #[inline(always)]
    fn ancillary_facts(
        &mut self,
        arrival: &Arrival,
        socket: &mut Socket,
        cx: &mut Context,
    ) -> ancillary::Context {
        let (wanted, ticks) = (self.options.wanted, arrival.hardware_time);
        let reply_from = match wanted.reply_address() && is_group(arrival.destination) {
            true => self.reply_address(&{ *arrival }, cx.kernel()),
            false => arrival.destination,
        };
        let mut dated = *arrival;
        if wanted.system_stamp() || wanted.last_stamp() {
            date(&mut dated, &mut cx.rings);
        }
        let hardware_nanos = match wanted.hardware_stamp() {
            true => timestamping::hardware_nanos(ticks, arrival.slot.into(), cx),
            false => None,
        };
        let (interface, local_port) = (arrival.interface, self.options.local.port);
        let (system_nanos, drops) = (system_nanos(&dated), socket.drops.before_own(arrival.drops));
        if wanted.last_stamp() {
            socket.options.last_stamp = LastStamp::At(system_nanos);
        }
        ancillary::Context {
            interface,
            reply_from,
            local_port,
            system_nanos,
            hardware_nanos,
            drops,
        }
    }

    /// The address that would answer a group's datagram, as `IP_PKTINFO` gives it.
    #[inline(never)]
    fn reply_address(&mut self, arrival: &Arrival, kernel: &mut dyn Kernel) -> Ip {
        if self.reply_addresses.len() == MOST_REPLY_ADDRESSES {
            self.reply_addresses.clear();
        }
        *self.reply_addresses.entry(arrival.source).or_insert_with(|| {
            let back = RouteQuery::to(arrival.source.canonical());
            let route = kernel.route(&RouteQuery { interface: self.options.bound_device, ..back });
            // With no route back, the kernel offers the interface's first address.
            let first = || kernel.addresses(arrival.interface).into_iter().find(|it| it.is_ipv4());
            route.map(|route| route.source).ok().or_else(first).map_or(Ip::v4([0; 4]), Ip::from)
        })
    }

    /// The destination and the details of the next queued datagram, if it is `len` bytes long.
    pub(crate) fn describe_next(&self, len: usize) -> Option<(Ip, Details)> {
        let (arrival, _) = self.queue.front().filter(|(_, payload)| payload.len() == len)?;
        let waiting = (self.queue.len() - 1, self.queue.bytes() - len);
        let details =
            Details { system_nanos: system_nanos(&arrival), waiting, ..Details::default() };
        Some((arrival.destination, details))
    }
}
