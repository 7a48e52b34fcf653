//! The send ring: room, wrapping, which WQEs ask for a completion, and the doorbell.

use std::collections::VecDeque;
use std::ptr::NonNull;

use shunt_mlx5::doorbell::{Record, SendRegister};
use shunt_mlx5::wqe::{BLOCK, ControlSegment, MAX_SEGMENTS, Opcode, SEGMENT};
use shunt_mlx5::{BadGeometry, barrier};

/// Where a send queue lies, as its creator reports.
#[derive(Clone, Copy, Debug)]
pub struct SendMemory {
    /// The first block.
    pub ring: NonNull<u8>,
    /// The number of blocks.
    pub blocks: u32,
    /// The queue pair's doorbell record, both words.
    pub record: NonNull<u32>,
    /// The doorbell register, which no other queue uses.
    pub register: NonNull<u8>,
    /// The size of each of its two BlueFlame buffers, or 0.
    pub blueflame_size: u32,
    /// The queue's number.
    pub number: u32,
}

/// How a send queue trades latency against work.
#[derive(Clone, Copy, Debug)]
pub struct SendPolicy {
    /// One WQE in this many asks for a completion.
    pub signal_every: u32,
    /// Whether a lone WQE is copied to the card with its doorbell.
    pub blueflame: bool,
    /// The size of its completion queue. An error completes every WQE, so no more are outstanding.
    pub completion_entries: u32,
}

/// What the poster wants to learn when a WQE is done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tracking {
    /// Comes back from [`SendQueue::complete`] if this WQE is signalled. A completion covers all
    /// earlier WQEs too, so a running total works best.
    pub mark: u32,
    /// Asks for a completion whatever the policy says.
    pub signal: bool,
}

/// Why a WQE was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PostError {
    /// There is no room until more completions are read.
    #[error("the send queue is full")]
    Full,
    /// No WQE can hold the request.
    #[error("the request does not fit a descriptor")]
    BadSize,
}

/// An outstanding WQE that will yield a completion.
#[derive(Clone, Copy, Debug)]
struct Signalled {
    first: u16,
    end: u16,
    mark: u32,
}

/// Where a WQE that runs off the ring's end is put together.
#[derive(Debug)]
#[repr(align(64))]
struct Staging([u8; (MAX_SEGMENTS + 1) * SEGMENT]);

/// The posting end of a send queue.
///
/// One block always stays free after an unsignalled WQE, so [`signal`](Self::signal) cannot fail.
#[derive(Debug)]
pub struct SendQueue {
    ring: NonNull<u8>,
    blocks: u16,
    usable_blocks: u16,
    /// Block counters, which wrap: `tail <= rung <= last or head`, and `last < head`.
    head: u16,
    last: u16,
    rung: u16,
    tail: u16,
    /// Posts left up to and including the next signalled one.
    until_signal: u32,
    signal_every: u32,
    blueflame_blocks: u16,
    number: u32,
    /// WQEs up to the latest signalled one.
    counted_wqes: u64,
    record: Record,
    register: SendRegister,
    signalled: VecDeque<Signalled>,
    staging: Box<Staging>,
}

