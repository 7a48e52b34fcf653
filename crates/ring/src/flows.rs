//! The flow table: which sockets a received packet belongs to.

use std::cell::Cell;
use std::collections::HashMap;

use foldhash::fast::RandomState;
use shunt_device::{Delivery, FlowKey, Protocol};
use smallvec::SmallVec;

use crate::signature::Signature;
use crate::{Ip, Packet};

pub(crate) const NOBODY: u32 = u32::MAX;

/// A [`FlowKey`] in the form that packets are compared in. Any source is `::` and port 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    local: Ip,
    remote: Ip,
    local_port: u16,
    remote_port: u16,
    protocol: Protocol,
}

impl From<&FlowKey> for Key {
    fn from(flow: &FlowKey) -> Self {
        let (remote, remote_port) =
            flow.remote.map_or_else(Default::default, |(ip, port)| (ip.into(), port));
        let (local, local_port) = flow.local;
        Self { local: local.into(), remote, local_port, remote_port, protocol: flow.protocol }
    }
}

/// One steered flow.
#[derive(Debug)]
pub(crate) struct Flow {
    key: Key,
    pub(crate) any_source: bool,
    pub(crate) delivery: Delivery,
    /// Empty in a free entry, and more than one only for multicast.
    pub(crate) owners: SmallVec<[u32; 2]>,
    /// The owner if there is exactly one, or else a number that no owner has.
    pub(crate) sole_owner: u32,
    pub(crate) signature: Signature,
    /// Its rule has been removed, or is about to be.
    is_unsteered: bool,
    /// A packet has come since this was last cleared.
    pub(crate) is_active: Cell<bool>,
}

impl Flow {
    fn change_owners(&mut self, change: impl FnOnce(&mut SmallVec<[u32; 2]>)) {
        change(&mut self.owners);
        self.sole_owner = if let [owner] = self.owners[..] { owner } else { NOBODY };
    }

    #[inline(always)]
    fn matches(&self, packet: &Packet<'_>) -> bool {
        let key = &self.key;
        key.local_port == packet.destination_port()
            && key.protocol == packet.protocol
            && key.local == packet.destination()
            && (self.any_source
                || key.remote_port == packet.source_port() && key.remote == packet.source())
    }
}

/// A flow's tag is its index plus one.
#[derive(Debug, Default)]
pub(crate) struct Flows {
    entries: Vec<Flow>,
    indices: HashMap<Key, u32, RandomState>,
    free: Vec<u32>,
    /// The tag of the last flow found, which stands in where a device reports none.
    recent: u32,
}

impl Flows {
    #[inline(always)]
    pub(crate) fn find(&mut self, packet: &Packet<'_>) -> Option<&Flow> {
        let mut index = self.likely_index(packet.frame.tag);
        if !self
            .entries
            .get(index)
            .is_some_and(|flow| flow.matches(packet) && !flow.owners.is_empty())
        {
            index = self.search(packet)?;
        }
        self.entries.get(index)
    }

    /// The flow that a frame with this tag most likely belongs to. It may be a free entry.
    #[inline(always)]
    pub(crate) fn likely(&self, tag: u32) -> Option<&Flow> {
        self.entries.get(self.likely_index(tag))
    }

    #[inline(always)]
    fn likely_index(&self, tag: u32) -> usize {
        if tag == 0 { self.recent } else { tag }.wrapping_sub(1) as usize
    }

    #[inline(never)]
    fn search(&mut self, packet: &Packet<'_>) -> Option<usize> {
        let exact = Key {
            local: packet.destination(),
            remote: packet.source(),
            local_port: packet.destination_port(),
            remote_port: packet.source_port(),
            protocol: packet.protocol,
        };
        let any_source = Key { remote: Ip::default(), remote_port: 0, ..exact };
        let index = *self.indices.get(&exact).or_else(|| self.indices.get(&any_source))?;
        self.recent = index + 1;
        Some(index as usize)
    }

    pub(crate) fn owners(&self, flow: &FlowKey) -> &[u32] {
        self.indices.get(&flow.into()).map_or(&[], |&index| &self.entries[index as usize].owners)
    }

    pub(crate) fn delivery(&self, flow: &FlowKey) -> Option<Delivery> {
        self.indices.get(&flow.into()).map(|&index| self.entries[index as usize].delivery)
    }

    pub(crate) fn take_activity(&self, flow: &FlowKey) -> bool {
        self.indices.get(&flow.into()).is_some_and(|&it| self.entries[it as usize].is_active.take())
    }

    /// Returns the flow's tag.
    pub(crate) fn add(&mut self, flow: &FlowKey, delivery: Delivery, owner: u32) -> u32 {
        let key = Key::from(flow);
        let index = *self.indices.entry(key).or_insert_with(|| {
            let entry = Flow {
                key,
                any_source: flow.remote.is_none(),
                delivery,
                owners: SmallVec::new(),
                sole_owner: NOBODY,
                signature: Signature::of(flow),
                is_unsteered: false,
                is_active: Cell::new(true),
            };
            let Some(index) = self.free.pop() else {
                self.entries.push(entry);
                return self.entries.len() as u32 - 1;
            };
            self.entries[index as usize] = entry;
            index
        });
        self.entries[index as usize].change_owners(|owners| owners.push(owner));
        index + 1
    }

    pub(crate) fn is_unsteered(&self, flow: &FlowKey) -> bool {
        self.indices.get(&flow.into()).is_some_and(|&it| self.entries[it as usize].is_unsteered)
    }

    pub(crate) fn note_unsteered(&mut self, flow: &FlowKey) {
        if let Some(&index) = self.indices.get(&flow.into()) {
            self.entries[index as usize].is_unsteered = true;
        }
    }

    pub(crate) fn transfer(&mut self, flow: &FlowKey, from: u32, to: u32) {
        let Some(&index) = self.indices.get(&flow.into()) else { return };
        self.entries[index as usize].change_owners(|owners| {
            owners.iter_mut().filter(|owner| **owner == from).for_each(|owner| *owner = to);
        });
    }

    pub(crate) fn remove(&mut self, flow: &FlowKey, owner: u32) {
        let Some(&index) = self.indices.get(&flow.into()) else { return };
        let entry = &mut self.entries[index as usize];
        entry.change_owners(|owners| owners.retain(|other| *other != owner));
        if entry.owners.is_empty() {
            self.indices.remove(&flow.into());
            self.free.push(index);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.indices.is_empty()
    }
}
