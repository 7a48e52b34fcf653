//! Queue and buffer sizes: what the settings ask for, cut to what the card and the memory allow.

use std::ptr::NonNull;

use shunt_device::{
    Arena, BufferPool, Capabilities, ETHERNET_HEADER_LEN, Frame, Placement, SendError, VLAN_TAG_LEN,
};
use shunt_mlx5::wqe::{STRIDE, STRIDES_PER_WQE};
use shunt_settings::Settings;

use crate::OpenError;

/// One ring's buffers, unless `SHUNT_MEMORY` says otherwise.
const DEFAULT_MEMORY: usize = 8 << 20;
/// What a buffer holds beside the IP packet: enough for two VLAN tags, or IPoIB's 44 bytes.
const HEADROOM: usize = 64;

/// What a card and its interface allow.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// The interface's MTU.
    pub mtu: usize,
    /// The physical port's MTU. The card drops a frame that is longer than its buffer.
    pub port_mtu: usize,
    /// The most entries in a queue.
    pub queue_depth: u32,
    /// The largest frame that the card cuts into segments, or 0.
    pub segmentation: usize,
    /// Whether it can limit the send rate.
    pub pacing: bool,
    /// Whether it has striding receive queues.
    pub striding: bool,
    /// Whether it takes enhanced multi-packet WQEs.
    pub multi_packet: bool,
    /// Whether it stamps arrivals.
    pub clock: bool,
    /// Whether that clock can be read, and so compared with the system's.
    pub counter: bool,
    /// Its NUMA node.
    pub node: Option<u32>,
}

/// The sizes of one device. Both queue depths are powers of two, and count buffers too.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(crate) features: Features,
    /// The send queue's depth.
    pub sends: u32,
    /// The receive queue's depth.
    pub receives: u32,
    pub(crate) inline_limit: usize,
    pub(crate) blueflame: bool,
    signal_interval: u32,
    receive_batch: u32,
    buffer_size: usize,
    huge_pages: bool,
}

impl Plan {
    pub(crate) const SMALLEST_QUEUE: u32 = 16;
    /// The headers of a later IPv4 fragment.
    const SHORTEST_HEADERS: usize = ETHERNET_HEADER_LEN + 20;
    /// The headers of TCP with the most options over IPv6, and a VLAN tag.
    pub(crate) const LONGEST_HEADERS: usize = ETHERNET_HEADER_LEN + 40 + 60 + VLAN_TAG_LEN;

    /// Shrinks the deeper queue until the buffers fit the memory that `settings` allow.
    pub fn new(features: &Features, settings: &Settings) -> Self {
        let depth = |name, asked: u32| {
            if asked > features.queue_depth {
                tracing::warn!("{name} is {asked}, but the card allows {}", features.queue_depth);
            }
            1 << asked.min(features.queue_depth).max(Self::SMALLEST_QUEUE).ilog2()
        };
        let mut plan = Self {
            features: Features {
                segmentation: if settings.tso { features.segmentation } else { 0 },
                multi_packet: settings.multi_packet && features.multi_packet,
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

    /// How many strides the receive queue has, if it is a striding one. They take no more memory
    /// than its buffers would. A frame takes less of them than Linux charges a socket for it, so
    /// they hold any backlog that those buffers are counted on for.
    pub(crate) fn strides(&self) -> Option<u32> {
        const LEAST_PER_FRAME: usize = 1024;
        const FEWEST_WQES: u32 = 4;
        let strides = self.receives * ((1_usize << self.buffer_size.ilog2()) / STRIDE) as u32;
        let is_worthwhile =
            self.buffer_size >= LEAST_PER_FRAME && strides >= FEWEST_WQES * STRIDES_PER_WQE;
        (self.features.striding && is_worthwhile).then_some(strides)
    }

    /// The most frames that the receive queue can hold.
    pub(crate) fn receive_slots(&self) -> u32 {
        self.strides().unwrap_or(self.receives)
    }

    pub(crate) fn signal_interval(&self) -> u32 {
        self.signal_interval.clamp(1, self.sends / 2)
    }

    fn buffer_batch(&self) -> u32 {
        self.receive_batch.clamp(1, self.receives / 2)
    }

    pub(crate) fn receive_batch(&self) -> u32 {
        self.strides().map_or(self.buffer_batch(), |_| STRIDES_PER_WQE)
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        Capabilities {
            mtu: self.features.mtu,
            segmentation_limit: self.segmentation_limit(),
            segments_datagrams: false,
            // The rest is a margin for the NOPs that ask for completions, and for long inline frames.
            send_depth: self.sends as usize / 2,
            pacing: self.features.pacing,
            hardware_time: self.features.clock && self.features.counter,
            whole_groups: true,
            // A card's rules cannot remember where a datagram's first fragment went.
            steers_fragments: false,
            keeps_batches_whole: true,
            cuts_fragments: false,
            // Buffers go back to the card a batch at a time.
            receive_depth: Some(self.receives - self.buffer_batch()),
        }
    }

    /// Checks a frame's size. Returns the size to cut it to, or 0 if it leaves as it is.
    #[inline]
    pub(crate) fn admit(&self, frame: &Frame<'_>) -> Result<u16, SendError> {
        let usual = Self::SHORTEST_HEADERS..=Self::LONGEST_HEADERS - VLAN_TAG_LEN;
        if !usual.contains(&frame.headers.len()) {
            return Err(SendError::TooLong);
        }
        let is_tcp = frame.protocol == shunt_device::Protocol::Tcp;
        frame.cut_size(self.features.mtu, if is_tcp { self.segmentation_limit() } else { 0 })
    }

    /// The IP length field must hold such a payload, and the send buffers must hold four of them.
    #[inline]
    fn segmentation_limit(&self) -> usize {
        let frame = self.features.segmentation.min(u16::MAX.into());
        frame.saturating_sub(Self::LONGEST_HEADERS).min(self.sends as usize / 4 * self.buffer_size)
    }

    fn memory(&self) -> usize {
        self.sends as usize * self.buffer_size + self.receive_slots() as usize * self.slot_size()
    }

    fn slot_size(&self) -> usize {
        self.strides().map_or(self.buffer_size, |_| STRIDE)
    }
}

/// A device's buffers, all in one registered arena.
pub struct Buffers {
    pub(crate) send: BufferPool,
    pub(crate) receive: BufferPool,
    pub(crate) key: u32,
}

impl Buffers {
    /// `register` gives the card the arena, which stays mapped as long as the buffers exist.
    pub fn new<E: From<OpenError>>(
        plan: &Plan,
        register: impl FnOnce(NonNull<[u8]>) -> Result<u32, E>,
    ) -> Result<Self, E> {
        // A real card's driver pins every page. A software card does not, and opens much sooner if
        // a deep queue's pages are left until frames need them.
        let untouched = plan.memory() > 2 * DEFAULT_MEMORY;
        let placement =
            Placement { huge_pages: plan.huge_pages, node: plan.features.node, untouched };
        let mut arena = Arena::new(plan.memory(), placement).map_err(OpenError::Memory)?;
        Ok(Self {
            send: arena.pool(plan.sends, plan.buffer_size).map_err(OpenError::Memory)?,
            receive: arena
                .pool(plan.receive_slots(), plan.slot_size())
                .map_err(OpenError::Memory)?,
            key: register(arena.memory())?,
        })
    }
}
