//! Every kind of device behind one type, so that the hot path needs no dynamic dispatch.

mod bond;
mod card;
mod depth;
mod error;
mod express;
mod model;
mod open;
mod rdma;

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::Duration;

use shunt_device::{
    Capabilities, Counters, Delivery, Device, FlowKey, Frame, Health, MemoryKey, Pacing, Received,
    SendError,
};
use shunt_netdev::{PacketDevice, XdpDevice};
use shunt_netlink::Mac;

use self::bond::Bond;
use self::card::CardDevice;
pub(crate) use self::card::DirectQueues;
pub use self::card::ipoib::IpoibPeer;
pub use self::error::OpenError;
use self::model::ModelControl;
use self::rdma::{RdmaControl, VerbsQueues};

/// The device behind a ring.
pub struct Backend(AnyDevice);

#[expect(clippy::large_enum_variant, reason = "a ring has one, and a box would cost a load")]
#[repr(u8)]
enum AnyDevice {
    Mlx5(CardDevice<RdmaControl, DirectQueues>),
    Verbs(CardDevice<RdmaControl, VerbsQueues>),
    Packet(PacketDevice),
    Xdp(XdpDevice),
    Model(CardDevice<ModelControl, DirectQueues>),
    Bond(Box<Bond>),
}

/// Which device a [`Backend`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// ConnectX queues, driven directly.
    Mlx5,
    /// An RDMA NIC, through libibverbs.
    Verbs,
    /// An AF_PACKET ring.
    Packet,
    /// An AF_XDP socket.
    Xdp,
    /// The mlx5 path on a software ConnectX.
    Model,
}

impl DeviceKind {
    /// Its name in `SHUNT_DEVICE`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mlx5 => "mlx5",
            Self::Verbs => "verbs",
            Self::Packet => "packet",
            Self::Xdp => "xdp",
            Self::Model => "model",
        }
    }
}

macro_rules! dispatch {
    ($any:expr, $device:ident => $call:expr) => {
        match $any {
            AnyDevice::Mlx5($device) => $call,
            AnyDevice::Verbs($device) => $call,
            AnyDevice::Packet($device) => $call,
            AnyDevice::Xdp($device) => $call,
            AnyDevice::Model($device) => $call,
            AnyDevice::Bond($device) => $call,
        }
    };
}

/// Only `mlx5` is inlined into callers. Beside the other devices' work, a call is nothing.
impl AnyDevice {
    #[inline(never)]
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        dispatch!(self, device => device.send(frame))
    }

    #[inline(never)]
    fn flush(&mut self) {
        dispatch!(self, device => device.flush())
    }

    #[inline(never)]
    fn receive(&mut self) -> Option<Received<'_>> {
        dispatch!(self, device => device.receive())
    }
}

impl Backend {
    /// Which device this is.
    pub fn kind(&self) -> DeviceKind {
        match &self.0 {
            AnyDevice::Mlx5(_) => DeviceKind::Mlx5,
            AnyDevice::Verbs(_) => DeviceKind::Verbs,
            AnyDevice::Packet(_) => DeviceKind::Packet,
            AnyDevice::Xdp(_) => DeviceKind::Xdp,
            AnyDevice::Model(_) => DeviceKind::Model,
            AnyDevice::Bond(bond) => bond.kind(),
        }
    }

    /// The software card behind the `model` device, to inspect or to make fail.
    pub fn model(&mut self) -> Option<&mut shunt_model::Card> {
        match &mut self.0 {
            AnyDevice::Model(device) => Some(&mut device.control.card),
            _ => None,
        }
    }

    /// Has a bond ask the kernel about its members, at its next thorough housekeeping.
    pub fn note_link_change(&mut self) {
        if let AnyDevice::Bond(bond) = &mut self.0 {
            bond.note_link_change();
        }
    }

    /// Makes an IPoIB neighbour reachable. Frames to it carry the returned destination address.
    pub fn add_ipoib_peer(&mut self, peer: &IpoibPeer) -> io::Result<Mac> {
        let peers = match &mut self.0 {
            AnyDevice::Mlx5(device) => device.queues.peers.as_mut(),
            AnyDevice::Verbs(device) => device.queues.peers.as_mut(),
            _ => None,
        };
        peers.ok_or(io::ErrorKind::Unsupported)?.add(peer)
    }
}

impl Device for Backend {
    #[inline]
    fn capabilities(&self) -> Capabilities {
        dispatch!(&self.0, device => device.capabilities())
    }

    #[inline(always)]
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device.send(frame),
            other => other.send(frame),
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device.flush(),
            other => other.flush(),
        }
    }

    #[inline(always)]
    fn receive(&mut self) -> Option<Received<'_>> {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device.receive(),
            other => other.receive(),
        }
    }

    fn finish_sends(&mut self) {
        dispatch!(&mut self.0, device => device.finish_sends())
    }

    fn paced_backlog(&mut self) -> Option<Duration> {
        dispatch!(&mut self.0, device => device.paced_backlog())
    }

    fn catch_up(&mut self) {
        dispatch!(&mut self.0, device => device.catch_up())
    }

    fn hold_backlog(&mut self, bytes: usize) {
        dispatch!(&mut self.0, device => device.hold_backlog(bytes))
    }

    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        dispatch!(&mut self.0, device => device.steer(flow, delivery, tag))
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        dispatch!(&mut self.0, device => device.unsteer(flow))
    }

    fn arm(&mut self) -> bool {
        dispatch!(&mut self.0, device => device.arm())
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        dispatch!(&self.0, device => device.wake_fd())
    }

    fn rule_handles(&self, flow: &FlowKey) -> Vec<(BorrowedFd<'_>, u32)> {
        dispatch!(&self.0, device => device.rule_handles(flow))
    }

    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        dispatch!(&self.0, device => device.keep_alive_fds())
    }

    fn maintain(&mut self, thorough: bool) -> Health {
        dispatch!(&mut self.0, device => device.maintain(thorough))
    }

    fn counters(&self) -> Counters {
        dispatch!(&self.0, device => device.counters())
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        unsafe { dispatch!(&mut self.0, device => device.register(memory)) }
    }

    fn deregister(&mut self, key: MemoryKey) {
        dispatch!(&mut self.0, device => device.deregister(key))
    }

    fn pace(&mut self, pacing: Option<Pacing>) -> io::Result<()> {
        dispatch!(&mut self.0, device => device.pace(pacing))
    }

    fn hardware_nanos(&mut self, ticks: u64) -> Option<u64> {
        dispatch!(&mut self.0, device => device.hardware_nanos(ticks))
    }

    fn system_nanos(&mut self, ticks: u64) -> Option<u64> {
        dispatch!(&mut self.0, device => device.system_nanos(ticks))
    }
}
