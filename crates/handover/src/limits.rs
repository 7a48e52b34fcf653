//! The sysctls that affect adoption, read once.

use std::os::fd::BorrowedFd;

use shunt_sys::{file, option};
use shunt_tcp::Options;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) largest_send_buffer: u32,
    pub(crate) largest_receive_buffer: u32,
    pub(crate) unsent_lowat: u32,
    pub(crate) slow_start_after_idle: bool,
    pub(crate) first_unprivileged_port: u32,
}

impl Limits {
    /// Uses Linux's default for a sysctl that `/proc` does not show. `scratch` is a spare socket,
    /// used to test whether buffer sizes can be forced.
    pub(crate) fn read(scratch: BorrowedFd<'_>) -> Self {
        const SMALLEST_DEFAULT_CAP: u32 = 212_992;
        const SCRATCH_BUFFER: i32 = 1 << 20;
        // Root of a user namespace cannot force a buffer's size, so the engine must never hold more
        // than hand-back can make room for.
        let can_force =
            option::set(scratch, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, SCRATCH_BUFFER).is_ok();
        let largest = |autotuning, cap, default| {
            let cap =
                if can_force { u32::MAX } else { sysctl(cap).unwrap_or(SMALLEST_DEFAULT_CAP) };
            sysctl(autotuning).unwrap_or(default).min(cap)
        };
        let Options { send_buffer, receive_buffer, .. } = Options::default();
        Self {
            largest_send_buffer: largest("ipv4/tcp_wmem", "core/wmem_max", send_buffer.max),
            largest_receive_buffer: largest("ipv4/tcp_rmem", "core/rmem_max", receive_buffer.max),
            unsent_lowat: sysctl("ipv4/tcp_notsent_lowat").unwrap_or(u32::MAX),
            slow_start_after_idle: sysctl("ipv4/tcp_slow_start_after_idle") != Some(0),
            first_unprivileged_port: sysctl("ipv4/ip_unprivileged_port_start").unwrap_or(1024),
        }
    }
}

/// The last number in a sysctl's value. For `tcp_wmem` and `tcp_rmem` that is the maximum.
fn sysctl(name: &str) -> Option<u32> {
    file::read_text(format!("/proc/sys/net/{name}")).ok()?.split_whitespace().last()?.parse().ok()
}
