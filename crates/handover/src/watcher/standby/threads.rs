//! What `/proc` says of the states of a program's threads.

use std::os::fd::AsRawFd;

use shunt_sys::{Transient, file};

#[derive(Default)]
pub(super) struct Threads {
    /// Whether a signal or a debugger has stopped any thread.
    pub(super) any_stopped: bool,
    pub(super) any_runs: bool,
}

impl Threads {
    pub(super) fn of(pidfd: &Transient) -> Option<Self> {
        // This gives the ID that the process has in this `/proc`, whatever its PID namespace.
        let details = file::read_text(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
        let pid = details.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim();
        let mut threads = Self::default();
        for thread in file::list(format!("/proc/{pid}/task")).ok()? {
            let line =
                file::read(format!("/proc/{pid}/task/{thread}/stat"), 1024).unwrap_or_default();
            // The state follows the name, which may itself hold brackets.
            match line.iter().rposition(|&byte| byte == b')').and_then(|end| line.get(end + 2)) {
                Some(b'T' | b't') => threads.any_stopped = true,
                Some(b'R') => threads.any_runs = true,
                _ => {}
            }
        }
        Some(threads)
    }
}
