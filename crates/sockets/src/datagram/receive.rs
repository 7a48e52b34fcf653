//! Receiving datagrams from the rings and from the kernel, in the order of their arrival.

use shunt_device::Device;
use shunt_netlink::{Netlink, RouteQuery};
use shunt_ring::{Ip, Packet, UDP_HEADER_LEN};
use shunt_settings::StampClock;
use shunt_sys::{Errno, Result, realtime_nanos};

use super::ancillary::{Context, Wanted};
use super::filter::GroupKey;
use super::groups::Sighting;
use super::order::system_nanos;
use super::overlap::{Stamp, fingerprint};
use super::queue::Arrival;
use super::switch::{Front, stamp_of};
use super::{Datagram, is_group};
use crate::address::Name;
use crate::cmsg::Controls;
use crate::interest::{FAILED, READABLE};
use crate::poll::{Input, Reader};
use crate::rings::RingSlot;
use crate::socket::Path;
use crate::{Details, Direction, Progress, RecvRequest, SocketId, Stack, Transfer};

const MOST_REPLY_ADDRESSES: usize = 4096;

impl Arrival {
    #[inline(always)]
    fn of(packet: &Packet<'_>, len: usize, input: &Input<'_, '_, '_>) -> Self {
        Self {
            source: packet.source,
            destination: packet.destination,
            system_time: packet.frame.system_time,
            polled_at: input.now,
            hardware_time: packet.frame.hardware_time,
            interface: input.interface,
            len: len as u16,
            source_port: packet.source_port,
            port: input.port as u16,
            hop_limit: packet.hop_limit(),
            traffic_class: packet.traffic_class(),
            padding: [0; 12],
        }
    }

    /// Its group, its sender, and what tells it from that sender's others.
    #[inline(always)]
    fn sighting(&self, payload: &[u8]) -> (GroupKey, (Ip, u16), Sighting) {
        let (address, source) = (self.destination, (self.source, self.source_port));
        let copy = Sighting {
            fingerprint: fingerprint(source, address, payload.len(), payload),
            system_time: self.system_time,
            hardware_time: self.hardware_time,
            port: self.port.into(),
        };
        (GroupKey { address, interface: self.interface }, source, copy)
    }
}

impl Datagram {
    /// Takes one packet, and returns the events that the socket gains by it.
    #[inline(always)]
    pub(crate) fn input(
        &mut self,
        id: SocketId,
        packet: &Packet<'_>,
        input: &mut Input<'_, '_, '_>,
        counters: &shunt_stats::Socket,
    ) -> u32 {
        let payload = packet.transport.get(UDP_HEADER_LEN..).unwrap_or_default();
        self.recent_port = input.port;
        match usize::from(packet.frame.segment_size) {
            size if size == 0 || size >= payload.len() => {
                self.input_one(id, packet, payload, input, counters)
            }
            size => self.input_merged(id, packet, payload.chunks(size), input, counters),
        }
    }

