//! Finding the ring for a destination, and opening the rings that are missing or too shallow.

use std::net::IpAddr;

use shunt_device::{Errand, Pacing, multicast_mac};
use shunt_netlink::{Link, LinkKind, Mac, Route, RouteKind, RouteQuery};
use shunt_ring::{Backend, CommandQueue, IpoibPeer};
use shunt_stats::Reason;
use shunt_sys::Clock;

use super::ipoib::Question;
use super::{Absence, Forecast, RETRY_AFTER, RingSlot, Rings};
use crate::kernel::{Chosen, Kernel};
use crate::lifecycle::Obstacle;
use crate::network::{Neighbour, Network};
use crate::socket::Socket;
use crate::{Host, SocketId};

/// The service thread runs commands for this many microseconds, before it turns to its other work.
const COMMAND_BATCH: u64 = 500;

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

/// Slow work that the service thread does for a stack, with the lock free.
pub(crate) enum Need {
    /// With the bytes of datagrams that it should expect to hold.
    Ring(Link, usize),
    /// A ring of `frames`, in place of a card's that holds `present`.
    Depth {
        link: Link,
        present: u32,
        frames: u32,
    },
    /// A ring of the process's own, in place of a leased one.
    OwnRing(Link),
    /// An IPoIB path to find.
    Path(Question),
    Commands(CommandQueue),
    Readings {
        errands: Vec<Errand>,
        /// An interface has changed, so the answers cannot wait for routine housekeeping.
        are_urgent: bool,
    },
    Close(Box<RingSlot>),
}

/// The outcome of such work.
pub struct OpenedRing(Opened);

enum Opened {
    /// The device comes with its interface's addresses.
    Ring(Result<(Chosen, Vec<IpAddr>), Reason>, Link),
    /// The device is missing if no deeper queue could be had. The present one then has to do.
    Deeper(u32, Option<Backend>),
    Path(Question, Option<IpoibPeer>),
    CommandsRun,
    UrgentReadings,
    Nothing,
}

impl OpenedRing {
    pub(crate) fn is_of_commands(&self) -> bool {
        matches!(self.0, Opened::CommandsRun)
    }

    /// Whether sockets may have to leave a ring once it has been installed.
    pub fn calls_for_sweep(&self) -> bool {
        matches!(self.0, Opened::UrgentReadings)
    }
}

impl Need {
    /// Whether it would add nothing to `other`.
    pub(crate) fn repeats(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Path(one), Self::Path(other)) => one == other,
            (Self::Commands(one), Self::Commands(other)) => one == other,
            _ => false,
        }
    }

    pub(crate) fn open(self, kernel: &mut dyn Kernel, host: &Host) -> OpenedRing {
        OpenedRing(match self {
            // This thread stays outside a `chroot`, so it has the last word.
            Self::Ring(link, _) if !Backend::eligible(&link, host.settings()) => {
                Opened::Ring(Err(Reason::Interface), link)
            }
            Self::Ring(link, backlog) => {
                let opened = kernel.open_device(&link, backlog).and_then(|device| {
                    // Changes during the opening were missed. This thread sees later ones only
                    // after it has installed the ring.
                    let is_same = kernel.link(link.index).as_ref() == Ok(&link);
                    is_same
                        .then(|| (device, kernel.addresses(link.index)))
                        .ok_or(Reason::PathChanged)
                });
                Opened::Ring(opened, link)
            }
            Self::Depth { link, present, frames } => {
                let deeper = Backend::open_deeper(&link, host.settings(), present, frames);
                Opened::Deeper(link.index, deeper)
            }
            Self::OwnRing(link) => {
                Opened::Deeper(link.index, Backend::open_own_ring(&link, host.settings()))
            }
            Self::Path(question) => Opened::Path(question, question.ask(kernel)),
            Self::Commands(queue) => {
                let deadline = Clock::exact() + COMMAND_BATCH;
                // A new rule could get the handle of one that the watcher has destroyed.
                while !host.has_taken_streams() && queue.run_next() && Clock::exact() < deadline {}
                Opened::CommandsRun
            }
            Self::Readings { errands, are_urgent } => {
                errands.into_iter().for_each(|errand| errand());
                if are_urgent { Opened::UrgentReadings } else { Opened::Nothing }
            }
            Self::Close(slot) => {
                drop(slot);
                Opened::Nothing
            }
        })
    }
}

