//! rdma-core as a control plane.

mod commands;
mod lag;
mod moderation;
mod open;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use shunt_device::{Commands, Delivery, Errand, FlowKey, MemoryKey, Pacing, SlowReading};
use shunt_mlx5::ClockSnapshot;
use shunt_netlink::{LinkKind, Mac, Netlink};
use shunt_sys::{Errno, realtime_nanos};
use shunt_verbs::{
    CardClock, CompletionChannel, Context, DropCount, Event, Port, QueuePair, Reading, State,
    StridingQueue,
};

use self::commands::CardCommands;
use self::lag::LagPort;
use self::moderation::Moderator;
pub use self::open::RdmaDevice;
use crate::{Control, Notice};

/// Set once an IPoIB queue pair that used TSO has failed to send. Later ones do without.
static DISTRUSTS_IPOIB_TSO: AtomicBool = AtomicBool::new(false);

/// How an interface sits on an RDMA port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// The port that carries its frames.
    pub port: Port,
    /// The interface's address.
    pub mac: Mac,
    /// The interface's MTU.
    pub mtu: u32,
    /// The MTU of the interface under a VLAN, or else its own.
    pub port_mtu: u32,
    /// The interface's VLAN.
    pub vlan: Option<u16>,
    /// Set if the kernel may move the interface's traffic to another port.
    pub failover: Option<Failover>,
    /// Whether the card itself bonds its physical ports behind this one (hardware LAG).
    pub is_lag: bool,
    /// For IPoIB, the number of the kernel's queue pair.
    pub underlay: Option<u32>,
}

/// An active-backup bond, or a netvsc interface over a virtual function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failover {
    /// That interface's index.
    pub master: u32,
    /// The index of the member that was active when the queue pair opened.
    pub active: u32,
}

impl Failover {
    fn has_happened(self, netlink: &mut Netlink) -> bool {
        let has_moved = netlink.link(self.master).and_then(|master| match master.kind {
            LinkKind::Bond { .. } => Ok(!self.still_holds(&master)),
            _ => Ok(netlink.link(self.active)?.master != Some(self.master)),
        });
        has_moved.unwrap_or_else(|errno| errno == Errno::NODEV)
    }

    /// With no member active there is nowhere else to go, and the port may yet come back.
    fn still_holds(self, bond: &shunt_netlink::Link) -> bool {
        matches!(bond.kind, LinkKind::Bond { active, .. } if active.is_none_or(|now| now == self.active))
    }
}

/// A queue pair that rdma-core has created on a real card.
pub struct RdmaControl {
    queue_pair: Arc<QueuePair>,
    /// If present, it receives in the queue pair's place.
    striding: Option<Arc<StridingQueue>>,
    commands: CardCommands,
    channel: Arc<CompletionChannel>,
    context: Arc<Context>,
    attachment: Attachment,
    /// Whether the kernel has failed the interface over to another port, if it may.
    has_failed_over: Option<SlowReading<bool>>,
    rate_range: Option<(u32, u32)>,
    /// Under hardware LAG, how many ports Shunt may choose from, and the queue pair's.
    lag_ports: u8,
    lag_port: Option<LagPort>,
    moderator: Option<Moderator>,
    uses_ipoib_tso: bool,
    /// The kernel's reading of an mlx5 card's PTP clock.
    snapshot: Option<ClockSnapshot>,
    /// Present if the card stamps arrivals, and its counter can be read.
    clock: Option<CardClock>,
    drops: DropCount,
    /// Only its receive half is in the error state, which the kernel cannot get it out of.
    is_half_failed: bool,
}

impl RdmaControl {
    /// The kernel assigns a port anew at each start, which would upset the rings' even spread.
    fn keep_lag_port(&mut self) {
        if self.lag_port.is_none() {
            // A card that hashes each flow to a port has none to report.
            let take = |choice| LagPort::take(&self.attachment.port.device, self.lag_ports, choice);
            self.lag_port = self.queue_pair.lag_port().ok().map(take);
        }
        let outcome =
            self.lag_port.as_ref().map_or(Ok(()), |it| self.queue_pair.set_lag_port(it.number));
        if let Err(error) = outcome {
            tracing::debug!("the kernel chooses the LAG port: {error}");
        }
    }
}

impl Commands for RdmaControl {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        self.commands.steer(flow, delivery, tag)
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.commands.unsteer(flow)
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.commands.register(memory) }
    }

    fn deregister(&mut self, key: MemoryKey) {
        self.commands.deregister(key);
    }
}

impl Control for RdmaControl {
    fn enter(&mut self, state: State) -> io::Result<()> {
        if self.is_half_failed {
            return Err(io::Error::other("its receive queue has failed"));
        }
        self.queue_pair.enter(state)?;
        self.striding.iter().try_for_each(|queue| queue.enter(state))?;
        if state == State::Sending && self.attachment.is_lag {
            self.keep_lag_port();
        }
        Ok(())
    }

