//! Why a socket is on the kernel.

macro_rules! reasons {
    ($($variant:ident = $name:literal, $sentence:literal;)*) => {
        /// Why a socket is on the kernel. Files hold the number, so new reasons go at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum Reason {
            $(#[doc = $sentence] $variant,)*
        }

        impl Reason {
            /// Every reason, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// A name that scripts can rely on.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The explanation for people.
            pub const fn sentence(self) -> &'static str {
                match self {
                    $(Self::$variant => $sentence,)*
                }
            }
        }
    };
}

reasons! {
    NotConnected = "not_connected", "It is not connected or bound yet.";
    Listening = "listening", "It listens; the kernel accepts, and Shunt adopts the connections.";
    WarmingUp = "warming_up", "It has carried too few messages; SHUNT_ADOPT=always adopts at once.";
    NoDevice = "no_device", "No device could be opened; the process's status says why.";
    Interface = "interface", "Its traffic uses an interface that Shunt was not given.";
    Loopback = "loopback", "Its peer is on this host.";
    Rule = "rule", "A rule or SHUNT_ADOPT=never leaves it to the kernel.";
    NoPrivilege = "no_privilege", "The process lacks a capability; `shunt doctor` names it.";
    DroppedPrivileges = "dropped_privileges", "The process gave up root; set SHUNT_KEEP_CAPABILITIES=1.";
    Nat = "nat", "The kernel translates its addresses.";
    Closing = "closing", "The connection is ending, which is the kernel's job.";
    Opening = "opening", "Its interface's ring is being opened.";
    Busy = "busy", "The kernel still had data to send, or a thread was inside a call on it.";
    UnseenWaiter = "unseen_waiter", "Shunt has not seen how the program waits for it, and cannot rule out a wait that bypasses libc.";
    Unresolved = "unresolved", "The kernel has no route or no link address for its peer.";
    PathChanged = "path_changed", "Its route, next hop, interface or MTU changed.";
    Stalled = "stalled", "Its peer stopped answering, and the kernel is finding out why.";
    DeviceFailed = "device_failed", "Its device went out of service.";
    Ipsec = "ipsec", "An IPsec policy applies to it.";
    Tunnel = "tunnel", "Its route goes through a tunnel or is encapsulated.";
    Namespace = "namespace", "It belongs to another network namespace, or the process changed its own.";
    SocketOption = "socket_option", "It has an option that the fast path does not serve.";
    Signed = "signed", "Its segments are signed (TCP-MD5 or TCP-AO).";
    UpperLayer = "upper_layer", "It uses kernel TLS or multipath TCP.";
    Filter = "filter", "It has a socket filter.";
    Pacing = "pacing", "It is paced, and the device cannot pace it.";
    UrgentData = "urgent_data", "It carried urgent data.";
    Splice = "splice", "It was used with splice.";
    UnusualCall = "unusual_call", "The program made a call that the fast path does not serve.";
    SignalDriven = "signal_driven", "It has O_ASYNC.";
    Stdio = "stdio", "It was given to stdio, which bypasses Shunt.";
    AsyncIo = "async_io", "It was given to io_uring or AIO, or the program has an io_uring that Shunt cannot read.";
    Inherited = "inherited", "Another program inherited it, or it came from a process that may still hold it.";
    Passed = "passed", "It was passed to or from another process with SCM_RIGHTS.";
    Shared = "shared", "Another process uses it too, after a fork.";
    Epoll = "epoll", "It is in an epoll set that is nested, shared or out of Shunt's sight.";
    Seccomp = "seccomp", "The process installed a seccomp filter, which may forbid Shunt's system calls.";
    Exiting = "exiting", "The process is exiting or replacing its program.";
    NoWatcher = "no_watcher", "The watcher, which delivers its data after a crash, is not running.";
    NoResources = "no_resources", "Memory, descriptors or flow rules ran out.";
    HandBackFailed = "hand_back_failed", "The kernel kept refusing to take it back, so the watcher goes on trying.";
    InternalError = "internal_error", "Shunt failed; its log says how.";
    Migrating = "migrating", "It is moving to the ring of the thread that waits for it, or to one that the program chose.";
    Bulk = "bulk", "It moves bulk data, which packet or xdp would slow; SHUNT_ADOPT=always adopts it anyway.";
    Crowded = "crowded", "Its thread waits for a core, and the kernel wakes it more cheaply; SHUNT_ADOPT=always adopts it anyway.";
    Quiet = "quiet", "It was quiet or stuck for a second, so the kernel keeps it safe from a kill.";
    Stopped = "stopped", "The process was stopped, so the kernel answered its peer.";
    RawCalls = "raw_calls", "The program makes system calls without libc, as Go does.";
    Blocked = "blocked", "A rule of the host's drops its packets.";
    HostPolicy = "host_policy", "A rule of the host's limits, shapes or changes its packets; SHUNT_SKIP_POLICY=1 ignores such rules.";
    Destroyed = "destroyed", "An administrator ended it, as `ss -K` does.";
    Fragmented = "fragmented", "Its datagrams need fragments, which this device or a rule of the host's leaves to the kernel; send shorter ones, or raise the MTU.";
    PendingError = "pending_error", "It has an error that the program has not read; read its error queue or SO_ERROR.";
    Unseen = "unseen", "The process has not used it through libc: it came by fork, exec or SCM_RIGHTS, or from a raw system call.";
    NotLoaded = "not_loaded", "Shunt's library is not in the process; `shunt doctor --pid` says why.";
    Uncounted = "uncounted", "Its path is not known, because the counters are full or SHUNT_STATS_DIR is none.";
    ShortLived = "short_lived", "Recent connections on its listener, or to its peer, ended too soon to gain; it is adopted if it lasts.";
    ManyPeers = "many_peers", "Most of its datagrams were the first to or from their address, which the kernel must carry.";
    NoPeer = "no_peer", "Its peer is on this host, but does not run under Shunt or leaves its end to the kernel.";
    Meeting = "meeting", "It is agreeing on shared memory with its peer on this host.";
    PeerLeft = "peer_left", "Its peer on this host gave its own end back to the kernel.";
    PeerRefused = "peer_refused", "Its peer on this host has an incompatible release, or could not prove that it holds the other end.";
}

impl Reason {
    /// Whether the reason is that the program made a call that the fast path does not serve.
    pub fn is_unserved_call(self) -> bool {
        use Reason::*;
        matches!(self, SocketOption | Signed | UpperLayer | Filter | Pacing | UrgentData)
            || matches!(self, Splice | UnusualCall | SignalDriven | Stdio)
    }
}
