//! The options that matter on either path, and the values of `setsockopt` and `getsockopt`.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use shunt_device::Pacing;
use shunt_settings::Settings;
use shunt_sys::{Result, option};

use crate::Transport;
use crate::carrier::stream::Reports;

const SO_RCVTIMEO_NEW: i32 = 66;
const SO_SNDTIMEO_NEW: i32 = 67;
const BYTES_PER_KILOBIT: u64 = 125;

/// An option's level and name.
pub(crate) type OptionName = (i32, i32);

/// What Shunt remembers of a socket's options.
#[derive(Debug, Default)]
pub(crate) struct SocketOptions {
    /// `O_NONBLOCK`, `SO_RCVTIMEO` and `SO_SNDTIMEO`, while it is adopted.
    pub(crate) nonblocking: bool,
    pub(crate) timeouts: [Option<Duration>; 2],
    /// `O_NONBLOCK` was set without libc, so a call that waits in Shunt should never have waited.
    pub(crate) unblocked_unseen: bool,
    /// The kernel does not give these back as the program set them.
    pub(crate) window_clamp: Option<u32>,
    pub(crate) chose_hop_limit: bool,
    pub(crate) pacing: Option<Pacing>,
    /// As they were when the connection was last adopted.
    pub(crate) reports: Reports,
    pub(crate) last_stamp: LastStamp,
}

/// When the datagram that was last read arrived, which `SIOCGSTAMP` asks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum LastStamp {
    /// Like the kernel, Shunt keeps it only once the program has asked.
    #[default]
    Unasked,
    InKernel,
    /// In nanoseconds of `CLOCK_REALTIME`.
    At(u64),
}

impl LastStamp {
    pub(crate) fn leave_to_kernel(&mut self) {
        if *self != Self::Unasked {
            *self = Self::InKernel;
        }
    }
}

impl SocketOptions {
    /// Takes on the kernel's rate, in bytes a second, keeping any burst that the program gave.
    pub(crate) fn follow_rate(&mut self, rate: u64) {
        let kilobits = u32::try_from(rate.div_ceil(BYTES_PER_KILOBIT)).ok().filter(|&it| it != 0);
        self.pacing = kilobits.map(|kilobits_per_second| Pacing {
            kilobits_per_second,
            ..self.pacing.unwrap_or_default()
        });
    }

    /// Serves `SO_MAX_PACING_RATE`, whose value may also be libvma's `vma_rate_limit_t`.
    pub(crate) fn set_rate(
        &mut self,
        fd: BorrowedFd<'_>,
        value: &[u8],
        kernel: impl Fn() -> Result<usize>,
    ) -> Result<()> {
        if let &[a, b, c, d, e, f, g, h, i, j, _, _] = value {
            let [kilobits_per_second, burst] = [[a, b, c, d], [e, f, g, h]].map(u32::from_ne_bytes);
            let rate = u64::from(kilobits_per_second) * BYTES_PER_KILOBIT;
            let rate = if rate == 0 { u64::MAX } else { rate };
            option::set_bytes(fd, SOL_SOCKET, libc::SO_MAX_PACING_RATE, &rate.to_ne_bytes())?;
            let typical_packet = u16::from_ne_bytes([i, j]);
            self.pacing = Some(Pacing { kilobits_per_second, burst, typical_packet });
        } else {
            kernel()?;
        }
        let mut rate = [0; 8];
        option::get_bytes(fd, SOL_SOCKET, libc::SO_MAX_PACING_RATE, &mut rate)?;
        self.follow_rate(u64::from_ne_bytes(rate));
        Ok(())
    }
}

/// Gives a new socket the options that the settings ask for. One that the kernel refuses leaves
/// the kernel's default, as it would for the program.
pub(super) fn apply_defaults(fd: BorrowedFd<'_>, transport: Transport, settings: &Settings) {
    let set = |level, name, value| _ = option::set(fd, level, name, value);
    if !transport.is_tcp() {
        raise_receive_buffer(fd, settings);
        if !settings.multicast_loop {
            set(SOL_IP, libc::IP_MULTICAST_LOOP, 0);
            set(SOL_IPV6, libc::IPV6_MULTICAST_LOOP, 0);
        }
        return;
    }
    let switches =
        [(libc::TCP_NODELAY, settings.tcp_nodelay), (libc::TCP_QUICKACK, settings.tcp_quickack)];
    switches.into_iter().filter(|&(_, on)| on).for_each(|(name, _)| set(SOL_TCP, name, 1));
    settings.tcp_mss.inspect(|&mss| set(SOL_TCP, libc::TCP_MAXSEG, mss as i32));
    if let Some(algorithm) = settings.tcp_congestion {
        let _ = option::set_bytes(fd, SOL_TCP, libc::TCP_CONGESTION, algorithm.name().as_bytes());
    }
}

/// Raises a UDP socket's `SO_RCVBUF` to the least that the settings allow.
pub(crate) fn raise_receive_buffer(fd: BorrowedFd<'_>, settings: &Settings) {
    let floor = settings.udp_buffer_min as i32;
    if floor != 0 && option::get(fd, SOL_SOCKET, libc::SO_RCVBUF).is_ok_and(|size| size < floor) {
        set_receive_buffer(fd, floor);
    }
}

/// Takes a size as `getsockopt` reports it. Without privileges, `rmem_max` caps it.
pub(crate) fn set_receive_buffer(fd: BorrowedFd<'_>, size: i32) {
    // The kernel doubles what it is given.
    let set = |name| option::set(fd, SOL_SOCKET, name, size - size / 2);
    let _ = set(libc::SO_RCVBUFFORCE).or_else(|_| set(libc::SO_RCVBUF));
}

pub(crate) fn is_timeout((level, name): OptionName) -> bool {
    level == SOL_SOCKET
        && matches!(name, libc::SO_RCVTIMEO | libc::SO_SNDTIMEO | SO_RCVTIMEO_NEW | SO_SNDTIMEO_NEW)
}

/// Reads whichever of two options applies to the packets that go to `peer`.
pub(crate) fn ip_option(fd: BorrowedFd<'_>, peer: SocketAddr, ipv4: i32, ipv6: i32) -> Result<i32> {
    if peer.is_ipv4() { option::get(fd, SOL_IP, ipv4) } else { option::get(fd, SOL_IPV6, ipv6) }
}

/// An integer option's value.
pub(crate) fn int(value: &[u8]) -> Option<i32> {
    value.first_chunk().copied().map(i32::from_ne_bytes)
}

/// Writes as much of `bytes` at `offset` as `value` has room for.
pub(crate) fn put(value: &mut [u8], offset: usize, bytes: &[u8]) {
    value.iter_mut().skip(offset).zip(bytes).for_each(|(to, from)| *to = *from);
}

/// An unsigned field of any width. Both supported architectures are little-endian.
pub(crate) fn number(field: &[u8]) -> u64 {
    let mut bytes = [0; 8];
    put(&mut bytes, 0, field);
    u64::from_le_bytes(bytes)
}

/// Adds to such a field, which wraps.
pub(crate) fn add_to(field: &mut [u8], amount: u64) {
    put(field, 0, &number(field).wrapping_add(amount).to_le_bytes());
}
