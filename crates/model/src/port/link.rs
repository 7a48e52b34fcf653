//! A kernel interface, made to look like a wire.
//!
//! The kernel hands over what its offloads left: unfinished checksums, and segments merged into
//! frames of up to 64 KB. The link finishes the former and cuts the latter.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustc_hash::FxHashMap;
use shunt_device::{Checksum, Commands, Delivery, Device, FlowKey, Health, Protocol};
use shunt_netdev::{PacketDevice, RawSocket};

use super::Arrival;
use crate::Match;
use crate::config::{FRAME_OVERHEAD, LARGEST_MTU};
use crate::flow::Flow;
use crate::packet::{self, Packet};

/// The packet device's tag does not matter, because the card applies the tags of its own rules.
const ANY_TAG: u32 = 1;
/// The most unwanted frames that one call skips before it returns.
const MOST_SKIPPED: usize = 64;

/// A merged frame that is being cut.
#[derive(Debug)]
struct Cutting {
    packet: Packet,
    size: usize,
    next: usize,
}

pub(super) struct Link {
    pub(super) mtu: usize,
    device: PacketDevice,
    /// The kernel's VLAN interfaces above this one, where a tagged flow can be kept from it.
    vlans: Vec<(u16, PacketDevice)>,
    socket: RawSocket,
    /// How many matches need each flow that a device steers, by VLAN.
    steered: FxHashMap<(Option<u16>, Flow), usize>,
    /// Matches that no device can express. Their frames are copied, and the kernel keeps its own.
    copied: Vec<Match>,
    listening: bool,
    first_fragments: bool,
    /// The frame as the kernel gave it.
    whole: Vec<u8>,
    cutting: Option<Cutting>,
    /// The next frame, or empty if there is none.
    frame: Vec<u8>,
    trusted: bool,
    system_time: u64,
    reported_drops: u64,
}

impl Link {
    pub(super) fn open(config: &shunt_netdev::Config) -> io::Result<Self> {
        let device = open_device(config)?;
        Ok(Self {
            mtu: device.capabilities().mtu.min(LARGEST_MTU),
            device,
            vlans: Vec::new(),
            socket: RawSocket::open(config.ifindex)?,
            steered: FxHashMap::default(),
            copied: Vec::new(),
            listening: false,
            first_fragments: false,
            whole: Vec::with_capacity(1 << 17),
            cutting: None,
            frame: Vec::with_capacity(1 << 17),
            trusted: false,
            system_time: 0,
            reported_drops: 0,
        })
    }

    pub(super) fn add_vlan(&mut self, id: u16, config: &shunt_netdev::Config) -> io::Result<()> {
        self.vlans.push((id, open_device(config)?));
        Ok(())
    }

    /// Also receives first fragments, of which the kernel keeps its own copy.
    pub(super) fn copy_first_fragments(&mut self) -> io::Result<()> {
        (self.listening, self.first_fragments) = (true, true);
        Ok(self.socket.listen()?)
    }

    pub(super) fn transmit(&self, frame: &[u8]) -> bool {
        self.socket.send(frame)
    }

    /// Whether a frame is waiting.
    #[inline]
    pub(super) fn ready(&mut self) -> bool {
        let one_source = !self.listening && self.vlans.is_empty();
        let idle = self.frame.is_empty() && self.cutting.is_none() && one_source;
        (!idle || self.fetch()) && self.prepare()
    }

