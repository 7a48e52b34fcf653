//! Options that only libvma's variables can set. They are kept apart so that the `SHUNT_*` table
//! stays small.

use std::time::Duration;

use super::conversion::{DEFAULT_POLLS, polls};
use crate::values::Spin;

/// libvma counts a blocking receive's spin in iterations, which take in the order of 100 ns.
const NANOS_PER_ITERATION: u64 = 100;

/// libvma behaviours that an existing deployment may rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VmaOptions {
    /// The spin budget of a blocking send or receive, if it differs from that of other waits.
    pub transfer_spin: Option<Spin>,
    /// A spinning thread offers its CPU to others.
    pub yields: bool,
    /// How many `select` or `poll` calls in a row may report adopted sockets without polling the
    /// kernel's descriptors.
    pub kernel_skips: u32,
    /// How many waits a thread makes between checks of whether its sockets should move to its own
    /// ring.
    pub waits_per_migration_check: Option<u32>,
    /// What becomes of a non-blocking UDP send that finds the ring full.
    pub full_ring: FullRing,
    /// New sockets stay on the kernel unless their thread has called `thread_offload`.
    pub opt_in: bool,
    /// A call that sends a socket back to the kernel is logged as an error.
    pub logs_unserved_calls: bool,
    /// Adopted connections have no congestion control.
    pub ignores_congestion: bool,
    /// Quiet connections stay adopted, as with the `latency` profile.
    pub keeps_quiet_connections: bool,
    /// How much a log line's prefix says, from 0 to 3.
    pub log_details: Option<u8>,
    /// The most sockets that reports list.
    pub listed_sockets: Option<u32>,
    /// The extra API offers SocketXtreme.
    pub completions: bool,
    /// The clock of hardware timestamps. `None` if the program may not ask for them.
    pub stamp_clock: Option<StampClock>,
}

/// The clock that a hardware timestamp is given on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StampClock {
    /// The card's own, as with the kernel.
    Card,
    /// `CLOCK_REALTIME`.
    System,
}

/// What becomes of a non-blocking UDP send that finds the ring full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FullRing {
    /// It fails with `EAGAIN`.
    Refuse,
    /// It reports success, and the datagram is lost.
    Discard,
}

impl Default for VmaOptions {
    fn default() -> Self {
        Self {
            transfer_spin: None,
            yields: false,
            kernel_skips: 0,
            waits_per_migration_check: Some(100),
            full_ring: FullRing::Refuse,
            opt_in: false,
            logs_unserved_calls: false,
            ignores_congestion: false,
            keeps_quiet_connections: false,
            log_details: None,
            listed_sockets: None,
            completions: false,
            stamp_clock: Some(StampClock::Card),
        }
    }
}

/// One of libvma's variables that changes [`VmaOptions`].
#[derive(Debug)]
pub struct VmaOption {
    /// Its name without `VMA_` or `XLIO_`.
    pub name: &'static str,
    /// What it does.
    pub help: &'static str,
    /// The option is ignored if a `SHUNT_*` variable has set this setting.
    pub(super) yields_to: Option<&'static str>,
    /// Applies the variable's `atoi` value.
    pub(super) apply: fn(&mut VmaOptions, i64),
}

