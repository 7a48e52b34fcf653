//! Where things are in the file. It is sparse: only what is in use takes memory.

use std::mem::offset_of;

use zerocopy::{FromBytes, IntoBytes};

use crate::cell::Counter;
use crate::record::{Group, Multiplexer, Process, Record, Ring, Socket};

pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"SHUNTSTA");
/// Changes with the layout, and with the meaning of a reason's number.
pub(crate) const VERSION: u64 = 6;
/// The file is given memory in pieces of this size, which every page size divides.
pub(crate) const CHUNK: usize = 1 << 16;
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
    /// A sequence lock: odd while a slot is cleared, and a socket's totals are folded into `closed`.
    pub(crate) folds: Counter,
    _own_cache_line: Counter,
    pub(crate) capture: CaptureControl,
    /// `poll`, `select`, and then the epoll sets. Each is one cache line.
    pub(crate) multiplexers: [Multiplexer; 2 + COUNTED_SETS],
    pub(crate) process: Process,
    pub(crate) closed: Socket,
}

/// Positions count bytes since the start, and never wrap.
#[derive(Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct CaptureControl {
    pub(crate) wanted: Counter,
    /// Written by the publisher.
    pub(crate) head: Counter,
    /// Written by the reader.
    pub(crate) tail: Counter,
    pub(crate) dropped: Counter,
    _own_cache_line: [Counter; 4],
}

/// The slot that is shared by all that found none of their own. It counts, but is not listed.
pub(crate) const OVERFLOW_SLOT: usize = 0;

/// An array of records.
pub(crate) trait Table: Record {
    const INDEX: usize;
    const OFFSET: usize;
    const SLOTS: usize;
    /// Whole cache lines, so that two threads' records share none.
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
/// A copy of the header and the tables, which readers write to zero the counters.
pub(crate) const BASELINE: usize = MAPPED_LEN;

const _: () = assert!(size_of::<Header>() <= CHUNK && offset_of!(Header, capture) == 64);
const _: () = assert!(size_of::<Multiplexer>() == 64 && offset_of!(Header, multiplexers) == 128);
