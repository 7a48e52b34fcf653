//! The files: making one, and removing those of dead processes.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, FlockOperation, MemfdFlags, Mode, OFlags};
use rustix::process::{Resource, getrlimit};
use shunt_sys::{Errno, HiddenFd, Transient, realtime_nanos};

use crate::layout::MAPPED_LEN;

pub(crate) const PREFIX: &str = "shunt-";
pub(crate) const SUFFIX: &str = ".stats";
/// Flags for opening a file in a world-writable directory, where it could be a planted symbolic
/// link or FIFO.
pub(crate) const UNTRUSTED: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// A new process looks at only so many files, or starting a thousand would take a million calls.
const MOST_SWEPT_AT_START: usize = 32;

pub(crate) fn is_ours(name: &str) -> bool {
    let middle = name.strip_prefix(PREFIX).and_then(|name| name.strip_suffix(SUFFIX));
    middle
        .is_some_and(|it| it.contains('-') && it.chars().all(|c| c == '-' || c.is_ascii_hexdigit()))
}

/// Makes a new, locked file of full length and no content.
pub(crate) fn create(directory: &Path, pid: u32) -> shunt_sys::Result<(HiddenFd, PathBuf)> {
    let _ = rustix::fs::mkdir(directory, Mode::from_raw_mode(0o755));
    sweep(directory, MOST_SWEPT_AT_START);
    let (file, path) = open_new(directory, pid)?;
    let file = prepare(file);
    Ok((file.inspect_err(|_| _ = rustix::fs::unlink(&path))?, path))
}

/// Retries on a name collision: processes in different PID namespaces can have the same ID and read
/// the same time.
fn open_new(directory: &Path, pid: u32) -> shunt_sys::Result<(OwnedFd, PathBuf)> {
    const ATTEMPTS: usize = 16;
    let flags = UNTRUSTED | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
    for _ in 0..ATTEMPTS {
        let path = directory.join(new_name(pid));
        let path = std::path::absolute(&path).unwrap_or(path);
        match rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR) {
            Err(Errno::EXIST) => {}
            opened => return Ok((opened?, path)),
        }
    }
    Err(Errno::EXIST)
}

/// As [`create`], but a memfd, for when the directory is full or missing.
pub(crate) fn create_nameless(pid: u32) -> shunt_sys::Result<HiddenFd> {
    prepare(rustix::fs::memfd_create(new_name(pid), MemfdFlags::CLOEXEC)?)
}

/// The name includes the time, to tell it from those of an earlier program or another PID namespace
/// with the same ID.
fn new_name(pid: u32) -> String {
    format!("{PREFIX}{pid}-{:x}{SUFFIX}", realtime_nanos())
}

fn prepare(file: OwnedFd) -> shunt_sys::Result<HiddenFd> {
    let file = HiddenFd::new(file)?;
    // Growing a file past the limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < MAPPED_LEN as u64) {
        return Err(Errno::FBIG);
    }
    rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    rustix::fs::ftruncate(&file, MAPPED_LEN as u64).map(|()| file)
}

/// Removes the files of dead processes, as far as permitted, and returns those of the living. It
/// looks at `most` files, and at different ones each time.
pub(crate) fn sweep(directory: &Path, most: usize) -> Vec<PathBuf> {
    let mut names = shunt_sys::file::list(directory).unwrap_or_default();
    names.retain(|name| is_ours(name));
    let start = (realtime_nanos() / 1000) as usize % names.len().max(1);
    names.rotate_left(start);
    let mut paths: Vec<_> = names.iter().take(most).map(|name| directory.join(name)).collect();
    paths.retain(|path| {
        let Ok(file) = rustix::fs::open(path, UNTRUSTED, Mode::empty()).map(Transient::from) else {
            return false;
        };
        // An empty file is still being created, and its owner is about to lock it.
        let made = rustix::fs::fstat(&file)
            .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_size > 0);
        let dead = made && rustix::fs::flock(&file, FlockOperation::NonBlockingLockShared).is_ok();
        if dead {
            let _ = rustix::fs::unlink(path);
        }
        made && !dead
    });
    paths
}
