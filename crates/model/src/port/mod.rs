//! What a card is plugged into.

mod cable;
mod interface;
mod link;
mod memory;
mod raw_socket;

use std::io;
use std::os::fd::BorrowedFd;

pub use cable::CableError;
pub use interface::InterfacePort;
pub use memory::MemoryPort;
use shunt_device::{Delivery, Health};

use crate::Match;

/// A frame as a wire would carry it: within the MTU, its checksums finished.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    /// The frame, without its FCS.
    pub bytes: &'a [u8],
    /// Whether its checksums are known to be right.
    pub trusted: bool,
    /// Whether it waits in the port for a receive WQE. A card that only runs when stepped would
    /// otherwise lose bursts that a real one would have kept up with.
    pub can_wait: bool,
    /// When it arrived, in nanoseconds of `CLOCK_REALTIME`; 0 for now.
    pub system_time: u64,
}

/// A wire.
pub trait Port: Send {
    /// The largest IP packet that it carries.
    fn mtu(&self) -> usize;

    /// Sends a frame, no later than the next [`flush`](Self::flush). False if there is no room yet.
    /// `checksummed` says that the card computed its checksums.
    fn transmit(&mut self, frame: &[u8], checksummed: bool) -> bool;

    /// Sends whatever is queued.
    fn flush(&mut self) {}

    /// The oldest frame not yet consumed.
    fn peek(&mut self) -> Option<Arrival<'_>>;

    /// Discards the frame that [`peek`](Self::peek) gave.
    fn consume(&mut self);

    /// Starts taking frames that match. The card asks once for each distinct match.
    fn steer(&mut self, _matches: &Match, _delivery: Delivery) -> io::Result<()> {
        Ok(())
    }

    /// Stops taking them. Those already taken can still be peeked.
    fn unsteer(&mut self, _matches: &Match) -> io::Result<()> {
        Ok(())
    }

    /// How long after [`unsteer`](Self::unsteer) a frame that it was taking may still appear.
    /// A port that takes everything, steered or not, leaves this at 0.
    fn straggling_micros(&self) -> u64 {
        0
    }

    /// Asks for one of [`wake_fds`](Self::wake_fds) to turn readable at the next frame, and
    /// consumes earlier wake-ups. False if a frame is waiting already.
    fn arm(&mut self) -> bool;

    /// The descriptors to sleep on. They never change.
    fn wake_fds(&self) -> Vec<BorrowedFd<'_>>;

    /// Descriptors that keep steering in force while any process holds a copy.
    fn anchors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Housekeeping, as for [`shunt_device::Device::maintain`].
    fn maintain(&mut self, _thorough: bool) -> Health {
        Health::Up
    }
}
