//! An mlx5 send queue: room, wrapping, doorbells, and which WQEs ask for a completion.
//!
//! The queue never overwrites a WQE that the card may still read: when it is full it says so.

mod multi_packet;

use std::collections::VecDeque;
use std::ptr::NonNull;

use shunt_device::Doorbell;
use shunt_mlx5::doorbell::{Record, SendRegister};
use shunt_mlx5::wqe::{
    BLOCK, COUNTER_MASK, ControlSegment, LARGEST_QUEUE, MAX_SEGMENTS, Opcode, SEGMENT,
};
use shunt_mlx5::{BadGeometry, barrier};

use self::multi_packet::MultiPacket;

const LONGEST_BODY: usize = (MAX_SEGMENTS - 1) * SEGMENT;

/// Where a send queue lies, as its creator reports.
#[derive(Clone, Copy, Debug)]
pub struct SendMemory {
    /// The first block.
    pub ring: NonNull<u8>,
    /// The number of blocks.
    pub blocks: u32,
    /// The queue pair's doorbell record, both words.
    pub record: NonNull<u32>,
    /// The doorbell register, which no other queue uses unless it has no BlueFlame buffers.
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
    /// Whether a batch's frames share enhanced multi-packet WQEs.
    pub multi_packet: bool,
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
    end: u32,
    mark: u32,
    /// How many WQEs it and those before it are.
    count: u64,
}

/// Where a WQE that runs off the ring's end is put together.
#[derive(Debug)]
#[repr(align(64))]
struct Staging {
    _bytes: [u8; (MAX_SEGMENTS + 1) * SEGMENT],
}

/// The control segment of an unsignalled send. Copying it is quicker than composing it.
#[derive(Debug)]
#[repr(align(16))]
struct Template(ControlSegment);

/// The posting end of a send queue.
///
/// One block always stays free after an unsignalled WQE, so [`signal`](Self::signal) cannot fail.
#[derive(Debug)]
pub struct SendQueue {
    ring: NonNull<u8>,
    /// One less than the number of blocks.
    mask: u32,
    usable_blocks: u32,
    /// Blocks written, told to the card, and completed. The card sees the low 16 bits.
    head: u32,
    rung: u32,
    tail: u32,
    /// How many blocks from `head` on are known to be free, and short of the ring's end.
    straight: u32,
    /// The latest WQE that waits for the doorbell, in one piece, and its length.
    last: NonNull<u8>,
    last_blocks: u32,
    /// Posts left up to and including the next signalled one.
    until_signal: u32,
    signal_every: u32,
    blueflame_blocks: u32,
    number: u32,
    template: Template,
    multi_packet: MultiPacket,
    /// WQEs up to the latest signalled one.
    counted_wqes: u64,
    completed_wqes: u64,
    record: Record,
    register: SendRegister,
    signalled: VecDeque<Signalled>,
    /// The staging area. It is a vector of one element, because moving a box would invalidate
    /// `last`, which may point into it.
    staging: Vec<Staging>,
}

