//! A device, its flow table and its counters.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use shunt_backend::Backend;
use shunt_device::{Commands, Delivery, Doorbell, FlowKey, Frame, Payload, Received, SendError};
use shunt_netlink::Link;
use shunt_stats::{Direction, Publisher, Slot};
use shunt_sys::keeping_errno;
use smallvec::SmallVec;

use crate::address::OwnAddresses;
use crate::commands::Command;
use crate::demux::Demux;
use crate::groups;
use crate::{CommandQueue, Polled, Receiver, Region, RuleState};

/// One send queue and one receive queue on an interface, and the flows steered to them.
pub struct Ring {
    device: Backend,
    demux: Demux,
    /// Set if the device's commands are put off.
    queue: Option<CommandQueue>,
    /// The regions that are to be deregistered once the unsent frames start here.
    unwanted: Vec<(u64, Arc<Region>)>,
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.queue.iter().for_each(CommandQueue::close);
    }
}

fn commands<'a>(
    device: &'a mut Backend,
    queue: &'a mut Option<CommandQueue>,
) -> &'a mut dyn Commands {
    match queue {
        Some(queue) => queue,
        None => &mut **device,
    }
}

impl Ring {
    /// Puts `device`, which is open on `link`, to work.
    pub fn new(device: Backend, link: Link, publisher: &Publisher) -> Self {
        let demux = Demux::new(link, device.capabilities().whole_groups, publisher);
        let ring = Self { device, demux, queue: None, unwanted: Vec::new() };
        ring.demux.counters.device.set(ring.device.kind().name());
        ring.publish_counters();
        ring
    }

    /// If the device's commands are slow, they go to a [`queue`](Self::queue) from now on. A flow is
    /// then steered, or given back, only once its [rule](Self::rule_state) is settled.
    pub fn put_off_slow_commands(&mut self) {
        self.queue = self.device.slow_commands().map(CommandQueue::new);
    }

    /// The commands that have been put off. Somebody has to run them.
    pub fn queue(&self) -> Option<&CommandQueue> {
        self.queue.as_ref()
    }

    /// How far the device has got with the rules that a flow needs.
    pub fn rule_state(&self, flow: &FlowKey) -> RuleState {
        let Some(queue) = &self.queue else { return RuleState::Settled };
        let is_shared = self.delivery(flow) == Some(Delivery::Shared);
        let group = is_shared.then(|| queue.state_of(&FlowKey::group(flow.local.0)));
        queue.state_of(flow).max(group.unwrap_or(RuleState::Settled))
    }

    /// The interface, as it was when the device opened.
    pub fn link(&self) -> &Link {
        &self.demux.link
    }

    /// Its published counters.
    pub fn counters(&self) -> &Slot<shunt_stats::Ring> {
        &self.demux.counters
    }

    /// The device, for everything but frames and flows.
    #[inline]
    pub fn device(&mut self) -> &mut Backend {
        &mut self.device
    }

    /// Tells the ring the interface's addresses, from which no packet can truly come.
    pub fn set_own_addresses(&mut self, addresses: &[IpAddr]) {
        self.demux.own_addresses = OwnAddresses::new(addresses);
    }

