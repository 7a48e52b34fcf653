//! Chooses and opens an interface's device, and holds any kind of device as one type.
//!
//! Only `mlx5` is inlined into callers. Beside the work of the other devices, a call costs nothing.

/// Implements the listed methods by calling the same ones on another device.
macro_rules! forward {
    ($self:ident: $receiver:ty => $to:expr;
     $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name($self: $receiver, $($argument: $type),*) $(-> $result)? {
            $to.$name($($argument),*)
        })*
    };
}

mod attachment;
mod bond;
mod depth;
mod error;
mod model;
mod open;

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::Duration;

use shunt_device::{
    Capabilities, Counters, Delivery, Device, Doorbell, FlowKey, Frame, Health, Kept, MemoryKey,
    Pacing, Received, SendError,
};
use shunt_netlink::Mac;
pub use shunt_qp_mgr::IpoibPeer;
use shunt_qp_mgr::{Direct, QueuePair, RdmaControl, Verbs};
use shunt_settings::DeviceChoice;
use shunt_sys::keeping_errno;

pub use self::error::OpenError;
use self::model::ModelDevice;

/// The device behind a ring. Sending and receiving through it leave `errno` alone.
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
        (self.any_mut() as &mut dyn Any).downcast_mut().map(ModelDevice::card)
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

    fn any(&self) -> &dyn Device {
        match &self.0 {
            AnyDevice::Mlx5(device) => device,
            AnyDevice::Other(_, device) => &**device,
        }
    }

    fn any_mut(&mut self) -> &mut dyn Device {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => device,
            AnyDevice::Other(_, device) => &mut **device,
        }
    }
}

/// Keeps the other devices, and the saving of `errno` that they need, out of the `mlx5` fast path.
#[cold]
#[inline(never)]
fn out_of_line<T>(call: impl FnOnce() -> T) -> T {
    keeping_errno(call)
}

/// Calls a method directly on `mlx5`, and out of line on any other device.
macro_rules! dispatch {
    ($any:expr, $device:ident => $call:expr $(, then $finish:expr)?) => {
        match $any {
            AnyDevice::Mlx5($device) => $call,
            AnyDevice::Other(_, $device) => out_of_line(move || $call)$(.map($finish))?,
        }
    };
}

impl Device for Backend {
    #[inline(always)]
    fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        // The closure gets a copy, so that on `mlx5` the frame needs no address.
        let frame = *frame;
        dispatch!(&mut self.0, device => device.send(&frame, doorbell))
    }

    #[inline(always)]
    fn flush(&mut self) {
        dispatch!(&mut self.0, device => device.flush())
    }

    /// A result that is returned in memory is rebuilt, so that on `mlx5` it stays in registers.
    #[inline(always)]
    fn peek(&mut self) -> Option<Received<'_>> {
        dispatch!(&mut self.0, device => device.peek(), then |frame| frame.with_bytes(frame.bytes))
    }

    #[inline(always)]
    fn is_empty(&mut self) -> bool {
        dispatch!(&mut self.0, device => device.is_empty())
    }

    #[inline(always)]
    fn consume(&mut self) {
        dispatch!(&mut self.0, device => device.consume())
    }

    #[inline]
    fn can_keep(&mut self) -> bool {
        dispatch!(&mut self.0, device => device.can_keep())
    }

    #[inline]
    fn keep(&mut self) -> Option<Kept> {
        dispatch!(&mut self.0, device => device.keep())
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.any_mut().register(memory) }
    }

    forward! { self: &Self => self.any();
        fn capabilities() -> Capabilities;
        fn wake_fd() -> BorrowedFd<'_>;
        fn rule_handles(flow: &FlowKey) -> Vec<(BorrowedFd<'_>, u32)>;
        fn keep_alive_fds() -> Vec<BorrowedFd<'_>>;
        fn counters() -> Counters;
    }

    forward! { self: &mut Self => self.any_mut();
        fn finish_sends();
        fn paced_backlog() -> Option<Duration>;
        fn catch_up();
        fn hold_backlog(bytes: usize);
        fn steer(flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()>;
        fn unsteer(flow: &FlowKey) -> io::Result<()>;
        fn arm() -> bool;
        fn maintain(thorough: bool) -> Health;
        fn note_link_change();
        fn deregister(key: MemoryKey);
        fn pace(pacing: Option<Pacing>) -> io::Result<()>;
        fn hardware_nanos(ticks: u64) -> Option<u64>;
        fn system_nanos(ticks: u64) -> Option<u64>;
    }
}
