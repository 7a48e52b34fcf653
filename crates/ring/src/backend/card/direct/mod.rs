//! The mlx5 data path: frames become WQEs and CQEs become frames, with no library in between.

mod express;
mod send;

use std::ptr::NonNull;

use shunt_cq_mgr::{CompletionMemory, CompletionQueue};
use shunt_device::{Checksum, Counters, Frame, Received, SendError};
use shunt_mlx5::BadGeometry;
use shunt_mlx5::cqe::Syndrome;
use shunt_mlx5::wqe::DataSegment;
use shunt_qp_mgr::{PacketOptions, ReceiveMemory, ReceiveQueue, SendMemory, SendPolicy, SendQueue};
use shunt_sys::prefetch;

use super::ipoib::{self, Peers};
use super::{Buffers, Plan, Queues, vlan};

/// Where a queue pair and its two completion queues lie.
pub(crate) struct DirectMemory {
    pub(crate) send: SendMemory,
    pub(crate) receive: ReceiveMemory,
    pub(crate) sent: CompletionMemory,
    pub(crate) received: CompletionMemory,
}

pub(crate) struct DirectQueues {
    send: SendQueue,
    receive: ReceiveQueue,
    sent: CompletionQueue,
    received: CompletionQueue,
    buffers: Buffers,
    /// Present on IPoIB.
    pub(crate) peers: Option<Peers>,
    /// Frames shorter than this may be sent quickly. It is 0 while closed, on a VLAN and on IPoIB.
    quick_below: u8,
    /// Receives are posted when fewer than this many are outstanding. It is 0 while closed.
    refill_below: u32,
    open: bool,
    was_full: bool,
    /// The send buffers' mark when a completion was last asked for on their account.
    signalled_mark: u32,
    fault: Option<String>,
    counters: Counters,
    plan: Plan,
}

impl DirectQueues {
    /// # Safety
    /// `memory` describes new queues, stays mapped while this is used, and has no other user.
    pub(in crate::backend) unsafe fn new(
        memory: DirectMemory,
        buffers: Buffers,
        plan: &Plan,
        peers: Option<Peers>,
    ) -> Result<Self, BadGeometry> {
        let entries = memory.receive.entries;
        if entries != buffers.receive.count() || entries > memory.received.entries {
            return Err(BadGeometry("receive queue size"));
        }
        let policy = SendPolicy {
            signal_every: plan.signal_interval(),
            blueflame: plan.blueflame,
            completion_entries: memory.sent.entries,
        };
        let pool = &buffers.receive;
        let buffer = |slot| pointer(pool.buffer(slot).as_ptr(), pool.size(), buffers.key);
        // SAFETY: the caller vouches for the queues, and each receive slot has a buffer to itself.
        unsafe {
            Ok(Self {
                send: SendQueue::new(memory.send, policy)?,
                receive: ReceiveQueue::new(memory.receive, buffer)?,
                sent: CompletionQueue::new(memory.sent)?,
                received: CompletionQueue::new(memory.received)?,
                buffers,
                peers,
                quick_below: 0,
                refill_below: 0,
                open: false,
                was_full: false,
                signalled_mark: 0,
                fault: None,
                counters: Counters::default(),
                plan: *plan,
            })
        }
    }

    #[inline(always)]
    fn next_buffer(&self) -> NonNull<u8> {
        let start = std::ptr::with_exposed_provenance_mut(self.receive.next_buffer().0);
        // SAFETY: every slot has a buffer.
        unsafe { NonNull::new_unchecked(start) }
    }

    /// The completion queue comes first, so that it has room for whatever the new buffers bring.
    #[cold]
    fn post_receives(&mut self) {
        self.was_full |= self.is_full();
        self.received.release();
        self.receive.refill();
    }

    /// Whether the card has filled every buffer that it has.
    fn is_full(&self) -> bool {
        self.receive.outstanding().checked_sub(1).is_some_and(|last| self.has_arrived(last))
    }

    #[cold]
    fn note_error(&mut self, queue: &str, syndrome: Syndrome) {
        self.counters.error_completions += 1;
        self.fault.get_or_insert_with(|| format!("a {queue} failed: {syndrome}"));
        // The card would only flush whatever else is posted.
        self.close();
    }
}

impl Queues for DirectQueues {
    const GATHERS: bool = true;

    #[inline(always)]
    fn send_quickly(&mut self, frame: &Frame<'_>) -> bool {
        let [payload, []] = frame.payload else { return false };
        self.is_quick(frame.headers, payload)
            && frame.segment_size == 0
            && self.send.post_inline_quickly(frame.headers, payload, options(frame))
    }

