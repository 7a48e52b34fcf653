//! The socket options and system settings that the engine obeys.

/// What the program and the administrator have asked of a connection. The defaults are Linux's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// `TCP_NODELAY`.
    pub nodelay: bool,
    /// `TCP_CORK`.
    pub cork: bool,
    /// `SO_KEEPALIVE` and its parameters.
    pub keepalive: Option<Keepalive>,
    /// `TCP_USER_TIMEOUT`, in microseconds.
    pub user_timeout: Option<u64>,
    /// `TCP_CONGESTION`.
    pub congestion: Algorithm,
    /// `net.ipv4.tcp_slow_start_after_idle`.
    pub slow_start_after_idle: bool,
    /// `SO_SNDBUF`. All of it holds payload.
    pub send_buffer: BufferLimit,
    /// `SO_RCVBUF`. Half of it is offered as window.
    pub receive_buffer: BufferLimit,
    /// `TCP_WINDOW_CLAMP`, if the program set it. The kernel's own value would stop autotuning.
    pub window_clamp: Option<u32>,
    /// `TCP_NOTSENT_LOWAT`.
    pub notsent_lowat: Option<u32>,
    /// `SO_RCVLOWAT`.
    pub receive_lowat: u32,
    /// The most payload that the device cuts into segments by itself, or zero if it cannot.
    pub segmentation_limit: u32,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            nodelay: false,
            cork: false,
            keepalive: None,
            user_timeout: None,
            congestion: Algorithm::Cubic,
            slow_start_after_idle: true,
            send_buffer: BufferLimit { size: 87_040, locked: false, max: 4 << 20 },
            receive_buffer: BufferLimit { size: 131_072, locked: false, max: 6 << 20 },
            window_clamp: None,
            notsent_lowat: None,
            receive_lowat: 1,
            segmentation_limit: 0,
        }
    }
}

/// When to probe a silent peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    /// Microseconds of silence before the first probe.
    pub idle: u64,
    /// Microseconds between probes.
    pub interval: u64,
    /// Unanswered probes before giving up.
    pub probes: u32,
}

/// A congestion control algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Algorithm {
    /// RFC 9438.
    #[default]
    Cubic,
    /// RFC 5681.
    Reno,
    /// CUBIC, with BBR's model of the path as a floor under its window.
    Bbr,
    /// None: only the peer's window holds the sender back.
    Unlimited,
}

/// The size of a socket buffer, and how far it may grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferLimit {
    /// The size as `getsockopt` reports it.
    pub size: u32,
    /// Whether the program chose the size, which turns autotuning off.
    pub locked: bool,
    /// The autotuning maximum: the third field of `tcp_wmem` or `tcp_rmem`.
    pub max: u32,
}

impl BufferLimit {
    /// The size to use in place of `current`: what autotuning gained is kept unless locked.
    pub(crate) fn replace(self, current: u32) -> u32 {
        let size = if self.locked { self.size } else { self.size.max(current) };
        size.min(crate::MAX_WINDOW)
    }

    /// The size after autotuning has asked for `wanted`.
    pub(crate) fn grow(self, current: u32, wanted: u64) -> u32 {
        let max = if self.locked { 0 } else { self.max.min(crate::MAX_WINDOW) };
        current.max(wanted.min(max.into()) as u32)
    }
}
