//! What a card is plugged into.

mod cable;
mod interface;
mod link;
mod memory;

use std::io;
use std::os::fd::BorrowedFd;

pub use cable::CableError;
pub use interface::InterfacePort;
pub use memory::MemoryPort;
use shunt_device::{Delivery, Health};

use crate::Match;
use crate::flow::Flow;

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
    /// What the sending card has already worked out about it.
    pub digest: Option<Digest>,
}

/// What the sending card found in an untagged TCP or UDP frame. It crosses the cable with the frame,
/// which spares the receiving card most of its work.
#[derive(Clone, Copy, Debug)]
pub struct Digest {
    /// The fingerprint of the frame's flow.
    pub(crate) fingerprint: u64,
    /// Bytes 28 and 29 of its CQE.
    pub(crate) packet_flags: [u8; 2],
}

/// A frame on its way out.
#[derive(Clone, Copy, Debug)]
pub struct Departure<'a> {
    /// The frame, without its FCS.
    pub bytes: &'a [u8],
    /// Its flow and its CQE's flags, if it is untagged TCP or UDP.
    pub(crate) flow: Option<(Flow, [u8; 2])>,
}

/// A wire.
pub trait Port: Send {
    /// The largest IP packet that it carries.
    fn mtu(&self) -> usize;

    /// Sends a frame. False if there is no room yet.
    fn transmit(&mut self, frame: &Departure<'_>) -> bool;

    /// The oldest frame not yet consumed.
    fn peek(&mut self) -> Option<Arrival<'_>>;

    /// Discards the frame that [`peek`](Self::peek) gave. Returns false if the card should let
    /// its driver see that frame before it looks for another.
    fn consume(&mut self) -> bool;

    /// Starts taking frames that match. The card asks once for each distinct match.
    fn steer(&mut self, _matches: &Match, _delivery: Delivery) -> io::Result<()> {
        Ok(())
    }

    /// Stops taking them. Those already taken can still be peeked.
    fn unsteer(&mut self, _matches: &Match) -> io::Result<()> {
        Ok(())
    }

    /// As [`shunt_device::Device::hold_backlog`].
    fn hold_backlog(&mut self, _bytes: usize) {}

    /// How many frames it has had no room for since the last call.
    fn take_drops(&mut self) -> u64 {
        0
    }

    /// How long after [`unsteer`](Self::unsteer) a frame that it was taking may still appear.
    /// A port that takes everything, steered or not, leaves this at 0.
    fn lateness_micros(&self) -> u64 {
        0
    }

    /// Asks for one of [`wake_fds`](Self::wake_fds) to turn readable at the next frame, and
    /// consumes earlier wake-ups. False if a frame is waiting already.
    fn arm(&mut self) -> bool;

    /// The descriptors to sleep on. They never change.
    fn wake_fds(&self) -> Vec<BorrowedFd<'_>>;

    /// Descriptors that keep steering in force while any process holds a copy.
    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Housekeeping, as for [`shunt_device::Device::maintain`].
    fn maintain(&mut self, _thorough: bool) -> Health {
        Health::Up
    }
}
