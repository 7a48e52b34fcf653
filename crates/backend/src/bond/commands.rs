//! Giving each command to all the members of a bond, or to none.

use std::io;
use std::ops::DerefMut;
use std::ptr::NonNull;
use std::sync::Arc;

use shunt_device::{Commands, Delivery, FlowKey, MemoryKey};
use shunt_sys::Lock;
use slab::Slab;

/// For each registered region, its key on every member.
#[derive(Clone, Default)]
pub(super) struct Regions(Arc<Lock<Slab<Vec<MemoryKey>>>>);

impl Regions {
    pub(super) fn key_on(&self, member: usize, key: MemoryKey) -> Option<MemoryKey> {
        self.0.lock().get(key.0 as usize)?.get(member).copied()
    }
}

pub(super) struct Broadcast<M> {
    members: Vec<M>,
    regions: Regions,
}

impl<M: DerefMut<Target = dyn Commands>> Broadcast<M> {
    pub(super) fn new(members: Vec<M>, regions: Regions) -> Self {
        Self { members, regions }
    }

    fn deregister_each(&mut self, keys: Vec<MemoryKey>) {
        self.members.iter_mut().zip(keys).for_each(|(member, key)| member.deregister(key));
    }
}

impl<M: DerefMut<Target = dyn Commands> + Send> Commands for Broadcast<M> {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        for done in 0..self.members.len() {
            if let Err(error) = self.members[done].steer(flow, delivery, tag) {
                self.members[..done].iter_mut().for_each(|member| _ = member.unsteer(flow));
                return Err(error);
            }
        }
        Ok(())
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        let mut outcome = Ok(());
        for member in &mut self.members {
            outcome = member.unsteer(flow).and(outcome);
        }
        outcome
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        let keys = self.members.iter_mut().map_while(|it| unsafe { it.register(memory) });
        let keys: Vec<_> = keys.collect();
        if keys.len() < self.members.len() {
            self.deregister_each(keys);
            return None;
        }
        Some(MemoryKey(self.regions.0.lock().insert(keys) as u32))
    }

    fn deregister(&mut self, key: MemoryKey) {
        let keys = self.regions.0.lock().try_remove(key.0 as usize);
        self.deregister_each(keys.unwrap_or_default());
    }
}
