//! A context's status file, from which tests learn what it holds and what it has done.

use std::fmt::Write;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use shunt_sys::{Errno, HiddenFd, Result};

use crate::context::Context;
use crate::objects::Object;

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
    fn show(&mut self, text: String) {
        let text = format!("{text:\n<width$}", width = self.shown.len());
        if text != self.shown && rustix::io::pwrite(&self.file, text.as_bytes(), 0).is_ok() {
            self.shown = text;
        }
    }
}

impl Context {
    pub(crate) fn report_status(&mut self) {
        self.channels.retain(|channel| channel.is_open());
        let (counters, held) = (self.card.counters(), self.card.objects());
        let lag_port = self.objects.iter().find_map(|object| match object {
            Object::Qp(qp) => Some(qp.lag_port),
            _ => None,
        });
        let lines = [
            ("objects", (self.objects.count() + self.channels.len()) as u64),
            ("cqs", held.cqs as u64),
            ("qps", held.qps as u64),
            ("regions", held.regions as u64),
            ("rules", held.rules as u64),
            ("calls", self.calls),
            ("failed_calls", self.failed_calls),
            ("violations", counters.violations),
            ("doorbells", counters.doorbells),
            ("blueflames", counters.blueflames),
            ("wqes", counters.wqes),
            ("lso_wqes", counters.lso_wqes),
            ("frames_sent", counters.frames_sent),
            ("frames_received", counters.frames_received),
            ("requests_served", counters.requests_served),
            ("rate_changes", counters.rate_changes),
            ("rate", self.pacing.kilobits_per_second.into()),
            ("burst", self.pacing.burst.into()),
            ("typical_packet", self.pacing.typical_packet.into()),
            ("lag_port", lag_port.unwrap_or(0).into()),
        ];
        let mut text = format!("device={}\n", self.identity.name);
        for (name, value) in lines {
            let _ = writeln!(text, "{name}={value}");
        }
        self.status.show(text);
    }
}
