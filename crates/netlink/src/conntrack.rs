//! Connection tracking (`linux/netfilter/nfnetlink_conntrack.h`).
//!
//! Only firewall rules switch tracking on in a namespace; these requests never do. They see only
//! the default conntrack zone.

use std::ffi::CStr;
use std::net::SocketAddr;

use rustix::fs::{self, Access};
use shunt_sys::{Errno, Result};

use crate::message::{self, Attributes, NLM_F_ACK, NetfilterHeader, Request};
use crate::netfilter::{Owner, resets};

const IPCTNL_MSG_CT_NEW: u16 = 0x0100;
const IPCTNL_MSG_CT_GET: u16 = 0x0101;
const IPCTNL_MSG_CT_DELETE: u16 = 0x0102;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_IP_V6_DST: u16 = 4;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS_ORIGINAL: u16 = 4;
const CTA_PROTOINFO_TCP_FLAGS_REPLY: u16 = 5;

const IPS_SEEN_REPLY: u32 = 0x02;
const IPS_ASSURED: u32 = 0x04;
const IPS_SRC_NAT: u32 = 0x10;
const IPS_DST_NAT: u32 = 0x20;
const IPS_SEQ_ADJUST: u32 = 0x40;
const IPS_FIXED_TIMEOUT: u32 = 0x400;

const IPPROTO_TCP: u8 = 6;
/// `struct nf_ct_tcp_flags`, a value and a mask, that sets `IP_CT_TCP_FLAG_BE_LIBERAL`.
const BE_LIBERAL: [u8; 2] = [0x08, 0x08];

/// Exists whenever the kernel has connection tracking loaded.
const TRACKING_SYSCTL: &CStr = c"/proc/sys/net/netfilter/nf_conntrack_count";

/// A tracked connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Whether NAT changes the addresses, ports or sequence numbers between the socket and the
    /// wire.
    pub translated: bool,
    /// Whether this host sent the first packet.
    pub initiated_here: bool,
    /// The `IPS_*` bits, as `ct status` shows them.
    pub status: u32,
    /// The connection mark.
    pub mark: u32,
    /// Seconds until it expires.
    pub timeout: u32,
}

impl Entry {
    /// Whether packets have passed both ways, so that all of them count as established.
    pub fn has_seen_reply(&self) -> bool {
        self.status & IPS_SEEN_REPLY != 0
    }
}

/// Reads and repairs connection tracking's entries. Its requests need `CAP_NET_ADMIN`.
pub struct Conntrack {
    /// `None` if the kernel has no netfilter sockets.
    socket: Option<Owner>,
}

