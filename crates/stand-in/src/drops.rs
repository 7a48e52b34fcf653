//! The port's `out_of_buffer` count in sysfs, to which every context of every process adds.

use std::path::Path;

use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use shunt_sys::{HiddenFd, Result};

/// Every number is written at this width, so that a reader never finds part of one.
const WIDTH: usize = 20;

pub(crate) struct DropFile {
    file: HiddenFd,
    /// How many of this context's drops are already in the file.
    published: u64,
}

impl DropFile {
    /// Opens it for the device with this name, whose sysfs tree is in `directory`.
    pub(crate) fn open(directory: &Path, device: &str) -> Result<Self> {
        let path = format!("sys/class/infiniband/{device}/ports/1/hw_counters/out_of_buffer");
        let file = rustix::fs::open(directory.join(path), OFlags::RDWR, Mode::empty())?;
        Ok(Self { file: HiddenFd::new(file)?, published: 0 })
    }

    /// Updates the file, given this context's total number of `drops`.
    pub(crate) fn publish(&mut self, drops: u64) -> Result<()> {
        if drops == self.published {
            return Ok(());
        }
        flock(&self.file, FlockOperation::LockExclusive)?;
        let mut text = [b' '; WIDTH];
        let written = rustix::io::pread(&self.file, &mut text, 0).and_then(|_| {
            let before: u64 = String::from_utf8_lossy(&text).trim().parse().unwrap_or(0);
            let text = format!("{:<WIDTH$}", before + drops - self.published);
            rustix::io::pwrite(&self.file, text.as_bytes(), 0)
        });
        flock(&self.file, FlockOperation::Unlock)?;
        written.map(|_| self.published = drops)
    }
}
