//! The two halves of a card device: its control plane and its data path.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use shunt_device::{Counters, Delivery, FlowKey, Frame, MemoryKey, Pacing, Received, SendError};
use shunt_verbs::State;

/// Something that a card reports outside its completion queues.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Notice {
    /// The link came up or went down.
    Link(bool),
    /// The queue pair entered the error state.
    QueueError,
    /// The queue pair will never carry the interface's traffic again, for this reason.
    Lost(&'static str),
}

/// The commands and events of one queue pair. None of them is on a real card's hot path.
pub(crate) trait Control {
    /// A flow rule in force.
    type Rule;
    /// Whether the card runs only inside `after_doorbell`, `before_poll`, `before_sleep` and
    /// `maintain`, as the model does.
    const STEPPED: bool = false;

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

    /// As [`shunt_device::Device::rule_handles`].
    fn rule_handle(&self, _rule: &Self::Rule) -> Option<(BorrowedFd<'_>, u32)> {
        None
    }

    /// As [`shunt_device::Device::system_nanos`].
    fn system_nanos(&mut self, ticks: u64) -> Option<u64>;

    /// As [`shunt_device::Device::catch_up`].
    fn catch_up(&mut self) {}

    /// Has the card answer a command, which takes far longer than any frame that is under way.
    fn round_trip(&mut self) {}

    /// As [`Received::system_time`].
    fn system_time(&self, _ticks: u64) -> u64 {
        0
    }

    /// As [`shunt_device::Device::hold_backlog`], which only the model's wire can do.
    fn hold_backlog(&mut self, _bytes: usize) {}

    /// Frames that found no receive buffer.
    fn receive_drops(&self) -> u64;

    /// Brings that up to date, given whether the queue has been full since the last call.
    fn count_drops(&mut self, _was_full: bool) {}

    fn after_doorbell(&mut self) {}

    fn before_poll(&mut self) {}

    /// Returns false if the caller must not sleep.
    fn before_sleep(&mut self) -> bool {
        true
    }

    fn maintain(&mut self, _thorough: bool) {}
}

/// The data path of one queue pair, with its buffers. It starts closed.
pub(crate) trait Queues {
    /// Whether it heeds [`Frame::key`].
    const GATHERS: bool;

    /// Sends the frame if that is a matter of a few instructions, and says whether it did.
    fn send_quickly(&mut self, _frame: &Frame<'_>) -> bool {
        false
    }

    /// Reads no completions: `Full` may only mean that [`reap`](Self::reap) is due.
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError>;
    /// Returns whether it rang the doorbell.
    fn flush(&mut self) -> bool;
    /// Makes sure that, once flushed, every send buffer will come back.
    fn signal(&mut self);
    /// Reads send completions, and frees what they cover.
    fn reap(&mut self);
    /// Whether every send completion that was asked for has been read.
    fn sends_are_done(&self) -> bool;
    /// Whether sends follow the last one that was, or could be, signalled.
    fn has_unsignalled_sends(&self) -> bool {
        false
    }

    /// A paced queue must be able to tell when its last send has left.
    fn set_paced(&mut self, _paced: bool) {}

    fn has_received(&mut self) -> bool;
    /// Whether the next completion is a frame's, and not an error's.
    fn has_intact_frame(&mut self) -> bool;
    fn receive(&mut self) -> Option<Received<'_>>;
    /// Whether the card may have run out of receive buffers since the last call.
    fn take_was_full(&mut self) -> bool;
    /// Posts the receive buffers that are waiting for a full batch.
    fn refill(&mut self);
    /// As [`shunt_device::Device::arm`], given the number of events read since the last call.
    fn arm(&mut self, wakeups: u32) -> bool;
    /// Discards what has arrived, and returns whether the card has no receive buffer left.
    fn discard_received(&mut self) -> bool;

    /// The first error since the queues were opened.
    fn fault(&self) -> Option<&str>;
    /// Starts to accept sends and to post receives. The queue pair is ready for both.
    fn open(&mut self);
    /// Stops both.
    fn close(&mut self);
    /// Takes back every buffer and counts from 0. The queue pair has been reset, or is dead.
    fn reset(&mut self);
    fn counters(&self) -> Counters;
}