/// A later row overrides an earlier one.
pub const VMA_OPTIONS: &[VmaOption] = &[
    VmaOption {
        name: "SELECT_POLL",
        help: "If `RX_POLL` is not set, blocking calls also get libvma's default for it, 100,000.",
        yields_to: Some("SHUNT_SPIN"),
        apply: |vma_options, _| spin_for(vma_options, DEFAULT_POLLS),
    },
    VmaOption {
        name: "RX_POLL",
        help: "How long a blocking call polls, at 100 ns for each iteration; -1 is for ever.",
        yields_to: Some("SHUNT_SPIN"),
        apply: spin_for,
    },
    VmaOption {
        name: "THREAD_MODE",
        help: "With 3, a spinning thread yields its CPU. Sockets are thread-safe in every mode.",
        yields_to: None,
        apply: |vma_options, mode| vma_options.yields |= mode == 3,
    },
    VmaOption {
        name: "RX_POLL_YIELD",
        help: "Unless it is 0, a spinning thread yields its CPU.",
        yields_to: None,
        apply: |vma_options, count| vma_options.yields |= count > 0,
    },
    VmaOption {
        name: "SELECT_SKIP_OS",
        help: "While an accelerated socket is ready, one in this many calls of `select` or `poll` \
               looks at kernel descriptors.",
        yields_to: None,
        apply: |vma_options, count| vma_options.kernel_skips = count.max(1) as u32 - 1,
    },
    VmaOption {
        name: "RING_MIGRATION_RATIO_TX",
        help: "Stands in for `RING_MIGRATION_RATIO_RX`: a socket uses one ring in both directions.",
        yields_to: None,
        apply: migrate_after,
    },
    VmaOption {
        name: "RING_MIGRATION_RATIO_RX",
        help: "With a ring for each thread, a thread checks once in this many waits whether their \
               sockets should move to its ring. The default is 100, and -1 is never.",
        yields_to: None,
        apply: migrate_after,
    },
    VmaOption {
        name: "TX_NONBLOCKED_EAGAINS",
        help: "A non-blocking UDP send that finds the ring full fails with `EAGAIN` (1, the default) \
               or is dropped (0).",
        yields_to: None,
        apply: |vma_options, on| {
            vma_options.full_ring = if on == 0 { FullRing::Discard } else { FullRing::Refuse }
        },
    },
    VmaOption {
        name: "OFFLOADED_SOCKETS",
        help: "With 0, only `thread_offload` accelerates a socket, and no rule does.",
        yields_to: Some("SHUNT_ADOPT"),
        apply: |vma_options, on| vma_options.opt_in = on == 0,
    },
    VmaOption {
        name: "EXCEPTION_HANDLING",
        help: "From 1 up, a call that sends its socket back to the kernel is logged as an error. \
               The kernel serves it, so nothing is left to fail or abort.",
        yields_to: None,
        apply: |vma_options, mode| vma_options.logs_unserved_calls = mode >= 1,
    },
    VmaOption {
        name: "TCP_CC_ALGO",
        help: "With 2, an accelerated connection has no congestion control.",
        yields_to: Some("SHUNT_TCP_CONGESTION"),
        apply: |vma_options, algorithm| vma_options.ignores_congestion = algorithm == 2,
    },
    VmaOption {
        name: "HW_TS_CONVERSION",
        help: "Hardware timestamps are refused with `EPERM` (0), are on the card's clock (1, and \
               when unset), or are on the system's (2 to 4).",
        yields_to: None,
        apply: |vma_options, mode| {
            let clock = if mode == 1 { StampClock::Card } else { StampClock::System };
            vma_options.stamp_clock = (mode != 0).then_some(clock);
        },
    },
    VmaOption {
        name: "SOCKETXTREME",
        help: "Adds SocketXtreme to the extra API.",
        yields_to: None,
        apply: |vma_options, on| vma_options.completions = on != 0,
    },
    VmaOption {
        name: "LOG_DETAILS",
        help: "A log line starts with the thread (1), also the process (2), and also the time (3).",
        yields_to: None,
        apply: |vma_options, level| vma_options.log_details = Some(level.clamp(0, 3) as u8),
    },
    VmaOption {
        name: "STATS_FD_NUM",
        help: "The most sockets that reports list. The others count in the totals.",
        yields_to: None,
        apply: |vma_options, count| vma_options.listed_sockets = u32::try_from(count).ok(),
    },
];

fn spin_for(vma_options: &mut VmaOptions, iterations: i64) {
    let span = |count| Spin::For(Duration::from_nanos(count * NANOS_PER_ITERATION));
    vma_options.transfer_spin = Some(polls(iterations).map_or(Spin::Forever, span));
}

fn migrate_after(vma_options: &mut VmaOptions, waits: i64) {
    vma_options.waits_per_migration_check = u32::try_from(waits).ok().filter(|&waits| waits != 0);
}
