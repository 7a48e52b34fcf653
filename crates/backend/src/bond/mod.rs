//! A bond whose frames may arrive on any member, as one device over a device for each.
//!
//! The kernel runs LACP and watches the links. This follows its verdict on who may send.

mod commands;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::task::Poll;
use std::time::Duration;

use shunt_device::{
    Capabilities, Commands, Counters, Delivery, Device, Doorbell, Errand, FlowKey, Frame, Health,
    MemoryKey, Pacing, Received, SendError, SlowReading, wake,
};
use shunt_netlink::{BondHash, BondState, Mac, Netlink};
use shunt_sys::{Errno, HiddenFd};
use shunt_verbs::TICK_BITS;

use self::commands::{Broadcast, Regions};
use crate::Backend;
use crate::error::Cause;

/// The most frames that one call drops from a member, so that a flood cannot hold it up.
const MOST_DROPS: usize = 256;
/// The part of a frame's hardware time that its card gave. The rest is the member's number.
const TICK_MASK: u64 = (1 << TICK_BITS) - 1;

struct Member {
    interface: u32,
    device: Backend,
    /// Whether the kernel sends on it.
    carries: bool,
}

pub(crate) struct Bond {
    /// In the order of their interfaces; never empty.
    members: Vec<Member>,
    /// The members that carry traffic and whose card is up.
    senders: Vec<usize>,
    hash: BondHash,
    /// The member whose frame is next, if it has one. They take turns, so that none starves another.
    turn: usize,
    regions: Regions,
    pacing: Option<Pacing>,
    /// The first paced frame's hash. Each member is limited to the whole rate, so all paced frames
    /// must use one member.
    paced_hash: Option<u32>,
    unsent: Range<u64>,
    /// An earlier end of `unsent`, and each member's own at that time.
    step: (u64, Vec<u64>),
    is_lacp: bool,
    /// Whether the kernel is to be asked again. A request can wait long for the kernel's own lock.
    is_stale: bool,
    is_lost: bool,
    state: SlowReading<shunt_sys::Result<BondState>>,
    wake: HiddenFd,
}

impl Bond {
    /// Makes one device of `devices`, which has each member's interface index and device.
    pub(crate) fn join(
        interface: u32,
        is_lacp: bool,
        mut devices: Vec<(u32, Backend)>,
    ) -> Result<Backend, Cause> {
        devices.sort_by_key(|&(interface, _)| interface);
        let wake = wake::any_of(devices.iter().map(|(_, device)| device.wake_fd()));
        let mut netlink = Netlink::open().map_err(shunt_qp_mgr::OpenError::Links)?;
        let member = |(interface, device)| Member { interface, device, carries: false };
        let mut bond = Self {
            wake: wake.map_err(io::Error::from)?,
            senders: Vec::with_capacity(devices.len()),
            members: devices.into_iter().map(member).collect(),
            hash: BondHash::Link,
            turn: 0,
            regions: Regions::default(),
            pacing: None,
            paced_hash: None,
            unsent: 0..0,
            step: Default::default(),
            is_lacp,
            is_stale: true,
            is_lost: false,
            state: SlowReading::new(move || netlink.bond(interface)),
        };
        match bond.maintain(true) {
            Health::Failed => Err(Cause::BondChanged),
            Health::Up | Health::Down => Ok(Backend::new(bond.members[0].device.kind(), bond)),
        }
    }

    fn devices(&mut self) -> impl Iterator<Item = &mut dyn Device> {
        self.members.iter_mut().map(|member| &mut *member.device)
    }

    fn broadcast(&mut self) -> Broadcast<&mut (dyn Commands + 'static)> {
        let regions = self.regions.clone();
        let members = self.members.iter_mut().map(|member| &mut *member.device as _);
        Broadcast::new(members.collect(), regions)
    }

    /// Takes the kernel's word on who carries traffic. If one has come or gone, this device is lost.
    fn follow_kernel(&mut self) {
        let state = match self.state.take() {
            Some(Ok(state)) => state,
            answer => return self.is_lost |= matches!(answer, Some(Err(Errno::NODEV))),
        };
        let now = state.members.iter().map(|member| member.index);
        self.is_lost |= !now.eq(self.members.iter().map(|member| member.interface));
        self.hash = state.hash;
        for (member, now) in self.members.iter_mut().zip(state.members) {
            member.carries = now.carries;
        }
        // The kernel does not announce a change that is soon undone, so it is polled while any
        // member is out.
        self.is_stale = self.members.iter().any(|member| !member.carries);
    }

    /// The member that sends a frame, and its key for the frame's memory.
    fn sender_of(&mut self, frame: &Frame<'_>) -> Result<(usize, Option<MemoryKey>), SendError> {
        let own = hash(self.hash, frame);
        let hash = if self.pacing.is_some() { *self.paced_hash.get_or_insert(own) } else { own };
        let choice = (u64::from(hash) * self.senders.len() as u64) >> 32;
        let &member = self.senders.get(choice as usize).ok_or(SendError::Down)?;
        let key = frame.key.and_then(|key| self.regions.key_on(member, key));
        Ok((member, key))
    }

