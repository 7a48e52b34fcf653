//! A device, its flow table and its counters.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use shunt_device::{Delivery, Device, FlowKey, Frame, SendError};
use shunt_netlink::Link;
use shunt_stats::{Capture, Direction, Publisher, Slot};
use shunt_sys::keeping_errno;

use crate::address::is_martian;
use crate::flows::Flows;
use crate::headers::frame_of;
use crate::lending::Spares;
use crate::packet::Flaw;
use crate::{Backend, Ip, Packet};

/// What a ring does with what it receives.
pub trait Receiver {
    /// A packet of a flow that `owner` steered.
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>);

    /// An IP packet that the device took but that belongs to the kernel. Its transport checksum is
    /// right or unfinished, and if `segment_size` is not 0 it holds several payloads of that size.
    fn stray(&mut self, ip: &[u8], segment_size: u16);
}

/// One send queue and one receive queue on an interface, and the flows steered to them.
pub struct Ring {
    pub(crate) device: Backend,
    pub(crate) flows: Flows,
    link: Link,
    pub(crate) own_addresses: Vec<Ip>,
    pub(crate) counters: Slot<shunt_stats::Ring>,
    pub(crate) capture: Capture,
    /// `Some(None)` if there can be none. They must drop after the device, which writes to them.
    pub(crate) spares: Option<Option<Arc<Spares>>>,
}

impl Ring {
    /// Puts `device`, which is open on `link`, to work.
    pub fn new(device: Backend, link: Link, publisher: &Publisher) -> Self {
        let counters = publisher.ring();
        counters.interface.set(&link.name);
        counters.device.set(device.kind().name());
        let capture = publisher.capture();
        let ring = Self {
            device,
            flows: Flows::default(),
            link,
            own_addresses: Vec::new(),
            counters,
            capture,
            spares: None,
        };
        ring.publish_counters();
        ring
    }

    /// The interface, as it was when the device opened.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Shows in `shunt stats` why the device is not the one that was wanted.
    pub fn explain_fallback(&self, reason: &str) {
        self.counters.fallback.set(reason);
    }

    /// Its published counters.
    pub fn counters(&self) -> &Slot<shunt_stats::Ring> {
        &self.counters
    }

    /// The device, for everything but frames and flows.
    #[inline]
    pub fn device(&mut self) -> &mut Backend {
        &mut self.device
    }

    /// Tells the ring the interface's addresses, from which no packet can truly come.
    pub fn set_own_addresses(&mut self, addresses: &[IpAddr]) {
        self.own_addresses = addresses.iter().copied().map(Ip::from).collect();
    }

    /// Whether the interface has this address.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.own_addresses.contains(&address.into())
    }

    /// Whether no flow is steered here.
    pub fn is_unused(&self) -> bool {
        self.flows.is_empty()
    }

    /// Has `owner` receive a flow. Only a multicast flow can have several owners.
    pub fn steer(&mut self, flow: &FlowKey, delivery: Delivery, owner: u32) -> io::Result<()> {
        let first = self.flows.owners(flow).is_empty();
        if !first && !flow.local.0.is_multicast() {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let tag = self.flows.add(flow, delivery, owner);
        let steered = if first { self.device.steer(flow, delivery, tag) } else { Ok(()) };
        steered.inspect_err(|_| self.flows.remove(flow, owner))
    }

    /// How a flow is steered, which its first owner chose.
    pub fn delivery(&self, flow: &FlowKey) -> Option<Delivery> {
        self.flows.delivery(flow)
    }

    /// Gives the kernel a flow that only `owner` has. Packets that the device took earlier still
    /// reach `owner`, until [`forget`](Self::forget).
    pub fn unsteer(&mut self, flow: &FlowKey, owner: u32) {
        if self.flows.owners(flow) == [owner]
            && let Err(error) = self.device.unsteer(flow)
        {
            tracing::debug!(?flow, %error, "cannot remove a flow rule");
        }
    }

    /// Ends `owner`'s part in a flow.
    pub fn forget(&mut self, flow: &FlowKey, owner: u32) {
        self.flows.remove(flow, owner);
    }

    /// Queues a frame for the next [`flush`](Self::flush).
    #[inline(always)]
    pub fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        self.device.send(frame)?;
        if !frame.dummy {
            self.count_sent(frame.total_len());
            if self.capture.wanted() {
                self.capture.record(
                    Direction::Out,
                    &self.link.name,
                    &[frame.headers, frame.payload[0], frame.payload[1]],
                );
            }
        }
        Ok(())
    }

    /// As [`send`](Self::send) and then [`flush`](Self::flush) for one packet, but quicker, and
    /// leaving `errno` alone. Returns false if the device refuses it.
    #[inline(always)]
    pub fn send_now(&mut self, headers: &[u8], payload: &[u8]) -> bool {
        if let Some(queues) = self.device.hardware_queues()
            && !self.capture.wanted()
            && queues.send_now(headers, payload)
        {
            self.count_sent(headers.len() + payload.len());
            return true;
        }
        self.send_and_flush(headers, payload)
    }

    #[cold]
    #[inline(never)]
    fn send_and_flush(&mut self, headers: &[u8], payload: &[u8]) -> bool {
        let frame = frame_of(headers, payload);
        keeping_errno(|| self.send(&frame).map(|()| self.flush()).is_ok())
    }

    #[inline(always)]
    fn count_sent(&self, len: usize) {
        let counters = &*self.counters;
        counters.tx_packets.add(1);
        counters.tx_bytes.add(len as u64);
    }

    /// Rings the doorbell.
    #[inline(always)]
    pub fn flush(&mut self) {
        self.device.flush();
    }

    /// Passes one frame to `receiver`. Returns false if none has arrived.
    #[inline(always)]
    pub fn receive(&mut self, receiver: &mut impl Receiver) -> bool {
        let Some(frame) = self.device.receive() else { return false };
        let counters = &*self.counters;
        counters.rx_packets.add(1);
        counters.rx_bytes.add(frame.bytes.len() as u64);
        if self.capture.wanted() {
            self.capture.record(Direction::In, &self.link.name, &[frame.bytes]);
        }
        match Packet::parse(&frame) {
            Ok(packet) => match self.flows.find(&packet) {
                Some(flow) if flow.any_source && is_martian(packet.source, &self.own_addresses) => {
                    counters.drops_martian.add(1)
                }
                Some(flow) => {
                    flow.owners.iter().for_each(|&owner| receiver.deliver(owner, &packet))
                }
                // The kernel got its own copy of a multicast packet.
                None if packet.destination.canonical().is_multicast() => {
                    counters.drops_no_socket.add(1)
                }
                None => receiver.stray(packet.ip, frame.segment_size),
            },
            Err(Flaw::Fragment(ip)) => receiver.stray(ip, 0),
            Err(Flaw::Checksum) => counters.drops_checksum.add(1),
            Err(Flaw::Malformed) => counters.drops_malformed.add(1),
        }
        true
    }

    /// Copies the device's counters to where `shunt stats` reads them.
    pub fn publish_counters(&self) {
        let (from, to) = (self.device.counters(), &*self.counters);
        to.send_wqes.set(from.send_wqes);
        to.send_completions.set(from.send_completions);
        to.receive_completions.set(from.receive_completions);
        to.error_completions.set(from.error_completions);
        to.doorbells.set(from.doorbells);
        to.send_full.set(from.send_full);
        to.receive_drops.set(from.receive_drops);
        to.free_buffers.set(from.free_buffers);
        to.total_buffers.set(from.total_buffers);
    }
}
