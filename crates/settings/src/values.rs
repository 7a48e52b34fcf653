//! The types that settings have.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::syntax::Word;

macro_rules! words {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$variant_doc:meta])* $variant:ident = $word:literal $(| $alias:literal)*,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// The word that selects this value.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl Word for $name {
            const SPELLINGS: &[(Self, &[&str])] = &[$((Self::$variant, &[$word $(, $alias)*]),)*];
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(self.name())
            }
        }
    };
}

words! {
    /// Which device carries the traffic.
    DeviceChoice {
        /// The best one that the interface has.
        Auto = "auto",
        /// ConnectX queues, driven directly.
        Mlx5 = "mlx5",
        /// Any RDMA NIC, through libibverbs.
        Verbs = "verbs",
        /// An AF_PACKET ring.
        Packet = "packet" | "af-packet",
        /// An AF_XDP socket.
        Xdp = "xdp" | "af-xdp",
        /// The mlx5 path on a software ConnectX.
        Model = "model",
    }
}

words! {
    /// A bundle of defaults.
    Profile {
        /// The plain defaults.
        Default = "default" | "none",
        /// Never sleeps.
        Latency = "latency",
        /// Deep queues and large batches.
        Throughput = "throughput",
        /// Never spins.
        Efficient = "efficient",
    }
}

impl Profile {
    /// The variables that this profile presets.
    pub const fn presets(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Default => &[],
            // If the service thread shares the program's core, each of its ticks delays one
            // message.
            Self::Latency => &[("SHUNT_SPIN", "forever"), ("SHUNT_SERVICE_INTERVAL", "25ms")],
            Self::Throughput => &[
                ("SHUNT_SPIN", "200us"),
                ("SHUNT_SEND_QUEUE", "2048"),
                ("SHUNT_RECEIVE_QUEUE", "8192"),
                ("SHUNT_RECEIVE_BATCH", "64"),
                ("SHUNT_MEMORY", "64MiB"),
            ],
            Self::Efficient => &[("SHUNT_SPIN", "0")],
        }
    }
}

words! {
    /// When a socket leaves the kernel, unless a rule decides.
    Adopt {
        /// Once it has carried some messages.
        Auto = "auto",
        /// As soon as it can.
        Always = "always" | "on" | "yes" | "true" | "1",
        /// Only if a rule or the program asks.
        Never = "never" | "off" | "no" | "false" | "0",
    }
}

words! {
    /// What gets a ring of its own on each interface, from coarsest to finest.
    RingPolicy {
        /// The whole process shares one.
        Interface = "interface" | "per-interface",
        /// Each thread.
        Thread = "thread" | "per-thread",
        /// Each socket.
        Socket = "socket" | "per-socket",
    }
}

words! {
    /// A congestion control algorithm. Its [`name`](Self::name) is what `TCP_CONGESTION` takes.
    Congestion {
        /// RFC 9438.
        Cubic = "cubic",
        /// RFC 5681.
        Reno = "reno" | "newreno",
    }
}

words! {
    /// How much is logged, from least to most.
    LogLevel {
        /// Nothing.
        Off = "off" | "none",
        /// Failures that the program may notice.
        Error = "error",
        /// Also whatever keeps the process on the kernel.
        Warn = "warn" | "warning",
        /// Also devices opening and closing.
        Info = "info",
        /// Also each adoption and hand-back.
        Debug = "debug",
        /// Everything.
        Trace = "trace",
    }
}

/// How long a wait polls before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spin {
    /// This long; zero sleeps at once.
    For(Duration),
    /// It never sleeps.
    Forever,
}

/// A path whose first `%d` stands for the process id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathTemplate(pub(crate) String);

impl PathTemplate {
    /// The path for one process.
    pub fn for_process(&self, pid: u32) -> PathBuf {
        with_pid(&self.0, pid).into()
    }
}

impl From<&str> for PathTemplate {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

pub(crate) fn with_pid(template: &str, pid: u32) -> String {
    template.replacen("%d", &pid.to_string(), 1)
}
