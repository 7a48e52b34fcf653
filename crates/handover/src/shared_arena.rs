//! The memory that a program shares with its watcher.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shunt_sys::{Errno, Result};
use shunt_tcp::Seq;
use zerocopy::{FromZeros, IntoBytes};

use crate::arena::{Arena, Block};
use crate::record::{Phase, Record};
use crate::stamp_requests::StampRequests;
use crate::{ByteRing, Progress, Stream};

/// A sealed memory file that holds every [`Stream`] of a process. Clones share it.
#[derive(Clone, Debug)]
pub struct SharedArena {
    arena: Arc<Arena>,
}

impl SharedArena {
    /// An empty shared arena, which grows on demand.
    pub fn new() -> Result<Self> {
        Ok(Self { arena: Arena::new()? })
    }

    /// Allocates a blank stream of 4,352 bytes. Pass it to the watcher's `guard`, and then to
    /// `freeze`.
    pub fn stream(&self) -> Result<Stream> {
        let ring = || self.arena.allocate(ByteRing::SMALLEST).map(ByteRing::new);
        Ok(Stream::new(self.arena.allocate(size_of::<Record>())?, ring()?, ring()?))
    }

    pub(crate) fn allocate(&self, len: usize) -> Result<Block> {
        self.arena.allocate(len)
    }

    /// Whether an allocation has failed, so that some stream may be [starved](Stream::is_starved).
    pub fn is_short(&self) -> bool {
        self.arena.is_short()
    }

    /// Fails while the arena is short of memory, because a new stream would be starved too.
    pub fn check_room(&self) -> Result<()> {
        self.arena.check_room()
    }

    /// The bytes of memory that it occupies now.
    pub fn resident(&self) -> Result<u64> {
        const STAT_BLOCK: u64 = 512;
        Ok(rustix::fs::fstat(self.file())?.st_blocks as u64 * STAT_BLOCK)
    }

    /// The memory file, for the watcher to [`import`](Self::import) from.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.arena.file()
    }

    /// Copies a stream out of another process's arena, validating everything in it. Returns `None`
    /// if it holds no connection, and `EINVAL` if it is inconsistent or is not for the socket with
    /// `cookie`.
    pub fn import(
        &self,
        foreign: BorrowedFd<'_>,
        offset: u64,
        cookie: u64,
    ) -> Result<Option<Stream>> {
        let mut record = Record::new_zeroed();
        read_exactly(foreign, offset, record.as_mut_bytes())?;
        let phase = Phase::decode(*record.live.phase.get_mut()).ok_or(Errno::INVAL)?;
        if phase == Phase::Idle {
            return Ok(None);
        }
        if record.saved.cookie != cookie {
            return Err(Errno::INVAL);
        }
        let (mut stream, progress) = (self.stream()?, Progress::of(&record.live));
        *stream.saved_mut() = record.saved;
        stream.publish_all(&progress);
        stream.enter(phase);
        stream.live().ownership.store(*record.live.ownership.get_mut(), Relaxed);
        if phase.is_in_stream() {
            let send = locate(record.live.send_ring.into_inner(), progress.queued())?;
            let receive = locate(record.live.receive_ring.into_inner(), progress.unread())?;
            stream.reserve_send(progress.queued())?;
            stream.reserve_receive(progress.unread())?;
            copy_ring(
                foreign,
                send,
                stream.send_ring_mut(),
                progress.acknowledged,
                progress.queued(),
            )?;
            copy_ring(
                foreign,
                receive,
                stream.receive_ring_mut(),
                progress.read,
                progress.unread(),
            )?;
            if let location @ 1.. = record.live.stamp_ring.into_inner() {
                let theirs @ (_, capacity) = locate(location, 0)?;
                let mut requests = StampRequests::new(&self.arena, capacity)?;
                copy_ring(foreign, theirs, requests.ring_mut(), Seq(0), capacity)?;
                stream.set_stamp_requests(requests);
            }
        }
        Ok(Some(stream))
    }
}

fn locate(location: u64, held: usize) -> Result<(u64, usize)> {
    ByteRing::locate(location).filter(|&(_, capacity)| held <= capacity).ok_or(Errno::INVAL)
}

fn copy_ring(
    foreign: BorrowedFd<'_>,
    (offset, capacity): (u64, usize),
    ring: &mut ByteRing,
    mut seq: Seq,
    mut len: usize,
) -> Result<()> {
    while len > 0 {
        let index = seq.0 as usize % capacity;
        let [piece, _] = ring.slices_mut(seq, len.min(capacity - index));
        read_exactly(foreign, offset.saturating_add(index as u64), piece)?;
        (seq, len) = (seq + piece.len() as u32, len - piece.len());
    }
    Ok(())
}

fn read_exactly(file: BorrowedFd<'_>, offset: u64, into: &mut [u8]) -> Result<()> {
    let len = into.len();
    if rustix::io::pread(file, into, offset)? == len { Ok(()) } else { Err(Errno::INVAL) }
}
