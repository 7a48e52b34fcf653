//! The commands and events of one queue pair. None of them is on the fast path.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use shunt_device::{Delivery, FlowKey, MemoryKey, Pacing};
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
pub trait Control: Send + 'static {
    /// A flow rule in force.
    type Rule: Send;

    /// Moves the queue pair to `state`.
    fn enter(&mut self, state: State) -> io::Result<()>;
    /// `tag` is 0 for none.
    fn add_rule(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<Self::Rule>;
    fn remove_rule(&mut self, rule: Self::Rule) -> io::Result<()>;
    /// # Safety
    /// As for [`shunt_device::Device::register`].
    unsafe fn register(&mut self, memory: NonNull<[u8]>, writable: bool) -> io::Result<MemoryKey>;
    fn deregister(&mut self, key: MemoryKey);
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
    /// Gives the card time, while the caller waits for its sends to complete.
    fn pause(&mut self);
    fn catch_up(&mut self) {}
    /// Thorough housekeeping. `was_full` says whether receive buffers have run out since the last.
    fn maintain(&mut self, _was_full: bool) {}

    /// As [`shunt_device::Device::rule_handles`], for one rule.
    fn rule_handle(&self, _rule: &Self::Rule) -> Option<(BorrowedFd<'_>, u32)> {
        None
    }
}
