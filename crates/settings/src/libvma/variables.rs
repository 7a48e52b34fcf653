//! What each of libvma's variables means here.

use super::conversion::Conversion::{
    self, Buffers, Bytes, Clamped, Custom, Flag, RingLogic, SegmentSize, Text, TextOrNone,
};
use super::conversion::Translation;

/// Variable, setting and conversion. A later row overrides an earlier one with the same setting.
pub(super) const EFFECTIVE: &[(&str, &str, Conversion)] = &[
    ("TRACELEVEL", "SHUNT_LOG_LEVEL", Custom(log_level)),
    ("LOG_FILE", "SHUNT_LOG_FILE", Text),
    ("CONFIG_FILE", "SHUNT_RULES", Text),
    ("APPLICATION_ID", "SHUNT_APPLICATION_ID", Text),
    ("OFFLOADED_SOCKETS", "SHUNT_ADOPT", Custom(|_, on| word(on == 0, "never", "auto"))),
    ("EXCEPTION_HANDLING", "SHUNT_STRICT", Custom(|_, mode| word(mode == -2, "on", "off"))),
    ("STATS_FILE", "SHUNT_STATS_FILE", Text),
    ("STATS_SHMEM_DIR", "SHUNT_STATS_DIR", TextOrNone),
    ("SELECT_POLL", "SHUNT_SPIN", Custom(spin)),
    ("RX_UDP_POLL_OS_RATIO", "SHUNT_KERNEL_POLL_RATIO", Custom(poll_ratio)),
    ("RX_POLL_OS_RATIO", "SHUNT_KERNEL_POLL_RATIO", Custom(poll_ratio)),
    ("RX_SKIP_OS", "SHUNT_KERNEL_POLL_RATIO", Custom(poll_ratio)),
    ("SELECT_POLL_OS_RATIO", "SHUNT_KERNEL_POLL_RATIO", Custom(poll_ratio)),
    ("RX_POLL_ON_TX_TCP", "SHUNT_SEND_POLL_INTERVAL", Custom(|_, on| word(on != 0, "0", "100us"))),
    ("PROGRESS_ENGINE_INTERVAL", "SHUNT_SERVICE_INTERVAL", Custom(service_interval)),
    ("INTERNAL_THREAD_AFFINITY", "SHUNT_SERVICE_CPUS", Text),
    ("RING_ALLOCATION_LOGIC_RX", "SHUNT_RINGS", RingLogic),
    ("RING_ALLOCATION_LOGIC_TX", "SHUNT_RINGS", RingLogic),
    ("RING_LIMIT_PER_INTERFACE", "SHUNT_RING_LIMIT", Custom(ring_limit)),
    ("MEM_ALLOC_TYPE", "SHUNT_HUGE_PAGES", Custom(huge_pages)),
    ("RX_BUFS", "SHUNT_MEMORY", Buffers),
    ("TX_BUFS", "SHUNT_MEMORY", Buffers),
    ("MEMORY_LIMIT", "SHUNT_MEMORY", Bytes(1 << 20, 64 << 30)),
    ("RX_WRE", "SHUNT_RECEIVE_QUEUE", Clamped(16, 32768)),
    ("TX_WRE", "SHUNT_SEND_QUEUE", Clamped(16, 32768)),
    ("RX_WRE_BATCHING", "SHUNT_RECEIVE_BATCH", Clamped(1, 1024)),
    ("TX_WRE_BATCHING", "SHUNT_SIGNAL_INTERVAL", Clamped(1, 64)),
    ("TX_MAX_INLINE", "SHUNT_INLINE_LIMIT", Clamped(0, 884)),
    ("BF", "SHUNT_BLUEFLAME", Flag),
    ("TSO", "SHUNT_TSO", Custom(three_state)),
    ("RX_BYTES_MIN", "SHUNT_UDP_BUFFER_MIN", Bytes(0, 1 << 30)),
    ("TX_MC_LOOPBACK", "SHUNT_MULTICAST_LOOP", Flag),
    ("MTU", "SHUNT_TCP_MSS", SegmentSize { headers: 40 }),
    ("MSS", "SHUNT_TCP_MSS", SegmentSize { headers: 0 }),
    ("TCP_NODELAY", "SHUNT_TCP_NODELAY", Flag),
    ("TCP_QUICKACK", "SHUNT_TCP_QUICKACK", Flag),
    ("TCP_CC_ALGO", "SHUNT_TCP_CONGESTION", Custom(congestion)),
];

fn word(condition: bool, if_so: &str, if_not: &str) -> Translation {
    Ok(if condition { if_so } else { if_not }.into())
}

fn log_level(text: &str, _: i64) -> Translation {
    Ok(match &*text.to_ascii_lowercase() {
        "none" => "off",
        "panic" | "0" | "error" | "1" => "error",
        "warn" | "warning" | "2" => "warn",
        "info" | "information" | "3" | "details" => "info",
        "debug" | "4" => "debug",
        "fine" | "func" | "5" | "finer" | "func+" | "funcall" | "func_all" | "func-all" | "6"
        | "all" => "trace",
        _ => return Err("none, panic, error, warn, info, details, debug, fine, finer or all"),
    }
    .into())
}

fn spin(_: &str, micros: i64) -> Translation {
    Ok(if micros < 0 { "forever".into() } else { format!("{}us", micros.min(100_000_000)) })
}