impl Conntrack {
    /// Opens the table of the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        match Owner::open() {
            Err(Errno::PROTONOSUPPORT) if tracking_is_absent() => Ok(Self { socket: None }),
            socket => Ok(Self { socket: Some(socket?) }),
        }
    }

    /// The entry of a socket, given the addresses that the socket itself reports.
    pub fn lookup(
        &mut self,
        protocol: u8,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<Option<Entry>> {
        let Some(Owner(socket)) = &mut self.socket else { return Ok(None) };
        // The kernel matches either of an entry's tuples. Under any NAT, one of them is what the
        // socket sends.
        let outgoing = Tuple::new(protocol, local, remote)?;
        let entry = socket.get(&mut outgoing.request(IPCTNL_MSG_CT_GET, 0), |body| {
            let attributes = message::split::<NetfilterHeader>(body)?.1;
            let status = attributes.big_endian(CTA_STATUS)?;
            Some(Entry {
                translated: status & (IPS_SRC_NAT | IPS_DST_NAT | IPS_SEQ_ADJUST) != 0,
                initiated_here: source_of(attributes.nested(CTA_TUPLE_ORIG))? == outgoing.source,
                status,
                mark: attributes.big_endian(CTA_MARK).unwrap_or(0),
                timeout: attributes.big_endian(CTA_TIMEOUT).unwrap_or(0),
            })
        });
        found(entry)
    }

    /// Turns off window checks for a TCP connection, because conntrack has missed its accelerated
    /// segments.
    pub fn make_liberal(&mut self, local: SocketAddr, remote: SocketAddr) -> Result<()> {
        let mut update =
            Tuple::new(IPPROTO_TCP, local, remote)?.request(IPCTNL_MSG_CT_NEW, NLM_F_ACK);
        update.nest(CTA_PROTOINFO, |info| info.nest(CTA_PROTOINFO_TCP, put_liberal_flags));
        self.change(update)
    }

    /// Gives `entry` the `timeout`, in seconds, that an accelerated packet would have given it.
    pub fn refresh(
        &mut self,
        (protocol, local, remote): (u8, SocketAddr, SocketAddr),
        entry: &Entry,
        timeout: u32,
    ) -> Result<()> {
        if entry.status & IPS_FIXED_TIMEOUT != 0 {
            return Ok(());
        }
        let mut update = Tuple::new(protocol, local, remote)?.request(IPCTNL_MSG_CT_NEW, NLM_F_ACK);
        update.put(CTA_TIMEOUT, timeout.to_be_bytes());
        if entry.has_seen_reply() {
            // A full table evicts the entries that are not assured.
            update.put(CTA_STATUS, (entry.status | IPS_ASSURED).to_be_bytes());
        }
        self.change(update)
    }

    /// Deletes a socket's entry.
    pub fn delete(&mut self, protocol: u8, local: SocketAddr, remote: SocketAddr) -> Result<()> {
        self.change(Tuple::new(protocol, local, remote)?.request(IPCTNL_MSG_CT_DELETE, NLM_F_ACK))
    }

    /// Keeps this host from resetting a TCP connection, until [`allow_resets`](Self::allow_resets)
    /// or until this is closed. `id` tells apart those that are in force together. It needs nftables.
    pub fn withhold_resets(
        &mut self,
        id: u64,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<()> {
        resets::withhold(
            self.socket.as_mut().ok_or(Errno::PROTONOSUPPORT)?,
            id,
            local.port(),
            remote,
        )
    }

    /// Undoes [`withhold_resets`](Self::withhold_resets).
    pub fn allow_resets(&mut self, id: u64, remote: SocketAddr) -> Result<()> {
        resets::allow(self.socket.as_mut().ok_or(Errno::PROTONOSUPPORT)?, id, remote)
    }

    /// An entry that is gone stays gone, since an administrator may have deleted it.
    fn change(&mut self, mut request: Request) -> Result<()> {
        self.socket.as_mut().map_or(Ok(()), |it| found(it.0.command(&mut request)).map(drop))
    }
}

fn source_of(tuple: Attributes<'_>) -> Option<SocketAddr> {
    let ips = tuple.nested(CTA_TUPLE_IP);
    let ip = ips.address(CTA_IP_V4_SRC).or_else(|| ips.address(CTA_IP_V6_SRC))?;
    let port = tuple.nested(CTA_TUPLE_PROTO).get(CTA_PROTO_SRC_PORT)?;
    Some(SocketAddr::new(ip, u16::from_be_bytes(port)))
}

fn put_liberal_flags(tcp: &mut Request) -> &mut Request {
    tcp.put(CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, BE_LIBERAL)
        .put(CTA_PROTOINFO_TCP_FLAGS_REPLY, BE_LIBERAL)
}

/// `None` if there is no such entry, or no connection tracking at all.
fn found<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(Errno::NOENT) => Ok(None),
        Err(Errno::INVAL) if tracking_is_absent() => Ok(None),
        answer => answer.map(Some),
    }
}

fn tracking_is_absent() -> bool {
    fs::access(TRACKING_SYSCTL, Access::EXISTS) == Err(Errno::NOENT)
}

/// One direction of a connection.
#[derive(Clone, Copy)]
struct Tuple {
    protocol: u8,
    source: SocketAddr,
    destination: SocketAddr,
}

impl Tuple {
    fn new(protocol: u8, source: SocketAddr, destination: SocketAddr) -> Result<Self> {
        let [source, destination] =
            [source, destination].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(Errno::AFNOSUPPORT);
        }
        Ok(Self { protocol, source, destination })
    }

    /// Starts a request about the entry that has this tuple.
    fn request(self, kind: u16, flags: u16) -> Request {
        let header = NetfilterHeader::new(message::family(self.source.ip()));
        let mut request = Request::new(kind, flags, header);
        request.nest(CTA_TUPLE_ORIG, |original| self.put(original));
        request
    }

    fn put(self, request: &mut Request) -> &mut Request {
        let (source, destination) = match self.source {
            SocketAddr::V4(_) => (CTA_IP_V4_SRC, CTA_IP_V4_DST),
            SocketAddr::V6(_) => (CTA_IP_V6_SRC, CTA_IP_V6_DST),
        };
        request
            .nest(CTA_TUPLE_IP, |ip| {
                ip.put_address(source, self.source.ip())
                    .put_address(destination, self.destination.ip())
            })
            .nest(CTA_TUPLE_PROTO, |transport| {
                transport
                    .put(CTA_PROTO_NUM, self.protocol)
                    .put(CTA_PROTO_SRC_PORT, self.source.port().to_be_bytes())
                    .put(CTA_PROTO_DST_PORT, self.destination.port().to_be_bytes())
            })
    }
}
