//! The layout of the counters file. The file is sparse, so only the parts in use take memory.
//!
//! Padding is spelt out, because another process reads these offsets. `CachePadded` would make them
//! depend on the CPU and the crate's version, and is not `FromBytes`.

use std::mem::offset_of;

use zerocopy::{FromBytes, IntoBytes};

use crate::cell::Counter;
use crate::record::{Group, Multiplexer, Process, Record, Ring, Socket};

pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"SHUNTSTA");
/// Changes with the layout, and with the meaning of a reason's number.
pub(crate) const VERSION: u64 = 9;
/// The file is given memory in pieces of up to this size, which every page size divides.
pub(crate) const CHUNK: usize = 1 << 16;
/// A table's first memory, which holds its overflow slot and at least one more.
pub(crate) const FIRST_PIECE: usize = 1 << 12;
/// Further epoll sets are not counted.
const COUNTED_SETS: usize = 128;

#[derive(Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) magic: Counter,
    pub(crate) version: Counter,
    /// In the process's own PID namespace.
    pub(crate) pid: Counter,
    /// For each table, one more than the highest slot that was ever given out.
    pub(crate) used: [Counter; 3],
    /// A sequence lock. It is odd while a slot is being cleared and a socket's totals are being
    /// added to `closed`.
    pub(crate) sequence: Counter,
    _cache_line_padding: Counter,
    pub(crate) capture: CaptureControl,
    /// `poll`, `select`, and then the epoll sets. Each is one cache line.
    pub(crate) multiplexers: [Multiplexer; 2 + COUNTED_SETS],
    pub(crate) process: Process,
    pub(crate) closed: Socket,
}

/// The capture ring's indices. They count bytes since the start, and are reduced modulo the ring's
/// size only when used.
#[derive(Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct CaptureControl {
    pub(crate) wanted: Counter,
    /// Written by the publisher.
    pub(crate) head: Counter,
    /// Written by the reader.
    pub(crate) tail: Counter,
    pub(crate) dropped: Counter,
    _cache_line_padding: [Counter; 4],
}

/// The slot that records share when their table is full. It counts in the totals, but is not
/// listed.
pub(crate) const OVERFLOW_SLOT: usize = 0;

/// An array of records.
pub(crate) trait Table: Record {
    const INDEX: usize;
    const OFFSET: usize;
    const SLOTS: usize;
    /// Rounded up to whole cache lines, so that two threads' records never share one.
    const STRIDE: usize = size_of::<Self>().next_multiple_of(64);
    const END: usize = (Self::OFFSET + Self::SLOTS * Self::STRIDE).next_multiple_of(CHUNK);
}

impl Table for Ring {
    const INDEX: usize = 0;
    const OFFSET: usize = CHUNK;
    const SLOTS: usize = 1 + 1024;
}

impl Table for Group {
    const INDEX: usize = 1;
    const OFFSET: usize = Ring::END;
    const SLOTS: usize = 1 + 8192;
}

impl Table for Socket {
    const INDEX: usize = 2;
    const OFFSET: usize = Group::END;
    const SLOTS: usize = 1 + 65536;
}

pub(crate) const CAPTURE: usize = Socket::END;
pub(crate) const CAPTURE_LEN: usize = 8 << 20;
/// The publisher's part of the file.
pub(crate) const MAPPED_LEN: usize = CAPTURE + CAPTURE_LEN;
/// The offset of a copy of the header and tables. `shunt stats --zero` writes it, and readers
/// subtract it.
pub(crate) const BASELINE: usize = MAPPED_LEN;

const _: () = assert!(size_of::<Header>() <= CHUNK && offset_of!(Header, capture) == 64);
const _: () = assert!(2 * Socket::STRIDE <= FIRST_PIECE && 2 * Ring::STRIDE <= FIRST_PIECE);
const _: () = assert!(size_of::<Multiplexer>() == 64 && offset_of!(Header, multiplexers) == 128);
