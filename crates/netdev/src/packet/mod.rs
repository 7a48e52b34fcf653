//! The `packet` device: an `AF_PACKET` ring, on any interface, shared with any other process.

mod dispatch;
mod filter;
mod nftables;
mod overflow;
mod raw;
mod ring;
mod sender;
mod sidecar;
mod socket;
mod tcx;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, iter};

use shunt_device::{
    Capabilities, Commands, Counters, Delivery, Device, Doorbell, FlowKey, Frame, Health, Received,
    SendError,
};
use shunt_sys::HiddenFd;

use self::dispatch::Lease;
pub use self::dispatch::{Launcher, dispatch};
use self::nftables::Nftables;
pub(crate) use self::nftables::remove_through;
pub use self::raw::RawSocket;
use self::ring::ReceiveRing;
pub(crate) use self::sender::SEGMENTATION_LIMIT;
use self::sender::Sender;
pub(crate) use self::sidecar::Sidecar;
use self::socket::PacketSocket;
use crate::classifier::FragmentNotes;
use crate::config::kernel_is_at_least;
use crate::rules::{Key, Rules};
use crate::{Config, OpenError, link};

/// A device that takes steered frames through a packet socket and keeps them from the kernel.
///
/// Opening and closing each take tens of milliseconds, which the kernel spends asleep.
#[derive(Debug)]
pub struct PacketDevice {
    ring: ReceiveRing,
    /// With nftables there is a ring for each IP version, and they take turns.
    is_ipv6s_turn: bool,
    sender: Sender,
    diversion: Diversion,
    rules: Arc<Rules>,
    health: Health,
    config: Config,
    /// Its place among the few rings on the interface that are not leased.
    _place: Option<HiddenFd>,
    /// How many frames had been received when it was last armed.
    received_when_armed: u64,
}

/// What keeps exclusive flows from the kernel.
#[derive(Debug)]
enum Diversion {
    Tcx {
        link: HiddenFd,
    },
    Nftables(Box<Nftables>),
    /// The ring is a dispatcher's, and so is the tc program.
    Leased(Lease),
}

impl Diversion {
    #[inline]
    fn send_socket<'a>(&'a self, ring: &'a ReceiveRing) -> &'a PacketSocket {
        match self {
            Self::Tcx { .. } | Self::Leased(_) => &ring.socket,
            Self::Nftables(nftables) => &nftables.send_socket,
        }
    }
}

impl PacketDevice {
    /// Opens the device. Needs `CAP_NET_RAW`, `CAP_BPF` and `CAP_NET_ADMIN`.
    pub fn open(config: &Config) -> Result<Self, OpenError> {
        let config = config.checked()?;
        let socket = PacketSocket::new()?;
        let interface = link::ethernet(&socket, config.ifindex)?.name;
        let rules = Arc::new(Rules::new(&config)?);
        let tcx = if config.use_tcx { tcx::attach(config.ifindex)? } else { None };
        tracing::debug!(interface, tcx = tcx.is_some(), "opening a packet device");
        let (diversion, ring) = if let Some((link, verdict)) = tcx {
            let notes = FragmentNotes::new()?;
            // The kernel runs a packet socket's filter before tc only if the socket asks for every
            // protocol.
            let choice = |asm: &mut _, reject| verdict.emit_choice(asm, &rules, &notes, reject);
            let ring = ReceiveRing::new(socket, &config, libc::ETH_P_ALL, &choice)?;
            ring.listen()?;
            (Diversion::Tcx { link }, ring)
        } else {
            let (nftables, ring) = Nftables::new(socket, &interface, &config, &rules)?;
            (Diversion::Nftables(Box::new(nftables)), ring)
        };
        Self::new(ring, diversion, rules, config)
    }

    /// As [`open`](Self::open), but if the interface has several rings already, it leases a small
    /// one that receives only TCP, and that costs other processes' packets nothing.
    pub fn open_or_lease(config: &Config, launch: Launcher<'_>) -> Result<Self, OpenError> {
        const FIRST_WITH_TCX: [u32; 2] = [6, 6];
        let place = dispatch::claim_own_ring(config.ifindex);
        if place.is_none() && config.use_tcx && kernel_is_at_least(FIRST_WITH_TCX) {
            match Self::lease(config, launch) {
                Ok(device) => return Ok(device),
                Err(error) => tracing::warn!("opening a ring of its own, because: {error}"),
            }
        }
        Self::open(config).map(|device| Self { _place: place, ..device })
    }

