//! A pcap file of what the card sends.

use std::path::Path;

use rustix::fs::{Mode, OFlags};
use shunt_sys::{Errno, HiddenFd, Result, realtime_nanos};
use zerocopy::IntoBytes;

/// Microsecond times, version 2.4, frames of up to 256 KiB, Ethernet.
const HEADER: [u32; 6] = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 1 << 18, 1];

pub(crate) struct Capture(HiddenFd);

impl Capture {
    /// Opens the file to append to it, so that several contexts can share one.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open = |flags| {
            let flags = flags | OFlags::WRONLY | OFlags::APPEND;
            HiddenFd::new(rustix::fs::open(path, flags, Mode::from_raw_mode(0o644))?)
        };
        let file = match open(OFlags::CREATE | OFlags::EXCL) {
            Err(Errno::EXIST) => return open(OFlags::empty()).map(Self),
            file => file?,
        };
        rustix::io::write(&file, HEADER.as_bytes())?;
        Ok(Self(file))
    }

    pub(crate) fn add(&self, frame: &[u8]) -> Result<()> {
        let (micros, len) = (realtime_nanos() / 1000, frame.len() as u32);
        let record = [(micros / 1_000_000) as u32, (micros % 1_000_000) as u32, len, len];
        rustix::io::write(&self.0, &[record.as_bytes(), frame].concat()).map(drop)
    }
}