impl Rings {
    /// Leaves an interface without a ring for a while.
    fn refuse(&mut self, interface: u32, reason: Reason) {
        let until = Clock::exact() + RETRY_AFTER;
        self.absent.insert(interface, Absence::Refused { reason, until });
    }

    pub(crate) fn forecast(&mut self) -> &mut Forecast {
        &mut self.forecast
    }

    /// Takes back a reservation of `bytes` that was refused, and leaves the device as it is.
    pub(crate) fn cancel_reservation(&mut self, index: usize, bytes: usize) {
        self.backlogs.entry(index).and_modify(|backlog| *backlog -= bytes);
    }

    /// Puts a newly opened ring, or path, to work.
    pub(crate) fn install(&mut self, OpenedRing(opened): OpenedRing, network: &Network) {
        if matches!(opened, Opened::Ring(..) | Opened::Deeper(..)) {
            self.resumable.append(&mut self.postponed);
        }
        match opened {
            Opened::Ring(opened, link) => {
                let (interface, host) = (link.index, self.host);
                let opened = if network.is_open() { opened } else { Err(Reason::PathChanged) };
                match opened
                    .and_then(|(device, addresses)| RingSlot::new(device, link, addresses, host))
                {
                    Ok(slot) => _ = self.insert(slot),
                    Err(Reason::PathChanged) => {}
                    Err(reason) => return self.refuse(interface, reason),
                }
                self.absent.remove(&interface);
            }
            Opened::Deeper(interface, device) => self.install_deeper(interface, device),
            Opened::Path(Question { route, hardware }, peer) => {
                if let Some(slot) = self.find(route.interface, None).and_then(|it| self.slot(it)) {
                    let mac = peer.and_then(|peer| slot.ring.device().add_ipoib_peer(&peer).ok());
                    slot.paths.answer(route.next_hop, hardware, mac, Clock::exact());
                }
            }
            Opened::UrgentReadings => self.open_slots().for_each(|slot| slot.maintain(true)),
            Opened::CommandsRun | Opened::Nothing => {}
        }
    }

    /// Has a socket try to steer its flow again once the next ring has opened.
    pub(crate) fn postpone(&mut self, id: SocketId) {
        self.postponed.insert(id);
    }

    /// Whether some socket that was postponed has yet to try again.
    pub(crate) fn has_resumable(&self) -> bool {
        !self.resumable.is_empty()
    }

    pub(crate) fn take_resumable(&mut self) -> Option<SocketId> {
        self.resumable.pop_first()
    }

    /// Whether the service thread has yet to open some interface's first ring.
    pub(crate) fn is_opening(&self) -> bool {
        self.absent.values().any(|absence| matches!(absence, Absence::Opening))
    }

    /// Asks for a ring of the process's own if a slot has outgrown a leased one. Returns whether
    /// that is on its way.
    pub(super) fn end_outgrown_lease(&mut self, index: usize) -> bool {
        let (host, stack) = (self.host, self.stack);
        let Some(RingSlot { ring, depth, .. }) = self.slot(index) else { return false };
        if !ring.device().has_outgrown_lease() {
            return false;
        }
        if depth.asked == 0 && !host.is_winding_down() {
            depth.asked = host.settings().receive_queue;
            depth.is_opening = host.want(stack, Need::OwnRing(ring.link().clone())).is_ok();
        }
        depth.is_opening || depth.successor.is_some()
    }