    #[inline]
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        if !self.open {
            return Err(SendError::Down);
        }
        let segment_size = self.plan.admit(frame)?;
        if self.peers.is_some() {
            return self.send_ipoib(frame);
        }
        self.send_ethernet(frame, segment_size)
    }

    #[inline(always)]
    fn flush(&mut self) -> bool {
        if !self.send.ring() {
            return false;
        }
        self.counters.doorbells += 1;
        true
    }

    fn signal(&mut self) {
        self.send.signal(self.buffers.send.mark());
    }

    fn reap(&mut self) {
        let before = self.counters.send_completions;
        while let Some(completion) = self.sent.poll() {
            let (counter, error) = (completion.wqe_counter(), completion.error());
            self.counters.send_completions += 1;
            if let Some(mark) = self.send.complete(counter) {
                self.buffers.send.release_before(mark);
            }
            if let Some(syndrome) = error {
                self.note_error("send", syndrome);
            }
        }
        if self.counters.send_completions != before {
            self.sent.release();
        }
    }

    fn sends_are_done(&self) -> bool {
        self.send.is_idle()
    }

    #[inline(always)]
    fn has_received(&mut self) -> bool {
        self.received.is_ready()
    }

    fn has_intact_frame(&mut self) -> bool {
        self.received.peek(0).is_some_and(|completion| completion.error().is_none())
    }

    #[inline(always)]
    fn receive(&mut self) -> Option<Received<'_>> {
        if self.receive.outstanding() < self.refill_below {
            self.post_receives();
        }
        let start = self.next_buffer();
        // While the completion is on its way, so is the frame's start.
        prefetch(start.as_ptr());
        let completion = self.received.poll()?;
        self.receive.complete();
        self.counters.receive_completions += 1;
        if let Some(syndrome) = completion.error() {
            self.note_error("receive", syndrome);
            return None;
        }
        let len = (completion.byte_count() as usize).min(self.buffers.receive.size());
        // SAFETY: the card is done with the buffer, and gets it back only after this borrow ends.
        let bytes = unsafe { NonNull::slice_from_raw_parts(start, len).as_mut() };
        let verified = completion.checksums_verified();
        let (bytes, tag) = match self.peers {
            None => (vlan::untag(bytes), completion.flow_tag()),
            Some(_) => (ipoib::as_ethernet(bytes), 0),
        };
        Some(Received {
            bytes,
            checksum: if verified { Checksum::Trusted } else { Checksum::Unverified },
            tag,
            segment_size: 0,
            system_time: 0,
            hardware_time: completion.timestamp(),
        })
    }

    fn take_was_full(&mut self) -> bool {
        std::mem::take(&mut self.was_full) || self.is_full()
    }

    fn refill(&mut self) {
        if self.open && self.receive.outstanding() < self.receive.capacity() {
            self.post_receives();
        }
    }

    fn arm(&mut self, wakeups: u32) -> bool {
        self.refill();
        self.received.arm(wakeups)
    }

    fn discard_received(&mut self) -> bool {
        while self.has_received() {
            self.counters.receive_drops += u64::from(self.receive().is_some());
        }
        self.received.release();
        self.receive.outstanding() == 0
    }

    fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    fn open(&mut self) {
        (self.open, self.fault) = (true, None);
        let plain = self.plan.features.vlan.is_none() && self.peers.is_none();
        self.quick_below =
            if plain { u8::try_from(self.plan.inline_limit + 1).unwrap_or(u8::MAX) } else { 0 };
        self.refill_below = self.receive.capacity() - self.plan.receive_batch() + 1;
        self.refill();
    }

    fn close(&mut self) {
        (self.open, self.quick_below, self.refill_below) = (false, 0, 0);
    }

    fn reset(&mut self) {
        self.reap();
        self.discard_received();
        self.send.reset();
        self.receive.reset();
        self.buffers.send.release_before(self.buffers.send.mark());
    }

    fn counters(&self) -> Counters {
        let (free_buffers, total_buffers) = self.buffers.free_and_total(self.receive.outstanding());
        Counters { send_wqes: self.send.posted(), free_buffers, total_buffers, ..self.counters }
    }
}

#[inline(always)]
fn options(frame: &Frame<'_>) -> PacketOptions {
    PacketOptions { checksums: true, dummy: frame.dummy }
}

#[inline(always)]
fn pointer(start: *const u8, len: usize, key: u32) -> DataSegment {
    DataSegment::new(start.expose_provenance() as u64, len as u32, key)
}
