//! One row of a report: a socket, or the sum of several like ones.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;

use shunt_stats::{Detour, Reason, Socket};

use super::cells::{Bytes, Traffic};

/// The names of the two directions, in the order of every pair of values here.
pub(super) const DIRECTIONS: [&str; 2] = ["tx", "rx"];

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// The counters. The labels are those of the first of the sockets.
    pub(super) record: Socket,
    /// The process that holds it, or the first of them.
    pub(super) pid: u32,
    /// How many sockets it stands for.
    pub(super) count: usize,
    /// Whether Shunt keeps counters for it. Otherwise only the kernel has told of it.
    pub(super) is_counted: bool,
    pub(super) ends: [End; 2],
    pub(super) host_rule: Option<String>,
    /// The TCP payload that the kernel has carried for calls that Shunt did not see.
    pub(super) unseen_bytes: [u64; 2],
}

impl Deref for Entry {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.record
    }
}

impl Entry {
    pub(super) fn new(pid: u32, record: Socket, host_rule: Option<String>) -> Self {
        let ends = [&record.local, &record.remote].map(|it| it.get().map_or(End::None, End::Exact));
        Self { record, pid, count: 1, is_counted: true, ends, host_rule, unseen_bytes: [0; 2] }
    }

    pub(super) fn set_local(&mut self, address: SocketAddr) {
        self.record.local.set(address);
        self.ends[0] = End::Exact(address);
    }

    /// Its descriptor and inode, unless it is a sum.
    pub(super) fn identity(&self) -> Option<(u64, u64)> {
        (self.count == 1).then(|| (self.fd.get(), self.inode.get()))
    }

    pub(super) fn is_adopted(&self) -> bool {
        self.record.accelerated()
    }

    /// Whether neither direction goes through the kernel.
    pub(super) fn is_accelerated(&self) -> bool {
        self.is_adopted() && !self.detours().iter().any(|detour| detour.is_taken())
    }

    fn detours(&self) -> [&Detour; 2] {
        [&self.tx_detour, &self.rx_detour]
    }

    /// Why each direction goes through the kernel now, if it does.
    pub(super) fn whys(&self) -> [Option<Why>; 2] {
        let reason = self.reason.get();
        self.detours().map(|detour| {
            if self.is_adopted() {
                return detour.is_taken().then(|| Why::of(detour));
            }
            // The option or call that stops a whole socket may be noted in only one direction.
            let noted =
                [detour].into_iter().chain(self.detours()).filter(|it| it.reason() == reason);
            Some(Why { reason, cause: noted.filter_map(Detour::cause).next() })
        })
    }

    /// Why the first of its directions that goes through the kernel does so.
    pub(super) fn why(&self) -> Option<Why> {
        self.whys().into_iter().flatten().next()
    }

    /// For each direction that is accelerated now, why some earlier messages were not. The first
    /// messages always go through the kernel, so that does not count.
    pub(super) fn earlier_whys(&self) -> [Option<Why>; 2] {
        self.detours().map(|detour| {
            let is_over = self.is_adopted() && !detour.is_taken();
            (is_over && detour.is_lasting()).then(|| Why::of(detour))
        })
    }

    /// The interface of an accelerated socket, or the reasons of one that is not.
    pub(super) fn path(&self) -> String {
        match self.whys() {
            [None, None] => format!("shunt: {}", self.interface.get()),
            [Some(tx), Some(rx)] if tx == rx => format!("kernel: {tx}"),
            [Some(tx), Some(rx)] => format!("tx kernel: {tx}; rx kernel: {rx}"),
            [Some(tx), None] => format!("tx kernel: {tx}"),
            [None, Some(rx)] => format!("rx kernel: {rx}"),
        }
    }

    pub(super) fn traffic(&self) -> Traffic {
        Traffic::of(self, self.unseen_bytes)
    }

    pub(super) fn bytes(&self) -> Bytes {
        self.traffic().both()
    }
}

/// Why traffic goes through the kernel.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Why {
    /// `None` for a reason that a newer library has added.
    pub(super) reason: Option<Reason>,
    /// The option, flag or call.
    pub(super) cause: Option<String>,
}

impl Why {
    fn of(detour: &Detour) -> Self {
        Self { reason: detour.reason(), cause: detour.cause() }
    }

    pub(super) fn name(&self) -> &'static str {
        self.reason.map_or("unknown", Reason::name)
    }

    pub(super) fn sentence(&self) -> Option<&'static str> {
        self.reason.map(Reason::sentence)
    }

    /// What to do about it, if there is something that the sentence does not say.
    pub(super) fn advice(&self) -> Option<String> {
        super::advice::about(self.reason?, self.cause.as_deref())
    }
}

impl fmt::Display for Why {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())?;
        self.cause.iter().try_for_each(|cause| write!(formatter, " ({cause})"))
    }
}

/// What the local or the remote addresses of some sockets have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum End {
    None,
    Exact(SocketAddr),
    Host(IpAddr),
    Port(u16),
    Any,
}

impl End {
    pub(super) fn widen(self, other: Self) -> Self {
        let (ip, port) = (self.ip(), self.port());
        match (ip.filter(|_| ip == other.ip()), port.filter(|_| port == other.port())) {
            _ if self == other => self,
            (Some(ip), _) => Self::Host(ip),
            (_, Some(port)) => Self::Port(port),
            _ => Self::Any,
        }
    }

    fn ip(self) -> Option<IpAddr> {
        match self {
            Self::Exact(address) => Some(address.ip()),
            Self::Host(ip) => Some(ip),
            _ => None,
        }
    }

    pub(super) fn port(self) -> Option<u16> {
        match self {
            Self::Exact(address) => Some(address.port()),
            Self::Port(port) => Some(port),
            _ => None,
        }
    }

    /// The address, with `*` for a part that differs.
    pub(super) fn text(self) -> Option<String> {
        Some(match self {
            Self::None => return None,
            Self::Exact(address) => address.to_string(),
            Self::Host(IpAddr::V4(ip)) => format!("{ip}:*"),
            Self::Host(IpAddr::V6(ip)) => format!("[{ip}]:*"),
            Self::Port(port) => format!("*:{port}"),
            Self::Any => "*:*".into(),
        })
    }

    pub(super) fn text_or(self, absent: &str) -> String {
        self.text().unwrap_or_else(|| absent.into())
    }
}
