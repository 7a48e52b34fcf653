//! A device, its flow table and its counters.

use std::io;
use std::net::IpAddr;

use shunt_backend::Backend;
use shunt_device::{
    Checksum, Delivery, Device, Doorbell, FlowKey, Frame, Payload, Received, SendError,
};
use shunt_netlink::Link;
use shunt_stats::{Capture, Direction, Publisher, Slot};
use shunt_sys::{keeping_errno, realtime_nanos};
use smallvec::SmallVec;

use crate::address::is_martian;
use crate::flows::Flows;
use crate::groups::{self, Groups};
use crate::packet::Flaw;
use crate::reassembly::{self, Reassembly};
use crate::{Ip, Packet};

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
    groups: Groups,
    reassembly: Reassembly,
    link: Link,
    pub(crate) own_addresses: Vec<Ip>,
    pub(crate) counters: Slot<shunt_stats::Ring>,
    pub(crate) capture: Capture,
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
            groups: Groups::default(),
            reassembly: Reassembly::default(),
            link,
            own_addresses: Vec::new(),
            counters,
            capture,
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

    /// Has the device hold as many unread datagrams as the kernel would in socket buffers of `bytes`.
    ///
    /// If it is a card whose queue is too short, returns the depth to give [`Backend::open_deeper`].
    pub fn hold_backlog(&mut self, bytes: usize) -> Option<u32> {
        self.device.hold_backlog(bytes);
        self.device.missing_depth(bytes)
    }

    /// Has `owner` receive a flow. Only a multicast flow can be shared, or have several owners.
    ///
    /// A new flow of a group that has shared ones is shared too. One that asks to be shared while
    /// the group has exclusive ones is refused.
    pub fn steer(&mut self, flow: &FlowKey, delivery: Delivery, owner: u32) -> io::Result<()> {
        let is_multicast = flow.local.0.is_multicast();
        let steered = match self.flows.delivery(flow) {
            Some(_) if !is_multicast => return Err(io::ErrorKind::AlreadyExists.into()),
            Some(delivery) => {
                self.flows.add(flow, delivery, owner);
                Ok(())
            }
            None if is_multicast => {
                let delivery = self.groups.delivery_for(flow, delivery)?;
                let tag = self.flows.add(flow, delivery, owner);
                self.groups.add(&mut self.device, flow, delivery, tag)
            }
            None => {
                let tag = self.flows.add(flow, delivery, owner);
                self.device.steer(flow, delivery, tag)
            }
        };
        steered.inspect_err(|_| self.flows.remove(flow, owner))
    }

    /// How a flow is steered, which the first owner in its group chose.
    pub fn delivery(&self, flow: &FlowKey) -> Option<Delivery> {
        self.flows.delivery(flow)
    }

    /// Gives the kernel an exclusive flow that only `owner` has. Packets that the device took
    /// earlier still reach `owner` until [`forget`](Self::forget), as do all of a shared flow's.
    pub fn unsteer(&mut self, flow: &FlowKey, owner: u32) {
        if self.flows.owners(flow) == [owner] && self.delivery(flow) == Some(Delivery::Exclusive) {
            groups::remove_rule(&mut self.device, flow);
        }
    }

    /// Ends `owner`'s part in a flow.
    pub fn forget(&mut self, flow: &FlowKey, owner: u32) {
        if self.flows.owners(flow) == [owner] && self.groups.remove(&mut self.device, flow) {
            self.reassembly.forget(flow.local.0.into());
        }
        self.flows.remove(flow, owner);
    }

    /// Queues a frame for the next [`flush`](Self::flush).
    #[inline(always)]
    pub fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        self.transmit(frame, Doorbell::Later)
    }

    /// Sends a frame and rings the doorbell. Returns false if the device refuses it.
    #[inline(always)]
    pub fn send_now(&mut self, frame: &Frame<'_>) -> bool {
        self.transmit(frame, Doorbell::Now).is_ok()
    }

    #[inline(always)]
    fn transmit(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        self.device.send(frame, doorbell)?;
        if !frame.dummy {
            let counters = &*self.counters;
            counters.tx_packets.add(1);
            counters.tx_bytes.add(frame.total_len() as u64);
            if self.capture.wanted() {
                self.capture_sent(frame.headers, frame.payload);
            }
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn capture_sent(&self, headers: &[u8], payload: Payload<'_>) {
        keeping_errno(|| {
            let mut pieces = SmallVec::<[_; 4]>::from_slice(&[headers]);
            payload.for_each(|piece| pieces.push(piece));
            self.capture.record(Direction::Out, &self.link.name, &pieces);
        });
    }

    /// Rings the doorbell.
    #[inline(always)]
    pub fn flush(&mut self) {
        self.device.flush();
    }

    /// Passes one frame to `receiver`. Returns false if none has arrived.
    #[inline(always)]
    pub fn receive(&mut self, receiver: &mut impl Receiver) -> bool {
        let device = Consuming(&mut self.device);
        let Some(frame) = device.0.peek() else {
            std::mem::forget(device);
            return false;
        };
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
                Some(flow) if flow.delivery == Delivery::Shared && !is_multicast(&frame) => {}
                Some(flow) => {
                    flow.owners.iter().for_each(|&owner| receiver.deliver(owner, &packet))
                }
                // The kernel got its own copy of a multicast packet.
                None if packet.destination.canonical().is_multicast() => {
                    // A card brings a shared group's other ports too, which is no loss.
                    if self.groups.delivery(packet.destination) != Some(Delivery::Shared) {
                        counters.drops_no_socket.add(1)
                    }
                }
                None => receiver.stray(packet.ip, frame.segment_size),
            },
            Err(Flaw::Fragment(ip)) => {
                // A copy frees the device, which may have to tell the frame's time.
                let (ip, frame) = (ip.to_vec(), Received { bytes: &[], ..frame });
                drop(device);
                self.take_fragment(&ip, frame, receiver);
            }
            Err(flaw) => count_flaw(counters, flaw),
        }
        true
    }

    /// `frame` has the fragment's arrival times.
    #[cold]
    #[inline(never)]
    fn take_fragment(&mut self, ip: &[u8], frame: Received<'_>, receiver: &mut dyn Receiver) {
        let group = reassembly::destination(ip).filter(|it| it.canonical().is_multicast());
        match group.map(|group| self.groups.delivery(group)) {
            Some(Some(Delivery::Shared)) => {}
            // It came while the group was shared, so the kernel got its own copy.
            Some(None) => return,
            Some(Some(Delivery::Exclusive)) | None => return receiver.stray(ip, 0),
        }
        // The time of arrival counts, because the process may have been stopped since.
        let arrival = match frame.system_time {
            0 => self.device.system_nanos(frame.hardware_time).unwrap_or_else(realtime_nanos),
            time => time,
        };
        let Some(whole) = self.reassembly.add(ip, arrival) else { return };
        let frame = Received { bytes: &whole, checksum: Checksum::Unverified, ..frame };
        match Packet::parse(&frame) {
            Ok(packet) if is_martian(packet.source, &self.own_addresses) => {
                self.counters.drops_martian.add(1)
            }
            Ok(packet) => {
                let owners = self.flows.find(&packet).map_or(&[][..], |flow| &flow.owners);
                owners.iter().for_each(|&owner| receiver.deliver(owner, &packet));
            }
            Err(flaw) => count_flaw(&self.counters, flaw),
        }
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

/// Consumes a frame when it drops, so that a frame whose handling panics is not met again.
struct Consuming<'a>(&'a mut Backend);

impl Drop for Consuming<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.consume();
    }
}

/// Whether its Ethernet destination is a group's. No device takes a broadcast.
#[inline(always)]
fn is_multicast(frame: &Received<'_>) -> bool {
    frame.bytes.first().is_some_and(|first| first & 1 != 0)
}

#[cold]
fn count_flaw(counters: &shunt_stats::Ring, flaw: Flaw<'_>) {
    match flaw {
        Flaw::Checksum => counters.drops_checksum.add(1),
        Flaw::Malformed | Flaw::Fragment(_) => counters.drops_malformed.add(1),
        Flaw::OtherProtocol => {}
    }
}
