//! The `packet` device: an `AF_PACKET` ring, on any interface, shared with any other process.

mod filter;
mod ring;
mod sender;
mod socket;
mod tcx;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use shunt_device::{
    Capabilities, Counters, Delivery, Device, FlowKey, Frame, Health, Received, SendError,
};
use shunt_sys::HiddenFd;

use self::ring::ReceiveRing;
use self::sender::{SEGMENTATION_LIMIT, Sender};
use self::socket::PacketSocket;
use crate::rules::{Key, Rules};
use crate::{Config, OpenError, link};

/// A device that takes steered frames through a packet socket and keeps them from the kernel.
///
/// Opening and closing each take tens of milliseconds, which the kernel spends asleep.
#[derive(Debug)]
pub struct PacketDevice {
    ring: ReceiveRing,
    sender: Sender,
    tcx_link: HiddenFd,
    rules: Rules,
    health: Health,
    config: Config,
}

impl PacketDevice {
    /// Opens the device. Needs `CAP_NET_RAW`, `CAP_BPF` and `CAP_NET_ADMIN`.
    pub fn open(config: &Config) -> Result<Self, OpenError> {
        let config = config.checked()?;
        let socket = PacketSocket::new()?;
        let interface = link::ethernet_name(&socket, config.ifindex)?;
        let rules = Rules::new(config.max_flows)?;
        let (tcx_link, filter) = tcx::attach(config.ifindex, &rules)?;
        // Only a socket that asks for every protocol is served before tc.
        let ring = ReceiveRing::new(socket, &config, libc::ETH_P_ALL, &filter)?;
        let sender = Sender::new(&ring.socket, &config)?;
        tracing::debug!(interface, slots = ring.slot_count(), "opened a packet device");
        Ok(Self { ring, sender, tcx_link, rules, health: Health::Up, config })
    }

    #[cold]
    fn check_link(&mut self) {
        self.sender.troubled = false;
        self.ring.socket.take_error();
        self.health = if self.ring.socket.is_orphaned() {
            Health::Failed
        } else {
            link::health(&self.ring.socket, self.config.ifindex)
        };
    }
}

impl Device for PacketDevice {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            mtu: self.config.mtu,
            segmentation_limit: SEGMENTATION_LIMIT,
            ..Capabilities::default()
        }
    }

    #[inline]
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        if self.health != Health::Up {
            return Err(SendError::Down);
        }
        self.sender.send(&self.ring.socket, frame)
    }

    #[inline]
    fn flush(&mut self) {
        self.sender.flush(&self.ring.socket);
    }

    #[inline]
    fn receive(&mut self) -> Option<Received<'_>> {
        self.ring.receive()
    }

    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, _tag: u32) -> io::Result<()> {
        self.rules.insert(&Key::new(flow)?, delivery)
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.rules.remove(&Key::new(flow)?)
    }

    fn arm(&mut self) -> bool {
        if self.ring.has_frame() {
            return false;
        }
        if self.ring.socket.take_error() {
            self.check_link();
        }
        true
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.ring.socket.as_fd()
    }

    fn anchors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.ring.socket.as_fd(), self.tcx_link.as_fd()]
    }

    fn maintain(&mut self, thorough: bool) -> Health {
        self.flush();
        if thorough {
            self.ring.collect_drops();
            self.sender.retry_direct_path(&self.ring.socket);
        }
        if thorough || self.sender.troubled || self.health == Health::Down {
            self.check_link();
        }
        self.health
    }

    fn counters(&self) -> Counters {
        let total = self.ring.slot_count() + self.sender.slot_count();
        Counters {
            send_wqes: self.sender.queued,
            send_completions: self.sender.sent + self.sender.refused,
            receive_completions: self.ring.received,
            error_completions: self.sender.refused,
            doorbells: self.sender.system_calls,
            send_full: self.sender.full,
            receive_drops: self.ring.dropped,
            free_buffers: (total - self.ring.waiting() - self.sender.waiting()) as u64,
            total_buffers: total as u64,
        }
    }
}
