//! What every device shares: the [`Device`] trait, frames, flow keys, checksums and buffers.
//!
//! One caller drives a device at a time. Sending and receiving never block or allocate.
//!
//! Receiving has three steps: [`peek`](Device::peek) looks at the next frame and leaves it in
//! place, then [`consume`](Device::consume) or [`keep`](Device::keep) moves past it.

pub mod checksum;
mod commands;
mod flow;
mod frame;
mod payload;
mod pool;
mod reading;
mod spares;
pub mod wake;

use std::any::Any;
use std::io;
use std::iter::Sum;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

pub use commands::Commands;
pub use flow::{Delivery, FlowKey, Protocol, multicast_mac};
pub use frame::{
    Checksum, ETHERNET_HEADER_LEN, Frame, MemoryKey, Received, ReceivedFrame, VLAN_TAG_LEN,
    VLAN_TYPE, vlan_id,
};
pub use payload::Payload;
pub use pool::{Arena, BufferPool, Placement};
pub use reading::{Errand, SlowReading};
pub use spares::{Buffer, Kept, Spares};

/// The datagrams that every Linux cuts one send into (`UDP_MAX_SEGMENTS` before 6.9).
pub const MOST_DATAGRAM_SEGMENTS: usize = 64;

/// One send queue and one receive queue on a network interface.
pub trait Device: Any + Commands {
    /// What this device can do. Fixed once it is open.
    fn capabilities(&self) -> Capabilities;

    /// Queues a frame, and rings the doorbell if `doorbell` says so and the frame was accepted.
    fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError>;

    /// Sends a frame at once. A device with a clock returns a ticket for [`send_time`](Self::send_time).
    fn send_timed(&mut self, frame: &Frame<'_>) -> Result<Option<u64>, SendError> {
        self.send(frame, Doorbell::Now).map(|()| None)
    }

    /// When a timed frame left, in the ticks of [`Received::hardware_time`], or `None` if it never
    /// will. The answer is given only once.
    fn send_time(&mut self, _ticket: u64) -> Poll<Option<u64>> {
        Poll::Ready(None)
    }

    /// Rings the doorbell for everything queued. Cheap when nothing is.
    fn flush(&mut self);

    /// Flushes, and numbers the sends that may not have left, counting from the device's first.
    /// Once the start has passed a send, the kernel's next frame cannot overtake it, and closing the
    /// device does not lose it. Both ends only grow. It may leave out TCP segments that it has copied.
    fn unsent(&mut self) -> Range<u64> {
        self.flush();
        0..0
    }

    /// If frames are still waiting under a rate limit, the longest that they can take to leave.
    fn paced_backlog(&mut self) -> Option<Duration> {
        None
    }

    /// The next frame, if one has arrived. It stays the next, at the same address, until it is
    /// consumed or kept.
    fn peek(&mut self) -> Option<Received<'_>>;

    /// Whether [`peek`](Self::peek) would have nothing to show or to do.
    fn is_empty(&mut self) -> bool {
        self.peek().is_none()
    }

    /// How many frames wait, as far as the device can tell without moving past one.
    fn occupancy(&mut self) -> Occupancy {
        if self.is_empty() { Occupancy::Empty } else { Occupancy::Unknown }
    }

    /// Moves past the frame that [`peek`](Self::peek) has shown, and reuses its buffer.
    fn consume(&mut self);

    /// Whether the next [`keep`](Self::keep) will succeed. The first call may allocate the spares.
    fn can_keep(&mut self) -> bool {
        false
    }

    /// Moves past the frame that [`peek`](Self::peek) has shown, and lends its buffer to the caller
    /// in exchange for a spare. After `None` the frame is still the next, and the caller copies it.
    fn keep(&mut self) -> Option<Kept> {
        None
    }

    /// Lends the buffer of the frame that [`peek`](Self::peek) has shown, which stays the next.
    /// That frame can no longer be kept.
    fn share(&mut self) -> Option<Arc<Kept>> {
        None
    }

    /// Consumes the next frame and returns a copy of it, for callers that can afford to allocate.
    fn receive(&mut self) -> Option<ReceivedFrame<Vec<u8>>> {
        let copy = self.peek().map(|frame| frame.with_bytes(frame.bytes.to_vec()))?;
        self.consume();
        Some(copy)
    }

    /// Waits until every frame that arrived before the kernel's latest one can be received here.
    /// It is quick on a device with [`Capabilities::hardware_time`].
    fn catch_up(&mut self) {}

    /// Keeps as many unread datagrams as the kernel would in socket buffers of `bytes`, also while
    /// the process is stopped. A device with a [`Capabilities::receive_depth`] cannot.
    fn hold_backlog(&mut self, _bytes: usize) {}

    /// Whether it slows the kernel's own packets, and can close without disturbing the link.
    fn should_close_when_idle(&self) -> bool {
        false
    }

    /// Has the rule of an exclusive unicast UDP flow take the datagrams that come in fragments too,
    /// for as long as it lasts. A datagram whose first fragment is overtaken stays the kernel's.
    fn steer_fragments(&mut self, _flow: &FlowKey) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// If its ring is leased, how many processes lease rings on its interface; otherwise 0.
    fn lessees(&self) -> usize {
        0
    }

    /// Whether its ring is leased, and is too small for its flows or cannot receive their kind.
    fn has_outgrown_lease(&self) -> bool {
        false
    }

    /// Taking this many frames is sure to take all that are waiting now.
    fn most_waiting(&self) -> usize {
        // A queue is sure to hold at least half of what it can.
        self.capabilities().receive_depth.map_or(2 << 20, |depth| 2 * depth as usize)
    }

    /// If its [`Commands`] are slow, a second way to give them, which another thread may use while
    /// this one moves frames. It must be dropped before the device is.
    fn slow_commands(&self) -> Option<Box<dyn Commands>> {
        None
    }