    /// Whether the interface has this address.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.demux.own_addresses.contains(address)
    }

    /// Whether no flow is steered here.
    pub fn is_unused(&self) -> bool {
        self.demux.flows.is_empty()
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
    /// the group has exclusive ones is refused. One that has been unsteered, but not yet forgotten,
    /// gives `WouldBlock`.
    pub fn steer(&mut self, flow: &FlowKey, delivery: Delivery, owner: u32) -> io::Result<()> {
        let is_multicast = flow.local.0.is_multicast();
        if let Some(delivery) = self.demux.flows.delivery(flow) {
            if self.demux.flows.is_unsteered(flow) {
                return Err(io::ErrorKind::WouldBlock.into());
            } else if !is_multicast {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            self.demux.flows.add(flow, delivery, owner);
            return Ok(());
        }
        let delivery = self.demux.groups.delivery_for(flow, delivery)?;
        let tag = self.demux.flows.add(flow, delivery, owner);
        let commands = commands(&mut self.device, &mut self.queue);
        let steered = match is_multicast {
            true => self.demux.groups.add(commands, flow, delivery, tag),
            false => commands.steer(flow, delivery, tag),
        };
        steered.inspect_err(|_| self.demux.flows.remove(flow, owner))
    }

    /// Has a unicast UDP flow's owner receive its fragmented datagrams too, if the device can.
    pub fn steer_fragments(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.device.steer_fragments(flow).inspect(|()| self.demux.joins_unicast = true)
    }

    /// Whether `owner` has a part in a flow.
    pub fn is_owner(&self, flow: &FlowKey, owner: u32) -> bool {
        self.demux.flows.owners(flow).contains(&owner)
    }

    /// Gives one owner's part in a flow to another.
    pub fn transfer(&mut self, flow: &FlowKey, from: u32, to: u32) {
        self.demux.flows.transfer(flow, from, to);
    }

    /// How a flow is steered, which the first owner in its group chose.
    pub fn delivery(&self, flow: &FlowKey) -> Option<Delivery> {
        self.demux.flows.delivery(flow)
    }

    /// Whether the flow has had a packet since this was last asked.
    pub fn take_activity(&mut self, flow: &FlowKey) -> bool {
        self.demux.flows.take_activity(flow)
    }

    /// Gives the kernel an exclusive flow that only `owner` has. Packets that the device took
    /// earlier still reach `owner` until [`forget`](Self::forget), as do all of a shared flow's.
    pub fn unsteer(&mut self, flow: &FlowKey, owner: u32) {
        if self.demux.flows.owners(flow) == [owner]
            && self.delivery(flow) == Some(Delivery::Exclusive)
            && !self.demux.flows.is_unsteered(flow)
        {
            self.demux.flows.note_unsteered(flow);
            groups::remove_rule(commands(&mut self.device, &mut self.queue), flow);
        }
    }

    /// Ends `owner`'s part in a flow. The last owner takes the flow's rules with it.
    pub fn forget(&mut self, flow: &FlowKey, owner: u32) {
        self.unsteer(flow, owner);
        if self.demux.flows.owners(flow) == [owner]
            && self.demux.groups.remove(commands(&mut self.device, &mut self.queue), flow)
        {
            self.demux.reassembly.forget(flow.local.0.into());
        }
        self.demux.flows.remove(flow, owner);
    }

    /// Lets the device read a region in place, if it can, and perhaps only later.
    ///
    /// # Safety
    /// The result is given to [`deregister`](Self::deregister), or else outlives the ring.
    pub unsafe fn register(&mut self, region: Region) -> Arc<Region> {
        let region = Arc::new(region);
        self.command(Command::Register(Arc::clone(&region)));
        region
    }

    /// Lets go of a region as soon as no unsent frame can refer to it.
    pub fn deregister(&mut self, region: Arc<Region>) {
        let end = if region.key().is_some() { self.device.unsent().end } else { 0 };
        self.unwanted.push((end, region));
        self.release_regions();
    }

    /// Deregisters the regions whose frames have left since.
    pub fn release_regions(&mut self) {
        if !self.unwanted.is_empty() {
            let sent = self.device.unsent().start;
            let done: Vec<_> = self.unwanted.extract_if(.., |(end, _)| *end <= sent).collect();
            done.into_iter().for_each(|(_, region)| self.command(Command::Deregister(region)));
        }
    }

    fn command(&mut self, command: Command) {
        match &self.queue {
            Some(queue) => queue.push(command),
            None => _ = command.run(&mut *self.device),
        }
    }

    /// Queues a frame. It leaves `errno` alone.
    #[inline(always)]
    pub fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        self.device.send(frame, doorbell)?;
        self.note_sent(frame);
        Ok(())
    }

    /// Sends a frame at once. A device with a clock returns a ticket for the time at which it left.
    pub fn send_timed(&mut self, frame: &Frame<'_>) -> Result<Option<u64>, SendError> {
        self.device.send_timed(frame).inspect(|_| self.note_sent(frame))
    }

    #[inline(always)]
    fn note_sent(&self, frame: &Frame<'_>) {
        if !frame.dummy {
            let counters = &*self.demux.counters;
            counters.tx_packets.add(1);
            counters.tx_bytes.add(frame.total_len() as u64);
            if self.demux.capture.wanted() {
                self.capture_sent(frame.headers, frame.payload);
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn capture_sent(&self, headers: &[u8], payload: Payload<'_>) {
        keeping_errno(|| {
            let mut pieces = SmallVec::<[_; 4]>::from_slice(&[headers]);
            payload.for_each(|piece| pieces.push(piece));
            self.demux.capture.record(Direction::Out, &self.demux.link.name, &pieces);
        });
    }

    /// Shows the next frame to `receiver`, and then consumes it, lends it or leaves it. It
    /// leaves `errno` alone.
    #[inline(always)]
    pub fn receive<R: Receiver>(&mut self, receiver: &mut R) -> Polled {
        // A copy of its own lets `mlx5` read only those parts of a completion that are used.
        match self.device.mlx5() {
            Some(card) => self.demux.receive(card, receiver),
            None => keeping_errno(
                #[inline(always)]
                || self.demux.receive(&mut *self.device, receiver),
            ),
        }
    }

    /// As [`receive`](Self::receive), with only `mlx5`'s code inline. The other devices' would crowd
    /// its values out of the registers.
    #[inline(always)]
    pub fn receive_predicted(&mut self, mut receiver: impl Receiver) -> Polled {
        #[inline(never)]
        fn out_of_line(ring: &mut Ring, mut receiver: impl Receiver) -> Polled {
            ring.receive(&mut receiver)
        }
        match self.device.mlx5() {
            Some(card) => self.demux.receive(card, &mut receiver),
            None => {
                shunt_sys::cold_path();
                out_of_line(self, receiver)
            }
        }
    }

    /// Shows `receiver` a copy of a frame that was received before its flow had its present owners.
    pub fn receive_again(&mut self, frame: &Received<'_>, receiver: &mut impl Receiver) {
        self.demux.deliver(frame, receiver);
    }

    /// Copies the device's counters to where `shunt stats` reads them.
    pub fn publish_counters(&self) {
        let (from, to) = (self.device.counters(), &*self.demux.counters);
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
