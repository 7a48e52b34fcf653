//! A socket's flows while a slow device is making or removing their rules.
//!
//! An exclusive flow counts as the socket's from when its rule is asked for, until the rule is gone.
//! A shared group is admitted only once its rule is in force, and leaves without waiting.

use std::collections::HashSet;

use shunt_device::{Delivery, FlowKey};
use shunt_ring::RuleState;
use shunt_sys::realtime_nanos;

use super::learning::LONGEST_PAUSE;
use super::{Release, Steering};
use crate::carrier::Context;
use crate::carrier::datagram::filter::{GroupKey, Selector};
use crate::lifecycle::Obstacle;
use crate::rings::RuleChanges;
use crate::socket::Socket;

/// A flow whose rule has been asked for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Awaited {
    flow: FlowKey,
    pub(super) slot: usize,
    /// Set for a shared group: what to admit.
    shared: Option<Selector>,
    /// Its frames wait until the rule is known to be made, which gives the kernel time to deliver the
    /// last that missed it. Only a socket's sole flow is held, or another's frames would overtake it.
    is_held: bool,
}

impl Steering {
    /// Steers a flow, now or as soon as the device has made its rule. A group has a `selector`.
    pub(super) fn add_rule(
        &mut self,
        (flow, wanted): (FlowKey, Delivery),
        selector: Option<Selector>,
        slot: usize,
        socket: &Socket,
        cx: &mut Context,
    ) -> Result<(), Obstacle> {
        if self.awaited.iter().any(|it| it.is_held || (it.flow, it.slot) == (flow, slot)) {
            return Err(Obstacle::Busy);
        }
        let is_alone = self.flows.is_empty()
            && self.awaited.is_empty()
            && self.groups.as_ref().is_none_or(|groups| groups.steered().next().is_none())
            && socket.multicast.membership(1).is_none();
        let is_in_force = cx.rings.steer(slot, (&flow, wanted), socket.id())?;
        let delivery = cx.rings.ring(slot).and_then(|ring| ring.delivery(&flow)).unwrap_or(wanted);
        let shared = selector.filter(|_| delivery == Delivery::Shared);
        if let Some(selector) = selector.filter(|_| shared.is_none()) {
            self.groups_or_new().admit(selector, slot, delivery, 0);
        }
        let awaited = Awaited { flow, slot, shared, is_held: shared.is_none() && is_alone };
        if is_in_force {
            self.note_steered(awaited, socket, cx);
            return Ok(());
        }
        self.awaited.push(awaited);
        if shared.is_none() && !is_alone {
            cx.rings.claim(slot, &flow, socket.id());
            self.kernel_is_older = true;
        }
        cx.rings.await_commands(socket.id());
        Ok(())
    }

    fn note_steered(
        &mut self,
        Awaited { slot, shared, .. }: Awaited,
        socket: &Socket,
        cx: &mut Context,
    ) {
        cx.rings.ring(slot).inspect(|ring| socket.publish_accelerated(&ring.link().name));
        if let Some(selector) = shared {
            self.groups_or_new().admit(selector, slot, Delivery::Shared, realtime_nanos());
        }
        self.kernel_is_older = true;
    }

    /// Claims the flows whose rules have been made. Returns false if any has been refused.
    pub(crate) fn follow_rules(&mut self, socket: &Socket, cx: &mut Context) -> bool {
        let mut refused = Vec::new();
        for awaited in std::mem::take(&mut self.awaited) {
            match cx.rings.rule_state(awaited.slot, &awaited.flow) {
                RuleState::Pending => self.awaited.push(awaited),
                RuleState::Settled => {
                    cx.rings.claim(awaited.slot, &awaited.flow, socket.id());
                    self.note_steered(awaited, socket, cx);
                }
                RuleState::Refused => {
                    cx.rings.claim(awaited.slot, &awaited.flow, socket.id());
                    let ring = cx.rings.ring(awaited.slot);
                    ring.into_iter().for_each(|it| it.forget(&awaited.flow, socket.id().0));
                    refused.push((awaited.flow, awaited.slot));
                }
            }
        }
        if !self.awaited.is_empty() {
            cx.rings.await_commands(socket.id());
        }
        if refused.is_empty() {
            return true;
        }
        // These have had no datagram on a ring, so nothing is left to drain.
        self.flows.retain(|it| !refused.contains(&(it.key, it.slot)));
        let port = self.options.local.port;
        if let Some(groups) = self.groups() {
            let is_refused =
                |&(key, slot): &(GroupKey, _)| refused.contains(&(key.flow(port), slot));
            let keys: Vec<_> = groups.steered().filter(is_refused).map(|it| it.0).collect();
            groups.remove(|key| keys.contains(&key), realtime_nanos(), |_| None);
        }
        self.revise_reservations(socket, cx);
        (self.until_look, self.pause) = (LONGEST_PAUSE, LONGEST_PAUSE);
        false
    }

