//! The programs that filter the packets of this process's cgroup, as systemd's `IPAddressDeny` does.

use std::os::fd::AsRawFd;

use rustix::fs::{self, Mode, OFlags};
use shunt_sys::HiddenFd;

use crate::Direction;
use crate::bpf::{self, Attachment};
use crate::kept_file::KeptFile;
use crate::rules::Check;

/// Where version 2 of the hierarchy is mounted: beside version 1, or alone.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];

pub(crate) struct Cgroup {
    membership: Option<KeptFile>,
    path: String,
    directory: Option<HiddenFd>,
}

impl Cgroup {
    pub(crate) fn open() -> Self {
        let membership = KeptFile::open(c"/proc/self/cgroup").ok();
        Self { membership, path: String::new(), directory: None }
    }

    pub(crate) fn checks(&mut self) -> Vec<Check> {
        self.follow_move();
        let Some(directory) = &self.directory else { return Vec::new() };
        let hooks = [
            (Direction::In, Attachment::CgroupIngress, "ingress"),
            (Direction::Out, Attachment::CgroupEgress, "egress"),
        ];
        let checks = hooks.into_iter().filter_map(|(direction, attachment, word)| {
            let ids = directory.with_number(|fd| bpf::attached(fd.as_raw_fd() as u32, attachment));
            let rule = format!("cgroup {word} program id {} on {}", ids.first()?, self.path);
            Some(Check::always(direction, rule))
        });
        checks.collect()
    }

    fn follow_move(&mut self) {
        let Some(Ok(membership)) = self.membership.as_ref().map(KeptFile::read) else { return };
        let path = membership.lines().find_map(|line| line.strip_prefix("0::"));
        let Some(path) = path.filter(|&path| path != self.path) else { return };
        self.path = path.into();
        self.directory = MOUNTS.iter().find_map(|mount| {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            HiddenFd::new(fs::open(format!("{mount}{path}"), flags, Mode::empty()).ok()?).ok()
        });
    }
}
