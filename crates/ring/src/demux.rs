//! Finding whose a received frame is, and giving it to them.

use shunt_device::{Checksum, Delivery, Device, Kept, Received};
use shunt_netlink::Link;
use shunt_stats::{Capture, Direction, Publisher, Slot};
use shunt_sys::realtime_nanos;

use crate::address::OwnAddresses;
use crate::flows::{Flow, Flows, NOBODY};
use crate::groups::Groups;
use crate::reassembly::{self, Reassembly};
use crate::{Flaw, Packet};

/// What becomes of a frame that a [`Receiver`] has been shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The receiver is done with it.
    Consume,
    /// The receiver keeps its buffer. It must have asked [`Device::can_keep`].
    Keep,
    /// It stays the ring's next frame.
    Leave,
}

/// The result of [`Ring::receive`](crate::Ring::receive).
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

/// All of a ring but its device.
pub(crate) struct Demux {
    pub(crate) flows: Flows,
    pub(crate) groups: Groups,
    pub(crate) reassembly: Reassembly,
    /// The device has been asked for the fragments of some unicast flow.
    pub(crate) joins_unicast: bool,
    pub(crate) link: Link,
    pub(crate) own_addresses: OwnAddresses,
    pub(crate) counters: Slot<shunt_stats::Ring>,
    pub(crate) capture: Capture,
}

impl Demux {
    pub(crate) fn new(link: Link, whole_groups: bool, publisher: &Publisher) -> Self {
        let (counters, capture) = (publisher.ring(), publisher.capture());
        counters.interface.set(&link.name);
        let (flows, reassembly, own_addresses) = Default::default();
        let groups = Groups::new(whole_groups);
        Self {
            flows,
            groups,
            reassembly,
            joins_unicast: false,
            link,
            own_addresses,
            counters,
            capture,
        }
    }

    #[inline(always)]
    pub(crate) fn receive<R: Receiver>(
        &mut self,
        device: &mut (impl Device + ?Sized),
        receiver: &mut R,
    ) -> Polled {
        let mut guard = Consuming { device, is_armed: false };
        let Some(frame) = guard.device.peek() else { return Polled::Nothing };
        guard.is_armed = R::TAKES_ALL;
        let (len, mut fragment) = (frame.bytes.len() as u64, None);
        // The flow that the tag names needs one comparison with its signature, and no parsing.
        let fate = if frame.checksum != Checksum::Unverified
            && let Some(flow) = self.flows.likely(frame.tag)
            && let Some(packet) = flow.signature.recognise(frame)
            && !(R::TAKES_ALL && flow.sole_owner == NOBODY)
            && (!flow.any_source
                || !packet.has_mapped_address() && is_welcome(flow, &packet, &self.own_addresses))
            && !self.capture.wanted()
        {
            flow.is_active.set(true);
            receiver.deliver(flow.sole_owner, &packet)
        } else if R::TAKES_ALL {
            // A copy frees the device, which may have to tell a fragment's time.
            fragment = self.examine(&{ frame }, receiver).map(|ip| frame.with_bytes(ip.to_vec()));
            Fate::Consume
        } else {
            Fate::Leave
        };
        guard.is_armed = false;
        match fate {
            Fate::Consume => guard.device.consume(),
            Fate::Keep => guard.device.keep().into_iter().for_each(|buffer| receiver.keep(buffer)),
            Fate::Leave => return Polled::Left,
        }
        let counters = &*self.counters;
        counters.rx_packets.add(1);
        counters.rx_bytes.add(len);
        if let Some(fragment) = fragment {
            self.take_fragment(guard.device, &fragment.bytes, fragment.with_bytes(&[]), receiver);
        }
        Polled::Taken
    }

