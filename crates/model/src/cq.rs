//! Completion queues: writing entries, and arming.

use std::ptr::NonNull;

use shunt_sys::{Clock, Mapping};

use crate::Violation;
use crate::bytes::be64;
use crate::memory::Window;

pub(crate) const CQE_LEN: usize = 64;
/// The longest message that fits inside an entry.
pub(crate) const ROOM_IN_CQE: usize = 32;
const ARM_REGISTER: usize = 0x20;
const ARM_RECORD: usize = 4;
const INDEX_MASK: u32 = 0xff_ffff;
/// The last byte of an entry that the card has never written.
const INVALID: u32 = 0xf0;
/// No arming command has this value, so it marks the record as read.
const NO_COMMAND: u32 = u32::MAX;

/// A completion queue's memory, as `mlx5dv_cq` gives it.
#[derive(Clone, Copy, Debug)]
pub struct CqLayout {
    /// The CQ number.
    pub number: u32,
    /// The entries.
    pub buffer: NonNull<u8>,
    /// How many there are: a power of two.
    pub cqe_count: u32,
    /// The size of each: 64 or 128.
    pub cqe_size: u32,
    /// The doorbell record: the consumer index, then the arming command.
    pub record: NonNull<u32>,
    /// The doorbell page, whose arming register is at 0x20.
    pub uar: NonNull<u8>,
}

// SAFETY: these are only addresses.
unsafe impl Send for CqLayout {}

/// The opcodes of completions.
pub(crate) mod opcode {
    pub(crate) const SENT: u8 = 0;
    pub(crate) const WRITTEN_WITH_IMMEDIATE: u8 = 1;
    pub(crate) const RECEIVED: u8 = 2;
    pub(crate) const RECEIVED_WITH_IMMEDIATE: u8 = 3;
    pub(crate) const SEND_ERROR: u8 = 13;
    pub(crate) const RECEIVE_ERROR: u8 = 14;
}

/// One completion, not yet in a queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Completion<'a> {
    pub(crate) opcode: u8,
    pub(crate) counter: u16,
    /// On a striding queue, where `counter` is a stride's index: the WQE's counter.
    pub(crate) wqe_id: u16,
    pub(crate) user_index: u32,
    /// The WQE's opcode and the queue number, or the flow tag.
    pub(crate) origin: u32,
    /// For a datagram: the sender's QP number, and whether a GRH precedes the data.
    pub(crate) source: u32,
    /// Which checksums are right, and which headers are present.
    pub(crate) packet_flags: [u8; 2],
    pub(crate) immediate: u32,
    pub(crate) byte_count: u32,
    pub(crate) timestamp: u64,
    pub(crate) syndrome: u8,
    pub(crate) solicited: bool,
    /// For a datagram: the sender's LID.
    pub(crate) source_lid: u16,
    /// A short message that the entry carries in place of a buffer.
    pub(crate) message: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Armed {
    No,
    ForAny,
    ForSolicited,
}

#[derive(Debug)]
pub(crate) struct Cq {
    pub(crate) number: u32,
    pub(crate) overrun: bool,
    /// Events that the driver has not taken.
    pub(crate) pending_events: u32,
    entries: Window,
    entry_size: usize,
    count: u32,
    record: Window,
    uar: Window,
    producer: u32,
    /// The producer index just after the latest solicited or failed completion.
    solicited: u32,
    armed: Armed,
    events: u32,
    /// How many entries, and how many microseconds after the first, an event waits for; 0 for no limit.
    pub(crate) moderation: (u16, u16),
    /// The entries whose event is waiting, and the time of the first.
    delayed: Option<(u16, u64)>,
    _memory: Option<Mapping>,
}

impl Cq {
    /// # Safety
    /// The layout has been checked, and its memory stays valid while the queue lives.
    pub(crate) unsafe fn new(layout: &CqLayout, memory: Option<Mapping>, concurrent: bool) -> Self {
        let (entry_size, count) = (layout.cqe_size as usize, layout.cqe_count);
        // SAFETY: the caller vouches for all three.
        let (entries, record, uar) = unsafe {
            (
                Window::new(layout.buffer, entry_size * count as usize),
                Window::new(layout.record.cast(), 8),
                Window::new(layout.uar, 64),
            )
        };
        if concurrent {
            record.swap32(ARM_RECORD, NO_COMMAND);
        }
        Self {
            number: layout.number,
            overrun: false,
            pending_events: 0,
            entries,
            entry_size,
            count,
            record,
            uar,
            producer: 0,
            solicited: 0,
            armed: Armed::No,
            events: 0,
            moderation: (0, 0),
            delayed: None,
            _memory: memory,
        }
    }