    /// Asks for [`wake_fd`](Self::wake_fd) to turn readable at the next frame, and consumes any
    /// earlier wake-up. Returns false if a frame is waiting already, so the caller must not sleep.
    fn arm(&mut self) -> bool;

    /// The descriptor to sleep on after [`arm`](Self::arm).
    fn wake_fd(&self) -> BorrowedFd<'_>;

    /// Descriptors that keep this device's rules in force while any process holds a copy.
    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>>;

    /// On an RDMA card, the kernel's handle for each rule of a flow, and the keep-alive descriptor that knows it.
    fn rule_handles(&self, _flow: &FlowKey) -> Vec<(BorrowedFd<'_>, u32)> {
        Vec::new()
    }

    /// Housekeeping, called every few milliseconds: reclaims idle sends and recovers from errors.
    /// Makes no system call on a healthy device unless `thorough`, about ten times a second.
    fn maintain(&mut self, thorough: bool) -> Health;

    /// The readings that housekeeping has asked for. After the first call it takes none itself, and
    /// acts on each when it next runs.
    fn slow_readings(&mut self) -> Vec<Errand> {
        Vec::new()
    }

    /// Says that some interface has changed, so that a bond asks the kernel about its members.
    fn note_link_change(&mut self) {}

    /// The device's counters as they stand.
    fn counters(&self) -> Counters;

    /// Limits the whole send queue's rate; `None` lifts the limit.
    fn pace(&mut self, _pacing: Option<Pacing>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Converts [`Received::hardware_time`] to nanoseconds on the card's clock.
    fn hardware_nanos(&mut self, _ticks: u64) -> Option<u64> {
        None
    }

    /// Converts it to nanoseconds of `CLOCK_REALTIME`, to within about a microsecond.
    fn system_nanos(&mut self, _ticks: u64) -> Option<u64> {
        None
    }
}

/// How many received frames wait on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupancy {
    /// None does.
    Empty,
    /// There is no other than the next.
    One,
    /// There may be several, on a device whose readers borrow its buffers.
    Lendable,
    /// There may be several.
    Unknown,
}

/// When a queued frame is handed to the hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doorbell {
    /// Before the send returns, together with the frames queued earlier.
    Now,
    /// No later than the next flush, so that a batch shares one doorbell.
    Later,
}

/// What a device can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// The largest IP packet that fits its buffers.
    pub mtu: usize,
    /// The largest TCP payload that it cuts into segments itself; 0 if it cannot.
    pub segmentation_limit: usize,
    /// Whether it also cuts such a UDP payload into datagrams, [`MOST_DATAGRAM_SEGMENTS`] at most.
    pub segments_datagrams: bool,
    /// How many frames can be [unsent](Device::unsent) before it is full.
    pub send_depth: usize,
    /// Whether [`Device::pace`] works.
    pub pacing: bool,
    /// Whether frames carry [`Received::hardware_time`].
    pub hardware_time: bool,
    /// Whether a rule for a [`FlowKey::group`] takes all the group's packets, as a card's does.
    pub whole_groups: bool,
    /// Whether [`Device::steer_fragments`] works.
    pub steers_fragments: bool,
    /// Whether the frames of one doorbell leave together, even if the thread is preempted.
    pub keeps_batches_whole: bool,
    /// Whether it cuts a long IPv4 datagram into fragments itself, which then leave together.
    pub cuts_fragments: bool,
    /// How many unread frames it is sure to hold, if it drops what its receive queue has no room for.
    pub receive_depth: Option<u32>,
}

/// Why a frame was not queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// No slot or buffer is free; try again soon.
    #[error("the send queue is full")]
    Full,
    /// The frame exceeds what the device carries.
    #[error("the frame is too long for the device")]
    TooLong,
    /// The device is out of service.
    #[error("the device is down")]
    Down,
}

/// Whether a device carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It does.
    Up,
    /// Not now, but it may recover.
    Down,
    /// Never again; it must be closed.
    Failed,
}

/// A limit on the send rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pacing {
    /// The rate.
    pub kilobits_per_second: u32,
    /// The largest burst in bytes; 0 leaves it to the device.
    pub burst: u32,
    /// The usual packet size in bytes; 0 leaves it to the device.
    pub typical_packet: u16,
}

/// Totals since the device was opened, and its buffers now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Send descriptors (WQEs) posted. A multi-packet one counts once for each frame.
    pub send_wqes: u64,
    /// Send completions read.
    pub send_completions: u64,
    /// Receive completions read.
    pub receive_completions: u64,
    /// Completions that reported an error.
    pub error_completions: u64,
    /// Doorbells rung.
    pub doorbells: u64,
    /// Sends refused for want of a slot or a buffer.
    pub send_full: u64,
    /// Frames lost for want of a receive buffer.
    pub receive_drops: u64,
    /// Buffers that hold no frame and are not posted for one.
    pub free_buffers: u64,
    /// All of the device's buffers.
    pub total_buffers: u64,
}

impl Sum for Counters {
    fn sum<I: Iterator<Item = Self>>(each: I) -> Self {
        each.fold(Self::default(), |sum, next| Self {
            send_wqes: sum.send_wqes + next.send_wqes,
            send_completions: sum.send_completions + next.send_completions,
            receive_completions: sum.receive_completions + next.receive_completions,
            error_completions: sum.error_completions + next.error_completions,
            doorbells: sum.doorbells + next.doorbells,
            send_full: sum.send_full + next.send_full,
            receive_drops: sum.receive_drops + next.receive_drops,
            free_buffers: sum.free_buffers + next.free_buffers,
            total_buffers: sum.total_buffers + next.total_buffers,
        })
    }
}
