//! A device, its flow table and its counters.

use std::io;
use std::net::IpAddr;

use shunt_backend::Backend;
use shunt_device::{
    Checksum, Delivery, Device, Doorbell, FlowKey, Frame, Kept, Payload, Received, SendError,
};
use shunt_netlink::Link;
use shunt_stats::{Capture, Direction, Publisher, Slot};
use shunt_sys::{keeping_errno, realtime_nanos};
use smallvec::SmallVec;

use crate::address::is_martian;
use crate::flows::{Flow, Flows, NOBODY};
use crate::groups::{self, Groups};
use crate::packet::Flaw;
use crate::reassembly::{self, Reassembly};
use crate::{Ip, Packet};

/// What becomes of a frame that a [`Receiver`] has been shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The receiver is done with it.
    Consume,
    /// The receiver keeps its buffer. It must have asked [`Ring::can_keep`].
    Keep,
    /// It stays the ring's next frame.
    Leave,
}

/// The result of [`Ring::receive`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// A frame was consumed or kept.
    Taken,
    /// None has arrived.
    Nothing,
    /// There is one, and it is still there.
    Left,
}

/// What a ring does with what it receives.
pub trait Receiver {
    /// Whether it consumes every frame. If not, it is shown only ordinary packets that have one
    /// owner, and the rest are left.
    const TAKES_ALL: bool = true;

    /// A packet of a flow that `owner` steered.
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) -> Fate;

    /// The buffer of the packet whose fate was [`Fate::Keep`].
    fn keep(&mut self, _buffer: Kept) {}

    /// An IP packet that the device took but that belongs to the kernel. Its transport checksum is
    /// right or unfinished, and if `segment_size` is not 0 it holds several payloads of that size.
    fn stray(&mut self, _ip: &[u8], _segment_size: u16) {}
}

/// One send queue and one receive queue on an interface, and the flows steered to them.
pub struct Ring {
    device: Backend,
    flows: Flows,
    groups: Groups,
    reassembly: Reassembly,
    link: Link,
    own_addresses: Vec<Ip>,
    counters: Slot<shunt_stats::Ring>,
    capture: Capture,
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

    /// Queues a frame. It leaves `errno` alone.
    #[inline(always)]
    pub fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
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

    /// Whether no frame has arrived.
    #[inline(always)]
    pub fn is_empty(&mut self) -> bool {
        self.device.peek().is_none()
    }

    /// Whether a receiver could keep the next frame's buffer.
    #[inline]
    pub fn can_keep(&mut self) -> bool {
        keeping_errno(|| self.device.can_keep())
    }

    /// Shows the next frame to `receiver`, and then consumes it, lends it or leaves it.
    #[inline(always)]
    pub fn receive<R: Receiver>(&mut self, receiver: &mut R) -> Polled {
        let mut device = Consuming { device: &mut self.device, is_armed: false };
        let Some(frame) = device.device.peek() else { return Polled::Nothing };
        device.is_armed = R::TAKES_ALL;
        let (counters, len) = (&*self.counters, frame.bytes.len() as u64);
        let is_welcome = |flow: &Flow, packet: &Packet<'_>| {
            !flow.any_source
                || !is_martian(packet.source(), &self.own_addresses)
                    && (flow.delivery == Delivery::Exclusive || is_multicast(&frame))
        };
        let mut fragment = None;
        let fate = match self.flows.predict(&frame) {
            Some((flow, packet))
                if !(R::TAKES_ALL && flow.sole_owner == NOBODY)
                    && !(flow.any_source && packet.has_mapped_address())
                    && is_welcome(flow, &packet)
                    && !self.capture.wanted() =>
            {
                receiver.deliver(flow.sole_owner, &packet)
            }
            _ if !R::TAKES_ALL => Fate::Leave,
            _ => {
                if self.capture.wanted() {
                    self.capture.record(Direction::In, &self.link.name, &[frame.bytes]);
                }
                match Packet::parse(&frame).map(|packet| (self.flows.find(&packet), packet)) {
                    Ok((Some(flow), packet)) if is_welcome(flow, &packet) => {
                        flow.owners.iter().for_each(|&owner| _ = receiver.deliver(owner, &packet))
                    }
                    Ok((Some(_), packet)) => counters
                        .drops_martian
                        .add(is_martian(packet.source(), &self.own_addresses).into()),
                    // The kernel got its own copy of a multicast packet. A card brings a shared
                    // group's other ports too, which is no loss.
                    Ok((None, packet)) if packet.destination().canonical().is_multicast() => {
                        let is_shared =
                            self.groups.delivery(packet.destination()) == Some(Delivery::Shared);
                        counters.drops_no_socket.add((!is_shared).into())
                    }
                    Ok((None, packet)) => receiver.stray(packet.ip, frame.segment_size),
                    // A copy frees the device, which may have to tell the frame's time.
                    Err(Flaw::Fragment(ip)) => fragment = Some(frame.with_bytes(ip.to_vec())),
                    Err(flaw) => count_flaw(counters, flaw),
                }
                Fate::Consume
            }
        };
        device.is_armed = false;
        match fate {
            Fate::Consume => device.device.consume(),
            Fate::Keep => device.device.keep().into_iter().for_each(|buffer| receiver.keep(buffer)),
            Fate::Leave => return Polled::Left,
        }
        drop(device);
        counters.rx_packets.add(1);
        counters.rx_bytes.add(len);
        if let Some(fragment) = fragment {
            self.take_fragment(&fragment.bytes, fragment.with_bytes(&[]), receiver);
        }
        Polled::Taken
    }

    /// `frame` has the fragment's arrival times.
    #[cold]
    #[inline(never)]
    fn take_fragment(&mut self, ip: &[u8], frame: Received<'_>, receiver: &mut impl Receiver) {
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
            Ok(packet) if is_martian(packet.source(), &self.own_addresses) => {
                self.counters.drops_martian.add(1)
            }
            Ok(packet) => {
                let owners = self.flows.find(&packet).map_or(&[][..], |flow| &flow.owners);
                owners.iter().for_each(|&owner| _ = receiver.deliver(owner, &packet));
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
struct Consuming<'a> {
    device: &'a mut Backend,
    is_armed: bool,
}

impl Drop for Consuming<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_armed {
            self.device.consume();
        }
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
