//! Finding the ring for a destination, and opening the rings that are missing or too shallow.

use shunt_device::{Pacing, multicast_mac};
use shunt_netlink::{Link, LinkKind, Mac, Route, RouteKind, RouteQuery};
use shunt_ring::{Backend, IpoibPeer};
use shunt_settings::Settings;
use shunt_stats::Reason;
use shunt_sys::Clock;

use super::ipoib::Question;
use super::{Absence, RETRY_AFTER, RingSlot, Rings};
use crate::kernel::{Chosen, Kernel};
use crate::lifecycle::Obstacle;
use crate::network::{Neighbour, Network};
use crate::socket::Socket;

/// Who opens a ring that does not exist yet, which takes milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// The call that needs it.
    Now,
    /// The service thread.
    Soon,
}

/// The way to a destination.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hop {
    pub(crate) slot: usize,
    pub(crate) route: Route,
    pub(crate) mac: Mac,
}

impl Hop {
    pub(crate) fn neighbour(&self) -> Neighbour {
        (self.route.interface, self.route.next_hop)
    }
}

/// Slow work for a stack: a ring to open, or an IPoIB path to find.
#[derive(PartialEq)]
pub(crate) enum Need {
    /// With the bytes of datagrams that it should expect to hold.
    Ring(Link, usize),
    /// A ring of `frames`, in place of a card's that holds `present`.
    Depth {
        link: Link,
        present: u32,
        frames: u32,
    },
    Path(Question),
}

/// The outcome of opening a ring, or a path on one.
pub struct OpenedRing(Opened);

enum Opened {
    Ring(Result<Chosen, Reason>, Link),
    /// The device is missing if no deeper queue could be had. The present one then has to do.
    Deeper(u32, Option<Backend>),
    Path(Question, Option<IpoibPeer>),
}

impl Need {
    pub(crate) fn open(self, kernel: &dyn Kernel, settings: &Settings) -> OpenedRing {
        OpenedRing(match self {
            Self::Ring(link, backlog) => Opened::Ring(kernel.open_device(&link, backlog), link),
            Self::Depth { link, present, frames } => {
                Opened::Deeper(link.index, Backend::open_deeper(&link, settings, present, frames))
            }
            Self::Path(question) => Opened::Path(question, question.ask()),
        })
    }
}

impl Rings {
    /// Leaves an interface without a ring for a while.
    fn refuse(&mut self, interface: u32, reason: Reason) {
        let until = Clock::exact() + RETRY_AFTER;
        self.absent.insert(interface, Absence::Refused { reason, until });
    }

    /// An adopted UDP socket has a receive buffer of `bytes`.
    pub(crate) fn expect_backlog(&mut self, bytes: usize) {
        self.expected_backlog = self.expected_backlog.max(bytes);
    }

    /// Takes back a reservation of `bytes` that was refused, and leaves the device as it is.
    pub(crate) fn cancel_reservation(&mut self, index: usize, bytes: usize) {
        self.backlogs.entry(index).and_modify(|backlog| *backlog -= bytes);
    }

    /// Puts a newly opened ring, or path, to work.
    pub(crate) fn install(&mut self, OpenedRing(opened): OpenedRing, network: &mut Network) {
        match opened {
            Opened::Ring(device, link) => {
                let interface = link.index;
                match device.and_then(|device| RingSlot::new(device, link, network, self.host)) {
                    Ok(slot) => _ = self.insert(slot),
                    Err(Reason::PathChanged) => {}
                    Err(reason) => return self.refuse(interface, reason),
                }
                self.absent.remove(&interface);
            }
            Opened::Deeper(interface, device) => self.install_deeper(interface, device, network),
            Opened::Path(Question { route, hardware }, peer) => {
                if let Some(slot) = self.find(route.interface, None).and_then(|it| self.slot(it)) {
                    let mac = peer.and_then(|peer| slot.ring.device().add_ipoib_peer(&peer).ok());
                    slot.paths.answer(route.next_hop, hardware, mac, Clock::exact());
                }
            }
        }
    }

    fn install_deeper(&mut self, interface: u32, device: Option<Backend>, network: &mut Network) {
        let (Some(index), host) = (self.find(interface, None), self.host) else { return };
        let Some(old) = self.slot(index).filter(|slot| slot.depth.is_opening) else { return };
        (old.depth.is_opening, old.depth.successor) = (false, device.map(Box::new));
        // On IPoIB a sender's headers name a peer that only this device knows.
        if !old.ring.is_unused()
            || old.ring.link().kind == LinkKind::Infiniband
            || !old.ring.device().unsent().is_empty()
        {
            old.condemned |= old.depth.successor.is_some();
        } else if let Some(new) = old.take_successor(network, host) {
            self.replace(index, Some(new));
        }
    }

    fn insert(&mut self, slot: Box<RingSlot>) -> usize {
        let index = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        self.slots.resize_with(self.slots.len().max(index + 1), || None);
        self.slots[index] = Some(slot);
        self.sleepers.wake_leader();
        index
    }
}

/// Finds rings for one call, and gets those that are missing with that call's urgency.
pub(crate) struct Opener<'a> {
    pub(crate) rings: &'a mut Rings,
    pub(crate) network: &'a mut Network,
    pub(crate) urgency: Urgency,
}

