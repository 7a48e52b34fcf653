//! `VMA_SPEC` and `XLIO_SPEC`: each profile as the variables that it presets and Shunt honours.
//!
//! Two kinds of preset are left out. The libraries choose how often to poll the kernel's
//! descriptors for a program whose listeners and short connections are not among them; in Shunt
//! they are. They also slow their progress engine, but in Shunt that thread runs TCP's timers.

use super::assignments::Assignment;
use super::assignments::Library::{self, Vma, Xlio};
use crate::syntax::one_of;

/// One library's profile.
pub(super) struct Spec {
    library: Library,
    /// The first is its name.
    spellings: &'static [&'static str],
    presets: &'static [&'static str],
    /// Further presets, for when XLIO's striding receive queue is off.
    without_strides: &'static str,
}

const LATENCY: &str = "RX_POLL=-1 SELECT_POLL=-1 TCP_NODELAY=1 INTERNAL_THREAD_AFFINITY=0 \
    TX_WRE=256 TX_WRE_BATCHING=4";
const SHORT_QUEUE: &str = "RX_WRE=256 RX_WRE_BATCHING=4";
const ULTRA_LATENCY_SPELLINGS: &[&str] = &["ultra-latency", "ultra_latency", "10"];
const NGINX: &str = "RING_ALLOCATION_LOGIC_RX=0 TSO=1 SELECT_POLL=0";

const SPECS: &[Spec] = &[
    Spec::new(Vma, &["none", "0", ""], &[]),
    Spec::new(
        Vma,
        &["latency", "15"],
        &[LATENCY, SHORT_QUEUE, "MEM_ALLOC_TYPE=2 SELECT_SKIP_OS=1"],
    ),
    Spec::new(
        Vma,
        ULTRA_LATENCY_SPELLINGS,
        &[LATENCY, SHORT_QUEUE, "MEM_ALLOC_TYPE=2 RX_BUFS=1024 TX_BUFS=512"],
    ),
    Spec::new(
        Vma,
        &["multi_ring_latency"],
        &[
            "RX_POLL=-1 SELECT_POLL=-1 RING_ALLOCATION_LOGIC_RX=20 MEM_ALLOC_TYPE=2",
            "RX_POLL_ON_TX_TCP=1",
        ],
    ),
    Spec::new(
        Vma,
        &["29west", "29"],
        &["RX_POLL=0 SELECT_POLL=100000 SELECT_POLL_OS_RATIO=100 SELECT_SKIP_OS=50"],
    ),
    Spec::new(Vma, &["wombat_fh", "554"], &["RX_POLL=0 SELECT_POLL=0 SELECT_SKIP_OS=20"]),
    Spec::new(Vma, &["mcd", "623"], &["RING_ALLOCATION_LOGIC_RX=31"]),
    Spec::new(Vma, &["mcd-irq", "624"], &["RING_ALLOCATION_LOGIC_RX=31 RX_POLL=0 SELECT_POLL=0"]),
    Spec::new(Vma, &["rti", "784"], &["RX_POLL=-1"]),
    Spec::new(
        Vma,
        &["7750"],
        &[
            "RX_POLL=-1 SELECT_POLL=-1 RX_BUFS=204800 TX_BUFS=8192",
            "TRACELEVEL=warn INTERNAL_THREAD_AFFINITY=0x3 STATS_FD_NUM=1024",
        ],
    ),
    Spec::new(Xlio, &["none", "0", ""], &[]),
    Spec {
        without_strides: SHORT_QUEUE,
        ..Spec::new(Xlio, &["latency", "15"], &[LATENCY, "RX_WRE=4 TSO=0"])
    },
    Spec {
        without_strides: SHORT_QUEUE,
        ..Spec::new(Xlio, ULTRA_LATENCY_SPELLINGS, &[LATENCY, "RX_WRE=4 TSO=0 MEMORY_LIMIT=128M"])
    },
    Spec::new(Xlio, &["nginx"], &[NGINX, "RX_POLL_ON_TX_TCP=1"]),
    Spec::new(Xlio, &["nginx_dpu"], &[NGINX]),
    Spec::new(
        Xlio,
        &["nvme_bf3"],
        &[
            "TSO=1 TCP_NODELAY=1 MEMORY_LIMIT=256M INTERNAL_THREAD_AFFINITY=0x01",
            "STRQ_NUM_STRIDES=8192 RX_WRE=32 TX_WRE=1024",
        ],
    ),
];

impl Spec {
    const fn new(
        library: Library,
        spellings: &'static [&'static str],
        presets: &'static [&'static str],
    ) -> Self {
        Self { library, spellings, presets, without_strides: "" }
    }

    /// The profile of this name that `library` has, or else the other library's.
    pub(super) fn find(name: &str, library: Library) -> Option<&'static Self> {
        let name = name.to_ascii_lowercase();
        let named = SPECS.iter().filter(|spec| spec.spellings.contains(&&*name));
        named.min_by_key(|spec| spec.library != library)
    }

    pub(super) fn choices(library: Library) -> String {
        let own = SPECS.iter().filter(|spec| spec.library == library);
        one_of(&own.map(|spec| spec.spellings[0]).collect::<Vec<_>>())
    }

    /// Whether it stands for having no profile.
    pub(super) fn is_none(&self) -> bool {
        self.presets.is_empty()
    }

    /// Whether it is a counterpart of Shunt's `latency` profile.
    pub(super) fn is_for_latency(&self) -> bool {
        self.spellings[0].ends_with("latency")
    }

    /// What it assigns on behalf of the variable `origin`.
    pub(super) fn assignments<'a>(
        &'static self,
        origin: &'a str,
        striding: bool,
    ) -> impl Iterator<Item = Assignment<'a>> {
        let lines = self.presets.iter().chain((!striding).then_some(&self.without_strides));
        let pairs = lines.flat_map(|line| line.split(' ')).filter_map(|pair| pair.split_once('='));
        pairs.map(move |(name, value)| Assignment { name, value, origin, library: self.library })
    }
}