    /// Marks every entry as not yet written.
    pub(crate) fn invalidate(&self) {
        for entry in 1..=self.count as usize {
            self.entries.store64(entry * self.entry_size - 8, INVALID.into());
        }
    }

    pub(crate) fn is_invalidated(&self) -> bool {
        let last_word = |entry| self.entries.load32(entry * self.entry_size - 4);
        (1..=self.count as usize).all(|entry| last_word(entry) & INVALID == INVALID)
    }

    /// Writes a completion, and says whether that raised an event.
    #[inline(always)]
    pub(crate) fn push(&mut self, completion: &Completion) -> Result<bool, Violation> {
        if self.producer.wrapping_sub(self.record.load32(0)) & INDEX_MASK >= self.count {
            self.overrun = true;
            return Err(Violation::CqOverrun);
        }
        let owner = u8::from(self.producer & self.count != 0);
        let last_byte = completion.opcode << 4 | u8::from(completion.solicited) << 1 | owner;
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        // Word n covers the bytes from 8n.
        let mut entry = [
            pair(completion.wqe_id.into(), 0),
            0,
            completion.source_lid.into(),
            pair(completion.source, u32::from(u16::from_be_bytes(completion.packet_flags)) << 16),
            pair(completion.user_index, completion.immediate),
            completion.byte_count.into(),
            completion.timestamp | u64::from(completion.syndrome),
            pair(completion.origin, u32::from(completion.counter) << 16 | u32::from(last_byte)),
        ];
        if !completion.message.is_empty() {
            entry = with_message(entry, completion.message);
        }
        self.entries.publish((self.producer as usize + 1) * self.entry_size - CQE_LEN, entry);
        self.producer = self.producer.wrapping_add(1);

        let urgent = completion.solicited || completion.syndrome != 0;
        if urgent {
            self.solicited = self.producer;
        }
        let is_wanted = self.armed == Armed::ForAny || urgent && self.armed == Armed::ForSolicited;
        if is_wanted && self.moderation != (0, 0) {
            let (entries, _) = self.delayed.get_or_insert_with(|| (0, Clock::exact()));
            *entries = entries.saturating_add(1);
            return Ok(self.end_delay());
        }
        Ok(self.fire_if(is_wanted))
    }

    /// Raises a moderated event if its time has come, and says whether it did.
    pub(crate) fn end_delay(&mut self) -> bool {
        let (Some((entries, since)), (count, micros)) = (self.delayed, self.moderation) else {
            return false;
        };
        let is_full = count != 0 && entries >= count;
        let is_late = micros != 0 && Clock::exact() - since >= micros.into();
        self.fire_if(is_full || is_late || (count, micros) == (0, 0))
    }

    /// Obeys an arming command, if there is a new one, and says whether that raised an event.
    ///
    /// A driver that runs concurrently may overwrite the register, which its queues share, before
    /// the card looks. Then the record alone counts.
    #[inline]
    pub(crate) fn take_arming(&mut self, concurrent: bool) -> Result<bool, Violation> {
        let command = if concurrent {
            self.record.swap32(ARM_RECORD, NO_COMMAND)
        } else {
            let register = self.uar.load64(ARM_REGISTER);
            if register == 0 {
                return Ok(false);
            }
            self.uar.store64(ARM_REGISTER, 0);
            let command = self.record.load32(ARM_RECORD);
            if register != u64::from(command) << 32 | u64::from(self.number) {
                return Err(Violation::Arming);
            }
            command
        };
        // A stale sequence number means that the driver has an event still to read.
        if command >> 28 != self.events & 3 {
            return Ok(false);
        }
        let solicited_only = command & 1 << 24 != 0;
        self.armed = if solicited_only { Armed::ForSolicited } else { Armed::ForAny };
        let latest = if solicited_only { self.solicited } else { self.producer };
        Ok(self.fire_if((1..=self.count).contains(&(latest.wrapping_sub(command) & INDEX_MASK))))
    }

    #[inline]
    fn fire_if(&mut self, condition: bool) -> bool {
        if condition {
            (self.armed, self.delayed) = (Armed::No, None);
            self.events = self.events.wrapping_add(1);
            self.pending_events += 1;
        }
        condition
    }
}

/// Puts a short message at the start of an entry, and marks its format.
#[cold]
fn with_message(mut entry: [u64; 8], message: &[u8]) -> [u64; 8] {
    let mut bytes = [0; ROOM_IN_CQE];
    bytes.iter_mut().zip(message).for_each(|(to, from)| *to = *from);
    for (index, word) in entry[..ROOM_IN_CQE / 8].iter_mut().enumerate() {
        *word = be64(&bytes, index * 8);
    }
    entry[7] |= 1 << 2;
    entry
}
