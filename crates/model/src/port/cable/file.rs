//! A cable's file: creating it, checking it, and holding one of its two ends.
//!
//! An end is held by a lock on one byte, which the kernel releases however its holder exits.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::fs::{CWD, FileType, Mode, OFlags, fstat, ftruncate, mknodat};
use rustix::mm::MapFlags;
use shunt_sys::{Errno, HiddenFd, Mapping, raw};

use super::lane::{Lane, SLOTS};

/// The last character is the format's version.
const MAGIC: &[u8; 16] = b"shunt cable v002";
const LANES_AT: usize = 4096;
const FILE_LEN: usize = LANES_AT + 2 * size_of::<Lane>();
/// The byte that is locked while an end changes hands.
const CHANGING: usize = 2;

/// Why a cable could not be joined.
#[derive(Debug, thiserror::Error)]
#[error("cannot join the model's cable {}: {cause}", path.display())]
pub struct CableError {
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("it is not a cable of this version of Shunt; name a path that does not exist yet")]
    Foreign,
    #[error("it is corrupt; stop its users and remove it")]
    Corrupt,
    #[error("both of its ends are in use")]
    Taken,
    #[error("a file beside it, which should be its wake-up FIFO, is something else")]
    NotAFifo,
    #[error(transparent)]
    System(#[from] Errno),
}

impl From<CableError> for io::Error {
    fn from(error: CableError) -> Self {
        let kind = match error.cause {
            Cause::Foreign | Cause::Corrupt | Cause::NotAFifo => io::ErrorKind::InvalidData,
            Cause::Taken => io::ErrorKind::ResourceBusy,
            Cause::System(errno) => errno.kind(),
        };
        Self::new(kind, error)
    }
}

/// One end of a cable.
#[derive(Debug)]
pub(super) struct End {
    memory: Mapping,
    file: HiddenFd,
    side: usize,
    /// FIFOs, since these work across namespaces and outlive their users.
    pub(super) own_bell: HiddenFd,
    pub(super) far_bell: HiddenFd,
}

impl End {
    pub(super) fn take(path: &Path) -> Result<Self, CableError> {
        Self::open(path).map_err(|cause| CableError { path: path.to_owned(), cause })
    }

    #[inline]
    pub(super) fn incoming(&self) -> &Lane {
        self.lane(self.side)
    }

    #[inline]
    pub(super) fn outgoing(&self) -> &Lane {
        self.lane(1 - self.side)
    }

    /// Runs `act` if the far end is vacant, and keeps it vacant meanwhile.
    pub(super) fn if_alone(&self, act: impl FnOnce()) {
        if lock(&self.file, libc::F_OFD_SETLK, libc::F_WRLCK, CHANGING).is_ok() {
            if is_held(&self.file, 1 - self.side) == Ok(false) {
                act();
            }
            let _ = lock(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK, CHANGING);
        }
    }

    fn open(path: &Path) -> Result<Self, Cause> {
        let file = open(path, OFlags::CREATE)?;
        if FileType::from_raw_mode(fstat(&file)?.st_mode) != FileType::RegularFile {
            return Err(Cause::Foreign);
        }
        rustix::io::retry_on_intr(|| lock(&file, libc::F_OFD_SETLKW, libc::F_WRLCK, CHANGING))?;
        let mut magic = [0; MAGIC.len()];
        if rustix::io::pread(&file, &mut magic, 0)? != 0 && magic != *MAGIC {
            return Err(Cause::Foreign);
        }
        let held = [is_held(&file, 0)?, is_held(&file, 1)?];
        let side = held.iter().position(|held| !held).ok_or(Cause::Taken)?;
        if held == [false; 2] {
            // Neither end is held, so whatever the file contains is stale.
            rustix::io::pwrite(&file, MAGIC, 0)?;
            ftruncate(&file, MAGIC.len() as u64)?;
            ftruncate(&file, FILE_LEN as u64)?;
        } else if fstat(&file)?.st_size != FILE_LEN as i64 {
            return Err(Cause::Corrupt);
        }
        let (own_bell, far_bell) = (bell(path, side)?, bell(path, 1 - side)?);
        let memory = Mapping::shared(&file, 0, FILE_LEN, MapFlags::empty())?;
        let end = Self { memory, file, side, own_bell, far_bell };

        let consumed = end.outgoing().consumed.0.load(Acquire);
        if end.outgoing().claimed().wrapping_sub(consumed) > SLOTS {
            return Err(Cause::Corrupt);
        }
        end.outgoing().seal();
        end.incoming().consumed.0.store(end.incoming().withdraw_all(), Release);
        lock(&end.file, libc::F_OFD_SETLK, libc::F_WRLCK, side)?;
        lock(&end.file, libc::F_OFD_SETLK, libc::F_UNLCK, CHANGING)?;
        Ok(end)
    }

    #[inline]
    fn lane(&self, index: usize) -> &Lane {
        // SAFETY: the mapping holds two aligned lanes, which are valid whatever their bytes.
        unsafe { &*self.memory.as_ptr().add(LANES_AT).cast::<Lane>().add(index) }
    }
}

fn open(path: &Path, flags: OFlags) -> Result<HiddenFd, Errno> {
    let flags = flags | OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    HiddenFd::new(rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?)
}

fn bell(cable: &Path, side: usize) -> Result<HiddenFd, Cause> {
    let mut path = cable.as_os_str().to_owned();
    path.push(format!(".wake{side}"));
    match mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(errno) => return Err(errno.into()),
    }
    let fifo = open(path.as_ref(), OFlags::empty())?;
    let kind = FileType::from_raw_mode(fstat(&fifo)?.st_mode);
    if kind == FileType::Fifo { Ok(fifo) } else { Err(Cause::NotAFifo) }
}

fn is_held(file: &HiddenFd, byte: usize) -> Result<bool, Errno> {
    Ok(lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)? != libc::F_UNLCK)
}

/// Runs a locking command on one byte, and returns the lock type that it leaves in its argument.
fn lock(file: &HiddenFd, command: i32, kind: i32, byte: usize) -> Result<i32, Errno> {
    let mut range =
        libc::flock { l_type: kind as i16, l_whence: 0, l_start: byte as i64, l_len: 1, l_pid: 0 };
    let arguments = [file.as_raw_fd() as usize, command as usize, &raw mut range as usize];
    // SAFETY: the kernel reads and writes only `range`.
    unsafe { raw::syscall(libc::SYS_fcntl, arguments) }.map(|_| range.l_type.into())
}