    /// The card that stamped a frame, and its own ticks.
    fn stamping_card(&mut self, time: u64) -> Option<(&mut Backend, u64)> {
        let member = self.members.get_mut((time >> TICK_BITS) as usize)?;
        Some((&mut member.device, time & TICK_MASK))
    }
}

/// A hash that is equal for the frames that `policy` keeps on one member. It need not pick the same
/// member as the kernel.
fn hash(policy: BondHash, frame: &Frame<'_>) -> u32 {
    let transport = frame.transport_offset();
    let link = 0..2 * size_of::<Mac>();
    // Both IP headers end with their two addresses, and the two ports come next.
    let addresses = transport - 2 * if frame.is_ipv6() { 16 } else { 4 };
    let fields = match policy {
        BondHash::Link => [link, 0..0],
        BondHash::Network => [link, addresses..transport],
        // As in Linux, no fragment is hashed by its ports, which only the first has.
        BondHash::Transport if frame.is_fragment || frame.wants_fragments => {
            [addresses..transport, 0..0]
        }
        BondHash::Transport => [addresses..transport + 4, 0..0],
        BondHash::Source => [0..0, 0..0],
    };
    let words =
        fields.into_iter().flat_map(|at| frame.headers.get(at).unwrap_or(&[]).as_chunks().0);
    words.fold(0, |sum: u32, word| {
        (sum.rotate_left(13) ^ u32::from_be_bytes(*word)).wrapping_mul(0x9e37_79b1)
    })
}

impl Commands for Bond {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        self.broadcast().steer(flow, delivery, tag)
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.broadcast().unsteer(flow)
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.broadcast().register(memory) }
    }

    fn deregister(&mut self, key: MemoryKey) {
        self.broadcast().deregister(key);
    }
}

impl Device for Bond {
    fn capabilities(&self) -> Capabilities {
        let each = self.members.iter().map(|member| member.device.capabilities());
        let common = each.reduce(|one, other| Capabilities {
            mtu: one.mtu.min(other.mtu),
            segmentation_limit: one.segmentation_limit.min(other.segmentation_limit),
            segments_datagrams: one.segments_datagrams && other.segments_datagrams,
            send_depth: one.send_depth.min(other.send_depth),
            pacing: one.pacing && other.pacing,
            hardware_time: one.hardware_time && other.hardware_time,
            whole_groups: one.whole_groups && other.whole_groups,
            steers_fragments: false,
            keeps_batches_whole: one.keeps_batches_whole && other.keeps_batches_whole,
            cuts_fragments: one.cuts_fragments && other.cuts_fragments,
            receive_depth: one.receive_depth.min(other.receive_depth),
        });
        common.unwrap_or_default()
    }

    fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        let (member, key) = self.sender_of(frame)?;
        self.members[member].device.send(&Frame { key, ..*frame }, Doorbell::Later)?;
        self.unsent.end += 1;
        if doorbell == Doorbell::Now {
            self.flush();
        }
        Ok(())
    }

    /// A ticket names its member as a time does.
    fn send_timed(&mut self, frame: &Frame<'_>) -> Result<Option<u64>, SendError> {
        let (member, key) = self.sender_of(frame)?;
        let ticket = self.members[member].device.send_timed(&Frame { key, ..*frame })?;
        self.unsent.end += 1;
        self.flush();
        Ok(ticket.map(|ticket| (member as u64) << TICK_BITS | ticket))
    }

    fn send_time(&mut self, ticket: u64) -> Poll<Option<u64>> {
        let Some((device, own)) = self.stamping_card(ticket) else { return Poll::Ready(None) };
        device.send_time(own).map(|ticks| Some(ticket & !TICK_MASK | ticks? & TICK_MASK))
    }

    fn flush(&mut self) {
        self.devices().for_each(Device::flush);
    }

    /// The members send independently, so the start moves in steps: to where the end was, once each
    /// member has sent what it had then.
    fn unsent(&mut self) -> Range<u64> {
        let each: Vec<_> = self.devices().map(Device::unsent).collect();
        let (step_end, member_ends) = &self.step;
        if each.iter().all(Range::is_empty) {
            self.unsent.start = self.unsent.end;
        } else if each.iter().zip(member_ends).all(|(unsent, &end)| unsent.start >= end) {
            self.unsent.start = self.unsent.start.max(*step_end);
            self.step = (self.unsent.end, each.iter().map(|unsent| unsent.end).collect());
        }
        self.unsent.clone()
    }

    fn paced_backlog(&mut self) -> Option<Duration> {
        self.devices().filter_map(Device::paced_backlog).max()
    }

    fn peek(&mut self) -> Option<Received<'_>> {
        let (last, first) = self.members.split_at_mut(self.turn);
        let mut members = (self.turn..).zip(first).chain((0..).zip(last));
        members.find_map(|(number, Member { device, carries, .. })| {
            // A switch floods frames to a member outside the aggregate as well. Linux drops them.
            if self.is_lacp && !*carries {
                for _ in 0..MOST_DROPS {
                    device.peek()?;
                    device.consume();
                }
                return None;
            }
            let frame = device.peek()?;
            self.turn = number;
            let ticks = frame.hardware_time & TICK_MASK;
            Some(Received { hardware_time: (number as u64) << TICK_BITS | ticks, ..frame })
        })
    }

    fn consume(&mut self) {
        self.members[self.turn].device.consume();
        self.turn = (self.turn + 1) % self.members.len();
    }

    fn catch_up(&mut self) {
        self.devices().for_each(Device::catch_up);
    }

    fn most_waiting(&self) -> usize {
        self.members.iter().map(|member| member.device.most_waiting()).sum()
    }

    fn slow_commands(&self) -> Option<Box<dyn Commands>> {
        let members = self.members.iter().map(|member| member.device.slow_commands());
        Some(Box::new(Broadcast::new(members.collect::<Option<_>>()?, self.regions.clone())))
    }

    fn arm(&mut self) -> bool {
        self.devices().all(Device::arm)
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    fn rule_handles(&self, flow: &FlowKey) -> Vec<(BorrowedFd<'_>, u32)> {
        self.members.iter().flat_map(|member| member.device.rule_handles(flow)).collect()
    }

    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.members.iter().flat_map(|member| member.device.keep_alive_fds()).collect()
    }

    fn maintain(&mut self, thorough: bool) -> Health {
        if thorough && self.is_stale {
            self.state.ask();
        }
        self.follow_kernel();
        self.senders.clear();
        for (number, member) in self.members.iter_mut().enumerate() {
            match member.device.maintain(thorough) {
                // A member that was down when the rate was set gets it now.
                Health::Up if self.pacing.is_some() && member.device.pace(self.pacing).is_err() => {
                    self.is_lost = true;
                }
                Health::Up if member.carries => self.senders.push(number),
                Health::Up | Health::Down => {}
                Health::Failed => self.is_lost = true,
            }
        }
        match self.senders[..] {
            _ if self.is_lost => Health::Failed,
            [] => Health::Down,
            _ => Health::Up,
        }
    }

    fn slow_readings(&mut self) -> Vec<Errand> {
        let own = self.state.errand();
        self.devices().flat_map(Device::slow_readings).chain(own).collect()
    }

    fn note_link_change(&mut self) {
        self.is_stale = true;
    }

    fn counters(&self) -> Counters {
        self.members.iter().map(|member| member.device.counters()).sum()
    }

    /// A member whose port is down is passed over, unless all are.
    fn pace(&mut self, pacing: Option<Pacing>) -> io::Result<()> {
        let outcome = (self.devices().map(|device| device.pace(pacing)))
            .filter(|it| !it.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::NetworkDown))
            .reduce(Result::and)
            .unwrap_or_else(|| Err(io::ErrorKind::NetworkDown.into()));
        let settled = if outcome.is_ok() { pacing } else { self.pacing };
        self.devices().for_each(|device| _ = device.pace(settled));
        self.pacing = settled;
        outcome
    }

    fn hardware_nanos(&mut self, ticks: u64) -> Option<u64> {
        self.stamping_card(ticks).and_then(|(device, ticks)| device.hardware_nanos(ticks))
    }

    fn system_nanos(&mut self, ticks: u64) -> Option<u64> {
        self.stamping_card(ticks).and_then(|(device, ticks)| device.system_nanos(ticks))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use shunt_device::Protocol;
    use shunt_ring::{Envelope, Headers};

    use super::*;

    /// Which of two members a flow gets.
    fn member(policy: BondHash, mac: u8, destination: &str, port: u16) -> u32 {
        let address = destination.parse::<std::net::IpAddr>().unwrap();
        let envelope = Envelope {
            protocol: Protocol::Udp,
            source: (address, port).into(),
            destination: (address, 9).into(),
            hop_limit: 64,
            traffic_class: 0,
            flow_label: 0,
            dont_fragment: true,
        };
        let mut headers = Headers::new(&envelope, [2; 6], [2, 0, 0, 0, 0, mac], port);
        hash(policy, &headers.datagram(&vec![0; port.into()][..])) >> 31
    }

    #[test]
    fn a_policy_spreads_flows_by_its_own_fields_and_no_others() {
        for prefix in ["10.0.0.", "fd00::"] {
            for (policy, spreads) in [
                (BondHash::Link, [true, false, false]),
                (BondHash::Network, [true, true, false]),
                (BondHash::Transport, [false, true, true]),
                (BondHash::Source, [false, false, false]),
            ] {
                let varies = |field: usize| {
                    let members = (1..17).map(|value| {
                        let [mac, host, port] =
                            [0, 1, 2].map(|it| if it == field { value } else { 1 });
                        member(policy, mac, &format!("{prefix}{host}"), 2 * u16::from(port))
                    });
                    members.collect::<HashSet<_>>().len() == 2
                };
                assert_eq!([0, 1, 2].map(varies), spreads, "{policy:?}");
            }
        }
    }
}
