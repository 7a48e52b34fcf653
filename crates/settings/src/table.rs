//! The one table of settings. The struct, the parser, `shunt config` and the manual come from it.

use std::path::PathBuf;
use std::time::Duration;

use crate::libvma::VmaOptions;
use crate::syntax::{
    Budget, Count, Cpus, Depth, Interfaces, Name, Or, Path, Size, Span, Syntax, Template, choice,
};
use crate::values::{
    Adopt, Congestion, DeviceChoice, LogLevel, PathTemplate, Profile, RingPolicy, Spin,
};

/// One `SHUNT_*` variable.
#[derive(Debug)]
pub struct Definition {
    /// The variable's name.
    pub name: &'static str,
    /// The heading that it goes under.
    pub topic: &'static str,
    /// What it does.
    pub help: &'static str,
    /// Says which values are valid.
    pub expects: fn() -> String,
    /// Writes its value in a form that parses again.
    pub show: fn(&Settings) -> String,
    pub(crate) set: fn(&mut Settings, &str) -> Option<()>,
}

macro_rules! settings {
    ($($topic:literal {$(
        $(#[doc = $help:literal])+
        $name:literal $field:ident: $type:ty = $default:expr, $syntax:expr;
    )*})*) => {
        /// Everything that a user can set.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Settings {
            $($($(#[doc = $help])+ pub $field: $type,)*)*
            /// What libvma's variables ask for beyond these.
            pub vma_options: VmaOptions,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($($field: $default,)*)* vma_options: VmaOptions::default() }
            }
        }

        /// Every `SHUNT_*` variable, in the manual's order.
        pub const DEFINITIONS: &[Definition] = &[$($(Definition {
            name: $name,
            topic: $topic,
            help: concat!($($help),+).trim_ascii_start(),
            expects: || $syntax.expects(),
            show: |settings| $syntax.show(&settings.$field),
            set: |settings, text| $syntax.parse(text).map(|value| settings.$field = value),
        },)*)*];
    };
}

settings! {
    "Devices" {
        /// The interfaces to accelerate. If it is unset, Shunt uses only those with an RDMA card.
        "SHUNT_INTERFACES" interfaces: Vec<String> = Vec::new(), Interfaces;
        /// The device that carries the traffic.
        "SHUNT_DEVICE" device: DeviceChoice = DeviceChoice::Auto, choice::<DeviceChoice>();
        /// Carries TCP through shared memory when both ends run under Shunt on this host.
        "SHUNT_LOCAL" local: bool = true, choice::<bool>();
        /// A file that joins two `model` devices through shared memory.
        "SHUNT_MODEL_CABLE" model_cable: Option<PathBuf> = None, Or("none", Path);
        /// A bundle of defaults for the other settings.
        "SHUNT_PROFILE" profile: Profile = Profile::Default, choice::<Profile>();
        /// Ends the program, rather than run it on the kernel: without a device, or with Go or io_uring on its sockets.
        "SHUNT_STRICT" strict: bool = false, choice::<bool>();
        /// Keeps the capabilities that Shunt needs when the program gives up root.
        "SHUNT_KEEP_CAPABILITIES" keep_capabilities: bool = false, choice::<bool>();
    }
    "Adoption" {
        /// When Shunt adopts a socket: after some messages (`auto`), as soon as it can (`always`),
        /// or only if a rule says so (`never`).
        "SHUNT_ADOPT" adopt: Adopt = Adopt::Auto, choice::<Adopt>();
        /// How many messages a socket carries before `auto` adopts it.
        "SHUNT_ADOPT_AFTER" adopt_after: u32 = 32, Count(0, 1_000_000_000);
        /// The first back-off before a socket that was handed back is adopted again.
        "SHUNT_READOPT_DELAY" readopt_delay: Duration = Duration::from_millis(10), Span;
        /// Keeps sockets adopted while their threads wait for a core, although the kernel may be faster then.
        "SHUNT_KEEP_CROWDED" keep_crowded: bool = false, choice::<bool>();
        /// The rules file. `auto` takes the first of `/etc/shunt.conf`, `/etc/libvma.conf` and
        /// `/etc/libxlio.conf` that exists.
        "SHUNT_RULES" rules_file: Option<PathBuf> = None, Or("auto", Path);
        /// Selects a group in the rules file.
        "SHUNT_APPLICATION_ID" application_id: Option<String> = None, Or("none", Name);
        /// Accelerates flows whatever the host's firewall, `rp_filter` and traffic control would do
        /// to their packets. Bans, limits and shaping then do not hold for them.
        "SHUNT_SKIP_POLICY" skip_policy: bool = false, choice::<bool>();
        /// The same, only for the UDP that the program receives.
        "SHUNT_UDP_SKIP_FIREWALL" udp_skip_firewall: bool = false, choice::<bool>();
        /// Takes multicast away from the kernel, and so from this host's other receivers, except
        /// those that have this setting too.
        "SHUNT_MULTICAST_EXCLUSIVE" multicast_exclusive: bool = false, choice::<bool>();
    }
    "Waiting and threads" {
        /// How long a blocking call, `select`, `poll` or `epoll_wait` polls before it sleeps.
        "SHUNT_SPIN" spin: Spin = Spin::For(Duration::from_micros(50)), Budget;
        /// While spinning, how many times Shunt polls the rings for each poll of the kernel's
        /// descriptors.
        "SHUNT_KERNEL_POLL_RATIO" kernel_poll_ratio: Option<u32> = None, Or("auto", Count(1, 65536));
        /// A TCP send first polls the ring for acknowledgements if it has not been polled for this
        /// long. 0 polls before every send.
        "SHUNT_SEND_POLL_INTERVAL" send_poll_interval: Duration = Duration::from_micros(100), Span;
        /// Whether the process shares one ring on each interface, or each thread or socket gets its
        /// own.
        "SHUNT_RINGS" rings: RingPolicy = RingPolicy::Interface, choice::<RingPolicy>();
        /// The most rings on one interface. Further threads or sockets share them.
        "SHUNT_RING_LIMIT" ring_limit: u32 = 16, Count(1, 256);
        /// How long the program may leave its rings alone before the service thread drains them and
        /// runs their timers. It is kept between 1 ms and 25 ms, for the sake of TCP's timers.
        "SHUNT_SERVICE_INTERVAL" service_interval: Duration = Duration::from_millis(5), Span;
        /// The CPUs that the service thread may run on.
        "SHUNT_SERVICE_CPUS" service_cpus: Vec<usize> = Vec::new(), Cpus;
    }
    "Queues and memory" {
        /// Frames that a ring's send queue holds.
        "SHUNT_SEND_QUEUE" send_queue: u32 = 512, Depth(16, 32768);
        /// Frames that a ring's receive queue holds.
        "SHUNT_RECEIVE_QUEUE" receive_queue: u32 = 2048, Depth(16, 32768);
        /// The card is asked for one completion in this many sends; at most half of the send queue.
        "SHUNT_SIGNAL_INTERVAL" signal_interval: u32 = 64, Count(1, 1024);
        /// How many receive buffers are posted together; at most half of the receive queue.
        "SHUNT_RECEIVE_BATCH" receive_batch: u32 = 32, Count(1, 1024);
        /// The longest frame that is copied into the send descriptor itself.
        "SHUNT_INLINE_LIMIT" inline_limit: usize = 204, Size(0, 884);
        /// Writes small sends straight to the card (BlueFlame).
        "SHUNT_BLUEFLAME" blueflame: bool = true, choice::<bool>();
        /// Lets the device cut large TCP sends into segments.
        "SHUNT_TSO" tso: bool = true, choice::<bool>();
        /// The most memory for one ring's buffers. Its queues shrink to fit.
        "SHUNT_MEMORY" memory: Option<usize> = None, Or("auto", Size(1 << 20, 64 << 30));
        /// Puts buffers on huge pages where the host has some.
        "SHUNT_HUGE_PAGES" huge_pages: bool = true, choice::<bool>();
    }
    "Offloads of RDMA cards" {
        /// Packs received frames into a striding queue, which holds many more small ones. Each
        /// call then costs more, and `recvfrom_zcopy` copies.
        "SHUNT_STRIDING" striding: bool = false, choice::<bool>();
        /// Sends the frames of a batch in shared descriptors (enhanced multi-packet WQEs).
        "SHUNT_MULTI_PACKET" multi_packet: bool = true, choice::<bool>();
        /// The card's own memory that each ring takes, to send payloads that are too long to inline.
        "SHUNT_DEVICE_MEMORY" device_memory: usize = 0, Size(0, 1 << 30);
        /// Under hardware LAG, gives each new ring the port with the fewest of the process's rings.
        "SHUNT_LAG_SPREAD" lag_spread: bool = true, choice::<bool>();
        /// Has the card delay a sleeper's wake-up, so that one serves several frames.
        "SHUNT_MODERATION" moderation: bool = false, choice::<bool>();
        /// How many frames end that delay.
        "SHUNT_MODERATION_COUNT" moderation_count: u32 = 48, Count(0, 65535);
        /// How many microseconds after the first frame that delay ends.
        "SHUNT_MODERATION_MICROS" moderation_micros: u32 = 50, Count(0, 4095);
        /// How often those two are adapted to the traffic. 0 keeps them fixed.
        "SHUNT_MODERATION_INTERVAL" moderation_interval: Duration = Duration::from_millis(250), Span;
        /// The wake-ups in a second that adapting aims at. Slower traffic is not delayed.
        "SHUNT_MODERATION_RATE" moderation_rate: u32 = 5000, Count(1, 1_000_000);
        /// The most frames that adapting waits for.
        "SHUNT_MODERATION_MAX_COUNT" moderation_max_count: u32 = 560, Count(0, 65535);
        /// The most microseconds that adapting waits.
        "SHUNT_MODERATION_MAX_MICROS" moderation_max_micros: u32 = 250, Count(0, 4095);
    }
    "Defaults for new sockets" {
        /// Starts TCP sockets with `TCP_NODELAY`.
        "SHUNT_TCP_NODELAY" tcp_nodelay: bool = false, choice::<bool>();
        /// Starts TCP sockets with `TCP_QUICKACK`.
        "SHUNT_TCP_QUICKACK" tcp_quickack: bool = false, choice::<bool>();
        /// Starts TCP sockets with this `TCP_CONGESTION`.
        "SHUNT_TCP_CONGESTION" tcp_congestion: Option<Congestion> = None,
            Or("auto", choice::<Congestion>());
        /// Starts TCP sockets with this `TCP_MAXSEG`.
        "SHUNT_TCP_MSS" tcp_mss: Option<u32> = None, Or("auto", Count(88, 32767));
        /// Starts UDP sockets with `IP_MULTICAST_LOOP`, as the kernel does.
        "SHUNT_MULTICAST_LOOP" multicast_loop: bool = true, choice::<bool>();
        /// The minimum for a UDP socket's `SO_RCVBUF`.
        "SHUNT_UDP_BUFFER_MIN" udp_buffer_min: usize = 0, Size(0, 1 << 30);
    }
    "Logs and counters" {
        /// How much is logged.
        "SHUNT_LOG_LEVEL" log_level: LogLevel = LogLevel::Warn, choice::<LogLevel>();
        /// Where the log goes.
        "SHUNT_LOG_FILE" log_file: Option<PathTemplate> = None, Or("stderr", Template);
        /// The directory for the counters that `shunt stats` reads. It also holds the unread
        /// datagrams of a socket that is passed to another process.
        "SHUNT_STATS_DIR" stats_dir: Option<PathBuf> = Some("/dev/shm".into()), Or("none", Path);
        /// A file that gets one line of counters for each socket as it closes.
        "SHUNT_STATS_FILE" stats_file: Option<PathTemplate> = None, Or("none", Template);
    }
}