    #[inline]
    pub(super) fn arrival(&self) -> Arrival<'_> {
        let Self { trusted, system_time, .. } = *self;
        Arrival { bytes: &self.frame, trusted, can_wait: true, system_time, digest: None }
    }

    #[inline]
    pub(super) fn consume(&mut self) {
        self.frame.clear();
    }

    pub(super) fn steer(&mut self, matches: &Match, delivery: Delivery) -> io::Result<()> {
        if let Some((flow, device)) =
            matches.flow.zip(device_of(&mut self.device, &mut self.vlans, matches))
        {
            let key = (matches.vlan.id(), flow.into());
            if !self.steered.contains_key(&key) {
                device.steer(&flow, delivery, ANY_TAG)?;
            }
            *self.steered.entry(key).or_default() += 1;
        } else {
            self.socket.listen()?;
            self.listening = true;
            self.copied.push(*matches);
        }
        Ok(())
    }

    pub(super) fn unsteer(&mut self, matches: &Match) -> io::Result<()> {
        self.copied.retain(|copied| copied != matches);
        let device = device_of(&mut self.device, &mut self.vlans, matches);
        let Some((flow, device)) = matches.flow.zip(device) else { return Ok(()) };
        let key = (matches.vlan.id(), flow.into());
        match self.steered.remove(&key) {
            None => {}
            Some(1) => match device.unsteer(&flow) {
                // A process that holds the keep-alive descriptors has removed the rule already.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed?,
            },
            Some(count) => drop(self.steered.insert(key, count - 1)),
        }
        Ok(())
    }

    /// Whether some rule may still bring in this untagged flow.
    pub(super) fn takes(&self, flow: Flow) -> bool {
        let is_steered = |flow| self.steered.contains_key(&(None, flow));
        is_steered(flow) || is_steered(flow.with_any_source()) || !self.copied.is_empty()
    }

    pub(super) fn hold_backlog(&mut self, bytes: usize) {
        self.device.hold_backlog(bytes);
        self.vlans.iter_mut().for_each(|(_, device)| device.hold_backlog(bytes));
    }

    pub(super) fn take_drops(&mut self) -> u64 {
        let drops = self.devices().map(|device| device.counters().receive_drops).sum();
        drops - std::mem::replace(&mut self.reported_drops, drops)
    }

    pub(super) fn arm(&mut self) -> bool {
        self.frame.is_empty()
            && self.cutting.is_none()
            && self.device.arm()
            && self.vlans.iter_mut().all(|(_, device)| device.arm())
    }

    pub(super) fn wake_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.devices().map(Device::wake_fd).chain([self.socket.as_fd()]).collect()
    }

    pub(super) fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.devices().flat_map(Device::keep_alive_fds).collect()
    }

    pub(super) fn maintain(&mut self, thorough: bool) -> Health {
        if thorough {
            // A link going down leaves an error on the socket, which would keep waking sleepers.
            let _ = rustix::net::sockopt::socket_error(&self.socket);
        }
        self.vlans.iter_mut().for_each(|(_, device)| _ = device.maintain(thorough));
        self.device.maintain(thorough)
    }

    fn devices(&self) -> impl Iterator<Item = &PacketDevice> {
        std::iter::once(&self.device).chain(self.vlans.iter().map(|(_, device)| device))
    }

    /// Takes one frame from the devices, if there is one. A VLAN's frame gets its tag back.
    #[inline]
    fn fetch(&mut self) -> bool {
        let tagged = self.vlans.iter_mut().map(|(id, device)| (Some(*id), device));
        for (vlan, device) in std::iter::once((None, &mut self.device)).chain(tagged) {
            let Some(received) = device.peek() else { continue };
            self.whole.clear();
            self.whole.extend_from_slice(received.bytes);
            if let Some(id) = vlan {
                let at = received.bytes.len().min(12);
                let tag = [packet::VLAN_TYPE, id].map(u16::to_be_bytes);
                self.whole.splice(at..at, tag.into_iter().flatten());
            }
            self.trusted = received.checksum == Checksum::Trusted;
            self.system_time = received.system_time;
            let segment_size = received.segment_size.into();
            device.consume();
            self.take_whole(segment_size);
            return true;
        }
        false
    }

    #[inline(never)]
    fn prepare(&mut self) -> bool {
        for _ in 0..MOST_SKIPPED {
            if !self.frame.is_empty() {
                break;
            } else if self.cutting.is_some() {
                self.cut();
            } else if !(self.fetch() || self.listening && self.copy()) {
                break;
            }
        }
        !self.frame.is_empty()
    }

    /// Reads one frame from the plain socket, if there is one, and keeps it if it is wanted.
    #[cold]
    fn copy(&mut self) -> bool {
        let Some(unfinished) = self.socket.receive(&mut self.whole) else { return false };
        let frame = &self.whole;
        let packet = Packet::parse(frame);
        let flow = packet.and_then(|packet| packet.flow(frame));
        let keys = [flow, flow.map(Flow::with_any_source), packet.and_then(|it| it.group(frame))];
        let wanted = |matches: &Match| {
            matches.fits_link(frame)
                && (matches.flow.is_none() || keys.contains(&matches.flow.map(Flow::from)))
        };
        let vlan = packet::vlan(frame);
        let device_has_it =
            keys.iter().flatten().any(|&key| self.steered.contains_key(&(vlan, key)));
        let is_first_fragment = self.first_fragments
            && packet.is_some_and(|it| it.first_fragment_flow(frame).is_some());
        if (self.copied.iter().any(wanted) || is_first_fragment) && !device_has_it {
            (self.trusted, self.system_time) = (unfinished, 0);
            self.take_whole(0);
        }
        true
    }

    #[inline(never)]
    fn take_whole(&mut self, segment_size: usize) {
        let packet = Packet::parse(&self.whole);
        if let Some(packet) = packet.filter(|packet| packet.protocol.is_some()) {
            let room = self.mtu.saturating_sub(packet.headers_len());
            let size = match (packet.protocol, segment_size) {
                (Some(Protocol::Tcp), 0) => room,
                (Some(Protocol::Tcp), size) => size.min(room),
                (_, size) => size,
            };
            if (1..=room).contains(&size) && packet.segment_count(size) > 1 {
                self.cutting = Some(Cutting { packet, size, next: 0 });
                return;
            }
            if self.trusted {
                packet.fill_transport_checksum(&mut self.whole);
            }
        }
        // A frame that is too long and cannot be segmented is dropped, as it could not have crossed
        // a wire.
        let tag_room = if packet::vlan(&self.whole).is_some() { 0 } else { 4 };
        if self.whole.len() + tag_room <= self.mtu + FRAME_OVERHEAD {
            std::mem::swap(&mut self.whole, &mut self.frame);
        }
    }

    fn cut(&mut self) {
        let Some(Cutting { packet, size, next }) = self.cutting.take() else { return };
        packet.cut(&self.whole, size, next, &mut self.frame);
        self.trusted = true;
        if next + 1 < packet.segment_count(size) {
            self.cutting = Some(Cutting { packet, size, next: next + 1 });
        }
    }
}

fn open_device(config: &shunt_netdev::Config) -> io::Result<PacketDevice> {
    Ok(PacketDevice::open(&shunt_netdev::Config { whole_groups: true, ..*config })?)
}

/// The device that sees the frames of the match's VLAN, or of none.
fn device_of<'a>(
    untagged: &'a mut PacketDevice,
    vlans: &'a mut [(u16, PacketDevice)],
    matches: &Match,
) -> Option<&'a mut PacketDevice> {
    let Some(wanted) = matches.vlan.id() else { return Some(untagged) };
    vlans.iter_mut().find(|(id, _)| *id == wanted).map(|(_, device)| device)
}

/// The match's flow, if the cable can steer by it.
pub(super) fn untagged_flow(matches: &Match) -> Option<FlowKey> {
    matches.flow.filter(|_| matches.vlan.id().is_none())
}