impl Opener<'_> {
    /// Finds the shared ring and the neighbour that the kernel would use.
    pub(crate) fn resolve(&mut self, query: &RouteQuery) -> Result<Hop, Obstacle> {
        let route = self.network.route(query)?;
        let (slot, now) = (self.shared(route.interface)?, Clock::exact());
        let shared = self.rings.slot(slot).ok_or(Reason::NoDevice)?;
        let Route { interface, next_hop, .. } = route;
        let mac = match (route.kind, shared.ring.link().kind) {
            (RouteKind::Multicast { .. }, LinkKind::Infiniband) => Err(Reason::Interface)?,
            (RouteKind::Multicast { .. }, _) => {
                return Ok(Hop { slot, route, mac: multicast_mac(query.destination) });
            }
            (_, LinkKind::Infiniband) => {
                let hardware = self.network.kernel().ipoib_neighbour(interface, next_hop);
                let hardware = hardware.ok_or(Reason::Unresolved)?;
                let Some(known) = shared.paths.find(next_hop, hardware, now) else {
                    self.want(Need::Path(Question { route, hardware }))?;
                    return Err(Obstacle::Opening);
                };
                known?
            }
            _ => self.network.neighbour((interface, next_hop)).ok_or(Reason::Unresolved)?,
        };
        Ok(Hop { slot, route, mac })
    }

    /// The slot of the ring that sockets share on `interface`.
    pub(crate) fn shared(&mut self, interface: u32) -> Result<usize, Obstacle> {
        if self.rings.find(interface, None).is_none() {
            self.ask_for_ring(interface)?;
        }
        let index = self.rings.find(interface, None).ok_or(Reason::NoDevice)?;
        match self.rings.slot(index) {
            Some(slot) if slot.is_serviceable() => Ok(index),
            Some(slot) if slot.depth.successor.is_some() => Err(Obstacle::Opening),
            _ => Err(Reason::DeviceFailed.into()),
        }
    }

    fn ask_for_ring(&mut self, interface: u32) -> Result<(), Obstacle> {
        let now = Clock::exact();
        match self.rings.absent.get(&interface) {
            Some(Absence::Opening) => return Err(Obstacle::Opening),
            Some(&Absence::Refused { reason, until }) if now < until => return Err(reason.into()),
            _ => {}
        }
        let link = self.network.kernel().link(interface).map_err(|_| Reason::Unresolved)?;
        if !Backend::eligible(&link, self.rings.host.settings()) {
            let reason =
                if link.kind == LinkKind::Tunnel { Reason::Tunnel } else { Reason::Interface };
            self.rings.refuse(interface, reason);
            return Err(reason.into());
        }
        if !link.running {
            return Err(Reason::Unresolved.into());
        }
        self.rings.absent.insert(interface, Absence::Opening);
        self.want(Need::Ring(link, self.rings.expected_backlog))
    }

    /// The slot that a socket sends on: the `shared` one, or its own if the socket is paced.
    pub(crate) fn for_sender(&mut self, socket: &Socket, shared: usize) -> Result<usize, Reason> {
        let (id, Some(pacing)) = (socket.id(), socket.options.pacing) else { return Ok(shared) };
        let ring = self.rings.ring(shared).ok_or(Reason::NoDevice)?;
        if !ring.device().capabilities().pacing {
            return Err(Reason::Pacing);
        }
        let link = ring.link().clone();
        let index = match self.rings.find(link.index, Some(id)) {
            Some(index) => index,
            None => {
                let device = self.network.kernel().open_device(&link, 0)?;
                let mut slot = RingSlot::new(device, link, self.network, self.rings.host)?;
                slot.paced = Some((id, Pacing::default()));
                self.rings.insert(slot)
            }
        };
        let slot = self.rings.slot(index).filter(|it| it.is_serviceable());
        let slot = slot.ok_or(Reason::DeviceFailed)?;
        if slot.paced != Some((id, pacing)) {
            slot.ring.device().pace(Some(pacing)).map_err(|_| Reason::Pacing)?;
            slot.paced = Some((id, pacing));
        }
        Ok(index)
    }

    /// Changes one socket's share of a ring's room for unread datagrams, from `old` to `new` bytes.
    /// [`Obstacle::Opening`] means that a deeper ring is on its way, so new flows should wait.
    pub(crate) fn reserve(&mut self, index: usize, old: usize, new: usize) -> Result<(), Obstacle> {
        let backlog = self.rings.backlogs.entry(index).or_default();
        *backlog = (*backlog + new).saturating_sub(old);
        let bytes = *backlog;
        let RingSlot { ring, depth, condemned, .. } =
            self.rings.slot(index).ok_or(Reason::NoDevice)?;
        let Some(needed) = ring.hold_backlog(bytes) else { return Ok(()) };
        if needed > depth.asked && !depth.is_opening && !*condemned {
            // Moving flows disturbs them, so a ring that has some gets room to spare.
            let frames = if ring.is_unused() { needed } else { 2 * needed };
            (depth.asked, depth.is_opening) = (frames, true);
            let present = ring.device().capabilities().receive_depth.unwrap_or(0);
            let link = ring.link().clone();
            // This asks for completions, so the ring may be known to be idle when its successor comes.
            ring.device().unsent();
            self.want(Need::Depth { link, present, frames })?;
        }
        match self.rings.slot(index).map(|slot| &slot.depth) {
            Some(depth) if !depth.is_opening && depth.successor.is_none() => Ok(()),
            _ => Err(Obstacle::Opening),
        }
    }

    /// Does the work now, or leaves it to the service thread and says that it is under way.
    fn want(&mut self, need: Need) -> Result<(), Obstacle> {
        // The subnet can be slow to give a path, so no call waits for one.
        let is_now = self.urgency == Urgency::Now && !matches!(need, Need::Path(_));
        let (host, stack) = (self.rings.host, self.rings.stack);
        if is_now {
            self.rings.install(need.open(self.network.kernel(), host.settings()), self.network);
        } else {
            host.want(stack, need);
        }
        host.wake_service()?;
        if is_now { Ok(()) } else { Err(Obstacle::Opening) }
    }
}
