//! A context's status file, from which tests learn what it holds and what it has done.

use std::fmt::Write;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use shunt_sys::{Errno, HiddenFd, Result};

pub(crate) struct StatusFile {
    file: HiddenFd,
    shown: String,
}

impl StatusFile {
    /// Creates `PID.N`, with the first `N` that is free.
    pub(crate) fn create(directory: &Path) -> Result<Self> {
        let process = rustix::process::getpid().as_raw_nonzero();
        for number in 0..u32::MAX {
            let (path, mode) = (format!("{process}.{number}"), Mode::from_raw_mode(0o644));
            let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY;
            match rustix::fs::open(directory.join(path), flags, mode) {
                Err(Errno::EXIST) => {}
                file => return Ok(Self { file: HiddenFd::new(file?)?, shown: String::new() }),
            }
        }
        Err(Errno::EXIST)
    }

    /// Replaces the text in one write, so that a reader never finds the file empty.
    pub(crate) fn show(&mut self, device: &str, values: &[(&str, u64)]) {
        let mut text = format!("device={device}\n");
        for (name, value) in values {
            let _ = writeln!(text, "{name}={value}");
        }
        let text = format!("{text:\n<width$}", width = self.shown.len());
        if text != self.shown && rustix::io::pwrite(&self.file, text.as_bytes(), 0).is_ok() {
            self.shown = text;
        }
    }
}
