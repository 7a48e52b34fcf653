//! What a queue pair needs from a way of posting work.

use std::ops::Range;
use std::ptr::NonNull;

use shunt_cq_mgr::{Completions, ReceiveSlots};
use shunt_device::{BufferPool, Doorbell, Frame, Pacing, SendError};

use crate::direct::DeviceRing;
use crate::{Link, Plan};

/// A send queue, and the kinds of queue that go with it.
pub trait DataPath: Send + 'static {
    /// Its completion queues.
    type Completions: Completions;
    /// Its receive queue.
    type Slots: ReceiveSlots;

    /// Posts a short, untagged Ethernet frame if that takes only a few instructions and no call.
    /// Otherwise it does nothing and returns false.
    fn post_fast(&mut self, _frame: &Frame<'_>, _doorbell: Doorbell) -> bool {
        false
    }

    /// The same for one that is too long to be inline, and is copied to a send buffer.
    fn post_buffered(&mut self, _frame: &Frame<'_>, _out: &mut Outbound, _: Doorbell) -> bool {
        false
    }

    /// Posts any frame. It reads no completions, so `Full` may only mean that some are waiting.
    fn post(&mut self, frame: &Frame<'_>, out: &mut Outbound) -> Result<(), SendError>;
    /// Rings the doorbell, if anything was posted since the last time.
    fn ring(&mut self, out: &mut Outbound);
    /// Makes sure that, after the next doorbell, completions will free every send buffer.
    fn signal(&mut self, out: &Outbound);
    /// Has the next request complete by itself, if [`signal`](Self::signal) could not see to that
    /// afterwards.
    fn signal_next(&mut self) {}
    /// The card has failed a send.
    fn note_send_error(&mut self) {}
    /// Takes in a completion, and returns the send buffers' mark when its request was posted.
    fn retire(&mut self, id: u64) -> Option<u32>;
    /// The requests, numbered as [`posted`](Self::posted) counts them, that are to be covered by a
    /// completion and have not been yet.
    fn incomplete(&self) -> Range<u64>;
    /// How many requests were ever posted.
    fn posted(&self) -> u64;
    /// Starts again from the first slot, as the card does when the queue pair is reset.
    fn reset(&mut self, out: &Outbound);

    /// Why posting has failed since the last reset, if it has.
    fn fault(&self) -> Option<String> {
        None
    }
}

/// The queues of a new queue pair, whose receive slots point at its receive buffers.
pub struct Parts<D: DataPath, S = <D as DataPath>::Slots> {
    pub(crate) path: D,
    pub(crate) sent: D::Completions,
    pub(crate) slots: S,
    pub(crate) received: D::Completions,
    pub(crate) buffers: crate::Buffers,
}

/// What every data path uses to send.
pub struct Outbound {
    pub(crate) plan: Plan,
    pub(crate) link: Link,
    /// They hold the payloads that are neither inline nor in registered memory.
    pub(crate) buffers: BufferPool,
    pub(crate) key: u32,
    pub(crate) device_ring: Option<Box<DeviceRing>>,
    pub(crate) pacing: Option<Pacing>,
    pub(crate) doorbells: u64,
}

/// Takes send buffers for `len` bytes, which the next signalled completion gives back.
#[inline(always)]
pub(crate) fn take_buffer(buffers: &mut BufferPool, len: usize) -> Result<&mut [u8], SendError> {
    let start = buffers.take(len).ok_or(SendError::Full)?;
    // SAFETY: the buffers just taken hold `len` bytes, and the card is done with them.
    Ok(unsafe { NonNull::slice_from_raw_parts(start, len).as_mut() })
}
