//! `VMA_SPEC` and `XLIO_SPEC`: each profile as the variables that it presets and Shunt honours.

use crate::syntax::one_of;

const LATENCY: &str = "RX_POLL=-1 SELECT_POLL=-1 TCP_NODELAY=1 INTERNAL_THREAD_AFFINITY=0 \
    RX_WRE=256 TX_WRE=256 RX_WRE_BATCHING=4 TX_WRE_BATCHING=4 MEM_ALLOC_TYPE=2";

/// Each profile's spellings and presets. Two of libvma's `latency` presets are left out. It polls
/// the kernel every time, because its kernel sockets would starve otherwise; Shunt's do not. It
/// also slows its progress engine, but in Shunt that thread runs TCP's timers.
const SPECS: &[(&[&str], &[&str])] = &[
    (&["none", "0", ""], &[]),
    (&["latency", "15"], &[LATENCY, "SELECT_SKIP_OS=1"]),
    (&["ultra-latency", "ultra_latency", "10"], &[LATENCY, "RX_BUFS=1024 TX_BUFS=512"]),
    (
        &["multi_ring_latency"],
        &[
            "RX_POLL=-1 SELECT_POLL=-1 RING_ALLOCATION_LOGIC_RX=20 MEM_ALLOC_TYPE=2",
            "RX_POLL_ON_TX_TCP=1",
        ],
    ),
    (
        &["29west", "29"],
        &["RX_POLL=0 SELECT_POLL=100000 SELECT_POLL_OS_RATIO=100 SELECT_SKIP_OS=50"],
    ),
    (&["wombat_fh", "554"], &["RX_POLL=0 SELECT_POLL=0 SELECT_SKIP_OS=20"]),
    (&["mcd", "623"], &["RING_ALLOCATION_LOGIC_RX=31"]),
    (&["mcd-irq", "624"], &["RING_ALLOCATION_LOGIC_RX=31 RX_POLL=0 SELECT_POLL=0"]),
    (&["rti", "784"], &["RX_POLL=-1"]),
    (
        &["7750"],
        &[
            "RX_POLL=-1 SELECT_POLL=-1 RX_BUFS=204800 TX_BUFS=8192",
            "TRACELEVEL=warn INTERNAL_THREAD_AFFINITY=0x3 STATS_FD_NUM=1024",
        ],
    ),
    (&["nginx", "nginx_dpu"], &["RING_ALLOCATION_LOGIC_RX=0 TSO=1 SELECT_POLL=0"]),
    (&["nvme_bf3"], &["TSO=1 TCP_NODELAY=1 MEMORY_LIMIT=256M"]),
];

fn find(spec: &str) -> Option<&'static (&'static [&'static str], &'static [&'static str])> {
    let spec = spec.to_ascii_lowercase();
    SPECS.iter().find(|(spellings, _)| spellings.contains(&&*spec))
}

/// Whether it is one of libvma's counterparts of the `latency` profile.
pub(super) fn is_for_latency(spec: &str) -> bool {
    find(spec).is_some_and(|(spellings, _)| spellings[0].ends_with("latency"))
}

pub(super) fn presets(spec: &str) -> Option<impl Iterator<Item = (&'static str, &'static str)>> {
    let (_, presets) = find(spec)?;
    Some(presets.iter().flat_map(|line| line.split(' ')).filter_map(|pair| pair.split_once('=')))
}

pub(super) fn choices() -> String {
    one_of(&SPECS.iter().map(|(spellings, _)| spellings[0]).collect::<Vec<_>>())
}