    /// Takes the frames of a held flow from now on, although its rule may not be settled.
    pub(crate) fn claim_held(&mut self, socket: &Socket, cx: &mut Context) {
        for Awaited { flow, slot, .. } in self.awaited.iter().filter(|it| it.is_held) {
            cx.rings.claim(*slot, flow, socket.id());
            self.kernel_is_older = true;
        }
    }

    /// Stops waiting for the shared groups that are chosen, and for the flows that are `leaving`.
    pub(super) fn stop_awaiting(
        &mut self,
        is_chosen_group: impl Fn(GroupKey, usize) -> bool,
        leaving: &[(FlowKey, usize)],
        socket: &Socket,
        cx: &mut Context,
    ) {
        self.awaited.retain(|&Awaited { flow, slot, shared, .. }| {
            match shared {
                Some((key, _)) if is_chosen_group(key, slot) => {
                    cx.rings.withdraw(slot, &flow, socket.id())
                }
                None if leaving.contains(&(flow, slot)) => cx.rings.claim(slot, &flow, socket.id()),
                _ => return true,
            }
            false
        });
    }

    /// Keeps a release until its rules are gone.
    pub(crate) fn keep_release(&mut self, release: Release) {
        let leaving = self.leaving.get_or_insert_default();
        leaving.flows.extend(release.flows);
        leaving.groups.extend(release.groups);
        // Whatever a ring brings meanwhile is from before the release.
        self.released_at = u64::MAX;
    }

    /// The part of its releases whose rules are gone, or need not be waited for.
    pub(crate) fn take_release(&mut self, socket: &Socket, cx: &mut Context) -> Option<Release> {
        let (mut leaving, port) = (self.leaving.take()?, self.options.local.port);
        let mut is_gone = |flow: &FlowKey, slot| {
            cx.rings.ring(slot).is_none_or(|ring| {
                ring.delivery(flow) != Some(Delivery::Exclusive)
                    || ring.rule_state(flow) != RuleState::Pending
            })
        };
        let flows: Vec<_> =
            leaving.flows.extract_if(.., |(flow, slot)| is_gone(flow, *slot)).collect();
        // The device goes on meanwhile, so it is not asked twice about one flow.
        let mut groups = std::mem::take(&mut leaving.groups);
        if !leaving.flows.is_empty() {
            let staying: HashSet<_> = leaving.flows.iter().copied().collect();
            let is_staying =
                |key: &GroupKey, slot: &mut _| staying.contains(&(key.flow(port), *slot));
            leaving.groups = groups.extract_if(is_staying).collect();
            self.leaving = Some(leaving);
            cx.rings.await_commands(socket.id());
        }
        (!flows.is_empty()).then_some(Release { flows, groups })
    }

    /// The commands that its new flows are waiting for. A shared group has a rule of its own.
    pub(crate) fn additions(&self, cx: &mut Context) -> RuleChanges {
        let rules = self.awaited.iter().flat_map(|it| {
            let group = it.shared.map(|_| FlowKey::group(it.flow.local.0));
            group.into_iter().chain([it.flow]).map(|flow| (flow, it.slot))
        });
        cx.rings.rule_changes(&rules.collect::<Vec<_>>())
    }

    /// The commands that its releases are waiting for.
    pub(crate) fn removals(&self, cx: &mut Context) -> RuleChanges {
        cx.rings.rule_changes(self.leaving.as_ref().map_or(&[], |it| &it.flows))
    }
}
