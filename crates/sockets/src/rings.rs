//! Opening and closing a stack's rings.

mod depth;
mod pacing;

use shunt_device::{Device, Pacing};
use shunt_netlink::{Link, LinkKind};
use shunt_ring::{Backend, IpoibPeer, Ring};
use shunt_stats::Reason;

use self::depth::Depth;
use crate::network::LinkState;
use crate::network::ipoib::{Paths, Question};
use crate::{Host, SECOND, SocketId, Stack};

/// How long an interface without a ring is left alone, unless it changes.
pub(crate) const RETRY_AFTER: u64 = 5 * SECOND;

/// A ring in a stack, with what the stack knows of it.
pub(crate) struct RingSlot {
    pub(crate) ring: Ring,
    /// A rate limits a whole send queue, so each paced socket has a ring to itself.
    pub(crate) paced: Option<(SocketId, Pacing)>,
    /// Its socket is done with it, and it stays open until its backlog has left, or this time.
    lingers_until: Option<u64>,
    /// Empty but on IPoIB.
    pub(crate) paths: Paths,
    /// The watcher that holds its flow rules, or 0.
    pub(crate) watcher: i32,
    pub(crate) link_running: bool,
    pub(crate) device_up: bool,
    /// It closes as soon as nothing uses it.
    pub(crate) condemned: bool,
    depth: Depth,
}

impl RingSlot {
    pub(crate) fn is_serviceable(&self) -> bool {
        self.link_running && self.device_up && !self.condemned
    }

    /// Whether it is the ring that all share, or with `Some` the ring that is that socket's alone.
    fn is_for(&self, paced: Option<SocketId>) -> bool {
        self.paced.map(|(id, _)| id) == paced && self.lingers_until.is_none()
    }

    /// Unique among open ports, which are boxed.
    pub(crate) fn keep_alive_id(&self) -> u64 {
        std::ptr::from_ref(self).addr() as u64
    }
}

/// Work for a stack that takes milliseconds: a ring to open, or a path to find for one.
#[derive(PartialEq)]
pub(crate) struct Wanted {
    stack: u8,
    need: Need,
}

#[derive(PartialEq)]
enum Need {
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

impl Wanted {
    pub(crate) fn path(stack: u8, question: Question) -> Self {
        Self { stack, need: Need::Path(question) }
    }
}

/// A device, and why it is not the one that was wanted.
type Chosen = (Backend, Option<String>);

/// The outcome of opening a ring, or a path on one.
pub struct OpenedRing(Opened);

enum Opened {
    Ring(Link, Result<Chosen, Reason>),
    Deeper(u32, Option<Backend>),
    Path(Question, Option<IpoibPeer>),
}

/// How a ring that does not exist yet is got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// Within this call, which takes milliseconds.
    Now,
    /// By the service thread.
    Soon,
}

impl Host {
    /// Opens one ring that a stack has asked for, with no lock held, and names that stack.
    pub fn open_wanted_ring(&self) -> Option<(u8, OpenedRing)> {
        let wanted = self.state.lock().wanted.pop()?;
        let _raised = self.raise();
        Some((wanted.stack, self.open_needed(wanted.need)))
    }

    fn open_needed(&self, need: Need) -> OpenedRing {
        OpenedRing(match need {
            Need::Ring(link, backlog) => {
                let device = self.open_device(&link, backlog);
                Opened::Ring(link, device)
            }
            Need::Depth { link, present, frames } => Opened::Deeper(
                link.index,
                Backend::open_deeper(&link, self.settings(), present, frames),
            ),
            Need::Path(question) => Opened::Path(question, question.ask()),
        })
    }

    fn open_device(&self, link: &Link, backlog: usize) -> Result<Chosen, Reason> {
        let device = Backend::open_and_explain(link, self.settings(), backlog).map_err(|error| {
            self.report(error.to_string());
            Reason::NoDevice
        });
        if let Ok((device, _)) = &device {
            tracing::info!("{}: accelerating with the {} device", link.name, device.kind().name());
            self.report_success();
            // Even without TCP it has a job: removing the counters' file after a crash.
            let _ = self.start_watcher();
        }
        device
    }
}

impl Stack {
    #[inline(always)]
    pub(crate) fn port(ports: &mut [Option<Box<RingSlot>>], index: usize) -> Option<&mut RingSlot> {
        ports.get_mut(index)?.as_deref_mut()
    }

    pub(crate) fn is_serviceable(&self, port: usize) -> bool {
        self.ports.get(port).and_then(Option::as_deref).is_some_and(RingSlot::is_serviceable)
    }

    pub(crate) fn find_port(&self, interface: u32, paced_for: Option<SocketId>) -> Option<usize> {
        let fits = |port: &RingSlot| port.ring.link().index == interface && port.is_for(paced_for);
        self.ports.iter().position(|port| port.as_deref().is_some_and(fits))
    }

    /// The ring that sockets share on `interface`.
    pub(crate) fn shared_port(
        &mut self,
        interface: u32,
        urgency: Urgency,
    ) -> Result<usize, Reason> {
        if self.find_port(interface, None).is_none() {
            self.ask_for_ring(interface, urgency)?;
        }
        let index = self.find_port(interface, None).ok_or(Reason::NoDevice)?;
        match Self::port(&mut self.ports, index) {
            Some(port) if port.is_serviceable() => Ok(index),
            Some(port) if port.depth.has_successor() => Err(Reason::Opening),
            _ => Err(Reason::DeviceFailed),
        }
    }