    #[cold]
    #[inline(never)]
    fn input_merged<'a>(
        &mut self,
        id: SocketId,
        packet: &Packet<'_>,
        payloads: impl Iterator<Item = &'a [u8]>,
        input: &mut Input<'_, '_, '_>,
        counters: &shunt_stats::Socket,
    ) -> u32 {
        payloads.fold(0, |gained, it| gained | self.input_one(id, packet, it, input, counters))
    }

    #[inline(always)]
    fn input_one(
        &mut self,
        id: SocketId,
        packet: &Packet<'_>,
        payload: &[u8],
        input: &mut Input<'_, '_, '_>,
        counters: &shunt_stats::Socket,
    ) -> u32 {
        if self.groups.is_some() && self.stage_if_in_doubt(id, packet, payload, input) {
            return 0;
        }
        match input.reader.as_deref_mut().filter(|reader| reader.id == id) {
            Some(reader)
                if reader.served.is_none() && self.awaits_a_ring() && !input.tripwire.tripped() =>
            {
                let source = Name {
                    ip: packet.source,
                    scope: input.interface,
                    port: packet.source_port,
                    family: self.options.family,
                };
                reader.served = Some(hand_over(reader.request, payload, source, |_| {}));
                0
            }
            _ => self.enqueue(&Arrival::of(packet, payload.len(), input), payload, counters),
        }
    }

    /// Sets a datagram aside if the kernel may have it too. Deciding that takes its card's clock,
    /// which cannot be read while its frame is.
    #[inline(never)]
    fn stage_if_in_doubt(
        &mut self,
        id: SocketId,
        packet: &Packet<'_>,
        payload: &[u8],
        input: &mut Input<'_, '_, '_>,
    ) -> bool {
        let arrival = Arrival::of(packet, payload.len(), input);
        if self.staged.is_empty() {
            let Some(groups) = self.groups.as_mut().filter(|_| is_group(packet.destination)) else {
                return false;
            };
            let (key, source, copy) = arrival.sighting(payload);
            if groups.accept_simply(key, source, copy) {
                return false;
            }
            input.staged.push(id);
        }
        self.staged.push(&arrival, payload);
        true
    }

    #[inline(never)]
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
        self.queue.push(arrival, payload);
        counters.rx_queue_max_bytes.raise(self.queue.bytes() as u64);
        counters.rx_queue_max_packets.raise(self.queue.len() as u64);
        READABLE
    }

    /// Returns the events that the socket gains. `may_wait` is the time, unless nothing may.
    fn sort_staged(
        &mut self,
        ports: &mut [Option<Box<RingSlot>>],
        counters: &shunt_stats::Socket,
        may_wait: Option<u64>,
    ) -> u32 {
        let (mut staged, limit) = (std::mem::take(&mut self.staged), self.options.receive_buffer);
        let mut gained = 0;
        while let Some((arrival, payload)) = staged.front() {
            // One that finds no room leaves no note, so the kernel's copy can stand in for it.
            let is_in_doubt = is_group(arrival.destination) && self.queue.has_room(limit);
            let mut is_first = true;
            if let Some(groups) = self.groups.as_mut().filter(|_| is_in_doubt) {
                let (key, source, copy) = arrival.sighting(payload);
                let port = Stack::port(ports, copy.port);
                let stamp = port.and_then(|port| stamp_of(&copy, &mut port.ring));
                let stamp = stamp.unwrap_or_else(|| Stamp::Polled(system_nanos(&arrival)));
                let waits = |now| groups.awaits_kernel((key, source), copy, stamp, now);
                if may_wait.is_some_and(waits) && staged.has_room(limit) {
                    break;
                }
                is_first = groups.accept_from_ring(key, source, copy, stamp);
            }
            if is_first {
                gained |= self.enqueue(&arrival, payload, counters);
            }
            staged.pop();
        }
        if !staged.is_empty() {
            self.staged = staged;
        }
        gained
    }

    /// The address that would answer a datagram, as `IP_PKTINFO` gives it.
    fn reply_address(&mut self, arrival: &Arrival, netlink: Option<&mut Netlink>) -> Ip {
        if !(self.options.wanted.reply_address() && is_group(arrival.destination)) {
            return arrival.destination;
        }
        if self.reply_addresses.len() == MOST_REPLY_ADDRESSES {
            self.reply_addresses.clear();
        }
        *self.reply_addresses.entry(arrival.source).or_insert_with(|| {
            let mut own = netlink.is_none().then(Netlink::open).and_then(Result::ok);
            let found = netlink.or(own.as_mut()).and_then(|netlink| {
                let back = RouteQuery::to(arrival.source.canonical());
                let route =
                    netlink.route(&RouteQuery { interface: self.options.bound_device, ..back });
                // With no route back, the kernel offers the interface's first address.
                route.map(|route| route.source).ok().or_else(|| {
                    netlink.addresses(arrival.interface).ok()?.into_iter().find(|it| it.is_ipv4())
                })
            });
            found.map_or(Ip::v4([0; 4]), Ip::from)
        })
    }

    /// The destination and the details of the next queued datagram, if it is `len` bytes long.
    pub(crate) fn describe_next(&self, len: usize) -> Option<(Ip, Details)> {
        let (arrival, _) =
            self.queue.front().filter(|(arrival, _)| usize::from(arrival.len) == len)?;
        let (system_nanos, waiting) =
            (system_nanos(&arrival), (self.queue.len() - 1, self.queue.bytes() - len));
        Some((arrival.destination, Details { system_nanos, waiting, ..Default::default() }))
    }
}