    fn note_error(&mut self, only_receiving: bool) -> bool {
        // On mlx5, a raw queue pair is two queues with a state each.
        self.is_half_failed =
            only_receiving && self.attachment.underlay.is_none() && self.context.is_mlx5();
        if !self.is_half_failed {
            self.queue_pair.refresh_state();
        }
        // Nothing but an error shows that a card refuses it.
        if self.uses_ipoib_tso && !only_receiving {
            DISTRUSTS_IPOIB_TSO.store(true, Relaxed);
            return false;
        }
        !self.is_half_failed
    }

    unsafe fn register_writable(&mut self, memory: NonNull<[u8]>) -> io::Result<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        Ok(unsafe { self.commands.add_region(memory, true) }?)
    }

    fn slow_commands(&self) -> Option<Box<dyn Commands>> {
        Some(Box::new(self.commands.clone()))
    }

    fn pace(&mut self, pacing: Option<Pacing>) -> io::Result<()> {
        let Some(pacing) = pacing else { return Ok(self.queue_pair.pace(Pacing::default())?) };
        let (lowest, highest) = self.rate_range.ok_or(io::ErrorKind::Unsupported)?;
        if pacing.kilobits_per_second < lowest.max(1) {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "the card cannot go so slowly"));
        }
        let kilobits_per_second = pacing.kilobits_per_second.min(highest);
        let rate_alone = Pacing { kilobits_per_second, ..Pacing::default() };
        let whole = Pacing { kilobits_per_second, ..pacing };
        match self.queue_pair.pace(whole) {
            // Burst and packet size are a capability of their own, which no query reveals.
            Err(_) if whole != rate_alone => Ok(self.queue_pair.pace(rate_alone)?),
            outcome => Ok(outcome?),
        }
    }

    fn next_notice(&mut self) -> Option<Notice> {
        let own = self.attachment.port.number;
        while let Some(event) = self.context.next_event() {
            match event {
                Event::PortDown(port) if port == own => return Some(Notice::Link(false)),
                Event::PortUp(port) if port == own => return Some(Notice::Link(true)),
                Event::SubnetChanged(port) if port == own && self.attachment.underlay.is_some() => {
                    return Some(Notice::Lost("the subnet's paths may have changed"));
                }
                Event::PortDown(_) | Event::PortUp(_) | Event::SubnetChanged(_) => {}
                Event::QueueError => return Some(Notice::QueueError),
                Event::Fatal => return Some(Notice::Lost("the card has failed")),
            }
        }
        let has_failed_over = self.has_failed_over.as_mut()?;
        has_failed_over.ask();
        has_failed_over.take()?.then_some(Notice::Lost("the interface has moved to another port"))
    }

    fn read_wakeups(&mut self) -> u32 {
        self.channel.read_events()
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn rule_handles(&self, flow: &FlowKey) -> Vec<(BorrowedFd<'_>, u32)> {
        Vec::from_iter(self.commands.handle(flow).map(|it| (self.context.command_fd(), it)))
    }

    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.context.command_fd()]
    }

    fn hardware_nanos(&mut self, ticks: u64) -> Option<u64> {
        self.snapshot = self.context.clock().or(self.snapshot);
        let own = self.clock.as_ref().map(|clock| clock.own_nanos(ticks));
        self.snapshot.map(|snapshot| snapshot.nanos_at(ticks)).or(own)
    }

    fn system_nanos(&mut self, ticks: u64) -> Option<u64> {
        self.clock.as_mut()?.system_nanos(ticks, realtime_nanos(), || Reading::of(&self.context))
    }

    fn receive_drops(&self) -> u64 {
        self.drops.total()
    }

    fn slow_readings(&mut self) -> Vec<Errand> {
        let failover = self.has_failed_over.as_mut().and_then(SlowReading::errand);
        let moderation = self.moderator.as_mut().and_then(Moderator::errand);
        [failover, self.drops.errand(), moderation].into_iter().flatten().collect()
    }

    fn catch_up(&mut self) {
        if self.context.ticks().is_none() {
            // Any command takes far longer than a frame that is under way. Its answer does not
            // matter, and a dead card has nothing under way.
            let _ = self.context.port(self.attachment.port.number);
        }
    }

    fn maintain(&mut self, was_full: bool, received: u64) {
        self.moderator.iter_mut().for_each(|moderator| moderator.adapt(received));
        self.drops.update(was_full);
        if let Some(clock) = &mut self.clock {
            clock.maintain(realtime_nanos(), || Reading::of(&self.context));
        }
    }
}

#[cfg(test)]
mod tests {
    use shunt_netlink::{BondMode, Link};

    use super::*;

    #[test]
    fn a_bond_has_failed_over_once_another_member_is_active() {
        let bond = |active| Link {
            index: 9,
            name: "bond0".into(),
            mac: [0; 6],
            mtu: 1500,
            up: true,
            running: true,
            kind: LinkKind::Bond { mode: BondMode::ActiveBackup, active },
            master: None,
        };
        let failover = Failover { master: 9, active: 3 };
        assert!(failover.still_holds(&bond(Some(3))) && failover.still_holds(&bond(None)));
        assert!(!failover.still_holds(&bond(Some(4))));
    }
}
