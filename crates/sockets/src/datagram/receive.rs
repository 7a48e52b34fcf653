//! Receiving datagrams from the rings and from the kernel, in the order of their arrival.

use shunt_device::Device;
use shunt_ring::{Ip, Packet, UDP_HEADER_LEN};
use shunt_settings::StampClock;
use shunt_sys::Errno;

use super::Datagram;
use super::ancillary::{Context, Wanted};
use super::order::system_nanos;
use super::queue::Arrival;
use crate::address::Name;
use crate::cmsg::Controls;
use crate::interest::{FAILED, READABLE};
use crate::poll::{Input, Reader};
use crate::socket::Path;
use crate::{Details, Direction, Inbox, Progress, SocketId, Stack, Transfer};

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
        if self.steering.has_groups && !self.steering.accepts(packet, input.port) {
            return 0;
        }
        let payload = packet.transport.get(UDP_HEADER_LEN..).unwrap_or_default();
        self.recent_port = input.port;
        match input.reader.as_deref_mut() {
            Some(reader)
                if reader.id == id
                    && reader.served.is_none()
                    && self.awaits_a_ring()
                    && packet.frame.segment_size == 0
                    && !input.tripwire.tripped() =>
            {
                let source = Name {
                    ip: packet.source,
                    scope: input.interface,
                    port: packet.source_port,
                    family: self.options.family,
                };
                reader.served = Some(hand_over(reader.inbox, [payload, &[]], source, |_| {}));
                0
            }
            _ => self.enqueue(packet, payload, input, counters),
        }
    }

    #[inline(never)]
    fn enqueue(
        &mut self,
        packet: &Packet<'_>,
        payload: &[u8],
        input: &Input<'_, '_, '_>,
        counters: &shunt_stats::Socket,
    ) -> u32 {
        let mut push = |payload: &[u8]| {
            if packet.frame.segment_size != 0
                && !self.steering.takes(packet.into(), input.port, payload.len())
            {
                return false;
            }
            let arrival = Arrival {
                source: packet.source,
                destination: packet.destination,
                system_time: packet.frame.system_time,
                polled_at: input.now,
                hardware_time: packet.frame.hardware_time,
                len: payload.len() as u16,
                source_port: packet.source_port,
                port: input.port as u16,
                hop_limit: packet.hop_limit(),
                traffic_class: packet.traffic_class(),
            };
            let queued = self.queue.push(arrival, payload, self.options.receive_buffer);
            if !queued {
                counters.drops_buffer_full.add(1);
                counters.rx_dropped_bytes.add(payload.len() as u64);
            }
            queued
        };
        let queued = match usize::from(packet.frame.segment_size) {
            size if size == 0 || size >= payload.len() => push(payload),
            size => payload.chunks(size).fold(false, |any, piece| push(piece) | any),
        };
        counters.rx_queue_max_bytes.raise(self.queue.bytes() as u64);
        counters.rx_queue_max_packets.raise(self.queue.len() as u64);
        if queued { READABLE } else { 0 }
    }

    /// The destination and the details of the next queued datagram, if it is `len` bytes long.
    pub(crate) fn describe_next(&self, len: usize) -> Option<(Ip, Details)> {
        let (arrival, _) =
            self.queue.front().filter(|(arrival, _)| usize::from(arrival.len) == len)?;
        let (system_nanos, waiting) =
            (system_nanos(arrival), (self.queue.len() - 1, self.queue.bytes() - len));
        Some((arrival.destination, Details { system_nanos, waiting, ..Default::default() }))
    }
}

