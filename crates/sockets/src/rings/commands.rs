//! Flow rules on a device whose commands are slow, and so are given with the stack's lock free.
//!
//! A command waits in its ring's queue. The service thread runs it, or else a call that cannot go on
//! without it, between two holds of the lock.
//!
//! A new rule takes effect at an unknown moment, so its flow has a *provisional* owner meanwhile.
//! If the flow is exclusive, the stack keeps that owner's frames until the socket has claimed it.

use std::io;

use shunt_device::{Delivery, FlowKey};
use shunt_ring::{CommandQueue, Ring, RuleState};
use shunt_stats::Reason;

use super::{Need, Rings};
use crate::lifecycle::Obstacle;
use crate::{Host, SocketId};

/// Added to a socket's number to make the provisional owner of an exclusive flow.
pub(crate) const PROVISIONAL: u32 = 1 << 31;
/// The same for a shared flow, whose frames are dropped because the kernel has them too.
const PROVISIONAL_SHARER: u32 = 1 << 30;

fn provisional(ring: &Ring, flow: &FlowKey, id: SocketId) -> u32 {
    let is_shared = ring.delivery(flow) == Some(Delivery::Shared);
    id.0 | if is_shared { PROVISIONAL_SHARER } else { PROVISIONAL }
}

/// The flows whose commands a call has to run, with no stack's lock held, before it goes on.
#[derive(Default)]
#[must_use]
pub struct RuleChanges {
    flows: Vec<(CommandQueue, FlowKey)>,
    /// The call must also [wait](crate::SocketHandle::awaits_peer) for its socket's peer on this host.
    pub awaits_peer: bool,
}

impl RuleChanges {
    /// No commands, but perhaps a wait for a peer.
    pub(crate) fn of_peer(awaits_peer: bool) -> Self {
        Self { flows: Vec::new(), awaits_peer }
    }

    /// Whether there is nothing to wait for.
    pub fn is_empty(&self) -> bool {
        self.flows.is_empty() && !self.awaits_peer
    }

    /// Returns once the devices have made them all. The caller holds no lock.
    pub fn run(&self, host: &Host) {
        for (queue, flow) in &self.flows {
            let _raised = host.raise();
            let _commanding = host.hold_commands();
            queue.run_for(flow);
        }
    }

    /// The same, for a caller that cannot free the stack's lock.
    pub(crate) fn run_in_place(self, host: &Host) {
        let _raised = (!self.is_empty()).then(|| host.raise());
        self.flows.iter().for_each(|(queue, flow)| queue.run_for(flow));
    }
}

impl Rings {
    /// Asks for a flow's rule, unless the socket has done so already. Returns true if the rule is in
    /// force, and then the flow is the socket's. Otherwise it has to be [claimed](Self::claim).
    pub(crate) fn steer(
        &mut self,
        slot: usize,
        (flow, delivery): (&FlowKey, Delivery),
        id: SocketId,
    ) -> Result<bool, Obstacle> {
        if !self.has_asked_for(slot, flow, id) {
            self.ask_for(slot, (flow, delivery), id)?;
        }
        match self.rule_state(slot, flow) {
            RuleState::Pending => return Ok(false),
            RuleState::Settled => self.claim(slot, flow, id),
            RuleState::Refused => {
                self.withdraw(slot, flow, id);
                return Err(Reason::NoResources.into());
            }
        }
        Ok(true)
    }

    /// Asks for a flow's rule, for a provisional owner.
    pub(crate) fn ask_for(
        &mut self,
        slot: usize,
        (flow, delivery): (&FlowKey, Delivery),
        id: SocketId,
    ) -> Result<(), Obstacle> {
        let ring = self.ring(slot).ok_or(Reason::NoDevice)?;
        ring.steer(flow, delivery, id.0 | PROVISIONAL).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Obstacle::Busy,
            _ => Reason::NoResources.into(),
        })?;
        // Only now is it known how the flow is delivered.
        ring.transfer(flow, id.0 | PROVISIONAL, provisional(ring, flow, id));
        Ok(())
    }

    pub(crate) fn has_asked_for(&mut self, slot: usize, flow: &FlowKey, id: SocketId) -> bool {
        self.ring(slot).is_some_and(|ring| ring.is_owner(flow, provisional(ring, flow, id)))
    }

    pub(crate) fn rule_state(&mut self, slot: usize, flow: &FlowKey) -> RuleState {
        self.ring(slot).map_or(RuleState::Settled, |ring| ring.rule_state(flow))
    }

    /// Has the socket get a flow's frames from now on. The stack must give it the earlier ones next.
    pub(crate) fn claim(&mut self, slot: usize, flow: &FlowKey, id: SocketId) {
        self.ring(slot)
            .into_iter()
            .for_each(|ring| ring.transfer(flow, provisional(ring, flow, id), id.0));
    }

    /// Gives up a flow, unless the socket has claimed it.
    pub(crate) fn withdraw(&mut self, slot: usize, flow: &FlowKey, id: SocketId) {
        self.ring(slot).into_iter().for_each(|ring| ring.forget(flow, provisional(ring, flow, id)));
        self.dispatch_commands();
    }

    /// What is left to do for some flows, each of which comes with its ring's slot.
    pub(crate) fn rule_changes(&mut self, flows: &[(FlowKey, usize)]) -> RuleChanges {
        let pending = flows.iter().filter_map(|&(flow, slot)| {
            let ring = self.ring(slot).filter(|it| it.rule_state(&flow) == RuleState::Pending)?;
            Some((ring.queue()?.clone(), flow))
        });
        RuleChanges { flows: pending.collect(), awaits_peer: false }
    }

    /// A connection has been handed back, and has asked for its rule to be removed.
    pub(crate) fn note_departure(&mut self, slot: usize, flow: FlowKey, id: SocketId) {
        if self.rule_state(slot, &flow) == RuleState::Pending {
            self.departed.insert(id.0, (flow, slot));
            self.dispatch_commands();
        }
    }

    /// What is left of that removal, unless this has been asked before.
    pub(crate) fn take_departure(&mut self, id: SocketId) -> Option<RuleChanges> {
        self.departed.remove(&id.0).map(|departed| self.rule_changes(&[departed]))
    }

    pub(crate) fn any_is_slow(&mut self) -> bool {
        self.iter().any(|(_, ring)| ring.queue().is_some())
    }

    /// Has the stack visit the socket whenever some commands have been run.
    pub(crate) fn await_commands(&mut self, id: SocketId) {
        self.awaiting.push(id);
        self.dispatch_commands();
    }

    pub(crate) fn take_awaiting(&mut self) -> Vec<SocketId> {
        let mut awaiting = std::mem::take(&mut self.awaiting);
        awaiting.sort_unstable();
        awaiting.dedup();
        awaiting
    }

    /// Asks the service thread to run the commands that are waiting. Once the process has stopped
    /// accelerating, that thread may be gone, so they are run here. Returns whether they were.
    pub(crate) fn dispatch_commands(&mut self) -> bool {
        let (host, stack, mut any_has_run) = (self.host, self.stack, false);
        for (_, ring) in self.iter() {
            let Some(queue) = ring.queue() else { continue };
            ring.counters().pending_rules.set(queue.pending_flows() as u64);
            if queue.is_empty() {
                continue;
            }
            if host.is_winding_down() || host.want(stack, Need::Commands(queue.clone())).is_err() {
                let _raised = host.raise();
                while queue.run_next() {}
                any_has_run = true;
            }
        }
        any_has_run
    }
}
