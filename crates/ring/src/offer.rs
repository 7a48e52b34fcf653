//! Looking at a ring's next frame, and taking it only if it is the one that a reader waits for.

use shunt_backend::{Backend, DeviceKind};
use shunt_device::{Checksum, Device};

use crate::address::is_martian;
use crate::{Recognised, Ring};

/// What became of a ring's next frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offered<T> {
    /// It was taken.
    Taken(T),
    /// None has arrived.
    Nothing,
    /// If there is one, it is left for [`Ring::receive`].
    Left,
}

/// What the device knows of the frame on offer, and of those behind it.
#[derive(Clone, Copy)]
pub struct Behind<'a> {
    device: &'a Backend,
    ticks: u64,
}

impl Behind<'_> {
    /// When the frame on offer arrived, as [`shunt_device::Received::hardware_time`].
    #[inline(always)]
    pub fn ticks(self) -> u64 {
        self.ticks
    }

    /// Whether no frame is behind it.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        !self.device.has_more()
    }
}

impl Ring {
    /// Whether its device tags frames with their flows.
    #[inline(always)]
    pub fn can_offer(&self) -> bool {
        matches!(self.device.kind(), DeviceKind::Mlx5 | DeviceKind::Model)
    }

    /// Whether no frame has arrived, if its device can show that without being polled.
    #[inline(always)]
    pub fn is_known_empty(&mut self) -> bool {
        self.can_offer() && self.device.peek().is_none()
    }

    /// Offers the next frame to `take`, if it is an ordinary packet for `owner` alone. The frame
    /// stays in place unless `take` returns something.
    #[inline(always)]
    pub fn offer<T>(
        &mut self,
        owner: u32,
        take: impl FnOnce(Recognised<'_>, Behind<'_>) -> Option<T>,
    ) -> Offered<T> {
        let offered = self.show(owner, take);
        if let Offered::Taken(_) = offered {
            self.device.consume();
        }
        offered
    }

    /// As [`offer`](Self::offer), but the caller must consume or keep a frame that was taken.
    #[inline(always)]
    pub(crate) fn show<T>(
        &mut self,
        owner: u32,
        take: impl FnOnce(Recognised<'_>, Behind<'_>) -> Option<T>,
    ) -> Offered<T> {
        if !self.can_offer() {
            return Offered::Left;
        }
        let Some((frame, device)) = self.device.peek_shared() else { return Offered::Nothing };
        if frame.checksum == Checksum::Trusted
            && let Some(flow) = self.flows.likely(frame.tag)
            && flow.sole_owner == owner
            && let Some(packet) = flow.signature.recognise(frame.bytes)
            && !(flow.any_source
                && (packet.has_mapped_source() || is_martian(packet.source(), &self.own_addresses)))
            && !self.capture.wanted()
            && let Some(taken) = take(packet, Behind { device, ticks: frame.hardware_time })
        {
            let counters = &*self.counters;
            counters.rx_packets.add(1);
            counters.rx_bytes.add(frame.bytes.len() as u64);
            return Offered::Taken(taken);
        }
        Offered::Left
    }
}