/// In libvma 0 means never, which would starve kernel descriptors. So 0 maps to the largest ratio.
fn poll_ratio(_: &str, ratio: i64) -> Translation {
    Ok(if ratio <= 0 { 65536 } else { ratio.min(65536) }.to_string())
}

/// In libvma 0 means never, which would stop TCP's timers. So 0 maps to the longest interval.
fn service_interval(_: &str, millis: i64) -> Translation {
    Ok(format!("{}ms", if millis <= 0 { 25 } else { millis.min(25) }))
}

fn ring_limit(_: &str, limit: i64) -> Translation {
    Ok(if limit <= 0 { 256 } else { limit.min(256) }.to_string())
}

fn huge_pages(text: &str, kind: i64) -> Translation {
    word(kind == 2 || text.to_ascii_lowercase().starts_with("huge"), "on", "off")
}

fn three_state(text: &str, number: i64) -> Translation {
    Ok(if number == -1 || text.eq_ignore_ascii_case("auto") { "on" } else { text }.into())
}

/// libvma's value 2 turns congestion control off, which the kernel cannot do. It maps to CUBIC,
/// which backs off least.
fn congestion(_: &str, algorithm: i64) -> Translation {
    word(algorithm == 0, "reno", "cubic")
}

/// Variables that have no effect, and why.
pub(super) const INEFFECTIVE: &[(&str, &str)] = &[
    ("MULTILOCK", "Sockets are always safe to share between threads."),
    (
        "SELECT_POLL_OS_FORCE RX_POLL_INIT",
        "One wait loop serves every call; SHUNT_SPIN and SHUNT_KERNEL_POLL_RATIO tune it.",
    ),
    (
        "RX_CQ_DRAIN_RATE_NSEC PROGRESS_ENGINE_WCE_MAX TIMER_RESOLUTION_MSEC \
         TCP_TIMER_RESOLUTION_MSEC TCP_CTL_THREAD INTERNAL_THREAD_ARM_CQ",
        "The service thread runs timers and drains neglected rings; SHUNT_SERVICE_INTERVAL tunes it.",
    ),
    ("INTERNAL_THREAD_CPUSET", "Use SHUNT_SERVICE_CPUS."),
    (
        "TX_SEGS_TCP BUFFER_BATCHING_MODE QP_COMPENSATION_LEVEL CQ_KEEP_QP_FULL \
         TCP_SEND_BUFFER_SIZE",
        "Sockets keep their bytes in their own buffers, which grow as the kernel's do.",
    ),
    (
        "TCP_3T_RULES TCP_2T_RULES UDP_3T_RULES ETH_MC_L2_ONLY_RULES MC_FORCE_FLOWTAG \
         DISABLE_FLOW_TAG",
        "Rules match exactly the adopted flows, because the kernel serves the rest of the port.",
    ),
    (
        "AVOID_SYS_CALLS_ON_TCP_FD ALLOW_PRIVILEGED_SOCK_OPT DEFERRED_CLOSE CLOSE_ON_DUP2 \
         TCP_ABORT_ON_CLOSE",
        "Every descriptor is a kernel socket, which has to stay ready to take its connection back.",
    ),
    (
        "TCP_TIMESTAMP_OPTION TCP_MAX_SYN_RATE",
        "The kernel does the handshake, so its sysctls apply.",
    ),
    (
        "NEIGH_UC_ARP_QUATA NEIGH_UC_ARP_DELAY_MSEC NEIGH_NUM_ERR_RETRIES NETLINK_TIMER \
         WAIT_AFTER_JOIN_MSEC",
        "The kernel resolves neighbours and joins groups.",
    ),
    ("CPU_USAGE_STATS", "The time spent spinning is always counted."),
    ("FORK", "fork is always safe."),
    ("HANDLE_SIGINTR HANDLE_SIGSEGV", "Signals are the program's own."),
    ("VMAD_NOTIFY_DIR SERVICE_NOTIFY_DIR SERVICE_ENABLE", "Shunt needs no daemon."),
    ("LOG_COLORS LOG_CB_FUNC_PTR", "The log is plain text, on stderr or in a file."),
    (
        "CQ_MODERATION_ENABLE CQ_MODERATION_COUNT CQ_MODERATION_PERIOD_USEC CQ_AIM_MAX_COUNT \
         CQ_AIM_MAX_PERIOD_USEC CQ_AIM_INTERVAL_MSEC CQ_AIM_INTERRUPTS_RATE_PER_SEC",
        "Shunt asks for one interrupt for each sleep and does not moderate it.",
    ),
    (
        "CQ_POLL_BATCH_MAX TX_PREFETCH_BYTES RX_PREFETCH_BYTES RX_PREFETCH_BYTES_BEFORE_POLL",
        "Polling and prefetching are not tunable.",
    ),
    (
        "RING_DEV_MEM_TX GRO_STREAMS_MAX LRO STRQ UTLS_TX UTLS_RX SPEC_PARAM1 \
         SPEC_PARAM2 TRIGGER_DUMMY_SEND_GETSOCKNAME USE_NEW_CONFIG INLINE_CONFIG",
        "Shunt does not have this feature.",
    ),
    ("HUGETBL IPOIB", "libvma no longer reads it either."),
];
