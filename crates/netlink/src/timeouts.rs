//! How long connection tracking keeps an entry after a packet.

use std::ffi::CStr;

use rustix::fs::OFlags;
use shunt_sys::{HiddenFd, file};

use crate::Entry;

const IPPROTO_TCP: u8 = 6;

/// Each sysctl, and Linux's default in seconds for a process that cannot see `/proc`.
const SYSCTLS: [(&CStr, u32); 3] = [
    (c"/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established", 432_000),
    (c"/proc/sys/net/netfilter/nf_conntrack_udp_timeout_stream", 120),
    (c"/proc/sys/net/netfilter/nf_conntrack_udp_timeout", 30),
];

/// A namespace's timeouts. The files stay open, since opening one borrows a descriptor's number
/// from the program.
pub struct Timeouts {
    files: [Option<HiddenFd>; 3],
    seconds: [u32; 3],
}

impl Timeouts {
    /// Reads those of the calling thread's namespace.
    pub fn open() -> Self {
        let open = |path| file::open(path, OFlags::empty()).and_then(HiddenFd::duplicate).ok();
        let (files, seconds) = (SYSCTLS.map(|it| open(it.0)), SYSCTLS.map(|it| it.1));
        let mut timeouts = Self { files, seconds };
        timeouts.reread();
        timeouts
    }

    /// Follows any change to the sysctls, which Linux does not announce.
    pub fn reread(&mut self) {
        let read = |file: &HiddenFd| {
            let mut text = [0; 16];
            let len = rustix::io::pread(file, &mut text[..], 0).ok()?;
            str::from_utf8(&text[..len]).ok()?.trim().parse().ok()
        };
        for (file, seconds) in self.files.iter().zip(&mut self.seconds) {
            *seconds = file.as_ref().and_then(read).unwrap_or(*seconds);
        }
    }

    /// The seconds that `entry` would have left after one more packet of its flow.
    pub fn after_packet(&self, protocol: u8, entry: &Entry) -> u32 {
        let [established, udp_stream, udp] = self.seconds;
        match protocol {
            IPPROTO_TCP => established,
            _ if entry.has_seen_reply() => udp_stream,
            _ => udp,
        }
    }
}