    fn install_deeper(&mut self, interface: u32, device: Option<Backend>) {
        let (Some(index), host) = (self.find(interface, None), self.host) else { return };
        let Some(old) = self.slot(index).filter(|slot| slot.depth.is_opening) else { return };
        (old.depth.is_opening, old.depth.successor) = (false, device.map(Box::new));
        // On IPoIB a sender's headers name a peer that only this device knows.
        if !old.ring.is_unused()
            || old.ring.link().kind == LinkKind::Infiniband
            || !old.ring.device().unsent().is_empty()
        {
            old.condemned |= old.depth.successor.is_some();
        } else if let Some(new) = old.take_successor(host) {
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

/// Finds rings for one call, and asks for those that are missing.
pub(crate) struct Opener<'a> {
    pub(crate) rings: &'a mut Rings,
    pub(crate) network: &'a mut Network,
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
                    return Err(self.want(Need::Path(Question { route, hardware })));
                };
                known?
            }
            _ => self.network.neighbour((interface, next_hop)).ok_or(Reason::Unresolved)?,
        };
        Ok(Hop { slot, route, mac })
    }

    /// The slot of the ring that sockets share on `interface`.
    pub(crate) fn shared(&mut self, interface: u32) -> Result<usize, Obstacle> {
        self.rings.shunned_at = None;
        let index = self.rings.find(interface, None).ok_or_else(|| self.ask_for_ring(interface))?;
        match self.rings.slot(index) {
            Some(slot) if slot.is_serviceable() => Ok(index),
            Some(slot) if slot.depth.successor.is_some() => Err(Obstacle::Opening),
            _ => Err(Reason::DeviceFailed.into()),
        }
    }

    /// Returns why the interface has no ring yet.
    fn ask_for_ring(&mut self, interface: u32) -> Obstacle {
        let now = Clock::exact();
        match self.rings.absent.get(&interface) {
            Some(Absence::Opening) => return Obstacle::Opening,
            Some(&Absence::Refused { reason, until }) if now < until => return reason.into(),
            _ => {}
        }
        let Ok(link) = self.network.kernel().link(interface) else {
            return Reason::Unresolved.into();
        };
        if !Backend::may_be_eligible(&link, self.rings.host.settings()) {
            let reason =
                if link.kind == LinkKind::Tunnel { Reason::Tunnel } else { Reason::Interface };
            self.rings.refuse(interface, reason);
            return reason.into();
        }
        if !link.running {
            return Reason::Unresolved.into();
        }
        let obstacle = self.want(Need::Ring(link, self.rings.forecast.backlog_on(interface)));
        if obstacle == Obstacle::Opening {
            self.rings.absent.insert(interface, Absence::Opening);
        }
        obstacle
    }

    /// The slot that a socket sends on: the `shared` one, or its own if the socket is paced.
    pub(crate) fn for_sender(&mut self, socket: &Socket, shared: usize) -> Result<usize, Reason> {
        let (id, Some(pacing)) = (socket.id(), socket.options.pacing) else { return Ok(shared) };
        let RingSlot { ring, addresses, .. } = self.rings.slot(shared).ok_or(Reason::NoDevice)?;
        if !ring.device().capabilities().pacing {
            return Err(Reason::Pacing);
        }
        let (link, addresses) = (ring.link().clone(), addresses.clone());
        let index = match self.rings.find(link.index, Some(id)) {
            Some(index) => index,
            None => {
                let device = self.network.kernel().open_device(&link, 0)?;
                let mut slot = RingSlot::new(device, link, addresses, self.rings.host)?;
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
        let Rings { slots, forecast, .. } = &mut *self.rings;
        let RingSlot { ring, depth, condemned, .. } =
            slots.get_mut(index).and_then(Option::as_deref_mut).ok_or(Reason::NoDevice)?;
        let Some(needed) = ring.hold_backlog(bytes) else {
            return if self.rings.end_outgrown_lease(index) {
                Err(Obstacle::Opening)
            } else {
                Ok(())
            };
        };
        if needed > depth.asked && !depth.is_opening && !*condemned {
            // Moving flows disturbs them, so a ring that has some gets room to spare.
            let frames = if ring.is_unused() { needed } else { 2 * needed };
            let expected = forecast.backlog_on(ring.link().index);
            let frames = frames.max(ring.device().missing_depth(expected).unwrap_or(0));
            (depth.asked, depth.is_opening) = (frames, true);
            let present = ring.device().capabilities().receive_depth.unwrap_or(0);
            let link = ring.link().clone();
            // This asks for completions, so the ring may be known to be idle when its successor comes.
            ring.device().unsent();
            return Err(self.want(Need::Depth { link, present, frames }));
        }
        match self.rings.slot(index).map(|slot| &slot.depth) {
            Some(depth) if !depth.is_opening && depth.successor.is_none() => Ok(()),
            _ => Err(Obstacle::Opening),
        }
    }

    /// Leaves the work to the service thread, and says that it is under way.
    fn want(&mut self, need: Need) -> Obstacle {
        let wanted = self.rings.host.want(self.rings.stack, need);
        wanted.map_or_else(Obstacle::from, |()| Obstacle::Opening)
    }
}
