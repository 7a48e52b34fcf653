//! What a device is told to do, apart from moving frames.

use std::io;
use std::ptr::NonNull;

use crate::{Delivery, FlowKey, MemoryKey};

/// A device's flow rules and registered memory. On a card each call is a firmware command, which
/// can take milliseconds: see [`Device::slow_commands`](crate::Device::slow_commands).
pub trait Commands: Send {
    /// Directs a flow to the device. The rule is in force when the call returns.
    ///
    /// `tag` is below 2^24 and not 0; a device may report it in [`tag`](crate::ReceivedFrame::tag).
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()>;

    /// Gives a flow back to the kernel. Frames that the device already took can still be received.
    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()>;

    /// Lets the device read `memory` in place, if it can. See [`Frame::key`](crate::Frame::key).
    ///
    /// # Safety
    /// The memory stays mapped until [`deregister`](Self::deregister) returns or the device drops.
    unsafe fn register(&mut self, _memory: NonNull<[u8]>) -> Option<MemoryKey> {
        None
    }

    /// Forgets the memory behind `key`. No [unsent](crate::Device::unsent) frame may refer to it.
    fn deregister(&mut self, _key: MemoryKey) {}
}
