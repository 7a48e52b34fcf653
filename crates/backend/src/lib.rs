//! Chooses and opens an interface's device, and holds any kind of device as one type.
//!
//! Only `mlx5` is inlined into callers. Beside the work of the other devices, a call costs nothing.

mod attachment;
mod bond;
mod depth;
mod error;
mod model;
mod open;

use std::any::Any;
use std::io;
use std::ops::{Deref, DerefMut};

use shunt_device::{Device, Doorbell, Frame, Occupancy, SendError};
pub use shunt_netdev::Launcher;
use shunt_netlink::Mac;
pub use shunt_qp_mgr::IpoibPeer;
use shunt_qp_mgr::{Direct, QueuePair, RdmaControl, Verbs};
use shunt_settings::DeviceChoice;
use shunt_sys::keeping_errno;

pub use self::error::OpenError;
use self::model::ModelDevice;

/// The device behind a ring.
pub struct Backend(AnyDevice);

#[expect(clippy::large_enum_variant, reason = "a ring has one, and a box would cost a load")]
#[repr(u8)]
enum AnyDevice {
    Mlx5(QueuePair<RdmaControl, Direct>),
    Other(DeviceChoice, Box<dyn Device>),
}

impl Backend {
    /// Wraps any device, which is reported as one of `kind`.
    pub fn new(kind: DeviceChoice, device: impl Device) -> Self {
        Self(AnyDevice::Other(kind, Box::new(device)))
    }

    /// Which device this is, so never `Auto`. A bond is of its members' kind.
    #[inline(always)]
    pub fn kind(&self) -> DeviceChoice {
        match self.0 {
            AnyDevice::Mlx5(_) => DeviceChoice::Mlx5,
            AnyDevice::Other(kind, _) => kind,
        }
    }

    /// The device itself if it is `mlx5`, for a caller that compiles a path of its own for that.
    #[inline(always)]
    pub fn mlx5(&mut self) -> Option<&mut (impl Device + use<>)> {
        if let AnyDevice::Mlx5(device) = &mut self.0 { Some(device) } else { None }
    }

    /// The software card behind the `model` device, to inspect or to make fail.
    pub fn model(&mut self) -> Option<&mut shunt_model::Card> {
        (&mut **self as &mut dyn Any).downcast_mut().map(ModelDevice::card)
    }

    /// Makes an IPoIB neighbour reachable. Frames to it carry the returned destination address.
    pub fn add_ipoib_peer(&mut self, peer: &IpoibPeer) -> io::Result<Mac> {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device.add_ipoib_peer(peer),
            AnyDevice::Other(_, device) => (&mut **device as &mut dyn Any)
                .downcast_mut::<QueuePair<RdmaControl, Verbs>>()
                .ok_or(io::ErrorKind::Unsupported)?
                .add_ipoib_peer(peer),
        }
    }

    /// As [`Device::send`], and leaves `errno` alone.
    #[inline(always)]
    pub fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        // The closure gets a copy, so that on `mlx5` the frame needs no address.
        let frame = *frame;
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device.send(&frame, doorbell),
            AnyDevice::Other(_, device) => out_of_line(move || device.send(&frame, doorbell)),
        }
    }

    /// As [`Device::flush`], and leaves `errno` alone.
    #[inline(always)]
    pub fn flush(&mut self) {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device.flush(),
            AnyDevice::Other(_, device) => out_of_line(|| device.flush()),
        }
    }

    /// As [`Device::is_empty`], and leaves `errno` alone.
    #[inline(always)]
    pub fn is_empty(&mut self) -> bool {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device.is_empty(),
            AnyDevice::Other(_, device) => out_of_line(|| device.is_empty()),
        }
    }

    /// As [`Device::occupancy`], and leaves `errno` alone.
    #[inline(always)]
    pub fn occupancy(&mut self) -> Occupancy {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device.occupancy(),
            AnyDevice::Other(_, device) => out_of_line(|| device.occupancy()),
        }
    }
}

/// Keeps the other devices, and the saving of `errno` that they need, out of the `mlx5` fast path.
#[cold]
#[inline(never)]
fn out_of_line<T>(call: impl FnOnce() -> T) -> T {
    keeping_errno(call)
}

impl Deref for Backend {
    type Target = dyn Device;

    fn deref(&self) -> &dyn Device {
        match &self.0 {
            AnyDevice::Mlx5(device) => device,
            AnyDevice::Other(_, device) => &**device,
        }
    }
}

impl DerefMut for Backend {
    #[inline]
    fn deref_mut(&mut self) -> &mut dyn Device {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device,
            AnyDevice::Other(_, device) => &mut **device,
        }
    }
}
