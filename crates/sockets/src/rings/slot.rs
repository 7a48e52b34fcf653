//! One ring in a stack, with what the stack knows of its health and its future.

use std::net::IpAddr;

use shunt_device::{Health, Pacing};
use shunt_netlink::Link;
use shunt_ring::{Backend, Ring};
use shunt_stats::Reason;

use super::ipoib::Paths;
use crate::kernel::Chosen;
use crate::review::LinkState;
use crate::{Host, SocketId};

pub(crate) struct RingSlot {
    pub(crate) ring: Ring,
    /// A rate limits a whole send queue, so each paced socket has a ring to itself.
    pub(super) paced: Option<(SocketId, Pacing)>,
    /// A paced ring whose socket is done stays open to drain, until this time at most.
    pub(super) lingers_until: Option<u64>,
    /// Empty except on IPoIB.
    pub(super) paths: Paths,
    /// The watcher that holds its flow rules, or 0.
    pub(crate) watcher: i32,
    pub(super) addresses: Vec<IpAddr>,
    link_running: bool,
    device_up: bool,
    /// The ring closes as soon as nothing uses it.
    pub(super) condemned: bool,
    /// It is condemned because of its interface or its peers, and not its device.
    pub(super) has_link_changed: bool,
    pub(super) depth: Depth,
}

/// How far a ring has got in being replaced by a deeper one.
///
/// A card drops what its queue cannot hold, and a queue cannot grow. So a deeper one is opened
/// while the old one still serves. It takes over once the old one has no flows.
#[derive(Default)]
pub(super) struct Depth {
    /// The most frames that have been asked for. The card may have granted fewer.
    pub(super) asked: u32,
    pub(super) is_opening: bool,
    pub(super) successor: Option<Box<Backend>>,
}

impl RingSlot {
    pub(super) fn new(
        (mut device, fallback): Chosen,
        link: Link,
        addresses: Vec<IpAddr>,
        host: &Host,
    ) -> Result<Box<Self>, Reason> {
        // From now on it takes no reading under the lock.
        drop(device.slow_readings());
        // It has missed any change to its interface since it opened.
        device.note_link_change();
        let mut ring = Ring::new(device, link, host.publisher().ok_or(Reason::NoResources)?);
        ring.put_off_slow_commands();
        ring.set_own_addresses(&addresses);
        ring.counters().fallback.set(&fallback.unwrap_or_default());
        Ok(Box::new(Self {
            ring,
            paced: None,
            lingers_until: None,
            paths: Paths::default(),
            watcher: 0,
            addresses,
            link_running: true,
            device_up: true,
            condemned: false,
            has_link_changed: false,
            depth: Depth::default(),
        }))
    }

    /// Unique among open rings, whose slots are boxed.
    pub(crate) fn id(&self) -> u64 {
        std::ptr::from_ref(self).addr() as u64
    }

    pub(super) fn is_serviceable(&self) -> bool {
        self.link_running && self.device_up && !self.condemned
    }

    pub(super) fn fault(&self) -> Option<Reason> {
        let is_link = self.has_link_changed || !self.link_running;
        (!self.is_serviceable()).then_some(if is_link {
            Reason::PathChanged
        } else {
            Reason::DeviceFailed
        })
    }

    /// Whether it is a ring that all share, or with `Some` one that is that socket's alone.
    pub(super) fn is_for(&self, paced: Option<SocketId>) -> bool {
        self.paced.map(|(id, _)| id) == paced && self.lingers_until.is_none()
    }

    /// Whether it has a paced backlog that is still worth waiting for.
    pub(super) fn lingers(&mut self, now: u64) -> bool {
        let backlog = self.ring.device().paced_backlog();
        let deadline = now + backlog.unwrap_or_default().as_micros() as u64;
        now < *self.lingers_until.get_or_insert(deadline) && backlog.is_some()
    }

    /// Lets the device do its housekeeping. If it fails, the next inspection takes its sockets off.
    pub(super) fn maintain(&mut self, thorough: bool) {
        let health = self.ring.device().maintain(thorough);
        self.ring.release_regions();
        self.device_up = health == Health::Up;
        self.condemned |= health == Health::Failed;
        if thorough {
            self.ring.publish_counters();
        }
    }

    /// Follows a change to its interface, or to a member of its bond.
    pub(super) fn follow_link(&mut self, state: &LinkState) {
        self.ring.device().note_link_change();
        self.maintain(true);
        let opened = self.ring.link();
        let link = state.link.as_ref().filter(|it| (it.mtu, it.mac) == (opened.mtu, opened.mac));
        self.has_link_changed |= link.is_none();
        self.condemned |= link.is_none();
        self.link_running = link.is_some_and(|link| link.running);
        self.ring.set_own_addresses(&state.addresses);
        self.addresses = state.addresses.to_vec();
    }

    /// The ring that is to take its place, if there is one and it still fits the interface.
    pub(super) fn take_successor(&mut self, host: &Host) -> Option<Box<Self>> {
        let device =
            *self.depth.successor.take_if(|_| self.link_running && !self.has_link_changed)?;
        let (link, addresses) = (self.ring.link().clone(), self.addresses.clone());
        let mut new = Self::new((device, None), link, addresses, host).ok()?;
        new.depth.asked = self.depth.asked;
        Some(new)
    }
}
