//! The processes that have no counters.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use shunt_settings::Settings;
use shunt_stats::{Reason, Snapshot};

use crate::library;

/// A process without counters.
pub(super) struct Bystander {
    pub(super) pid: u32,
    pub(super) program: String,
    /// Why its sockets have no record.
    pub(super) reason: Reason,
    /// Whether it has the library, or was started with `LD_PRELOAD` naming it.
    pub(super) is_under_shunt: bool,
}

impl Bystander {
    /// `None` for a watcher, and for a process that has counters after all or cannot be inspected.
    pub(super) fn inspect(pid: u32) -> Option<Self> {
        let read = |name| std::fs::read(format!("/proc/{pid}/{name}")).ok();
        let text = |name| read(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let (program, maps) = (text("comm")?.trim_end().to_owned(), text("maps")?);
        if program == "shunt-watcher" || shunt_stats::maps_counters(&maps) {
            return None;
        }
        let environment = read("environ")?;
        let variables = environment.split(|byte| *byte == 0).filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
        });
        let is_preload = |(name, value): (&OsStr, &OsStr)| {
            name == "LD_PRELOAD" && value.to_string_lossy().contains(library::FILE_NAME)
        };
        let is_loaded = maps.contains(library::FILE_NAME);
        let is_under_shunt = is_loaded || variables.clone().any(is_preload);
        let reason = match is_loaded.then(|| Settings::parse(variables).settings.stats_dir) {
            None => Reason::NotLoaded,
            Some(None) => Reason::Uncounted,
            Some(Some(_)) => Reason::Unseen,
        };
        Some(Self { pid, program, reason, is_under_shunt })
    }

    /// Counters at zero, under its name.
    pub(super) fn snapshot(&self) -> Snapshot {
        let snapshot = Snapshot::empty(self.pid);
        snapshot.process.program.set(&self.program);
        snapshot
    }
}