/// Gives a call its datagram, and returns the call's result.
#[inline(always)]
fn hand_over(
    inbox: &mut Inbox<'_>,
    payload: [&[u8]; 2],
    source: Name,
    controls: impl FnOnce(&mut Controls<'_>),
) -> usize {
    let (len, room) = (payload[0].len() + payload[1].len(), inbox.pieces.remaining);
    payload.into_iter().for_each(|piece| inbox.put(piece));
    inbox.put_source(|| Some(source));
    inbox.put_details(if len > room { libc::MSG_TRUNC } else { 0 }, controls);
    if inbox.has(libc::MSG_TRUNC) { len } else { len.min(room) }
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
    #[inline(always)]
    pub(crate) fn receive_datagram(&mut self, id: SocketId, inbox: &mut Inbox<'_>) -> Progress {
        if self.datagram(id).is_some_and(|datagram| datagram.queue.is_empty())
            || self.tripwire.tripped()
        {
            let direct = !inbox.has(libc::MSG_PEEK);
            let mut reader = Reader { id, inbox, served: None };
            self.poll_for(Some(&mut reader).filter(|_| direct));
            if let (Some(len), Some(socket)) = (reader.served, self.sockets.get(id)) {
                return socket.done(Direction::Receive, Ok(len));
            }
        }
        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        match socket.datagram() {
            Some(datagram) if datagram.kernel_events != 0 => self.receive_from_either(id, inbox),
            Some(datagram) if !datagram.queue.is_empty() => self.receive_queued(id, inbox),
            Some(_) => socket.stalled(Direction::Receive, 0, inbox.has(libc::MSG_DONTWAIT)),
            None => Progress::Kernel,
        }
    }

    #[inline(never)]
    fn receive_queued(&mut self, id: SocketId, inbox: &mut Inbox<'_>) -> Progress {
        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        let Path::Datagram(datagram) = &mut socket.path else { return Progress::Kernel };
        let Some((arrival, payload)) = datagram.queue.front() else {
            return socket.stalled(Direction::Receive, 0, inbox.has(libc::MSG_DONTWAIT));
        };
        let (options, port) = (&datagram.options, Self::port(&mut self.ports, arrival.port.into()));
        let interface = port.as_ref().map_or(0, |port| port.ring.link().index);
        let source = Name {
            ip: arrival.source,
            scope: interface,
            port: arrival.source_port,
            family: options.family,
        };
        let len = hand_over(inbox, payload, source, |controls| {
            if !options.wanted.is_empty() {
                let device = port.map(|port| port.ring.device());
                let clock = self.host.settings().habits.stamp_clock;
                let (system_nanos, hardware_nanos) = stamps(arrival, options.wanted, device, clock);
                let context = Context {
                    interface,
                    reply_from: datagram.steering.reply_from(arrival),
                    local_port: options.local.port(),
                    system_nanos,
                    hardware_nanos,
                };
                options.wanted.fill(controls, arrival, &context);
            }
        });
        if !inbox.has(libc::MSG_PEEK) {
            datagram.queue.pop();
        }
        let (caught_up, progress) = (datagram.queue.is_empty(), socket.received(inbox, len));
        if caught_up {
            self.note_caught_up();
        }
        progress
    }

    /// The kernel's socket has a datagram or an error, and the rings may have an older datagram.
    #[cold]
    fn receive_from_either(&mut self, id: SocketId, inbox: &mut Inbox<'_>) -> Progress {
        self.poll_beside_kernel(id);
        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        let fd = socket.fd();
        let Some(datagram) = socket.datagram() else { return Progress::Kernel };
        if inbox.follows_others && datagram.kernel_events & FAILED != 0 {
            return Progress::Done(Err(Errno::AGAIN));
        }
        // Any peek may be the one that is told of an error.
        let result = datagram.kernel_is_next(fd).and_then(|kernel_is_next| {
            if !kernel_is_next {
                return Err(Errno::AGAIN);
            }
            self.learn_from_kernel(id)?;
            inbox.receive_from_kernel(fd)
        });
        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        socket.datagram().into_iter().for_each(|datagram| datagram.recheck_kernel(fd));
        if result == Err(Errno::AGAIN) {
            return self.receive_queued(id, inbox);
        }
        socket.count_kernel(Direction::Receive, result, inbox.is_traffic().into());
        self.note_kernel_message(id);
        Progress::Done(result)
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
