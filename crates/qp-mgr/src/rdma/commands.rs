//! A real card's flow rules and registered memory.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use shunt_device::{Commands, Delivery, FlowKey, MemoryKey};
use shunt_sys::{Clock, Lock};
use shunt_verbs::{Flow, FlowRule, LinkMatch, MemoryRegion, ProtectionDomain, QueuePair};

use crate::rule_tag;

/// Its copies share the rules and the regions, whose locks are never held during a command.
#[derive(Clone)]
pub(super) struct CardCommands {
    rules: Arc<Lock<HashMap<FlowKey, Flow>>>,
    /// A rule that matches nothing, for each kind of rule that there has been. The firmware builds
    /// a large table for the first rule of a kind, and destroys it with the last.
    anchors: Arc<Lock<HashMap<FlowKey, Arc<Flow>>>>,
    queue_pair: Arc<QueuePair>,
    regions: Arc<Lock<HashMap<u32, MemoryRegion>>>,
    domain: Arc<ProtectionDomain>,
    /// `None` on IPoIB.
    link: Option<LinkMatch>,
    /// Whether the data path is `mlx5`'s own. The other reads no tag, and copies every payload.
    is_direct: bool,
}

impl CardCommands {
    pub(super) fn new(
        queue_pair: &Arc<QueuePair>,
        domain: Arc<ProtectionDomain>,
        link: Option<LinkMatch>,
        is_direct: bool,
    ) -> Self {
        let (queue_pair, (rules, anchors, regions)) = (Arc::clone(queue_pair), Default::default());
        Self { rules, anchors, queue_pair, regions, domain, link, is_direct }
    }

    /// The anchor for a unicast rule. Multicast rules have tables of their own, and seldom change.
    fn anchor(&self, rule: &FlowRule) -> Option<Arc<Flow>> {
        let nowhere = match rule.flow.local.0 {
            address if address.is_multicast() || rule.delivery == Delivery::Shared => return None,
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), 0),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), 0),
        };
        let flow =
            FlowKey { local: nowhere, remote: rule.flow.remote.map(|_| nowhere), ..rule.flow };
        let known = self.anchors.lock().get(&flow).cloned();
        known.or_else(|| {
            let anchor = Flow::new(&self.queue_pair, &FlowRule { flow, tag: None, ..*rule }, None);
            let anchor = Arc::new(anchor.ok()?);
            self.anchors.lock().insert(flow, Arc::clone(&anchor));
            Some(anchor)
        })
    }

    /// # Safety
    /// As for [`Commands::register`].
    pub(super) unsafe fn add_region(
        &self,
        memory: NonNull<[u8]>,
        writable: bool,
    ) -> shunt_verbs::Result<MemoryKey> {
        // SAFETY: the caller keeps the memory mapped, and no forked child uses Shunt's mappings.
        let region = unsafe { MemoryRegion::new(&self.domain, memory, writable) }?;
        let key = region.key();
        self.regions.lock().insert(key, region);
        Ok(MemoryKey(key))
    }

    /// The kernel's number for a flow's rule.
    pub(super) fn handle(&self, flow: &FlowKey) -> Option<u32> {
        self.rules.lock().get(flow).map(Flow::handle)
    }
}

impl Commands for CardCommands {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        if self.link.is_none() && flow.local.0.is_multicast() {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "IPoIB multicast"));
        } else if self.handle(flow).is_some() {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let tag = rule_tag(flow, delivery, tag).filter(|_| self.is_direct && self.link.is_some());
        let rule = FlowRule { link: self.link, flow: *flow, delivery, tag };
        let (anchor, start) = (self.anchor(&rule), Clock::exact());
        let rule = Flow::new(&self.queue_pair, &rule, anchor.as_deref())?;
        tracing::debug!("made a flow rule in {} us", Clock::exact() - start);
        self.rules.lock().insert(*flow, rule);
        Ok(())
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        let rule = self.rules.lock().remove(flow);
        rule.map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        let key = self.is_direct.then(|| unsafe { self.add_region(memory, false) })?;
        // Every bulk connection would repeat it.
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        key.inspect_err(|error| {
            if !HAS_WARNED.swap(true, Relaxed) {
                tracing::warn!("a bulk connection's sends will be copied: {error}");
            }
        })
        .ok()
    }

    fn deregister(&mut self, key: MemoryKey) {
        let region = self.regions.lock().remove(&key.0);
        drop(region);
    }
}
