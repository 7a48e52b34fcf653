//! Queue and buffer sizes: what the settings ask for, cut to what the card and the memory allow.

use std::ptr::NonNull;

use shunt_device::{
    Arena, BufferPool, Capabilities, ETHERNET_HEADER_LEN, Frame, Placement, Protocol, SendError,
};
use shunt_settings::Settings;

use super::vlan;
use crate::backend::error::Cause;

/// One ring's buffers, unless `SHUNT_MEMORY` says otherwise.
const DEFAULT_MEMORY: usize = 8 << 20;
/// What a buffer holds beside the IP packet: enough for two VLAN tags, or IPoIB's 44 bytes.
const HEADROOM: usize = 64;

/// What a card and its interface allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Features {
    pub(crate) mtu: usize,
    /// The physical port's MTU. A longer frame than its buffer would fail the receive queue.
    pub(crate) port_mtu: usize,
    pub(crate) queue_depth: u32,
    /// The largest frame that the card cuts into segments, or 0.
    pub(crate) segmentation: usize,
    pub(crate) pacing: bool,
    pub(crate) clock: bool,
    pub(crate) vlan: Option<u16>,
    pub(crate) node: Option<u32>,
}

/// The sizes of one device. Both queue depths are powers of two, and count buffers too.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub(crate) features: Features,
    pub(crate) sends: u32,
    pub(crate) receives: u32,
    pub(crate) inline_limit: usize,
    pub(crate) blueflame: bool,
    signal_interval: u32,
    receive_batch: u32,
    buffer_size: usize,
    huge_pages: bool,
}

impl Plan {
    pub(crate) const SMALLEST_QUEUE: u32 = 16;
    /// Those of UDP over IPv4.
    const SHORTEST_HEADERS: usize = ETHERNET_HEADER_LEN + 20 + 8;
    /// Those of TCP with the most options over IPv6, and a VLAN tag.
    pub(crate) const LONGEST_HEADERS: usize = ETHERNET_HEADER_LEN + 40 + 60 + vlan::TAG_LEN;

    pub(crate) fn new(features: &Features, settings: &Settings) -> Self {
        let depth = |name, asked: u32| {
            if asked > features.queue_depth {
                tracing::warn!("{name} is {asked}, but the card allows {}", features.queue_depth);
            }
            1 << asked.min(features.queue_depth).max(Self::SMALLEST_QUEUE).ilog2()
        };
        let mut plan = Self {
            features: Features {
                segmentation: if settings.tso { features.segmentation } else { 0 },
                ..*features
            },
            sends: depth("SHUNT_SEND_QUEUE", settings.send_queue),
            receives: depth("SHUNT_RECEIVE_QUEUE", settings.receive_queue),
            inline_limit: settings.inline_limit.min(features.mtu + ETHERNET_HEADER_LEN),
            blueflame: settings.blueflame,
            signal_interval: settings.signal_interval,
            receive_batch: settings.receive_batch,
            buffer_size: BufferPool::size_for(features.port_mtu.max(features.mtu) + HEADROOM),
            huge_pages: settings.huge_pages,
        };
        // Unless memory is limited outright, a user who asks for deeper queues gets them.
        let defaults = Settings::default();
        let growth =
            (plan.sends + plan.receives).div_ceil(defaults.send_queue + defaults.receive_queue);
        let memory = settings.memory.unwrap_or(DEFAULT_MEMORY * growth as usize);
        while plan.memory() > memory && plan.sends.max(plan.receives) > Self::SMALLEST_QUEUE {
            if plan.receives > 2 * plan.sends || plan.sends == Self::SMALLEST_QUEUE {
                plan.receives /= 2;
            } else {
                plan.sends /= 2;
            }
        }
        plan
    }

    pub(crate) fn signal_interval(&self) -> u32 {
        self.signal_interval.clamp(1, self.sends / 2)
    }

    pub(crate) fn receive_batch(&self) -> u32 {
        self.receive_batch.clamp(1, self.receives / 2)
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        Capabilities {
            mtu: self.features.mtu,
            segmentation_limit: self.segmentation_limit(),
            pacing: self.features.pacing,
            hardware_time: self.features.clock,
            whole_groups: true,
            // Buffers go back to the card a batch at a time.
            receive_depth: Some(self.receives - self.receive_batch()),
        }
    }

    /// Checks a frame's size. Returns the size to cut it to, or 0 if it leaves as it is.
    #[inline]
    pub(crate) fn admit(&self, frame: &Frame<'_>) -> Result<u16, SendError> {
        let cut = frame.segment_size != 0 && frame.payload_len() > frame.segment_size.into();
        let on_wire = if cut { frame.segment_size.into() } else { frame.payload_len() };
        let fits = (Self::SHORTEST_HEADERS..=Self::LONGEST_HEADERS - vlan::TAG_LEN)
            .contains(&frame.headers.len())
            && frame.headers.len() + on_wire <= self.features.mtu + ETHERNET_HEADER_LEN
            && (!cut
                || frame.protocol == Protocol::Tcp
                    && frame.payload_len() <= self.segmentation_limit());
        if !fits {
            return Err(SendError::TooLong);
        }
        Ok(if cut { frame.segment_size } else { 0 })
    }

    /// The IP length field must hold it, and the send buffers four such payloads.
    #[inline]
    fn segmentation_limit(&self) -> usize {
        let frame = self.features.segmentation.min(u16::MAX.into());
        frame.saturating_sub(Self::LONGEST_HEADERS).min(self.sends as usize / 4 * self.buffer_size)
    }

    fn memory(&self) -> usize {
        (self.sends + self.receives) as usize * self.buffer_size
    }
}

/// A device's buffers, all in one registered arena.
pub(crate) struct Buffers {
    pub(crate) send: BufferPool,
    pub(crate) receive: BufferPool,
    pub(crate) key: u32,
}

impl Buffers {
    /// `register` gives the card the arena, which stays mapped as long as the buffers exist.
    pub(crate) fn new(
        plan: &Plan,
        register: impl FnOnce(NonNull<[u8]>) -> Result<u32, Cause>,
    ) -> Result<Self, Cause> {
        // A real card's driver pins every page. A software card does not, and opens much sooner if
        // a deep queue's pages are left until frames need them.
        let untouched = plan.memory() > 2 * DEFAULT_MEMORY;
        let placement =
            Placement { huge_pages: plan.huge_pages, node: plan.features.node, untouched };
        let mut arena = Arena::new(plan.memory(), placement).map_err(Cause::Memory)?;
        Ok(Self {
            send: arena.pool(plan.sends, plan.buffer_size).map_err(Cause::Memory)?,
            receive: arena.pool(plan.receives, plan.buffer_size).map_err(Cause::Memory)?,
            key: register(arena.memory())?,
        })
    }

    /// The counters' free and total buffers, given how many receive buffers the card has.
    pub(crate) fn free_and_total(&self, posted_receives: u32) -> (u64, u64) {
        let free = self.send.free() + self.receive.count().saturating_sub(posted_receives);
        (free.into(), (self.send.count() + self.receive.count()).into())
    }
}