    fn ask_for_ring(&mut self, interface: u32, urgency: Urgency) -> Result<(), Reason> {
        let (now, host, stack) = (self.clock.now(), self.host, self.index);
        let network = self.network.as_mut().ok_or(Reason::NoDevice)?;
        match network.links.get(&interface) {
            Some(LinkState::Opening) => return Err(Reason::Opening),
            Some(&LinkState::Refused { reason, until }) if now < until => return Err(reason),
            _ => {}
        }
        let link = network.netlink.link(interface).map_err(|_| Reason::Unresolved)?;
        if !Backend::eligible(&link, host.settings()) {
            let reason =
                if link.kind == LinkKind::Tunnel { Reason::Tunnel } else { Reason::Interface };
            network
                .links
                .insert(interface, LinkState::Refused { reason, until: now + RETRY_AFTER });
            return Err(reason);
        }
        if !link.running {
            return Err(Reason::Unresolved);
        }
        network.links.insert(interface, LinkState::Opening);
        let need = Need::Ring(link, self.expected_backlog());
        self.want(Wanted { stack, need }, urgency)
    }

    /// Does the work now, or leaves it to the service thread and says that it is under way.
    pub(crate) fn want(&mut self, wanted: Wanted, urgency: Urgency) -> Result<(), Reason> {
        match urgency {
            Urgency::Now => self.install_opened(self.host.open_needed(wanted.need)),
            Urgency::Soon => {
                let queued = &mut self.host.state.lock().wanted;
                if !queued.contains(&wanted) {
                    queued.push(wanted);
                }
            }
        }
        match ((self.host.wake_service)(), urgency) {
            (false, _) => Err(Reason::NoResources),
            (true, Urgency::Now) => Ok(()),
            (true, Urgency::Soon) => Err(Reason::Opening),
        }
    }

    /// Puts a newly opened ring, or path, to work.
    pub fn install_ring(&mut self, opened: OpenedRing) {
        self.install_opened(opened);
        self.steer_postponed_groups();
    }

    fn install_opened(&mut self, OpenedRing(opened): OpenedRing) {
        let (link, device) = match opened {
            Opened::Ring(link, device) => (link, device),
            Opened::Deeper(interface, device) => return self.install_deeper(interface, device),
            Opened::Path(question, peer) => return self.install_path(&question, peer),
        };
        let (interface, until) = (link.index, self.clock.now() + RETRY_AFTER);
        let installed = self.install(device, link, None);
        let Some(network) = &mut self.network else { return };
        match installed {
            Ok(_) | Err(Reason::PathChanged) => network.links.remove(&interface),
            Err(reason) => network.links.insert(interface, LinkState::Refused { reason, until }),
        };
    }

    fn install(
        &mut self,
        device: Result<Chosen, Reason>,
        link: Link,
        paced: Option<(SocketId, Pacing)>,
    ) -> Result<usize, Reason> {
        let port = self.make_port(device?, link, paced)?;
        let index = self.ports.iter().position(Option::is_none).unwrap_or_else(|| {
            self.ports.push(None);
            self.ports.len() - 1
        });
        self.ports[index] = Some(port);
        self.sleepers.rouse_leader();
        Ok(index)
    }

    fn make_port(
        &mut self,
        (mut device, fallback): Chosen,
        link: Link,
        paced: Option<(SocketId, Pacing)>,
    ) -> Result<Box<RingSlot>, Reason> {
        // What was announced while it was being opened has passed it by.
        device.note_link_change();
        let network = self.network.as_mut().ok_or(Reason::NoDevice)?;
        if network.netlink.link(link.index).as_ref() != Ok(&link) {
            return Err(Reason::PathChanged);
        }
        let addresses = network.netlink.addresses(link.index).unwrap_or_default();
        let mut ring = Ring::new(device, link, self.host.publisher().ok_or(Reason::NoResources)?);
        ring.set_own_addresses(&addresses);
        ring.explain_fallback(&fallback.unwrap_or_default());
        Ok(Box::new(RingSlot {
            ring,
            paced,
            lingers_until: None,
            paths: Paths::default(),
            watcher: 0,
            link_running: true,
            device_up: true,
            condemned: false,
            depth: Depth::default(),
        }))
    }

    /// Lets a socket's datagrams leave their rings, before its next one goes another way.
    pub(crate) fn finish_sends(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let sent = socket.counters.tx_packets.get();
        if std::mem::replace(&mut socket.finished_sends, sent) != sent {
            // A socket that is closing has no next one, and its paced ring outlives it.
            let is_open = !socket.descriptors.is_empty();
            let ports = self.ports.iter_mut().flatten();
            for port in ports.filter(|port| port.is_for(None) || is_open && port.is_for(Some(id))) {
                port.ring.device().finish_sends();
            }
        }
    }

    pub(crate) fn close_ports(&mut self, mut is_done: impl FnMut(&mut RingSlot) -> bool) {
        for index in 0..self.ports.len() {
            if let Some(mut port) = self.ports[index].take_if(|port| is_done(port)) {
                let mut successor = self.take_successor(&mut port);
                successor.take_if(|successor| is_done(successor));
                self.close_port(index, port);
                self.ports[index] = successor;
            }
        }
        // The short way does less when the list has one place, which must not count closed rings.
        while let [_, .., None] = self.ports[..] {
            self.ports.pop();
        }
    }

    /// Closes a ring that has been taken from its place, which was `index`.
    fn close_port(&mut self, index: usize, mut port: Box<RingSlot>) {
        if port.paced.is_none() {
            self.date_datagrams_from(index, port.ring.device());
        }
        let _raised = self.host.raise();
        self.host.release_keep_alives(&port);
        self.sleepers.rouse_leader();
        drop(port);
    }
}
