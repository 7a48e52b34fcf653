//! The memory of one connection: a sealed memfd with a ring for each direction.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::MapFlags;
use shunt_sys::{Errno, Mapping, Result, Transient};

use crate::ring::{CAPACITY, Control, Memory};

/// The room for both rings' words. It is a whole page on every processor.
const HEADER_LEN: usize = 64 << 10;
const LEN: usize = HEADER_LEN + 2 * CAPACITY;
/// With these the peer cannot make a page vanish, which would raise `SIGBUS` here.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// Which end of a [`Meeting`](crate::Meeting) a process is. Each writes the ring with its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// It listens, and makes the memory.
    Host,
    /// It connects.
    Guest,
}

/// A mapping of that memory.
#[derive(Debug)]
pub struct Segment(Mapping);

impl Segment {
    /// The file for a new connection.
    pub fn create() -> Result<Transient> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        // Growing a file beyond this limit would raise `SIGXFSZ` in the program.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| limit < LEN as u64) {
            return Err(Errno::FBIG);
        }
        let file = Transient::from(fs::memfd_create(c"shunt-local", flags)?);
        fs::ftruncate(&file, LEN as u64)?;
        fs::fcntl_add_seals(&file, SEALS).map(|()| file)
    }

    /// Maps `file`, which may come from anybody. `EPROTO` means that it would not be safe to use.
    pub fn map(file: BorrowedFd<'_>) -> Result<Self> {
        // The seals come first, because other questions could wait for a file system's server.
        let is_safe = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS))
            // A huge page that the peer has punched out may not be there to fault in again.
            && fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC
            && fs::fstat(file)?.st_size == LEN as i64;
        if !is_safe {
            return Err(Errno::PROTO);
        }
        Mapping::shared(file.as_fd(), 0, LEN, MapFlags::empty()).map(Self)
    }

    /// The ring that `side` writes, and the one that it reads.
    ///
    /// # Safety
    /// Neither is used after this value has been dropped.
    pub(crate) unsafe fn rings(&self, side: Side) -> [Memory; 2] {
        let start: NonNull<u8> = self.0.memory().cast();
        // SAFETY: the mapping is aligned, and has room for two of each.
        [side as usize, 1 - side as usize].map(|index| unsafe {
            Memory::new(
                start.cast::<Control>().add(index),
                start.add(HEADER_LEN + index * CAPACITY),
            )
        })
    }
}