// SAFETY: the queue is its memory's only user in the process, and is tied to no thread.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// Takes over a queue on which nothing was posted since it left the reset state.
    ///
    /// # Safety
    /// `memory` is true, stays mapped while the queue is used, and only the card else touches it.
    pub unsafe fn new(memory: SendMemory, policy: SendPolicy) -> Result<Self, BadGeometry> {
        let usable_blocks = memory.blocks.min(policy.completion_entries);
        if !memory.blocks.is_power_of_two() || memory.blocks > 1 << 15 || usable_blocks < 16 {
            return Err(BadGeometry("send queue size"));
        }
        let half = memory.blueflame_size as usize;
        let addresses = memory.ring.addr().get() | memory.register.addr().get();
        if !(addresses | half).is_multiple_of(BLOCK) || half > size_of::<Staging>() {
            return Err(BadGeometry("send queue alignment or BlueFlame size"));
        }
        // Several completions are due in each lap, so the ring seldom fills for want of one.
        let signal_every = policy.signal_every.clamp(1, usable_blocks / 4);
        Ok(Self {
            ring: memory.ring,
            blocks: memory.blocks as u16,
            usable_blocks: usable_blocks as u16,
            head: 0,
            last: 0,
            rung: 0,
            tail: 0,
            until_signal: signal_every,
            signal_every,
            blueflame_blocks: if policy.blueflame { (half / BLOCK) as u16 } else { 0 },
            number: memory.number,
            counted_wqes: 0,
            // SAFETY: the caller vouches for the record.
            record: unsafe { Record::new(memory.record, Record::SEND) },
            // SAFETY: the caller vouches for the register, whose shape was checked above.
            register: unsafe { SendRegister::new(memory.register, half) },
            signalled: VecDeque::with_capacity(memory.blocks as usize),
            staging: Box::new(Staging([0; size_of::<Staging>()])),
        })
    }

    /// Posts a WQE. `fill` writes the `body_len` bytes after its control segment, and gets exactly
    /// that many. The card learns of it at the next [`ring`](Self::ring).
    #[inline(always)]
    pub fn post(
        &mut self,
        opcode: Opcode,
        body_len: usize,
        tracking: Tracking,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), PostError> {
        if body_len > (MAX_SEGMENTS - 1) * SEGMENT {
            return Err(PostError::BadSize);
        }
        let blocks = (SEGMENT + body_len).div_ceil(BLOCK);
        if usize::from(self.head.wrapping_sub(self.tail)) + blocks >= self.usable_blocks.into() {
            return Err(self.refusal(blocks));
        }
        self.write(opcode, body_len, tracking, fill);
        Ok(())
    }

    /// Makes sure that a completion is due for everything posted, with a NOP if need be.
    ///
    /// `mark` is as in [`Tracking`]. Follow it with [`ring`](Self::ring).
    pub fn signal(&mut self, mark: u32) {
        if self.until_signal != self.signal_every {
            self.write(Opcode::Nop, 0, Tracking { mark, signal: true }, |_| ());
        }
    }

    /// Tells the card about every WQE posted since the last call. Returns whether there was any.
    #[inline(always)]
    pub fn ring(&mut self) -> bool {
        if self.rung == self.head {
            return false;
        }
        let (lone, blocks) = (self.rung == self.last, self.head.wrapping_sub(self.last));
        let wqe = self.block(self.last);
        let wraps = self.wraps(self.last, blocks.into());
        self.rung = self.head;
        barrier::to_device();
        self.record.store(self.head.into());
        if lone && blocks <= self.blueflame_blocks {
            let whole = if wraps { self.staged() } else { wqe };
            // SAFETY: the WQE is whole in the ring or still in the staging area, and fits a half.
            unsafe { self.register.push(whole, blocks.into()) };
        } else {
            // SAFETY: a block is aligned and longer than 8 bytes.
            self.register.ring(unsafe { wqe.cast().read() });
        }
        true
    }

    /// Takes in a completion, good or bad. If its WQE was signalled, frees that one and all before
    /// it and returns its mark; the others complete only with an error, and free nothing.
    #[inline]
    pub fn complete(&mut self, wqe_counter: u16) -> Option<u32> {
        let done = *self.signalled.front().filter(|oldest| oldest.first == wqe_counter)?;
        self.signalled.pop_front();
        self.tail = done.end;
        Some(done.mark)
    }

    /// Whether the card is done with everything posted.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.head == self.tail
    }

    /// How many WQEs were ever posted.
    pub fn posted(&self) -> u64 {
        self.counted_wqes + u64::from(self.signal_every - self.until_signal)
    }

    /// Starts again from counter 0, as the card does when the queue pair is reset.
    pub fn reset(&mut self) {
        self.counted_wqes = self.posted();
        self.until_signal = self.signal_every;
        (self.head, self.last, self.rung, self.tail) = (0, 0, 0, 0);
        self.signalled.clear();
        self.record.store(0);
    }

    /// The caller has checked that the WQE is of a legal size and that there is room.
    #[inline(always)]
    fn write(
        &mut self,
        opcode: Opcode,
        body_len: usize,
        tracking: Tracking,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let segments = (SEGMENT + body_len).div_ceil(SEGMENT);
        let blocks = (SEGMENT + body_len).div_ceil(BLOCK);
        let first = self.head;
        let wraps = self.wraps(first, blocks);
        let wqe = if wraps { self.staged() } else { self.block(first) };
        self.last = first;
        self.head = first.wrapping_add(blocks as u16);
        self.until_signal -= 1;
        let signal = tracking.signal || self.until_signal == 0;
        let control = ControlSegment::new(opcode, first, self.number, segments, signal);
        // SAFETY: `wqe` has room for `blocks`, which the card does not own, so they are ours alone.
        fill(unsafe {
            wqe.cast().write(control);
            NonNull::slice_from_raw_parts(wqe.add(SEGMENT), body_len).as_mut()
        });
        if signal || wraps {
            self.finish_rare(signal, wraps, tracking.mark);
        }
    }

    #[cold]
    fn finish_rare(&mut self, signal: bool, wraps: bool, mark: u32) {
        if wraps {
            let blocks = self.head.wrapping_sub(self.last);
            for (index, block) in (0..blocks).zip(self.staging.0.chunks_exact(BLOCK)) {
                let to = self.block(self.last.wrapping_add(index));
                // SAFETY: the block belongs to the WQE being posted.
                unsafe { to.copy_from_nonoverlapping(NonNull::from(block).cast(), BLOCK) };
            }
        }
        if signal {
            self.signalled.push_back(Signalled { first: self.last, end: self.head, mark });
            self.counted_wqes = self.posted();
            self.until_signal = self.signal_every;
        }
    }

    #[cold]
    fn refusal(&self, blocks: usize) -> PostError {
        if blocks < self.usable_blocks.into() { PostError::Full } else { PostError::BadSize }
    }

    #[inline(always)]
    fn wraps(&self, first: u16, blocks: usize) -> bool {
        usize::from(first & (self.blocks - 1)) + blocks > self.blocks.into()
    }

    #[inline(always)]
    fn block(&self, counter: u16) -> NonNull<u8> {
        // SAFETY: the index is masked to the ring.
        unsafe { self.ring.add(usize::from(counter & (self.blocks - 1)) * BLOCK) }
    }

    #[inline(always)]
    fn staged(&mut self) -> NonNull<u8> {
        NonNull::from(&mut self.staging.0).cast()
    }
}
