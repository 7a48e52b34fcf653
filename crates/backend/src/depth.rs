//! Sizes a card's receive queue so that it holds as many datagrams as the UDP sockets' buffers
//! would.

use std::iter::successors;

use shunt_mlx5::wqe::LARGEST_QUEUE;
use shunt_netlink::Link;
use shunt_settings::Settings;

use crate::Backend;
use crate::attachment::Attachments;
use crate::error::Cause;

/// Linux charges a socket's buffer at least this much for a datagram.
const LEAST_CHARGE: usize = 768;

impl Backend {
    /// If it is a card whose queue holds less than socket buffers of `bytes`, the depth to ask for.
    pub fn missing_depth(&self, bytes: usize) -> Option<u32> {
        let present = self.capabilities().receive_depth?;
        let depth = depth_holding(present);
        Some(depth_for(bytes, depth - present)).filter(|&needed| needed > depth)
    }

    /// Opens the card behind `link` with a receive queue of `depth`, a power of two, or else the
    /// deepest that the card, `SHUNT_MEMORY` and the limit on locked memory allow. Returns `None`
    /// unless it holds more than `present` frames.
    pub fn open_deeper(link: &Link, settings: &Settings, present: u32, depth: u32) -> Option<Self> {
        let attachments = Attachments::of(link).ok()?;
        open_deepest(&attachments, settings, depth_holding(present), depth)
            .filter(|device| device.capabilities().receive_depth > Some(present))
    }
}

/// Opens a card as `settings` say, or deeper if socket buffers of `backlog` bytes need that.
pub(crate) fn open_card(
    link: &Link,
    settings: &Settings,
    backlog: usize,
) -> Result<Backend, Cause> {
    let (attachments, depth) = (Attachments::of(link)?, depth_for(backlog, settings.receive_batch));
    let deeper =
        (backlog != 0).then(|| open_deepest(&attachments, settings, settings.receive_queue, depth));
    deeper.flatten().map_or_else(|| attachments.open(settings), Ok)
}

/// Tries `depth`, and then each half of it that is above `too_short`.
fn open_deepest(
    attachments: &Attachments,
    settings: &Settings,
    too_short: u32,
    depth: u32,
) -> Option<Backend> {
    let memory = settings.memory.or(Some(usize::MAX));
    let open = |receive_queue| {
        attachments
            .open(&Settings { receive_queue, memory, ..settings.clone() })
            .inspect_err(|cause| tracing::warn!("no receive queue of {receive_queue}: {cause}"))
            .ok()
    };
    successors(Some(depth.min(LARGEST_QUEUE)), |depth| Some(depth / 2))
        .take_while(|&depth| depth > too_short)
        .find_map(open)
}

/// The depth that holds `bytes` of datagrams, given that `batch` buffers may be empty and waiting
/// to be posted.
fn depth_for(bytes: usize, batch: u32) -> u32 {
    let buffers = bytes.div_ceil(LEAST_CHARGE) + batch as usize;
    buffers.min(LARGEST_QUEUE as usize).next_power_of_two() as u32
}

/// The depth of a queue that is sure to hold `frames`, which is at least half of it.
fn depth_holding(frames: u32) -> u32 {
    (frames + 1).next_power_of_two()
}