    /// Leases a ring from the interface's dispatcher.
    pub fn lease(config: &Config, launch: Launcher<'_>) -> Result<Self, OpenError> {
        const SEND_SLOTS: usize = 8;
        let config = Config { send_slots: config.send_slots.min(SEND_SLOTS), ..config.checked()? };
        link::ethernet(link::control_socket()?, config.ifindex)?;
        let (lease, ring, rules) = Lease::take(config.ifindex, launch)?;
        tracing::debug!(config.ifindex, "leased a packet ring");
        Self::new(ring, Diversion::Leased(lease), Arc::new(rules), config)
    }

    fn new(
        ring: ReceiveRing,
        diversion: Diversion,
        rules: Arc<Rules>,
        config: Config,
    ) -> Result<Self, OpenError> {
        Ok(Self {
            sender: Sender::new(diversion.send_socket(&ring), &config)?,
            ring,
            is_ipv6s_turn: false,
            diversion,
            rules,
            health: Health::Up,
            config,
            _place: None,
            received_when_armed: 0,
        })
    }

    fn held_lease(&self) -> Option<&Lease> {
        if let Diversion::Leased(lease) = &self.diversion { Some(lease) } else { None }
    }

    fn rings(&self) -> impl Iterator<Item = &ReceiveRing> {
        iter::once(&self.ring).chain(match &self.diversion {
            Diversion::Tcx { .. } | Diversion::Leased(_) => None,
            Diversion::Nftables(nftables) => Some(&nftables.ipv6_ring),
        })
    }

    #[inline]
    fn ring_in_turn(&mut self) -> &mut ReceiveRing {
        match &mut self.diversion {
            Diversion::Nftables(nftables) if self.is_ipv6s_turn => &mut nftables.ipv6_ring,
            _ => &mut self.ring,
        }
    }

    /// Visits each ring, with the epoll set that watches them if there are two.
    fn for_each_ring(&mut self, mut visit: impl FnMut(&mut ReceiveRing, Option<&HiddenFd>)) {
        match &mut self.diversion {
            Diversion::Tcx { .. } | Diversion::Leased(_) => visit(&mut self.ring, None),
            Diversion::Nftables(nftables) => {
                visit(&mut self.ring, Some(&nftables.wake));
                visit(&mut nftables.ipv6_ring, Some(&nftables.wake));
            }
        }
    }

    #[cold]
    fn check_link(&mut self) {
        self.sender.was_refused = false;
        self.rings().for_each(|ring| _ = ring.socket.take_error());
        // The send socket's pending error is cleared too, or it would fail the first send after the
        // link comes back.
        self.diversion.send_socket(&self.ring).take_error();
        let has_lapsed = self.held_lease().is_some_and(Lease::has_lapsed);
        self.health = if has_lapsed || self.ring.socket.is_orphaned() {
            Health::Failed
        } else {
            link::health(&self.ring.socket, self.config.ifindex)
        };
    }
}

impl Commands for PacketDevice {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        match &mut self.diversion {
            Diversion::Tcx { .. } => self.rules.insert(&Key::new(flow)?, delivery),
            Diversion::Leased(lease) => lease.steer(&self.rules, flow, delivery),
            Diversion::Nftables(nftables) => nftables.commands.steer(flow, delivery, tag),
        }
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        match &mut self.diversion {
            Diversion::Tcx { .. } => self.rules.remove(&Key::new(flow)?),
            Diversion::Leased(lease) => lease.unsteer(&self.rules, flow),
            Diversion::Nftables(nftables) => nftables.commands.unsteer(flow),
        }
    }
}