/// Gives a call its datagram, and returns the call's result.
#[inline(always)]
fn hand_over(
    request: &mut RecvRequest<'_>,
    payload: &[u8],
    source: Name,
    controls: impl FnOnce(&mut Controls<'_>),
) -> usize {
    let (len, room) = (payload.len(), request.pieces.remaining);
    request.put(payload);
    request.put_source(|| Some(source));
    request.put_details(if len > room { libc::MSG_TRUNC } else { 0 }, controls);
    if request.has(libc::MSG_TRUNC) { len } else { len.min(room) }
}

/// When a datagram arrived by the system's clock, and by `clock` if a hardware stamp is wanted.
fn stamps(
    arrival: &Arrival,
    wanted: Wanted,
    device: Option<&mut impl Device>,
    clock: Option<StampClock>,
) -> (u64, Option<u64>) {
    let ticks = arrival.hardware_time;
    let Some(device) = device.filter(|_| ticks != 0) else { return (system_nanos(arrival), None) };
    let converts = arrival.system_time == 0 && wanted.system_stamp();
    let system = converts.then(|| device.system_nanos(ticks)).flatten();
    let hardware = clock.filter(|_| wanted.hardware_stamp()).and_then(|clock| match clock {
        StampClock::Card => device.hardware_nanos(ticks),
        StampClock::System => device.system_nanos(ticks),
    });
    (system.unwrap_or_else(|| system_nanos(arrival)), hardware)
}

impl Stack {
    /// Moves the datagrams that were set aside to their sockets' queues, but for second copies. Some
    /// may wait for the kernel's copy, unless their socket is `hurried`.
    #[cold]
    pub(crate) fn sort_staged(&mut self, hurried: Option<SocketId>) {
        let (mut staged, now) = (std::mem::take(&mut self.staged), realtime_nanos());
        staged.retain(|&id| {
            let Some(socket) = self.sockets.get_mut(id) else { return false };
            let Path::Datagram(datagram) = &mut socket.path else { return false };
            let may_wait = (hurried != Some(id)).then_some(now);
            let gained = datagram.sort_staged(&mut self.ports, &socket.counters, may_wait);
            let is_waiting = !datagram.staged.is_empty();
            if gained != 0 {
                socket.notify(id, gained, &mut self.ready);
            }
            is_waiting
        });
        self.staged = staged;
    }

    #[inline(always)]
    pub(crate) fn receive_datagram(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
    ) -> Progress {
        let Some(datagram) = self.datagram(id) else { return Progress::Kernel };
        if datagram.draining.is_some() {
            return self.receive_draining(id, request);
        }
        if datagram.queue.is_empty() || self.tripwire.tripped() {
            let direct = !request.has(libc::MSG_PEEK);
            let mut reader = Reader { id, request, served: None };
            self.poll_for(Some(&mut reader).filter(|_| direct));
            if let (Some(len), Some(socket)) = (reader.served, self.sockets.get(id)) {
                return socket.done(Direction::Receive, Ok(len));
            }
        }
        self.receive_waiting(id, request)
    }

    /// Receives what is in the socket's queue or the kernel's.
    #[inline(always)]
    fn receive_waiting(&mut self, id: SocketId, request: &mut RecvRequest<'_>) -> Progress {
        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        match socket.datagram() {
            Some(datagram) if datagram.kernel_events != 0 => self.receive_from_either(id, request),
            Some(datagram) if !datagram.queue.is_empty() => self.receive_queued(id, request),
            Some(_) => socket.stalled(Direction::Receive, 0, request.has(libc::MSG_DONTWAIT)),
            None => Progress::Kernel,
        }
    }

    /// Serves a draining socket a call that would otherwise be the kernel's. UDP ignores the flags
    /// that Shunt does not know, and a datagram that faults is gone.
    #[cold]
    pub(crate) fn receive_unusual_datagram(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
    ) -> Progress {
        if !request.pieces.is_invalid() {
            return self.receive_draining(id, request);
        }
        let (pieces, flags) = (request.pieces, request.flags);
        let Some((valid, faults)) = pieces.valid_start() else { return Progress::Kernel };
        (request.pieces, request.flags) = (valid, flags | libc::MSG_TRUNC);
        let progress = self.receive_draining(id, request);
        (request.pieces, request.flags) = (pieces, flags);
        match progress {
            Progress::Done(Ok(len)) if faults && len > valid.remaining => {
                Progress::Done(Err(Errno::FAULT))
            }
            Progress::Done(_) => progress,
            Progress::Blocked | Progress::Kernel => Progress::Kernel,
        }
    }

    #[cold]
    fn receive_draining(&mut self, id: SocketId, request: &mut RecvRequest<'_>) -> Progress {
        self.poll();
        self.review_draining(id);
        let progress = self.receive_waiting(id, request);
        self.review_draining(id);
        progress
    }

    #[inline(never)]
    fn receive_queued(&mut self, id: SocketId, request: &mut RecvRequest<'_>) -> Progress {
        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        let Path::Datagram(datagram) = &mut socket.path else { return Progress::Kernel };
        let is_peek = request.has(libc::MSG_PEEK);
        if let Some(draining) = datagram.draining.as_mut().filter(|_| !is_peek) {
            draining.claim(&mut datagram.queue);
        }
        let mut context = None;
        if let Some((arrival, _)) =
            datagram.queue.front().filter(|_| !datagram.options.wanted.is_empty())
        {
            let netlink = self.network.as_mut().map(|network| &mut network.netlink);
            let reply_from = datagram.reply_address(&arrival, netlink);
            let device =
                Self::port(&mut self.ports, arrival.port.into()).map(|it| it.ring.device());
            let (options, clock) =
                (&datagram.options, self.host.settings().vma_options.stamp_clock);
            let (system_nanos, hardware_nanos) = stamps(&arrival, options.wanted, device, clock);
            let (interface, local_port) = (arrival.interface, options.local.port());
            context =
                Some(Context { interface, reply_from, local_port, system_nanos, hardware_nanos });
        }
        let Some((arrival, payload)) = datagram.queue.front() else {
            return socket.stalled(Direction::Receive, 0, request.has(libc::MSG_DONTWAIT));
        };
        let options = &datagram.options;
        let source = Name {
            ip: arrival.source,
            scope: arrival.interface,
            port: arrival.source_port,
            family: options.family,
        };
        let len = hand_over(request, payload, source, |controls| {
            context.inspect(|context| options.wanted.fill(controls, &arrival, context));
        });
        if !is_peek {
            datagram.queue.pop();
        }
        let (caught_up, progress) = (datagram.queue.is_empty(), socket.received(request, len));
        if caught_up {
            self.note_caught_up();
        }
        progress
    }

    /// The kernel's socket has a datagram or an error, and the rings may have an older datagram.
    #[cold]
    fn receive_from_either(&mut self, id: SocketId, request: &mut RecvRequest<'_>) -> Progress {
        self.poll_beside_kernel(id);
        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        let fd = socket.fd();
        let Some(datagram) = socket.datagram() else { return Progress::Kernel };
        if request.follows_others && datagram.kernel_events & FAILED != 0 {
            return Progress::Done(Err(Errno::AGAIN));
        }
        datagram.parked().inspect(|parked| parked.lock_kernel_queue());
        let result = self.receive_from_kernel_if_next(id, request);
        self.datagram(id).and_then(|it| it.parked()).inspect(|parked| parked.unlock_kernel_queue());
        let progress = match (result, self.sockets.get_mut(id)) {
            (_, None) => return Progress::Kernel,
            (Err(Errno::AGAIN), _) => self.receive_queued(id, request),
            (_, Some(socket)) => {
                socket.count_kernel(Direction::Receive, result, request.is_traffic().into());
                Progress::Done(result)
            }
        };
        if let Some(datagram) = self.datagram(id) {
            datagram.recheck_kernel(fd);
            datagram.drop_second_copies_quietly(fd);
        }
        if !self.staged.is_empty() {
            self.sort_staged(None);
        }
        self.extend_filter(id);
        if result != Err(Errno::AGAIN) {
            self.note_kernel_message(id);
        }
        progress
    }

    /// Any of its peeks may be the one that is told of an error.
    fn receive_from_kernel_if_next(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
    ) -> Result<usize> {
        let socket = self.sockets.get_mut(id).ok_or(Errno::AGAIN)?;
        let fd = socket.fd();
        let datagram = socket.datagram().ok_or(Errno::AGAIN)?;
        let front = datagram.drop_second_copies(fd)?;
        // A datagram that arrives from here on has not been looked at.
        if matches!(front, Front::Later)
            || datagram.kernel_events == 0
            || !datagram.kernel_is_next(fd)?
        {
            return Err(Errno::AGAIN);
        }
        self.learn_from_kernel(id)?;
        let result = request.receive_from_kernel(fd);
        if let (Front::First(copy), Some(datagram)) = (front, self.datagram(id))
            && let Some(groups) = datagram.groups.as_mut()
            && result.is_ok()
            && request.is_traffic()
        {
            groups.accept_from_kernel(&copy);
        }
        result
    }

    /// The length of the next datagram, if a ring brought it.
    pub(super) fn next_queued_len(&mut self, id: SocketId) -> Option<u16> {
        self.date_next_datagram(id);
        let fd = self.sockets.get(id)?.fd();
        let datagram = self.datagram(id)?;
        // An error is not a datagram, and a peek would consume it.
        let kernel_first =
            datagram.kernel_events == READABLE && datagram.kernel_is_next(fd) == Ok(true);
        datagram.queue.front().filter(|_| !kernel_first).map(|(arrival, _)| arrival.len)
    }
}
