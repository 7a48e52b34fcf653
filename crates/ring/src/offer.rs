//! Looking at a ring's next frame, and taking it only if it is the one that a reader waits for.

use crate::address::is_martian;
use crate::backend::DirectQueues;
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
pub struct Behind<'a>(&'a DirectQueues);

impl Behind<'_> {
    /// When the frame on offer arrived, as [`shunt_device::Received::hardware_time`].
    #[inline(always)]
    pub fn ticks(self) -> u64 {
        self.0.next_ticks()
    }

    /// Whether no frame is behind it.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        !self.0.has_arrived(1)
    }
}

impl Ring {
    /// Whether its device lets a frame be looked at and left in place.
    #[inline(always)]
    pub fn can_offer(&self) -> bool {
        self.device.has_direct_queues()
    }

    /// Whether no frame has arrived, if its device can show that without being polled.
    #[inline(always)]
    pub fn is_known_empty(&mut self) -> bool {
        self.device.direct_queues().is_some_and(|queues| !queues.has_arrived(0))
    }

    /// Offers the next frame to `take`, if it is an ordinary packet for `owner` alone. The frame
    /// stays in place unless `take` returns something.
    #[inline(always)]
    pub fn offer<T>(
        &mut self,
        owner: u32,
        take: impl FnOnce(Recognised<'_>, Behind<'_>) -> Option<T>,
    ) -> Offered<T> {
        let Some(queues) = self.device.direct_queues() else { return Offered::Left };
        let Some((frame, tag)) = queues.peek() else {
            return if queues.has_arrived(0) { Offered::Left } else { Offered::Nothing };
        };
        if let Some(flow) = self.flows.likely(tag)
            && flow.sole_owner == owner
            && let Some(packet) = flow.signature.recognise(frame)
            && !(flow.any_source
                && (packet.has_mapped_source() || is_martian(packet.source(), &self.own_addresses)))
            && !self.capture.wanted()
            && let Some(taken) = take(packet, Behind(queues))
        {
            let counters = &*self.counters;
            counters.rx_packets.add(1);
            counters.rx_bytes.add(frame.len() as u64);
            queues.skip();
            return Offered::Taken(taken);
        }
        Offered::Left
    }
}
