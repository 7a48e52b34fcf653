//! Finding the counters of other processes.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::directory::{PREFIX, SUFFIX, is_ours, sweep};
use crate::reader::{ReadError, Reader};

/// Opens the counters of every process that the caller may see, or of one, in order of pid.
///
/// First searches `/proc/PID/maps`, which finds files in other mount namespaces and directories.
/// Then searches `directory`, where it also removes the files of dead processes.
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
        found.extend(open_mapped(pid, &mut first_sight));
    }
    let wanted = only.map_or(PREFIX.into(), |pid| format!("{PREFIX}{pid}-"));
    for path in sweep(directory, usize::MAX) {
        let named = path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(&wanted));
        if named && (only.is_none() || found.is_empty()) && first_sight(&path) {
            found.push(Reader::open(&path, None));
        }
    }
    found.retain(|reader| !matches!(reader, Err(ReadError::Gone)));
    found.sort_by_key(|reader| reader.as_ref().map(Reader::pid).ok());
    found
}

/// Opens the counters that one process has mapped, and touches no other process's.
pub fn mapped_by(pid: u32) -> Vec<Result<Reader, ReadError>> {
    open_mapped(pid, |_| true)
}

/// Whether the text of a process's `/proc/PID/maps` shows counters, readable or not.
pub fn maps_counters(maps: &str) -> bool {
    maps.lines().any(|line| line.rsplit('/').next().is_some_and(is_ours) || is_nameless(line))
}

fn open_mapped(
    pid: u32,
    mut is_wanted: impl FnMut(&Path) -> bool,
) -> Vec<Result<Reader, ReadError>> {
    let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let named = mapped_files(pid, &maps).into_iter().filter(|path| is_wanted(path));
    let nameless = maps.lines().any(is_nameless).then(|| nameless_file(pid)).flatten();
    let nameless = nameless.map(|link| Reader::open_nameless(&link, pid));
    named.map(|path| Reader::open(&path, Some(pid))).chain(nameless).collect()
}

/// Paths by which this process can open the counter files that `pid` has mapped.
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

/// Whether `text` ends with the name that `/proc` shows for a memfd of counters.
fn is_nameless(text: &str) -> bool {
    let name = text.rsplit_once("/memfd:").and_then(|(_, name)| name.strip_suffix(" (deleted)"));
    name.is_some_and(is_ours)
}

/// The `/proc/PID/fd` link to the process's memfd of counters.
fn nameless_file(pid: u32) -> Option<PathBuf> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?;
    let leads_there = |path: &PathBuf| {
        path.read_link().is_ok_and(|target| is_nameless(&target.to_string_lossy()))
    };
    descriptors.flatten().map(|entry| entry.path()).find(leads_there)
}