impl Device for PacketDevice {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            mtu: self.config.mtu,
            segmentation_limit: SEGMENTATION_LIMIT,
            segments_datagrams: self.config.use_udp_offload_headers,
            cuts_fragments: self.config.use_udp_offload_headers,
            send_depth: self.config.send_slots,
            whole_groups: self.config.whole_groups,
            steers_fragments: matches!(self.diversion, Diversion::Tcx { .. }),
            ..Capabilities::default()
        }
    }

    #[inline]
    fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        if self.health != Health::Up {
            return Err(SendError::Down);
        }
        self.sender.send(self.diversion.send_socket(&self.ring), frame, doorbell)
    }

    #[inline]
    fn flush(&mut self) {
        self.sender.flush(self.diversion.send_socket(&self.ring));
    }

    fn unsent(&mut self) -> Range<u64> {
        self.sender.unsent(self.diversion.send_socket(&self.ring))
    }

    #[inline]
    fn peek(&mut self) -> Option<Received<'_>> {
        if !self.ring_in_turn().has_frame() && matches!(self.diversion, Diversion::Nftables(_)) {
            self.is_ipv6s_turn ^= true;
            self.ring_in_turn().has_frame();
        }
        self.ring_in_turn().head()
    }

    #[inline]
    fn consume(&mut self) {
        self.ring_in_turn().consume();
        self.is_ipv6s_turn ^= true;
    }

    fn hold_backlog(&mut self, bytes: usize) {
        self.for_each_ring(|ring, wake| ring.hold_backlog(bytes, wake));
        if let Diversion::Leased(lease) = &mut self.diversion {
            lease.is_wanted_for_udp |= bytes != 0;
        }
    }

    /// Its filter runs on every packet.
    fn should_close_when_idle(&self) -> bool {
        true
    }

    fn steer_fragments(&mut self, flow: &FlowKey) -> io::Result<()> {
        match self.diversion {
            Diversion::Tcx { .. } => self.rules.insert_for_fragments(&Key::new(flow)?),
            Diversion::Leased(_) | Diversion::Nftables(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn lessees(&self) -> usize {
        self.held_lease().map_or(0, Lease::lessees)
    }

    fn has_outgrown_lease(&self) -> bool {
        self.held_lease().is_some_and(|lease| lease.is_outgrown() || self.ring.dropped() != 0)
    }

    fn most_waiting(&self) -> usize {
        self.rings().map(ReceiveRing::most_waiting).sum()
    }

    /// A change to a BPF map takes microseconds. One to nftables waits for whoever else makes one.
    fn slow_commands(&self) -> Option<Box<dyn Commands>> {
        match &self.diversion {
            Diversion::Tcx { .. } | Diversion::Leased(_) => None,
            Diversion::Nftables(nftables) => Some(Box::new(nftables.commands.clone())),
        }
    }

    fn arm(&mut self) -> bool {
        let mut is_idle = true;
        self.for_each_ring(|ring, _| is_idle &= ring.is_idle());
        if !is_idle {
            return false;
        }
        // A pending error ends a sleep at once. So it is enough to look after a sleep that has
        // brought no frame.
        let received = self.rings().map(|ring| ring.received).sum();
        if std::mem::replace(&mut self.received_when_armed, received) == received
            && self.rings().any(|ring| ring.socket.take_error())
        {
            self.check_link();
        }
        true
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        match &self.diversion {
            Diversion::Tcx { .. } | Diversion::Leased(_) => self.ring.socket.as_fd(),
            Diversion::Nftables(nftables) => nftables.wake.as_fd(),
        }
    }

    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        match &self.diversion {
            Diversion::Tcx { link } => {
                vec![self.ring.socket.as_fd(), link.as_fd(), self.rules.map.as_fd()]
            }
            Diversion::Leased(lease) => vec![lease.as_fd(), self.rules.map.as_fd()],
            Diversion::Nftables(nftables) => vec![nftables.keep_alive()],
        }
    }

    fn maintain(&mut self, thorough: bool) -> Health {
        self.flush();
        if thorough {
            self.for_each_ring(ReceiveRing::maintain);
            self.sender.retry_direct_path(self.diversion.send_socket(&self.ring));
        }
        if thorough || self.sender.was_refused || self.health == Health::Down {
            self.check_link();
        }
        self.health
    }

    fn counters(&self) -> Counters {
        counters(&self.sender, self.rings())
    }
}

fn counters<'a>(sender: &Sender, rings: impl IntoIterator<Item = &'a ReceiveRing>) -> Counters {
    let mut counters = Counters {
        send_wqes: sender.queued,
        send_completions: sender.sent + sender.refused,
        error_completions: sender.refused,
        doorbells: sender.system_calls,
        send_full: sender.full,
        free_buffers: (sender.slot_count() - sender.waiting()) as u64,
        total_buffers: sender.slot_count() as u64,
        ..Counters::default()
    };
    for ring in rings {
        counters.receive_completions += ring.received;
        counters.receive_drops += ring.dropped();
        counters.free_buffers += (ring.slot_count() - ring.waiting()) as u64;
        counters.total_buffers += ring.slot_count() as u64;
    }
    counters
}
