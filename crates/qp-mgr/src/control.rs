//! The commands and events of one queue pair. None of them is on the fast path.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use shunt_device::{Commands, Delivery, Errand, FlowKey, MemoryKey, Pacing};
use shunt_verbs::State;

/// Something that a card reports outside its completion queues.
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    /// The link came up or went down.
    Link(bool),
    /// The queue pair entered the error state.
    QueueError,
    /// The queue pair will never carry the interface's traffic again, for this reason.
    Lost(&'static str),
}

/// A card's control plane. Methods that [`shunt_device::Device`] also has mean the same here.
#[expect(missing_docs, reason = "`Device` describes the methods that it shares")]
pub trait Control: Commands + 'static {
    /// Moves the queue pair to `state`.
    fn enter(&mut self, state: State) -> io::Result<()>;
    /// Takes note that the card has put the queue pair in the error state, or perhaps
    /// `only_receiving`. Returns false if it cannot be restarted from there.
    fn note_error(&mut self, _only_receiving: bool) -> bool {
        true
    }

    /// Lets the card write to `memory` as well as read it.
    ///
    /// # Safety
    /// The memory stays mapped until the control plane drops.
    unsafe fn register_writable(&mut self, memory: NonNull<[u8]>) -> io::Result<MemoryKey>;
    /// The limit lasts until the queue pair changes state.
    fn pace(&mut self, pacing: Option<Pacing>) -> io::Result<()>;
    fn next_notice(&mut self) -> Option<Notice>;
    /// Consumes the receive queue's events, and returns their number.
    fn read_wakeups(&mut self) -> u32;
    fn wake_fd(&self) -> BorrowedFd<'_>;
    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>>;
    fn hardware_nanos(&mut self, ticks: u64) -> Option<u64>;
    fn system_nanos(&mut self, ticks: u64) -> Option<u64>;
    /// How many frames have found no receive buffer.
    fn receive_drops(&self) -> u64;
    fn catch_up(&mut self) {}
    /// Thorough housekeeping. `was_full` says whether receive buffers have run out since the last,
    /// and `received` counts all receive completions.
    fn maintain(&mut self, _was_full: bool, _received: u64) {}

    fn slow_readings(&mut self) -> Vec<Errand> {
        Vec::new()
    }

    fn rule_handles(&self, _flow: &FlowKey) -> Vec<(BorrowedFd<'_>, u32)> {
        Vec::new()
    }

    fn slow_commands(&self) -> Option<Box<dyn Commands>> {
        None
    }
}

/// The tag that a flow's rule can have. The card merges equal rules of all processes into one,
/// which has a single tag, so a rule that others may want too gets none.
pub fn rule_tag(flow: &FlowKey, delivery: Delivery, tag: u32) -> Option<u32> {
    (delivery == Delivery::Exclusive && !flow.local.0.is_multicast()).then_some(tag)
}