// SAFETY: the queue is its memory's only user in the process, and is tied to no thread.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// The smallest ring that it takes.
    pub const FEWEST_BLOCKS: u32 = 16;

    /// Takes over a queue on which nothing was posted since it left the reset state.
    ///
    /// # Safety
    /// `memory` describes a real queue, which stays mapped while this is used. Nothing else touches
    /// it but the card.
    pub unsafe fn new(memory: SendMemory, policy: SendPolicy) -> Result<Self, BadGeometry> {
        let usable_blocks = memory.blocks.min(policy.completion_entries);
        if !memory.blocks.is_power_of_two()
            || memory.blocks > LARGEST_QUEUE
            || usable_blocks < Self::FEWEST_BLOCKS
        {
            return Err(BadGeometry("send queue size"));
        }
        let half = memory.blueflame_size as usize;
        let addresses = memory.ring.addr().get() | memory.register.addr().get();
        if !(addresses | half).is_multiple_of(BLOCK) {
            return Err(BadGeometry("send queue alignment or BlueFlame size"));
        }
        let pushable = (half / BLOCK).min(SendRegister::MOST_BLOCKS);
        // Several WQEs are signalled in each lap of the ring, so it seldom fills for want of a
        // completion.
        let signal_every = policy.signal_every.clamp(1, usable_blocks / 4);
        Ok(Self {
            ring: memory.ring,
            mask: memory.blocks - 1,
            usable_blocks,
            head: 0,
            rung: 0,
            tail: 0,
            straight: 0,
            last: memory.ring,
            last_blocks: 0,
            until_signal: signal_every,
            signal_every,
            blueflame_blocks: if policy.blueflame { pushable as u32 } else { 0 },
            number: memory.number,
            template: Template(ControlSegment::new(Opcode::Send, 0, memory.number, 0, false)),
            multi_packet: MultiPacket::new(policy.multi_packet),
            counted_wqes: 0,
            completed_wqes: 0,
            // SAFETY: the caller vouches for the record.
            record: unsafe { Record::new(memory.record, Record::SEND) },
            // SAFETY: the caller vouches for the register, whose shape was checked above.
            register: unsafe { SendRegister::new(memory.register, half) },
            signalled: VecDeque::with_capacity(usable_blocks as usize),
            staging: vec![Staging { _bytes: [0; size_of::<Staging>()] }],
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
        if body_len > LONGEST_BODY || blocks_for(body_len) >= self.usable_blocks {
            return Err(PostError::BadSize);
        }
        self.close_wqe();
        let blocks = blocks_for(body_len);
        let free = self.usable_blocks - self.head.wrapping_sub(self.tail);
        if blocks >= free {
            return Err(PostError::Full);
        }
        let signal = tracking.signal || self.until_signal == 1;
        if signal {
            self.await_completion(blocks, tracking.mark);
        } else {
            self.until_signal -= 1;
        }
        let to_end = self.mask + 1 - (self.head & self.mask);
        self.straight = to_end.min(free - 1).saturating_sub(blocks);
        let place = if blocks > to_end { self.staging_area() } else { self.block(self.head) };
        (self.last, self.last_blocks) = (place, blocks);
        self.write(place, opcode, body_len, signal, fill);
        if blocks > to_end {
            self.unstage();
        }
        Ok(())
    }

    /// The fast path of [`post`](Self::post), which makes no call: the WQE is unsignalled, does not
    /// wrap, has room that is known to be free, and shares its doorbell with no other if that is
    /// rung now. In any other case it does nothing and returns false.
    #[inline(always)]
    pub fn post_fast(
        &mut self,
        opcode: Opcode,
        body_len: usize,
        doorbell: Doorbell,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let first = self.head;
        if doorbell == Doorbell::Now && first != self.rung || !self.reserve_straight(body_len) {
            return false;
        }
        let (place, blocks) = (self.block(first), blocks_for(body_len));
        self.write(place, opcode, body_len, false, fill);
        match doorbell {
            Doorbell::Now => {
                self.store_record(first.wrapping_add(blocks));
                self.ring_for_one(place, blocks);
            }
            Doorbell::Later => (self.last, self.last_blocks) = (place, blocks),
        }
        true
    }

    /// As [`post`](Self::post), for a body that is `parts` and then `payload`, end to end.
    #[inline(always)]
    pub(super) fn post_parts(
        &mut self,
        opcode: Opcode,
        parts: &[&[u8]],
        payload: shunt_device::Payload<'_>,
        tracking: Tracking,
    ) -> Result<(), PostError> {
        let len = parts.iter().map(|part| part.len()).sum::<usize>() + payload.len();
        self.post(opcode, len, tracking, |mut body| {
            for part in parts {
                if let Some(place) = body.split_off_mut(..part.len()) {
                    place.copy_from_slice(part);
                }
            }
            payload.copy_to(body);
        })
    }

    /// Tells the card about every WQE posted since the last call. Returns whether there was any.
    #[inline(always)]
    pub fn ring(&mut self) -> bool {
        self.close_wqe();
        let blocks = self.head.wrapping_sub(self.rung);
        if blocks == 0 {
            return false;
        }
        self.store_record(self.head);
        if blocks == self.last_blocks {
            self.ring_for_one(self.last, blocks);
        } else {
            self.register.ring(head_of(self.last));
        }
        true
    }

    /// As [`ring`](Self::ring), for a register that is mapped uncached.
    #[inline]
    pub fn ring_uncached(&mut self) -> bool {
        self.close_wqe();
        let any = self.head != self.rung;
        if any {
            self.store_record(self.head);
            self.register.ring_uncached(head_of(self.last));
        }
        any
    }

    /// Makes sure that a completion is due for everything posted, with a NOP if need be.
    ///
    /// `mark` is as in [`Tracking`]. Follow it with [`ring`](Self::ring).
    pub fn signal(&mut self, mark: u32) {
        if self.until_signal != self.signal_every {
            self.close_wqe();
            self.await_completion(1, mark);
            self.straight = 0;
            (self.last, self.last_blocks) = (self.block(self.head), 1);
            self.write(self.last, Opcode::Nop, 0, true, |_| ());
        }
    }

    /// Has the next WQE ask for a completion.
    pub fn signal_next(&mut self) {
        // The count of posted WQEs is derived from both fields, and must not change.
        self.counted_wqes = self.counted_wqes.wrapping_sub((self.until_signal - 1).into());
        self.until_signal = 1;
    }

    /// Takes in a completion, good or bad. If its WQE was signalled, frees that one and all before
    /// it and returns its mark; the others complete only with an error, and free nothing.
    #[inline]
    pub fn complete(&mut self, wqe_counter: u16) -> Option<u32> {
        let done = *self.signalled.front().filter(|oldest| oldest.first == wqe_counter)?;
        self.signalled.pop_front();
        (self.tail, self.completed_wqes) = (done.end, done.count);
        Some(done.mark)
    }

    /// Whether the card is done with everything posted.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.head == self.tail
    }

    /// How many WQEs were ever posted. A multi-packet one counts once for each frame.
    pub fn posted(&self) -> u64 {
        self.counted_wqes.wrapping_add((self.signal_every - self.until_signal).into())
    }

    /// How many of them the card is known to be done with.
    pub fn completed(&self) -> u64 {
        self.completed_wqes
    }

    /// Starts again from counter 0, as the card does when the queue pair is reset. Whoever resets
    /// that clears the doorbell record. A card that has refused the reset may still be reading it.
    pub fn reset(&mut self) {
        self.counted_wqes = self.posted();
        self.completed_wqes = self.counted_wqes;
        self.until_signal = self.signal_every;
        (self.head, self.rung, self.tail, self.straight) = (0, 0, 0, 0);
        self.multi_packet.reset();
        self.signalled.clear();
    }

    /// Gives the latest WQE an immediate. Call it straight after [`post`](Self::post).
    pub(super) fn set_immediate(&mut self, immediate: u32) {
        // A WQE that wraps is both in the staging area, which BlueFlame copies, and in the ring.
        for start in [self.last, self.block(self.head.wrapping_sub(self.last_blocks))] {
            // SAFETY: a control segment lies there, which the card has not been told about.
            unsafe { start.add(ControlSegment::IMMEDIATE).cast().write(immediate.to_be()) };
        }
    }

    /// Reserves blocks in a row for an unsignalled WQE, if that is possible.
    ///
    /// Each count is lowered first and put right if need be, which takes two instructions.
    #[inline(always)]
    fn reserve_straight(&mut self, body_len: usize) -> bool {
        if body_len > LONGEST_BODY {
            return false;
        }
        let too_few;
        (self.straight, too_few) = self.straight.overflowing_sub(blocks_for(body_len));
        if too_few {
            self.undo_reservation(0);
            return false;
        }
        self.until_signal -= 1;
        if self.until_signal == 0 {
            self.undo_reservation(1);
            return false;
        }
        true
    }

    /// Leaves the next WQE to [`post`](Self::post), and adds `unposted` back to the signal count.
    #[cold]
    #[inline(never)]
    fn undo_reservation(&mut self, unposted: u32) {
        self.straight = 0;
        self.until_signal += unposted;
    }

    /// The doorbell record must be written before the register.
    #[inline(always)]
    fn store_record(&mut self, head: u32) {
        self.rung = head;
        barrier::to_device();
        self.record.store(head & COUNTER_MASK);
    }

    /// Writes to the register for the only new WQE, which lies at `wqe` in one piece.
    #[inline(always)]
    fn ring_for_one(&mut self, wqe: NonNull<u8>, blocks: u32) {
        if blocks <= self.blueflame_blocks {
            // SAFETY: the WQE is whole and aligned, and short enough.
            unsafe { self.register.push(wqe, blocks as usize) };
        } else {
            self.register.ring(head_of(wqe));
        }
    }

    /// `place` is the staging area, or the block at `head` with enough free ones in a row after it.
    #[inline(always)]
    fn write(
        &mut self,
        place: NonNull<u8>,
        opcode: Opcode,
        body_len: usize,
        signal: bool,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let first = self.head;
        self.head = first.wrapping_add(blocks_for(body_len));
        let control = match opcode {
            Opcode::Send if !signal => self.template.0,
            _ => ControlSegment::new(opcode, 0, self.number, 0, signal),
        };
        // SAFETY: the card does not own the place, which is long enough, so it is ours alone.
        fill(unsafe {
            place.cast().write(control);
            place.cast::<ControlSegment>().as_mut().place(first as u16, segments_for(body_len));
            NonNull::slice_from_raw_parts(place.add(SEGMENT), body_len).as_mut()
        });
    }

    /// Accounts for a signalled WQE that is about to begin.
    fn await_completion(&mut self, blocks: u32, mark: u32) {
        let (first, end) = (self.head as u16, self.head.wrapping_add(blocks));
        self.counted_wqes = self.posted() + 1;
        self.signalled.push_back(Signalled { first, end, mark, count: self.counted_wqes });
        self.until_signal = self.signal_every;
    }

    /// Copies the latest WQE from the staging area into the ring.
    #[cold]
    fn unstage(&mut self) {
        let first = self.head.wrapping_sub(self.last_blocks);
        for index in 0..self.last_blocks {
            let to = self.block(first.wrapping_add(index));
            // SAFETY: both blocks belong to the WQE being posted.
            unsafe { to.copy_from_nonoverlapping(self.last.add(index as usize * BLOCK), BLOCK) };
        }
    }

    #[inline(always)]
    fn block(&self, counter: u32) -> NonNull<u8> {
        // SAFETY: the index is masked to the ring.
        unsafe { self.ring.add((counter & self.mask) as usize * BLOCK) }
    }

    fn staging_area(&mut self) -> NonNull<u8> {
        // SAFETY: a vector's pointer is never null.
        unsafe { NonNull::new_unchecked(self.staging.as_mut_ptr().cast()) }
    }
}

/// The first 8 bytes of one of the queue's WQEs.
#[inline(always)]
fn head_of(wqe: NonNull<u8>) -> u64 {
    // SAFETY: a WQE is aligned and longer than 8 bytes.
    unsafe { wqe.cast().read() }
}

/// The segments that a control segment and `body_len` bytes take.
#[inline(always)]
fn segments_for(body_len: usize) -> usize {
    (body_len + (2 * SEGMENT - 1)) / SEGMENT
}

/// The blocks that a control segment and `body_len` bytes take. `div_ceil` would cost more.
#[inline(always)]
fn blocks_for(body_len: usize) -> u32 {
    ((body_len + (SEGMENT + BLOCK - 1)) / BLOCK) as u32
}
