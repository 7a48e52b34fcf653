//! What each of libvma's variables means here.

use super::assignments::{Assignment, Assignments, Library};
use super::conversion::Conversion::{
    self, Bytes, Clamped, Custom, Dependent, Flag, SegmentSize, Text, TextOrNone,
};
use super::conversion::{Translation, atoi, polls};
use super::queues;
use crate::values::RingPolicy;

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
    ("RING_ALLOCATION_LOGIC_RX", "SHUNT_RINGS", Dependent(rings)),
    ("RING_ALLOCATION_LOGIC_TX", "SHUNT_RINGS", Dependent(rings)),
    ("RING_LIMIT_PER_INTERFACE", "SHUNT_RING_LIMIT", Custom(ring_limit)),
    ("MEM_ALLOC_TYPE", "SHUNT_HUGE_PAGES", Dependent(huge_pages)),
    ("RX_BUFS", "SHUNT_MEMORY", Dependent(queues::buffer_memory)),
    ("TX_BUFS", "SHUNT_MEMORY", Dependent(queues::buffer_memory)),
    ("MEMORY_LIMIT", "SHUNT_MEMORY", Dependent(queues::memory_limit)),
    ("STRQ_NUM_STRIDES", "SHUNT_RECEIVE_QUEUE", Dependent(queues::default_receive_depth)),
    ("RX_WRE", "SHUNT_RECEIVE_QUEUE", Dependent(queues::receive_depth)),
    ("TX_WRE", "SHUNT_SEND_QUEUE", Dependent(queues::send_depth)),
    ("RX_WRE_BATCHING", "SHUNT_RECEIVE_BATCH", Clamped(1, 1024)),
    ("TX_WRE_BATCHING", "SHUNT_SIGNAL_INTERVAL", Clamped(1, 64)),
    ("TX_MAX_INLINE", "SHUNT_INLINE_LIMIT", Clamped(0, 884)),
    ("BF", "SHUNT_BLUEFLAME", Flag),
    ("TSO", "SHUNT_TSO", Custom(three_state)),
    ("RING_DEV_MEM_TX", "SHUNT_DEVICE_MEMORY", Clamped(0, 1 << 30)),
    ("CQ_MODERATION_ENABLE", "SHUNT_MODERATION", Flag),
    ("CQ_MODERATION_COUNT", "SHUNT_MODERATION_COUNT", Clamped(0, 65535)),
    ("CQ_MODERATION_PERIOD_USEC", "SHUNT_MODERATION_MICROS", Clamped(0, 4095)),
    (
        "CQ_AIM_INTERVAL_MSEC",
        "SHUNT_MODERATION_INTERVAL",
        Custom(|_, ms| Ok(format!("{}ms", ms.clamp(0, 60_000)))),
    ),
    ("CQ_AIM_INTERRUPTS_RATE_PER_SEC", "SHUNT_MODERATION_RATE", Clamped(1, 1_000_000)),
    ("CQ_AIM_MAX_COUNT", "SHUNT_MODERATION_MAX_COUNT", Clamped(0, 65535)),
    ("CQ_AIM_MAX_PERIOD_USEC", "SHUNT_MODERATION_MAX_MICROS", Clamped(0, 4095)),
    ("RX_BYTES_MIN", "SHUNT_UDP_BUFFER_MIN", Bytes(0, 1 << 30)),
    ("TX_MC_LOOPBACK", "SHUNT_MULTICAST_LOOP", Flag),
    ("MTU", "SHUNT_TCP_MSS", SegmentSize { headers: 40 }),
    ("MSS", "SHUNT_TCP_MSS", SegmentSize { headers: 0 }),
    ("TCP_NODELAY", "SHUNT_TCP_NODELAY", Flag),
    ("TCP_QUICKACK", "SHUNT_TCP_QUICKACK", Flag),
    ("TCP_CC_ALGO", "SHUNT_TCP_CONGESTION", Custom(congestion)),
];