    /// Parses and delivers any frame, except that it returns an IP fragment.
    #[inline(never)]
    fn examine<'f>(
        &mut self,
        frame: &Received<'f>,
        receiver: &mut impl Receiver,
    ) -> Option<&'f [u8]> {
        if self.capture.wanted() {
            self.capture.record(Direction::In, &self.link.name, &[frame.bytes]);
        }
        self.deliver(frame, receiver)
    }

    #[inline(always)]
    pub(crate) fn deliver<'f>(
        &mut self,
        frame: &Received<'f>,
        receiver: &mut impl Receiver,
    ) -> Option<&'f [u8]> {
        match Packet::parse(frame).map(|packet| (self.flows.find(&packet), packet)) {
            Ok((Some(flow), packet))
                if !flow.any_source || is_welcome(flow, &packet, &self.own_addresses) =>
            {
                flow.is_active.set(true);
                flow.owners.iter().for_each(|&owner| _ = receiver.deliver(owner, &packet))
            }
            Ok((Some(_), packet)) => self
                .counters
                .drops_martian
                .add(self.own_addresses.is_martian(packet.source()).into()),
            // The kernel got its own copy of a multicast packet. A card brings a shared group's
            // other ports too, which is no loss.
            Ok((None, packet)) if packet.destination().canonical().is_multicast() => {
                let is_shared =
                    self.groups.delivery(packet.destination()) == Some(Delivery::Shared);
                self.counters.drops_no_socket.add((!is_shared).into())
            }
            Ok((None, packet)) => receiver.stray(packet.ip, frame.segment_size),
            Err(Flaw::Fragment(ip)) => return Some(ip),
            Err(flaw) => count_flaw(&self.counters, flaw),
        }
        None
    }

    /// `frame` has the fragment's arrival times.
    #[cold]
    #[inline(never)]
    fn take_fragment(
        &mut self,
        device: &mut (impl Device + ?Sized),
        ip: &[u8],
        frame: Received<'_>,
        receiver: &mut impl Receiver,
    ) {
        let group = reassembly::destination(ip).filter(|it| it.canonical().is_multicast());
        match group.map(|group| self.groups.delivery(group)) {
            Some(Some(Delivery::Shared)) => {}
            // It came while the group was shared, so the kernel got its own copy.
            Some(None) => return,
            // The device may have mistaken it for a part of an earlier datagram with the same
            // identification. Whichever of the ring and the kernel gets the first fragment joins it.
            None if self.joins_unicast && self.reassembly.lacks_start_of(ip) => {
                receiver.stray(ip, 0)
            }
            None if self.joins_unicast => {}
            Some(Some(Delivery::Exclusive)) | None => return receiver.stray(ip, 0),
        }
        // The time of arrival counts, because the process may have been stopped since.
        let arrival = match frame.system_time {
            0 => device.system_nanos(frame.hardware_time).unwrap_or_else(realtime_nanos),
            time => time,
        };
        let Some(whole) = self.reassembly.add(ip, arrival) else { return };
        let frame = Received { bytes: &whole, checksum: Checksum::Unverified, ..frame };
        if group.is_none() {
            self.deliver(&frame, receiver);
            return;
        }
        match Packet::parse(&frame) {
            Ok(packet) if self.own_addresses.is_martian(packet.source()) => {
                self.counters.drops_martian.add(1)
            }
            Ok(packet) => {
                let owners = self.flows.find(&packet).map_or(&[][..], |flow| &flow.owners);
                owners.iter().for_each(|&owner| _ = receiver.deliver(owner, &packet));
            }
            Err(flaw) => count_flaw(&self.counters, flaw),
        }
    }
}

/// Consumes a frame when it drops, so that a frame whose handling panics is not met again.
struct Consuming<'a, D: Device + ?Sized> {
    device: &'a mut D,
    is_armed: bool,
}

impl<D: Device + ?Sized> Drop for Consuming<'_, D> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_armed {
            self.device.consume();
        }
    }
}

/// Whether a flow that takes any source takes this packet. A shared one takes only frames for a
/// group's Ethernet address.
#[inline(always)]
fn is_welcome(flow: &Flow, packet: &Packet<'_>, own_addresses: &OwnAddresses) -> bool {
    let is_martian = match packet.ipv6 {
        true => own_addresses.is_martian(packet.source()),
        false => own_addresses.is_martian_v4(packet.source().v4_octets()),
    };
    let is_multicast = || packet.frame.bytes.first().is_some_and(|first| first & 1 != 0);
    !is_martian && (flow.delivery == Delivery::Exclusive || is_multicast())
}

#[cold]
fn count_flaw(counters: &shunt_stats::Ring, flaw: Flaw<'_>) {
    match flaw {
        Flaw::Checksum => counters.drops_checksum.add(1),
        Flaw::Malformed | Flaw::Fragment(_) => counters.drops_malformed.add(1),
        Flaw::OtherProtocol => {}
    }
}
