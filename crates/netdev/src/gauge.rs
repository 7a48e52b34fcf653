//! How full a receive queue is, in memory that its reader shares with BPF programs.
//!
//! A program cannot see the queue itself. So it counts the frames that it sends there, and the
//! reader publishes how far that count may go.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::mm::MapFlags;
use shunt_sys::Mapping;

use crate::OpenError;
use crate::bpf::{Map, MapKind};
use crate::error::Step;

/// Gives a word a cache line of its own, because the two sides write different ones.
#[repr(C, align(64))]
struct Word(AtomicU64);

/// One queue's entry in the map.
#[repr(C)]
struct Counts {
    taken: Word,
    limit: Word,
    spilled: Word,
    drained: Word,
}

/// The frames that programs have sent to the queue.
pub(crate) const TAKEN: i16 = offset_of!(Counts, taken) as i16;
/// The queue has room while [`TAKEN`] is below this.
pub(crate) const LIMIT: i16 = offset_of!(Counts, limit) as i16;
/// The frames that programs have sent to the queue's overflow socket.
pub(crate) const SPILLED: i16 = offset_of!(Counts, spilled) as i16;
/// How many of those have been read or lost.
pub(crate) const DRAINED: i16 = offset_of!(Counts, drained) as i16;

/// A map with an entry for each of several queues.
pub(crate) fn map(queues: u32) -> Result<Map, OpenError> {
    Map::new::<u32, Counts>(MapKind::MappableArray, queues)
        .privileged_step("create a BPF map", "CAP_BPF")
}

/// The reader's side of one entry.
#[derive(Debug)]
pub(crate) struct Gauge {
    /// A mapping of the map, up to and including this queue's entry.
    memory: Mapping,
    limit: u64,
    /// The limit is published only when these low bits are zero, so that its cache line seldom
    /// moves between cores.
    batch_mask: u64,
}

impl Gauge {
    /// For an empty queue that is to be given no more than `room` frames.
    pub(crate) fn new(map: &Map, index: u32, room: usize) -> Result<Self, OpenError> {
        let len = (index as usize + 1) * size_of::<Counts>();
        let memory = Mapping::shared(map, 0, len, MapFlags::empty()).step("map a BPF array")?;
        let batch = (room as u64 / 16).clamp(1, 32).next_power_of_two();
        let mut gauge = Self { memory, limit: 0, batch_mask: batch - 1 };
        gauge.release_dropped(room as u64);
        Ok(gauge)
    }

    /// Notes that one frame has left the queue.
    #[inline]
    pub(crate) fn release(&mut self) {
        self.limit += 1;
        if self.limit & self.batch_mask == 0 {
            self.publish();
        }
    }

    /// Notes that the kernel dropped frames which the program had counted as taken.
    pub(crate) fn release_dropped(&mut self, frames: u64) {
        self.limit += frames;
        self.publish();
    }

    /// See [`SPILLED`].
    #[inline]
    pub(crate) fn spilled(&self) -> u64 {
        // Acquire: whatever was put in the queue before these frames can be seen.
        self.counts().spilled.0.load(Acquire)
    }

    /// See [`DRAINED`].
    pub(crate) fn set_drained(&self, frames: u64) {
        self.counts().drained.0.store(frames, Release);
    }

    #[inline]
    fn publish(&self) {
        // Release: a place is free before a program may count on it.
        self.counts().limit.0.store(self.limit, Release);
    }

    #[inline]
    fn counts(&self) -> &Counts {
        let offset = self.memory.len() - size_of::<Counts>();
        // SAFETY: the mapping starts on a page and holds whole entries, which are only atomics.
        unsafe { &*self.memory.as_ptr().add(offset).cast() }
    }
}
