//! rdma-core as a control plane.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use shunt_device::{Delivery, FlowKey, MemoryKey, Pacing};
use shunt_mlx5::ClockSnapshot;
use shunt_netlink::Netlink;
use shunt_sys::{Errno, realtime_nanos};
use shunt_verbs::{
    CompletionChannel, Context, Event, Flow, FlowRule, LinkMatch, MemoryRegion, ProtectionDomain,
    QueuePair, State,
};

use super::Attachment;
use super::clock::{CardClock, Reading};
use super::drops::DropCount;
use crate::backend::card::{Control, Notice};

pub(crate) struct RdmaControl {
    pub(super) queue_pair: Arc<QueuePair>,
    /// The buffers' arena, then whatever the layers above have registered.
    pub(super) regions: Vec<MemoryRegion>,
    pub(super) channel: Arc<CompletionChannel>,
    pub(super) domain: Arc<ProtectionDomain>,
    pub(super) context: Arc<Context>,
    pub(super) attachment: Attachment,
    /// Open if the kernel may fail the interface over to another port.
    pub(super) netlink: Option<Netlink>,
    /// Whether the data path can read a rule's tag.
    pub(super) tags: bool,
    pub(super) rate_range: Option<(u32, u32)>,
    /// Under hardware LAG, the physical port that the kernel first dealt to the queue pair.
    pub(super) lag_port: Option<u8>,
    /// The kernel's reading of an mlx5 card's PTP clock.
    pub(super) snapshot: Option<ClockSnapshot>,
    /// Present if the card stamps arrivals, and its counter can be read.
    pub(super) clock: Option<CardClock>,
    pub(super) drops: DropCount,
}

impl RdmaControl {
    /// The kernel deals out ports anew at each start, which would upset the rings' even spread.
    fn keep_lag_port(&mut self) {
        let outcome = match self.lag_port {
            Some(port) => self.queue_pair.set_lag_port(port),
            None => self.queue_pair.lag_port().map(|port| self.lag_port = Some(port)),
        };
        if let Err(error) = outcome {
            tracing::debug!("the kernel chooses the LAG port: {error}");
        }
    }

    fn has_failed_over(&mut self) -> bool {
        let (Some(netlink), Some(failover)) = (&mut self.netlink, self.attachment.failover) else {
            return false;
        };
        match netlink.link(failover.bond) {
            Ok(bond) => !failover.still_holds(&bond),
            Err(errno) => errno == Errno::NODEV,
        }
    }
}

impl Control for RdmaControl {
    type Rule = Flow;

    fn enter(&mut self, state: State) -> io::Result<()> {
        self.queue_pair.enter(state)?;
        if state == State::Sending && self.attachment.port.is_lag() {
            self.keep_lag_port();
        }
        Ok(())
    }

    fn add_rule(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<Flow> {
        let Attachment { mac, vlan, underlay, .. } = self.attachment;
        if underlay.is_some() && flow.local.0.is_multicast() {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "IPoIB multicast"));
        }
        let rule = FlowRule {
            link: underlay.is_none().then_some(LinkMatch { mac, vlan }),
            flow: *flow,
            delivery,
            tag: (self.tags && tag != 0).then_some(tag),
        };
        Ok(Flow::new(&self.queue_pair, &rule)?)
    }

    fn remove_rule(&mut self, rule: Flow) -> io::Result<()> {
        drop(rule);
        Ok(())
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>, writable: bool) -> io::Result<MemoryKey> {
        // SAFETY: the caller keeps the memory mapped, and no forked child uses Shunt's mappings.
        let region = unsafe { MemoryRegion::new(&self.domain, memory, writable) }?;
        let key = MemoryKey(region.key());
        self.regions.push(region);
        Ok(key)
    }

    fn deregister(&mut self, key: MemoryKey) {
        self.regions.retain(|region| region.key() != key.0);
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
        self.has_failed_over().then_some(Notice::Lost("the bond has moved to another port"))
    }

    fn round_trip(&mut self) {
        // The answer does not matter, and a dead card has nothing under way.
        let _ = self.context.port(self.attachment.port.number);
    }

    fn read_wakeups(&mut self) -> u32 {
        self.channel.read_events()
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn rule_handle(&self, rule: &Flow) -> Option<(BorrowedFd<'_>, u32)> {
        Some((self.context.command_fd(), rule.handle()))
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
        self.clock.as_mut()?.system_nanos(ticks, realtime_nanos(), || read_clocks(&self.context))
    }

    fn receive_drops(&self) -> u64 {
        self.drops.total()
    }

    fn count_drops(&mut self, was_full: bool) {
        self.drops.update(was_full);
    }

    fn catch_up(&mut self) {
        if self.context.ticks().is_none() {
            self.round_trip();
        }
    }

    fn maintain(&mut self, thorough: bool) {
        if let Some(clock) = self.clock.as_mut().filter(|_| thorough) {
            clock.maintain(realtime_nanos(), || read_clocks(&self.context));
        }
    }
}

pub(super) fn read_clocks(context: &Context) -> Option<Reading> {
    context.ticks().map(|ticks| Reading { ticks, nanos: realtime_nanos() })
}
