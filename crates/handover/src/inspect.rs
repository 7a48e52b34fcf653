//! Reads what the engine and the headers need from a socket, without changing it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use rustix::thread::{CapabilitySet, capabilities};
use shunt_sys::option;
use shunt_tcp::{Algorithm, BufferLimit, Keepalive, Options};

use crate::kernel::{self, Info};
use crate::{BoolOption, Handover, Refusal, Result, Stream, eligibility};

const FLOW_LABEL_MASK: u32 = 0xf_ffff;
const ECN_BITS: u8 = 3;

/// The addresses and options of a socket that can be adopted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketInfo {
    /// As `getsockname` reports it, so perhaps IPv4-mapped.
    pub local: SocketAddr,
    /// As `getpeername` reports it.
    pub remote: SocketAddr,
    /// The interface that the socket is bound to. Adopt such a socket only if its local address is
    /// on that interface: otherwise the kernel answers a replayed segment by resetting the peer.
    pub bound_device: Option<u32>,
    /// `SO_MARK`.
    pub mark: u32,
    /// `SO_PRIORITY`.
    pub priority: u32,
    /// The TTL or hop limit.
    pub hop_limit: u8,
    /// Whether `hop_limit` equals IPv4's system-wide default. If so, the program has probably not
    /// set a TTL, and the kernel uses the route's `hoplimit`. For IPv6, `getsockopt` already takes
    /// the route into account.
    pub has_default_ttl: bool,
    /// The TOS or traffic class, without its ECN bits.
    pub traffic_class: u8,
    /// The IPv6 flow label, or 0. The kernel does not reveal an automatic label, so Shunt computes
    /// its own. That is harmless, because the kernel also changes the label after a timeout.
    pub flow_label: u32,
    /// The path MTU.
    pub path_mtu: u32,
    /// Whether IPv4 packets have DF.
    pub dont_fragment: bool,
    /// `SO_MAX_PACING_RATE` in bytes a second, if set.
    pub max_pacing_rate: Option<u64>,
    /// The engine's options. `window_clamp` and `segmentation_limit` are left to the caller.
    pub options: Options,
}

impl Handover {
    /// Checks that the calling thread can adopt a socket and hand it back.
    ///
    /// A refusal with [`Refusal::SendQueueBusy`] costs one system call. Success costs about forty.
    pub fn inspect(&mut self, fd: BorrowedFd<'_>) -> Result<SocketInfo, Refusal> {
        if kernel::queued(fd).is_ok_and(|queued| queued != 0) {
            return Err(Refusal::SendQueueBusy);
        }
        eligibility::check_protocol(fd)?;
        let info = Info::of(fd)?;
        if info.state != kernel::ESTABLISHED {
            return Err(Refusal::NotEstablished);
        }
        let (local, remote) = (kernel::local_address(fd)?, kernel::remote_address(fd)?);
        let ipv4 = local.ip().to_canonical().is_ipv4();
        eligibility::check_features(fd, &info, ipv4)?;
        if eligibility::has_urgent_data(fd, 0)? {
            return Err(Refusal::UrgentData);
        }
        self.check_can_hand_back(fd, local)?;
        let tracked = self.conntrack.lookup(libc::IPPROTO_TCP as u8, local, remote)?;
        if tracked.is_some_and(|entry| entry.translated) {
            return Err(Refusal::Translated);
        }

        let get = |level, name| option::get(fd, level, name);
        let (level, hop_limit, traffic_class) = match ipv4 {
            true => (SOL_IP, libc::IP_TTL, libc::IP_TOS),
            false => (SOL_IPV6, libc::IPV6_UNICAST_HOPS, libc::IPV6_TCLASS),
        };
        let hop_limit = get(level, hop_limit)?;
        let [nodelay, cork, keepalive] =
            [BoolOption::NoDelay, BoolOption::Cork, BoolOption::KeepAlive].map(|flag| flag.get(fd));
        Ok(SocketInfo {
            local,
            remote,
            bound_device: Some(get(SOL_SOCKET, kernel::SO_BINDTOIFINDEX)? as u32)
                .filter(|&index| index != 0),
            mark: get(SOL_SOCKET, libc::SO_MARK)? as u32,
            priority: get(SOL_SOCKET, libc::SO_PRIORITY)? as u32,
            hop_limit: hop_limit as u8,
            has_default_ttl: ipv4 && hop_limit == self.default_ttl()?,
            traffic_class: get(level, traffic_class)? as u8 & !ECN_BITS,
            flow_label: flow_label(fd, local, remote)?,
            path_mtu: info.path_mtu,
            dont_fragment: ipv4
                && matches!(
                    get(SOL_IP, libc::IP_MTU_DISCOVER)?,
                    libc::IP_PMTUDISC_WANT | libc::IP_PMTUDISC_DO | libc::IP_PMTUDISC_PROBE
                ),
            max_pacing_rate: Some(info.max_pacing_rate).filter(|&rate| rate != u64::MAX),
            options: self.options(fd, nodelay?, cork?, keepalive?)?,
        })
    }

