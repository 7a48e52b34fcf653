//! The files: making one, finding them, and removing those of dead processes.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, FlockOperation, MemfdFlags, Mode, OFlags};
use rustix::process::{Resource, getrlimit};
use shunt_sys::{Errno, HiddenFd, Transient, realtime_nanos};

use crate::layout::MAPPED_LEN;
use crate::reader::{ReadError, Reader};

const PREFIX: &str = "shunt-";
const SUFFIX: &str = ".stats";
/// Anybody can plant anything in a shared directory: follow no link and wait for no pipe.
pub(crate) const WARY: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

fn is_ours(name: &str) -> bool {
    let middle = name.strip_prefix(PREFIX).and_then(|name| name.strip_suffix(SUFFIX));
    middle
        .is_some_and(|it| it.contains('-') && it.chars().all(|c| c == '-' || c.is_ascii_hexdigit()))
}

/// Makes a new, locked file of full length and no content.
pub(crate) fn create(directory: &Path, pid: u32) -> shunt_sys::Result<(HiddenFd, PathBuf)> {
    let _ = rustix::fs::mkdir(directory, Mode::from_raw_mode(0o755));
    sweep(directory);
    let path = directory.join(new_name(pid));
    let path = std::path::absolute(&path).unwrap_or(path);
    let flags = WARY | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
    let file = prepare(rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR)?);
    Ok((file.inspect_err(|_| _ = rustix::fs::unlink(&path))?, path))
}

/// The same in no directory, for when that is full or missing.
pub(crate) fn create_nameless(pid: u32) -> shunt_sys::Result<HiddenFd> {
    prepare(rustix::fs::memfd_create(new_name(pid), MemfdFlags::CLOEXEC)?)
}

/// The time keeps the name apart from those of an earlier program and of other PID namespaces.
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

/// Removes the files of dead processes, as far as permitted, and returns those of the living.
fn sweep(directory: &Path) -> Vec<PathBuf> {
    let names = shunt_sys::file::list(directory).unwrap_or_default();
    let mut paths: Vec<_> =
        names.iter().filter(|name| is_ours(name)).map(|name| directory.join(name)).collect();
    paths.retain(|path| {
        let Ok(file) = rustix::fs::open(path, WARY, Mode::empty()).map(Transient::from) else {
            return false;
        };
        // An empty file is still being made, and its maker is about to take the lock.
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

/// Opens the counters of every process that the caller may see, or of one, in order of pid.
///
/// Looks at what processes have mapped, which reaches into other namespaces and directories, and
/// then in `directory`, where it also removes the files of dead processes.
pub fn discover(directory: &Path, only: Option<u32>) -> Vec<Result<Reader, ReadError>> {
    let pids = match only {
        Some(pid) => vec![pid],
        None => {
            let names = shunt_sys::file::list("/proc").unwrap_or_default();
            names.iter().filter_map(|name| name.parse().ok()).collect()
        }
    };
    let mut seen = HashSet::new();
    let mut first_sight = |path: &Path| {
        path.symlink_metadata().is_ok_and(|file| seen.insert((file.dev(), file.ino())))
    };
    let mut found = Vec::new();
    for pid in pids {
        let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        for path in mapped_files(pid, &maps).into_iter().filter(|path| first_sight(path)) {
            found.push(Reader::open(&path, Some(pid)));
        }
        if maps.lines().any(is_nameless) {
            found.extend(nameless_file(pid).map(|link| Reader::open_nameless(&link, pid)));
        }
    }
    let wanted = only.map_or(PREFIX.into(), |pid| format!("{PREFIX}{pid}-"));
    for path in sweep(directory) {
        let named = path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(&wanted));
        if named && (only.is_none() || found.is_empty()) && first_sight(&path) {
            found.push(Reader::open(&path, None));
        }
    }
    found.retain(|reader| !matches!(reader, Err(ReadError::Gone)));
    found.sort_by_key(|reader| reader.as_ref().map(Reader::pid).ok());
    found
}

/// Paths that lead from here to the counters that `pid` has mapped.
fn mapped_files(pid: u32, maps: &str) -> Vec<PathBuf> {
    let reach = |line: &str| {
        let path = &line[line.find('/')?..];
        let inode: u64 = line.split_whitespace().nth(4)?.parse().ok()?;
        is_ours(path.rsplit('/').next()?).then_some(())?;
        let ways = [PathBuf::from(path), format!("/proc/{pid}/root{path}").into()];
        ways.into_iter().find(|way| way.symlink_metadata().is_ok_and(|file| file.ino() == inode))
    };
    maps.lines().filter(|line| line.ends_with(SUFFIX)).filter_map(reach).collect()
}

/// Whether `text` ends with what `/proc` calls a nameless file of counters.
fn is_nameless(text: &str) -> bool {
    let name = text.rsplit_once("/memfd:").and_then(|(_, name)| name.strip_suffix(" (deleted)"));
    name.is_some_and(is_ours)
}

/// The descriptor of `pid` that leads to its nameless file.
fn nameless_file(pid: u32) -> Option<PathBuf> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?;
    let leads_there = |path: &PathBuf| {
        path.read_link().is_ok_and(|target| is_nameless(&target.to_string_lossy()))
    };
    descriptors.flatten().map(|entry| entry.path()).find(leads_there)
}
