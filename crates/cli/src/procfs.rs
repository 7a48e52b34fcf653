//! What `/proc` says about other processes.

/// Every process that `/proc` shows.
pub(crate) fn pids() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Part of `/proc/PID/stat`.
pub(crate) struct Stat {
    pub(crate) parent: u32,
}

impl Stat {
    /// `None` if the process has ended.
    pub(crate) fn of(pid: u32) -> Option<Self> {
        let line = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let line = String::from_utf8_lossy(&line);
        // The program's name may hold anything, so the fields are counted from its end.
        let fields: Vec<_> = line.rsplit_once(')')?.1.split_ascii_whitespace().collect();
        let (&state, &threads) = (fields.first()?, fields.get(17)?);
        // A process whose main thread has exited shows as a zombie while its other threads run.
        (state != "Z" || threads != "1").then_some(Self { parent: fields[1].parse().ok()? })
    }
}