    /// Reads [`SocketInfo::options`] again from a frozen socket, after the program has set an
    /// option.
    pub fn read_options(&self, fd: BorrowedFd<'_>, stream: &Stream) -> Result<Options> {
        let on = |flag| stream.bool_option(flag);
        self.options(fd, on(BoolOption::NoDelay), on(BoolOption::Cork), on(BoolOption::KeepAlive))
    }

    /// The current `net.ipv4.ip_default_ttl`, read from a socket whose TTL was never set.
    fn default_ttl(&self) -> Result<i32> {
        option::get(self.injector.socket(Ipv4Addr::UNSPECIFIED.into())?, SOL_IP, libc::IP_TTL)
    }

    /// Checks what hand-back needs beyond the socket itself.
    fn check_can_hand_back(&self, fd: BorrowedFd<'_>, local: SocketAddr) -> Result<(), Refusal> {
        self.injector.socket(local.ip().to_canonical())?;
        if kernel::get::<u64>(fd, SOL_SOCKET, libc::SO_NETNS_COOKIE)? != self.namespace {
            return Err(Refusal::ForeignNamespace);
        }
        let held = capabilities(None)?.effective;
        if !held.contains(CapabilitySet::NET_ADMIN) {
            return Err(Refusal::Lacks("CAP_NET_ADMIN"));
        }
        let low_port = u32::from(local.port()) < self.limits.first_unprivileged_port;
        if low_port && !held.contains(CapabilitySet::NET_BIND_SERVICE) {
            return Err(Refusal::Lacks("CAP_NET_BIND_SERVICE"));
        }
        Ok(())
    }

    fn options(
        &self,
        fd: BorrowedFd<'_>,
        nodelay: bool,
        cork: bool,
        keepalive: bool,
    ) -> Result<Options> {
        let get = |level, name| kernel::get::<u32>(fd, level, name);
        let locks = option::get(fd, SOL_SOCKET, kernel::SO_BUF_LOCK)?;
        let buffer = |name, lock: i32, max| {
            get(SOL_SOCKET, name).map(|size| BufferLimit { size, locked: locks & lock != 0, max })
        };
        let unsent_lowat = match get(SOL_TCP, libc::TCP_NOTSENT_LOWAT)? {
            0 => self.limits.unsent_lowat,
            own => own,
        };
        let user_timeout_millis = u64::from(get(SOL_TCP, libc::TCP_USER_TIMEOUT)?);
        let algorithm: [u8; 5] = kernel::get(fd, SOL_TCP, libc::TCP_CONGESTION)?;
        Ok(Options {
            nodelay,
            cork,
            keepalive: keepalive.then(|| read_keepalive(fd)).transpose()?,
            user_timeout: (user_timeout_millis != 0).then_some(user_timeout_millis * 1000),
            congestion: match &algorithm {
                b"reno\0" => Algorithm::Reno,
                [b'b', b'b', b'r', ..] => Algorithm::Bbr,
                _ => Algorithm::Cubic,
            },
            slow_start_after_idle: self.limits.slow_start_after_idle,
            send_buffer: buffer(
                libc::SO_SNDBUF,
                kernel::SEND_BUFFER_LOCKED,
                self.limits.largest_send_buffer,
            )?,
            receive_buffer: buffer(
                libc::SO_RCVBUF,
                kernel::RECEIVE_BUFFER_LOCKED,
                self.limits.largest_receive_buffer,
            )?,
            notsent_lowat: Some(unsent_lowat).filter(|&lowat| lowat != u32::MAX),
            receive_lowat: get(SOL_SOCKET, libc::SO_RCVLOWAT)?,
            ..Options::default()
        })
    }
}

fn read_keepalive(fd: BorrowedFd<'_>) -> Result<Keepalive> {
    let get = |name| kernel::get::<u32>(fd, SOL_TCP, name);
    let micros = |name| get(name).map(|seconds| u64::from(seconds) * 1_000_000);
    Ok(Keepalive {
        idle: micros(libc::TCP_KEEPIDLE)?,
        interval: micros(libc::TCP_KEEPINTVL)?,
        probes: get(libc::TCP_KEEPCNT)?,
    })
}

fn flow_label(fd: BorrowedFd<'_>, local: SocketAddr, remote: SocketAddr) -> Result<u32> {
    let chosen = match remote {
        SocketAddr::V6(v6) if v6.ip().to_ipv4_mapped().is_none() => v6.flowinfo() & FLOW_LABEL_MASK,
        _ => return Ok(0),
    };
    if chosen != 0 || option::get(fd, SOL_IPV6, libc::IPV6_AUTOFLOWLABEL)? == 0 {
        return Ok(chosen);
    }
    Ok(automatic_flow_label(local, remote))
}

/// An IPv6 flow label that is constant for the flow. It differs from the one that the kernel would
/// choose.
pub fn automatic_flow_label(local: SocketAddr, remote: SocketAddr) -> u32 {
    let mut hasher = DefaultHasher::new();
    (local, remote).hash(&mut hasher);
    (hasher.finish() as u32 & FLOW_LABEL_MASK).max(1)
}
