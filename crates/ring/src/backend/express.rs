//! The way past the [`Device`](shunt_device::Device) trait, to queues that Shunt drives itself.

use std::ptr::NonNull;

use shunt_device::MemoryKey;

use super::card::{CardDevice, Control, DirectQueues};
use super::{AnyDevice, Backend};

impl Backend {
    /// The queues of a real card. The model's are left out, because a doorbell must also step it.
    #[inline(always)]
    pub(crate) fn hardware_queues(&mut self) -> Option<&mut DirectQueues> {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => Some(&mut device.queues),
            _ => None,
        }
    }

    /// Lets the card of the [direct queues](Self::direct_queues) receive into `memory`.
    ///
    /// # Safety
    /// The memory stays mapped until the device drops.
    pub(crate) unsafe fn register_for_receiving(
        &mut self,
        memory: NonNull<[u8]>,
    ) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        let key = unsafe {
            match &mut self.0 {
                AnyDevice::Mlx5(device) => device.control.register(memory, true),
                AnyDevice::Model(device) => device.control.register(memory, true),
                _ => return None,
            }
        };
        key.inspect_err(|error| tracing::warn!("zero-copy receives will copy: {error}")).ok()
    }

    /// Whether there are [direct queues](Self::direct_queues). Asking for those steps the model.
    #[inline(always)]
    pub(crate) fn has_direct_queues(&self) -> bool {
        matches!(self.0, AnyDevice::Mlx5(_) | AnyDevice::Model(_))
    }

    /// The queues, if a frame can be looked at there and left in place.
    #[inline(always)]
    pub(crate) fn direct_queues(&mut self) -> Option<&mut DirectQueues> {
        match &mut self.0 {
            AnyDevice::Mlx5(device) => Some(&mut device.queues),
            AnyDevice::Model(device) => Some(stepped(device)),
            _ => None,
        }
    }
}

/// The model has no thread, so it delivers a frame only when it is stepped.
#[cold]
#[inline(never)]
fn stepped(device: &mut CardDevice<impl Control, DirectQueues>) -> &mut DirectQueues {
    if !device.queues.has_arrived(0) {
        device.control.before_poll();
    }
    &mut device.queues
}