/// Variables that act through others, and how.
pub(super) const INDIRECT: &[(&str, &str)] = &[
    ("SPEC", "Presets other variables, as that library's profile of this name does."),
    (
        "STRQ",
        "Unless it is off, `XLIO_RX_WRE` and `XLIO_RX_BUFS` count buffers of `STRQ_NUM_STRIDES` \
         frames each.",
    ),
    (
        "NGINX_WORKERS_NUM",
        "Selects the `nginx` profile if `SPEC` selects none, and divides `MEMORY_LIMIT` among the \
         workers.",
    ),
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
    Ok(polls(micros).map_or("forever".into(), |micros| format!("{micros}us")))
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

/// Shunt has one policy for both directions, and takes the finer of the two.
fn rings(logic: Assignment<'_>, all: &Assignments<'_>) -> Option<Translation> {
    let policy = |logic| match logic {
        // For each interface, or each address.
        0 | 1 => Some(RingPolicy::Interface),
        10 => Some(RingPolicy::Socket),
        // For each thread, each core, or each core with its threads pinned.
        20 | 30 | 31 => Some(RingPolicy::Thread),
        _ => None,
    };
    let receive = all.number("RING_ALLOCATION_LOGIC_RX").and_then(policy);
    let finer = policy(atoi(logic.value)).map(|own| receive.map_or(own, |other| own.max(other)));
    Some(finer.map(|policy| policy.to_string()).ok_or("0, 1, 10, 20, 30 or 31"))
}

/// libvma has a third kind of memory, 1. XLIO takes whatever is not anonymous for huge pages.
fn huge_pages(kind: Assignment<'_>, _: &Assignments<'_>) -> Option<Translation> {
    let text = kind.value.to_ascii_lowercase();
    let is_huge = match kind.library {
        Library::Vma => atoi(&text) == 2 || text.starts_with("huge"),
        Library::Xlio => !matches!(&*text, "0" | "anon" | "anonymous"),
    };
    Some(word(is_huge, "on", "off"))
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
        "SELECT_POLL_OS_FORCE RX_POLL_INIT SKIP_POLL_IN_RX RX_CQ_WAIT_CTRL",
        "One wait loop serves every call; SHUNT_SPIN and SHUNT_KERNEL_POLL_RATIO tune it.",
    ),
    (
        "RX_CQ_DRAIN_RATE_NSEC PROGRESS_ENGINE_WCE_MAX TIMER_RESOLUTION_MSEC \
         TCP_TIMER_RESOLUTION_MSEC TCP_CTL_THREAD INTERNAL_THREAD_ARM_CQ \
         INTERNAL_THREAD_TCP_TIMER_HANDLING",
        "The service thread runs timers and drains neglected rings; SHUNT_SERVICE_INTERVAL tunes it.",
    ),
    ("INTERNAL_THREAD_CPUSET", "Use SHUNT_SERVICE_CPUS."),
    (
        "TX_SEGS_TCP BUFFER_BATCHING_MODE QP_COMPENSATION_LEVEL CQ_KEEP_QP_FULL \
         TCP_SEND_BUFFER_SIZE TX_BUFS_BATCH_TCP TX_SEGS_BATCH_TCP TX_SEGS_RING_BATCH_TCP \
         TX_SEGS_POOL_BATCH_TCP",
        "Sockets keep their bytes in their own buffers, which grow as the kernel's do.",
    ),
    (
        "RX_BUF_SIZE TX_BUF_SIZE STRQ_STRIDE_SIZE_BYTES STRQ_STRIDES_COMPENSATION_LEVEL \
         STRQ_STRIDES_NUM_BUFS",
        "A buffer's size follows the MTU, and with SHUNT_STRIDING a stride has 128 bytes.",
    ),
    (
        "HUGEPAGE_SIZE HUGEPAGE_LOG2 USER_HUGE_PAGE_SIZE HEAP_METADATA_BLOCK MEMORY_LIMIT_USER \
         QUICK_START",
        "A ring takes its memory when it opens; SHUNT_MEMORY and SHUNT_HUGE_PAGES tune that.",
    ),
    (
        "ZC_BUFS ZC_CACHE_THRESHOLD ZC_TX_SIZE",
        "Shunt copies what a program sends, and keeps no cache of files.",
    ),
    ("MAX_TSO_SIZE", "The device's own limit applies."),
    ("TCP_NODELAY_TRESHOLD TCP_PUSH_FLAG", "Nagle's algorithm and the PSH flag follow Linux."),
    (
        "ENVOY_WORKERS_NUM SRC_PORT_STRIDE DISTRIBUTE_CQ NGINX_DISTRIBUTE_CQ NGINX_UDP_POOL_SIZE \
         NGINX_UDP_POOL_REUSE_BUFFS",
        "The kernel creates every socket and shares connections out among a server's workers.",
    ),
    ("WORKER_THREADS", "The program's own threads carry its traffic."),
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
    ("PRINT_REPORT REPORT_FILE", "Use `shunt stats`, or SHUNT_STATS_FILE."),
    ("FORK", "fork is always safe."),
    ("HANDLE_SIGINTR HANDLE_SIGSEGV", "Signals are the program's own."),
    ("VMAD_NOTIFY_DIR SERVICE_NOTIFY_DIR SERVICE_ENABLE", "Shunt needs no daemon."),
    ("LOG_COLORS LOG_CB_FUNC_PTR", "The log is plain text, on stderr or in a file."),
    (
        "CQ_POLL_BATCH_MAX TX_PREFETCH_BYTES RX_PREFETCH_BYTES RX_PREFETCH_BYTES_BEFORE_POLL",
        "Polling and prefetching are not tunable.",
    ),
    (
        "GRO_STREAMS_MAX LRO UTLS_TX UTLS_RX UTLS_HIGH_WMARK_DEK_CACHE_SIZE \
         UTLS_LOW_WMARK_DEK_CACHE_SIZE SPEC_PARAM1 SPEC_PARAM2 TRIGGER_DUMMY_SEND_GETSOCKNAME \
         TIME_MEASURE_NUM_SAMPLES TIME_MEASURE_DUMP_FILE DOCA_RX DOCA_TX LSO_POOL_BATCH \
         TX_QUEUE_MAX_ELEMENTS",
        "Shunt does not have this feature.",
    ),
    (
        "USE_NEW_CONFIG INLINE_CONFIG",
        "Shunt does not read XLIO's JSON configuration. Set the variable that XLIO's README gives \
         for each key.",
    ),
    (
        "HUGETBL IPOIB RX_SW_CSUM RX_UDP_HW_TS_CONVERSION SELECT_CQ_IRQ SELECT_POLL_YIELD \
         SOCK_CHECKS_MODE SUPPRESS_IGMP_WARNING TCP_MAX_SYN_FIN_RATE TX_BACKLOG_MAX TX_BUFS_TCP \
         TX_DROP_MODE WAIT_AFTER_REREG_MSEC WINDOW_SCALING",
        "libvma no longer reads it either.",
    ),
];
