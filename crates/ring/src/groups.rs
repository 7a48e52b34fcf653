//! The multicast groups that a ring has flows for, and the device's rules for those flows.
//!
//! A rule for a port misses fragments, so a shared group also has a rule for its address alone.
//! A card would give the ring two copies of a packet that matched both that rule and an exclusive
//! one. So all the flows of one group have the same delivery.

use std::collections::HashMap;
use std::io;

use foldhash::fast::RandomState;
use shunt_device::{Commands, Delivery, FlowKey};

use crate::Ip;

#[derive(Debug)]
struct Group {
    delivery: Delivery,
    flows: usize,
}

#[derive(Debug)]
pub(crate) struct Groups {
    groups: HashMap<Ip, Group, RandomState>,
    /// As [`shunt_device::Capabilities::whole_groups`].
    are_whole: bool,
}

impl Groups {
    pub(crate) fn new(are_whole: bool) -> Self {
        Self { groups: HashMap::default(), are_whole }
    }

    /// How the flows of the group with this address are steered, if it has any.
    pub(crate) fn delivery(&self, address: Ip) -> Option<Delivery> {
        self.groups.get(&address).map(|group| group.delivery)
    }

    /// The delivery that a new flow gets if it asks for `wanted`.
    pub(crate) fn delivery_for(&self, flow: &FlowKey, wanted: Delivery) -> io::Result<Delivery> {
        match (self.delivery(flow.local.0.into()), wanted) {
            (Some(Delivery::Exclusive), Delivery::Shared) => {
                Err(io::ErrorKind::ResourceBusy.into())
            }
            (present, _) => Ok(present.unwrap_or(wanted)),
        }
    }

    /// Steers a new flow, whose delivery [`delivery_for`](Self::delivery_for) gave.
    pub(crate) fn add(
        &mut self,
        device: &mut dyn Commands,
        flow: &FlowKey,
        delivery: Delivery,
        tag: u32,
    ) -> io::Result<()> {
        let (address, is_shared) = (flow.local.0, delivery == Delivery::Shared);
        let has_own_rule = !(is_shared && self.are_whole);
        if has_own_rule {
            device.steer(flow, delivery, tag)?;
        }
        if is_shared
            && !self.groups.contains_key(&address.into())
            && let Err(error) = device.steer(&FlowKey::group(address), delivery, tag)
        {
            if has_own_rule {
                remove_rule(device, flow);
            }
            return Err(error);
        }
        self.groups.entry(address.into()).or_insert(Group { delivery, flows: 0 }).flows += 1;
        Ok(())
    }

    /// Forgets a flow, and removes a shared one's rules. Returns whether it was its group's last.
    pub(crate) fn remove(&mut self, device: &mut dyn Commands, flow: &FlowKey) -> bool {
        let address = flow.local.0;
        let Some(group) = self.groups.get_mut(&address.into()) else { return false };
        group.flows -= 1;
        let (is_shared, was_last) = (group.delivery == Delivery::Shared, group.flows == 0);
        if is_shared && !self.are_whole {
            remove_rule(device, flow);
        }
        if was_last {
            self.groups.remove(&address.into());
            if is_shared {
                remove_rule(device, &FlowKey::group(address));
            }
        }
        was_last
    }
}

/// A rule that cannot be removed goes when the device closes, so the failure is only logged.
pub(crate) fn remove_rule(device: &mut dyn Commands, flow: &FlowKey) {
    if let Err(error) = device.unsteer(flow) {
        tracing::debug!(?flow, %error, "cannot remove a flow rule");
    }
}
